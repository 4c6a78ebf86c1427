"""Parquet files, read in place. The unit of reading is the wanted columns of one row group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import ForeignReader, by_group, distinct, edges_of, locate, numbers_at, pieces_of
from headrace.formats.common.faults import MAX_UNPACKED_BYTES, checked_count, parsing, too_large
from headrace.formats.common.files import Derived, File, survey
from headrace.formats.parquet.arrow import item_type, parse_schema, require_pyarrow, through_pyarrow
from headrace.formats.parquet.forms import Cells, StructForm, list_lengths
from headrace.formats.parquet.rows import PackedRows, cells_at, held_cells, pack
from headrace.formats.parquet.table import FilePlan, ParquetTable
from headrace.formats.reader import Columns, Reader, Segment
from headrace.formats.tokens.blocks import Blocks, Documents, Streams
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader
from headrace.system.paged import Paged


class ParquetReader(ForeignReader):
    stores_by_column = True

    def __init__(self, url: str, files: Sequence[File]) -> None:
        self.table = table = ParquetTable(url, files)
        summaries = [plan.summary for plan in table.plans]
        segments = [
            Segment(sum(each.rows), sum(each.unpacked_bytes), f"{file.name} {file.size}", contents=each.digest)
            for file, each in zip(files, summaries, strict=True)
        ]
        super().__init__(url, Paged(segments), (rows for each in summaries for rows in each.rows))
        self.fields = {field.name: [str(field.type)] for text in table.schemas for field in parse_schema(text)}
        self.masks, self.classes = table.masks, table.classes
        self.unit_edges, self.wants_hints = distinct(self._edges), True
        self._groups = _RowGroups(table, edges_of(len(each.rows) for each in summaries))
        numbers = {text: number for number, text in enumerate(table.schemas)}
        self._schema_numbers = np.repeat([numbers[plan.schema] for plan in table.plans], np.diff(self._groups.edges))
        self._prepared: dict[Columns, tuple[list[StructForm], RangeReader[PackedRows]]] = {}

    def prepare(self, columns: Columns) -> None:
        if columns not in self._prepared:
            forms = self.table.forms(columns)
            ranges = self._groups.ranges(partial(self._groups.open_rows, forms))
            self._prepared[columns] = [forms[text] for text in self.table.schemas], ranges

    def class_names(self) -> dict[str, list[Any]]:
        return self.table.class_names()

    def forms(self, columns: Columns) -> list[StructForm]:
        self.prepare(columns)
        return self._prepared[columns][0]

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        def read_alike(schema: int, places: Ints) -> list[Any]:
            form, cells = self._cells(schema, groups[places], rows[places], columns, hints)
            return form.values(cells)

        groups, rows = self._locate(ids)
        return by_group(self._schema_numbers[groups], read_alike)

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any | None:
        groups, rows = self._locate(ids)
        schemas = self._schema_numbers[groups]
        if (schemas != schemas[0]).any():
            return None
        form, cells = self._cells(schemas[0], groups, rows, columns, hints)
        return form.stack(cells)

    def scan_stacked(self, ids: Ints, columns: Columns) -> Any | None:
        groups, rows = self._locate(ids)
        if groups[0] != groups[-1]:
            return self.read_stacked(ids, columns)
        form, cells = self._scanned(int(groups[0]), rows, columns)
        return form.stack(cells)

    def lengths(self, ids: Ints, columns: Columns) -> Ints | None:
        groups, rows = self._locate(ids)
        names = [name for name in self._token_columns() if columns is None or name in columns]
        if groups[0] != groups[-1] or not names:
            return None
        file, plan, group = self._groups.find(int(groups[0]))
        with through_pyarrow(file.url):
            batches = plan.batches(file, group, names, as_rows=False)
            lengths: Ints = np.hstack([[list_lengths(batch[name]) for name in names] for batch in batches])[:, rows]
        return lengths[0] if (lengths == lengths[0]).all() else None

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        self.prepare(columns)
        groups = pieces_of(self._edges, starts, stops)[0]
        self._prepared[columns][1].expect(groups, np.zeros_like(groups), np.ones_like(groups))

    def as_blocks(self, block_size: int, columns: Columns = None, *, boundaries: bool = False) -> Reader:
        dtypes = self._token_dtypes(columns)
        counts, *others = (self._token_counts(name) for name in dtypes)
        if any((each != counts).any() for each in others):
            raise HeadraceError(
                f"The lists in {brief([*dtypes])} of {self.url} differ in length. Choose with columns=."
            )
        laid_out: dict[str | None, tuple[np.dtype[Any], Ints]] = {}
        starts = np.zeros_like(counts)
        for name, dtype in dtypes.items():
            laid_out[name], starts = (dtype, starts), starts + counts * dtype.itemsize
        ranges = self._groups.ranges(partial(self._groups.open_tokens, dtypes, counts))
        streams = Streams(
            ranges=ranges,
            counts=counts,
            columns=laid_out,
            segment_edges=self._groups.edges,
            in_units=True,
            documents=Documents(np.diff(self._edges), partial(_document_starts, ranges, starts)),
        )
        return Blocks(self, streams, block_size, boundaries=boundaries)

    def _cells(
        self, schema: int, groups: Ints, rows: Ints, columns: Columns, hints: ReadHints
    ) -> tuple[StructForm, Cells]:
        form = self.forms(columns)[schema]
        return form, cells_at(self._prepared[columns][1], form, groups, rows, hints)

    def _scanned(self, group: int, rows: Ints, columns: Columns) -> tuple[StructForm, Cells]:
        form = self.forms(columns)[self._schema_numbers[group]]
        cells = held_cells(form, self._groups.packed(form, group), int(self._edges[group + 1] - self._edges[group]))
        return form, cells if len(rows) == len(cells.records) else cells[rows]

    def _token_columns(self) -> dict[str, np.dtype[Any]]:
        schemas, usable = list(map(parse_schema, self.table.schemas)), {}
        for name in self.fields or ():
            kind, *others = {item_type(each.field(name).type) if name in each.names else None for each in schemas}
            if kind is not None and not others and require_pyarrow().types.is_integer(kind):
                usable[name] = np.dtype(str(kind))
        return usable

    def _token_dtypes(self, columns: Columns) -> dict[str, np.dtype[Any]]:
        if not (usable := self._token_columns()):
            raise HeadraceError(
                f"TokensLoader needs a column that holds lists of integers, and the columns of {self.url} are "
                f"{brief(self.fields)}. Tokenize its text with `headrace optimize --tokenizer`."
            )
        if unfit := [name for name in columns or () if name not in usable]:
            raise HeadraceError(
                f"TokensLoader needs lists of integers, which {brief(unfit[0])} in {self.url} does not hold. "
                f"Choose among {brief([*usable])} with columns=."
            )
        return {name: usable[name] for name in columns or usable}

    def _token_counts(self, name: str) -> Ints:
        parts = list(zip(self.table.files, self.table.plans, strict=True))
        counts = survey(parts, lambda part: _count_tokens(name, *part), "counting tokens")
        return np.frombuffer(b"".join(counts), np.int64)


@dataclass(frozen=True)
class _RowGroups:
    """Those of all files, numbered in one series."""

    table: ParquetTable
    edges: Ints

    def ranges(self, open_group: Any) -> RangeReader[Any]:
        return RangeReader(int(self.edges[-1]), open_group, self.table.files[0].cache)

    def open_rows(self, forms: Mapping[str, StructForm], number: int) -> PackedRows:
        file, plan, group = self.find(number)
        form = forms[plan.schema]
        return PackedRows(file, f"row group {group} {form} {plan.schema}", partial(self.packed, form, number))

    def packed(self, form: StructForm, number: int) -> bytes:
        file, plan, group = self.find(number)
        if plan.chunks(file, names := list(form.fields))[group]["decoded_bytes"].sum() > MAX_UNPACKED_BYTES:
            raise too_large(f"A row group of {file.url}")
        return pack(file.url, form, plan.summary.rows[group], plan.batches(file, group, names))

    def open_tokens(self, dtypes: Mapping[str, np.dtype[Any]], counts: Ints, number: int) -> Derived:
        """| tokens of column 0 | tokens of column 1 | ... | i64 token at which each row starts |"""
        file, plan, group = self.find(number)
        size = int(counts[number]) * sum(each.itemsize for each in dtypes.values()) + 8 * plan.summary.rows[group]
        if size > MAX_UNPACKED_BYTES:
            raise too_large(f"A row group of {file.url}")
        produce = partial(_read_tokens, file, plan, group, list(dtypes), int(counts[number]))
        return Derived(file, f"tokens of row group {group} {dtypes}", size, produce)

    def find(self, number: int) -> tuple[File, FilePlan, int]:
        (file,), (group,) = locate(self.edges, np.array([number]))
        return self.table.files[file], self.table.plans[file], int(group)


def _count_tokens(name: str, file: File, plan: FilePlan) -> bytes:
    """For each row group: from the footer, or by reading it where the footer does not tell."""

    def count(group: int, chunk: Any) -> int:
        if chunk["nulls"] < 0:
            return sum(len(batch[0].flatten()) for batch in plan.batches(file, group, [name], as_rows=False))
        with parsing(file.url, "its footer"):
            return checked_count(int(chunk["values"] - chunk["nulls"]))

    def counts() -> bytes:
        return np.array([count(*each) for each in enumerate(plan.chunks(file, [name])[:, 0])], np.int64).tobytes()

    return file.derive(f"token counts {name!r}", counts)


def _read_tokens(file: File, plan: FilePlan, group: int, names: list[str], count: int) -> bytes:
    with through_pyarrow(file.url):
        batches = list(plan.batches(file, group, names, as_rows=False))
        lengths = [
            np.concatenate([np.zeros(0, np.int64), *(list_lengths(each[name]) for each in batches)]) for name in names
        ]
        tokens = [batch[name].flatten() for name in names for batch in batches]
        uneven = lengths[0].sum() != count or any((each != lengths[0]).any() for each in lengths)
        if uneven or any(each.null_count for each in tokens):
            raise HeadraceError(
                f"Row group {group} of {file.url} can't be read as tokens: the lists in {brief(names)} hold nulls, "
                "differ in length, or do not match the footer. Choose another column with columns=, or write it again."
            )
        return b"".join([*(each.to_numpy().data for each in tokens), (lengths[0].cumsum() - lengths[0]).data])


def _document_starts(ranges: RangeReader[Any], tables_at: Ints, groups: Ints, rows: Ints) -> Ints:
    return numbers_at(ranges, groups, tables_at[groups] + 8 * rows, "<i8")[:, 0]
