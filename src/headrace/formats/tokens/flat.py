"""Files that are one array: llm.c's and nanoGPT's tokens, and .npy."""

import ast
import copy
import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import HeadraceError, brief, log
from headrace.formats.common.base import ForeignReader, edges_of, pieces_of
from headrace.formats.common.faults import checked_count, damaged, parsing
from headrace.formats.common.files import File, scan, stored_file
from headrace.formats.reader import Columns, Reader, Segment
from headrace.formats.tokens.blocks import Blocks, Streams, one_dtype
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader

_NPY_MAGIC = b"\x93NUMPY"
_LLMC_HEAD_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_HEAD_BYTES = 4096
_PIECE_TOKENS = 1 << 18
# Vocabularies stay below 2 ** 19, so the upper half of a 32-bit token is below this.
_UPPER_HALF_LIMIT = 8


class _Array(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int
    is_assumed: bool = False


class FlatReader(ForeignReader):
    """The samples of an array of several dimensions are its rows. One of a single dimension is read only as blocks."""

    def __init__(self, url: str, files: Sequence[File], dtype: str | None) -> None:
        arrays = dict(
            zip([file.name for file in files], scan(files, partial(_array_in, dtype), "reading"), strict=True)
        )
        self._dtype = one_dtype(url, {name: each.dtype for name, each in arrays.items()})
        if len(shapes := {each.shape[1:] for each in arrays.values()}) > 1:
            raise HeadraceError(f"{url} has rows of the shapes {brief(sorted(shapes))}. Choose one kind with a glob.")
        if any(each.is_assumed for each in arrays.values()):
            log.info(f"{url} does not say what its tokens are, so they are read as uint16. To choose, append #uint32.")
        self._row = shapes.pop()
        self._row_items = math.prod(self._row)
        self._items = np.array([math.prod(each.shape) for each in arrays.values()], np.int64)
        self._starts = np.array([each.start for each in arrays.values()], np.int64)
        counts = [each.shape[0] if self._row else 1 for each in arrays.values()]
        digests = [f"{name} {self._dtype.str}" for name in arrays]
        super().__init__(url, list(map(Segment, counts, [file.size for file in files], digests)), counts)
        self.fields, self.wants_hints = {}, not files[0].is_local
        self.holds_tokens = self._dtype.kind in "iu" and len(self._row) <= 1
        self._ranges = RangeReader(len(files), partial(stored_file, files), files[0].cache)

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        if not self._row:
            raise HeadraceError(
                f"{self.url} holds tokens end to end, with no samples. Pass item_loader=TokensLoader(block_size)."
            )
        files, numbers = self._locate(ids)
        starts, sizes = self._spans(files, numbers, np.ones_like(ids))
        items = self._ranges.read(files, starts, sizes, hints).view(self._dtype)
        edges, native = edges_of(sizes // self._dtype.itemsize).tolist(), self._dtype.newbyteorder("=")
        return [items[a:b].astype(native).reshape(-1, *self._row[1:]) for a, b in pairwise(edges)]

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        files, firsts, counts = pieces_of(self._edges, starts, stops)
        self._ranges.expect(files, *self._spans(files, firsts, counts))

    def as_blocks(self, block_size: int, columns: Columns = None, *, boundaries: bool = False) -> Reader:
        if not self.holds_tokens:
            raise HeadraceError(
                f"{self.url} holds {self._dtype} values in {len(self._row) + 1} dimensions, but tokens are integers in "
                "one or two. Open it without TokensLoader."
            )
        streams = Streams(ranges=self._ranges, counts=self._items, columns={None: (self._dtype, self._starts)})
        return Blocks(self, streams, block_size, boundaries=boundaries)

    def whole(self) -> Reader:
        if self._row:
            return self
        pieces, counts = copy.copy(self), (-(-self._items // _PIECE_TOKENS)).tolist()
        segments = [replace(each, count=count) for each, count in zip(self.segments, counts, strict=True)]
        ForeignReader.__init__(pieces, self.url, segments, counts)
        pieces._row, pieces._row_items = (_PIECE_TOKENS,), _PIECE_TOKENS
        return pieces

    def _spans(self, files: Ints, firsts: Ints, counts: Ints) -> tuple[Ints, Ints]:
        starts = firsts * self._row_items
        items = np.minimum(counts * self._row_items, self._items[files] - starts)
        return self._starts[files] + starts * self._dtype.itemsize, items * self._dtype.itemsize


def _array_in(dtype: str | None, file: File) -> _Array:
    head = file.head(_HEAD_BYTES)
    if head.startswith(_NPY_MAGIC):
        array = _npy(file, head)
    else:
        # Tokens are often saved with tofile() under the name .npy. Then only the user knows their type.
        if file.name.lower().endswith(".npy") and dtype is None:
            raise HeadraceError(
                f"{file.url} does not begin as a .npy file does. If it holds bare tokens, append their type to the "
                "location, as in #uint16 or #uint32."
            )
        array = _llmc(file, head) or _bare(file, head, dtype)
    if dtype and np.dtype(dtype) != array.dtype:
        raise HeadraceError(f"{file.url} says that it holds {array.dtype}, not {dtype}. Leave out #{dtype}.")
    if file.size != (size := array.start + math.prod(array.shape) * array.dtype.itemsize):
        raise damaged(file.url, f"it is truncated, or has more appended: it has {file.size:,} bytes, not {size:,}")
    return array


def _npy(file: File, head: bytes) -> _Array:
    with parsing(file.url, "its header"):
        if head[6] not in (1, 2, 3):
            raise HeadraceError(f"{file.url} has .npy version {head[6]}, which headrace does not know. Save it again.")
        text_at = 10 if head[6] == 1 else 12
        start = text_at + int.from_bytes(head[8:text_at], "little")
        try:
            header = ast.literal_eval(head[text_at:start].decode().strip())
            dtype = np.dtype(header["descr"])
        except (SyntaxError, MemoryError) as error:  # The latter is how Python's parser refuses deep nesting.
            raise ValueError(error) from error
        shape = tuple(map(checked_count, header["shape"]))
        by_column = header["fortran_order"] and len(shape) > 1
    if dtype.kind not in "biufc" or not shape or 0 in shape[1:] or by_column:
        order = "Fortran" if by_column else "C"
        raise HeadraceError(
            f"{file.url} holds {brief(str(dtype))} in the shape {brief(shape)} and {order} order. "
            "headrace reads rows of numbers in C order, and never the pickles of an object array. Save it as such."
        )
    return _Array(dtype, shape, start)


def _llmc(file: File, head: bytes) -> _Array | None:
    magic, version, count = struct.unpack_from("<III", head.ljust(12, b"\0"))
    if magic == _LLMC_EVALUATION:
        raise HeadraceError(f"{file.url} is an evaluation file of llm.c, not tokens. Leave it out with a glob.")
    if (magic, version) in _LLMC_DTYPES:
        return _Array(np.dtype(_LLMC_DTYPES[magic, version]), (count,), _LLMC_HEAD_BYTES)
    if any(magic == known for known, _ in _LLMC_DTYPES):
        raise HeadraceError(f"{file.url} has llm.c version {version}, which headrace does not know. Upgrade headrace.")
    return None


def _bare(file: File, head: bytes, given: str | None) -> _Array:
    if not head:
        raise damaged(file.url, "it is empty")
    if given is None:
        if head.startswith((b"PK\3\4", b"\x80\x02\x8a\x0a")):
            raise HeadraceError(f"{file.url} is an archive or a model's weights, not tokens. Leave it out with a glob.")
        lower, upper = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2).max(axis=0, initial=0)
        if len(head) >= 64 and upper < _UPPER_HALF_LIMIT <= lower:
            raise HeadraceError(
                f"{file.url} does not say what its tokens are, and they look wider than the usual uint16. "
                "Append their type to the location: #uint32, #int32, #int64 or #uint16."
            )
    dtype = np.dtype(given or "<u2")
    return _Array(dtype, (-(-file.size // dtype.itemsize),), 0, is_assumed=given is None)
