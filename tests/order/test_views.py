from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.order.views import Selection, Whole, split, subsample
from headrace.system.tables import Table

segments = st.lists(st.integers(0, 400), min_size=1, max_size=4).filter(sum)
percents = st.lists(st.integers(1, 33), min_size=1, max_size=3).map(lambda each: [Fraction(n, 100) for n in each])


def ids(view):
    return view.ids(np.arange(len(view))).tolist()


@given(segments, percents, st.integers(0, 99))
def test_splits_are_ascending_disjoint_and_of_the_right_size(counts, fractions, seed):
    fractions = [*fractions, 1 - sum(fractions)]
    parts = [ids(view) for view in split(Whole(counts), fractions, seed)]
    assert sorted(id_ for part in parts for id_ in part) == list(range(sum(counts)))
    for part, fraction in zip(parts, fractions, strict=True):
        assert part == sorted(part)
        assert abs(len(part) - fraction * sum(counts)) <= len(counts)


@given(segments, st.integers(1, 400), percents, st.integers(1, 350))
def test_an_append_only_adds_to_the_end_of_a_view(counts, more, fractions, percent):
    def views(counts):
        whole = Whole(counts)
        return [*split(whole, fractions, 1), subsample(whole, Fraction(percent, 100))]

    for before, after in zip(views(counts), views([*counts, more]), strict=True):
        assert ids(after)[: len(before)] == ids(before)
        assert all(id_ >= sum(counts) for id_ in ids(after)[len(before) :])


def test_a_split_of_a_trillion_is_spread_evenly_in_short_blocks():
    train, val = split(Whole([10**12]), [Fraction(99, 100), Fraction(1, 100)], 42)
    assert (len(train), len(val)) == (99 * 10**10, 10**10)
    places = np.linspace(0, len(val) - 1, 1000).astype(np.int64)
    assert np.abs(val.ids(places) - 100 * places).max() < 100 * 256
    last = [set(view.ids(len(view) - 1 - np.arange(n)).tolist()) for view, n in ((train, 99_000), (val, 2000))]
    assert not last[0] & last[1]
    assert last[0] | last[1] >= set(range(10**12 - 99_000, 10**12))


@pytest.mark.parametrize("percents", [(90, 10), (10, 90), (80, 10, 10)])
def test_a_split_of_sorted_data_leaves_every_class_of_twenty_some_training_samples(percents):
    def longest_gap(*max_block):
        parts = split(Whole([5_800_000]), [Fraction(each, 100) for each in percents], 42, *max_block)
        return np.diff(max(parts, key=len).ids(np.arange(200_000))).max() - 1

    assert longest_gap() < 20
    assert longest_gap(256) > 68


def test_subsample_above_one_repeats_evenly():
    assert Counter(Counter(ids(subsample(Whole([100]), Fraction(5, 2)))).values()) == {2: 50, 3: 50}


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(30, 300), st.booleans())
def test_unit_edges_fall_where_the_view_changes_unit(sizes, percent, selects):
    edges = np.cumsum([0, *sizes, 4])
    view = subsample(Whole([sum(sizes), 4]), Fraction(percent, 100))
    if selects:
        view = Selection(view, Table(np.arange(0, len(view), 3)))
    units = edges.searchsorted(ids(view), "right")
    changes = {0, len(view), *(np.flatnonzero(np.diff(units)) + 1).tolist()}
    found = set(view.unit_edges(edges).tolist())
    assert found == changes if percent <= 100 else found >= changes
