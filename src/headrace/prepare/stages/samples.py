"""The work of `optimize`: from an input, through `fn`, to samples in chunks."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from headrace.errors import brief
from headrace.formats.native.writer import ChunkOptions, ChunkWriter, Written
from headrace.prepare.inputs.given import describe_input, members
from headrace.prepare.output.destination import chunk_prefix
from headrace.prepare.output.journal import Journal, Skipped
from headrace.prepare.running.tasks import BadFileError, Output, Work
from headrace.system.scratch import Scratch

_SAMPLES_SEARCHED_FOR_PATHS = 4  # In each task. Each text costs a call to the file system.
_MAX_PATH_LENGTH = 1024


@dataclass(frozen=True)
class LeftOut:
    """What our own readers yield in place of a sample that they can't read, so that the rest of its file may follow."""

    what: str
    error: str


class ChunkOutput(Output):
    def __init__(self, journal: Journal, start: int, options: ChunkOptions) -> None:
        super().__init__()
        self._store = journal.store
        self.writer = ChunkWriter(self._put, chunk_prefix(journal.job, start), options)

    def finish(self) -> Written:
        return self.writer.finish()

    def _put(self, name: str, data: memoryview) -> None:
        self.uploads.start(len(data), self._store.write, name, data)


@dataclass(frozen=True)
class SampleWork(Work):
    fn: Callable[[Any], Any]
    options: ChunkOptions
    advises: bool = True
    """Whether to warn about samples that look like mistakes."""

    def output(self, journal: Journal, start: int, scratch: Callable[[], Scratch]) -> Output:
        return _Samples(self, journal, start)

    def fill(self, written: Written) -> float:
        return self.options.fill(written.chunks)


class _Samples(ChunkOutput):
    def __init__(self, work: SampleWork, journal: Journal, start: int) -> None:
        super().__init__(journal, start, work.options)
        self._fn = work.fn
        self._searches_left = _SAMPLES_SEARCHED_FOR_PATHS if work.advises else 0

    def add(self, number: int, item: Any) -> None:
        result = self._fn(item)
        if not isinstance(result, Iterator):
            self._add_sample(result)
            if result is None and "none" not in self.warnings:
                self.warnings["none"] = (
                    f"fn returned None for input {number:,}, {describe_input(item)}, and None was stored as a sample. "
                    "To leave an input out, make fn a generator that yields nothing for it."
                )
            return
        take_back, left_out = self.writer.mark(), []
        try:
            for sample in result:
                if type(sample) is not LeftOut:
                    self._add_sample(sample)
                elif self.skips:
                    left_out.append(Skipped(number, sample.what, sample.error))
                else:
                    raise BadFileError(f"{sample.what}: {sample.error}")
        except BaseException:
            take_back()
            raise
        self.skipped += left_out

    def _add_sample(self, sample: Any) -> None:
        self.writer.add(sample)
        if self._searches_left:
            self._searches_left -= 1
            for text in (each for member in members(sample)[:64] for each in members(member)[:4]):
                if type(text) is str and len(text) <= _MAX_PATH_LENGTH and os.path.isfile(text):
                    self.warnings["path"] = (
                        f"A sample holds the str {brief(text)}, which names a file. A str is stored as text. "
                        "To store the file's contents, give a pathlib.Path."
                    )
