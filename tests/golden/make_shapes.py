"""Runs with buckets, schedules and another block size: `python -m tests.golden.make_shapes FILE`.

Run it once for each new version of the order or the state, into a new file. Never change an old one.
"""

import json
import sys
import tempfile
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np

from headrace import Buckets, CombinedStreamingDataset, Shuffle, StreamingDataLoader, StreamingDataset, TokensLoader


def first_tokens(samples):
    return [int(np.ravel(each)[0]) for each in samples]


def loaders(folder, block_size):
    if not (path := folder / "tokens.npy").exists():
        np.save(path, np.arange(40_000, dtype=np.int32))
    blocks = StreamingDataset(path, item_loader=TokensLoader(block_size))
    documents = [[number] * (1 + number * 7919 % 53) for number in range(5000)]
    sources, weights = {"a": documents, "b": range(9000, 9100)}, {0: [1, 0], 5: [3, 1], 30: [1, 3]}
    planned = CombinedStreamingDataset(sources, weights=weights, interpolate="cosine")
    options = {"shuffle": Shuffle(lanes=2, window=2, run_bytes=400), "collate_fn": first_tokens}
    return {
        "budget": StreamingDataLoader(documents, buckets=Buckets(budget=200), **options),
        "planned, with a ramp": StreamingDataLoader(planned, global_batch_size={0: 4, 15: 9}, **options),
        "planned, by source": StreamingDataLoader(planned, 6, buckets=Buckets(), **options),
        "recut": StreamingDataLoader(blocks, 8, **options),
    }


def take(loader, steps):
    return list(islice(chain.from_iterable(repeat(loader)), steps))


def main(file):
    saved = {}
    with tempfile.TemporaryDirectory() as folder:
        for (name, first), second in zip(
            *(loaders(Path(folder), 5).items(), loaders(Path(folder), 9).values()), strict=True
        ):
            take(first, 8)
            second.load_state_dict(first.state_dict())
            batches = iter(second)
            list(islice(batches, 3))
            saved[name] = {"state": second.state_dict(), "next": list(islice(batches, 30))}
    Path(file).write_text(json.dumps(saved) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
