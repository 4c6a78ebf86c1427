"""Rows of Parquet files."""

import datetime
import decimal
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.readers.streams import open_bytes
from headrace.prepare.stages.work import BadFileError

_BATCH_BYTES = 1_000_000
_MAX_BATCH_ROWS = 1024
_NEEDS_CONVERSION = re.compile(r"date|time|duration|decimal|extension")


def require_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise HeadraceError("Reading Parquet needs pyarrow: pip install pyarrow") from None
    return pyarrow


def parquet_batches(file: Path | RemoteFile, column: str | None) -> Iterator[list[dict[str, Any]]]:
    """With `column`, no other is read."""
    arrow = require_pyarrow()
    with open_bytes(file) as stream:
        try:
            table = arrow.parquet.ParquetFile(stream)
            schema = table.schema_arrow
            if column is not None and column not in schema.names:
                raise BadFileError(f"it has no column {brief(column)}. Give --text-field one of {brief(schema.names)}.")
            for group in range(table.num_row_groups):
                described = table.metadata.row_group(group)
                rows = _BATCH_BYTES * described.num_rows // max(described.total_byte_size, 1)
                size = min(max(rows, 1), _MAX_BATCH_ROWS)
                for batch in table.iter_batches(size, [group], column and [column], use_threads=False):
                    columns = [_values(arrow, each) for each in batch.columns]
                    yield [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]
        except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise BadFileError(
                f"it can't be read as Parquet: {brief(str(error))}. Check that it is complete."
            ) from None


def _values(arrow: Any, column: Any) -> list[Any]:
    if getattr(column.type, "unit", None) == "ns":  # Python's own types stop at microseconds.
        return [text and text.replace(" ", "T") for text in column.cast(arrow.string()).to_pylist()]
    values: list[Any] = column.to_pylist()
    return [storable(each) for each in values] if _NEEDS_CONVERSION.search(str(column.type)) else values


def storable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: storable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(storable, value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return str(value) if isinstance(value, decimal.Decimal | uuid.UUID) else value
