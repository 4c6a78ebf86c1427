"""Arrow tables, decoded once per node into a form from which any process can take single rows.

    | column 0 | column 1 | ... | u32 start and size of each cell, row by row | JSON head | u32 size of the head |

Numbers, text, bytes and lists of numbers lie as they do in Arrow. Any other cell is pickled, by us and for our own
cache alone: no pickle from a dataset is ever loaded here.
"""

import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import by_group, edges_of, numbers_at
from headrace.formats.common.faults import MAX_UNPACKED_BYTES, damaged, too_large
from headrace.formats.common.files import Derived, File
from headrace.formats.common.records import as_dicts
from headrace.formats.reader import Columns
from headrace.order import Ints
from headrace.storage.hints import ReadHints
from headrace.storage.ranges import RangeReader

CELL_BYTES = 8
_NULL = (1 << 32) - 1


def require_pyarrow(url: str) -> Any:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise HeadraceError(f"Reading {url} needs pyarrow: pip install pyarrow") from None
    return pyarrow


@contextmanager
def through_pyarrow(url: str) -> Iterator[Any]:
    arrow = require_pyarrow(url)
    try:
        yield arrow
    except (arrow.ArrowException, ArithmeticError, LookupError, OSError, ValueError) as error:
        raise damaged(url, f"pyarrow can't read it ({brief(str(error))})") from error


class Cells(Derived):
    """Opening one decodes its table, unless the node has done that before."""

    def __init__(self, file: File, what: str, table: Callable[[], Any]) -> None:
        def produce() -> bytes:
            with through_pyarrow(file.url) as arrow:
                return _encode(arrow, file.url, table())

        head = file.derive(f"{what} head", lambda: _head_of(file.derive(what, produce)))
        self.rows, self.table_at, columns = json.loads(head)
        self.columns: tuple[tuple[str, str, str], ...] = tuple(map(tuple, columns))
        super().__init__(file, what, self.table_at + CELL_BYTES * self.rows * len(columns) + len(head) + 4, produce)


def read_rows(
    ranges: RangeReader[Cells], units: Ints, rows: Ints, columns: Columns, hints: ReadHints
) -> list[dict[str, Any]]:
    blobs = ranges.blobs(units)
    schemas: dict[Any, int] = {}
    numbers = np.array([schemas.setdefault(blob.columns, len(schemas)) for blob in blobs], np.int64)
    tables_at = np.array([blob.table_at for blob in blobs], np.int64)

    def read_alike(_: int, places: Ints) -> list[Any]:
        stored = blobs[places[0]].columns
        numbered = {name: number for number, (name, _, _) in enumerate(stored)}
        chosen = {name: numbered[name] for name in columns or numbered if name in numbered}
        at = tables_at[places] + CELL_BYTES * len(stored) * rows[places]
        cells = numbers_at(ranges, units[places], at, "<u4", 2 * len(stored), hints).reshape(
            len(places), len(stored), 2
        )
        decoded = [_values(ranges, units[places], cells[:, each], stored[each], hints) for each in chosen.values()]
        return as_dicts(list(chosen), decoded, len(places))

    return by_group(numbers, read_alike)


def number_type(arrow: Any, kind: Any) -> str | None:
    """NumPy's name for an Arrow type, if Python's numbers hold its values exactly."""
    if arrow.types.is_integer(kind) or arrow.types.is_boolean(kind):
        return str(kind)
    return {"float": "float32", "double": "float64"}.get(str(kind))


def is_list(arrow: Any, kind: Any) -> bool:
    return bool(arrow.types.is_list(kind) or arrow.types.is_large_list(kind) or arrow.types.is_fixed_size_list(kind))


def _values(
    ranges: RangeReader[Cells], units: Ints, cells: Ints, column: tuple[str, str, str], hints: ReadHints
) -> list[Any]:
    (starts, sizes), (_, kind, dtype) = cells.T, column
    nulls = sizes == _NULL
    sizes = np.where(nulls, 0, sizes)
    content = ranges.read(units, starts, sizes, hints)
    if kind == "number" and not nulls.any():
        return content.view(dtype).tolist()  # type: ignore[no-any-return]
    data, decode = content.data, partial(_DECODERS[kind], dtype)
    spans = zip(pairwise(edges_of(sizes).tolist()), nulls.tolist(), strict=True)
    return [None if null else decode(data[start:stop]) for (start, stop), null in spans]


_DECODERS: dict[str, Callable[[str, memoryview], Any]] = {
    "number": lambda dtype, data: np.frombuffer(data, dtype).item(),
    "numbers": lambda dtype, data: np.frombuffer(data, dtype).tolist(),
    "text": lambda _, data: str(data, "utf-8"),
    "bytes": lambda _, data: bytes(data),
    "other": lambda _, data: pickle.loads(data),
}


def _head_of(content: bytes) -> bytes:
    return content[-4 - int.from_bytes(content[-4:], "little") : -4]


def _encode(arrow: Any, url: str, table: Any) -> bytes:
    if table.nbytes + CELL_BYTES * table.num_rows * table.num_columns > MAX_UNPACKED_BYTES:
        raise too_large(url)
    cells = np.empty((table.num_rows, table.num_columns, 2), "<u4")
    parts, columns, place = [], [], 0
    for number, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        kind, dtype, pieces, sizes = _encode_column(arrow, column)
        cells[:, number, 0] = place + sizes.cumsum() - sizes
        cells[:, number, 1] = np.where(np.asarray(column.is_null()), _NULL, sizes) if column.null_count else sizes
        parts += pieces
        columns.append((name, kind, dtype))
        if (place := place + int(sizes.sum())) > MAX_UNPACKED_BYTES:
            raise too_large(url)
    head = json.dumps([table.num_rows, place, columns]).encode()
    return b"".join([*parts, cells.tobytes(), head, len(head).to_bytes(4, "little")])


def _encode_column(arrow: Any, column: Any) -> tuple[str, str, list[Any], Ints]:
    """The kind of its cells, their dtype, their bytes in pieces, and the size of each."""
    types, kind = arrow.types, column.type
    if dtype := number_type(arrow, kind):
        values = (column.fill_null(False if dtype == "bool" else 0) if column.null_count else column).to_numpy()
        return "number", dtype, [values.tobytes()], np.full(len(values), values.itemsize)
    is_text = types.is_string(kind) or types.is_large_string(kind)
    if is_text or types.is_binary(kind) or types.is_large_binary(kind):
        pieces, sizes = [], [np.zeros(0, np.int64)]
        for chunk in filter(len, column.cast(arrow.large_binary()).chunks):
            _, offsets, data = chunk.buffers()
            edges = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
            pieces.append(memoryview(data or b"")[edges[0] : edges[-1]])
            sizes.append(np.diff(edges))
        return "text" if is_text else "bytes", "", pieces, np.concatenate(sizes)
    if is_list(arrow, kind) and (dtype := number_type(arrow, kind.value_type)):
        flat = [chunk.flatten() for chunk in column.chunks]
        if not any(each.null_count for each in flat):
            import pyarrow.compute

            lengths = pyarrow.compute.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
            pieces = [each.to_numpy(zero_copy_only=False).tobytes() for each in flat]
            return "numbers", dtype, pieces, lengths * np.dtype(dtype).itemsize
    if getattr(kind, "unit", None) == "ns" and not types.is_time(kind):  # Python's own types stop at microseconds.
        objects = list(column.cast(arrow.timestamp("ns") if types.is_timestamp(kind) else kind).to_numpy())
    else:
        objects = column.to_pylist()
    pickles = [pickle.dumps(each) for each in objects]
    return "other", "", pickles, np.array([len(each) for each in pickles], np.int64)
