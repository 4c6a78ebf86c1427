"""A dataset's files, and their content in the forms that `RangeReader` takes."""

import io
import json
import math
import os
import socket
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import xxhash

from headrace.formats.common.faults import damaged
from headrace.storage.blobs import Blob
from headrace.storage.cache.cache import Cache
from headrace.storage.store import FileInfo, MissingFileError, Store
from headrace.storage.stores.local import explained
from headrace.system.paged import Paged
from headrace.system.progress import progress_bar
from headrace.system.threads import in_parallel

T = TypeVar("T")

_FRAME_BYTES = 1 << 16
_FILES_IN_A_GROUP = 256


@dataclass(frozen=True)
class File:
    """One version of a file. Reading it once it has been replaced is an error."""

    store: Store
    cache: Cache
    info: FileInfo

    @staticmethod
    def listed_in_index(store: Store, cache: Cache, *names: str) -> "File":
        """The first of these names that exists."""
        for name in names:
            if info := store.stat(name):
                return File(store, cache, info)
        raise MissingFileError(
            f"{store.url_of(names[0])} is listed in the dataset's index, but does not exist. Copy the missing file too."
        )

    @staticmethod
    def named(store: Store, cache: Cache, name: str) -> "File":
        if (info := store.stat(name)) is None:
            raise MissingFileError(f"{store.url_of(name)} does not exist. Restore it, or remove the link to it.")
        return File(store, cache, info)

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def size(self) -> int:
        return self.info.size

    @property
    def url(self) -> str:
        return self.store.url_of(self.name if self.name.isprintable() else ascii(self.name)[1:-1])

    @property
    def is_local(self) -> bool:
        return self.store.fast_path(self.name) is not None

    def key(self, what: str) -> str:
        return f"foreign-2 {what} {self.size} {self.info.version} {self.url}"

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Exactly this range."""
        stop = self.size if stop is None else stop
        if 0 <= start <= stop <= self.size:
            data = self.store.read(self.name, start, stop, version=self.info.version) if start < stop else b""
            if len(data) == stop - start:
                return data
        raise damaged(self.url, f"it is truncated, or points outside itself: it has no bytes {start:,} to {stop:,}")

    def head(self, size: int) -> bytes:
        """The first bytes, or all if there are fewer."""
        return self.small_part(0, min(size, self.size))

    def small_part(self, start: int, stop: int) -> bytes:
        """A range that every process needs, and that one of them downloads."""
        if self.is_local:
            return self.read(start, stop)
        return self.derive(f"bytes {start}-{stop}", lambda: self.read(start, stop))

    def derive(self, what: str, produce: Callable[[], bytes]) -> bytes:
        """Something that is worked out from the file once per node, and kept in the cache."""
        return self.cache.get(self.key(what), produce)


class Files(Sequence[File]):
    """A list of files that takes little of a worker's memory."""

    def __init__(self, files: Iterable[File]) -> None:
        homes: dict[tuple[Store, Cache], int] = {}
        self._entries = Paged((homes.setdefault((file.store, file.cache), len(homes)), file.info) for file in files)
        self._homes = list(homes)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        home, info = self._entries[index]
        store, cache = self._homes[home]
        return File(store, cache, info)


class Stored(Blob):
    """A file's bytes as they are."""

    def __init__(self, file: File) -> None:
        self._file = file
        self.url, self.key, self.size, self.frame_bytes = file.url, file.key("stored"), file.size, _FRAME_BYTES
        if path := file.store.fast_path(file.name):
            with explained("read", path):
                self._path, self._identity = os.fsencode(path), _identity(os.stat(path))
            file.read(0, min(file.size, 1))  # Raises if it has been replaced since the dataset was opened.
            self.in_place, self.frame_bytes = (path, 0), max(file.size, 1)

    def read_in_place(self, start: int, stop: int) -> bytes:
        """As `File.read`, with less work for each call."""
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, stop - start, start) if stop <= self.size else b""
                if len(data) == stop - start and _identity(os.fstat(descriptor)) == self._identity:
                    return data
            finally:
                os.close(descriptor)
        return self._file.read(start, stop)  # It names the fault.

    def load(self, first: int, stop: int) -> bytes:
        return self._file.read(first * self.frame_bytes, min(stop * self.frame_bytes, self.size))


def _identity(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_ino, found.st_mtime_ns, found.st_size


def stored_file(files: Sequence[File], number: int) -> Stored:
    return Stored(files[number])


class Derived(Blob):
    """What `File.derive` gives for the same arguments, as a blob of one frame."""

    def __init__(self, file: File, what: str, size: int, produce: Callable[[], bytes]) -> None:
        self.url, self.key, self.size, self.frame_bytes = file.url, file.key(what), size, max(size, 1)
        self._produce = produce

    def load(self, first: int, stop: int) -> bytes:
        return self._produce()


class Window(io.RawIOBase):
    """A span of bytes as a file object, for libraries that want one. A read fetches at least `ahead` bytes."""

    def __init__(self, read: Callable[[int, int], bytes], start: int, stop: int, ahead: int = 0) -> None:
        self._read, self._start, self._stop, self.ahead = read, start, stop, ahead
        self._place = self._held_at = start
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = max(offset + (self._start, self._place, self._stop)[whence], self._start)
        return self._place - self._start

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def hold(self, start: int, stop: int) -> None:
        self._held, self._held_at = self._read(start, stop), start

    def read(self, size: int = -1) -> bytes:
        start, stop = self._place, self._stop if size < 0 else min(self._place + size, self._stop)
        if start >= stop:
            return b""
        if not self._held_at <= start <= stop <= self._held_at + len(self._held):
            self.hold(start, min(max(stop, start + self.ahead), self._stop))
        self._place = stop
        return self._held[start - self._held_at : stop - self._held_at]


def survey(items: Sequence[Any], look: Callable[[Any], T], what: str) -> list[T]:
    """`look` at many files at a time, showing progress if that takes a while."""
    first = _first_of(items)
    with progress_bar(f"headrace: {what}", len(items), "file") as bar:

        def look_and_count(item: Any) -> T:
            found = look(item)
            bar.update()
            return found

        found = in_parallel(look_and_count, [*items[first:], *items[:first]])
    return found[len(items) - first :] + found[: len(items) - first]


def survey_once(files: Sequence[File], name: str, look: Callable[[File], Any]) -> list[Any]:
    """As `survey`, for what JSON can hold. It is cached for groups of files, so many are quick to open again."""

    def look_at_all(group: Sequence[File]) -> bytes:
        first = _first_of(group)
        found = in_parallel(look, [*group[first:], *group[:first]])
        return json.dumps(found[len(group) - first :] + found[: len(group) - first]).encode()

    # Names decide where groups end, so a new file changes only its own.
    ends = [n for n, file in enumerate(files) if n and not zlib.crc32(ascii(file.name).encode()) % _FILES_IN_A_GROUP]
    groups = [files[start:stop] for start, stop in pairwise([0, *ends, len(files)]) if start < stop]
    found, first = dict[int, list[Any]](), _first_of(groups)
    for number in (*range(first, len(groups)), *range(first)):
        group = groups[number]
        key = xxhash.xxh3_128_hexdigest(ascii([file.key(name) for file in group]).encode())
        found[number] = json.loads(group[0].cache.get(f"group {key}", partial(look_at_all, group), timeout=math.inf))
    return [each for number in range(len(groups)) for each in found[number]]


def _first_of(items: Sequence[Any]) -> int:
    """Ranks start at different places, so that they share the work instead of waiting for each other."""
    return zlib.crc32(f"{socket.gethostname()} {os.getpid()}".encode()) % max(len(items), 1)
