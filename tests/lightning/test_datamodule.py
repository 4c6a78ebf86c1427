import copy
import logging
import pickle
import random

import lightning as L
import numpy as np
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import headrace.lightning
from headrace import (
    HeadraceError,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    StreamingSampler,
    optimize,
)
from tests.samples import write
from tests.training import KeepAll, Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), range(40))


def module(*splits, kind=StreamingDataModule, **options):
    return kind(*splits, **{"batch_size": 4, "num_workers": 0} | options)


def fit(data, folder=None, checkpoint=None, model=None, callbacks=(), **options):
    """Returns the samples of each step, and the checkpoint after each."""
    keeper, model = KeepAll(folder, every_n_train_steps=1), model or Recorder()
    trainer = quiet_trainer(**{"max_epochs": 2} | options, callbacks=[*callbacks, *[keeper] * bool(folder)])
    trainer.fit(model, data, ckpt_path=checkpoint)
    return model.steps, keeper.paths


@pytest.mark.parametrize("reload", [0, 1])
def test_a_callback_that_makes_its_own_loader_leaves_the_state_alone(path, reload):
    plain, peeked = module(path), module(path)
    peek = LambdaCallback(on_train_batch_end=lambda *_: next(iter(peeked.train_dataloader())))
    assert fit(peeked, callbacks=[peek], reload_dataloaders_every_n_epochs=reload) == fit(plain)
    assert peeked.state_dict() == plain.state_dict()
    assert peeked.state_dict()["step"] == 20


class Evaluator(Recorder):
    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.validated.append((dataloader_idx, batch.tolist()))

    def predict_step(self, batch, batch_idx):
        return batch.tolist()


def test_all_four_stages(path):
    sets = [path, StreamingDataset(path, shuffle=True, drop_last=True).select(range(7))]
    data = module(
        path, path, sets, path, eval_batch_size=30, train_transform=lambda n: -n, eval_transform=lambda n: n + 100
    )
    model, trainer = Evaluator(), quiet_trainer(max_epochs=1)
    trainer.fit(model, data)
    assert sorted(id_ for step in model.steps for id_ in step) == list(range(-39, 1)) != sum(model.steps, [])  # noqa: RUF017
    trainer.validate(model, data, verbose=False)
    whole = [list(range(100, 130)), list(range(130, 140))]
    assert [batch.tolist() for batch in model.validated] == whole * 2
    model.validated = []
    trainer.test(model, data, verbose=False)
    assert model.validated == [(0, whole[0]), (0, whole[1]), (1, list(range(100, 107)))]
    assert trainer.predict(model, data) == whole


def test_validation_is_the_same_every_time_and_no_worker_outlives_the_fit(path):
    others, model = set(psutil.Process().children()), Recorder()
    data = module(path, path, eval_transform=lambda _: random.random(), num_workers=1)
    fit(data, model=model, max_epochs=3, num_sanity_val_steps=2)
    values = [batch.tolist() for batch in model.validated]
    assert values == values[:2] + values[2:12] * 3
    assert values[:2] == values[2:4]
    assert set(psutil.Process().children()) <= others


def test_a_dataset_that_was_told_not_to_shuffle_is_not_shuffled(path):
    assert fit(module(StreamingDataset(path, shuffle=False)))[0][:2] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_position_survives_renaming_and_subclassing(path, tmp_path):
    class Renamed(StreamingDataModule):
        def setup(self, stage):
            pass

        def state_dict(self):
            return {"mine": 1}

    steps, checkpoints = fit(module(path), tmp_path)
    assert fit(module(path, kind=Renamed), checkpoint=checkpoints[2])[0] == steps
    assert fit(StreamingDataLoader(StreamingDataset(path), 4, shuffle=True), checkpoint=checkpoints[2])[0] == steps


def test_without_the_entry_point_the_data_module_resumes_and_a_loader_says_what_to_add(path, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lightning.pytorch.trainer.connectors.callback_connector._load_external_callbacks", lambda _: []
    )
    steps, checkpoints = fit(module(path), tmp_path)
    assert fit(module(path), checkpoint=checkpoints[2])[0] == steps

    def loader():
        return StreamingDataLoader(StreamingDataset(path), 4, shuffle=True)

    with pytest.raises(HeadraceError, match=r"Trainer\(callbacks=headrace.lightning.callbacks\(\)\)"):
        fit(loader(), tmp_path)
    assert fit(loader())[0] == steps
    assert fit(loader(), checkpoint=checkpoints[2], callbacks=headrace.lightning.callbacks())[0] == steps


def test_a_trainer_without_our_loaders_is_left_alone(tmp_path):
    loader, trainer = DataLoader(range(8), 2), quiet_trainer(max_epochs=1)
    trainer.fit(Recorder(), loader)
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    assert trainer.train_dataloader is loader
    assert "headrace" not in torch.load(tmp_path / "plain.ckpt")


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start", "on_train_batch_end"])
def test_peeking_at_the_data_changes_nothing(hook, path, tmp_path):
    data, expected = module(path), fit(module(path))[0]
    next(iter(data.train_dataloader()))
    peeking = LambdaCallback(**{hook: lambda trainer, *_: next(iter(trainer.train_dataloader))})
    steps, checkpoints = fit(data, tmp_path, callbacks=[peeking])
    assert steps == fit(data, checkpoint=checkpoints[12])[0] == expected


def test_a_further_fit_goes_on_and_a_new_trainer_starts_again(path):
    data, model, trainer = module(path), Recorder(), quiet_trainer(max_steps=7)
    trainer.fit(model, data)
    trainer.fit_loop.epoch_loop.max_steps = 20
    trainer.fit(model, data)
    assert model.steps == fit(data)[0]


def test_the_learning_rate_finder_uses_up_no_data(path, tmp_path):
    data, model, trainer = module(path), Recorder(), quiet_trainer(max_epochs=2, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(model, datamodule=data, num_training=4, update_attr=False, early_stop_threshold=None)
    model.steps = []
    trainer.fit(model, data)
    assert model.steps == fit(module(path))[0]


def test_ending_an_epoch_from_a_hook_leads_to_the_next(path):
    class Impatient(Recorder):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    whole = fit(module(path))[0]
    assert fit(module(path), model=Impatient())[0] == whole[:3] + whole[10:13]


def test_other_data_for_each_epoch(path, tmp_path):
    class Curriculum(L.LightningDataModule):
        def train_dataloader(self):
            return StreamingDataLoader(range(8 * (self.trainer.current_epoch + 1)), 4, shuffle=True)

    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    steps, checkpoints = fit(Curriculum(), tmp_path, **options)
    assert len(steps) == 2 + 4 + 6
    for checkpoint in checkpoints[:7]:
        assert fit(Curriculum(), checkpoint=checkpoint, **options)[0] == steps


def test_any_steps_batch_is_rebuilt_from_a_checkpoint(path, tmp_path):
    def noisy(number):
        return number + np.random.random()

    steps, checkpoints = fit(
        module(path, train_transform=noisy), tmp_path, limit_train_batches=6, accumulate_grad_batches=2
    )
    loader = StreamingDataLoader(StreamingDataset(path, transform=noisy), shuffle=True)
    loader.load_state_dict(torch.load(checkpoints[3]))
    assert [sorted(loader.batch_at(step).tolist()) for step in range(6)] == steps


def test_skip_steps_added_at_a_resume_applies_once(path, tmp_path, caplog):
    whole, checkpoints = fit(module(path), tmp_path / "a")
    model = Recorder()
    with caplog.at_level(logging.INFO, "headrace"):
        steps, later = fit(module(path, path, skip_steps={3: 4}), tmp_path / "b", checkpoints[2], model)
    assert steps == whole[:3] + whole[7:]
    assert len(model.validated) == 20
    assert caplog.text.count("Skipped the samples of 4 steps at step 3") == 1
    assert fit(module(path, skip_steps={3: 4}), checkpoint=later[0])[0] == steps
    at_the_skip = fit(module(path, skip_steps={3: 4}), tmp_path / "c")[1][2]
    assert fit(module(path, skip_steps={3: 4}), checkpoint=at_the_skip)[0] == steps


def test_a_real_run_changes_its_mix_at_a_resume(path, tmp_path):
    other, third = write(tmp_path / "other", range(100, 300)), write(tmp_path / "third", range(1000, 1200))
    options = {"max_epochs": -1, "max_steps": 20}
    checkpoints = fit(module([path, other], weights=[1, 3], batch_size=8), tmp_path, **options)[1]
    changed = module([StreamingDataset(third, name="new"), other], weights=[1, 1], batch_size=8)
    steps = fit(changed, checkpoint=checkpoints[9], **options)[0]
    ids = [id_ for step in steps for id_ in step]
    assert len(set(ids)) == len(ids) == 160
    assert np.histogram(ids[:80], [0, 100, 1000, 2000])[0].tolist() == pytest.approx([20, 60, 0], abs=2)
    assert np.histogram(ids[80:], [0, 100, 1000, 2000])[0].tolist() == pytest.approx([0, 40, 40], abs=2)


def test_a_run_resumes_on_data_that_was_appended_to(tmp_path):
    optimize(int, range(40), tmp_path / "data", num_workers=0)
    planned, checkpoints = fit(module(tmp_path / "data"), tmp_path)
    optimize(int, range(40, 60), tmp_path / "data", num_workers=0, mode="append")
    model = Recorder()
    steps = fit(module(tmp_path / "data", range(4)), checkpoint=checkpoints[3], model=model)[0]
    assert steps[:10] == planned[:10]
    assert sorted(id_ for step in steps[10:] for id_ in step) == list(range(60))
    assert len(model.validated) == 2


def test_val_split_holds_samples_out(path):
    model = Recorder()
    trained = {id_ for step in fit(module(path, val_split=0.2), model=model, max_epochs=1)[0] for id_ in step}
    assert sorted([*trained, *torch.cat(model.validated).tolist()]) == list(range(40))
    assert len(trained) == 32


def test_outside_a_trainer_it_has_a_state_of_its_own(path):
    data, again = module(path), pickle.loads(pickle.dumps(copy.deepcopy(module(path))))
    batches = iter(data.train_dataloader())
    next(batches)
    again.load_state_dict(data.state_dict())
    assert [batch.tolist() for batch in again.train_dataloader()] == [batch.tolist() for batch in batches]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda saved: saved["loops"]["fit_loop"].pop("epoch_loop.batch_progress"),
            "layout that headrace does not know",
        ),
        (lambda saved: saved["loops"]["fit_loop"]["epoch_progress"]["total"].update(new=0), "layout"),
        (lambda saved: saved["headrace"].update(version=3), "Upgrade headrace"),
        (lambda saved: saved["headrace"].update(batches=-1), "batches must be"),
        (lambda saved: saved["headrace"].update(accumulate=0), "accumulate must be"),
        (lambda saved: saved["headrace"].update(loaders=None), "damaged in 'loaders'"),
        (lambda saved: saved["headrace"].update(random=[b"x"]), "random state is damaged"),
        (lambda saved: saved["headrace"]["loaders"][0].update(seed=1), "saved with seed=1"),
    ],
)
def test_a_checkpoint_that_cant_be_resumed_exactly_is_refused(edit, message, path, tmp_path):
    checkpoint = fit(module(path), tmp_path, max_steps=2)[1][-1]
    saved = torch.load(checkpoint)
    edit(saved)
    torch.save(saved, checkpoint)
    with pytest.raises(HeadraceError, match=message):
        fit(module(path, seed=42), checkpoint=checkpoint)


def test_a_checkpoint_from_another_loader_warns_and_keeps_its_epoch(path, tmp_path):
    checkpoint = fit(DataLoader(range(40), 4), tmp_path)[1][12]
    with pytest.warns(UserWarning, match="holds no position of a headrace loader.*epoch 1"):
        steps = fit(module(path), checkpoint=checkpoint)[0]
    assert steps[13:] == fit(module(path))[0][10:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"eval_batch_size": 0}, "eval_batch_size must be"),
        ({"global_batch_size": {3: 8}}, "no entry for step 0"),
        ({"val_split": 1.0}, "between 0 and 1"),
        ({"val_split": 0.1, "val": "elsewhere"}, "not val as well"),
        ({"weights": [1, 2]}, "a list of 1 numbers"),
        ({"skip_steps": {3: 0}}, "skip_steps"),
        ({"train_transform": "flip"}, "train_transform must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message, path):
    with pytest.raises(HeadraceError, match=message):
        module(path, **options)


def test_a_missing_split_is_named(path):
    with pytest.raises(HeadraceError, match="no test data"):
        quiet_trainer().test(Evaluator(), module(path))


def test_a_plain_fit_draws_no_warning_about_the_data(path, recwarn):
    fit(module(path, path))
    assert not [each for each in recwarn if "dataloader" in str(each.message).lower() or "Dataset" in str(each.message)]


@pytest.mark.parametrize("kind", ["shuffled", "sampler", "the training loader"])
def test_any_validation_loader_gives_every_sample_each_time(kind):
    train = StreamingDataLoader(range(38), 4, shuffle=True)
    val = {
        "shuffled": StreamingDataLoader(range(38), 4, shuffle=True),
        "sampler": DataLoader(range(38), batch_sampler=StreamingSampler(38, 4)),
        "the training loader": train,
    }[kind]
    model = Recorder()
    quiet_trainer(max_epochs=1, num_sanity_val_steps=2, val_check_interval=4).fit(model, train, val)
    seen = torch.cat(model.validated[2:]).tolist()
    assert sorted(seen[:38]) == sorted(seen[38:]) == list(range(38))
    assert model.steps == [sorted(train.batch_at(step).tolist()) for step in range(9)]


def test_a_further_fit_never_restarts_a_mixture_for_one_swapped_source(path, tmp_path):
    others = [write(tmp_path / f"{start}", range(start, start + 40)) for start in (100, 200)]
    trainer = quiet_trainer(max_steps=3)
    trainer.fit(Recorder(), module([path, others[0]], weights=[1, 1]))
    trainer.fit_loop.epoch_loop.max_steps = 6
    with pytest.raises(HeadraceError, match="name="):
        trainer.fit(Recorder(), module([path, others[1]], weights=[1, 1]))


def test_a_loader_that_says_nothing_of_shuffling_replays_a_data_modules_run(path, tmp_path):
    steps, checkpoints = fit(module(path), tmp_path)
    loader = StreamingDataLoader(StreamingDataset(path))
    loader.load_state_dict(torch.load(checkpoints[4]))
    assert [sorted(loader.batch_at(step).tolist()) for step in range(20)] == steps


def test_a_trainer_leaves_no_setting_on_a_loader_and_ignores_an_earlier_look():
    loader = StreamingDataLoader(range(40), global_batch_size=4)
    next(iter(loader))
    steps = fit(loader, max_epochs=1, limit_train_batches=4, accumulate_grad_batches=2)[0]
    assert steps == [loader.batch_at(step).tolist() for step in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [len(batch) for batch in loader] == [4] * len(loader) == [4] * 10


def test_trainer_flags_that_cant_be_honoured_say_so(path):
    with pytest.raises(HeadraceError, match="overfit_batches.*limit_train_batches"):
        fit(module(path), overfit_batches=1)
    with pytest.raises(HeadraceError, match="overfit_batches.*limit_train_batches"):
        fit(StreamingDataLoader(range(8), 2), overfit_batches=1)


def test_the_batch_size_finder_needs_a_batch_size(path, tmp_path):
    def search(data):
        tuner = Tuner(quiet_trainer(max_epochs=1, default_root_dir=tmp_path))
        return tuner.scale_batch_size(Recorder(), datamodule=data)

    assert search(module(path, path)) >= 40
    with pytest.raises(HeadraceError, match="finder tries values of batch_size"):
        search(module(path, batch_size=None, global_batch_size=8))


@pytest.mark.parametrize("kind", ["loader", "global", "data module", "sampler"])
def test_deepspeed_can_read_the_batch_size(kind, path):
    class AsksAsDeepSpeed(SingleDeviceStrategy):
        def setup(self, trainer):
            self.size = DeepSpeedStrategy._auto_select_batch_size(self)
            super().setup(trainer)

    data = {
        "loader": StreamingDataLoader(StreamingDataset(path), 4, shuffle=True),
        "global": StreamingDataLoader(StreamingDataset(path), global_batch_size=4, shuffle=True),
        "data module": module(path),
        "sampler": DataLoader(range(40), batch_sampler=StreamingSampler(StreamingDataset(path), 4)),
    }[kind]
    strategy = AsksAsDeepSpeed()
    assert fit(data, strategy=strategy)[0] == fit(module(path))[0]
    assert strategy.size == 4
