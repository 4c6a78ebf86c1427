"""Batches of records that list the sizes of their fields and then hold them, as in MDS and LitData.

| u32 size of each field that has no fixed size | field 0 | field 1 | ... |
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.formats.common.base import numbers_at
from headrace.formats.common.faults import damaged
from headrace.formats.common.values import StoredField
from headrace.formats.reader import Unstacked
from headrace.order import Ints
from headrace.storage.hints import ReadHints
from headrace.storage.ranges import RangeReader
from headrace.system.gather import Bytes

OFFSET_BYTES = 4
VARIABLE = -1
LARGE_BYTES = 1 << 15


class Records:
    """`content` holds them end to end. It may be a scratch buffer, so every value is a copy."""

    def __init__(self, content: Bytes, sizes: Ints, field_sizes: Ints | None, url_of: Callable[[int], str]) -> None:
        """Without `field_sizes`, a record is one field and nothing else."""
        self._content = content
        stops = sizes.cumsum()
        if field_sizes is None:
            self._edges = np.stack([stops - sizes, stops])
        else:
            self._edges = _field_edges(stops - sizes, sizes, field_sizes, partial(_rows_at, content), url_of)

    def values(self, number: int, field: StoredField) -> list[Any]:
        data, decode = self._content.data, field.decode
        starts, stops = self._edges[number : number + 2].tolist()
        return [decode(data[start:stop]) for start, stop in zip(starts, stops, strict=True)]

    def stack(self, number: int, field: StoredField) -> Any:
        starts, stops = self._edges[number : number + 2]
        size = int(stops[0] - starts[0])
        if field.view and size and (stops - starts == size).all():
            first = field.view(self._content.data[starts[0] : stops[0]])
            rows, head = _rows_at(self._content, starts, size), size - first.nbytes
            # Equal heads mean equal shapes and dtypes.
            if first.size and not (head and (rows[:, :head] != rows[0, :head]).any()):
                return np.ascontiguousarray(rows[:, head:]).view(first.dtype).reshape(len(starts), *first.shape)
        return Unstacked(self.values(number, field))


class LargeRecords:
    """The same for large records of local files, read a field at a time. That saves a copy of every image."""

    def __init__(self, ranges: RangeReader[Any], blobs: Ints, starts: Ints, sizes: Ints, field_sizes: Ints) -> None:
        def heads_at(at: Ints, size: int) -> Bytes:
            return ranges.read(blobs, at, np.full(len(at), size)).reshape(len(at), size)

        self._ranges, self._blobs, self._files = ranges, blobs, ranges.blobs(blobs)
        self._edges = _field_edges(starts, sizes, field_sizes, heads_at, self._url_of)

    def values(self, number: int, field: StoredField) -> list[Any]:
        starts, stops = self._edges[number : number + 2]
        if (stops - starts).mean() < LARGE_BYTES:
            return self._alone(number).values(0, field)
        spans = zip(self._files, starts.tolist(), stops.tolist(), strict=True)
        return [field.decode(file.read_in_place(start, stop)) for file, start, stop in spans]

    def stack(self, number: int, field: StoredField) -> Any:
        return self._alone(number).stack(0, field) if field.view else Unstacked(self.values(number, field))

    def _alone(self, number: int) -> Records:
        starts, stops = self._edges[number : number + 2]
        return Records(self._ranges.read(self._blobs, starts, stops - starts), stops - starts, None, self._url_of)

    def _url_of(self, place: int) -> str:
        return str(self._files[place].url)


def as_dicts(keys: Sequence[Any], columns: Sequence[list[Any]], count: int) -> list[dict[Any, Any]]:
    if not columns:
        return [{} for _ in range(count)]
    return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]


def spans(ranges: RangeReader[Any], blobs: Ints, numbers: Ints, counts: Ints, hints: ReadHints) -> tuple[Ints, Ints]:
    """The start and size of these records, in files that begin with a count and then `counts + 1` offsets."""
    starts, stops = numbers_at(ranges, blobs, OFFSET_BYTES * (numbers + 1), "<u4", 2, hints).T
    if (wrong := starts < OFFSET_BYTES * (counts + 2)).any():
        raise damaged(ranges.blob(int(blobs[wrong.argmax()])).url, "it places a sample among its offsets")
    return starts, stops - starts


def follow_offsets(ranges: RangeReader[Any], blobs: Ints, at: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """The bytes from the first to the last of each stretch of offsets."""
    ends = np.concatenate([at, at + sizes - OFFSET_BYTES])
    starts, stops = numbers_at(ranges, np.tile(blobs, 2), ends, "<u4").reshape(2, -1)
    return starts, stops - starts


def _field_edges(
    starts: Ints, sizes: Ints, field_sizes: Ints, heads_at: Callable[[Ints, int], Bytes], url_of: Callable[[int], str]
) -> Ints:
    """As [field, record], with the records' ends as the last row."""
    variable = field_sizes == VARIABLE
    head = OFFSET_BYTES * int(variable.sum())
    steps = np.empty((len(field_sizes) + 1, len(sizes)), np.int64)
    steps[0], steps[1:] = starts + head, field_sizes[:, None]
    if not (wrong := sizes < head).any():
        if head:
            steps[1:][variable] = heads_at(starts, head).view("<u4").T
        wrong = steps.sum(axis=0) != starts + sizes
    if wrong.any():
        raise damaged(url_of(int(wrong.argmax())), "the sizes of a sample's fields do not add up to its own")
    return steps.cumsum(axis=0)


def _rows_at(content: Bytes, starts: Ints, size: int) -> Bytes:
    """A copy of the `size` bytes at each start."""
    items: Any = np.ndarray((len(content) - size + 1,), f"V{size}", content, strides=(1,))
    rows: Bytes = items[starts].view(np.uint8).reshape(len(starts), size)
    return rows
