import io

import lightning as L
import numpy as np
import pytest
import torch

from headrace import (
    CombinedStreamingDataset,
    ParallelStreamingDataset,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    StreamingSampler,
    TokensLoader,
    train_test_split,
)
from tests.samples import write


@pytest.fixture
def rows(tmp_path):
    write(tmp_path / "rows", [{"id": number, "label": number % 10} for number in range(2000)])
    return StreamingDataset(tmp_path / "rows")


def test_datasets_and_views(rows, tmp_path):
    write(tmp_path / "tokens", [np.arange(100)] * 3)
    part = train_test_split(rows, [0.5, 0.5], stratify="label")[0]
    views = {
        "2,000 samples in */rows, with fields id, label": rows,
        "1,000 samples in */rows, split, resampled, with fields id, label": part.resample(balance="label"),
        "2,000 samples in */rows, joined, with fields id, label, score": rows.join({"score": np.zeros(2000)}),
        "2,000 samples in */rows, 2 excluded, with fields id, label": rows.exclude([3, 4]),
        "1,997 windows in */rows, with fields id, label": rows.windows(4),
        "30 blocks of 10 tokens in */tokens": StreamingDataset(tmp_path / "tokens", item_loader=TokensLoader(10)),
    }
    for wanted, view in views.items():
        assert repr(view).replace(str(tmp_path), "*") == f"<StreamingDataset: {wanted}>"


def test_mixtures(rows, tmp_path):
    mixture = CombinedStreamingDataset({"a": rows, "b": range(50)}, weights=[3, 1])
    assert repr(mixture) == (
        f"<CombinedStreamingDataset: 2,050 samples an epoch: 75.0% from 2,000 samples in 'a' ({tmp_path}/rows); "
        "25.0% from 50 samples in 'b' (the range dataset)>"
    )
    assert repr(ParallelStreamingDataset([rows] * 100)).endswith("/rows and 92 more>")


def test_loaders_say_where_they_are(rows):
    loader = StreamingDataLoader(rows, global_batch_size=8, shuffle=True, seed=7)
    next(iter(loader))
    wanted = (
        "<StreamingDataLoader at step 1 in epoch 0, global_batch_size=8, shuffle=True, seed=7: <StreamingDataset: 2,000"
    )
    assert repr(loader).startswith(wanted)
    assert wanted in repr(loader.on(L.Fabric(accelerator="cpu")))
    assert "batch_size=4, shuffle=True, seed=42: 10 samples" in repr(StreamingSampler(10, 4))


def test_a_data_module_and_its_loaders(rows):
    data = StreamingDataModule(rows, val_split=0.5, batch_size=4)
    assert repr(data) == f"<StreamingDataModule: train={rows!r}, val_split=0.5, batch_size=4>"
    assert repr(data.val_dataloader()).startswith("<StreamingDataLoader at step 0")
    assert "/rows, split, with fields" in repr(data.val_dataloader())


def test_nothing_is_opened_and_no_secret_is_shown(rows, tmp_path):
    data = StreamingDataModule("https://me:hunter2@127.0.0.1:1/train?sig=hunter2", val=[rows, [{"key": "hunter2"}]])
    assert repr(data) == f"<StreamingDataModule: train=https://127.0.0.1:1/train, val={rows!r} + <list>>"
    file = io.BytesIO()
    torch.save([StreamingDataLoader(rows), CombinedStreamingDataset([rows])], file)
    (tmp_path / "rows").rename(tmp_path / "gone")
    file.seek(0)
    assert all(repr(each).endswith(": not opened>") for each in torch.load(file, weights_only=False))


def test_a_password_in_an_open_location_is_left_out(rows, tmp_path, http_folder):
    url = http_folder.upload(tmp_path / "rows").url.replace("://", "://me:hunter2@")
    text = repr(StreamingDataLoader(StreamingDataset(f"{url}?sig=hunter2")))
    assert "2,000 samples" in text
    assert "hunter2" not in text
