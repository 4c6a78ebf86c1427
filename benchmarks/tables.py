"""Parquet read in place, beside pyarrow shuffling inside each row group.

    python -m benchmarks.tables [ROWS]

Rates are for shuffled batches from the page cache, with no workers, by CPU time. The first epoch decodes into the
cache, and later ones read from it. Each is the median of three runs that take turns.
"""

import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from headrace import StreamingDataLoader, StreamingDataset

REPEATS, GROUP_ROWS = 3, 100_000

rng = np.random.default_rng(0)


def workloads(rows: int) -> Iterator[tuple[str, int, pa.Table]]:
    numbers = {f"n{each}": rng.integers(0, 1 << 40, rows) for each in range(4)}
    yield "8 columns of numbers", 4096, pa.table(numbers | {f"x{each}": rng.random(rows, "f4") for each in range(4)})
    rows //= 10
    yield "200 columns of numbers", 4096, pa.table({f"x{each}": rng.random(rows, "f4") for each in range(200)})
    vectors = pa.ListArray.from_arrays(np.arange(rows + 1) * 128, rng.random(rows * 128, "f4"))
    yield "A label and 128 float32", 256, pa.table({"label": rng.integers(0, 1000, rows), "vector": vectors})
    yield "200 bytes of text", 256, pa.table({"text": [rng.bytes(100).hex() for _ in range(rows)]})


def pyarrow_batches(path: Path, batch_size: int) -> Iterator[dict]:
    def batched(column: pa.Array) -> object:
        if pa.types.is_string(column.type):
            return column.to_pylist()
        values = column.flatten().to_numpy().reshape(len(column), -1) if pa.types.is_list(column.type) else column
        return torch.from_numpy(np.array(values))

    file = pq.ParquetFile(path)
    for group in rng.permutation(file.num_row_groups).tolist():
        table = file.read_row_group(group, use_threads=False)
        for batch in table.take(rng.permutation(len(table))).to_batches(batch_size):
            yield {name: batched(batch[name]) for name in batch.schema.names}


def rate(batches: Iterable[dict]) -> float:
    began = time.process_time()
    count = sum(len(next(iter(batch.values()))) for batch in batches)
    return count / (time.process_time() - began)


def trial(path: Path, batch_size: int) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        loader = StreamingDataLoader(StreamingDataset(path, cache_dir=cache), batch_size, shuffle=True)
        rates = [rate(loader), rate(loader), rate(pyarrow_batches(path, batch_size))]
        return [*rates, sum(each.stat().st_size for each in Path(cache).rglob("*") if each.is_file())]


def main(rows: int = 4_000_000) -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print("| Rows of | Batch | First epoch, rows/s | Later epochs | pyarrow | Later / pyarrow | Cache / Arrow's size |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        for label, batch_size, table in workloads(rows):
            pq.write_table(table, path := Path(root, "table.parquet"), row_group_size=GROUP_ROWS)
            runs = [trial(path, batch_size) for _ in range(REPEATS)]
            first, later, theirs, cached = map(statistics.median, zip(*runs, strict=True))
            figures = (
                f"{first:,.0f} | {later:,.0f} | {theirs:,.0f} | {later / theirs:.2f} | {cached / table.nbytes:.2f}"
            )
            print(f"| {label} | {batch_size} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
