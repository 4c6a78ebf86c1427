"""Digests of functions and inputs that are the same in every process, so that a restart can tell what changed.

Pickles won't do: they differ with hash seeds and with which objects are shared, and they name most functions
without their code.
"""

import io
import os
import random
import stat
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from headrace.formats.common.tensors import from_tensor, is_tensor
from headrace.formats.reader import Reader
from headrace.prepare.inputs.code import code_of_modules, is_users_file, is_users_module, names_in, narrowed, used_by
from headrace.prepare.inputs.lookups import is_our_loader
from headrace.storage.store import Store

MAX_COMPARED_BYTES = 64_000_000

_MAX_DEPTH = 100
_MAX_PATH_LENGTH = 1024
_READ_BYTES = 1 << 18
_PLAIN = frozenset({type(None), bool, float, complex, range})
_LIVE = b"!"
_HOLDERS = (list, tuple, set, frozenset, dict, type, FunctionType, MethodType, partial, SimpleNamespace, Namespace)
# `from random import choice` brings in a method of such an object, and every process has another state.
_GENERATORS = (random.Random, np.random.RandomState)
_CHANGE_WITH_USE = ("_headrace_shared", "_headrace_latest")


class Fingerprint:
    """A running digest of values. The user's own functions and classes count by their code and by the values that
    they use. Those of installed libraries count by name.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        """About how much data the values hold."""
        self.datasets: set[str] = set()
        """The locations of the datasets that were met on the way."""
        self.open_files: dict[int, Any] = {}
        self._paths: list[str] = []
        self._hasher = xxhash.xxh3_128()
        self._seen: dict[int, tuple[Any, bytes]] = {}

    def add(self, value: Any) -> "Fingerprint":
        self._hasher.update(self._digest(value, 0))
        self._seen.clear()
        self._paths.clear()
        return self

    def of_input(self, number: int, item: Any, *, read_files: bool = True) -> tuple[int, int]:
        """Two digests: one in which the local files that the input names count by content, and one by their times.

        The digest of several inputs is the sum of theirs, so it doesn't depend on how they were cut into tasks.
        """
        value = self._digest(item, 0)
        self._seen.clear()
        if not self._paths:
            digest = xxhash.xxh3_128_intdigest(value, number)
            return digest, digest
        stamps = [(path, _stamp(path)) for path in self._paths]
        self._paths.clear()
        contents = b"".join(_content(path, stamp) for path, stamp in stamps if stamp and read_files)
        times = b"".join(b"%x,%x,%x;" % stamp for _, stamp in stamps if stamp)
        return xxhash.xxh3_128_intdigest(value + contents, number), xxhash.xxh3_128_intdigest(value + times, number)

    def hex(self) -> str:
        return self._hasher.hexdigest()

    def _digest(self, value: Any, depth: int) -> bytes:
        kind = type(value)
        if kind is int:
            return b"%x;" % value
        if kind in _PLAIN:
            return f"{value!r};".encode()
        if kind is str:
            # Deeper down, a str is far more likely to be data than a path, and each look-up takes time.
            if len(value) <= _MAX_PATH_LENGTH and ("." in value[-8:-1] or (depth <= 1 and "/" in value)):
                self._paths.append(value)
            return b"s" + self._data(value.encode("utf-8", "surrogatepass"))
        if kind is bytes:
            return b"b" + self._data(value)
        if isinstance(value, PurePath | os.DirEntry):
            self._paths.append(os.fspath(value))
            return b"p" + self._data(os.fsencode(value))
        if kind is memoryview:
            return b"m" + self._data(value if value.c_contiguous else value.tobytes())
        if id(value) not in self._seen:
            name = f"{kind.__module__}.{kind.__qualname__}".encode()
            self._seen[id(value)] = value, name  # What a cycle sees. Holding the value keeps its id from reuse.
            if depth < _MAX_DEPTH:
                self._seen[id(value)] = value, self._composite(value, name, depth)
        return self._seen[id(value)][1]

    def _composite(self, value: Any, name: bytes, depth: int) -> bytes:
        """The digest starts with `_LIVE` if the value is or holds a lock, a connection or the like."""
        if (members := self._parts(value, depth + 1)) is None:
            return _LIVE + name
        parts = [self._digest(part, depth + 1) for part in members]
        if isinstance(value, set | frozenset):
            parts.sort()
        if not any(part.startswith(_LIVE) for part in parts):
            return b"c" + xxhash.xxh3_128_digest(b"".join([name, *parts]))
        # A library's client is full of times, ids and credentials, none of which decide the samples.
        transparent = isinstance(value, _HOLDERS) or _is_users_class(type(value)) or name.startswith(b"headrace.")
        return _LIVE + xxhash.xxh3_128_digest(b"".join([name, *parts]) if transparent else name)

    def _data(self, data: bytes | memoryview) -> bytes:
        self.nbytes += len(data)
        return xxhash.xxh3_128_digest(data)

    def _parts(self, value: Any, depth: int) -> Iterable[Any] | None:
        if isinstance(value, list | tuple | set | frozenset):
            return value
        if type(value) is dict:
            return [part for pair in value.items() for part in pair]
        if isinstance(value, Store):
            return [value.url]  # Its options may hold credentials, which change without changing the data.
        # These change as they are used, so only what decides their samples counts.
        if isinstance(value, Reader):
            self.datasets.add(value.url)
            return value.segments
        if is_our_loader(value):
            return (
                value.dataset,
                value.collate_fn,
                value.batch_transform,
                value.seed,
                value.pad_last,
                value.batch_size or value.global_batch_size or 1,
            )
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return _array_parts(value)
        if is_tensor(value) and (dense := from_tensor(value)):
            return dense[1], dense[0]
        if isinstance(value, GeneratorType) and value.gi_frame:  # Only to find the datasets that it reads.
            frame = value.gi_frame
            self._digest([dict(frame.f_locals), [frame.f_globals.get(name) for name in names_in(frame.f_code)]], depth)
            return None
        if isinstance(value, ModuleType):
            return [value.__name__, *code_of_modules([value.__name__]).values()]
        if isinstance(value, io.IOBase) and value not in (sys.stdout, sys.stderr):
            self.open_files[id(value)] = value
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, type):
            return _class_parts(value)
        return _object_parts(value)


def digest_of_inputs(items: Iterable[Any], start: int = 0, *, quick: bool = False) -> int:
    fingerprint = Fingerprint()
    digests = (fingerprint.of_input(number, item, read_files=not quick) for number, item in enumerate(items, start))
    return sum(by_time if quick else by_content for by_content, by_time in digests)


def digest_of_file(path: str) -> bytes:
    stamp = _stamp(path)
    return _content.__wrapped__(path, stamp) if stamp else b""


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_size, found.st_mtime_ns, found.st_ctime_ns) if stat.S_ISREG(found.st_mode) else None


@lru_cache(maxsize=16)  # Many inputs may name one file.
def _content(path: str, stamp: tuple[int, int, int]) -> bytes:
    """By its bytes, so that a fresh copy is the same. A large file, which `fn` may only dip into, by its time."""
    hasher, left = xxhash.xxh3_128(), stamp[0]
    if left > MAX_COMPARED_BYTES:
        return b"%x,%x;" % stamp[:2]
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        while left > 0 and (block := file.read(min(left, _READ_BYTES))):
            hasher.update(block)
            left -= len(block)
    return hasher.digest()


def _array_parts(array: Any) -> Iterator[Any]:
    yield array.dtype.str, array.shape
    if isinstance(array, np.memmap):  # It may be larger than memory.
        yield array.filename
    elif array.flags.c_contiguous:
        yield array.reshape(-1).view(np.uint8).data if array.nbytes else None
    else:  # In pieces, since a copy may not fit.
        yield from (np.array(piece).tobytes() for piece in np.nditer(array, ["external_loop", "buffered"], order="C"))


def _function_parts(function: FunctionType) -> Iterator[Any]:
    own = is_users_file(function.__code__.co_filename)
    yield from used_by(function) if own else [(function.__module__, function.__qualname__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield narrowed(cell.cell_contents, names_in(function.__code__))


def _class_parts(kind: type) -> Iterator[Any]:
    yield kind.__qualname__
    if _is_users_class(kind):
        yield kind.__bases__
        for name, member in vars(kind).items():
            inner = member.func if isinstance(member, cached_property) else getattr(member, "fget", member)
            inner = getattr(inner, "__func__", inner)
            # Python, and its enums and abstract classes, keep their own affairs under such names.
            if isinstance(inner, FunctionType) or not (name[0] == name[-1] == "_" or name == "_abc_impl"):
                yield name, inner


def _is_users_class(kind: type) -> bool:
    return kind.__module__ == "__main__" or is_users_module(sys.modules.get(kind.__module__))


def _object_parts(value: Any) -> list[Any] | None:
    """What pickle would save, or None if it can't."""
    if value is os.environ or isinstance(value, _GENERATORS):  # The environment, too, is new on every run.
        return []
    try:
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced, getattr(value, "__wrapped__", None)]
        parts = [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
        if len(parts) > 2 and type(parts[2]) is dict:
            parts[2] = {name: each for name, each in parts[2].items() if not _is_incidental(type(value), name)}
        return [type(value), *parts]
    except Exception:
        return None


def _is_incidental(kind: type, name: object) -> bool:
    return name in _CHANGE_WITH_USE or isinstance(getattr(kind, str(name), None), cached_property)
