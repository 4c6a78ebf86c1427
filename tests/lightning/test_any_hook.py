"""A checkpoint from any hook leads to the unbroken run's weights: with dropout, validation and three schedulers."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from headrace import StreamingDataModule
from tests.topology.ranks import on_ranks
from tests.training import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

HOOKS = (
    *("on_train_epoch_start", "on_train_batch_start", "training_step", "on_before_optimizer_step", "optimizer_step"),
    *("before the scheduler", "after the scheduler", "on_train_batch_end"),
    *("validation_step", "on_validation_end", "on_train_epoch_end"),
)


class Noisy(L.LightningModule):
    """`history` goes into its checkpoints, and has each validation and each epoch's end."""

    def __init__(self, folder=None, hook=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8, dtype=torch.float64))
        self.folder, self.hook, self.saved, self.history, self.masks = folder, hook, [], [], []

    def at(self, hook):
        if hook == self.hook:
            self.saved.append(str(self.folder / f"{len(self.saved)}.ckpt"))
            self.trainer.save_checkpoint(self.saved[-1])

    def training_step(self, batch):
        mask = torch.nn.functional.dropout(torch.ones(8)) * random.random() * np.random.random()
        self.masks.append(mask.tolist())
        self.at("training_step")
        self.log("train", 1.0, on_step=False, on_epoch=True)
        return (self.weight * mask).sum() * batch.sum() / 100

    def validation_step(self, batch):
        torch.rand(1)
        self.at("validation_step")
        self.log("val", 1.0)

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.at("optimizer_step")

    def lr_scheduler_step(self, scheduler, metric):
        self.at("before the scheduler")
        super().lr_scheduler_step(scheduler, metric)
        self.at("after the scheduler")

    def on_validation_end(self):
        self.history.append(f"validated at {self.global_step}")
        self.at("on_validation_end")

    def on_train_epoch_end(self):
        self.history.append(f"ended {self.current_epoch} at {self.global_step}")
        self.at("on_train_epoch_end")

    def on_train_epoch_start(self):
        torch.rand(1)
        self.at("on_train_epoch_start")

    def on_train_batch_start(self, *_):
        self.at("on_train_batch_start")

    def on_before_optimizer_step(self, _):
        self.at("on_before_optimizer_step")

    def on_train_batch_end(self, *_):
        self.at("on_train_batch_end")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = list(self.history)

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.SGD(self.parameters(), lr=1.0), torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.7)},
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0), "monitor": "val"},
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, factor=0.8, patience=0), "monitor": "train"},
        ]


def fit(model, checkpoint=None, seed=3, **options):
    trainer = quiet_trainer(**{"max_epochs": 3} | options)
    L.seed_everything(seed + trainer.global_rank)
    data = StreamingDataModule(range(16), range(2), global_batch_size=8, num_workers=0)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return model.weight.tolist(), model.history, trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "val_check_interval": 2}], ids=str)
@pytest.mark.parametrize("hook", HOOKS)
def test_a_resume_from_this_hook(hook, options, tmp_path):
    model = Noisy(tmp_path, hook)
    unbroken = fit(model, **options)
    assert unbroken == fit(Noisy(), **options)
    for checkpoint in model.saved[: len(model.saved) * 2 // 3]:
        assert fit(Noisy(), checkpoint, seed=99, **options) == unbroken, checkpoint


def test_the_last_epochs_validation_and_end_are_not_missed(tmp_path):
    model = Noisy(tmp_path, "on_train_batch_end")
    assert fit(model)[1:] == fit(Noisy(), model.saved[-1])[1:]


def test_a_second_resume_from_within_the_work_that_was_due(tmp_path):
    first, second = Noisy(tmp_path / "first", "on_train_batch_end"), Noisy(tmp_path / "second", "validation_step")
    unbroken = fit(first)
    assert fit(second, first.saved[1]) == fit(Noisy(), second.saved[0]) == unbroken


def test_an_epoch_end_that_needs_the_lost_steps_does_not_end_the_run(tmp_path):
    class Stacking(Noisy):
        def on_train_epoch_end(self):
            torch.stack([torch.tensor(each) for each in self.masks])

    model = Stacking(tmp_path, "on_train_batch_end")
    unbroken = fit(model)
    with pytest.warns(UserWarning, match="on_train_epoch_end failed without the epoch's steps"):
        assert fit(Stacking(), model.saved[1]) == unbroken


def test_each_rank_gets_its_own_masks_back_and_other_ranks_get_fresh_ones(tmp_path):
    def leg(devices, checkpoint=None):
        model, saver = Noisy(), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        fit(model, checkpoint, devices=devices, callbacks=[saver] * (checkpoint is None))
        return model.masks

    unbroken = on_ranks(2, leg, 2)
    assert unbroken[0] != unbroken[1]
    assert on_ranks(2, leg, 2, tmp_path / "step=3.ckpt") == [masks[3:] for masks in unbroken]
    alone = leg(1, tmp_path / "step=3.ckpt")
    assert len(alone) == 3
    assert not [mask for mask in alone if mask in unbroken[0]]
