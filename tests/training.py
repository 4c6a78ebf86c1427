"""A model that records which samples went into each optimizer step, and keeps that record in its checkpoints."""

import os

import lightning as L
import torch
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint


class Recorder(L.LightningModule):
    """`steps` holds a sorted list of ids for each optimizer step, over all ranks.

    Like gradients, the ids of an unfinished accumulation window are lost in a checkpoint.
    """

    save_to = None
    """Where to save when training ends, which a process that has spawned the ranks can't do for them."""

    def __init__(self, hook=None, estimates=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.hook, self.estimates = hook, estimates
        self.steps, self.window, self.validated = [], [], []

    def learn(self, batch):
        for part in batch if isinstance(batch, list) else [batch]:
            self.window += [] if part is None else (part["id"] if isinstance(part, dict) else part).tolist()
        if self.hook:
            self.hook(self, "train")
        return self.weight.sum()

    def training_step(self, batch, batch_idx):
        return self.learn(batch)

    def validation_step(self, batch, batch_idx):
        self.validated.append(batch)
        if self.hook:
            self.hook(self, "val")

    def windows(self):
        windows = [self.window] * self.trainer.world_size
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(windows, self.window)
        return windows

    def on_before_optimizer_step(self, optimizer):
        self.steps.append(sorted(id_ for window in self.windows() for id_ in window))
        self.window = []

    def on_train_end(self):
        if self.save_to:
            self.trainer.save_checkpoint(self.save_to)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["steps"] = list(self.steps)

    def on_load_checkpoint(self, checkpoint):
        self.steps = list(checkpoint["steps"])

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)]  # It counts epochs.


class Manual(Recorder):
    """Accumulates two batches by hand."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.learn(batch))
        if batch_idx % 2:
            self.optimizers().step()


class KeepAll(ModelCheckpoint):
    """Keeps every checkpoint, under a name of its own."""

    def __init__(self, folder, **options):
        super().__init__(folder, save_top_k=-1, **options)
        self.paths = []

    def _save_checkpoint(self, trainer, filepath):
        self.paths.append(os.path.join(self.dirpath, f"{len(self.paths):04}.ckpt"))
        super()._save_checkpoint(trainer, self.paths[-1])


def quiet_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in options.get("callbacks", [])),
    }
    return L.Trainer(**defaults | options)
