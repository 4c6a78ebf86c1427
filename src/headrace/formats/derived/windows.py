"""Consecutive rows as one sample, with a leading axis on every field."""

from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.formats.common.tensors import from_tensor, is_tensor, to_tensor
from headrace.formats.derived.rows import DerivedReader, Rows
from headrace.formats.reader import Columns, ListCell, Unstacked
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import spread
from headrace.system.tables import Table


class Windows(DerivedReader):
    def __init__(self, rows: Rows, length: int, stride: int, groups: Table) -> None:
        """`groups` has the row at which each group starts, and then the count of rows."""
        super().__init__(rows)
        self._length, self._stride, self._groups = length, stride, groups
        self._firsts = np.append(0, np.maximum((np.diff(groups.values) - length) // stride + 1, 0).cumsum())
        # A window belongs to the segment, and to the unit, in which it ends.
        self.segments = rows.segments(np.diff(self._ending_before(rows.view.edges)))
        self.unit_edges = None if (units := rows.unit_edges) is None else np.unique(self._ending_before(units))
        self.read_bytes = length * rows.read_bytes
        self._tensors = _tensor_types(rows.first())

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        if (stack := self._rows.read_stacked(self._rows_of(ids), columns, hints)) is not None:
            return _apart(stack, self._length, self._tensors)
        return _in_windows(self._rows.read(self._rows_of(ids), columns, hints), self._length)

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any | None:
        def fold(leaf: Any) -> Any:
            if isinstance(leaf, Unstacked):
                return Unstacked(_in_windows(leaf.values, self._length))
            return leaf.reshape(len(ids), self._length, *leaf.shape[1:])

        stack = self._rows.read_stacked(self._rows_of(ids), columns, hints)
        return None if stack is None else _for_each_leaf(fold, stack)

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        self._rows.expect(self._starts(starts), self._starts(stops - 1) + self._length, columns)

    def documents_in(self, ids: Ints) -> Ints:
        return self._rows.view.ids(np.unique(self._rows_of(ids)))

    def samples_with(self, documents: Ints) -> Ints:
        rows = self._rows.view.places_of(documents)
        firsts, stops = self._ending_before(rows), self._starting_before(rows + 1)
        firsts[1:] = np.maximum(firsts[1:], stops[:-1])
        owners, within = spread(np.maximum(stops - firsts, 0))
        return firsts[owners] + within

    @property
    def document_count(self) -> int:
        return len(self._rows.reader)

    def _starts(self, ids: Ints) -> Ints:
        groups = self._firsts.searchsorted(ids, "right") - 1
        starts: Ints = self._groups.values[groups] + (ids - self._firsts[groups]) * self._stride
        return starts

    def _rows_of(self, ids: Ints) -> Ints:
        return np.add.outer(self._starts(ids), np.arange(self._length)).ravel()

    def _starting_before(self, rows: Ints) -> Ints:
        """How many windows do."""
        groups = np.maximum(self._groups.values[:-1].searchsorted(rows, "right") - 1, 0)
        within = np.maximum(-(-(rows - self._groups.values[groups]) // self._stride), 0)
        counts: Ints = np.minimum(self._firsts[groups] + within, self._firsts[groups + 1])
        return counts

    def _ending_before(self, rows: Ints) -> Ints:
        return self._starting_before(rows - self._length + 1)


def _for_each_leaf(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _for_each_leaf(function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_for_each_leaf(function, each) for each in value)
    return function(value)


def _tensor_types(row: Any) -> dict[tuple[Any, ...], str]:
    """By their place in a row. A stack has arrays there."""
    if is_tensor(row):
        return {(): str(row.dtype).removeprefix("torch.")}
    fields = row.items() if type(row) is dict else enumerate(row) if type(row) in (list, tuple) else ()
    return {(key, *path): name for key, each in fields for path, name in _tensor_types(each).items()}


def _apart(stack: Any, length: int, tensors: dict[tuple[Any, ...], str], path: tuple[Any, ...] = ()) -> list[Any]:
    """The windows in a stack of rows."""
    if isinstance(stack, Unstacked):
        return _in_windows(stack.values, length)
    if isinstance(stack, np.ndarray):
        arrays = list(map(np.ndarray.copy, stack.reshape(-1, length, *stack.shape[1:])))
        return [to_tensor(each, tensors[path]) for each in arrays] if path in tensors else arrays
    fields = stack.items() if isinstance(stack, dict) else enumerate(stack)
    windows = zip(*(_apart(each, length, tensors, (*path, key)) for key, each in fields), strict=True)
    return [dict(zip(stack, each, strict=True)) if isinstance(stack, dict) else type(stack)(each) for each in windows]


def _in_windows(rows: list[Any], length: int) -> list[Any]:
    return [_window(rows[start : start + length]) for start in range(0, len(rows), length)]


def _window(rows: list[Any]) -> Any:
    """What can't be one array, such as texts or pictures, is a list."""
    first, kinds = rows[0], set(map(type, rows))
    if kinds == {dict} and all(row.keys() == first.keys() for row in rows):
        return {key: _window([row[key] for row in rows]) for key in first}
    if kinds == {tuple} and len(set(map(len, rows))) == 1:
        return tuple(map(_window, map(list, zip(*rows, strict=True))))
    if all(map(is_tensor, rows)) and len({(row.shape, row.dtype) for row in rows}) == 1:
        parts = list(filter(None, map(from_tensor, rows)))
        return to_tensor(np.stack([values for values, _ in parts]), parts[0][1])
    if all(issubclass(kind, int | float | np.number | np.bool_ | np.datetime64 | np.ndarray) for kind in kinds):
        return np.array(rows) if len(set(map(np.shape, rows))) == 1 else ListCell(rows)
    return ListCell(rows)
