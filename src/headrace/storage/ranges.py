"""Verified byte ranges of many files, a batch at a time."""

import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from headrace.errors import HeadraceError
from headrace.order import Ints
from headrace.storage.blobs import Blob
from headrace.storage.cache.cache import Cache
from headrace.storage.cache.frames import CachedFrames, Frame, Piece
from headrace.storage.cache.prefetching import Follow, RangePrefetcher
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.stores.local import explained
from headrace.system.gather import Bytes, MappedFile, OpenFile, UnreadableRangeError, gather
from headrace.system.meter import meter
from headrace.system.runtime import runtime
from headrace.system.threads import in_parallel

# Past any of these, a reader forgets everything and starts again. Each is well above a shuffle's working set, so that
# costs little, and needs no bookkeeping per sample.
_MAX_MAPPED_FILES = 4096
_MAX_FRAME_SLOTS = 1 << 23
# Linux allows a process 65,530 mappings, which the sources of a mixture must share.
_MAX_MAPPED_FILES_OF_ALL_READERS = 40_000

_TRIM_AFTER_BYTES = 1 << 30
_FEWEST_JOINED_RANGES = 64

AnyBlob = TypeVar("AnyBlob", bound=Blob)
T = TypeVar("T")


class _Cuts(NamedTuple):
    """Ranges that each lie in one frame."""

    blobs: Ints
    frames: Ints
    slots: Ints
    within: Ints
    sizes: Ints


class RangeReader(Generic[AnyBlob]):
    """Reads ranges of `count` blobs, which it opens when they are first needed, several at a time.

    It keeps the address of every frame that it has verified, in one array, so that finding a batch's bytes takes a
    few array operations however many samples and files there are.
    """

    _prefetcher: RangePrefetcher | None

    def __init__(self, count: int, open_blob: Callable[[int], AnyBlob], cache: Cache) -> None:
        self._count, self._open_blob, self._cache = count, open_blob, cache
        self._start_afresh()
        # Another thread of the parent may have held the lock, with the tables half written.
        runtime.after_fork(self._start_afresh)
        _readers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._count, self._open_blob, self._cache)

    def blob(self, number: int) -> AnyBlob:
        with self._lock:
            if number not in self._blobs:
                self._open([number])
            return self._blobs[number]

    def blobs(self, numbers: Ints) -> list[AnyBlob]:
        with self._lock:
            self._stay_small()
            self._open([number for number in dict.fromkeys(numbers.tolist()) if number not in self._blobs])
            return [self._blobs[number] for number in numbers.tolist()]

    def read(self, blobs: Ints, starts: Ints, sizes: Ints, hints: ReadHints = NO_HINTS) -> Bytes:
        """The ranges, end to end. The result is overwritten by this thread's next read: copy what must last."""
        if len(blobs) > _FEWEST_JOINED_RANGES and (starts[:2] + sizes[:2] == starts[1:3]).any():
            blobs, starts, sizes = _joined(blobs, starts, sizes)
        with self._lock:
            content = self._read(blobs, starts, sizes, hints, self._gather)
            self._read_since_trim += len(content)
            return content

    def read_each(self, blobs: Ints, starts: Ints, sizes: Ints, hints: ReadHints = NO_HINTS) -> list[bytes]:
        """Each range on its own. That takes a system call for each and saves a copy, so it is for large ones."""
        with self._lock:
            return self._read(blobs, starts, sizes, hints, partial(self._copy_each, blobs, starts, starts + sizes))

    def fetch(self, blobs: Ints, starts: Ints, sizes: Ints, hints: ReadHints = NO_HINTS) -> None:
        """Download these ranges now, so that reading them in several parts takes no more requests."""
        with self._lock:
            if not all(blob.in_place for blob in self.blobs(blobs)):
                self._bring(self._cut(blobs, starts, sizes), hints, in_memory=False)

    def expect(self, blobs: Ints, starts: Ints, sizes: Ints, follow: Follow | None = None) -> None:
        """These ranges will be read soon, the first one first. Fetch them in the background.

        With `follow`, they hold offsets, and what those point to is fetched too.
        """
        if not len(blobs):
            return
        if self._prefetcher is None:
            self._prefetcher = RangePrefetcher(RangeReader(self._count, self._open_blob, self._cache), self._cache)
            weakref.finalize(self, self._prefetcher.stop)
        self._prefetcher.expect(blobs, starts, sizes, follow)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._prefetcher = None
        self._opens_slowly = False
        self._forget()

    def _forget(self) -> None:
        self._blobs: dict[int, AnyBlob] = {}
        self._first_slots, self._sizes, self._frame_bytes = np.zeros((3, self._count), np.int64)
        self._addresses: Ints = np.zeros(0, np.int64)
        self._files: dict[int, Piece] = {}
        self._mark_addresses, self._marks = np.zeros(self._count, np.int64), np.zeros(self._count, np.uint8)
        self._cached = CachedFrames(self._cache, self._blobs)
        self._used_slots: int = 0
        self._read_since_trim: int = 0
        self._has_grown = False

    def _stay_small(self) -> None:
        if self._has_grown:
            self._has_grown = False
            mapped, all_mapped = len(self._files) + len(self._cached), len(MappedFile.alive)
            if (
                mapped > _MAX_MAPPED_FILES
                or mapped * len(_readers) >= all_mapped > _MAX_MAPPED_FILES_OF_ALL_READERS
                or self._used_slots > _MAX_FRAME_SLOTS
                or self._cached.holds_too_much
            ):
                self._forget()
        if self._read_since_trim > _TRIM_AFTER_BYTES:
            self._read_since_trim = 0
            self._cached.trim()
            for file in self._files.values():
                file.region.trim()

    def _check_bounds(self, blobs: Ints, starts: Ints, sizes: Ints) -> None:
        outside = (starts | sizes | starts + sizes | self._sizes[blobs] - starts - sizes) < 0
        if outside.any():
            url = self._blobs[int(blobs[outside][0])].url
            raise HeadraceError(f"{url} is damaged: it places a sample outside itself. Restore it from a copy.")

    def _open(self, numbers: list[int]) -> None:
        # Threads would only slow the opening of local files.
        while numbers and not self._opens_slowly:
            self._add(numbers[-1], self._open_blob(numbers[-1]))
            self._opens_slowly = self._blobs[numbers.pop()].in_place is None
        with meter.timing("download"):
            opened = in_parallel(self._open_blob, numbers)
        for number, blob in zip(numbers, opened, strict=True):
            self._add(number, blob)

    def _add(self, number: int, blob: AnyBlob) -> None:
        self._blobs[number], self._has_grown = blob, True
        frames = -(-blob.size // blob.frame_bytes)
        first, self._used_slots = self._used_slots, self._used_slots + frames + 1
        if self._used_slots > len(self._addresses):
            self._addresses = np.concatenate([self._addresses, np.zeros(self._used_slots, np.int64)])
        # An empty range at the blob's very end falls in this extra slot. Nothing is ever copied from it.
        self._addresses[first + frames] = 1
        self._first_slots[number], self._sizes[number], self._frame_bytes[number] = first, blob.size, blob.frame_bytes

    def _cut(self, blobs: Ints, starts: Ints, sizes: Ints) -> _Cuts:
        frame_bytes = self._frame_bytes[blobs]
        if not frame_bytes.all():
            self._open(list(set(blobs[frame_bytes == 0].tolist())))
            frame_bytes = self._frame_bytes[blobs]
        self._check_bounds(blobs, starts, sizes)
        frames, within = np.divmod(starts, frame_bytes)
        if (within + sizes > frame_bytes).any():
            blobs, frames, within, sizes = _cut_at_frame_edges(blobs, frames, within, sizes, frame_bytes)
        return _Cuts(blobs, frames, self._first_slots[blobs] + frames, within, sizes)

    def _bring(self, cuts: _Cuts, hints: ReadHints, *, in_memory: bool) -> list[Frame]:
        """See that each frame has a piece. Returns those that are not yet verified."""
        if (addresses := self._addresses[cuts.slots]).all():
            return []
        self._has_grown, unverified = True, _distinct(cuts.blobs[addresses == 0], cuts.frames[addresses == 0])
        cached = [frame for frame in unverified if not self._blobs[frame[0]].in_place]
        self._cached.bring(cached, hints, in_memory=in_memory)
        return unverified

    def _read(
        self, blobs: Ints, starts: Ints, sizes: Ints, hints: ReadHints, copy: Callable[[list[Frame], _Cuts], T]
    ) -> T:
        """Fetch again what the cache evicts meanwhile. If it evicts that too, go round it."""
        self._stay_small()
        cuts, culprit = self._cut(blobs, starts, sizes), 0
        for tries_left in (2, 1, 0):
            try:
                content = copy(self._bring(cuts, hints, in_memory=not tries_left), cuts)
                if not self._void(self._cached.drop_lost()) or self._addresses[cuts.slots].all():
                    return content
            except UnreadableRangeError as error:
                culprit = error.number
                self._void(self._cached.drop(_distinct(cuts.blobs, cuts.frames)))
            if tries_left == 1:
                self._void(self._cached.drop(_distinct(cuts.blobs, cuts.frames)))
        raise self._unreadable(int(cuts.blobs[culprit]))

    def _void(self, pieces: list[Piece]) -> bool:
        for piece in pieces:
            slot = self._first_slots[piece.number]
            self._addresses[slot + piece.first : slot + piece.stop] = 0
        return bool(pieces)

    def _piece(self, number: int, frame: int) -> Piece:
        if in_place := self._blobs[number].in_place:
            return self._files.get(number) or self._map(number, *in_place)
        return self._cached.piece_of[number, frame]

    def _copy(self, piece: Piece, start: int, size: int, last: OpenFile) -> bytes:
        content = piece.region.read(piece.origin + start, size, last)
        if len(content) < size:
            raise UnreadableRangeError(0) if piece.extent else self._unreadable(piece.number)
        return content

    def _verify(self, piece: Piece, frame: int, last: OpenFile, copy: bytes = b"", copy_start: int = 0) -> None:
        """Note a frame's address, once it is checked. `copy` is a part of the blob that may have all of the frame."""
        blob = self._blobs[piece.number]
        start = frame * blob.frame_bytes
        if piece.extent or (blob.in_place and blob.has_checksums):
            size, at = min(blob.frame_bytes, blob.size - start), start - copy_start
            is_copied = 0 <= at <= len(copy) - size
            content = memoryview(copy)[at : at + size] if is_copied else self._copy(piece, start, size, last)
            if piece.extent:
                self._cached.check(piece, frame, content)
            else:
                blob.check(frame, content)
        self._addresses[self._first_slots.item(piece.number) + frame] = piece.region.address + piece.origin + start

    def _copy_each(self, blobs: Ints, starts: Ints, stops: Ints, unverified: list[Frame], _: _Cuts) -> list[bytes]:
        copies, waiting, rows = [b""] * len(blobs), set(unverified), blobs.argsort(kind="stable")
        with OpenFile() as last:
            for row, number, start, stop in np.stack([rows, blobs[rows], starts[rows], stops[rows]], axis=1).tolist():
                frame_bytes, parts = self._blobs[number].frame_bytes, []
                while start < stop:
                    first = start // frame_bytes
                    piece, end = self._piece(number, first), stop
                    if number not in self._files:
                        end = min(stop, self._cached.end_of(piece, first, -(-stop // frame_bytes)) * frame_bytes)
                    parts.append(self._copy(piece, start, end - start, last))
                    for frame in range(first, -(-end // frame_bytes)) if waiting else ():
                        if (number, frame) in waiting:
                            waiting.remove((number, frame))
                            self._verify(piece, frame, last, parts[-1], start)
                    start = end
                copies[row] = b"".join(parts)
            for number, frame in waiting:  # Those of empty ranges.
                self._verify(self._piece(number, frame), frame, last)
        return copies

    def _map(self, number: int, path: Path, offset: int) -> Piece:
        with explained("read", path):
            file = MappedFile(path)
        if file.size < (needed := offset + self._blobs[number].size):
            raise HeadraceError(
                f"{path} is truncated: it has {file.size:,} bytes, not {needed:,}. Restore it from a copy."
            )
        last_page = (file.size - 1) // mmap.PAGESIZE * mmap.PAGESIZE
        try:
            tail = gather(np.array([file.address + last_page]), np.array([file.size - last_page])).tobytes()
        except UnreadableRangeError:
            raise self._unreadable(number) from None
        place = max(len(tail.rstrip(b"\0")) - 1, 0)
        self._mark_addresses[number], self._marks[number] = file.address + last_page + place, tail[place]
        blob = self._blobs[number]
        self._files[number] = Piece(number, 0, -(-blob.size // blob.frame_bytes), file, offset)
        return self._files[number]

    def _gather(self, unverified: list[Frame], cuts: _Cuts) -> Bytes:
        """A mapped file that is cut short reads as zeros to the end of that page, with no error.

        So each local file has a mark, the last byte of its last page that is not zero, which is read after the ranges.
        """
        if unverified:
            with OpenFile() as last:
                pieces = [self._piece(*each) for each in unverified]
                self._touch(pieces, unverified)
                for piece, (_, frame) in zip(pieces, unverified, strict=True):
                    self._verify(piece, frame, last)
        blobs, addresses, sizes = cuts.blobs, self._addresses[cuts.slots] + cuts.within, cuts.sizes
        if not self._files:
            return gather(addresses, sizes)
        touched = np.zeros(self._count, bool)
        touched[blobs] = True
        (marked,) = touched.nonzero()
        marked = marked[self._mark_addresses[marked].nonzero()]
        try:
            content = gather(
                np.concatenate([addresses, self._mark_addresses[marked]]), np.concatenate([sizes, np.ones_like(marked)])
            )
        except UnreadableRangeError as error:
            if error.number < len(sizes):
                raise
            raise self._unreadable(int(marked[error.number - len(sizes)])) from None
        end = len(content) - len(marked)
        if content[end:].tobytes() != self._marks[marked].tobytes():
            raise self._unreadable(int(marked[content[end:] != self._marks[marked]][0]))
        return content[:end]

    def _touch(self, pieces: list[Piece], frames: list[Frame]) -> None:
        """Read a byte of each through its mapping. From a cold disk, the kernel then reads ahead in large pieces."""
        starts = [frame * self._blobs[number].frame_bytes for number, frame in frames]
        addresses = np.array([piece.region.address + piece.origin for piece in pieces]) + starts
        with suppress(UnreadableRangeError):  # Verifying will say which.
            gather(addresses, np.ones_like(addresses))

    def _unreadable(self, number: int) -> HeadraceError:
        url = self._blobs[number].url
        self._forget()
        return HeadraceError(
            f"{url} can no longer be read: it was truncated, or its disk failed. Restore it from a copy."
        )


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """Number the pieces of items that have `counts` pieces: [2, 1] gives items [0, 0, 1] and pieces [0, 1, 0]."""
    items = np.arange(len(counts)).repeat(counts)
    return items, np.arange(len(items)) - (counts.cumsum() - counts)[items]


def _joined(blobs: Ints, starts: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints]:
    """Ranges that follow each other become one. A negative size stays, to be refused."""
    stops = starts + sizes
    if sizes.min() < 0:
        return blobs, starts, sizes
    lasts = np.flatnonzero(np.append((stops[:-1] != starts[1:]) | (blobs[:-1] != blobs[1:]), True))
    firsts = np.append(0, lasts[:-1] + 1)
    return blobs[firsts], starts[firsts], stops[lasts] - starts[firsts]


def _distinct(blobs: Ints, frames: Ints) -> list[Frame]:
    return sorted(set(zip(blobs.tolist(), frames.tolist(), strict=True)))


def _cut_at_frame_edges(
    blobs: Ints, frames: Ints, within: Ints, sizes: Ints, frame_bytes: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    stops = within + sizes
    ranges, pieces = spread((stops - 1) // frame_bytes + 1)
    frame_bytes = frame_bytes[ranges]
    passed = pieces * frame_bytes
    starts = np.maximum(within[ranges] - passed, 0)
    return blobs[ranges], frames[ranges] + pieces, starts, np.minimum(stops[ranges] - passed, frame_bytes) - starts


_readers: "weakref.WeakSet[RangeReader[Any]]" = weakref.WeakSet()
