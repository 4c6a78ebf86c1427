"""What a derived reader is made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.formats.reader import Columns, Reader, Segment, settled
from headrace.order import Ints
from headrace.order.views import View
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import spread

_SMALLEST_GAP_BYTES = 1 << 15
_MOST_RANGES_IN_A_HINT = 1 << 16


@dataclass(frozen=True)
class Rows:
    """Some fields of some of a reader's samples."""

    reader: Reader
    view: View
    columns: Columns

    def __len__(self) -> int:
        return len(self.view)

    @property
    def stored_bytes(self) -> float:
        """Of one row, on average."""
        return sum(each.nbytes for each in self.reader.segments) / len(self.reader)

    @property
    def read_bytes(self) -> float:
        return self.reader.read_bytes or self.stored_bytes

    @property
    def unit_edges(self) -> Ints | None:
        return None if self.reader.unit_edges is None else self.view.unit_edges(self.reader.unit_edges)

    def first(self) -> Any:
        return self.read(np.zeros(1, np.int64))[0]

    def read(self, rows: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        return self.reader.read(self.view.ids(rows), columns or self.columns, hints)

    def read_stacked(self, rows: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any | None:
        return settled(self.reader.read_stacked(self.view.ids(rows), columns or self.columns, hints))

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        starts, stops = starts[starts < stops], stops[starts < stops]
        if not self.reader.wants_hints or not len(starts):
            return
        firsts, lasts, counts = self.view.ids(starts), self.view.ids(stops - 1), stops - starts
        # The rows of a sparse view lie too far apart to be fetched together.
        is_sparse = lasts - firsts >= counts * (2 + _SMALLEST_GAP_BYTES / max(self.stored_bytes, 1))
        counts = np.where(is_sparse, np.minimum(counts, _MOST_RANGES_IN_A_HINT), 1)
        ranges, within = spread(counts[: counts.cumsum().searchsorted(_MOST_RANGES_IN_A_HINT) + 1])
        firsts = self.view.ids(starts[ranges] + within)
        self.reader.expect(firsts, np.where(is_sparse[ranges], firsts, lasts[ranges]) + 1, columns or self.columns)

    def segments(self, counts: Ints) -> list[Segment]:
        """The reader's, if these rows of each give so many samples."""
        parts = zip(self.reader.segments, self.view.counts.tolist(), counts.tolist(), strict=True)
        return [Segment(count, each.nbytes * rows // max(each.count, 1), each.digest) for each, rows, count in parts]


class DerivedReader(Reader):
    def __init__(self, rows: Rows) -> None:
        self._rows, reader = rows, rows.reader
        self.url, self.pin, self.cache, self.wants_hints = reader.url, reader.pin, reader.cache, reader.wants_hints
        self.fields, self.masks, self.classes = reader.fields, reader.masks, reader.classes
        self.scans, self.stamp = reader.scans, reader.stamp

    def contents(self, segments: int | None = None) -> str:
        return self._rows.reader.contents(segments)

    def class_names(self) -> dict[str, list[Any]]:
        names, columns = self._rows.reader.class_names(), self._rows.columns
        return {name: each for name, each in names.items() if columns is None or name in columns}

    def folder_classes(self) -> Sequence[str]:
        return self._rows.reader.folder_classes()

    def number_classes(self, names: Sequence[str]) -> None:
        self._rows.reader.number_classes(names)

    def changes_since(self, contents: str) -> str | None:
        return self._rows.reader.changes_since(contents)

    def rewritten_since(self, stamp: str) -> str | None:
        return self._rows.reader.rewritten_since(stamp)

    def prepare(self, columns: Columns) -> None:
        self._rows.reader.prepare(columns or self._rows.columns)
