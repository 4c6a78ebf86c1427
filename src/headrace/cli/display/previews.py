"""A sample as a person would see it, field by field, and as plain values for JSON."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.formats.common.images import is_image
from headrace.formats.common.tensors import is_tensor

Detokenize = Callable[[list[int]], str]

_SHOWN_LETTERS, _SHOWN_NUMBERS, _SHOWN_BYTES = 1000, 24, 48
_NOT_TOKENS = ("mask", "position_ids", "document_ids", "token_type_ids")
_IMAGE_MAGICS = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
_SMALLEST_PICTURE = 8


@dataclass(frozen=True)
class Shown:
    """A sample, and where it is from."""

    source: str
    index: int
    sample: Any
    documents: list[int] | None = None
    step: int | None = None


@dataclass(frozen=True)
class Preview:
    name: str
    kind: str
    text: str
    value: Any


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The values inside dicts and lists, under names such as `meta.boxes[0]`. A list of numbers is one value."""
    if isinstance(value, Mapping) and value:
        for key, each in value.items():
            yield from leaves(each, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple) and not all(isinstance(each, int | float) for each in value):
        for number, each in enumerate(value):
            yield from leaves(each, f"{name}[{number}]")
    else:
        yield name, value


def previews(sample: Any, decode: Detokenize | None, *, full: bool) -> list[Preview]:
    found = []
    for name, value in leaves(sample):
        text = decoded(name, value, decode)
        text = _text_of(value, full) if text is None else text
        if not full and len(text) > _SHOWN_LETTERS:
            text = f"{text[:_SHOWN_LETTERS]}… ({len(text) - _SHOWN_LETTERS:,} more characters)"
        found.append(Preview(name, _kind_of(value), text, value))
    return found


def decoded(name: str, value: Any, decode: Detokenize | None) -> str | None:
    """The text of a row of tokens. Negative ones, such as the labels that a loss ignores, are left out."""
    if decode is None or name.endswith(_NOT_TOKENS):
        return None
    tokens = np.array(value) if isinstance(value, list | tuple) else _array_of(value)
    if tokens is None or tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        return None
    return decode([token for token in tokens.tolist() if 0 <= token < 2**32])


def picture_of(value: Any) -> Any | None:
    """A PIL image, if the value is one, the file of one, or an array of pixels."""
    if is_image(value):
        return value
    try:
        from PIL import Image
    except ImportError:
        return None
    if isinstance(value, bytes) and value.startswith(_IMAGE_MAGICS):
        return Image.open(io.BytesIO(value), formats=("JPEG", "PNG"))
    pixels = _array_of(value)
    if pixels is None or pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
        return None
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if min(pixels.shape[:2]) < _SMALLEST_PICTURE or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        return None
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else np.ascontiguousarray(pixels))


def as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if (array := _array_of(value)) is not None:
        return as_json((array.astype(str) if array.dtype.kind in "Mm" else array).tolist())
    if isinstance(value, bytes | bytearray):
        return {"base64": base64.b64encode(value).decode()}
    if is_image(value):
        return {"image": {"mode": value.mode, "width": value.width, "height": value.height}}
    is_plain = math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
    return value if is_plain else str(value)


def _array_of(value: Any) -> Any | None:
    if is_tensor(value):
        # NumPy lacks the narrow floats.
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def _kind_of(value: Any) -> str:
    if is_image(value):
        return f"{value.mode} image, {value.width} x {value.height}"
    if is_tensor(value) or isinstance(value, np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    name = type(value).__name__
    return f"{name}[{len(value)}]" if isinstance(value, bytes | list | tuple) else name


def _text_of(value: Any, full: bool) -> str:
    if is_image(value):
        return ""
    if isinstance(value, bytes):
        return repr(value) if full or len(value) <= _SHOWN_BYTES else f"{value[:_SHOWN_BYTES]!r}…"
    if isinstance(value, np.generic) or (array := _array_of(value)) is None:
        return str(value)
    shown = array.ravel() if full else array.ravel()[:_SHOWN_NUMBERS]
    return " ".join(map(str, shown)) + (" …" if len(shown) < array.size else "")
