"""PIL images to and from bytes, without loss. Pillow is imported only on meeting an image."""

import io
import json
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError

_SUFFIXES = {
    "JPEG": "jpg jpeg jpe jfif",
    "PNG": "png",
    "WEBP": "webp",
    "GIF": "gif",
    "BMP": "bmp",
    "TIFF": "tif tiff",
    "PPM": "ppm pgm pbm",
    "AVIF": "avif",
}
_FORMATS = tuple(_SUFFIXES)
PICTURE_SUFFIXES = " ".join(_SUFFIXES.values()).split()
KEPT_AS_THEY_CAME = ("JPEG", "MPO", "PNG", "WEBP")
"""Cameras' JPEGs are often MPO."""

_MODES_OF_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_ORIENTATION = 0x0112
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


def open_image(data: memoryview | bytes) -> Any:
    """As from `Image.open`: it is decoded when its pixels are first used."""
    # Naming the formats keeps stored bytes away from Pillow's plugins that run other programs. Older ones lack AVIF.
    return require_pillow().open(io.BytesIO(data), formats=_FORMATS if data[4:8] == b"ftyp" else _FORMATS[:-1])


def upright(image: Any) -> Any:
    """Turned as its EXIF orientation says."""
    from PIL import ImageOps

    return image if _orientation(image) == 1 else ImageOps.exif_transpose(image)


def image_file(image: Any) -> bytes:
    """A file that any tool opens: the one that the image came from, or else a PNG or TIFF."""
    if (original := _original_file(image)) is not None:
        return original
    exif = {"exif": _exif(_orientation(image))} if _orientation(image) != 1 else {}
    image.save(file := io.BytesIO(), "PNG" if image.mode in _MODES_OF_PNG else "TIFF", compress_level=1, **exif)
    return file.getvalue()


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
        | ({"orientation": _orientation(image)} if _orientation(image) != 1 else {})
    ).encode()
    return _PIXELS_HEAD.pack(_PIXELS_MAGIC, len(head)) + head + pixels


def decode_image(data: bytes) -> Any:
    if not data.startswith(_PIXELS_MAGIC):
        return open_image(data)
    pixels_at = _PIXELS_HEAD.size + _PIXELS_HEAD.unpack_from(data)[1]
    head = json.loads(data[_PIXELS_HEAD.size : pixels_at])
    image = require_pillow().frombytes(head["mode"], tuple(head["size"]), data[pixels_at:])
    if "orientation" in head:
        image.info["exif"] = _exif(head["orientation"])
    if head["palette"]:
        image.putpalette(*head["palette"])
    if isinstance(transparency := head["transparency"], str):
        image.info["transparency"] = bytes.fromhex(transparency)
    elif transparency is not None:
        image.info["transparency"] = tuple(transparency) if isinstance(transparency, list) else transparency
    return image


def _orientation(image: Any) -> Any:
    return image.getexif().get(_ORIENTATION, 1) if "exif" in image.info else 1


def _exif(orientation: int) -> bytes:
    exif = require_pillow().Exif()
    exif[_ORIENTATION] = orientation
    return bytes(exif.tobytes())


def _original_file(image: Any) -> bytes | None:
    if image.format not in KEPT_AS_THEY_CAME or image.tell() != 0:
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
