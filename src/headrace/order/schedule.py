"""Cuts a stream into steps, and a rank's share of each step into batches."""

import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count, cycle, repeat
from typing import Any, NamedTuple

import numpy as np

from headrace.order import Ints
from headrace.order.dealing import Ranks, deal
from headrace.order.streams import Draws, Stream

# The order costs far less per position when it is computed for thousands at once.
_SLAB_POSITIONS = 16384
_SLAB_POSITIONS_OF_ALL_RANKS = 1 << 18


class Filling(NamedTuple):
    """The steps of buckets that have begun to fill."""

    waiting: bytes
    """Two int64 for each bucket: how many samples are waiting, and how many positions back the first of them is."""
    steps: int = 0
    """Those taken in this epoch, where an epoch is a count of steps."""


class Position(NamedTuple):
    """A place between two steps. It is the same on every rank. A finished epoch is the start of the next."""

    epoch: int = 0
    offset: int = 0
    """Samples consumed in this epoch."""
    step: int = 0
    drawn: int = 0
    """Samples consumed since the mix last changed."""
    skipped: int = 0
    """Steps that a standing order has already skipped at this step, so that it applies only once."""
    filling: Filling | None = None


class Shape(NamedTuple):
    """What a batch knows of its whole step."""

    samples: int
    batches: int = 1
    """Of each rank."""
    length: float | None = None
    """The sum of the buckets' key."""
    members: Any = None
    """In a bucket's step, the "source", "index" and "length" of each sample."""
    fixed: tuple[int, int] | None = None
    """Where shapes are fixed: the bucket's bound, and the greatest length in this batch."""


class Ticket(NamedTuple):
    """One batch of one rank."""

    draws: Draws
    real: int
    """How many of the draws count. The rest are padding, or repeats that keep the ranks in step."""
    step: int
    part: int
    """Which of the step's batches this is, counted over all ranks."""
    after: Position | None
    """Where this batch leads, if it completes its step."""
    ends_epoch: bool
    shape: Shape


@dataclass(frozen=True, kw_only=True)
class Schedule:
    stream: Stream
    global_batch: int
    drop_last: bool
    topology: Ranks = Ranks()  # noqa: RUF009
    accumulate: int = 1
    pad_last: bool = False
    fills_batches: bool = False
    """Whether a short step fills one batch after another, so that batches don't depend on the number of ranks."""
    takes_turns: bool = False
    """Whether, in stored order, each accumulated batch of all ranks is consecutive, as a gathered evaluation needs."""
    sample_limit: int | None = None
    """Epochs end after this many samples."""
    drop_unit: int | None = None
    """With `drop_last`, a last short step keeps its whole multiples of this. By default it is dropped."""
    skips: Mapping[int, int] = field(default_factory=dict)
    """Standing orders: on reaching this step, jump over so many steps' samples."""
    rewinds: bool = False
    """Whether each epoch of an endless stream starts at its first sample again."""
    repeats_first_epoch: bool = False
    """For evaluation, which should see the same samples and augmentations every time."""

    @property
    def batch_size(self) -> int:
        return self.global_batch // (self.topology.world_size * self.accumulate)

    @property
    def usual_batch_size(self) -> int:
        """For deciding how much to read at once."""
        return self.batch_size

    def steps_in(self, samples: int) -> int:
        whole, short = self._cut(samples)
        return whole + len(short)

    def batches_in(self, samples: int) -> int:
        """The batches that each rank takes."""
        whole, short = self._cut(samples)
        return whole * self.accumulate + sum(map(self._batches_in_step, short))

    def repeats_from(self, position: Position) -> int:
        """The samples that come twice in this epoch, because a rank would otherwise have no batch."""
        short = () if self.pad_last else self._cut(self.samples_left(position))[1]
        return sum(max(0, self._batches_in_step(size) * self.topology.world_size - size) for size in short)

    @property
    def leaves_a_rank_out(self) -> bool:
        """Whether a rank may have no sample of its own in the whole first epoch."""
        return self.stream.size(0) < self.topology.world_size

    def samples_left(self, position: Position) -> int:
        size = self.stream.size(position.epoch)
        if self.sample_limit is not None:
            size = min(size, self.sample_limit)
        return max(0, size - position.offset)

    def settle(self, position: Position) -> Position:
        """Where the next step really starts: after a standing skip, and in the next epoch if this one has no step."""
        position = self.jump(position, 0)
        if (due := self.skips.get(position.step, 0)) > position.skipped:
            position = self.jump(position, due - position.skipped)._replace(skipped=due)
        return position

    def jump(self, position: Position, steps: int) -> Position:
        """Move over the samples of so many steps, in constant time. The count of steps taken stays."""
        whole, short = self._cut(self.samples_left(position))
        if steps >= whole + len(short):
            steps -= whole + len(short)
            drawn = position.drawn + whole * self.global_batch + sum(short)
            position = position._replace(epoch=position.epoch + 1, offset=0)
            # A change of size takes effect at the next epoch, so all later ones are alike.
            whole, short = self._cut(self.samples_left(position))
            epochs, steps = divmod(steps, whole + len(short))
            drawn += epochs * (whole * self.global_batch + sum(short))
            position = position._replace(epoch=position.epoch + epochs, drawn=0 if self.rewinds else drawn)
        moved = min(steps, whole) * self.global_batch + sum(short[: max(0, steps - whole)])
        return position._replace(offset=position.offset + moved, drawn=position.drawn + moved)

    def advance(self, position: Position, steps: int) -> Position:
        """Where taking so many steps leads."""
        target, position = position.step + steps, self.settle(position)
        for stop in sorted({target, *self._stops}):
            if position.step < stop <= target:
                position = self.settle(self.jump(position, stop - position.step)._replace(step=stop, skipped=0))
        return position

    def end_of_epoch(self, position: Position) -> Position:
        """Where the last step of this position's epoch leads."""
        epoch = position.epoch
        while position.epoch == epoch:
            position = self.advance(position, min(self.steps_in(self.samples_left(position)), self._calm(position)))
        return position

    def rewound(self, position: Position) -> Position:
        """The start of this epoch. An endless stream goes on where it is."""
        return position._replace(offset=0)

    def after_epoch(self, end: Position) -> Position:
        """Where the next pass starts, after one whose last step has led to `end`."""
        return Position() if self.repeats_first_epoch else end

    def epochs(self, start: Position) -> Iterator[Iterator[Ticket]]:
        """This rank's batches from a settled position on, an epoch at a time, without end."""
        while True:
            yield self.tickets(start)
            start = self.after_epoch(self.end_of_epoch(start))

    def first_of(self, position: Position) -> int:
        """The next position of the stream."""
        return position.drawn if self.stream.endless else position.offset

    def whole_step(self, position: Position) -> Draws:
        """The draws of all ranks in the step that starts here."""
        whole, short = self._cut(self.samples_left(position))
        size = self.global_batch if whole else short[0]
        return self.stream.draws(position.epoch, self.first_of(position) + np.arange(size))

    def tickets(self, position: Position) -> Iterator[Ticket]:
        """This rank's batches, from a settled position to the end of its epoch."""
        epoch = position.epoch
        # Each source of an endless stream is shuffled on its own, with a fixed cost for each call.
        shares = self.topology.world_size * (min(len(self.stream.tracks), 4) if self.stream.endless else 1)
        while position.epoch == epoch:
            whole, short = self._cut(self.samples_left(position))
            slab = min(_SLAB_POSITIONS * shares, _SLAB_POSITIONS_OF_ALL_RANKS) // self.global_batch
            steps = max(1, min(whole, slab, self._calm(position)))
            after = self.advance(position, steps)
            if whole:
                yield from self._whole_steps(position, steps, after)
            else:
                yield from self._short_step(position, short[0], after)
            position = after

    def positions(self, position: Position) -> Generator[Ints, None, Position]:
        """The positions of those batches, many at a time. It returns where they lead."""
        epoch = position.epoch
        slab = _SLAB_POSITIONS * self.topology.world_size // self.global_batch
        while position.epoch == epoch:
            whole, short = self._cut(self.samples_left(position))
            steps = max(1, min(whole, slab, self._calm(position)))
            if whole:
                yield self._dealt_steps(position, steps)
            else:
                yield from (self.first_of(position) + places for _, places, _ in self._short_batches(short[0]))
            position = self.advance(position, steps)
        return position

    def _dealt_steps(self, position: Position, steps: int) -> Ints:
        shuffled = self.stream.is_shuffled(position.epoch)
        turns = self.accumulate if self.takes_turns and not shuffled else 1
        return deal(
            self.first_of(position), steps * turns, self.global_batch // turns, self.topology, shuffled=shuffled
        )

    def _slot(self, part: int, batches: int) -> int:
        """Which stretch of its step a batch takes, if each rank has so many."""
        return part % batches * self.topology.world_size + part // batches if self.takes_turns else part

    def _whole_steps(self, position: Position, steps: int, end: Position) -> Iterator[Ticket]:
        epoch, offset, step, drawn, *_ = position
        size, accumulate = self.batch_size, self.accumulate
        draws = self.stream.draws(epoch, self._dealt_steps(position, steps))
        # Small batches are many, so their tickets are put together without a loop in Python.
        batches = draws.reshape(3, steps * accumulate, size, *draws.shape[2:]).swapaxes(0, 1)
        done = np.arange(steps)
        moved = (done[:-1] + 1) * self.global_batch
        offsets, counts = (offset + moved).tolist(), (drawn + moved).tolist()
        places = zip(repeat(epoch), offsets, count(step + 1), counts, repeat(0), repeat(None))
        afters: list[Any] = [None] * len(batches)
        afters[accumulate - 1 :: accumulate] = [*map(tuple.__new__, repeat(Position), places), end]
        numbers = (step + done).repeat(accumulate).tolist()
        parts = cycle(range(self.topology.rank * accumulate, (self.topology.rank + 1) * accumulate))
        ends = chain(repeat(False, len(batches) - 1), [end.epoch != epoch])
        shapes = repeat(Shape(self.global_batch, accumulate))
        return map(tuple.__new__, repeat(Ticket), zip(batches, repeat(size), numbers, parts, afters, ends, shapes))

    def _short_step(self, position: Position, size: int, end: Position) -> Iterator[Ticket]:
        batches = list(self._short_batches(size))
        for part, places, real in batches:
            draws = self.stream.draws(position.epoch, self.first_of(position) + places)
            after = end if part == batches[-1][0] else None
            ends_epoch = after is end and end.epoch != position.epoch
            yield Ticket(draws, real, position.step, part, after, ends_epoch, Shape(size, len(batches)))

    def _short_batches(self, size: int) -> Iterator[tuple[int, Ints, int]]:
        """For each of this rank's batches in a short step: its part, its places in the step, and how many count."""
        batches = self._batches_in_step(size)
        parts = batches * self.topology.world_size
        least, longer = divmod(size if self.pad_last else max(size, parts), parts)
        for number in range(batches):
            part = self.topology.rank * batches + number
            slot = self._slot(part, batches)
            places = share = slot * least + min(slot, longer) + np.arange(least + (slot < longer))
            if self.fills_batches:
                start = slot * self.batch_size
                places = share = np.arange(start, max(min(start + self.batch_size, size), start + 1))
            if self.pad_last:
                places = np.concatenate([share, np.arange(self.batch_size - len(share))])
            yield part, places % size, int(np.count_nonzero(share < size))

    @property
    def _stops(self) -> Iterable[int]:
        """The steps at which something changes."""
        return self.skips

    def _calm(self, position: Position) -> int:
        """The steps until the next of those."""
        return min((step - position.step for step in self._stops if step > position.step), default=sys.maxsize)

    def _batches_in_step(self, size: int) -> int:
        return -(-size // (self.batch_size * self.topology.world_size))

    def _cut(self, samples: int) -> tuple[int, tuple[int, ...]]:
        """The count of whole steps in so many samples, and the sizes of the short steps that follow."""
        whole, rest = divmod(samples, self.global_batch)
        if self.drop_last:
            rest -= rest % (self.drop_unit or self.global_batch)
        if not rest:
            return whole, ()
        lacking = self.topology.world_size - rest
        if lacking > 0 and whole and self.batch_size > 1 and not (self.pad_last or self.fills_batches):
            # The step before gives up a few samples, so that no rank is left without a batch.
            return whole - 1, (self.global_batch - lacking, rest + lacking)
        return whole, (rest,)
