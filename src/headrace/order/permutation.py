"""A keyed bijection of `range(size)` that can be evaluated anywhere."""

import numpy as np

from headrace.order import Ints
from headrace.order.integers import FIRST_MULTIPLIER, GOLDEN, SECOND_MULTIPLIER, Words

_ROUND_OFFSETS = list(np.arange(1, 7, dtype=np.uint64) * np.uint64(GOLDEN))
_HALF, _FIRST, _SECOND = np.array([32, FIRST_MULTIPLIER, SECOND_MULTIPLIER], np.uint64)


def permute(indices: Ints, size: int | Ints, key: int | Words) -> Ints:
    """Where each index lands. `size` and `key` are one value for all, or one per index.

    A Feistel network shuffles a grid that is a little larger than `size`. An index that lands in the surplus goes
    through again, until it is inside.
    """
    sizes, keys = np.asarray(size, np.uint64), np.broadcast_to(np.asarray(key, np.uint64), indices.shape)
    # Grids of at least 4 by 4: smaller ones can't reach every permutation in so few rounds.
    rows = np.sqrt(sizes).astype(np.uint64) + np.uint64(3)
    columns = np.maximum(sizes // rows + np.uint64(1), np.uint64(4))
    landed = _shuffle_grid(indices.astype(np.uint64), rows, columns, keys)
    outside = np.flatnonzero(landed >= sizes)
    sizes, rows, columns, _ = np.broadcast_arrays(sizes, rows, columns, landed)
    while len(outside):
        landed[outside] = _shuffle_grid(landed[outside], rows[outside], columns[outside], keys[outside])
        outside = outside[landed[outside] >= sizes[outside]]
    return landed.astype(np.int64)


def _shuffle_grid(cells: Words, rows: Words, columns: Words, keys: Words) -> Words:
    moved = cells // columns
    fixed = cells - moved * columns
    moved_limit, fixed_limit = rows, columns
    for offset in _ROUND_OFFSETS:
        shift = fixed + keys
        shift += offset
        shift *= _FIRST
        shift ^= shift >> _HALF
        shift *= _SECOND
        shift >>= _HALF
        shift *= moved_limit
        shift >>= _HALF
        moved += shift
        # Modulo without a division: a difference below zero wraps around to a huge number.
        moved, fixed = fixed, np.minimum(moved, moved - moved_limit)
        moved_limit, fixed_limit = fixed_limit, moved_limit
    shuffled: Words = moved * columns + fixed
    return shuffled
