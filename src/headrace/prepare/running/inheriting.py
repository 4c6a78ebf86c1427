"""Files that the script has open when a worker is forked.

The two processes would share each file's position, so that one's seek moves the other's read, and both would write
what is in the buffer.
"""

import fcntl
import os
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import IOBase


def before_fork(held: Sequence[IOBase]) -> dict[int, tuple[int, int]]:
    """For each descriptor that a worker must open again, its flags and position. `held` are the files that `fn` has."""
    flush([sys.stdout, sys.stderr, *held])
    ours = set()
    for file in held:
        with suppress(OSError, ValueError, AttributeError):
            ours.add(file.fileno())
    found = {}
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                if flags & os.O_ACCMODE == os.O_RDWR and descriptor in ours and not flags & os.O_APPEND:
                    flags = os.O_RDONLY  # Workers that wrote, each at a position of its own, would spoil the file.
                reads = flags & os.O_ACCMODE == os.O_RDONLY or (descriptor in ours and flags & os.O_APPEND)
                if reads and descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    found[descriptor] = flags & (os.O_ACCMODE | os.O_APPEND), os.lseek(descriptor, 0, os.SEEK_CUR)
    return found


def reopen(descriptors: dict[int, tuple[int, int]]) -> None:
    for descriptor, (flags, position) in descriptors.items():
        try:
            fresh = os.open(f"/proc/self/fd/{descriptor}", flags)
            os.lseek(fresh, position, os.SEEK_SET)
        except OSError:  # It may be none of fn's. If it is, reading fails, which is better than reading wrongly.
            fresh = os.open(os.devnull, os.O_WRONLY)
        if fresh != descriptor:
            os.dup2(fresh, descriptor)
            os.close(fresh)


def flush(files: Iterable[object]) -> None:
    for file in files:
        with suppress(AttributeError, OSError, ValueError):
            file.flush()  # type: ignore[attr-defined]
