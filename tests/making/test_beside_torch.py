"""The same datasets, collate functions and worker hooks go through torch's loader and ours."""

import errno
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from functools import partial
from itertools import islice

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from headrace import CombinedStreamingDataset, HeadraceError, StreamingDataLoader, StreamingDataset, Topology
from tests.making.datasets import Computed, as_they_are
from tests.samples import write
from tests.topology.ranks import in_process, output_of, started
from tests.training import Recorder, quiet_trainer

LOADERS = DataLoader, StreamingDataLoader
Pair = namedtuple("Pair", "first second")


class Tagged(torch.Tensor):
    pass


@dataclass
class Boxed:
    content: object


def observed(value):
    """All that a program can see of a batch."""
    if isinstance(value, torch.Tensor):
        layout = value.stride() if value.layout == torch.strided else value.layout
        values = value.detach().to_dense().tolist()
        return type(value), value.dtype, value.shape, layout, value.requires_grad, vars(value), values
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.flags.writeable, value.tobytes()
    if isinstance(value, dict | UserDict):
        return type(value), observed(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value), [observed(each) for each in value]
    return (Boxed, observed(value.content)) if isinstance(value, Boxed) else (type(value), value)


def picture(side, index):
    return torch.arange(3.0 * side * side).view(3, side, side) + index


def tagged(samples):
    batch = torch.stack(samples).as_subclass(Tagged)
    batch.tag = "kept"
    return batch


def shifted(samples):
    batch = default_collate(samples).flatten(1)
    return batch[:, :-1], batch[:, 1:]


SAMPLES = {
    "tensors": lambda x: x,
    "permuted tensors": lambda x: x.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "arrays": lambda x: x.numpy().astype(np.int16).T,
    "bfloat16": lambda x: x.bfloat16(),
    "subclass": lambda x: x.as_subclass(Tagged),
    "empty": lambda x: x[:0],
    "nested": lambda x: {"x": x, "n": (1, 2.5, "a", True, np.float32(3)), "list": [x[0], b"b"], "pair": Pair(x, "c")},
    "other mappings": lambda x: OrderedDict(b=UserDict(a=x), a=x.sum()),
}
COLLATES = {
    "channels_last": lambda samples: default_collate(samples).contiguous(memory_format=torch.channels_last),
    "transposed": lambda samples: default_collate(samples).transpose(0, 3),
    "expanded": lambda samples: samples[0].expand(5, -1, -1, -1),
    "shifted": shifted,
    "subclass": tagged,
    "parameter": lambda samples: torch.nn.Parameter(torch.stack(samples)),
    "custom type": lambda samples: Boxed(default_collate(samples)),
    "fortran array": lambda samples: np.asfortranarray(np.stack(samples)),
    "array in the slot": lambda samples: default_collate(samples).numpy()[1:],
    "untouched": as_they_are,
}
if hasattr(torch.multiprocessing.reductions, "reduce_sparse_tensor"):  # The oldest torch's own workers hang on one.
    COLLATES["sparse"] = lambda samples: torch.stack(samples).to_sparse()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("side", [2, 80])
def test_batches_are_the_same(side, workers):
    def collate(samples):
        made = {name: function(samples) for name, function in COLLATES.items()}
        return made | {f"{name} by default": default_collate(list(map(f, samples))) for name, f in SAMPLES.items()}

    def sample(index):
        return {name: function(picture(side, index)) for name, function in SAMPLES.items()}

    for dataset, collate_fn in [(Computed(5, partial(picture, side)), collate), (Computed(5, sample), None)]:
        theirs, ours = (list(each(dataset, 3, num_workers=workers, collate_fn=collate_fn)) for each in LOADERS)
        for want, got in zip(theirs, ours, strict=True):
            assert [name for name in want if observed(got[name]) != observed(want[name])] == []


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("side", [2, 80])
def test_views_of_one_tensor_stay_views_of_one_tensor(side, loader):
    ((inputs, labels),) = loader(Computed(2, partial(picture, side)), 2, num_workers=1, collate_fn=shifted)
    inputs[0, 1] = -1
    assert labels[0, 0] == -1


@pytest.mark.parametrize("loader", LOADERS)
def test_a_collate_function_that_the_program_has_registered_is_used(loader, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: torch.cat(batch))
    assert next(iter(loader([torch.ones(1), torch.ones(2)], 2, num_workers=1))).tolist() == [1, 1, 1]


def numbers():
    return random.random(), np.random.random(), torch.rand(()).item()


def note_worker(number):
    info = get_worker_info()
    info.dataset.noted = (number, info.id, info.num_workers, torch.get_num_threads()), info.seed, torch.initial_seed()
    info.dataset.drawn = numbers()


class Noting(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.noted, self.drawn, get_worker_info().dataset is self


@pytest.mark.parametrize("loader", LOADERS)
def test_workers_are_seeded_and_know_themselves_before_worker_init_fn(loader):
    loader = loader(Noting(), 1, num_workers=3, worker_init_fn=note_worker, collate_fn=as_they_are)
    epochs = [[sample for (sample,) in loader] for _ in range(2)]
    for epoch in epochs:
        for index, ((identity, seed, initial_seed), drawn, is_own_dataset) in enumerate(epoch):
            assert identity == (index % 3, index % 3, 3, 1)
            assert 0 <= seed == initial_seed == epoch[0][0][1] + index % 3 < 2**63
            assert drawn[::2] == (random.Random(seed).random(), torch.rand((), generator=seeded(seed)).item())
            assert is_own_dataset
    assert len({number for epoch in epochs for _, drawn, _ in epoch for number in drawn}) == 2 * 3 * 3


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_worker_seeds_repeat_with_the_run_and_differ_by_rank_seed_and_resume():
    def first_seed(skip=0, **options):
        loader = StreamingDataLoader(Computed(8, lambda _: get_worker_info().seed), 1, num_workers=1, **options)
        loader.skip(skip)
        return next(iter(loader)).item()

    before = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
    seeds = [first_seed(), first_seed(seed=0), first_seed(topology=Topology(1, 2)), first_seed(skip=2)]
    assert len(set(seeds)) == 4
    assert first_seed() == seeds[0]
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before[1:]


@pytest.mark.parametrize("seed", [0, 2**32 - 1])
def test_lightning_can_seed_the_workers(seed):
    def train():
        L.seed_everything(seed, workers=True)
        loader, model = StreamingDataLoader(range(8), 2, num_workers=2), Recorder()
        quiet_trainer(max_epochs=1).fit(model, loader)
        return model.steps

    assert in_process(train) == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_a_generator_stands_in_for_the_seed_on_one_rank():
    def order(**options):
        return next(iter(StreamingDataLoader(range(50), 25, shuffle=True, in_order=False, **options))).tolist()

    assert order(generator=seeded(1)) == order(seed=1) != order(generator=seeded(2))
    for options in ({"seed": 2}, {"topology": Topology(0, 2)}):
        with pytest.raises(HeadraceError, match="generator.*seed="):
            order(generator=seeded(1), **options)


class TwoPartError(LookupError):
    def __init__(self, what, where):
        super().__init__(f"{what} in {where}")
        self.where, self.unpicklable = where, lambda: None


def throw(error, *_):
    raise error


ERRORS = [
    KeyError("label"),
    IndexError("too far"),
    FileNotFoundError(errno.ENOENT, "No such file", "cat.jpg"),
    UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
    json.JSONDecodeError("Expecting value", "{", 1),
    SyntaxError("broken PNG file"),
    TwoPartError("a hole", "row 3"),
]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_a_datasets_error_keeps_its_type_and_its_attributes(error, workers):
    dataset = Computed(4, lambda index: throw(error) if index == 3 else index)
    with pytest.raises(type(error)):
        list(DataLoader(dataset, 2))
    with pytest.raises(type(error), match="Sample 3 of the Computed dataset") as caught:
        list(StreamingDataLoader(dataset, 2, num_workers=workers))
    assert isinstance(caught.value, HeadraceError)
    for name in ("args", "errno", "filename", "reason", "pos", "where"):
        assert getattr(caught.value, name, None) == getattr(error, name, None)


@pytest.mark.parametrize("hook", ["collate_fn", "worker_init_fn"])
@pytest.mark.parametrize("error", [KeyError("label"), TwoPartError("a hole", "row 3")], ids=["plain", "unpicklable"])
def test_a_hooks_error_keeps_its_type_and_shows_where_it_came_from(error, hook):
    with pytest.raises(type(error)) as caught:
        list(StreamingDataLoader(range(4), 2, num_workers=1, **{hook: partial(throw, error)}))
    assert str(caught.value) == str(error)
    assert "in throw" in str(caught.value.__cause__)


def test_an_error_keeps_its_types_through_torchs_own_workers(tmp_path):
    dataset = StreamingDataset(write(tmp_path, [{"id": 1}]), transform=lambda sample: sample["label"])

    def load():  # In a fork, since torch takes 5 seconds to collect an iterator that has raised.
        with pytest.raises(KeyError, match="Sample 0") as caught:
            list(DataLoader(dataset, num_workers=1, timeout=60))
        return isinstance(caught.value, HeadraceError)

    assert in_process(load)


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_from_a_dataset_does_not_end_the_epoch(workers):
    with pytest.raises(HeadraceError, match="Sample 0 .*StopIteration"):
        list(StreamingDataLoader(Computed(4, lambda _: next(iter(()))), 2, num_workers=workers))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("samples", "kind"),
    [([torch.ones(1), torch.ones(2)], RuntimeError), ([object()] * 2, TypeError), ([{"a": 1}, {"b": 1}], KeyError)],
)
def test_what_cannot_be_collated_raises_the_same_type(samples, kind, loader):
    with pytest.raises(kind):
        list(loader(samples, 2))


@pytest.mark.parametrize("loader", LOADERS)
def test_a_timeout_is_a_runtime_error(loader):
    with pytest.raises(RuntimeError, match="timed out"):
        list(loader(Computed(1, lambda _: time.sleep(0.5)), 1, num_workers=1, timeout=0.05))


def test_an_endless_timeout_is_taken():
    assert len(list(StreamingDataLoader(range(2), 1, num_workers=1, timeout=float("inf")))) == 2


def end_a_program(_):
    with subprocess.Popen(["sleep", "30"]) as terminated, subprocess.Popen(["sleep", "30"]) as interrupted:
        terminated.terminate()
        interrupted.send_signal(signal.SIGINT)
        return terminated.wait(), interrupted.wait()


@pytest.mark.parametrize("loader", LOADERS)
def test_a_transform_can_end_the_programs_that_it_starts(loader):
    ((codes,),) = loader(Computed(1, end_a_program), 1, num_workers=1, collate_fn=as_they_are)
    assert codes == (-signal.SIGTERM, -signal.SIGINT)


def test_a_worker_outlasts_the_signals_that_end_its_own_forks():
    def signalled(_):
        os.kill(os.getpid(), signal.SIGTERM), os.kill(os.getpid(), signal.SIGINT)
        child = os.fork()
        if not child:
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert next(iter(StreamingDataLoader(Computed(1, signalled), 1, num_workers=1))).item() == -signal.SIGTERM


@pytest.mark.parametrize("loader", LOADERS)
def test_what_a_worker_prints_reaches_a_file(loader, tmp_path, monkeypatch):
    with open(tmp_path / "out", "w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        list(loader(Computed(3, lambda index: print(index, end=" ") or index), 1, num_workers=1))
    assert (tmp_path / "out").read_text() == "0 1 2 "


def test_lines_that_a_worker_printed_outlast_its_kill(tmp_path, monkeypatch):
    dataset = Computed(1, lambda _: print("last words") or os.kill(os.getpid(), signal.SIGKILL))
    with open(tmp_path / "out", "w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        with pytest.raises(RuntimeError, match="was killed"):
            list(StreamingDataLoader(dataset, 1, num_workers=1))
    assert (tmp_path / "out").read_text() == "last words\n"


@pytest.mark.parametrize("loader", LOADERS)
def test_a_break_lets_a_worker_finish_its_batch(loader, tmp_path):
    began = multiprocessing.Event()

    def sample(index):
        if index == 1:
            began.set()
            time.sleep(0.2)
            (tmp_path / "finished").touch()
        return index

    for _ in loader(Computed(9, sample), 1, num_workers=1):
        assert began.wait(60)
        break
    assert (tmp_path / "finished").exists()


@pytest.mark.parametrize("loader", LOADERS)
def test_persistent_workers_outlast_a_break_and_see_what_is_set_between_epochs(loader):
    epoch = multiprocessing.RawValue("i")
    dataset = Computed(6, lambda index: (index, epoch.value, os.getpid()))
    loader = loader(dataset, 1, num_workers=2, persistent_workers=True, collate_fn=as_they_are)
    processes = set()
    for epoch.value, count in enumerate([1, 6, 6, 3, 6]):
        samples = [sample for (sample,) in islice(loader, count)]
        assert [sample[:2] for sample in samples] == [(index, epoch.value) for index in range(count)]
        processes |= {sample[2] for sample in samples}
    assert len(processes) == 2


@pytest.mark.parametrize("loader", LOADERS)
def test_another_collate_fn_applies_from_the_next_epoch(loader):
    loader = loader(range(4), 2, collate_fn=sum)
    assert list(loader) == [1, 5]
    loader.collate_fn = max
    assert list(loader) == [1, 3]


class Batched(Dataset):
    def __init__(self, function=int):
        self.function, self.calls = function, []

    def __len__(self):
        return 6

    def __getitems__(self, indices):
        self.calls.append(indices)
        return [self.function(index) for index in indices]


class Both(Batched):
    def __getitem__(self, index):
        return self.function(index)

    __getitems__ = Batched.__getitems__


@pytest.mark.parametrize("loader", LOADERS)
def test_getitems_is_called_once_for_a_batch(loader):
    dataset = Batched()
    assert [batch.tolist() for batch in loader(Subset(Subset(dataset, [5, 4, 3, 2]), [0, 1, 3]), 2)] == [[5, 4], [2]]
    assert dataset.calls == [[5, 4], [2]]


@pytest.mark.parametrize("loader", LOADERS)
def test_getitems_may_give_a_ready_batch(loader):
    class Ready(Batched):
        def __getitems__(self, indices):
            return {"ids": torch.tensor(indices)}

    assert [batch["ids"].tolist() for batch in loader(Ready(), 4, collate_fn=as_they_are)] == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize("kind", [Batched, Both])
@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(()).item()])
def test_getitems_that_draws_gives_each_sample_its_own_seed(draw, kind):
    def samples(dataset, size):
        return [sample for batch in StreamingDataLoader(dataset, size, collate_fn=as_they_are) for sample in batch]

    def augmented(index):
        return draw() if index > 2 else index

    dataset = kind(augmented)
    assert samples(dataset, 2) == samples(kind(augmented), 5) == samples(Computed(6, augmented), 3)
    assert [call for call in dataset.calls if len(call) > 1] == [[0, 1], [2, 3]]


def test_getitems_serves_a_mixture_and_never_passes_by_a_getitem():
    class Negated(Both):
        def __getitem__(self, index):
            return -index

    dataset, calls = Batched(), []
    counted = Subset(Computed(6, lambda index: calls.append(index) or random.randrange(1)), [1, 2])
    (batch,) = StreamingDataLoader(CombinedStreamingDataset([dataset, Negated(), counted]), 14, shuffle=False)
    assert batch.tolist() == [*range(6), *range(0, -6, -1), 0, 0]
    assert (dataset.calls, calls) == ([list(range(6))], [1, 2])


SCRIPT = """
import dataclasses, sys, threading, torch
from torch.utils.data import get_worker_info
from headrace import StreamingDataLoader

LOCK = threading.Lock()

@dataclasses.dataclass
class Batch:
    content: torch.Tensor

class OwnError(Exception): pass

def collate(samples):
    return Batch(torch.stack(samples))

class Data:
    def __len__(self): return 2
    def __getitem__(self, index):
        if index: raise OwnError("mine")
        return torch.full((50_000,), get_worker_info().dataset.value)

def set_up(number):
    get_worker_info().dataset.value = 7

def set_up_under_lock(number):
    with LOCK: set_up(number)

if __name__ == "__main__":
    for method, init in [("fork", set_up), ("spawn", set_up), ("forkserver", set_up_under_lock)]:
        options = {"collate_fn": collate, "worker_init_fn": init, "multiprocessing_context": method}
        batches = iter(StreamingDataLoader(Data(), 1, num_workers=1, **options))
        batch = next(batches)
        assert type(batch) is Batch and (batch.content == 7).all()
        try:
            next(batches)
        except OwnError:
            print(method)
"""


def test_a_scripts_own_classes_come_back_from_every_kind_of_worker(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with started(tmp_path / "script.py") as process:
        assert output_of(process).split() == ["fork", "spawn", "forkserver"]
