"""Megabytes for each second of this process's CPU time: downloading, verifying and caching, beside plain GETs.

    python -m benchmarks.downloads --minio PROGRAM

Both read 880 MB from MinIO over TLS, in ranges of 1 MB. The plain GETs are unsigned, go into a reused buffer,
and are hashed and thrown away. Each figure is the median of five runs that take turns.
"""

import argparse
import http.client
import os
import ssl
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from benchmarks.compare.bucket import NAME, minio_bucket
from benchmarks.compare.data import DATASETS
from benchmarks.compare.loaders import Headrace
from benchmarks.remote import bytes_under
from benchmarks.scale import medians
from headrace import StreamingDataset
from tests.storage.datasets import wait_for_downloads

RANGE_BYTES, THREADS, SAMPLES_IN_A_RANGE = 1_000_000, 4, 9


def plain(folder: Path) -> tuple[float]:
    def get(ranges: list[tuple[str, int]]) -> None:
        context = ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"])
        connection = http.client.HTTPSConnection(os.environ["AWS_ENDPOINT_URL"].partition("//")[2], context=context)
        buffer = memoryview(bytearray(RANGE_BYTES))
        for name, start in ranges:
            connection.request(
                "GET", f"/{NAME}/data/{name}", headers={"Range": f"bytes={start}-{start + RANGE_BYTES - 1}"}
            )
            answer = connection.getresponse()
            assert answer.status == 206
            xxhash.xxh3_64_intdigest(buffer[: answer.readinto(buffer)])

    ranges = [(file.name, start) for file in folder.iterdir() for start in range(0, file.stat().st_size, RANGE_BYTES)]
    began = time.process_time()
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(get, (ranges[number::THREADS] for number in range(THREADS))))
    return (time.process_time() - began,)


def ours(url: str, limit: str | None) -> tuple[float]:
    """As the prefetcher does it. With a limit, the cache's space is used again."""
    with tempfile.TemporaryDirectory() as cache:
        reader = StreamingDataset(url, cache_dir=cache, max_cache_size=limit)._headrace_source.reader
        starts = np.random.default_rng(0).permutation(np.arange(0, len(reader), SAMPLES_IN_A_RANGE))
        began = time.process_time()
        for part in np.array_split(starts, 10):
            reader.expect(part, np.minimum(part + SAMPLES_IN_A_RANGE, len(reader)))
            wait_for_downloads()
        return (time.process_time() - began,)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", required=True)
    program = parser.parse_args().minio
    with tempfile.TemporaryDirectory() as root, minio_bucket(program, Path(root, "minio")) as bucket:
        Headrace().write(DATASETS["bytes"], str(folder := Path(root, "data")))
        url, megabytes = bucket.upload(folder, "data"), bytes_under(folder) / 1e6
        (theirs,), *seconds = medians(partial(plain, folder), partial(ours, url, None), partial(ours, url, "200MB"))
        print(f"Plain GETs: {megabytes / theirs:.0f} MB a CPU second")
        for label, (each,) in zip(("a growing cache", "a full cache"), seconds, strict=True):
            print(f"headrace, into {label}: {megabytes / each:.0f} MB a CPU second, {theirs / each:.2f} of that")


if __name__ == "__main__":
    main()
