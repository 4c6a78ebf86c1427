"""A fork never happens while one of our threads holds a lock that the child will want."""

import gc
import importlib
import multiprocessing
import re
import sys
import threading
import time
import types
import weakref
from functools import partial
from pathlib import Path

import pytest

import headrace
from headrace.storage.cache.downloads import downloads, prefetching
from headrace.storage.stores import retries
from headrace.system import runtime as runtime_module
from headrace.system.runtime import runtime
from headrace.system.threads import in_parallel
from tests.formats import writers
from tests.storage.datasets import wait_for_downloads
from tests.storage.waiting import wait_until
from tests.topology.ranks import output_of, started

FORK = multiprocessing.get_context("fork")


def finishes_in_a_fork(work):
    child = FORK.Process(target=work)
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode == 0


def as_download(work):
    downloads.add(prefetching()(work), 1, 0)


def as_request_that_lost_to_its_hedge(work):
    attempts = [lambda: None, work]
    store = retries.Retries({})
    store._paces.extend([0] * 8)
    store._soonest_hedge = 0.05
    store.hedged(lambda: attempts.pop()(), 0)


def as_read_beside_one_that_failed(work):
    def fail():
        wait_until(sys.modules["signals"].holding.is_set)
        raise KeyError

    with pytest.raises(KeyError):
        in_parallel(lambda each: each(), [work, fail])


def as_making_of_a_client(work):
    threading.Thread(target=runtime.client, args=[object(), work]).start()


THREADS = [as_download, as_request_that_lost_to_its_hedge, as_read_beside_one_that_failed, as_making_of_a_client]


@pytest.fixture
def signals(monkeypatch):
    """`hold` returns only once a fork has been waiting for a while, or has gone ahead."""
    module, forks = types.ModuleType("signals"), runtime.forks
    module.holding = threading.Event()

    def hold():
        module.holding.set()
        wait_until(lambda: runtime.forks != forks)
        time.sleep(0.1)

    module.hold = hold
    monkeypatch.setitem(sys.modules, "signals", module)
    return module


@pytest.mark.parametrize("start", THREADS)
def test_a_fork_waits_for_an_import_however_long_it_has_taken(start, signals, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime_module, "_STALLED_SECONDS", 0)
    (tmp_path / f"slow_{start.__name__}.py").write_text("import signals\nsignals.hold()\n")
    monkeypatch.syspath_prepend(tmp_path)
    load = partial(importlib.import_module, f"slow_{start.__name__}")
    start(load)
    assert signals.holding.wait(60)
    assert finishes_in_a_fork(load)


@pytest.mark.parametrize("start", THREADS)
def test_a_fork_waits_for_another_librarys_lock(start, signals, monkeypatch):
    monkeypatch.setattr(runtime_module, "_STALLED_SECONDS", 60)
    lock = threading.Lock()

    def work():
        with lock:
            signals.hold()

    start(work)
    assert signals.holding.wait(60)
    assert finishes_in_a_fork(lock.acquire)


def test_neither_a_stalled_request_nor_endless_downloads_keep_a_fork_waiting(monkeypatch):
    monkeypatch.setattr(runtime_module, "_STALLED_SECONDS", 0.2)
    monkeypatch.setattr(runtime_module, "_FORK_TIMEOUT_SECONDS", 1e6)
    over = threading.Event()

    def endless():
        if not over.wait(0.01):
            as_download(endless)

    try:
        as_request_that_lost_to_its_hedge(over.wait)
        for _ in range(6):
            as_download(endless)
        assert finishes_in_a_fork(int)
    finally:
        over.set()
    wait_for_downloads()


def test_a_child_has_its_own_locks_clients_and_state():
    class Owner:
        state = "the parent's"

        def start_afresh(self):
            self.state = "new"

    def check():
        assert runtime.lock("test").acquire(timeout=0)
        assert runtime.client(key, object) is not client
        assert kept.state == "new"

    kept, dropped, key = Owner(), Owner(), object()
    runtime.after_fork(kept.start_afresh)
    runtime.after_fork(dropped.start_afresh)
    client, dropped = runtime.client(key, object), weakref.ref(dropped)
    with runtime.lock("test"):
        assert finishes_in_a_fork(check)
    gc.collect()
    assert (runtime.client(key, object), kept.state, dropped()) == (client, "the parent's", None)


def test_the_package_has_one_fork_hook():
    sources = Path(headrace.__file__).parent.rglob("*.py")
    assert [path.name for path in sources for _ in re.findall("register_at_fork", path.read_text())] == ["runtime.py"]


# A new interpreter, because what pyarrow imports on first use must not have been imported yet.
TWO_LOADERS = """
import sys
from headrace import StreamingDataLoader, StreamingDataset
training, validation = (StreamingDataset(sys.argv[1], cache_dir=folder) for folder in sys.argv[2:])
batches = iter(StreamingDataLoader(training, 4, num_workers=1))
next(batches)
for _ in range(3):
    print(sum(int(batch["n"].sum()) for batch in StreamingDataLoader(validation, 50, num_workers=2, timeout=60)))
"""


@pytest.mark.parametrize("is_remote", [True, False], ids=["remote", "local"])
def test_a_second_loader_forks_after_one_batch_of_parquet(tmp_path, http_folder, is_remote):
    rows = [{"n": n, "ids": [n] * 50} for n in range(400)]
    (tmp_path / "data").mkdir()
    writers.parquet(tmp_path / "data" / "a.parquet", rows, row_group_size=10)
    folder = http_folder.upload(tmp_path / "data").url if is_remote else tmp_path / "data"
    with started("-c", TWO_LOADERS, f"{folder}/a.parquet", tmp_path / "one", tmp_path / "two") as process:
        assert output_of(process).split()[-3:] == [str(sum(range(400)))] * 3
