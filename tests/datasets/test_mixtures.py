import io
import json
import logging
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

from headrace import (
    CombinedStreamingDataset,
    HeadraceError,
    ParallelStreamingDataset,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
    optimize,
    train_test_split,
)
from tests.ranks import Layout, layouts, run_steps
from tests.samples import assert_same, claim, write

APART = 100_000
SIZES = [3, 50, 700, 5000, 9000]


def numbered(source, start, stop):
    return range(source * APART + start, source * APART + stop)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write(tmp_path_factory.mktemp("source"), numbered(n, 0, size)) for n, size in enumerate(SIZES)]


def mixture(folders, weights, **options):
    """`weights` maps the numbers of the sources to their weights, or to None."""
    datasets = [StreamingDataset(folders[number], name=f"s{number}", shuffle=True) for number in weights]
    return CombinedStreamingDataset(
        datasets, weights=list(weights.values()) if any(weights.values()) else None, **options
    )


def by_source(steps):
    drawn = {}
    for id_ in (id_ for step in steps for id_ in step):
        drawn.setdefault(id_ // APART, []).append(id_ % APART)
    return drawn


def assert_used_evenly(drawn, size):
    """No sample comes again before the others have had their turn. Lanes may be a few draws apart at a pass's end."""
    counts = np.bincount(drawn, minlength=size)
    assert counts.max() - counts.min() <= 1 or size >= 4096
    passes, rest = divmod(len(drawn), size)
    if 2000 < rest < size - 2000 or (rest < size - 2000 and not passes):
        assert (counts.min(), counts.max()) == (passes, passes + 1)


mixes = st.dictionaries(st.integers(0, 4), st.integers(1, 9) | st.floats(0.01, 1), min_size=1)


@settings(max_examples=25)
@given(mixes, st.booleans(), st.lists(st.tuples(layouts(), st.integers(0, 40)), min_size=1, max_size=3))
def test_any_chain_of_resumes_on_any_layouts_equals_the_unbroken_run(folders, weights, weighted, legs):
    dataset = mixture(folders, weights, epoch_size=500) if weighted else mixture(folders, dict.fromkeys({1, *weights}))
    steps, state = [], None
    for layout, count in legs:
        more, state = run_steps(dataset, layout, count, state, global_batch_size=24)
        steps += more
    assert (steps, state) == run_steps(dataset, Layout(), len(steps), global_batch_size=24)


@settings(max_examples=30)
@given(st.lists(st.tuples(mixes, st.integers(1, 60)), min_size=2, max_size=5))
def test_a_change_of_mix_repeats_and_loses_nothing(folders, stages):
    steps, state = [], None
    for weights, count in stages:
        weights = {3: 1} | weights
        more, state = run_steps(mixture(folders, weights, epoch_size=1000), Layout(), count, state, batch_size=100)
        for source, weight in weights.items():
            assert abs(len(by_source(more).get(source, [])) - 100 * count * weight / sum(weights.values())) <= 40
        steps += more
    for source, drawn in by_source(steps).items():
        assert_used_evenly(drawn, SIZES[source])
    assert len(json.dumps(state)) < 1000 * len({3, *(source for weights, _ in stages for source in weights)})


def test_after_many_changes_of_mix_every_sample_has_had_its_turn(folders):
    steps, state = [], None
    for stage in range(60):
        more, state = run_steps(mixture(folders, {3: 1 + stage % 3, 4: 2}), Layout(), 5, state, batch_size=91)
        steps += more
    assert set(Counter(by_source(steps)[4]).values()) <= {1, 2}
    assert len(set(by_source(steps)[4])) == 9000
    assert len(json.dumps(state)) < 2000


def test_reordering_changes_nothing_and_real_changes_are_logged(folders, caplog):
    state = run_steps(mixture(folders, {2: 1, 3: 3}), Layout(), 4, batch_size=32)[1]

    def resumed(weights):
        caplog.clear()
        with caplog.at_level(logging.INFO, "headrace"):
            return run_steps(mixture(folders, weights), Layout(), 4, state, batch_size=32)[0]

    assert resumed({2: 1, 3: 3}) == resumed({3: 0.75, 2: 0.25})
    assert "Resuming" not in caplog.text
    resumed({3: 1, 1: 1})
    for part in ("'s2' was removed", "'s1' (", "was added", "from 75.0000% to 50.0000%"):
        assert part in caplog.text


def test_sources_are_known_by_content_and_an_unclear_swap_asks_for_a_name(folders):
    def loader(*numbers, name=None):
        datasets = [StreamingDataset(folders[n], name=name if n == numbers[-1] else None) for n in numbers]
        return StreamingDataLoader(CombinedStreamingDataset(datasets, weights=[1] * len(numbers)), 8, shuffle=True)

    first = loader(1, 2)
    next(iter(first))
    for same in (loader(2, 1), loader(1, 2, name="given later")):
        same.load_state_dict(first.state_dict())
        assert next(iter(same)).tolist() == first.batch_at(1).tolist()
    with pytest.raises(HeadraceError, match="name="):
        loader(1, 3).load_state_dict(first.state_dict())
    loader(1, 3, name="new").load_state_dict(first.state_dict())
    with pytest.raises(HeadraceError, match="'x' .* is not the data that this state was saved with"):
        loader(1, 3, name="x").load_state_dict(loader(1, 2, name="x").state_dict())


def test_a_wholly_new_mixture_of_named_sources_can_follow_and_the_old_ones_keep_their_place(folders):
    before, state = run_steps(mixture(folders, {2: 1}), Layout(), 5, batch_size=10)
    between, state = run_steps(mixture(folders, {1: 1}), Layout(), 2, state, batch_size=10)
    after = run_steps(mixture(folders, {2: 1}), Layout(), 5, state, batch_size=10)[0]
    assert list(by_source(between)) == [1]
    assert before + after == run_steps(mixture(folders, {2: 1}), Layout(), 10, batch_size=10)[0]


@pytest.mark.parametrize("source", [2, 4])
def test_a_run_on_one_source_can_become_a_weighted_mixture(source, folders):
    before, state = run_steps(StreamingDataset(folders[source], shuffle=True), Layout(), 7, batch_size=50)
    after = run_steps(mixture(folders, {source: 1, 1: 1}), Layout(), 6, state, batch_size=50)[0]
    drawn = by_source(before + after)[source]
    assert len(set(drawn)) == len(drawn) == pytest.approx(500, abs=5)


def test_without_weights_each_sample_comes_once_and_keeps_its_transform(folders):
    negated = StreamingDataset(folders[2], transform=lambda id_: -id_, shuffle=True, drop_last=False)
    dataset = CombinedStreamingDataset([StreamingDataset(folders[1]), negated, range(5)])
    expected = sorted([*numbered(1, 0, 50), *(-id_ for id_ in numbered(2, 0, 700)), *range(5)])
    for loader in (StreamingDataLoader(dataset, 16), DataLoader(dataset, 16, num_workers=2)):
        ids = torch.cat(list(loader)).tolist()
        assert (sorted(ids), len(dataset)) == (expected, 755)
        assert max(ids[:100]) > 0 > min(ids[:100])


def test_an_unweighted_combination_changes_at_its_next_epoch(folders):
    before, state = run_steps(mixture(folders, {1: None, 2: None}), Layout(), 4, batch_size=50)
    changed = mixture(folders, {3: None, 2: None, 1: None})
    middle, state = run_steps(changed, Layout(), 3, state, batch_size=50)
    after, state = run_steps(changed, Layout(), 8 + 115, state, batch_size=50)
    assert (
        before + middle + after[:8] == run_steps(mixture(folders, {1: None, 2: None}), Layout(), 15, batch_size=50)[0]
    )
    assert {source: len(set(drawn)) for source, drawn in by_source(after[8:]).items()} == {1: 50, 2: 700, 3: 5000}


@given(st.booleans(), st.lists(st.integers(1, 30), min_size=2, max_size=2), st.permutations([1, 2, 3]), layouts(12))
def test_an_epoch_goes_on_without_sources_that_were_removed(folders, shuffle, stops, order, layout):
    def loader(sources, state=None):
        dataset = mixture(folders, dict.fromkeys(sorted(sources)))
        loader = StreamingDataLoader(dataset, 12, shuffle=shuffle, drop_last=False)
        if state:
            loader.load_state_dict(state)
        return loader

    def source_of(id_):
        return next(iter(by_source([[id_]])))

    expected, state = torch.cat(list(loader(order))).tolist(), None
    for number, stop in enumerate(stops):
        running = loader(order[number:], state)
        taken = [id_ for batch in islice(running, min(stop, (len(expected) - 1) // 12)) for id_ in batch.tolist()]
        assert taken == expected[: len(taken)]
        state = running.state_dict()
        expected = [id_ for id_ in expected[len(taken) :] if source_of(id_) != order[number]]
        assume(expected)
    last = loader(order[2:], loader(order[2:], state).state_dict())
    if len(expected) >= 24:
        options = {"global_batch_size": 12, "shuffle": shuffle, "drop_last": False}
        assert run_steps(last.dataset, layout, 1, state, **options)[0] == [sorted(expected[:12])]
    assert torch.cat(list(last)).tolist() == expected
    assert sorted(torch.cat(list(last)).tolist()) == sorted(
        last.dataset._headrace_catalog().sources[0].read(np.arange(len(last.dataset)))
    )


@pytest.mark.parametrize("view", [lambda data: data, lambda data: train_test_split(data, [0.5, 0.5])[0]])
def test_appended_samples_join_the_next_epoch(view, tmp_path):
    optimize(int, range(200), tmp_path, num_workers=0)
    old = view(StreamingDataset(tmp_path, shuffle=True))
    planned = run_steps(old, Layout(), len(old) // 10, batch_size=10)[0]
    state = run_steps(old, Layout(), 3, batch_size=10)[1]
    for start in (200, 300):
        optimize(int, range(start, start + 100), tmp_path, num_workers=0, mode="append")
        grown = view(StreamingDataset(tmp_path, shuffle=True))
        steps, state = run_steps(grown, Layout(), 2, state, batch_size=10)
        assert steps == planned[state["step"] - 2 :][:2]
    loader = StreamingDataLoader(grown, 10)
    loader.load_state_dict(state)
    assert len(loader) == len(grown) // 10 == 2 * len(planned)
    assert [sorted(batch.tolist()) for batch in loader] == planned[7:]
    assert sorted(torch.cat(list(loader)).tolist()) == sorted(grown[:])


@pytest.mark.parametrize("size", [300, 6000])
def test_appended_samples_join_a_weighted_sources_next_pass(size, folders, tmp_path):
    def dataset():
        sources = [StreamingDataset(each, shuffle=True) for each in (tmp_path, folders[1])]
        return CombinedStreamingDataset(sources, weights=[3, 1])

    write(tmp_path, range(size))
    before, state = run_steps(dataset(), Layout(), size // 40, batch_size=20)
    write(tmp_path, range(size), range(size, 2 * size))
    drawn = by_source(before + run_steps(dataset(), Layout(), size // 4, state, batch_size=20)[0])[0]
    assert max(drawn[: size * 3 // 4]) < size
    counts = np.bincount(drawn)
    assert (set(counts[:size]), set(counts[size:])) == ({2, 3}, {1, 2})


def test_a_lopsided_mix_has_full_batches_in_its_ratio(tmp_path):
    small, large = (
        StreamingDataset(write(tmp_path / f"{n}", numbered(n, 0, size))) for n, size in enumerate([20, 20_000])
    )
    dataset = CombinedStreamingDataset([small, large], weights=[1, 100])
    batches = list(StreamingDataLoader(dataset, 202, num_workers=3, shuffle=True, drop_last=True))
    assert [len(batch) for batch in batches] == [202] * 99
    assert max((batch < APART).sum() for batch in batches) <= 4
    assert (torch.cat(batches) < APART).sum().item() == pytest.approx(198, abs=2)


def test_a_small_source_repeats_reshuffled_beside_billions_of_tokens(tmp_path):
    small = write(tmp_path / "small", [-np.arange(1, 81)])
    huge = claim(write(tmp_path / "huge", [np.arange(100_000)]), copies=40_000)
    sources = [StreamingDataset(each, item_loader=TokensLoader(8), shuffle=True) for each in (small, huge)]
    loader = StreamingDataLoader(CombinedStreamingDataset(sources, weights=[1, 1]), 100)
    firsts = next(iter(loader))[:, 0]
    passes = firsts[firsts < 0][:40].reshape(4, 10).tolist()
    assert len(loader) == 5_000_000
    assert [len(set(each)) for each in passes] == [10] * 4
    assert len(set(map(tuple, passes))) == 4


def test_a_large_source_goes_on_in_the_next_epoch(folders):
    loader = StreamingDataLoader(mixture(folders, {0: 1, 4: 1}, epoch_size=105), 10)
    epochs = [torch.cat(list(loader)).tolist() for _ in range(5)]
    assert [len(epoch) for epoch in epochs] == [100] * 5
    assert sum(epochs, []) == next(iter(StreamingDataLoader(mixture(folders, {0: 1, 4: 1}), 500))).tolist()  # noqa: RUF017


def test_more_workers_than_samples_do_no_harm(folders):
    dataset = mixture(folders, {0: 1}, epoch_size=3)
    for loader in (StreamingDataLoader(dataset, num_workers=5), DataLoader(dataset, num_workers=5)):
        assert sorted(batch.item() for batch in loader) == [0, 1, 2]


def test_mixed_token_blocks_resume_from_a_saved_file(tmp_path):
    def loader(**options):
        sources = [StreamingDataset(tmp_path / name, item_loader=TokensLoader(4)) for name in "ab"]
        return StreamingDataLoader(CombinedStreamingDataset(sources, weights=[0.5, 0.5]), 4, **options)

    write(tmp_path / "a", [np.arange(80)])
    write(tmp_path / "b", [np.arange(100, 180)])
    first, resumed, file = loader(), loader(num_workers=2), io.BytesIO()
    batches = iter(first)
    next(batches), next(batches)
    torch.save(first.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert [batch.tolist() for batch in resumed] == [batch.tolist() for batch in batches]


def test_batches_by_column_equal_those_made_one_by_one(tmp_path):
    def source(n):
        return StreamingDataset(
            write(tmp_path / f"{n}", [{"id": i, "pair": (f"t{i}", np.ones(2) * i)} for i in numbered(n, 0, 90)])
        )

    dataset = CombinedStreamingDataset([source(0), source(1)], weights=[1, 2])
    one_by_one = StreamingDataLoader(
        dataset, 7, shuffle=True, collate_fn=lambda each: torch.utils.data.default_collate(each)
    )
    assert_same(list(StreamingDataLoader(dataset, 7, shuffle=True)), list(one_by_one))


@pytest.mark.parametrize("transform", [None, lambda pair: [pair[0], pair[1] + torch.rand(()).item() / 2]])
def test_parallel_sources_each_go_through_their_own_passes(transform, folders):
    sources = [StreamingDataset(folders[number], shuffle=True) for number in (1, 2)]
    dataset = ParallelStreamingDataset(sources, transform=transform)
    assert len(dataset) == 50
    options = {"global_batch_size": 10, "collate_fn": lambda pairs: torch.tensor(pairs, dtype=torch.float64)}
    before, state = run_steps(dataset, Layout(2), 33, **options)
    steps = before + run_steps(dataset, Layout(1, 1, 5), 37, state, **options)[0]
    assert steps == run_steps(dataset, Layout(), 70, **options)[0]
    left, right = zip(*(pair for step in steps for pair in step), strict=True)
    assert Counter(left) == dict.fromkeys(numbered(1, 0, 50), 14)
    assert sorted(map(int, right)) == list(numbered(2, 0, 700))
    first = next(iter(StreamingDataLoader(dataset, 10)))
    assert [len(part) for part in first] == [10, 10]
    assert sorted(first[0].tolist()) == [pair[0] for pair in steps[0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1]}, "one is -1"),
        ({"weights": [0, 0]}, "All the weights are zero"),
        ({"weights": [1, float("inf")]}, "finite"),
        ({"weights": [1, float("nan")]}, "finite"),
        ({"weights": [1]}, "a list of 2 numbers"),
        ({"weights": [1, 1], "epoch_size": 0}, "epoch_size must be"),
        ({"epoch_size": 5}, "Give weights too"),
        ({"datasets": []}, "a list of 1 to"),
        ({"datasets": [range(3), []]}, "is empty"),
        ({"datasets": [CombinedStreamingDataset([range(3)])]}, "can't be nested"),
    ],
)
def test_bad_mixtures_are_refused(options, message):
    with pytest.raises(HeadraceError, match=message):
        CombinedStreamingDataset(**{"datasets": [range(3), range(4)]} | options)


def test_duplicate_names_are_refused(folders):
    with pytest.raises(HeadraceError, match="2 sources have the name 'web'"):
        CombinedStreamingDataset([StreamingDataset(each, name="web") for each in folders[:2]])


@pytest.mark.parametrize("workers", [0, 2])
def test_large_rows_of_several_sources_make_the_batches_that_torch_would(tmp_path, workers):
    def sample(number):
        image = np.arange(3 * 20 * 20, dtype=np.float32).reshape(3, 20, 20) + number
        return {"id": number, "image": image, "both": (torch.full((300,), number, dtype=torch.complex64), [number, 1])}

    folders = [write(tmp_path / str(n), [sample(number) for number in numbered(n, 0, 40)]) for n in range(3)]
    taken = list(StreamingDataLoader(mixture(folders, {0: 1, 1: 2, 2: 3}), 7, num_workers=workers))
    assert len({number // APART for batch in taken for number in batch["id"].tolist()}) == 3
    taken[0]["image"].zero_()
    assert_same(taken[1:], [default_collate([sample(n) for n in batch["id"].tolist()]) for batch in taken[1:]])
