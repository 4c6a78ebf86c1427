"""What reading runs in pieces costs, against whole runs: bytes downloaded, and the speed of remote and local reads.

    python -m benchmarks.shuffle_cost

The data is 300 MB, on a web server on loopback. 4 lanes make that 19 times the working set, and 256 lanes open all
of it at once. Each node has an empty cache of its own. The small cache is too small to fetch runs whole.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.remote import DELAY_SECONDS, Meter, bytes_under, cold
from headrace import Shuffle, StreamingDataLoader, StreamingDataset, Topology, optimize
from tests.servers import Folder

BYTES, BATCH, REPEATS = 300_000_000, 256, 3
SMALL_CACHE = 180_000_000


def make_samples(size: int, first: int) -> Iterator[np.ndarray]:
    yield from np.random.default_rng(first).integers(256, size=(1000, size), dtype=np.uint8)


def downloaded(meter: Meter, cache_dir: Path, shuffle: Shuffle, nodes: int, **options) -> int:
    """Plain iteration takes one epoch, where a loader would begin on the next too."""
    meter.take()
    for node in range(nodes):
        with cold(meter.folder, cache_dir, shuffle, topology=Topology(rank=node, world_size=nodes), **options) as data:
            sum(1 for _ in data)
    return meter.take()


def rate(dataset: StreamingDataset, clock=time.perf_counter) -> float:
    """Thousands of samples a second, over an epoch."""
    began, loader = clock(), StreamingDataLoader(dataset, BATCH)
    return sum(map(len, loader)) / (clock() - began) / 1000


def measure(size: int, stack: ExitStack) -> None:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    data, cache_dir = scratch / "data", scratch / "cache"
    optimize(partial(make_samples, size), range(BYTES // size // 1000), data, num_workers=0)
    meter, stored = Meter(Folder("http", "", "data", scratch), stack), bytes_under(data)
    for lanes in (4, 256):
        for name, shuffle in (("pieces", Shuffle(lanes=lanes)), ("whole runs", Shuffle(lanes=lanes, window=4))):
            one, four = (downloaded(meter, cache_dir, shuffle, nodes) / stored for nodes in (1, 4))
            tight = downloaded(meter, cache_dir, shuffle, 1, max_cache_size=SMALL_CACHE) / stored if lanes == 4 else 0
            meter.take(DELAY_SECONDS)
            with cold(meter.folder, cache_dir, shuffle) as dataset:
                remote = rate(dataset)
            local = max(rate(StreamingDataset(data, shuffle=shuffle), time.process_time) for _ in range(REPEATS))
            cells = f"{one:.2f} | {four:.2f} | {f'{tight:.2f}' if tight else ''} | {remote:.0f}k | {local:.0f}k"
            print(f"| {size:,} | {lanes} | {name} | {cells} |", flush=True)


def main() -> None:
    print("| Bytes each | Lanes | Reads | 1 node | 4 nodes | Small cache | Remote, a second | Local, a CPU second |")
    print("|---" * 8 + "|")
    for size in (500, 3000):
        with ExitStack() as stack:
            measure(size, stack)


if __name__ == "__main__":
    main()
