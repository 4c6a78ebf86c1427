"""The names of `litdata.streaming`, so that its imports work with only the package's name changed."""

import sys
from typing import TYPE_CHECKING, Any

from headrace.compat.litdata.names import missing_name
from headrace.datasets.mixtures import CombinedStreamingDataset, ParallelStreamingDataset
from headrace.datasets.streaming import StreamingDataset
from headrace.datasets.tokens import TokensLoader
from headrace.loading.loader import StreamingDataLoader

__all__ = [
    "CombinedStreamingDataset",
    "ParallelStreamingDataset",
    "StreamingDataLoader",
    "StreamingDataset",
    "TokensLoader",
]

# Scripts also import from LitData's inner modules. This one answers for them, with the name or with advice.
_INNER = "dataset dataloader combined parallel cache resolver serializers writer temporal weight_scheduler"
for _inner in _INNER.split():
    sys.modules[f"{__name__}.{_inner}"] = sys.modules[__name__]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise missing_name(__name__, name)
