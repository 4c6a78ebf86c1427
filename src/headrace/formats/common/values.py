"""From the bytes of one stored value to the value. A failure here is the sample's fault, not the file's."""

import datetime
import json
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError, brief
from headrace.formats.common.images import open_image, require_pillow

Decode = Callable[[memoryview], Any]

_PLAIN_TYPES = frozenset({str, int, float, bool, bytes, np.ndarray})
_RAW_IMAGE_HEAD = struct.Struct("<III")


@dataclass(frozen=True)
class StoredField:
    """How one leaf of every sample is stored."""

    type_name: str
    decode: Decode
    view: Callable[[memoryview], NDArray[Any]] | None = None
    """For numbers: the value as an array over the last of its bytes. Such fields are stacked in one copy."""


def text(data: memoryview) -> str:
    return str(data, "utf-8")


def from_json(data: memoryview) -> Any:
    return json.loads(bytes(data))


def number(dtype: str, type_name: str | None = None) -> StoredField:
    """A Python number, or without `type_name` a NumPy scalar."""
    view = partial(array_view, np.dtype(dtype), ())
    return StoredField(type_name or "scalar", partial(_item if type_name else _scalar, view), view)


def array(view: Callable[[memoryview], NDArray[Any]]) -> StoredField:
    return StoredField("array", partial(_copy, view), view)


def array_view(dtype: np.dtype[Any], shape: tuple[int, ...], data: memoryview) -> NDArray[Any]:
    return np.frombuffer(data, dtype).reshape(shape)


def raw_image(data: memoryview) -> Any:
    width, height, mode_bytes = _RAW_IMAGE_HEAD.unpack_from(data)
    mode, pixels = text(data[_RAW_IMAGE_HEAD.size :][:mode_bytes]), data[_RAW_IMAGE_HEAD.size + mode_bytes :]
    if max(width, 1) * max(height, 1) > 8 * len(pixels) + 8:  # Pillow would allocate the image first.
        raise ValueError(f"{len(pixels):,} bytes are too few for {width:,} by {height:,} pixels")
    return require_pillow().frombytes(mode, (width, height), bytes(pixels))


def listed(decode: Decode, unused_bytes: int, data: memoryview) -> list[Any]:
    """A count, that many sizes, and the values."""
    data = data[unused_bytes:]
    (count,) = struct.unpack_from("<I", data)
    edges = list(accumulate(np.frombuffer(data, "<u4", count, 4).tolist(), initial=4 + 4 * count))
    if edges[-1] != len(data):
        raise ValueError("the sizes of a list's values do not add up")
    return [decode(data[start:stop]) for start, stop in pairwise(edges)]


def storable(value: Any) -> Any:
    """A sample as the native format can hold it: decimals, UUIDs and Python's own dates become text."""
    if isinstance(value, dict):
        return {key: each if type(each) in _PLAIN_TYPES else storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(storable, value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return str(value) if isinstance(value, Decimal | UUID) else value


def pickled(url: str, name: object, allowed: bool) -> StoredField:
    return StoredField("pickle", pickle.loads if allowed else partial(_refuse_pickle, url, name))


def pickle_refused(url: str, name: object) -> HeadraceError:
    return HeadraceError(
        f"The field {brief(name)} of {url} is pickled, and loading it can run any code. "
        "If you trust the data, pass allow_pickle=True. Otherwise leave the field out with columns=."
    )


TEXT, BYTES, JSON = StoredField("str", text), StoredField("bytes", bytes), StoredField("json", from_json)
IMAGE_FILE, RAW_IMAGE = StoredField("image", open_image), StoredField("image", raw_image)
IMAGE_FILES = StoredField("list", partial(listed, open_image, 0))


def _item(view: Callable[[memoryview], NDArray[Any]], data: memoryview) -> Any:
    return view(data).item()


def _scalar(view: Callable[[memoryview], NDArray[Any]], data: memoryview) -> Any:
    return view(data)[()]


def _copy(view: Callable[[memoryview], NDArray[Any]], data: memoryview) -> Any:
    return view(data).copy()


def _refuse_pickle(url: str, name: object, data: memoryview) -> Any:
    raise pickle_refused(url, name)
