"""Copy many ranges of mapped files into one buffer, in one system call, with no risk of a crash.

Reading a mapping from Python raises SIGBUS if the file has shrunk or the disk fails. So nothing here touches a mapped
byte: the kernel does the copying (`pwritev` into a scratch file in memory), and answers a bad page with an error code.
For small samples that is also seven times as fast as one `pread` each. Where that call is missing or
forbidden, as on macOS or in a strict container, each range is read from its file.
"""

import ctypes
import errno
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from headrace.system.runtime import runtime

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_IS_LINUX = sys.platform == "linux"
if _IS_LINUX:
    _libc.pwritev.restype = ctypes.c_ssize_t
    _libc.pwritev.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64]

_RANGES_PER_CALL = 1024  # IOV_MAX
_SMALLEST_SCRATCH = 1 << 20
_GROUP_BYTES = 1 << 18
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Region:
    """Memory at `address` that stays there while this object lives."""

    address: int
    size: int

    def trim(self) -> None:
        """Give up what can be had again for nothing, so that the process's resident size stays flat."""


class HeldBytes(Region):
    def __init__(self, data: bytes) -> None:
        self._array = np.frombuffer(data, np.uint8)
        self.address, self.size = self._array.ctypes.data, len(data)


class MappedFile(Region):
    """A whole file, read-only. Unlike `mmap.mmap` it holds no descriptor, so thousands can be open."""

    alive: ClassVar["weakref.WeakSet[MappedFile]"] = weakref.WeakSet()

    def __init__(self, path: Path | str) -> None:
        with open(path, "rb", buffering=0) as file:
            found = os.fstat(file.fileno())
            self.size, self._path, self._identity = found.st_size, path, (found.st_dev, found.st_ino)
            self.address = _libc.mmap(None, max(self.size, 1), mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if self.address == -1:
            raise _last_error()
        weakref.finalize(self, _libc.munmap, self.address, max(self.size, 1)).atexit = False
        with runtime.lock("mapped files"):
            self.alive.add(self)
            _state.index = None

    def trim(self) -> None:
        _libc.madvise(self.address, self.size, mmap.MADV_DONTNEED)

    def read_into(self, ranges: list[tuple[int, int, memoryview]]) -> None:
        """Fill buffers with plain reads. Each range has a number for an error, an address and a buffer."""
        number = ranges[0][0]
        try:
            with open(self._path, "rb", buffering=0) as file:
                found = os.fstat(file.fileno())
                if (found.st_dev, found.st_ino) != self._identity:
                    raise UnreadableRangeError(number)
                for number, address, buffer in ranges:
                    done = 0
                    while done < len(buffer):
                        data = os.pread(file.fileno(), min(len(buffer) - done, 1 << 30), address - self.address + done)
                        if not data:
                            raise UnreadableRangeError(number)
                        buffer[done : done + len(data)] = data
                        done += len(data)
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise
            raise UnreadableRangeError(number) from None


class UnreadableRangeError(Exception):
    """The file behind a range has shrunk, or its disk has failed."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def memory_file() -> int:
    """The descriptor of a nameless file. It is not in /dev/shm, which containers keep small, and a kill frees it."""
    with suppress(AttributeError, OSError):  # It is Linux's own, and a container may forbid it.
        return os.memfd_create("headrace")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Scratch:
    def __init__(self, size: int) -> None:
        self.descriptor = os.memfd_create("headrace")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, size)
        self.bytes: Bytes = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)
        self.vectors = np.empty((_RANGES_PER_CALL, 2), np.int64)
        self.vectors_address = self.vectors.ctypes.data


class _PerThread(threading.local):
    scratch: _Scratch | None = None


class _State:
    can_gather = _IS_LINUX and hasattr(os, "memfd_create")
    index: tuple[Ints, list["weakref.ref[MappedFile]"]] | None = None
    """For plain reads: the mapped files by address. It is made again after one is added."""


_per_thread, _state = _PerThread(), _State()
# The scratch file is shared memory: a child that kept it would write into its parent's batches.
runtime.after_fork(lambda: setattr(_per_thread, "scratch", None))


def gather(addresses: Ints, sizes: Ints) -> Bytes:
    """The ranges, end to end. The result is overwritten by this thread's next call: copy what must last."""
    if _state.can_gather:
        try:
            return _gather_in_kernel(addresses, sizes)
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise
            _state.can_gather = False
    return _read_plainly(addresses, sizes)


def _gather_in_kernel(addresses: Ints, sizes: Ints) -> Bytes:
    total = int(sizes.sum())
    scratch = _per_thread.scratch
    if scratch is None or len(scratch.bytes) < total:
        scratch = _per_thread.scratch = _Scratch(max(total + total // 2, _SMALLEST_SCRATCH))
    done = first = skipped = 0
    while done < total:
        count = min(len(sizes) - first, _RANGES_PER_CALL)
        scratch.vectors[:count, 0] = addresses[first : first + count]
        scratch.vectors[:count, 1] = sizes[first : first + count]
        if skipped:
            scratch.vectors[0] += (skipped, -skipped)
        copied = _libc.pwritev(scratch.descriptor, scratch.vectors_address, count, done)
        if copied < 0 and ctypes.get_errno() == errno.EFAULT:
            raise UnreadableRangeError(first)
        if copied < 0 and ctypes.get_errno() != errno.EINTR:
            raise _last_error()
        done += max(copied, 0)
        if done < total:
            stops = np.cumsum(sizes)
            first = int(np.searchsorted(stops, done, side="right"))
            skipped = done - int(stops[first] - sizes[first])
    return scratch.bytes[:total]


def _read_plainly(addresses: Ints, sizes: Ints) -> Bytes:
    content = np.empty(int(sizes.sum()), np.uint8)
    starts, files = _mapped_files()
    places = starts.searchsorted(addresses, "right") - 1
    rows = np.stack([places, np.arange(len(sizes)), addresses, sizes.cumsum() - sizes, sizes], axis=1)
    for place, group in groupby(sorted(rows[sizes > 0].tolist()), key=lambda row: row[0]):
        file = files[place]() if place >= 0 else None
        in_file = []
        for _, number, address, at, size in group:
            if file and address < file.address + file.size:
                in_file.append((number, address, content.data[at : at + size]))
            else:  # Held bytes, which can't go away.
                ctypes.memmove(content.ctypes.data + at, address, size)
        if file and in_file:
            file.read_into(in_file)
    return content


def _mapped_files() -> tuple[Ints, list["weakref.ref[MappedFile]"]]:
    with runtime.lock("mapped files"):
        if _state.index is None:
            files = sorted(MappedFile.alive, key=lambda file: file.address)
            _state.index = np.array([file.address for file in files], np.int64), [weakref.ref(file) for file in files]
        return _state.index


def each_range(addresses: list[int], sizes: list[int]) -> Iterator[Bytes]:
    """A copy of each range, good until the next is taken. They are made in groups that fit the processor's cache."""
    first = 0
    while first < len(sizes):
        stop, total = first + 1, sizes[first]
        while stop < len(sizes) and total + sizes[stop] <= _GROUP_BYTES:
            stop, total = stop + 1, total + sizes[stop]
        try:
            content = gather(np.array(addresses[first:stop]), np.array(sizes[first:stop]))
        except UnreadableRangeError as error:
            raise UnreadableRangeError(first + error.number) from None
        for size in sizes[first:stop]:
            yield content[:size]
            content = content[size:]
        first = stop


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
