import json
import logging
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from headrace import HeadraceError, StreamingDataLoader, StreamingDataset, Topology, optimize, train_test_split
from headrace.formats.native.index import INDEX_NAME
from tests.samples import claim, write


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "my data", [{"id": number, "text": f"t{number}"} for number in range(100)], chunk_size=30)


def ids(dataset):
    return [sample["id"] for sample in dataset]


def test_indexing_goes_by_stored_order(folder):
    dataset = StreamingDataset(folder, shuffle=True)
    assert len(dataset) == 100
    assert [dataset[index]["id"] for index in (0, np.int64(31), torch.tensor(60), -1)] == [0, 31, 60, 99]
    assert ids(dataset[28:32]) == [28, 29, 30, 31]
    for index in (100, -101):
        with pytest.raises(HeadraceError, match=f"no sample {index}.* has 100") as error:
            dataset[index]
        assert isinstance(error.value, IndexError)


def test_locations_may_be_written_in_the_usual_ways(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder.parent)
    datasets = [
        StreamingDataset(each) for each in (folder, "~/my data", "local:my data", f"local:{folder}/", "my data")
    ]
    monkeypatch.chdir("/")
    assert [dataset[5]["id"] for dataset in datasets] == [5] * 5


def test_a_missing_empty_or_unfinished_dataset_says_which(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    for place in ("nowhere", "empty"):
        with pytest.raises(HeadraceError, match=f"no dataset at .*{place}"):
            StreamingDataset(tmp_path / place)
    with pytest.raises(HeadraceError, match="has no samples"):
        StreamingDataset(write(tmp_path / "none", []))
    (folder / INDEX_NAME).unlink()
    with pytest.raises(HeadraceError, match="unfinished"):
        StreamingDataset(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["label"]}, "no column 'label'. Its columns are: 'id', 'text'"),
        ({"columns": "id"}, "columns must be a list"),
        ({"subsample": 0}, "subsample must be a number above 0"),
        ({"subsample": float("nan")}, "subsample must be a number above 0"),
        ({"subsample": 0.001}, "leaves none"),
        ({"shuffle": "yes"}, "shuffle must be"),
        ({"seed": -1}, "seed must be"),
        ({"transform": 3}, "transform must be a callable"),
        ({"on_error": "ignore"}, "on_error must be one of 'raise', 'replace'"),
        ({"max_cache_size": "lots"}, "max_cache_size must be"),
        ({"name": ""}, "name must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message, folder):
    with pytest.raises(HeadraceError, match=message):
        StreamingDataset(folder, **options)


def test_set_epoch_reshuffles_even_persistent_workers(folder):
    def epochs(**options):
        dataset = StreamingDataset(folder, shuffle=True)
        loader = DataLoader(dataset, batch_size=None, **options)
        return [ids(loader) for epoch in range(3) if dataset.set_epoch(epoch) is None]

    orders = epochs()
    assert [sorted(order) for order in orders] == [list(range(100))] * 3
    assert len(set(map(tuple, orders))) == 3
    assert epochs(num_workers=2) == epochs(num_workers=2, persistent_workers=True) == orders


def test_transforms_take_every_form(folder):
    def first(transform):
        return StreamingDataset(folder, transform=transform)[3]

    assert first(len) == 2
    assert first([dict.values, list]) == [3, "t3"]
    assert first({"text": str.upper, "id": [float, str]}) == {"id": "3.0", "text": "T3"}
    with pytest.raises(HeadraceError, match=r"field 'image', but the sample has the fields \['id', 'text'\]"):
        first({"image": str})


class Sounds(StreamingDataset):
    def __init__(self, folder):
        super().__init__(folder)
        self.transform = len

    def __getitem__(self, index):
        audio, name = super().__getitem__(index)
        return {"length": self.transform(audio), "name": name}


def test_a_subclass_is_honoured_on_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    optimize(lambda number: (bytes(number + 1), f"{number}.wav"), range(12), "~/sounds", num_workers=4)
    dataset = Sounds("~/sounds")
    assert list(dataset.select([4])) == [{"length": 5, "name": "4.wav"}]
    for loader in (
        DataLoader(dataset, num_workers=4),
        StreamingDataLoader(dataset),
        StreamingDataLoader(dataset, num_workers=2),
    ):
        assert [(batch["length"].item(), *batch["name"]) for batch in loader] == [
            (n + 1, f"{n}.wav") for n in range(12)
        ]


def test_a_subclass_whose_iter_would_be_ignored_is_refused(folder):
    class Filtering(StreamingDataset):
        def __iter__(self):
            return filter(None, super().__iter__())

    assert len(list(Filtering(folder))) == 100
    with pytest.raises(HeadraceError, match="overrides __iter__"):
        StreamingDataLoader(Filtering(folder))


def test_views_keep_a_true_length_and_compose(folder):
    dataset = StreamingDataset(folder)
    train, val, test = train_test_split(dataset, [0.7, 0.2, 0.1])
    assert [len(each) for each in (train, val, test)] == [70, 20, 10]
    assert sorted(ids(train) + ids(val) + ids(test)) == list(range(100))
    assert {id_ // 20 for id_ in ids(test)} == set(range(5))
    assert ids(train_test_split(dataset, [0.7, 0.2, 0.1], seed=1)[2]) != ids(test)
    assert sum(map(len, train_test_split(dataset, [1 / 3] * 3))) == 100
    assert ids(val.select([5, 0])) == [ids(val)[0], ids(val)[5]]
    assert ids(dataset.select(np.arange(100) % 40 == 0)) == [0, 40, 80]
    assert len(set(ids(StreamingDataset(folder, subsample=0.25)))) == 25
    assert sorted(ids(StreamingDataset(folder, subsample=2, shuffle=True))) == sorted([*range(100)] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: train_test_split(data, [0.8, 0.3]), "add up to 1.1"),
        (lambda data: train_test_split(data, [0.5, -0.1]), "above 0"),
        (lambda data: train_test_split(data, [0.999, 0.001]), "leaves none"),
        (lambda data: data.select([3, 100]), "no sample 100"),
        (lambda data: data.select([-1]), "no sample -1"),
        (lambda data: data.select([]), "at least one"),
        (lambda data: data.select([1.5]), "whole numbers"),
        (lambda data: data.select([2, 2]), "index 2 twice"),
    ],
)
def test_bad_views_are_refused(call, message, folder):
    with pytest.raises(HeadraceError, match=message):
        call(StreamingDataset(folder))


def test_repeated_samples_cant_be_split(folder):
    with pytest.raises(HeadraceError, match="would overlap"):
        train_test_split(StreamingDataset(folder, subsample=1.5), [0.5, 0.5])


def test_columns_decode_only_those_fields(tmp_path, monkeypatch):
    write(tmp_path, [{"image": Image.new("L", (2, 2)), "id": number} for number in range(4)])
    monkeypatch.setattr(Image, "frombytes", None)
    dataset = StreamingDataset(tmp_path, columns=["id"])
    assert dataset[1] == {"id": 1}
    assert [batch["id"].tolist() for batch in StreamingDataLoader(dataset, 4)] == [[0, 1, 2, 3]]
    with pytest.raises(HeadraceError, match="Sample 0 of .* could not be decoded"):
        list(StreamingDataset(tmp_path))


def fails_on_sevens(sample):
    if sample["id"] % 10 == 7:
        raise ValueError("unlucky")
    return sample["id"] + random.random()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failing_transform_names_the_dataset_and_the_sample(workers, folder):
    loader = StreamingDataLoader(StreamingDataset(folder, transform=fails_on_sevens), 4, num_workers=workers)
    with pytest.raises(HeadraceError, match=r"Sample 7 of .*my data.*unlucky.*replace") as error:
        list(loader)
    assert "unlucky" in str(error.value.__cause__)
    assert loader.state_dict()["offset"] == 4


def test_replacements_are_logged_and_the_same_on_any_topology(folder, caplog):
    def steps(ranks, workers):
        dataset = StreamingDataset(folder, transform=fails_on_sevens, on_error="replace", shuffle=True)
        options = {"global_batch_size": 10, "num_workers": workers}
        loaders = [StreamingDataLoader(dataset, topology=Topology(rank, ranks), **options) for rank in range(ranks)]
        return [sorted(torch.cat(batches).tolist()) for batches in zip(*loaders, strict=True)]

    with caplog.at_level(logging.WARNING, "headrace"):
        alone = steps(1, 1)
    assert not [value for step in alone for value in step if int(value) % 10 == 7]
    assert {int(line.split()[1]) for line in caplog.messages} == set(range(7, 100, 10))
    assert f"({len(caplog.messages)} replaced so far.)" in caplog.messages[-1]
    assert steps(5, 0) == alone


def test_replacing_has_limits_and_hides_no_fault_of_storage(tmp_path):
    write(tmp_path, [{"id": number} for number in range(2000)])
    with pytest.raises(HeadraceError, match="101 of .* samples have failed"):
        list(StreamingDataLoader(StreamingDataset(tmp_path, transform=fails_on_sevens, on_error="replace"), 8))
    with pytest.raises(HeadraceError, match="9 others in a row"):
        list(StreamingDataset(tmp_path, transform=int, on_error="replace"))
    next(tmp_path.glob("*.chunk")).write_bytes(b"")
    with pytest.raises(HeadraceError, match="chunk is damaged"):
        list(StreamingDataLoader(StreamingDataset(tmp_path, on_error="replace")))


OPEN_A_BILLION = """
import json, sys, tracemalloc
from headrace import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset, StreamingSampler
tracemalloc.start()
dataset = StreamingDataset(sys.argv[1], shuffle=True)
ids = next(iter(StreamingSampler(dataset, 256)))
mixture = CombinedStreamingDataset([dataset, range(9)], weights=[9, 1])
batch = next(iter(StreamingDataLoader(mixture, 64)))
print(json.dumps([len(dataset), max(ids), len(batch), tracemalloc.get_traced_memory()[1] / 1e6]))
"""


def test_a_billion_samples_open_with_no_table(tmp_path):
    claim(write(tmp_path, range(10_000)), copies=100_000)
    output = subprocess.run(
        [sys.executable, "-c", OPEN_A_BILLION, tmp_path], capture_output=True, check=True, timeout=150
    )
    count, highest, batch, peak_megabytes = json.loads(output.stdout)
    assert (count, batch) == (10**9, 64)
    assert highest > 9 * 10**8
    assert 1 < peak_megabytes < 100  # The index alone takes a few.
