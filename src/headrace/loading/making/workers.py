"""Worker processes: jobs in, batches out, in order."""

import faulthandler
import io
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import ChainMap, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import reduction, util
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import torch
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from headrace.errors import HeadraceError
from headrace.loading.making.batches import BatchMaker, Job, Made
from headrace.loading.making.slots import Slot
from headrace.system.gather import memory_file
from headrace.system.meter import meter
from headrace.system.processes import collector_paused, set_inherited_aside

DEFAULT_TIMEOUT_SECONDS = 1800
_FORK_PATIENCE_SECONDS = (3, 10, 60)

_REPORT_SIGNAL = signal.SIGURG  # Harmless to a worker that has no handler yet.
_REPORT_SECONDS = 0.5
_LONGEST_REPORT = 1 << 14


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    count: int
    jobs_each: int
    timeout: float
    context: Any
    init_fn: Callable[[int], None] | None


@dataclass(frozen=True)
class _Brief:
    """All that a worker needs. A forked one inherits it, and others get it by cloudpickle, which takes lambdas."""

    maker: BatchMaker
    dataset: Any
    seed: int
    count: int
    init_fn: Callable[[int], None] | None

    def __reduce__(self) -> tuple[Any, ...]:
        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            # With multiprocessing's own reducers, so that shared memory and locks stay shared.
            dispatch_table = ChainMap(  # noqa: RUF012
                cloudpickle.Pickler.dispatch_table, vars(reduction.ForkingPickler)["_extra_reducers"]
            )

        file = io.BytesIO()
        Pickler(file).dump(vars(self))
        return _unpickle_brief, (file.getvalue(),)


def _unpickle_brief(pickled: bytes) -> _Brief:
    return _Brief(**cloudpickle.loads(pickled))


@dataclass(frozen=True)
class _Failure:
    pickled: bytes | None
    summary: str
    trace: str


class WorkerTracebackError(Exception):
    """Shows where in the worker its error came from."""


@dataclass(frozen=True)
class _Worker:
    process: Any
    connection: Connection
    slots: list[Slot]
    report: Slot


class Workers:
    def __init__(self, maker: BatchMaker, dataset: Any, seed: int, options: WorkerOptions) -> None:
        self._options = options
        self._workers: list[_Worker] = []
        self._pending: deque[tuple[_Worker, Slot]] = deque()
        self._sent = 0
        # Runs when this object is dropped, and at exit before multiprocessing waits for its children.
        self.close = util.Finalize(self, _stop, (self._workers,), exitpriority=10)
        context = options.context or multiprocessing.get_context()
        brief = _Brief(maker, dataset, seed, options.count, options.init_fn)
        for number in range(options.count):
            process, ours = _start(context, brief, number, options.jobs_each)
            slots = [Slot(memory_file()) for _ in range(options.jobs_each + 1)]
            self._workers.append(_Worker(process, ours, slots[:-1], slots[-1]))
            with suppress(ConnectionError):  # A worker that died at once is reported when its batch is awaited.
                for slot in slots:
                    reduction.send_handle(ours, slot.descriptor, process.pid)

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def has_room(self) -> bool:
        return len(self._pending) < self._options.count * self._options.jobs_each

    def send(self, job: Job) -> None:
        turn, number = divmod(self._sent, len(self._workers))
        worker = self._workers[number]
        slot = worker.slots[turn % len(worker.slots)]
        slot.put(job)
        with suppress(ConnectionError):
            worker.connection.send_bytes(b"")
        self._pending.append((worker, slot))
        self._sent += 1

    def wait(self, seconds: float) -> list[Any]:
        """Until the oldest job is done or its worker is dead. Returns what is ready to be read."""
        worker = self._pending[0][0]
        return wait([worker.connection, worker.process.sentinel], seconds)

    def receive(self, awaited: str) -> Made:
        """The result of the oldest job."""
        ready = self.wait(limit := self._options.timeout or DEFAULT_TIMEOUT_SECONDS)
        worker, slot = self._pending.popleft()
        process = worker.process
        if not ready:
            raise HeadraceError(
                f"Waited {limit:g} s for {awaited} from the worker with process id {process.pid}. If reading or the "
                "transform really takes that long, raise the loader's timeout=."
            )
        try:
            if worker.connection not in ready:
                raise EOFError
            worker.connection.recv_bytes()
        except (EOFError, ConnectionError):
            process.join(5)
            raise HeadraceError(f"The worker that was making {awaited} {_cause_of_death(process.exitcode)}") from None
        with meter.timing("hand-over"):
            result: Made | _Failure = slot.take()
        if isinstance(result, _Failure):
            raise _rebuilt(result) from WorkerTracebackError(f"\n{result.trace}")
        meter.count(result.counts)
        return result

    def reports(self) -> list[str]:
        """What each worker is doing, and its stack."""
        reports = []
        with suppress(OSError, ValueError):  # They may be stopped at any moment.
            living = [worker for worker in self._workers if worker.process.is_alive()]
            for worker in living:
                os.ftruncate(worker.report.descriptor, 0)
                os.lseek(worker.report.descriptor, 0, os.SEEK_SET)
                os.kill(worker.process.pid, _REPORT_SIGNAL)
            time.sleep(_REPORT_SECONDS)
            for worker in living:
                text = os.pread(worker.report.descriptor, _LONGEST_REPORT, 0).decode(errors="replace")
                reports.append(f"The worker with process id {worker.process.pid}:\n{text or 'It does not answer.'}")
        return reports


def _start(context: Any, brief: _Brief, number: int, slot_count: int) -> tuple[Any, Connection]:
    """A fork can freeze at birth, on a lock that another thread held, as gloo's do just after a collective."""
    forks = context.get_start_method() == "fork"
    for patience in _FORK_PATIENCE_SECONDS:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(brief, number, theirs, slot_count, forks), daemon=True)
        with collector_paused():
            process.start()
        theirs.close()
        if not forks:
            return process, ours
        if ours.poll(patience):
            with suppress(EOFError, ConnectionError):  # Its death is reported when its batch is awaited.
                ours.recv_bytes()
            return process, ours
        process.kill()
        process.join(10)
        ours.close()
    raise HeadraceError(
        f"A forked worker froze before it could start, {len(_FORK_PATIENCE_SECONDS)} times in a row. "
        'Pass multiprocessing_context="spawn".'
    )


def _stop(workers: list[_Worker]) -> None:
    # Workers hold nothing that needs closing, and may be deep in a long transform.
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join(10)
        worker.connection.close()
        for slot in (*worker.slots, worker.report):
            slot.close()


def _cause_of_death(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "was killed (SIGKILL), most likely for lack of memory. Use fewer workers or a smaller batch."
    how = f"of {signal.strsignal(-exit_code)!r}" if exit_code and exit_code < 0 else f"with exit code {exit_code}"
    return f"died {how}. Run with num_workers=0 to see where."


def _rebuilt(failure: _Failure) -> BaseException:
    with suppress(Exception):
        error: BaseException = cloudpickle.loads(failure.pickled)
        return error
    return HeadraceError(f"A worker failed with {failure.summary}")


def _serve(brief: _Brief, number: int, connection: Connection, slot_count: int, greets: bool) -> None:
    set_inherited_aside()
    # Ctrl-C and preemption reach the whole process group. The parent decides what follows, and may need more batches.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        if greets:
            connection.send_bytes(b"")
        slots = [Slot(reduction.recv_handle(connection)) for _ in range(slot_count)]
        _report_on_request(reduction.recv_handle(connection))
        ready = False
        while True:
            for slot in slots:
                connection.recv_bytes()
                try:
                    ready = ready or _set_up(brief, number)
                    made = brief.maker(slot.take())
                    with meter.timing("hand-over"):  # It is reported with the next job.
                        slot.put(made._replace(counts=meter.counts(reset=True)))
                except Exception as error:
                    slot.put(_failure(error))
                connection.send_bytes(b"")


def _report_on_request(descriptor: int) -> None:
    def write_activity(*_: Any) -> None:
        os.write(descriptor, "".join(f"{line}\n" for line in meter.activity()).encode(errors="replace"))

    signal.signal(_REPORT_SIGNAL, write_activity)
    # Unlike a handler in Python, this also answers from inside a C function that never returns.
    faulthandler.register(_REPORT_SIGNAL, descriptor, all_threads=False, chain=True)


def _set_up(brief: _Brief, number: int) -> bool:
    """Look like one of torch's workers to the user's code."""
    torch.set_num_threads(1)
    brief.maker.is_handed_over = True
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=brief.count, seed=brief.seed + number, dataset=brief.dataset
    )
    # In a worker, default_collate would stack into /dev/shm, which containers keep small.
    stack = torch_collate.default_collate_fn_map[torch.Tensor]
    torch_collate.default_collate_fn_map[torch.Tensor] = lambda batch, **options: (
        torch.stack(list(batch)) if batch[0].layout == torch.strided else stack(batch, **options)
    )
    if brief.init_fn:
        brief.init_fn(number)
    return True


def _failure(error: Exception) -> _Failure:
    pickled = None
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    return _Failure(pickled, repr(error), "".join(traceback.format_exception(error)))


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)
