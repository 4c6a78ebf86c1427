"""From samples to a batch."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch.utils.data import default_collate

from headrace.arguments import optional_number
from headrace.datasets.stacks import LooseRows
from headrace.errors import HeadraceError, brief
from headrace.formats.reader import ListCell, Unstacked
from headrace.system.failures import raise_if_system_fault, recast

Allocate = Callable[[int], memoryview | None]
"""Gives so many bytes for a batch's tensor, or None if ordinary memory will do."""

_LEFT_AS_THEY_ARE = frozenset([str, bytes, type(None), Decimal, UUID, ListCell])


def collate(samples: Sequence[Any], path: str = "sample") -> Any:
    """torch's `default_collate`, which also takes a table's cells, drops no field, and names the field at fault."""
    try:
        samples = _with_same_masks(samples)
        first = samples[0]
        if isinstance(first, Mapping) and any(len(each) != len(first) for each in samples):
            raise KeyError("the samples have different fields")
        if type(first) is dict:
            return {key: collate([each[key] for each in samples], f"{path}[{brief(key)}]") for key in first}
        if type(first) is tuple and all(len(each) == len(first) for each in samples):
            return [collate(each, f"{path}[{place}]") for place, each in enumerate(zip(*samples, strict=True))]
        if isinstance(first, np.ndarray | ListCell) and ListCell in map(type, samples):
            return samples  # Lists of lists are arrays in the rows where they are regular.
        if isinstance(first, np.generic | np.ndarray) and first.dtype.kind in "mM":
            return np.stack(samples)
        if isinstance(first, np.number) and len(set(map(type, samples))) == 1:
            return torch.from_numpy(np.array(samples))
        # A whole sample of None comes from a transform that returns nothing.
        if (first is not None or path != "sample") and _LEFT_AS_THEY_ARE.issuperset(map(type, samples)):
            return samples
        return default_collate(samples)  # type: ignore[arg-type]
    except HeadraceError:
        raise
    except (RuntimeError, TypeError, LookupError, ValueError, OverflowError) as error:
        raise_if_system_fault(error)
        raise recast(error, _why_not_batchable(samples, path) or f"{path} can't be batched: {error}") from error


def _with_same_masks(samples: Sequence[Any]) -> Sequence[Any]:
    """A table that has no null in a column has no mask for it, and may be mixed with one that has."""
    keys = samples[0].keys() if type(samples[0]) is dict else None
    if keys is None or not any(type(each) is dict and each.keys() != keys for each in samples):
        return samples
    rows = [each for each in samples if type(each) is dict]
    masks = {key for each in rows for key in each if type(each[key]) is bool and str(key).endswith("_mask")}
    filled = [each | {mask: each.get(mask, True) for mask in sorted(masks) if mask[:-5] in each} for each in rows]
    return filled if len(rows) == len(samples) else samples


class _Destination(threading.local):
    """torch's collate functions take no argument for this, and a user's `collate_fn` calls them too."""

    allocate: Allocate | None = None


_destination = _Destination()


@contextmanager
def collating_into(allocate: Allocate | None) -> Iterator[None]:
    outer, _destination.allocate = _destination.allocate, allocate
    try:
        yield
    finally:
        _destination.allocate = outer


def stack_in_worker(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Stands in for torch's stacking, which in a worker uses /dev/shm. Like that, it gives a contiguous tensor."""
    first = tensors[0]
    alike = all(type(each) is torch.Tensor and each.dtype == first.dtype and not each.requires_grad for each in tensors)
    if alike and not first.is_quantized:
        return torch.stack(tensors, out=_new_batch(first, (len(tensors), *first.shape)))
    return torch.stack(tensors).contiguous()


def _new_batch(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    allocate = _destination.allocate if type(like) is torch.Tensor and like.is_cpu else None
    memory = allocate(math.prod(shape) * like.element_size()) if allocate else None
    return like.new_empty(shape) if memory is None else torch.frombuffer(memory, dtype=like.dtype).view(shape)


def batches_from_stack(
    stack: Any, rows: list[slice], *, copies: bool, path: str = "sample", in_sequence: bool = False
) -> Iterator[Any]:
    """What `collate` gives for each of these ranges of samples. Without `copies`, they share the stack's memory.

    A batch is copied out only when it is taken, and so into memory that an earlier one has left in the cache.
    """
    if isinstance(stack, np.ndarray):
        finish = np.asarray if stack.dtype.kind in "mM" else torch.from_numpy
        return (finish(stack[each].copy() if copies else stack[each]) for each in rows)
    if isinstance(stack, LooseRows):
        return (torch.from_numpy(stack.joined(each)) for each in rows)
    if isinstance(stack, Unstacked):
        values = tuple(stack.values) if in_sequence else stack.values
        return iter([collate(values[each], path) for each in rows])
    is_dict = isinstance(stack, dict)
    fields = [
        batches_from_stack(field, rows, copies=copies, path=f"{path}[{key!r}]", in_sequence=not is_dict)
        for key, field in (stack.items() if is_dict else enumerate(stack))
    ]
    batches = ([next(field) for field in fields] for _ in rows)
    return (dict(zip(stack, batch, strict=True)) for batch in batches) if is_dict else batches


def with_mask(batch: Any, real: int, size: int) -> dict[str, Any]:
    """Mark which of a padded batch's samples count."""
    fields = dict(batch) if isinstance(batch, Mapping) else {"data": batch}
    if "sample_mask" in fields:
        raise HeadraceError('pad_last adds the field "sample_mask", which this batch has already. Rename yours.')
    return {**fields, "sample_mask": torch.arange(size) < real}


def _why_not_batchable(values: Sequence[Any], path: str) -> str | None:
    first = values[0]
    if len(kinds := {type(value).__name__ for value in values}) > 1:
        return (
            f"{path} can't be batched: it is of the types {sorted(kinds)}. Even them out in a transform or collate_fn."
        )
    if isinstance(first, Mapping):
        if odd := next((value for value in values if value.keys() != first.keys()), None):
            return (
                f"{path} can't be batched: one has the keys {brief(list(first))}, another {brief(list(odd))}. "
                "Choose the common ones with columns=, or pass a collate_fn."
            )
        fields = [([value[key] for value in values], f"{path}[{brief(key)}]") for key in first]
    elif isinstance(first, np.ndarray | torch.Tensor | list | tuple):
        shapes = sorted({tuple(getattr(value, "shape", None) or [_length(value)]) for value in values})
        if len(shapes) > 1:
            return (
                f"{path} can't be batched: its shape varies, from {shapes[0]} to {shapes[-1]}. "
                "Pad it with collate_fn=headrace.PadCollate(), or give it one size in a transform."
            )
        columns = zip(*values, strict=True) if isinstance(first, list | tuple) else ()
        fields = [(list(column), f"{path}[{place}]") for place, column in enumerate(columns)]
    elif isinstance(first, int | float | str | bytes | np.generic):
        return None
    else:
        return (
            f"{path} can't be batched: it is a {type(first).__name__}. Make it a tensor in a transform or collate_fn."
        )
    return next(filter(None, (_why_not_batchable(*field) for field in fields)), None)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list | tuple) else 0


@dataclass(frozen=True)
class PadCollate:
    """A `collate_fn` for samples of uneven length. It pads sequences at their end, to the batch's longest.

    A sequence is a list of numbers, a 1-D array or tensor, or any other that varies in its first dimension.

    Args:
        pad_values: One value for all, or `{field: value}`. With a dict, fields that it does not name are padded with
            0, and only if their length varies.
        multiple_of: Round the length up to a multiple of this. Equal to `max_length`, it gives one fixed shape.
        max_length: Cut longer sequences off at this length.
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.

    pad_values: int | float | dict[str, int | float] = 0
    _: KW_ONLY
    multiple_of: int | None = None
    max_length: int | None = None

    def __post_init__(self) -> None:
        optional_number("multiple_of", self.multiple_of)
        optional_number("max_length", self.max_length)
        values = self.pad_values.values() if isinstance(self.pad_values, Mapping) else [self.pad_values]
        if not all(isinstance(value, int | float | np.number) for value in values):
            raise HeadraceError(f"pad_values must be a number or {{field: number}}, but is {brief(self.pad_values)}.")

    def __call__(self, samples: Sequence[Any]) -> Any:
        if isinstance(self.pad_values, Mapping) and (unknown := set(self.pad_values) - _keys_in(samples[0])):
            raise HeadraceError(
                f"pad_values names {brief(sorted(unknown))}, but the samples' fields are {brief(_keys_in(samples[0]))}."
            )
        return self._batch(samples, None, "sample")

    def _batch(self, values: Sequence[Any], key: Any, path: str) -> Any:
        values = _with_same_masks(values)
        first = values[0]
        if isinstance(first, Mapping) and all(isinstance(v, Mapping) and v.keys() == first.keys() for v in values):
            return {name: self._batch([v[name] for v in values], name, f"{path}[{name!r}]") for name in first}
        if ListCell in map(type, values):
            if _has_numbers(list(values)):
                raise HeadraceError(
                    f"{path} can't be padded: its column has nulls inside lists, or lists of uneven lists. "
                    "Make each an array in a transform, or leave it out with columns=."
                )
            return list(values)
        if all(map(_is_sequence, values)):
            return self._padded([torch.as_tensor(value) for value in values], key, path)
        if isinstance(first, tuple | list) and all(type(v) is type(first) and len(v) == len(first) for v in values):
            return [self._batch(each, key, f"{path}[{place}]") for place, each in enumerate(zip(*values, strict=True))]
        return collate(values, path)

    def _padded(self, tensors: list[torch.Tensor], key: Any, path: str) -> Any:
        lengths = {len(tensor) for tensor in tensors}
        if isinstance(self.pad_values, Mapping):
            value, wanted = self.pad_values.get(key, 0), key in self.pad_values
        else:
            value, wanted = self.pad_values, tensors[0].ndim == 1
        if len({tensor.shape[1:] for tensor in tensors}) > 1:
            raise HeadraceError(f"{path} varies beyond its first dimension, which PadCollate can't pad. Transpose it.")
        if len(lengths) == 1 and not wanted:
            return collate(tensors, path)
        length = max(lengths) + -max(lengths) % (self.multiple_of or 1)
        length = min(length, self.max_length or length)
        longest = max(tensors, key=len)  # An empty list has no dtype of its own.
        if not (longest.is_floating_point() or longest.is_complex() or _holds(longest.dtype, value)):
            raise HeadraceError(f"{path} is {longest.dtype}, which can't hold the pad value {value}. Widen it.")
        batch = _new_batch(longest, (len(tensors), length, *longest.shape[1:])).fill_(value)
        for row, tensor in zip(batch, tensors, strict=True):
            row[: len(tensor)] = tensor[:length]
        return batch


def _holds(dtype: torch.dtype, value: float) -> bool:
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def _has_numbers(value: Any) -> bool:
    return any(map(_has_numbers, value)) if isinstance(value, list) else isinstance(value, int | np.ndarray)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, int | float) for each in value)
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _keys_in(sample: Any) -> set[Any]:
    if isinstance(sample, Mapping):
        return set(sample).union(*map(_keys_in, sample.values()))
    return set().union(*map(_keys_in, sample)) if isinstance(sample, tuple) else set()
