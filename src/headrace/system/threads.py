"""Threads for waiting on storage. They are daemons, unlike an executor's, so a stuck request can't block an exit."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from headrace.system.runtime import runtime

T = TypeVar("T")
R = TypeVar("R")

_NAME = "headrace"
REQUESTS_IN_FLIGHT = 32
_FEWEST_IN_FLIGHT = 8
_BYTES_IN_FLIGHT = 1 << 25
_FIRST_THREADS = 4
# Past this many threads in the process, a call makes do with one.
_MOST_THREADS = 96
_BRISK_PACE, _PACE_SECONDS = 2, 0.01


def requests_in_flight(request_bytes: float) -> int:
    """Fewer large requests hide the same latency, and every further thread costs a connection and its share of CPU."""
    return max(_FEWEST_IN_FLIGHT, min(REQUESTS_IN_FLIGHT, int(_BYTES_IN_FLIGHT / (request_bytes + 1))))


def start_thread(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], name=_NAME, daemon=True)
    thread.start()
    return thread


def has_working_threads() -> bool:
    return _working_threads() > 0


def _working_threads() -> int:
    return sum(thread.name == _NAME for thread in threading.enumerate())


def in_parallel(function: Callable[[T], R], items: Sequence[T], at_once: int = REQUESTS_IN_FLIGHT) -> list[R]:
    """`function` of each item, many at a time. The first error is raised at once, and no further item is begun."""
    if len(items) < 2:
        return [function(item) for item in items]
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    over = threading.Event()

    def work() -> None:
        while not over.is_set() and (task := _next(waiting)):
            try:
                with runtime.busy():
                    results[task[0]] = function(task[1])
            except BaseException as error:
                errors.append(error)
            if errors or len(results) == len(items):
                over.set()

    try:
        threads = finished = 0
        while waiting and threads < at_once and not over.is_set():
            # Threads are doubled only while items finish slowly. A near store is faster with few connections.
            if not threads or len(results) - finished < _BRISK_PACE:
                for _ in range(min(threads or _FIRST_THREADS, at_once - threads, len(waiting))):
                    if not threads or _working_threads() < _MOST_THREADS:
                        start_thread(work)
                        threads += 1
            finished = len(results)
            over.wait(_PACE_SECONDS)
        over.wait()  # Each call of `function` has a time limit of its own.
    finally:
        over.set()
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(items))]


def _next(waiting: deque[Any]) -> Any:
    try:
        return waiting.popleft()
    except IndexError:
        return None
