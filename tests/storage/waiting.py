import time
from pathlib import Path

from headrace.storage.cache.cache import open_cache


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)


def data_file(folder):
    """Where the cache in `folder` keeps its bytes."""
    return Path(open_cache(folder).space.data_path)


def cache_bytes(folder):
    return data_file(folder).stat().st_size if data_file(folder).exists() else 0
