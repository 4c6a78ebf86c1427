"""Locks between processes. The kernel lets go of them when a process is killed, and a forked child inherits none."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from headrace.system.runtime import runtime

_descriptors: set[int] = set()


@contextmanager
def locked(path: str, flags: int, timeout: float) -> Iterator[int | None]:
    """The descriptor of an open, locked file, or None if someone else held the lock for all of `timeout` seconds."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    owner = os.getpid()
    _descriptors.add(descriptor)
    try:
        yield descriptor if _acquire(descriptor, timeout) else None
    finally:
        if owner == os.getpid():
            # Closing alone would leave it locked, if a child was forked before the descriptor was noted.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            _descriptors.discard(descriptor)
            os.close(descriptor)


def _acquire(descriptor: int, timeout: float) -> bool:
    began = time.monotonic()
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if (waited := time.monotonic() - began) >= timeout:
                return False
            time.sleep(min(0.0005 + waited / 8, 0.05))
        else:
            return True


def _after_fork() -> None:
    while _descriptors:
        os.close(_descriptors.pop())


runtime.after_fork(_after_fork)
