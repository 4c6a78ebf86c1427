"""Says what a long overdue batch is waiting for. It only reports: the limits of waiting are elsewhere."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from headrace.errors import log
from headrace.system.meter import meter, stack_of
from headrace.system.runtime import runtime

OVERDUE_SECONDS = 120
_ROUND_SECONDS = 0.5


@dataclass(eq=False)
class _Wait:
    """It is watched inside a `with`."""

    waits: "set[_Wait]"
    what: str
    began: float
    report_after: float
    worker_reports: Callable[[], list[str]] | None
    thread: int

    def __enter__(self) -> None:
        self.waits.add(self)

    def __exit__(self, *_: object) -> None:
        self.waits.discard(self)


class _Watchdog:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._waits: set[_Wait] = set()
        self._running = threading.Lock()

    def watching(self, what: str, timeout: float, worker_reports: Callable[[], list[str]] | None) -> _Wait:
        limit = min(OVERDUE_SECONDS, timeout / 2) if timeout else OVERDUE_SECONDS
        if self._running.acquire(blocking=False):
            try:
                threading.Thread(target=self._make_rounds, name="headrace-watchdog", daemon=True).start()
            except RuntimeError:  # The system has no thread to spare, and batches can be made without one.
                self._running.release()
        return _Wait(self._waits, what, time.monotonic(), limit, worker_reports, threading.get_ident())

    def _make_rounds(self) -> None:
        while True:
            time.sleep(_ROUND_SECONDS)
            self._report_overdue()  # A variable in this frame would keep a dropped loader's workers alive.

    def _report_overdue(self) -> None:
        for wait in self._waits.copy():
            waited = time.monotonic() - wait.began
            if waited > wait.report_after:
                wait.report_after = 4 * waited  # A reminder now and then, and no flood.
                details = wait.worker_reports() if wait.worker_reports else [stack_of(wait.thread)]
                lines = [f"Still waiting for {wait.what} after {waited:.0f} s.", *meter.activity(), *details]
                log.warning("\n".join(lines))


watchdog = _Watchdog()
runtime.after_fork(watchdog.start_afresh)
