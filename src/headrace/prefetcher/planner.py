"""Looks ahead in a rank's order, across the ends of epochs too, and tells readers what to prefetch.

    |-------- read --------|------------ lead ------------|
                           |<----- one hint: every run that these samples touch, in the order of first use

A hint names the runs that are in use as well as the new ones. From that the cache knows what it can evict, what is
needed last, and how much room the job needs.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from headrace.formats.native.chunk import FRAME_BYTES
from headrace.formats.reader import Columns, Reader
from headrace.order import Ints
from headrace.order.dealing import Ranks
from headrace.order.schedule import Position, Schedule
from headrace.order.share import Share
from headrace.order.shuffle import ResolvedShuffle
from headrace.order.streams import Draws, Stream
from headrace.order.views import View

_MOST_BYTES_AHEAD = 256 << 20
_MOST_SAMPLES_AHEAD = 1 << 18
_MOST_BATCHES_AHEAD = 1 << 13
_FEWEST_RUNS_AHEAD = 128
# A little under the longest request, which a range of samples that are larger than the mean would otherwise pass.
_REQUEST_BYTES = 7 << 20
_HINTS_IN_A_LEAD = 4
_LARGEST_URGENT_SHARE = 0.03
_MOST_RANGES_IN_A_HINT = 1 << 14
# Storage is read in frames, so a smaller gap between two samples is not worth leaving out.
_SMALLEST_GAP_BYTES = 1 << 15


class Target(NamedTuple):
    """A source that must be downloaded or decompressed before it can be read."""

    reader: Reader
    view: View
    columns: Columns
    sample_bytes: float


@dataclass(frozen=True)
class Order:
    """One rank's batches to come, as plain data."""

    stream: Stream
    topology: Ranks
    batch_size: int
    epoch_size: int
    epochs: Callable[[Position], Iterable[Iterator[Draws]]]
    """The draws of each batch from a position on, an epoch at a time."""
    start: Position = Position()  # noqa: RUF009
    passed: int = 0
    """The samples after `start` that have been read already."""


def scheduled_draws(schedule: Schedule, start: Position) -> Iterator[Iterator[Draws]]:
    return ((ticket.draws for ticket in epoch) for epoch in schedule.epochs(start))


def shared_draws(share: Share, _: Position) -> list[Iterator[Draws]]:
    """Plain iteration always starts at the beginning, and ends with its epoch."""
    return [share.batches()]


class _Group(NamedTuple):
    samples: int
    ranges: dict[int, Ints]
    """For each source, two rows: the starts and stops of ranges of stored samples."""


class Planner:
    """`targets` go by the number of their source in the order's stream."""

    def __init__(self, order: Order, targets: Mapping[int, Target]) -> None:
        self._stream, self._targets = order.stream, targets
        self._alone = order.topology.world_size <= order.topology.ranks_per_node
        self._by_piece = not _has_room_for_runs(order, targets)
        self._wanted_lead = lead_for(order, targets)
        batches = -(-self._wanted_lead // (_HINTS_IN_A_LEAD * order.batch_size))
        self._future = _in_groups(order.epochs(order.start), batches)
        self._group_samples = batches * order.batch_size
        self._ahead: deque[_Group] = deque()
        self._lead = -order.passed

    def advance(self, samples: int) -> None:
        """So many more samples have been read, or are being read."""
        self._lead -= samples
        if self._lead >= self._wanted_lead:
            return
        # Workers may still be reading the latest of them.
        behind, lead_before = min(samples, self._group_samples), self._lead
        while self._lead < self._wanted_lead and (draws := next(self._future, None)) is not None:
            self._lead += draws.shape[1]
            if self._lead > -behind:
                ranges = {number: self._ranges(number, draws.reshape(3, -1)) for number in self._targets}
                self._ahead.append(_Group(draws.shape[1], ranges))
        if self._lead == lead_before:
            return
        while self._ahead and sum(each.samples for each in self._ahead) - self._ahead[0].samples >= self._lead + behind:
            self._ahead.popleft()
        self._send_hints()

    def _send_hints(self) -> None:
        # Views of one dataset share a reader, which must hear of them all at once.
        by_reader: dict[tuple[Reader, Columns], list[Ints]] = {}
        for group in self._ahead:
            for number, target in self._targets.items():
                by_reader.setdefault((target.reader, target.columns), []).append(group.ranges[number])
        for (reader, columns), parts in by_reader.items():
            starts, stops = _distinct(np.concatenate(parts, axis=1))[:, :_MOST_RANGES_IN_A_HINT]
            if len(starts):
                reader.expect(starts, stops, columns)

    def _ranges(self, number: int, draws: Draws) -> Ints:
        target = self._targets[number]
        _, passes, indices = draws[:, draws[0] == number]
        if not len(indices):
            return np.zeros((2, 0), np.int64)
        starts, stops = indices.copy(), indices + 1
        for stretch in self._stream.tracks[number].stretches:
            if stretch.shuffling and (chosen := (passes >= stretch.first_pass) & (indices < stretch.size)).any():
                starts[chosen], stops[chosen] = self._stream.runs_around(number, stretch.first_pass, indices[chosen])
                if self._by_piece and stretch.shuffling.pieces > 1 and not stretch.shuffling.is_all_open(stretch.size):
                    runs = indices[chosen], starts[chosen], stops[chosen]
                    starts[chosen], stops[chosen] = stretch.shuffling.pieces_around(*runs)
                if self._alone and (size := samples_in_a_request(stretch.size, stretch.shuffling, target.sample_bytes)):
                    starts[chosen] -= starts[chosen] % size
                    stops[chosen] = np.minimum(stops[chosen] + -stops[chosen] % size, stretch.size)
        first, last = target.view.ids(starts), target.view.ids(stops - 1)
        gap = _SMALLEST_GAP_BYTES / max(target.sample_bytes, 1)
        # A run of a sparse view lies far apart in storage, and one of a repeating view may wrap round.
        if (scattered := (last < first) | (last - first >= (stops - starts) * (2 + gap))).any():
            first[scattered] = last[scattered] = target.view.ids(indices[scattered])
        first, stop = _distinct(np.stack([first, last + 1]))
        breaks = (first[1:] < stop[:-1]) | (first[1:] > stop[:-1] + gap)
        return np.stack([first[np.append(True, breaks)], stop[np.append(breaks, True)]])


def lead_for(order: Order, targets: Mapping[int, Target]) -> int:
    """In samples. When shuffling, all ranks together look one run ahead in every lane."""
    batch_size, ranks, leads = order.batch_size, order.topology.world_size, []
    for number in targets:
        shuffling = order.stream.tracks[number].stretches[-1].shuffling
        leads.append(
            shuffling.run * max(shuffling.lanes // ranks, _FEWEST_RUNS_AHEAD) if shuffling else _MOST_SAMPLES_AHEAD
        )
    largest = max([1, *(target.sample_bytes for target in targets.values())])
    limits = _MOST_SAMPLES_AHEAD, _MOST_BATCHES_AHEAD * batch_size, int(_MOST_BYTES_AHEAD // largest)
    lead = min(max(leads, default=1), order.epoch_size // ranks, *limits)
    return max(lead, batch_size)


def _has_room_for_runs(order: Order, targets: Mapping[int, Target]) -> bool:
    """Whether the cache holds all the runs that strands have begun, twice over. If not, each piece is a request."""
    needed, limits = 0.0, []
    for number, target in targets.items():
        _, _, size, shuffling = order.stream.tracks[number].stretches[-1]
        if shuffling:
            runs = shuffling.lanes * shuffling.window * shuffling.pieces
            needed += min(2 * runs * shuffling.run, size) * target.sample_bytes
            if shuffling.pieces > 1 and target.reader.cache:
                limits.append(target.reader.cache.space.limit)
    nodes = max(1, order.topology.world_size // order.topology.ranks_per_node)
    return all(needed / nodes <= limit for limit in limits)


def is_first_batch_small(order: Order, targets: Mapping[int, Target]) -> bool:
    """Whether it may fetch its own frames, which the cache then gets a second time with their runs."""
    largest = max((target.sample_bytes for target in targets.values()), default=0)
    step_bytes = order.batch_size * order.topology.world_size * (largest + FRAME_BYTES)
    return step_bytes < _LARGEST_URGENT_SHARE * total_bytes(targets)


def total_bytes(targets: Mapping[int, Target]) -> float:
    return sum(len(target.view) * target.sample_bytes for target in targets.values())


def samples_in_a_request(count: int, shuffling: ResolvedShuffle, sample_bytes: float) -> int | None:
    """Small data has short runs, and a lone node needs them all at once. So it asks for several together."""
    if shuffling.by_units or not shuffling.is_all_open(count):
        return None
    return shuffling.run * max(1, int(_REQUEST_BYTES // (shuffling.run * sample_bytes + 1)))


def _in_groups(epochs: Iterable[Iterator[Draws]], batches: int) -> Iterator[Draws]:
    for epoch in epochs:
        while group := list(islice(epoch, batches)):
            yield np.concatenate(group, axis=1)


def _distinct(ranges: Ints) -> Ints:
    """Each range once, in the order of first use."""
    # One number for each is far quicker to sort than pairs. Should two collide, a hint only lacks a range.
    places = np.unique(ranges[0] * 1_000_003 + ranges[1], return_index=True)[1]
    return ranges[:, np.sort(places)]
