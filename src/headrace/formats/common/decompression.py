"""Decompression that never makes more than it was told to."""

import bz2
import gzip
import io
import lzma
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
    ZSTD_MAGIC: "zstd",
    b"\x1f\x8b\x08": "gz",
    b"\xfd7zXZ\0": "xz",
    **{b"BZh%d1AY" % n: "bz2" for n in range(10)},
}
_PACKAGES = {"br": "brotli", "snappy": "cramjam"}
_PIECE_BYTES = 1 << 24


def codec_of(start: bytes) -> str | None:
    return next((codec for magic, codec in _MAGICS.items() if start.startswith(magic)), None)


def require_codec(url: str, codec: str) -> None:
    if codec in _PACKAGES:
        try:
            import_module(_PACKAGES[codec])
        except ImportError:
            raise HeadraceError(f"{url} is compressed with {codec}: pip install {_PACKAGES[codec]}") from None
    elif codec not in _MAGICS.values():
        raise HeadraceError(
            f"{url} uses the compression {brief(codec)}, which headrace does not know. Write it with zstd."
        )


@contextmanager
def unpacking(url: str, codec: str, packed: Any) -> Iterator[Any]:
    """A file object of the content, which can be read forwards."""
    try:
        if codec == "zstd":
            yield zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
        else:
            yield {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}[codec](packed)  # type: ignore[operator]
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise _not_unpacked(url, codec, error) from error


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
        with unpacking(url, codec, io.BytesIO(packed)) as stream:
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
