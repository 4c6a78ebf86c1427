"""Generators that the user's code owns are seeded like the global ones."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, get_worker_info

from headrace import (
    HeadraceError,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    Topology,
    get_sample_info,
)
from tests.samples import write

GLOBAL = np.random.default_rng()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("pairs"), [{"id": n, "image": 0, "mask": 0} for n in range(12)])


def from_global():
    return GLOBAL.random()


class InSlot:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random()


class Noise:
    """Holds generators of every kind, in every way. Each starts from the system's entropy."""

    of_class = np.random.RandomState()

    def __init__(self, lock=None):
        hidden, self.torch, self.late, self.lock = random.Random(), torch.Generator(), None, lock
        self.torch.seed()
        self.draws = {
            "closure": lambda: hidden.gauss(0, 1),
            "default": lambda rng=np.random.default_rng(): rng.random(),  # noqa: B008
            "method": np.random.Generator(np.random.Philox()).random,
            "partial": partial(np.random.RandomState(np.random.PCG64()).normal, 0, 1),
            "slot": partial(lambda holder: holder.rng.random(), InSlot()),
        }

    def __call__(self, sample):
        self.late = self.late or np.random.default_rng()
        own = [self.late.random(), self.of_class.normal(), torch.rand((), generator=self.torch).item(), from_global()]
        return sample["id"], own + [draw() for draw in self.draws.values()]


class Wrapper:
    def __init__(self, path):
        self.noise = Noise(threading.Lock())

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.noise({"id": index})


def by_id(dataset, ranks=1, **options):
    options |= {"global_batch_size": 6, "collate_fn": list}
    loaders = [StreamingDataLoader(dataset(), topology=Topology(rank, ranks), **options) for rank in range(ranks)]
    return [dict(row for loader in loaders for batch in loader for row in batch) for _ in range(2)]


def test_owned_generators_give_the_same_draws_on_any_topology(path):
    def dataset():
        return StreamingDataset(path, transform=Noise())

    def reseed(_):
        get_worker_info().dataset.noise.torch = torch.Generator().manual_seed(random.getrandbits(32))

    before = GLOBAL.bit_generator.state
    epochs = by_id(dataset)
    assert GLOBAL.bit_generator.state == before
    draws = [draw for epoch in epochs for row in epoch.values() for draw in row]
    assert len(set(draws)) == 2 * 12 * 9
    assert by_id(dataset, 3) == by_id(dataset, num_workers=2) == epochs
    assert by_id(dataset, seed=1) != epochs
    assert by_id(lambda: Wrapper(path), num_workers=2, worker_init_fn=reseed) == by_id(lambda: Wrapper(path), 2)
    assert by_id(lambda: Subset(dataset(), range(12)), 2) == by_id(lambda: Subset(dataset(), range(12)))


def test_a_spawned_worker_finds_the_same_generators(path):
    def dataset():
        rngs = {"a": np.random.default_rng(), "b": [random.Random(), random.Random()]}
        return StreamingDataset(
            path, transform=lambda s: (s["id"], [each.random() for each in (rngs["a"], *rngs["b"])])
        )

    assert by_id(dataset, num_workers=1, multiprocessing_context="spawn", persistent_workers=True) == by_id(dataset)


def test_generators_that_start_equal_stay_paired_and_the_global_ones_keep_their_seeds(path):
    def drawing(*rngs):
        def transform(sample):
            return sample["id"], [random.random(), np.random.rand(), *(each() for each in rngs)]

        return by_id(lambda: StreamingDataset(path, transform=transform))[0]

    owning = drawing(*(np.random.default_rng(seed).random for seed in (1, 1, 2)))
    assert all(first == second != other for *_, first, second, other in owning.values())
    assert {id_: row[:2] for id_, row in owning.items()} == drawing()
    held = drawing(random.random, np.random.rand, partial(torch.rand, (), generator=torch.default_generator))
    assert held == drawing(lambda: random.random(), lambda: np.random.rand(), lambda: torch.rand(()))


@pytest.mark.parametrize("hook", ["collate_fn", "batch_transform"])
def test_the_generators_of_batch_code_are_seeded_for_each_batch(hook):
    rng = random.Random()
    loader = StreamingDataLoader(range(8), 2, **{hook: lambda _: rng.random()})
    draws = list(loader)
    assert len(set(draws)) == 4
    assert [loader.batch_at(step, part=0) for step in range(4)] == draws


class Crop:
    def __init__(self):
        self.rng = random.Random()

    def apply(self, _):
        return self.rng.random()


CROPS = [lambda _: torch.rand(()), lambda _: np.random.rand(), lambda _: get_sample_info().rng.random(), Crop().apply]


@pytest.mark.parametrize("crop", CROPS)
def test_one_random_callable_for_two_fields_is_refused(crop, path):
    def first_batch(transform):
        return next(iter(StreamingDataLoader(StreamingDataset(path, transform=transform, on_error="replace"), 12)))

    for transform in ({"image": crop, "mask": crop}, [{"image": [abs, crop]}, {"mask": crop}]):
        with pytest.raises(HeadraceError, match="both 'image' and 'mask'.*whole sample.*object of its own"):
            first_batch(transform)
    batch = first_batch({"image": [crop, crop, float], "mask": [partial(crop), float]})
    assert len({*batch["image"].tolist(), *batch["mask"].tolist()}) == 24


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random, torch.Generator])
def test_a_look_at_samples_changes_no_augmentation(kind):
    class Uneven(list):
        """As in albumentations' Compose(seed=), the generators start equal and draw different amounts."""

        def __init__(self):
            super().__init__(range(12))
            self.rngs = [kind().manual_seed(seed) if kind is torch.Generator else kind(seed) for seed in (5, 5, 6)]

        def draw(self, rng):
            return torch.rand((), generator=rng).item() if kind is torch.Generator else rng.random()

        def __getitem__(self, index):
            draws = list(map(self.draw, self.rngs))
            [self.draw(self.rngs[1]) for _ in range(9)]
            return index, draws

    def looked_at():
        dataset = Uneven()
        [dataset[0] for _ in range(200)]
        return dataset

    epochs = by_id(Uneven)
    assert all(first == second != other for first, second, other in epochs[0].values())
    assert by_id(looked_at) == by_id(looked_at, num_workers=2) == epochs


def test_a_jumped_generator_is_not_paired_with_its_origin(path):
    bits = np.random.PCG64(1)
    rngs = np.random.Generator(bits), np.random.Generator(bits.jumped())
    epochs = by_id(lambda: StreamingDataset(path, transform=lambda s: (s["id"], [each.random() for each in rngs])))
    assert all(first != second for first, second in epochs[0].values())


def test_the_loops_own_numpy_draws_are_undisturbed(path):
    """Normal numbers come in pairs, and the spare one is part of the state."""

    def draws(batches):
        np.random.seed(3)
        return [
            [np.random.normal() for _ in range(count)]
            for count, _ in zip([1, 0, 1, 0, 0, 3, 1, 2], batches, strict=False)
        ]

    loader = StreamingDataLoader(StreamingDataset(path, transform=lambda _: np.random.normal()), 1)
    assert draws(loader) == draws(range(12))


@pytest.mark.filterwarnings("error::headrace.errors.HeadraceWarning")
@pytest.mark.parametrize("workers", [0, 3])
def test_without_seeding_the_samples_rng_stays_exact(workers, path):
    def dataset():
        return StreamingDataset(path, transform=lambda s: (s["id"], get_sample_info().rng.random()))

    assert by_id(dataset, 2, seed_samples=False, num_workers=workers) == by_id(dataset)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item(), from_global])
def test_without_seeding_a_draw_gets_one_warning(draw, workers, path):
    loader = StreamingDataLoader(
        StreamingDataset(path, transform=lambda _: draw()), 2, seed_samples=False, num_workers=workers
    )
    with pytest.warns(UserWarning, match="seed_samples=False leaves them unseeded") as caught:
        list(loader), list(loader)
    assert len([each for each in caught if "unseeded" in str(each.message)]) == 1


@pytest.mark.filterwarnings("ignore:A transform or __getitem__ draws")
def test_without_seeding_the_global_generators_are_the_programs(path):
    data = StreamingDataModule(
        path, batch_size=4, num_workers=0, seed_samples=False, train_transform=lambda _: random.random()
    )
    random.seed(4)
    expected = random.Random(4)
    assert torch.cat(list(data.train_dataloader())).tolist() == [expected.random() for _ in range(12)]
    with pytest.raises(HeadraceError, match="seed_samples must be True or False, but is 'no'"):
        StreamingDataLoader(range(3), seed_samples="no")
