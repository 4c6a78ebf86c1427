"""Keeps credentials out of the hyperparameters and the config that Lightning saves."""

import copy
import re
from argparse import Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import Dataset

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer

# A list of what may stay, so that an option that is added later is safe by default.
_HARMLESS_OPTIONS = {
    *("anonymous", "retry_seconds", "stall_seconds", "slow_mount"),
    *("endpoint_url", "profile_name", "region_name", "verify", "project"),
}
_URL = re.compile(r"(https?://)(?:[^/?#]*@)?([^?#]*).*", re.IGNORECASE | re.DOTALL)


def redacted(value: Any, name: Any = None) -> Any:
    """A copy without secret `storage_options`, the logins and queries of URLs, or datasets, which hold both."""
    if isinstance(value, Namespace):
        value = copy.copy(value)
        vars(value).update(redacted(vars(value)))
        return value
    if isinstance(value, Mapping):
        keys = [key for key in value if name != "storage_options" or key in _HARMLESS_OPTIONS]
        return {key: redacted(value[key], key) for key in keys}
    if type(value) in (list, tuple):
        return type(value)(map(redacted, value))
    if isinstance(value, str) and (url := _URL.fullmatch(value)):
        return url[1] + url[2]
    return f"<{type(value).__name__}>" if isinstance(value, Dataset) else value


def redact_saved_config(trainer: "Trainer") -> None:
    """`LightningCLI` saves its whole config through a callback."""
    for callback in trainer.callbacks:
        if hasattr(callback, "save_config") and isinstance(config := getattr(callback, "config", None), Namespace):
            callback.config = config = copy.copy(config)
            if "data" in vars(config):
                config.data = redacted(config.data)
