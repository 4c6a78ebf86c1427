"""`Buckets`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

from headrace.arguments import whole_number
from headrace.errors import HeadraceError, brief

MAX_BUCKETS = 1024


@dataclass(frozen=True, eq=False)
class Buckets:
    """Makes each step of samples that are alike, so that all ranks do equal work in few shapes.

    `Buckets(budget=65_536)` batches by length, `Buckets("shape")` by a field's value, and `Buckets()` by source.

    Args:
        by: A field's name, `len`, a function of the stored sample, or an array with a value for each sample. With
            `bounds` or `budget` it is `len` by default. Without them, each distinct value has a bucket.
        bounds: The greatest value in each bucket, in ascending order.
        sizes: The samples in each bucket's step, over all ranks: a list beside `bounds`, or else `{value: size}`. By
            default, the loader's global batch size.
        budget: Chooses the sizes, so that size times bound stays within it for a whole step. Unless they are given, it
            chooses up to 32 bounds too.
        device_budget: The same limit for one batch on one device. Steps are accumulated from as many as that takes.
        multiple_of: A budget's sizes are rounded down to a multiple of this. The default gives equal shares to 8 GPUs.

    Example:
        >>> documents = StreamingDataset("documents")
        >>> loader = StreamingDataLoader(documents, buckets=Buckets(budget=64), collate_fn=PadCollate())
        >>> all(batch.numel() <= 64 for batch in loader)
        True
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.

    by: str | Callable[[Any], Any] | Sequence[Any] | None = None
    _: KW_ONLY
    bounds: list[int | float] | None = None
    sizes: list[int] | dict[Any, int] | None = None
    budget: int | float | None = None
    device_budget: int | float | None = None
    multiple_of: int = 8

    def __post_init__(self) -> None:
        given = vars(self)
        if self.by is len or (self.by is None and self.is_bounded):
            given["by"] = "len"  # A checkpoint that names a function does not load with weights_only.
        for name in ("budget", "device_budget"):
            given[name] = None if given[name] is None else _positive(name, given[name])
        given["multiple_of"] = whole_number("multiple_of", self.multiple_of)
        if self.bounds is not None:
            given["bounds"] = bounds = [_positive("Each bound", each) for each in _listed("bounds", self.bounds)]
            if any(low >= high for low, high in pairwise(bounds)):
                raise HeadraceError(f"bounds must ascend, but are {brief(bounds)}.")
        if isinstance(self.sizes, Mapping):
            given["sizes"] = {key: whole_number("Each size", each) for key, each in self.sizes.items()}
        elif self.sizes is not None:
            given["sizes"] = [whole_number("Each size", each) for each in _listed("sizes", self.sizes)]
        self._check_combination()

    @property
    def is_bounded(self) -> bool:
        return self.bounds is not None or self.budget is not None

    @property
    def has_sizes(self) -> bool:
        return self.sizes is not None or self.budget is not None

    def _check_combination(self) -> None:
        if self.sizes is not None and self.budget is not None:
            raise HeadraceError("budget chooses the sizes. Give sizes or budget, and not both.")
        if self.device_budget is not None and not self.is_bounded:
            raise HeadraceError(
                "device_budget limits size times bound, so it needs budget= or bounds=. To limit the samples in a "
                "batch, give the loader batch_size= beside global_batch_size=."
            )
        if self.bounds and self.sizes is not None and (type(self.sizes) is dict or len(self.sizes) != len(self.bounds)):
            raise HeadraceError(f"sizes must be a list with a size for each of the {len(self.bounds)} bounds.")
        if not self.bounds and self.by is not None and isinstance(self.sizes, list):
            raise HeadraceError("A list of sizes needs bounds. For a bucket for each value, give {value: size}.")
        for name, budget in (("budget", self.budget), ("device_budget", self.device_budget)):
            if self.bounds and budget and budget < self.bounds[-1]:
                raise HeadraceError(f"{name}={budget:,} has no room for one sample at the bound {self.bounds[-1]:,}.")


def _positive(name: str, value: Any) -> int | float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise HeadraceError(f"{name} must be a number above 0, but is {brief(value)}.")
    if name.endswith("budget") and math.isinf(value):
        raise HeadraceError(f"{name} must be finite. For no limit, leave it out.")
    return int(value) if isinstance(value, Integral) else float(value)


def _listed(name: str, given: Any) -> Sequence[Any]:
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple | range) or not 0 < len(values) <= MAX_BUCKETS:
        raise HeadraceError(f"{name} must be a list of 1 to {MAX_BUCKETS:,} numbers, but is {brief(given)}.")
    return values
