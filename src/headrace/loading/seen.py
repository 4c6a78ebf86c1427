"""The samples and tokens that a run has been given, by source. Skipped ones don't count."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.datasets.planning import Plan
from headrace.loading.resuming import drawn_by_now
from headrace.loading.state import Counts, State
from headrace.order import Ints
from headrace.order.buckets import Members
from headrace.order.streams import Stream
from headrace.system.tables import Table

_POSITIONS_AT_ONCE = 1 << 18


class Seen(NamedTuple):
    """Counting takes longer than a small step, so consecutive steps are only noted, and counted when asked for."""

    counted: Ints
    """Two rows, of samples and of tokens, with a column for each source."""
    epoch: int = 0
    start: int = 0
    stop: int = 0

    @staticmethod
    def of(state: State, plan: Plan, stream: Stream) -> "Seen":
        sources, saved = plan.catalog.sources, {key: counts for key, *counts in state.seen or ()}
        if state.seen is None and state.position.step:  # Release 0.1 kept no counts.
            samples = np.rint(np.array(passes(state, stream)) * [source.count for source in sources]).astype(np.int64)
            return Seen(np.stack([samples, samples * [_mean(each) for each in _tokens(plan)]]).astype(np.int64))
        return Seen(np.array([saved.get(track.key, (0, 0)) for track in stream.tracks], np.int64).T)

    def as_saved(self, state: State, stream: Stream) -> Counts:
        """Sources that were removed keep their counts."""
        counts = {key: (samples, tokens) for key, samples, tokens in state.seen or ()}
        counts |= {track.key: each for track, each in zip(stream.tracks, self.counted.T.tolist(), strict=True)}
        return tuple(sorted((key, samples, tokens) for key, (samples, tokens) in counts.items() if samples))

    def with_positions(self, plan: Plan, stream: Stream, epoch: int, start: int, count: int) -> "Seen":
        if start == self.stop and (epoch == self.epoch or stream.endless):
            return Seen(self.counted, epoch, self.start, start + count)
        return Seen(self.settled(plan, stream).counted, epoch, start, start + count)

    def with_members(self, plan: Plan, members: Members) -> "Seen":
        """A bucket's step. Where the buckets have whole bounds, their key counts tokens."""
        assert plan.sorting
        sources, count = members["source"], self.counted.shape[1]
        samples = np.bincount(sources, minlength=count)
        tokens: Any
        if plan.sorting.bounds and type(plan.sorting.bounds[0]) is int:
            tokens = np.bincount(sources, members["length"], count)
        else:
            tokens = samples * [each if isinstance(each, int) else 0 for each in _tokens(plan)]
            for number, table in enumerate(plan.catalog.lengths):
                if isinstance(table, Table) and samples[number]:
                    tokens[number] = table.values[members["index"][sources == number] % len(table)].sum()
        return self._replace(counted=self.counted + np.array([samples, tokens], np.int64))

    def settled(self, plan: Plan, stream: Stream) -> "Seen":
        if self.start == self.stop:
            return self
        return Seen(self.counted + _count(stream, _tokens(plan), *self[1:]), self.epoch, self.stop, self.stop)


def _count(stream: Stream, tokens: Sequence[Table | int], epoch: int, start: int, stop: int) -> Ints:
    sizes = [each if isinstance(each, int) else 0 for each in tokens]
    tables = {number: each for number, each in enumerate(tokens) if isinstance(each, Table)}
    if not tables and (samples := stream.counts(epoch, start, stop)) is not None:
        return np.stack([samples, samples * sizes])
    counts = np.zeros((2, len(tokens)), np.int64)
    for first in range(start, stop, _POSITIONS_AT_ONCE):
        sources, _, indices = stream.draws(epoch, np.arange(first, min(first + _POSITIONS_AT_ONCE, stop)))
        samples = np.bincount(sources, minlength=len(tokens))[: len(tokens)]
        counts += [samples, samples * sizes]
        for number in tables.keys() & np.flatnonzero(samples).tolist():
            counts[1, number] += tables[number].values[indices[sources == number] % len(tables[number])].sum()
    return counts


def _tokens(plan: Plan) -> Sequence[Table | int]:
    """In each sample of each source. 0 where that is not known."""
    return plan.catalog.lengths or [getattr(source, "block_size", None) or 0 for source in plan.catalog.sources]


def _mean(tokens: Table | int) -> float:
    return tokens if isinstance(tokens, int) else float(tokens.values.mean())


def passes(state: State, stream: Stream) -> list[float]:
    """How many times each source has been gone through."""
    position = state.position
    if not stream.endless:
        return [position.epoch + position.offset / stream.plain.size(position.epoch)] * len(stream.tracks)
    counts = []
    for track, drawn in zip(stream.tracks, drawn_by_now(state), strict=False):
        total = drawn if isinstance(drawn, int) else sum(drawn)
        stretch = next((each for each in reversed(track.stretches) if each.start <= total), track.stretches[0])
        counts.append(stretch.first_pass + (total - stretch.start) / stretch.size)
    return counts
