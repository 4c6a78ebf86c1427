"""LitData's serializers: each stores one leaf of a sample."""

import json
import struct
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError, brief
from headrace.formats.common import values
from headrace.formats.common.faults import MAX_DEPTH
from headrace.formats.common.tensors import TENSOR_DTYPES, to_tensor
from headrace.formats.common.values import StoredField

_TORCH_NAMES = (
    "float32 float32 float64 float64 complex64 complex64 complex128 complex128 float16 float16 bfloat16 uint8 int8 "
    "int16 int16 int32 int32 int64 int64 bool uint16"
)
_NUMPY_NAMES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128 bool"
_TORCH = dict(enumerate(_TORCH_NAMES.split()))
# Up to 0.2.16 the codes came from NumPy's own list, in which 12, 13 and 15 are these.
_OLD_NUMPY = {12: "complex64", 13: "complex128", 15: "bool"}
_NUMPY = {15: "bool"} | dict(enumerate(_NUMPY_NAMES.split()))
_MEDIA_FILES = ("video", "audio", "nifti", "mesh", "file", "pdf", "tiff", "tifffile")


def field_of(url: str, name: object, serializer: str, *, allow_pickle: bool, is_old: bool) -> StoredField:
    """`is_old`: the index may be from before the codes of NumPy's dtypes were fixed."""
    kind = serializer.partition(":")[0]
    if kind in ("pickle", "graph"):
        # Even when allowed, a graph is a container of LitData's own.
        return values.BYTES if kind == "graph" and allow_pickle else values.pickled(url, name, allow_pickle)
    if dtype := bare_dtype(serializer):
        if is_old and serializer in ("no_header_numpy:11", "no_header_numpy:12", "no_header_numpy:13"):
            raise HeadraceError(
                f"The field {brief(name)} of {url} has the serializer {brief(serializer)}, whose dtype depends on the "
                "release of LitData, and the index does not tell which wrote it. Write it with 0.2.22 or later."
            )
        view = partial(values.array_view, TENSOR_DTYPES[dtype], (-1,))
        if kind == "no_header_numpy":
            return values.array(view)
        return StoredField("tensor", partial(_bare_tensor, view, dtype), None if dtype == "bfloat16" else view)
    if kind in _MEDIA_FILES:
        return values.BYTES
    if kind == "image" or serializer in _FIELDS:
        return _FIELDS[kind]
    raise HeadraceError(
        f"The field {brief(name)} of {url} has the serializer {brief(serializer)}, which headrace does not know. "
        "Write it as bytes, and decode it in a transform."
    )


def bare_dtype(serializer: str) -> str | None:
    """The dtype, if this serializer stores a 1-D array as its values alone."""
    kind, _, code = serializer.partition(":")
    codes = {"no_header_tensor": _TORCH, "no_header_numpy": _NUMPY}.get(kind, {})
    return codes.get(int(code)) if code.isdecimal() else None


def _bare_tensor(view: Callable[[memoryview], NDArray[Any]], dtype: str, data: memoryview) -> Any:
    return to_tensor(view(data).copy(), dtype)


def _headed(order: str, data: memoryview) -> tuple[int, tuple[int, ...], memoryview]:
    code, rank = struct.unpack_from(f"{order}II", data)
    return code, tuple(np.frombuffer(data, f"{order}u4", rank, 8).tolist()), data[8 + 4 * rank :]


def _numpy_view(data: memoryview) -> NDArray[Any]:
    code, shape, content = _headed("<", data)
    dtype = np.dtype(_NUMPY[code])
    if prod(shape) * dtype.itemsize != len(content) and code in _OLD_NUMPY:
        dtype = np.dtype(_OLD_NUMPY[code])
    return values.array_view(dtype, shape, content)


def _tensor_parts(data: memoryview) -> tuple[NDArray[Any], str]:
    # The head is big-endian from 0.2.57 on. No writer uses code 0, so its first byte tells.
    code, shape, content = _headed("<" if data[0] else ">", data)
    return values.array_view(TENSOR_DTYPES[_TORCH[code]], shape, content), _TORCH[code]


def _tensor(data: memoryview) -> Any:
    view, dtype = _tensor_parts(data)
    return to_tensor(view.copy(), dtype)


def _tensor_view(data: memoryview) -> NDArray[Any]:
    view, dtype = _tensor_parts(data)
    return view[..., None][..., :0] if dtype == "bfloat16" else view  # Empty arrays are not stacked.


class _Tagged:
    """The `json` serializer's values: a tag, and a body."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._place = data, 0

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        tag = self._number("B")
        if tag == 0:
            return json.loads(self._scalar(_TEXT))
        if tag in _SCALARS:
            return self._scalar(_SCALARS[tag])
        count = self._count()
        if tag == 5:
            return {self._scalar(_TEXT): self.value(depth + 1) for _ in range(count)}
        if tag == 6:
            keys = [self._scalar(_TEXT) for _ in range(self._count())]
            return [{key: self._scalar(_CELLS[self._number("B")]) for key in keys} for _ in range(count)]
        return [self._scalar(_LISTS[tag]) for _ in range(count)]

    def _scalar(self, code: str | None) -> Any:
        if code != _TEXT:
            return code and self._number(code)
        size = self._count()
        self._place += size
        return values.text(self._data[self._place - size : self._place])

    def _count(self) -> int:
        # Dicts without keys take no bytes, so a short list of those may be longer than its leaf.
        count: int = self._number("I")
        if count > max(len(self._data) - self._place, _MOST_EMPTY_ROWS * (self._data[self._place - 5] == 6)):
            raise ValueError("a count is beyond the value's end")
        return count

    def _number(self, code: str) -> Any:
        (number,) = struct.unpack_from(f"<{code}", self._data, self._place)
        self._place += struct.calcsize(f"<{code}")
        return number


_TEXT = "s"
_MOST_EMPTY_ROWS = 1 << 12
_SCALARS = {7: _TEXT, 8: "q", 9: "d", 10: "?", 11: None}
_LISTS = {1: _TEXT, 2: "q", 3: "d", 4: "?"}
_CELLS = {0x10: None, 0x11: _TEXT, 0x12: "q", 0x13: "d", 0x14: "?"}


def _json(data: memoryview) -> Any:
    return values.from_json(data) if data[0] > 0x20 else _Tagged(data).value()


_FIELDS = {
    "int": values.number("<i8", "int"),
    "float": values.number("<f8", "float"),
    "bool": values.number("?", "bool"),
    "str": values.TEXT,
    "text": values.TEXT,
    "bytes": values.BYTES,
    "numpy": values.array(_numpy_view),
    "tensor": StoredField("tensor", _tensor, _tensor_view),
    "jpeg": values.IMAGE_FILE,
    "image": values.IMAGE_FILE,
    "jpeg_array": values.IMAGE_FILES,
    "pil": values.RAW_IMAGE,
    "json": StoredField("json", _json),
}
