"""What a Parquet file's footer says.

pyarrow has the details of each column chunk too, but if a footer is damaged, asking for them can abort the process.
So those are read from the footer itself, which is in Thrift's compact encoding.
"""

import io
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.formats.common.faults import MAX_INDEX_BYTES, checked_count, damaged, parsing
from headrace.formats.common.files import File, survey_once
from headrace.formats.parquet.arrow import require_pyarrow, schema_text, through_pyarrow
from headrace.formats.parquet.types import leaves
from headrace.system.progress import progress_bar

MAGIC = b"PAR1"

_TAIL_BYTES = 1 << 16
_CHUNK = np.dtype([(name, "<i8") for name in ("start", "stored_bytes", "decoded_bytes", "values", "nulls")])
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
# The numbers of Thrift's fields, from the outermost struct inwards.
_ROW_GROUPS, _COLUMNS, _DETAILS = 4, 1, 3
_TYPE, _VALUES, _UNPACKED, _PACKED, _DATA_AT, _DICTIONARY_AT, _STATISTICS, _SIZES = 1, 5, 6, 7, 9, 11, 12, 16
_NULLS, _TEXT_BYTES = 3, 1
_BYTES_BY_TYPE = (1, 4, 8, 8, 4, 8, 8, 16)


class Summary(NamedTuple):
    """What is needed of a file before any row is read. Each list has an entry for each row group."""

    rows: list[int]
    unpacked_bytes: list[int]
    schema: str
    range_index: dict[str, list[int]]
    """pandas keeps a named index of evenly spaced numbers only in its notes: its start and step."""
    may_need_masks: bool
    digest: str


def summarize_all(files: Sequence[File]) -> list[Summary]:
    def look(file: File) -> Summary:
        bar.update()
        return summarize(file)

    with progress_bar("headrace: reading Parquet footers", len(files), "file") as bar:
        found = survey_once(files, "parquet summary", look)
    return [Summary(rows, sizes, sys.intern(schema), *rest) for rows, sizes, schema, *rest in found]


def summarize(file: File) -> Summary:
    tail = file.read(max(file.size - _TAIL_BYTES, 0))
    footer = _footer(file, tail)
    with through_pyarrow(file.url) as arrow:
        source = open_parquet(arrow, io.BytesIO(MAGIC + footer))
        schema, notes = source.schema_arrow, source.schema_arrow.metadata or {}
        groups = [source.metadata.row_group(number) for number in range(source.num_row_groups)]
        rows, sizes = ([checked_count(getattr(each, n)) for each in groups] for n in ("num_rows", "total_byte_size"))
        maskable = [needs for field in schema for _, needs in leaves(field.type)]
        # Thrift is slow in Python, so a large footer is left until it is known which columns are wanted.
        doubt = (
            any(maskable) and rows and (len(footer) > _TAIL_BYTES or _chunks(file, footer)["nulls"][:, maskable].any())
        )
        kept = schema.with_metadata({key: notes[key] for key in notes if key == b"huggingface"})
    digest = xxhash.xxh3_64_hexdigest(tail)
    return Summary(rows, sizes, schema_text(kept), _index(notes, sum(rows)), bool(doubt), digest)


def open_parquet(arrow: Any, source: Any, **options: Any) -> Any:
    # Spark's INT96 timestamps are microseconds, and as nanoseconds they would wrap round after the year 2262.
    return arrow.parquet.ParquetFile(
        source, coerce_int96_timestamp_unit="us", page_checksum_verification=True, pre_buffer=False, **options
    )


@lru_cache(maxsize=32)
def parsed_footer(file: File) -> Any:
    return require_pyarrow().parquet.read_metadata(io.BytesIO(MAGIC + _footer(file)))


@lru_cache(maxsize=32)
def column_chunks(file: File) -> NDArray[Any]:
    """As [row group, column]. An empty or missing list counts as one null value. Unknown nulls are -1."""
    content = file.derive("column chunks", lambda: _chunks(file, _footer(file)).tobytes())
    metadata = parsed_footer(file)
    return np.frombuffer(content, _CHUNK).reshape(metadata.num_row_groups, metadata.num_columns)


def _footer(file: File, tail: bytes | None = None) -> bytes:
    def read() -> bytes:
        end = file.read(max(file.size - _TAIL_BYTES, 0)) if tail is None else tail
        if end.endswith(b"PARE"):
            raise HeadraceError(f"{file.url} is encrypted, which headrace can't read. Write it without encryption.")
        size = int.from_bytes(end[-8:-4], "little") + 8
        if not end.endswith(MAGIC) or size > min(file.size - len(MAGIC), MAX_INDEX_BYTES):
            raise damaged(file.url, "it is truncated, or does not end as a Parquet file does")
        return end[-size:] if size <= len(end) else file.read(file.size - size, file.size - len(end)) + end

    return read() if file.is_local else file.derive("footer", read)


def _index(notes: dict[bytes, bytes], rows: int) -> dict[str, list[int]]:
    with suppress(LookupError, RecursionError, TypeError, ValueError):
        [index] = json.loads(notes[b"pandas"])["index_columns"]
        if index["name"] is not None and len(range(index["start"], index["stop"], index["step"])) == rows:
            return {str(index["name"]): [index["start"], index["step"]]}
    return {}


def _chunks(file: File, footer: bytes) -> NDArray[Any]:
    def facts(chunk: dict[int, Any]) -> tuple[int, ...]:
        values, start = checked_count(chunk[_VALUES]), chunk.get(_DICTIONARY_AT) or chunk[_DATA_AT]
        # A dictionary or a run of repeats decodes to far more than its pages hold.
        decoded = values * _BYTES_BY_TYPE[chunk[_TYPE]] + chunk.get(_SIZES, {}).get(_TEXT_BYTES, 0)
        nulls = chunk.get(_STATISTICS, {}).get(_NULLS, -1)
        return start, chunk[_PACKED], max(decoded, chunk[_UNPACKED]), values, nulls

    with parsing(file.url, "its footer"):
        groups = _thrift(footer, 0, _STRUCT)[0][_ROW_GROUPS]
        table = [[facts(each[_DETAILS]) for each in group[_COLUMNS]] for group in groups]
        return np.array(table, _CHUNK)


def _thrift(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    """A value, and the place after it. A struct is a dict by the numbers of its fields. Texts are passed over."""
    if kind == _STRUCT:
        fields, number = {}, 0
        while head := data[at]:
            step, at = (head >> 4, at + 1) if head >> 4 else _thrift(data, at + 1, _I16)
            number = number + step if head >> 4 else step
            if head & 15 > _FALSE:
                fields[number], at = _thrift(data, at, head & 15)
        return fields, at + 1
    if _I16 <= kind <= _I64:
        number, at = _unsigned(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind in (_LIST, _SET):
        head, items = data[at], []
        count, at = _unsigned(data, at + 1) if head >> 4 == 15 else (head >> 4, at + 1)
        for _ in range(min(count, len(data))):
            item, at = _thrift(data, at, head & 15)
            items.append(item)
        return items, at
    if kind == _BINARY:
        return None, sum(_unsigned(data, at))
    return None, at + {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[kind]


def _unsigned(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] > 127 and shift < 70:
        number, shift, at = number | (data[at] & 127) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1
