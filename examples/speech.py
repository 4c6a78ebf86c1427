"""Speech recognition from a manifest of clips, batched by length. It needs soundfile and soxr.

    python examples/speech.py prepare clips/manifest.jsonl data/speech
    python examples/speech.py train data/speech

Each line of the manifest is like {"audio_filepath": "anna/1.flac", "text": "hello"}, with a path from its folder.
"""

import argparse
import io
from functools import partial
from pathlib import Path

import lightning as L
import soundfile
import soxr
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from headrace import Buckets, PadCollate, StreamingDataModule, StreamingDataset, optimize

RATE, FRAME = 16_000, 320


def clip(folder: Path, line: dict) -> dict:
    """A `Path` stores the file as it is. With the duration as a field, the buckets need to decode nothing."""
    path = folder / line["audio_filepath"]
    return {"audio": path, "seconds": soundfile.info(path).duration, "text": line["text"]}


def decode(sample: dict) -> dict:
    channels, rate = soundfile.read(io.BytesIO(sample["audio"]), dtype="float32", always_2d=True)
    return {"wave": soxr.resample(channels.mean(1), rate, RATE), "letters": list(sample["text"].encode())}


class Recognizer(L.LightningModule):
    """It spells in bytes, and byte 0 is CTC's blank."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(FRAME // 2 + 1, 64), nn.GELU(), nn.Linear(64, 256), nn.LogSoftmax(-1))

    def summed_loss(self, batch: dict) -> torch.Tensor:
        spectra = torch.fft.rfft(batch["wave"].unfold(1, FRAME, FRAME)).abs().log1p()
        lengths = batch["wave_lengths"] // FRAME, batch["letters_lengths"]
        scores = self.layers(spectra).transpose(0, 1)
        return nn.functional.ctc_loss(scores, batch["letters"], *lengths, reduction="sum", zero_infinity=True)

    def training_step(self, batch: dict) -> torch.Tensor:
        # Lightning averages over ranks and accumulated batches. Undo that, and divide by the whole step's seconds.
        batches = self.trainer.world_size * self.trainer.accumulate_grad_batches
        return self.summed_loss(batch) * batches / self.trainer.train_dataloader.step_totals.length

    def validation_step(self, batch: dict) -> None:
        clips = len(batch["wave"])
        self.log("val_loss", self.summed_loss(batch) / clips, batch_size=clips, sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def train(options: argparse.Namespace) -> L.Trainer:
    L.seed_everything(0)
    data = StreamingDataModule(
        options.data,
        val_split=0.1,
        buckets=Buckets("seconds", budget=options.seconds),
        train_transform=decode,
        eval_transform=decode,
        collate_fn=PadCollate(lengths=True),
    )
    saver = ModelCheckpoint("runs/speech", every_n_train_steps=10, save_last=True, enable_version_counter=False)
    trainer = L.Trainer(max_epochs=options.epochs, callbacks=[saver], logger=False)
    trainer.fit(Recognizer(), datamodule=data, ckpt_path="last")
    return trainer


def main(arguments: list[str] | None = None) -> L.Trainer | None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    preparing, training = commands.add_parser("prepare"), commands.add_parser("train")
    preparing.add_argument("manifest", type=Path)
    preparing.add_argument("data")
    training.add_argument("data")
    training.add_argument("--seconds", type=float, default=300, help="of audio in a step, padding included")
    training.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args(arguments)
    if options.command == "train":
        return train(options)
    optimize(partial(clip, options.manifest.parent), StreamingDataset(options.manifest), options.data)
    return None


if __name__ == "__main__":
    main()
