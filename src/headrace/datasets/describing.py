"""The words that a `repr` uses for datasets. They read no samples, and name no secret."""

import os
from collections.abc import Sequence
from typing import Any

from headrace.datasets.sources import Catalog, Source, StoredSource
from headrace.datasets.storing import StoredByArguments
from headrace.errors import printable
from headrace.storage.secrets import redacted

_MOST_LISTED = 8
_NAMED_OPERATIONS = ("selected", "split", "joined", "resampled")


def describe_source(source: Source, operations: Sequence[str] = ()) -> str:
    """`operations` are the names of the calls that made its view."""
    parts = [_size_and_place(source), *dict.fromkeys(each for each in operations if each in _NAMED_OPERATIONS)]
    if source.excluded:
        parts.append(f"{len(source.excluded):,} excluded")
    if isinstance(source, StoredSource) and (fields := source.columns or source.reader.fields):
        parts.append(f"with fields {listed(list(map(str, fields)))}")
    return printable(", ".join(parts))


def describe_mixture(catalog: Catalog) -> str:
    sources, total = list(map(_size_and_place, catalog.sources)), sum(catalog.weights)
    if total and not catalog.weight_plan:
        sources = [f"{weight / total:.1%} from {each}" for weight, each in zip(catalog.weights, sources, strict=True)]
    schedule = ", with weights by step" if catalog.weight_plan else ""
    return printable(f"{catalog.size:,} samples an epoch{schedule}: {listed(sources, '; ')}")


def describe_given(data: Any) -> str:
    """A location or a dataset, as the user gave it. Nothing is opened."""
    if isinstance(data, str | os.PathLike):
        return printable(redacted(os.fspath(data), every_query=True))
    return repr(data) if isinstance(data, StoredByArguments) else f"<{type(data).__name__}>"


def listed(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return separator.join(items[:_MOST_LISTED]) + more


def _size_and_place(source: Source) -> str:
    unit = "samples"
    if isinstance(source, StoredSource) and (source.block_size or source.cut):
        unit = f"blocks of {source.block_size:,} tokens" if source.block_size else "windows"
    return f"{source.count:,} {unit} in {source.label}"
