"""What a worker does: run `fn` on consecutive inputs, store what it gives, and then write a record."""

import errno
import os
import time
import traceback
from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.errors import HeadraceError, printable
from headrace.formats.common.faults import BadFileError
from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.inputs.fingerprint import Fingerprint
from headrace.prepare.inputs.given import describe_input, without_secrets
from headrace.prepare.output.journal import Journal, Record
from headrace.prepare.stages.transfers import (
    LocalCopies,
    TransferError,
    remote_files,
    storage_faults,
)
from headrace.prepare.stages.work import TaskOutput, Work, summary
from headrace.system.failures import raise_if_system_fault
from headrace.system.scratch import Scratch

_OWN_FRAMES = os.path.dirname(os.path.dirname(__file__))


@dataclass(frozen=True)
class WorkerPlace:
    """A worker's place among all of the job's workers, and among those on its machine."""

    rank: int
    total: int
    local_rank: int

    @property
    def environment(self) -> dict[str, str]:
        return {"DATA_OPTIMIZER_GLOBAL_RANK": str(self.rank), "DATA_OPTIMIZER_NUM_WORKERS": str(self.total)}


@dataclass(frozen=True, kw_only=True)
class Task:
    start: int
    items: Sequence[Any]
    seconds: float
    """After this long the worker hands back the inputs that it has not begun, so that others can share them."""
    upcoming: Sequence[RemoteFile] = ()
    """What this worker's next task will probably need."""
    fatal: Mapping[int, str] = field(default_factory=dict)
    """Inputs that have killed workers and are to be skipped, and how those died."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    record: Record | None = None
    error: str | None = None
    """Why the job must stop. The inputs before the one at fault are in the record."""
    seconds: float = 0
    last_seconds: float = 0
    """How long the last input took."""
    input_bytes: int = 0
    warnings: Mapping[str, str] = field(default_factory=dict)
    """By kind. Each kind is shown once in a job."""


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """All that the workers of one stage have in common."""

    work: Work
    journal: Journal
    dataset: Any
    skips: bool


class TaskWorker:
    def __init__(
        self,
        assignment: Assignment,
        place: WorkerPlace,
        current: MutableSequence[int] | memoryview,
        inherited: Sequence[Any] = (),
    ) -> None:
        """`current[0]` is kept at the number of the input in hand, for whoever finds this worker dead.

        `inherited` are open files. What `fn` writes to them is flushed after each input, so that lines stay whole.
        """
        self._assignment, self._place, self._current = assignment, place, current
        self._inherited = [file for file in inherited if not file.closed and file.writable()]
        self._started = False
        self._scratch: Scratch | None = None
        self._copies = LocalCopies(self._get_scratch)

    def run(self, task: Task) -> Outcome:
        try:
            if not self._started:
                self._assignment.work.start(self._place.local_rank)
                self._started = True
            return self._run(task)
        except HeadraceError as error:
            return Outcome(error=str(error))
        except Exception as error:
            return Outcome(error=_no_inputs_fault(error) or f"A worker failed:\n\n{_traceback(error)}")

    def close(self) -> None:
        self._copies.expect([])
        if self._scratch:
            self._scratch.close()

    def _get_scratch(self) -> Scratch:
        self._scratch = self._scratch or Scratch()
        return self._scratch

    def _run(self, task: Task) -> Outcome:
        journal = self._assignment.journal
        output = TaskOutput(self._assignment.work, journal, task.start, self._get_scratch, self._assignment.skips)
        files = remote_files(item for number, item in enumerate(task.items, task.start) if number not in task.fatal)
        self._copies.expect([*files, *task.upcoming])
        inputs, digest, quick_digest, stop, error = Fingerprint(), 0, 0, task.start, None
        began = before = now = time.monotonic()
        for number, item in enumerate(task.items, task.start):
            self._current[0] = number
            by_content, by_time = inputs.of_input(number, item)  # First, because fn may change it.
            if number in task.fatal:
                output.skip(number, describe_input(item), task.fatal[number])
            elif error := self._attempt(output, number, item, fetch=bool(files)):
                break
            digest, quick_digest = digest + by_content, quick_digest + by_time
            stop, before, now = number + 1, now, time.monotonic()
            if now - began > task.seconds:
                break
        if stop == task.start:
            return Outcome(error=error)
        record = Record(
            start=task.start,
            stop=stop,
            inputs_digest=digest,
            quick_digest=quick_digest,
            written=output.finish(),
            skipped=output.skipped,
            files=output.files,
            counts=dict(output.counts),
        )
        journal.add(record)
        return Outcome(
            record=record,
            error=error,
            seconds=now - began,
            last_seconds=now - before,
            input_bytes=inputs.nbytes,
            warnings=output.warnings,
        )

    def _attempt(self, output: TaskOutput, number: int, item: Any, *, fetch: bool) -> str | None:
        """Returns why the job must stop, if it must."""
        assignment = self._assignment
        try:
            if assignment.dataset is not None:
                with storage_faults():
                    item = assignment.dataset[item]
            if fetch:
                with self._copies.of(item) as local:
                    assignment.work.add(output, number, local)
            else:
                assignment.work.add(output, number, item)
            for file in self._inherited:
                file.flush()
        except TransferError:
            raise
        except (Exception, SystemExit) as error:
            failed = f"Input {number:,}, {describe_input(item)}, failed:"
            if fault := _no_inputs_fault(error):
                return f"{failed} {fault} Finished work is kept: then run the same call again."
            if assignment.skips:
                output.skip(number, describe_input(item), summary(error))
                return None
            if isinstance(error, BadFileError):
                return f'{error} To leave out what is bad, pass on_error="skip".'
            cause = f" {summary(error)}" if isinstance(error, HeadraceError) else f"\n\n{_traceback(error)}"
            return failed + cause
        return None


def _no_inputs_fault(error: BaseException) -> str | None:
    """What went wrong, if it would with any input, so that skipping this one would lose good data."""
    if isinstance(error, OSError) and error.errno == errno.EBADF:
        return f'{error}. Workers can\'t write to a file that the script opened with "w+" or "r+". Open it with "a".'
    try:
        raise_if_system_fault(error)
    except HeadraceError as fault:
        return summary(fault)
    return None


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OWN_FRAMES):
        frames = frames.tb_next
    return printable(without_secrets("".join(traceback.format_exception(type(error), error, frames))))
