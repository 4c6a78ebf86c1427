"""Finds the random generators that the user's code holds, without running any of that code."""

import gc
import logging
import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

# A dataset may hold millions of samples. The search goes breadth first, so its transforms come long before these.
_MOST_ITEMS = 1000
_MOST_OBJECTS = 100_000
_PLAIN = frozenset([str, bytes, int, float, bool, type(None), np.ndarray, torch.Tensor])
_DEAD_ENDS = (np.generic, ModuleType, CodeType, FrameType, logging.Logger, random.SystemRandom)
_SEQUENCES = (list, tuple, deque, set, frozenset)
_TRAINERS = frozenset(["lightning", "lightning_fabric", "pytorch_lightning"])
_FRAMEWORKS = sys.stdlib_module_names | _TRAINERS | {"headrace", "numpy", "torch"}

Named = Iterator[tuple[Any, Any]]


def find_generators(owners: Sequence[Any]) -> list[tuple[str, Any]]:
    """Each generator but the global ones, with the names that lead to it. Those are the same in every process."""
    found = []
    seen = {id(each): each for each in _global_generators()}
    queue: deque[tuple[Any, str, str]] = deque([(owners, "", "")])
    while queue and len(seen) < _MOST_OBJECTS:
        value, path, home = queue.popleft()
        if _is_generator(value) and type(value) is not np.random.Generator:
            found.append((path, value))
            continue
        package = _module_of(value).partition(".")[0]
        home = home or ("" if package in _FRAMEWORKS else package)
        for name, part in _parts(value, home):
            if type(part) not in _PLAIN and id(part) not in seen and not _is_dead_end(type(part)):
                seen[id(part)] = part
                # Our own names stay out, so that a new release can't change a run's augmentations.
                is_named = type(name) is str and package != "headrace" and not name.startswith("_headrace")
                queue.append((part, f"{path}.{name}" if is_named else path, home))
    return [(path, each) for path, each in found if not isinstance(each, torch.Generator) or each.device.type == "cpu"]


def _global_generators() -> list[Any]:
    methods: list[Any] = [random.random, np.random.rand]
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return [torch.default_generator, bits, *(each.__self__ for each in methods)]


def _is_generator(value: Any) -> bool:
    kinds = np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random, torch.Generator
    return issubclass(type(value), kinds)


def _is_dead_end(kind: type) -> bool:
    """A Trainer or a loader leads to the whole program. Of our own objects, only datasets hold the user's code."""
    module = str(kind.__module__)
    if module.startswith("headrace."):
        return not module.startswith("headrace.datasets.") or module == "headrace.datasets.seeding"
    return issubclass(kind, _DEAD_ENDS) or module.partition(".")[0] in _TRAINERS


def _module_of(value: Any) -> str:
    return str((value if issubclass(type(value), type | FunctionType) else type(value)).__module__)


def _is_users(module: str, home: str) -> bool:
    """Whether code is searched in depth. `home` is the package of the transform or dataset that led here."""
    package = module.partition(".")[0]
    return package not in _FRAMEWORKS and (package == home or not _is_installed(package))


@cache
def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and ("site-packages" in file or "dist-packages" in file)


def _parts(value: Any, home: str) -> Named:
    kind = type(value)
    if kind is np.random.Generator:
        yield None, value.bit_generator
    elif kind is FunctionType:
        yield from _parts_of_function(value, home)
    elif issubclass(kind, type):
        for base in value.__mro__:
            is_users = _is_users(_module_of(base), home)
            yield from sorted(each for each in vars(base).items() if is_users or _is_generator(each[1]))
    else:
        with suppress(AttributeError, TypeError):
            yield from list(object.__getattribute__(value, "__dict__").items())
        yield None, kind
        if issubclass(kind, dict):
            yield from list(islice(dict.items(value), _MOST_ITEMS))
        elif issubclass(kind, _SEQUENCES):
            builtin: Any = next(each for each in _SEQUENCES if issubclass(kind, each))
            items = list(islice(builtin.__iter__(value), _MOST_ITEMS))
            yield from () if _PLAIN.issuperset(map(type, items)) else enumerate(items)
        else:  # Slots, a method's object, a partial's arguments, a closure's value.
            yield from enumerate(gc.get_referents(value)[:_MOST_ITEMS])


def _parts_of_function(function: FunctionType, home: str) -> Named:
    yield from enumerate([function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)])
    module = _module_of(function)
    if module.partition(".")[0] in _FRAMEWORKS:
        return
    names, is_users = dict.fromkeys(_names_in(function.__code__)), _is_users(module, home)
    spaces = [function.__globals__]
    for space in spaces:
        for name in filter(space.__contains__, names):
            value = space[name]
            if type(value) is ModuleType:
                if _is_users(value.__name__, home) and not any(each is vars(value) for each in spaces):
                    spaces.append(vars(value))
            elif is_users or not issubclass(type(value), type | FunctionType):
                yield name, value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)
