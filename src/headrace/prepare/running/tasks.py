"""What a worker does: run `fn` on consecutive inputs, store what it gives, and then write a record."""

import os
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.errors import HeadraceError
from headrace.formats.native.chunk import ChunkInfo
from headrace.formats.native.records import UnstorableSampleError
from headrace.formats.native.writer import Written
from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.inputs.fingerprint import Fingerprint
from headrace.prepare.inputs.given import describe_input, without_secrets
from headrace.prepare.output.journal import Journal, Record, Skipped
from headrace.prepare.stages.transfers import LocalCopies, TransferError, Uploads, remote_files, storage_faults
from headrace.system.scratch import Scratch

_MAX_ERROR_LENGTH = 2000
_OWN_FRAMES = os.path.dirname(__file__)


@dataclass(frozen=True)
class Seat:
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


class Output(ABC):
    """Takes in one task's inputs."""

    def __init__(self) -> None:
        self.skips = False
        self.uploads = Uploads()
        self.warnings: dict[str, str] = {}
        self.skipped: list[Skipped] = []

    @abstractmethod
    def add(self, number: int, item: Any) -> None:
        """If this raises, the task may still go on with the next input."""

    def finish(self) -> Written:
        return Written.join([])


class CopyingOutput(Output):
    """Makes whole chunks out of others."""

    def __init__(self) -> None:
        super().__init__()
        self.chunks: list[ChunkInfo] = []

    def finish(self) -> Written:
        return replace(super().finish(), chunks=self.chunks, count=sum(chunk.samples for chunk in self.chunks))


class Work(ABC):
    """What to do with each input. It is sent to every worker."""

    wants_device = False

    def gpus(self) -> int:
        """How many of this machine's GPUs the work would use."""
        return 0

    def start(self, seat: Seat) -> None:  # noqa: B027
        """Called once in each worker."""

    @abstractmethod
    def output(self, journal: Journal, start: int, scratch: Callable[[], Scratch]) -> Output: ...

    def fill(self, written: Written) -> float:
        """How many full chunks this amounts to."""
        return 0


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """All that the workers of one stage have in common."""

    work: Work
    journal: Journal
    dataset: Any
    skips: bool


class Worker:
    def __init__(self, assignment: Assignment, seat: Seat, current: MutableSequence[int] | memoryview) -> None:
        """`current[0]` is kept at the number of the input in hand, for whoever finds this worker dead."""
        self._assignment, self._seat, self._current = assignment, seat, current
        self._started = False
        self._scratch: Scratch | None = None
        self._copies = LocalCopies(self._get_scratch)

    def run(self, task: Task) -> Outcome:
        try:
            if not self._started:
                self._assignment.work.start(self._seat)
                self._started = True
            return self._run(task)
        except HeadraceError as error:
            return Outcome(error=str(error))
        except Exception as error:
            return Outcome(error=f"A worker failed:\n\n{_traceback(error)}")

    def close(self) -> None:
        self._copies.expect([])
        if self._scratch:
            self._scratch.close()

    def _get_scratch(self) -> Scratch:
        self._scratch = self._scratch or Scratch()
        return self._scratch

    def _run(self, task: Task) -> Outcome:
        journal = self._assignment.journal
        output = self._assignment.work.output(journal, task.start, self._get_scratch)
        output.skips = self._assignment.skips
        files = remote_files(item for number, item in enumerate(task.items, task.start) if number not in task.fatal)
        self._copies.expect([*files, *task.upcoming])
        inputs, digest, stop, error = Fingerprint(files=True), 0, task.start, None
        began = before = now = time.monotonic()
        for number, item in enumerate(task.items, task.start):
            self._current[0] = number
            own_digest = inputs.of_input(number, item)  # First, because fn may change it.
            if number in task.fatal:
                output.skipped.append(Skipped(number, describe_input(item), task.fatal[number]))
            elif error := self._attempt(output, number, item, fetch=bool(files)):
                break
            digest, stop, before, now = digest + own_digest, number + 1, now, time.monotonic()
            if now - began > task.seconds:
                break
        if stop == task.start:
            return Outcome(error=error)
        written = output.finish()
        output.uploads.finish()
        record = Record(start=task.start, stop=stop, inputs_digest=digest, written=written, skipped=output.skipped)
        journal.add(record)
        return Outcome(
            record=record,
            error=error,
            seconds=now - began,
            last_seconds=now - before,
            input_bytes=inputs.nbytes,
            warnings=output.warnings,
        )

    def _attempt(self, output: Output, number: int, item: Any, *, fetch: bool) -> str | None:
        """Returns why the job must stop, if it must."""
        try:
            if self._assignment.dataset is not None:
                item = self._look_up(item)
            if fetch:
                with self._copies.of(item) as local:
                    output.add(number, local)
            else:
                output.add(number, item)
        except TransferError:
            raise
        except (Exception, SystemExit) as error:
            if self._assignment.skips:
                output.skipped.append(Skipped(number, describe_input(item), summary(error)))
                return None
            if isinstance(error, BadFileError):
                return f'{error} To leave out what is bad, pass on_error="skip".'
            cause = f" {error}" if isinstance(error, UnstorableSampleError) else f"\n\n{_traceback(error)}"
            return f"Input {number:,}, {describe_input(item)}, failed:{cause}"
        return None

    def _look_up(self, index: int) -> Any:
        with storage_faults():
            return self._assignment.dataset[index]


class BadFileError(HeadraceError):
    """One of our own readers can't make sense of an input. The message says all: a traceback would add nothing."""


def summary(error: BaseException) -> str:
    text = str(error) if isinstance(error, HeadraceError) else f"{type(error).__name__}: {error}"
    return without_secrets(text)[:_MAX_ERROR_LENGTH]


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OWN_FRAMES):
        frames = frames.tb_next
    text = without_secrets("".join(traceback.format_exception(type(error), error, frames)))
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)
