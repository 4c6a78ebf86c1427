"""Other tools' data, read in place: the rate beside their own loaders, and what compressed shards cost many nodes.

    python -m benchmarks.foreign

It needs LitData and MosaicML Streaming: see docs/formats.md. All data is written by those tools. Rates are for a
shuffled epoch from the page cache, from its first batch on, as the median of three runs that take turns.
"""

import atexit
import logging
import multiprocessing
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import litdata
import numpy as np
import torch

from headrace import Shuffle, StreamingDataLoader, StreamingDataset, TokensLoader, Topology
from tests.formats import writers
from tests.formats.mosaic import import_streaming
from tests.storage.web import WebServer, serve_file

REPEATS, MOST_SECONDS, PATIENCE_SECONDS, BLOCK = 3, 1.5, 60, 2049
# A model at a 256th of the size: shards of 256 kB stand for the usual 64 MB, and the shuffle's runs shrink with them.
SCALE, SHARDS, PER_SHARD, GLOBAL_BATCH = 256, 512, 128, 512
SHARD_BYTES = (64 << 20) // SCALE

streaming = import_streaming()
rng = np.random.default_rng(0)


def write_mds(folder: Path, columns: dict[str, str], samples: Iterable[dict], **options) -> Path:
    with streaming.MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return folder


def mds_workloads() -> Iterator[tuple[str, int, dict[str, str], Iterable[dict]]]:
    records = ({"id": n, "label": n % 1000, "text": "x" * 180} for n in range(300_000))
    yield "200-byte records", 256, {"id": "int", "label": "int", "text": "str"}, records
    blocks = ({"tokens": rng.integers(0, 50_000, BLOCK, np.int32)} for _ in range(40_000))
    yield "blocks of 2,049 int32", 32, {"tokens": f"ndarray:int32:{BLOCK}"}, blocks
    pairs = ({"image": rng.bytes(110_000), "text": f"caption {n}"} for n in range(6000))
    yield "110 kB of bytes and a caption", 64, {"image": "bytes", "text": "str"}, pairs


def rate(make_loader: Callable[[], Iterable], batch_size: int) -> float:
    """In a process of its own, since a loader that is left in mid-epoch keeps threads and workers running."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=measure, args=(make_loader, batch_size, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(PATIENCE_SECONDS):
            raise TimeoutError(f"{make_loader} has not finished after {PATIENCE_SECONDS} s.")
        return receiver.recv()
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()


def measure(make_loader: Callable[[], Iterable], batch_size: int, sender: Connection) -> None:
    os.setpgid(0, 0)
    atexit._clear()
    batches = iter(make_loader())
    next(batches)
    began, count = time.perf_counter(), 0
    for _ in batches:
        count += batch_size
        if time.perf_counter() - began > MOST_SECONDS:
            break
    seconds = time.perf_counter() - began
    atexit._run_exitfuncs()  # Mosaic's loader frees its shared memory there.
    sender.send(count / seconds)
    signal.pause()


def compare(label: str, batch_size: int, ours: Callable[[int], Iterable], theirs: Callable[[int], Iterable]) -> None:
    for workers in (0, 2):
        runs = [[rate(partial(make, workers), batch_size) for make in (ours, theirs)] for _ in range(REPEATS)]
        our_rate, their_rate = map(statistics.median, zip(*runs, strict=True))
        figures = f"{our_rate:,.0f} | {their_rate:,.0f} | {our_rate / their_rate:.1f}"
        print(f"| {label} | {batch_size} | {workers} | {figures} |", flush=True)


def our_loader(folder: Path, batch_size: int, item_loader: TokensLoader | None, workers: int) -> Iterable:
    dataset = StreamingDataset(folder, item_loader=item_loader)
    return StreamingDataLoader(dataset, batch_size, shuffle=True, num_workers=workers)


def mosaic_loader(folder: Path, batch_size: int, workers: int) -> Iterable:
    dataset = streaming.StreamingDataset(local=str(folder), batch_size=batch_size, shuffle=True)
    return torch.utils.data.DataLoader(dataset, batch_size, num_workers=workers)


def litdata_loader(folder: Path, workers: int) -> Iterable:
    dataset = litdata.StreamingDataset(str(folder), item_loader=litdata.TokensLoader(BLOCK), shuffle=True)
    return litdata.StreamingDataLoader(dataset, batch_size=32, num_workers=workers)


def rates(root: Path) -> None:
    print("| Data | Batch | Workers | headrace, samples/s | Its own loader | Ratio |\n|---|---|---|---|---|---|")
    for number, (label, batch_size, columns, samples) in enumerate(mds_workloads()):
        folder = write_mds(root / f"mds{number}", columns, samples)
        ours = partial(our_loader, folder, batch_size, None)
        compare(f"MDS, {label}", batch_size, ours, partial(mosaic_loader, folder, batch_size))
        shutil.rmtree(folder)
    documents = (torch.from_numpy(rng.integers(0, 50_000, 20_000, np.int32)) for _ in range(8000))
    folder = writers.litdata(root / "litdata", documents, tokens=True, chunk_size=BLOCK * 8012)
    ours = partial(our_loader, folder, 32, TokensLoader(BLOCK))
    compare("LitData, blocks of 2,049 int32", 32, ours, partial(litdata_loader, folder))
    shutil.rmtree(folder)


def epoch_on_nodes(root: Path, nodes: int, shuffle: Shuffle) -> tuple[np.ndarray, int]:
    """The ids in each step, and the bytes of shards that were served. Each node has a cache of its own."""
    served = []

    def respond(handler) -> None:
        if handler.path.endswith(".zstd") and handler.headers["Range"] != "bytes=0-0":
            served.append(int(handler.headers["Range"].rpartition("-")[2]) + 1)
        serve_file(root, handler)

    ids = []
    with WebServer(respond) as server:
        for node in range(nodes):
            with tempfile.TemporaryDirectory() as cache:
                dataset = StreamingDataset(f"{server.url}/packed", columns=["id"], cache_dir=cache)
                # Fetching ahead runs on into the next epoch, which in so small a model would be most of it.
                dataset._headrace_source.reader.wants_hints = False
                options = {"global_batch_size": GLOBAL_BATCH, "shuffle": shuffle, "topology": Topology(node, nodes, 1)}
                ids.append(np.stack([batch["id"] for batch in StreamingDataLoader(dataset, **options)]))
    return np.concatenate(ids, axis=1), sum(served)


def many_nodes(root: Path) -> None:
    size = SHARD_BYTES // PER_SHARD - 24
    samples = ({"id": n, "data": rng.bytes(size // 2).hex()} for n in range(SHARDS * PER_SHARD))
    folder = write_mds(
        root / "packed", {"id": "int", "data": "str"}, samples, size_limit=SHARD_BYTES, compression="zstd"
    )
    stored = sum(path.stat().st_size for path in folder.glob("*.zstd"))
    edges = StreamingDataset(folder)._headrace_source.unit_edges

    def variety(steps: np.ndarray) -> float:
        return statistics.mean(len(set(step)) for step in edges.searchsorted(steps, "right").tolist())

    print(f"\n{len(edges) - 1} shards under zstd, one epoch, {GLOBAL_BATCH} samples a step.\n")
    print("| Nodes | Shuffle | Shards in a step | Downloaded / stored |\n|---|---|---|---|")
    shuffles = {
        "default": Shuffle(run_bytes=1_000_000 // SCALE),
        "64 lanes": Shuffle(lanes=64, window=1, run_bytes=SHARD_BYTES),
    }
    for nodes in (8, 64):
        for label, shuffle in shuffles.items():
            steps, downloaded = epoch_on_nodes(root, nodes, shuffle)
            assert len(np.unique(steps)) == edges[-1]
            print(f"| {nodes} | {label} | {variety(steps):.1f} | {downloaded / stored:.2f} |", flush=True)
    print(f"| | uniform | {variety(rng.permutation(edges[-1]).reshape(-1, GLOBAL_BATCH)):.1f} | |")


def main() -> None:
    if streaming is None:
        sys.exit("MosaicML Streaming is not installed. docs/formats.md has the command.")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        rates(Path(root))
        many_nodes(Path(root))


if __name__ == "__main__":
    main()
