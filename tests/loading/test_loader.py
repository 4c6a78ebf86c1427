import io
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate, get_worker_info

from headrace import (
    HeadraceError,
    PadCollate,
    Shuffle,
    StreamingDataLoader,
    StreamingDataset,
    StreamingSampler,
    Topology,
)
from tests.ranks import Layout, layouts, run_steps
from tests.samples import assert_same, write


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    return write(tmp_path_factory.mktemp("hundred"), range(100), chunk_size=17)


def flat(batches):
    return [id_ for batch in batches for id_ in batch.tolist()]


def augment(id_):
    return torch.tensor([id_, random.random(), np.random.random(), torch.rand(()).item()], dtype=torch.float64)


@given(layouts(), st.integers(24, 100), st.sampled_from([False, True, Shuffle(lanes=4, window=2, run_bytes=60)]))
def test_steps_and_augmentations_are_the_same_on_any_layout(hundred, layout, count, shuffle):
    dataset = StreamingDataset(hundred, transform=augment).select(range(count))
    options = {"global_batch_size": 24, "shuffle": shuffle, "drop_last": True}
    steps = run_steps(dataset, layout, 2 * (count // 24), **options)[0]
    assert steps == run_steps(dataset, Layout(), len(steps), **options)[0]
    assert steps == [sorted(StreamingDataLoader(dataset, **options).batch_at(n).tolist()) for n in range(len(steps))]


@given(st.lists(st.tuples(layouts(), st.integers(0, 6)), min_size=1, max_size=4), st.booleans())
def test_any_chain_of_resumes_equals_the_unbroken_run(hundred, legs, shuffle):
    dataset, options = StreamingDataset(hundred), {"global_batch_size": 24, "shuffle": shuffle, "drop_last": True}
    steps, state = [], None
    for layout, count in legs:
        more, state = run_steps(dataset, layout, count, state, **options)
        steps += more
    assert (steps, state) == run_steps(dataset, Layout(), len(steps), **options)


@given(st.integers(1, 90), st.integers(1, 7), st.integers(1, 4), st.integers(1, 3), st.booleans(), st.booleans())
def test_ranks_stay_in_step_and_every_kept_sample_counts_once(count, ranks, batch_size, accumulate, shuffle, pad):
    options = {"accumulate_grad_batches": accumulate, "shuffle": shuffle, "drop_last": False, "pad_last": pad}
    loaders = [
        StreamingDataLoader(range(count), batch_size, topology=Topology(n, ranks), **options) for n in range(ranks)
    ]
    repeats = 0 if pad else (-count % ranks if batch_size == 1 else max(0, ranks - count))
    if repeats and not shuffle:
        for loader in loaders:
            with pytest.raises(HeadraceError, match=rf"{repeats} sample\(s\) would count twice.*pad_last"):
                next(iter(loader))
        return
    epochs = [list(loader) for loader in loaders]
    assert {len(epoch) for epoch in epochs} == {len(loader) for loader in loaders} == {len(epochs[0])}
    batches = [batch for epoch in epochs for batch in epoch]
    if pad:
        assert {batch["data"].shape for batch in batches} == {(batch_size,)}
        batches = [batch["data"][batch["sample_mask"]] for batch in batches]
    else:
        assert all(0 < len(batch) <= batch_size for batch in batches)
    assert (set(flat(batches)), len(flat(batches))) == (set(range(count)), count + repeats)


def test_len_is_exact_and_workers_add_no_short_batches(tmp_path):
    loader = StreamingDataLoader(StreamingDataset(write(tmp_path, range(50_000), chunk_size=7000)), 64, num_workers=3)
    batches = [batch for _, batch in zip(range(len(loader)), loader, strict=False)]
    assert [len(batch) for batch in batches] == [64] * 781 + [16]
    assert flat(batches) == list(range(50_000))


@pytest.mark.parametrize("taken", [7, 25])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_applies_once_and_later_epochs_are_whole(taken, persistent, hundred):
    def loader(**options):
        return StreamingDataLoader(StreamingDataset(hundred, shuffle=True), 4, **options)

    unbroken, first, resumed = loader(), loader(num_workers=4), loader(num_workers=4, persistent_workers=persistent)
    expected = [flat(unbroken) for _ in range(4)]
    assert [sorted(epoch) for epoch in expected] == [list(range(100))] * 4
    assert len(set(map(tuple, expected))) == 4
    seen = flat(batch for _, batch in zip(range(taken), first, strict=False))
    buffer = io.BytesIO()
    torch.save(first.state_dict(), buffer)
    resumed.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert len(resumed) == 25
    assert seen + flat(resumed) == (expected[0] if taken < 25 else expected[0] + expected[1])
    assert [flat(resumed), flat(resumed)] == expected[1 + taken // 25 :][:2]


def test_saved_on_8_ranks_and_resumed_on_16_with_the_same_batch_each():
    before, state = run_steps(range(800), Layout(8), 10, batch_size=2, shuffle=True)
    with pytest.warns(UserWarning, match="global batch changes from 16 to 32"):
        after, state = run_steps(range(800), Layout(16), 20, state, batch_size=2, shuffle=True)
    assert sorted(id_ for step in before + after for id_ in step) == list(range(800))
    assert (state["epoch"], state["offset"], state["step"]) == (1, 0, 30)


def test_resuming_reads_nothing_to_get_there_at_any_position():
    class Counting:
        reads = 0

        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            Counting.reads += 1
            return index

    loader = StreamingDataLoader(Counting(), 8, shuffle=True)
    loader.skip(10**13 + 5)
    resumed = StreamingDataLoader(Counting(), 8, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)).tolist() == StreamingSampler(10**12, 8).batch_at(10**13 + 5)
    assert Counting.reads == 8
    assert len(json.dumps(resumed.state_dict())) < 1000


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_takes_effect_inside_a_loop_and_batch_at_follows_it(workers):
    plain = StreamingDataLoader(range(40), 4, shuffle=True)
    expected = [batch.tolist() for _ in range(2) for batch in plain]
    loader, seen = StreamingDataLoader(range(40), 4, shuffle=True, num_workers=workers), []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 2:
            loader.skip(5)
    assert seen == expected[:2] + expected[7:10]
    assert [loader.batch_at(step).tolist() for step in range(2, 9)] == expected[7:14]
    with pytest.raises(HeadraceError, match="Step 1 comes before step 2.*checkpoint from before"):
        loader.batch_at(1)


def test_random_state_is_left_as_it_was_and_epochs_differ(hundred):
    def draw():
        return random.random(), np.random.random(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    def noisy_collate(samples):
        return torch.stack(samples), draw()

    seed()
    expected = draw()
    seed()
    loader = StreamingDataLoader(StreamingDataset(hundred, transform=augment), 50, collate_fn=noisy_collate)
    first, second = list(loader), list(loader)
    assert draw() == expected
    numbers = torch.cat([batch[:, 1:] for batch, _ in first + second])
    assert len(numbers.unique()) == numbers.numel()
    assert len({noise for _, noise in first + second}) == 4
    again = StreamingDataLoader(loader.dataset, 50, collate_fn=noisy_collate, num_workers=2)
    assert_same(list(again), first)


def test_sorted_classes_are_mixed_in_every_batch(tmp_path):
    dataset = StreamingDataset(write(tmp_path, [n // 500 for n in range(20_000)], chunk_size=500), shuffle=True)
    classes = [len(set(batch.tolist())) for batch in StreamingDataLoader(dataset, 32)]
    assert min(classes) >= 14
    assert np.mean(classes) > 0.97 * 40 * (1 - (39 / 40) ** 32)


def test_a_state_fits_only_its_own_data_and_seed_but_the_data_may_move(tmp_path):
    state = StreamingDataLoader(StreamingDataset(write(tmp_path / "a", range(9)))).state_dict()
    assert str(tmp_path) not in json.dumps(state)
    (tmp_path / "a").rename(tmp_path / "moved")
    StreamingDataLoader(StreamingDataset(tmp_path / "moved")).load_state_dict(state)
    for loader, saved, message in [
        (StreamingDataLoader(StreamingDataset(tmp_path / "moved"), seed=7), state, "saved with seed=42"),
        (StreamingDataLoader(StreamingDataset(write(tmp_path / "b", range(1, 10)))), state, "its samples differ"),
        (StreamingDataLoader(StreamingDataset(write(tmp_path / "c", range(12)))), state, "had 9 samples"),
        (StreamingDataLoader(StreamingDataset(tmp_path / "moved", subsample=0.5)), state, r"now as subsample\(1/2\)"),
        (StreamingDataLoader(range(9)), state | {"version": 3}, "Upgrade headrace"),
        (StreamingDataLoader(range(9)), state | {"sources": "{"}, "damaged"),
        (StreamingDataLoader(range(9)), {"dataset": {}}, "not the state of a headrace loader"),
    ]:
        with pytest.raises(HeadraceError, match=message):
            loader.load_state_dict(saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number, 1 or more"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"global_batch_size": -4}, "global_batch_size must be"),
        ({"accumulate_grad_batches": 0}, "accumulate_grad_batches must be"),
        ({"num_workers": -1}, "num_workers must be"),
        ({"batch_size": {0: 2, 5: 4}}, "For a ramp, give global_batch_size"),
        ({"batch_size": 11, "shuffle": True}, "10 samples, fewer than one global batch of 11"),
        ({"global_batch_size": 8, "topology": Topology(0, 3)}, "such as 6 or 9"),
        ({"sampler": range(3)}, "takes no sampler"),
        ({"pad_last": True, "drop_last": True}, "Choose one"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(HeadraceError, match=message):
        StreamingDataLoader(range(10), **options)


@pytest.mark.parametrize(("dataset", "message"), [("data/", "Wrap it"), (iter([1]), "by index"), ([], "empty")])
def test_what_is_no_dataset_is_refused(dataset, message):
    with pytest.raises(HeadraceError, match=message):
        StreamingDataLoader(dataset)


def test_the_sampler_gives_a_plain_data_loader_the_same_order():
    sampler = StreamingSampler(50, 8, seed=3)
    expected = StreamingDataLoader(range(50), 8, seed=3, shuffle=True)
    assert [flat(DataLoader(range(50), batch_sampler=sampler)) for _ in range(2)] == [flat(expected), flat(expected)]
    assert sampler.state_dict() == expected.state_dict()


def test_pad_collate():
    samples = [
        {"ids": [1, 2, 3], "frames": np.ones((1, 2)), "image": torch.zeros(3, 2), "name": "a"},
        {"ids": [], "frames": np.ones((3, 2)), "image": torch.zeros(3, 2), "name": "b"},
    ]
    batch = PadCollate(9, multiple_of=4)(samples)
    assert batch["ids"].tolist() == [[1, 2, 3, 9], [9] * 4]
    assert batch["frames"][:, :, 0].tolist() == [[1, 9, 9, 9], [1, 1, 1, 9]]
    assert (batch["image"].shape, batch["name"]) == ((2, 3, 2), ["a", "b"])
    assert PadCollate(max_length=2)([(np.arange(5), 0), (np.arange(1), 1)])[0].tolist() == [[0, 1], [0, 0]]
    with pytest.raises(HeadraceError, match="names .'label'."):
        PadCollate({"label": 1})(samples)
    with pytest.raises(HeadraceError, match="can't hold the pad value -100"):
        PadCollate(-100)([np.zeros(1, np.uint8), np.zeros(2, np.uint8)])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_start_in_every_way_and_take_lambdas(method, hundred):
    dataset = StreamingDataset(hundred, transform=lambda id_: (id_, get_worker_info().id, int(os.environ["WORKER"])))
    loader = StreamingDataLoader(
        dataset,
        10,
        num_workers=1 + (method == "fork"),
        multiprocessing_context=method,
        worker_init_fn=lambda number: os.environ.update(WORKER=str(number)),
    )
    ids, workers, initialised = (flat(each) for each in zip(*loader, strict=True))
    assert (ids, set(workers), initialised) == (list(range(100)), set(range(loader.num_workers)), workers)


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "batch of step 5 was killed.*memory"),
        (lambda: os._exit(3), "batch of step 5 died with exit code 3"),
        (lambda: time.sleep(100), "Waited 3 s for rank 0's batch of step 5"),
    ],
)
def test_a_dead_or_stuck_worker_is_an_error_and_leaves_no_process(mishap, message, hundred):
    others = set(psutil.Process().children())
    dataset = StreamingDataset(hundred, transform=lambda id_: mishap() if id_ == 50 else id_)
    loader = StreamingDataLoader(dataset, 10, num_workers=2, timeout=3)
    with pytest.raises(HeadraceError, match=message):
        list(loader)
    assert loader.state_dict()["step"] == 5
    assert set(psutil.Process().children()) <= others


def test_large_batches_from_workers_are_whole_and_own_their_memory():
    def large(number):
        values = np.arange(600_000, dtype=np.float32) + number
        return {"tensor": torch.from_numpy(values).bfloat16().repeat(2), "array": values, "id": number}

    def as_arrays(samples):
        return np.stack([each["array"] for each in samples]), default_collate(samples)

    samples = [large(number) for number in range(12)]
    taken = list(StreamingDataLoader(samples, 2, num_workers=1, collate_fn=as_arrays))
    taken[0][0][:] = taken[0][1]["tensor"][:] = taken[0][1]["array"][:] = 0
    assert_same(taken[1:], [as_arrays(samples[start : start + 2]) for start in range(2, 12, 2)])


def test_persistent_workers_stay_and_others_go(hundred):
    def worker_ids(**options):
        dataset = StreamingDataset(hundred, transform=lambda _: os.getpid(), shuffle=True)
        loader = StreamingDataLoader(dataset, 10, num_workers=2, **options)
        return Counter(flat(loader) + flat(loader))

    kept, replaced = worker_ids(persistent_workers=True), worker_ids()
    assert (len(kept), len(replaced)) == (2, 4)
    assert not any(map(psutil.pid_exists, replaced))


KILLED = """
import os, torch
from headrace import StreamingDataLoader
class Data:
    def __len__(self): return 100
    def __getitem__(self, index): return os.getpid(), torch.zeros(100_000)
batches = iter(StreamingDataLoader(Data(), 4, num_workers=2))
print(next(batches)[0][0].item(), next(batches)[0][0].item(), flush=True)
input()
"""


def test_workers_use_no_dev_shm_and_die_with_their_parent():
    with subprocess.Popen([sys.executable, "-c", KILLED], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        workers = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        mapped = [each.path for process in (psutil.Process(parent.pid), *workers) for each in process.memory_maps()]
        parent.kill()
    assert len(workers) == 2
    assert not [path for path in mapped if path.startswith("/dev/shm")]
    alive = psutil.wait_procs(workers, timeout=20)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
