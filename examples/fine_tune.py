"""Fine-tuning on a token budget, with the prompts masked out. Run it again, on any number of devices, and it resumes.

python examples/fine_tune.py prepare data/chats
python examples/fine_tune.py train data/chats --devices 2
"""

import argparse
import random

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional

from headrace import Buckets, PadCollate, StreamingDataModule, TokensLoader, optimize
from headrace.lightning.example import TinyLanguageModel

IGNORED = -100


def chat(number: int) -> dict[str, np.ndarray]:
    """A made-up conversation of uneven length, whose tokens are its bytes."""
    count = 2 + int(random.Random(number).lognormvariate(2, 0.7)) % 60
    prompt, answer = f"Count to {count}: ".encode(), " ".join(map(str, range(1, count + 1))).encode()
    tokens = np.frombuffer(prompt + answer, np.uint8).astype(np.int64)
    return {"input_ids": tokens, "labels": np.where(np.arange(len(tokens)) < len(prompt), IGNORED, tokens)}


class Model(TinyLanguageModel):
    def summed_loss(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        logits = self(batch["input_ids"][:, :-1])
        return functional.cross_entropy(logits, batch["labels"][:, 1:], ignore_index=IGNORED, reduction="sum")

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        # Lightning averages over ranks and accumulated batches. Undo that, and divide by the whole step's tokens.
        batches = self.trainer.world_size * self.trainer.accumulate_grad_batches
        return self.summed_loss(batch) * batches / self.trainer.train_dataloader.step_totals.length

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        tokens = int((batch["labels"][:, 1:] != IGNORED).sum())
        self.log("val_loss", self.summed_loss(batch) / tokens, batch_size=tokens, sync_dist=True, prog_bar=True)


def train(options: argparse.Namespace) -> L.Trainer:
    L.seed_everything(0)
    buckets = Buckets(budget=options.budget, device_budget=options.device_budget)
    data = StreamingDataModule(options.data, val_split=0.1, buckets=buckets, collate_fn=PadCollate(), num_workers=1)
    saver = ModelCheckpoint(options.runs, every_n_train_steps=5, save_last=True, enable_version_counter=False)
    trainer = L.Trainer(devices=options.devices, max_epochs=options.epochs, callbacks=[saver], logger=False)
    trainer.fit(Model(), datamodule=data, ckpt_path="last")
    return trainer


def main(arguments: list[str] | None = None) -> L.Trainer | None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["prepare", "train"])
    parser.add_argument("data")
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--budget", type=int, default=2048, help="tokens in an optimizer step, padding included")
    parser.add_argument("--device-budget", type=int, default=512, help="the most in one batch on one device")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--runs", default="runs/fine_tune")
    options = parser.parse_args(arguments)
    if options.command == "train":
        return train(options)
    optimize(chat, range(options.samples), options.data, item_loader=TokensLoader())
    return None


if __name__ == "__main__":
    main()
