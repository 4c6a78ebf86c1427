import os
import random
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from headrace import Buckets, PadCollate, StreamingDataLoader, StreamingDataModule
from tests.samples import write
from tests.topology.ranks import ROOT, in_process, outcome_of
from tests.training import KeepAll, Recorder, quiet_trainer
from tests.xla.replicas import exchange, needs_xla, with_devices

pytestmark = [needs_xla, pytest.mark.filterwarnings("ignore::UserWarning")]


class OnReplicas(Recorder):
    def learn(self, batch):
        assert batch["id"].device.type == "xla"
        assert batch["id"].shape == (self.batch_size,)
        if self.global_step == 0:
            time.sleep(0.3)  # The device loader gets as far ahead as it can.
        for _ in range(200):  # As dropout on the host would, while the other replica's samples are being made.
            torch.rand(1), random.random(), np.random.rand()
        return super().learn(batch)

    def windows(self):
        return exchange(self.window)

    def validation_step(self, batch, batch_idx):
        assert batch["id"].shape == (self.batch_size,)
        self.validated += batch["id"].cpu()[batch["sample_mask"].cpu()].tolist()

    def on_validation_end(self):
        assert sorted(id_ for part in exchange(self.validated) for id_ in part) == list(range(11))
        self.validated = []


def with_noise(sample):
    time.sleep(0.0005)  # Another thread would get its turn between the seeding and the draws.
    noise = int(torch.randint(100, ())) + random.randrange(100) + np.random.randint(100)
    return {"id": sample["id"] * 1000 + noise}


def fail_from(first, sample):
    if sample["id"] >= first:
        raise OSError("the read failed")
    return sample


def numbered(folder, count):
    return write(folder, [{"id": number} for number in range(count)])


def fit(data, folder, checkpoint=None, *, on_xla=True, batch_size=2, trainer=None, **options):
    model = (OnReplicas if on_xla else Recorder)()
    model.batch_size, model.save_to = batch_size, folder / "end.ckpt"
    where = {"accelerator": "tpu", "devices": 2} if on_xla else {}
    module = StreamingDataModule(data, global_batch_size=2 * batch_size, **{"num_workers": 0} | options)
    settings = {"max_epochs": 2, "callbacks": [KeepAll(folder, every_n_train_steps=10)], "default_root_dir": folder}
    quiet_trainer(**settings | where | (trainer or {})).fit(model, module, ckpt_path=checkpoint)
    return torch.load(model.save_to)["steps"]


@pytest.mark.parametrize("workers", [0, 1])
def test_steps_and_augmentations_are_those_of_one_cpu_and_resume_exactly(workers, tmp_path):
    run = partial(fit, numbered(tmp_path / "data", 162), train_transform=with_noise, num_workers=workers)
    unbroken = in_process(partial(run, tmp_path / "cpu", on_xla=False))
    assert len(unbroken) == 80
    assert with_devices(2, run, tmp_path / "xla") == unbroken
    # From the middle of an epoch, or from its last batch.
    checkpoint = tmp_path / "xla" / ("0003.ckpt" if workers else "0000.ckpt")
    assert with_devices(2, run, tmp_path / "resumed", checkpoint) == unbroken
    assert in_process(partial(run, tmp_path / "back", checkpoint, on_xla=False)) == unbroken


def test_training_and_padded_validation_have_one_shape(tmp_path):
    data, val = numbered(tmp_path / "data", 2 * 256 + 96), numbered(tmp_path / "val", 11)
    steps = with_devices(2, partial(fit, data, tmp_path, batch_size=128, val=val, pad_last=True))
    assert [len(set(step)) for step in steps] == [256] * 4


@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_read_error_stops_the_run(split, tmp_path):
    data = numbered(tmp_path / "data", 40)
    options = {"val": data, "pad_last": True, "shuffle": False, f"{split}_transform": partial(fail_from, 20)}
    outcome = with_devices(2, outcome_of, partial(fit, data, tmp_path, **options))
    assert "the read failed" in outcome["error"]
    assert not (tmp_path / "end.ckpt").exists()


class SlowToChange(type):
    def __delattr__(cls, name):
        time.sleep(0.2)
        super().__delattr__(name)


class AskedAtOnce(Recorder):
    def train_dataloader(self):
        exchange(None)  # Both replicas now take Lightning's patches off every loader's class.
        return StreamingDataLoader(range(8), 2, shuffle=False)

    def windows(self):
        return exchange(self.window)


def test_replicas_that_share_a_process_can_ask_for_their_loaders_at_once(tmp_path):
    def run():
        # Lightning patches this class too, and its slowness makes the two replicas overlap.
        _kept = SlowToChange("Loader", (DataLoader,), {"__init__": DataLoader.__init__})
        model = AskedAtOnce()
        model.save_to = tmp_path / "end.ckpt"
        quiet_trainer(accelerator="tpu", devices=2, max_epochs=1, default_root_dir=tmp_path).fit(model)
        return torch.load(model.save_to)["steps"]

    assert with_devices(2, run) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_tpu_config_starts_and_resumes(tmp_path):
    data = write(tmp_path / "data", [np.arange(256, dtype=np.uint8)] * 200, tokens=True)

    def run(steps):
        sys.path.insert(0, str(ROOT / "examples"))
        from train_from_config import main

        os.environ["AIP_CHECKPOINT_DIR"], sys.argv = str(tmp_path / "run"), sys.argv[:1]
        changes = [f"--data.train={data}", f"--trainer.max_steps={steps}", "--data.num_workers=0"]
        main(["fit", f"--config={ROOT}/configs/tpu.yaml", *changes, "--trainer.callbacks.every_n_train_steps=2"])
        return sorted(each.name for each in (tmp_path / "run").glob("*.ckpt"))

    assert with_devices(2, run, 2) == ["epoch=0-step=2.ckpt", "last.ckpt"]
    assert with_devices(2, run, 4) == ["epoch=0-step=4.ckpt", "last.ckpt"]  # A fresh run would leave the old one.
    assert torch.load(tmp_path / "run" / "last.ckpt")["headrace"]["loaders"][0]["offset"] == 4 * 64


class WithDropout(Recorder):
    def learn(self, batch):
        self.window += [int(torch.rand((), device=self.device).cpu() * 10**6)]
        return self.weight.sum()

    def windows(self):
        return exchange(self.window)


def test_the_devices_random_numbers_go_on_after_a_resume(tmp_path):
    def run(checkpoint=None):
        model, saver = WithDropout(), KeepAll(tmp_path / str(checkpoint is None), every_n_train_steps=3)
        model.save_to = tmp_path / "end.ckpt"
        trainer = quiet_trainer(accelerator="tpu", devices=2, max_steps=6, callbacks=[saver], default_root_dir=tmp_path)
        trainer.fit(model, StreamingDataModule(range(64), batch_size=2, num_workers=0), ckpt_path=checkpoint)
        return torch.load(model.save_to)["steps"]

    unbroken = with_devices(2, run)
    assert len({tuple(step) for step in unbroken}) == 6
    assert with_devices(2, run, tmp_path / "True" / "0000.ckpt") == unbroken


class OnBuckets(Recorder):
    shapes = frozenset()

    def learn(self, batch):
        self.shapes |= {tuple(batch["tokens"].shape)}
        return super().learn(batch["id"].cpu()[batch["sample_mask"].cpu()] if "sample_mask" in batch else batch)

    def windows(self):
        return exchange(self.window) if self.trainer.world_size > 1 else [self.window]

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["shapes"] = sorted(self.shapes)


def test_buckets_have_one_shape_each_and_the_steps_of_one_cpu(tmp_path):
    def train(**where):
        model = OnBuckets()
        model.save_to = tmp_path / "end.ckpt"
        buckets = Buckets("length", bounds=[8, 20, 40], sizes=[21, 9, 5], device_budget=90)
        module = StreamingDataModule(data, buckets=buckets, collate_fn=PadCollate(), num_workers=0)
        quiet_trainer(max_epochs=2, default_root_dir=tmp_path, **where).fit(model, module)
        saved = torch.load(model.save_to)
        return saved["steps"], saved["shapes"]

    lengths = np.random.default_rng(0).integers(1, 41, 150).tolist()
    data = write(tmp_path / "data", [{"id": n, "length": k, "tokens": np.arange(k)} for n, k in enumerate(lengths)])
    steps, shapes = with_devices(2, partial(train, accelerator="tpu", devices=2))
    assert sorted(map(tuple, shapes)) == [(2, 40), (3, 20), (11, 8)]
    assert steps == in_process(train)[0]
