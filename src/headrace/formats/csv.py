"""Rows of CSV and TSV files."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from headrace.errors import brief
from headrace.formats.common.faults import BadFileError
from headrace.formats.text import MAX_VALUES, refuse_many_values

COLUMN_TYPES = ("int", "float")
MAX_ROW_LENGTH = 64_000_000

_MAX_ROW_LINES = 1_000_000
_DELIMITERS = ",;\t|"
_NUMBERS = {
    "int": re.compile(r"[+-]?[0-9]{1,100}"),
    "float": re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|(?P<word>nan|inf|infinity))", re.I),
}
_HEADER_ADVICE = "The first line must name the columns, with no title above it. If none does, give --column-names."
_QUOTING_ADVICE = "Add --quoting csv if quotes enclose cells, or --quoting none if they are part of the text."

CsvRow = tuple[int, list[str]]
"""The line on which it starts, and its cells."""


@dataclass(frozen=True, kw_only=True)
class CsvOptions:
    delimiter: str | None = None
    quoting: str | None = None
    """Either "csv" or "none". By default commas are quoted as in CSV, and a file with tabs shows which it is."""
    names: Sequence[str] | None = None
    """For a file with no header."""
    types: Mapping[str, str] = field(default_factory=dict)


def table_rows(lines: Iterator[str], options: CsvOptions, *, tabs: bool) -> Iterator[tuple[int, Any]]:
    """Each row's first line, and its dict or a `BadFileError`. `tabs` says that the file's name promises them."""
    delimiter, start = options.delimiter, 1
    for first in lines:
        if stated := re.fullmatch(r'"?sep=(.)"?[,;]*\s*', first):  # Excel's way to name the delimiter.
            delimiter = delimiter or stated[1]
        elif first.strip(f'{_DELIMITERS} "\r\n'):
            break
        start += 1
    else:
        return
    top = [first, *islice(lines, 1)]
    delimiter = delimiter or _delimiter_of(top, tabs=tabs)
    # Spaces are part of a cell, unless the header shows that the file has one after each delimiter.
    spaced = not options.names and delimiter != "\t" and 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    taken: list[str] = []
    lines = _noting(chain(top, lines), taken, delimiter)
    if options.quoting is None and delimiter == "\t":
        rows = _tabbed_rows(lines, taken, start)
    else:
        quoting: Any = csv.QUOTE_NONE if options.quoting == "none" else csv.QUOTE_MINIMAL
        rows = _rows(
            csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True), taken, start
        )
    header = _header(*((start, list(options.names)) if options.names else next(rows)), options.types)
    for line, cells in rows:
        if any(map(str.strip, cells)):
            try:
                yield line, _row(header, cells, delimiter, options.types)
            except BadFileError as error:
                yield line, error


def _noting(lines: Iterable[str], taken: list[str], delimiter: str) -> Iterator[str]:
    """Adds each line to `taken`, which the caller clears at the end of a row. Refuses a row past the limits."""
    length = 0
    for line in lines:
        length = length + len(line) if taken else len(line)
        taken.append(line)
        if length > MAX_VALUES or len(taken) > _MAX_ROW_LINES:
            refuse_many_values(line, delimiter)
            if length > MAX_ROW_LENGTH or len(taken) > _MAX_ROW_LINES:
                limits = f"{MAX_ROW_LENGTH:,} characters or {_MAX_ROW_LINES:,} lines"
                raise BadFileError(f"a row is longer than {limits}, which is the limit. {_QUOTING_ADVICE}")
        yield line


def _rows(reader: Any, taken: list[str], number: int) -> Iterator[CsvRow]:
    try:
        for cells in reader:
            yield number, cells
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise BadFileError(
            f"the row that starts on line {number} has a stray or unclosed quote ({error}). Inside quotes, write a "
            'quote as "". If quotes are part of the text, add --quoting none.'
        ) from None


def _tabbed_rows(lines: Iterator[str], taken: list[str], number: int) -> Iterator[CsvRow]:
    """Spreadsheets quote cells as in CSV, but most TSV has no quoting, and a text may well start with a quote.

    A file is read in the one way that fits all of it.
    """
    width, quoted_on, unquoted = 0, 0, False
    for line in lines:
        quoted = None
        if not unquoted and (line.startswith('"') or '\t"' in line):
            with suppress(csv.Error):
                quoted = next(csv.reader(chain([line], lines), delimiter="\t", strict=True))
            unquoted = quoted is None or len(quoted) != (width or len(quoted))
        plain = [each.rstrip("\r\n").split("\t") for each in taken]
        if unquoted and quoted_on:
            raise BadFileError(
                f"line {quoted_on} has a cell in quotes, and line {number} a lone one. {_QUOTING_ADVICE}"
            )
        if quoted is None or unquoted:
            yield from enumerate(plain, number)
        elif len(plain) > 1 and all(len(cells) == width or cells == [""] for cells in plain):
            raise BadFileError(f"lines {number} to {number + len(plain) - 1} may be one row or many. {_QUOTING_ADVICE}")
        else:
            yield number, quoted
            quoted_on = number
        width, number = width or len(quoted or plain[0]), number + len(taken)
        taken.clear()


def _delimiter_of(top: list[str], *, tabs: bool) -> str:
    """The one that the first line has. Of several, the only one that the second line has as often."""
    header, *below = (re.sub(r'"[^"]*"', "", line) for line in top)
    present = [each for each in _DELIMITERS if each in header]
    if "\t" in present or not present:
        return "\t" if present or tabs else ","
    fitting = [each for each in present if len(present) == 1 or header.count(each) == "".join(below).count(each)]
    if len(fitting) != 1:
        raise BadFileError(f"its header could be split at any of {brief(present)}. Choose one with --delimiter.")
    return fitting[0]


def _header(line: int, cells: list[str], types: Mapping[str, str]) -> list[str]:
    """Columns without a name are allowed as long as they are empty."""
    names = [cell.strip() for cell in cells]
    if len(names) > 1 and not names[0]:
        names[0] = "" if "index" in names else "index"  # pandas and R write their row labels so.
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadFileError(f"line {line} names two columns {brief(repeated[0])}. {_HEADER_ADVICE}")
    if unknown := [name for name in types if name not in names]:
        raise BadFileError(f"it has no column {brief(unknown[0])} for --column-type. Line {line} has {brief(names)}.")
    return names


def _row(header: list[str], cells: list[str], delimiter: str, types: Mapping[str, str]) -> dict[str, Any]:
    named = len(header)
    while named and not header[named - 1]:
        named -= 1
    if len(cells) < named or any(map(str.strip, cells[len(header) :])):
        raise BadFileError(
            f"it has {len(cells)} cells, but the header has {named}: {brief(header[:named])}. {_HEADER_ADVICE} "
            f"A cell that holds {brief(delimiter)} needs quotes."
        )
    row: dict[str, Any] = dict(zip(header, cells, strict=False))
    if "" in row:
        if any(cell.strip() for name, cell in zip(header, cells, strict=False) if not name):
            raise BadFileError(f"it has a value in a column without a name: {brief(header)}. {_HEADER_ADVICE}")
        del row[""]
    for name, kind in types.items():
        row[name] = _number(name, row[name].strip(), kind)
    return row


def _number(column: str, text: str, kind: str) -> int | float | None:
    if not text:
        return None if kind == "int" else math.nan
    found = _NUMBERS[kind].fullmatch(text)
    if not found or not (found.groupdict().get("word") or math.isfinite(float(text))):
        example = "-1234" if kind == "int" else "-1234.5"
        raise BadFileError(f"{brief(text)} in column {brief(column)} is no {kind}. Write numbers as in {example}.")
    return int(text) if kind == "int" else float(text)
