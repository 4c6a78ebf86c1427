"""JSON Lines: a line as a sample, and files that are read in place once a scan has found their lines."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from headrace.errors import HeadraceError, brief, brief_names, log
from headrace.formats.common.base import ForeignReader, distinct, edges_of, pieces_of
from headrace.formats.common.decompression import codec_of, unpack
from headrace.formats.common.faults import BadFileError
from headrace.formats.common.file_list import FileList, told
from headrace.formats.common.files import Derived, File, Files, Stored, survey_once
from headrace.formats.common.look_ahead import LookAhead, Spans
from headrace.formats.lines import HEAD, LINE, PART_BYTES, Head, scan_part
from headrace.formats.native.records import MAX_DEPTH, UnstorableSampleError, encode
from headrace.formats.reader import Columns, Segment
from headrace.formats.text import refuse_many_values
from headrace.order import Ints
from headrace.storage.blobs import Blob
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader
from headrace.storage.scans import Scans
from headrace.storage.store import FileInfo
from headrace.system.paged import Paged
from headrace.system.progress import progress_bar
from headrace.system.threads import in_parallel

_ONE_OBJECT_A_LINE = "JSON Lines has one object on each line. For a JSON array, `jq -c '.[]'` makes that."
_PARTS_AT_ONCE = 8
_LINES_TO_JUDGE_BY = 5000
_SECONDS_WORTH_ADVICE = 60


def parse_json(line: str) -> dict[str, Any]:
    refuse_many_values(line, ",:[{")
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


class JsonLinesReader(ForeignReader):
    def __init__(self, url: str, files: Sequence[File], scans: Scans) -> None:
        found = _scan(url, files, scans)
        heads = [[Head(*each) for each in parts] for _, parts in found]
        segments = [
            Segment(sum(h.lines for h in own), sum(h.size for h in own), file.name)
            for file, own in zip(files, heads, strict=True)
        ]
        super().__init__(url, Paged(segments), (head.lines for own in heads for head in own))
        sizes, codecs = np.array([each.nbytes for each in segments]), [codec for codec, _ in found]
        self._parts = _Parts(Files(files), codecs, sizes, edges_of(map(len, heads)), np.diff(self._edges), scans)
        self._breaks = edges_of(head.breaks for own in heads for head in own)
        self.unit_edges = distinct(self._edges) if any(codecs) else None
        self.wants_hints = not files[0].is_local or any(codecs)
        cache = files[0].cache
        # Hashes stand for the versions, since those are the same for a copy.
        hashed = (FileInfo(file.name, file.size, _digest(own)) for file, own in zip(files, heads, strict=True))
        self._listing = FileList.of(hashed, cache, scans)
        self._tables = RangeReader(len(self._edges) - 1, self._parts.open_table, cache)
        self._texts = RangeReader(len(files), self._parts.open_text, cache)
        self._look_ahead = LookAhead(self._tables, self._texts)

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        parts, numbers = self._locate(ids)
        lines = _lines_at(self._tables, parts, numbers, hints)
        sizes = lines["size"].astype(np.int64)
        content = self._texts.read(self._parts.files_of(parts), lines["start"].copy(), sizes, hints).data
        rows: list[Any] = []
        try:
            for start, stop in pairwise(edges_of(sizes.tolist()).tolist()):
                rows.append(parse_json(str(content[start:stop], "utf-8")))
        except (BadFileError, UnicodeDecodeError) as error:
            cause = error if isinstance(error, BadFileError) else "it is not valid UTF-8. Save the file as that."
            raise ValueError(f"{self.origin(int(ids[len(rows)]))}: {cause}") from None
        return rows if columns is None else [{name: row[name] for name in columns if name in row} for row in rows]

    def prepare(self, columns: Columns) -> None:
        """Lines need not have the same fields, so a column is looked for in the first thousands."""
        fields, start, stop = dict[str, None](), 0, min(len(self), _LINES_TO_JUDGE_BY)
        while (unknown := [name for name in columns or () if name not in fields]) and start < stop:
            with suppress(ValueError):
                fields |= dict.fromkeys(self.read(np.array([start]))[0])
            start += 1
        if unknown and fields:
            raise HeadraceError(
                f"None of the first {stop:,} lines of {self.url} has the field {brief(unknown[0])}. They have "
                f"{brief_names(fields)}. If it is only rare, leave columns= out, and pick fields in a transform."
            )

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        parts, firsts, counts = pieces_of(self._edges, starts, stops)
        self._look_ahead.expect(partial(_spans, self._parts.files_of(parts), parts, firsts, counts))

    def origin(self, stored_id: int) -> str:
        parts, numbers = self._locate(np.array([stored_id]))
        (file,), (part,) = self._parts.files_of(parts), parts
        before = self._breaks[part] - self._breaks[self._parts.edges[file]]
        within = int(_lines_at(self._tables, parts, numbers)["number"][0])
        return f"line {before + within + 1} of {self._parts.files[file].url}"

    def contents(self, segments: int | None = None) -> str:
        return f"{self._listing.digest(segments)}-{self._listing.version(0, segments)}"

    def changes_since(self, contents: str) -> str | None:
        (digest, _, version), cache, scans = contents.partition("-"), self._parts.files[0].cache, self._parts.scans
        if changes := self._listing.changes_since(digest, cache, scans):
            return changes
        edited = self._listing.rewritten_since(version, cache, scans)
        return told(edited, "changed") if edited else None


@dataclass(frozen=True)
class _Parts:
    """Those of all files, numbered in one series."""

    files: Files
    codecs: Sequence[str | None]
    sizes: Ints
    """Of each file, unpacked."""
    edges: Ints
    lines: Ints
    """In each part."""
    scans: Scans

    def files_of(self, parts: Ints) -> Ints:
        return self.edges.searchsorted(parts, "right") - 1

    def open_table(self, number: int) -> Blob:
        place = self.files_of(np.array([number])).item()
        file, part = self.files[place], number - self.edges.item(place)
        produce = partial(_table, file, self.codecs[place], part, self.scans)
        return Derived(file, _name(part), HEAD.size + LINE.itemsize * self.lines.item(number), produce)

    def open_text(self, number: int) -> Blob:
        file, codec, size = self.files[number], self.codecs[number], self.sizes.item(number)
        if codec is None:
            return Stored(file)
        return Derived(file, "unpacked", size, lambda: unpack(file.url, codec, file.read(), size))


def _scan(url: str, files: Sequence[File], scans: Scans) -> list[Any]:
    """Each file's codec, and the heads of its parts."""

    def head_of(file: File, codec: str | None, part: int) -> tuple[int, ...]:
        produce = partial(file.derive, _name(part), partial(_table, file, codec, part, scans, bar.update))
        return HEAD.unpack(scans.head(file.key(_name(part)), produce, HEAD.size))

    def look(file: File) -> tuple[str | None, list[tuple[int, ...]]]:
        # By content, not by name: browsers unpack files and leave them called .gz.
        codec = codec_of(file.read(0, min(file.size, 10)))
        parts = range(1 if codec else max(-(-file.size // PART_BYTES), 1))
        return codec, in_parallel(partial(head_of, file, codec), parts, 1 + _PARTS_AT_ONCE // len(files))

    began = time.monotonic()
    with progress_bar("headrace: finding lines", sum(file.size for file in files), "B") as bar:
        found = survey_once(files, f"lines for {scans.store and scans.store.url}", look)
    if (seconds := time.monotonic() - began) > _SECONDS_WORTH_ADVICE and scans.store is None:
        log.info(
            f"Finding the lines of {url} took {seconds:,.0f} s, and will again on each new node. To do it once, give "
            "scan_dir=, or write a dataset with `headrace convert`."
        )
    return found


def _name(part: int) -> str:
    return f"lines of part {part} of {PART_BYTES}"


def _table(file: File, codec: str | None, part: int, scans: Scans, advance: Callable[[int], object] = int) -> bytes:
    return scans.get(file.key(_name(part)), partial(scan_part, file, codec, part, advance), HEAD.size)


def _digest(heads: Sequence[Head]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii([head.digest for head in heads]).encode())


def _lines_at(tables: RangeReader[Any], parts: Ints, numbers: Ints, hints: ReadHints = NO_HINTS) -> Any:
    sizes = np.full(len(parts), LINE.itemsize)
    return tables.read(parts, HEAD.size + LINE.itemsize * numbers, sizes, hints).view(LINE).copy()


def _spans(files: Ints, parts: Ints, firsts: Ints, counts: Ints, tables: RangeReader[Any]) -> Spans:
    first, last = _lines_at(tables, np.tile(parts, 2), np.append(firsts, firsts + counts - 1)).reshape(2, -1)
    return files, first["start"], last["start"] + last["size"] - first["start"]
