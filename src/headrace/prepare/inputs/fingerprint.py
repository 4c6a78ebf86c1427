"""Digests of functions and inputs that are the same in every process, so that a restart can tell what changed.

Pickles won't do: they differ with hash seeds and with which objects are shared, and they name most functions
without their code.
"""

import os
import random
import site
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path, PurePath
from sys import modules
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from headrace.formats.common.tensors import from_tensor, is_tensor
from headrace.formats.reader import Reader
from headrace.storage.store import Store

_MAX_DEPTH = 40
_MAX_PATH_LENGTH = 1024
_SAMPLED_BYTES = 4096
_PLAIN = frozenset({type(None), bool, float, complex, range})
_LIVE = b"!"
_HOLDERS = (list, tuple, set, frozenset, dict, type, FunctionType, MethodType, partial, SimpleNamespace, Namespace)
# `from random import choice` brings in a method of such an object, and every process has another state.
_GENERATORS = (random.Random, np.random.RandomState)
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    )
)


class Fingerprint:
    """A running digest of values. The user's own functions and classes count by their code and by the values that
    they use. Those of installed libraries count by name.

    With `files`, a path to a local file also counts by the file's size and its first and last bytes. Times are
    left out, because copying or downloading the same files again changes them.
    """

    def __init__(self, *, files: bool = False) -> None:
        self.nbytes = 0
        """About how much data the values hold."""
        self.datasets: set[str] = set()
        """The locations of the datasets that were met on the way."""
        self._files = files
        self._hasher = xxhash.xxh3_128()
        self._seen: dict[int, tuple[Any, bytes]] = {}

    def add(self, value: Any) -> "Fingerprint":
        self._hasher.update(self._digest(value, 0))
        self._seen.clear()
        return self

    def of_input(self, number: int, item: Any) -> int:
        """The digest of several inputs is the sum of these, so it doesn't depend on how they were cut into tasks."""
        digest = xxhash.xxh3_128_intdigest(self._digest(item, 0), number)
        self._seen.clear()
        return digest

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
            file = self._file(value) if depth <= 1 and ("/" in value or "." in value) else b""
            return b"s" + self._data(value.encode("utf-8", "surrogatepass")) + file
        if kind is bytes:
            return b"b" + self._data(value)
        if isinstance(value, PurePath):
            return b"p" + self._data(os.fsencode(value)) + self._file(str(value))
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

    def _file(self, path: str) -> bytes:
        if self._files and len(path) <= _MAX_PATH_LENGTH and os.path.isfile(path) and os.path.getsize(path):
            with suppress(OSError), open(path, "rb") as file:
                start, size = file.read(_SAMPLED_BYTES), file.seek(0, os.SEEK_END)
                file.seek(max(size - _SAMPLED_BYTES, 0))
                return b"%x;" % size + xxhash.xxh3_128_digest(start + file.read(_SAMPLED_BYTES))
        return b""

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
        if hasattr(type(value), "_visit_count"):
            return value.dataset, value.collate_fn, value.seed, value.pad_last, value._visit_size()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return _array_parts(value)
        if is_tensor(value) and (dense := from_tensor(value)):
            return dense[1], dense[0]
        if isinstance(value, GeneratorType) and value.gi_frame:  # Only to find the datasets that it reads.
            frame = value.gi_frame
            self._digest([dict(frame.f_locals), [frame.f_globals.get(name) for name in _names_in(frame.f_code)]], depth)
            return None
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, type):
            return _class_parts(value)
        return _object_parts(value)


def digest_of_inputs(items: Iterable[Any], start: int = 0) -> int:
    fingerprint = Fingerprint(files=True)
    return sum(fingerprint.of_input(number, item) for number, item in enumerate(items, start))


def _array_parts(array: Any) -> Iterator[Any]:
    yield array.dtype.str, array.shape
    if isinstance(array, np.memmap):  # It may be larger than memory.
        yield array.filename
    else:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data if array.nbytes else None


def _function_parts(function: FunctionType) -> Iterator[Any]:
    if _is_users(function.__code__.co_filename):
        yield function.__code__
        yield [function.__defaults__, function.__kwdefaults__]
        used = sorted(_names_in(function.__code__) & function.__globals__.keys())
        yield {name: function.__globals__[name] for name in used}
    else:
        yield function.__module__, function.__qualname__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _class_parts(kind: type) -> Iterator[Any]:
    yield kind.__qualname__
    if _is_users_class(kind):
        yield kind.__bases__
        for name, member in vars(kind).items():
            if isinstance(member, FunctionType) or not name.startswith("_"):
                yield name, getattr(member, "__func__", getattr(member, "fget", member))


def _is_users_class(kind: type) -> bool:
    return kind.__module__ == "__main__" or _is_users(getattr(modules.get(kind.__module__), "__file__", None))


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
    return name == "_headrace_shared" or isinstance(getattr(kind, str(name), None), cached_property)


@lru_cache(maxsize=1024)
def _is_users(filename: str | None) -> bool:
    return filename is not None and not filename.startswith((*_LIBRARIES, "<frozen"))
