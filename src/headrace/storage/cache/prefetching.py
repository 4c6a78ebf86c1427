"""From hints of what will be read to promises in the cache, and downloads that keep them.

The extents of a hint are stamped in falling order, above everything older. So where each hint names all that is still
needed, the cache evicts first what is done with, and then what is needed last.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from headrace.order import Ints
from headrace.storage.blobs import Blob
from headrace.storage.cache.cache import Cache, FrameRange, stored_bytes
from headrace.storage.cache.downloads import downloads, planning, prefetching
from headrace.storage.cache.frames import load
from headrace.storage.cache.index import Extent
from headrace.storage.cache.ledger import disk_cost


class Scout(Protocol):
    """A `RangeReader` for looking up offsets."""

    def blobs(self, numbers: Ints) -> Sequence[Blob]: ...


Follow = Callable[[Any, Ints, Ints, Ints], tuple[Ints, Ints]]
"""Given the scout and ranges that hold offsets (blobs, starts, sizes): the start and size of what each points to."""

_Range = tuple[int, int, int]
"""A blob's number, a start and a size."""

_LONGEST_REQUEST_BYTES = 1 << 23
# Ranges are looked up a group at a time, so that the first downloads need not wait for the last file's head.
_FIRST_GROUP, _LARGEST_GROUP = 32, 256
_MOST_WAITING_HINTS = 128
_STAMPS_FOR_A_RANGE = 1000
_LONGEST_REST_SECONDS = 0.2


@dataclass
class _Covered:
    """The extents that hold a range."""

    extents: list[tuple[Blob, Extent]]
    cost: float
    """The bytes in its own frames. An extent that it shares with a neighbour may be far larger."""


@dataclass(eq=False)
class _Plan:
    ranges: list[_Range]
    follow: Follow | None
    stamp: int
    room: float
    """The most that its extents may take of the cache."""
    placed: set[Extent] = field(default_factory=set)
    taken: int = 0
    largest: int = 0
    refused: bool = False

    @property
    def is_full(self) -> bool:
        return self.refused or self.taken > self.room


class RangePrefetcher:
    def __init__(self, scout: Scout, cache: Cache) -> None:
        """`scout` is a reader of its own, so that looking up offsets never holds up a batch."""
        self._scout, self._cache = scout, cache
        self._lock = threading.Lock()
        self._hints: deque[tuple[Ints, Follow | None]] = deque(maxlen=_MOST_WAITING_HINTS)
        self._planning = self._stopped = False
        self._known: dict[_Range, _Covered] = {}
        self._queued: set[Extent] = set()
        cache.note_need(self, 0)

    def expect(self, blobs: Ints, starts: Ints, sizes: Ints, follow: Follow | None) -> None:
        with self._lock:
            self._hints.append((np.stack([blobs, starts, sizes], axis=1), follow))
            if not self._planning:
                self._planning = True
                planning.add(self._plan)

    def stop(self) -> None:
        """Takes no lock, because the garbage collector calls it."""
        self._stopped = True

    def _plan(self) -> None:
        with self._lock:
            follow, parts = self._hints[0][1], []
            while self._hints and self._hints[0][1] is follow:
                parts.append(self._hints.popleft()[0])
        try:
            if not self._stopped:
                began = time.thread_time()
                self._carry_out(list(dict.fromkeys(map(tuple, np.concatenate(parts).tolist()))), follow)
                # Hints that come thick and fast are taken together, which saves processor time.
                time.sleep(min(3 * (time.thread_time() - began), _LONGEST_REST_SECONDS))
        finally:
            with self._lock:
                self._planning = bool(self._hints)
                if self._planning:
                    planning.add(self._plan)

    def _carry_out(self, ranges: list[_Range], follow: Follow | None) -> None:
        # In stored order each byte is needed only for a moment, so a small cache just shortens the lead.
        in_order = sum(before > after for before, after in pairwise(ranges)) <= 1 + len(ranges) // 8
        limit = self._cache.space.limit
        plan = _Plan(ranges, follow, time.time_ns(), limit // 2 if in_order else math.inf)
        fresh = self._restamp_known(plan)
        costs = [each.cost for each in self._known.values()]
        done, count = 0, _FIRST_GROUP
        if in_order and fresh:
            # One range can fill the plan, and looking up a second file would then be wasted.
            count = sum(ranges[place][0] == ranges[fresh[0]][0] for place in fresh[:_LARGEST_GROUP])
        while done < len(fresh) and not self._stopped and not (costs and plan.is_full):
            places = fresh[done : done + count]
            with prefetching():
                costs += [self._promise(plan, places)] * len(places)
            done, count = done + count, min(2 * count, _LARGEST_GROUP)
        need = int(sum(costs) * len(ranges) / max(len(costs), 1))
        trouble = self._cache.space.trouble
        self._cache.note_need(self, 2 * plan.largest if in_order and not trouble else need)
        if trouble or self._cache.needed() > limit:
            with prefetching():
                self._cache.warn_once()

    def _restamp_known(self, plan: _Plan) -> list[int]:
        """Protect what the last hint had too, before anything is evicted. Returns the places of the other ranges."""
        known, self._known = self._known, {}
        stamps: dict[Extent, int] = {}
        for place, each in enumerate(plan.ranges):
            for _, extent in known[each].extents if each in known else ():
                stamps.setdefault(extent, plan.stamp - place * _STAMPS_FOR_A_RANGE - len(stamps))
        kept, fresh = self._cache.restamp(stamps) if stamps else {}, []
        for place, each in enumerate(plan.ranges):
            if (covered := known.get(each)) and all(extent in kept for _, extent in covered.extents):
                covered.extents = [(blob, kept[extent]) for blob, extent in covered.extents]
                self._known[each] = covered
                for pair in covered.extents:
                    self._place(plan, place, *pair)
            else:
                fresh.append(place)
        return fresh

    def _promise(self, plan: _Plan, places: list[int]) -> float:
        """Cover as many of these ranges as there is room for. Returns the mean cost of all of them."""
        numbers, starts, sizes = np.array([plan.ranges[place] for place in places]).T
        blobs = self._scout.blobs(numbers)
        parts = [(starts, sizes), *([plan.follow(self._scout, numbers, starts, sizes)] if plan.follow else [])]
        spans = sorted(span for part in parts for span in _joined(blobs, *part))
        frames = {(blobs[rows[0]], frame) for rows, span in spans for frame in range(*span)}
        cost = sum(blob.bytes_in(frame, frame + 1) for blob, frame in frames) / len(places)
        covered = [_Covered([], cost) for _ in places]
        longest = min(_LONGEST_REQUEST_BYTES, self._cache.space.limit // 8)
        for rows, span in spans:
            blob, place = blobs[rows[0]], places[rows[0]]
            for piece in _pieces(span, max(longest // blob.frame_bytes, 1)):
                if plan.is_full:
                    return cost
                for extent in self._cache.cover(blob, [piece], _stamp(plan, place), keep=plan.placed):
                    self._place(plan, place, blob, extent)
                    for row in rows:
                        covered[row].extents.append((blob, extent))
        self._known.update(zip((plan.ranges[place] for place in places), covered, strict=True))
        return cost

    def _place(self, plan: _Plan, place: int, blob: Blob, extent: Extent) -> None:
        if extent in plan.placed:
            return
        size = stored_bytes(blob, extent)
        plan.placed.add(extent)
        plan.taken, plan.largest = plan.taken + disk_cost(size), max(plan.largest, disk_cost(size))
        plan.refused |= not extent.place
        if extent.place and not extent.ready and extent not in self._queued:
            self._queued.add(extent)
            # The hints of a mixture's sources come together and span the same steps, so they take turns by share.
            downloads.add(partial(self._download, blob, extent), size, plan.stamp / 1e9 + place / len(plan.ranges))

    def _download(self, blob: Blob, extent: Extent) -> None:
        try:
            if not self._stopped:
                with prefetching():
                    self._cache.fill(extent, partial(load, blob, extent.first, extent.stop), blob.frame_bytes, 0)
        finally:
            self._queued.discard(extent)
        if self._cache.space.trouble and self._cache.needed():
            with prefetching():
                self._cache.warn_once()


def _stamp(plan: _Plan, place: int) -> int:
    return plan.stamp - place * _STAMPS_FOR_A_RANGE - len(plan.placed)


def _joined(blobs: Sequence[Blob], starts: Ints, sizes: Ints) -> Iterator[tuple[list[int], FrameRange]]:
    """Spans of frames for these ranges, each with the rows that it serves. Neighbours that touch are joined."""
    rows: list[int] = []
    first = stop = 0
    for row, (blob, start, size) in enumerate(zip(blobs, starts.tolist(), sizes.tolist(), strict=True)):
        if blob.in_place or not 0 <= start < start + size <= blob.size:
            continue
        its_first, its_stop = start // blob.frame_bytes, -(-(start + size) // blob.frame_bytes)
        if rows and (blob is not blobs[rows[0]] or not first <= its_first <= stop):
            yield rows, (first, stop)
            rows = []
        first, stop = (first, max(stop, its_stop)) if rows else (its_first, its_stop)
        rows.append(row)
    if rows:
        yield rows, (first, stop)


def _pieces(span: FrameRange, most: int) -> Iterator[FrameRange]:
    """A long span is cut at multiples of `most`, so that ranks whose spans overlap cut them alike."""
    first, stop = span
    return pairwise([first, *(range(first - first % most + most, stop, most) if stop - first > most else ()), stop])
