"""Verified, decoded bytes on the node's disk, shared by every process of one user.

    <hash of a key>/10-27         frames 10 to 26, then a hash of each: an *extent*
    <hash of a key>/27-43.part    a *promise*: room for an extent that someone will need

Whoever locks a promise fetches it, and renames it when it is whole. So a reader that gets there before the prefetcher
does its job, and what a killed process leaves is a promise like any other.
"""

import itertools
import multiprocessing
import os
import stat
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from headrace.errors import warn
from headrace.storage.blobs import Blob
from headrace.storage.cache.space import ENTRY_NAME, Space, disk_cost, is_private
from headrace.storage.stores.mounts import is_slow_mount
from headrace.system.locks import locked
from headrace.system.meter import meter
from headrace.system.runtime import runtime

HASH_BYTES = 8

FrameRange = tuple[int, int]
"""A first frame, and the one after the last."""

# A large file's extents are spread over folders, so that finding one lists only a few names.
_BYTES_PER_FOLDER = 1 << 26
_PRODUCER_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Extent:
    folder: str
    first: int
    stop: int
    ready: bool = field(default=False, compare=False)
    """Whether it was whole when it was found."""
    refused: bool = field(default=False, compare=False)
    """Whether there was no room for it."""

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.first}-{self.stop}"

    @property
    def promise(self) -> str:
        return f"{self.path}.part"


class Cache:
    """A fault of its disk never raises: the bytes are then just not kept. Get one from `open_cache`."""

    def __init__(self, root: str, limit: int | None) -> None:
        self.space, self._arguments = Space(root, limit), (root, limit)
        self.warning: str | None = None
        """What it has said about its lack of room."""
        self._start_afresh()
        runtime.after_fork(self._start_afresh)

    def __reduce__(self) -> tuple[Any, ...]:
        return _cache_at, self._arguments

    @property
    def is_trusted(self) -> bool:
        """Whoever can write an entry can write its hashes. Asked at each use: the folder may be made at any time."""
        return is_private(self.space.root)

    def get(self, key: str, produce: Callable[[], bytes], *, timeout: float = _PRODUCER_TIMEOUT_SECONDS) -> bytes:
        """The bytes that `key` names. One process of the node produces them, and the others wait up to `timeout`.

        They are kept as a `Blob` of one frame with this key would be, so such a blob can read parts of them.
        """
        extent = Extent(self._folder(key, 0), 0, 1)
        content = self._read_whole(extent)
        meter.count({"cache_misses" if content is None else "cache_hits": 1})
        if content is not None:
            return content
        with suppress(OSError), self.space.exclusive():
            if not self._list(extent.folder):
                self._promise(extent, 0, time.time_ns())
        content = self.fill(extent, produce, None, timeout)
        if content is None and (content := self._read_whole(extent)) is not None:
            return content
        content = produce() if content is None else content
        if self.space.trouble or disk_cost(len(content)) > self.space.limit:
            self.warn_reader(len(content))
        return content

    def cover(self, blob: Blob, spans: list[FrameRange], stamp: int, keep: Container[Extent] = ()) -> list[Extent]:
        """Extents that hold these frames, with gaps promised. All get this stamp, but for those in `keep`."""
        folders = self._by_folder(blob, spans)
        return [extent for folder, cuts in folders for extent in self._cover_in(folder, blob, cuts, stamp, keep)]

    def whole(self, blob: Blob, spans: list[FrameRange]) -> list[Extent]:
        """The extents that have some of these frames already. It changes nothing."""
        folders = self._by_folder(blob, spans)
        return [extent for folder, cuts in folders for extent in _split(self._list(folder), cuts)[0] if extent.ready]

    def is_covered(self, blob: Blob, spans: list[FrameRange]) -> bool:
        """Whether all of these frames are there or promised. It changes nothing."""
        return not any(_split(self._list(folder), cuts)[1] for folder, cuts in self._by_folder(blob, spans))

    def restamp(self, extent: Extent, stamp: int) -> Extent | None:
        """The extent as it is now, or None if it is gone."""
        # Whole is tried again last, since a promise may be renamed at any moment.
        for path in (extent.path, extent.promise, extent.path):
            try:
                os.utime(path, ns=(stamp, stamp))
            except OSError:
                if not os.path.exists(path):
                    continue
            return Extent(extent.folder, extent.first, extent.stop, ready=path == extent.path)
        return None

    def fill(
        self, extent: Extent, produce: Callable[[], bytes], frame_bytes: int | None, timeout: float
    ) -> bytes | None:
        """Keep a promise, and return its content. None if it is gone, or someone else kept it or is still at it."""
        if not self.is_trusted:
            return None
        with ExitStack() as stack:
            try:
                descriptor = stack.enter_context(locked(extent.promise, os.O_RDWR, timeout))
            except OSError:
                return None
            if descriptor is None or not _is_at(descriptor, extent.promise):
                return None
            content = produce()
            with suppress(OSError):
                self._publish(descriptor, extent, content, frame_bytes)
            return content

    def discard(self, extent: Extent) -> None:
        with suppress(OSError), self.space.exclusive():
            self.space.remove(extent.path)

    def warn_reader(self, size: int) -> None:
        """A read of `size` bytes could not be kept. Where someone prefetches, the warning is left to them."""
        if not multiprocessing.current_process().daemon and (not self.needs or disk_cost(size) > self.space.limit > 0):
            self.warn_once(size)

    def warn_once(self, at_least: int = 0) -> None:
        if self.warning:
            return
        hinted = self.needed()
        megabytes = -(-max(hinted, at_least) * 11 // 10**7)
        needs = f"about {megabytes} MB" if hinted else f"at least {megabytes} MB, and about 2 GB a source to shuffle"
        if self.space.trouble:
            problem, fix = f"can't be written ({self.space.trouble})", "Free some space, or give another cache_dir."
        else:
            problem = f"is limited to {self.space.limit / 1e6:.3g} MB"
            fix = "Raise max_cache_size, or shuffle with fewer lanes."
        self.warn_with(f"The cache at {self.space.root} {problem}, so reading will be slower. It needs {needs}. {fix}")

    def warn_with(self, message: str) -> None:
        with self._needs_lock:
            if self.warning:
                return
            self.warning = message
        warn(message)

    def note_need(self, owner: object, size: int) -> None:
        """`owner` prefetches, and wants this much room."""
        with self._needs_lock:
            self.needs[owner] = size

    def needed(self) -> int:
        with self._needs_lock:
            return sum(self.needs.values())

    def _start_afresh(self) -> None:
        self._needs_lock = threading.Lock()
        self.needs: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def _folder(self, key: str, number: int) -> str:
        return f"{self.space.root}/{xxhash.xxh3_128_hexdigest(f'{number} {key}'.encode(errors='surrogatepass'))}"

    def _by_folder(self, blob: Blob, spans: list[FrameRange]) -> list[tuple[str, list[FrameRange]]]:
        per_folder = max(_BYTES_PER_FOLDER // blob.frame_bytes, 1)
        by_number: dict[int, list[FrameRange]] = {}
        for first, stop in spans:
            for number in range(first // per_folder, (stop - 1) // per_folder + 1):
                cut = max(first, number * per_folder), min(stop, (number + 1) * per_folder)
                by_number.setdefault(number, []).append(cut)
        return [(self._folder(blob.key, number), cuts) for number, cuts in by_number.items()]

    def _list(self, folder: str) -> list[Extent]:
        if not self.is_trusted:
            return []
        try:
            matches = [match for name in os.listdir(folder) if (match := ENTRY_NAME.fullmatch(name))]
        except OSError:
            return []
        return [Extent(folder, *row) for row in sorted((int(each[1]), int(each[2]), not each[3]) for each in matches)]

    def _cover_in(
        self, folder: str, blob: Blob, spans: list[FrameRange], stamp: int, keep: Container[Extent]
    ) -> list[Extent]:
        found, gaps = _split(self._list(folder), spans)
        for extent in found:
            if extent not in keep:
                self.restamp(extent, stamp)
        if not gaps:
            return found
        with suppress(OSError), self.space.exclusive():
            found, gaps = _split(self._list(folder), spans)
            wanted = [Extent(folder, *gap) for gap in gaps]
            made = 0
            while made < len(wanted) and self._promise(wanted[made], stored_bytes(blob, wanted[made]), stamp):
                made += 1
            found, gaps = found + wanted[:made], gaps[made:]
        return found + [Extent(folder, *gap, refused=True) for gap in gaps]

    def _promise(self, extent: Extent, size: int, stamp: int) -> bool:
        if not self.space.take(disk_cost(size), stamp):
            return False
        with suppress(FileExistsError):
            os.mkdir(extent.folder)
        descriptor = os.open(extent.promise, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            os.ftruncate(descriptor, size)
            os.utime(descriptor, ns=(stamp, stamp))
        finally:
            os.close(descriptor)
        return True

    def _publish(self, descriptor: int, extent: Extent, content: bytes, frame_bytes: int | None) -> None:
        view = memoryview(content)
        frames = [view[at : at + frame_bytes] for at in range(0, len(view), frame_bytes)] if frame_bytes else [view]
        hashes = b"".join(map(xxhash.xxh3_64_digest, frames))
        size, promised = len(view) + len(hashes), os.fstat(descriptor)
        if size != promised.st_size:
            with self.space.exclusive():
                if not self.space.take(disk_cost(size) - disk_cost(promised.st_size), time.time_ns()):
                    return
                os.ftruncate(descriptor, size)
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(view)
                file.write(hashes)
            os.utime(descriptor, ns=(promised.st_mtime_ns, promised.st_mtime_ns))
        except OSError as error:
            self.space.note_failure(error)
            raise
        with self.space.exclusive():
            if _is_at(descriptor, extent.promise):
                os.rename(extent.promise, extent.path)

    def _read_whole(self, extent: Extent) -> bytes | None:
        if not self.is_trusted:
            return None
        try:
            with open(extent.path, "rb") as file:
                content, digest = file.read(max(os.fstat(file.fileno()).st_size - HASH_BYTES, 0)), file.read()
        except OSError:
            return None
        if xxhash.xxh3_64_digest(content) != digest:
            self.discard(extent)
            return None
        self.restamp(extent, time.time_ns())
        return content


def stored_bytes(blob: Blob, extent: Extent) -> int:
    return blob.bytes_in(extent.first, extent.stop) + HASH_BYTES * (extent.stop - extent.first)


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def _split(listed: list[Extent], spans: list[FrameRange]) -> tuple[list[Extent], list[FrameRange]]:
    """The extents that overlap these spans, and the gaps between them. The spans must not overlap each other."""
    found: dict[Extent, None] = {}
    gaps = []
    for first, stop in spans:
        for extent in listed:
            if first < stop and extent.first < stop and extent.stop > first:
                if extent.first > first:
                    gaps.append((first, extent.first))
                found[extent], first = None, extent.stop
        if first < stop:
            gaps.append((first, stop))
    return list(found), gaps


def open_cache(cache_dir: str | os.PathLike[str] | None = None, max_cache_size: int | None = None) -> Cache:
    """The cache in this folder. Nothing is written until something is kept."""
    folder = _default_folder() if cache_dir is None else Path(os.path.expanduser(cache_dir)).absolute()
    usual = str(folder / f"headrace-cache-v1-{os.getuid()}")
    root = next(filter(_can_be_ours, itertools.chain([usual], (f"{usual}-{n}" for n in itertools.count(2)))))
    if root != usual:
        warn(f"Other users can write to {usual}, so the cache is in {root}. Delete the former to free its space.")
    return _cache_at(root, max_cache_size)


def _can_be_ours(root: str) -> bool:
    if not os.path.lexists(root) or is_private(root):
        return True
    with suppress(OSError):
        os.rmdir(root)  # Only if it is empty. A file system without permissions would collect such folders.
    return not os.path.lexists(root)


def _default_folder() -> Path:
    if os.path.isabs(chosen := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(chosen)
    home = Path(os.path.expanduser("~/.cache"))
    if home.is_absolute() and not is_slow_mount(home) and os.access(home if home.exists() else home.parent, os.W_OK):
        return home
    # On clusters, home is shared by all nodes. In containers it is often read-only.
    with suppress(OSError):
        scratch = Path(tempfile.gettempdir(), f"headrace-{os.getuid()}")
        scratch.mkdir(0o700, exist_ok=True)
        if (found := scratch.lstat()).st_uid == os.getuid() and stat.S_ISDIR(found.st_mode):
            return scratch
    return home.absolute()


_caches: "weakref.WeakValueDictionary[tuple[str, int | None], Cache]" = weakref.WeakValueDictionary()


def open_caches() -> list[Cache]:
    return [cache for reference in _caches.valuerefs() if (cache := reference())]


def _cache_at(root: str, limit: int | None) -> Cache:
    """The sources of a mixture get one object, which adds up their needs and warns once."""
    return _caches.setdefault((root, limit), Cache(root, limit))
