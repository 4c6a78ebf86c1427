"""The Trainer's resume on CUDA, alone and under FSDP. Run as a module, this file is the job."""

import json
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from headrace import StreamingDataModule
from tests.topology.ranks import output_of, started
from tests.training import quiet_trainer


class WithDropout(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
        self.losses = []

    def training_step(self, batch):
        loss = self.net(batch[:, None].float() / 100).square().mean()
        self.losses.append([batch.tolist(), loss.item()])
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(folder, checkpoint, **options):
    L.seed_everything(1)
    model, saver = WithDropout(), ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1)
    trainer = quiet_trainer(max_epochs=2, callbacks=[saver], **options)
    trainer.fit(model, StreamingDataModule(range(96), global_batch_size=12, num_workers=2), ckpt_path=checkpoint)
    if trainer.is_global_zero:
        print("\nLOSSES", json.dumps(model.losses))


def losses_of(**options):
    with started("-m", "tests.gpu.test_trainer", json.dumps(options)) as process:
        return json.loads(output_of(process).partition("\nLOSSES")[2].splitlines()[0])


@pytest.mark.parametrize("strategy", ["auto", "fsdp"])
def test_a_resume_has_the_unbroken_runs_batches_and_masks(strategy, gpus, tmp_path):
    options = {"accelerator": "cuda", "strategy": strategy, "devices": min(gpus, 2)}
    unbroken = losses_of(folder=str(tmp_path), checkpoint=None, **options)
    resumed = losses_of(folder=str(tmp_path / "resumed"), checkpoint=str(tmp_path / "step=5.ckpt"), **options)
    assert len(unbroken) == 16
    assert resumed == [[batch, pytest.approx(loss, rel=1e-4)] for batch, loss in unbroken[5:]]


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
