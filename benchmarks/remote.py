"""Streaming from a server on loopback: bytes downloaded, the cost of latency, and memory.

    python -m benchmarks.remote [--minio PROGRAM]

With `--minio` the data is in MinIO and is read over S3. Without, it is on a plain web server. Either way requests pass
through a proxy, in a process of its own, that counts bytes and can add a delay.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from headrace import Shuffle, StreamingDataLoader, StreamingDataset, Topology, optimize
from headrace.prefetcher.process import prefetchers
from tests.servers import Folder, s3_server
from tests.storage.datasets import wait_for_downloads
from tests.storage.web import FaultyProxy, WebServer, serve_file

SAMPLES, SAMPLE_BYTES, BATCH = 50_000, 20_000, 64
NODES = 8
# The default shuffle works on 1 GB at a time. This keeps its runs of 1 MB, and works on a 30th of the data.
SHUFFLE = Shuffle(lanes=32, window=1)
# Shorter runs, so that those in use and those fetched ahead come to about a tenth of the data.
SHUFFLE_FOR_SMALL_CACHE = Shuffle(lanes=32, window=1, run_bytes="250kB")
DELAY_SECONDS = 0.05
WARM_UP_BATCHES, TIMED_BATCHES, REPEATS = 100, 500, 3

FORK = multiprocessing.get_context("fork")


def make_samples(first: int) -> Iterator[dict]:
    random = np.random.default_rng(first)
    for number in range(first, first + 1000):
        yield {"id": number, "data": random.bytes(SAMPLE_BYTES)}


class Meter:
    """The proxy, seen from this process."""

    def __init__(self, folder: Folder, stack: ExitStack) -> None:
        self._pipe, far_end = FORK.Pipe()
        process = FORK.Process(target=self._serve, args=[folder, far_end], daemon=True)
        process.start()
        stack.callback(process.kill)
        self.folder = replace(folder, endpoint=self._pipe.recv())

    def take(self, delay: float = 0) -> int:
        """The bytes sent since the last call. From now on each request takes `delay` longer."""
        self._pipe.send(delay)
        return self._pipe.recv()

    @staticmethod
    def _serve(folder: Folder, pipe) -> None:
        web = WebServer(partial(serve_file, folder.served_from))
        with web, FaultyProxy(folder.endpoint or web.url) as proxy:
            pipe.send(proxy.url)
            while True:
                proxy.delay = pipe.recv()
                pipe.send(proxy.downloaded)
                proxy.requests.clear()


@contextmanager
def cold(folder: Folder, cache_dir: Path, shuffle: Shuffle = SHUFFLE, **options) -> Iterator[StreamingDataset]:
    """The dataset, with an empty cache. Afterwards, its downloads have ended."""
    options |= {"cache_dir": cache_dir, "storage_options": folder.storage_options}
    yield StreamingDataset(folder.url, shuffle=shuffle, drop_last=False, **options)
    wait_for_downloads()
    shutil.rmtree(cache_dir)


def bytes_of_all_nodes(meter: Meter, cache_dir: Path, stored: int) -> None:
    """Each node has its own cache. Plain iteration takes one epoch, where a loader would begin on the next too."""
    ids = []
    for node in range(NODES):
        with cold(meter.folder, cache_dir, topology=Topology(rank=node, world_size=NODES)) as dataset:
            ids += [sample["id"] for sample in dataset]
    assert sorted(ids) == list(range(SAMPLES))
    print(f"{NODES} nodes, one epoch: {meter.take() / stored:.3f} times the dataset downloaded")


def second_epoch(meter: Meter, cache_dir: Path, stored: int) -> None:
    with cold(meter.folder, cache_dir) as dataset:
        loader = StreamingDataLoader(dataset, BATCH)
        for epoch in (1, 2):
            assert sum(len(batch["id"]) for batch in loader) == SAMPLES
            wait_for_downloads()
            size = meter.take()
            print(f"One node, epoch {epoch}: {size:,} bytes downloaded, {size / stored:.3f} times the dataset")


def cost_of_latency(meter: Meter, cache_dir: Path) -> None:
    rates: dict[float, list[float]] = {0: [], DELAY_SECONDS: []}
    waits: dict[float, list[float]] = {0: [], DELAY_SECONDS: []}
    for delay in [*rates] * REPEATS:
        meter.take(delay)
        opened = time.perf_counter()
        with cold(meter.folder, cache_dir) as dataset:
            batches = iter(StreamingDataLoader(dataset, BATCH))
            next(batches)
            waits[delay].append(time.perf_counter() - opened)
            for _ in range(WARM_UP_BATCHES):
                next(batches)
            began = time.perf_counter()
            for _ in range(TIMED_BATCHES):
                next(batches)
            rates[delay].append(TIMED_BATCHES * BATCH * SAMPLE_BYTES / 1e6 / (time.perf_counter() - began))
    meter.take()
    for delay, each in rates.items():
        print(
            f"{delay * 1000:.0f} ms added to each request: {statistics.median(each):.0f} MB/s ({min(each):.0f} to "
            f"{max(each):.0f}), first batch after {statistics.median(waits[delay]):.2f} s"
        )
    print(f"Throughput with the delay: {statistics.median(rates[DELAY_SECONDS]) / statistics.median(rates[0]):.0%}")


def memory_and_files(meter: Meter, cache_dir: Path, stored: int) -> None:
    """The peak in each fifth of an epoch. Mapped pages of the cache are the kernel's to drop, so they don't count."""
    process, readings = psutil.Process(), []
    with cold(meter.folder, cache_dir, SHUFFLE_FOR_SMALL_CACHE, max_cache_size=stored // 10) as dataset:
        for number, _ in enumerate(StreamingDataLoader(dataset, BATCH)):
            if number % 20 == 0:
                prefetcher = psutil.Process(prefetchers.current.pid) if number else None
                sizes = [private_bytes(each) if each else 0 for each in (process, prefetcher)]
                readings.append((*sizes, process.num_fds(), bytes_under(cache_dir)))
    memory, prefetcher, files, cache = np.array([part.max(axis=0) for part in np.array_split(np.array(readings), 5)]).T
    print(f"A cache of {stored // 10 / 1e6:.0f} MB, {meter.take() / stored:.3f} times the dataset downloaded. Peaks:")
    print(f"  memory, MB: {memory // 10**6}\n  the prefetcher's, MB: {prefetcher // 10**6}")
    print(f"  open files: {files}\n  cache, MB:  {cache // 10**6}")


def private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def bytes_under(folder: Path) -> int:
    sizes = []
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                sizes.append(os.path.getsize(f"{parent}/{name}"))
            except FileNotFoundError:
                continue
    return sum(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", help="the minio program")
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        optimize(make_samples, range(0, SAMPLES, 1000), scratch / "data", num_workers=2)
        stored = bytes_under(scratch / "data")
        folder = Folder("http", "", "data", scratch)
        if arguments.minio:
            folder = Folder("s3", stack.enter_context(s3_server(arguments.minio)), "data").upload(scratch / "data")
        meter = Meter(folder, stack)
        print(f"{stored / 1e9:.1f} GB in samples of {SAMPLE_BYTES:,} bytes, over {folder.scheme}, with {SHUFFLE}")
        memory_and_files(meter, scratch / "cache", stored)
        bytes_of_all_nodes(meter, scratch / "cache", stored)
        second_epoch(meter, scratch / "cache", stored)
        cost_of_latency(meter, scratch / "cache")


if __name__ == "__main__":
    main()
