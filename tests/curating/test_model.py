"""Random stacks of views, against plain lists."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby, islice

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from headrace import (
    CombinedStreamingDataset,
    Shuffle,
    StreamingDataLoader,
    StreamingDataset,
    Topology,
    get_sample_info,
    train_test_split,
)
from tests.formats import writers
from tests.samples import write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COUNT = 150
LENGTHS = np.random.default_rng(0).integers(0, 23, COUNT)
ROWS = [{"id": n, "label": n * 7 % 5 // 2, "series": n // 17} for n in range(COUNT)]
DOCUMENTS = [{"input_ids": 100 * n + np.arange(size), "labels": np.full(size, n)} for n, size in enumerate(LENGTHS)]


def as_lists(value):
    return {key: as_lists(each) for key, each in value.items()} if type(value) is dict else np.array(value).tolist()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for name, samples in (("rows", ROWS), ("documents", DOCUMENTS)):
        write(folder / "native" / name, samples[:70], samples[70:], chunk_size=31)
        for number, part in enumerate((samples[:70], samples[70:])):
            writers.parquet(folder / "parquet" / name / f"{number}.parquet", part, row_group_size=16)
    write(folder / "side", [{"id": n, "keyed": 3 * n} for n in reversed(range(COUNT + 5))])
    return folder


@dataclass
class Model:
    samples: list
    stored: list
    """The stored index of each."""
    stored_count: int
    excluded: set = field(default_factory=set)
    weights: list | None = None
    behind: dict | None = None
    """For blocks and windows, the documents of each stored index."""
    is_windows: bool = False

    def keep(self, places):
        self.samples, self.stored = [self.samples[n] for n in places], [self.stored[n] for n in places]

    def cut(self, samples, behind):
        assume(samples)
        self.excluded = {number for number, each in enumerate(behind) if self.excluded & set(each)}
        self.samples, self.stored, self.stored_count = samples, list(range(len(samples))), len(samples)
        self.behind = dict(enumerate(behind))

    @property
    def usable(self):
        pairs = zip(self.stored, self.weights or [1] * len(self.stored), strict=True)
        return {index for index, weight in pairs if weight and index not in self.excluded}


def best_fit(pieces, size):
    """Longest first, each into the fullest block that has room."""
    blocks = []
    for piece in sorted(pieces, key=lambda piece: -len(piece)):
        fitting = [block for block in blocks if sum(map(len, block)) + len(piece) <= size]
        if not fitting:
            blocks.append([])
        max(fitting or blocks[-1:], key=lambda block: sum(map(len, block))).append(piece)
    return sorted(sorted(block) for block in blocks)


def with_blocks(dataset, model, rng):
    size, too_long = int(rng.integers(8, 30)), rng.choice(["no packing", "split", "truncate", "drop"]).item()
    tokens = [[(row, at) for at in range(len(each["input_ids"]))] for row, each in enumerate(model.samples)]
    if too_long == "no packing":
        options, stream = {}, [token for each in tokens for token in each]
        cuts = [stream[start : start + size] for start in range(0, len(stream) - size + 1, size)]
        blocks = [[list(piece) for _, piece in groupby(each, lambda token: token[0])] for each in cuts]
    else:
        options = {"packing": "best_fit", "too_long": too_long}
        tokens = [each[:size] if too_long == "truncate" else each for each in tokens]
        tokens = [each for each in tokens if too_long == "split" or len(each) <= size]
        blocks = best_fit([each[at : at + size] for each in tokens for at in range(0, len(each), size)], size)

    def sample(block):
        flat = [token for piece in block for token in piece]
        room, made = size - len(flat), {}
        for key in model.samples[0]:
            values = [(model.samples[row][key], at) for row, at in flat]
            made[key] = [each[at] if type(each) is list else each for each, at in values]
            made[key] += [-100 * (key == "labels")] * room
        made["position_ids"] = [at for piece in [*block, range(room)] for at in range(len(piece))]
        made["document_ids"] = [number for number, piece in enumerate(block) for _ in piece] + [-1] * room
        return made

    model.cut(list(map(sample, blocks)), [[model.stored[piece[0][0]] for piece in block] for block in blocks])
    assume(model.usable)
    return dataset.blocks(size, boundaries=True, **options)


def with_windows(dataset, model, rng):
    length, stride, groups = int(rng.integers(1, 6)), int(rng.integers(1, 4)), [None, "series"][rng.integers(2)]
    spans = []
    for _, group in groupby(range(len(model.samples)), lambda row: groups and model.samples[row][groups]):
        rows = list(group)
        spans += [rows[start : start + length] for start in range(0, len(rows) - length + 1, stride)]
    samples = [{key: [model.samples[row][key] for row in span] for key in model.samples[0]} for span in spans]
    model.cut(samples, [[model.stored[row] for row in span] for span in spans])
    model.is_windows = True
    assume(model.usable)
    return dataset.windows(length, stride=stride, groups=groups)


def with_operation(name, dataset, model, rng, folder):
    """Operations that have no meaning at this point leave it as it is."""
    count, has_rows = len(model.samples), "id" in model.samples[0]
    if name == "select" and not model.weights:
        mask = rng.random(count) < 0.7
        model.keep(np.flatnonzero(mask))
        assume(model.usable)
        return dataset.select(mask)
    if name == "split" and not model.weights and not model.is_windows and len(model.usable) > count * 0.8 > 10:
        options = [{}, {"stratify": np.arange(count) % 3}, {"groups": np.arange(count) // 3}][rng.integers(3)]
        parts = train_test_split(dataset, [0.3, 0.7], seed=int(rng.integers(9)), **options)
        small, large = (stored_indices(each) for each in parts)
        assert sorted(small + large) == model.stored
        assert abs(len(small) - 0.3 * count) <= 3
        model.keep([model.stored.index(each) for each in large])
        return parts[1]
    if name == "join" and (model.behind is None or model.is_windows):
        key, values = f"added{rng.integers(2)}", rng.integers(0, 99, count)
        model.samples = [each | {key: value} for each, value in zip(model.samples, values.tolist(), strict=True)]
        return dataset.join({key: values})
    if name == "join by key" and has_rows and model.behind is None:
        model.samples = [each | {"keyed": 3 * each["id"]} for each in model.samples]
        return dataset.join(folder / "side", on="id")
    if name == "exclude":
        indices, documents = rng.integers(0, model.stored_count, 4), (rng.integers(COUNT - 5) + np.arange(5)).tolist()
        touched = {index for index, each in (model.behind or {}).items() if {*each} & {*documents}}
        model.excluded |= {*indices.tolist(), *(documents if model.behind is None else touched)}
        assume(model.usable)
        return dataset.exclude(indices, documents=documents)
    if name == "resample" and not model.weights:
        model.weights = rng.choice([0, 0.3, 1, 6], count).tolist()
        assume(model.usable)
        return dataset.resample(model.weights)
    if name == "cut" and model.behind is None and not model.weights:
        return (with_windows if has_rows else with_blocks)(dataset, model, rng)
    return dataset


def stored_indices(dataset):
    dataset = dataset.exclude()
    dataset.transform = lambda _: get_sample_info().index
    return dataset[:]


def described(sample):
    info = get_sample_info()
    return info.index, int(info.rng.integers(1 << 62)), as_lists(sample)


def steps(dataset, count, ranks=1, state=None, **options):
    """So many steps over all ranks, and the state after each."""
    taken, states = [[] for _ in range(count)], []
    for rank in range(ranks):
        topology = Topology(rank, ranks)
        loader = StreamingDataLoader(dataset, global_batch_size=6, topology=topology, collate_fn=list, **options)
        if state:
            loader.load_state_dict(state)
        states = []
        for step, batch in zip(taken, (batch for _ in range(count) for batch in loader), strict=False):
            step += batch
            states.append(loader.state_dict())
    return [sorted(step, key=lambda each: each[:2]) for step in taken], states


OPERATIONS = st.sampled_from(["select", "split", "join", "join by key", "exclude", "resample", "cut"])


@settings(max_examples=50)
@given(
    kind=st.sampled_from(["native", "parquet"]),
    name=st.sampled_from(["rows", "documents"]),
    operations=st.lists(OPERATIONS, min_size=1, max_size=5),
    seed=st.integers(0, 999),
)
def test_any_stack_of_views(stored, kind, name, operations, seed):
    rng, dataset = np.random.default_rng(seed), StreamingDataset(stored / kind / name)
    model = Model(list(map(as_lists, ROWS if name == "rows" else DOCUMENTS)), list(range(COUNT)), COUNT)
    for operation in operations:
        dataset = with_operation(operation, dataset, model, rng, stored)
    assert len(dataset) == len(model.samples)
    assert list(map(as_lists, dataset[:])) == model.samples
    assert dataset.column(lambda sample: repr(as_lists(sample))).tolist() == list(map(repr, model.samples))
    by_index = dict(zip(model.stored, model.samples, strict=True))

    if not model.weights:
        kept = [by_index[index] for index in model.stored if index not in model.excluded]
        assert list(map(as_lists, dataset)) == kept
        if name == "rows" or model.behind:  # These can be batched by column.
            loader = StreamingDataLoader(dataset, 7)
            batches = [{key: each.tolist() for key, each in batch.items()} for batch in loader]
            assert len(batches) == len(loader)
            assert [
                dict(zip(each, row, strict=True)) for each in batches for row in zip(*each.values(), strict=True)
            ] == kept

    dataset.transform = described
    for _ in range(2):
        epoch = [
            each
            for batch in StreamingDataLoader(dataset, 5, shuffle=True, drop_last=False, collate_fn=list)
            for each in batch
        ]
        counts = Counter(index for index, _, _ in epoch)
        assert len(epoch) == len({draw for _, draw, _ in epoch}) == len(dataset)
        assert all(sample == by_index[index] for index, _, sample in epoch)
        assert counts.keys() <= model.usable
        if not model.weights:
            assert counts.keys() == model.usable
        elif not model.excluded:
            for index, weight in zip(model.stored, model.weights, strict=True):
                assert abs(counts[index] - weight * len(dataset) / sum(model.weights)) < 2

    assume(len(model.usable) >= 6)
    if rng.integers(2):
        other = StreamingDataset(stored / "side", name="other", transform=described)
        dataset = CombinedStreamingDataset([dataset, other], weights=[None, [3, 1]][rng.integers(2)])
    options = {"shuffle": [False, True, Shuffle(lanes=4, window=2)][rng.integers(3)], "drop_last": True}
    count = min(math.ceil(len(dataset) / 6) + 3, 30)
    unbroken, states = steps(dataset, count, **options)
    assert steps(dataset, count, ranks=3, **options)[0] == unbroken
    at = int(rng.integers(count - 1))
    assert steps(dataset, count - at - 1, ranks=2, state=states[at], **options)[0] == unbroken[at + 1 :]


@given(seed=st.integers(0, 999), shuffle=st.booleans(), resampled=st.booleans(), at=st.integers(0, 20))
def test_a_longer_exclusion_list_moves_nothing_else(stored, seed, shuffle, resampled, at):
    rng, dataset = np.random.default_rng(seed), StreamingDataset(stored / "native/rows", transform=described)
    dataset = dataset.resample(rng.random(COUNT)) if resampled else dataset
    first, more = rng.integers(0, COUNT, (2, 9)).tolist()
    options = {"shuffle": shuffle, "drop_last": False}
    before, states = steps(dataset.exclude(first), 24, **options)
    longer = dataset.exclude(first + more)
    loader = StreamingDataLoader(longer, 6, collate_fn=list, **options)
    loader.load_state_dict(states[at])
    after = list(loader)
    assert not {index for step in after for index, _, _ in step} & {*first, *more}
    if shuffle or resampled:
        never_excluded = steps(dataset, 25, **options)[0][at + 1 :]
        for plain, step in zip(never_excluded, after, strict=True):
            assert len(step) == 6
            assert all(each in step for each in plain if each[0] not in first + more)
    else:
        rest = [each for step in before[at + 1 :] for each in step if each[0] not in more]
        assert list(islice((each for step in after for each in step), len(rest))) == rest
