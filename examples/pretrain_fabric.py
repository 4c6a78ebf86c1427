"""Pretrain a small GPT with Fabric, on a TPU pod, GPUs or a CPU. The same command starts a run or resumes it.

    python examples/pretrain_fabric.py data/text --accelerator cpu --devices 2

On a pod, run it on every host with `--accelerator tpu`, and a --checkpoint-dir that they all have mounted.
"""

import argparse
import os
import re
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional

import headrace


class GPT(nn.Module):
    def __init__(self, vocabulary, context, width, depth):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, max(1, width // 64), 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))
        self.register_buffer("future", torch.full((context, context), -torch.inf).triu(1), persistent=False)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.places.weight
        for layer in self.layers:
            hidden = layer(hidden, self.future)
        return self.head(hidden)


def train(fabric, options):
    dataset = headrace.StreamingDataset(options.data, item_loader=headrace.TokensLoader(options.context + 1))
    loader = headrace.StreamingDataLoader(
        dataset,
        global_batch_size=options.global_batch_size,
        accumulate_grad_batches=options.accumulate,
        shuffle=True,
    ).on(fabric)

    fabric.seed_everything(0)
    model = GPT(options.vocabulary, options.context, options.width, options.depth).to(fabric.device)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-3))

    # Fabric saves and restores the loader like the model, in sharded checkpoints too.
    state = {"model": model, "optimizer": optimizer, "step": 0, "data": loader}
    checkpoint = options.checkpoint_dir / "last.ckpt"
    if checkpoint.exists():
        fabric.load(checkpoint, state)
        fabric.print(f"Resuming at step {state['step']}")

    while state["step"] < options.steps:
        for number, blocks in enumerate(loader, 1):
            blocks = blocks.long()
            loss = functional.cross_entropy(model(blocks[:, :-1]).flatten(0, 1), blocks[:, 1:].flatten())
            fabric.backward(loss / options.accumulate)
            if number % options.accumulate:
                continue
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            if state["step"] % options.save_every == 0 or state["step"] == options.steps:
                save(fabric, checkpoint, state)
                fabric.print(f"Step {state['step']}: loss {loss.item():.3f}", flush=True)
            if state["step"] == options.steps:
                break


def save(fabric, checkpoint, state):
    """A kill at any moment leaves the old checkpoint or the new one."""
    unfinished = checkpoint.with_suffix(".tmp")
    fabric.save(unfinished, state)
    if fabric.is_global_zero:
        os.replace(unfinished, checkpoint)
    fabric.barrier()


def mounted(location):
    """Vertex AI mounts buckets under /gcs."""
    return Path(re.sub("^gs://", "/gcs/", location))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a dataset of tokens: a folder, or an s3:// or gs:// location")
    parser.add_argument("--checkpoint-dir", type=mounted, default=os.environ.get("AIP_CHECKPOINT_DIR", "runs/fabric"))
    for name in ("accelerator", "devices", "strategy"):
        parser.add_argument(f"--{name}", default="auto")
    sizes = {"vocabulary": 256, "context": 128, "width": 128, "depth": 2}
    for name, default in (sizes | {"global-batch-size": 32, "accumulate": 1, "steps": 200, "save-every": 50}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(argv)

    cluster = {}
    if headrace.VertexAIEnvironment.detect() and options.accelerator != "tpu":  # A pod's runtime knows its hosts.
        environment = headrace.VertexAIEnvironment()
        cluster = {"plugins": [environment], "num_nodes": environment.num_nodes}
    fabric = L.Fabric(accelerator=options.accelerator, devices=options.devices, strategy=options.strategy, **cluster)
    fabric.launch(train, options)


if __name__ == "__main__":
    main()
