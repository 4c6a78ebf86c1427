"""Weights and exclusions: which row of a source comes at each place of a pass.

Each row has a stretch of a line, as long as its weight. Each place takes the row at a seeded point of its own stretch:

    rows      |0|   1   |2|      4      |5|     Row 3 has no weight.
    places    | 0  | 1  | 2  | 3  | 4  | 5 |

So neighbouring places take neighbouring rows, and a run is still one download. A point that falls on excluded rows
moves to the rows beside them, and no other point moves.

A sample that may come more than once in a pass has the index `row + count * copy`, so that each copy has its own seed.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.order import Ints
from headrace.order.integers import Words, hash_each, hash_key
from headrace.order.streams import Draws, Stream
from headrace.system.tables import Table

_STAND_IN_REACH = 8
_CURATION_SEEDS = 0xC02A7E
_NONE = np.zeros(0, np.int64)


def weight_edges(weights: NDArray[np.float64]) -> Ints:
    """Where each row's stretch starts, and the end of the last. Some weight must be above 0."""
    sums = np.zeros(len(weights) + 1)
    np.cumsum(weights / weights.max(), out=sums[1:])
    sums /= sums[-1]
    sums *= len(weights) << 52 - len(weights).bit_length()  # Floats hold whole numbers exactly up to there.
    return sums.astype(np.int64)


class Peers(NamedTuple):
    """For each excluded row, the stretch of `rows` that may stand in for it."""

    rows: Ints
    starts: Ints
    counts: Ints
    are_required: bool
    """Whether a row that has none stays where it is, for the caller to leave out."""


class Curation:
    def __init__(self, count: int, edges: Table | None, excluded: Table | None, peers: Peers | None = None) -> None:
        """`edges` are from `weight_edges`, and `excluded` has ascending rows."""
        self.count, self.edges, self._excluded, self.peers = count, edges, excluded, peers
        self._unit = 1 if edges is None else int(edges.values[-1]) // count

    def __reduce__(self) -> tuple[object, ...]:
        return Curation, (self.count, self.edges, self._excluded, self.peers)

    @property
    def excluded(self) -> Ints:
        return _NONE if self._excluded is None else self._excluded.values

    @property
    def has_rows_left(self) -> bool:
        return self._excluded_length < self.count * self._unit

    @property
    def stand_ins(self) -> int:
        """How many a pass has. With weights, on average."""
        return round(self._excluded_length / self._unit)

    def within(self, kinds: NDArray[Any], *, required: bool = False) -> "Curation":
        """The same, with stand-ins of the excluded row's own kind, where one is left. `kinds` has each row's."""
        is_usable = np.ones(self.count, bool) if self.edges is None else np.diff(self.edges.values) > 0
        is_usable[self.excluded] = False
        (usable,) = is_usable.nonzero()
        usable = usable[kinds[usable].argsort(kind="stable")]
        ordered, own = kinds[usable].astype(np.int64) * self.count + usable, kinds[self.excluded].astype(np.int64)
        low, middle, high = (ordered.searchsorted(own * self.count + each) for each in (0, self.excluded, self.count))
        _, gaps, sizes = np.unique(middle, return_inverse=True, return_counts=True)
        reach = sizes[gaps] + _STAND_IN_REACH
        low, high = np.maximum(low, middle - reach), np.minimum(high, middle + reach)
        depth = np.bincount(low, minlength=len(usable) + 1) - np.bincount(high, minlength=len(usable) + 1)
        (near,) = depth.cumsum().nonzero()
        peers = Peers(usable[near], near.searchsorted(low), high - low, required)
        return Curation(self.count, self.edges, self._excluded, peers)

    def rows(self, places: Ints, keys: Words) -> Ints:
        """Before any exclusion. `keys` has a key for the pass of each place, or one for all."""
        return self._rows_at(self._points(places, keys))

    def indices(self, places: Ints, keys: Words) -> Ints:
        points = self._points(places, keys)
        moved = self._move_off_excluded(points, keys)
        rows = self._rows_at(points)
        if self.peers and len(moved):
            keys = keys[moved] if len(keys) > 1 else keys
            which = self.excluded.searchsorted(self.rows(places[moved], keys))
            starts, counts = self.peers.starts[which], self.peers.counts[which]
            chosen = starts + (hash_each(~keys, places[moved]) >> np.uint64(1)).view(np.int64) % np.maximum(counts, 1)
            rows[moved[counts > 0]] = self.peers.rows[chosen[counts > 0]]
            if self.peers.are_required:
                rows[moved[counts == 0]] = self.excluded[which[counts == 0]]
        copied = moved if self.edges is None else slice(None)
        rows[copied] += self._copies(places[copied])
        return rows

    def places_of(self, rows: Ints) -> Ints:
        """About where these rows begin to come."""
        return rows if self.edges is None else -(-self.edges.values[rows] // self._unit)

    def _points(self, places: Ints, keys: Words) -> Ints:
        if self.edges is None:
            return places.copy()
        return places * self._unit + (hash_each(keys, places) & np.uint64(self._unit - 1)).view(np.int64)

    def _rows_at(self, points: Ints) -> Ints:
        if self.edges is None:
            return points
        # One search at a time would wait for memory at each step. Side by side, the waits overlap.
        rows, edges = np.zeros_like(points), self.edges.values
        for bit in reversed(range(self.count.bit_length())):
            rows += (edges.take(rows + (1 << bit), mode="clip") <= points) << bit
        return rows

    def _copies(self, places: Ints) -> Ints:
        return (1 + places % ((1 << 62) // self.count - 1)) * self.count

    @cached_property
    def _gaps(self) -> tuple[Ints, Ints, Ints]:
        """The excluded stretches of the line: their starts, their stops, and the length that is kept before each."""
        starts, stops = self.excluded, self.excluded + 1
        if self.edges is not None:
            starts, stops = self.edges.values[starts], self.edges.values[stops]
        if len(starts):
            apart = starts[1:] > stops[:-1]
            starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
        return starts, stops, stops - (stops - starts).cumsum()

    @cached_property
    def _excluded_length(self) -> int:
        return int((self._gaps[1] - self._gaps[0]).sum())

    def _move_off_excluded(self, points: Ints, keys: Words) -> Ints:
        """Returns which have moved. A gap moves as a whole, so a long one gets equally many different stand-ins."""
        if not self._excluded_length:
            return _NONE
        starts, stops, kept_before = self._gaps
        gaps = starts.searchsorted(points, "right") - 1
        (moved,) = ((gaps >= 0) & (points < stops[gaps])).nonzero()
        gaps, kept, reach = gaps[moved], self.count * self._unit - self._excluded_length, _STAND_IN_REACH * self._unit
        sizes, seeds = stops[gaps] - starts[gaps], hash_each(~(keys[moved] if len(keys) > 1 else keys), starts[gaps])
        shifts = (seeds % np.uint64(2 * reach)).view(np.int64) - reach
        firsts = np.clip(kept_before[gaps] - sizes // 2 + shifts, 0, np.maximum(kept - sizes, 0))
        among_kept = (firsts + points[moved] - starts[gaps]) % kept
        passed = kept_before.searchsorted(among_kept, "right") - 1
        points[moved] = among_kept + np.where(passed >= 0, stops[passed] - kept_before[passed], 0)
        return moved


class Curated(Stream):
    """Another stream, with its sources' weights and exclusions applied.

    With `leaves_out`, an epoch in stored order is shorter by its excluded rows, unless their source has weights.
    """

    def __init__(self, plain: Stream, curations: Sequence[Curation | None], *, leaves_out: bool) -> None:
        super().__init__(plain.seed, plain.tracks, ())
        self.endless, self._plain, self._leaves_out = plain.endless, plain, leaves_out
        self._curations = {source: each for source, each in enumerate(curations) if each}
        self._latest: tuple[int, Ints, Ints] | None = None

    @property
    def plain(self) -> Stream:
        return self._plain

    def size(self, epoch: int) -> int:
        return self._plain.size(epoch) - len(self._left_out(epoch)[0])

    def is_shuffled(self, epoch: int) -> bool:
        return self._plain.is_shuffled(epoch)

    def counts(self, epoch: int, start: int, stop: int) -> Ints | None:
        return self._plain.counts(epoch, start, stop)

    def draws(self, epoch: int, positions: Ints) -> Draws:
        draws = self._plain.draws(epoch, self.plain_positions(epoch, positions))
        sources, passes, indices = flat = draws.reshape(3, -1)
        for source in self._curations.keys() & np.flatnonzero(np.bincount(sources)).tolist():
            own = slice(None) if len(self.tracks) == 1 else sources == source
            indices[own] = self._curations[source].indices(indices[own], self._keys(source, passes[own]))
        return flat.reshape(draws.shape)

    def runs_around(self, source: int, pass_number: int, indices: Ints) -> tuple[Ints, Ints]:
        return self._plain.runs_around(source, pass_number, indices)

    def rows(self, source: int, passes: Ints, places: Ints) -> Ints:
        curation = self._curations.get(source)
        return curation.rows(places, self._keys(source, passes)) if curation else places

    def plain_positions(self, epoch: int, positions: Ints) -> Ints:
        kept_before = self._left_out(epoch)[1]
        return positions + kept_before.searchsorted(positions, "right") if len(kept_before) else positions

    def own_position(self, epoch: int, plain: int) -> int:
        return plain - int(self._left_out(epoch)[0].searchsorted(plain))

    def _keys(self, source: int, passes: Ints) -> Words:
        is_one = len(passes) and (passes == passes[0]).all()
        return hash_each(
            hash_key(_CURATION_SEEDS, self.seed, self.tracks[source].key), passes[:1] if is_one else passes
        )

    def _left_out(self, epoch: int) -> tuple[Ints, Ints]:
        """Positions of the plain stream, and how many are kept before each."""
        if not self._leaves_out or not self._plain.is_in_stored_order(epoch):
            return _NONE, _NONE
        if (latest := self._latest) is None or latest[0] != epoch:
            parts = [_NONE]
            for source, curation in self._curations.items():
                if curation.edges is None and (stretch := self.tracks[source].stretch_for(epoch)):
                    parts.append(stretch.start + curation.excluded[curation.excluded < stretch.size])
            positions = np.sort(np.concatenate(parts), kind="stable")
            latest = self._latest = epoch, positions, positions - np.arange(len(positions))
        return latest[1], latest[2]
