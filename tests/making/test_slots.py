"""Batches are views of the workers' slots, and still own their memory."""

import gc
import multiprocessing
import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

from headrace import HeadraceError, PadCollate, StreamingDataLoader, StreamingDataset
from headrace.loading.making.workers import MOST_SLOTS_LENT
from tests.making.datasets import Computed, as_they_are
from tests.samples import write
from tests.topology.ranks import in_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It looks into /proc.")
WIDTH = 40_000


def row(index):
    return torch.full((WIDTH,), index)


def rows(count, **options):
    return StreamingDataLoader(Computed(count, row), 1, **{"num_workers": 1} | options)


def slot_of(tensor):
    """The inode of the memory file that holds the tensor, or None if it is in the process's own memory."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return int(line.split()[4]) if "memfd:headrace" in line else None
    raise AssertionError("The tensor is in no mapping.")


@pytest.mark.parametrize("workers", [1, 3])
def test_large_tensors_are_views_of_a_few_slots_and_small_ones_keep_none(workers):
    slots, labels = set(), []
    for index, (batch, label) in enumerate(
        StreamingDataLoader(Computed(40, lambda n: (row(n), n)), 1, num_workers=workers)
    ):
        assert (batch == index).all()
        slots.add(slot_of(batch))
        labels.append(label)
    assert None not in slots
    assert len(slots) <= 3 * workers + 1
    assert ([each.item() for each in labels], set(map(slot_of, labels))) == (list(range(40)), {None})


@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: batch,
        lambda batch: batch[0, 5:9],
        lambda batch: batch.numpy()[0, ::7],
        lambda batch: memoryview(batch.numpy())[:1],
        lambda batch: batch.neg_().neg_().detach(),
        lambda batch: torch.from_dlpack(batch),
    ],
)
def test_whatever_the_loop_keeps_stays_right(keep):
    kept = [keep(batch) for batch in rows(3 * MOST_SLOTS_LENT)]
    gc.collect()
    assert [np.unique(np.asarray(each)).tolist() for each in kept] == [[index] for index in range(len(kept))]


@pytest.mark.parametrize("collate", [default_collate, PadCollate()])
def test_a_worker_collates_straight_into_the_slot(collate):
    def collate_and_look(samples):
        batch = collate(samples)
        return batch, slot_of(batch), batch.data_ptr() % 4096

    ((batch, slot, place),) = rows(1, collate_fn=collate_and_look)
    assert slot is not None
    assert (slot_of(batch), batch.data_ptr() % 4096) == (slot, place)


def test_a_dropped_loader_stops_its_workers_after_a_slow_batch():
    loader = StreamingDataLoader(
        Computed(1, lambda _: time.sleep(0.7) or os.getpid()), 1, num_workers=1, persistent_workers=True
    )
    (worker,) = loader
    del loader
    gc.collect()
    assert not psutil.pid_exists(worker.item())


def test_a_loop_that_keeps_batches_gets_copies_until_it_lets_go():
    batches = iter(rows(3 * MOST_SLOTS_LENT))
    kept = [next(batches) for _ in range(2 * MOST_SLOTS_LENT)]
    assert [slot_of(each) is not None for each in kept] == [True] * MOST_SLOTS_LENT + [False] * MOST_SLOTS_LENT
    kept.clear()
    assert all(map(slot_of, batches))


def test_changing_a_batch_changes_no_other_and_not_the_dataset():
    table = torch.arange(12).repeat_interleave(WIDTH).view(12, WIDTH)
    loader = StreamingDataLoader(table, 1, num_workers=1, collate_fn=as_they_are, persistent_workers=True)
    for _ in range(2):
        for index, (sample,) in enumerate(loader):
            assert (sample == index).all()
            sample.fill_(-1)


def test_a_crop_travels_without_what_it_was_cut_from():
    table = torch.arange(100 * WIDTH).view(100, WIDTH)
    ((crop,),) = StreamingDataLoader([table[:, :2]], 1, num_workers=1, collate_fn=as_they_are)
    assert torch.equal(crop, table[:, :2])
    assert crop.untyped_storage().nbytes() == crop.nbytes


def test_batches_may_grow_and_shrink():
    sizes = [10, WIDTH, 30 * WIDTH, 0, 3 * WIDTH, 100 * WIDTH, 10, WIDTH, WIDTH]
    samples = [(torch.arange(size), torch.arange(size) * 2) for size in sizes]
    for (first, second), want in zip(StreamingDataLoader(samples, 1, num_workers=1), samples, strict=True):
        assert torch.equal(first[0], want[0])
        assert torch.equal(second[0], want[1])


def test_a_batch_that_collate_fn_keeps_stays_right():
    earlier = []

    def with_earlier_ones(samples):
        earlier.append(default_collate(samples))
        return [each[0, -1].item() for each in earlier]

    assert list(rows(10, collate_fn=with_earlier_ones))[-1] == list(range(10))


def test_a_batch_stays_right_in_a_process_that_was_forked_while_it_was_lent():
    context = multiprocessing.get_context("fork")
    batches, finished = iter(rows(20)), context.Event()
    held = [next(batches)]
    slot = slot_of(held[0])
    child = context.Process(target=lambda: os._exit(0 if finished.wait(60) and (held[0] == 0).all() else 1))
    child.start()
    held.clear()
    later = [(slot_of(batch), batch[0, 0].item()) for batch in batches]
    finished.set()
    child.join()
    assert child.exitcode == 0
    assert [index for _, index in later] == list(range(1, 20))
    assert {slot, None}.isdisjoint(each for each, _ in later)


def test_a_forked_process_cannot_take_its_parents_batches():
    def take():
        with pytest.raises(HeadraceError, match="belong to the parent process"):
            next(batches)

    batches = iter(rows(4))
    next(batches)
    in_process(take)
    assert [batch[0, 0].item() for batch in batches] == [1, 2, 3]


def test_no_files_are_left_open():
    def run():
        for _ in range(3):
            next(iter(rows(9, num_workers=2))), list(rows(12))
        gc.collect()
        return psutil.Process().num_fds()

    assert run() == run()


def megabytes(process, field):
    return int(Path(f"/proc/{process}/status").read_text().split(f"{field}:")[1].split()[0]) / 1000


@pytest.mark.parametrize("route", ["map-style", "padded", "stored"])
def test_a_huge_batch_is_copied_no_more_than_from_its_samples(route, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.datasets.samples.MOST_BYTES_READ_AT_ONCE", 2 << 20)
    monkeypatch.setattr("headrace.loading.making.batches.MOST_BYTES_READ_AT_ONCE", 2 << 20)
    count, sample = 96, partial(np.full, 1_000_000, dtype=np.uint8)
    dataset = Computed(count, sample)
    if route == "stored":
        dataset = StreamingDataset(write(tmp_path, map(sample, range(count))))
    worker = multiprocessing.RawArray("d", 2)

    def start_measuring(_):
        Path("/proc/self/clear_refs").write_text("5")
        worker[:] = os.getpid(), megabytes("self", "VmHWM")

    options = {"collate_fn": PadCollate() if route == "padded" else None, "worker_init_fn": start_measuring}
    loader = StreamingDataLoader(dataset, count, num_workers=1, persistent_workers=True, **options)
    batch = next(iter(loader))
    assert batch[:, -1].tolist() == list(range(count))
    assert slot_of(batch)
    peak, mapped_files = (megabytes(int(worker[0]), field) for field in ("VmHWM", "RssFile"))
    assert peak - worker[1] - (mapped_files if route == "stored" else 0) < 2.4 * count
