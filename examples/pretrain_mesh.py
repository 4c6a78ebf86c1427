"""A loop of torchtitan's kind: a device mesh, and one distributed checkpoint for the model, optimizer and data.

    python examples/prepare_text.py docs/*.md data/text
    torchrun --nproc-per-node 2 examples/pretrain_mesh.py data/text

Run it again, on any number of processes, and it goes on with the same steps.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from headrace import StreamingDataLoader, StreamingDataset, TokensLoader, Topology
from headrace.lightning.example import TinyLanguageModel


def train(options: argparse.Namespace) -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    replicas = int(os.environ["WORLD_SIZE"]) // options.tensor_parallel
    mesh = init_device_mesh(device, (replicas, options.tensor_parallel), mesh_dim_names=("dp_shard", "tp"))
    torch.manual_seed(0)
    model = fully_shard(TinyLanguageModel().to(device), mesh=mesh["dp_shard"])  # Split it along "tp" here too.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

    # The ranks along "tp" get the same batch. batch_size is a ceiling, from which the accumulation follows.
    dataset = StreamingDataset(options.data, item_loader=TokensLoader(65), shuffle=True)
    loader = StreamingDataLoader(dataset, batch_size=8, global_batch_size=32, topology=Topology.detect(mesh))

    def state() -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "dataloader": loader}

    if finished := sorted(options.checkpoints.glob("step-*/.metadata")):  # That file is written last.
        dcp.load(saved := state(), checkpoint_id=finished[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    step = loader.state_dict()["step"]
    while step < options.steps:
        for batch in loader:
            tokens = batch.to(device).long()
            losses = functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="none").mean(1)
            (losses.sum() * replicas / loader.step_totals.samples).backward()
            if not loader.ends_step:
                continue
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % options.save_every == 0 or step == options.steps:
                dcp.save(state(), checkpoint_id=options.checkpoints / f"step-{step:08}")
            if step == options.steps:
                break
    return step


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--checkpoints", type=Path, default=Path("runs/mesh"))
    return train(parser.parse_args(arguments))


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
