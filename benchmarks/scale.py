"""What should not change with size, and what mixing and monitoring cost.

    python -m benchmarks.scale [PART ...]

The parts are named in `PARTS`, and all run by default. Downloads are counted by a proxy before a server on loopback.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.compare.data import BLOCK, DATASETS, Data
from benchmarks.compare.loaders import Headrace
from benchmarks.remote import Meter, bytes_under
from headrace import (
    CombinedStreamingDataset,
    DataMonitor,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    StreamingSampler,
    TokensLoader,
    Topology,
    optimize,
)
from headrace.lightning.example import TinyLanguageModel
from tests.samples import claim, write
from tests.servers import Folder
from tests.storage.datasets import wait_for_downloads
from tests.training import quiet_trainer

REPEATS = 5


def in_a_fork(measure: Callable[[], Any]) -> Any:
    """So that no measurement inherits another's memory or verified frames."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(measure()))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join()


def medians(*measures: Callable[[], tuple[float, ...]]) -> list[list[float]]:
    """Of each measure. They take turns, so that a slow minute of the machine falls on all alike."""
    rounds = [[in_a_fork(measure) for measure in measures] for _ in range(REPEATS)]
    return np.median(rounds, axis=0).tolist()


def own_megabytes() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def opened(data: Data, folder: Path, **options: Any) -> StreamingDataset:
    return StreamingDataset(
        folder, item_loader=TokensLoader(BLOCK) if data.is_tokens else None, shuffle=True, **options
    )


def epoch(make: Callable[[], Any], batch_size: int, most: int | None = None) -> tuple[float, float]:
    """Samples a second, and the megabytes that the process has gained."""
    before, began = own_megabytes(), time.perf_counter()
    loader = StreamingDataLoader(make(), batch_size)
    batches = sum(1 for _ in islice(loader, most))
    return batches * batch_size / (time.perf_counter() - began), own_megabytes() - before


def first_ids(folder: Path, step: int) -> tuple[float, float]:
    saver = StreamingSampler(StreamingDataset(folder), 256)
    saver.skip(step)
    before, began = own_megabytes(), time.perf_counter()
    sampler = StreamingSampler(StreamingDataset(folder), 256)
    sampler.load_state_dict(saver.state_dict())
    next(iter(sampler))
    return time.perf_counter() - began, own_megabytes() - before


def a_billion(folder: Path) -> None:
    claim(write(folder, range(10_000)), copies=100_000)
    for step in (0, 3_000_000, 10**10):
        ((seconds, megabytes),) = medians(partial(first_ids, folder, step))
        print(f"10^9 samples in 100,000 chunks, to the first ids at step {step:,}: {seconds:.3f} s, {megabytes:.0f} MB")


def ten_times(data: Data, folder: Path) -> None:
    places = {times: folder / f"{data.name}-{times}" for times in (1, 10)}
    for times, place in places.items():
        Headrace().write(replace(data, count=data.count * times), str(place))
    measures = (partial(epoch, partial(opened, data, place), data.batch_size) for place in places.values())
    for times, (rate, megabytes) in zip(places, medians(*measures), strict=True):
        print(f"{data.name}, {data.count * times:,} samples: {rate:,.0f} samples/s, {megabytes:.0f} MB")


def mixtures(data: Data, folder: Path) -> None:
    """The same amount of data, in one source and in eight."""
    parts = [folder / f"{data.name}-part-{number}" for number in range(8)]
    for part in parts:
        Headrace().write(replace(data, count=data.count // 8), str(part))

    def mix(count: int) -> CombinedStreamingDataset:
        sources = [opened(data, parts[number % 8], name=f"s{number}") for number in range(count)]
        return CombinedStreamingDataset(sources, weights=[10 + number for number in range(count)])

    (one, _), (eight, _), (hundred, _) = medians(
        partial(epoch, partial(opened, data, folder / f"{data.name}-1"), data.batch_size),
        partial(epoch, partial(mix, 8), data.batch_size),
        partial(epoch, partial(mix, 100), data.batch_size, 1),
    )
    first = data.batch_size / hundred
    print(f"{data.name}, a mix of 8: {eight:,.0f} samples/s, {eight / one:.0%} of one source's {one:,.0f}")
    print(f"{data.name}, a mix of 100: {first:.2f} s to the first batch")


class TimedMonitor(DataMonitor):
    """Two runs differ by more than the monitor costs, so its hooks are timed instead."""

    seconds = 0.0

    def on_train_batch_start(self, *arguments: Any) -> None:
        self._timed(super().on_train_batch_start, arguments)

    def on_train_batch_end(self, *arguments: Any) -> None:
        self._timed(super().on_train_batch_end, arguments)

    def _timed(self, hook: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        began = time.perf_counter()
        hook(*arguments)
        self.seconds += time.perf_counter() - began


def under_a_trainer(folder: Path) -> tuple[float, float, float]:
    steps, monitor = 500, TimedMonitor()
    data = StreamingDataModule(folder / "tokens-1", item_loader=TokensLoader(65), batch_size=32, num_workers=0)
    model, began = TinyLanguageModel(), time.perf_counter()
    model.loss = lambda blocks, loss=model.loss: loss(blocks % 256)
    quiet_trainer(max_steps=steps, log_every_n_steps=250, callbacks=[monitor]).fit(model, data)
    seconds = time.perf_counter() - began
    return seconds / steps, monitor.metrics["data/wait_share"], monitor.seconds / seconds


def sizes_and_mixtures(folder: Path) -> None:
    a_billion(folder / "billion")
    for data in (DATASETS["tokens"], DATASETS["dicts"]):
        ten_times(data, folder)
        mixtures(data, folder)
    step, waiting, monitoring = in_a_fork(lambda: under_a_trainer(folder))
    print(f"A Trainer step of {step * 1000:.1f} ms: {waiting:.1%} waiting for data, {monitoring:.2%} in DataMonitor")


def noise(size: int, seed: int) -> Any:
    yield from np.random.default_rng(seed).integers(256, size=(100, size), dtype=np.uint8)


def served(folder: Path, count: int, size: int, stack: ExitStack) -> Meter:
    optimize(partial(noise, size), range(count // 100), folder / "data", num_workers=0)
    return Meter(Folder("http", "", "data", folder), stack)


def downloaded(meter: Meter, steps: int | None, batch_size: int = 32, **options: Any) -> int:
    """The bytes that one rank with an empty cache has fetched, once its prefetcher has come to rest."""

    def read() -> None:
        with tempfile.TemporaryDirectory() as cache:
            dataset = StreamingDataset(meter.folder.url, shuffle=True, cache_dir=cache, **options)
            batches = iter(StreamingDataLoader(dataset, batch_size))
            sum(1 for _ in islice(batches, steps))
            wait_for_downloads()

    in_a_fork(read)
    return meter.take()


def one_rank_of_many(folder: Path) -> None:
    with ExitStack() as stack:
        meter = served(folder, 200_000, 10_000, stack)
        for ranks, per_node in ((1024, 8), (1024, 1)):
            size = downloaded(meter, 1, topology=Topology(rank=5, world_size=ranks, ranks_per_node=per_node))
            print(f"One rank of {ranks:,}, {per_node} a node, on 2 GB: {size / 1e6:.0f} MB for a first batch of 0.3 MB")


def four_nodes(folder: Path) -> None:
    for size in (1000, 10_000, 100_000):
        with ExitStack() as stack:
            meter = served(place := folder / str(size), 262_000_000 // size, size, stack)
            first, whole = (
                sum(downloaded(meter, steps, topology=Topology(rank=node, world_size=4)) for node in range(4))
                / bytes_under(place / "data")
                for steps in (1, None)
            )
            print(f"4 nodes, 262 MB of {size:,}-byte samples: {first:.2f} times by step 1, {whole:.2f} in an epoch")


def many_ranks(folder: Path) -> None:
    def first_batch(ranks: int) -> tuple[float]:
        began = time.process_time()
        dataset = StreamingDataset(f"local:{folder}", shuffle=True, topology=Topology(3, ranks, 8))
        next(iter(StreamingDataLoader(dataset, 32)))
        wait_for_downloads()
        prefetcher = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        return (time.process_time() - began + prefetcher,)

    claim(write(folder, range(100_000)), copies=10_000)
    (few,), (many,) = medians(partial(first_batch, 16), partial(first_batch, 16_384))
    print(f"CPU time for the first batch and the prefetcher's plan: {few:.2f} s on 16 ranks, {many:.2f} s on 16,384")


def rare_source(folder: Path) -> None:
    """Weight 0.0005 beside a source that keeps the cache full."""

    def read(meter: Meter) -> int:
        with tempfile.TemporaryDirectory() as cache:
            places = f"local:{folder / 'common'}", meter.folder.url
            sources = [StreamingDataset(each, shuffle=True, cache_dir=cache, max_cache_size="200MB") for each in places]
            mix = CombinedStreamingDataset(sources, weights=[0.9995, 0.0005], epoch_size=1_000_000)
            sizes = StreamingDataLoader(mix, 256, collate_fn=lambda rows: sum(len(r) for r in rows if len(r) > 100))
            given = sum(sizes)
            wait_for_downloads()
            return given

    optimize(partial(noise, 100), range(1000), folder / "common", num_workers=0)
    for size in (10_000, 30_000, 110_000):
        with ExitStack() as stack:
            meter = served(folder / str(size), 10**9 // size, size, stack)
            given = in_a_fork(partial(read, meter))
            print(f"A rare source of {size:,}-byte samples downloads {meter.take() / given:.1f} times what it gives")


def many_sources(folder: Path) -> None:
    def resume(count: int) -> tuple[float]:
        sources = [whole.select(range(number, number + 5000)) for number in range(count)]
        saver = StreamingDataLoader(CombinedStreamingDataset(sources, weights=[1] * count), 64, shuffle=True)
        saver.skip(1000)
        state, began = saver.state_dict(), time.process_time()
        loader = StreamingDataLoader(CombinedStreamingDataset(sources[::-1], weights=[1] * count), 64, shuffle=True)
        loader.load_state_dict(state)
        next(iter(loader))
        return (time.process_time() - began,)

    whole = StreamingDataset(write(folder, range(10_000)))
    (few,), (many,) = medians(partial(resume, 250), partial(resume, 1000))
    print(f"CPU time to resume, with the first batch: {few:.2f} s for 250 sources, {many:.2f} s for 1,000")


def many_files(folder: Path) -> None:
    def reopen() -> float:
        began = time.process_time()
        StreamingDataset(folder / "data", cache_dir=folder / "cache")
        return time.process_time() - began

    def worker_megabytes(pattern: str) -> float:
        dataset = StreamingDataset(f"{folder}/data/{pattern}", shuffle=True, cache_dir=folder / "cache")
        batches = iter(StreamingDataLoader(dataset, 32, num_workers=1, multiprocessing_context="spawn"))
        next(batches)
        return max(child.memory_full_info().uss for child in psutil.Process().children()) / 1e6

    pq.write_table(pa.table({"id": range(10), "text": ["some text"] * 10}), sink := pa.BufferOutputStream())
    (folder / "data").mkdir(parents=True)
    for number in range(100_000):
        (folder / "data" / f"part-{number:05}.parquet").write_bytes(sink.getvalue())
    first, again = (in_a_fork(reopen) for _ in range(2))
    print(f"CPU time to open 100,000 Parquet files: {first:.1f} s, and {again:.1f} s to open them again")
    few, many = (in_a_fork(partial(worker_megabytes, pattern)) for pattern in ("part-0*.parquet", "*.parquet"))
    print(f"A worker's memory: {few:.0f} MB on 10,000 files, {many:.0f} MB on 100,000")


PARTS = sizes_and_mixtures, one_rank_of_many, four_nodes, many_ranks, rare_source, many_sources, many_files


def main(*names: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    parts = {part.__name__: part for part in PARTS}
    if unknown := set(names) - parts.keys():
        sys.exit(f"There is no part {min(unknown)}. Choose among {', '.join(parts)}.")
    for name in names or parts:
        with tempfile.TemporaryDirectory(prefix="headrace-benchmark-") as temporary:
            os.environ["XDG_CACHE_HOME"] = f"{temporary}/default-cache"
            parts[name](Path(temporary, "files"))


if __name__ == "__main__":
    main(*sys.argv[1:])
