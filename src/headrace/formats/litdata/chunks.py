"""The layouts of a chunk. Only its own bytes tell which it has, and one dataset can mix them.

plain    | u32 n | u32 offsets from the file's start | items |
whole    one zstd frame around a plain chunk
framed   | magic, head | u32 offsets into the unpacked items | frame table | zstd frames |
Arrow    a plain chunk of empty items | Arrow IPC | u32 its size | magic |
"""

import io
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import zstandard

from headrace.errors import HeadraceError
from headrace.formats.common.decompression import ZSTD_MAGIC, unpack, unpacking
from headrace.formats.common.faults import MAX_UNPACKED_BYTES, damaged, parsing, too_large
from headrace.formats.common.files import Derived, File, Stored, Window
from headrace.formats.parquet.arrow import require_pyarrow
from headrace.formats.parquet.rows import PackedRows, pack_as_python
from headrace.order import Ints
from headrace.storage.blobs import Blob
from headrace.storage.cache.cache import Cache
from headrace.storage.store import Store

ARROW_BATCH_ROWS = 256

_FRAMED_MAGIC, _FRAMED_VERSION = b"LDFZ01\0\0", 1
_FRAMED_HEAD = struct.Struct("<8sHHIII")
_FRAME = np.dtype([("first", "<u4"), ("count", "<u4"), ("at", "<u8"), ("packed", "<u4"), ("size", "<u4")])
_ARROW_MAGIC = b"LDARW01\0"
_ARROW_TAIL = struct.Struct("<I8s")
# Holds zstd's first block, whatever its size.
_PEEK_BYTES = 129 << 10


@dataclass(frozen=True)
class Listed:
    """What the index says of a chunk."""

    name: str
    count: int
    tokens: int | None
    """Given where the items are bare arrays."""


class LitDataChunk(Blob):
    """A plain chunk's bytes, however they are stored. An Arrow chunk has no items there: see `open_rows`."""

    def __init__(self, file: File, listed: Listed, content: Blob, *, is_arrow: bool = False) -> None:
        self.file, self.listed, self.is_arrow, self._content = file, listed, is_arrow, content
        self.url, self.key, self.size = content.url, content.key, content.size
        self.frame_bytes, self.in_place = content.frame_bytes, content.in_place

    def load(self, first: int, stop: int) -> bytes:
        return self._content.load(first, stop)

    def bytes_in(self, first: int, stop: int) -> int:
        return self._content.bytes_in(first, stop)

    @property
    def is_framed(self) -> bool:
        return isinstance(self._content, _Framed)

    @property
    def is_whole(self) -> bool:
        return isinstance(self._content, Derived)

    def framed_spans(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The start and stop of these items."""
        assert isinstance(self._content, _Framed)
        return self._content.spans(numbers)

    def open_rows(self, first: int, stop: int) -> PackedRows:
        produce = partial(pack_as_python, self.url, partial(self._table, first, stop))
        return PackedRows(self.file, f"arrow rows {first}-{stop} of {self.listed.count}", produce)

    def _table(self, first: int, stop: int) -> Any:
        arrow, count = require_pyarrow(self.url), self.listed.count
        read: Callable[[int, int], bytes] = self.file.read
        if self.is_whole:
            read = partial(_slice, self.file.derive("unpacked", partial(self.load, 0, 1)))
        end = self.size - _ARROW_TAIL.size
        size, magic = _ARROW_TAIL.unpack(read(max(end, 0), self.size).rjust(_ARROW_TAIL.size))
        if magic != _ARROW_MAGIC or size > end:
            raise damaged(self.url, "it is truncated, or its items are empty and no Arrow table follows them")
        window = Window(read, end - size, end)
        options = arrow.ipc.IpcReadOptions(use_threads=False)
        if read(end - size, end - size + 6) != b"ARROW1":
            window.ahead = size
            return _checked(self.url, arrow.ipc.open_stream(window, options=options).read_all(), count)[first:stop]
        source = arrow.ipc.open_file(window, options=options)
        window.ahead = size * (stop - first) // count
        if source.num_record_batches == -(-count // ARROW_BATCH_ROWS):
            numbers = range(first // ARROW_BATCH_ROWS, -(-stop // ARROW_BATCH_ROWS))
            batches = [source.get_batch(number) for number in numbers]
            if [len(each) for each in batches] == [
                min(count - n * ARROW_BATCH_ROWS, ARROW_BATCH_ROWS) for n in numbers
            ]:
                return _checked(self.url, arrow.Table.from_batches(batches), stop - first)
        return _checked(self.url, source.read_all(), count)[first:stop]


class _Framed(Blob):
    """The zstd frames, unpacked, each padded to the size of the largest so that it is a frame of the cache too."""

    def __init__(self, file: File, count: int, head: bytes) -> None:
        with parsing(file.url, "its table of frames"):
            _, version, _, items, _, frames = _FRAMED_HEAD.unpack_from(head)
            if version != _FRAMED_VERSION:
                raise HeadraceError(
                    f"{file.url} has frames of version {version}, which headrace does not know. Upgrade headrace."
                )
            _check_count(file, items, count)
            frames_at = 4 * (count + 1)
            tables = file.small_part(_FRAMED_HEAD.size, _FRAMED_HEAD.size + frames_at + _FRAME.itemsize * frames)
            self._offsets = np.frombuffer(tables, "<u4", count + 1)
            table = np.frombuffer(tables, _FRAME, frames, frames_at)
            firsts, counts, self._at, self._packed, self._sizes = (
                table[n].astype(np.int64) for n in _FRAME.names or ()
            )
            self._firsts = np.append(firsts, count)
            self._bases = self._offsets[self._firsts].astype(np.int64)
            if (
                self._firsts[0]
                or (np.diff(self._firsts) != counts).any()
                or (np.diff(self._bases) != self._sizes).any()
                or (self._offsets[1:] < self._offsets[:-1]).any()
            ):
                raise ValueError("the frames and the offsets disagree")
            self.frame_bytes = max(int(self._sizes.max()), 1)
        if self.frame_bytes > MAX_UNPACKED_BYTES:
            raise too_large(file.url)
        self._file, self.url, self.key = file, file.url, file.key("frames")
        self.size = self.frame_bytes * (frames - 1) + int(self._sizes[-1])

    def spans(self, numbers: Ints) -> tuple[Ints, Ints]:
        frames = self._firsts.searchsorted(numbers, "right") - 1
        shifts = frames * self.frame_bytes - self._bases[frames]
        return self._offsets[numbers] + shifts, self._offsets[numbers + 1] + shifts

    def load(self, first: int, stop: int) -> bytes:
        starts, sizes = self._at[first:stop], self._packed[first:stop]
        window = self._file.read(base := int(starts.min()), int((starts + sizes).max()))
        frames = []
        for frame, start, size in zip(range(first, stop), (starts - base).tolist(), sizes.tolist(), strict=True):
            content = unpack(self.url, "zstd", window[start : start + size], int(self._sizes[frame]))
            frames.append(content.ljust(self.bytes_in(frame, frame + 1), b"\0"))
        return b"".join(frames)


def open_chunk(store: Store, cache: Cache, listed: Listed, itemsize: int, *, is_bare: bool) -> LitDataChunk:
    """`itemsize` is that of a token, where the items are bare."""
    # LitData's loader unpacks a local chunk beside itself, and may delete the original.
    unpacked_name = listed.name.rpartition(".zstd")[0] + ".bin" if ".zstd" in listed.name else listed.name
    file = File.listed_in_index(store, cache, *dict.fromkeys([listed.name, unpacked_name]))
    head = file.head(_FRAMED_HEAD.size)
    if head.startswith(_FRAMED_MAGIC):
        return LitDataChunk(file, listed, _Framed(file, listed.count, head))
    content: Blob = Stored(file)
    if head.startswith(ZSTD_MAGIC):
        with unpacking(file.url, "zstd", io.BytesIO(file.head(_PEEK_BYTES)), whole=False) as stream:
            size, head = zstandard.frame_content_size(head), stream.read(len(head))
        if size < 0:
            size = int(file.derive("unpacked size", lambda: b"%d" % len(unpack(file.url, "zstd", file.read()))))
        if size > MAX_UNPACKED_BYTES:
            raise too_large(file.url)
        content = Derived(file, "unpacked", size, lambda: unpack(file.url, "zstd", file.read(), size))
    items_at = 4 * (listed.count + 2)
    if content.size < items_at + (listed.tokens or 0) * itemsize or len(head) < min(items_at, 12):
        raise damaged(file.url, "it is truncated: it is too short for what the index says that it holds")
    count, first, second = struct.unpack_from("<III", head.ljust(12, b"\0"))
    _check_count(file, count, listed.count)
    return LitDataChunk(file, listed, content, is_arrow=first == second and not is_bare)


def _check_count(file: File, found: int, listed: int) -> None:
    if found != listed:
        raise damaged(file.url, f"it has {found:,} samples, and the index says {listed:,}")


def _checked(url: str, table: Any, rows: int) -> Any:
    table.validate(full=True)  # pyarrow trusts the offsets in what it is given.
    if table.num_rows != rows:
        raise damaged(url, "its Arrow table does not have as many rows as the index says")
    return table


def _slice(content: bytes, start: int, stop: int) -> bytes:
    return content[start:stop]
