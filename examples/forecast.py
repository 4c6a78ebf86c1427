"""Forecast time series from Parquet files, which are read in place.

    python examples/forecast.py readings.parquet --validate-from 2026-10-01

The table has the columns `sensor`, `time` and `value`, and is sorted by sensor and then by time.
"""

import argparse

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from headrace import StreamingDataModule, StreamingDataset

PAST, FUTURE = 48, 12


class Forecaster(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(PAST, FUTURE)

    def error(self, batch: dict) -> torch.Tensor:
        past, future = batch["value"].float().split([PAST, FUTURE], 1)
        level = past.mean(1, keepdim=True)
        return nn.functional.mse_loss(self.layer(past - level) + level, future)

    def training_step(self, batch: dict) -> torch.Tensor:
        return self.error(batch)

    def validation_step(self, batch: dict) -> None:
        self.log("val_error", self.error(batch), batch_size=len(batch["value"]), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main(arguments: list[str] | None = None) -> L.Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", help="a Parquet file, a folder or a quoted pattern")
    parser.add_argument("--validate-from", type=np.datetime64, required=True, help="a date or a time, in UTC")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    rows = StreamingDataset(options.table, columns=["value"])
    # Split by time before cutting windows, so that no row is on both sides.
    is_late = rows.column("time") >= options.validate_from
    train = rows.select(~is_late).windows(PAST + FUTURE, groups="sensor")
    val = rows.select(is_late).windows(PAST + FUTURE, stride=FUTURE, groups="sensor")
    saver = ModelCheckpoint("runs/forecast", every_n_train_steps=50, save_last=True, enable_version_counter=False)
    trainer = L.Trainer(max_epochs=options.epochs, callbacks=[saver], logger=False)
    trainer.fit(Forecaster(), datamodule=StreamingDataModule(train, val, global_batch_size=64), ckpt_path="last")
    return trainer


if __name__ == "__main__":
    main()
