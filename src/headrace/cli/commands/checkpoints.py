"""Rebuilds a run's order from its checkpoint and the locations of its data."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from headrace.datasets.planning import Plan
from headrace.datasets.sources import Catalog, Preferences, StoredSource
from headrace.errors import HeadraceError, brief
from headrace.formats.reader import Reader
from headrace.loading.scheduling import replay
from headrace.loading.state import SavedSource, State
from headrace.loading.state_checks import checked_state
from headrace.order import views
from headrace.standby import CHECKPOINT_KEY
from headrace.storage.locations import open_store
from headrace.topology import Topology

_FORM_PART = re.compile(r"(\w+)\(([^)]*)\)")
_DEEPEST_STATE = 6
_SAVE_IT_ALONE = 'Save the loader\'s state alone, and give that: torch.save(checkpoint["headrace"], "state.pt").'


def saved_state(location: str, loader: int | None, storage_options: Mapping[str, Any] | None) -> State:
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
    return checked_state(list(states.values())[loader or 0])


def draws_of_step(state: State, readers: Sequence[Reader], step: int) -> list[tuple[StoredSource, int]]:
    """The source and stored index of each sample that all the ranks take in a step."""
    if not state.anchor.pace.global_batch:
        raise HeadraceError("This checkpoint is from before the first step, so it has no batch size. Use a later one.")
    entries = [entry for entry in state.mix.sources if entry.track.removed_at is None]
    found = [[_as_saved(reader, entry) for reader in readers] for entry in entries]
    sources = [next((each for each in row if each), None) for row in found]
    is_weighted = state.mix.kind == "weighted"
    for entry, source in zip(entries, sources, strict=True):
        if source is None and (entry.track.weight or state.mix.kind == "concatenated"):
            raise HeadraceError(
                f"The checkpoint has {entry.label}, and none of the datasets given is that data. Give the location of "
                "every dataset that the run read. They may have moved or been appended to, but not rewritten."
            )
    for number, reader in enumerate(readers):
        if not any(row[number] for row in found):
            raise HeadraceError(f"The run did not read {reader.url}. Leave it out.")
    if state.mix.kind == "parallel":
        sources = [source for source, entry in zip(sources, entries, strict=True) if entry.track.weight]
    # A source without weight is never drawn, so any other can hold its place.
    listed = [source or next(each for each in sources if each) for source in sources]
    catalog = Catalog(
        sources=listed,
        preferences=Preferences(seed=state.seed, topology=Topology()),
        kind=state.mix.kind,
        weights=[entry.track.weight for entry in entries] if is_weighted else (),
        epoch_size=None if state.mix.kind == "concatenated" else state.mix.epoch_size,
    )
    # Not a resume, which would take appended data or another Shuffle for a change, and forget the past.
    stream = Plan(catalog, Preferences()).stream([entry.track for entry in state.mix.sources], state.mix.stage)
    schedule, start = replay(stream, state.anchor, step, {}), state.anchor.position
    numbers, _, indices = schedule.whole_step(schedule.advance(start, step - start.step)).reshape(3, -1)
    ids = np.empty_like(indices)
    for number in set(numbers.tolist()):
        ids[numbers == number] = listed[number].view.ids(indices[numbers == number])
    return [(listed[number], index) for number, index in zip(numbers.tolist(), ids.tolist(), strict=True)]


def _load(location: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    file: Any
    if "://" in location:
        folder, _, name = location.rpartition("/")
        name, mark, query = name.partition("?")
        store = open_store(folder + mark + query, storage_options)
        url, file = store.url_of(name), io.BytesIO(store.read(name))
    else:
        file = Path(location).expanduser()
        # Lightning keeps all but the weights of a sharded checkpoint in this file.
        url = str(file := file / "meta.pt" if file.is_dir() else file)
        if not file.is_file():
            raise HeadraceError(f"There is no checkpoint at {url}. Check the path.")
    try:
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
    if isinstance(value, Mapping) and "order_version" in value:
        yield key.lstrip("."), value
    elif depth and isinstance(value, Mapping | list | tuple):
        for inner, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _states_in(each, f"{key}.{inner}", depth - 1)


def _as_saved(reader: Reader, entry: SavedSource) -> StoredSource | None:
    """The reader cut and viewed as this source was, if it holds the same data."""
    parts = _FORM_PART.findall(entry.form)
    source = None
    with suppress(HeadraceError, ValueError):  # Another of the datasets may be the one that has tokens.
        block_size = int(parts.pop(0)[1]) if parts and parts[0][0] == "blocks" else None
        blocks = reader.as_blocks(block_size) if block_size else reader
        whole = views.Whole([segment.count for segment in blocks.segments])
        source = StoredSource(
            reader=blocks, view=whole, block_size=block_size, columns=None, transforms=(), name=entry.name
        )
    if source is None or source.fingerprint(entry.segments) != entry.fingerprint:
        return None
    if reader.pin and entry.pin and (conflict := reader.pin.conflict_with(entry.pin)):
        raise HeadraceError(f"{reader.url} is not what the run read: {conflict}.")
    view, max_blocks = source.view, iter(entry.blocks_of_splits())
    for operation, settings in parts:
        view = _viewed(view, operation, settings, max_blocks, reader.url)
    return replace(source, view=view)


def _viewed(view: views.View, operation: str, settings: str, max_blocks: Iterator[int], url: str) -> views.View:
    fractions, _, seed = settings.partition(";")
    if operation == "subsample":
        return views.subsample(view, Fraction(fractions))
    if operation == "split":
        return views.split(view, [Fraction(each) for each in fractions.split(",")], int(seed), next(max_blocks))[-1]
    raise HeadraceError(
        f"The run read a selection of {url}, and a checkpoint does not keep the indices. Build that dataset in Python, "
        "and call loader.load_state_dict(checkpoint) and loader.batch_at(step)."
    )
