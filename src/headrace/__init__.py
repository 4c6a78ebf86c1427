"""Stream training data into PyTorch Lightning: the same batches on any topology, and exact resume."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.datasets.buckets import Buckets
    from headrace.datasets.mixtures import CombinedStreamingDataset, ParallelStreamingDataset
    from headrace.datasets.sample_info import get_sample_info
    from headrace.datasets.splits import train_test_split
    from headrace.datasets.streaming import StreamingDataset
    from headrace.datasets.tokens import TokensLoader
    from headrace.errors import HeadraceError
    from headrace.lightning import DataMonitor, StreamingDataModule
    from headrace.lightning.vertex import VertexAIEnvironment
    from headrace.loading.loader import StreamingDataLoader
    from headrace.loading.making.padding import PadCollate
    from headrace.loading.sampler import StreamingSampler
    from headrace.order.shuffle import Shuffle
    from headrace.prepare.inputs.files import list_files
    from headrace.prepare.map import map
    from headrace.prepare.merge import merge_datasets
    from headrace.prepare.optimize import optimize
    from headrace.topology import Topology

__version__ = "0.2.0"

# Names load on first use, so that the command line starts without torch.
_HOMES = {
    "Buckets": "datasets.buckets",
    "CombinedStreamingDataset": "datasets.mixtures",
    "DataMonitor": "lightning",
    "HeadraceError": "errors",
    "PadCollate": "loading.making.padding",
    "ParallelStreamingDataset": "datasets.mixtures",
    "Shuffle": "order.shuffle",
    "StreamingDataLoader": "loading.loader",
    "StreamingDataModule": "lightning",
    "StreamingDataset": "datasets.streaming",
    "StreamingSampler": "loading.sampler",
    "TokensLoader": "datasets.tokens",
    "Topology": "topology",
    "VertexAIEnvironment": "lightning.vertex",
    "get_sample_info": "datasets.sample_info",
    "list_files": "prepare.inputs.files",
    "map": "prepare.map",
    "merge_datasets": "prepare.merge",
    "optimize": "prepare.optimize",
    "train_test_split": "datasets.splits",
    "walk": "compat.litdata.names",  # Only for LitData's scripts, so not in __all__.
}

__all__ = [
    "Buckets",
    "CombinedStreamingDataset",
    "DataMonitor",
    "HeadraceError",
    "PadCollate",
    "ParallelStreamingDataset",
    "Shuffle",
    "StreamingDataLoader",
    "StreamingDataModule",
    "StreamingDataset",
    "StreamingSampler",
    "TokensLoader",
    "Topology",
    "VertexAIEnvironment",
    "get_sample_info",
    "list_files",
    "map",
    "merge_datasets",
    "optimize",
    "train_test_split",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        if name.startswith("__"):
            raise AttributeError(name)
        raise import_module("headrace.compat.litdata.names").missing_name(__name__, name)
    if name == "HeadraceError":
        return import_module("headrace.errors").HeadraceError
    import_module("headrace.system")  # On Windows it says why nothing else would load.
    value = getattr(import_module(f"headrace.{_HOMES[name]}"), name)
    globals()[name] = value
    if "torch.serialization" in sys.modules:
        import_module("headrace.stored_names").allow_in_checkpoints()
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
