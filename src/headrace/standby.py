"""All of headrace that a Trainer imports while the program does not use it.

Lightning gives every Trainer a `Standby` callback, through an entry point. It changes nothing. When the program first
makes a loader, or resumes a checkpoint that has a position, it hands the Trainer over to the real callback.
"""

from __future__ import annotations

import sys
import threading
import weakref
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer

CHECKPOINT_KEY = "headrace"
"""Where a Trainer's checkpoint keeps the states of its training loaders."""

_HOMES = {"lightning.pytorch": "headrace.lightning", "pytorch_lightning": "headrace.lightning.standalone"}
_waiting: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_this_thread = threading.local()


def for_lightning() -> Any:
    return _standby("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _standby("pytorch_lightning")


def wake() -> None:
    """A dataset or a loader has been made, perhaps inside `train_dataloader()`."""
    # Two XLA replicas may be threads of one process. Only a thread that runs no Trainer acts for other threads.
    for trainer in list(getattr(_this_thread, "trainers", _waiting)):
        _hand_over(trainer, _waiting.pop(trainer, None))


def _hand_over(trainer: Trainer, package: str | None) -> Any:
    """The real callback, if it was not there yet."""
    if package is None:
        return None
    (callback,) = import_module(_HOMES[package]).callbacks()
    if any(isinstance(each, type(callback)) for each in trainer.callbacks):
        return None
    trainer.callbacks = [callback, *trainer.callbacks]
    callback.setup(trainer, trainer.lightning_module, trainer.state.fn)
    return callback


def _standby(package: str) -> Any:
    if "headrace.datasets" in sys.modules:  # LightningCLI saves its config before any hook of ours runs.
        trainer = import_module("headrace.compat.lightning").trainer_being_made()
        if trainer is not None:
            import_module("headrace.lightning.redaction").prepare_trainer(trainer)
    return _standby_class(package)()


@cache
def _standby_class(package: str) -> type:
    class Standby(import_module(package).Callback):  # type: ignore[misc]
        def __reduce__(self) -> tuple[Any, ...]:
            return _standby, (package,)

        def setup(self, trainer: Trainer, pl_module: object, stage: str) -> None:
            vars(_this_thread).setdefault("trainers", weakref.WeakSet()).add(trainer)
            if "headrace.datasets" in sys.modules:
                _hand_over(trainer, package)
            else:
                _waiting[trainer] = package

        def on_load_checkpoint(self, trainer: Trainer, pl_module: object, checkpoint: dict[str, Any]) -> None:
            callback = _hand_over(trainer, _waiting.pop(trainer, None)) if CHECKPOINT_KEY in checkpoint else None
            if callback:
                callback.on_load_checkpoint(trainer, pl_module, checkpoint)

        def teardown(self, trainer: Trainer, pl_module: object, stage: str) -> None:
            _waiting.pop(trainer, None)

        def on_exception(self, trainer: Trainer, pl_module: object, exception: BaseException) -> None:
            _waiting.pop(trainer, None)

    Standby.__qualname__ = "Standby"
    return Standby
