"""Writes the golden sample of the current versions: `python -m tests.golden.make tests/golden/v1`.

Run it once for each new version of the format, the order or the state, into a new folder. Never change an old one.
"""

import json
import sys
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from headrace import (
    CombinedStreamingDataset,
    ParallelStreamingDataset,
    Shuffle,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    TokensLoader,
    optimize,
    train_test_split,
)
from tests.training import Recorder, quiet_trainer


def everything(number):
    return {
        "plain": (None, True, number, 2**70, -0.5, "é" * number, b"\0\xff"),
        "lists": [[1, 2], [0.5], ["a", {"b": None}], [np.int8(number)]],
        "array": np.full((2, number), 1.5, np.float32),
        "tensor": torch.full((2,), number, dtype=torch.bfloat16),
        7: Image.new("RGB", (2, 1), (number, 2, 3)),
    }


def document(number):
    return np.arange(number, 2 * number, dtype=np.int32) * (1 if number < 20 else 5000)


def loaders(folder):
    """Each has integer batches. Between them they use every part of the order and the state."""
    numbers = StreamingDataset(folder / "numbers", shuffle=True, name="numbers")
    runs = StreamingDataset(folder / "numbers", shuffle=Shuffle(lanes=4, window=2, run_bytes=200))
    blocks = StreamingDataset(
        folder / "tokens", item_loader=TokensLoader(8), shuffle=True, transform=lambda b: int(b[0])
    )
    seeded = StreamingDataset(folder / "numbers", shuffle=True, transform=lambda _: np.random.randint(1000))
    datasets = {
        "single": numbers,
        "runs": runs,
        "augmented": seeded,
        "split": train_test_split(numbers, [0.3, 0.7])[1],
        "repeated": StreamingDataset(folder / "numbers", shuffle=True, subsample=1.5),
        "concatenated": CombinedStreamingDataset([blocks, numbers]),
        "weighted": CombinedStreamingDataset([numbers, blocks, range(-(10**12), 0)], weights=[0.5, 0.2, 0.3]),
        "parallel": ParallelStreamingDataset([numbers, blocks], transform=lambda pair: pair[0] * 10**6 + pair[1]),
    }
    return {name: StreamingDataLoader(dataset, 6, seed=7) for name, dataset in datasets.items()}


def take(loader, count):
    epochs = chain.from_iterable(repeat(loader))
    return [next(epochs).tolist() for _ in range(count)]


def fit(folder, steps, checkpoint=None):
    model, trainer = Recorder(), quiet_trainer(max_steps=steps, accumulate_grad_batches=2)
    trainer.fit(
        model, StreamingDataModule(folder / "numbers", global_batch_size=32, num_workers=0), ckpt_path=checkpoint
    )
    return trainer, model.steps


def main(folder):
    optimize(everything, range(3), folder / "types", compression="zstd", chunk_size=2, num_workers=0)
    optimize(document, range(30), folder / "tokens", item_loader=TokensLoader(), chunk_size=200, num_workers=0)
    optimize(document, range(1, 9), folder / "packed", item_loader=TokensLoader(8, packing="best_fit"), num_workers=0)
    optimize(int, range(100), folder / "numbers", compression="gzip", num_workers=0)
    optimize(int, range(100, 150), folder / "numbers", compression="gzip", mode="append", num_workers=0)
    expected = {"loaders": {}}
    for name, loader in loaders(folder).items():
        first = take(loader, 3)
        loader.skip(20)
        expected["loaders"][name] = {"first": first, "state": loader.state_dict(), "next": take(loader, 8)}
    fit(folder, 6)[0].save_checkpoint(folder / "trainer.ckpt")
    expected["trainer"] = fit(folder, 10)[1]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
