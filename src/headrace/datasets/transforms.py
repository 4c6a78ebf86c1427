"""The forms that a transform may take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinMethodType, MethodType
from typing import Any

from headrace.datasets.sample_info import rng_state
from headrace.datasets.seeding import Generators, is_watched
from headrace.errors import HeadraceError, brief


class _Nothing(ABC):
    @abstractmethod
    def __init__(self) -> None: ...


Function = Callable[[Any], Any]
# LightningCLI takes the first type that fits. In saving, a function fits anything, so it must follow a mapping. In
# parsing, a mapping fits a class with its init_args, so it must follow a function. The first mapping only saves.
_Saved = Callable[[Any], _Nothing]
_ByField = Mapping[str, Sequence[Function] | Function]
Transform = Mapping[str, Sequence[_Saved] | _Saved] | Sequence[Function] | Function | _ByField


def as_functions(name: str, transform: Transform | None) -> tuple[Function, ...]:
    """A transform in any form, as functions to apply in turn."""
    steps = list(_steps(name, transform, ()))
    functions = []
    watches: dict[int, _DrawWatch] = {}
    for keys, function in steps:
        uses = [number for number, (fields, other) in enumerate(steps) if fields and _is_same(function, other)]
        if keys and len({steps[number][0] for number in uses}) > 1:
            function = _Watched(keys, function, watches.setdefault(uses[0], _DrawWatch(function)))
        for key in reversed(keys):
            function = _OnField(key, function)
        functions.append(function)
    return tuple(functions)


def apply(transforms: Sequence[Function], sample: Any) -> Any:
    for function in transforms:
        sample = function(sample)
    return sample


def _steps(name: str, transform: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Function]]:
    """Each callable, with the keys that lead to its field."""
    if callable(transform):
        yield keys, transform
    elif isinstance(transform, Mapping):
        for key, each in transform.items():
            yield from _steps(name, each, (*keys, key))
    elif isinstance(transform, list | tuple):
        for each in transform:
            yield from _steps(name, each, keys)
    elif transform is not None:
        raise HeadraceError(
            f"{name} must be a callable, a list of them or {{field: callable}}, not {brief(transform)}."
        )


def _is_same(first: Function, second: Function) -> bool:
    return first is second or (isinstance(first, MethodType | BuiltinMethodType) and first == second)


class _OnField:
    def __init__(self, key: str, function: Function) -> None:
        self._key, self._function = key, function

    def __call__(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping) or self._key not in sample:
            has = f"the fields {brief(list(sample))}" if isinstance(sample, Mapping) else "no fields"
            raise HeadraceError(f"There is a transform for the field {brief(self._key)}, but the sample has {has}.")
        return {**sample, self._key: self._function(sample[self._key])}


class _DrawWatch:
    """Stops a callable that draws random numbers for two fields: the user may have meant one draw for both."""

    def __init__(self, function: Function) -> None:
        self._function, self._generators = function, Generators(function)
        self._drew_for: dict[str, None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function,)

    def call(self, field: str, value: Any) -> Any:
        before = self._generators.states(), rng_state()
        value = self._function(value)
        if before != (self._generators.states(), rng_state()):
            self._drew_for[field] = None
        if len(self._drew_for) > 1:
            raise HeadraceError(
                f"{brief(self._function)} draws random numbers, and is the transform of both "
                f"{' and '.join(self._drew_for)}, so each would get another draw. For the same draw, as for an image "
                "and its mask, give one transform of the whole sample. For independent draws, give each field an "
                "object of its own, such as functools.partial(transform)."
            )
        return value


class _Watched:
    """One field's use of a shared callable."""

    def __init__(self, keys: tuple[str, ...], function: Function, watch: _DrawWatch) -> None:
        self._keys, self._function, self._watch, self._calls = keys, function, watch, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._keys, self._function, self._watch)

    def __call__(self, value: Any) -> Any:
        calls = self._calls
        if is_watched(calls):
            value = self._watch.call(".".join(map(brief, self._keys)), value)
        else:
            value = self._function(value)
        self._calls = calls + 1
        return value
