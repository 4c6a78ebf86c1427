"""Pickles readers and orders for the prefetcher, and refuses what it could not use."""

import io
import pickle
import sys
from dataclasses import astuple
from types import FunctionType
from typing import Any, NamedTuple

from headrace.order.dealing import Ranks
from headrace.storage.cache.cache import Cache
from headrace.storage.store import Store
from headrace.system.tables import Table

# Any other module may be the user's, import torch, or hold state that a copy would not share, as credentials do.
_PLAIN_PACKAGES = (
    *("headrace.formats", "headrace.order", "headrace.prefetcher", "headrace.storage", "headrace.system"),
    *("botocore.config", "google.api_core.client_options", "numpy", "pyarrow"),
)


class CannotSendError(Exception):
    """The work must stay in this process. It says nothing of the value, which may hold a secret."""


class Packed(NamedTuple):
    data: bytes
    caches: list[Cache]
    """Those that the value uses."""


def pack(value: object) -> Packed:
    file = io.BytesIO()
    pickler = _PlainPickler(file)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        raise CannotSendError from None
    return Packed(file.getvalue(), pickler.caches)


class _PlainPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.caches: list[Cache] = []
        self._plain: set[object] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Ranks) and type(value) is not Ranks:  # A `Topology`, whose module needs torch.
            return Ranks, astuple(value)
        if isinstance(value, Table):
            return value.for_this_node()
        if isinstance(value, Store) and not value.suits_prefetcher():
            raise CannotSendError
        if isinstance(value, Cache):
            self.caches.append(value)
        definition = value if isinstance(value, type | FunctionType) else type(value)
        if definition not in self._plain:
            if not _is_plain(definition.__module__):
                raise CannotSendError
            self._plain.add(definition)
        return NotImplemented


def _is_plain(module: str) -> bool:
    in_packages = any(f"{module}.".startswith(f"{package}.") for package in _PLAIN_PACKAGES)
    return in_packages or module.partition(".")[0] in sys.stdlib_module_names
