"""The process's queues of background work, which all datasets share: one for plans, and one for downloads."""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from headrace.errors import log
from headrace.storage.stores.retries import in_background
from headrace.system.meter import meter
from headrace.system.runtime import runtime
from headrace.system.threads import requests_in_flight, start_thread

_MAX_BYTES_IN_FLIGHT = 1 << 28
_ALWAYS_IN_FLIGHT = 2
_PLANS_AT_ONCE = 16


@contextmanager
def prefetching() -> Iterator[None]:
    """Around each piece of work that is done ahead. It may fail: whoever reads the bytes will meet the same fault."""
    token = in_background.set(True)
    with runtime.busy(background=True):
        try:
            yield
        except Exception as error:
            meter.count({"failed_prefetches": 1})
            log.debug(f"Prefetching failed with {type(error).__name__}.")
        finally:
            in_background.reset(token)


class _Queue:
    def __init__(self, at_once: Callable[[float], int]) -> None:
        """`at_once` gives the number of threads, from the mean size of what is running."""
        self._at_once = at_once
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[tuple[float, int, int, Callable[[], None]]] = []
        self._arrivals = itertools.count()
        self._running = self._running_bytes = 0

    def add(self, work: Callable[[], None], size: int = 0, turn: float = 0) -> None:
        """The lowest `turn` goes first."""
        with self._lock:
            heapq.heappush(self._waiting, (turn, next(self._arrivals), size, work))
        self._start_more()

    def _take(self) -> tuple[int, Callable[[], None]] | None:
        with self._lock:
            if not self._waiting:
                return None
            if self._running >= self._at_once(self._running_bytes / max(self._running, 1)):
                return None
            if self._running >= _ALWAYS_IN_FLIGHT and self._running_bytes + self._waiting[0][2] > _MAX_BYTES_IN_FLIGHT:
                return None
            _, _, size, work = heapq.heappop(self._waiting)
            self._running, self._running_bytes = self._running + 1, self._running_bytes + size
            return size, work

    def _start_more(self) -> None:
        while task := self._take():
            try:
                start_thread(partial(self._work, task))
            except RuntimeError:  # No more threads are to be had. Readers will fetch for themselves.
                self._finish(task[0])
                with self._lock:
                    heapq.heappush(self._waiting, (0, next(self._arrivals), *task))
                return

    def _work(self, task: tuple[int, Callable[[], None]] | None) -> None:
        while task:
            try:
                task[1]()
            finally:
                self._finish(task[0])
            task = self._take()

    def _finish(self, size: int) -> None:
        with self._lock:
            self._running, self._running_bytes = self._running - 1, self._running_bytes - size


downloads, planning = _Queue(requests_in_flight), _Queue(lambda _: _PLANS_AT_ONCE)
runtime.after_fork(downloads.start_afresh)
runtime.after_fork(planning.start_afresh)
