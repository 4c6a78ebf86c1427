"""Pretrain on a weighted mixture, with attention that never crosses from one document to the next.

headrace optimize 'raw/web/*.jsonl' data/web --tokenizer openai-community/gpt2 --end-token '<|endoftext|>'
headrace optimize 'raw/code/*.jsonl' data/code --tokenizer openai-community/gpt2 --end-token '<|endoftext|>'
python examples/pretrain_mixture.py data/web data/code --weights 0.8 0.2
"""

import argparse
from itertools import pairwise

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional

from headrace import StreamingDataModule, TokensLoader

IGNORED, WIDTH, HEADS = -100, 64, 4


def flatten(batch: dict) -> dict:
    """One long row of tokens, with the offsets at which its documents start and end."""
    tokens, positions = batch["input_ids"].flatten().long(), batch["position_ids"].flatten()
    starts = positions == 0
    cu_seqlens = functional.pad(starts.nonzero().flatten(), (0, 1), value=len(tokens)).int()
    labels = tokens.masked_fill(starts, IGNORED).roll(-1)  # A document's last token predicts nothing.
    return {"input_ids": tokens, "position_ids": positions, "labels": labels, "cu_seqlens": cu_seqlens}


def packed_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, cu_seqlens: torch.Tensor):
    """Each is (tokens, heads, width). On a GPU, FlashAttention's `flash_attn_varlen_func` does this in one call."""
    heads_first = [each.transpose(0, 1) for each in (query, key, value)]
    parts = [
        functional.scaled_dot_product_attention(*(each[:, start:stop] for each in heads_first), is_causal=True)
        for start, stop in pairwise(cu_seqlens.tolist())
    ]
    return torch.cat(parts, 1).transpose(0, 1)


class Model(L.LightningModule):
    def __init__(self, vocabulary: int, context: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(context, WIDTH)
        self.projection = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, batch: dict) -> torch.Tensor:
        hidden = self.tokens(batch["input_ids"]) + self.places(batch["position_ids"])
        query, key, value = self.projection(hidden).unflatten(1, (3, HEADS, -1)).unbind(1)
        return self.head(hidden + packed_attention(query, key, value, batch["cu_seqlens"]).flatten(1))

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = functional.cross_entropy(self(batch), batch["labels"], ignore_index=IGNORED)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.005)


def main(arguments: list[str] | None = None) -> L.Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--weights", nargs="+", type=float, required=True)
    for name, default in {"vocabulary": 50257, "context": 256, "steps": 1000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    data = StreamingDataModule(
        options.sources,
        weights=options.weights,
        item_loader=TokensLoader(options.context, boundaries=True),
        global_batch_size=8,
        train_batch_transform=flatten,
    )
    saver = ModelCheckpoint("runs/mixture", every_n_train_steps=50, save_last=True, enable_version_counter=False)
    trainer = L.Trainer(max_steps=options.steps, callbacks=[saver], logger=False)
    trainer.fit(Model(options.vocabulary, options.context), datamodule=data, ckpt_path="last")
    return trainer


if __name__ == "__main__":
    main()
