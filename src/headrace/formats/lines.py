"""Finds the lines of a text file that are not blank. The scan of a part of a file is a head and then a table:

    | lines | line breaks | bytes scanned | a hash of those bytes |      | start | size | line's number | ...

A line belongs to the part in which it starts, and its number counts from that part's start.
"""

import io
import json
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from headrace.errors import HeadraceError
from headrace.formats.common.decompression import unpacking
from headrace.formats.common.faults import MAX_UNPACKED_BYTES
from headrace.formats.common.files import File, Window
from headrace.formats.text import MAX_ASCII_LENGTH
from headrace.order import Ints

HEAD = struct.Struct("<qqqQ")
LINE = np.dtype([("start", "<i8"), ("size", "<u4"), ("number", "<u4")])
PART_BYTES = 1 << 26
"""A plain file is scanned in parts of this size, several at once. A compressed one is a single part."""

_STEP_BYTES, _STEP_PAST_THE_END = 1 << 22, 1 << 16
_BLANK = b" \t\f\v\xef\xbb\xbf"
_LF, _CR = b"\n\r"


class Head(NamedTuple):
    lines: int
    breaks: int
    size: int
    digest: int


def scan_part(file: File, codec: str | None, part: int, advance: Callable[[int], object] = int) -> bytes:
    """`advance` hears of the stored bytes that have been read."""

    def read(start: int, stop: int) -> bytes:
        advance(stop - start)
        return file.read(start, stop)

    start = part * PART_BYTES
    # The byte before a part tells whether a line starts there, and whether a line break is the second half of one.
    window = Window(read, max(start - 1, 0), file.size, _STEP_BYTES if codec else 0)
    with unpacking(file.url, codec, io.BufferedReader(window) if codec else window) as content:
        stop = MAX_UNPACKED_BYTES + 1 if codec else start + PART_BYTES
        finder = _Finder(file.url, start, stop, content.read(min(start, 1)))
        while (left := finder.wanted) and (piece := content.read(min(left, _STEP_BYTES))):
            finder.feed(piece)
            if codec and finder.place > MAX_UNPACKED_BYTES:
                raise HeadraceError(
                    f"{file.url} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes, the limit for reading in place. "
                    "Unpack it, split it, or write a dataset from it with `headrace optimize`."
                )
    return finder.finish()


class _Finder:
    def __init__(self, url: str, start: int, stop: int, before: bytes) -> None:
        self._url, self._start, self._stop, self.place = url, start, stop, start
        self._last = before[-1] if before else _LF
        self._line = start if self._last in (_LF, _CR) else -1
        """Where the line that is open starts. Below 0 if it is not this part's."""
        self._is_blank, self._breaks, self._hash = True, 0, xxhash.xxh3_64()
        self._number, self._found = 0, [np.zeros(0, LINE)]

    @property
    def wanted(self) -> int:
        """How many more bytes it can use."""
        if self.place < self._stop:
            return self._stop - self.place
        return _STEP_PAST_THE_END + self.place - self._stop if 0 <= self._line < self._stop else 0

    def feed(self, piece: bytes) -> None:
        if self.place < self._stop:
            self._hash.update(piece)
        if not self.place:
            _refuse_other_text(self._url, piece)
        codes = np.frombuffer(piece, np.uint8)
        ends = np.flatnonzero((codes == _LF) | (codes == _CR) if _CR in piece else codes == _LF)
        is_break = (codes[ends] == _CR) | (np.where(ends > 0, codes[ends - 1], self._last) != _CR)
        numbers = self._number + np.append(0, is_break.cumsum())
        starts, stops = np.append(0, ends + 1), np.append(ends, len(piece))
        is_filled = (stops > starts) & (codes[np.minimum(starts, len(piece) - 1)] == ord("{"))
        for row in np.flatnonzero(~is_filled & (stops > starts)).tolist():
            is_filled[row] = bool(piece[starts[row] : stops[row]].strip(_BLANK))
        is_filled[0] |= not self._is_blank
        starts, stops = starts + self.place, stops + self.place
        starts[0] = self._line
        is_own = (starts >= 0) & (starts < self._stop)
        if (too_long := is_own & (stops - starts > MAX_ASCII_LENGTH)).any():
            raise HeadraceError(
                f"The line at byte {starts[too_long][0]:,} of {self._url} is longer than {MAX_ASCII_LENGTH:,} bytes, "
                "which is the limit. Split it."
            )
        rows = np.flatnonzero((is_filled & is_own)[:-1])
        self._add(starts[rows], stops[rows], numbers[rows])
        self._line, self._is_blank, self._number = int(starts[-1]), not is_filled[-1], int(numbers[-1])
        self._breaks = self._number if self.place < self._stop else self._breaks
        self.place, self._last = self.place + len(piece), piece[-1]

    def finish(self) -> bytes:
        if 0 <= self._line < self._stop and not self._is_blank:
            self._add(*np.array([[self._line], [self.place], [self._number]]))
        lines, size = np.concatenate(self._found), min(self.place, self._stop) - self._start
        return HEAD.pack(len(lines), self._breaks, size, self._hash.intdigest()) + lines.tobytes()

    def _add(self, starts: Ints, stops: Ints, numbers: Ints) -> None:
        self._found.append(lines := np.empty(len(starts), LINE))
        lines["start"], lines["size"], lines["number"] = starts, stops - starts, numbers


def _refuse_other_text(url: str, start: bytes) -> None:
    if not (encoding := json.detect_encoding(start)).startswith("utf-8"):
        raise HeadraceError(
            f"{url} is in {encoding}, and only UTF-8 can be read in place. Save it as that, or write a dataset from it "
            "with `headrace optimize`."
        )
    if re.match(rb"[\s\xef\xbb\xbf]*(\[|\{[ \t]*[\r\n])", start):
        raise HeadraceError(
            f"{url} is not JSON Lines, which has one object on each line. For a JSON array, `jq -c '.[]'` makes that. "
            "Leave other files out with a pattern such as *.jsonl, or end it in #files to make each file a sample."
        )
