"""The loader's side of its worker processes: requests go out in turn, and results come back in the same order."""

import multiprocessing
import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from multiprocessing.util import Finalize
from typing import Any, NoReturn

from headrace.errors import HeadraceError
from headrace.loading.making.batches import BatchRequest, Report
from headrace.loading.making.serving import DONE, DONE_BUT_SLOT_KEPT, WorkerSetup, serve
from headrace.loading.making.slots import Slot
from headrace.loading.making.watchdog import watchdog
from headrace.system.children import Child, reports_of, stop_children
from headrace.system.failures import recast
from headrace.system.gather import memory_file
from headrace.system.meter import meter
from headrace.system.runtime import runtime

DEFAULT_TIMEOUT_SECONDS = 1800
MOST_SLOTS_LENT = 8
"""A loop that keeps more batches than this gets copies."""
# As long as torch gives the user's code to finish its batch, so that a file that it is writing is not cut short.
_GRACE_SECONDS = 5
# More messages than this could fill a socket, and a send has no time limit.
_MOST_REQUESTS_EACH = 128


class WorkerTracebackError(Exception):
    """Shows where in the worker its error came from."""


@dataclass(eq=False)
class _Loan:
    """One of a worker's slots, from a request until nothing uses the result's memory."""

    worker: int
    key: bytes
    slot: Slot
    forks: int | None = None
    """The process's count of forks when the result was taken. None if the slot must not be used again."""


class Workers:
    def __init__(self, setup: WorkerSetup, context: Any, requests_each: int) -> None:
        self._capacity = setup.count * min(requests_each, _MOST_REQUESTS_EACH)
        self._children: list[Child] = []
        self._free: list[dict[bytes, Slot]] = [{} for _ in range(setup.count)]
        self._pending: deque[_Loan] = deque()
        self._lent: list[_Loan] = []
        self._turn = 0
        grace = _GRACE_SECONDS if setup.runs_user_code else 0
        # Runs when this object is dropped, and at exit before multiprocessing waits for its children.
        self._stop = Finalize(self, stop_children, (self._children, grace), exitpriority=10)
        try:
            for number in range(setup.count):
                self._children.append(Child(context or multiprocessing.get_context(), partial(serve, setup, number)))
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._children)

    @property
    def has_room(self) -> bool:
        return len(self._pending) < self._capacity

    def send(self, request: BatchRequest) -> None:
        worker, self._turn = self._turn, (self._turn + 1) % len(self)
        self._collect_returned_slots()
        is_new = not self._free[worker]
        key, slot = (self._unused_key(worker), Slot(memory_file())) if is_new else self._free[worker].popitem()
        slot.put([request])
        self._children[worker].channel.send(key, slot.descriptor if is_new else None)
        self._pending.append(_Loan(worker, key, slot))

    def wait(self, seconds: float) -> bool:
        """Whether the oldest request is answered, or its worker dead, within this time."""
        return self._children[self._pending[0].worker].wait(seconds)

    def receive(self, awaited: str, timeout: float) -> tuple[Iterator[Any], Report]:
        """The result of the oldest request."""
        loan = self._answered(awaited, timeout)
        self._collect_returned_slots()
        with meter.timing("hand-over"):
            batches = deque(loan.slot.take(as_views=len(self._lent) < MOST_SLOTS_LENT))
        self._lent.append(loan)
        report, counts, failure = batches.pop()
        meter.count(counts)
        return _batches_then_failure(batches, failure), report

    def start_with_first(self) -> None:
        self._turn = 0

    def discard_pending(self, timeout: float) -> bool:
        """Wait for the results that nobody wants any more. False if the workers are not fit for further use."""
        try:
            with watchdog.watching("the batches that the last pass had asked for", timeout, self.reports):
                while self._pending:
                    self._lent.append(self._answered("an unwanted batch", timeout))
        except Exception:
            return False
        return all(child.process.is_alive() for child in self._children)

    def close(self) -> None:
        self._stop()
        # The slots go, except those that batches still use. This may run at exit, when the module's names are gone.
        self._pending.clear()
        self._free, self._lent = [], []

    def reports(self) -> list[str]:
        return reports_of(self._children)

    def _answered(self, awaited: str, timeout: float) -> _Loan:
        timeout = timeout or DEFAULT_TIMEOUT_SECONDS
        loan = self._pending.popleft()
        child = self._children[loan.worker]
        if not child.wait(timeout):
            child.process.kill()
            raise _runtime_error(
                f"Waited {timeout:g} s for {awaited} from the worker with process id {child.process.pid}, and timed "
                "out. If reading or the transform really takes that long, raise the loader's timeout=."
            )
        answer = child.receive()
        if answer is None:
            raise _runtime_error(f"The worker that was making {awaited} {child.cause_of_death()}")
        if answer not in (DONE, DONE_BUT_SLOT_KEPT):
            _raise(answer)
        loan.forks = runtime.forks if answer == DONE else None
        return loan

    def _collect_returned_slots(self) -> None:
        for loan in [each for each in self._lent if not each.slot.is_viewed]:
            self._lent.remove(loan)
            # A process that was forked in the meantime may still be using the batch.
            if loan.forks == runtime.forks:
                self._free[loan.worker][loan.key] = loan.slot

    def _unused_key(self, worker: int) -> bytes:
        """The key of a slot that was given up comes first, so that the worker lets go of that slot too."""
        used = {loan.key for loan in (*self._pending, *self._lent) if loan.worker == worker}
        return next(key for key in (b"%d" % number for number in count()) if key not in used)


def _batches_then_failure(batches: deque[Any], failure: bytes | None) -> Iterator[Any]:
    while batches:
        yield batches.popleft()  # A batch that is kept here would keep its slot.
    if failure:
        _raise(failure)


def _raise(failure: bytes) -> NoReturn:
    error, trace = pickle.loads(failure)
    raise pickle.loads(error) from WorkerTracebackError(f"\n{trace}")


def _runtime_error(message: str) -> HeadraceError:
    """torch raises a `RuntimeError` for a dead or stuck worker."""
    return recast(RuntimeError(message), message)
