"""The documents of any view, cut or packed into blocks as they are read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import distinct, pieces_of
from headrace.formats.common.boundaries import blocks_between, document_marks, with_marks
from headrace.formats.common.tensors import is_tensor, to_tensor
from headrace.formats.derived.rows import DerivedReader, Rows
from headrace.formats.reader import Columns, settled
from headrace.order import Ints
from headrace.order.packing import parts_of
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import spread
from headrace.system.tables import Array, Table

FieldName = str | None
"""A field of a document, or None for bare tokens."""
_ONLY_TOKENS = "Choose the fields with columns=, or write tokens with optimize(..., item_loader=TokensLoader())."


class _Pieces(NamedTuple):
    rows: Ints
    starts: Ints
    counts: Ints
    places: Ints
    """Where each begins in the blocks, end to end."""


def fields_of(document: Any) -> dict[FieldName, Array]:
    """A document's fields as arrays: each has an entry for every token, or is a single number."""
    fields = {}
    for key, value in document.items() if isinstance(document, Mapping) else [(None, document)]:
        is_numbers = isinstance(value, int | float | np.generic | np.ndarray | list) or is_tensor(value)
        array = np.asarray(value if is_numbers else None, np.int64 if type(value) is list and not value else None)
        if array.ndim > 1 or array.dtype.kind not in "biuf":
            what = "it" if key is None else f"its field {brief(key)}"
            raise ValueError(f"{what} is neither a number nor a sequence of numbers")
        fields[key] = array
    sequences = [each for each in fields.values() if each.ndim]
    if not any(each.dtype.kind in "iu" for each in sequences):
        raise ValueError("it has no sequence of whole numbers")
    if len(lengths := sorted(set(map(len, sequences)))) > 1:
        raise ValueError(f"its sequences have the lengths {brief(lengths)}")
    return fields


def length_of(document: Any) -> int:
    return max(each.size for each in fields_of(document).values() if each.ndim)


def not_a_document(url: str, number: int, error: ValueError) -> HeadraceError:
    return HeadraceError(f"Sample {number} of {url} is not a document of tokens: {error}. {_ONLY_TOKENS}")


class CutBlocks(DerivedReader):
    """Blocks run across documents, so only the last partial block goes unused."""

    def __init__(self, rows: Rows, edges: Table, block_size: int, *, boundaries: bool) -> None:
        """`edges` has the token at which each document starts, and then the count of tokens."""
        super().__init__(rows)
        self._edges, self._block_size, self._boundaries = edges, block_size, boundaries
        first = rows.first()
        self._dtypes = {key: each.dtype for key, each in fields_of(first).items()}
        given = first.items() if isinstance(first, Mapping) else [(None, first)]
        self._tensors = {key for key, each in given if is_tensor(each)}
        self.read_bytes = block_size * sum(each.itemsize for each in self._dtypes.values())
        self.segments = rows.segments(np.diff(self._blocks_before(rows.view.edges)))
        if (units := rows.unit_edges) is not None:
            self.unit_edges = distinct(self._blocks_before(units))

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        stack = settled(self.read_stacked(ids, columns, hints))
        as_tensors = {key: key in self._tensors for key in self._dtypes}

        def apart(key: FieldName, rows: Array) -> list[Any]:
            blocks = list(map(np.ndarray.copy, rows))
            is_one = as_tensors.get(key, next(iter(as_tensors.values())))  # Marks are as the tokens are.
            return [to_tensor(each, each.dtype.name) for each in blocks] if is_one else blocks

        if not isinstance(stack, dict):
            return apart(None, stack)
        return [dict(zip(stack, each, strict=True)) for each in zip(*map(apart, stack, stack.values()), strict=True)]

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any:
        pieces = self._pieces(ids)
        blocks, padding = self._laid_out(self._tokens(pieces, hints), pieces, len(ids))
        tokens = blocks.get(None, blocks)
        if not self._boundaries:
            return tokens
        return with_marks(tokens, document_marks(len(ids), self._block_size, pieces.places, padding))

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        self._rows.expect(self._rows_at(starts * self._block_size), self._rows_at(stops * self._block_size - 1) + 1)

    def documents_in(self, ids: Ints) -> Ints:
        return self._rows.view.ids(np.unique(self._pieces(ids).rows))

    def samples_with(self, documents: Ints) -> Ints:
        rows = self._rows.view.places_of(documents)
        return blocks_between(self._edges.values[rows], self._edges.values[rows + 1], self._block_size, len(self))

    def with_block_size(self, block_size: int) -> "CutBlocks | None":
        return CutBlocks(self._rows, self._edges, block_size, boundaries=False) if type(self) is CutBlocks else None

    @property
    def document_count(self) -> int:
        return len(self._rows.reader)

    def _blocks_before(self, rows: Ints) -> Ints:
        blocks: Ints = self._edges.values[rows] // self._block_size
        return blocks

    def _rows_at(self, tokens: Ints) -> Ints:
        return self._edges.values.searchsorted(tokens, "right") - 1

    def _pieces(self, ids: Ints) -> _Pieces:
        rows, starts, counts = pieces_of(self._edges.values, ids * self._block_size, (ids + 1) * self._block_size)
        return _Pieces(rows, starts, counts, counts.cumsum() - counts)

    def _laid_out(
        self, tokens: dict[FieldName, Array], pieces: _Pieces, count: int
    ) -> tuple[dict[FieldName, Array], Ints | None]:
        """The blocks, and where their padding begins."""
        return {key: each.reshape(count, self._block_size) for key, each in tokens.items()}, None

    def _tokens(self, pieces: _Pieces, hints: ReadHints) -> dict[FieldName, Array]:
        """Of all the pieces, end to end."""
        rows, edges = self._rows, self._edges.values
        ids = rows.view.ids(pieces.rows)
        if (tokens := rows.reader.read_tokens(ids, pieces.starts, pieces.counts, rows.columns, hints)) is not None:
            return tokens
        needed, owners = np.unique(pieces.rows, return_inverse=True)
        lengths = (edges[needed + 1] - edges[needed]).tolist()
        documents = list(map(self._checked, needed.tolist(), rows.read(needed, None, hints), lengths))
        spans = list(
            zip(owners.tolist(), pieces.starts.tolist(), (pieces.starts + pieces.counts).tolist(), strict=True)
        )
        return {
            key: np.concatenate([documents[owner][key][start:stop] for owner, start, stop in spans])
            for key in self._dtypes
        }

    def _checked(self, row: int, document: Any, length: int) -> dict[FieldName, Array]:
        try:
            fields = fields_of(document)
            if (found := {key: each.dtype for key, each in fields.items()}) != self._dtypes:
                raise ValueError(f"it has {_described(found)}, and the first has {_described(self._dtypes)}")
            if any(each.ndim and len(each) != length for each in fields.values()):
                raise ValueError(f"its fields do not all have {length:,} tokens")
        except ValueError as error:
            raise not_a_document(self.url, int(self._rows.view.ids(np.array([row]))[0]), error) from None
        return {key: each if each.ndim else np.full(length, each) for key, each in fields.items()}


class PackedBlocks(CutBlocks):
    """A block holds whole documents, or pieces of those that are too long, and then padding."""

    def __init__(
        self,
        rows: Rows,
        edges: Table,
        block_size: int,
        plan: Table,
        pads: Mapping[FieldName, Array],
        *,
        boundaries: bool,
    ) -> None:
        """`plan` is from `packing_plan`. Each field gets the dtype of its pad."""
        self._plan, self._pads = plan, pads
        super().__init__(rows, edges, block_size, boundaries=boundaries)
        if self.unit_edges is None:
            self.unit_edges = distinct(parts_of(plan.values)[0])

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        groups, blocks, tokens = parts_of(self._plan.values)
        first, stop = (
            blocks[groups[groups.searchsorted(starts, "right") - 1]],
            blocks[groups[groups.searchsorted(stops)]],
        )
        ends = self._rows_at(tokens[np.minimum(stop, len(tokens) - 1)]) + 1
        self._rows.expect(self._rows_at(tokens[first]), np.where(stop < len(tokens), ends, len(self._rows)))

    def samples_with(self, documents: Ints) -> Ints:
        (groups, blocks, tokens), rows = parts_of(self._plan.values), self._rows.view.places_of(documents)
        starts, stops, group_starts = self._edges.values[rows], self._edges.values[rows + 1], self._group_starts()
        low, high = np.maximum(group_starts.searchsorted(starts, "right") - 1, 0), group_starts.searchsorted(stops)
        found = [rows[:0]]
        for group in blocks_between(low, high, 1, len(group_starts)).tolist():
            pieces = np.arange(blocks[groups[group]], blocks[groups[group + 1]])
            owners = np.maximum(starts.searchsorted(tokens[pieces], "right") - 1, 0)
            is_theirs = (starts[owners] <= tokens[pieces]) & (tokens[pieces] < stops[owners])
            found.append(blocks.searchsorted(pieces[is_theirs], "right") - 1)
        return np.unique(np.concatenate(found))

    def _group_starts(self) -> Ints:
        """In tokens. A group's first block begins with its first piece."""
        groups, blocks, tokens = parts_of(self._plan.values)
        return tokens[blocks[groups[:-1]]]

    def _blocks_before(self, rows: Ints) -> Ints:
        """In whole groups."""
        groups = parts_of(self._plan.values)[0]
        return groups[self._group_starts().searchsorted(self._edges.values[rows])]

    def _pieces(self, ids: Ints) -> _Pieces:
        _, blocks, tokens = parts_of(self._plan.values)
        numbers = blocks[ids + 1] - blocks[ids]
        owners, within = spread(numbers)
        starts = tokens[blocks[ids][owners] + within]
        rows = self._rows_at(starts)
        counts = np.minimum(self._edges.values[rows + 1] - starts, self._block_size)
        before = counts.cumsum() - counts
        places = owners * self._block_size + before - before[numbers.cumsum() - numbers][owners]
        return _Pieces(rows, starts - self._edges.values[rows], counts, places)

    def _laid_out(
        self, tokens: dict[FieldName, Array], pieces: _Pieces, count: int
    ) -> tuple[dict[FieldName, Array], Ints | None]:
        size = self._block_size
        filled = np.add.reduceat(pieces.counts, np.flatnonzero(pieces.places % size == 0))
        blocks = {key: np.empty((count, size), self._pads[key].dtype) for key in tokens}
        spans = list(enumerate(zip((filled.cumsum() - filled).tolist(), filled.tolist(), strict=True)))
        for key, rows in blocks.items():
            for row, (start, length) in spans:
                rows[row, :length], rows[row, length:] = tokens[key][start : start + length], self._pads[key]
        (padded,) = (filled < size).nonzero()
        return blocks, padded * size + filled[padded]


def _described(dtypes: Mapping[FieldName, Any]) -> str:
    return brief({key: str(each) for key, each in dtypes.items()})
