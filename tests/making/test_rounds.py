"""Small batches are read and sent several at a time, which the user's code must not be able to tell."""

import multiprocessing
import time

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from headrace import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset
from headrace.loading.making import pipeline
from tests.samples import write

COUNT = 203


def sample(number):
    return {
        "id": number,
        "x": np.full(3, number, np.float32),
        "more": (torch.tensor([number]), np.int8(number % 100), np.array(number), f"né {number}", None, [], number > 9),
    }


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("rows"), list(map(sample, range(COUNT))))


@pytest.fixture
def long_rounds(monkeypatch):
    """Whatever the machine's speed."""
    monkeypatch.setattr(pipeline, "_ROUND_SECONDS", 1000)


def test_samples_that_are_decoded_by_column_are_as_written(path):
    samples = next(iter(StreamingDataLoader(StreamingDataset(path), COUNT, collate_fn=list)))
    assert repr(samples) == repr(list(map(sample, range(COUNT))))
    assert all(each["x"].flags.owndata for each in samples)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_take_batches_in_turn(workers, persistent, path, long_rounds):
    dataset = StreamingDataset(path, transform=lambda each: (each["id"], get_worker_info().id))
    loader = StreamingDataLoader(dataset, 2, num_workers=workers, persistent_workers=persistent)
    for _ in range(3):
        rows = [row for batch in loader for row in torch.stack(batch, 1).tolist()]
        assert rows == [[number, number // 2 % workers] for number in range(COUNT)]


@pytest.mark.parametrize("workers", [0, 3])
def test_a_mixtures_batches_are_those_made_one_by_one(workers, path, long_rounds):
    sources = [
        StreamingDataset(path, name=name, transform=lambda each, name=name: (name, each["id"], np.random.rand()))
        for name in "ab"
    ]
    mixture = CombinedStreamingDataset(sources, weights=[1, 2])
    loader = StreamingDataLoader(mixture, 5, shuffle=True, collate_fn=list, num_workers=workers)
    assert list(loader) == [loader.batch_at(step) for step in range(len(loader))]


@pytest.mark.parametrize("workers", [0, 3])
def test_every_batch_before_a_failure_arrives(workers, path, long_rounds):
    dataset = StreamingDataset(path, transform=lambda each: each["id"] + 0 // (each["id"] - 151))
    seen = []
    with pytest.raises(ZeroDivisionError, match="Sample 151 of"):
        seen.extend(batch.item() for batch in StreamingDataLoader(dataset, 1, num_workers=workers))
    assert seen == list(range(151))


def test_a_collate_fn_may_fill_one_buffer_again_and_again(path, long_rounds):
    buffer = np.zeros(2, np.int64)

    def fill(samples):
        buffer[:] = [each["id"] for each in samples]
        return buffer

    batches = StreamingDataLoader(StreamingDataset(path), 2, collate_fn=fill, num_workers=2, drop_last=True)
    assert np.concatenate(list(batches)).tolist() == list(range(COUNT - 1))


def test_without_workers_a_transform_runs_only_when_its_batch_is_taken(path, long_rounds):
    taken = []
    taken.extend(StreamingDataLoader(StreamingDataset(path, transform=lambda _: len(taken)), 1))
    assert torch.cat(taken).tolist() == list(range(COUNT))


def test_workers_stay_close_to_a_slow_loop(path):
    made = multiprocessing.Value("i", 0)

    def count(each):
        with made.get_lock():
            made.value += 1
        return each["id"]

    loader = StreamingDataLoader(StreamingDataset(path, transform=count), 1, num_workers=2, prefetch_factor=2)
    for taken, _ in zip(range(1, 20), loader, strict=False):
        time.sleep(0.03)
        assert made.value <= taken + 2 * 2
