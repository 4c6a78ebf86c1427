"""Datasets and loaders as inputs. A task holds only indices, and its worker reads the samples."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.errors import HeadraceError

_SAMPLES_READ_AT_ONCE = 256
_BYTES_READ_AT_ONCE = 4 << 20


def lookup_for(inputs: Any) -> Any | None:
    """Something with `len` and indexing that gives each of these inputs once, whatever the rank, if there is one."""
    if hasattr(inputs, "_headrace_source") and inputs._headrace_source.curation is None:
        return StoredSamples(inputs)
    if is_our_loader(inputs) or hasattr(inputs, "_headrace_catalog"):
        from headrace.loading.loader import StreamingDataLoader
        from headrace.loading.stored_order import BatchesInStoredOrder

        # A mixture has no index, and iterating would shard it over the ranks.
        loader = inputs if is_our_loader(inputs) else StreamingDataLoader(inputs, collate_fn=_only_sample)
        return BatchesInStoredOrder(loader)
    kind, data = type(inputs), sys.modules.get("torch.utils.data")
    if not hasattr(kind, "__len__") or not hasattr(kind, "__getitem__"):
        return None
    if data and isinstance(inputs, data.Dataset):  # Each inherits a __getitem__ that only raises.
        return None if kind.__getitem__ is data.Dataset.__getitem__ else inputs
    # Of other things that can be iterated, such as pandas' Series and groupby, [0] need not be the first item.
    by_position = isinstance(inputs, Sequence) or (hasattr(kind, "shape") and not hasattr(kind, "iloc"))
    return inputs if by_position or not hasattr(kind, "__iter__") else None


def is_our_loader(value: Any) -> bool:
    """This imports no torch."""
    return isinstance(value, getattr(sys.modules.get("headrace.loading.loader"), "StreamingDataLoader", ()))


def _only_sample(samples: list[Any]) -> Any:
    return samples[0]


class StoredSamples:
    """The samples of a `StreamingDataset`, read a batch at a time."""

    def __init__(self, dataset: Any) -> None:
        from headrace.datasets.base import catalog_of

        self._source: Any = catalog_of(dataset).sources[0]
        self._ahead: dict[int, Any] = {}

    @property
    def identity(self) -> str:
        return str(self._source.identity)

    def __len__(self) -> int:
        return int(self._source.count)

    def __getitem__(self, index: int) -> Any:
        if index not in self._ahead:
            count = int(np.clip(_BYTES_READ_AT_ONCE // max(self._source.read_bytes, 1), 1, _SAMPLES_READ_AT_ONCE))
            try:
                self._read(range(index, min(index + count, len(self))))
            except HeadraceError:
                raise
            except Exception:  # It may be a neighbour that can't be decoded.
                self._read(range(index, index + 1))
        return self._source.finish(index, self._ahead.pop(index))

    def _read(self, indices: range) -> None:
        self._ahead = dict(zip(indices, self._source.read(np.array(indices)), strict=True))
