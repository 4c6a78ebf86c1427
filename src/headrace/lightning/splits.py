"""The forms in which a data module takes its splits."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from headrace.datasets.base import CatalogDataset, catalog_of
from headrace.datasets.map_style import is_dataset

# LightningCLI reads this. Without Path it would open every location, to see whether that holds a config. It turns
# whatever reaches Path into a string, so that comes last.
Split = str | Dataset | Sequence[str | Dataset | Path] | Path | None  # type: ignore[type-arg]
NamedSplit = str | Dataset | Sequence[str | Dataset | Path] | dict[str, str | Dataset | Path] | Path | None  # type: ignore[type-arg]

_ITEMS_LOOKED_AT = 100


def is_named(split: Any) -> bool:
    return isinstance(split, Mapping) and bool(split) and all(map(_is_source, split.values()))


def _is_source(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) or is_dataset(value)


def names_in(split: Any) -> list[str | None]:
    if is_named(split):
        return list(split)
    return [catalog_of(each).sources[0].name if isinstance(each, CatalogDataset) else None for each in as_list(split)]


def as_list(split: Any) -> list[Any]:
    """A list of paths or datasets names sources. Any other list is itself a map-style dataset."""
    if is_named(split):
        return list(split.values())
    first = split[:_ITEMS_LOOKED_AT] if isinstance(split, list | tuple) else ()
    return list(split) if any(map(_is_source, first)) else [split]
