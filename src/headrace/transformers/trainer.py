"""`StreamingTrainer`.

The Trainer is told that an epoch never ends by its own count. The loader's tickets end each step and each epoch, and a
callback keeps the position in the Trainer's own state, so that the two are saved in one file.
"""

import json
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from torch.utils.data import DataLoader
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from headrace.compat.transformers import batch_size_for_training, check_layout, dividing_loss_by, training_values
from headrace.datasets.base import catalog_of
from headrace.datasets.buckets import Buckets
from headrace.errors import HeadraceError
from headrace.loading.accelerate import LoaderOnAccelerator
from headrace.loading.hosts import Host
from headrace.loading.loader import StreamingDataLoader
from headrace.loading.session import Session
from headrace.loading.shaping import fixed_count
from headrace.order.buckets import Bucketed
from headrace.order.schedule import Position
from headrace.order.shaped import Shaped
from headrace.standby import CHECKPOINT_KEY
from headrace.topology import Topology
from headrace.transformers.arguments import can_stream, check_arguments, loader_for

_ENDLESS_STEPS = 1 << 40


class StreamingTrainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose steps are the same on any ranks, and which resumes without reading what it skips.

    For another kind of Trainer, write `class MyTrainer(StreamingTrainer, Seq2SeqTrainer): pass`. The arguments that
    are not listed here are the Trainer's.

    Args:
        buckets: A `Buckets` for the training data. With a budget or sizes, `per_device_train_batch_size` is not used.

    Example:
        >>> args = transformers.TrainingArguments("runs", per_device_train_batch_size=4, max_steps=2)
        >>> chats = StreamingDataset("data/chats")
        >>> trainer = StreamingTrainer(model, args, train_dataset=chats, data_collator=PadCollate())
        >>> result = trainer.train()
    """

    def __init__(self, *arguments: Any, buckets: Buckets | None = None, **options: Any) -> None:
        check_layout(transformers.Trainer)
        super().__init__(*arguments, **options)
        check_arguments(self)
        self._buckets, self._given_accumulation = buckets, self.args.gradient_accumulation_steps
        self._checkpoint: str | None = None
        self._keeper, self._divisors = _PositionKeeper(), deque[float]()
        self.callback_handler.callbacks.insert(0, self._keeper)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        is_latest = resume_from_checkpoint is True and Path(self.args.output_dir).is_dir()
        found = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint
        self._checkpoint = None if isinstance(found, bool) else found
        try:
            return super().train(resume_from_checkpoint, *arguments, **options)
        finally:
            if self._keeper.session is not None:
                self._keeper.session.supply.close()
            self._keeper.session = None

    def get_train_dataloader(self) -> Any:
        args, dataset, buckets = self.args, self.train_dataset, self._buckets
        if isinstance(dataset, DataLoader):
            raise HeadraceError("train_dataset is a loader. Give its dataset: the arguments say how to batch it.")
        if not can_stream(dataset):
            if buckets is not None:
                raise HeadraceError("buckets need a StreamingDataset, a mixture or a map-style dataset.")
            return super().get_train_dataloader()
        own = catalog_of(dataset).preferences
        loader = loader_for(
            self,
            dataset,
            "Training",
            batch_size=None if buckets and buckets.has_sizes else batch_size_for_training(self),
            buckets=buckets,
            shuffle=args.train_sampling_strategy == "random" and (own.shuffle is None or own.shuffle),
            drop_last=args.dataloader_drop_last or bool(own.drop_last),
        )
        session, seed = loader.session, args.seed if args.data_seed is None else args.data_seed
        session.use_for_training()
        accumulate = self._given_accumulation if buckets and buckets.device_budget else args.gradient_accumulation_steps
        topology = own.topology or Topology.detect(self.accelerator)
        session.open(Host(topology=topology, device=args.device, seed=seed, accumulate=accumulate, trains=True))
        args.gradient_accumulation_steps = _accumulation_of(session)
        return loader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        values = training_values(super().set_initial_training_values(args, dataloader))
        if not isinstance(dataloader, StreamingDataLoader):
            if can_stream(self.train_dataset):
                raise HeadraceError(
                    "get_train_dataloader() has given another loader than StreamingTrainer's, whose position can't be "
                    "kept. Put StreamingTrainer first among the bases, and return the loader from super()."
                )
            return values
        session = self._keeper.session = dataloader.session
        if self._checkpoint:
            _load_position(session, Path(self._checkpoint), may_lack=args.ignore_data_skip)
        position = session.settle()
        in_epoch = _steps_in_epoch(session, Position(position.epoch + 1))
        steps = args.max_steps if args.max_steps > 0 else _steps_until(session, args.num_train_epochs)
        left = steps - position.step
        epochs = max(math.ceil(steps / in_epoch), math.ceil(left / in_epoch) + bool(position.offset)) if left > 0 else 0
        size = max(1, session.plan.size // in_epoch) if session.is_shaped else session.schedule.global_batch
        return values._replace(
            epochs=epochs,
            steps=steps,
            samples_in_step=size,
            all_samples=steps * size,
            steps_in_epoch=_ENDLESS_STEPS,
            batches_in_epoch=_ENDLESS_STEPS * args.gradient_accumulation_steps,
        )

    def get_resumed_dataloader(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataloader, StreamingDataLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, *arguments, **options)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """One whole step, and not a batch more."""
        session = self._keeper.session
        self._divisors.clear()

        def one_step() -> Iterator[Any]:
            for batch in epoch_iterator:
                if session is not None and (ticket := session.current):
                    own = ticket.real * session.schedule.topology.world_size
                    self._divisors.append(ticket.shape.samples / own if own else math.inf)
                yield batch
                if session is not None and session.current and session.current.after:
                    return

        return super().get_batch_samples(one_step(), num_batches, device)

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        """A batch's mean loss counts by its share of the step, unless the model has weighed it by tokens already."""
        if not self._divisors:
            return super().training_step(*arguments, **options)
        with dividing_loss_by(self, self._divisors.popleft()):
            return super().training_step(*arguments, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        return self._evaluated(dataset) if can_stream(dataset) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._evaluated(test_dataset) if can_stream(test_dataset) else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, LoaderOnAccelerator):
            return super().evaluation_loop(dataloader, *arguments, **options)
        self.gather_function = lambda data: dataloader.gather(data, self.args.eval_use_gather_object)
        # Each batch's loss is then its own mean, and so the same on any number of ranks.
        averages, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            return super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.args.average_tokens_across_devices = averages
            dataloader.loader.session.supply.close()

    def _evaluated(self, dataset: Any) -> LoaderOnAccelerator:
        size = self.args.eval_batch_size
        loader = loader_for(self, dataset, "Evaluation", batch_size=size, shuffle=False, drop_last=False)
        loader.session.batching = replace(loader.session.batching, repeats_first_epoch=True)
        return LoaderOnAccelerator(loader, self.accelerator, evaluates=True)


class _PositionKeeper(transformers.TrainerCallback):  # type: ignore[misc]
    """It goes first, so that the other callbacks see the right epoch."""

    session: Session | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._note(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.session is not None and self.session.current:
            control.should_epoch_stop |= self.session.current.ends_epoch
            self._note(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        session = self.session
        if session is not None and session.position.offset and not control.should_training_stop:
            session.end_epoch()  # Another callback has cut it short.
            self._note(state)

    def _note(self, state: Any) -> None:
        if (session := self.session) is not None:
            position = session.position
            state.epoch = position.epoch + min(position.offset / session.stream.size(position.epoch), 1 - 1e-9)
            state.stateful_callbacks[CHECKPOINT_KEY] = session.state.to_dict()


def _accumulation_of(session: Session) -> int:
    """The Trainer steps by a batch's number, so only an epoch's last step may have fewer batches."""
    schedule = session.schedule
    count = fixed_count(schedule, "StreamingTrainer")
    if isinstance(schedule, Bucketed) and not schedule.moves_up:
        counts = {schedule.batches_of(form, size) for form, size, steps in schedule.census(Position()) if steps}
        if counts != {count}:
            raise HeadraceError(
                f"StreamingTrainer fixes the accumulation at {count} batches, and the leftovers of these buckets make "
                "steps of fewer. Pass dataloader_drop_last=True."
            )
    return count


def _steps_in_epoch(session: Session, start: Position) -> int:
    schedule = session.schedule
    return (
        schedule.steps_in_epoch(start)
        if isinstance(schedule, Shaped)
        else schedule.steps_in(schedule.samples_left(start))
    )


def _steps_until(session: Session, epochs: float) -> int:
    """Counted from the position, since the steps before it may have had another size."""
    position = session.position
    in_epoch, is_shaped = _steps_in_epoch(session, Position(position.epoch + 1)), session.is_shaped
    if is_shaped and position.epoch * in_epoch <= position.step < (position.epoch + 1) * in_epoch:
        return math.ceil(epochs * in_epoch)
    to_the_end = session.schedule.end_of_epoch(position).step
    return math.ceil(to_the_end + (epochs - position.epoch - 1) * in_epoch)


def _load_position(session: Session, folder: Path, *, may_lack: bool) -> None:
    saved = json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    if state := (saved.get("stateful_callbacks") or {}).get(CHECKPOINT_KEY):
        session.load_state_dict(state)
    elif may_lack:
        session.start_at(int(saved["epoch"] or 0), saved["global_step"])
    else:
        raise HeadraceError(
            f"{folder} has no position of a headrace loader, since another Trainer saved it. To go on with the data "
            "from the start of that epoch, pass ignore_data_skip=True."
        )
