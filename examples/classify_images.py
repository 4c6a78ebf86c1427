"""Classify pictures straight from a bucket or a folder that has a subfolder for each class.

python examples/classify_images.py 's3://bucket/photos/**/*.jpg' --classes 10
"""

import argparse

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image, ImageOps
from torch import nn

from headrace import StreamingDataModule, get_sample_info

SIDE = 64


def center_crop(image: Image.Image) -> np.ndarray:
    return np.array(ImageOps.fit(image, (SIDE, SIDE)))


def random_crop_and_flip(image: Image.Image) -> np.ndarray:
    rng = get_sample_info().rng
    image = ImageOps.fit(image, (SIDE, SIDE), bleed=rng.uniform(0, 0.1), centering=tuple(rng.random(2)))
    return np.array(ImageOps.mirror(image) if rng.random() < 0.5 else image)


class Classifier(L.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.GELU(), nn.Conv2d(16, 32, 3, 2), nn.GELU())
        self.head = nn.Linear(32, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Pictures travel as bytes, which is a quarter of the data, and become floats on the device.
        return self.head(self.features(images.permute(0, 3, 1, 2) / 128 - 1).mean((2, 3)))

    def training_step(self, batch: dict) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch["image"]), batch["label"])

    def validation_step(self, batch: dict) -> None:
        right = self(batch["image"]).argmax(1) == batch["label"]
        self.log("val_accuracy", right.float().mean(), batch_size=len(right), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main(arguments: list[str] | None = None) -> L.Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pictures", help="a folder or a quoted pattern, local or in a bucket")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    data = StreamingDataModule(
        options.pictures,
        val_split=0.1,
        global_batch_size=16,
        train_transform={"image": random_crop_and_flip},
        eval_transform={"image": center_crop},
    )
    saver = ModelCheckpoint("runs/classify", every_n_train_steps=10, save_last=True, enable_version_counter=False)
    trainer = L.Trainer(max_epochs=options.epochs, callbacks=[saver], logger=False)
    trainer.fit(Classifier(options.classes), datamodule=data, ckpt_path="last")
    return trainer


if __name__ == "__main__":
    main()
