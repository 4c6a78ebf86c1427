"""The record of which parts of the cache's data file are in use, and which have been taken back.

The file is divided into *cells*. They grow with the offset, as floating-point numbers do, so a terabyte has 20,000 of
them and a megabyte 256. Evictions are numbered, and the ledger has the number of the last one in each cell. A place is
good for as long as none of its cells has a later number than its own.
"""

import os
import struct
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from headrace.order import Ints

BLOCK_BYTES = 4096

_CELLS_IN_A_DOUBLING = 1024
_DOUBLINGS = 40
_FIELDS = struct.Struct("<9Q")
_HEAD_BYTES = _FIELDS.size + 8


class Allocation(NamedTuple):
    """Room in the data file."""

    identity: int
    eviction: int
    """The last before this room was given out."""
    offset: int
    size: int

    @property
    def cells(self) -> slice:
        return cells_of(self.offset, self.offset + self.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Ledger:
    identity: int
    """Random, and new whenever the cache starts from nothing."""
    inode: int
    boot: int
    """A hash of the boot in which it was written."""
    eviction_at_boot: int = 0
    eviction: int = 0
    size: int = 0
    """Of the data file."""
    free_start: int = 0
    free_stop: int = 0
    """The end of what the last eviction freed. It is given out from `free_start`."""
    evictions: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """By cell, up to the last that has had one."""

    def holds(self, place: Allocation) -> bool:
        if place.identity != self.identity or place.offset + place.size > self.size:
            return False
        return place.eviction >= self.eviction or bool(self.evictions[place.cells].max(initial=0) <= place.eviction)

    def after_evicting(self, cells: slice) -> "Ledger":
        evictions = np.concatenate([self.evictions, np.zeros(max(cells.stop - len(self.evictions), 0), np.int64)])
        evictions[cells] = self.eviction + 1
        return replace(self, eviction=self.eviction + 1, evictions=evictions)

    @property
    def head(self) -> bytes:
        numbers = (self.identity, self.inode, self.boot, self.eviction_at_boot, self.eviction, self.size)
        digest = xxhash.xxh3_64_intdigest(self.evictions.data)
        fields = _FIELDS.pack(*numbers, self.free_start, self.free_stop, digest)
        return fields + xxhash.xxh3_64_digest(fields)


def read_ledger(descriptor: int, known: Ledger | None) -> Ledger | None:
    """None if it is damaged, or is being written. `known` is an earlier one, which saves reading all of it."""
    head = os.pread(descriptor, _HEAD_BYTES, 0)
    if xxhash.xxh3_64_digest(head[: _FIELDS.size]) != head[_FIELDS.size :]:
        return None
    identity, inode, boot, eviction_at_boot, eviction, size, free_start, free_stop, digest = _FIELDS.unpack_from(head)
    if known and (known.identity, known.eviction) == (identity, eviction):
        if (known.size, known.free_start, known.boot) == (size, free_start, boot):
            return known
        evictions = known.evictions
    else:
        table = os.pread(descriptor, cell_edges().nbytes, _HEAD_BYTES)
        if xxhash.xxh3_64_intdigest(table) != digest:
            return None
        evictions = np.frombuffer(table, np.int64)
    return Ledger(
        identity=identity,
        inode=inode,
        boot=boot,
        eviction_at_boot=eviction_at_boot,
        eviction=eviction,
        size=size,
        free_start=free_start,
        free_stop=free_stop,
        evictions=evictions,
    )


def cells_of(start: int, stop: int) -> slice:
    return slice(_cell_at(start), _cell_at(stop - 1) + 1)


def _cell_at(offset: int) -> int:
    block = offset // BLOCK_BYTES
    doublings = max(block.bit_length() - _CELLS_IN_A_DOUBLING.bit_length(), 0)
    return doublings * _CELLS_IN_A_DOUBLING + (block >> doublings)


@cache
def cell_edges() -> Ints:
    """The offset at which each cell starts."""
    cells = np.arange(_DOUBLINGS * _CELLS_IN_A_DOUBLING)
    doublings = np.maximum(cells // _CELLS_IN_A_DOUBLING - 1, 0)
    edges: Ints = ((cells - doublings * _CELLS_IN_A_DOUBLING) << doublings) * BLOCK_BYTES
    return edges


def disk_cost(size: int) -> int:
    """Places are whole blocks, so that writing one never makes the system read what was there."""
    return size + -size % BLOCK_BYTES
