"""Millions of files' names, sizes and versions, in one array that a node's processes share.

| count | digest of the names and sizes | where each entry starts, and the end | each size | "name\\0version" each |
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import xxhash
import zstandard

from headrace.errors import HeadraceError, brief
from headrace.order import Ints
from headrace.storage.cache import tables
from headrace.storage.cache.cache import Cache
from headrace.storage.listing import folder_times
from headrace.storage.scans import Scans
from headrace.storage.store import FileInfo, Store
from headrace.system.progress import progress_bar
from headrace.system.tables import Table, digest_of

MAX_FILES = 100_000_000

_HEAD_BYTES = 16
_SECONDS_WORTH_KEEPING = 1
_JOB_BEGAN = "HEADRACE_JOB_BEGAN"
_imported_at = time.time()


class FileList(Sequence[FileInfo]):
    """In the order of the names."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __reduce__(self) -> tuple[Any, ...]:
        return FileList, (self.table,)

    @staticmethod
    def of(files: Iterable[FileInfo], cache: Cache, scans: Scans) -> "FileList":
        """Its names, sizes and versions are kept too, so that a later resume can say which files have changed."""
        entries = []
        with progress_bar("headrace: listing", None, "file") as bar:
            for file in islice(files, MAX_FILES + 1):
                entries.append(os.fsencode(f"{file.name}\0{file.version}\0{file.size}"))
                bar.update()
        if len(entries) > MAX_FILES:
            raise HeadraceError(f"That names over {MAX_FILES:,} files, the limit. Give parts to `headrace optimize`.")
        entries.sort()
        outline = b"\0".join(b"%s\0%s" % tuple(entry.split(b"\0")[::2]) for entry in entries)
        sizes = np.fromiter((int(entry.rpartition(b"\0")[2]) for entry in entries), "<i8", len(entries))
        for place, entry in enumerate(entries):
            entries[place] = entry.rpartition(b"\0")[0]
        edges = np.cumsum([0, *map(len, entries)], dtype="<i8")
        head = len(entries).to_bytes(8, "little") + xxhash.xxh3_64_digest(outline)
        values = np.frombuffer(b"".join([head, edges.data, sizes.data, *entries]), np.uint8)
        made = FileList(tables.shared(cache, values))
        _keep(f"outline {made.digest()}", outline, cache, scans)
        del values, outline
        _keep(f"versions {made.version()}", b"\0".join(entries), cache, scans)
        return made

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        place = range(len(self))[index]
        entry = os.fsdecode(bytes(self._text[self._edges[place] : self._edges[place + 1]]))
        name, _, version = entry.partition("\0")
        return FileInfo(name, self.sizes.item(place), version)

    @cached_property
    def sizes(self) -> Ints:
        return self.table.values[_HEAD_BYTES + self._edges.nbytes :][: self._edges.nbytes - 8].view("<i8")

    @cached_property
    def _edges(self) -> Ints:
        return self.table.values[_HEAD_BYTES:][: 8 * self.table.values[:8].view("<i8").item() + 8].view("<i8")

    @cached_property
    def _text(self) -> memoryview:
        return self.table.values[_HEAD_BYTES + self._edges.nbytes + self.sizes.nbytes :].data

    def digest(self, count: int | None = None) -> str:
        """Of the names and sizes of all files, or of the first so many. It is the same for a copy of the files."""
        if count is None or count >= len(self):
            return self.table.values[8:_HEAD_BYTES].tobytes().hex()
        return xxhash.xxh3_64_hexdigest(os.fsencode("\0".join(f"{file.name}\0{file.size}" for file in self[:count])))

    def version(self, start: int = 0, stop: int | None = None) -> str:
        """It changes whenever one of these files does."""
        stop = len(self) if stop is None else stop
        text = self._text[self._edges[start] : self._edges[stop]]
        return xxhash.xxh3_64_hexdigest(text) + digest_of(self.sizes[start:stop])

    def changes_since(self, digest: str, cache: Cache, scans: Scans) -> str | None:
        """Which files differ from those of the list that had this digest, if that was kept."""
        if (then := _kept(f"outline {digest}", cache, scans)) is None:
            return None
        now = {file.name: str(file.size) for file in self}
        changes = {
            "added": now.keys() - then.keys(),
            "removed": then.keys() - now.keys(),
            "changed": {name for name, size in now.items() if then.get(name, size) != size},
        }
        return ", and ".join(told(names, verb) for verb, names in changes.items() if names) or None

    def rewritten_since(self, version: str, cache: Cache, scans: Scans) -> set[str] | None:
        """The files that had another version in the list that had this one, if that was kept."""
        if (then := _kept(f"versions {version}", cache, scans)) is None:
            return None
        return {file.name for file in self if then.get(file.name, file.version) != file.version}


def _keep(key: str, names_and_facts: bytes, cache: Cache, scans: Scans) -> None:
    packed = zstandard.compress(names_and_facts, 1)
    tables.derived(cache, key, lambda: np.frombuffer(packed, np.uint8))
    scans.get(key, lambda: packed)


def _kept(key: str, cache: Cache, scans: Scans) -> dict[str, str] | None:
    table = tables.found(cache, key)
    if (packed := table.values.tobytes() if table else scans.find(key)) is None:
        return None
    parts = os.fsdecode(zstandard.decompress(packed)).split("\0")
    return dict(zip(parts[::2], parts[1::2], strict=False))


def told(names: set[str], verb: str) -> str:
    return f"{brief(min(names))} " + (f"and {len(names) - 1:,} more were {verb}" if len(names) > 1 else f"was {verb}")


class KeptListing:
    """A listing that took long is made once on a node.

    On a local disk it holds until a folder's time changes. Nothing as quick can be asked of a bucket or a mount, so
    there it holds only while one job starts.
    """

    def __init__(self, store: Store, pattern: str | None, cache: Cache) -> None:
        self._store, self._pattern, self._cache = store, pattern or "**/*", cache
        self._key = f"listing {store.url} {getattr(store, 'commit', '')} {store.account} {pattern}"

    def find(self) -> FileList | None:
        return self._opened(tables.found(self._cache, self._key))

    def get(self, list_files: Callable[[], Iterator[FileInfo]], scans: Scans) -> FileList:
        with tables.claim(self._cache, f"making {self._key}"):
            if (kept := self.find()) is not None:
                return kept
            began, root = time.time(), self._store.fast_path("")
            folders = root and folder_times(root, self._pattern)
            files = FileList.of(list_files(), self._cache, scans)
            self.forget()
            if time.time() - began > _SECONDS_WORTH_KEEPING:
                note = {"table": tables.name_of(files.table.values), "times": [began, time.time()], "folders": folders}
                tables.derived(self._cache, self._key, lambda: np.frombuffer(json.dumps(note).encode(), np.uint8))
                _job_began()
            return files

    def forget(self) -> None:
        tables.forget(self._cache, self._key)

    def _opened(self, table: Table | None) -> FileList | None:
        if table is None:
            return None
        note = json.loads(table.values.tobytes())
        (began, ended), folders, is_valid = note["times"], note["folders"], False
        if folders is None:
            is_valid = _job_began() < ended and time.time() - ended < 60 + 5 * (ended - began)
        else:
            with suppress(OSError):
                # A folder that changed just before the listing may have changed again within its clock's tick.
                is_valid = all(os.stat(path).st_mtime == at < began - 2 for path, at in folders.items())
        files = tables.found(self._cache, note["table"]) if is_valid else None
        return None if files is None else FileList(files)


def _job_began() -> float:
    """Ranks that this process launches inherit it."""
    return float(os.environ.setdefault(_JOB_BEGAN, str(_imported_at)))
