"""Runs over enough samples for pieces, and for long blocks in a split: `python -m tests.golden.make_large FOLDER`.

Run it once for each new version of the order or the state, into a new folder. Never change an old one.
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

from headrace import (
    CombinedStreamingDataset,
    Shuffle,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    TokensLoader,
    train_test_split,
)
from tests.golden.make import take
from tests.training import Recorder, quiet_trainer

COUNT = 700_000


def write_numbers(folder):
    """Too large to keep, and the same each time. Each document is one token, its own number."""
    header = b"MMIDIDX\0\0" + np.array(1, "<u8").tobytes() + b"\4" + np.array([COUNT, COUNT + 1], "<u8").tobytes()
    tables = np.ones(COUNT, "<i4"), 4 * np.arange(COUNT, dtype="<i8"), np.arange(COUNT + 1, dtype="<i8")
    (folder / "numbers.idx").write_bytes(header + b"".join(each.tobytes() for each in tables))
    np.arange(COUNT, dtype="<i4").tofile(folder / "numbers.bin")
    return folder


def first_token(tokens):
    return int(tokens[0])


def loaders(data, shuffle, **splitting):
    numbers = StreamingDataset(data, shuffle=True, transform=first_token)
    blocks = StreamingDataset(data, item_loader=TokensLoader(2), shuffle=True, transform=first_token)
    datasets = {
        "default": numbers,
        "pickled": StreamingDataset(data, shuffle=shuffle, transform=first_token),
        "blocks": blocks,
        "weighted": CombinedStreamingDataset([numbers, blocks], weights=[0.7, 0.3]),
        "subsample": StreamingDataset(data, shuffle=True, subsample=0.5, transform=first_token),
        "split": train_test_split(numbers, [0.9, 0.1], **splitting)[1],
    }
    return {name: StreamingDataLoader(dataset, 9, seed=7) for name, dataset in datasets.items()}


def now_and_in_later_passes(loader):
    batches = take(loader, 2)
    loader.skip(3 * COUNT // 9)
    return batches + take(loader, 2)


def data_module(data):
    numbers = StreamingDataset(data, transform=first_token)
    return StreamingDataModule(numbers, val_split=0.1, batch_size=16, num_workers=0)


def fit(data, steps, checkpoint=None):
    model, trainer = Recorder(), quiet_trainer(max_steps=steps, limit_val_batches=0)
    trainer.fit(model, data_module(data), ckpt_path=checkpoint)
    return trainer, model.steps


def validate(module, checkpoint):
    model = Recorder()
    quiet_trainer(limit_val_batches=2).validate(model, module, ckpt_path=checkpoint, verbose=False)
    return [batch.tolist() for batch in model.validated]


def main(folder, data):
    folder.mkdir()
    shuffle = Shuffle(lanes=64)
    (folder / "shuffle.pickle").write_bytes(pickle.dumps(shuffle))
    expected = {"loaders": {}}
    for name, loader in loaders(data, shuffle).items():
        first = take(loader, 2)
        state = loader.state_dict()
        loader.load_state_dict(state)  # Or the next pass would be a new epoch.
        expected["loaders"][name] = {"first": first, "state": state, "next": now_and_in_later_passes(loader)}
    fit(data, 2)[0].save_checkpoint(folder / "trainer.ckpt")
    expected["trainer"] = fit(data, 4)[1]
    expected["validation"] = validate(data_module(data), folder / "trainer.ckpt")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), write_numbers(Path(scratch)))
