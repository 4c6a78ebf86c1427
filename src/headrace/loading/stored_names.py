"""The names under which checkpoints have pickled our classes, as hyperparameters."""

from functools import cache

import torch

from headrace.datasets.tokens import TokensLoader
from headrace.loading.making.collation import PadCollate
from headrace.order.shuffle import Shuffle
from headrace.topology import Topology

# These hold only plain values. New pickles name them `headrace.<class>`, and release 0.1 named these modules.
_VALUE_CLASSES: dict[type, str] = {
    PadCollate: "headrace.loading.collation",
    Shuffle: "headrace.order.shuffle",
    TokensLoader: "headrace.datasets.tokens",
    Topology: "headrace.topology.detection",
}


@cache
def allow_in_checkpoints() -> None:
    """Let `torch.load` make them under `weights_only`, which is its default from torch 2.6."""
    if torch.__version__ >= "2.6":
        renamed = [(kind, f"{module}.{kind.__name__}") for kind, module in _VALUE_CLASSES.items()]
        torch.serialization.add_safe_globals([*_VALUE_CLASSES, *renamed])
