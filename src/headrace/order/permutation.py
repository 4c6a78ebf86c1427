"""A keyed bijection of `range(size)` that can be evaluated anywhere."""

from typing import Any

import numpy as np

from headrace.order import Ints
from headrace.order.integers import FIRST_MULTIPLIER, GOLDEN, SECOND_MULTIPLIER, Words

_ROUND_OFFSETS = np.arange(1, 7, dtype=np.uint64)[:, None] * np.uint64(GOLDEN)
# Arrays without axes, which NumPy takes sooner than scalars.
_HALF, _FIRST, _SECOND = (np.array(each, np.uint64) for each in (32, FIRST_MULTIPLIER, SECOND_MULTIPLIER))
_SMALL_TABLE = 512


def permute(indices: Ints, size: int | Ints, key: int | Words) -> Ints:
    """Where each index lands. `size` and `key` are one value for all, or one per index.

    A Feistel network shuffles a grid that is a little larger than `size`. An index that lands in the surplus goes
    through again, until it is inside.
    """
    sizes, keys = np.asarray(size, np.int64).reshape(-1), np.asarray(key, np.uint64).reshape(-1)
    # Grids of at least 4 by 4: smaller ones can't reach every permutation in so few rounds.
    rows = np.sqrt(sizes).astype(np.int64) + 3
    columns = np.maximum(_quotients(sizes, rows) + 1, 4)
    tables = None
    # Under one key, a round's shift depends only on the row or the column, and there are few of those.
    if len(keys) == len(sizes) == 1 and rows[0] < max(len(indices) // 2, _SMALL_TABLE):
        limits = np.tile([rows, columns], (3, 1)).view(np.uint64)
        tables = _shifts(np.arange(max(rows[0], columns[0]), dtype=np.uint64) + (keys + _ROUND_OFFSETS), limits)
    landed = _shuffle_grid(indices, rows, columns, keys, tables)
    (outside,) = (landed >= sizes).nonzero()
    kept = outside
    while len(outside):
        if len(sizes) > 1:
            sizes, rows, columns = sizes[kept], rows[kept], columns[kept]
        if len(keys) > 1:
            keys = keys[kept]
        landed[outside] = again = _shuffle_grid(landed[outside], rows, columns, keys, tables)
        (kept,) = (again >= sizes).nonzero()
        outside = outside[kept]
    return landed


def _shuffle_grid(cells: Ints, rows: Ints, columns: Ints, keys: Words, tables: Words | None) -> Ints:
    row = _quotients(cells, columns)
    moved, fixed = row.view(np.uint64), (cells - row * columns).view(np.uint64)
    moved_limit, fixed_limit = rows.view(np.uint64), columns.view(np.uint64)
    for number, offset in enumerate(_ROUND_OFFSETS):
        if tables is None:
            shift = fixed + keys
            shift += offset
            _shifts(shift, moved_limit)
        else:
            shift = tables[number].take(fixed.view(np.int64))
        moved += shift
        # Modulo without a division: a difference below zero wraps around to a huge number.
        np.minimum(moved, np.subtract(moved, moved_limit, shift), out=moved)
        moved, fixed, moved_limit, fixed_limit = fixed, moved, fixed_limit, moved_limit
    moved *= fixed_limit
    moved += fixed
    return np.asarray(moved).view(np.int64)


def _shifts(words: Words, limits: Words) -> Words:
    """Hashes each word to a number below its limit, in place."""
    words *= _FIRST
    words ^= words >> _HALF
    words *= _SECOND
    words >>= _HALF
    words *= limits
    words >>= _HALF
    return words


def _quotients(values: Ints, by: Ints) -> Any:
    """NumPy divides integers fast only by one number. Below 2**52, floats give the same quotients."""
    if len(by) == 1:
        return values // by[0]
    return (values / by).astype(np.int64) if values.max(initial=0) < 1 << 52 else values // by
