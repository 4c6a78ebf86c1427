"""One worker's share of an epoch, for a dataset that is iterated without headrace's loader."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from headrace.order import Ints
from headrace.order.dealing import Ranks, deal
from headrace.order.streams import Draws, Stream

_SAMPLES_DEALT_AT_ONCE = 4096


@dataclass(frozen=True, kw_only=True)
class Share:
    stream: Stream
    epoch: int
    size: int
    """The samples in the epoch, over all ranks."""
    topology: Ranks
    worker: int
    workers: int
    shuffled: bool
    drop_last: bool
    batch_size: int
    """How many samples are read at once."""
    given: int = 0
    """How many to pass over."""

    def __len__(self) -> int:
        return len(range(self.worker, self.size // self.topology.world_size, self.workers)) + self._has_an_odd_one

    @property
    def _has_an_odd_one(self) -> bool:
        each, left = divmod(self.size, self.topology.world_size)
        return not self.drop_last and self.topology.rank < left and each % self.workers == self.worker

    def batches(self) -> Iterator[Draws]:
        for positions in self.positions():
            draws = self.stream.draws(self.epoch, positions)
            for start in range(0, len(positions), self.batch_size):
                yield draws[:, start : start + self.batch_size]

    def positions(self) -> Iterator[Ints]:
        """Every rank deals to its workers alike, so equal shares give equal counts of batches."""
        rank, ranks = self.topology.rank, self.topology.world_size
        first = self.epoch * self.size if self.stream.endless else 0
        even = self.size - self.size % ranks
        step = _SAMPLES_DEALT_AT_ONCE * self.workers * ranks
        rounds, within = divmod(self.given, _SAMPLES_DEALT_AT_ONCE)
        for start in range(rounds * step, even, step):
            dealt = deal(first + start, 1, min(step, even - start), self.topology, shuffled=self.shuffled)
            own, within = dealt[self.worker :: self.workers][within:], 0
            if len(own):
                yield own
        if self._has_an_odd_one and self.given < len(self):
            yield np.array([first + even + rank])
