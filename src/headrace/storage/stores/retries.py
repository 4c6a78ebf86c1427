"""Outlast faults that pass: try again with backoff, and send a hedged request when one straggles."""

import math
import queue
import random
import re
import statistics
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum, auto
from typing import TypeVar

from headrace.errors import HeadraceError, log
from headrace.storage.options import Options, seconds
from headrace.system.meter import meter
from headrace.system.runtime import runtime
from headrace.system.threads import start_thread

T = TypeVar("T")

_RETRY_SECONDS = 600
_STALL_SECONDS = 30
# A store that has never answered is more often mistyped than down.
_FIRST_CONTACT_SECONDS = 10
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 15
_QUIET_SECONDS, _REMINDER_SECONDS = 5, 60
_SOONEST_HEDGE_SECONDS = 0.5
_TIMES_TO_JUDGE_BY = 8
_MOST_AT_ONCE = 3

# Not the global generator: training code seeds that, alike on every rank.
_jitter = random.SystemRandom()

in_background: ContextVar[bool] = ContextVar("in_background", default=False)
"""Whether this thread prefetches. It then gives up early and quietly, and leaves a lasting fault to the reader."""


class Cause(Enum):
    BUSY = auto()
    """The store turned the request away, and did nothing."""
    BROKEN = auto()
    """The request failed on the way. It may have taken effect."""
    UNREACHABLE = auto()
    EXPIRED = auto()
    DENIED = auto()
    MISSING = auto()
    CHANGED = auto()
    PAST_END = auto()
    UNSUPPORTED = auto()
    REFUSED = auto()


_PASSING = (Cause.BUSY, Cause.BROKEN, Cause.UNREACHABLE, Cause.EXPIRED)
_BY_STATUS = {
    401: Cause.DENIED,
    403: Cause.DENIED,
    404: Cause.MISSING,
    408: Cause.BROKEN,
    410: Cause.MISSING,
    412: Cause.CHANGED,
    416: Cause.PAST_END,
    429: Cause.BUSY,
    501: Cause.UNSUPPORTED,
    503: Cause.BUSY,
}


class Fault(Exception):
    """Why a request failed. It never holds a client's own message, which may quote a signed URL or a header."""

    def __init__(self, cause: Cause, reason: str, *, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.cause, self.retry_after = cause, retry_after

    @staticmethod
    def of_status(status: int, code: str = "", cause: Cause | None = None, words: str = "") -> "Fault":
        """`words` are the service's own, with no secret left in them."""
        usual = _BY_STATUS.get(status, Cause.BROKEN if status >= 500 else Cause.REFUSED)
        reason = f"HTTP {status} {code}" if re.fullmatch("[A-Za-z][A-Za-z0-9.]{0,63}", code) else f"HTTP {status}"
        return Fault(cause or usual, f"{reason}: {words}" if words else reason)


class Retries:
    """One store's timeouts, and what it has learnt of the store's pace."""

    def __init__(self, options: Options) -> None:
        self.stall_seconds = seconds(options, "stall_seconds", _STALL_SECONDS)
        self._retry_seconds = seconds(options, "retry_seconds", _RETRY_SECONDS)
        self._has_explicit_timeout = "retry_seconds" in options
        self._soonest_hedge = _SOONEST_HEDGE_SECONDS
        self.has_answered, self.quickest = False, math.inf
        self._paces: deque[float] = deque(maxlen=64)
        self._complained_at: float | None = None

    def persist(self, what: str, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it succeeds or its fault is one that won't pass. `what` reads as "read s3://..."."""
        began, ceiling = time.monotonic(), _FIRST_PAUSE_SECONDS
        while True:
            try:
                with meter.timing("download"), meter.requesting(what):
                    result = attempt()
            except Fault as fault:
                if fault.cause not in _PASSING:
                    raise
                trusted = self.has_answered or self._has_explicit_timeout
                doubted = not trusted and fault.cause in (Cause.UNREACHABLE, Cause.EXPIRED)
                timeout = _FIRST_CONTACT_SECONDS if doubted else self._retry_seconds
                waited = time.monotonic() - began
                if waited >= timeout or (in_background.get() and waited >= _QUIET_SECONDS):
                    suspect = "the credentials" if fault.cause is Cause.EXPIRED else "the address and the network"
                    raise HeadraceError(
                        f"Can't {what}: it still fails after {waited:.0f} s ({fault}). Check {suspect}, or wait "
                        'longer with storage_options={"retry_seconds": ...}.'
                    ) from None
                if waited > _QUIET_SECONDS:
                    self._complain(what, fault, timeout - waited)
                meter.count({"retries": 1})
                with meter.timing("download"), meter.requesting(f"{what} again, after {fault}"):
                    time.sleep(min(fault.retry_after + _jitter.uniform(0, ceiling), timeout - waited))
                ceiling = min(2 * ceiling, _LONGEST_PAUSE_SECONDS)
            else:
                self.has_answered = True
                if self._complained_at is not None and time.monotonic() - began > _QUIET_SECONDS:
                    self._complained_at = None
                    log.info(f"Storage answers again: could {what} after {time.monotonic() - began:.0f} s.")
                return result

    def hedged(self, attempt: Callable[[], T], size: int) -> T:
        """Make a read of about `size` bytes, and more while it takes far longer than usual. The first answer wins."""
        outcomes: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
        work = 1 + size / 1e6

        def run() -> None:
            began = time.monotonic()
            try:
                with runtime.busy():
                    result = attempt()
            except BaseException as error:
                outcomes.put(error)
            else:
                self._paces.append((time.monotonic() - began) / work)
                self.quickest = min(self.quickest, time.monotonic() - began)
                outcomes.put((result,))

        paces = self._paces.copy()
        usual = statistics.median(paces) if len(paces) >= _TIMES_TO_JUDGE_BY else 0.4
        # A socket's own time limit never ends a body that trickles.
        limit = self.stall_seconds * (2 + work)
        first = max(5 * usual * work, self._soonest_hedge)
        running, wait, deadline = 0, min(first, limit), time.monotonic() + min(9 * first, limit) + limit
        while (now := time.monotonic()) < deadline:
            if running < _MOST_AT_ONCE:
                start_thread(run)
                running += 1
            until, wait = min(now + wait, deadline), 8 * first
            with suppress(queue.Empty):
                # A hedge may be turned away at once while the first request is healthy.
                while isinstance(outcome := outcomes.get(timeout=max(until - time.monotonic(), 0)), BaseException):
                    if not (running := running - 1):
                        raise outcome
                return outcome[0]
        raise Fault(Cause.BROKEN, f"no whole answer in {limit:.0f} s")

    def _complain(self, what: str, fault: Fault, seconds_left: float) -> None:
        now = time.monotonic()
        if self._complained_at is None or now - self._complained_at > _REMINDER_SECONDS:
            self._complained_at = now
            log.warning(f"Can't {what} just now ({fault}). Trying again for up to {seconds_left:.0f} s more.")
