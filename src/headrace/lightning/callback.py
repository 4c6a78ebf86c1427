"""The callback through which a Trainer takes on headrace's loaders, however they reach it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.compat import lightning, xla
from headrace.datasets.base import tell_epoch
from headrace.errors import HeadraceError
from headrace.lightning import adoption, random_states, redaction, resuming
from headrace.lightning.entry import Entry
from headrace.lightning.evaluation import EvaluationFeed
from headrace.lightning.feeds import Feed, TrainingFeed
from headrace.lightning.steering import Steering, fix_accumulation
from headrace.lightning.training import TrainingRun
from headrace.loading.exactness import allow_checkpoints
from headrace.standby import CHECKPOINT_KEY
from headrace.topology import detection

if TYPE_CHECKING:
    from lightning import LightningModule

    from headrace.compat.lightning import Trainer


class ExactResumeBase:
    """It does nothing to a run that has none of our loaders, and leaves the Trainer as it found it."""

    def __init__(self) -> None:
        self._run: TrainingRun | None = None
        self._earlier: TrainingRun | None = None
        """Of the last call of `fit`, if this one goes on from it."""
        self._saved: Entry | None = None
        """From the checkpoint, until training has gone on."""
        self._resume: resuming.Resume | None = None
        self._accumulation: int | None = None
        """The Trainer's count at the start of `fit`."""
        self._feeds: list[Feed] = []
        self._steering: Steering | None = None
        self._plain_epoch: int | None = None
        self._undo: list[lightning.Undo] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Ours goes first, so that the position has moved before any other callback saves it.
        if self is not next(each for each in trainer.callbacks if isinstance(each, ExactResumeBase)):
            return
        others = [each for each in trainer.callbacks if not isinstance(each, ExactResumeBase)]
        trainer.callbacks = [self, *others]
        self._let_go()
        if xla.is_running():
            lightning.patch_loader_classes_in_turn(trainer)
        redaction.redact_hyperparameters_of(trainer)
        given = lightning.given_data(trainer)
        if hasattr(given, "check_package"):  # A Trainer takes the other package's data module for a loader.
            given.check_package(trainer)
        if stage == "fit":
            if adoption.loader_behind(given)[1] is not None:
                adoption.check_trainer_options(trainer)
            allow_checkpoints(trainer)
            lightning.allow_other_estimates(trainer)
            last = self._run or self._earlier
            goes_on = last and last.global_step == trainer.global_step > 0
            self._earlier = last if goes_on else None
            self._run = self._saved = self._resume = self._accumulation = None
        self._undo = [
            lightning.intercept_loaders(trainer, partial(self._adopt, trainer)),
            adoption.keep_feeds_unwrapped(trainer),
            partial(detection.announce, None),
        ]
        with suppress(HeadraceError):  # Said again if one of our loaders asks.
            detection.announce(trainer)
        if stage == "fit" and trainer.strategy.handles_gradient_accumulation:
            loader = given.train_dataloader() if hasattr(given, "check_package") else given
            if (owner := adoption.loader_behind(loader)[1]) is not None and owner.session.is_shaped:
                self._undo.append(fix_accumulation(trainer, owner.session))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._let_go()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._saved:  # Saved again before training went on.
            checkpoint[CHECKPOINT_KEY] = self._saved.to_dict()
        elif self._run:
            checkpoint[CHECKPOINT_KEY] = self._run.entry_for(checkpoint).to_dict()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # In the middle of a run it is the Tuner, which has moved no position.
        if trainer.state.fn != "fit" or self._run:
            return
        self._earlier = None
        if CHECKPOINT_KEY in checkpoint:
            self._saved = Entry.from_dict(checkpoint[CHECKPOINT_KEY])
            epoch = resuming.first_epoch_of(self._saved)
            begun = self._saved.progress.batches > 0 or epoch < self._saved.progress.epoch
            lightning.prepare_checkpoint(checkpoint, epoch, begun=begun)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved, earlier, self._earlier = self._saved, self._earlier, None
        entry = saved
        if saved is None and _training_feeds(trainer):
            if earlier:
                entry = replace(earlier.entry(), due=[])
            elif trainer.ckpt_path and trainer.global_step:
                entry = resuming.entry_without_positions(trainer)
        if entry:
            lightning.reload_as_in_epoch(trainer, resuming.first_epoch_of(entry))
            lightning.set_epoch(trainer, entry.progress.epoch)
        feeds = _training_feeds(trainer)
        if feeds:
            self._follow(trainer, feeds, resuming.accumulation_at(trainer, entry))
            if saved:
                entry = resuming.load_positions(trainer, feeds, saved, may_differ=resuming.reloads_at(trainer, saved))
            elif entry and earlier:
                entry = resuming.take_over(trainer, feeds, earlier.feeds, entry)
            adoption.begin_training(trainer, feeds, in_mid_epoch=bool(entry and entry.progress.batches))
        if entry:
            self._resume = resuming.Resume(trainer, entry, self._run, is_from_file=earlier is None)
            self._saved = saved and replace(saved, due=self._resume.due)
        if self._plain_epoch not in (None, trainer.current_epoch):  # Its iterator was made before the restoring.
            self._tell_plain_loaders(trainer, lightning.training_loaders(trainer))
            lightning.restart_training_iterator(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell_plain_loaders(trainer, lightning.training_loaders(trainer))
        if self._resume and self._resume.is_inside_epoch:
            return
        if self._resume:
            self._resume.restore()
        self._saved = None
        self._follow_reloaded(trainer)
        self._close_replaced_feeds(trainer)
        if self._run:
            self._run.all_done()
            if steering := self._run.feeds[0].steering:
                steering.begin_epoch()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._saved = None
        if self._run:
            self._run.batch_started()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._run:
            self._run.batch_ended()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and self._run.is_open:
            self._saved = None
            self._run.validation_started()

    def on_validation_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # Between two loaders, Lightning itself talks to the other ranks.
        for feed in self._feeds:
            if isinstance(feed, EvaluationFeed):
                feed.step_starts()

    on_test_batch_start = on_validation_batch_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and self._run.is_open:
            self._run.validation_ended()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved = None
        if self._run:
            self._run.epoch_ended()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.all_done()

    def _adopt(self, trainer: Trainer, given: Any, stage: str) -> Feed | None:
        loader, owner, input_sharding = adoption.loader_behind(given)
        if owner is None:
            if stage == "train":
                self._stop_steering()
                self._tell_plain_loaders(trainer, [given])
                adoption.check_equal_batches(trainer, loader)
            return None
        if not self._feeds:
            self._undo += [lightning.keep_means_exact(trainer), random_states.keep_across_saves(trainer)]
        feed: Feed
        if stage == "train":
            owner.session.use_for_training()
            self._accumulation = self._accumulation or trainer.accumulate_grad_batches
            transfer = adoption.open_session(trainer, owner.session, input_sharding, self._accumulation)
            self._stop_steering()
            self._steering = Steering(trainer, owner.session) if owner.session.is_shaped else None
            feed = TrainingFeed(loader, owner, transfer, partial(self._before_batch, trainer), self._steering)
            if self._earlier:  # After a stop, the Trainer counts a part of an epoch as whole.
                lightning.set_epoch(trainer, self._earlier.progress.epoch)
            if not self._saved:
                lightning.forget_saved_loader_states(trainer)
        else:
            session = owner.session.for_evaluation()
            transfer = adoption.open_session(trainer, session, input_sharding, None)
            feed = EvaluationFeed(loader, owner, session, transfer, trainer, stage)
        self._feeds.append(feed)
        return feed

    def _before_batch(self, trainer: Trainer) -> None:
        if any(each is self for each in trainer.callbacks):  # The Tuner takes the callbacks out for its trials.
            self._follow_reloaded(trainer)
            if self._run:
                self._run.before_batch()

    def _follow(self, trainer: Trainer, feeds: list[TrainingFeed], accumulation: int) -> None:
        self._run = self._run or TrainingRun(trainer, self._accumulation or accumulation)
        self._run.follow(feeds, accumulation)

    def _follow_reloaded(self, trainer: Trainer) -> None:
        """If the Trainer has asked for its loaders again, have the new ones go on from where the old ones were."""
        feeds, run = _training_feeds(trainer), self._run
        if feeds == (run.feeds if run else []):
            return
        if run and not feeds:
            run.close()
            self._run = None
            return
        replaced, entry = (run.feeds, run.entry()) if run else ([], None)
        self._follow(trainer, feeds, trainer.accumulate_grad_batches)
        if entry:
            resuming.take_over(trainer, feeds, replaced, entry)
        adoption.begin_training(trainer, feeds, in_mid_epoch=False)

    def _tell_plain_loaders(self, trainer: Trainer, loaders: list[Any]) -> None:
        for loader in loaders:
            for dataset in adoption.datasets_that_shard_themselves(loader):
                tell_epoch(dataset, trainer.current_epoch)
                self._plain_epoch = trainer.current_epoch

    def _close_replaced_feeds(self, trainer: Trainer) -> None:
        """Stop the workers of loaders that a reload has replaced."""
        in_use = [each for each in lightning.loaders_in_use(trainer) if isinstance(each, Feed)]
        in_use += self._run.feeds if self._run else []
        for feed in self._feeds:
            if not any(feed.session is each.session for each in in_use):
                feed.close()
        self._feeds = [each for each in self._feeds if each in in_use]

    def _stop_steering(self) -> None:
        if self._steering:
            self._steering.close()
        self._steering = None

    def _let_go(self) -> None:
        self._stop_steering()
        if self._run and self._run.is_open:
            self._run.close()
        for feed in self._feeds:
            feed.close()
        for undo in reversed([*self._undo, *(self._resume.undo if self._resume else ())]):
            undo()
        self._feeds, self._undo, self._resume, self._plain_epoch = [], [], None, None


def _training_feeds(trainer: Trainer) -> list[TrainingFeed]:
    return [each for each in lightning.training_loaders(trainer) if isinstance(each, TrainingFeed)]
