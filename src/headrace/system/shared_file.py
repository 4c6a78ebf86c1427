"""A file in memory that two processes map, and that knows whether views of it are still in use."""

import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray


class SharedFile:
    """It only ever grows, so no access can fault. It is closed when it is dropped, and its views outlive it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.memory = memoryview(b"")
        self._views: list[weakref.ref[NDArray[np.uint8]]] = []

    @property
    def is_viewed(self) -> bool:
        """Whether anything in this process still uses what `view` has returned."""
        self._views = [view for view in self._views if view() is not None]
        return bool(self._views)

    def view(self, start: int, size: int) -> memoryview:
        # Every tensor, array and slice that is made from the result keeps this one array alive.
        owner = np.frombuffer(self.memory, np.uint8, size, start)
        self._views.append(weakref.ref(owner))
        return owner.data

    def make_room(self, size: int) -> None:
        if size > len(self.memory):
            # Pages that are never touched cost nothing.
            os.ftruncate(self.descriptor, max(size + size // 2, os.fstat(self.descriptor).st_size))
            self.map_all()

    def map_all(self) -> None:
        """Call this after the other process has had its turn, in which it may have made room."""
        size = os.fstat(self.descriptor).st_size
        if size > len(self.memory):
            self.memory = memoryview(mmap.mmap(self.descriptor, size))
