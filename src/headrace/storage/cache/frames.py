"""Frames that can't be read in place: in mapped parts of the cache or, failing that, in memory."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from headrace.errors import HeadraceError
from headrace.storage.blobs import Blob
from headrace.storage.cache.cache import HASH_BYTES, Cache, FrameRange, frame_hash, stored_bytes
from headrace.storage.cache.index import Extent
from headrace.storage.cache.ledger import Ledger, disk_cost
from headrace.storage.hints import ReadHints
from headrace.storage.store import DamagedFileError
from headrace.system.gather import HeldBytes, MappedFile, OpenFile, Region
from headrace.system.meter import meter
from headrace.system.threads import in_parallel, requests_in_flight

Frame = tuple[int, int]
"""A blob's number, and the number of a frame in it."""

# After this long, plus a second for each megabyte, a reader stops waiting for another's download and makes its own.
_WAIT_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.01
_MAX_HELD_BYTES = 1 << 29
_GROUPS_IN_A_CACHE = 2048
_FEWEST_HELD_PIECES = 16
# What an urgent read fetches is fetched again for the cache, so it must be little.
_LONGEST_URGENT_BYTES = 1 << 19


@dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive frames of a blob, in one region."""

    number: int
    first: int
    stop: int
    region: Region
    origin: int
    """Where in the region the blob would begin, if all of it were there."""
    extent: Extent | None = None
    """What is mapped of the cache. None for a local file, and for bytes in memory, which were verified as they came."""
    hashes: bytes = b""


class CachedFrames:
    def __init__(self, cache: Cache, blobs: Mapping[int, Blob]) -> None:
        self._cache, self._blobs = cache, blobs
        self.piece_of: dict[Frame, Piece] = {}
        self._cells: dict[Piece, slice] = {}
        """Of each piece that is in the cache."""
        self._damaged: set[Piece] = set()
        self._seen: Ledger | None = None
        self._held_bytes = self._held_count = 0

    def __len__(self) -> int:
        return len(self._cells)

    @property
    def holds_too_much(self) -> bool:
        return self._held_bytes > _MAX_HELD_BYTES and self._held_count > _FEWEST_HELD_PIECES

    def end_of(self, piece: Piece, first: int, stop: int) -> int:
        """The first of these frames that is read from another piece. Pieces can overlap."""
        return next((frame for frame in range(first, stop) if self.piece_of[piece.number, frame] is not piece), stop)

    def check(self, piece: Piece, frame: int, content: bytes | memoryview) -> None:
        """The cache is not synced, so after a power cut it can hold anything. `drop_lost` tells of a mismatch."""
        assert piece.extent
        if not piece.hashes.startswith(frame_hash(piece.extent, frame, content), HASH_BYTES * (frame - piece.first)):
            self._damaged.add(piece)

    def drop_lost(self) -> list[Piece]:
        """Call this after copying. What it returns is damaged or evicted, and anything copied from that is void."""
        if not self._cells:
            return []
        lost, self._damaged = self._damaged, set()
        for piece in lost:
            assert piece.extent
            self._cache.discard(piece.extent)
        seen, ledger = self._seen, self._cache.space.look()
        if not (seen and ledger and seen.identity == ledger.identity):
            lost.update(piece for piece in self._cells if not _is_held(ledger, piece))
        elif seen.eviction != ledger.eviction:
            evicted = np.flatnonzero(ledger.evictions > seen.eviction).tolist()
            for piece, cells in self._cells.items():
                is_touched = bisect_left(evicted, cells.start) != bisect_left(evicted, cells.stop)
                if is_touched and not _is_held(ledger, piece):
                    lost.add(piece)
        self._seen = ledger
        return self._drop(lost)

    def drop(self, frames: Iterable[Frame]) -> list[Piece]:
        """Unmap what the cache has of these frames."""
        return self._drop({self.piece_of[frame] for frame in frames if frame in self.piece_of})

    def trim(self) -> None:
        for piece in self._cells:
            piece.region.trim()

    def _drop(self, pieces: set[Piece]) -> list[Piece]:
        dropped = [piece for piece in pieces if self._cells.pop(piece, None)]
        for piece in dropped:
            for frame in range(piece.first, piece.stop):
                if self.piece_of.get((piece.number, frame)) is piece:
                    del self.piece_of[piece.number, frame]
        return dropped

    def bring(self, frames: list[Frame], hints: ReadHints, *, in_memory: bool) -> None:
        """See that `piece_of` has each of these sorted frames."""
        frames = [frame for frame in frames if frame not in self.piece_of]
        if not frames:
            return
        by_blob: dict[int, list[int]] = {}
        for number, frame in frames:
            by_blob.setdefault(number, []).append(frame)
        stamp = time.time_ns()
        # A small cache has no room for guesses.
        group_bytes = min(hints.read_around, self._cache.space.limit // _GROUPS_IN_A_CACHE)
        pieces: list[Piece] = []
        absent, absent_bytes = [], 0
        for number, wanted in by_blob.items():
            blob = self._blobs[number]
            if in_memory or hints.urgent:
                held = wanted if in_memory else self._short_and_missing(blob, wanted)
                absent += [partial(self._hold, number, [span]) for span in _spans(held)]
                absent_bytes += len(held) * blob.frame_bytes
                wanted = sorted({*wanted} - {*held})
            while time.monotonic() < hints.planned_by and not self._cache.is_covered(blob, _spans(wanted)):
                with meter.timing("download"):
                    time.sleep(_POLL_SECONDS)
            for extent, piece in self._find(number, _groups(wanted, blob, group_bytes), stamp):
                if piece:
                    pieces.append(piece)
                elif inside := wanted[bisect_left(wanted, extent.first) : bisect_left(wanted, extent.stop)]:
                    absent.append(partial(self._fetch, number, extent, _spans(inside)))
                    absent_bytes += stored_bytes(blob, extent)
        at_once = requests_in_flight(absent_bytes / max(len(absent), 1))
        meter.count({"cache_hits": len(pieces), "cache_misses": len(absent)})
        with meter.timing("download"):
            pieces += [piece for fetched in in_parallel(lambda fetch: fetch(), absent, at_once) for piece in fetched]
        for piece in pieces:
            for frame in range(piece.first, piece.stop):
                self.piece_of.setdefault((piece.number, frame), piece)
            if piece.extent and piece.extent.place:
                self._cells[piece] = piece.extent.place.cells
            else:
                self._held_bytes, self._held_count = self._held_bytes + piece.region.size, self._held_count + 1
        if any(not piece.extent for piece in pieces):
            sizes = [piece.region.size for piece in pieces]
            if self._cache.space.trouble or sum(map(disk_cost, sizes)) > self._cache.space.limit:
                self._cache.warn_reader(max(sizes))

    def _short_and_missing(self, blob: Blob, frames: list[int]) -> list[int]:
        short = [span for span in _spans(frames) if blob.bytes_in(*span) <= _LONGEST_URGENT_BYTES]
        cached = self._cache.whole(blob, short)
        candidates = (frame for span in short for frame in range(*span))
        return [frame for frame in candidates if not any(each.first <= frame < each.stop for each in cached)]

    def _find(self, number: int, spans: list[FrameRange], stamp: int) -> list[tuple[Extent, Piece | None]]:
        """Extents for these spans, mapped if they are whole. One that was listed may be gone, so look twice."""
        for _ in range(2):
            extents = self._cache.cover(self._blobs[number], spans, stamp)
            found = [(extent, self._map(number, extent) if extent.ready else None) for extent in extents]
            if all(piece or not extent.ready for extent, piece in found):
                break
        return found

    def _fetch(self, number: int, extent: Extent, wanted: list[FrameRange]) -> list[Piece]:
        blob = self._blobs[number]
        timeout = _WAIT_TIMEOUT_SECONDS + stored_bytes(blob, extent) / 1e6
        try:
            content = self._cache.fill(
                extent, partial(load, blob, extent.first, extent.stop), blob.frame_bytes, timeout
            )
        except DamagedFileError:
            if wanted == [(extent.first, extent.stop)]:
                raise
            content = None  # The damage may lie in frames that this read does not need.
        piece = self._map(number, extent)
        if piece and _is_held(self._cache.space.look(), piece):
            return [piece]
        if content is not None:
            return [self._held(number, extent.first, extent.stop, content)]
        return self._hold(number, wanted)

    def _hold(self, number: int, spans: list[FrameRange]) -> list[Piece]:
        return [self._held(number, *span, load(self._blobs[number], *span)) for span in spans]

    def _held(self, number: int, first: int, stop: int, content: bytes) -> Piece:
        return Piece(number, first, stop, HeldBytes(content), -first * self._blobs[number].frame_bytes)

    def _map(self, number: int, extent: Extent) -> Piece | None:
        """None unless it is whole."""
        blob = self._blobs[number]
        with suppress(OSError), OpenFile() as last:
            if extent.place and extent.place.size == stored_bytes(blob, extent):
                file = MappedFile(self._cache.space.data_path, extent.place.offset, extent.place.size)
                size = blob.bytes_in(extent.first, extent.stop)
                hashes = file.read(size, file.size - size, last)
                if hashes.endswith(extent.seal):
                    origin = -extent.first * blob.frame_bytes
                    return Piece(number, extent.first, extent.stop, file, origin, extent, hashes)
            elif extent.place:
                self._cache.discard(extent)
        return None


def load(blob: Blob, first: int, stop: int) -> bytes:
    """These frames. Addresses are worked out from their sizes, so no other size may pass."""
    content = blob.load(first, stop)
    if len(content) != blob.bytes_in(first, stop):
        raise HeadraceError(
            f"{blob.url} is damaged: a part that should have {blob.bytes_in(first, stop):,} bytes has "
            f"{len(content):,}. Restore it from a copy."
        )
    return content


def _spans(frames: list[int]) -> list[FrameRange]:
    """[1, 2, 5] gives [(1, 3), (5, 6)]."""
    spans: list[FrameRange] = []
    for frame in frames:
        spans.append((spans.pop()[0] if spans and spans[-1][1] == frame else frame, frame + 1))
    return spans


def _groups(frames: list[int], blob: Blob, group_bytes: int) -> list[FrameRange]:
    """The spans of the groups that hold these sorted frames."""
    size, count = max(1, group_bytes // blob.frame_bytes), -(-blob.size // blob.frame_bytes)
    groups = _spans(list(dict.fromkeys(frame // size for frame in frames)))
    return [(first * size, min(stop * size, count)) for first, stop in groups]


def _is_held(ledger: Ledger | None, piece: Piece) -> bool:
    return bool(ledger and piece.extent and piece.extent.place and ledger.holds(piece.extent.place))
