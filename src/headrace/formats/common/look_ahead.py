"""Hints for data whose places are listed in other files than its own."""

import copy
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from headrace.order import Ints
from headrace.storage.cache.downloads import prefetching
from headrace.storage.ranges import RangeReader
from headrace.system.threads import start_thread

Spans = tuple[Ints, Ints, Ints]
"""Blobs, starts and sizes."""
Find = Callable[[RangeReader[Any]], Spans]


class LookAhead:
    """Looks places up in `tables` on a thread, because a hint must return at once, and passes them on to `data`."""

    def __init__(self, tables: RangeReader[Any], data: RangeReader[Any]) -> None:
        self._tables, self._data = tables, data
        self._process = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return LookAhead, (self._tables, self._data)

    def expect(self, find: Find) -> None:
        """Replaces the hint before."""
        if self._process != os.getpid():
            # A reader of its own, so that looking ahead never holds up a batch.
            self._process, self._lock, self._scout = os.getpid(), threading.Lock(), copy.copy(self._tables)
            self._is_working = False
        with self._lock:
            self._latest = find
            if not self._is_working:
                with suppress(RuntimeError):  # No more threads are to be had.
                    start_thread(self._work)
                    self._is_working = True

    def _work(self) -> None:
        done = None
        while True:
            with self._lock:
                if (find := self._latest) is done:
                    self._is_working = False
                    return
            with prefetching():
                self._data.expect(*find(self._scout))
            done = find
