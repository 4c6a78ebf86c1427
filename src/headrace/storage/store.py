"""The one interface to any place that holds files."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from headrace.errors import HeadraceError

T = TypeVar("T")

# Even if a link spoils one answer in five, ten in a row mean that the file itself is bad.
_READS_OF_BAD_BYTES = 10


class MissingFileError(HeadraceError):
    """The store answered, and has no such file."""


class ReplacedFileError(HeadraceError):
    """The file is no longer the version that was asked for."""


class DamagedFileError(HeadraceError):
    """The bytes that came are not those that were written."""


@dataclass(frozen=True)
class FileInfo:
    name: str
    size: int
    version: str
    """Changes whenever the file is replaced: an ETag, a generation or a time."""


class Store(ABC):
    """A folder. Names are relative to it, with `/` between their parts. Stores can be pickled and forked."""

    url: str
    """Where the folder is, fit for a message: it holds no secret."""
    account = ""
    """A hash of what else decides which folder that is, such as an endpoint."""

    def url_of(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}"

    def fast_path(self, name: str) -> Path | None:
        """The file's path, if it is on a local disk that is quick enough to be read in place."""
        return None

    def quickest_answer(self) -> float:
        """The seconds that a small read has taken at best."""
        return math.inf

    def suits_prefetcher(self) -> bool:
        """Whether the data must be downloaded, and a copy of this store in another process would get the same."""
        return self.fast_path("") is None

    @abstractmethod
    def read(self, name: str, start: int = 0, stop: int | None = None, *, version: str | None = None) -> bytes:
        """A range of a file, shorter only if the file ends first. Raises `MissingFileError`.

        With `version`, from a `FileInfo`, it is an error if the file has been replaced since.
        """

    def read_latest(self, name: str) -> bytes:
        """A whole file that another machine may just have written."""
        return self.read(name)

    def read_checked(self, name: str, start: int, stop: int | None, check: Callable[[bytes], T]) -> T:
        """What `check` makes of a range. If it raises `DamagedFileError` and a network may be to blame, read again."""
        for attempt in range(0 if self.fast_path(name) else _READS_OF_BAD_BYTES - 1):
            try:
                return check(self.read(name, start, stop))
            except DamagedFileError:
                time.sleep(0.02 * attempt)
        return check(self.read(name, start, stop))

    def replaced(self, name: str) -> HeadraceError:
        return ReplacedFileError(f"{self.url_of(name)} was replaced while it was being read. Open the dataset again.")

    @abstractmethod
    def stat(self, name: str) -> FileInfo | None: ...

    @abstractmethod
    def list(self, *, recursive: bool = True) -> Iterator[FileInfo]:
        """The files in the folder, in no promised order. A folder that does not exist has none."""

    @abstractmethod
    def write(self, name: str, data: bytes | memoryview) -> None:
        """Create or replace a file, atomically and durably."""

    @abstractmethod
    def swap(self, name: str, data: bytes, expected: str | None) -> bool:
        """Write a file only if its version is still `expected` (None: it is absent). Returns whether it was."""

    def excludes_rivals(self, name: str, data: bytes) -> bool:
        """Whether only one of several machines can win a `swap`. It may be tried on this file, which holds `data`."""
        return True

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""
