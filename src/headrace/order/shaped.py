"""Schedules whose steps differ in size, or that the ranks don't divide. Shares are then uneven by one."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from headrace.order import Ints
from headrace.order.dealing import in_order_of_lanes
from headrace.order.schedule import Position, Schedule, Shape, Ticket
from headrace.order.streams import Draws

Ramp = tuple[tuple[int, int], ...]
"""Ascending steps, from 0, each with the size of the steps from there on."""

_OWN_POSITIONS_AT_ONCE, _ALL_POSITIONS_AT_ONCE, _STEPS_AT_ONCE = 8192, 1 << 18, 128


class StepKind(NamedTuple):
    """A kind of step."""

    size: int
    """When it is full."""
    ceiling: int = 0
    """The most samples in a batch. With 0, the schedule's `accumulate` says how a step is cut."""
    bound: float = 0
    """The greatest length of a sample, if that is known."""


class Step(NamedTuple):
    form: StepKind
    positions: Ints
    after: Position
    members: Any = None


class _Batch(NamedTuple):
    part: int
    places: Ints
    real: int


def size_at(ramp: Ramp, step: int) -> int:
    return next(size for first, size in reversed(ramp) if first <= step)


@dataclass(frozen=True, kw_only=True)
class Shaped(Schedule, ABC):
    """`global_batch` is only the largest step here."""

    @property
    @abstractmethod
    def forms(self) -> Sequence[StepKind]: ...

    @abstractmethod
    def steps(self, position: Position) -> Iterator[Step]:
        """From a settled position to the end of its epoch."""

    @abstractmethod
    def census(self, position: Position) -> Iterable[tuple[StepKind, int, float]]:
        """Of this position's whole epoch: each form and size of step, and how many there are."""

    @property
    def has_lengths(self) -> bool:
        return False

    @property
    def batch_size(self) -> int:
        return max(map(self._largest_share, self.forms))

    @property
    def leaves_a_rank_out(self) -> bool:
        return all(size < self.topology.world_size for _, size, count in self.census(Position()) if count)

    def batches_of(self, form: StepKind, size: int | None = None) -> int:
        """Each rank's, in a full step or a shorter one."""
        ranks = self.topology.world_size
        if size is not None and size < form.size:
            return -(-size // (ranks * self._largest_share(form)))
        return -(-form.size // (ranks * form.ceiling)) if form.ceiling else self.accumulate

    def steps_in_epoch(self, position: Position) -> int:
        return round(sum(count for _, _, count in self.census(position)))

    def batches_in_epoch(self, position: Position) -> int:
        return round(sum(count * self.batches_of(form, size) for form, size, count in self.census(position)))

    def repeats_from(self, position: Position) -> int:
        census, ranks = () if self.pad_last else self.census(position), self.topology.world_size
        return round(sum(count * max(0, self.batches_of(form, size) * ranks - size) for form, size, count in census))

    def epochs(self, start: Position) -> Iterator[Iterator[Ticket]]:
        """Each must be used up before the next is asked for."""

        def epoch(position: Position) -> Iterator[Ticket]:
            for ticket in self.tickets(position):
                reached[0] = ticket.after or reached[0]
                yield ticket

        reached = [start]
        while True:
            yield epoch(start)
            start = self.after_epoch(reached[0])

    def whole_step(self, position: Position) -> Draws:
        return self.stream.draws(position.epoch, next(self.steps(position)).positions)

    def tickets(self, position: Position) -> Iterator[Ticket]:
        epoch, number, has_lengths = position.epoch, position.step, self.has_lengths
        for group, positions in self._groups(position):
            draws, start = self.stream.draws(epoch, positions), 0
            for step, batches in group:
                lengths = step.members["length"] if has_lengths else None
                length = None if lengths is None else float(lengths.sum())
                shape = Shape(len(step.positions), len(batches), length, step.members)
                for batch in batches:
                    if self.pad_last and lengths is not None and type(step.form.bound) is int and step.form.bound:
                        shape = shape._replace(fixed=(step.form.bound, int(lengths[batch.places].max())))
                    after, stop = step.after if batch is batches[-1] else None, start + len(batch.places)
                    ends_epoch = after is not None and after.epoch != epoch
                    yield Ticket(draws[:, start:stop], batch.real, number, batch.part, after, ends_epoch, shape)
                    start = stop
                number += 1

    def positions(self, position: Position) -> Generator[Ints, None, Position]:
        for group, positions in self._groups(position):
            position = group[-1][0].after
            yield positions
        return position

    def _groups(self, position: Position) -> Iterator[tuple[list[tuple[Step, list[_Batch]]], Ints]]:
        """Several steps with this rank's batches, and their positions. The order costs less for many at once."""
        most = min(_OWN_POSITIONS_AT_ONCE * self.topology.world_size, _ALL_POSITIONS_AT_ONCE)
        by_lane = self.topology.nodes > 1 and self.stream.is_shuffled(position.epoch)
        group, held = [], 0
        for step in self.steps(position):
            group.append((step, self._dealt(step, by_lane=by_lane)))
            held += len(step.positions)
            if held >= most or len(group) == _STEPS_AT_ONCE or step.after.epoch != position.epoch:
                yield group, np.concatenate([each.positions[batch.places] for each, own in group for batch in own])
                group, held = [], 0

    def _dealt(self, step: Step, *, by_lane: bool) -> list[_Batch]:
        size, ranks = len(step.positions), self.topology
        count = self.batches_of(step.form, size)
        order = in_order_of_lanes(step.positions) if by_lane else np.arange(size)
        parts, batches = count * ranks.world_size, []
        # A node's ranks take turns through its stretch of the step, so that each has all of the node's lanes.
        together = parts // ranks.nodes if by_lane else 1
        for part in range(ranks.rank * count, (ranks.rank + 1) * count):
            slot = part if by_lane else self._slot(part, count)
            first, turn = slot - slot % together, slot % together
            places = order[first * size // parts + turn : (first + together) * size // parts : together]
            real, least = len(places), self._largest_share(step.form) if self.pad_last else 1
            if real < least:
                places = np.append(places, (part + np.arange(least - real)) % size)
            batches.append(_Batch(part, places, real))
        return batches

    def _largest_share(self, form: StepKind) -> int:
        return -(-form.size // (self.topology.world_size * self.batches_of(form)))


@dataclass(frozen=True, kw_only=True)
class Ramped(Shaped):
    """Steps of consecutive positions."""

    ramp: Ramp
    ceiling: int = 0

    @property
    def forms(self) -> Sequence[StepKind]:
        return [StepKind(size, self.ceiling) for _, size in self.ramp]

    def plain_at(self, position: Position) -> Schedule:
        """For one rank, as if the size never changed again."""
        size = size_at(self.ramp, position.step)
        return Schedule(stream=self.stream, global_batch=size, drop_last=self.drop_last, rewinds=self.rewinds)

    def jump(self, position: Position, steps: int) -> Position:
        return self.plain_at(position).jump(position, steps)

    def end_of_epoch(self, position: Position) -> Position:
        return list(self._spans(position))[-1][-1]

    def steps(self, position: Position) -> Iterator[Step]:
        for start, form, size, count, end in self._spans(position):
            epoch, offset, step, drawn, *_ = start
            positions = self.first_of(start) + np.arange(size)
            for done in range(1, count + 1):
                after = (
                    end if done == count else Position(epoch, offset + done * size, step + done, drawn + done * size)
                )
                yield Step(form, positions + (done - 1) * size, after)

    def census(self, position: Position) -> Iterable[tuple[StepKind, int, float]]:
        alone = Ramped(
            stream=self.stream, global_batch=0, drop_last=self.drop_last, ramp=self.ramp, ceiling=self.ceiling
        )
        start = alone.settle(Position(position.epoch, step=self._first_step(position)))
        return [(form, size, count) for _, form, size, count, _ in alone._spans(start)]

    @property
    def _stops(self) -> Iterable[int]:
        return [*self.skips, *(step for step, _ in self.ramp)]

    def _spans(self, position: Position) -> Iterator[tuple[Position, StepKind, int, int, Position]]:
        """To the end of the epoch, each series of equal steps: its start, form, size, count and end."""
        epoch = position.epoch
        while position.epoch == epoch:
            form, left = StepKind(size_at(self.ramp, position.step), self.ceiling), self.samples_left(position)
            count = max(1, min(left // form.size, self._calm(position)))
            start, position = position, self.advance(position, count)
            yield start, form, min(form.size, left), count, position

    def _first_step(self, position: Position) -> int:
        """Of this position's epoch, had nothing been skipped."""
        step, left = position.step, position.offset
        for (first, size), (stop, _) in reversed(list(pairwise([*self.ramp, (step + 1, 0)]))):
            if first < step <= stop:
                back = min(step - first, left // size)
                step, left = step - back, left - back * size
        return step
