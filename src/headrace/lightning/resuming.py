"""Puts a Trainer where a checkpoint or an earlier `fit` left it, and does the work that was still due there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from headrace.compat import lightning
from headrace.compat.lightning import Progress
from headrace.errors import HeadraceError, brief, log, warn
from headrace.lightning import random_states
from headrace.lightning.entry import EPOCH_END, EPOCH_PLATEAU, SCHEDULERS, STEP_PLATEAU, VALIDATION, Entry
from headrace.lightning.feeds import TrainingFeed
from headrace.lightning.training import TrainingRun
from headrace.loading.matching import OtherDataError, OtherSourceError
from headrace.loading.state_checks import checked_state

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer


def first_epoch_of(entry: Entry) -> int:
    """The epoch that the Trainer goes on in."""
    return entry.progress.epoch - (EPOCH_END in entry.due)


def load_positions(trainer: Trainer, feeds: Sequence[TrainingFeed], entry: Entry, *, may_differ: bool) -> Entry:
    """Returns the entry with the counters that suit these loaders. With `may_differ`, other data starts a new epoch."""
    if len(entry.loaders) != len(feeds):
        raise HeadraceError(
            f"This checkpoint has the positions of {len(entry.loaders)} training loader(s), but there are "
            f"{len(feeds)} now. Use the same ones. To change sources, mix them in a CombinedStreamingDataset."
        )
    progress, states = entry.progress, list(map(checked_state, entry.loaders))
    for feed, state in zip(feeds, states, strict=True):
        try:
            feed.session.load(state)
        except OtherDataError as error:
            # Starting a mixture again for the sake of one source would replay the others.
            if not may_differ or (isinstance(error, OtherSourceError) and feed.session.stream.endless):
                raise
            log.info("The training data is new from step %d, and starts at its beginning.", trainer.global_step)
            progress = replace(progress, epoch=progress.epoch + bool(progress.batches), batches=0)
            feed.session.open(replace(feed.session.host, seed=state.seed))
            feed.session.start_at(progress.epoch, trainer.global_step)
        if entry.version == 1 and trainer.lightning_module.automatic_optimization:
            feed.session.count_steps_from(trainer.global_step)
    if progress == entry.progress and progress.batches:
        progress = _recounted(trainer, feeds, entry, states[0].position.epoch, states[0].anchor.pace.global_batch)
    for feed in feeds:
        is_over = progress.batches > 0 and not feed.session.position.offset
        feed.is_spent = is_over and lightning.combining_mode(trainer) == "max_size"
    return replace(entry, progress=progress, due=entry.due if progress.epoch == entry.progress.epoch else [])


def take_over(trainer: Trainer, feeds: Sequence[TrainingFeed], replaced: Sequence[TrainingFeed], entry: Entry) -> Entry:
    """Go on from the loaders that these replace, after a reload or in a further call of `fit`."""
    if len(feeds) != len(replaced):
        progress = entry.progress
        return replace(entry, progress=replace(progress, epoch=progress.epoch + bool(progress.batches), batches=0))
    if all(new.session is old.session and new.session.is_placed for new, old in zip(feeds, replaced, strict=True)):
        return entry  # The user has moved them in between.
    return load_positions(trainer, feeds, entry, may_differ=True)


def reloads_at(trainer: Trainer, entry: Entry) -> bool:
    every = trainer.reload_dataloaders_every_n_epochs
    return bool(
        every and not entry.progress.batches and not first_epoch_of(entry) % every and EPOCH_END not in entry.due
    )


def _recounted(trainer: Trainer, feeds: Sequence[TrainingFeed], entry: Entry, epoch: int, step_size: int) -> Progress:
    """The epoch's batches are counted anew if they have another size now, or if more are left than the count allows."""
    session, progress = feeds[0].session, entry.progress
    is_alone = len(lightning.training_loaders(trainer)) == 1
    offset, position, schedule = session.position.offset, session.settle(), session.schedule
    if is_alone and position.epoch > epoch:
        return replace(progress, epoch=progress.epoch + position.epoch - epoch, batches=0)
    if is_alone and not offset:  # The data has changed so that its epoch starts again.
        return replace(progress, batches=0)
    if steering := feeds[0].steering:
        done, length = (progress.batches, entry.epoch_batches) if entry.epoch_batches else (offset, session.plan.size)
        return replace(progress, batches=steering.resume_epoch(done, length))
    was, now = entry.batch_samples or step_size // entry.accumulate, schedule.global_batch // schedule.accumulate
    in_step, batches = schedule.accumulate * (session.host.window or 1), progress.batches
    if (was, entry.accumulate) != (now, schedule.accumulate) or entry.epoch_batches:
        batches = (offset if is_alone else batches * was) // now // in_step * in_step
    most = int(trainer.num_training_batches) - schedule.batches_in(schedule.samples_left(position))
    if is_alone and session.host.batch_limit is None and batches > most:
        batches = max(0, most) // in_step * in_step
    return replace(progress, batches=batches)


class Resume:
    """From `on_train_start` until the first batch. After a further call of `fit`, nothing is due or restored."""

    def __init__(self, trainer: Trainer, entry: Entry, run: TrainingRun | None, *, is_from_file: bool) -> None:
        self._trainer, self._entry, self._run, self._is_from_file = trainer, entry, run, is_from_file
        self._is_restored = False
        self.undo: list[lightning.Undo] = []
        progress, ends_epoch = entry.progress, EPOCH_END in entry.due
        lightning.restore_metrics(trainer, {name: torch.tensor(value) for name, value in entry.metrics.items()})
        if ends_epoch:
            progress = replace(progress, epoch=progress.epoch - 1, batches=int(trainer.num_training_batches))
        self._progress = progress
        self.due = entry.due if progress.batches else []
        begun = is_from_file and progress.batches > 0
        self.undo.append(lightning.continue_at(trainer, progress, begun=begun, then=self._before_first_batch))
        if run:
            run.resume(entry, self.due)
        if EPOCH_PLATEAU in entry.due and not ends_epoch:
            with lightning.at_end_of_epoch(trainer, progress.epoch - 1):
                lightning.step_schedulers(trainer, "epoch", plateau=True, only=entry.waiting_schedulers)

    @property
    def is_inside_epoch(self) -> bool:
        return self._progress.batches > 0 and not self._is_restored

    def restore(self) -> None:
        """What other hooks of `on_train_start` may check or use up."""
        if self._is_restored:
            return
        trainer, self._is_restored = self._trainer, True
        trainer.accumulate_grad_batches = accumulation_at(trainer, self._entry)
        if self._is_from_file:
            random_states.restore(trainer, self._entry.random)
        if self._run:
            self._run.resume(self._entry, self.due)

    def _before_first_batch(self) -> None:
        self.restore()
        trainer, due, waiting = self._trainer, self.due, self._entry.waiting_schedulers
        if not due:
            return
        lightning.set_batches(trainer, self._progress, step_is_counted=False)
        if SCHEDULERS in due:
            for interval in ("step", "epoch") if EPOCH_END in due else ("step",):
                lightning.step_schedulers(trainer, interval, plateau=False, only=waiting)
        if self._run:
            self._run.batch_ended()
        if VALIDATION in due:
            lightning.validate_if_due(trainer)
        if STEP_PLATEAU in due:
            lightning.step_schedulers(trainer, "step", plateau=True, only=waiting)
        lightning.set_batches(trainer, self._progress)
        if EPOCH_END in due:  # Lightning now finds that the epoch is over, and ends it.
            self.undo.append(lightning.wrap(trainer.lightning_module, "on_train_epoch_end", self._end_empty_epoch))

    def _end_empty_epoch(self, hook: Callable[[], None]) -> None:
        self.undo.pop()()
        try:
            hook()
        except Exception as error:  # As when it stacks the steps' outputs. The run could never get past this point.
            warn(
                f"The run resumed after its epoch's last batch, and on_train_epoch_end failed without the epoch's "
                f"steps: {brief(error)}. Training goes on. Have the hook allow for that, or save what it needs."
            )


def accumulation_at(trainer: Trainer, entry: Entry | None) -> int:
    """Callbacks mostly set it when an epoch starts, which a run that resumes in mid-epoch does not see."""
    if entry is None:
        return trainer.accumulate_grad_batches
    for callback in trainer.callbacks:
        if hasattr(callback, "get_accumulate_grad_batches"):
            return int(callback.get_accumulate_grad_batches(first_epoch_of(entry)))
    return entry.changed_accumulation or trainer.accumulate_grad_batches


def entry_without_positions(trainer: Trainer) -> Entry:
    """For a checkpoint of another loader."""
    progress = lightning.start_of_restored_epoch(trainer)
    warn(
        "This checkpoint holds no position of a headrace loader, so the data starts at the beginning of "
        f"epoch {progress.epoch}."
    )
    return Entry(progress=progress)
