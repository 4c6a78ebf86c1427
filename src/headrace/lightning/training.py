"""The Trainer as a host. It commits a step when the optimizer takes one, since gradients are not saved."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from headrace.compat import lightning
from headrace.errors import HeadraceError
from headrace.lightning import random_states
from headrace.lightning.entry import DUE_WORK, EPOCH_END, EPOCH_PLATEAU, SCHEDULERS, STEP_PLATEAU, VALIDATION, Entry
from headrace.lightning.feeds import TrainingFeed

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer


class TrainingRun:
    """Follows one call of `fit`, so that a checkpoint from any moment says where the last step left everything."""

    def __init__(self, trainer: Trainer, accumulation: int) -> None:
        self._trainer, self.feeds = trainer, list[TrainingFeed]()
        self._automatic = trainer.lightning_module.automatic_optimization
        self._pulls = "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
        self._first_accumulation = self._accumulation = accumulation
        self.progress = replace(lightning.current_progress(trainer), batches=0)
        self.global_step = trainer.global_step
        self._alone = self._in_step = self._in_batch = self._validating = self._optimizer_moved = False
        self._due: set[str] = set()
        self._scheduler_counts = self._count_schedulers()
        self._random = random_states.current(trainer.strategy.root_device)
        self._last_entry: Entry | None = None
        hooks = [getattr(each, "register_step_post_hook", None) for each in trainer.optimizers if self._automatic]
        self._hooks = [register(self._note_optimizer_step) for register in hooks if register]

    def follow(self, feeds: Sequence[TrainingFeed], accumulation: int) -> None:
        """Take these loaders on. From now on only this run moves their positions."""
        self.feeds, self._alone = list(feeds), len(lightning.training_loaders(self._trainer)) == 1
        self._accumulation = accumulation
        for feed in feeds:
            feed.taken.clear()
            self._open(feed)

    def resume(self, entry: Entry, due: Sequence[str]) -> None:
        self.progress, self._due = entry.progress, set(due)
        counts = self._count_schedulers()
        self._scheduler_counts = [
            each if number in entry.waiting_schedulers else -1 for number, each in enumerate(counts)
        ]
        self._random = random_states.current(self._trainer.strategy.root_device)

    def close(self) -> None:
        """The entry stays as it is now, whatever is done with the loaders afterwards."""
        self._last_entry = self.entry()
        self._note_random_state()
        for hook in self._hooks:
            hook.remove()
        for feed in self.feeds:
            feed.close()

    @property
    def is_open(self) -> bool:
        return self._last_entry is None

    def before_batch(self) -> None:
        self.all_done()
        can_change = self._automatic and (not self._in_step or self._first_accumulation == 1)
        if can_change and self._trainer.accumulate_grad_batches != self._accumulation:
            self._accumulation = self._trainer.accumulate_grad_batches
            for feed in self.feeds:
                self._open(feed)

    def batch_started(self) -> None:
        self.all_done()
        self._in_step = self._in_batch = True
        self._scheduler_counts = self._count_schedulers()
        taken = self.feeds[0].taken
        if self._alone and not self._pulls and taken and taken[0].ends_epoch:
            lightning.make_batch_the_last(self._trainer)

    def batch_ended(self) -> None:
        self._count_batch()
        self._due.discard(SCHEDULERS)
        self.global_step, self._optimizer_moved = self._trainer.global_step, False

    def validation_started(self) -> None:
        self._note_random_state()
        self._validating = True

    def validation_ended(self) -> None:
        self._validating = False
        self._due.discard(VALIDATION)

    def epoch_ended(self) -> None:
        if self._in_batch and self._trainer.is_last_batch:  # An on_train_batch_start that returned -1.
            self._in_batch = False
            self._end_step(stepped=False, ends_epoch=True)
        if EPOCH_PLATEAU in self._due:
            self._due = {EPOCH_PLATEAU}
        else:  # The run is stopping in mid-epoch.
            self.all_done()

    def all_done(self) -> None:
        """Nothing is left of the work that follows the last step."""
        self._note_random_state()
        self._due = set()

    def entry(self) -> Entry:
        """Without what must be asked of other ranks."""
        if self._last_entry:
            return self._last_entry
        if self._has_stepped:  # As in lr_scheduler_step, or in a signal's handler.
            self._count_batch()
        schedule, counts = self.feeds[0].session.schedule, self._count_schedulers()
        steering = self.feeds[0].steering
        accumulation = self._first_accumulation if steering else self._trainer.accumulate_grad_batches
        return Entry(
            progress=self.progress,
            loaders=[feed.session.state.to_dict() for feed in self.feeds],
            accumulate=schedule.accumulate,
            batch_samples=schedule.global_batch // schedule.accumulate,
            epoch_batches=steering.length if steering else 0,
            changed_accumulation=0 if accumulation == self._first_accumulation else accumulation,
            due=[each for each in DUE_WORK if each in self._due],
            waiting_schedulers=[number for number, each in enumerate(counts) if each == self._scheduler_counts[number]],
        )

    def entry_for(self, checkpoint: dict[str, Any]) -> Entry:
        entry, trainer = self.entry(), self._trainer
        if self._optimizer_moved and trainer.global_step == self.global_step:
            lightning.count_step_in(checkpoint)
        if self.is_open:
            self._note_random_state()
        metrics = lightning.known_metrics(trainer, with_epoch_so_far=EPOCH_PLATEAU in entry.due)
        return replace(entry, metrics=metrics, random=random_states.of_all_ranks(trainer, self._random))

    @property
    def _has_stepped(self) -> bool:
        return self._optimizer_moved or self._trainer.global_step != self.global_step

    def _open(self, feed: TrainingFeed) -> None:
        """Steps stay planned as they were, or batch by batch, and the session merges them as the optimizer steps."""
        host, count = feed.session.host, int(min(self._trainer.num_training_batches, len(feed)))
        host = replace(host, commits=True, batch_limit=count if count < len(feed) and not feed.steering else None)
        if self._automatic:
            host = replace(host, accumulate=self._first_accumulation, window=1)
        if self._automatic and self._accumulation != self._first_accumulation:
            if feed.session.batching.global_batch_size or feed.steering:
                raise HeadraceError(
                    f"A callback changes accumulate_grad_batches to {self._accumulation}, which would change the "
                    f"global_batch_size. Give batch_size={feed.session.batch_size} in its place."
                )
            limit = host.batch_limit if self._first_accumulation == 1 else count
            host = replace(host, accumulate=1, window=self._accumulation, batch_limit=limit)
        feed.session.open(host)

    def _count_batch(self) -> None:
        """The batch under way has been trained on."""
        if not self._in_batch:
            return
        self._in_batch, first = False, self.feeds[0]
        if self._alone and not self._pulls and not first.taken:
            raise HeadraceError(
                "The Trainer has trained on a batch that headrace did not see it take, so the position would be wrong. "
                "Something wraps the loader or replaces its iterator. Remove it, or upgrade headrace."
            )
        for feed in self.feeds:
            # A step that pulls its own batches has trained on all that it took.
            for _ in range(len(feed.taken) if self._pulls else min(1, len(feed.taken))):
                feed.trained = feed.taken.popleft()
        ends_epoch = self._trainer.is_last_batch or bool(self._alone and first.trained and first.trained.ends_epoch)
        is_whole = all(feed.trained is None or feed.trained.after for feed in self.feeds)
        if ends_epoch or (self._has_stepped and is_whole):
            self._end_step(stepped=self._has_stepped, ends_epoch=ends_epoch)
        elif self._has_stepped and self._automatic and self._alone and not self._pulls:
            raise HeadraceError(
                "accumulate_grad_batches has changed after a step's first batch was taken, so the position can't be "
                "kept. Change it in on_train_epoch_start or on_train_batch_end, or leave it at 1 in Trainer(...)."
            )

    def _end_step(self, *, stepped: bool, ends_epoch: bool) -> None:
        trainer = self._trainer
        for feed in self.feeds:
            session, ticket, epoch = feed.session, feed.trained, feed.session.position.epoch
            is_cut_short = ticket is not None and ticket.after is None
            if ticket and ticket.after:
                session.commit(ticket)
            if self._alone and session.position.epoch != epoch:
                ends_epoch = True
            elif ends_epoch and (self._alone or is_cut_short or session.position.offset):
                session.end_epoch(after_part_of_a_step=stepped and is_cut_short)
            feed.trained = None
            if ends_epoch:
                feed.is_spent = False
                feed.taken.clear()
        self._in_step, self._due = False, {SCHEDULERS, VALIDATION, STEP_PLATEAU}
        self.progress = lightning.current_progress(trainer)
        if ends_epoch:
            if lightning.make_batch_the_last(trainer) and not self._pulls:
                lightning.step_schedulers(trainer, "epoch", plateau=False)
            self._due |= {EPOCH_END, EPOCH_PLATEAU}
            self.progress = replace(self.progress, epoch=trainer.current_epoch + 1, batches=0)

    def _note_optimizer_step(self, *_: Any) -> None:
        self._optimizer_moved = self._in_batch and not self._trainer.strategy.handles_gradient_accumulation

    def _note_random_state(self) -> None:
        """A resume goes back to the last step, or to the work after it that is still due."""
        if self._due and not self._validating:
            self._random = random_states.current(self._trainer.strategy.root_device)

    def _count_schedulers(self) -> list[int]:
        return [getattr(each.scheduler, "last_epoch", 0) for each in self._trainer.lr_scheduler_configs]
