"""Keeps what a mixture's rare sources have downloaded from being evicted before the rest of it is used.

No hint of the near future names those frames, so the cache would take them for finished. Now and then a hint therefore
names the recent past too.
"""

import numpy as np

from headrace.formats.native.chunk import FRAME_BYTES
from headrace.order import Ints
from headrace.prefetcher.work import PrefetchWork

_MOST_SAMPLES_KEPT = 1 << 16


class RecentSamples:
    def __init__(self, work: PrefetchWork) -> None:
        self._work, self._reminded_at = work, 0
        self._ids = {number: np.zeros(0, np.int64) for number in work.rare}
        self._working_bytes = work.working_bytes(whole_runs=work.has_room_for_runs) if work.rare else 0

    def note(self, number: int, ids: Ints) -> None:
        if number in self._ids:
            # One sample stands for its frame, or for its unit.
            ids = np.concatenate([ids[::-1], self._ids[number]])
            places = np.unique(ids // self._samples_together(number), return_index=True)[1]
            self._ids[number] = ids[np.sort(places)][:_MOST_SAMPLES_KEPT]

    def due(self, read: int, lead: int) -> dict[int, Ints]:
        """Stored samples to name again, the latest first. They take half of the room that nothing else needs."""
        work, topology = self._work, self._work.order.topology
        if not self._ids:
            return {}
        spare = (work.cache_limit - self._working_bytes) / topology.ranks_per_node - 2 * lead * work.largest_bytes
        if not 0 < spare < 4 * (read - self._reminded_at) * work.largest_bytes:
            return {}
        self._reminded_at = read
        for number, ids in self._ids.items():
            together, shuffling = self._samples_together(number), work.shuffling(number)
            open_samples = shuffling.lanes * shuffling.window * shuffling.run if shuffling else 1
            fitting = spare / 2 / len(self._ids) / (together * work.targets[number].sample_bytes + FRAME_BYTES)
            self._ids[number] = ids[: int(min(2 + 2 * open_samples / together / topology.nodes, fitting))]
        return self._ids

    def _samples_together(self, number: int) -> int:
        target = self._work.targets[number]
        if (edges := target.reader.unit_edges) is not None:
            return max(1, int(edges[-1]) // len(edges))
        return max(1, int(FRAME_BYTES / 2 / (target.sample_bytes + 1)))
