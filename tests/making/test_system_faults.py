"""A lack of threads, memory, files or disk is never a sample's fault."""

import errno
import os
import resource
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch

from headrace import HeadraceError, ParallelStreamingDataset, StreamingDataLoader, StreamingDataset
from headrace.formats.native.reader import NativeReader
from tests.samples import write
from tests.topology.ranks import in_process, outcome_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("numbers"), range(8))


def start_a_thread():
    usual = threading.stack_size(1 << 60)  # No system has room for this stack. A limit on threads doesn't bind root.
    try:
        threading.Thread().start()
    finally:
        threading.stack_size(usual)


def fill_the_disk():
    with open("/dev/full", "wb", buffering=0) as file:
        file.write(b"x")


def hide_the_cause():
    try:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    except OSError:
        raise ValueError("not a picture") from None


def use_up_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with suppress(OSError):
        while True:
            last = os.open(os.devnull, os.O_RDONLY)
    return last


FAULTS = [
    (start_a_thread, RuntimeError, "no more threads.*ulimit -u"),
    (lambda: bytearray(1 << 60), MemoryError, "out of memory"),
    (lambda: np.empty(1 << 60, np.uint8), MemoryError, "out of memory"),
    (lambda: torch.empty(1 << 60, dtype=torch.uint8), RuntimeError, "out of memory"),
    pytest.param(
        fill_the_disk, OSError, "out of disk", marks=pytest.mark.skipif(not os.path.exists("/dev/full"), reason="Linux")
    ),
    (hide_the_cause, ValueError, "no more open files.*ulimit -n"),
]


@pytest.mark.parametrize(("fault", "kind", "message"), FAULTS)
def test_a_fault_in_the_users_code_stops_the_run_and_replaces_nothing(fault, kind, message, folder, caplog):
    def transform(sample):
        return fault() if sample == 5 else sample

    replacing = StreamingDataset(folder, transform=transform, on_error="replace")
    plain = StreamingDataset(folder)
    for loader in [
        replacing,
        StreamingDataLoader(replacing, 2, num_workers=1),
        StreamingDataLoader(StreamingDataset(folder, transform=transform), 2),
        StreamingDataLoader(ParallelStreamingDataset([plain, plain], transform=lambda pair: transform(pair[0])), 2),
        StreamingDataLoader(plain, 2, collate_fn=lambda _: fault()),
    ]:
        with pytest.raises(HeadraceError, match=f"^The system .*{message}") as caught:
            list(loader)
        assert isinstance(caught.value, kind)
    assert "takes its place" not in caplog.text


@pytest.mark.parametrize("on_error", ["raise", "replace"])
def test_a_fault_while_reading_is_no_samples(on_error, folder, monkeypatch):
    for method in ("read", "read_stacked"):
        monkeypatch.setattr(NativeReader, method, lambda *_: start_a_thread())
    with pytest.raises(HeadraceError, match="^The system allows no more threads"):
        list(StreamingDataLoader(StreamingDataset(folder, on_error=on_error), 2))


def test_a_batch_that_does_not_fit_in_memory_is_not_called_unbatchable():
    with pytest.raises(HeadraceError, match="^The system is out of memory"):
        list(StreamingDataLoader([torch.zeros(1).expand(1 << 55)] * 2, 2))


@pytest.mark.parametrize("error", [KeyError("No space left on device"), OSError("image file is truncated")])
def test_a_samples_own_fault_is_still_replaced(error, folder):
    def transform(sample):
        if sample == 5:
            raise error
        return sample

    assert len(list(StreamingDataset(folder, transform=transform, on_error="replace"))) == 8


@pytest.mark.parametrize("spare", [0, 2, 5, 7, "in the worker"])
def test_workers_that_find_no_files_say_so(spare):
    def load():
        hook = (lambda _: use_up_files()) if spare == "in the worker" else None
        loader = StreamingDataLoader(range(8), 2, num_workers=1, worker_init_fn=hook)
        if not hook:
            last = use_up_files()
            os.closerange(last + 1 - spare, last + 1)
        return list(loader)

    assert "The system allows no more open files" in in_process(outcome_of, load)["error"]


@pytest.mark.parametrize("workers", [0, 2])
def test_loading_needs_no_thread(workers, folder):
    def load():
        threading.stack_size(1 << 60)
        return [batch.tolist() for batch in StreamingDataLoader(StreamingDataset(folder), 4, num_workers=workers)]

    assert in_process(load) == [[0, 1, 2, 3], [4, 5, 6, 7]]
