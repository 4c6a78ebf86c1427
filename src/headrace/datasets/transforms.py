"""The forms that a transform may take, and the seeding that makes random ones repeatable."""

import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from headrace.errors import HeadraceError, brief
from headrace.order.integers import Words, hash_each

Function = Callable[[Any], Any]
Transform = Function | Sequence[Function] | Mapping[str, Function | Sequence[Function]]
Seeds = Sequence[int]
"""One seed each for torch, NumPy and `random`."""


def as_functions(name: str, transform: Transform | None) -> tuple[Function, ...]:
    """A transform in any form, as functions to apply in turn."""
    if transform is None:
        return ()
    if callable(transform):
        return (transform,)
    if isinstance(transform, Mapping):
        return tuple(
            _OnField(key, function) for key, each in transform.items() for function in as_functions(name, each)
        )
    if isinstance(transform, list | tuple):
        return tuple(function for each in transform for function in as_functions(name, each))
    raise HeadraceError(f"{name} must be a callable, a list of them or {{field: callable}}, not {brief(transform)}.")


def apply(transforms: Sequence[Function], sample: Any) -> Any:
    for function in transforms:
        sample = function(sample)
    return sample


class _OnField:
    def __init__(self, key: str, function: Function) -> None:
        self._key, self._function = key, function

    def __call__(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping) or self._key not in sample:
            has = f"the fields {brief(list(sample))}" if isinstance(sample, Mapping) else "no fields"
            raise HeadraceError(f"There is a transform for the field {brief(self._key)}, but the sample has {has}.")
        return {**sample, self._key: self._function(sample[self._key])}


def seeds_from(keys: Words) -> list[Seeds]:
    """Different seeds for the three generators: NumPy and torch would draw the same numbers from the same one."""
    seeds: list[Seeds] = (hash_each(keys[:, None], np.arange(3)) >> np.uint64(32)).tolist()
    return seeds


def seed_generators(seeds: Seeds) -> None:
    # Not torch.manual_seed: it is a hundred times slower, and reseeds the accelerators too.
    torch.default_generator.manual_seed(seeds[0])
    np.random.seed(seeds[1])
    random.seed(seeds[2])


def generator_states() -> bytes:
    """Equal for as long as nothing draws from the global generators, or seeds them otherwise."""
    return pickle.dumps(
        (torch.default_generator.get_state().numpy(), np.random.get_state(legacy=False), random.getstate())
    )


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the model's own random state as it was."""
    states = torch.default_generator.get_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        torch.default_generator.set_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
