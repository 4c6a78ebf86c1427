"""Reads, sets and compares the states of random generators of any kind."""

import ctypes
import pickle
import random
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import xxhash

_TWISTER_WORDS = 624
_TWISTER_BLOCKS_COMPARED = 512


def seed_generator(generator: Any, seed: int) -> None:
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
            generator.set_state(getattr(np.random, state_of(generator)["bit_generator"])(seed).state)


def state_of(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return generator.state if isinstance(generator, np.random.BitGenerator) else generator.get_state(legacy=False)


def frozen_state(generator: Any) -> bytes:
    state = state_of(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def origin_marks(generator: Any) -> list[Hashable]:
    """Generators that started equal share one of these, even after a look at a sample has drawn from only one."""
    if isinstance(generator, torch.Generator):
        return [generator.initial_seed()]
    state, marks = state_of(generator), list[Hashable]([frozen_state(generator)])
    if isinstance(generator, np.random.PCG64) and hasattr(generator, "seed_seq"):
        sequence: Any = generator.seed_seq
        return [*marks, (state["state"]["inc"], repr(sequence.state))]
    is_python = isinstance(generator, random.Random)
    if is_python or state["bit_generator"] == "MT19937":
        # A Mersenne Twister forgets its seed, so see whether one will come to where the other is.
        twister = np.random.MT19937(0)
        words = state[1][:_TWISTER_WORDS] if is_python else state["state"]["key"].tolist()
        twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": _TWISTER_WORDS}}
        blocks = twister.random_raw(_TWISTER_WORDS * _TWISTER_BLOCKS_COMPARED).reshape(-1, _TWISTER_WORDS)
        marks += (each.tobytes() for each in blocks[:, :4])
    return marks


class GlobalStates:
    """Leaves the model's own random state as it was before the `with`."""

    def __enter__(self) -> None:
        self._states = torch.default_generator.get_state(), _numpy_state(), random.getstate()

    def __exit__(self, *_: object) -> None:
        torch.default_generator.set_state(self._states[0])
        np.random.set_state(self._states[1])
        random.setstate(self._states[2])


_latest_numpy_state: tuple[bytes, Any] = b"", None


def _numpy_state() -> Any:
    """NumPy takes longer to give its state than a small batch takes to read, so ask only when that has changed."""
    global _latest_numpy_state
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    words_and_position = ctypes.string_at(bits.ctypes.state_address, 4 * (_TWISTER_WORDS + 1))
    before, state = _latest_numpy_state
    if words_and_position != before or state["has_gauss"]:  # A spare normal number is used up without a trace.
        state = np.random.get_state(legacy=False)
        state["state"]["key"] = state["state"]["key"].tolist()  # A list is set twenty times as fast.
        _latest_numpy_state = words_and_position, state
    return state
