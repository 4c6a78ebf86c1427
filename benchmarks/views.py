"""What columns and views cost, on documents and on a Parquet table of so many samples.

    python -m benchmarks.views [SAMPLES [documents | small_dicts | tables | downloads ...]]

Rates are rows a second of CPU time, shuffled, from the page cache, with no workers. Each is the median of three runs
that take turns with the parent's. Downloads are counted by a proxy before a server on loopback, on 100 MB.
"""

import logging
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

from benchmarks.remote import Meter, bytes_under
from benchmarks.scale import in_a_fork, own_megabytes, served
from headrace import StreamingDataLoader, StreamingDataset, optimize
from tests.samples import claim, write
from tests.storage.datasets import wait_for_downloads

WRITTEN, BLOCK, WINDOW, SECONDS = 50_000, 2048, 96, 0.4

rng = np.random.default_rng(0)


def made(label: str, make: Callable[[], Any]) -> Any:
    def watch() -> None:
        while not done.wait(0.01):
            seen.append(own_megabytes())

    done, seen = threading.Event(), [own_megabytes()]
    threading.Thread(target=watch).start()
    began, result = time.perf_counter(), make()
    done.set()
    print(f"{label}: {time.perf_counter() - began:.2f} s, {max(seen) - seen[0]:,.0f} MB more at the peak", flush=True)
    return result


def rates(*loaders: tuple[Iterable[Any], float]) -> list[float]:
    """Each loader comes with the rows in one of its batches. The first run of each warms it up."""

    def rate(batches: Iterable[Any], rows: float) -> float:
        began = time.process_time()
        count = next(n for n, _ in enumerate(batches, 1) if time.process_time() - began > SECONDS)
        return count * rows / (time.process_time() - began)

    def endless(loader: Iterable[Any]) -> Iterable[Any]:
        while True:
            yield from loader

    running = [(endless(loader), rows) for loader, rows in loaders]
    for batches, _ in running:
        sum(1 for _ in islice(batches, 300))
    runs = [[rate(*each) for each in running] for _ in range(3)]
    return list(map(statistics.median, zip(*runs, strict=True)))


def beside(label: str, view: tuple[Iterable[Any], float], parent: tuple[Iterable[Any], float]) -> None:
    ours, theirs = rates(view, parent)
    print(f"{label}: {ours:,.0f} a second, {ours / theirs:.0%} of {theirs:,.0f}", flush=True)


def loaded(dataset: Any, batch_size: int, rows: float = 1, **options: Any) -> tuple[Iterable[Any], float]:
    return StreamingDataLoader(dataset, batch_size, shuffle=True, **options), batch_size * rows


def documents(folder: Path, count: int) -> None:
    lengths = rng.lognormal(6, 1, WRITTEN).astype(int) + 1
    write(folder, (np.ones(each, "u2") for each in lengths), tokens=True, chunk_bytes=1 << 26)
    whole = StreamingDataset(claim(folder, count // WRITTEN))
    lengths = made("The lengths of documents", lambda: whole.column(len))
    made("The same again", lambda: whole.column(len))
    half = made("A filter that keeps half", lambda: whole.select(rng.random(count) < 0.5))
    mean = half.column(len).mean()
    cut = made("Cutting that into blocks", lambda: half.blocks(BLOCK))
    packed = made("Packing it", lambda: half.blocks(BLOCK, packing="best_fit"))
    print(f"Packing wastes {1 - mean * len(half) / BLOCK / len(packed):.2%}")
    for label, view in (("Cut", cut), ("Packed", packed)):
        beside(f"{label} documents", loaded(view, 32, BLOCK / mean), loaded(half, 128, collate_fn=len))


def small_dicts(folder: Path, count: int) -> None:
    samples = ({"id": n, "label": n % 1000, "x": rng.random(32, "f4"), "text": f"number {n}"} for n in range(WRITTEN))
    whole = StreamingDataset(claim(write(folder, samples, chunk_bytes=1 << 26), count // WRITTEN))
    labels = made("A field of small dicts", lambda: whole.column("label"))
    views = {
        "select": lambda: whole.select(rng.random(count) < 0.5),
        "join with an array": lambda: whole.join({"score": rng.random(count, "f4")}),
        "resample": lambda: whole.resample(balance=labels // 10 * (labels > 500)),
        "exclude 1%": lambda: whole.exclude(rng.integers(0, count, count // 100)),
    }
    views = {label: made(f"Making {label}", make) for label, make in views.items()}
    for label, view in views.items():
        beside(label, loaded(view, 256), loaded(whole, 256))
    beside("windows", loaded(whole.windows(WINDOW), 32, WINDOW), loaded(whole, 256))
    for label, dataset in (("no view", whole), ("a joined array", views["join with an array"])):
        batches = iter(StreamingDataLoader(dataset, 256, shuffle=True, num_workers=1, multiprocessing_context="spawn"))
        next(batches)
        memory = max(each.memory_info().rss - each.memory_info().shared for each in psutil.Process().children())
        print(f"A spawned worker's own memory with {label}: {memory / 1e6:.0f} MB")
        del batches


class InMemory:
    def __init__(self, series: Any, count: int) -> None:
        self._series, self._count = series, count

    def __len__(self) -> int:
        return self._count - WINDOW + 1

    def __getitem__(self, start: int) -> Any:
        if isinstance(self._series, dict):
            return {name: each[start : start + WINDOW] for name, each in self._series.items()}
        return self._series[start : start + WINDOW]


def tables(folder: Path, count: int) -> None:
    folder.mkdir()
    series = rng.random((1_000_000, 8), "f4")
    fields = {f"x{number}": series[:, number].copy() for number in range(8)}
    pq.write_table(pa.table(fields), folder / "0.parquet", row_group_size=100_000)
    for number in range(1, count // len(series)):
        os.link(folder / "0.parquet", folder / f"{number}.parquet")
    made("A Parquet column", lambda: StreamingDataset(folder).column("x3"))
    np.save(folder / "series.npy", series)
    write(folder / "native", ({"x": row} for row in series[:200_000]))
    for name, same in (("0.parquet", fields), ("series.npy", series), ("native", {"x": series})):
        in_memory = DataLoader(InMemory(same, len(series)), 64, shuffle=True), 64
        beside(
            f"Windows of {name}, against RAM", loaded(StreamingDataset(folder / name).windows(WINDOW), 64), in_memory
        )


def downloads(folder: Path, _: int) -> None:
    def read(view: Callable[[StreamingDataset], Any], meter: Meter) -> None:
        with tempfile.TemporaryDirectory() as cache:
            dataset = view(StreamingDataset(meter.folder.url, cache_dir=cache))
            sum(StreamingDataLoader(dataset, 64, shuffle=True, collate_fn=len))
            wait_for_downloads()

    with ExitStack() as stack:
        meter = served(folder, 50_000, 2000, stack)
        stored = bytes_under(folder / "data")
        in_a_fork(partial(read, lambda each: each.select(rng.random(len(each)) < 0.5), meter))
        print(f"A filter that keeps half downloads {meter.take() / stored:.3f} times the stored bytes")
        optimize(lambda row: {"more": row[:200]}, StreamingDataset(folder / "data"), folder / "data/side")
        in_a_fork(partial(read, lambda each: each.join(f"{meter.folder.url}/side"), meter))
        print(f"A join downloads {meter.take() / bytes_under(folder / 'data'):.3f} times the stored bytes of both")


def main(count: int, *names: str) -> None:
    logging.disable(logging.WARNING)
    for part in (documents, small_dicts, tables, downloads):
        if names and part.__name__ not in names:
            continue
        with tempfile.TemporaryDirectory(prefix="headrace-benchmark-") as temporary:
            os.environ["XDG_CACHE_HOME"] = f"{temporary}/cache"
            in_a_fork(partial(part, Path(temporary, "files"), count))


if __name__ == "__main__":
    main(int(float(sys.argv[1])) if sys.argv[1:] else 10**7, *sys.argv[2:])
