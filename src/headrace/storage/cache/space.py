"""The cache's room on disk: how much is taken, and what goes to make more.

A file's modification time is its *stamp*: how badly it is wanted. The lowest stamp goes first. One small ledger holds
the total. It is raised before a file is made and lowered after one is deleted, so a kill can only leave it too high,
which the next search for something to evict puts right.
"""

import bisect
import errno
import heapq
import os
import re
import shutil
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from headrace.system.locks import locked
from headrace.system.runtime import runtime

ENTRY_NAME = re.compile(r"(\d{1,18})-(\d{1,18})(\.part)?")

_FOLDER_NAME = re.compile(r"[0-9a-f]{32}")
_LEDGER = struct.Struct("<q36s")
_BLOCK_BYTES = 4096
_LOCK_TIMEOUT_SECONDS = 60
_SECONDS_BEFORE_TRYING_AGAIN = 120
_MAX_VICTIMS = 50_000


def disk_cost(size: int) -> int:
    """A file's blocks, and one more for the folder that it may have to itself."""
    return (-(-size // _BLOCK_BYTES) + 1) * _BLOCK_BYTES


def is_private(folder: str) -> bool:
    """Whether it is there, and only this user can change what it holds."""
    try:
        found = os.stat(folder)
        return found.st_uid == os.lstat(folder).st_uid == os.getuid() and not found.st_mode & 0o022
    except OSError:
        return False


class Space:
    def __init__(self, root: str, limit: int | None) -> None:
        self.root, self._limit = root, limit
        self.trouble: str | None = None
        """Why the disk last refused a write."""
        self._lowered: tuple[int, float] = (0, 0)
        self._used = 0
        self._start_afresh()
        runtime.after_fork(self._start_afresh)

    def _start_afresh(self) -> None:
        self._turn = threading.Lock()
        self._victims: list[tuple[int, str]] = []

    @property
    def limit(self) -> int:
        """Half of the room that the disk has for it, unless a limit was given. Less for a while after a failure."""
        if self._limit is None:
            with suppress(OSError), self.exclusive():
                pass
        return self._current_limit()

    def note_failure(self, error: OSError) -> None:
        """On a full disk, go on in less room. After any other failure, stop writing."""
        self.trouble = error.strerror or type(error).__name__
        room = min(self._used, self._current_limit()) * 9 // 10 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 0
        self._lowered = room, time.monotonic() + _SECONDS_BEFORE_TRYING_AGAIN

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep out every other thread and process. The methods below, and any change of a name, need this."""
        with ExitStack() as stack:
            if time.monotonic() < self._lowered[1] and not self._lowered[0]:
                raise OSError(errno.EAGAIN, self.trouble)
            try:
                self._ledger = self._lock_ledger(stack)
                self._read_ledger()
                yield
            except OSError as error:
                self.note_failure(error)
                raise

    def take(self, cost: int, stamp: int) -> bool:
        """Take room, evicting only what is wanted less than `stamp`. Returns whether there was any."""
        limit, searched = self._current_limit(), False
        while cost <= limit < self._used + cost:
            if self._victims and self._victims[-1][0] < stamp:
                its_stamp, path = self._victims.pop()
                if self.remove(path, its_stamp):
                    searched = False
            elif searched:
                return False
            else:
                self._recount()
                searched = True
        if cost > limit:
            return False
        # The new entry is not on the list, and must go before these do.
        del self._victims[: bisect.bisect_right(self._victims, -stamp, key=lambda victim: -victim[0])]
        self._record(self._used + cost)
        return True

    def remove(self, path: str, stamp: int | None = None) -> bool:
        """Delete an entry, unless it is being written or no longer has this stamp."""
        with suppress(FileNotFoundError), locked(path, os.O_WRONLY, 0) as descriptor:
            if descriptor is None or stamp not in (None, (found := os.fstat(descriptor)).st_mtime_ns):
                return False
            # Unlinking alone frees nothing while a reader has the file mapped. This way the reader finds it gone.
            os.ftruncate(descriptor, 0)
            os.unlink(path)
            with suppress(OSError):
                os.rmdir(os.path.dirname(path))
            self._record(self._used - disk_cost(found.st_size))
            return True
        return False

    def contents(self) -> dict[str, int]:
        """The size of every entry, by its path. It takes no lock and writes nothing."""
        sizes = {}
        for entry in self._entries() if os.path.isdir(self.root) else ():
            with suppress(FileNotFoundError):
                sizes[entry.path] = entry.stat().st_size
        return sizes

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

    def _read_ledger(self) -> None:
        data = os.pread(self._ledger, _LEDGER.size, 0)
        used, boot = _LEDGER.unpack(data) if len(data) == _LEDGER.size else (-1, b"")
        # Nothing is synced, so a ledger from before a power cut may say anything.
        if used < 0 or boot != _boot_id():
            self._recount()
        else:
            self._used = used
        if self._limit is None:
            self._limit = (shutil.disk_usage(self.root).free + self._used) // 2

    def _record(self, used: int) -> None:
        os.pwrite(self._ledger, _LEDGER.pack(used, _boot_id()), 0)
        self._used = used

    def _recount(self) -> None:
        """Count what is there, and note the least wanted quarter, so that one search serves many evictions."""
        used = count = 0

        def stamped() -> Iterator[tuple[int, str]]:
            nonlocal used, count
            for entry in self._entries():
                with suppress(FileNotFoundError):
                    found = entry.stat()
                    used, count = used + disk_cost(found.st_size), count + 1
                    yield found.st_mtime_ns, entry.path

        self._victims = heapq.nsmallest(_MAX_VICTIMS, stamped())[: count // 4 + 64][::-1]
        self._record(used)

    def _entries(self) -> Iterator[os.DirEntry[str]]:
        """Only files that are named as ours are: nothing else is ever counted or deleted."""
        with os.scandir(self.root) as folders:
            for folder in folders:
                if _FOLDER_NAME.fullmatch(folder.name) and folder.is_dir(follow_symlinks=False):
                    with suppress(FileNotFoundError), os.scandir(folder) as entries:
                        for entry in entries:
                            if ENTRY_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                                yield entry


@cache
def _boot_id() -> bytes:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()[:36].ljust(36)
    except OSError:
        return bytes(36)
