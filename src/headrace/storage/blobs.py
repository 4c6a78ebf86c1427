"""How a format describes one of its files to the storage layer."""

from abc import ABC, abstractmethod
from pathlib import Path


class Blob(ABC):
    """The decoded content of a file. It is fetched, verified and decoded a frame at a time, by several threads.

    A file that can only be decoded whole is one frame.
    """

    url: str
    key: str
    """Names the content in the cache: equal keys mean equal bytes in equal frames. Where the format has no checksum
    to make it from, use the file's URL and `FileInfo.version`, and read with that version."""
    size: int
    frame_bytes: int
    """The size of every frame but the last."""
    in_place: tuple[Path, int] | None = None
    """A fast local file that holds the content as it is, and where in the file it starts."""

    has_checksums: bool = False
    """Whether `check` is worth copying a frame out for."""

    @abstractmethod
    def load(self, first: int, stop: int) -> bytes:
        """Fetch, decode and verify these frames."""

    def check(self, frame: int, content: bytes | memoryview) -> None:  # noqa: B027
        """Raise if this is not the frame's content, as far as the format can tell. Only `in_place` frames need it."""

    def bytes_in(self, first: int, stop: int) -> int:
        return min(stop * self.frame_bytes, self.size) - first * self.frame_bytes
