"""Has the Trainer follow a loader whose steps differ: the tickets say where a step and an epoch end."""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING

from headrace.compat import lightning
from headrace.errors import HeadraceError
from headrace.loading.hosts import Host
from headrace.loading.session import Session
from headrace.loading.shaping import fixed_count
from headrace.order.schedule import Position, Ticket
from headrace.order.shaped import Ramped, Shaped
from headrace.topology import Topology

_MOST_STEPS_COUNTED = 1 << 14

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer


class Steering:
    """Lightning would step and zero the gradients by the batch's number, and give every epoch one length."""

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._ticket: Ticket | None = None
        self._limit: float = math.inf
        self.length = 0
        """The batches in the whole of this epoch, before any limit."""
        self._undo = [lightning.estimate_steps_with(trainer, self._steps_in_epochs)]
        module = trainer.lightning_module
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise HeadraceError(
                "With buckets, a ramp or a ceiling, training_step must take one batch, and not dataloader_iter. To "
                "step the optimizer yourself, use manual optimization and the loader's ends_step."
            )
        if trainer.strategy.handles_gradient_accumulation:
            if (
                count := fixed_count(self._schedule, type(trainer.strategy).__name__)
            ) != trainer.accumulate_grad_batches:
                raise HeadraceError(
                    f"{type(trainer.strategy).__name__} has fixed the accumulation before it saw this loader. Pass "
                    f"Trainer(accumulate_grad_batches={count}), or give fit() the loader or a StreamingDataModule."
                )
        elif module.automatic_optimization:
            self._undo += lightning.accumulate_by(trainer, self._place_in_step)

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def begin_epoch(self) -> None:
        self.length = len(self._session)
        self._limit = self._limit_of(self.length)
        lightning.set_epoch_length(self._trainer, int(min(self.length, self._limit)))

    def resume_epoch(self, batches: int, length: int) -> int:
        """So many of an epoch's batches had been taken. Returns how many that is on these ranks."""
        self.begin_epoch()
        batches = max(1, batches * self.length // length)
        lightning.set_epoch_length(self._trainer, max(int(self._trainer.num_training_batches), batches + 1))
        return batches

    def before_batch(self, ticket: Ticket) -> None:
        """The length is put right where it was only an estimate, as after a skip. A limit waits for its step's end."""
        trainer, self._ticket = self._trainer, ticket
        if len(lightning.training_loaders(trainer)) > 1:
            raise HeadraceError(
                "A loader with buckets, a ramp or a ceiling decides where steps end, so it must be the only one for "
                "training. Mix the data in a CombinedStreamingDataset."
            )
        if (number := lightning.current_progress(trainer).batches + 1) == 1:
            self.begin_epoch()
        lightning.tell_rate_finder(trainer, self._place_in_step)
        is_last = ticket.ends_epoch or (ticket.after is not None and number >= self._limit)
        lightning.set_epoch_length(trainer, number if is_last else max(int(trainer.num_training_batches), number + 1))

    @property
    def _schedule(self) -> Shaped:
        schedule = self._session.schedule
        assert isinstance(schedule, Shaped)
        return schedule

    def _place_in_step(self) -> tuple[int, int]:
        ticket = self._ticket
        return (ticket.part % ticket.shape.batches, ticket.shape.batches) if ticket else (0, 1)

    def _limit_of(self, length: int) -> float:
        limit = self._trainer.limit_train_batches
        return limit if isinstance(limit, int) else math.inf if limit == 1 else int(length * limit)

    def _steps_in_epochs(self, epochs: int) -> int:
        schedule, position, counted = self._schedule, Position(), 0
        last_change = max([0, *schedule.skips, *(dict(schedule.ramp) if isinstance(schedule, Ramped) else ())])
        while position.epoch < epochs:
            start = schedule.settle(position)
            batches = schedule.batches_in_epoch(start._replace(offset=1))  # In mid-epoch it reads nothing.
            if (limit := self._limit_of(batches)) < batches:
                position = self._after_batches(start, limit)
                counted += position.step - start.step
            elif isinstance(schedule, Ramped):
                position = schedule.end_of_epoch(start)
            else:
                stop = start.step + schedule.steps_in_epoch(start)
                for at in sorted(schedule.skips):
                    stop = max(at, stop - schedule.skips[at]) if start.step < at < stop else stop
                position = Position(start.epoch + 1, step=stop)
            if start.step >= last_change and (limit >= batches or counted > _MOST_STEPS_COUNTED):
                return position.step + (position.step - start.step) * (epochs - position.epoch)
        return position.step

    def _after_batches(self, position: Position, limit: float) -> Position:
        """The start of the next epoch, if this one ends after so many batches."""
        schedule, epoch = self._schedule, position.epoch
        for step in schedule.steps(position):
            position, limit = step.after, limit - schedule.batches_of(step.form, len(step.positions))
            if limit <= 0:
                break
        return schedule.rewound(position)._replace(epoch=epoch + 1) if position.epoch == epoch else position


def fix_accumulation(trainer: Trainer, session: Session) -> lightning.Undo:
    """Before a strategy such as DeepSpeed reads the Trainer's count, once and for all."""
    before = trainer.accumulate_grad_batches
    session.open(Host(topology=Topology.detect(trainer), accumulate=before))
    trainer.accumulate_grad_batches = fixed_count(session.schedule, type(trainer.strategy).__name__)
    return lambda: setattr(trainer, "accumulate_grad_batches", before)
