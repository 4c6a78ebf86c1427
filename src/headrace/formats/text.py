"""A text file as lines, or whole. It may be compressed."""

import io
import json
from collections.abc import Iterator
from typing import IO

from headrace.formats.common.decompression import codec_of, unpacking
from headrace.formats.common.faults import BadFileError
from headrace.formats.common.files import File, Window

MAX_ASCII_LENGTH = 256_000_000
"""Of a line, or a text read whole. Python may take four bytes for each character of any other text, so that has a
quarter of the limit."""
MAX_VALUES = 10_000_000

_STEP = 1 << 20
_REMOTE_BUFFER_BYTES = 8_000_000


def lines_of(file: File, encoding: str | None, *, keep_ends: bool = False, whole: bool = False) -> Iterator[str]:
    """Each ends in "\\n", or with `keep_ends` as in the file. With `whole`, the file is one line."""
    window = Window(file.read, 0, file.size, _STEP if file.is_local else _REMOTE_BUFFER_BYTES)
    packed = io.BufferedReader(window)
    # By content, not by name: browsers unpack files and leave them called .gz.
    with unpacking(file.url, codec_of(packed.peek(10)), packed) as content:
        found = json.detect_encoding(content.peek(4))
        encoding = found if encoding is None or found in ("utf-8-sig", "utf-16", "utf-32") else encoding
        text, count = io.TextIOWrapper(content, encoding, newline="" if keep_ends else None), 0
        read = text.read if whole else text.readline
        try:
            while line := read(_STEP):
                count += 1
                yield line if len(line) < _STEP else _with_rest(line, text, None if whole else count)
        except UnicodeDecodeError as error:
            place = "it" if whole else f"line {count + 1 + error.object.count(10, 0, error.start)}"
            raise BadFileError(
                f"{place} is not valid {encoding}. Name the file's encoding, as in --encoding cp1252. If it is an "
                "Excel workbook or a zip archive, save it as CSV or unpack it."
            ) from None
        except UnicodeError as error:
            raise BadFileError(f"it is not valid {encoding} ({error}). Name its --encoding.") from None


def refuse_many_values(line: str, marks: str) -> None:
    """Each of these characters may start a value, which takes some 60 bytes once it is parsed."""
    if len(line) > MAX_VALUES and sum(map(line.count, marks)) > MAX_VALUES:
        raise BadFileError(f"it has a row of more than {MAX_VALUES:,} values, which is the limit. Split it.")


def _with_rest(start: str, text: IO[str], line: int | None) -> str:
    pieces, length, limit = [start], len(start), MAX_ASCII_LENGTH
    while True:
        limit = limit if pieces[-1].isascii() else MAX_ASCII_LENGTH // 4
        if length > limit:
            what, advice = (f"line {line}", "") if line else ("it", ", or add --by-line")
            raise BadFileError(f"{what} is longer than {limit:,} characters, which is the limit. Split it{advice}.")
        if len(pieces[-1]) < _STEP or (line and pieces[-1][-1] in "\r\n"):
            return "".join(pieces)
        pieces.append(text.readline(_STEP) if line else text.read(_STEP))
        length += len(pieces[-1])
