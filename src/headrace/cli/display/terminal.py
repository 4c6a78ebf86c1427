"""What the commands print. Nothing that comes from data can move the cursor, or reorder what is shown."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

# Persian, Indic scripts and emoji are spelt with these. They are invisible, but reorder nothing.
_JOINERS = "\u200c\u200d"


def plain(text: str) -> str:
    """One line, with control and formatting characters spelt out, as in `\\x1b` and `\\u202e`."""
    if text.isprintable():
        return text
    return "".join(each if _is_harmless(each) else ascii(each)[1:-1] for each in text)


def _is_harmless(letter: str) -> bool:
    return letter.isprintable() or letter in _JOINERS or unicodedata.category(letter) == "Zs"


def size_text(size: float) -> str:
    units = ["bytes", "kB", "MB", "GB", "TB", "PB"]
    while size >= 999.5 and len(units) > 1:
        size, units = size / 1000, units[1:]
    return f"{size:.3g} {units[0]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_table(rows: Sequence[Sequence[str]], *, indent: str = "", numeric: bool = False) -> None:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    align = str.rjust if numeric else str.ljust
    for row in cells:
        print(indent + "  ".join(map(align, row, widths)).rstrip())


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))
