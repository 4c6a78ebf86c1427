import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate

from headrace import (
    CombinedStreamingDataset,
    HeadraceError,
    ParallelStreamingDataset,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    Topology,
    get_sample_info,
    train_test_split,
)
from tests.samples import assert_same, write
from tests.training import Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("error::headrace.errors.HeadraceWarning")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("numbers"), range(26))


def with_info(number):
    info = get_sample_info()
    return number, info.source, info.index, info.epoch, info.step, info.rng.random()


def rows(loader):
    return [row for batch in loader for row in batch]


class Subclass(StreamingDataset):
    def __getitem__(self, index):
        return with_info(super().__getitem__(index))


class Numbers:
    def __len__(self):
        return 26

    def __getitem__(self, index):
        return with_info(index)


class BatchedNumbers(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


DATASETS = {
    "split": lambda path: train_test_split(StreamingDataset(path, transform=with_info), [0.5, 0.5])[1],
    "repeated": lambda path: StreamingDataset(path, transform=with_info, subsample=1.5),
    "subclass": Subclass,
    "map-style": lambda _: Numbers(),
    "__getitems__": lambda _: BatchedNumbers(),
    "Subset": lambda _: Subset(Numbers(), [20, 3, 9, 4, 11]),
    "Subset of ours": lambda path: Subset(StreamingDataset(path, transform=with_info).select(range(9, 20)), [7, 3, 1]),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_the_info_names_the_stored_sample_and_its_rng_ignores_the_batch_size(kind, path):
    def two_epochs(size):
        loader = StreamingDataLoader(DATASETS[kind](path), size, shuffle=True, drop_last=False, collate_fn=list)
        return [(epoch, batch) for epoch in range(2) for batch in loader]

    batches = two_epochs(3)
    for step, (epoch, batch) in enumerate(batches):
        assert [row[1:5] for row in batch] == [(0, row[0], epoch, step) for row in batch]
    draws = [row[5] for _, batch in batches for row in batch]
    assert len(set(draws)) == len(draws)
    assert draws == [row[5] for _, batch in two_epochs(2) for row in batch]


def test_the_info_outside_a_loader(path):
    dataset = StreamingDataset(path, transform=with_info, name="web").select([4, 9])
    assert [row[:5] for row in (*dataset, dataset[-1])] == [(n, "web", n, 0, None) for n in (4, 9, 9)]
    assert dataset[0][5] != dataset[0][5]
    with pytest.raises(HeadraceError, match="no sample is being made"):
        get_sample_info()


def test_sources_and_their_passes(path):
    sources = [StreamingDataset(path, transform=with_info, name=name).select([5, 6]) for name in ("web", None)]
    mixture = CombinedStreamingDataset(sources, weights=[1, 1], epoch_size=20)
    drawn = rows(StreamingDataLoader(mixture, 4, collate_fn=list))
    for source in ("web", 1):
        assert [row[2:4] for row in drawn if row[1] == source][:4] == [(5, 0), (6, 0), (5, 1), (6, 1)]
    pairs = [StreamingDataset(path).select(each) for each in ([1, 2], [8, 9])]
    parallel = ParallelStreamingDataset(pairs, transform=lambda _: get_sample_info().index)
    assert next(iter(StreamingDataLoader(parallel, 2))).tolist() == [[1, 8], [2, 9]]


def test_a_replaced_sample_has_its_own_index_and_errors_give_the_stored_one(path):
    def fails_on_20(number):
        return number + 0 // (number - 20), get_sample_info().index

    def add_indices(batch):
        return [each.tolist() for each in (*batch, get_sample_info().index)]

    dataset = StreamingDataset(path, transform=fails_on_20, on_error="replace").select(range(18, 26))
    ((numbers, own, of_batch),) = StreamingDataLoader(dataset, 8, batch_transform=add_indices)
    assert numbers == own == of_batch
    assert 20 not in numbers
    with pytest.raises(HeadraceError, match="Sample 20 of"):
        list(StreamingDataLoader(StreamingDataset(path, transform=fails_on_20).select(range(18, 26))))


def mix(batch):
    info = get_sample_info()
    return {"id": batch, "index": torch.from_numpy(info.index), "step": info.step, "drawn": draws(info)}


def draws(info):
    return [torch.rand(()).item(), np.random.random(), info.rng.random()]


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({"batch_transform": mix}, 0),
        ({"batch_transform": mix, "pad_last": True}, 1),
        ({"collate_fn": lambda samples: mix(default_collate(samples))}, 0),
    ],
)
def test_each_ranks_own_batch_can_be_rebuilt(options, workers, path):
    def loader(rank, **more):
        shape = {"accumulate_grad_batches": 2, "topology": Topology(rank, 3), "drop_last": False}
        return StreamingDataLoader(StreamingDataset(path, shuffle=True), **shape, **options, **more)

    ranks = [loader(rank, batch_size=2, num_workers=workers) for rank in range(3)]
    passes = [[*each, *each] for each in ranks]
    future, unsized = loader(1, batch_size=2), loader(0)
    unsized.load_state_dict(ranks[0].state_dict())
    drawn = []
    for step in range(6):  # An epoch's last step is short.
        parts = [batch for batches in passes for batch in batches if batch["step"] == step]
        for part, batch in enumerate(parts):
            assert torch.equal(batch["id"], batch["index"])
            drawn += batch["drawn"]
            for each in (ranks[2], future, unsized):
                assert_same(each.batch_at(step, part=part), batch)
        with pytest.raises(HeadraceError, match=f"has no part {len(parts)}"):
            future.batch_at(step, part=len(parts))
    assert len(set(drawn)) == len(drawn)
    other = StreamingDataLoader(StreamingDataset(path, shuffle=True), 2)
    other.load_state_dict(ranks[0].state_dict())
    with pytest.raises(HeadraceError, match="the run's topology="):
        other.batch_at(0, part=0)


def test_a_batch_transform_reads_by_column_and_says_what_failed(path, monkeypatch):
    monkeypatch.delattr("headrace.datasets.samples.SampleMaker.samples")
    dataset = StreamingDataset(path)
    assert torch.cat(list(StreamingDataLoader(dataset, 4, batch_transform=torch.neg))).tolist() == [*range(0, -26, -1)]
    with pytest.raises(ZeroDivisionError, match="batch transform failed on part 0 of step 2"):
        list(StreamingDataLoader(dataset, 4, batch_transform=lambda batch: 1 / (int(batch[0]) - 8)))
    with pytest.raises(HeadraceError, match="gave None"):
        list(StreamingDataLoader(dataset, batch_transform=lambda batch: None))
    with pytest.raises(HeadraceError, match="batch_transform must be a callable"):
        StreamingDataLoader(dataset, batch_transform="mixup")


def test_training_and_evaluation_have_their_own_batch_code(path):
    data = StreamingDataModule(
        path,
        path,
        batch_size=13,
        num_workers=0,
        collate_fn=lambda samples: torch.tensor(samples) + 100,
        train_batch_transform=lambda batch: batch + 1000,
        eval_collate_fn=default_collate,
        eval_batch_transform=torch.neg,
    )
    model = Recorder()
    quiet_trainer(max_epochs=1).fit(model, datamodule=data)
    assert sorted(model.steps[0] + model.steps[1]) == list(range(1100, 1126))
    assert torch.cat(model.validated).tolist() == list(range(0, -26, -1))
    on_fabric = data.train_dataloader().on(L.Fabric(accelerator="cpu"))
    assert sorted(on_fabric.batch_at(1, part=0).tolist()) == model.steps[1]
