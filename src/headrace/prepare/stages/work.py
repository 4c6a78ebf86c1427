"""What every stage has: the work for one input, and the output that a task collects."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from headrace.errors import HeadraceError
from headrace.formats.native.chunk import ChunkInfo
from headrace.formats.native.index import CHUNK_SUFFIX
from headrace.formats.native.writer import ChunkOptions, ChunkWriter, Written
from headrace.prepare.inputs.given import Inputs, without_secrets
from headrace.prepare.output.destination import chunk_prefix
from headrace.prepare.output.journal import Journal, Lines, Record
from headrace.prepare.stages.transfers import Uploads, storage_faults
from headrace.system.scratch import Scratch

_MAX_ERROR_LENGTH = 2000

Check = Callable[[Record], None]
"""Sees a stage's records one after another, and raises `HeadraceError` at one that can't go with the others."""


def summary(error: BaseException) -> str:
    text = str(error) if isinstance(error, HeadraceError) else f"{type(error).__name__}: {error}"
    return without_secrets(text)[:_MAX_ERROR_LENGTH]


class Work(ABC):
    """What to do with each input. It is sent to every worker."""

    options: ChunkOptions
    wants_device = False

    @abstractmethod
    def add(self, output: "TaskOutput", number: int, item: Any) -> None:
        """If this raises, the task may still go on with the next input."""

    def gpus(self) -> int:
        """How many of this machine's GPUs the work would use."""
        return 0

    def start(self, local_rank: int) -> None:  # noqa: B027
        """Called once in each worker."""


@dataclass(frozen=True, kw_only=True)
class JobStage:
    name: str
    """Part of the names of its records."""
    label: str | None
    """Of its progress bar, if it has one."""
    work: Work
    inputs: Inputs
    skips: bool = False
    new_check: Callable[[], Check] = lambda: lambda record: None


class TaskOutput:
    """All that one task makes of its inputs."""

    def __init__(self, work: Work, journal: Journal, start: int, scratch: Callable[[], Scratch], skips: bool) -> None:
        self.store, self.scratch, self.skips = journal.store, scratch, skips
        self._work, self._journal, self._start = work, journal, start
        self.uploads = Uploads(journal.store)
        self.copies: list[ChunkInfo] = []
        """Whole chunks that were made out of others, without the writer."""
        self.counts: Counter[str] = Counter()
        self.warnings: dict[str, str] = {}
        self.skipped, self.files = Lines(), Lines()

    @cached_property
    def writer(self) -> ChunkWriter:
        return ChunkWriter(self.uploads.start, chunk_prefix(self._journal.job, self._start), self._work.options)

    def name_for_copy(self, number: int) -> str:
        return f"{chunk_prefix(self._journal.job, number)}-0{CHUNK_SUFFIX}"

    def skip(self, number: int, what: str, error: str) -> None:
        self.note(self.skipped, {"number": number, "input": what, "error": error})

    def note(self, lines: Lines, value: object) -> None:
        with storage_faults():
            self._journal.append(lines, value)

    def finish(self) -> Written:
        written = self.writer.finish() if "writer" in vars(self) else Written.join([])
        self.uploads.finish()
        if self.copies:
            return replace(written, chunks=self.copies, count=sum(chunk.samples for chunk in self.copies))
        return written
