"""Verified, decoded bytes on the node's disk, shared by every process of one user.

    | frame 10 | ... | frame 26 | a hash of each | seal |        an *extent*, in its place in the data file

An extent is first a *promise*: room for frames that someone will need. Whoever claims a promise fetches it, and writes
the seal last. So a reader that gets there before the prefetcher does its job, and what a killed process leaves is a
promise like any other.
"""

import itertools
import multiprocessing
import os
import socket
import stat
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from headrace.errors import warn
from headrace.storage.blobs import Blob
from headrace.storage.cache.index import SEAL_BYTES, Extent, ExtentIndex
from headrace.storage.cache.ledger import Ledger, disk_cost
from headrace.storage.cache.space import Space, is_private
from headrace.storage.stores.mounts import is_slow_mount
from headrace.system.meter import meter
from headrace.system.runtime import runtime

HASH_BYTES = 8

FrameRange = tuple[int, int]
"""A first frame, and the one after the last."""

# A large file's extents have several names, so that finding one goes through only a few records.
_BYTES_PER_NAME = 1 << 26
_PRODUCER_TIMEOUT_SECONDS = 600


class Cache:
    """A fault of its disk never raises: the bytes are then just not kept. Get one from `open_cache`."""

    def __init__(self, root: str, limit: int | None) -> None:
        self.space, self._arguments = Space(root, limit), (root, limit)
        self._index = ExtentIndex(self.space)
        self.warning: str | None = None
        """What it has said about its lack of room."""
        self._start_afresh()
        runtime.after_fork(self._start_afresh)

    def __reduce__(self) -> tuple[Any, ...]:
        return _cache_at, self._arguments

    def get(self, key: str, produce: Callable[[], bytes], *, timeout: float = _PRODUCER_TIMEOUT_SECONDS) -> bytes:
        """The bytes that `key` names. One process of the node produces them, and the others wait up to `timeout`.

        They are kept as a `Blob` of one frame with this key would be, so such a blob can read parts of them.
        """
        name = _name(key, 0)
        content = self._read_whole(name)
        meter.count({"cache_misses" if content is None else "cache_hits": 1})
        if content is not None:
            return content
        with suppress(OSError), self.space.exclusive():
            pass  # It makes the folders.
        with self.space.claim(name.hex(), timeout):
            if (content := self._read_whole(name)) is not None:
                return content
            made = produce()
            for extent in self._cover(name, [(0, 1)], lambda *_: len(made), time.time_ns(), ()):
                self.fill(extent, lambda: made, None, 0)
        if self.space.trouble or disk_cost(len(made)) > self.space.limit:
            self.warn_reader(len(made))
        return made

    def cover(self, blob: Blob, spans: list[FrameRange], stamp: int, keep: Container[Extent] = ()) -> list[Extent]:
        """Extents that hold these frames, with gaps promised. All get this stamp, but for those in `keep`."""
        names = _by_name(blob, spans)
        return [extent for name, cuts in names for extent in self._cover(name, cuts, blob.bytes_in, stamp, keep)]

    def whole(self, blob: Blob, spans: list[FrameRange]) -> list[Extent]:
        """The extents that have some of these frames already. It changes nothing."""
        ledger, names = self.space.look(), _by_name(blob, spans)
        return [extent for name, cuts in names for extent in self._find(ledger, name, cuts)[0] if extent.ready]

    def is_covered(self, blob: Blob, spans: list[FrameRange]) -> bool:
        """Whether all of these frames are there or promised. It changes nothing."""
        ledger = self.space.look()
        return not any(self._find(ledger, name, cuts)[1] for name, cuts in _by_name(blob, spans))

    def restamp(self, stamps: Mapping[Extent, int]) -> dict[Extent, Extent]:
        """Give extents new stamps. Returns those that are still there, each as it is now."""
        with suppress(OSError), self.space.exclusive() as ledger:
            kept = {each: stamp for each, stamp in stamps.items() if each.place and ledger.holds(each.place)}
            self._stamp(kept)
            return {each: each for each in self._as_they_are(kept)}
        return {}

    def fill(
        self, extent: Extent, produce: Callable[[], bytes], frame_bytes: int | None, timeout: float
    ) -> bytes | None:
        """Keep a promise, and return its content. None if it is gone, or someone else kept it or is still at it."""
        if not extent.place:
            return None
        with self.space.claim_place(extent.place, timeout) as is_mine:
            if not is_mine or self._as_they_are([extent])[0].ready:
                return None
            content = produce()
            view = memoryview(content)
            frames = [view[at : at + frame_bytes] for at in range(0, len(view), frame_bytes)] if frame_bytes else [view]
            hashes = b"".join(frame_hash(extent, *numbered) for numbered in enumerate(frames, extent.first))
            if len(content) + len(hashes) + SEAL_BYTES == extent.place.size:
                self.space.write(extent.place, [content, hashes, extent.seal])
            else:
                self.discard(extent)
            return content

    def discard(self, extent: Extent) -> None:
        with suppress(OSError), self.space.exclusive():
            self._index.remove(extent)

    def contents(self) -> list[Extent]:
        """Every extent and promise."""
        ledger = self.space.look()
        return self._as_they_are(self._index.all(ledger)) if ledger else []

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

    def _find(
        self, ledger: Ledger | None, name: bytes, spans: list[FrameRange]
    ) -> tuple[list[Extent], list[FrameRange]]:
        """The extents that overlap these spans, and the gaps between them."""
        if not ledger:
            return [], spans
        listed = self._index.find(ledger, name, min(spans)[0], max(spans)[1])
        while True:
            found, gaps = _split(listed, spans)
            found = self._as_they_are(found)
            # After a power cut, a promise from before it may lie over another extent.
            old = {each for each in found if each.place and each.place.eviction < ledger.eviction_at_boot}
            if not (broken := {each for each in old if not each.ready}):
                return found, gaps
            listed = [each for each in listed if each not in broken]

    def _as_they_are(self, extents: Iterable[Extent]) -> list[Extent]:
        """With `ready` set on those that have their seal by now."""
        extents = list(extents)
        if not all(each.ready for each in extents):
            with suppress(OSError), self.space.opened("data", os.O_RDONLY) as data:
                return [each if each.ready else replace(each, ready=_is_sealed(data, each)) for each in extents]
        return extents

    def _stamp(self, stamps: Mapping[Extent, int]) -> None:
        if stamps:
            self.space.stamp([each.place for each in stamps if each.place], list(stamps.values()))

    def _cover(
        self,
        name: bytes,
        spans: list[FrameRange],
        bytes_in: Callable[[int, int], int],
        stamp: int,
        keep: Container[Extent],
    ) -> list[Extent]:
        found, gaps = self._find(self.space.look(), name, spans)
        for extent in found:
            if extent not in keep:
                self._stamp({extent: stamp})
        if gaps:
            with suppress(OSError), self.space.exclusive() as ledger:
                found, gaps = self._find(ledger, name, spans)
                while gaps and (place := self.space.take(_stored(bytes_in(*gaps[0]), *gaps[0]), stamp)):
                    self._index.add(Extent(name, *gaps[0], place))
                    found.append(Extent(name, *gaps.pop(0), place))
        return found + [Extent(name, *gap) for gap in gaps]

    def _read_whole(self, name: bytes) -> bytes | None:
        for extent in self._find(self.space.look(), name, [(0, 1)])[0]:
            if extent.ready and extent.place:
                with suppress(OSError), open(self.space.data_path, "rb") as file:
                    file.seek(extent.place.offset)
                    content = file.read(extent.place.size - HASH_BYTES - SEAL_BYTES)
                    if frame_hash(extent, 0, content) == file.read(HASH_BYTES):
                        self._stamp({extent: time.time_ns()})
                        return content
                self.discard(extent)
        return None


def frame_hash(extent: Extent, frame: int, content: bytes | memoryview) -> bytes:
    """It is seeded, so that no other frame that comes to lie in the same place can pass for this one."""
    return xxhash.xxh3_64_digest(content, int.from_bytes(extent.name[8:], "little") ^ frame)


def stored_bytes(blob: Blob, extent: Extent) -> int:
    return _stored(blob.bytes_in(extent.first, extent.stop), extent.first, extent.stop)


def _stored(content_bytes: int, first: int, stop: int) -> int:
    return content_bytes + HASH_BYTES * (stop - first) + SEAL_BYTES


def _is_sealed(data: int, extent: Extent) -> bool:
    assert extent.place
    return os.pread(data, SEAL_BYTES, extent.place.offset + extent.place.size - SEAL_BYTES) == extent.seal


def _name(key: str, number: int) -> bytes:
    return xxhash.xxh3_128_digest(f"{number} {key}".encode(errors="surrogatepass"))


def _by_name(blob: Blob, spans: list[FrameRange]) -> list[tuple[bytes, list[FrameRange]]]:
    per_name = max(_BYTES_PER_NAME // blob.frame_bytes, 1)
    by_number: dict[int, list[FrameRange]] = {}
    for first, stop in spans:
        for number in range(first // per_name, (stop - 1) // per_name + 1):
            cut = max(first, number * per_name), min(stop, (number + 1) * per_name)
            by_number.setdefault(number, []).append(cut)
    return [(_name(blob.key, number), cuts) for number, cuts in by_number.items()]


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
    usual = str(folder / f"headrace-cache-v2-{os.getuid()}")
    if is_slow_mount(folder):  # Nodes would not see each other's evictions in time.
        usual += f"-{socket.gethostname()}"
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
