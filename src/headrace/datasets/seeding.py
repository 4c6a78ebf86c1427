"""Seeds the generators that the user's code draws from, and puts their states back afterwards."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import xxhash

from headrace.datasets.generator_search import find_generators
from headrace.datasets.generator_states import (
    frozen_state,
    origin_marks,
    seed_generator,
    set_state,
    state_of,
)
from headrace.order.integers import Words, hash_each, hash_key

_CALLS_ALWAYS_WATCHED = 8
NOTHING_RESTORED = nullcontext()

# Not torch.manual_seed: it is a hundred times slower, and reseeds the accelerators too.
_seed_torch, _seed_numpy = torch.default_generator.manual_seed, np.random.seed
# random.seed does the same, after checks of the seed's type.
_PYTHONS_GENERATOR: Any = random.seed.__self__  # type: ignore[attr-defined]
_seed_python = super(random.Random, _PYTHONS_GENERATOR).seed

Seeds = Sequence[int]
"""One seed each for torch, NumPy and `random`, and then one for each generator that the code owns."""


class Generators:
    """The three global generators, and those that `owners` hold.

    The search waits for the first use, since unpickling and `worker_init_fn` may give a transform new generators.
    """

    def __init__(self, *owners: Any) -> None:
        self._owners = owners
        self._owned: list[Any] = []
        self._keys: list[int] = []
        self._searches = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._owners

    def seeds(self, keys: Words) -> list[Seeds]:
        """For each key. NumPy and torch would draw the same numbers from the same seed, so each has its own."""
        words = hash_each(keys[:, None], np.array([0, 1, 2, *self._keys]))
        words[:, :3] >>= np.uint64(32)
        seeds: list[Seeds] = words.tolist()
        return seeds

    def seed(self, seeds: Seeds) -> None:
        _seed_torch(seeds[0])
        _seed_numpy(seeds[1])
        _seed_python(seeds[2])
        _PYTHONS_GENERATOR.gauss_next = None
        if self._owned:
            for generator, seed in zip(self._owned, seeds[3:], strict=True):
                seed_generator(generator, seed)

    def states(self) -> list[bytes]:
        """Equal for as long as nothing draws from the generators, or seeds them otherwise."""
        return [frozen_state(each) for each in (torch.default_generator, np.random, random, *self._found())]

    def owned_restored(self) -> AbstractContextManager[None]:
        """Seed only inside this."""
        return _Restored(self._owned) if self._found() else NOTHING_RESTORED

    def call_seeded(self, key: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """For code that runs once for a batch. The seeds are those that `seeds` gives for the key."""
        seeds = [hash_key(key) >> 32, hash_key(key ^ 1) >> 32, hash_key(key ^ 2) >> 32]
        with self.owned_restored():
            self.seed(seeds + [hash_key(key ^ each) for each in self._keys])
            result = function(*arguments)
        self.found_more()
        return result

    def found_more(self) -> bool:
        """Code may make its generator when it is first called, so search once more after that."""
        if self._searches != 1:
            return False
        before = self._owned
        self._search()
        return not set(map(id, self._owned)) <= set(map(id, before))

    def _found(self) -> list[Any]:
        if not self._searches:
            self._search()
        return self._owned

    def _search(self) -> None:
        """Generators that start equal get equal seeds, since people pair an image and its mask that way."""
        found = find_generators(self._owners)
        keys: dict[Hashable, int] = {}
        counts: Counter[str] = Counter()
        self._owned, self._keys = [generator for _, generator in found], []
        for path, generator in found:
            marks = origin_marks(generator) if len(found) > 1 else []
            key = next((keys[mark] for mark in marks if mark in keys), None)
            if key is None:
                key = xxhash.xxh3_64_intdigest(ascii(path).encode(), counts[path]) >> 1
                counts[path] += 1
            keys.update(dict.fromkeys(marks, key))
            self._keys.append(key)
        self._searches += 1


class _Restored:
    def __init__(self, generators: Sequence[Any]) -> None:
        self._generators = generators

    def __enter__(self) -> None:
        self._states = list(map(state_of, self._generators))

    def __exit__(self, *_: object) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            set_state(generator, state)


def is_watched(calls: int) -> bool:
    """Comparing the generators' states is slow, so it is done less and less often."""
    return calls < _CALLS_ALWAYS_WATCHED or not calls & (calls - 1)
