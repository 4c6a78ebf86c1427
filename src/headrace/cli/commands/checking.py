"""Reads all of a dataset's files, and goes on after a bad one."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.cli.commands.reading import format_of
from headrace.cli.display.previews import leaves
from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import ForeignReader, edges_of
from headrace.formats.common.images import is_image
from headrace.formats.native.chunk import Chunk
from headrace.formats.native.index import INDEX_NAME
from headrace.formats.native.reader import NativeReader
from headrace.formats.opening import open_reader
from headrace.formats.reader import Reader, ReadOptions, Segment
from headrace.formats.recognising import JSON_INDEX, Folder, kind_of
from headrace.storage.cache.cache import open_cache
from headrace.storage.listing import Place, matching, visible
from headrace.storage.locations import open_store
from headrace.storage.store import DamagedFileError, FileInfo, MissingFileError
from headrace.system.progress import progress_bar
from headrace.system.threads import in_parallel

_BYTES_AT_ONCE = 8_000_000
_MOST_SAMPLES_AT_ONCE = 1024
_READS_AHEAD = 8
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


def _decode_all(opened: Reader, found: Findings, advance: Callable[[int], Any]) -> None:
    """Other tools' formats have one segment for each file."""
    found.format = format_name = format_of(opened)
    reader = opened.whole() if isinstance(opened, ForeignReader) else opened
    edges = edges_of(segment.count for segment in reader.segments).tolist()
    for segment, start, stop in zip(opened.segments, edges[:-1], edges[1:], strict=True):
        name = _file_name(format_name, segment)
        step = min(max(_BYTES_AT_ONCE * (stop - start) // max(segment.nbytes, 1), 1), _MOST_SAMPLES_AT_ONCE)
        with found.blaming(name):
            for first in range(start, stop, step):
                last = min(first + step, stop)
                if reader.wants_hints and last < len(reader):
                    reader.expect(np.array([last]), np.array([min(last + _READS_AHEAD * step, len(reader))]))
                _decode(reader, first, last, name, start)
        advance(segment.nbytes)


def _decode(reader: Reader, first: int, stop: int, name: str, file_start: int) -> None:
    try:
        for sample in reader.read(np.arange(first, stop)):
            for _, value in leaves(sample):
                if is_image(value):
                    value.load()
    except HeadraceError:
        raise
    except Exception as error:
        if stop - first == 1:
            how = f"its sample {first - file_start:,} can't be decoded: {brief(error)}"
            raise DamagedFileError(f"{name} in {reader.url} is damaged: {how}. Restore it from a copy.") from error
        for each in range(first, stop):
            _decode(reader, each, each + 1, name, file_start)


def _file_name(format_name: str, segment: Segment) -> str:
    """A segment's digest is its file's name. Two formats add the size or the dtype."""
    return segment.digest.rpartition(" ")[0] if format_name in ("Parquet", "flat arrays") else segment.digest


def _check_one_by_one(location: str, options: ReadOptions, found: Findings) -> None:
    """If the location is a set of files that can each be opened alone, check those."""
    place = Place.parse(location)
    pattern = place.as_pattern()
    try:
        store = open_store(pattern[0] if pattern else place.location, options.storage_options)
        listed = {info.name: info for info in (matching(store, pattern[1]) if pattern else visible(store.list()))}
    except HeadraceError:
        return
    if any(name.endswith((JSON_INDEX, INDEX_NAME)) for name in listed):
        return
    files: list[FileInfo] = [
        info
        for name, info in sorted(listed.items())
        if kind_of(name) in ("Parquet", "WebDataset", "token")
        and not (name[-4:] == ".idx" and f"{name[:-4]}.bin" in listed)
    ]
    cache = open_cache(options.cache_dir, options.max_cache_size)
    folder = Folder(store=store, cache=cache, url=store.url, allow_pickle=options.allow_pickle, dtype=place.dtype)
    found.files = len(files)
    with progress_bar("verify", sum(info.size for info in files), "B") as bar:
        for info in files:
            with found.blaming(info.name):
                _decode_all(folder.open_files([info]), found, lambda _: None)
            bar.update(info.size)
