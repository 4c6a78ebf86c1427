"""Opens checkpoints that have pickled our classes as hyperparameters, under whatever names they had then.

Classes of plain values are now stored as `headrace.<class>`. Release 0.1 stored the module that defined each, and for
a dataset all of its private parts too. Those parts come back as inert `Remnant`s, and the data is opened again.
"""

import sys
from functools import cache, cached_property, partial
from importlib import import_module
from types import ModuleType
from typing import Any

_VALUE_CLASSES = {
    "Buckets": "headrace",
    "PadCollate": "headrace.loading.collation",
    "Shuffle": "headrace.order.shuffle",
    "TokensLoader": "headrace.datasets.tokens",
    "Topology": "headrace.topology.detection",
}
# The modules of release 0.1 that a pickled dataset or loader can name. A package comes before its modules.
_MODULES = {
    "datasets": "fetching sources transforms",
    "formats": "boundaries foreign reader tensors",
    "formats.foreign": "base blocks cells files flat litdata look_ahead mds mds_encodings megatron parquet records "
    "tar unpacking values webdataset",
    "formats.foreign.litdata": "chunks leaves nesting reader",
    "formats.native": "blocks bodies chunk index layouts reader tokens",
    "loading": "account",
    "order": "shuffle streams views",
    "storage": "cache direct gcs http hub local mounts ranges remote retries s3 s3_ranges",
}


@cache
def allow_in_checkpoints() -> None:
    """Let `torch.load` make the classes of plain values under `weights_only`, which is its default from torch 2.6."""
    torch, package = sys.modules["torch"], import_module("headrace")
    if torch.__version__ >= "2.6":
        for name, module in _VALUE_CLASSES.items():
            kind = getattr(package, name)
            torch.serialization.add_safe_globals([kind, (kind, f"{module}.{name}")])


def add_module(name: str) -> None:
    """A module that no longer exists, for the unpickler to import."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__path__=[], __getattr__=partial(class_from_release, name))


def class_from_release(module: str, name: str) -> Any:
    if _VALUE_CLASSES.get(name) == module:
        return getattr(import_module("headrace"), name)
    if name.startswith("__") or name[0].islower():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    _answer_for_all_modules()
    return Remnant


class Remnant:
    """Takes the place of a private class or function."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Remnant


def mend_dataset(attributes: dict[str, Any]) -> None:
    """Give a dataset of release 0.1 readers that work. Nothing is read until it is used."""
    mixture = attributes.get("_headrace_mixture")
    for source in [mixture, *mixture.sources] if mixture else [attributes["_headrace_source"]]:
        stored = vars(source)
        if "steps" in stored:
            stored["transforms"] = stored.pop("steps")
            for transform in (each for each in source.transforms if type(each).__name__ == "_OnField"):
                vars(transform).setdefault("_function", vars(transform)["_step"])
        view = stored.get("view")
        while view is not None:
            if hasattr(vars(view).get("_indices"), "dtype"):
                vars(view)["_indices"] = import_module("headrace.system.tables").Table(vars(view)["_indices"])
            view = vars(view).get("_parent")
        if "reader" in stored and not isinstance(stored["reader"], _Reopened):
            boundaries = bool(vars(stored["reader"]).get("_boundaries"))
            stored["reader"] = _Reopened(vars(stored["reader"])["url"], source.block_size, source.columns, boundaries)


class _Reopened:
    def __init__(self, url: str, block_size: int | None, columns: Any, boundaries: bool) -> None:
        self._arguments = url, block_size, columns, boundaries

    @cached_property
    def _reader(self) -> Any:
        url, block_size, columns, boundaries = self._arguments
        opening = import_module("headrace.formats.opening")
        reader = opening.open_reader(url, opening.ReadOptions())
        reader = reader.as_blocks(block_size, columns, boundaries=boundaries) if block_size else reader
        reader.prepare(columns)
        return reader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._reader, name)

    def __len__(self) -> int:
        return len(self._reader)


@cache
def _answer_for_all_modules() -> None:
    for package, names in _MODULES.items():
        for name in (f"headrace.{package}.{each}" for each in names.split()):
            try:
                vars(import_module(name)).setdefault("__getattr__", partial(class_from_release, name))
            except ModuleNotFoundError:
                add_module(name)
