"""One training run of the demo. Apart from the two callbacks, it is what a user would write."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import xxhash
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

from headrace.cli.commands.demo import BLOCK_SIZE, EPOCHS, GLOBAL_BATCH, SAVE_EVERY
from headrace.datasets.tokens import TokensLoader
from headrace.lightning import StreamingDataModule
from headrace.lightning.example import TinyLanguageModel


class _Witness(Callback):
    """Writes down a hash of every block that this rank trains on."""

    def __init__(self, folder: Path, kill_at: int | None) -> None:
        self._folder, self._kill_at = folder, kill_at

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        blocks = [xxhash.xxh3_64_hexdigest(block.numpy().tobytes()) for block in batch]
        with open(self._folder / f"{trainer.global_rank}.jsonl", "a") as file:
            print(json.dumps([trainer.global_step - 1, blocks, outputs["loss"].item()]), file=file)
        if trainer.global_step == self._kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


def train(
    output: str, processes: int, workers: int = 0, kill_at: int | None = None, checkpoint: str | None = None
) -> None:
    seed_everything(0)
    folder = Path(output)
    data = StreamingDataModule(
        folder.parent / "data",
        item_loader=TokensLoader(BLOCK_SIZE),
        global_batch_size=GLOBAL_BATCH,
        num_workers=workers,
        cache_dir=str(folder.parent / "cache"),
    )
    saver = ModelCheckpoint(folder, "{step:06}", auto_insert_metric_name=False, every_n_train_steps=SAVE_EVERY)
    trainer = Trainer(
        accelerator="cpu",
        devices=processes,
        max_epochs=EPOCHS,
        callbacks=[_Witness(folder, kill_at), saver],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(TinyLanguageModel(), datamodule=data, ckpt_path=checkpoint)


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
