"""The codecs that may compress a frame."""

import re
import threading
import zlib
from dataclasses import dataclass

import zstandard

from headrace.errors import HeadraceError, brief

_LEVELS = {"zstd": (range(1, 23), 3), "gzip": (range(1, 10), 6)}
_GZIP_WRAPPER = 31


@dataclass(frozen=True)
class Codec:
    name: str
    level: int

    @staticmethod
    def parse(text: str) -> "Codec":
        """From "zstd", "gzip", or either with a level, as in "zstd:9"."""
        match = re.fullmatch(r"(zstd|gzip)(?::(\d{1,2}))?", str(text).strip().lower())
        if match:
            levels, usual = _LEVELS[match[1]]
            if (level := int(match[2] or usual)) in levels:
                return Codec(match[1], level)
        raise HeadraceError(
            f'compression must be None, "zstd", "gzip", "zstd:1" to "zstd:22" or "gzip:1" to "gzip:9", '
            f"but is {brief(text)}."
        )

    def compress(self, frames: list[memoryview]) -> list[bytes]:
        if self.name == "zstd":
            compressor = zstandard.ZstdCompressor(level=self.level)
            return [compressor.compress(frame) for frame in frames]
        compressors = (zlib.compressobj(self.level, wbits=_GZIP_WRAPPER) for _ in frames)
        return [each.compress(frame) + each.flush() for each, frame in zip(compressors, frames, strict=True)]


class _ThreadCodecs(threading.local):
    def __init__(self) -> None:
        self.zstd = zstandard.ZstdDecompressor()


_per_thread = _ThreadCodecs()


def decompress(codec: str, stored: memoryview, size: int) -> bytes | None:
    """The frame's content, or None if `stored` is not `size` bytes under this codec. Never makes more than that."""
    try:
        if codec == "gzip":
            content = zlib.decompressobj(_GZIP_WRAPPER).decompress(stored, size + 1)
        elif zstandard.frame_content_size(stored) == size:
            content = _per_thread.zstd.decompress(stored)
        else:
            return None
    except (zlib.error, zstandard.ZstdError):
        return None
    return content if len(content) == size else None
