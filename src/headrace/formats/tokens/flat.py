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
import xxhash

from headrace.errors import HeadraceError, brief, log
from headrace.formats.common.base import ForeignReader, edges_of, pieces_of, probes_of
from headrace.formats.common.faults import checked_count, damaged, parsing
from headrace.formats.common.files import File, Stored, survey
from headrace.formats.common.tensors import TENSOR_DTYPES
from headrace.formats.reader import Columns, Reader, Segment
from headrace.formats.tokens.blocks import Blocks, Streams, one_dtype
from headrace.order import Ints
from headrace.storage.blobs import Blob
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader
from headrace.system.threads import in_parallel

_NPY_MAGIC = b"\x93NUMPY"
_LLMC_HEAD_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_HEAD_BYTES = 4096
_PIECE_TOKENS = 1 << 18
_COLUMN_READ_BYTES, _MOST_TURNED_BYTES = 1 << 18, 1 << 25
# Vocabularies stay below 2 ** 19, so the upper half of a 32-bit token is below this.
_UPPER_HALF_LIMIT = 8
_FEWEST_BYTES_TO_JUDGE_BY = 64


class _Array(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int
    is_assumed: bool = False
    by_column: bool = False
    digest: str = ""


class FlatReader(ForeignReader):
    """The samples of an array are its rows. Integers in a single dimension are tokens, and are read only as blocks."""

    def __init__(self, url: str, files: Sequence[File], dtype: str | None) -> None:
        arrays = dict(
            zip([file.name for file in files], survey(files, partial(_array_in, dtype), "reading"), strict=True)
        )
        self._dtype = one_dtype(url, {name: each.dtype for name, each in arrays.items()})
        if len(shapes := {each.shape[1:] for each in arrays.values()}) > 1:
            raise HeadraceError(f"{url} has rows of the shapes {brief(sorted(shapes))}. Choose one kind with a glob.")
        if any(each.is_assumed for each in arrays.values()):
            log.info(f"{url} does not say what its tokens are, so they are read as uint16. To choose, append #uint32.")
        self._row = shapes.pop()
        self._row_items = math.prod(self._row)
        self._items = np.array([math.prod(each.shape) for each in arrays.values()], np.int64)
        self._starts = np.array([0 if each.by_column else each.start for each in arrays.values()], np.int64)
        self.has_samples = bool(self._row) or self._dtype.kind not in "iu"
        counts = [each.shape[0] if self.has_samples else 1 for each in arrays.values()]
        digests = [f"{name} {self._dtype.str}" for name in arrays]
        sizes, contents = [file.size for file in files], [each.digest for each in arrays.values()]
        super().__init__(url, list(map(Segment, counts, sizes, digests, contents)), counts)
        self.fields = {}
        self.wants_hints = not files[0].is_local or any(each.by_column for each in arrays.values())
        self.holds_tokens = self._dtype.kind in "iu" and len(self._row) <= 1
        self._ranges = RangeReader(len(files), partial(_open_array, files, list(arrays.values())), files[0].cache)

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        if not self.has_samples:
            raise HeadraceError(
                f"{self.url} holds tokens end to end, with no samples. Pass item_loader=TokensLoader(block_size)."
            )
        files, numbers = self._locate(ids)
        starts, sizes = self._spans(files, numbers, np.ones_like(ids))
        items = self._ranges.read(files, starts, sizes, hints).view(self._dtype)
        if not self._row:
            return list(items.astype(self._dtype.newbyteorder("=")))
        edges, native = edges_of(sizes // self._dtype.itemsize).tolist(), self._dtype.newbyteorder("=")
        return [items[a:b].astype(native).reshape(-1, *self._row[1:]) for a, b in pairwise(edges)]

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any | None:
        if not self.has_samples or self._dtype.name not in TENSOR_DTYPES or (self._items % self._row_items).any():
            return None
        files, numbers = self._locate(ids)
        size = self._row_items * self._dtype.itemsize
        content = self._ranges.read(files, self._starts[files] + numbers * size, np.full(len(ids), size), hints)
        return content.view(self._dtype).astype(self._dtype.newbyteorder("=")).reshape(len(ids), *self._row)

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        files, firsts, counts = pieces_of(self._edges, starts, stops)
        self._ranges.expect(files, *self._spans(files, firsts, counts))

    def as_blocks(self, block_size: int, columns: Columns = None, *, boundaries: bool = False) -> Reader:
        if self._row and not self.holds_tokens:
            raise HeadraceError(
                f"{self.url} holds {self._dtype} values in {len(self._row) + 1} dimensions, but tokens are integers in "
                "one or two. Open it without TokensLoader."
            )
        streams = Streams(ranges=self._ranges, counts=self._items, columns={None: (self._dtype, self._starts)})
        return Blocks(self, streams, block_size, boundaries=boundaries)

    def whole(self) -> Reader:
        if self.has_samples:
            return self
        pieces, counts = copy.copy(self), (-(-self._items // _PIECE_TOKENS)).tolist()
        segments = [replace(each, count=count) for each, count in zip(self.segments, counts, strict=True)]
        ForeignReader.__init__(pieces, self.url, segments, counts)
        vars(pieces).update(_row=(_PIECE_TOKENS,), _row_items=_PIECE_TOKENS, has_samples=True)
        return pieces

    def _spans(self, files: Ints, firsts: Ints, counts: Ints) -> tuple[Ints, Ints]:
        starts = firsts * self._row_items
        items = np.minimum(counts * self._row_items, self._items[files] - starts)
        return self._starts[files] + starts * self._dtype.itemsize, items * self._dtype.itemsize


class _ByRow(Blob):
    """An array in Fortran order, turned round a few thousand rows at a time."""

    def __init__(self, file: File, array: _Array) -> None:
        self._file, self._array, self._width = file, array, math.prod(array.shape[1:])
        self._rows = max(min(_COLUMN_READ_BYTES, _MOST_TURNED_BYTES // self._width) // array.dtype.itemsize, 1)
        self.url, self.key, self.size = file.url, file.key("by row"), file.size - array.start
        self.frame_bytes = self._rows * self._width * array.dtype.itemsize

    def load(self, first: int, stop: int) -> bytes:
        dtype, (count, *row), start = self._array[:3]
        low, high = first * self._rows, min(stop * self._rows, count)
        edges = start + (np.arange(self._width)[:, None] * count + [low, high]) * dtype.itemsize
        spans = [(start, self._file.size)] if high - low == count else edges.tolist()
        columns = b"".join(in_parallel(lambda span: self._file.read(*span), spans))
        return np.frombuffer(columns, dtype).reshape(high - low, *row, order="F").tobytes()


def _open_array(files: Sequence[File], arrays: Sequence[_Array], number: int) -> Blob:
    return _ByRow(files[number], arrays[number]) if arrays[number].by_column else Stored(files[number])


def _array_in(dtype: str | None, file: File) -> _Array:
    head, probes = file.head(_HEAD_BYTES), probes_of(file)
    if head.startswith(_NPY_MAGIC):
        array = _npy(file, head)
    else:
        # Tokens are often saved with tofile() under the name .npy. Then only the user knows their type.
        if file.name.lower().endswith(".npy") and dtype is None:
            raise HeadraceError(
                f"{file.url} does not begin as a .npy file does. If it holds bare tokens, append their type to the "
                "location, as in #uint16 or #uint32."
            )
        array = _llmc(file, head) or _bare(file, probes, dtype)
    if dtype and np.dtype(dtype) != array.dtype:
        raise HeadraceError(f"{file.url} says that it holds {array.dtype}, not {dtype}. Leave out #{dtype}.")
    if file.size != (size := array.start + math.prod(array.shape) * array.dtype.itemsize):
        raise damaged(file.url, f"it is truncated, or has more appended: it has {file.size:,} bytes, not {size:,}")
    return array._replace(digest=xxhash.xxh3_64_hexdigest(probes))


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
        by_column = bool(header["fortran_order"]) and len(shape) > 1
    if dtype.kind not in "biufc" or not shape or 0 in shape[1:]:
        raise HeadraceError(
            f"{file.url} holds {brief(str(dtype))} in the shape {brief(shape)}. "
            "headrace reads rows of numbers, and never the pickles of an object array. Save it as such."
        )
    return _Array(dtype, shape, start, by_column=by_column)


def _llmc(file: File, head: bytes) -> _Array | None:
    magic, version, count = struct.unpack_from("<III", head.ljust(12, b"\0"))
    if magic == _LLMC_EVALUATION:
        raise HeadraceError(f"{file.url} is an evaluation file of llm.c, not tokens. Leave it out with a glob.")
    if (magic, version) in _LLMC_DTYPES:
        return _Array(np.dtype(_LLMC_DTYPES[magic, version]), (count,), _LLMC_HEAD_BYTES)
    if any(magic == known for known, _ in _LLMC_DTYPES):
        raise HeadraceError(f"{file.url} has llm.c version {version}, which headrace does not know. Upgrade headrace.")
    return None


def _bare(file: File, probes: bytes, given: str | None) -> _Array:
    if not probes:
        raise damaged(file.url, "it is empty")
    if given is None and probes.startswith((b"PK\3\4", b"\x80\x02\x8a\x0a")):
        raise HeadraceError(f"{file.url} is an archive or a model's weights, not tokens. Leave it out with a glob.")
    if given is None and (doubt := "look like single bytes" if file.size % 2 else _doubt_of_uint16(probes)):
        raise HeadraceError(
            f"{file.url} does not say what its tokens are, and they {doubt}. "
            "Append their type to the location: #uint8, #uint16, #uint32, #int32 or #int64."
        )
    dtype = np.dtype(given or "<u2")
    return _Array(dtype, (-(-file.size // dtype.itemsize),), 0, is_assumed=given is None)


def _doubt_of_uint16(probes: bytes) -> str | None:
    if len(probes) < _FEWEST_BYTES_TO_JUDGE_BY:
        return None
    halves = np.frombuffer(probes, "<u2", len(probes) // 4 * 2)
    values, upper = np.unique(halves), halves[1::2]
    if len(values) == 1:
        return "are all the same where it was sampled"
    is_small = (upper < _UPPER_HALF_LIMIT) | (upper == 0xFFFF)  # The latter is half of a negative label.
    if is_small.all() and (values[-1] >= _UPPER_HALF_LIMIT or not upper.any()):
        return "look wider than the usual uint16"
    # The lower bytes of real tokens spread evenly. Pairs of letters or of small numbers leave out half of them.
    is_text = len(probes.decode(errors="ignore").encode()) > 0.99 * len(probes)
    is_narrow = len(values) >= 32 and ((values & 0xFF) >= 128).mean() < 0.05
    return "look like single bytes" if (values > 255).mean() > 0.5 and (is_text or is_narrow) else None
