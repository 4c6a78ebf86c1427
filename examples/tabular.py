"""Predict a column that is 0 or 1 from other columns of Parquet files, which are read in place.

python examples/tabular.py 's3://bucket/loans/*.parquet' --features age income --target defaulted
"""

import argparse
from functools import partial

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from headrace import StreamingDataModule, StreamingDataset, train_test_split


def as_matrix(features: list[str], target: str, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch has a tensor for each column. A null float is NaN, and a null integer is 0 with a mask beside it."""
    values = torch.stack([batch[name].float() for name in features], 1)
    known = torch.stack([batch.get(f"{name}_mask", ~batch[name].isnan()) for name in features], 1)
    return torch.cat([values.nan_to_num(), known], 1), batch[target].float()


class Model(L.LightningModule):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, batch: tuple) -> torch.Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self.layers(batch[0])[:, 0], batch[1])

    def validation_step(self, batch: tuple) -> None:
        right = (self.layers(batch[0])[:, 0] > 0) == batch[1]
        self.log("val_accuracy", right.float().mean(), batch_size=len(right), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main(arguments: list[str] | None = None) -> L.Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", help="a Parquet file, a folder or a quoted pattern")
    parser.add_argument("--features", nargs="+", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    rows = StreamingDataset(options.table, columns=[*options.features, options.target])
    train, val = train_test_split(rows, [0.9, 0.1], stratify=options.target)
    # With a batch transform and no other, batches are cut straight from the columns.
    transform = partial(as_matrix, options.features, options.target)
    data = StreamingDataModule(
        train, val, global_batch_size=256, train_batch_transform=transform, eval_batch_transform=transform
    )
    saver = ModelCheckpoint("runs/tabular", every_n_train_steps=50, save_last=True, enable_version_counter=False)
    trainer = L.Trainer(max_epochs=options.epochs, callbacks=[saver], logger=False)
    trainer.fit(Model(2 * len(options.features)), datamodule=data, ckpt_path="last")
    return trainer


if __name__ == "__main__":
    main()
