"""The forms that a table's values take in the cache, in a sample and in a batch.

    | a record of fixed size for each row | heap: texts, bytes, and the records of lists' items |

Numbers lie in the record, and any other value as its place in the heap. So a batch takes one range for each row, and
one more for each text or list, and is then cut into columns. Only numbers and bytes are ever read from the cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import brief
from headrace.formats.common.faults import MAX_UNPACKED_BYTES, too_large
from headrace.formats.common.records import as_dicts
from headrace.formats.parquet.arrow import bare_array
from headrace.formats.reader import ListCell, Unstacked
from headrace.order import Ints
from headrace.system.gather import Bytes

_SPAN = np.dtype([("start", "<u4"), ("count", "<u4")])
_SHORT_TEXT_BYTES = 256


class Heap:
    def __init__(self, url: str, start: int) -> None:
        self._url, self._size = url, start
        self.parts: list[Any] = []

    def add(self, items: NDArray[Any], counts: Ints, item_bytes: int) -> NDArray[Any]:
        """Takes the items of many values, end to end, and gives each value's place."""
        spans = np.empty(len(counts), _SPAN)
        spans["start"], spans["count"] = self._size + (counts.cumsum() - counts) * item_bytes, counts
        self._size += items.nbytes
        if self._size > MAX_UNPACKED_BYTES:
            raise too_large(f"A row group of {self._url}")
        self.parts.append(np.ascontiguousarray(items).reshape(-1).view(np.uint8))
        return spans


@dataclass(frozen=True)
class Cells:
    """The records of some values, the blob that each is from, and how to read ranges of those blobs."""

    records: NDArray[Any]
    blobs: Ints
    read: Callable[[Ints, Ints, Ints], Bytes]

    def __getitem__(self, key: Any) -> "Cells":
        return Cells(self.records[key], self.blobs if isinstance(key, str) else self.blobs[key], self.read)

    def follow(self, item_bytes: int) -> tuple[Bytes, Ints]:
        """What the records point to in the heap, which the next read overwrites, and the count of each one's items."""
        counts = self.records["count"].astype(np.int64)
        return self.read(self.blobs, self.records["start"].astype(np.int64), counts * item_bytes), counts


class Form(ABC):
    """Its `repr` names its layout in the cache."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of a record."""
        return _SPAN

    @abstractmethod
    def pack(self, array: Any, heap: Heap) -> NDArray[Any]:
        """The records for an Arrow array."""

    @abstractmethod
    def values(self, cells: Cells) -> list[Any]:
        """As samples hold them."""

    def stack(self, cells: Cells) -> Any:
        """As `Reader.read_stacked` gives them."""
        return Unstacked(self.values(cells))


@dataclass(frozen=True)
class NumberForm(Form):
    """A number, a time, or an array of them whose shape is fixed. Nulls become NaN, NaT or 0."""

    base: str
    as_python: bool = False
    shape: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()
    """For a tensor that is stored with its axes in another order."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype((self.base, self.shape))

    def pack(self, array: Any, heap: Heap) -> NDArray[Any]:
        count, base, array = len(array), np.dtype(self.base), bare_array(array)
        while size := getattr(array.type, "list_size", 0):
            array = bare_array(array.values.slice(array.offset * size, len(array) * size))
        if base.kind in "Mm":
            array = array.view(f"int{array.type.bit_width}").cast("int64").fill_null(np.iinfo(np.int64).min)
        elif array.null_count and base.kind != "f":
            array = array.fill_null(base.type(0).item())
        values: NDArray[Any] = array.to_numpy(zero_copy_only=False).view(base)
        axes = self.axes or range(len(self.shape))
        stored = values.reshape(count, *(self.shape[axis] for axis in np.argsort(axes)))
        return stored.transpose(0, *(axis + 1 for axis in axes))

    def values(self, cells: Cells) -> list[Any]:
        if self.shape:
            return [row.copy() for row in cells.records]
        return cells.records.tolist() if self.as_python else list(cells.records)

    def stack(self, cells: Cells) -> Any:
        return cells.records.copy()


@dataclass(frozen=True)
class BytesForm(Form):
    is_text: bool

    def pack(self, array: Any, heap: Heap) -> NDArray[Any]:
        array = bare_array(array)
        _, offsets, data = (array := array.cast("large_string" if self.is_text else "large_binary")).buffers()
        edges = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset) if len(array) else np.zeros(1, int)
        return heap.add(np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], np.diff(edges), 1)

    def values(self, cells: Cells) -> list[Any]:
        content, sizes = cells.follow(1)
        data, spans = content.data, _spans(sizes)
        if not self.is_text:
            return [bytes(data[start:stop]) for start, stop in spans]
        if len(data) < _SHORT_TEXT_BYTES * len(sizes) and (whole := str(data, "latin-1")).isascii():
            return [whole[start:stop] for start, stop in spans]  # Several times as fast as decoding each.
        return [str(data[start:stop], "utf-8") for start, stop in spans]


@dataclass(frozen=True)
class ListForm(Form):
    item: Form
    container: type[list[Any]] | None = None
    """None makes an array of numbers."""

    def pack(self, array: Any, heap: Heap) -> NDArray[Any]:
        array = bare_array(array)
        return heap.add(self.item.pack(array.flatten(), heap), list_lengths(array), self.item.dtype.itemsize)

    def values(self, cells: Cells) -> list[Any]:
        items, counts = self._items(cells)
        if self.container is None and isinstance(self.item, NumberForm):
            return [items.records[start:stop].copy() for start, stop in _spans(counts)]
        values, join = self.item.values(items), self.container or self._array_of
        return [join(values[start:stop]) for start, stop in _spans(counts)]

    def stack(self, cells: Cells) -> Any:
        counts = cells.records["count"]
        if self.container is None and counts[0] and (counts == counts[0]).all():
            items = self.item.stack(self._items(cells)[0])
            if isinstance(items, np.ndarray):
                return items.reshape(len(counts), -1, *items.shape[1:])
        return super().stack(cells)

    def _items(self, cells: Cells) -> tuple[Cells, Ints]:
        content, counts = cells.follow(self.item.dtype.itemsize)
        if isinstance(self.item, NumberForm):  # It reads no more, so it needs neither a copy nor the blobs.
            return Cells(np.frombuffer(content.data, self.item.dtype), counts[:0], cells.read), counts
        return Cells(np.frombuffer(content.tobytes(), self.item.dtype), cells.blobs.repeat(counts), cells.read), counts

    def _array_of(self, rows: list[Any]) -> Any:
        if not rows:
            item = self.item
            while isinstance(item, ListForm):
                item = item.item
            return np.zeros(0, item.dtype.base)
        is_regular = all(isinstance(row, np.ndarray) and row.shape == rows[0].shape for row in rows)
        return np.stack(rows) if is_regular else ListCell(rows)


@dataclass(frozen=True)
class NullableForm(Form):
    """A null is None, unless it is `masked`: its struct then gives the value and a mask as two fields."""

    form: Form
    masked: bool = False
    convert: Callable[[Any], Any] | None = field(default=None, repr=False)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([("value", self.form.dtype), ("valid", "?")])

    def pack(self, array: Any, heap: Heap) -> NDArray[Any]:
        records = np.empty(len(array), self.dtype)
        records["value"] = self.form.pack(array, heap)
        records["valid"] = array.is_valid().to_numpy(zero_copy_only=False)
        return records

    def values(self, cells: Cells) -> list[Any]:
        valid = cells.records["valid"]
        values = self.form.values(cells["value"][valid])
        values = list(map(self.convert, values)) if self.convert else values
        present = iter(values)
        return values if len(values) == len(valid) else [next(present) if each else None for each in valid.tolist()]


@dataclass(frozen=True)
class StructForm(Form):
    """A table's row, or a struct inside one."""

    fields: Mapping[str, Form]
    shown: tuple[str, ...] | None = None

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([(f"_{name}", form.dtype) for name, form in self.fields.items()] or [("none", np.dtype("u1"))])

    def only(self, names: Iterable[str] | None) -> "StructForm":
        return self if names is None else replace(self, shown=tuple(name for name in names if name in self.fields))

    def pack(self, array: Any, heap: Heap) -> NDArray[Any]:
        records = np.zeros(len(array), self.dtype)
        children = array.columns if hasattr(array, "columns") else bare_array(array).flatten()
        for (name, form), child in zip(self.fields.items(), children, strict=True):
            if child.null_count and isinstance(form, NumberForm | ListForm) and form.dtype.kind not in "fMm":
                raise ValueError(f"{brief(name)} has nulls, and the footer says that it has none")
            records[f"_{name}"] = form.pack(child, heap)
        return records

    def values(self, cells: Cells) -> list[Any]:
        columns = {name: form.values(part) for name, form, part in self._parts(cells)}
        return as_dicts(list(columns), list(columns.values()), len(cells.records))

    def stack(self, cells: Cells) -> Any:
        return {name: form.stack(part) for name, form, part in self._parts(cells)}

    def _parts(self, cells: Cells) -> Iterator[tuple[str, Form, Cells]]:
        for name in self.fields if self.shown is None else self.shown:
            form, part = self.fields[name], cells[f"_{name}"]
            if isinstance(form, NullableForm) and form.masked:
                yield name, form.form, part["value"]
                yield f"{name}_mask", NumberForm("bool", as_python=True), part["valid"]
            else:
                yield name, form, part


def list_lengths(array: Any) -> Ints:
    lengths: Ints = array.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return lengths


def _spans(counts: Ints) -> Iterable[tuple[int, int]]:
    return pairwise([0, *counts.cumsum().tolist()])
