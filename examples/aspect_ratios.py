"""Pictures in buckets by aspect ratio, so that none is squeezed or cropped into a square.

python examples/aspect_ratios.py prepare data/pictures
python examples/aspect_ratios.py train data/pictures --devices 2
"""

import argparse
import math
import random
from typing import Any

import lightning as L
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional

from headrace import Buckets, StreamingDataModule, optimize

SIZES = {"wide": (48, 24), "square": (32, 32), "tall": (24, 48)}
COLOURS = ("red", "green", "blue")


def picture(number: int) -> dict[str, Any]:
    """Made up. The bucket is stored as a field, so that sorting needs to decode no picture."""
    rng = random.Random(number)
    width, height, label = rng.randint(40, 120), rng.randint(40, 120), rng.randrange(len(COLOURS))
    image = Image.new("RGB", (width, height), "grey")
    image.paste(COLOURS[label], (width // 4, height // 4, 3 * width // 4, 3 * height // 4))
    shape = min(SIZES, key=lambda name: abs(math.log(width / height * SIZES[name][1] / SIZES[name][0])))
    return {"image": image, "label": label, "shape": shape}


def to_its_shape(sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
    image = ImageOps.fit(sample["image"], SIZES[sample["shape"]])
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 - 0.5, sample["label"]


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.layers = nn.Sequential(*layers, nn.Linear(16, len(COLOURS)))
        self.shapes: set[tuple[int, ...]] = set()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        self.shapes.add(tuple(images.shape[2:]))
        return functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        accuracy = (self.layers(images).argmax(1) == labels).float().mean()
        self.log("val_accuracy", accuracy, batch_size=len(labels), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.03)


def train(options: argparse.Namespace) -> L.Trainer:
    L.seed_everything(0)
    data = StreamingDataModule(
        options.data,
        val_split=0.1,
        buckets=Buckets("shape"),
        global_batch_size=32,
        train_transform=to_its_shape,
        eval_transform=to_its_shape,
        num_workers=1,
    )
    trainer = L.Trainer(devices=options.devices, max_epochs=options.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), datamodule=data)
    return trainer


def main(arguments: list[str] | None = None) -> L.Trainer | None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["prepare", "train"])
    parser.add_argument("data")
    parser.add_argument("--samples", type=int, default=5000)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args(arguments)
    if options.command == "train":
        return train(options)
    optimize(picture, range(options.samples), options.data)
    return None


if __name__ == "__main__":
    main()
