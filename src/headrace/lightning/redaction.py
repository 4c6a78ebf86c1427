"""Keeps secrets out of the hyperparameters and the config that Lightning saves."""

from __future__ import annotations

import copy
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from headrace.compat import lightning
from headrace.datasets.map_style import is_dataset
from headrace.storage.secrets import redacted

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer


def as_hyperparameters(arguments: dict[str, Any]) -> dict[str, Any]:
    """Our data module's, without secrets. A dataset is only named, since it may be large."""

    def named(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(named, value))
        return f"<{type(value).__name__}>" if is_dataset(value) else value

    return {name: named(each) for name, each in redacted(arguments, every_query=True).items()}


def prepare_trainer(trainer: Trainer) -> None:
    """While it is being made. A process that only spawns the ranks runs no hook, and may yet save a checkpoint."""
    redact_saved_config(trainer)
    lightning.edit_checkpoints(trainer, _dump_redacted)


def redact_saved_config(trainer: Trainer) -> None:
    """`LightningCLI` saves its whole config through a callback. The Trainer's own settings are left as they are."""
    for callback in trainer.callbacks:
        if hasattr(callback, "save_config") and isinstance(config := getattr(callback, "config", None), Namespace):
            callback.config = config = copy.copy(config)
            for name in vars(config).keys() - {"trainer", "ckpt_path", "config"}:
                vars(config)[name] = redacted(vars(config)[name], name)


def redact_hyperparameters_of(trainer: Trainer) -> None:
    """Of the model and any data module, in loggers and checkpoints. Their own `hparams` still have the secrets."""
    modules = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]  # type: ignore[attr-defined]
    for module in modules:
        lightning.redact_logged_hyperparameters(module, redacted)
    if any(redacted(each.hparams) is not each.hparams for each in modules):
        lightning.edit_checkpoints(trainer, _dump_redacted)


def _dump_redacted(dump: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> dict[str, Any]:
    checkpoint = dump(*arguments, **options)
    for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
        checkpoint[key] = redacted(checkpoint[key])
    return checkpoint
