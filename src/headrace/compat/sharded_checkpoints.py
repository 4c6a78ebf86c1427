"""Reads the plain values in a folder of `torch.distributed.checkpoint`, whose own reader would run its pickle."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

INDEX_NAME = ".metadata"


class _Inert:
    """Takes the place of every class and function that the index names."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert


def values_beside(folder: Path, key: str) -> dict[str, Any]:
    """Each dict of the checkpoint that has this key, by its dotted name."""
    with open(folder / INDEX_NAME, "rb") as file:
        places = {index.fqn: place for index, place in _Unpickler(file).load().storage_data.items()}
    found: dict[str, Any] = {name.removesuffix(key): {} for name in places if f".{name}".endswith(f".{key}")}
    for prefix, values in found.items():
        for name in (each for each in places if each.startswith(prefix)):
            *outer, last = name.removeprefix(prefix).split(".")
            if len(outer) < 2:
                own = values.setdefault(outer[0], {}) if outer else values
                own[last] = _value(folder, places[name])
    return {prefix.removesuffix("."): values for prefix, values in found.items()}


def _value(folder: Path, place: Any) -> Any:
    with open(folder / Path(place.relative_path).name, "rb") as file:
        file.seek(place.offset)
        return torch.load(io.BytesIO(file.read(place.length)), weights_only=True)
