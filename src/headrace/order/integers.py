"""Hashing and exact arithmetic of our own: NumPy's and torch's generators may change between versions."""

import numpy as np
from numpy.typing import NDArray

from headrace.order import Ints

Words = NDArray[np.uint64]

_MASK = 2**64 - 1
# The increment and multipliers of SplitMix64 (Steele, Lea and Flood, 2014).
GOLDEN = 0x9E3779B97F4A7C15
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
SECOND_MULTIPLIER = 0x94D049BB133111EB
# NumPy would convert a scalar anew in each operation, which takes longer than hashing a small batch.
_AS_ARRAYS = [np.array(each, np.uint64) for each in (GOLDEN, 30, FIRST_MULTIPLIER, 27, SECOND_MULTIPLIER, 31)]


def hash_key(*words: int) -> int:
    """Hash integers to 64 bits. Hashed, not added, so that (seed 1, epoch 0) differs from (seed 0, epoch 1)."""
    key = 0
    for word in words:
        key = ((key ^ word) + GOLDEN) & _MASK
        key = (key ^ key >> 30) * FIRST_MULTIPLIER & _MASK
        key = (key ^ key >> 27) * SECOND_MULTIPLIER & _MASK
        key ^= key >> 31
    return key


def hash_each(key: int | Words, words: int | Ints) -> Words:
    """`hash_key(..., word)` for every word, where `key` is `hash_key(...)`. One of the two must be an array."""
    keys: Words = np.asarray(words).astype(np.uint64) ^ np.asarray(key, np.uint64)
    golden, first_shift, first, second_shift, second, last_shift = _AS_ARRAYS
    keys += golden
    keys ^= keys >> first_shift
    keys *= first
    keys ^= keys >> second_shift
    keys *= second
    keys ^= keys >> last_shift
    return keys


def divide(values: Ints, by: int) -> tuple[Ints, Ints]:
    """As `np.divmod`, which is several times slower."""
    quotients = values // by
    return quotients, values - quotients * by


def scale(values: Ints, times: int | Ints, over: int | Ints, plus: int | Ints = 0) -> Ints:
    """Exactly `(values * times + plus) // over`, also where the product exceeds 64 bits.

    Floats give a quotient that is nearly right. What it leaves over is small, so wrapping integers find it exactly.
    """
    rough: Ints = (values * np.divide(times, over)).astype(np.int64)
    return (rough + (values * times - rough * over + plus) // over).astype(np.int64, copy=False)
