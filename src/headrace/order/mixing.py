"""Which source each position of a weighted mixture takes.

Each lane mixes on its own, so that a lane, and with it a node, keeps reading the same runs of every source. A lane
halves the sources again and again, and at each fork deals its draws left and right as a line is drawn on pixels. The
lanes start out of phase with each other, so that their rounding errors cancel.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from headrace.order import Ints
from headrace.order.integers import divide, hash_key, scale

MIX_LANES = 256
Drawn = int | tuple[int, ...]
"""A source's draws: for each lane, or in all if it is too small to have lanes."""

_MAX_TOTAL_WEIGHT = 1 << 44
# The phases at each depth are those of the depth above times this: a lattice that covers the lanes evenly.
_PHASE_STRIDE = 25


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Integers in the same proportions: exactly for weights as people write them, else to 13 digits."""
    shares = [Fraction(repr(float(weight))) for weight in weights]
    total = sum(shares)
    denominator = min(math.lcm(*((share / total).denominator for share in shares)), _MAX_TOTAL_WEIGHT)
    return [math.ceil(share / total * denominator) for share in shares]


class Mixer:
    """One stage of a mixture. Positions count from the stage's start, and every weight is above zero."""

    def __init__(self, weights: Sequence[int], key: int) -> None:
        self._weights, self._key = weights, key
        # A stage ends part of the way round the lanes. If all began at lane 0, the low ones would run ahead.
        self._first_lane = key % MIX_LANES

    def lanes(self, positions: Ints) -> Ints:
        return (positions + self._first_lane) & (MIX_LANES - 1)

    def draw(self, positions: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Each source that is drawn, its places in `positions`, and how often each one's lane has drawn it before."""
        draws, lanes = divide(positions, MIX_LANES)
        forks = [(0, len(self._weights), 0, np.arange(len(positions)), draws)]
        while forks:
            first, stop, depth, places, draws = forks.pop()
            if not len(places):
                continue
            if stop - first == 1:
                yield first, places, draws
                continue
            middle = (first + stop) // 2
            before, after = self._lefts(first, stop, depth, lanes[places], np.stack([draws, draws + 1]))
            left = after > before
            forks.append((middle, stop, depth + 1, places[~left], (draws - before)[~left]))
            forks.append((first, middle, depth + 1, places[left], before[left]))

    def counts(self, position: int) -> Ints:
        """As [source, lane]: the draws made before `position`."""
        lanes = np.arange(MIX_LANES)

        def descend(first: int, stop: int, depth: int, draws: Ints) -> list[Ints]:
            if stop - first == 1:
                return [draws]
            middle, lefts = (first + stop) // 2, self._lefts(first, stop, depth, lanes, draws)
            return descend(first, middle, depth + 1, lefts) + descend(middle, stop, depth + 1, draws - lefts)

        return np.roll(descend(0, len(self._weights), 0, draws_by_lane(position)), self._first_lane, axis=1)

    def counts_over_all_lanes(self, positions: Ints, drawn: Sequence[tuple[int, Ints]]) -> Ints:
        """For these sources and their places: how often each position's source was drawn before it, in any lane."""
        counts = np.empty_like(positions)
        if not drawn:
            return counts
        start, span = int(positions.min()), int(np.ptp(positions)) + 1
        if span <= MIX_LANES * sum(len(places) for _, places in drawn) // 4:
            before, counts = self.counts(start).sum(axis=1), np.empty(span, np.int64)
            for number, places, _ in self.draw(start + np.arange(span)):
                counts[places] = before[number] + np.arange(len(places))
            return counts[positions - start]
        # One of many ranks has few of the positions in its span, so each adds up the lanes for itself.
        for number, places in drawn:
            for part in np.array_split(places, len(places) // MIX_LANES + 1):
                first, stop, depth, draws = 0, len(self._weights), 0, draws_by_lane(positions[part, None])
                while stop - first > 1:
                    middle, lefts = (first + stop) // 2, self._lefts(first, stop, depth, np.arange(MIX_LANES), draws)
                    first, stop, draws = (first, middle, lefts) if number < middle else (middle, stop, draws - lefts)
                    depth += 1
                counts[part] = draws.sum(axis=1)
        return counts

    def _lefts(self, first: int, stop: int, depth: int, lanes: Ints, draws: Ints) -> Ints:
        """How many of a lane's first `draws` at this fork go to the left half of the sources."""
        total, left = sum(self._weights[first:stop]), sum(self._weights[first : (first + stop) // 2])
        turn = hash_key(self._key, first, stop) % MIX_LANES
        phases = (lanes * pow(_PHASE_STRIDE, depth + 1, MIX_LANES) + turn) & (MIX_LANES - 1)
        return scale(draws, left, total, (2 * phases + 1) * total // (2 * MIX_LANES))


def has_lanes(samples: int) -> bool:
    """Lanes draw on a source at slightly different paces. A small one would repeat in some before others were done."""
    return samples >= 16 * MIX_LANES


def span_of(drawn: Drawn) -> tuple[int, int]:
    """All of a source's draws before the first of these have been made, and none from the second on."""
    if isinstance(drawn, int):
        return drawn, drawn
    upcoming = np.array(drawn) * MIX_LANES + np.arange(MIX_LANES)
    return int(upcoming.min()), max(0, int(upcoming.max()) - MIX_LANES + 1)


def draws_by_lane(position: int | Ints) -> Ints:
    """How many of the positions before this one each lane has."""
    return position // MIX_LANES + (np.arange(MIX_LANES) < position % MIX_LANES).astype(np.int64)
