"""Map-style datasets in the data module, and classes that are numbered differently."""

import json

import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from headrace import HeadraceError, StreamingDataLoader, StreamingDataModule
from headrace.cli import main

datasets = pytest.importorskip("datasets")


def table(start, stop):
    return datasets.Dataset.from_dict({"id": list(range(start, stop))})


def ids(loader):
    return [id_ for batch in loader for id_ in batch["id"].tolist()]


class Rows:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        assert type(index) is int
        return {"id": 100 + index}


def test_a_list_of_datasets_is_a_mixture_and_each_is_split():
    def module(**options):
        return StreamingDataModule([table(0, 40), Rows()], batch_size=3, num_workers=0, **options)

    everything = [*range(40), *range(100, 120)]
    assert sorted(ids(module().train_dataloader())) == everything
    train, (first, second) = module(val_split=0.2).train_dataloader(), module(val_split=0.2).val_dataloader()
    assert (len(ids(first)), len(ids(second))) == (8, 4)
    assert sorted(ids(train) + ids(first) + ids(second)) == everything
    assert {id_ // 10 for id_ in ids(first)} == {0, 1, 2, 3}


class Graph(Rows):
    def keys(self):
        return ["x"]


@pytest.mark.parametrize("sample", [{"id": 1}, (1, 2), [1, 2], torch.ones(2), Graph()], ids=lambda x: type(x).__name__)
def test_a_list_of_samples_is_one_dataset(sample):
    assert len(StreamingDataModule([sample] * 6, batch_size=2, num_workers=0).train_dataloader()) == 3


@pytest.mark.parametrize(
    ("saved", "same", "other"),
    [
        (table(0, 20), table(0, 20).with_transform(lambda rows: rows), table(1, 21)),
        (table(0, 20), table(0, 30).select(range(20)), table(0, 20).shuffle(seed=1)),
        (Rows(), Rows(), TensorDataset(torch.arange(20))),
        (Subset(Rows(), [1, 2, 3, 4]), Subset(Rows(), range(1, 5)), Subset(Rows(), [1, 2, 3, 5])),
        ([{"path": "/old/a"}] * 4, [{"path": "/new/a"}] * 4, [{"path": "/old/b"}] * 4),
    ],
)
def test_a_resume_notices_other_data_of_the_same_length(saved, same, other):
    first = StreamingDataLoader(saved, 2, shuffle=True)
    first.skip(1)
    state = first.state_dict()
    StreamingDataLoader(same, 2).load_state_dict(state)
    with pytest.raises(HeadraceError, match="same length, but is of another class or holds other rows"):
        StreamingDataLoader(other, 2).load_state_dict(state)
    sources = json.loads(state["sources"])
    del sources["sources"][0]["contents"]  # As release 0.1 saved it.
    resumed = StreamingDataLoader(same, 2)
    resumed.load_state_dict(state | {"sources": json.dumps(sources)})
    assert resumed.state_dict() == state


def test_classes_with_other_numbers_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/ant", "a/bee", "a/cat", "b/ant", "b/cat"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (2, 2)).save(f"{name}/0.png")
    for arguments in (["a", "train"], ["b", "wrong"], ["b", "right", "--classes-from", "train"]):
        assert not main(["optimize", *arguments, "--num-workers", "0"])
    module = StreamingDataModule("train", "right", "wrong", num_workers=0, collate_fn=list)
    assert sorted(sample["label"] for (sample,) in module.val_dataloader()) == [0, 2]
    for make in (module.test_dataloader, StreamingDataModule(["train", "wrong"]).train_dataloader):
        with pytest.raises(HeadraceError, match=r"'cat' is label 2 in .*train, but 1 in .*wrong.*--classes-from"):
            make()

    features = datasets.Features({"label": datasets.ClassLabel(names=["cat", "ant"])})
    swapped = datasets.Dataset.from_dict({"label": [0, 1]}, features=features)
    swapped.to_parquet("swapped.parquet")
    for val in (swapped, "swapped.parquet"):
        with pytest.raises(HeadraceError, match="'cat' is label 2"):
            StreamingDataModule("train", val).val_dataloader()
