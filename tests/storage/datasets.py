"""A dataset of 6 MB, and a shuffle that works on a small part of it at a time."""

import random
import zlib

from headrace import Shuffle, StreamingDataLoader, StreamingDataset
from headrace.prefetcher.process import prefetchers
from headrace.system.threads import has_working_threads
from tests.storage.waiting import wait_until

COUNT, SAMPLE_BYTES = 600, 10_000
NARROW = Shuffle(lanes=4, window=2, run_bytes="200kB")


def sample(number):
    return {"id": number, "data": random.Random(number).randbytes(SAMPLE_BYTES)}


def opened(folder, storage_options=(), **options):
    return StreamingDataset(folder.url, storage_options=folder.storage_options | dict(storage_options), **options)


def batches(dataset, epochs=1, shuffle=NARROW, **options):
    """Each sample's id and a checksum of its bytes, batch by batch."""
    loader = StreamingDataLoader(dataset, 8, shuffle=shuffle, **options)
    return [
        list(zip(batch["id"].tolist(), map(zlib.crc32, batch["data"]), strict=True))
        for _ in range(epochs)
        for batch in loader
    ]


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def wait_for_downloads():
    wait_until(lambda: not has_working_threads() and (prefetchers.current is None or prefetchers.current.is_idle))
