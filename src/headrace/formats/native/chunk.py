"""A chunk file: a head that the index vouches for, then frames that the head vouches for.

| magic, version, length of JSON | JSON | hash of each frame | stored size of each frame | frames ... |
|<------------------------------------- head ------------------------------------------>|
"""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from headrace.errors import HeadraceError
from headrace.formats.native import FORMAT_VERSION
from headrace.formats.native.compression import Codec, decompress
from headrace.storage.blobs import Blob
from headrace.storage.cache.cache import Cache
from headrace.storage.store import DamagedFileError, MissingFileError, Store

FRAME_BYTES = 1 << 16

_MAGIC = b"HRCHUNK\0"
_START = struct.Struct("<8sII")
_HEAD_TIMEOUT_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class ChunkInfo:
    """A chunk's row in the index."""

    name: str
    encoding: str
    """How the body holds its samples: `RECORDS`, or the text of a `TokenEncoding`."""
    samples: int
    tokens: int
    body_bytes: int
    file_bytes: int
    head_bytes: int
    head_hash: int


def build_chunk(
    body: memoryview, notes: dict[str, Any], codec: Codec | None, frame_bytes: int
) -> tuple[bytes, list[bytes | memoryview]]:
    """The head and the stored frames of a chunk. `notes` go into the head's JSON."""
    frames = [body[start : start + frame_bytes] for start in range(0, len(body), frame_bytes)]
    hashes = np.array([xxhash.xxh3_64_intdigest(frame) for frame in frames], "<u8")
    stored: list[bytes | memoryview] = [*frames]
    if codec:
        # A frame that doesn't shrink stays as it is. Its stored size tells the reader so.
        stored = [min(pair, key=len) for pair in zip(stored, codec.compress(frames), strict=True)]
    text = json.dumps({**notes, "frame_bytes": frame_bytes, "compression": codec and codec.name}).encode()
    sizes = np.array([len(frame) for frame in stored], "<u4")
    head = _START.pack(_MAGIC, FORMAT_VERSION, len(text)) + text + hashes.tobytes() + sizes.tobytes()
    return head, stored


class Chunk(Blob):
    """An open chunk. Opening reads and verifies only the head."""

    has_checksums = True

    def __init__(self, store: Store, info: ChunkInfo, cache: Cache | None = None) -> None:
        self._store, self._name, self._head_hash = store, info.name, info.head_hash
        self.url, self.key, self.size = store.url_of(info.name), f"native-{info.head_hash:016x}", info.body_bytes
        path = store.fast_path(info.name)
        fetch = partial(self._read, 0, info.head_bytes, self._checked_head)
        head = fetch() if path or not cache else cache.get(f"{self.key}-head", fetch, timeout=_HEAD_TIMEOUT_SECONDS)
        try:
            hashes_at = _START.size + _START.unpack_from(head)[2]
            self.notes: dict[str, Any] = json.loads(head[_START.size : hashes_at])
            self.frame_bytes = self.notes["frame_bytes"]
            self.frames = -(-self.size // self.frame_bytes)
            self._hashes = np.frombuffer(head, "<u8", self.frames, hashes_at)
            sizes = np.frombuffer(head, "<u4", self.frames, hashes_at + self._hashes.nbytes)
        except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
            raise self.damaged("its head can't be parsed") from error
        self._edges = np.concatenate([[0], sizes]).cumsum(dtype=np.int64) + info.head_bytes
        if info.file_bytes == info.head_bytes + self.size and path:
            self.in_place = path, info.head_bytes

    def load(self, first: int, stop: int) -> bytes:
        return self._read(self._edges.item(first), self._edges.item(stop), partial(self._decode, first, stop))

    def verified_file(self) -> bytes:
        """The whole file as it is stored, once each frame has been checked."""

        def check(data: bytes) -> bytes:
            edges = self._edges.tolist()
            self._checked_head(data[: edges[0]])
            for frame in range(self.frames):
                self._decode(frame, frame + 1, data[edges[frame] : edges[frame + 1]])
            return data

        return self._read(0, self._edges.item(-1), check)

    def check(self, frame: int, content: bytes | memoryview) -> None:
        if xxhash.xxh3_64_intdigest(content) != self._hashes.item(frame):
            raise self.damaged(f"frame {frame} does not match its checksum")

    def damaged(self, how: str) -> HeadraceError:
        return DamagedFileError(
            f"{self.url} is damaged: {how}. If it was replaced while it was being read, open the dataset again. "
            "Otherwise restore it from a copy, or write the dataset again."
        )

    def _checked_head(self, head: bytes) -> bytes:
        if xxhash.xxh3_64_intdigest(head) != self._head_hash:
            raise self.damaged("its head does not match the checksum in the index")
        return head

    def _decode(self, first: int, stop: int, stored: bytes) -> bytes:
        edges = (self._edges[first : stop + 1] - self._edges[first]).tolist()
        frames: list[bytes | memoryview] = []
        for frame, start, end in zip(range(first, stop), edges, edges[1:], strict=False):
            size, piece = self.bytes_in(frame, frame + 1), memoryview(stored)[start:end]
            content = piece if len(piece) == size else decompress(self.notes["compression"], piece, size)
            if content is None:
                raise self.damaged(f"frame {frame} can't be decompressed")
            self.check(frame, content)
            frames.append(content)
        return stored if all(isinstance(frame, memoryview) for frame in frames) else b"".join(frames)

    def _read(self, start: int, stop: int, decode: Callable[[bytes], bytes]) -> bytes:
        def check(data: bytes) -> bytes:
            if len(data) < stop - start:
                raise self.damaged(f"it is truncated, and ends before byte {stop:,}")
            return decode(data)

        try:
            return self._store.read_checked(self._name, start, stop, check)
        except MissingFileError:
            raise MissingFileError(
                f"{self.url} is listed in the dataset's index, but does not exist. If the dataset was replaced or "
                "deleted while it was being read, open it again. If it was copied, copy the missing file too."
            ) from None
