"""Rows of CSV and TSV files."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from headrace.errors import brief
from headrace.prepare.readers.streams import MAX_LINE_LENGTH
from headrace.prepare.stages.work import BadFileError

COLUMN_TYPES = ("int", "float")

_DELIMITERS = ",;\t|"
_NUMBERS = {
    "int": re.compile(r"[+-]?[0-9]{1,100}"),
    "float": re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"),
}
_TITLE_ADVICE = "The first line must name the columns, with no title above it."


def table_rows(
    lines: Iterator[str], delimiter: str | None, types: Mapping[str, str], *, tabs: bool
) -> Iterator[tuple[int, dict[str, Any] | BadFileError]]:
    """Each row with the line on which it starts. `tabs` says that the file's name promises them."""
    above = 0
    for first in lines:
        if stated := re.fullmatch(r'"?sep=(.)"?[,;]*\s*', first):  # Excel's way to name the delimiter.
            delimiter = delimiter or stated[1]
        elif first.strip(f'{_DELIMITERS} "\n'):
            break
        above += 1
    else:
        return
    delimiter = delimiter or _delimiter_of(first, tabs=tabs)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    # Spaces are part of a cell, unless the header shows that the file has one after each delimiter.
    spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    reader = _rows(chain([first], lines), delimiter, above, spaced=spaced)
    line, cells = next(reader)
    header = _header(line, cells, types)
    for line, cells in reader:
        if any(cell.strip() for cell in cells):
            try:
                yield line, _row(header, cells, delimiter, types)
            except BadFileError as error:
                yield line, error


def _rows(lines: Iterator[str], delimiter: str, above: int, *, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    if delimiter == "\t":
        yield from _tabbed_rows(lines, above)
        return
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True), above + 1
    try:
        for cells in reader:
            yield start, cells
            start = above + reader.line_num + 1
    except csv.Error as error:
        raise BadFileError(
            f"the row that starts on line {start} has a stray or unclosed quote ({error}). Inside quotes, write a "
            'quote as "".'
        ) from None


def _tabbed_rows(lines: Iterator[str], above: int) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets quote cells as in CSV, but most TSV has no quoting, and a text may well start with a quote."""
    number = above + 1
    for line in lines:
        taken = [line]
        try:
            cells = next(csv.reader(chain([line], _noting(lines, taken)), delimiter="\t", strict=True))
        except csv.Error:
            yield from enumerate((each.removesuffix("\n").split("\t") for each in taken), number)
        else:
            yield number, cells
        number += len(taken)


def _noting(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _delimiter_of(header: str, *, tabs: bool) -> str:
    unquoted = re.sub(r'"[^"]*"', "", header)
    present = [each for each in _DELIMITERS if each in unquoted]
    if "\t" in present or not present:
        return "\t" if present or tabs else ","
    counts = sorted(map(unquoted.count, present))
    if len(counts) > 1 and counts[-1] == counts[-2]:
        raise BadFileError(f"its header could be split at any of {brief(present)}. Choose one with --delimiter.")
    return max(present, key=unquoted.count)


def _header(line: int, cells: list[str], types: Mapping[str, str]) -> list[str]:
    """Columns without a name are allowed as long as they are empty."""
    names = [cell.strip() for cell in cells]
    if len(names) > 1 and not names[0]:
        names[0] = "" if "index" in names else "index"  # pandas and R write their row labels so.
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadFileError(f"line {line} names two columns {brief(repeated[0])}. {_TITLE_ADVICE}")
    if unknown := [name for name in types if name not in names]:
        raise BadFileError(f"it has no column {brief(unknown[0])} for --column-type. Line {line} has {brief(names)}.")
    return names


def _row(header: list[str], cells: list[str], delimiter: str, types: Mapping[str, str]) -> dict[str, Any]:
    named = len(header) - next(place for place, name in enumerate([*reversed(header), "end"]) if name)
    if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
        raise BadFileError(
            f"it has {len(cells)} cells, but the header has {named}: {brief(header[:named])}. {_TITLE_ADVICE} "
            f"A cell that holds {brief(delimiter)} needs quotes."
        )
    row: dict[str, Any] = dict(zip(header, cells, strict=False))
    if "" in row:
        if any(cell.strip() for name, cell in zip(header, cells, strict=False) if not name):
            raise BadFileError(f"it has a value in a column without a name: {brief(header)}. {_TITLE_ADVICE}")
        del row[""]
    for name, kind in types.items():
        row[name] = _number(name, row[name].strip(), kind)
    return row


def _number(column: str, text: str, kind: str) -> int | float | None:
    if not text:
        return None
    if not _NUMBERS[kind].fullmatch(text) or not math.isfinite(float(text)):
        example = "-1234" if kind == "int" else "-1234.5"
        raise BadFileError(f"{brief(text)} in column {brief(column)} is no {kind}. Write numbers as in {example}.")
    return int(text) if kind == "int" else float(text)
