"""The process's one queue of background downloads, which all datasets share."""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from headrace.errors import log
from headrace.system.runtime import runtime
from headrace.system.threads import requests_in_flight, start_thread

_MAX_BYTES_IN_FLIGHT = 1 << 28
_ALWAYS_IN_FLIGHT = 2


class _Downloads:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[tuple[float, int, int, Callable[[], None]]] = []
        self._arrivals = itertools.count()
        self._running = self._running_bytes = 0
        self._holds: set[object] = set()

    def add(self, download: Callable[[], None], size: int, turn: float) -> None:
        """The lowest `turn` goes first."""
        with self._lock:
            heapq.heappush(self._waiting, (turn, next(self._arrivals), size, download))
        self._start_more()

    @contextmanager
    def held_back(self, seconds: float) -> Iterator[None]:
        """Begin no download during the block, or for `seconds` if it lasts longer."""
        self._holds.add(over := threading.Event())

        def release() -> None:
            over.wait(seconds)
            self._holds.discard(over)
            self._start_more()

        try:
            start_thread(release)
        except RuntimeError:
            self._holds.discard(over)
        try:
            yield
        finally:
            over.set()

    def _take(self) -> tuple[int, Callable[[], None]] | None:
        with self._lock:
            if self._holds or not self._waiting:
                return None
            if self._running >= requests_in_flight(self._running_bytes / max(self._running, 1)):
                return None
            if self._running >= _ALWAYS_IN_FLIGHT and self._running_bytes + self._waiting[0][2] > _MAX_BYTES_IN_FLIGHT:
                return None
            _, _, size, download = heapq.heappop(self._waiting)
            self._running, self._running_bytes = self._running + 1, self._running_bytes + size
            return size, download

    def _start_more(self) -> None:
        while task := self._take():
            try:
                start_thread(partial(self._work, task))
            except RuntimeError:  # No more threads are to be had. Readers will fetch for themselves.
                self._finish(task[0])
                return

    def _work(self, task: tuple[int, Callable[[], None]] | None) -> None:
        while task:
            try:
                with runtime.busy(background=True):
                    task[1]()
            except Exception as error:
                # Whoever reads these bytes will meet the same fault, and can report it.
                log.debug(f"Fetching ahead failed with {type(error).__name__}.")
            self._finish(task[0])
            task = self._take()

    def _finish(self, size: int) -> None:
        with self._lock:
            self._running, self._running_bytes = self._running - 1, self._running_bytes - size


downloads = _Downloads()
runtime.after_fork(downloads.start_afresh)
