"""Views over a bucket: what they download, and a run that is killed."""

import os
import signal

import numpy as np
import pytest
import torch

from headrace import Shuffle, StreamingDataLoader, StreamingDataModule, StreamingDataset, optimize
from headrace.prefetcher.process import prefetchers
from tests.samples import write
from tests.storage.datasets import wait_for_downloads
from tests.topology.ranks import on_ranks
from tests.training import KeepAll, Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")


class Checking(Recorder):
    def learn(self, batch):
        assert batch["caption"] == [f"caption {each}" for each in batch["id"].tolist()]
        return super().learn(batch)


def fit(bucket, folder, excluded, kill_at=None):
    def hook(model, _):
        if model.global_step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    ranks = int(os.environ["WORLD_SIZE"])
    dataset = StreamingDataset(f"{bucket.url}/rows", storage_options=bucket.storage_options).join(f"{bucket.url}/side")
    dataset = dataset.select(dataset.column("score") > 0.3).resample(balance="label").exclude(excluded)
    latest = max(folder.glob("*/*.ckpt"), key=os.path.getmtime, default=None)
    keeper = KeepAll(folder / f"until {kill_at}", every_n_train_steps=4)
    model, trainer = Checking(hook), quiet_trainer(max_steps=30, devices=ranks, strategy="ddp", callbacks=[keeper])
    trainer.fit(model, StreamingDataModule(dataset, global_batch_size=12, num_workers=ranks - 1), ckpt_path=latest)
    return model.steps


@pytest.mark.s3
def test_a_curated_run_is_killed_and_resumes_on_other_ranks_with_more_excluded(s3_folder, tmp_path):
    rows = StreamingDataset(write(tmp_path / "data/rows", [{"id": n, "label": n % 9 == 0} for n in range(300)]))
    scores = np.random.default_rng(0).random(300)

    def side(row):
        return {"score": scores[row["id"]], "caption": f"caption {row['id']}"}

    optimize(side, rows, tmp_path / "data/side", num_workers=0)
    s3_folder.upload(tmp_path / "data")
    (unbroken,) = on_ranks(1, fit, s3_folder, tmp_path / "unbroken", [])
    first, more = unbroken[2][:3], unbroken[12][:3] + unbroken[25][:3]
    with pytest.raises(EOFError):
        on_ranks(2, fit, s3_folder, tmp_path / "killed", first, 10)
    assert torch.load(max(tmp_path.glob("killed/*/*.ckpt")))["global_step"] == 8
    resumed = on_ranks(3, fit, s3_folder, tmp_path / "killed", first + more)[0]
    assert len(resumed) == 30
    for number, (step, plain) in enumerate(zip(resumed, unbroken, strict=True)):
        excluded = first if number < 8 else first + more
        assert len(step) == 12
        assert not {*step} & {*excluded}
        assert (scores[step] > 0.3).all()
        assert all(step.count(each) >= plain.count(each) for each in plain if each not in excluded)


VIEWS = {
    "join": lambda tokens, url: tokens.select(range(0, 2000, 2)).join(StreamingDataset(url).select(range(1000))),
    "resample": lambda tokens, _: tokens.resample(np.arange(2000) % 7).exclude([5]),
    "cut": lambda tokens, _: tokens.select(range(0, 2000, 2)).blocks(700),
    "packed": lambda tokens, _: tokens.select(range(0, 2000, 2)).blocks(700, packing="best_fit"),
    "windows": lambda tokens, _: tokens.windows(3, stride=2),
}


@pytest.mark.parametrize("name", VIEWS)
def test_the_prefetcher_fetches_what_a_view_will_read(http_folder, behind_proxy, tmp_path, name):
    rng = np.random.default_rng(0)
    write(tmp_path / "tokens", rng.integers(0, 60_000, (2000, 1000)), tokens=True)
    write(tmp_path / "side", [{"more": each} for each in rng.random((2000, 200))])
    http_folder.upload(tmp_path)
    folder, proxy = behind_proxy(http_folder)
    view = VIEWS[name](StreamingDataset(f"{folder.url}/tokens"), f"{folder.url}/side")
    batches = iter(StreamingDataLoader(view, 4, shuffle=Shuffle(lanes=4), collate_fn=len))
    next(batches)
    wait_for_downloads()
    ahead = proxy.downloaded
    assert view._headrace_source.reader in prefetchers.current._shared
    assert sum(batches) == len(view) // 4 * 4 - 4
    assert proxy.downloaded - ahead < 0.05 * ahead
    assert proxy.downloaded < 1.1 * (4e6 + 1.6e6 * (name == "join"))
