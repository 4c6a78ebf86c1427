"""An epoch that goes on after some of its sources were removed."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from headrace.order import Ints
from headrace.order.streams import Concatenation, Draws, Stream, Track, UnitEdges

MAX_DEPLETED_EPOCH = 1 << 30
"""The samples that are left are counted once at a resume, at a cost that grows with the epoch."""

_BLOCK = 1 << 16


class Depleted(Stream):
    """A concatenation whose one epoch keeps its order, less the positions of the `removed` sources."""

    endless = False

    def __init__(self, seed: int, tracks: Sequence[Track], unit_edges: UnitEdges, removed: Sequence[Track]) -> None:
        super().__init__(seed, tracks, unit_edges)
        self._epoch = removed[0].stretches[0].first_pass
        self._others = Concatenation(seed, tracks, unit_edges)
        self._full = Concatenation(seed, [*tracks, *removed], [*unit_edges, *(None for _ in removed)])
        self._end = self._full.size(self._epoch)
        self._removed_at = np.array(
            [self._end if each.removed_at is None else each.removed_at for each in self._full.tracks]
        )
        self._recent: dict[int, Ints] = {}

    def size(self, epoch: int) -> int:
        return int(self._kept_before[-1]) if epoch == self._epoch else self._others.size(epoch)

    def is_shuffled(self, epoch: int) -> bool:
        return self._stream(epoch).is_shuffled(epoch)

    def is_in_stored_order(self, epoch: int) -> bool:
        return epoch != self._epoch and not self.is_shuffled(epoch)

    def counts(self, epoch: int, start: int, stop: int) -> Ints | None:
        return None if epoch == self._epoch else self._others.counts(epoch, start, stop)

    def draws(self, epoch: int, positions: Ints) -> Draws:
        return self._stream(epoch).draws(epoch, self.in_full_order(positions) if epoch == self._epoch else positions)

    def runs_around(self, source: int, pass_number: int, indices: Ints) -> tuple[Ints, Ints]:
        return self._stream(pass_number).runs_around(source, pass_number, indices)

    def in_full_order(self, positions: Ints) -> Ints:
        """Where these positions would be if nothing had been removed."""
        blocks = self._kept_before.searchsorted(positions, "right") - 1
        self._recent = {block: self._kept_in(block) for block in np.unique(blocks).tolist()}
        full = np.empty_like(positions)
        for block, kept in self._recent.items():
            full[blocks == block] = kept[positions[blocks == block] - self._kept_before[block]]
        return full

    @cached_property
    def _kept_before(self) -> Ints:
        return np.cumsum([0, *(len(self._kept_in(block)) for block in range(-(-self._end // _BLOCK)))])

    def _kept_in(self, block: int) -> Ints:
        if block in self._recent:
            return self._recent[block]
        positions = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self._end))
        if positions[-1] < self._removed_at.min():
            return positions
        kept: Ints = positions[positions < self._removed_at[self._full.draws(self._epoch, positions)[0]]]
        return kept

    def _stream(self, epoch: int) -> Concatenation:
        return self._full if epoch == self._epoch else self._others
