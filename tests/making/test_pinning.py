"""The pin thread, with a stand-in for CUDA. tests/gpu has the same on a real one."""

import threading
from contextlib import contextmanager
from itertools import islice
from queue import SimpleQueue

import psutil
import pytest
import torch

from headrace import HeadraceError, StreamingDataLoader, StreamingDataModule
from headrace.loading.making.pinning import pinned_batches
from tests.making.datasets import Computed
from tests.storage.waiting import wait_until


class Cuda(threading.local):
    """As in torch, each thread has its own current device, and asking for it starts CUDA."""

    started = False
    index = 0

    def current_device(self):
        assert Cuda.started, "This would have started CUDA."
        return self.index

    @contextmanager
    def device(self, index):
        outer, self.index = self.current_device(), index
        yield
        self.index = outer


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    cuda = Cuda()
    monkeypatch.setattr(Cuda, "started", True)
    monkeypatch.setattr(Batch, "pinned", SimpleQueue())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: Cuda.started)
    monkeypatch.setattr(torch.cuda, "current_device", cuda.current_device)
    monkeypatch.setattr(torch.cuda, "device", cuda.device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("After this, a fork can't use CUDA."))
    return cuda


class Batch:
    pinned = None
    device = thread = None

    def __init__(self, samples):
        (self.index,) = samples

    def pin_memory(self):
        if self.index < 0:
            raise ValueError("It can't be pinned.")
        self.device, self.thread = torch.cuda.current_device(), threading.current_thread().name
        self.pinned.put(self.index)
        return self


def loader_of(dataset, workers=1, **options):
    return StreamingDataLoader(dataset, 1, num_workers=workers, collate_fn=Batch, pin_memory=True, **options)


def has_pin_thread():
    return "headrace-pin" in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("workers", "thread"), [(0, "MainThread"), (2, "headrace-pin")])
def test_batches_are_pinned_on_the_training_threads_device_once_cuda_has_started(workers, thread, cuda):
    Cuda.started = False
    batches = iter(loader_of(range(6), workers))
    assert [(each.index, each.device) for each in islice(batches, 2)] == [(0, None), (1, None)]
    assert not has_pin_thread()
    Cuda.started, cuda.index = True, 3
    thread = threading.current_thread().name if thread == "MainThread" else thread
    assert [(each.index, each.device, each.thread) for each in batches] == [(n, 3, thread) for n in range(2, 6)]
    wait_until(lambda: not has_pin_thread())


@pytest.mark.parametrize(("device", "index"), [("cuda:5", 5), ("cuda", 0), ("cpu", 0)])
def test_the_ranks_device_comes_before_the_current_one(device, index):
    ((_, batch),) = pinned_batches(iter([(None, {"nested": [Batch([0])]})]), torch.device(device), None)
    assert batch["nested"][0].device == index


def test_the_thread_stays_exactly_one_batch_ahead():
    loader = loader_of(range(9))
    batches = iter(loader)
    next(batches)
    assert [Batch.pinned.get(timeout=60) for _ in range(2)] == [0, 1]
    assert loader.state_dict()["step"] == 1
    del batches
    wait_until(lambda: not has_pin_thread())
    assert Batch.pinned.empty()


@pytest.mark.parametrize(("bad", "kind"), [(lambda: -1, ValueError), (lambda: {}["label"], HeadraceError)])
def test_an_error_comes_in_its_turn_and_leaves_nothing_running(bad, kind):
    others = set(psutil.Process().children())
    batches = iter(loader_of(Computed(9, lambda index: bad() if index == 2 else index), persistent_workers=True))
    assert [next(batches).index, next(batches).index] == [0, 1]
    with pytest.raises(kind):
        next(batches)
    assert set(psutil.Process().children()) <= others
    wait_until(lambda: not has_pin_thread())


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pass_may_be_dropped_at_any_batch(persistent):
    loader = loader_of(range(5), 2, persistent_workers=persistent)
    for count in (1, 4, 5, 3, 5, 5):
        assert [each.index for each in islice(loader, count)] == list(range(count))


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_data_module_without_a_trainer_asks_for_gpus_in_a_way_that_allows_forks(cuda, gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert StreamingDataModule(range(8)).train_dataloader().pin_memory == bool(gpus)
