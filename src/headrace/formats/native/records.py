"""From a sample to its record. Nothing is inferred from other samples, and nothing is pickled."""

import datetime
import json
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError, brief
from headrace.formats.common.images import encode_image, is_image
from headrace.formats.common.tensors import from_tensor, is_tensor
from headrace.formats.native.layouts import Layout, TypeTree, layout_of
from headrace.formats.reader import ListCell

RECORDS = "records"
MAX_DEPTH = 64
MAX_SAMPLE_BYTES = 2_000_000_000

_INT64 = range(-(2**63), 2**63)
_PLAIN_VALUES = frozenset({type(None), bool, int, float, str})
_STORABLE = "None, bool, int, float, str, bytes, Path, NumPy arrays, tensors and PIL images, in dicts, lists and tuples"


class UnstorableSampleError(HeadraceError):
    """Names the field at fault. The caller knows the input, and should name it too."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.keys: list[str | int] = []

    def __str__(self) -> str:
        # A sample that is nested too deeply has a long path, of which the start is what helps.
        return f"sample{''.join(f'[{brief(key)}]' for key in self.keys[:8])} can't be stored: {self.args[0]}"


def encode(sample: Any) -> tuple[Layout, bytes]:
    """The sample's layout and its record. Equal samples give equal bytes."""
    encoder = _Encoder()
    layout = layout_of(encoder.visit(sample, 0))
    sizes = list(map(len, encoder.parts))
    if sum(sizes) > MAX_SAMPLE_BYTES:
        raise _too_large(sum(sizes))
    return layout, b"".join([layout.head.pack(layout.hash, *encoder.numbers, *sizes), *encoder.parts])


class _Encoder:
    def __init__(self) -> None:
        self.numbers: list[int | float] = []
        self.parts: list[bytes] = []
        self._copied = 0

    def visit(self, value: Any, depth: int) -> TypeTree:
        # Exact types throughout: a subclass would come back as its base.
        kind = type(value)
        if kind is str:
            self.parts.append(value.encode("utf-8", "surrogatepass"))
            return ("str",)
        if kind is float or kind is bool or (kind is int and value in _INT64):
            self.numbers.append(value)
            return (kind.__name__,)
        if kind is bytes:
            return self._part("bytes", value)
        if kind is np.ndarray or kind is np.memmap:
            return self._array("array", value)
        if kind is dict:
            return "dict", self._children(value.items(), depth), tuple(value)
        if kind is tuple:
            return "tuple", self._children(enumerate(value), depth)
        if kind is list or kind is ListCell:
            return self._list(value if kind is list else list(value), depth)
        return self._rarer(value)

    def _rarer(self, value: Any) -> TypeTree:
        if value is None:
            return ("none",)
        if type(value) is int:
            return self._json(value)
        if isinstance(value, np.generic):
            return self._array("scalar", np.asarray(value))
        is_time = isinstance(value, datetime.date | datetime.timedelta)
        if is_time and hasattr(value, "to_numpy") and getattr(value, "tzinfo", None) is None:  # One of pandas'.
            return self._rarer(value.to_numpy())
        if is_tensor(value):
            # torchvision's transforms take a plain tensor for an image, and pass over it if it was a box or a mask.
            if type(value).__name__ not in ("Tensor", "Parameter", "Image"):
                raise UnstorableSampleError(
                    f"it is a {type(value).__name__}, and would come back as a plain tensor. Store "
                    ".as_subclass(torch.Tensor) with what else is needed, and wrap it again in a transform."
                )
            if (dense := from_tensor(value)) is None:
                raise UnstorableSampleError("only dense tensors of the usual dtypes can. Convert it to one.")
            return self._array("tensor", *dense)
        try:
            if isinstance(value, Path):
                found = value.expanduser().stat()
                if not stat.S_ISREG(found.st_mode):
                    raise UnstorableSampleError(f"{brief(str(value))} is no file. To store its name, give a str.")
                self._reserve(found.st_size)
                return self._part("bytes", value.expanduser().read_bytes())
            if is_image(value):
                return self._part("image", encode_image(value))
        except (OSError, ValueError) as error:
            raise UnstorableSampleError(f"its content can't be read ({error}). Check the file.") from error
        raise UnstorableSampleError(f"it is of type {type(value).__qualname__}. {_advice(value)}")

    def _children(self, items: Any, depth: int) -> TypeTree:
        if depth >= MAX_DEPTH:
            raise UnstorableSampleError(f"it is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.")
        shapes = []
        for key, child in items:
            if type(key) is not str and type(key) is not int:
                raise UnstorableSampleError(f"its key {brief(key)} is of type {type(key).__name__}. Use str or int.")
            try:
                shapes.append(self.visit(child, depth + 1))
            except UnstorableSampleError as error:
                error.keys.insert(0, key)
                raise
        return tuple(shapes)

    def _list(self, values: list[Any], depth: int) -> TypeTree:
        """Lists of plain values are one part, so that their length is no part of the layout."""
        kinds = set(map(type, values))
        if kinds == {int} and min(values) in _INT64 and max(values) in _INT64:
            return self._part("ints", np.array(values, "<i8").tobytes())
        if kinds == {float}:
            return self._part("floats", np.array(values, "<f8").tobytes())
        if _is_plain(values, depth):
            return self._json(values)
        return "list", self._children(enumerate(values), depth)

    def _json(self, value: Any) -> TypeTree:
        try:
            text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        except ValueError as error:
            raise UnstorableSampleError("it holds an integer of thousands of digits. Store it as bytes.") from error
        return self._part("json", text.encode("utf-8", "surrogatepass"))

    def _array(self, kind: str, values: NDArray[Any], dtype: str | None = None) -> TypeTree:
        if values.dtype.kind not in "biufcSUMm":
            raise UnstorableSampleError(f"its dtype is {values.dtype}. Use a list, or a dict of plain arrays.")
        self._reserve(values.nbytes or max(values.shape, default=0))
        self.numbers += values.shape
        self.parts.append(values.tobytes())
        return kind, dtype or values.dtype.str, values.ndim

    def _reserve(self, size: int) -> None:
        """Refuse what is too large before the memory is taken."""
        self._copied += size
        if self._copied > MAX_SAMPLE_BYTES:
            raise _too_large(self._copied)

    def _part(self, name: str, data: bytes) -> TypeTree:
        self.parts.append(data)
        return (name,)


def _too_large(size: int) -> UnstorableSampleError:
    return UnstorableSampleError(
        f"it has {size:,} bytes, and the limit for a sample is {MAX_SAMPLE_BYTES:,}. Split it."
    )


def _is_plain(value: Any, depth: int) -> bool:
    """Whether JSON gives the value back with the same types."""
    if type(value) in _PLAIN_VALUES:
        return True
    if type(value) is dict and all(type(key) is str for key in value):
        value = list(value.values())
    return type(value) is list and depth < MAX_DEPTH and all(_is_plain(child, depth + 1) for child in value)


def _advice(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return "Convert it with .isoformat(), which keeps its time zone, or to a numpy.datetime64, which has none."
    if isinstance(value, datetime.timedelta):
        return "Convert it with numpy.timedelta64(...)."
    for base, plain in ((Mapping, "dict"), (bytearray | memoryview, "bytes"), (set | frozenset, "list")):
        if isinstance(value, base):
            return f"Convert it with {plain}(...)."
    for kind in (tuple, list, str, int, float):
        if isinstance(value, kind):
            return f"Convert it with {kind.__name__}(...)."
    return f"Convert it: a sample may hold {_STORABLE}."
