"""Looks ahead in a rank's order, across the ends of epochs too, and tells readers what to prefetch.

    |-------- read --------|------------ lead ------------|
                           |<----- one hint: every run that these samples touch, in the order of first use

A hint names the runs that are in use as well as the new ones. From that the cache knows what it can evict, what is
needed last, and how much room the job needs.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.reader import Columns, Reader
from headrace.order import Ints
from headrace.order.shuffle import ResolvedShuffle
from headrace.prefetcher.rare import RecentSamples
from headrace.prefetcher.work import PrefetchWork

# A little under the longest request, which a range of samples that are larger than the mean would otherwise pass.
_REQUEST_BYTES = 7 << 20
_HINTS_IN_A_LEAD = 4
_MOST_RANGES_IN_A_HINT = 1 << 14
# Storage is read in frames, so a smaller gap between two samples is not worth leaving out.
_SMALLEST_GAP_BYTES = 1 << 15
# Another epoch deals a node other runs, and may never come.
_SHARE_OF_NEXT_EPOCH = 1 / 32
_LOOKS_AT_A_WINDOW, _DRAWS_TO_FIND_A_RUN = 16, 8
_LANES_COUNTED, _POSITIONS_COUNTED, _SHARE_OF_AN_OWN_LANE = 256, 1 << 13, 1 / 4
_NO_POSITIONS = np.zeros(0, np.int64)


class _Group(NamedTuple):
    stop: int
    """The count of samples up to its end."""
    ranges: dict[int, Ints]
    """For each source, two rows: the starts and stops of ranges of stored samples."""


class Planner:
    def __init__(self, work: PrefetchWork) -> None:
        self._work, self._stream = work, work.order.stream
        self._read, self._planned = work.order.passed, 0
        self._epochs = iter(work.order.epochs(work.order.start))
        self._epoch, self._slabs = next(self._epochs)
        self._epoch_start, self._unplanned = -1, _NO_POSITIONS
        self._ahead: deque[_Group] = deque()
        self._recent = RecentSamples(work)
        self._into_next_epoch = _samples_of_next_epoch(work)
        self._look, self._period = _looks(work)
        self._taken_from_lanes = np.zeros(_LANES_COUNTED)

    def advance(self, samples: int, lead: int) -> None:
        """So many more samples have been read, or are being read. Plan for `lead` more."""
        self._read += samples
        oldest, planned_before = self._read - min(samples, lead // 2), self._planned  # Workers may still be at those.
        size = max(lead // _HINTS_IN_A_LEAD, self._work.order.batch_size)
        while self._planned < self._read + lead and len(positions := self._take(size)):
            self._planned += len(positions)
            if self._planned > oldest:
                self._ahead.append(_Group(self._planned, self._ranges_by_source(positions)))
        if self._planned > planned_before:
            while self._ahead and self._ahead[0].stop <= oldest:
                self._ahead.popleft()
            self._send_hints(lead)

    def _take(self, count: int) -> Ints:
        """Up to so many further positions, all of one epoch. There are none while the next epoch must wait."""
        parts, held = [self._unplanned], len(self._unplanned)
        while held < count and (slab := next(self._slabs, None)) is not None:
            parts.append(slab)
            held += len(slab)
        if not held and (following := next(self._epochs, None)):
            (self._epoch, self._slabs), self._epoch_start = following, self._planned
            return self._take(count)
        if self._read <= self._epoch_start:
            count = int(min(count, self._epoch_start + self._into_next_epoch - self._planned))
        positions = np.concatenate(parts)
        self._unplanned = positions[count:]
        return positions[:count]

    def _send_hints(self, lead: int) -> None:
        recent = {number: np.stack([ids, ids + 1]) for number, ids in self._recent.due(self._read, lead).items()}
        hints = self._by_reader([group.ranges for group in self._ahead])
        hints = {key: ranges[:, :_MOST_RANGES_IN_A_HINT] for key, ranges in hints.items()}
        for key, ranges in self._by_reader([recent]).items():
            hints[key] = np.concatenate([hints[key], ranges], axis=1) if key in hints else ranges
        for (reader, columns), (starts, stops) in hints.items():
            if len(starts):
                reader.expect(starts, stops, columns)

    def _by_reader(self, groups: list[dict[int, Ints]]) -> dict[tuple[Reader, Columns], Ints]:
        """Views of one dataset share a reader, which must hear of them all at once."""
        parts: dict[tuple[Reader, Columns], list[Ints]] = {}
        for number, ranges in (each for group in groups for each in group.items()):
            target = self._work.targets[number]
            parts.setdefault((target.reader, target.columns), []).append(ranges)
        return {key: _distinct(np.concatenate(each, axis=1)) for key, each in parts.items()}

    def _ranges_by_source(self, positions: Ints) -> dict[int, Ints]:
        if self._look and self._stream.is_shuffled(self._epoch):
            look, period = self._look, self._period
            few = np.concatenate([positions[start : start + look] for start in range(0, len(positions), period)])
            ranges = self._ranges_at(few)
            if self._look:  # Unless a view has turned out to be scattered.
                return ranges
        return self._ranges_at(positions)

    def _ranges_at(self, positions: Ints) -> dict[int, Ints]:
        is_stray = self._strays(positions)
        positions = self._stream.plain_positions(self._epoch, positions)
        sources, passes, indices = self._stream.plain.draws(self._epoch, positions).reshape(3, -1)
        places = sources.argsort(kind="stable")
        parts = np.split(places, np.flatnonzero(np.diff(sources[places])) + 1)
        by_source = {sources.item(part[0]): part for part in parts}
        wanted = (each for each in by_source.items() if each[0] in self._work.targets)
        return {number: self._ranges(number, passes[part], indices[part], is_stray[part]) for number, part in wanted}

    def _strays(self, positions: Ints) -> NDArray[np.bool_]:
        """A bucket's step has more of some lanes than of others, so a node gets a few samples of its neighbours'."""
        order, lanes = self._work.order, positions % _LANES_COUNTED
        if order.is_regular or order.topology.nodes == 1 or not self._stream.is_shuffled(self._epoch):
            return np.zeros(len(positions), bool)
        taken = self._taken_from_lanes
        taken *= min(1, _POSITIONS_COUNTED / (taken.sum() + 1))
        taken += np.bincount(lanes, minlength=_LANES_COUNTED)
        usual = taken.sum() * min(order.topology.nodes / _LANES_COUNTED, 1)
        is_stray: NDArray[np.bool_] = taken[lanes] < usual * _SHARE_OF_AN_OWN_LANE
        return is_stray

    def _ranges(self, number: int, passes: Ints, indices: Ints, is_stray: NDArray[np.bool_]) -> Ints:
        target = self._work.targets[number]
        starts, stops = (indices, indices + 1) if number in self._work.rare else self._runs(number, passes, indices)
        starts, stops = np.where(is_stray, indices, starts), np.where(is_stray, indices + 1, stops)
        first, last = (target.view.ids(self._stream.rows(number, passes, each)) for each in (starts, stops - 1))
        self._recent.note(number, first)
        gap = _SMALLEST_GAP_BYTES / max(target.sample_bytes, 1)
        # A run of a sparse view lies far apart in storage, and one of a repeating view may wrap round.
        if (scattered := (last < first) | (last - first >= (stops - starts) * (2 + gap))).any():
            rows = self._stream.rows(number, passes[scattered], indices[scattered])
            first[scattered] = last[scattered] = target.view.ids(rows)
            self._look = 0
        first, stop = _distinct(np.stack([first, last + 1]))
        breaks = (first[1:] < stop[:-1]) | (first[1:] > stop[:-1] + gap)
        return np.stack([first[np.append(True, breaks)], stop[np.append(breaks, True)]])

    def _runs(self, number: int, passes: Ints, indices: Ints) -> tuple[Ints, Ints]:
        """What to download with each of these samples."""
        work, starts, stops = self._work, indices.copy(), indices + 1
        track = self._stream.tracks[number]
        for first_pass, _, count, shuffling in track.stretches:
            chosen = passes == first_pass if track.rest_in(first_pass) else (passes >= first_pass) & (indices < count)
            if shuffling and chosen.any():
                starts[chosen], stops[chosen] = self._stream.runs_around(number, first_pass, indices[chosen])
                if shuffling.pieces > 1 and not shuffling.is_all_open(count) and not work.has_room_for_runs:
                    runs = indices[chosen], starts[chosen], stops[chosen]
                    starts[chosen], stops[chosen] = shuffling.pieces_around(*runs)
                size = samples_in_a_request(count, shuffling, work.targets[number].sample_bytes)
                if size and work.order.topology.nodes == 1:
                    starts[chosen] -= starts[chosen] % size
                    stops[chosen] = np.minimum(stops[chosen] + -stops[chosen] % size, count)
        return starts, stops


def samples_in_a_request(count: int, shuffling: ResolvedShuffle, sample_bytes: float) -> int | None:
    """Small data has short runs, and a lone node needs them all at once. So it asks for several together."""
    if shuffling.by_units or not shuffling.is_all_open(count):
        return None
    return shuffling.run * max(1, int(_REQUEST_BYTES // (shuffling.run * sample_bytes + 1)))


def _samples_of_next_epoch(work: PrefetchWork) -> float:
    """How far to look into an epoch that has not begun. Each of its first samples opens a run."""
    order, run = work.order, max((each.run for each in map(work.shuffling, work.targets) if each), default=0)
    if order.topology.nodes == 1 or order.stream.endless or not run:
        return math.inf
    return max(1, int(_SHARE_OF_NEXT_EPOCH * order.epoch_size / run / order.topology.world_size))


def _looks(work: PrefetchWork) -> tuple[int, int]:
    """Long runs show in a small part of the order: the first so many of each so many positions. Zeros for all of it."""
    look, period, ranks = 0.0, math.inf, work.order.topology.world_size
    for number, share in work.shares.items():
        if (shuffling := work.shuffling(number)) is None or number in work.rare or not work.order.is_regular:
            return 0, 0
        draws_of_a_lane = shuffling.window * max(_DRAWS_TO_FIND_A_RUN, 2 * shuffling.pieces)
        look = max(look, max(shuffling.lanes / ranks, 1) * draws_of_a_lane / share)
        period = min(period, shuffling.lanes * shuffling.window * shuffling.run / ranks / share / _LOOKS_AT_A_WINDOW)
    return (math.ceil(look), int(period)) if 0 < 2 * look < period else (0, 0)


def _distinct(ranges: Ints) -> Ints:
    """Each range once, in the order of first use."""
    # One number for each is far quicker to sort than pairs. Should two collide, a hint only lacks a range.
    places = np.unique(ranges[0] * 1_000_003 + ranges[1], return_index=True)[1]
    return ranges[:, np.sort(places)]
