"""What can be told of a map-style dataset without running its `__getitem__`."""

import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

import xxhash
from torch.utils.data import ConcatDataset, Dataset, Subset

_ROWS_COMPARED = 16
_VALUES_COMPARED = 64
_DEPTH_COMPARED = 3


def is_dataset(value: Any) -> bool:
    """Not a sample that has a length and items too, as a tuple, an array or a graph has."""
    kind = type(value)
    has_rows = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    is_sample = isinstance(value, str | bytes | list | tuple) or hasattr(kind, "keys") or hasattr(value, "dtype")
    return isinstance(value, Dataset) or (has_rows and not is_sample)


def contents_of(dataset: Any) -> str:
    """A hash of its class, and of some rows where they are known. Empty for a range, which stands for any dataset."""
    if isinstance(dataset, range):
        return ""
    rows = sorted({number * (len(dataset) - 1) // (_ROWS_COMPARED - 1) for number in range(_ROWS_COMPARED)})
    return xxhash.xxh3_64_hexdigest(ascii(_facts(dataset, rows)).encode())


def class_names_of(dataset: Any) -> dict[str, list[Any]]:
    """The names of the classes by number, for each field of torchvision's folders and Hugging Face's datasets."""
    if type(dataset) is Subset:
        return class_names_of(dataset.dataset)
    if _is_a(dataset, "torchvision", "DatasetFolder") and dataset.target_transform is None:
        return {"label": sorted(dataset.class_to_idx, key=dataset.class_to_idx.get)}
    features = dataset.features if _is_a(dataset, "datasets", "Dataset") else {}
    return {name: each.names for name, each in features.items() if _is_a(each, "datasets", "ClassLabel")}


def _facts(dataset: Any, rows: list[int]) -> Any:
    if type(dataset) is Subset:
        rows = [int(dataset.indices[row]) for row in rows]
        return rows, _facts(dataset.dataset, rows)
    if type(dataset) is ConcatDataset:
        parts: list[Any] = dataset.datasets
        return [(len(each), len(each) and contents_of(each)) for each in parts]
    if _is_a(dataset, "datasets", "Dataset"):
        # Its own fingerprint would refuse the same rows: it follows paths, the library's release and the transform.
        return [_plain(each) for each in dataset.with_format("arrow")[rows].to_pylist()]
    if _is_a(dataset, "torchvision", "DatasetFolder") and len(dataset.samples) == len(dataset):
        return [(os.path.basename(dataset.samples[row][0]), _plain(dataset.samples[row][1])) for row in rows]
    return [_plain(dataset[row]) for row in rows] if type(dataset) in (list, tuple) else type(dataset).__name__


def _plain(value: Any, depth: int = _DEPTH_COMPARED) -> Any:
    """Without what may differ between two runs on the same data: the folders of paths, floats and objects."""
    if isinstance(value, str):
        return os.path.basename(value) if os.path.isabs(value) else value
    if isinstance(value, int | bytes):
        return value
    if depth and isinstance(value, Mapping):
        return sorted((str(key), ascii(_plain(each, depth - 1))) for key, each in value.items())
    if depth and isinstance(value, list | tuple):
        return [_plain(each, depth - 1) for each in islice(value, _VALUES_COMPARED)]
    return None


def _is_a(value: Any, package: str, name: str) -> bool:
    """This imports nothing."""
    return any((each.__module__.partition(".")[0], each.__name__) == (package, name) for each in type(value).__mro__)
