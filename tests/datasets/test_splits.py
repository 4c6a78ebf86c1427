import pytest
from torch.utils.data import DataLoader

from headrace import (
    CombinedStreamingDataset,
    HeadraceError,
    StreamingDataLoader,
    StreamingDataset,
    Topology,
    optimize,
    train_test_split,
)
from tests.training import Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits") / "numbers"
    optimize(int, range(1000), folder, num_workers=0)
    return folder


@pytest.fixture
def parts(folder):
    return train_test_split(StreamingDataset(folder, shuffle=True), [0.1, 0.8, 0.1])


def samples_in(dataset, **options):
    return sum(map(len, StreamingDataLoader(dataset, 64, **options)))


def test_only_the_largest_part_drops_its_last_step(parts):
    assert list(map(samples_in, parts)) == [100, 768, 100]
    assert samples_in(parts[0], drop_last=True) == 64
    assert samples_in(parts[0].select(range(70))) == 70
    assert samples_in(train_test_split(parts[0], [0.9, 0.1])[0]) == 90
    assert samples_in(CombinedStreamingDataset([parts[0], parts[2]])) == 200
    assert samples_in(CombinedStreamingDataset(parts[:2])) == 896


def test_plain_iteration_gives_the_ranks_all_of_a_small_part(folder):
    def on_three_ranks(epoch):
        for rank in range(3):
            dataset = StreamingDataset(folder, shuffle=True, topology=Topology(rank=rank, world_size=3))
            small = train_test_split(dataset, [0.9, 0.1])[1]
            if epoch is not None:
                small.set_epoch(epoch)
            yield sum(map(len, DataLoader(small, 8)))

    assert list(on_three_ranks(None)) == [34, 33, 33]
    assert list(on_three_ranks(0)) == [33, 33, 33]


def test_a_trainer_and_its_checkpoint_drop_the_last_step_of_a_small_part(parts):
    model, loader = Recorder(), StreamingDataLoader(parts[0], 32)
    quiet_trainer(max_epochs=2, limit_val_batches=0).fit(model, loader)
    assert list(map(len, model.steps)) == [32] * 6
    resumed = StreamingDataLoader(parts[0], 32)
    resumed.load_state_dict(loader.state_dict())
    assert list(map(len, resumed)) == [32] * 3


@pytest.mark.parametrize("splits", [[0.0, 0.8, 0.2], [0.8, 0, 0.2], [0.8, 0.2, 1 - 0.8 - 0.2], [1 / 3] * 3 + [0.0]])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_split_of_zero_is_empty(folder, splits, shuffle):
    parts = train_test_split(StreamingDataset(folder, shuffle=shuffle), splits)
    assert sorted(sample for part in parts for sample in part) == list(range(1000))
    empty = min(parts, key=len)
    loader = StreamingDataLoader(empty, 4)
    assert (len(empty), len(loader), list(loader), list(DataLoader(empty, 4))) == (0, 0, [], [])
    with pytest.raises(HeadraceError, match="split of 0"):
        CombinedStreamingDataset(parts)


def test_a_trainer_skips_an_empty_validation_part(folder):
    model, parts = Recorder(), train_test_split(StreamingDataset(folder, shuffle=True), [1.0, 0.0])
    quiet_trainer(max_epochs=1).fit(model, *(StreamingDataLoader(part, 500) for part in parts))
    assert (len(model.steps), model.validated) == (2, [])


@pytest.mark.parametrize("max_block", [0, 257, 2.5])
def test_a_bad_max_block_is_named(folder, max_block):
    with pytest.raises(HeadraceError, match="max_block"):
        train_test_split(StreamingDataset(folder), [0.5, 0.5], max_block=max_block)
