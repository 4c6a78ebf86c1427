"""`scan_dir`: a folder in which one node keeps what took long to work out, for other nodes and later runs.

| head | its checksum | zstd of the rest, with zstd's checksum |
"""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import xxhash
import zstandard

from headrace.storage.store import MissingFileError, Store
from headrace.system.tables import Array

_CHECKSUM_BYTES = 8


@dataclass(frozen=True)
class Scans:
    store: Store | None = None
    """Without one, nothing is kept."""

    def get(self, key: str, produce: Callable[[], bytes], head_bytes: int = 0) -> bytes:
        """What `key` names. If it is missing or damaged, it is made and kept."""
        if (content := self.find(key, head_bytes)) is None:
            self.keep(key, content := produce(), head_bytes)
        return content

    def head(self, key: str, produce: Callable[[], bytes], head_bytes: int) -> bytes:
        """The start of what `get` gives, for one small request."""
        return self._head_of(key, self._read(key, head_bytes + _CHECKSUM_BYTES), head_bytes) or produce()[:head_bytes]

    def array(self, key: str, produce: Callable[[], Array]) -> Array:
        """An array of Python objects is not kept, since loading it could run any code."""
        if (content := self.find(key)) is not None:
            return np.load(io.BytesIO(content))  # type: ignore[no-any-return]
        values = produce()
        if self.store and not values.dtype.hasobject:
            np.save(file := io.BytesIO(), values)
            self.keep(key, file.getvalue())
        return values

    def find(self, key: str, head_bytes: int = 0) -> bytes | None:
        stored = self._read(key, None)
        if (head := self._head_of(key, stored, head_bytes)) is not None:
            with suppress(zstandard.ZstdError):
                rest = (frame := zstandard.ZstdDecompressor().decompressobj()).decompress(
                    stored[head_bytes + _CHECKSUM_BYTES :]
                )
                return head + rest if frame.eof else None
        return None

    def keep(self, key: str, content: bytes, head_bytes: int = 0) -> None:
        if self.store:
            head, rest = (
                content[:head_bytes],
                zstandard.ZstdCompressor(write_checksum=True).compress(content[head_bytes:]),
            )
            self.store.write(_name(key), head + _checksum(key, head) + rest)

    def _read(self, key: str, stop: int | None) -> bytes:
        with suppress(MissingFileError):
            return self.store.read(_name(key), 0, stop) if self.store else b""
        return b""

    @staticmethod
    def _head_of(key: str, stored: bytes, size: int) -> bytes | None:
        return stored[:size] if stored[size : size + _CHECKSUM_BYTES] == _checksum(key, stored[:size]) else None


def _name(key: str) -> str:
    return f"{xxhash.xxh3_128_hexdigest(ascii(key).encode())}.scan"


def _checksum(key: str, head: bytes) -> bytes:
    return xxhash.xxh3_64_digest(_name(key).encode() + head)
