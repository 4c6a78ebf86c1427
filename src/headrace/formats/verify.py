"""Reads all of a dataset's files, and goes on after a bad one."""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import ForeignReader, edges_of
from headrace.formats.common.faults import damaged
from headrace.formats.common.images import is_image
from headrace.formats.finding import INDEXED_KINDS, Listing
from headrace.formats.loose import LooseReader
from headrace.formats.native.chunk import Chunk
from headrace.formats.native.index import INDEX_NAME
from headrace.formats.native.reader import NativeReader
from headrace.formats.opening import open_reader
from headrace.formats.reader import Reader, ReadOptions, Segment
from headrace.formats.recognising import JSON_INDEX, Folder
from headrace.formats.scan import Scan, UndecodableSampleError
from headrace.storage.listing import ParsedLocation
from headrace.storage.locations import open_store
from headrace.storage.store import DamagedFileError, MissingFileError
from headrace.system.progress import progress_bar
from headrace.system.threads import in_parallel

_BYTES_AT_ONCE = 8_000_000
_FORMAT_NAMES = {
    "Native": "headrace",
    "Mds": "MDS",
    "Flat": "flat arrays",
    "Loose": "loose files",
    "JsonLines": "JSON Lines",
}
_BLAMES_A_FILE = re.compile(r" is (damaged|truncated|a Git LFS pointer)\b|can no longer be read")


@dataclass
class Findings:
    announce: Callable[[str], None]
    format: str | None = None
    files: int = 0
    bad: dict[str, str] = field(default_factory=dict)
    """Each bad file's name, and what is wrong with it."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """A store that can't be reached says nothing about its files, so such an error ends the check."""
        try:
            yield
        except HeadraceError as error:
            if not _blames_a_file(error):
                raise
            with self._lock:
                self.bad[name] = str(error)
                self.announce(str(error))


def check_dataset(location: str, options: ReadOptions, found: Findings) -> None:
    try:
        reader = open_reader(location, options)
    except HeadraceError as error:
        # Without an index, opening reads a part of every file, and stops at the first bad one.
        if _blames_a_file(error):
            _check_one_by_one(location, options, found)
        if not found.bad:
            raise
        return
    if isinstance(reader, NativeReader):
        _check_chunks(reader, found)
        return
    if isinstance(reader, LooseReader):
        _check_loose(reader, found)
        return
    found.files = len(reader.segments)
    with progress_bar("verify", sum(segment.nbytes for segment in reader.segments), "B") as bar:
        _decode_all(reader, found, bar.update)


def _blames_a_file(error: HeadraceError) -> bool:
    unreadable = isinstance(error.__cause__, PermissionError | IsADirectoryError)
    return (
        unreadable or isinstance(error, DamagedFileError | MissingFileError) or bool(_BLAMES_A_FILE.search(str(error)))
    )


def _check_chunks(reader: NativeReader, found: Findings) -> None:
    store, table = reader.store, reader.index.chunks
    found.format, found.files = format_of(reader), len(table)

    def check(number: int) -> None:
        info = table[number]
        with found.blaming(info.name):
            chunk = Chunk(store, info)
            step = max(_BYTES_AT_ONCE // chunk.frame_bytes, 1)
            for first in range(0, chunk.frames, step):
                chunk.load(first, min(first + step, chunk.frames))
            if (stored := store.stat(info.name)) and stored.size != info.file_bytes:
                raise chunk.damaged(f"it has {stored.size:,} bytes, where the index says {info.file_bytes:,}")
        bar.update(info.file_bytes)

    with progress_bar("verify", int(table.rows["file_bytes"].sum()), "B") as bar:
        in_parallel(check, range(len(table)))


def _check_loose(reader: LooseReader, found: Findings) -> None:
    found.format, found.files, scan = format_of(reader), len(reader), Scan(reader)

    def check(number: int) -> None:
        with found.blaming((file := reader.files[number]).name):
            try:
                deque(scan.batches((number, number + 1), _load_images), 0)
            except UndecodableSampleError as error:
                raise damaged(f"{brief(file.name)} in {reader.url}", f"it can't be decoded: {error.args[2]}") from error
        bar.update(file.size)

    with progress_bar("verify", reader.segments[0].nbytes, "B") as bar:
        for start, stop in scan.spans():
            if reader.wants_hints:
                reader.expect(np.array([start]), np.array([stop]))
            in_parallel(check, range(start, stop))


def _decode_all(opened: Reader, found: Findings, advance: Callable[[int], Any]) -> None:
    """Other tools' formats have one segment for each file."""
    found.format, scan = format_of(opened), Scan(opened.whole() if isinstance(opened, ForeignReader) else opened)
    edges = edges_of(segment.count for segment in scan.reader.segments).tolist()
    for segment, span in zip(opened.segments, pairwise(edges), strict=True):
        name = _file_name(found.format, segment)
        with found.blaming(name):
            try:
                deque(scan.batches(span, _load_images, prefetch=True), 0)
            except UndecodableSampleError as error:
                url, number, cause = error.args
                raise damaged(
                    f"{name} in {url}", f"its sample {number - span[0]:,} can't be decoded: {cause}"
                ) from error
        advance(segment.nbytes)


def _load_images(value: Any) -> None:
    if is_image(value):
        value.load()
    elif isinstance(value, dict | list | tuple):
        deque(map(_load_images, value.values() if isinstance(value, dict) else value), 0)


def format_of(reader: Reader) -> str:
    name = type(reader).__name__.removesuffix("Reader")
    return _FORMAT_NAMES.get(name, name)


def _file_name(format_name: str, segment: Segment) -> str:
    """A segment's digest is its file's name. Two formats add the size or the dtype."""
    return segment.digest.rpartition(" ")[0] if format_name in ("Parquet", "flat arrays") else segment.digest


def _check_one_by_one(location: str, options: ReadOptions, found: Findings) -> None:
    """If the location is a set of files that can each be opened alone, check those."""
    place = ParsedLocation.parse(location)
    try:
        listing = Listing.of(
            *place.as_pattern(options.storage_options) or (open_store(place.location, options.storage_options), None)
        )
        by_kind, names = listing.by_kind(), {file.name for file in listing.files}
    except HeadraceError:
        return
    if any(name.endswith((JSON_INDEX, INDEX_NAME)) for name in names):
        return
    files = [file for kind in (*INDEXED_KINDS, "jsonl") for file in by_kind.get(kind, ())]
    files = [file for file in files if not (file.name.endswith(".idx") and f"{file.name[:-4]}.bin" in names)]
    folder, found.files = Folder.of(listing.store, options, place.dtype), len(files)
    with progress_bar("verify", sum(file.size for file in files), "B") as bar:
        for file in files:
            with found.blaming(file.name):
                _decode_all(folder.open_files(Listing(listing.store, [file], file.name)), found, lambda _: None)
            bar.update(file.size)
