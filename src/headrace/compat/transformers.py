"""All that headrace knows of the inside of `transformers.Trainer`."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from headrace.errors import HeadraceError

_METHODS = {
    "set_initial_training_values": ["self", "args", "dataloader"],
    "get_batch_samples": ["self", "epoch_iterator", "num_batches", "device"],
    "get_resumed_dataloader": None,
    "_get_collator_with_removed_columns": None,
}


class TrainingValues(NamedTuple):
    """What `set_initial_training_values` returns."""

    epochs: int
    steps_in_epoch: int
    examples: int
    all_samples: float
    samples_in_step: int
    batches_in_epoch: int
    steps: int


def check_layout(trainer_type: type) -> None:
    for name, parameters in _METHODS.items():
        method = getattr(trainer_type, name, None)
        if method is None or parameters not in (None, list(inspect.signature(method).parameters)):
            raise _unknown(name)


def training_values(given: tuple[Any, ...]) -> TrainingValues:
    if len(given) != len(TrainingValues._fields):
        raise _unknown("set_initial_training_values")
    return TrainingValues(*given)


def batch_size_for_training(trainer: Any) -> int:
    """It is lower than the argument once `auto_find_batch_size` has run out of memory."""
    return int(trainer._train_batch_size)


@contextmanager
def dividing_loss_by(trainer: Any, divisor: float) -> Iterator[None]:
    """In place of the count of the step's batches."""
    before, trainer.current_gradient_accumulation_steps = trainer.current_gradient_accumulation_steps, divisor
    try:
        yield
    finally:
        trainer.current_gradient_accumulation_steps = before


def collator_without_unused_columns(trainer: Any, description: str) -> Callable[[list[Any]], Any]:
    return trainer._get_collator_with_removed_columns(trainer.data_collator, description)  # type: ignore[no-any-return]


def _unknown(name: str) -> HeadraceError:
    return HeadraceError(
        f"The Trainer of transformers {sys.modules['transformers'].__version__} has a {name} that headrace does not "
        "know, so it can't resume exactly. Upgrade headrace, or install transformers==5.27.1, which it was tested with."
    )
