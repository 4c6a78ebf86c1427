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
from abc import ABC, abstractmethod
from contextlib import suppress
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
_LONGEST_READ = 0x7FFFF000
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class OpenFile:
    """Keeps the file that was read last open, until the end of a `with` block."""

    _identity: tuple[int, int] | None = None
    _descriptor: int | None = None

    def __enter__(self) -> "OpenFile":
        return self

    def __exit__(self, *_: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._identity = self._descriptor = None

    def descriptor_of(self, path: str, identity: tuple[int, int]) -> int | None:
        """None if that file is no longer at `path`."""
        if identity != self._identity:
            self.__exit__()
            try:
                self._descriptor = os.open(path, os.O_RDONLY)
            except OSError as error:
                if error.errno in _SHORTAGES:
                    raise
                return None
            found = os.fstat(self._descriptor)
            self._identity = found.st_dev, found.st_ino
        return self._descriptor if identity == self._identity else None


class Region(ABC):
    """Memory at `address` that stays there while this object lives."""

    address: int
    size: int

    @abstractmethod
    def read(self, start: int, size: int, last: OpenFile) -> bytes:
        """One range, copied once. It is shorter if it can't be read."""

    def trim(self) -> None:  # noqa: B027
        """Give up what can be had again for nothing, so that the process's resident size stays flat."""


class HeldBytes(Region):
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.address, self.size = np.frombuffer(data, np.uint8).ctypes.data, len(data)

    def read(self, start: int, size: int, last: OpenFile) -> bytes:
        return self._data[start : start + size]


class MappedFile(Region):
    """A file or a part of one, read-only. Unlike `mmap.mmap` it holds no descriptor, so thousands can be open."""

    alive: ClassVar["weakref.WeakSet[MappedFile]"] = weakref.WeakSet()

    def __init__(self, path: Path | str, offset: int = 0, size: int | None = None) -> None:
        before = offset % mmap.ALLOCATIONGRANULARITY
        with open(path, "rb", buffering=0) as file:
            found = os.fstat(file.fileno())
            self._path, self._identity, self._offset = os.fspath(path), (found.st_dev, found.st_ino), offset
            self.size = found.st_size - offset if size is None else size
            length = max(before + self.size, 1)
            start = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), offset - before)
        if start == -1:
            raise _last_error()
        self.address, self._mapping = start + before, (start, length)
        weakref.finalize(self, _libc.munmap, *self._mapping).atexit = False
        with runtime.lock("mapped files"):
            self.alive.add(self)
            _state.index = None

    def read(self, start: int, size: int, last: OpenFile) -> bytes:
        descriptor = last.descriptor_of(self._path, self._identity)
        try:
            if descriptor is None:  # The mapping still has a file that was deleted or replaced.
                if not _state.can_gather:
                    return b""
                return gather(np.array([self.address + start]), np.array([size])).tobytes()
            data = os.pread(descriptor, min(size, _LONGEST_READ), self._offset + start)
        except (OSError, UnreadableRangeError):
            return b""
        return data + self.read(start + len(data), size - len(data), last) if 0 < len(data) < size else data

    def trim(self) -> None:
        _libc.madvise(*self._mapping, mmap.MADV_DONTNEED)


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
    with OpenFile() as last:
        for place, number, address, at, size in sorted(rows[sizes > 0].tolist()):
            file = files[place]() if place >= 0 else None
            if file and address < file.address + file.size:
                data = file.read(address - file.address, size, last)
                if len(data) < size:
                    raise UnreadableRangeError(number)
                content.data[at : at + size] = data
            else:  # Held bytes, which can't go away.
                ctypes.memmove(content.ctypes.data + at, address, size)
    return content


def _mapped_files() -> tuple[Ints, list["weakref.ref[MappedFile]"]]:
    with runtime.lock("mapped files"):
        if _state.index is None:
            files = sorted(MappedFile.alive, key=lambda file: file.address)
            _state.index = np.array([file.address for file in files], np.int64), [weakref.ref(file) for file in files]
        return _state.index


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
