"""Columns and the tables of views, as `.npy` files in the cache's folder. Each ends with its checksum.

They are mapped for as long as a job runs, so they can't lie in the cache's data file, whose space is used again.
"""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np
import xxhash

from headrace.storage.cache.cache import Cache
from headrace.storage.cache.space import is_private
from headrace.system.tables import Array, Table, digest_of

_SHARE_OF_THE_LIMIT = 0.25
_SMALLEST_SHARED_BYTES = 1 << 20
_DIGEST_BYTES = 16


def shared(cache: Cache | None, values: Array) -> Table:
    """A copy of the array, which is the same file for all ranks if it is large."""
    if cache is None or values.nbytes < _SMALLEST_SHARED_BYTES or values.dtype.hasobject:
        return Table(values.copy())
    table = derived(cache, name_of(values), lambda: values)
    return Table(values.copy()) if table.values is values else table


def name_of(values: Array) -> str:
    """The key under which `shared` keeps it."""
    return f"{values.dtype.str} {values.shape} {digest_of(values)}"


def mapped_or_shared(cache: Cache | None, values: Array) -> Table:
    """As `shared`, but a whole column that is mapped from the cache needs no second file."""
    mapping = values.base
    while mapping is not None and not isinstance(mapping, np.memmap):
        mapping = getattr(mapping, "base", None)
    is_whole = mapping is not None and (mapping.shape, mapping.dtype) == (values.shape, values.dtype)
    if is_whole and cache and Path(str(mapping.filename)).parent == Path(cache.space.root, "tables"):  # type: ignore[union-attr]
        return Table(values, str(mapping.filename))  # type: ignore[union-attr]
    return shared(cache, values)


def derived(cache: Cache | None, key: str, produce: Callable[[], Array]) -> Table:
    """The array that `key` names. One process of the node produces it, and the others wait."""
    if cache is None:
        return Table(produce())
    path = _path(cache, key)
    with claim(cache, key) as is_claimed:
        if table := found(cache, key):
            return table
        values = np.ascontiguousarray(produce())
        if is_claimed and values.size and not values.dtype.hasobject:
            with suppress(OSError):
                if _make_room(cache, values.nbytes):
                    _write(path, values)
                    return Table.mapped(str(path))
    return Table(values)


def claim(cache: Cache, key: str) -> AbstractContextManager[bool]:
    """Wait until no other process of the node is working on this key."""
    with suppress(OSError), cache.space.exclusive():
        _path(cache, key).parent.mkdir(0o700, exist_ok=True)
    return cache.space.claim(_path(cache, key).stem, math.inf)


def forget(cache: Cache, key: str) -> None:
    with suppress(OSError):
        _path(cache, key).unlink()


def found(cache: Cache | None, key: str) -> Table | None:
    if cache is None or not is_private(cache.space.root):
        return None
    path = _path(cache, key)
    with suppress(OSError, ValueError):
        content = np.memmap(path, mode="r")
        if digest_of(content[:-_DIGEST_BYTES]).encode() == content[-_DIGEST_BYTES:].tobytes():
            os.utime(path)
            return Table.mapped(str(path))
    return None


def table_files(cache: Cache) -> dict[Path, int]:
    """Each with its size, the one that was used last first."""
    files = {}
    for path in Path(cache.space.root, "tables").glob(f"{'[0-9a-f]' * 32}.*"):
        with suppress(FileNotFoundError):
            files[path] = path.stat()
    return {path: files[path].st_size for path in sorted(files, key=lambda path: -files[path].st_mtime_ns)}


def _path(cache: Cache, key: str) -> Path:
    return Path(cache.space.root, "tables", f"{xxhash.xxh3_128_hexdigest(key.encode(errors='surrogatepass'))}.npy")


def _make_room(cache: Cache, size: int) -> bool:
    """A job that has mapped a file can go on reading it after it is deleted."""
    room = _SHARE_OF_THE_LIMIT * cache.space.limit - size
    if room < 0:
        return False
    for path, taken in table_files(cache).items():
        room -= taken
        if room < 0:
            path.unlink(missing_ok=True)
    return True


def _write(path: Path, values: Array) -> None:
    part = path.with_suffix(".part")
    try:
        with open(part, "wb") as file:
            np.save(file, values)
            file.flush()
            file.write(digest_of(np.memmap(part, mode="r")).encode())
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)
