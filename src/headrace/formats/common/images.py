"""PIL images to and from bytes, without loss. Pillow is imported only on meeting an image."""

import io
import json
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError

_KEPT_AS_THEY_CAME = ("JPEG", "PNG", "WEBP")
_JPEG_MAGIC = b"\xff\xd8\xff"
_PIXELS_MAGIC = b"\0PIX"
_PIXELS_HEAD = struct.Struct("<4sI")


def is_image(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def require_pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise HeadraceError("This dataset holds images, which need Pillow: pip install pillow") from None
    return Image


def encode_image(image: Any) -> bytes:
    """The file that the image came from, if it is unchanged since. Otherwise its pixels."""
    if (file := _original_file(image)) is not None:
        return file
    pixels: bytes = image.tobytes()
    palette_mode = image.palette.mode if image.palette else None
    transparency = image.info.get("transparency")
    head = json.dumps(
        {
            "mode": image.mode,
            "size": image.size,
            "palette": palette_mode and [image.getpalette(palette_mode), palette_mode],
            "transparency": transparency.hex() if isinstance(transparency, bytes) else transparency,
        }
    ).encode()
    return _PIXELS_HEAD.pack(_PIXELS_MAGIC, len(head)) + head + pixels


def decode_image(data: bytes) -> Any:
    """A stored file comes back as from `Image.open`: it is decoded when its pixels are first used."""
    pillow = require_pillow()
    if not data.startswith(_PIXELS_MAGIC):
        # Naming the formats keeps stored bytes away from Pillow's plugins that run other programs.
        return pillow.open(io.BytesIO(data), formats=_KEPT_AS_THEY_CAME)
    pixels_at = _PIXELS_HEAD.size + _PIXELS_HEAD.unpack_from(data)[1]
    head = json.loads(data[_PIXELS_HEAD.size : pixels_at])
    image = pillow.frombytes(head["mode"], tuple(head["size"]), data[pixels_at:])
    if head["palette"]:
        image.putpalette(*head["palette"])
    if isinstance(transparency := head["transparency"], str):
        image.info["transparency"] = bytes.fromhex(transparency)
    elif transparency is not None:
        image.info["transparency"] = tuple(transparency) if isinstance(transparency, list) else transparency
    return image


def _original_file(image: Any) -> bytes | None:
    if image.format not in (*_KEPT_AS_THEY_CAME, "MPO") or image.tell() != 0:  # Cameras' JPEGs are often MPO.
        return None
    with suppress(OSError, ValueError):
        file = _bytes_behind(image)
        # Methods such as paste() and thumbnail() change an image in place, but they decode it first. draft() does not.
        undecoded = bool(image.tile)
        if undecoded and image.fp and file.startswith(_JPEG_MAGIC) and not image.decoderconfig:
            return file
        original = decode_image(file)
        same_form = (original.size, original.mode) == (image.size, image.mode)
        if same_form and (undecoded or _content(original) == _content(image)):
            return file
    return None


def _bytes_behind(image: Any) -> bytes:
    source = getattr(image, "fp", None)
    if source is None:
        return Path(image.filename).read_bytes()
    place = source.tell()
    source.seek(0)
    file: bytes = source.read()
    source.seek(place)
    return file


def _content(image: Any) -> tuple[Any, ...]:
    return image.tobytes(), image.getpalette(), image.info.get("transparency")
