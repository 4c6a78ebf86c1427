"""The names of `litdata.streaming.item_loader`."""

from headrace.compat.litdata.arguments import ParquetLoader, PyTreeLoader
from headrace.datasets.tokens import TokensLoader

__all__ = ["ParquetLoader", "PyTreeLoader", "TokensLoader"]
