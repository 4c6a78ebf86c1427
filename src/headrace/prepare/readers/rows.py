"""Files of rows or text, as `optimize`'s inputs and function.

Many files are an input each. A few are read here and handed out in pieces, so that one large file still keeps all
workers busy and can be restarted in the middle. The samples are the same either way.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.errors import brief
from headrace.formats.native.records import MAX_DEPTH, UnstorableSampleError, encode
from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.readers.finding import Found
from headrace.prepare.readers.parquet import parquet_batches, require_pyarrow
from headrace.prepare.readers.streams import MAX_LINE_LENGTH, lines_of
from headrace.prepare.readers.tables import table_rows
from headrace.prepare.readers.tokenizing import Tokenizer
from headrace.prepare.stages.samples import LeftOut
from headrace.prepare.stages.work import BadFileError

_MANY_FILES = 64
_PIECE_ROWS = 1024
_PIECE_LENGTH = 250_000
_ONE_OBJECT_A_LINE = "JSON Lines has one object on each line. For a JSON array, `jq -c '.[]'` makes that."

Row = tuple[int | None, Any]
"""A line's or row's number, or None for the file as a whole. Then a sample, a line of JSON or a `BadFileError`."""


@dataclass(frozen=True, repr=False)
class _Piece:
    url: str
    format: str
    rows: Sequence[Row]

    def __repr__(self) -> str:
        return _place(self.url, self.format, self.rows[0][0])


@dataclass(frozen=True, kw_only=True)
class RowReader:
    encoding: str
    delimiter: str | None
    column_types: Mapping[str, str]
    by_line: bool
    """Whether a text file gives a sample for each line, and not one in all."""
    tokenizer: Tokenizer | None

    def inputs(self, files: Sequence[Found]) -> Iterable[Any]:
        if any(each.format == "parquet" for each in files):
            require_pyarrow()
        if len(files) >= _MANY_FILES:
            return [(each.file, str(each.file), each.format) for each in files]
        return (piece for each in files for piece in self._pieces(each.file, str(each.file), each.format))

    def __call__(self, item: _Piece | tuple[Path, str, str]) -> Iterator[Any]:
        for piece in [item] if isinstance(item, _Piece) else self._pieces(*item):
            for number, row in piece.rows:
                try:
                    if isinstance(row, BadFileError):
                        raise row
                    sample = _parse_json(row) if isinstance(row, str) else row
                    yield self.tokenizer(sample) if self.tokenizer else sample
                except BadFileError as error:
                    yield LeftOut(_place(piece.url, piece.format, number), str(error))

    def _pieces(self, file: Path | RemoteFile, url: str, kind: str) -> Iterator[_Piece]:
        rows: list[Row] = []
        length = 0
        try:
            for number, row in self._rows(file, url, kind):
                rows.append((number, row))
                length += _length(row)
                if len(rows) == _PIECE_ROWS or length >= _PIECE_LENGTH:
                    yield _Piece(url, kind, rows)
                    rows, length = [], 0
        except BadFileError as error:
            rows.append((None, error))
        if rows:
            yield _Piece(url, kind, rows)

    def _rows(self, file: Path | RemoteFile, url: str, kind: str) -> Iterator[Row]:
        if kind == "parquet":
            batches = parquet_batches(file, self.tokenizer.field if self.tokenizer else None)
            return enumerate((row for batch in batches for row in batch), 1)
        lines = lines_of(file, self.encoding)
        if kind == "csv":
            return table_rows(lines, self.delimiter, self.column_types, tabs=".tsv" in url.lower()[-10:])
        if kind == "text" and not self.by_line:
            text = _whole(lines)
            return iter([(None, {"text": text})] if text.strip() else [])
        filled = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace() and line)
        if kind == "text":
            return ((number, {"text": line.removesuffix("\n")}) for number, line in filled)
        return filled


def _whole(lines: Iterator[str]) -> str:
    kept, length = [], 0
    for line in lines:
        kept.append(line)
        if (length := length + len(line)) > MAX_LINE_LENGTH:
            raise BadFileError(f"it has more than {MAX_LINE_LENGTH:,} characters. Split it, or add --by-line.")
    return "".join(kept)


def _length(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_length, value.values()))
    return len(value) if isinstance(value, str | bytes | list) else 1


def _parse_json(line: str) -> dict[str, Any]:
    try:
        # Files that were joined end to end have a byte order mark at each seam.
        row = json.loads(line.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise BadFileError(f"it is not JSON: {error.msg} at column {error.pos + 1}. {_ONE_OBJECT_A_LINE}") from None
    except RecursionError:
        raise BadFileError(f"it is nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except ValueError:
        raise BadFileError("it holds an integer of thousands of digits. Put that in quotes.") from None
    if not isinstance(row, dict):
        raise BadFileError(f"it holds {brief(row)}, which is no object. {_ONE_OBJECT_A_LINE}")
    if line.count("{") + line.count("[") > MAX_DEPTH:  # Only here is the line's number still known.
        try:
            encode(row)
        except UnstorableSampleError as error:
            raise BadFileError(str(error)) from None
    return row


def _place(url: str, kind: str, number: int | None) -> str:
    return brief(url) if number is None else f"{brief(url)}, {'row' if kind == 'parquet' else 'line'} {number}"
