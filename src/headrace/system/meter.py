"""What this process has been doing and is doing now. The lower layers write here, and the monitor and watchdog read."""

import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from headrace.system.runtime import calls_of, runtime


class _Timing:
    """A class, since a generator would cost a small batch a few percent."""

    def __init__(self, clocks: dict[str, float], stage: str) -> None:
        self._clocks, self._stage = clocks, stage

    def __enter__(self) -> None:
        self._outer, self._clocks["nested"], self._began = self._clocks.get("nested", 0.0), 0.0, time.perf_counter()

    def __exit__(self, *_: object) -> None:
        clocks, elapsed = self._clocks, time.perf_counter() - self._began
        clocks[self._stage] = clocks.get(self._stage, 0.0) + elapsed - clocks["nested"]
        clocks["nested"] = self._outer + elapsed


class _Meter:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._clocks = threading.local()
        self.requests: dict[object, str] = {}
        """The requests to storage that are under way."""
        self.prefetcher_requests: list[str] = []
        self.samples: dict[int, tuple[Any, int]] = {}
        """For each thread, the source and index of the sample that it is transforming."""

    def count(self, counts: Mapping[str, int]) -> None:
        """Add to "downloaded_bytes", "retries", "failed_prefetches", "cache_hits" or "cache_misses"."""
        with self._lock:
            self._counts.update(counts)

    def counts(self, *, reset: bool = False) -> dict[str, int]:
        with self._lock:
            counts = dict(self._counts)
            if reset:
                self._counts.clear()
        return counts

    def timing(self, stage: str) -> _Timing:
        """Put this thread's time down to a stage, and not to the one that it is nested in."""
        return _Timing(vars(self._clocks), stage)

    def take_seconds(self) -> dict[str, float]:
        """This thread's time in each stage since it last asked."""
        clocks = vars(self._clocks)
        return {stage: clocks.pop(stage) for stage in list(clocks) if stage != "nested"}

    @contextmanager
    def requesting(self, what: str) -> Iterator[None]:
        self.requests[token := object()] = what
        try:
            yield
        finally:
            self.requests.pop(token, None)

    def requests_under_way(self) -> list[str]:
        """A few of them, this process's own first."""
        return [*dict.fromkeys([*sorted(self.requests.copy().values()), *self.prefetcher_requests])][:8]

    def activity(self) -> list[str]:
        """Lines for a report. It takes no lock, so a signal handler may call it."""
        samples = list(self.samples.values())
        lines = [f"Transforming sample {source.stored_index(index)} of {source.label}" for source, index in samples]
        return lines + [f"Trying to {what}" for what in self.requests_under_way()]


def stack_of(thread: int) -> str:
    return "".join(traceback.format_list(calls_of(thread)[-12:]))


meter = _Meter()
runtime.after_fork(meter.start_afresh)
