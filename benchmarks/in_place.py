"""Loose files and JSON Lines where they lie, beside LitData's `StreamingRawDataset` and streamed `datasets`.

    python -m benchmarks.in_place --minio PROGRAM [pictures | lines | listing ...]

It needs the peers, which `nox -s benchmark` installs. Each rate is the median of five epochs that take turns.
"""

import argparse
import io
import json
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import zstandard
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.compare.bucket import minio_bucket
from benchmarks.compare.data import crop, photo
from benchmarks.scale import in_a_fork, medians
from headrace import StreamingDataLoader, StreamingDataset

PICTURES, LINES, FILES, BATCH, WORKERS = 2048, 100_000, 1_000_000, 64, 2


def rate(make: Callable[[str], Any], count: int) -> tuple[float]:
    """Of one epoch with an empty cache, from when the dataset is open."""
    with tempfile.TemporaryDirectory() as cache:
        loader, began = make(cache), time.perf_counter()
        assert sum(loader) == count
        return (count / (time.perf_counter() - began),)


def pictures(folder: Path, minio: str) -> None:
    def ours(transform: Any, cache: str) -> Any:
        dataset = StreamingDataset(f"{url}/**/*.jpg", transform=transform and {"image": transform}, cache_dir=cache)
        return StreamingDataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS, collate_fn=len)

    def theirs(transform: Any, cache: str) -> Any:
        from litdata import StreamingRawDataset
        from litdata.raw.indexer import FileIndexer, FileMetadata

        class Listed(FileIndexer):
            """Its own listing needs s3fs, which pins botocore. Listing is not timed."""

            def build_or_load_index(self, *_: Any, **__: Any) -> list[Any]:
                files = sorted((folder / "photos").rglob("*.jpg"))
                return [FileMetadata(f"{url}/{f.parent.name}/{f.name}", f.stat().st_size) for f in files]

        decode = transform and (lambda content: transform(Image.open(io.BytesIO(content))))
        dataset = StreamingRawDataset(url, cache_dir=cache, indexer=Listed(), transform=decode)
        return DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS, collate_fn=len)

    for number in range(PICTURES):
        (file := folder / f"photos/{number % 8}/{number:05}.jpg").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(photo(number)["data"])
    with minio_bucket(minio, folder / "minio") as bucket:
        url = bucket.upload(folder / "photos", "photos")
        for name, transform in (("decoded and cropped", crop), ("undecoded", None)):
            (own,), (peer,) = medians(*(partial(rate, partial(each, transform), PICTURES) for each in (ours, theirs)))
            print(f"JPEGs from MinIO, {name}: {own:,.0f} a second, {own / peer:.2f} times StreamingRawDataset's")


def lines(folder: Path, _: str) -> None:
    def ours(files: str, workers: int, cache: str) -> Any:
        dataset = StreamingDataset(files, cache_dir=cache, scan_dir=folder / "scans")
        return StreamingDataLoader(dataset, BATCH, shuffle=True, drop_last=False, num_workers=workers, collate_fn=len)

    def theirs(files: str, workers: int, cache: str) -> Any:
        import datasets

        dataset = datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=cache)
        return DataLoader(dataset.shuffle(seed=0), BATCH, num_workers=workers, collate_fn=len)

    rng = np.random.default_rng(0)
    words = ["".join(map(chr, rng.integers(97, 123, size))) for size in rng.integers(2, 10, 5000)]
    for part in range(8):
        texts = (
            " ".join(map(words.__getitem__, rng.integers(0, 5000, size))) for size in rng.integers(20, 300, LINES // 8)
        )
        content = "".join(json.dumps({"id": n, "text": text, "score": 0.5}) + "\n" for n, text in enumerate(texts))
        (folder / f"{part}.jsonl").write_text(content)
        (folder / f"{part}.jsonl.zst").write_bytes(zstandard.compress(content.encode()))
    for pattern in ("*.jsonl", "*.jsonl.zst"):
        began = time.perf_counter()
        StreamingDataset(files := f"{folder}/{pattern}", scan_dir=folder / "scans")
        print(f"{pattern}: scanned at {8 * len(content) / 1e6 / (time.perf_counter() - began):,.0f} MB/s, unpacked")
        for workers in (0, WORKERS):
            (own,), (peer,) = medians(*(partial(rate, partial(each, files, workers), LINES) for each in (ours, theirs)))
            print(f"{pattern}, {workers} workers: {own:,.0f} lines a second, {own / peer:.1f} times that of datasets")


def listing(folder: Path, _: str) -> None:
    def opening(pattern: str) -> tuple[float, float]:
        """Seconds to open, and then the megabytes of a rank with its workers, with shared pages counted once."""
        began = time.perf_counter()
        dataset = StreamingDataset(f"{folder}/data/{pattern}", cache_dir=folder / "cache")
        seconds = time.perf_counter() - began
        batches = iter(StreamingDataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS, collate_fn=len))
        for _ in range(10):
            next(batches)
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return seconds, sum(each.memory_full_info().pss for each in processes) / 1e6

    for number in range(FILES // 1000):
        (part := folder / f"data/n{number:08}").mkdir(parents=True)
        for each in range(1000):
            os.close(os.open(f"{part}/n{number:08}_{each}.wav", os.O_CREAT))
    time.sleep(3)  # A listing is not kept if a folder has only just changed.
    patterns = "n00000000/*.wav", "**/*.wav", "**/*.wav"
    (_, base), *measured = (in_a_fork(partial(opening, pattern)) for pattern in patterns)
    for name, (seconds, megabytes) in zip(("listed", "opened again"), measured, strict=True):
        print(f"{FILES:,} local files, {name}: {seconds:.2f} s, and {megabytes - base:.0f} MB more than for 1,000")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", required=True)
    parser.add_argument("parts", nargs="*")
    arguments = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", LITDATA_DISABLE_VERSION_CHECK="1")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for part in (pictures, lines, listing):
        if part.__name__ in (arguments.parts or [part.__name__]):
            with tempfile.TemporaryDirectory(prefix="headrace-benchmark-") as folder:
                os.environ["XDG_CACHE_HOME"] = f"{folder}/default-cache"
                part(Path(folder), arguments.minio)


if __name__ == "__main__":
    main()
