"""Steps of any shape through real Trainers, and through Fabric."""

import json
import os
import runpy
import signal
import sys
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback, GradientAccumulationScheduler
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner

from headrace import Buckets, DataMonitor, HeadraceError, StreamingDataLoader, StreamingDataModule, StreamingDataset
from headrace.cli import main
from tests.samples import write
from tests.topology.ranks import in_process, on_ranks
from tests.training import KeepAll, Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LENGTHS = np.random.default_rng(0).lognormal(2.5, 0.7, 203).astype(int).clip(1, 60)
SHAPES = {
    "budget": {"buckets": Buckets("length", budget=400, device_budget=130, multiple_of=2)},
    "ramp": {"global_batch_size": {0: 7, 4: 20, 16: 45}, "batch_size": 4},
    "ceiling": {"global_batch_size": 25, "batch_size": 4},
    "values": {"buckets": Buckets("odd"), "global_batch_size": 26},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rows = [{"id": n, "length": int(length), "odd": n % 3 == 0} for n, length in enumerate(LENGTHS)]
    return str(write(tmp_path_factory.mktemp("data"), rows))


class Fitter(Recorder):
    """Fits a line, with the loss weighed as the manual says."""

    def __init__(self, hook=None):
        super().__init__(hook)
        self.line = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))
        self.validations, self.lengths = [], []

    def training_step(self, batch, batch_idx):
        errors = (self.line[0] * batch["length"] / 60 + self.line[1] - batch["id"] / 200) ** 2
        parts = self.trainer.world_size * self.trainer.accumulate_grad_batches
        return 0 * self.learn(batch) + errors.sum() * parts / self.trainer.train_dataloader.step_totals.samples

    def on_train_epoch_start(self):
        self.lengths.append([self.trainer.num_training_batches, 0])

    def on_train_batch_end(self, *_):
        if self.lengths:
            self.lengths[-1][1] += 1

    def on_validation_end(self):
        self.validations.append(self.global_step)

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(data, shape, checkpoint=None, model=None, module=None, **options):
    model = model or Fitter()
    given = {"num_workers": 0, "seed": 1, **SHAPES.get(shape, {}), **(module or {})}
    quiet_trainer(**{"max_epochs": 3} | options).fit(model, StreamingDataModule(data, **given), ckpt_path=checkpoint)
    return model


def by_hand(data, shape, epochs=3):
    """The steps and the line, from whole steps in plain torch."""
    options = {name: each for name, each in SHAPES[shape].items() if name != "batch_size"}
    loader = StreamingDataLoader(StreamingDataset(data), shuffle=True, seed=1, **options)
    line, steps, ids = torch.zeros(2, dtype=torch.float64, requires_grad=True), [], []
    optimizer = torch.optim.SGD([line], lr=0.3, momentum=0.5)
    for batch in (batch for _ in range(epochs) for batch in loader):
        ids += batch["id"].tolist()
        if loader.ends_step:
            optimizer.zero_grad()
            lengths, targets = torch.tensor(LENGTHS[ids]), torch.tensor(ids) / 200
            ((line[0] * lengths / 60 + line[1] - targets) ** 2).mean().backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.97
            steps, ids = [*steps, sorted(ids)], []
    return steps, pytest.approx(line.tolist(), rel=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_steps_weights_counts_and_every_resume(data, shape, tmp_path):
    keeper, (steps, line) = KeepAll(tmp_path, every_n_train_steps=1), by_hand(data, shape)
    model = fit(data, shape, module={"val": data}, callbacks=[keeper], limit_val_batches=1)
    assert (model.steps, model.line.tolist(), model.estimate) == (steps, line, len(steps))
    assert [promised for promised, _ in model.lengths] == [taken for _, taken in model.lengths]
    assert len(model.validations) == 3
    assert model.trainer.accumulate_grad_batches == 1
    for number in {*range(0, len(steps) - 1, 5), model.validations[0] - 1}:
        resumed = fit(data, shape, keeper.paths[number], module={"val": data}, limit_val_batches=1)
        assert (resumed.steps, resumed.line.tolist()) == (steps, line)
        assert resumed.validations == [step for step in model.validations if step > number]


def ddp(data, shape, devices, folder, kill_at=None):
    def hook(model, where):
        if model.global_step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    latest = max(folder.glob("*/*.ckpt"), key=os.path.getmtime, default=None)
    keeper = KeepAll(folder / str(devices), every_n_train_steps=3)
    model = fit(
        data, shape, latest, Fitter(hook), {"num_workers": 1}, devices=devices, strategy="ddp", callbacks=[keeper]
    )
    return model.steps, model.line.tolist()


@pytest.mark.parametrize("shape", ["budget", "ramp"])
def test_killed_on_two_ranks_and_resumed_on_three(data, shape, tmp_path):
    with pytest.raises((EOFError, AssertionError)):
        on_ranks(2, ddp, data, shape, 2, tmp_path, 8)
    assert torch.load(max(tmp_path.glob("2/*.ckpt")))["global_step"] == 6
    steps, line = by_hand(data, shape)
    assert on_ranks(3, ddp, data, shape, 3, tmp_path) == [[steps, line]] * 3


@pytest.mark.parametrize("shape", ["budget", "values"])
def test_evaluation_sees_each_sample_once(data, shape):
    def validate():
        model, module = Recorder(), StreamingDataModule(val=data, num_workers=0, **SHAPES[shape])
        quiet_trainer(devices=3, strategy="ddp").validate(model, module, verbose=False)
        return [(each["id"].tolist(), len(each["id"]) * int(each["length"].max())) for each in model.validated]

    batches = [batch for rank in on_ranks(3, validate) for batch in rank]
    assert sorted(id_ for ids, _ in batches for id_ in ids) == list(range(203))
    assert all(
        padded <= 130 if shape == "budget" else len({each % 3 == 0 for each in ids}) == 1 for ids, padded in batches
    )


def test_the_trainers_own_accumulation_cuts_a_ramp(data):
    model = fit(
        data, None, module={"global_batch_size": SHAPES["ramp"]["global_batch_size"]}, accumulate_grad_batches=3
    )
    assert (model.steps, model.line.tolist()) == by_hand(data, "ramp")


def test_manual_optimization_follows_ends_step(data, tmp_path):
    class Manual(Recorder):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.learn(batch))
            if self.trainer.datamodule.ends_step:
                self.optimizers().step()

    keeper = KeepAll(tmp_path, every_n_train_steps=4)
    assert fit(data, "budget", model=Manual(), callbacks=[keeper]).steps == by_hand(data, "budget")[0]
    assert fit(data, "budget", keeper.paths[1], Manual()).steps == by_hand(data, "budget")[0]


@pytest.mark.parametrize("shape", ["budget", "ramp"])
def test_limits_and_skips_keep_steps_whole(data, shape, tmp_path):
    steps, keeper = by_hand(data, shape, 1)[0], KeepAll(tmp_path, every_n_train_steps=1)
    limited = fit(data, shape, limit_train_batches=9, callbacks=[keeper])
    assert all(9 <= taken < 14 for _, taken in limited.lengths)
    assert (limited.steps[:3], limited.estimate) == (steps[:3], len(limited.steps))
    assert fit(data, shape, keeper.paths[3], limit_train_batches=9).steps == limited.steps
    skipping = fit(data, shape, module={"skip_steps": {"5": 2}, "val": data}, max_epochs=1)
    assert (skipping.steps, skipping.estimate) == (steps[:5] + steps[7:], len(steps) - 2)
    assert skipping.validations == [len(steps) - 2]


def test_an_epoch_that_is_shorter_than_the_interval_is_still_validated(data):
    module = {"global_batch_size": {0: 5, 40: 50}, "val": data}
    assert fit(data, None, module=module, val_check_interval=30).validations == [30, 44, 48]


def test_the_rate_finder_takes_one_loss_from_each_step(data, tmp_path):
    def curve(accumulate, **sizes):
        trainer = quiet_trainer(accumulate_grad_batches=accumulate, default_root_dir=tmp_path)
        model, module = Fitter(), StreamingDataModule(data, global_batch_size=12, num_workers=0, **sizes)
        return Tuner(trainer).lr_find(model, datamodule=module, num_training=12, update_attr=False).results

    elastic, plain = curve(1, batch_size=4), curve(3)
    assert (len(elastic["lr"]), elastic["lr"]) == (12, plain["lr"])
    assert elastic["loss"] == pytest.approx([3 * each for each in plain["loss"]])


@pytest.mark.parametrize("shape", ["budget", "values"])
def test_predictions_keep_the_stored_order(data, shape):
    class Predictor(Recorder):
        def predict_step(self, batch):
            return batch["id"]

    module = StreamingDataModule(predict=data, num_workers=0, **SHAPES[shape])
    assert torch.cat(quiet_trainer().predict(Predictor(), module)).tolist() == list(range(203))


def test_the_monitor_counts_what_all_runs_have_seen(data, tmp_path):
    module = {"weights": {0: {"web": 1, "code": 0}, 5: {"web": 1, "code": 3}}}
    keeper, monitor = KeepAll(tmp_path, every_n_train_steps=8), DataMonitor()
    options = {"module": module, "max_steps": 30, "max_epochs": None, "log_every_n_steps": 10}
    steps = fit({"web": data, "code": data}, "budget", callbacks=[keeper], **options).steps
    assert fit({"web": data, "code": data}, "budget", keeper.paths[1], callbacks=[monitor], **options).steps == steps
    ids, metrics = [id_ for step in steps for id_ in step], monitor.metrics
    assert (metrics["data/samples_seen"], metrics["data/tokens_seen"]) == (len(ids), LENGTHS[ids].sum())
    for count in ("samples_seen", "tokens_seen"):
        assert metrics[f"data/{count}/web"] + metrics[f"data/{count}/code"] == metrics[f"data/{count}"]
    assert 0 < metrics["data/samples_seen/code"] < 0.75 * len(ids)


class FixesItsCount(SingleDeviceStrategy):
    """Reads the Trainer's count when DeepSpeedStrategy does."""

    handles_gradient_accumulation = True

    def setup(self, trainer):
        self.count = trainer.accumulate_grad_batches
        super().setup(trainer)


def test_a_strategy_that_fixes_the_count_is_told_it_or_refused(data):
    strategy = FixesItsCount()
    fit(data, "ceiling", strategy=strategy, max_steps=1)
    assert strategy.count == 7
    with pytest.raises(HeadraceError, match="FixesItsCount fixes the accumulation at the start, .* 2 to 12 batches"):
        fit(data, "ramp", strategy=FixesItsCount())


class Accumulates(Callback):
    def on_train_epoch_start(self, trainer, model):
        trainer.accumulate_grad_batches += trainer.current_epoch


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate_grad_batches": 2}, "works out the accumulation"),
        ({"callbacks": [GradientAccumulationScheduler({1: 2})]}, "varies the global batch"),
        ({"callbacks": [Accumulates()]}, "A callback changes accumulate_grad_batches"),
    ],
)
def test_another_accumulation_is_refused(data, options, message):
    with pytest.raises(HeadraceError, match=message):
        fit(data, "budget", **options)


def test_a_second_training_loader_is_refused(data):
    loaders = [StreamingDataLoader(StreamingDataset(data), **SHAPES[shape]) for shape in ("ceiling", "values")]
    with pytest.raises(HeadraceError, match="must be the only one"):
        quiet_trainer(max_steps=2).fit(Recorder(), loaders)


def test_fabric_steps_where_a_step_ends(data):
    def train():
        fabric = L.Fabric(accelerator="cpu", devices=3, strategy="ddp")
        fabric.launch()
        loader = StreamingDataLoader(StreamingDataset(data), shuffle=True, seed=1, **SHAPES["budget"]).on(fabric)
        steps = [[]]
        for batch in loader:
            steps[-1] += batch["id"].tolist()
            steps += [[]] * loader.ends_step
        return steps[:-1]

    assert [sorted(sum(each, [])) for each in zip(*on_ranks(3, train), strict=True)] == by_hand(data, "budget", 1)[0]  # noqa: RUF017


CONFIGS = {
    "buckets: {class_path: headrace.Buckets, init_args: {by: length, budget: 400}}": {
        "buckets": Buckets("length", budget=400)
    },
    "buckets: {by: length, bounds: [20, 60], sizes: [9, 5]}": {
        "buckets": Buckets("length", bounds=[20, 60], sizes=[9, 5])
    },
    "global_batch_size: {0: 7, '4': 20}, batch_size: 4": {"global_batch_size": {0: 7, 4: 20}},
}


@pytest.mark.parametrize("text", CONFIGS)
def test_a_config_runs_and_its_saved_copy_runs_again(data, text, tmp_path, monkeypatch):
    weights = "weights: {0: {web: 1, code: 0}, '6': [1, 2]}, interpolate: cosine"
    (tmp_path / "run.yaml").write_text(
        f"seed_everything: 1\ndata: {{train: {{web: {data}, code: {data}}}, num_workers: 0, {weights}, {text}}}\n"
        "trainer: {max_steps: 9, accelerator: cpu, enable_progress_bar: false, logger: false, "
        f"enable_checkpointing: false, default_root_dir: {tmp_path}}}\n"
    )
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    make = partial(LightningCLI, Recorder, StreamingDataModule, save_config_kwargs={"overwrite": True})
    module = CONFIGS[text] | {"weights": {0: [1, 0], 6: [1, 2]}, "interpolate": "cosine"}
    steps = fit({"web": data, "code": data}, None, module=module, max_steps=9).steps
    for config in ("run.yaml", "config.yaml"):
        assert in_process(lambda name: make(args=["fit", f"--config={tmp_path / name}"]).model.steps, config) == steps


@pytest.mark.parametrize("shape", SHAPES)
def test_show_finds_any_step_from_a_checkpoint(data, shape, tmp_path, capsys):
    keeper, module = (
        KeepAll(tmp_path, every_n_train_steps=5),
        {"weights": {0: [1], 3: [2]}} if shape == "budget" else {},
    )
    steps = fit(data, shape, module=module, callbacks=[keeper]).steps
    for step in (0, 5, len(steps) - 1):
        capsys.readouterr()
        assert main(["show", data, "--step", str(step), "--checkpoint", keeper.paths[0], "--json"]) == 0
        assert sorted(each["index"] for each in json.loads(capsys.readouterr().out)["samples"]) == steps[step]


def test_show_takes_a_function_of_the_buckets_from_a_loader(data, tmp_path, capsys):
    (script := tmp_path / "job.py").write_text(
        "from headrace import *\n"
        "def loader():\n"
        "    buckets = Buckets(lambda sample: sample['id'] % 4)\n"
        f"    return StreamingDataLoader(StreamingDataset({data!r}), 9, shuffle=True, buckets=buckets)"
    )
    loader = runpy.run_path(str(script))["loader"]()
    steps = [sorted(batch["id"].tolist()) for batch in loader]
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    flags = ["--step", "7", "--checkpoint", str(tmp_path / "state.pt"), "--json"]
    assert main(["show", data, *flags]) == 1
    assert "go by a function or an array" in capsys.readouterr().err
    assert main(["show", f"{script}:loader", *flags]) == 0
    assert sorted(each["index"] for each in json.loads(capsys.readouterr().out)["samples"]) == steps[7]
