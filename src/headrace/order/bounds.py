"""Chooses the bounds of buckets from the lengths of the data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_CHOSEN_BUCKETS = 32

_CANDIDATES = 128


def least_padding(lengths: NDArray[Any], weights: NDArray[np.float64]) -> list[Any]:
    """The bounds, among the lengths, that leave the least padding. Each length comes with how often it occurs.

    Bounds that split the tokens evenly would be simpler, but one very long sample would then shrink many steps.
    """
    order = lengths.argsort(kind="stable")
    lengths, weights = lengths[order], weights[order]
    mass, shortest = (lengths * weights).cumsum(), lengths[lengths > 0][0]
    by_mass = mass.searchsorted(mass[-1] * np.arange(1, _CANDIDATES) / _CANDIDATES)
    by_size = lengths.searchsorted(np.geomspace(shortest, lengths[-1], _CANDIDATES).astype("f4"), "right") - 1
    candidates = np.unique(np.maximum(lengths[np.concatenate([by_mass, by_size.clip(0), [-1]])], shortest))
    counts = np.append(0, weights.cumsum()[lengths.searchsorted(candidates, "right") - 1])
    # As [last bound, first candidate inside]: a bucket's padded size.
    costs = (counts[1:, None] - counts[:-1]) * candidates[:, None].astype(float)
    costs[np.triu_indices(len(candidates), 1)] = np.inf
    best, choices = np.append(0, np.full(len(candidates), np.inf)), []
    for _ in range(MOST_CHOSEN_BUCKETS):
        totals = costs + best[:-1]
        choices.append(totals.argmin(axis=1))
        best[1:] = totals.min(axis=1)
    bounds, stop = [], len(candidates)
    while stop:
        bounds.append(candidates[stop - 1].item())
        stop = choices.pop()[stop - 1]
    return bounds[::-1]
