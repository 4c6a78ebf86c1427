"""All that headrace knows of Accelerate's private parts. Nothing here imports it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from headrace.compat.stack import callers
from headrace.errors import HeadraceError

USE_ON = (
    "Leave it out of prepare() and skip_first_batches(), and write: loader = StreamingDataLoader(dataset, batch_size, "
    "shuffle=True).on(accelerator). load_state() then restores its position. In place of transformers.Trainer, use "
    "headrace.transformers.StreamingTrainer."
)

_LOADER_CODE = tuple(
    f"accelerate.data_loader:{name}"
    for name in ("prepare_data_loader", "skip_first_batches", "set_epoch", "__iter__", "_fetch_batches")
)
_NAMES = {
    "step": (),
    "gradient_state": ("_add_dataloader", "_remove_dataloader", "dataloader_references", "active_dataloader"),
    "register_save_state_pre_hook": (),
    "register_load_state_pre_hook": (),
}


def is_accelerator(host: Any) -> bool:
    return "accelerate" in sys.modules and isinstance(host, sys.modules["accelerate"].Accelerator)


def check_layout(accelerator: Any) -> None:
    for name, inner in _NAMES.items():
        if not hasattr(accelerator, name) or not all(hasattr(getattr(accelerator, name), each) for each in inner):
            raise HeadraceError(
                f"Accelerate {sys.modules['accelerate'].__version__} keeps its {name} in a way that headrace does not "
                "know. Upgrade headrace, or install accelerate==1.16.0, which it was tested with."
            )


def is_wrapping() -> bool:
    """Whether one of Accelerate's own loaders is being made, or is reading, in this thread."""
    return "accelerate" in sys.modules and any(callers(*_LOADER_CODE))


@contextmanager
def as_active_loader(accelerator: Any, loader: Any) -> Iterator[None]:
    """Accelerate reads `end_of_dataloader` and `remainder` from the loader that began last."""
    accelerator.gradient_state._add_dataloader(loader)
    try:
        yield
    finally:
        accelerator.gradient_state._remove_dataloader(loader)


def active_loaders(accelerator: Any) -> list[Any]:
    return [each for each in accelerator.gradient_state.dataloader_references if each is not None]


def count_from(accelerator: Any, done: int, batches: int) -> None:
    """Have `accumulate()` end a step after so many batches, of which some are done."""
    accelerator.step, accelerator.gradient_accumulation_steps = done, batches
