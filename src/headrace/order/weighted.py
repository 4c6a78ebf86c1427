"""A mixture with weights, which may change along the way.

A *stage* holds one mix, or anneals from one to another. An anneal is cut into short *pieces* of constant weights. Each
piece aims at the counts that the curve has reached by its end, so rounding errors don't add up.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.order import Ints
from headrace.order.integers import hash_key
from headrace.order.mixing import MIX_LANES, Mixer
from headrace.order.streams import Draws, Endless, Track, UnitEdges

CURVES = ("linear", "cosine")

_MOST_PIECES, _SHORTEST_PIECE = 32, 16
_PIECES_KEPT = 8
_WEIGHT_OF_A_PIECE = 1 << 24
_NEVER = 1 << 62


class Stage(NamedTuple):
    """It lasts until the next one starts, which may cut an anneal short."""

    step: int
    """Its key in the user's schedule."""
    start: int
    weights: tuple[int, ...]
    """One for each track."""
    target: tuple[int, ...] | None = None
    """For an anneal: the weights that it reaches at `stop`, along its curve."""
    stop: int = 0
    curve: str = ""
    done: float = 0
    """How much of the way was behind it at `start`."""


class _Piece(NamedTuple):
    start: int
    stop: int
    sources: list[int]
    mixer: Mixer
    before: Ints
    """As [source, lane]: the draws of the earlier pieces."""
    at_stage: Ints
    """Each source's draws when the stage began."""

    def counts(self, position: int) -> Ints:
        counts = self.before.copy()
        counts[self.sources] += self.mixer.counts(position - self.start)
        return counts


class Mixers:
    """Finds the piece at a position. With no stages, the tracks' own weights hold for ever."""

    def __init__(self, seed: int, tracks: Sequence[Track], first_number: int, stages: Sequence[Stage]) -> None:
        self._seed, self._keys, self._first_number = seed, [track.key for track in tracks], first_number
        self._outline = list(_outline(stages or [Stage(0, 0, tuple(track.weight for track in tracks))]))
        self._starts = np.array([start for _, start, _ in self._outline])
        self._known: dict[int, _Piece] = {}

    @property
    def vary(self) -> bool:
        return len(self._outline) > 1

    def counts(self, position: int) -> Ints:
        """As [source, lane]: the draws made before `position`."""
        return self.piece_at(position).counts(position)

    def piece_at(self, position: int) -> _Piece:
        wanted, known = int(self._starts.searchsorted(position, "right")) - 1, self._known
        number = max((each for each in known if each <= wanted), default=-1)
        while number < wanted:
            number += 1
            known = {**dict(list(known.items())[-_PIECES_KEPT:]), number: self._piece(number, known.get(number - 1))}
        self._known = known
        return known[wanted]

    def _piece(self, number: int, previous: _Piece | None) -> _Piece:
        stage, start, stop = self._outline[number]
        before = previous.counts(start) if previous else np.zeros((len(self._keys), MIX_LANES), np.int64)
        at_stage = previous.at_stage if previous and start > stage.start else before.sum(axis=1)
        weights: Sequence[int] = stage.weights
        if stage.target:
            due = np.maximum(_drawn_by(stage, stop) - (before.sum(axis=1) - at_stage), 0)
            weights = np.rint(due / math.fsum(due) * _WEIGHT_OF_A_PIECE).astype(np.int64).tolist()
        # Sources go by key, so that listing them otherwise changes nothing.
        sources = sorted((source for source, weight in enumerate(weights) if weight), key=self._keys.__getitem__)
        # With the same phases in every piece, the lanes would drift apart over many changes of mix.
        mixer = Mixer([weights[source] for source in sources], hash_key(self._seed, self._first_number + number))
        following = self._outline[number + 1][1] if number + 1 < len(self._outline) else _NEVER
        return _Piece(start, following, sources, mixer, before, at_stage)


def _outline(stages: Sequence[Stage]) -> Iterator[tuple[Stage, int, int]]:
    """Each piece's stage, its start, and in an anneal the position that it aims at."""
    held = None
    for stage, end in zip(stages, [*(each.start for each in stages[1:]), _NEVER], strict=True):
        if stage.target:
            length = stage.stop - stage.start
            count = max(1, min(_MOST_PIECES, length // _SHORTEST_PIECE))
            edges = (stage.start + length * number // count for number in range(count + 1))
            yield from ((stage, start, stop) for start, stop in pairwise(edges) if start < end)
        elif stage.weights != held:
            yield stage, stage.start, 0
        held = None if stage.target else stage.weights


def way_along(curve: str, done: float) -> float:
    """How far an anneal's weights have moved, after this part of its steps."""
    return done if curve == "linear" else (1 - float(np.cos(np.pi * done))) / 2


def _drawn_by(stage: Stage, position: int) -> NDArray[np.float64]:
    """What each source should have given from the start of an anneal to this position."""
    assert stage.target
    count = position - stage.start
    low, high = stage.done, stage.done + (1 - stage.done) * count / (stage.stop - stage.start)
    mean = (low + high) / 2
    if stage.curve == "cosine":
        mean = 0.5 - float(np.sin(np.pi * high) - np.sin(np.pi * low)) / (2 * np.pi * (high - low))
    mean = min(max(round(mean, 9), 0), 1)  # Machines differ in the last digits of a sine.
    first, last = (np.array(each) / sum(each) for each in (stage.weights, stage.target))
    drawn: NDArray[np.float64] = count * (first + (last - first) * mean)
    return drawn


class Weighted(Endless):
    """One sample at each position, of a source that the weights choose."""

    def __init__(
        self, seed: int, tracks: Sequence[Track], unit_edges: UnitEdges, epoch_size: int, mixers: Mixers
    ) -> None:
        super().__init__(seed, tracks, unit_edges, epoch_size)
        self.mixers = mixers

    def counts(self, epoch: int, start: int, stop: int) -> Ints:
        counts: Ints = (self.mixers.counts(stop) - self.mixers.counts(start)).sum(axis=1)
        return counts[: len(self.tracks)]

    def draws(self, epoch: int, positions: Ints) -> Draws:
        if not self.mixers.vary:
            return self._mixed(self.mixers.piece_at(0), positions)
        draws, left = np.empty((3, len(positions)), np.int64), np.arange(len(positions))
        while len(left):
            piece = self.mixers.piece_at(positions[left].min())
            inside = positions[left] < piece.stop
            draws[:, left[inside]] = self._mixed(piece, positions[left[inside]] - piece.start)
            left = left[~inside]
        return draws

    def _mixed(self, piece: _Piece, positions: Ints) -> Draws:
        draws, mixer = np.empty((3, len(positions)), np.int64), piece.mixer
        parts = list(mixer.draw(positions))
        without_lanes = [part[:2] for part in parts if isinstance(self._all_tracks[piece.sources[part[0]]].drawn, int)]
        overall = mixer.counts_over_all_lanes(positions, without_lanes)
        for number, places, counts in parts:
            source = piece.sources[number]
            drawn, before = self._all_tracks[source].drawn, piece.before[source]
            if isinstance(drawn, int):
                numbers = drawn + before.sum() + overall[places]
            else:
                lanes = mixer.lanes(positions[places])
                numbers = ((before + drawn)[lanes] + counts) * MIX_LANES + lanes
            draws[:, places] = self._source_draws(source, numbers)
        return draws
