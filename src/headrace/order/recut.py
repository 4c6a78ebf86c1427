"""What is left of a pass when its tokens are cut into blocks of another size.

old blocks   | run 0 | run 1 | run 2 | run 3 | run 4 |     Runs 0 and 3 have been opened.
new blocks   |  0  |  1  |  2  |  3  |  4  |  5  |         Only block 2 lies wholly in runs that are untouched.
"""

from typing import NamedTuple

import numpy as np

from headrace.order import Ints
from headrace.order.shuffle import ResolvedShuffle, Shuffler


class Recut(NamedTuple):
    """How far a pass had come in its old blocks. The shuffle of a concatenation covers its other sources too."""

    pass_number: int
    block_size: int
    consumed: int
    start: int
    size: int
    total: int
    key: int
    shuffling: ResolvedShuffle | None

    def untouched(self, unit_edges: Ints | None) -> tuple[Ints, Ints]:
        """Ranges of this source's old blocks."""
        starts, stops = np.array([0]), np.array([self.consumed])
        if self.shuffling:
            starts, stops = Shuffler(self.total, self.shuffling, unit_edges).opened(self.consumed, self.key)
        starts, stops = np.clip(
            np.stack([np.append(0, stops), np.append(starts, self.total)]) - self.start, 0, self.size
        )
        return starts[starts < stops], stops[starts < stops]


class Rest:
    """The new blocks that are left, numbered from 0, in runs that each lie together in storage."""

    def __init__(self, pass_number: int, starts: Ints, stops: Ints, run: int, unit_edges: Ints | None) -> None:
        self.pass_number = pass_number
        cuts = np.arange(0, stops.max(initial=0), run) if unit_edges is None else unit_edges
        cuts = np.unique(np.concatenate([starts, stops, cuts]))
        is_inside = starts.searchsorted(cuts[:-1], "right") > stops.searchsorted(cuts[:-1], "right")
        self._starts, self._stops = cuts[:-1][is_inside], cuts[1:][is_inside]
        self.edges = np.append(0, (self._stops - self._starts).cumsum())

    @property
    def count(self) -> int:
        return int(self.edges[-1])

    def blocks(self, numbers: Ints) -> Ints:
        runs = self.edges.searchsorted(numbers, "right") - 1
        blocks: Ints = self._starts[runs] + numbers - self.edges[runs]
        return blocks

    def runs_around(self, blocks: Ints) -> tuple[Ints, Ints]:
        runs = np.maximum(self._starts.searchsorted(blocks, "right") - 1, 0)
        return self._starts[runs], self._stops[runs]


def blocks_within(starts: Ints, stops: Ints, old: tuple[int, Ints], new: tuple[int, Ints]) -> tuple[Ints, Ints]:
    """The ranges of new blocks that lie wholly in these ranges of old ones.

    Each cut is given as its block size, and the blocks at which it starts afresh, such as each file's first.
    """
    (old_size, old_edges), (new_size, new_edges) = old, new
    cuts = np.unique(np.concatenate([starts, stops, old_edges]))
    is_inside = starts.searchsorted(cuts[:-1], "right") > stops.searchsorted(cuts[:-1], "right")
    starts, stops = cuts[:-1][is_inside], cuts[1:][is_inside]
    files = old_edges.searchsorted(starts, "right") - 1
    first = new_edges[files] - (old_edges[files] - starts) * old_size // new_size
    stop = new_edges[files] + (stops - old_edges[files]) * old_size // new_size
    return first[first < stop], stop[first < stop]
