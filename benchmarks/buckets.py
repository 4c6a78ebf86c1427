"""What buckets save and cost, on documents with log-normal lengths.

    python -m benchmarks.buckets [padding | rate | resume | downloads ...]

Downloads are counted by a proxy before a server on loopback.
"""

import logging
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.remote import Meter, bytes_under
from benchmarks.scale import in_a_fork, medians
from benchmarks.views import rates
from headrace import Buckets, CombinedStreamingDataset, PadCollate, StreamingDataLoader, StreamingDataset, Topology
from tests.samples import claim, write
from tests.servers import Folder
from tests.storage.datasets import wait_for_downloads

WRITTEN, TOKENS_FOR_A_RANK = 100_000, 32_768


def documents(folder: Path, count: int = WRITTEN, dtype: str = "u2") -> Path:
    lengths = np.random.default_rng(0).lognormal(6, 1, count).astype(int).clip(8, 8192)
    most = np.iinfo(dtype).max
    return write(folder, (np.full(each, most, dtype) for each in lengths), tokens=True, chunk_bytes=1 << 26)


def padding(folder: Path) -> None:
    def share(**options: Any) -> float:
        loader = StreamingDataLoader(dataset, shuffle=True, collate_fn=lambda each: list(map(len, each)), **options)
        batches = list(loader)
        return 1 - sum(map(sum, batches)) / sum(len(each) * max(each) for each in batches)

    dataset = StreamingDataset(documents(folder))
    print(f"Padding in plain batches of 16: {share(batch_size=16):.1%}")
    for ranks in (1, 8):
        budget = TOKENS_FOR_A_RANK * ranks
        print(f"Padding with a budget of {budget:,}: {share(buckets=Buckets(budget=budget)):.1%}")


def rate(folder: Path) -> None:
    dataset = StreamingDataset(documents(folder))
    for name, collate in (("PadCollate", PadCollate()), ("no collation", len)):
        make = partial(StreamingDataLoader, dataset, shuffle=True, collate_fn=collate)
        bucketed = make(buckets=Buckets(budget=TOKENS_FOR_A_RANK))
        size = len(dataset) / len(bucketed)
        ours, plain = rates((bucketed, size), (make(round(size)), round(size)))
        print(f"With {name}: {ours:,.0f} samples a second, {ours / plain:.0%} of plain batches of as many")


def resume(folder: Path) -> None:
    def opened(is_mixed: bool) -> StreamingDataLoader:
        dataset = StreamingDataset(folder)
        mixture = CombinedStreamingDataset([dataset], weights=[1]) if is_mixed else dataset
        buckets = Buckets(budget=8 * TOKENS_FOR_A_RANK)
        return StreamingDataLoader(mixture, shuffle=True, buckets=buckets, collate_fn=len, topology=Topology(0, 8, 8))

    def state_at(is_mixed: bool, step: int) -> dict[str, Any]:
        loader = opened(is_mixed)
        loader.skip(step)
        return loader.state_dict()

    def seconds(is_mixed: bool, state: dict[str, Any]) -> tuple[float]:
        began = time.perf_counter()
        loader = opened(is_mixed)
        loader.load_state_dict(state)
        next(iter(loader))
        return (time.perf_counter() - began,)

    claim(documents(folder), 10**8 // WRITTEN)
    for is_mixed, step in ((False, 10), (False, 250_000), (True, 100_000)):
        state = in_a_fork(partial(state_at, is_mixed, step))
        ((taken,),) = medians(partial(seconds, is_mixed, state))
        where = f"step {step:,}{' of a mixture' * is_mixed}, {state['drawn']:,} samples in"
        print(f"10^8 samples, from opening to the first batch at {where}: {taken:.2f} s")


def downloads(folder: Path) -> None:
    def read(meter: Meter, node: int, options: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as cache:
            dataset = StreamingDataset(meter.folder.url, shuffle=True, cache_dir=cache, topology=Topology(node, 8))
            sum(StreamingDataLoader(dataset, collate_fn=len, **options))
            wait_for_downloads()

    stored = bytes_under(documents(folder / "data", 400_000, "u4"))
    with ExitStack() as stack:
        meter = Meter(Folder("http", "", "data", folder), stack)
        runs = {"plain batches": {"batch_size": 384}}
        runs |= {f"{n} ranks' budget on each": {"buckets": Buckets(budget=8 * n * TOKENS_FOR_A_RANK)} for n in (8, 1)}
        for name, options in runs.items():
            for node in range(8):
                in_a_fork(partial(read, meter, node, options))
            print(f"8 nodes, {name}: {meter.take() / stored:.2f} times the {stored / 1e6:,.0f} MB")


def main(*names: str) -> None:
    logging.disable(logging.WARNING)
    for part in (padding, rate, resume, downloads):
        if part.__name__ in names or not names:
            with tempfile.TemporaryDirectory(prefix="headrace-benchmark-") as temporary:
                os.environ["XDG_CACHE_HOME"] = f"{temporary}/cache"
                in_a_fork(partial(part, Path(temporary, "files")))


if __name__ == "__main__":
    main(*sys.argv[1:])
