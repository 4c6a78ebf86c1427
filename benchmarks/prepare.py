"""Writing datasets: the rate and the memory at ten times the inputs, and what best-fit packing wastes.

    python -m benchmarks.prepare

Each run is a new process with two workers. Its time is that of the whole `optimize` call, and its memory is the peak
resident size of its largest process. On a busy machine, go by the rate for each CPU-second.
"""

import multiprocessing
import os
import resource
import statistics
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np

from headrace import HeadraceError, TokensLoader, optimize
from headrace.formats.native.index import read_index
from headrace.prepare.stages.tokenizing import Tokenizer
from headrace.storage.locations import open_store

WORKERS, CHUNK_BYTES, REPEATS = 2, 8_000_000, 3
BLOCK_SIZES = (2048, 8192)
TEXT = "x" * 180


def one_record(number: int) -> dict:
    return {"id": number, "text": TEXT}


def many_records(number: int) -> Iterator[dict]:
    for each in range(100_000):
        yield {"id": number * 100_000 + each, "text": TEXT}


# For each: the function, the inputs at one time, and the samples that an input gives.
WORKLOADS = {
    "a 200-byte record for each input": (one_record, 300_000, 1),
    "100,000 such records for each input": (many_records, 4, 100_000),
}


def quietly(fn: Callable, inputs: object, folder: str, **options: object) -> None:
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
        optimize(fn, inputs, folder, num_workers=WORKERS, **options)


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def timed(fn: Callable, count: int, samples: int) -> tuple[float, ...]:
    """Samples a second and a CPU-second, peak megabytes, and the mean fullness of the chunks."""
    with tempfile.TemporaryDirectory() as folder:
        began, cpu_began = time.perf_counter(), cpu_seconds()
        quietly(fn, iter(range(count)), folder, chunk_bytes=CHUNK_BYTES)
        seconds, cpu = time.perf_counter() - began, cpu_seconds() - cpu_began
        rows = read_index(open_store(folder)).chunks.rows
    assert rows["samples"].sum() == samples
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
    return samples / seconds, samples / cpu, megabytes, rows["body_bytes"].mean() / CHUNK_BYTES


def in_new_process(*arguments: object) -> tuple[float, ...]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(timed, *arguments).result()


def scaling() -> None:
    for name, (fn, count, each) in WORKLOADS.items():
        print(f"{name} (the median of {REPEATS} runs at one time, one run at ten times)")
        runs = [in_new_process(fn, count, count * each) for _ in range(REPEATS)]
        small = [statistics.median(column) for column in zip(*runs, strict=True)]
        large = in_new_process(fn, 10 * count, 10 * count * each)
        for inputs, (rate, cpu_rate, megabytes, fullness) in ((count, small), (10 * count, large)):
            print(
                f"  {inputs:>9,} inputs: {rate:9,.0f} samples/s, {cpu_rate:9,.0f} a CPU-second, {megabytes:4.0f} MB, "
                f"chunks {fullness:.0%} full"
            )
        rate, cpu_rate, memory, _ = (ten / one for ten, one in zip(large, small, strict=True))
        print(f"  ten times / one time: rate {rate:.2f}, for each CPU-second {cpu_rate:.2f}, memory {memory:.2f}")


def packing() -> None:
    """The documents are the source files of Python's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    files = [file for file in sorted(root.rglob("*.py")) if "site-packages" not in file.relative_to(root).parts]
    texts = [file.read_text("utf-8", "replace") for file in files]
    try:
        tokenizer, unit = Tokenizer.load("openai-community/gpt2", "text", None), "GPT-2 tokens"
        documents = [tokenizer({"text": text}) for text in texts]
    except HeadraceError:
        documents, unit = [np.frombuffer(text.encode(), np.uint8) for text in texts], "bytes (no tokenizer at hand)"
    lengths = np.array([len(document) for document in documents])
    print(f"packing {len(documents):,} source files of the standard library, {lengths.sum():,} {unit}")
    for size in BLOCK_SIZES:
        with tempfile.TemporaryDirectory() as folder:
            quietly(np.asarray, documents, folder, item_loader=TokensLoader(size, packing="best_fit"))
            stored = read_index(open_store(folder)).chunks.rows["tokens"].sum()
        unpacked = (-(-lengths // size)).sum() * size
        print(
            f"  blocks of {size:,}: {1 - lengths.sum() / stored:.3%} padding, "
            f"against {1 - lengths.sum() / unpacked:.1%} with each document on its own"
        )


if __name__ == "__main__":
    scaling()
    packing()
