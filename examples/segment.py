"""Segmentation, with the same random crop and flip for a picture and its mask.

    python examples/segment.py prepare scenes data/scenes
    python examples/segment.py train data/scenes --classes 2

`scenes` holds images/NAME.jpg and masks/NAME.png. Each pixel of a mask is the number of its class.
"""

import argparse
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image, ImageOps
from torch import nn

from headrace import StreamingDataModule, get_sample_info, list_files, optimize

SIDE = 64


def pair(path: Path) -> dict:
    # A picture that is only opened is stored as its file, and is not decoded.
    return {"image": Image.open(path), "mask": Image.open(path.parent.parent / "masks" / f"{path.stem}.png")}


def crop(sample: dict, bleed: float = 0.0, centering: tuple[float, float] = (0.5, 0.5)) -> dict:
    image = ImageOps.fit(sample["image"].convert("RGB"), (SIDE, SIDE), Image.Resampling.BILINEAR, bleed, centering)
    # Any other filter would invent classes at the edges.
    mask = ImageOps.fit(sample["mask"], (SIDE, SIDE), Image.Resampling.NEAREST, bleed, centering)
    return {"image": np.array(image), "mask": np.array(mask, np.int64)}


def augment(sample: dict) -> dict:
    """It takes the whole sample, so that one draw serves both fields."""
    rng = get_sample_info().rng
    cropped = crop(sample, rng.uniform(0, 0.2), tuple(rng.random(2)))
    return {name: each[:, ::-1].copy() for name, each in cropped.items()} if rng.random() < 0.5 else cropped


class Segmenter(L.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, classes, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images.permute(0, 3, 1, 2) / 128 - 1)

    def training_step(self, batch: dict) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch["image"]), batch["mask"])

    def validation_step(self, batch: dict) -> None:
        right = self(batch["image"]).argmax(1) == batch["mask"]
        self.log("val_accuracy", right.float().mean(), batch_size=len(right), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)


def train(options: argparse.Namespace) -> L.Trainer:
    L.seed_everything(0)
    data = StreamingDataModule(
        options.data, val_split=0.1, global_batch_size=8, train_transform=augment, eval_transform=crop
    )
    saver = ModelCheckpoint("runs/segment", every_n_train_steps=10, save_last=True, enable_version_counter=False)
    trainer = L.Trainer(max_epochs=options.epochs, callbacks=[saver], logger=False)
    trainer.fit(Segmenter(options.classes), datamodule=data, ckpt_path="last")
    return trainer


def main(arguments: list[str] | None = None) -> L.Trainer | None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    preparing, training = commands.add_parser("prepare"), commands.add_parser("train")
    preparing.add_argument("scenes")
    preparing.add_argument("data")
    training.add_argument("data")
    training.add_argument("--classes", type=int, required=True)
    training.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args(arguments)
    if options.command == "train":
        return train(options)
    optimize(pair, list_files(options.scenes, "images/*.jpg"), options.data)
    return None


if __name__ == "__main__":
    main()
