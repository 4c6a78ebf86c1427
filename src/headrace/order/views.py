"""Views pick samples of a dataset, in stored order, without rewriting it.

Each segment is viewed on its own, and after the ones before it. So an append adds to a view's end and moves nothing.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.order import Ints
from headrace.order.integers import hash_each, hash_key, scale
from headrace.system.tables import Table, digest_of

SPLIT_BLOCK = 8
LONGEST_BLOCK = 256
"""That of `subsample`, and of every split in release 0.1."""
_SAMPLES_PER_BLOCK_STEP = 1 << 16
_SUBSAMPLE_KEY = 0
_IDS_AT_ONCE = 1 << 16


class SplitBlocks(NamedTuple):
    """How long the blocks of one split are."""

    max_block: int
    counts: Ints
    """Of each segment that was split."""

    def agrees_with(self, max_block: int, segments: int) -> bool:
        """Whether that limit cuts the first segments alike, as any does where they are small."""
        counts = self.counts[:segments]
        return np.array_equal(_blocks(counts, max_block), _blocks(counts, self.max_block))


class View(ABC):
    description: str
    """With `splits`, tells this view of a dataset from every other, in a state."""
    splits: tuple[SplitBlocks, ...] = ()
    """Those that led to it, in order."""
    is_held_out = False
    """Whether it lies in a part of a split other than the largest."""

    def __init__(self, counts: Sequence[int] | Ints) -> None:
        self.counts: Ints = np.array(counts, np.int64)
        self._edges = np.concatenate([[0], self.counts.cumsum()])

    @property
    def edges(self) -> Ints:
        """Where each segment starts, and then the length."""
        return self._edges

    @property
    def root(self) -> "View":
        """The view that this one was made from, and that was made from none."""
        return self

    def __len__(self) -> int:
        return int(self._edges[-1])

    @abstractmethod
    def ids(self, indices: Ints) -> Ints:
        """The stored samples at these places of the view."""

    def rows(self, indices: Ints) -> Ints:
        """These places as a subclass's `__getitem__` counts them."""
        return indices

    def unit_edges(self, stored_edges: Ints) -> Ints:
        """The places at which the view passes from one stored unit to another, with 0 and its length."""
        edges = [np.array([0, len(self)])]
        for start, stop in self.ascending_ranges():
            lowest, highest = self.ids(np.array([start, stop - 1]))
            wanted = stored_edges[slice(*stored_edges.searchsorted([lowest, highest], "right"))]
            edges += [np.array([start]), _first_at_least(self.ids, wanted, start, stop)]
        return np.unique(np.concatenate(edges))

    def places_of(self, rows: Ints) -> Ints:
        """Where the view has any of these ascending `rows`."""
        places = [rows[:0]]
        for start, stop in self.ascending_ranges():
            found = _first_at_least(self.rows, rows, start, stop) if start < stop else rows[:0]
            places.append(found[self.rows(found) == rows[: len(found)]])
        return np.concatenate(places)

    def all_ids(self) -> Ints:
        ids = np.arange(len(self))
        for start in range(0, len(ids), _IDS_AT_ONCE):
            ids[start : start + _IDS_AT_ONCE] = self.ids(ids[start : start + _IDS_AT_ONCE])
        return ids

    def ascending_ranges(self) -> list[tuple[int, int]]:
        """The view cut wherever it goes back in stored order, which it does only to repeat."""
        return [(0, len(self))]

    def _locate(self, indices: Ints) -> tuple[Ints, Ints]:
        segments = self._edges.searchsorted(indices, "right") - 1
        return segments, indices - self._edges[segments]


class Whole(View):
    description = ""

    def ids(self, indices: Ints) -> Ints:
        return indices

    def unit_edges(self, stored_edges: Ints) -> Ints:
        return np.unique(stored_edges)

    def places_of(self, rows: Ints) -> Ints:
        return rows


class OwnLength(View):
    """The rows of a subclass whose `__len__` is not the stored count. Its `ids` only guess what to read ahead."""

    def __init__(self, length: int, stored: int) -> None:
        super().__init__([length])
        self._stored, self.description = stored, f"len({length})"

    def ids(self, indices: Ints) -> Ints:
        return indices if len(self) <= self._stored else scale(indices, self._stored, len(self))


class _Derived(View):
    def __init__(self, parent: View, counts: Sequence[int] | Ints, description: str) -> None:
        super().__init__(counts)
        self._parent, self.splits, self.is_held_out = parent, parent.splits, parent.is_held_out
        self.description = f"{parent.description} {description}".lstrip()

    @property
    def root(self) -> View:
        return self._parent.root

    def ids(self, indices: Ints) -> Ints:
        return self._parent.ids(self.in_parent(indices))

    def rows(self, indices: Ints) -> Ints:
        return self._parent.rows(self.in_parent(indices))

    def ascending_ranges(self) -> list[tuple[int, int]]:
        turns = np.array([start for start, _ in self._parent.ascending_ranges()[1:]], np.int64)
        return _ranges([*self._places_of(turns), *self._own_turns()], len(self))

    def _places_of(self, parent_indices: Ints) -> list[int]:
        """Where the view first reaches each of these places of its parent."""

        def at(index: int) -> int:
            return int(self.in_parent(np.array([index]))[0])

        own = _ranges(self._own_turns(), len(self))
        return [bisect_left(range(len(self)), turn, *span, key=at) for turn in parent_indices.tolist() for span in own]

    def _own_turns(self) -> list[int]:
        return []

    @abstractmethod
    def in_parent(self, indices: Ints) -> Ints: ...


class Selection(_Derived):
    def __init__(self, parent: View, ascending: Table) -> None:
        description = f"select({digest_of(ascending.values.astype('<i8', copy=False))})"
        super().__init__(parent, np.diff(ascending.values.searchsorted(parent.edges)), description)
        self._indices = ascending

    def in_parent(self, indices: Ints) -> Ints:
        in_parent: Ints = self._indices.values[indices]
        return in_parent


class _Cut(_Derived):
    """Takes `taken` samples of each segment, or all the others.

    The segment is divided into even strata, and each gives one short block from a seeded place:

        | . . # # . . . . | . . . . . # # . | # # . . . . . . |
    """

    def __init__(
        self, parent: View, taken: Ints, key: int, description: str, max_block: int, *, others: bool = False
    ) -> None:
        self._taken, self._left = taken, parent.counts - taken
        super().__init__(parent, self._left if others else taken, description)
        self._key, self._others = key, others
        block = _blocks(parent.counts, max_block)
        self._strata = np.maximum(-(-np.minimum(self._taken, self._left) // block), 1)

    def in_parent(self, indices: Ints) -> Ints:
        segments, within = self._locate(indices)
        strata, taken, left = self._strata[segments], self._taken[segments], self._left[segments]
        stratum = scale(within + 1, strata, self.counts[segments], -1)
        bounds = np.stack([stratum, stratum + 1])
        (taken_before, taken_until), (left_before, left_until) = (scale(bounds, each, strata) for each in (taken, left))
        places = (left_until - left_before + 1).astype(np.uint64)
        left_of_block = left_before + (hash_each(hash_each(self._key, segments), stratum) % places).astype(np.int64)
        passed = np.where(within < left_of_block, taken_before, taken_until) if self._others else left_of_block
        in_parent: Ints = self._parent.edges[segments] + within + passed
        return in_parent


class _Repeated(_Derived):
    """Each segment `copies` times, and then a part of it once more."""

    def __init__(self, parent: View, copies: int, part: _Cut, description: str) -> None:
        super().__init__(parent, parent.counts * copies + part.counts, description)
        self._copies, self._part = copies, part

    def in_parent(self, indices: Ints) -> Ints:
        segments, within = self._locate(indices)
        copy, within = np.divmod(within, self._parent.counts[segments])
        in_parent: Ints = self._parent.edges[segments] + within
        in_part = copy == self._copies
        in_parent[in_part] = self._part.in_parent((self._part.edges[segments] + within)[in_part])
        return in_parent

    def _own_turns(self) -> list[int]:
        turns = self._edges[:-1, None] + self._parent.counts[:, None] * np.arange(1, self._copies + 1)
        return [int(turn) for turn in turns.ravel()]


def split(
    parent: View, fractions: Sequence[Fraction], seed: int, max_block: int = SPLIT_BLOCK, *, at_least_one: bool = False
) -> list[View]:
    """Disjoint views that hold these fractions of every segment. With `at_least_one`, none but a 0 lacks a segment."""
    views: list[View] = []
    rest, low = parent, Fraction(0)
    for number, fraction in enumerate(fractions):
        taken = _share(parent.counts, low + fraction) - _share(parent.counts, low)
        if at_least_one and fraction:
            taken = _share(parent.counts, low + fraction) - (parent.counts - rest.counts)
            taken = np.clip(taken, 1, rest.counts - sum(map(bool, fractions[number + 1 :])))
        key, low = hash_key(seed, number), low + fraction
        part = _Cut(rest, taken, key, "", max_block)
        part.description = f"{parent.description} split({','.join(map(str, fractions[: number + 1]))};{seed})".strip()
        part.splits = (*parent.splits, SplitBlocks(max_block, parent.counts))
        part.is_held_out |= number != fractions.index(max(fractions))
        views.append(part)
        rest = _Cut(rest, taken, key, "", max_block, others=True)
    return views


def subsample(parent: View, fraction: Fraction) -> View:
    """A fraction of the samples. Above 1, they repeat."""
    if fraction == 1:
        return parent
    description = f"subsample({fraction})"
    part = _Cut(parent, _share(parent.counts, fraction % 1), _SUBSAMPLE_KEY, description, LONGEST_BLOCK)
    return part if fraction < 1 else _Repeated(parent, math.floor(fraction), part, description)


def _first_at_least(ascending: Callable[[Ints], Ints], wanted: Ints, start: int, stop: int) -> Ints:
    """For each wanted value, the first of these places that gives as much, or else the last."""
    low, high = np.full(len(wanted), start), np.full(len(wanted), stop - 1)
    while (is_open := low < high).any():
        middle = (low + high) // 2
        before = (ascending(middle) < wanted) & is_open
        low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
    return low


def _blocks(counts: Ints, max_block: int) -> Ints:
    return np.clip(counts // _SAMPLES_PER_BLOCK_STEP, 1, max_block)


def _share(counts: Ints, fraction: Fraction) -> Ints:
    """A fraction of each count, rounded so that the errors of many small segments don't add up."""
    # The first segment rounds to the nearest. Later ones follow the golden ratio, which spreads evenly.
    roundings = (Fraction((500_000 + 618_034 * number) % 10**6, 10**6) for number in range(len(counts)))
    return np.array([math.floor(n * fraction + up) for n, up in zip(counts.tolist(), roundings, strict=True)], np.int64)


def _ranges(turns: Sequence[int], length: int) -> list[tuple[int, int]]:
    return list(pairwise(sorted({0, *turns, length})))
