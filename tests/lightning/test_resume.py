"""Resume from every checkpoint of every kind, and again from those that the resumed run saves."""

import inspect
import os
import signal
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from headrace import StreamingDataLoader, StreamingDataModule, StreamingDataset, StreamingSampler
from tests.samples import write
from tests.training import KeepAll, Manual, Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

SAMPLES, EPOCHS = 26, 3


class PullsOne(Recorder):
    def training_step(self, dataloader_iter):
        return self.learn(next(dataloader_iter)[0])


class PullsTwo(Recorder):
    def training_step(self, dataloader_iter):
        return self.learn([next(dataloader_iter)[0], next(dataloader_iter)[0]])


class RestoresLate(SingleDeviceStrategy):
    """As FSDP, DeepSpeed and ModelParallel do."""

    restore_checkpoint_after_setup = True


class OwnModule(L.LightningDataModule):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def train_dataloader(self):
        return StreamingDataLoader(StreamingDataset(self.path), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(range(2))


class IdsOnly(StreamingDataLoader):
    def __iter__(self):
        return (batch["id"] for batch in super().__iter__())


class InterruptionError(Exception):
    pass


def data_module(**options):
    defaults = {"batch_size": None if "global_batch_size" in options else 4, "num_workers": 0}
    return lambda path: {"datamodule": StreamingDataModule(path, range(2), eval_batch_size=1, **defaults | options)}


def loaders(make):
    return lambda path: {"train_dataloaders": make(StreamingDataset(path)), "val_dataloaders": DataLoader(range(2))}


@dataclass
class Case:
    saving: dict
    trainer: dict = field(default_factory=dict)
    data: object = field(default_factory=data_module)
    model: type = Recorder
    stop: str | None = None
    estimates: bool = False
    steps: int = 18


def accumulating(hook, count, epoch=None, step=None):
    def change(trainer, *_):
        if epoch == trainer.current_epoch or step == trainer.global_step:
            trainer.accumulate_grad_batches = count

    return {"callbacks": lambda: [LambdaCallback(**{hook: change})]}


EACH_STEP, ALWAYS = {"every_n_train_steps": 1}, {"train_time_interval": timedelta(microseconds=1)}
ON_FAILURE, NEVER = {"save_on_exception": True, "every_n_epochs": 0}, {"every_n_epochs": 0}
BY_STEPS = {"max_epochs": None, "max_steps": 18}
HALVES = {"accumulate_grad_batches": 2}
CASES = {
    "every step": Case(EACH_STEP),
    "every third step": Case({"every_n_train_steps": 3}, {"limit_val_batches": 0}),
    "every step, max_steps": Case(EACH_STEP, BY_STEPS),
    "epoch end": Case({}),
    "epoch end, max_steps": Case({}, BY_STEPS),
    "epoch end, workers, limit": Case({}, {"limit_train_batches": 4}, data_module(num_workers=2), steps=12),
    "validation interval": Case({}, {"val_check_interval": 2}),
    "validation across epochs": Case({}, {"val_check_interval": 4, "check_val_every_n_epoch": None}),
    "time interval": Case(ALWAYS),
    "accumulation": Case(EACH_STEP, HALVES, steps=9),
    "inside a window, by time": Case(ALWAYS, HALVES, steps=9),
    "inside a window, by validation": Case({}, HALVES | {"val_check_interval": 3}, steps=9),
    "limit": Case(EACH_STEP, {"limit_train_batches": 4}, steps=12),
    "limit inside a window": Case(ALWAYS, HALVES | {"limit_train_batches": 3}, steps=6),
    "reloading": Case(EACH_STEP, {"reload_dataloaders_every_n_epochs": 1}),
    "estimated steps": Case(EACH_STEP, estimates=True),
    "estimated steps, late restore": Case(EACH_STEP, {"strategy": RestoresLate}, estimates=True),
    "pulls one": Case(EACH_STEP, model=PullsOne),
    "pulls two": Case(EACH_STEP, model=PullsTwo, steps=9),
    "manual optimization": Case(EACH_STEP, model=Manual, steps=9),
    "error in a step": Case(ON_FAILURE, stop="raise"),
    "error in validation": Case(ON_FAILURE, {"val_check_interval": 2}, stop="raise in validation"),
    "sigterm": Case(ON_FAILURE, stop="sigterm"),
    "sigterm inside a window": Case(ON_FAILURE, HALVES, stop="sigterm", steps=9),
    "max_steps reached": Case({}, BY_STEPS, stop="max_steps"),
    "saved after max_steps": Case(NEVER, BY_STEPS, stop="max_steps"),
    "saved after should_stop": Case(NEVER, stop="should_stop"),
    "unshuffled, last step kept": Case(ALWAYS, HALVES, data_module(shuffle=False), steps=12),
    "skipped steps": Case(EACH_STEP, data=data_module(skip_steps={2: 1, 8: 4}), steps=13),
    "weighted": Case(EACH_STEP, {"limit_train_batches": 4}, data_module(weights=[1]), steps=12),
    "own data module": Case(EACH_STEP, data=lambda path: {"datamodule": OwnModule(path)}, estimates=True),
    "bare loader": Case(ALWAYS, HALVES, loaders(lambda data: StreamingDataLoader(data, 4, shuffle=True)), steps=9),
    "sampler with workers": Case(
        {"every_n_train_steps": 5},
        data=loaders(lambda data: DataLoader(range(26), batch_sampler=StreamingSampler(data, 4), num_workers=1)),
    ),
    "two loaders": Case(
        EACH_STEP,
        data=loaders(lambda data: [StreamingDataLoader(each, 4, shuffle=True) for each in (data, range(100, 116))]),
    ),
    "two loaders, until the longer ends": Case(
        EACH_STEP,
        data=loaders(
            lambda data: CombinedLoader(
                [StreamingDataLoader(each, 4, shuffle=True) for each in (data, range(100, 112))], "max_size"
            )
        ),
    ),
    "a subclass with its own iterator": Case(EACH_STEP, data=loaders(lambda data: IdsOnly(data, 4, shuffle=True))),
    "weighted, limit inside a window": Case(
        ALWAYS, HALVES | {"limit_train_batches": 3}, data_module(weights=[1]), steps=6
    ),
    "accumulation set at one epoch": Case(EACH_STEP, accumulating("on_train_epoch_start", epoch=1, count=4), steps=10),
    "accumulation lowered": Case(
        ALWAYS, accumulating("on_train_epoch_start", epoch=1, count=2) | {"accumulate_grad_batches": 3}, steps=8
    ),
    "accumulation set in mid-epoch": Case(ALWAYS, accumulating("on_train_batch_start", step=3, count=2), steps=11),
    "accumulation schedule and skipped steps": Case(
        EACH_STEP,
        {"callbacks": lambda: [GradientAccumulationScheduler({0: 2})]},
        data_module(skip_steps={1: 1, 3: 2}),
        steps=6,
    ),
    "accumulation schedule": Case(
        EACH_STEP, {"callbacks": lambda: [GradientAccumulationScheduler({0: 1, 1: 3})]}, steps=10
    ),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), [{"id": number} for number in range(SAMPLES)])


def fit(case, path, folder, checkpoint=None, stop_after=None, saves=True):
    """One run with new objects. Returns all that must equal an unbroken run's, and the checkpoints."""
    stop, seen = stop_after and case.stop, []

    def hook(model, where):
        seen.extend([where] * (where == "train"))
        if stop == "raise in validation" and where == "val" and len(seen) >= stop_after:
            raise InterruptionError
        if where == "train" and len(seen) == stop_after:
            if stop == "raise":
                raise InterruptionError
            if stop == "sigterm":
                os.kill(os.getpid(), signal.SIGTERM)
            model.trainer.should_stop = stop == "should_stop"

    options = {"max_epochs": EPOCHS} | {key: each() if callable(each) else each for key, each in case.trainer.items()}
    if stop == "max_steps":
        options["max_steps"] = min(18, stop_after + (torch.load(checkpoint)["global_step"] if checkpoint else 0))
    keeper = KeepAll(tempfile.mkdtemp(dir=folder), **case.saving)
    trainer = quiet_trainer(**options | {"callbacks": options.get("callbacks", []) + [keeper] * saves})
    model = case.model(hook, case.estimates)
    with suppress(InterruptionError, SystemExit):
        trainer.fit(model, **case.data(path), ckpt_path=checkpoint)
    if stop and case.saving is NEVER:
        keeper.paths.append(os.path.join(keeper.dirpath, "after.ckpt"))
        trainer.save_checkpoint(keeper.paths[-1])
    outcome = {
        "steps": model.steps,
        "epochs": trainer.current_epoch,
        "scheduler": trainer.lr_scheduler_configs[0].scheduler.last_epoch,
        "loggers' step": trainer.fit_loop.epoch_loop._batches_that_stepped,
    }
    return outcome, keeper.paths[-1:] if stop else keeper.paths


@pytest.mark.parametrize("name", CASES)
def test_every_resume_equals_the_unbroken_run(name, path, tmp_path):
    case = CASES[name]
    if case.saving is ON_FAILURE and "save_on_exception" not in inspect.signature(ModelCheckpoint).parameters:
        pytest.skip("This Lightning can't save on an exception.")
    unbroken, first = fit(case, path, tmp_path)
    assert len(unbroken["steps"]) == case.steps
    if case.stop:
        first = [each for stop in (2, 3, 6, 7, 12) for each in fit(case, path, tmp_path, stop_after=stop)[1]]
    assert first
    second = []
    for number, checkpoint in enumerate(first[:13]):
        again = len(first) < 6 or number in (2, 5)
        outcome, saved = fit(case, path, tmp_path, checkpoint, saves=again and not case.stop)
        assert outcome == unbroken, f"from checkpoint {number}"
        second += fit(case, path, tmp_path, checkpoint, stop_after=3)[1] if again and case.stop else saved[:4]
    assert second
    for number, checkpoint in enumerate(second):
        assert fit(case, path, tmp_path, checkpoint, saves=False)[0] == unbroken, f"from second checkpoint {number}"


def test_the_unbroken_run_has_whole_and_different_epochs(path, tmp_path):
    steps = fit(CASES["every step"], path, tmp_path, saves=False)[0]["steps"]
    epochs = [[id_ for step in steps[start : start + 6] for id_ in step] for start in (0, 6, 12)]
    assert [len(set(epoch)) for epoch in epochs] == [24, 24, 24]
    assert len(set(map(tuple, epochs))) == 3
    assert steps == [sorted(StreamingSampler(StreamingDataset(path), 4).batch_at(step)) for step in range(18)]


@pytest.mark.parametrize(("before", "after"), [(1, 2), (4, 1), (2, 4)])
def test_another_accumulation_count_keeps_the_steps(before, after, path, tmp_path):
    def case(count):
        return Case(ALWAYS, {"accumulate_grad_batches": count}, data_module(global_batch_size=4))

    unbroken, checkpoints = fit(case(before), path, tmp_path)
    for checkpoint in checkpoints[: 8 * before : before + 1]:
        assert fit(case(after), path, tmp_path, checkpoint, saves=False)[0] == unbroken


@pytest.mark.parametrize(
    ("size", "at", "sizes"), [(2, 3, [4] * 3 + [2] * 7), (8, 2, [4] * 2 + [8] * 2), (8, 5, [4] * 5)]
)
def test_another_global_batch_says_so_and_repeats_nothing(size, at, sizes, path, tmp_path):
    checkpoint = fit(CASES["every step"], path, tmp_path)[1][at - 1]
    with pytest.warns(UserWarning, match=f"global batch changes from 4 to {size}"):
        outcome = fit(Case(EACH_STEP, data=data_module(batch_size=size)), path, tmp_path, checkpoint, saves=False)[0]
    assert [len(step) for step in outcome["steps"]] == sizes + [size] * (SAMPLES // size * 2)
    assert len({id_ for step in outcome["steps"][: len(sizes)] for id_ in step}) == sum(sizes)
    assert outcome["epochs"] == EPOCHS
