"""A reader's samples with the fields of another's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.errors import HeadraceError
from headrace.formats.common.boundaries import TOKENS_KEY
from headrace.formats.common.records import as_dicts
from headrace.formats.derived.rows import DerivedReader, Rows
from headrace.formats.reader import Columns, Reader, Segment, Unstacked
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.system.tables import Table


class Arrays(Reader):
    """Fields that are given as arrays."""

    stores_by_column = True

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self.url, self._tables = "the table", tables
        self.fields = {name: [str(table.values.dtype)] for name, table in tables.items()}
        self.masks = {f"{name}_mask": name for name in tables if f"{name}_mask" in tables}
        self.segments = [Segment(max(map(len, tables.values())), sum(t.values.nbytes for t in tables.values()), "")]

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        stack = self.read_stacked(ids, columns)
        fields = [
            each.values if isinstance(each, Unstacked) else [row.copy() for row in each] for each in stack.values()
        ]
        return as_dicts(list(stack), fields, len(ids))

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> dict[str, Any]:
        names = columns or tuple(self._tables)
        names += tuple(mask for mask, name in self.masks.items() if name in names)
        fields = {name: self._tables[name].values.take(ids, axis=0) for name in names}
        return {name: Unstacked(each.tolist()) if each.dtype.kind in "OSU" else each for name, each in fields.items()}


class Joined(DerivedReader):
    def __init__(
        self, main: Rows, side: Rows, matches: Table | None, *, key: str | None, is_bare: bool, version: str | None
    ) -> None:
        """`main` has all of its reader's samples, and `matches` the row of `side` for each, if not its own number.

        A sample that has none holds `~row` of the next sample's.
        """
        super().__init__(main)
        self._side, self._matches, self._is_bare, self._version = side, matches, is_bare, version
        self.segments, self.unit_edges = main.reader.segments, main.reader.unit_edges
        self.made_from, self.stores_by_column = main.reader.made_from, main.reader.stores_by_column
        self.wants_hints |= side.reader.wants_hints
        self.read_bytes = main.read_bytes + side.read_bytes
        names = {*(side.columns or side.reader.fields or side.first())}
        self._key_fields = [] if key is None else [key, f"{key}_mask"]
        names -= {*self._key_fields}
        masks = {mask: name for mask, name in side.reader.masks.items() if name in names}
        self._added = frozenset(names | masks.keys())
        self._stale = [mask for mask, name in self.masks.items() if name in names]
        self.masks = {mask: name for mask, name in self.masks.items() if name not in names} | masks
        if self.fields is not None or is_bare:
            own = {TOKENS_KEY: ()} if is_bare else self.fields or {}
            kept = {name: types for name, types in own.items() if name not in self._stale}
            self.fields = kept | {name: (side.reader.fields or {}).get(name, ()) for name in sorted(names)}
        self._is_in_order = matches is None or _ascends(matches.values)

    def class_names(self) -> dict[str, list[Any]]:
        own, added = super().class_names().items(), self._side.reader.class_names().items()
        names = {name: each for name, each in own if name not in self._added}
        return names | {name: each for name, each in added if name in self._added}

    def version_of(self, columns: Columns) -> str | None:
        own, added = self._shares(columns)
        main = self._rows.reader.version_of(own or self._rows.columns)
        return main if added == () else main and self._version and f"{main} with {self._version}"

    def prepare(self, columns: Columns) -> None:
        for rows, wanted in zip((self._rows, self._side), self._shares(columns), strict=True):
            if wanted != ():
                rows.reader.prepare(wanted or rows.columns)

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        own, added = self._shares(columns)
        samples = [{}] * len(ids) if own == () else self._rows.read(ids, own, hints)
        others = [{}] * len(ids) if added == () else self._side.read(self._matched(ids), added, hints)
        return list(map(self._merged, samples, others))

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any | None:
        own, added = self._shares(columns)
        stack = {} if own == () else self._rows.read_stacked(ids, own, hints)
        other = {} if added == () else self._side.read_stacked(self._matched(ids), added, hints)
        return None if stack is None or other is None else self._merged(stack, other)

    def scan_stacked(self, ids: Ints, columns: Columns) -> Any | None:
        own, added = self._shares(columns)
        return self._rows.reader.scan_stacked(ids, own) if own and added == () else self.read_stacked(ids, columns)

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        own, added = self._shares(columns)
        if own != ():
            self._rows.expect(starts, stops, own)
        if not self._is_in_order:  # Then every step needs rows from all over it.
            starts, stops = np.array([[0], [len(self._side)]])
        elif self._matches is not None:
            first, last = self._matches.values[starts], self._matches.values[stops - 1]
            starts, stops = np.maximum(first, ~first), np.maximum(last + 1, ~last)
        if added != ():
            self._side.expect(starts, stops, added)

    def lengths(self, ids: Ints, columns: Columns) -> Ints | None:
        own = {TOKENS_KEY} if self._is_bare else set(self._rows.columns or self._rows.reader.fields or ())
        return self._rows.reader.lengths(ids, self._rows.columns) if own - self._added else None

    def documents_in(self, ids: Ints) -> Ints:
        return self._rows.reader.documents_in(ids)

    def samples_with(self, documents: Ints) -> Ints:
        return self._rows.reader.samples_with(documents)

    @property
    def document_count(self) -> int | None:
        return self._rows.reader.document_count

    def _shares(self, columns: Columns) -> tuple[Columns, Columns]:
        """What to ask each of the two for. None is their usual fields, and an empty tuple is nothing."""
        if columns is None:
            return None, None
        own = tuple(name for name in columns if name not in self._added)
        return None if own and self._is_bare else own, tuple(name for name in columns if name in self._added)

    def _matched(self, ids: Ints) -> Ints:
        if self._matches is None:
            return ids
        rows: Ints = self._matches.values[ids]
        if (rows < 0).any():
            raise HeadraceError(
                f"Sample {ids[rows < 0][0]} of {self.url} is outside the view that was joined. Join the whole dataset."
            )
        return rows

    def _merged(self, own: Any, added: Any) -> dict[str, Any]:
        own = {TOKENS_KEY: own} if self._is_bare and type(own) is not dict else own
        if type(own) is not dict or type(added) is not dict:
            raise TypeError("only dicts can be joined")
        if self._key_fields:
            added = {name: each for name, each in added.items() if name not in self._key_fields}
        if self._stale:
            own = {name: each for name, each in own.items() if name not in self._stale}
        return {**own, **added}


def _ascends(matches: Ints) -> bool:
    rows = np.maximum(matches, ~matches)
    return bool((rows[1:] >= rows[:-1]).all())
