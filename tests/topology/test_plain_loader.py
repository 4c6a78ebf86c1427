"""A dataset that shards itself under torch's own `DataLoader`, and ranks that must stay in step."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

import headrace
from headrace import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset, TokensLoader, Topology
from tests.samples import write
from tests.topology.ranks import free_port, in_process, in_processes, join_group, on_ranks, outcome_of, vertex_nodes
from tests.training import KeepAll, Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), [{"id": number} for number in range(101)])


def batches_of(loader):
    return [batch["id"].tolist() for batch in loader]


def flat(ranks):
    return sorted(id_ for rank in ranks for batch in rank for id_ in batch)


def in_group_only(function):
    """Hide the launcher, so that the process group is all there is to go by."""

    def rank():
        join_group()
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        return function()

    return rank


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_disjoint_shares_and_equal_counts(shuffle, workers, data):
    def rank():
        dataset = StreamingDataset(data, shuffle=shuffle, drop_last=False if shuffle else None)
        even = StreamingDataset(data, shuffle=shuffle)
        return [
            batches_of(DataLoader(dataset, 2, num_workers=workers)),
            batches_of(DataLoader(even, 2, num_workers=workers, drop_last=True)),
        ]

    whole, even = zip(*on_ranks(3, in_group_only(rank)), strict=True)
    assert flat(whole) == list(range(101))
    assert [len(each) for each in even] == [16] * 3
    assert len(set(flat(even))) == 96


class Passing(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [lambda dataset: ChainDataset([dataset]), Passing])
def test_drop_last_reaches_a_wrapped_dataset(wrap, workers, data):
    def rank():
        dataset = wrap(StreamingDataset(data).select(range(7)))
        return batches_of(DataLoader(dataset, 2, drop_last=True, num_workers=workers))

    assert [len(each) for each in on_ranks(2, rank)] == [1, 1]


@pytest.mark.parametrize("options", [{}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_each_pass_of_a_shuffled_dataset_is_a_new_epoch(options, data):
    def epoch(number):
        dataset = StreamingDataset(data, shuffle=True)
        dataset.set_epoch(number)
        return [batches_of(DataLoader(dataset, 4, **options)) for _ in range(1 + number // 2)][-1]

    dataset = StreamingDataset(data, shuffle=True)
    next(iter(dataset))
    loader = DataLoader(dataset, 4, **options)
    assert [batches_of(loader) for _ in range(3)] == [epoch(number) for number in range(3)]
    assert epoch(0) != epoch(1)


@pytest.mark.parametrize(("workers", "wrap"), [(0, None), (2, None), (0, Passing)])
def test_a_trainer_tells_a_plain_loaders_dataset_the_epoch(workers, wrap, data, tmp_path):
    def fit(checkpoint=None):
        dataset = StreamingDataset(
            data, shuffle=True, transform={"id": lambda id_: 1000 * id_ + np.random.randint(1000)}
        )
        model, keeper = Recorder(estimates=not wrap), KeepAll(tmp_path / str(checkpoint is None))
        loader = DataLoader(wrap(dataset) if wrap else dataset, 4, num_workers=workers, drop_last=True)
        quiet_trainer(max_epochs=3, limit_train_batches=24, callbacks=[keeper]).fit(model, loader, ckpt_path=checkpoint)
        return model.steps, keeper.paths

    steps, checkpoints = fit()
    samples = [id_ for step in steps for id_ in step]
    assert len(set(samples)) > 0.98 * len(samples)
    assert len({id_ // 1000 for id_ in samples}) == 101
    assert fit(checkpoints[0])[0] == steps


def test_a_trainer_knows_each_ranks_length_and_validates_after_it(data):
    def fit():
        model, loader = Recorder(), DataLoader(StreamingDataset(data, shuffle=True), 10)
        trainer = quiet_trainer(max_epochs=1, devices=2, strategy="ddp")
        trainer.fit(model, loader, DataLoader(StreamingDataset(data).select(range(20)), 5))
        return [trainer.num_training_batches, len(model.steps), len(model.validated)]

    assert on_ranks(2, outcome_of, fit) == [{"value": [5, 5, 2], "error": None, "warnings": []}] * 2


def test_a_trainer_refuses_unequal_counts_of_batches(data):
    def fit():
        quiet_trainer(max_epochs=1, devices=2, strategy="ddp").fit(Recorder(), DataLoader(StreamingDataset(data), 10))

    assert all("5 to 6 batches" in each["error"] for each in on_ranks(2, outcome_of, fit))


def spawned_rank(number, dataset, port, folder):
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=number)
    loaders = [
        DataLoader(dataset, 5, num_workers=1, multiprocessing_context=how) for how in ("fork", "spawn")[: 2 - number]
    ]
    torch.save([batches_of(loader) for loader in loaders], folder / str(number))
    torch.distributed.barrier()


def test_spawned_ranks_and_spawned_workers(data, tmp_path):
    in_process(lambda: torch.multiprocessing.spawn(spawned_rank, (StreamingDataset(data), free_port(), tmp_path), 2))
    (forked, spawned), (other,) = (torch.load(tmp_path / name) for name in "01")
    assert forked == spawned
    assert flat([forked, other]) == list(range(101))


def test_forked_ranks_each_set_the_epoch_of_their_own_lasting_workers(data):
    dataset = StreamingDataset(data, shuffle=True)

    def rank():
        loader, epochs = DataLoader(dataset, 5, num_workers=1, persistent_workers=True), []
        for epoch in range(2):
            epochs.append(batches_of(loader))
            dataset.set_epoch(epoch + 1)
        return epochs

    first, second = zip(*on_ranks(2, rank), strict=True)
    assert first != second
    assert len(set(flat(first))) == len(set(flat(second))) == 100


def test_a_wrapper_that_shards_for_itself(data):
    accelerate = pytest.importorskip("accelerate")
    from accelerate.data_loader import DataLoaderShard, IterableDatasetShard

    def rank():
        accelerator = accelerate.Accelerator(cpu=True)
        with pytest.raises(headrace.HeadraceError, match=r"Accelerate would shard.*topology=Topology\(\)"):
            next(iter(DataLoaderShard(IterableDatasetShard(StreamingDataset(data), num_processes=2))))
        dataset = StreamingDataset(data, topology=Topology()).select(range(100))
        return batches_of(accelerator.prepare(DataLoader(dataset, 5)))

    outcomes = on_ranks(2, outcome_of, rank)
    assert [(each["error"], each["warnings"]) for each in outcomes] == [(None, [])] * 2
    assert flat(each["value"] for each in outcomes) == list(range(100))


def test_a_topology_of_one_turns_sharding_off(data):
    outcomes = on_ranks(2, outcome_of, lambda: batches_of(DataLoader(StreamingDataset(data, topology=Topology()), 101)))
    assert outcomes == [{"value": [list(range(101))], "error": None, "warnings": []}] * 2


def test_uneven_chunks_of_tokens_give_four_ranks_equal_steps(tmp_path):
    lengths = [10 + number % 10 for number in range(100)]
    edges = np.cumsum([0, *lengths]).tolist()
    headrace.optimize(
        lambda number: np.arange(edges[number], edges[number + 1]),
        range(100),
        tmp_path,
        chunk_size=100,
        num_workers=2,
        item_loader=TokensLoader(),
    )

    def rank():
        dataset = StreamingDataset(tmp_path, item_loader=TokensLoader(10))
        loaders = [kind(dataset, 2, num_workers=1, drop_last=True) for kind in (StreamingDataLoader, DataLoader)]
        return [[batch.flatten().tolist() for batch in loader] for loader in loaders]

    for ranks in zip(*on_ranks(4, rank), strict=True):
        assert [len(each) for each in ranks] == [sum(lengths) // 80] * 4
        assert len(set(flat(ranks))) == sum(lengths) // 80 * 80


def test_a_weighted_mixture_ends_on_the_same_step_on_two_nodes(tmp_path):
    sizes = (203, 17, 31, 9)
    paths = [write(tmp_path / str(size), [{"id": n} for n in range(size)]) for size in sizes]

    def node():
        mixture = CombinedStreamingDataset([StreamingDataset(each) for each in paths], weights=[0.8, 0.07, 0.07, 0.07])
        loader = StreamingDataLoader(mixture, 4, shuffle=True)
        return len(loader), len(batches_of(loader)), len(batches_of(DataLoader(mixture, 4, drop_last=True)))

    assert in_processes(vertex_nodes(2), node) == [[sum(sizes) // 8] * 3] * 2


def test_rank_0_builds_its_remote_streams_while_the_others_wait(http_folder, tmp_path):
    local = write(tmp_path, np.arange(256 * 1000, dtype=np.int32).reshape(500, -1), tokens=True)
    url = http_folder.upload(local).url

    def build():
        datasets = [StreamingDataset(url, item_loader=TokensLoader(256), shuffle=each) for each in (True, False)]
        loaders = [StreamingDataLoader(each, 160, num_workers=1) for each in datasets]
        assert [len(each) for each in loaders] == [3, 4]
        return loaders

    def rank():
        loaders = None if join_group() else build()
        torch.distributed.barrier()
        return [[(batch[:, 0] // 256).tolist() for batch in loader] for loader in loaders or build()]

    training, validation = zip(*on_ranks(2, rank), strict=True)
    assert len(set(flat(training))) == 960
    assert flat(validation) == list(range(1000))
