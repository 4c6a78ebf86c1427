"""Seeds the generators that the user's code draws from, and puts their states back afterwards."""

import pickle
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from headrace.datasets.generator_search import find_generators
from headrace.order.integers import Words, hash_each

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
        # Not torch.manual_seed: it is a hundred times slower, and reseeds the accelerators too.
        torch.default_generator.manual_seed(seeds[0])
        np.random.seed(seeds[1])
        random.seed(seeds[2])
        if self._owned:
            for generator, seed in zip(self._owned, seeds[3:], strict=True):
                _seed(generator, seed)

    def states(self) -> list[bytes]:
        """Equal for as long as nothing draws from the generators, or seeds them otherwise."""
        return [_frozen_state(each) for each in (torch.default_generator, np.random, random, *self._found())]

    @contextmanager
    def owned_restored(self) -> Iterator[None]:
        """Seed only inside this."""
        states = [(each, _state(each)) for each in self._found()]
        try:
            yield
        finally:
            for generator, state in states:
                _set_state(generator, state)

    @contextmanager
    def seeded(self, key: int) -> Iterator[None]:
        """For code that runs once for a batch."""
        with globals_restored(), self.owned_restored():
            self.seed(self.seeds(np.array([key], np.uint64))[0])
            yield
        self.found_more()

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
        starts = [_frozen_state(generator) for _, generator in found]
        keys: dict[bytes, int] = {}
        counts: Counter[str] = Counter()
        for (path, _), start in zip(found, starts, strict=True):
            if start not in keys:
                keys[start] = xxhash.xxh3_64_intdigest(ascii(path).encode(), counts[path]) >> 1
                counts[path] += 1
        self._owned, self._keys = [generator for _, generator in found], [keys[start] for start in starts]
        self._searches += 1


@contextmanager
def globals_restored() -> Iterator[None]:
    """Leave the model's own random state as it was."""
    states = torch.default_generator.get_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        torch.default_generator.set_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.PCG64):  # NumPy's default. Making a new one takes five times as long.
        digest = xxhash.xxh3_128_intdigest(b"", seed)
        state: Any = {"state": digest, "inc": seed << 1 | 1}
        generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        try:
            generator.seed(seed >> 32)
        except TypeError:  # A RandomState over another algorithm than its usual one.
            generator.set_state(getattr(np.random, _state(generator)["bit_generator"])(seed).state)


def _state(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return generator.state if isinstance(generator, np.random.BitGenerator) else generator.get_state(legacy=False)


def _frozen_state(generator: Any) -> bytes:
    state = _state(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)
