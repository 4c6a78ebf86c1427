"""Decompression that never makes more than it was told to."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import zstandard

from headrace.errors import HeadraceError, brief
from headrace.formats.common.faults import MAX_UNPACKED_BYTES, damaged, too_large

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_MAGICS = {
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "gz": re.compile(rb"\x1f\x8b\x08"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "bz2": re.compile(rb"BZh\d1AY&SY"),
}
_PACKAGES = {"br": "brotli", "snappy": "cramjam"}
_PIECE_BYTES = 1 << 24
# zstd unpacks all that it is fed, to 32,768 times the size at most.
_ZSTD_STEP_BYTES = 4096
_ZSTD_MAX_WINDOW = 1 << 31


def codec_of(start: bytes) -> str | None:
    return next((codec for codec, magic in _MAGICS.items() if magic.match(start)), None)


def require_codec(url: str, codec: str) -> None:
    if codec in _PACKAGES:
        try:
            import_module(_PACKAGES[codec])
        except ImportError:
            raise HeadraceError(f"{url} is compressed with {codec}: pip install {_PACKAGES[codec]}") from None
    elif codec not in _MAGICS:
        raise HeadraceError(
            f"{url} uses the compression {brief(codec)}, which headrace does not know. Write it with zstd."
        )


@contextmanager
def unpacking(url: str, codec: str | None, packed: Any, *, whole: bool = True) -> Iterator[Any]:
    """A file object of the content, which can be read forwards. Only if it is `whole` must zstd's last frame end."""
    try:
        if codec == "zstd":
            zstd = zstandard.ZstdDecompressor(max_window_size=_ZSTD_MAX_WINDOW)
            yield (
                io.BufferedReader(_Zstd(zstd, packed)) if whole else zstd.stream_reader(packed, read_across_frames=True)
            )
        else:
            yield {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}[codec](packed) if codec else packed  # type: ignore[operator]
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise _not_unpacked(url, str(codec), error) from error


class _Zstd(io.RawIOBase):
    """Unlike the library's own reader, this one notices a file that ends in the middle of a frame."""

    def __init__(self, zstd: zstandard.ZstdDecompressor, packed: Any) -> None:
        self._zstd, self._packed = zstd, packed
        self._frame: Any = None
        self._piece, self._unused = memoryview(b""), b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._piece and (data := self._unused or self._packed.read(_ZSTD_STEP_BYTES)):
            frame = self._frame or self._zstd.decompressobj()
            self._piece = memoryview(frame.decompress(data))
            self._frame, self._unused = (None, frame.unused_data) if frame.eof else (frame, b"")
        if not self._piece and self._frame is not None:
            raise EOFError("the last frame is cut short")
        size = min(len(buffer), len(self._piece))
        buffer[:size], self._piece = self._piece[:size], self._piece[size:]
        return size


def unpack(url: str, codec: str, packed: bytes | memoryview, size: int | None = None) -> bytes:
    """The content, which must have `size` bytes if that is given."""
    limit = MAX_UNPACKED_BYTES if size is None else size
    if limit > MAX_UNPACKED_BYTES:
        raise too_large(url)
    if codec in _PACKAGES:
        try:
            content = (_brotli if codec == "br" else _snappy)(bytes(packed), limit)
        except Exception as error:  # Each library has an error type of its own.
            raise _not_unpacked(url, codec, error) from error
    else:
        with unpacking(url, codec, io.BytesIO(packed), whole=False) as stream:
            content = _read_beyond(stream, limit, _PIECE_BYTES if size is not None else 1 << 16)
    if size is None and len(content) > limit:
        raise too_large(url)
    if size not in (None, len(content)):
        raise damaged(url, f"it is truncated, or does not unpack to the {size:,} bytes that were recorded for it")
    return content


def _read_beyond(stream: Any, limit: int, step: int) -> bytes:
    """Up to one byte more than `limit`. Memory is taken as data comes, since a recorded size may be false."""
    pieces, left = [], limit + 1
    while left and (piece := stream.read(min(left, step))):
        pieces.append(piece)
        left -= len(piece)
    return b"".join(pieces)


def _brotli(packed: bytes, limit: int) -> bytes:
    content: bytes = import_module("brotli").Decompressor().process(packed, output_buffer_limit=limit + 1)
    return content


def _snappy(packed: bytes, limit: int) -> bytes:
    snappy = import_module("cramjam").snappy
    return bytes(snappy.decompress_raw(packed)) if snappy.decompress_raw_len(packed) <= limit else b""


def _not_unpacked(url: str, codec: str, error: Exception) -> HeadraceError:
    return damaged(url, f"it is truncated, or is not {codec} data ({brief(str(error))})")
