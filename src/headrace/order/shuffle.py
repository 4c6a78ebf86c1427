"""One shuffled pass over a dataset: position -> index.

    stored order    | run 0 | run 1 | run 2 | run 3 | run 4 | run 5 | run 6 | run 7 |
    runs shuffled   |   5       2   :   7       0   |   3       6   :   1       4   |
                    |<----------- lane 0 ---------->|<----------- lane 1 ---------->|
                    |<-- window --->|

Position `p` takes the next sample of lane `p % lanes`, and samples are shuffled inside each window. So a batch draws
on many unrelated places, while storage is read a whole run at a time.

Runs of small samples are long, so training would dwell on the same few for thousands of steps. From order 2, a lane of
them is cut into strands that take turns, and each strand is read front to back, one shuffled piece of a run at a time:

    one lane        | a1 a2 | b1 b2 | c1 c2 | d1 d2 | e1 e2 | f1 f2 | g1 g2 | h1 h2 |
                    |<-- strand --->|<-- strand --->|<-- strand --->|<-- strand --->|
    open at first     a1              c1              e1              g1

As many bytes are in use as in a window, from more places. Shorter runs would do that too, but would take more requests
and share their end frames with other nodes. A run's pieces stay with one node, which can fetch them together.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.arguments import byte_size, optional_number, whole_number
from headrace.errors import HeadraceError
from headrace.order import ORDER_VERSION, Ints
from headrace.order.integers import Words, divide, hash_each
from headrace.order.permutation import permute

MAX_LANES = 1 << 16
# Below this many lanes a batch would come from too few places, however large the units are.
_FEWEST_UNIT_LANES = 8
_WINDOW, _RUN_BYTES = 4, "1MB"
_PIECE_SAMPLES = 64
# More would need more cache. With 4, benchmarks/shuffle.py loses two points on large data.
_MOST_PIECES = 8
_MOST_RUNS_KEPT = 1 << 16


class ResolvedShuffle(NamedTuple):
    """A `Shuffle` resolved for one dataset."""

    run: int
    lanes: int
    window: int
    by_units: bool
    pieces: int = 1
    """Above 1, each run is read in so many pieces, and a lane has `window * pieces` strands."""

    @property
    def places(self) -> int:
        """How many runs are open at once."""
        return self.lanes * self.window * self.pieces

    def is_all_open(self, count: int) -> bool:
        """Whether so few samples fit in the working set."""
        return count // (self.lanes * self.window) <= self.run

    def pieces_around(self, indices: Ints, run_starts: Ints, run_stops: Ints) -> tuple[Ints, Ints]:
        """The start and stop of the piece that holds each index."""
        piece = -(-self.run // self.pieces)
        starts = run_starts + (indices - run_starts) // piece * piece
        return starts, np.minimum(starts + piece, run_stops)


@dataclass(frozen=True, kw_only=True)
class Shuffle:
    """How thoroughly to shuffle. A job works on about `lanes * window * run_bytes` of each source at a time.

    If neither `window` nor `run_bytes` is given, small samples are mixed from more places, in shorter pieces.

    Args:
        lanes: How many unrelated places of the dataset are read at once. A power of two. With the default, a step of
            256 samples has each from another place, and up to 256 nodes share no downloads.
        window: How many runs are mixed inside a lane. The default, 4, keeps the working set at about 1 GB.
        run_bytes: How much consecutive data makes a run. The default, "1MB", is about the least that a bucket serves
            at full speed.

    Example:
        >>> loader = StreamingDataLoader(StreamingDataset("rows"), 10, shuffle=Shuffle(lanes=1024))
        >>> sorted(number for batch in loader for number in batch["id"].tolist()) == list(range(100))
        True
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.

    lanes: int = 256
    window: int | None = None
    run_bytes: int | str | None = None

    def __post_init__(self) -> None:
        lanes = whole_number("lanes", self.lanes)
        if lanes & (lanes - 1) or lanes > MAX_LANES:
            raise HeadraceError(f"lanes must be a power of two, at most {MAX_LANES}, but is {lanes}.")
        object.__setattr__(self, "lanes", lanes)
        object.__setattr__(self, "window", optional_number("window", self.window))
        if self.run_bytes is not None:
            byte_size("run_bytes", self.run_bytes)


def resolve(shuffle: Shuffle, count: int, nbytes: int, units: int = 0, order: int = ORDER_VERSION) -> ResolvedShuffle:
    """The shuffling for `count` samples of `nbytes` in all, which may be readable only in `units` large pieces."""
    run_bytes, window = byte_size("run_bytes", shuffle.run_bytes or _RUN_BYTES), shuffle.window or _WINDOW
    places, nbytes = shuffle.lanes * window, max(nbytes, 1)
    # Every node needs every unit of a small dataset that has few, so nothing is gained by keeping them whole.
    if not units or (units < shuffle.lanes and nbytes <= places * run_bytes):
        run = max(1, min(run_bytes * count // nbytes, count // places))
        in_pieces = order > 1 and shuffle.window is None and shuffle.run_bytes is None
        pieces = min(-(-run // _PIECE_SAMPLES), _MOST_PIECES) if in_pieces else 1
        return ResolvedShuffle(run, shuffle.lanes, window, False, pieces)
    # The runs are the units, so fewer of them may be open at once. Windows shrink first, since lanes give the variety.
    open_units = max(1, places * run_bytes * units // nbytes)
    lanes = min(shuffle.lanes, max(_FEWEST_UNIT_LANES, 1 << open_units.bit_length() - 1))
    return ResolvedShuffle(max(1, count // units), lanes, max(1, min(window, open_units // lanes)), True)


class Shuffler:
    """Permutations of `range(count)`, one for each key. `unit_edges` are the runs of a shuffling that goes by units."""

    def __init__(self, count: int, shuffling: ResolvedShuffle, unit_edges: Ints | None = None) -> None:
        self._count, self._shuffling = count, shuffling
        self._edges = None
        if shuffling.by_units:
            assert unit_edges is not None
            self._edges = np.append(unit_edges[unit_edges < count], count)
        self._unit_orders: dict[int, tuple[Ints, Ints]] = {}
        self._run_order: tuple[int, Ints] | None = None

    def indices(self, positions: Ints, keys: Words) -> Ints:
        """The sample at each position, in the pass that has the key beside it. One key may stand for all."""
        if len(keys) > 1 and (keys == keys[0]).all():
            keys = keys[:1]
        if self._shuffling.pieces > 1:
            return self._in_strands(positions, keys)
        slots = self._slots(positions, hash_each(keys, 0))
        if self._edges is None:
            return self._in_even_runs(slots, hash_each(keys, 1))
        return self._in_units(self._edges, slots, hash_each(keys, 1))

    def runs_around(self, indices: Ints) -> tuple[Ints, Ints]:
        """The start and stop of the run that holds each index."""
        if self._edges is None:
            starts = indices // self._shuffling.run * self._shuffling.run
            return starts, np.minimum(starts + self._shuffling.run, self._count)
        after = self._edges.searchsorted(indices, "right")
        return self._edges[after - 1], self._edges[after]

    def opened(self, consumed: int, key: int) -> tuple[Ints, Ints]:
        """The starts and stops of the runs that the first so many positions may have touched, in ascending order."""
        run, lanes, runs_in_window, *_ = self._shuffling
        lane, window = np.arange(min(lanes, consumed)), run * runs_in_window
        starts, sizes = _part(lane, *divmod(self._count, lanes))
        last = starts + (consumed - 1 - lane) // lanes
        stops = np.minimum(last - (last + lane * run) % window + window, starts + sizes)
        keys = hash_each(np.array([key], np.uint64), 1)
        if self._edges is None:
            slots = [
                np.append(np.arange(start, stop, run), stop - 1) for start, stop in zip(starts, stops, strict=True)
            ]
            # The stride may pass over the one short run, so that always counts.
            short = np.arange(self._count // run * run, self._count)[:1]
            indices = np.append(self._in_even_runs(np.concatenate(slots), keys), short)
        else:
            slot_stops, shifts = _shuffle_units(self._edges, keys.item())
            low, high = slot_stops.searchsorted([starts, stops - 1], "right")
            units = np.concatenate([np.arange(first, last + 1) for first, last in zip(low, high, strict=True)])
            indices = slot_stops[units] - 1 + shifts[units]
        return self.runs_around(np.unique(self.runs_around(indices)[0]))

    def _slots(self, positions: Ints, keys: Words) -> Ints:
        """Places in the shuffled runs, laid end to end."""
        run, lanes, runs_in_window, *_ = self._shuffling
        depth, lane = divide(positions, lanes)
        lane_start, lane_size = _part(lane, *divmod(self._count, lanes))
        slot, lane_stop = lane_start + depth, lane_start + lane_size
        # Lanes change windows at different times, so that downloads are spread out.
        window = run * runs_in_window
        edge = slot - divide(slot + lane * run, window)[1]
        start, stop = np.maximum(edge, lane_start), np.minimum(edge + window, lane_stop)
        shuffled: Ints = start + permute(slot - start, stop - start, hash_each(keys, start))
        return shuffled

    def _in_strands(self, positions: Ints, keys: Words) -> Ints:
        lanes, strands = self._shuffling.lanes, self._shuffling.window * self._shuffling.pieces
        depth, lane = divide(positions, lanes)
        lane_start, lane_size = _part(lane, *divmod(self._count, lanes))
        (depth, turn), (share, longer) = divide(depth, strands), divide(lane_size, strands)
        # Each whole round begins at a seeded strand, or the same strands would always meet in a batch.
        first = (hash_each(keys, positions - turn * lanes + 2) >> np.uint64(32)).view(np.int64) * (depth < share)
        strand_start, strand_size = _part(divide(turn + first, strands)[1], share, longer)
        indices = self._in_even_runs(lane_start + strand_start + depth, hash_each(keys, 1))
        start, stop = self._shuffling.pieces_around(indices, *self.runs_around(indices))
        start, stop = np.maximum(start, indices - depth), np.minimum(stop, indices - depth + strand_size)
        shuffled: Ints = start + permute(indices - start, stop - start, hash_each(~keys, start))
        return shuffled

    def _in_even_runs(self, slots: Ints, keys: Words) -> Ints:
        run = self._shuffling.run
        whole_runs, short = divmod(self._count, run)
        # The one short run gets a seeded place, so that the dataset's last samples aren't always last in their lane.
        past = slots - (keys % np.uint64(whole_runs + 1)).astype(np.int64) * run
        number, within = divide(slots - (past >= short) * short, run)
        indices = self._runs_at(np.minimum(number, whole_runs - 1), whole_runs, keys) * run + within
        in_short = (past.view(np.uint64) < np.uint64(short)).nonzero()
        indices[in_short] = whole_runs * run + past[in_short]
        return indices

    def _runs_at(self, places: Ints, runs: int, keys: Words) -> Ints:
        """The order of a few runs is kept for the pass, which saves a third of the shuffle's work."""
        if len(keys) > 1 or runs > min(_MOST_RUNS_KEPT, 4 * len(places)):
            return permute(places, runs, keys)
        kept = self._run_order
        if kept is None or kept[0] != keys[0]:
            kept = self._run_order = keys[0], permute(np.arange(runs), runs, keys)
        return kept[1].take(places)

    def _in_units(self, edges: Ints, slots: Ints, keys: Words) -> Ints:
        orders, indices = {}, np.empty_like(slots)
        for key in np.unique(keys).tolist():
            slot_stops, shifts = orders[key] = self._unit_orders.get(key) or _shuffle_units(edges, key)
            chosen = keys == np.uint64(key) if len(keys) > 1 else slice(None)
            indices[chosen] = slots[chosen] + shifts[slot_stops.searchsorted(slots[chosen], "right")]
        self._unit_orders = orders
        return indices


def _part(number: Ints, share: int | Ints, longer: int | Ints) -> tuple[Ints, Ints]:
    """The start and size of each part, where all have `share` places and the first `longer` have one more."""
    return number * share + np.minimum(number, longer), share + (number < longer)


def _shuffle_units(edges: Ints, key: int) -> tuple[Ints, Ints]:
    """For each unit in shuffled order, the slot at which it ends, and how far its samples are from their slots."""
    order = permute(np.arange(len(edges) - 1), len(edges) - 1, key)
    slot_stops = np.diff(edges)[order].cumsum()
    return slot_stops, edges[order + 1] - slot_stops
