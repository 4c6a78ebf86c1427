"""Where the cache keeps what: a hash table whose buckets are small files of records.

Readers take no lock. A record that is damaged or half written fails its checksum, and is passed over. Eviction never
touches the index: a record whose place is no longer good is passed over too, until a new one is written over it.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import xxhash

from headrace.storage.cache.ledger import Allocation, Ledger, cell_edges
from headrace.storage.cache.space import Space

SEAL_BYTES = 8

_BUCKETS = 1024
_FIELDS = struct.Struct("<16s5q")
_RECORD_BYTES = _FIELDS.size + SEAL_BYTES
_EVICTION, _OFFSET = 4, 5
"""Where these are in a record, counted in 8 bytes."""


@dataclass(frozen=True)
class Extent:
    """Consecutive frames of a blob."""

    name: bytes
    """A hash of the blob's key, and of which part of a large blob this is in."""
    first: int
    stop: int
    place: Allocation | None = None
    """None if there was no room for it."""
    ready: bool = field(default=False, compare=False)
    """Whether it was whole when it was found."""

    @property
    def record(self) -> bytes:
        assert self.place
        fields = _FIELDS.pack(self.name, self.first, self.stop, *self.place[1:])
        return fields + xxhash.xxh3_64_digest(fields, self.place.identity)

    @property
    def seal(self) -> bytes:
        """The last bytes of its place, once that is whole."""
        return self.record[-SEAL_BYTES:]


class ExtentIndex:
    def __init__(self, space: Space) -> None:
        self._space = space

    def find(self, ledger: Ledger, name: bytes, first: int, stop: int) -> list[Extent]:
        """The extents of this name that have a place and some of these frames, in order."""
        records, found = self._read(_bucket(name)), []
        at = records.find(name)
        while at >= 0 and at + _RECORD_BYTES <= len(records):
            _, its_first, its_stop, *_ = _FIELDS.unpack_from(records, at)
            if its_first < stop and first < its_stop and (extent := _parsed(ledger, records, at)):
                found.append(extent)
            at = records.find(name, at + _RECORD_BYTES)
        return sorted(found, key=lambda extent: extent.first)

    def all(self, ledger: Ledger) -> Iterator[Extent]:
        for bucket in range(_BUCKETS):
            records = self._read(bucket)
            starts = range(0, len(records) - _RECORD_BYTES + 1, _RECORD_BYTES)
            yield from filter(None, (_parsed(ledger, records, at) for at in starts))

    def add(self, extent: Extent) -> None:
        """It needs the lock, as `remove` does."""
        ledger, records = self._space.ledger, self._read(_bucket(extent.name))
        slot = count = len(records) // _RECORD_BYTES
        if count and len(ledger.evictions):
            table = np.frombuffer(records, "<i8", count * _RECORD_BYTES // 8).reshape(count, -1)
            cells = cell_edges().searchsorted(table[:, _OFFSET], "right") - 1
            is_void = np.append(ledger.evictions, 0).take(cells, mode="clip") > table[:, _EVICTION]
            slot = int(np.append(is_void, True).argmax())
        self._write(_bucket(extent.name), slot * _RECORD_BYTES, extent.record)

    def remove(self, extent: Extent) -> None:
        at = self._read(_bucket(extent.name)).find(extent.record)
        if at >= 0:
            self._write(_bucket(extent.name), at, bytes(len(extent.name)))

    def _read(self, bucket: int) -> bytes:
        with suppress(OSError), self._space.opened(f"index/{bucket:03x}", os.O_RDONLY) as descriptor:
            return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        return b""

    def _write(self, bucket: int, at: int, content: bytes) -> None:
        with self._space.opened(f"index/{bucket:03x}", os.O_WRONLY | os.O_CREAT) as descriptor:
            os.pwrite(descriptor, content, at)


def _bucket(name: bytes) -> int:
    return int.from_bytes(name[:4], "little") % _BUCKETS


def _parsed(ledger: Ledger, records: bytes, at: int) -> Extent | None:
    name, first, stop, *numbers = _FIELDS.unpack_from(records, at)
    place = Allocation(ledger.identity, *numbers)
    extent = Extent(name, first, stop, place)
    return extent if records.startswith(extent.record, at) and ledger.holds(place) else None
