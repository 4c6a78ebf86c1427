"""A layout is a sample's nesting and types without its values. It turns records back into samples.

    record:  | layout's hash | numbers and array shapes | size of each part | parts: texts, bytes, arrays ... |
             |<------------------ a struct that the layout fixes ---------->|

Records that share a layout are decoded a column at a time, which is what makes small samples fast.
"""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.formats.common.images import decode_image
from headrace.formats.common.tensors import TENSOR_DTYPES, to_tensor
from headrace.formats.reader import Columns, Unstacked
from headrace.order import Ints
from headrace.system.gather import Bytes

TypeTree = tuple[Any, ...]
"""A type's name and its details: ("int",), ("array", "<f4", 2), ("tuple", children), ("dict", children, keys)."""
PartsApart = dict[int, list[bytes]]
"""Parts that are empty in the records themselves. By the part's number, each record's bytes."""

_SHORT_RECORD_BYTES = 1024
_FEWEST_DECODED_BY_COLUMN = 8
_FEWEST_READ_BY_STRIDE = 256
_NUMBER_CODES = {"bool": "?", "int": "q", "float": "d"}
_PART_DECODERS: dict[str, Callable[[memoryview | bytes], Any]] = {
    "str": lambda part: str(part, "utf-8", "surrogatepass"),
    "bytes": bytes,
    "ints": lambda part: np.frombuffer(part, "<i8").tolist(),
    "floats": lambda part: np.frombuffer(part, "<f8").tolist(),
    "json": lambda part: json.loads(bytes(part)),
    "image": lambda part: decode_image(bytes(part)),
}
TYPE_NAMES = ("none", *_NUMBER_CODES, *_PART_DECODERS, "array", "scalar", "tensor", "dict", "list", "tuple")


class Layout:
    def __init__(self, shape: TypeTree) -> None:
        self.shape = shape
        self.text = json.dumps(shape, separators=(",", ":"))
        self.hash = xxhash.xxh3_64_intdigest(self.text.encode())
        self._codes = ["Q"]
        self._parts = 0
        self.plain_parts: list[int] = []
        """Those that can be read apart: all but arrays."""
        self._root = self._compile(shape)
        self._sizes_at = len(self._codes)
        self._codes += "I" * self._parts
        self.head = struct.Struct("<" + "".join(self._codes))

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_of, (self.shape,)

    def decode(self, buffer: Bytes, starts: Ints, columns: Columns, apart: PartsApart | None = None) -> list[Any]:
        """The samples whose records begin at `starts`."""
        node = self._selected(columns)
        if apart or len(starts) >= _FEWEST_DECODED_BY_COLUMN:
            return node.values(self._batch(buffer, starts, apart))
        return [node.decode(buffer.data, *record) for record in self.records(buffer.data, starts.tolist())]

    def stack(self, buffer: Bytes, starts: Ints, columns: Columns, apart: PartsApart | None = None) -> Any:
        """The same samples, as `Reader.read_stacked` gives them."""
        return self._selected(columns).stack(self._batch(buffer, starts, apart))

    def edges(self, heads: Bytes, starts: Ints) -> list[Ints]:
        """Where each part of these records begins, and where the last ends."""
        return self._batch(heads, starts, None).edges

    def empty_parts(self, buffer: Bytes, starts: Ints, parts: list[int]) -> None:
        """Set these parts' sizes to zero."""
        at = self.head.size - 4 * (self._parts - np.array(parts))
        buffer[np.add.outer(np.add.outer(starts, at), np.arange(4))] = 0

    def records(self, buffer: memoryview, starts: list[int]) -> Iterator[tuple[tuple[Any, ...], list[int]]]:
        """For each record, the numbers in its head and the edges of its parts."""
        unpack, size, sizes_at = self.head.unpack_from, self.head.size, self._sizes_at
        for start in starts:
            numbers = unpack(buffer, start)
            yield numbers, list(accumulate(numbers[sizes_at:], initial=start + size))

    @cached_property
    def _table_names(self) -> list[str]:
        return [f"f{number}" for number in range(len(self._codes))]

    @cached_property
    def _table_type(self) -> np.dtype[Any]:
        return np.dtype([(name, f"<{code}") for name, code in zip(self._table_names, self._codes, strict=True)])

    def _batch(self, buffer: Bytes, starts: Ints, apart: PartsApart | None) -> "_Batch":
        table = _rows_at(buffer, starts, self.head.size).view(self._table_type)
        edges = [starts + self.head.size]
        for name in self._table_names[self._sizes_at :]:
            edges.append(edges[-1] + table[name])
        return _Batch(self, buffer, starts, table, edges, apart or {})

    def _selected(self, columns: Columns) -> "_Node":
        if columns is None or not isinstance(self._root, _Dict):
            return self._root
        return _Dict({key: self._root.children[key] for key in columns if key in self._root.children})

    def _compile(self, shape: TypeTree) -> "_Node":
        name = shape[0]
        if name == "dict":
            return _Dict({key: self._compile(child) for child, key in zip(shape[1], shape[2], strict=True)})
        if name in ("list", "tuple"):
            return _Sequence(list if name == "list" else tuple, [self._compile(child) for child in shape[1]])
        if name == "none":
            return _Node()
        if name in _NUMBER_CODES:
            self._codes.append(_NUMBER_CODES[name])
            return _Number(len(self._codes) - 1)
        self._parts += 1
        if name in _PART_DECODERS:
            self.plain_parts.append(self._parts - 1)
            return _Part(name, self._parts - 1)
        first_dimension = len(self._codes)
        self._codes += "I" * shape[2]
        return _ArrayNode(name, shape[1], self._parts - 1, range(first_dimension, len(self._codes)))


@lru_cache(maxsize=4096)
def layout_of(shape: TypeTree) -> Layout:
    return Layout(shape)


@lru_cache(maxsize=4096)
def parse_layout(text: str) -> Layout:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return layout_of(frozen(json.loads(text)))


def layout_hashes(buffer: Bytes, starts: Ints) -> NDArray[np.uint64]:
    return _rows_at(buffer, starts, 8).view("<u8")


def type_names(shape: TypeTree) -> set[str]:
    """Every type that occurs in a shape."""
    children = shape[1] if shape[0] in ("dict", "list", "tuple") else ()
    return {shape[0]}.union(*map(type_names, children))


def describe(shape: TypeTree) -> str:
    """A shape's type in users' terms."""
    if shape[0] in ("array", "scalar", "tensor"):
        return f"{shape[1] if shape[0] == 'tensor' else np.dtype(shape[1])} {shape[0]}"
    return "list" if shape[0] in ("ints", "floats", "json") else str(shape[0])


def _rows_at(buffer: Bytes, starts: Ints, size: int) -> NDArray[np.void]:
    """A copy of the `size` bytes at each start, made by one lookup in a view that has an item at every byte."""
    every_byte: NDArray[np.void] = np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))
    if len(starts) > _FEWEST_READ_BY_STRIDE and (stride := int(starts[1] - starts[0])) > 0:
        last = int(starts[0]) + stride * (len(starts) - 1)
        if starts[-1] == last and (starts[1:] - starts[:-1] == stride).all():
            return every_byte[starts[0] : last + 1 : stride].copy()
    return every_byte[starts]


class _Batch(NamedTuple):
    layout: Layout
    buffer: Bytes
    starts: Ints
    table: NDArray[np.void]
    edges: list[Ints]
    apart: PartsApart


class _Node:
    """Decodes one place in a layout. This base class stands for None."""

    def decode(self, buffer: memoryview, numbers: tuple[Any, ...], edges: list[int]) -> Any:
        return None

    def values(self, batch: _Batch) -> list[Any]:
        """What `decode` gives for each record."""
        buffer = batch.buffer.data
        return [self.decode(buffer, *record) for record in batch.layout.records(buffer, batch.starts.tolist())]

    def stack(self, batch: _Batch) -> Any:
        return Unstacked(self.values(batch))


class _Number(_Node):
    def __init__(self, place: int) -> None:
        self._place = place

    def decode(self, buffer: memoryview, numbers: tuple[Any, ...], edges: list[int]) -> Any:
        return numbers[self._place]

    def values(self, batch: _Batch) -> list[Any]:
        return list(batch.table[f"f{self._place}"].tolist())

    def stack(self, batch: _Batch) -> Any:
        return batch.table[f"f{self._place}"].copy()


class _Part(_Node):
    def __init__(self, name: str, part: int) -> None:
        self._name, self._part = name, part

    def decode(self, buffer: memoryview, numbers: tuple[Any, ...], edges: list[int]) -> Any:
        return _PART_DECODERS[self._name](buffer[edges[self._part] : edges[self._part + 1]])

    def values(self, batch: _Batch) -> list[Any]:
        buffer, decode = batch.buffer.data, _PART_DECODERS[self._name]
        if self._part in batch.apart:
            return list(map(decode, batch.apart[self._part]))
        spans = zip(batch.edges[self._part].tolist(), batch.edges[self._part + 1].tolist(), strict=True)
        if self._name == "str" and len(buffer) < _SHORT_RECORD_BYTES * len(batch.starts):
            # Slicing one text is several times as fast as decoding each. Latin-1 keeps a character for every byte.
            whole = str(buffer, "latin-1")
            texts = [whole[start:stop] for start, stop in spans]
            return [text if text.isascii() else decode(memoryview(text.encode("latin-1"))) for text in texts]
        return [decode(buffer[start:stop]) for start, stop in spans]


class _ArrayNode(_Node):
    """A NumPy array, a NumPy scalar or a tensor."""

    def __init__(self, kind: str, dtype: str, part: int, dimensions: range) -> None:
        self._kind, self._dtype_name, self._part, self._dimensions = kind, dtype, part, dimensions
        self._dtype = TENSOR_DTYPES[dtype] if kind == "tensor" else np.dtype(dtype)
        if self._dtype.hasobject:
            raise ValueError("arrays of Python objects are never stored")
        known_to_numpy = kind != "tensor" or self._dtype.name == dtype
        self._stacks = known_to_numpy and self._dtype.isnative and self._dtype.name in TENSOR_DTYPES

    def decode(self, buffer: memoryview, numbers: tuple[Any, ...], edges: list[int]) -> Any:
        shape = numbers[self._dimensions.start : self._dimensions.stop]
        values = np.ndarray(shape, self._dtype, buffer[edges[self._part] : edges[self._part + 1]]).copy()
        if self._kind == "tensor":
            return to_tensor(values, self._dtype_name)
        return values[()] if self._kind == "scalar" else values

    def values(self, batch: _Batch) -> list[Any]:
        rows = self._rows(batch) if len(batch.buffer) < _SHORT_RECORD_BYTES * len(batch.starts) else None
        if rows is None or (rows.ndim == 1) != (self._kind == "scalar"):
            return super().values(batch)
        if self._kind == "scalar":
            return list(rows)
        arrays = list(map(np.ndarray.copy, rows))
        return [to_tensor(each, self._dtype_name) for each in arrays] if self._kind == "tensor" else arrays

    def stack(self, batch: _Batch) -> Any:
        rows = self._rows(batch)
        return Unstacked(super().values(batch)) if rows is None else rows

    def _rows(self, batch: _Batch) -> NDArray[Any] | None:
        dimensions = [batch.table[f"f{place}"] for place in self._dimensions]
        starts = batch.edges[self._part]
        size = int(batch.edges[self._part + 1][0] - starts[0])
        if not (self._stacks and size) or any((each != each[0]).any() for each in dimensions):
            return None
        return _rows_at(batch.buffer, starts, size).view(self._dtype).reshape(-1, *(each[0] for each in dimensions))


class _Dict(_Node):
    def __init__(self, children: dict[str | int, _Node]) -> None:
        self.children = children

    def decode(self, buffer: memoryview, numbers: tuple[Any, ...], edges: list[int]) -> Any:
        return {key: child.decode(buffer, numbers, edges) for key, child in self.children.items()}

    def values(self, batch: _Batch) -> list[Any]:
        samples: list[dict[str | int, Any]] = [{} for _ in range(len(batch.starts))]
        for key, child in self.children.items():
            for sample, value in zip(samples, child.values(batch), strict=True):
                sample[key] = value
        return samples

    def stack(self, batch: _Batch) -> Any:
        return {key: child.stack(batch) for key, child in self.children.items()}


class _Sequence(_Node):
    def __init__(self, kind: type[list[Any]] | type[tuple[Any, ...]], children: Sequence[_Node]) -> None:
        self._kind, self._children = kind, children

    def decode(self, buffer: memoryview, numbers: tuple[Any, ...], edges: list[int]) -> Any:
        return self._kind([child.decode(buffer, numbers, edges) for child in self._children])

    def values(self, batch: _Batch) -> list[Any]:
        columns = [child.values(batch) for child in self._children]
        return list(map(self._kind, zip(*columns, strict=True))) if columns else super().values(batch)

    def stack(self, batch: _Batch) -> Any:
        return self._kind([child.stack(batch) for child in self._children])
