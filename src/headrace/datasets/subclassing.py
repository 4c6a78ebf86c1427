"""Lets a subclass's own `__getitem__` and `__len__` see the whole dataset, while its callers see a view of it."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakSet

from headrace.errors import HeadraceError


class _Inside(threading.local):
    dataset: Any = None
    """The one whose own `__getitem__` or `__len__` is running."""
    has_read_transform = False


_inside = _Inside()
_apply_their_transform: "WeakSet[type]" = WeakSet()


def surround(kind: type, name: str, around: str) -> None:
    """Have calls of a method go to the object's method `around`, which gets the original as its first argument."""
    method = getattr(kind, name)
    if name not in vars(kind) and hasattr(method, "is_surrounded"):
        return

    @wraps(method)
    def surrounded(self: Any, /, *arguments: Any, **options: Any) -> Any:
        return getattr(self, around)(method, *arguments, **options)

    vars(surrounded)["is_surrounded"] = True
    setattr(kind, name, surrounded)


def is_from_outside(dataset: Any, name: str, method: Callable[..., Any]) -> bool:
    """Whether a call comes neither through `super()` nor from the dataset's own `__getitem__` or `__len__`."""
    return _inside.dataset is not dataset and getattr(getattr(type(dataset), name), "__wrapped__", None) is method


def own_length(dataset: Any) -> int:
    """The dataset's length before any view."""
    outer, _inside.dataset = _inside.dataset, dataset
    try:
        return len(dataset)
    finally:
        _inside.dataset = outer


def own_sample(dataset: Any, row: Any, *, owns_transform: bool, is_transformed: bool) -> Any:
    """What the subclass's `__getitem__` gives. It is an error if the `transform` attribute is left out or doubled."""
    outer = _inside.dataset, _inside.has_read_transform
    _inside.dataset, _inside.has_read_transform = dataset, False
    try:
        sample, has_read = dataset[row], _inside.has_read_transform
    finally:
        _inside.dataset, _inside.has_read_transform = outer
    kind = type(dataset)
    if has_read and owns_transform:
        _apply_their_transform.add(kind)
    elif has_read and is_transformed:
        raise HeadraceError(
            f"{kind.__name__}.__getitem__ uses self.transform, which super().__getitem__ has applied already. To apply "
            "it once, leave it to super(), or don't pass transform= on to super().__init__."
        )
    elif owns_transform and kind not in _apply_their_transform and kind.__getattribute__ is noting_transform:  # type: ignore[comparison-overlap]
        transform = getattr(dataset, "transform", None)
        if transform and (callable(transform) or isinstance(transform, list | dict)):
            raise HeadraceError(
                f"{kind.__name__} has a transform, but its own __getitem__ made a sample without it. Call "
                "self.transform there, or pass it as transform=. If it is not for every sample, give it another name."
            )
    return sample


def noting_transform(dataset: Any, name: str) -> Any:
    """The `__getattribute__` of a subclass that has its own `__getitem__`."""
    if name == "transform" and _inside.dataset is dataset:
        _inside.has_read_transform = True
    return object.__getattribute__(dataset, name)
