"""Reads a dataset straight through, in stored order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief, brief_names
from headrace.formats.common.base import ForeignReader
from headrace.formats.reader import Columns, Reader
from headrace.storage.store import DamagedFileError

_BYTES_AT_ONCE = 8_000_000
_MOST_SAMPLES_AT_ONCE = 4096
_READS_AHEAD = 8


@dataclass(frozen=True)
class Scan:
    reader: Reader
    columns: Columns = None

    @staticmethod
    def of(reader: Reader, columns: Sequence[str] | None = None) -> "Scan":
        """A scan whose samples hold all of the data, even where the reader gives only blocks."""
        if not len(reader):
            raise HeadraceError(f"The dataset at {reader.url} has no samples. Write it again, with some.")
        if unknown := [name for name in columns or () if reader.lacks(name)]:
            known = brief_names(reader.fields or ())
            raise HeadraceError(f"{reader.url} has no column {brief(unknown[0])}. Its columns are {known}.")
        chosen = tuple(dict.fromkeys(columns)) if columns else None
        reader.prepare(chosen)
        return Scan(reader.whole() if isinstance(reader, ForeignReader) else reader, chosen)

    def spans(self) -> list[tuple[int, int]]:
        """One for each large unit, so that no two workers unpack the same. Elsewhere, one for each read."""
        edges, count = self.reader.unit_edges, len(self.reader)
        return list(pairwise([*range(0, count, self._step), count] if edges is None else edges.tolist()))

    def batches(
        self, span: tuple[int, int], finish: Callable[[Any], Any] | None = None, *, prefetch: bool = False
    ) -> Iterator[list[Any]]:
        """The samples, each passed through `finish`. `prefetch` is for a caller that will go on after the span."""
        for start in range(*span, self._step):
            stop = min(start + self._step, span[1])
            if prefetch and self.reader.wants_hints and stop < len(self.reader):
                ahead = min(stop + _READS_AHEAD * self._step, len(self.reader))
                self.reader.expect(np.array([stop]), np.array([ahead]), self.columns)
            yield self._read(start, stop, finish)

    @cached_property
    def _step(self) -> int:
        nbytes = sum(each.nbytes for each in self.reader.segments)
        return min(max(_BYTES_AT_ONCE * len(self.reader) // max(nbytes, 1), 1), _MOST_SAMPLES_AT_ONCE)

    def _read(self, start: int, stop: int, finish: Callable[[Any], Any] | None) -> list[Any]:
        try:
            samples = self.reader.read(np.arange(start, stop), self.columns)
            return list(map(finish, samples)) if finish else samples
        except (HeadraceError, MemoryError):
            raise
        except Exception as error:
            if stop - start > 1:
                return [sample for number in range(start, stop) for sample in self._read(number, number + 1, finish)]
            raise UndecodableSampleError(self.reader.url, start, _cause(self.reader, start, error)) from error


def _cause(reader: Reader, number: int, error: Exception) -> str:
    """An error that names the file or the line is ours, and so is fit to be shown whole."""
    origin = reader.origin(number)
    if origin and origin in str(error):
        return str(error).rstrip(".")
    return brief(error) + (f" (it is {origin})" if origin else "")


class UndecodableSampleError(DamagedFileError):
    def __str__(self) -> str:
        url, number, cause = self.args
        return f"Sample {number} of {url} can't be decoded: {cause}. Fix it, or leave its field out with --columns."
