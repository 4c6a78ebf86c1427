"""Steps of samples that are alike. Each position joins its bucket's open step, and a step is taken when it is full.

    positions   0  1  2  3  4  5  6  7
    buckets     a  b  a  a  b  a  b  a      With 3 in a step: (0 2 3), then (1 4 6), while 5 and 7 wait.

So all buckets move through storage together. A state says how many samples wait in each bucket and where the first of
them is, and a resume looks back from there.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.order import Ints
from headrace.order.schedule import Filling, Position
from headrace.order.shaped import Shaped, Step, StepKind
from headrace.system.tables import Table

NO_BUCKET = -1

Members = NDArray[Any]
_MEMBER = np.dtype([("position", "i8"), ("source", "i8"), ("index", "i8"), ("length", "f8")])
_SMALLEST_SLAB, _LARGEST_SLAB = 1 << 14, 1 << 20
_MOST_STATES_IN_A_SLAB = 1 << 20
_LARGEST_EPOCH_COUNTED = 1 << 24


class Sorted(NamedTuple):
    """One source, sorted into buckets."""

    buckets: Table | int
    """Of each row, or of all."""
    lengths: Table | None
    histogram: NDArray[Any]
    """The rows in each bucket. Under `resample`, how many a pass has on average."""


def steps_per_sample(sources: Sequence[Sorted], weights: Sequence[float], sizes: Sequence[int]) -> NDArray[np.float64]:
    """For each bucket, on average, in a mixture with these weights."""
    shares = [each.histogram / each.histogram.sum() * weight for each, weight in zip(sources, weights, strict=False)]
    rates: NDArray[np.float64] = np.sum(shares, axis=0) / sum(weights) / np.array(sizes)
    return rates


@dataclass(frozen=True, kw_only=True, eq=False)
class Bucketed(Shaped):
    buckets: Sequence[StepKind]
    sources: Sequence[Sorted]
    moves_up: bool
    """Whether what is left in a bucket at the end of an epoch fits the next one."""

    @property
    def forms(self) -> Sequence[StepKind]:
        """Those that some sample can end in."""
        is_used = np.any([each.histogram for each in self.sources], axis=0)
        return [form for form, used in zip(self.buckets, is_used, strict=True) if used]

    @property
    def has_lengths(self) -> bool:
        return all(each.lengths is not None for each in self.sources)

    @property
    def carries_on(self) -> bool:
        """Whether an epoch is a count of steps, whose open steps go on into the next."""
        return self.stream.endless and not self.rewinds

    @property
    def usual_batch_size(self) -> int:
        """The mean, since the large steps are of short samples."""
        census = list(self.census(Position()))
        batches = sum(count * self.batches_of(form, size) for form, size, count in census) * self.topology.world_size
        return max(1, round(sum(size * count for _, size, count in census) / batches))

    @property
    def dropped(self) -> int:
        """The samples that an epoch leaves over."""
        return int(self._histogram.sum() - sum(size * count for _, size, count in self.census(Position())))

    def census(self, position: Position) -> Iterable[tuple[StepKind, int, float]]:
        if not self.carries_on:
            whole, left = np.divmod(self._histogram, self._sizes)
            closing = [(self.buckets[bucket], size, 1) for bucket, size in self._closing(left.tolist())]
            return [*zip(self.buckets, self._sizes.tolist(), whole.tolist(), strict=True), *closing]
        counts = self._rates / self._rates.sum() * self._epoch_steps
        return zip(self.buckets, self._sizes.tolist(), counts.tolist(), strict=True)

    def batches_in_epoch(self, position: Position) -> int:
        expected = super().batches_in_epoch(position)
        varies = self.carries_on and len(set(map(self.batches_of, self.forms))) > 1
        if not varies or position.offset or self.stream.size(0) > _LARGEST_EPOCH_COUNTED:
            return expected
        return sum(self.batches_of(step.form) for step in self._raw_steps(position))

    def rewound(self, position: Position) -> Position:
        filling = position.filling._replace(steps=0) if position.filling and self.carries_on else None
        return position._replace(offset=0, filling=filling)

    def jump(self, position: Position, steps: int) -> Position:
        """It takes time in proportion to the samples, except over whole epochs that start afresh."""
        while True:
            if not (position.offset or self.carries_on) and steps >= (in_epoch := self.steps_in_epoch(position)):
                epochs, steps = divmod(steps, in_epoch)
                drawn = 0 if self.rewinds else position.drawn + epochs * self.stream.size(position.epoch)
                position = position._replace(epoch=position.epoch + epochs, drawn=drawn)
            raw = self._raw_steps(position)
            if (first := next(raw, None)) is None:
                position = self._next_epoch(position)
                continue
            if not steps:
                return position
            position, steps = first.after, steps - 1
            for step in islice(raw, steps):
                position, steps = step.after, steps - 1
            if not steps:
                return position

    def end_of_epoch(self, position: Position) -> Position:
        for step in self.steps(position):
            end = step.after
        return end

    def steps(self, position: Position) -> Iterator[Step]:
        epoch = position.epoch
        while position.epoch == epoch:
            for number, (form, positions, after, members) in enumerate(self._raw_steps(position), position.step + 1):
                position = Position(after.epoch, after.offset, number, after.drawn, 0, after.filling)
                if number in self.skips:
                    position = self.settle(position)
                yield Step(form, positions, position, members)
                if number in self.skips:
                    break

    def _raw_steps(self, position: Position) -> Iterator[Step]:
        """To the end of the epoch, with neither skips nor the count of steps."""
        (epoch, offset, step, drawn, skipped, filling), first = position, self.first_of(position)
        filled = self._filled(position)
        if self.carries_on:
            done = min(filling.steps if filling else 0, self._epoch_steps)
            taken: Iterable[int] = range(done + 1, self._epoch_steps + 1)
        else:
            taken = (0 for _ in count())
        last = None
        for number, (bucket, members, stop, waiting) in zip(taken, filled, strict=False):
            if last:
                yield last
            after = Position(
                epoch, offset + stop - first, step, drawn + stop - first, skipped, Filling(waiting, number)
            )
            last = Step(self.buckets[bucket], members["position"], after, members)
        if last:
            yield last._replace(after=self._next_epoch(last.after))

    def _next_epoch(self, position: Position) -> Position:
        drawn = position.drawn if self.carries_on else position.drawn + self.samples_left(position)
        return self.rewound(position)._replace(epoch=position.epoch + 1, drawn=0 if self.rewinds else drawn)

    def _filled(self, position: Position) -> Iterator[tuple[int, Members, int, bytes]]:
        """Each step's bucket and members, the position after it, and what waits then."""
        start, waiting, sizes = self.first_of(position), self._waiting(position), self._sizes.tolist()
        end = None if self.carries_on else start + self.samples_left(position)
        while True:
            stop = start + self._slab if end is None else min(start + self._slab, end)
            queues = list(map(_joined, waiting, self._by_bucket(position.epoch, start, stop)))
            lasts = [queue["position"][size - 1 :: size] for queue, size in zip(queues, sizes, strict=True)]
            order = np.concatenate(lasts).argsort()
            buckets = np.arange(len(sizes)).repeat(list(map(len, lasts)))[order]
            stops = np.maximum(np.concatenate(lasts)[order] + 1, start)  # After a resume, steps may have shrunk.
            states = np.zeros((len(stops), len(sizes), 2), np.int64)
            for bucket, queue in enumerate(queues):
                if len(queue):
                    places, taken = queue["position"], (buckets == bucket).cumsum() * sizes[bucket]
                    states[:, bucket, 0] = counts = places.searchsorted(stops) - taken
                    states[:, bucket, 1] = (stops - places.take(taken, mode="clip")) * (counts > 0)
            for bucket, after, state in zip(buckets.tolist(), stops.tolist(), states, strict=True):
                members, queues[bucket] = queues[bucket][: sizes[bucket]], queues[bucket][sizes[bucket] :]
                yield bucket, members, after, state.tobytes()
            start, waiting = stop, queues
            if stop == end:
                yield from self._closed(waiting, end)
                return

    def _closed(self, waiting: list[Members], end: int) -> Iterator[tuple[int, Members, int, bytes]]:
        for bucket, size in self._closing(list(map(len, waiting))):
            members = waiting[bucket][:0]
            for each in range(bucket + 1) if self.moves_up else [bucket]:
                part = waiting[each][: size - len(members)]
                members, waiting[each] = _joined(members, part), waiting[each][len(part) :]
            state = [(len(each), end - each["position"][0] if len(each) else 0) for each in waiting]
            yield bucket, members, end, np.array(state, np.int64).tobytes()

    def _closing(self, left: list[int]) -> Iterator[tuple[int, int]]:
        """The bucket and size of each step that is made of so many leftovers."""
        pool, used = 0, [bucket for bucket, count in enumerate(self._histogram) if count or left[bucket]]
        for bucket in used:
            whole, pool = divmod(pool + left[bucket], self.buckets[bucket].size)
            yield from [(bucket, self.buckets[bucket].size)] * whole
            if pool and (not self.moves_up or bucket == used[-1]):
                if not self.drop_last:
                    yield bucket, pool
                pool = 0

    def _waiting(self, position: Position) -> list[Members]:
        """Found by looking back. Some may be gone, if their source was removed."""
        waiting, now = [np.zeros(0, _MEMBER)] * len(self.buckets), self.first_of(position)
        if position.filling is None:
            return waiting
        counts, backs = np.frombuffer(position.filling.waiting, np.int64).reshape(-1, 2).T
        firsts, start = now - backs, 0
        while (lacking := np.flatnonzero(counts > list(map(len, waiting)))).size and start < now:
            start = max(start, firsts[lacking].min())
            found = self._by_bucket(position.epoch, start, min(start + self._slab, now))
            for bucket in lacking:
                own = found[bucket][found[bucket]["position"] >= firsts[bucket]]
                waiting[bucket] = _joined(waiting[bucket], own)[: counts[bucket]]
            start += self._slab
        return waiting

    def _by_bucket(self, epoch: int, start: int, stop: int) -> list[Members]:
        members, buckets = np.zeros(stop - start, _MEMBER), np.full(stop - start, NO_BUCKET, np.int16)
        if start < stop:
            members["position"] = positions = np.arange(start, stop)
            sources, _, indices = self.stream.draws(epoch, positions)
            members["source"], members["index"] = sources, indices
            present = np.flatnonzero(np.bincount(sources))
            for number in present[present < len(self.sources)].tolist():
                own = slice(None) if len(present) == 1 else sources == number
                table, lengths, _ = self.sources[number]
                # Copies of a row have indices beyond the count of rows.
                buckets[own] = table if isinstance(table, int) else table.values[indices[own] % len(table)]
                if lengths is not None:
                    members["length"][own] = lengths.values[indices[own] % len(lengths)]
        order = buckets.argsort(kind="stable")
        return np.split(members.take(order), buckets[order].searchsorted(np.arange(len(self.buckets))))[1:]

    @cached_property
    def _sizes(self) -> Ints:
        return np.array([form.size for form in self.buckets])

    @cached_property
    def _slab(self) -> int:
        slab = min(max(_SMALLEST_SLAB, int(self._sizes.sum()) // 2), _LARGEST_SLAB)
        return min(slab, _MOST_STATES_IN_A_SLAB // len(self.buckets) * int(self._sizes.min()))

    @cached_property
    def _histogram(self) -> Ints:
        """Of an epoch that starts afresh."""
        if not self.stream.endless:
            return np.array(np.sum([each.histogram for each in self.sources], axis=0), np.int64)
        size, counts = self.stream.size(0), np.zeros(len(self.buckets), np.int64)
        for start in range(0, size, _LARGEST_SLAB):
            counts += list(map(len, self._by_bucket(0, start, min(start + _LARGEST_SLAB, size))))
        return counts

    @cached_property
    def _rates(self) -> NDArray[np.float64]:
        return steps_per_sample(self.sources, [track.weight for track in self.stream.tracks], self._sizes.tolist())

    @cached_property
    def _epoch_steps(self) -> int:
        return max(1, int(round(self.stream.size(0) * float(self._rates.sum()), 4)))


def _joined(first: Members, second: Members) -> Members:
    if not len(first) or not len(second):
        return first if len(first) else second
    return np.frombuffer(first.tobytes() + second.tobytes(), _MEMBER)  # Far quicker than NumPy's, for records.
