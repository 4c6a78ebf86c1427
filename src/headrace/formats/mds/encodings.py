"""The encodings of MDS columns."""

import re
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError, brief
from headrace.formats.common import values
from headrace.formats.common.values import StoredField

_NUMBER = r"u?int(?:8|16|32|64)|float(?:16|32|64)"
_NDARRAY = re.compile(rf"ndarray(?::({_NUMBER})(?::(\d+(?:,\d+)*))?)?")
_UNUSED_BYTES_OF_LISTS = 4


def field_of(url: str, name: str, encoding: str, allow_pickle: bool) -> StoredField:
    if encoding in _FIELDS:
        return _FIELDS[encoding]
    if encoding == "pkl":
        return values.pickled(url, name, allow_pickle)
    if re.fullmatch(_NUMBER, encoding):
        return values.number(encoding)
    if match := _NDARRAY.fullmatch(encoding.replace(" ", "")):
        dtype = np.dtype(match[1]) if match[1] else None
        if dtype is not None and match[2]:
            return values.array(partial(values.array_view, dtype, tuple(map(int, match[2].split(",")))))
        return values.array(partial(_described_array, dtype))
    raise HeadraceError(
        f"The column {brief(name)} of {url} has the encoding {brief(encoding)}, which headrace does not know. "
        "Write it as bytes, and decode it in a transform."
    )


def _described_array(dtype: np.dtype[Any] | None, data: memoryview) -> NDArray[Any]:
    if dtype is None:
        dtype, data = np.dtype(f"<{'uif'[data[0] & 3]}{(data[0] & ~3) // 8}"), data[1:]
    shape = np.frombuffer(data, f"<u{1 << (data[0] & 3)}", data[0] >> 2, 1)
    return values.array_view(dtype, tuple(shape.tolist()), data[1 + shape.nbytes :])


def _from_text(kind: type, data: memoryview) -> Any:
    return kind(values.text(data))


_IMAGES = {"jpeg": values.IMAGE_FILE, "png": values.IMAGE_FILE, "pil": values.RAW_IMAGE}
_FIELDS = {
    "str": values.TEXT,
    "bytes": values.BYTES,
    "json": values.JSON,
    "int": values.number("<i8", "int"),
    "str_int": StoredField("int", partial(_from_text, int)),
    "str_float": StoredField("float", partial(_from_text, float)),
    "str_decimal": StoredField("Decimal", partial(_from_text, Decimal)),
    "jpeg_array": values.IMAGE_FILES,
    "jpegarray": values.IMAGE_FILES,
    **_IMAGES,
    **{
        f"list[{name}]": StoredField("list", partial(values.listed, image.decode, _UNUSED_BYTES_OF_LISTS))
        for name, image in _IMAGES.items()
    },
}
