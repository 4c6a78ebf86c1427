"""Addresses for frames that can't be read in place: in mapped files of the cache or, failing that, in memory."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from headrace.errors import HeadraceError
from headrace.storage.blobs import Blob
from headrace.storage.cache.cache import HASH_BYTES, Cache, Extent, FrameRange, stored_bytes
from headrace.storage.cache.space import disk_cost
from headrace.storage.hints import ReadHints
from headrace.storage.store import DamagedFileError
from headrace.system.gather import HeldBytes, MappedFile, Region, UnreadableRangeError, each_range, gather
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
class _LoadedFrames:
    """Consecutive frames in one region."""

    number: int
    first: int
    stop: int
    region: Region
    extent: Extent | None = None
    """The file that is mapped. None for bytes in memory, which were verified as they came."""


class CachedFrames:
    def __init__(self, cache: Cache, blobs: Mapping[int, Blob]) -> None:
        self._cache, self._blobs = cache, blobs
        self._piece_of: dict[Frame, _LoadedFrames] = {}
        self._pieces: set[_LoadedFrames] = set()
        self._held_bytes = self._held_count = 0

    def __len__(self) -> int:
        return len(self._pieces) - self._held_count

    @property
    def holds_too_much(self) -> bool:
        return self._held_bytes > _MAX_HELD_BYTES and self._held_count > _FEWEST_HELD_PIECES

    def addresses(self, frames: list[Frame], hints: ReadHints, *, in_memory: bool) -> list[int]:
        """Where each of these sorted frames is, verified. Raises `UnreadableRangeError` if the cache has lost one."""
        self._bring([frame for frame in frames if frame not in self._piece_of], hints, in_memory)
        pieces = [self._piece_of[frame] for frame in frames]
        addresses = [
            piece.region.address + (frame - piece.first) * self._blobs[number].frame_bytes
            for piece, (number, frame) in zip(pieces, frames, strict=True)
        ]
        rows = zip(pieces, frames, addresses, strict=True)
        if mapped := [(piece, frame, address) for piece, (_, frame), address in rows if piece.extent]:
            self._verify(mapped)
        return addresses

    def drop(self, frames: Iterable[Frame], *, only_lost: bool) -> Iterator[tuple[int, int, int]]:
        """Unmap the files that hold these frames. Yields the blob and the span of each: their addresses are void."""
        for piece in {self._piece_of[frame] for frame in frames if frame in self._piece_of}:
            if piece.extent and not (only_lost and _is_readable(piece.region)):
                self._pieces.remove(piece)
                for frame in range(piece.first, piece.stop):
                    if self._piece_of.get((piece.number, frame)) is piece:
                        del self._piece_of[piece.number, frame]
                yield piece.number, piece.first, piece.stop

    def trim(self) -> None:
        for piece in self._pieces:
            piece.region.trim()

    def _verify(self, mapped: list[tuple[_LoadedFrames, int, int]]) -> None:
        """Files are not synced, so after a power cut one can have its name and not its bytes."""
        hashes_at = [each.region.address + each.region.size - HASH_BYTES * (each.stop - at) for each, at, _ in mapped]
        hashes = gather(np.array(hashes_at), np.full(len(mapped), HASH_BYTES)).view(">u8").tolist()
        sizes = [self._blobs[piece.number].bytes_in(frame, frame + 1) for piece, frame, _ in mapped]
        contents = each_range([address for _, _, address in mapped], sizes)
        damaged = {
            piece.extent
            for (piece, _, _), expected, content in zip(mapped, hashes, contents, strict=True)
            if piece.extent and xxhash.xxh3_64_intdigest(content.data) != expected
        }
        for extent in damaged:
            self._cache.discard(extent)
        if damaged:
            raise UnreadableRangeError(0)

    def _bring(self, frames: list[Frame], hints: ReadHints, in_memory: bool) -> None:
        by_blob: dict[int, list[int]] = {}
        for number, frame in frames:
            by_blob.setdefault(number, []).append(frame)
        stamp = time.time_ns()
        # A small cache has no room for guesses.
        group_bytes = min(hints.read_around, self._cache.space.limit // _GROUPS_IN_A_CACHE) if frames else 0
        pieces: list[_LoadedFrames] = []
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
            self._pieces.add(piece)
            for frame in range(piece.first, piece.stop):
                self._piece_of.setdefault((piece.number, frame), piece)
            if not piece.extent:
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

    def _find(self, number: int, spans: list[FrameRange], stamp: int) -> list[tuple[Extent, _LoadedFrames | None]]:
        """Extents for these spans, mapped if they are whole. One that was listed may be gone, so look twice."""
        for _ in range(2):
            extents = self._cache.cover(self._blobs[number], spans, stamp)
            found = [(extent, self._map(number, extent) if extent.ready else None) for extent in extents]
            if all(piece or not extent.ready for extent, piece in found):
                break
        return found

    def _fetch(self, number: int, extent: Extent, wanted: list[FrameRange]) -> list[_LoadedFrames]:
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
        if piece := self._map(number, extent):
            return [piece]
        if content is not None:
            return [_LoadedFrames(number, extent.first, extent.stop, HeldBytes(content))]
        return self._hold(number, wanted)

    def _hold(self, number: int, spans: list[FrameRange]) -> list[_LoadedFrames]:
        return [_LoadedFrames(number, *span, HeldBytes(load(self._blobs[number], *span))) for span in spans]

    def _map(self, number: int, extent: Extent) -> _LoadedFrames | None:
        if not self._cache.is_trusted:
            return None
        with suppress(OSError):
            file = MappedFile(extent.path)
            if file.size == stored_bytes(self._blobs[number], extent):
                return _LoadedFrames(number, extent.first, extent.stop, file, extent)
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


def _is_readable(region: Region) -> bool:
    try:
        gather(np.array([region.address + region.size - 1]), np.array([1]))
    except UnreadableRangeError:
        return False
    return True
