"""The cache's room on disk: one file that grows to the limit, and whose space is then used again.

    data        what is cached
    ledger      which places in it are good. Its lock is the whole cache's.
    stamps      for each of the ledger's cells, a time that says how badly it is wanted. The lowest stamp goes first.
    claims/     a locked file for each place that is being written
    index/      see `index.py`

Two rules keep a reader from getting another entry's bytes:

- An eviction is in the ledger before its space is written, and readers look at the ledger after they have copied.
- A claimed place is never evicted, so a slow writer harms nobody.

Whatever a kill, a power cut or a stray edit leaves inconsistent makes the cache start again from nothing.
"""

import errno
import multiprocessing
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from headrace.errors import log
from headrace.order import Ints
from headrace.storage.cache.ledger import BLOCK_BYTES, Allocation, Ledger, cell_edges, cells_of, disk_cost, read_ledger
from headrace.storage.stores.mounts import is_ephemeral_in_a_pod
from headrace.system.locks import locked
from headrace.system.runtime import runtime

_PLACE_NAME = re.compile(r"(\d{1,20})-(\d{1,20})-\d+")
_OWN_NAME = re.compile(rf"{_PLACE_NAME.pattern}|[0-9a-f]{{3}}|[0-9a-f]{{32}}")
_LOCK_TIMEOUT_SECONDS = 60
_SECONDS_BEFORE_TRYING_AGAIN = 120
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# An eviction frees a few cells' worth, so that little is lost at the end of what it frees.
_EVICTIONS_IN_A_CACHE = 256
_MOST_EVICTIONS_IN_A_BOOT = 1 << 40
# Kubernetes evicts a pod that passes its limit, and does not tell the pod what that is.
_BYTES_IN_A_POD = 4 * 10**9
_NEVER = np.iinfo(np.int64).max


def is_private(folder: str) -> bool:
    """Whether it is there, and only this user can change what it holds."""
    try:
        found = os.stat(folder)
        return found.st_uid == os.lstat(folder).st_uid == os.getuid() and not found.st_mode & 0o022
    except OSError:
        return False


class Space:
    def __init__(self, root: str, limit: int | None) -> None:
        self.root, self.data_path, self._limit = root, f"{root}/data", limit
        self.trouble: str | None = None
        """Why the disk refuses writes. It is forgotten once one succeeds at the full limit."""
        self._lowered: tuple[int, float] = (0, 0)
        self._known: Ledger | None = None
        self._cut_to: int | None = None
        self._start_afresh()
        runtime.after_fork(self._start_afresh)

    def _start_afresh(self) -> None:
        self._turn = threading.Lock()

    @property
    def limit(self) -> int:
        """Half of the room that the disk has for it, unless a limit was given. Less for a while after a failure."""
        if self._limit is None:
            with suppress(OSError), self.exclusive():
                pass
        return self._current_limit()

    def look(self) -> Ledger | None:
        """The ledger as it is now, or None if there is no cache to read. As a rule it takes no lock."""
        # Whoever can write an entry can write its hashes. This is asked each time: the folder may be made at any time.
        if not is_private(self.root):
            return None
        with suppress(OSError):
            with self.opened("ledger", os.O_RDONLY) as descriptor:
                ledger = self._read(descriptor)
            if ledger and ledger.boot == _boot():
                return ledger
            with self.exclusive() as ledger:
                return ledger
        return None

    def note_failure(self, error: OSError) -> None:
        """On a full disk, go on in less room. After any other failure, stop writing."""
        self.trouble = error.strerror or type(error).__name__
        used = self._known.size if self._known and error.errno in _NO_ROOM else 0
        self._lowered = min(used, self._current_limit()) * 9 // 10, time.monotonic() + _SECONDS_BEFORE_TRYING_AGAIN

    @contextmanager
    def opened(self, name: str, flags: int) -> Iterator[int]:
        descriptor = os.open(f"{self.root}/{name}", flags | os.O_NOFOLLOW, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def claim(self, name: str, timeout: float) -> Iterator[bool]:
        """Whether this thread got the claim within `timeout`. A killed process's claims are free at once."""
        path, deadline = f"{self.root}/claims/{name}", time.monotonic() + timeout
        while is_private(self.root):
            with ExitStack() as stack:
                try:
                    descriptor = stack.enter_context(locked(path, os.O_RDWR | os.O_CREAT, deadline - time.monotonic()))
                except OSError as error:
                    if error.errno in _NO_ROOM:
                        self.note_failure(error)
                    break
                if descriptor is None:
                    break
                if os.fstat(descriptor).st_nlink:  # Or else its last owner has deleted it.
                    stack.callback(_delete, path)
                    yield True
                    return
        yield False

    @contextmanager
    def claim_place(self, place: Allocation, timeout: float) -> Iterator[bool]:
        """Whether the place is good, and this thread's to `write`."""
        # With the identity, a writer from before `clear` can't delete a later claim on the same bytes.
        with self.claim(f"{place.offset}-{place.size}-{place.identity}", timeout) as claimed:
            is_good = False
            if claimed:
                # Under the lock, so that any eviction has either finished or will see the claim.
                with suppress(OSError), self.exclusive() as ledger:
                    is_good = ledger.holds(place)
            yield is_good

    def write(self, place: Allocation, parts: Sequence[bytes]) -> None:
        """Fill a claimed place. A failure is only noted."""
        try:
            with self.opened("data", os.O_WRONLY) as descriptor:
                if (ledger := self.look()) and ledger.holds(place):  # Then it is the right file that is open.
                    _write_at(descriptor, place.offset, [*parts, bytes(disk_cost(place.size) - place.size)])
                    if time.monotonic() >= self._lowered[1]:
                        self.trouble = None
        except FileNotFoundError:
            return
        except OSError as error:
            self.note_failure(error)

    def stamp(self, places: Sequence[Allocation], stamps: Sequence[int]) -> None:
        """Raise these places' stamps. Without the lock, a stamp that is given at the same moment may be lost."""
        spans = [place.cells for place in places]
        first, stop = min(each.start for each in spans), max(each.stop for each in spans)
        with suppress(OSError), self.opened("stamps", os.O_RDWR | os.O_CREAT) as descriptor:
            wanted = np.zeros(stop - first, np.int64)
            for row in sorted(range(len(spans)), key=stamps.__getitem__):
                wanted[spans[row].start - first : spans[row].stop - first] = stamps[row]
            os.pwrite(descriptor, np.maximum(wanted, _read_stamps(descriptor, first, stop)).data, 8 * first)

    @contextmanager
    def exclusive(self) -> Iterator[Ledger]:
        """Keep out every other thread and process. The methods below need this."""
        with ExitStack() as stack:
            if time.monotonic() < self._lowered[1] and not self._lowered[0]:
                raise OSError(errno.EAGAIN, self.trouble)
            try:
                self._descriptor = self._lock_ledger(stack)
                self._settle()
                yield self.ledger
            except OSError as error:
                if not isinstance(error, FileNotFoundError):  # Someone is deleting the folder.
                    self.note_failure(error)
                raise

    def take(self, size: int, stamp: int) -> Allocation | None:
        """Take room, evicting only what is wanted less than `stamp`."""
        cost, limit = disk_cost(size), self._current_limit() // BLOCK_BYTES * BLOCK_BYTES
        if cost > limit:
            return None
        # Only once for each limit: two jobs would otherwise cut and grow the file by turns.
        if self._cut_to != limit and self._cut(limit):
            self._cut_to = limit
        ledger = self.ledger
        if ledger.free_start + cost > ledger.free_stop:
            if ledger.size + cost <= limit:
                ledger = replace(ledger, free_start=ledger.size, free_stop=ledger.size + cost)
            elif evicted := self._evict(cost, max(limit, ledger.size), stamp):
                ledger = evicted
            else:
                return None
        place = Allocation(ledger.identity, ledger.eviction, ledger.free_start, size)
        if (end := place.offset + cost) > ledger.size:
            with self.opened("data", os.O_WRONLY) as descriptor:
                _grow(descriptor, ledger.size, end)
        self._record(replace(ledger, size=max(ledger.size, end), free_start=end))
        self.stamp([place], [stamp])
        return place

    def clear(self) -> None:
        """Start from nothing, in a new file: claims on the old one must stay harmless."""
        os.ftruncate(self._descriptor, 0)
        with suppress(OSError), self.opened("data", os.O_WRONLY) as descriptor:
            os.ftruncate(descriptor, 0)  # Deleting it frees nothing while a reader has it mapped.
        for name in ("data", "stamps"):
            _delete(f"{self.root}/{name}")
        for folder in (f"{self.root}/index", f"{self.root}/claims"):
            os.makedirs(folder, 0o700, exist_ok=True)
            for name in filter(_OWN_NAME.fullmatch, os.listdir(folder)):
                _delete(f"{folder}/{name}")
        with self.opened("data", os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            self._record(Ledger(identity=secrets.randbits(64), inode=os.fstat(descriptor).st_ino, boot=_boot()))

    def _current_limit(self) -> int:
        room, until = self._lowered
        return room if time.monotonic() < until else self._limit or 0

    def _lock_ledger(self, stack: ExitStack) -> int:
        if self._turn.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            stack.callback(self._turn.release)
            if not is_private(self.root):
                os.makedirs(self.root, 0o700, exist_ok=True)
                if not is_private(self.root):
                    raise OSError(errno.EPERM, "other users can write to it, so it is not trusted")
            ledger = stack.enter_context(locked(f"{self.root}/ledger", os.O_RDWR | os.O_CREAT, _LOCK_TIMEOUT_SECONDS))
            if ledger is not None:
                return ledger
        raise OSError(errno.ETIMEDOUT, f"another process has kept it locked for {_LOCK_TIMEOUT_SECONDS} s")

    def _read(self, descriptor: int) -> Ledger | None:
        """The ledger, if it is sound and describes the data file. A file that was cut short would read as zeros."""
        with suppress(FileNotFoundError):
            if ledger := read_ledger(descriptor, self._known):
                found = os.lstat(self.data_path)
                if found.st_ino == ledger.inode and found.st_size >= ledger.size:
                    self._known = ledger
                    return ledger
        return None

    def _settle(self) -> None:
        ledger = self._read(self._descriptor)
        has_folders = all(os.path.isdir(f"{self.root}/{name}") for name in ("index", "claims"))
        if ledger is None or not has_folders or ledger.eviction > _NEVER // 2:
            self.clear()
        elif ledger.boot != _boot():
            # Nothing is synced, so after a power cut the other files may know of later places than the ledger does.
            with self.opened("data", os.O_WRONLY) as descriptor:
                os.ftruncate(descriptor, ledger.size)
            later = ledger.eviction + _MOST_EVICTIONS_IN_A_BOOT
            self._record(replace(ledger, boot=_boot(), eviction=later, eviction_at_boot=later, free_stop=0))
        else:
            self.ledger = ledger
        if self._limit is None:
            half, size = (shutil.disk_usage(self.root).free + self.ledger.size) // 2, self.ledger.size
            # Free space wavers, which is no reason to cut the file.
            self._limit = size if half < size < half + half // 8 else half
            if self._limit > _BYTES_IN_A_POD and is_ephemeral_in_a_pod(Path(self.root)):
                self._limit = _BYTES_IN_A_POD
                if multiprocessing.parent_process() is None:
                    log.info(
                        f"The cache at {self.root} takes up to {_BYTES_IN_A_POD / 1e9:.0f} GB of this pod's "
                        "ephemeral-storage. If the pod's limit allows more, or less, say so with max_cache_size."
                    )

    def _record(self, ledger: Ledger, *, has_evicted: bool = False) -> None:
        _write_at(self._descriptor, 0, [ledger.head, ledger.evictions.tobytes() if has_evicted else b""])
        self.ledger = self._known = ledger

    def _is_claimed(self, cells: slice) -> bool:
        for name in os.listdir(f"{self.root}/claims"):
            if match := _PLACE_NAME.fullmatch(name):
                its = cells_of(int(match[1]), int(match[1]) + int(match[2]))
                if its.start < cells.stop and cells.start < its.stop:
                    with self.claim(name, 0) as was_free:  # Taking it deletes what a killed process has left.
                        if not was_free:
                            return True
        return False

    def _cut(self, limit: int) -> bool:
        """Whether the file is within the limit now."""
        ledger = self.ledger
        if max(ledger.size, ledger.free_stop) > limit:
            cells = cells_of(limit, max(ledger.size, ledger.free_stop))
            if self._is_claimed(cells):
                return False
            size = min(ledger.size, limit)
            self._record(replace(ledger.after_evicting(cells), size=size, free_stop=0), has_evicted=True)
            with self.opened("data", os.O_WRONLY) as descriptor:
                os.ftruncate(descriptor, size)
        return True

    def _evict(self, cost: int, room: int, stamp: int) -> Ledger | None:
        """Free the stretch of the first `room` bytes whose most wanted cell is wanted least."""
        count = cells_of(0, room).stop
        edges = np.minimum(cell_edges()[: count + 1], room)
        with self.opened("stamps", os.O_RDWR | os.O_CREAT) as descriptor:
            stamps = _read_stamps(descriptor, 0, count)
            for size in dict.fromkeys([cost * max(room // _EVICTIONS_IN_A_CACHE // cost, 1), cost]):
                for cells in _least_wanted(stamps, edges, size, stamp):
                    if not self._is_claimed(cells):
                        start, stop = edges.item(cells.start), edges.item(cells.stop)
                        ledger = replace(self.ledger.after_evicting(cells), free_start=start, free_stop=stop)
                        self._record(ledger, has_evicted=True)
                        os.pwrite(descriptor, bytes(8 * (cells.stop - cells.start)), 8 * cells.start)
                        return ledger
        return None


def _least_wanted(stamps: Ints, edges: Ints, size: int, below: int) -> Iterator[slice]:
    """Stretches of cells that hold `size` bytes and have only stamps under `below`, the best first."""
    # A stretch may as well begin where the stamp changes, and there are far fewer such places than cells.
    (runs,) = np.diff(stamps, prepend=-1).nonzero()
    stops = edges.searchsorted(edges[runs] + size)
    if not (count := int((stops < len(edges)).sum())):
        return
    spans = np.stack([np.arange(count), runs.searchsorted(stops[:count])], axis=1).ravel()
    highest = np.maximum.reduceat(np.append(stamps[runs], 0), spans)[::2]
    while highest[best := int(highest.argmin())] < below:
        yield slice(runs.item(best), stops.item(best))
        highest[best] = _NEVER


def _read_stamps(descriptor: int, first: int, stop: int) -> Ints:
    stamps = np.frombuffer(os.pread(descriptor, 8 * (stop - first), 8 * first).ljust(8 * (stop - first), b"\0"), "i8")
    # The clock has been set back since a stamp from the future was given. Whoever still wants the place will say so.
    return np.where(stamps > time.time_ns(), 0, stamps.clip(0))


def _grow(descriptor: int, size: int, wanted: int) -> None:
    """With its blocks, where the system can, so that a full disk shows before anything is downloaded for them."""
    try:
        os.posix_fallocate(descriptor, size, wanted - size)
    except (AttributeError, OSError) as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            os.ftruncate(descriptor, size)
            raise
        os.ftruncate(descriptor, wanted)


def _write_at(descriptor: int, offset: int, parts: list[bytes]) -> None:
    os.lseek(descriptor, offset, os.SEEK_SET)
    written = os.writev(descriptor, parts)
    for part in parts:  # A write may be short.
        rest, written = memoryview(part)[written:], max(written - len(part), 0)
        while rest:
            rest = rest[os.write(descriptor, rest) :]


def _delete(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


@cache
def _boot() -> int:
    try:
        return xxhash.xxh3_64_intdigest(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    except OSError:
        return 0
