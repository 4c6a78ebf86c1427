"""Finds a loader's state in a checkpoint of any trainer, without running any of the checkpoint's code."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from headrace.arguments import whole_number
from headrace.compat import sharded_checkpoints
from headrace.datasets.iterating import PLAIN_STATE_KEY
from headrace.errors import HeadraceError, brief
from headrace.loading.accelerate import STATE_FILE
from headrace.loading.state import State
from headrace.loading.state_checks import checked_state
from headrace.order import ORDER_VERSION
from headrace.standby import CHECKPOINT_KEY
from headrace.storage.locations import open_store

# Accelerate, transformers, litgpt, Lightning's sharded checkpoints, and torch.distributed.checkpoint.
_FILES_IN_A_FOLDER = (STATE_FILE, "trainer_state.json", "lit_model.pth", "meta.pt", sharded_checkpoints.INDEX_NAME)
_DEEPEST_STATE = 8
_SAVE_IT_ALONE = 'Save the loader\'s state alone, and give that: torch.save(checkpoint["headrace"], "state.pt").'


class Iteration(NamedTuple):
    """How a loader of torchdata's has cut a dataset into batches."""

    batch_size: int
    ranks: int
    nodes: int
    workers: int
    drop_last: bool


def saved_state(
    location: str, loader: int | None, storage_options: Mapping[str, Any] | None
) -> tuple[State, Iteration | None]:
    checkpoint, url = _load(location, storage_options)
    # A Trainer's checkpoint has other copies, which may be a step ahead or behind.
    if isinstance(checkpoint, Mapping) and CHECKPOINT_KEY in checkpoint:
        checkpoint = checkpoint[CHECKPOINT_KEY]
    states = dict(_states_in(checkpoint, "", _DEEPEST_STATE))
    if not states:
        raise HeadraceError(f"{url} has no state of a headrace loader. Give a checkpoint of a run that used one.")
    if (len(states) > 1) if loader is None else (loader >= len(states)):
        choices = ", ".join(f"{number} for {brief(key)}" for number, key in enumerate(states))
        raise HeadraceError(f"Choose one of the loaders in {url} with --loader: {choices}.")
    found = list(states.values())[loader or 0]
    return _of_plain_iteration(found) if PLAIN_STATE_KEY in found else (checked_state(found), None)


def _of_plain_iteration(found: Mapping[str, Any]) -> tuple[State, Iteration]:
    try:
        counts = {name: whole_number(name, found[name]) for name in Iteration._fields[:-1]}
        cut = Iteration(**counts, drop_last=bool(found["drop_last"]))
    except (HeadraceError, KeyError):
        raise HeadraceError("This checkpoint is from before the first batch, or is damaged. Use another.") from None
    start = dict.fromkeys(("epoch", "offset", "step", "drawn", "skipped"), 0)
    anchor = start | {"global_batch": cut.batch_size * cut.ranks, "steps_per_epoch": 1, "drop_last": False}
    state = start | {"version": 1, "order_version": ORDER_VERSION, "anchor": anchor}
    return checked_state(state | {name: found.get(name) for name in ("seed", "sources")}), cut


def _load(location: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    file: Any
    if "://" in location:
        folder, _, name = location.rpartition("/")
        name, mark, query = name.partition("?")
        store = open_store(folder + mark + query, storage_options)
        url, file = store.url_of(name), io.BytesIO(store.read(name))
    else:
        file = Path(location).expanduser()
        url = str(file := next((file / name for name in _FILES_IN_A_FOLDER if (file / name).is_file()), file))
        if not file.is_file():
            raise HeadraceError(f"There is no checkpoint at {url}. Give one checkpoint's own file or folder.")
    try:
        if isinstance(file, Path) and file.name == sharded_checkpoints.INDEX_NAME:
            return sharded_checkpoints.values_beside(file.parent, "order_version"), url
        if url.endswith(".json"):
            return json.loads(file.read_bytes() if isinstance(file, Path) else file.read()), url
        # Mapped, the weights are never read.
        mapped = isinstance(file, Path) and zipfile.is_zipfile(file)
        return torch.load(str(file) if mapped else file, map_location="cpu", weights_only=True, mmap=mapped), url
    except pickle.UnpicklingError:
        raise HeadraceError(
            f"{url} is not a checkpoint, or holds objects whose loading could run code. {_SAVE_IT_ALONE}"
        ) from None
    except Exception as error:
        raise HeadraceError(f"{url} can't be loaded as a checkpoint: {brief(error)}. Use another.") from error


def _states_in(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Under Fabric, the user chooses where in the checkpoint a state goes."""
    if isinstance(value, Mapping) and ("order_version" in value or PLAIN_STATE_KEY in value):
        yield key.lstrip("."), value
    elif depth and isinstance(value, Mapping | list | tuple):
        for inner, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not re.fullmatch(r"worker_[1-9]\d*", str(inner)):  # Under torchdata, the first worker speaks for all.
                yield from _states_in(each, f"{key}.{inner}", depth - 1)
