"""How many samples ahead a rank downloads."""

import math
import time

from headrace.prefetcher.work import PrefetchWork

# A rank looks ahead 4 times as far as it has read in about the last 2.5 s, which at a steady pace is 10 s.
_GROWTH, _MEMORY_SECONDS = 4, 2.5
_FEWEST_BYTES_OF_ALL_RANKS = 32 << 20
_MOST_BYTES_AHEAD = 256 << 20
_MOST_SAMPLES_AHEAD = 1 << 18
_MOST_BATCHES_AHEAD = 1 << 13
_MOST_RUNS_AHEAD = 128
"""For each rank, unless it has more lanes than that."""


class Lead:
    """It starts at the rank's share of the runs that are open, and follows the pace of reading from there."""

    def __init__(self, work: PrefetchWork) -> None:
        order, ranks = work.order, work.order.topology.world_size
        shufflings = [work.shuffling(number) for number in work.shares]
        by_runs = (each.run * max(each.lanes // ranks, _MOST_RUNS_AHEAD) if each else math.inf for each in shufflings)
        # Where nodes share a lane, each downloads the others' samples too.
        sharing = max([1, *(order.topology.nodes / each.lanes for each in shufflings if each)])
        most = min(
            max(by_runs, default=1),
            order.epoch_size // ranks,
            _MOST_SAMPLES_AHEAD,
            _MOST_BATCHES_AHEAD * order.batch_size,
            _MOST_BYTES_AHEAD / work.largest_bytes / sharing,
        )
        self._most = max(int(most), order.batch_size)
        least = max(
            [_FEWEST_BYTES_OF_ALL_RANKS / work.largest_bytes, *(2 * each.places for each in shufflings if each)]
        )
        self._least = max(int(least / ranks), _GROWTH * order.batch_size)
        self._lately, self._at = 0.0, time.monotonic()

    def after(self, samples: int) -> int:
        """The lead, now that so many more samples have been read."""
        before, self._at = self._at, time.monotonic()
        self._lately = self._lately * math.exp((before - self._at) / _MEMORY_SECONDS) + samples
        return min(max(int(_GROWTH * self._lately), self._least), self._most)
