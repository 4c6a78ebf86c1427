"""From samples to a batch."""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import cache
from operator import attrgetter
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch.utils.data import default_collate

from headrace.compat.torch import collates_as_usual, has_own_collation
from headrace.errors import HeadraceError
from headrace.formats.reader import LateRows, ListCell, Unstacked
from headrace.loading.making.fields import EVEN_OUT, WHOLE_SAMPLE, Field, array_of, widened
from headrace.system.failures import raise_if_system_fault, recast

Allocate = Callable[[int], memoryview | None]
"""Gives so many bytes for a batch's tensor, or None if ordinary memory will do."""

# Values of one form can be batched together. The first that fits a type is its form.
_FORMS: dict[str, Any] = {
    "kept": (str, bytes, type(None), Decimal, UUID),
    "fields": Mapping,
    "items": (list, tuple),
    "numbers": (int, float, np.generic, np.ndarray, torch.Tensor),
    "other": object,
}
_PLAIN_NUMBERS = {int: np.int64, float: np.float64}
_SMALL_ARRAY_BYTES = 1 << 16
_PAD_IT = "Pad it with collate_fn=headrace.PadCollate(), or give it one size in a transform."


def collate(samples: Sequence[Any], field: Field = WHOLE_SAMPLE) -> Any:
    """torch's `default_collate`, which also takes a table's cells, and neither changes a value nor drops a field."""
    first, kinds = samples[0], set(map(type, samples))
    if ListCell in kinds:
        return samples  # Lists of lists are arrays in the rows where they are regular.
    form, *others = set(map(_form_of, kinds))
    if others:
        forms = list(map(_form_of, map(type, samples)))
        names = [type(first if own == forms[0] else each).__name__ for own, each in zip(forms, samples, strict=True)]
        field.check_same(TypeError, "type", names, EVEN_OUT)
    # A whole sample of None comes from a transform that returns nothing.
    if form == "kept" and (field.keys or type(None) not in kinds):
        return samples
    if form in ("fields", "items") and not has_own_collation(first):
        return _collate_fields(samples, field) if form == "fields" else _collate_items(samples, field)
    if form == "kept":
        place = next(place for place, each in enumerate(samples) if each is None)
        raise field.refusal(TypeError, f"it is a NoneType in {field.name_sample(place)}. Have the transform return it.")
    try:
        return _collate_numbers(samples, kinds, field) if form == "numbers" else default_collate(list(samples))
    except HeadraceError:
        raise
    except (RuntimeError, TypeError, LookupError, ValueError, OverflowError) as error:
        raise_if_system_fault(error)
        field.check_same(RuntimeError, "shape", [tuple(getattr(each, "shape", ())) for each in samples], _PAD_IT)
        raise recast(
            error,
            f"{field} can't be batched: it is a {type(first).__name__} in {field.name_sample(0)}. Make it a tensor in "
            f"a transform or collate_fn. torch says: {error}",
        ) from error


@cache
def _form_of(kind: Any) -> str:
    return next(form for form, kinds in _FORMS.items() if issubclass(kind, kinds))


def _collate_fields(samples: Sequence[Any], field: Field) -> Any:
    first = samples[0]
    batch = {key: collate(column, field.child(key)) for key, column in field.columns(samples).items()}
    if type(first) is not dict:
        with suppress(TypeError):  # As in torch, the type is kept where it can be.
            if not isinstance(first, MutableMapping):
                return type(first)(batch)
            clone = copy.copy(first)
            clone.update(batch)
            return clone
    return batch


def _collate_items(samples: Sequence[Any], field: Field) -> Any:
    first = samples[0]
    if len(set(map(len, samples))) > 1:
        field.check_same(RuntimeError, "shape", [(len(each),) for each in samples], _PAD_IT)
    batch = [collate(column, field.child(place)) for place, column in enumerate(zip(*samples, strict=True))]
    if isinstance(first, tuple):
        return type(first)(*batch) if hasattr(first, "_fields") else batch
    if type(first) is list:
        return batch
    clone = copy.copy(first)
    clone[:] = batch
    return clone


def _collate_numbers(samples: Sequence[Any], kinds: set[type], field: Field) -> Any:
    first = samples[0]
    if kinds == {np.ndarray} and _are_small_and_alike(samples) and collates_as_usual(np.ndarray, torch.Tensor):
        # torch would first make each a tensor, which takes longer than copying it.
        shape, allocate = (len(samples), *first.shape), _destination.allocate
        batch = np.ndarray(shape, first.dtype, allocate(len(samples) * first.nbytes) if allocate else None)
        np.concatenate(samples, out=batch.reshape(-1, *first.shape[1:]))
        return torch.from_numpy(batch)
    if not any(issubclass(kind, np.ndarray | torch.Tensor | np.datetime64 | np.timedelta64) for kind in kinds):
        if len(kinds) > 1:
            return torch.from_numpy(array_of(samples, field))
        if type(first) in _PLAIN_NUMBERS and collates_as_usual(type(first)):
            return torch.from_numpy(np.fromiter(samples, _PLAIN_NUMBERS[type(first)], len(samples)))
        return torch.from_numpy(np.array(samples)) if isinstance(first, np.number) else default_collate(list(samples))
    have_dtypes = not any(issubclass(kind, int | float) for kind in kinds)
    if not have_dtypes or len(set(map(attrgetter("dtype"), samples))) > 1:
        samples = widened(samples, field)
    is_time = not isinstance(samples[0], torch.Tensor) and samples[0].dtype.kind in "mM"
    return np.stack(samples) if is_time else default_collate(list(samples))


def _are_small_and_alike(arrays: Sequence[Any]) -> bool:
    first = arrays[0]
    if not (first.ndim and first.dtype.kind in "biuf" and 0 < first.nbytes <= _SMALL_ARRAY_BYTES):
        return False
    shapes = map(len if set(map(attrgetter("ndim"), arrays)) == {1} else attrgetter("shape"), arrays)
    return len(set(shapes)) == 1 and list(map(attrgetter("dtype"), arrays)).count(first.dtype) == len(arrays)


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
        return torch.stack(tensors, out=new_batch(first, (len(tensors), *first.shape)))
    return torch.stack(tensors).contiguous()


def new_batch(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    allocate = _destination.allocate if type(like) is torch.Tensor and like.is_cpu else None
    memory = allocate(math.prod(shape) * like.element_size()) if allocate else None
    return like.new_empty(shape) if memory is None else torch.frombuffer(memory, dtype=like.dtype).view(shape)


def batches_from_stack(
    stack: Any, rows: list[slice], field: Field, *, copies: bool, in_sequence: bool = False
) -> Iterator[Any]:
    """What `collate` gives for each of these ranges of samples. Without `copies`, they share the stack's memory.

    A batch is copied out only when it is taken, and so into memory that an earlier one has left in the cache.
    """
    if isinstance(stack, np.ndarray):
        finish = np.asarray if stack.dtype.kind in "mM" else torch.from_numpy
        return (finish(stack[each].copy() if copies else stack[each]) for each in rows)
    if isinstance(stack, LateRows):
        return (torch.from_numpy(stack.make(each)) for each in rows)
    if isinstance(stack, Unstacked):
        values = tuple(stack.values) if in_sequence else stack.values
        if set(map(type, values)) == {str}:
            return (values[each] for each in rows)
        return iter([collate(values[each], field.starting_at(each.start)) for each in rows])
    is_dict = isinstance(stack, dict)
    fields = [
        batches_from_stack(part, rows, field.child(key), copies=copies, in_sequence=not is_dict)
        for key, part in (stack.items() if is_dict else enumerate(stack))
    ]
    batches = ([next(part) for part in fields] for _ in rows)
    return (dict(zip(stack, batch, strict=True)) for batch in batches) if is_dict else batches


def with_mask(batch: Any, real: int, size: int) -> dict[str, Any]:
    """Mark which of a padded batch's samples count."""
    fields = dict(batch) if isinstance(batch, Mapping) else {"data": batch}
    if "sample_mask" in fields:
        raise HeadraceError('pad_last adds the field "sample_mask", which this batch has already. Rename yours.')
    return {**fields, "sample_mask": torch.arange(size) < real}
