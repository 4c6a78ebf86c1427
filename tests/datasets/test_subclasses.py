"""Subclasses and attributes mean what they mean on any torch dataset."""

import logging

import pytest
from torch.utils.data import DataLoader

from headrace import (
    CombinedStreamingDataset,
    HeadraceError,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    Topology,
    get_sample_info,
    train_test_split,
)
from tests.samples import write

pytestmark = pytest.mark.filterwarnings("error::headrace.errors.HeadraceWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("numbers"), range(100))


def loaded(dataset, **options):
    loader = dataset if isinstance(dataset, DataLoader) else StreamingDataLoader(dataset, 7, collate_fn=list, **options)
    return [sample for batch in loader for sample in batch]


def on_every_path(dataset):
    samples = [dataset[index] for index in range(len(dataset))]
    assert samples == list(dataset) == loaded(dataset) == loaded(DataLoader(dataset, 7, collate_fn=list))
    return samples


def double(number):
    return 2 * number


def negate(number):
    return -number


@pytest.mark.parametrize("options", [{"shuffle": True}, {"topology": Topology(1, 2)}], ids=str)
def test_indices_from_a_loop_in_another_order_are_refused(options, folder):
    dataset = StreamingDataset(folder, **options)
    next(iter(dataset))
    assert dataset.select([dataset[i] % 30 == 7 for i in range(100)])[:] == [7, 37, 67, 97]
    with pytest.raises(HeadraceError, match=r"shuffled or sharded.*dataset\[i\]"):
        dataset.select([index for index, number in enumerate(dataset) if number % 3])
    assert dataset.select(range(3))[:] == [0, 1, 2]


def test_a_filter_on_an_unshuffled_dataset(folder):
    dataset = StreamingDataset(folder)
    assert list(dataset.select([number % 50 == 7 for number in dataset])) == [7, 57]


class Captioned(StreamingDataset):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.captions = [f"photo {number}" for number in range(len(self))]

    def __getitem__(self, index):
        return super().__getitem__(index), self.captions[index]


class Captions:
    def __getitem__(self, index):
        assert len(self) == 100
        return super().__getitem__(index), f"photo {index}"


class Mixed(Captions, StreamingDataset):
    pass


class Deeper(Captioned):
    def __len__(self):
        return len(self.captions) if hasattr(self, "captions") else super().__len__()

    def __getitem__(self, index):
        return super().__getitem__(index)


VIEWS = {
    "select": lambda kind, folder: kind(folder).select([3, 50, 98]),
    "split": lambda kind, folder: train_test_split(kind(folder), [0.8, 0.2])[1],
    "subsample": lambda kind, folder: kind(folder, subsample=0.3),
    "repeat": lambda kind, folder: kind(folder, subsample=1.5),
    "nested": lambda kind, folder: train_test_split(kind(folder, subsample=0.5), [0.5, 0.5])[0].select([1, 20]),
    "val_split": lambda kind, folder: StreamingDataModule(kind(folder), val_split=0.2).val_dataloader().dataset,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("kind", [Captioned, Mixed, Deeper])
def test_getitem_under_a_view_gets_the_whole_datasets_index(kind, view, folder):
    dataset, numbers = view(kind, folder), list(view(StreamingDataset, folder))
    assert isinstance(dataset, kind)
    assert on_every_path(dataset) == dataset[:] == [(number, f"photo {number}") for number in numbers]


class Clips(StreamingDataset):
    def __len__(self):
        return 4 * super().__len__()

    def __getitem__(self, index):
        return super().__getitem__(index // 4), index % 4


class Rounds(Clips):
    def __getitem__(self, index):
        return StreamingDataset.__getitem__(self, index % 100), index // 100


@pytest.mark.parametrize("kind", [Clips, Rounds])
def test_a_longer_len_is_honoured(kind, folder):
    clips = [(video, clip) for video in range(100) for clip in range(4)]
    assert sorted(on_every_path(kind(folder))) == clips
    assert sorted(loaded(kind(folder), shuffle=True, drop_last=False, num_workers=2)) == clips
    parts = [on_every_path(each) for each in train_test_split(kind(folder), [0.9, 0.1])]
    assert ([len(each) for each in parts], sorted(parts[0] + parts[1])) == ([360, 40], clips)
    assert len(CombinedStreamingDataset([kind(folder), range(5)])) == 405


def test_len_alone_can_shorten_but_not_lengthen(folder):
    class Limited(StreamingDataset):
        limit = 10

        def __len__(self):
            return self.limit

    dataset = Limited(folder)
    assert on_every_path(dataset) == list(range(10))
    dataset.limit = 101
    with pytest.raises(HeadraceError, match="override __getitem__"):
        StreamingDataLoader(dataset)


def test_sample_info_names_the_row_that_getitem_was_given(folder):
    class Informed(Rounds):
        def __getitem__(self, index):
            return index, get_sample_info().index

    assert on_every_path(Informed(folder).select([5, 333])) == [(5, 5), (333, 333)]


def test_a_state_that_ignored_len_starts_a_new_pass(folder, caplog):
    before = StreamingDataLoader(StreamingDataset(folder), 10)  # Release 0.1 gave a subclass this state too.
    before.skip(3)
    after = StreamingDataLoader(Clips(folder), 10, collate_fn=list)
    with caplog.at_level(logging.INFO, "headrace"):
        after.load_state_dict(before.state_dict() | {"version": 1, "order_version": 1})
    assert "starts a new pass, because release 0.1 ignored its __len__" in caplog.text
    assert len(set(loaded(after))) == 400


class Passing(StreamingDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize("kind", [StreamingDataset, Passing])
def test_an_assigned_transform_replaces_the_argument_in_that_view_alone(kind, folder):
    train, val = train_test_split(kind(folder, transform=double), [0.9, 0.1])
    stored = [number // 2 for number in val]
    assert val.transform is double
    val.transform = negate
    assert on_every_path(val) == [-number for number in stored]
    assert min(train) >= 0
    val.transform = None
    assert on_every_path(val) == stored


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_assigned_between_epochs_reaches_loaders_and_mixtures(workers, folder):
    dataset = StreamingDataset(folder)
    mixture = CombinedStreamingDataset([dataset])
    loader = StreamingDataLoader(mixture, 7, collate_fn=list, num_workers=workers, persistent_workers=True)
    assert loaded(loader) == list(range(100))
    dataset.transform = [negate]
    assert loaded(loader) == list(range(0, -100, -1))
    mixture.transform = str
    dataset.transform.append(double)
    assert loaded(loader) == list(map(str, range(0, -200, -2)))


def test_assigned_settings_are_honoured_or_refused(folder):
    dataset = StreamingDataset(folder)
    early = StreamingDataLoader(dataset)
    assert (dataset.shuffle, dataset.drop_last, dataset.seed) == (False, False, 42)
    dataset.shuffle, dataset.seed, dataset.drop_last = True, 7, False
    same = StreamingDataset(folder, shuffle=True, seed=7, drop_last=False)
    assert loaded(dataset) == loaded(same) != list(range(100))
    with pytest.raises(HeadraceError, match="Make the loader afterwards"):
        list(early)
    mixture = CombinedStreamingDataset([same], weights=[1])
    mixture.shuffle = False
    assert loaded(mixture) == list(range(100))
    mixture.weights, dataset.subsample = [2], 0.5
    for each in (mixture, dataset):
        with pytest.raises(HeadraceError, match="can't be changed once a dataset is made"):
            StreamingDataLoader(each)


def test_names_that_a_subclass_has_taken_stay_its_own(folder):
    class Busy(StreamingDataset):
        def __init__(self, folder):
            super().__init__(folder)
            self.seed, self.shuffle, self.subsample = "mine", "cards", 3

    dataset = Busy(folder)
    dataset.seed = "still mine"
    assert on_every_path(dataset) == list(range(100))


class WithMethod(StreamingDataset):
    def transform(self, number):
        return 2 * number


class Mentions(WithMethod):
    def describe(self):
        return self.transform.__name__


class Delegates(WithMethod):
    def __getitem__(self, index):
        return getattr(self, "trans" + "form")(super().__getitem__(index))


@pytest.mark.parametrize("kind", [Mentions, Delegates])
def test_a_transform_method_applies_once_whatever_the_code_mentions(kind, folder):
    assert on_every_path(kind(folder)) == list(range(0, 200, 2))


class Forgets(Mentions, Passing):
    pass


class Twice(StreamingDataset):
    def __getitem__(self, index):
        return self.transform(super().__getitem__(index))


class Both(StreamingDataset):
    def __init__(self, folder):
        super().__init__(folder, transform=double)
        self.transform = negate


class Iterates(WithMethod):
    def __iter__(self):
        return map(self.transform, super().__iter__())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Forgets, "made a sample without it"),
        (lambda folder: Twice(folder, transform=double), "has applied already"),
        (Both, "beside transform="),
        (Iterates, "beside its own __iter__"),
    ],
)
def test_a_transform_that_would_be_lost_or_doubled_is_refused(make, message, folder):
    with pytest.raises(HeadraceError, match=message):
        next(iter(make(folder)))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", [0, 3])
def test_a_plain_loader_knows_its_length(workers, drop_last, folder):
    for topology in (Topology(), Topology(0, 3), Topology(2, 3)):
        dataset = StreamingDataset(folder, topology=topology)
        loader = DataLoader(dataset, 11, num_workers=workers, drop_last=drop_last)
        assert (len(loader), len(dataset)) == (sum(1 for _ in loader), 100)
