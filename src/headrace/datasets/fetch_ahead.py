"""Looks ahead in a rank's order, across the ends of epochs too, and tells readers what to fetch.

    |-------- read --------|------------ lead ------------|
                           |<----- one hint: every run that these samples touch, in the order of first use

A hint names the runs that are in use as well as the new ones. From that the cache knows what it can evict, what is
needed last, and how much room the job needs.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from headrace.datasets.sources import Catalog, Source, StoredSource
from headrace.formats.native.chunk import FRAME_BYTES
from headrace.formats.reader import Columns, Reader
from headrace.order import Ints
from headrace.order.dealing import Ranks
from headrace.order.shuffle import ResolvedShuffle
from headrace.order.streams import Draws, Stream, Track

_MOST_BYTES_AHEAD = 256 << 20
_MOST_SAMPLES_AHEAD = 1 << 18
_MOST_BATCHES_AHEAD = 1 << 13
_FEWEST_RUNS_AHEAD = 128
_REQUEST_BYTES = 4 << 20
_MOST_BYTES_TOGETHER = 1 << 20
_HINTS_IN_A_LEAD = 4
_LARGEST_HURRIED_SHARE = 0.03
_MOST_RANGES_IN_A_HINT = 1 << 14
# Storage is read in frames, so a smaller gap between two samples is not worth leaving out.
_SMALLEST_GAP_BYTES = 1 << 15


class _Group(NamedTuple):
    samples: int
    ranges: dict[int, Ints]
    """For each source, two rows: the starts and stops of ranges of stored samples."""


class Horizon:
    """`epochs` give the draws of each batch to come, of `batch_size` at most, for one rank."""

    def __init__(
        self, catalog: Catalog, stream: Stream, epochs: Iterable[Iterator[Draws]], batch_size: int, topology: Ranks
    ) -> None:
        self._stream, self._alone = stream, topology.world_size <= topology.ranks_per_node
        self._sources = {
            number: source
            for number, source in enumerate(catalog.sources)
            if isinstance(source, StoredSource) and source.reader.wants_hints
        }
        self._wanted_lead = _lead_for(catalog, stream, self._sources, batch_size, topology.world_size)
        self._future = _in_groups(epochs, -(-self._wanted_lead // (_HINTS_IN_A_LEAD * batch_size)))
        self._ahead: deque[_Group] = deque()
        self._lead = 0
        sizes = [each.sample_bytes for each in self._sources.values()]
        step_bytes = batch_size * topology.world_size * (max(sizes, default=0) + FRAME_BYTES)
        stored = sum(each.count * each.sample_bytes for each in self._sources.values())
        self.is_worth_hurrying = step_bytes < _LARGEST_HURRIED_SHARE * stored
        """Whether the first batch may fetch its own frames, which the cache then gets a second time with their runs."""

    def advance(self, samples: int) -> None:
        """So many samples are about to be read."""
        if not self._sources:
            return
        self._lead -= samples
        if self._lead >= self._wanted_lead:
            return
        lead_before = self._lead
        while self._lead < self._wanted_lead and (draws := next(self._future, None)) is not None:
            ranges = {number: self._ranges(number, draws.reshape(3, -1)) for number in self._sources}
            self._ahead.append(_Group(draws.shape[1], ranges))
            self._lead += draws.shape[1]
        if self._lead == lead_before:
            return
        while sum(each.samples for each in self._ahead) - self._ahead[0].samples >= self._lead + samples:
            self._ahead.popleft()
        # Views of one dataset share a reader, which must hear of them all at once.
        by_reader: dict[tuple[Reader, Columns], list[Ints]] = {}
        for group in self._ahead:
            for number, source in self._sources.items():
                by_reader.setdefault((source.reader, source.columns), []).append(group.ranges[number])
        for (reader, columns), parts in by_reader.items():
            starts, stops = _distinct(np.concatenate(parts, axis=1))[:, :_MOST_RANGES_IN_A_HINT]
            if len(starts):
                reader.expect(starts, stops, columns)

    def _ranges(self, number: int, draws: Draws) -> Ints:
        source = self._sources[number]
        _, passes, indices = draws[:, draws[0] == number]
        if not len(indices):
            return np.zeros((2, 0), np.int64)
        starts, stops = indices.copy(), indices + 1
        for stretch in self._stream.tracks[number].stretches:
            if stretch.shuffling and (chosen := (passes >= stretch.first_pass) & (indices < stretch.size)).any():
                starts[chosen], stops[chosen] = self._stream.runs_around(number, stretch.first_pass, indices[chosen])
                if self._alone and (
                    size := _samples_in_a_request(stretch.size, stretch.shuffling, source.sample_bytes)
                ):
                    starts[chosen] -= starts[chosen] % size
                    stops[chosen] = np.minimum(stops[chosen] + -stops[chosen] % size, stretch.size)
        first, last = source.view.ids(starts), source.view.ids(stops - 1)
        gap = _SMALLEST_GAP_BYTES / max(source.sample_bytes, 1)
        # A run of a sparse view lies far apart in storage, and one of a repeating view may wrap round.
        if (scattered := (last < first) | (last - first >= (stops - starts) * (2 + gap))).any():
            first[scattered] = last[scattered] = source.view.ids(indices[scattered])
        first, stop = _distinct(np.stack([first, last + 1]))
        breaks = (first[1:] < stop[:-1]) | (first[1:] > stop[:-1] + gap)
        return np.stack([first[np.append(True, breaks)], stop[np.append(breaks, True)]])


def _lead_for(catalog: Catalog, stream: Stream, sources: dict[int, StoredSource], batch_size: int, ranks: int) -> int:
    """In samples. When shuffling, all ranks together look one run ahead in every lane."""
    leads = []
    for number in sources:
        shuffling = stream.tracks[number].stretches[-1].shuffling
        leads.append(
            shuffling.run * max(shuffling.lanes // ranks, _FEWEST_RUNS_AHEAD) if shuffling else _MOST_SAMPLES_AHEAD
        )
    largest = max([1, *(source.sample_bytes for source in sources.values())])
    limits = _MOST_SAMPLES_AHEAD, _MOST_BATCHES_AHEAD * batch_size, int(_MOST_BYTES_AHEAD // largest)
    lead = min(max(leads, default=1), catalog.size // ranks, *limits)
    return max(lead, batch_size)


def bytes_read_together(source: Source, track: Track) -> int:
    """How much around a sample the order will soon want too, for a reader that gets there before any hint."""
    if not isinstance(source, StoredSource) or 2 * source.count < len(source.reader):
        return 0
    if not source.reader.wants_hints:  # Local data gets no hints, and is cheap to read.
        return _MOST_BYTES_TOGETHER
    _, _, size, shuffling = track.stretches[-1]
    # A guess at a whole run would overlap the runs of other nodes by half.
    samples = _samples_in_a_request(size, shuffling, source.sample_bytes) or shuffling.run // 4 if shuffling else 0
    return min(_MOST_BYTES_TOGETHER, int(samples * source.sample_bytes))


def _samples_in_a_request(count: int, shuffling: ResolvedShuffle, sample_bytes: float) -> int | None:
    """Small data has short runs, and a lone node needs them all at once. So it asks for several together."""
    if shuffling.by_units or count // (shuffling.lanes * shuffling.window) > shuffling.run:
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
