"""Writes large files past the page cache.

They are synced at once anyway, so a copy in the cache would only cost processor time and push other data out.
"""

import errno
import fcntl
import mmap
import os

import numpy as np

_SMALLEST_BYTES = 1 << 22


def write_directly(descriptor: int, data: memoryview) -> int:
    """Write as much of the start of `data` as this system takes that way, and return how much that was."""
    size = len(data) - len(data) % mmap.PAGESIZE
    if size < _SMALLEST_BYTES or not hasattr(os, "O_DIRECT") or _address_of(data) % mmap.PAGESIZE:
        return 0
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        return os.write(descriptor, data[:size])
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM, errno.ENOSYS):
            raise
        return 0
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def _address_of(data: memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data
