"""Arrow batches as rows: packed into the cache to be read in any order, or read straight through."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import by_group
from headrace.formats.common.faults import MAX_UNPACKED_BYTES, BadFileError, too_large
from headrace.formats.common.files import Derived, File, survey
from headrace.formats.parquet.arrow import parse_schema, require_pyarrow, schema_text, through_pyarrow
from headrace.formats.parquet.footer import summarize
from headrace.formats.parquet.forms import Cells, Form, Heap, StructForm
from headrace.formats.parquet.table import FilePlan, ParquetTable
from headrace.formats.parquet.types import row_form
from headrace.formats.reader import Columns
from headrace.order import Ints
from headrace.storage.hints import ReadHints
from headrace.storage.ranges import RangeReader
from headrace.storage.store import DamagedFileError
from headrace.system.gather import HeldBytes, gather


class PackedRows(Derived):
    """Opening one decodes its rows, unless the node has done that before. A newline and their schema follow them."""

    def __init__(self, file: File, what: str, produce: Callable[[], bytes]) -> None:
        def size_and_schema() -> bytes:
            content = file.derive(what, produce)
            return b"%d%s" % (len(content), content[content.rindex(b"\n") :])

        size, self.schema = file.derive(f"{what} size", size_and_schema).decode().split("\n")
        super().__init__(file, what, int(size), produce)


def pack(url: str, form: Form, rows: int, batches: Iterable[Any], schema: str = "") -> bytes:
    if rows * form.dtype.itemsize > MAX_UNPACKED_BYTES:
        raise too_large(f"A row group of {url}")
    with through_pyarrow(url):
        heap = Heap(url, rows * form.dtype.itemsize)
        records: list[Any] = [form.pack(batch, heap).view(np.uint8) for batch in batches]
        return b"".join([*records, *heap.parts, f"\n{schema}".encode()])


def cells_at(ranges: RangeReader[PackedRows], form: Form, blobs: Ints, rows: Ints, hints: ReadHints) -> Cells:
    size = form.dtype.itemsize
    records = ranges.read(blobs, rows * size, np.full(len(rows), size), hints)
    return Cells(records.copy().view(form.dtype), blobs, partial(ranges.read, hints=hints))


def held_cells(form: Form, packed: bytes, rows: int) -> Cells:
    records = np.frombuffer(packed, form.dtype, rows)
    return Cells(records, np.zeros(rows, np.int64), partial(_read_held, HeldBytes(packed)))


def pack_as_python(url: str, read_table: Callable[[], Any]) -> bytes:
    """For a table with a schema of its own, whose values are to come back as Python's."""
    with through_pyarrow(url):
        table = read_table()
        schema = schema_text(table.schema.remove_metadata())
        return pack(url, _python_form(schema, None), len(table), table.to_batches(), schema)


def read_as_python(
    ranges: RangeReader[PackedRows], blobs: Ints, rows: Ints, columns: Columns, hints: ReadHints
) -> list[Any]:
    def read_alike(_: int, places: Ints) -> list[Any]:
        form = _python_form(schemas[places[0]], columns)
        return form.values(cells_at(ranges, form, blobs[places], rows[places], hints))

    schemas, numbers = [blob.schema for blob in ranges.blobs(blobs)], dict[str, int]()
    return by_group(np.array([numbers.setdefault(schema, len(numbers)) for schema in schemas]), read_alike)


@dataclass(frozen=True)
class PackedBatch:
    """Consecutive rows, in a form that is cheap to send to a worker."""

    form: StructForm
    first: int
    count: int
    content: bytes

    def samples(self) -> list[Any]:
        """One that can't be decoded comes as a `BadFileError`."""
        return _values(self.form, held_cells(self.form, self.content, self.count))


@dataclass(frozen=True)
class RowPlan:
    """How to read one file straight through, past the cache, or why that can't be done."""

    steps: tuple[FilePlan, StructForm] | str

    def batches(self, file: File) -> Iterator[PackedBatch]:
        if isinstance(self.steps, str):
            raise BadFileError(self.steps)
        (plan, form), first = self.steps, 0
        for batch in plan.all_batches(file, list(form.fields)):
            yield PackedBatch(form, first, len(batch), pack(file.url, form, len(batch), [batch]))
            first += len(batch)


def plan_rows(files: Sequence[File], column: str | None) -> tuple[list[RowPlan], dict[str, Any]]:
    """The files are one table. With `column`, no other is read. Also gives `Table.notes`."""

    def fault_of(file: File) -> str | None:
        try:
            names = parse_schema(summarize(file).schema).names
        except DamagedFileError as error:
            return str(error)
        if column is None or column in names:
            return None
        return f"it has no column {brief(column)}. Give --text-field one of {brief(names)}."

    require_pyarrow()
    faults = survey(files, fault_of, "reading Parquet footers")
    table = ParquetTable("the Parquet inputs", [file for file, fault in zip(files, faults, strict=True) if not fault])
    if not any(faults) and not any(sum(plan.summary.rows) for plan in table.plans):
        raise HeadraceError(f"The Parquet inputs, such as {files[0].url}, have no rows. Write them again, with some.")
    forms = table.forms(None if column is None else (column,))
    plans = ((plan, forms[plan.schema]) for plan in table.plans)
    return [RowPlan(fault or next(plans)) for fault in faults], {} if column else table.notes(None)


def _values(form: Form, cells: Cells) -> list[Any]:
    try:
        return form.values(cells)
    except (OSError, ValueError) as error:
        if len(cells.records) == 1:
            return [BadFileError(f"it can't be decoded: {brief(error)}. Fix it.")]
    return [value for row in range(len(cells.records)) for value in _values(form, cells[row : row + 1])]


def _read_held(held: HeldBytes, blobs: Ints, starts: Ints, sizes: Ints) -> Any:
    return gather(held.address + starts, sizes)


@lru_cache(maxsize=256)
def _python_form(schema: str, columns: Columns) -> StructForm:
    return row_form("an Arrow chunk", parse_schema(schema), parse_schema(schema).names, None).only(columns)
