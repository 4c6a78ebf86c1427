"""`PadCollate`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.arguments import optional_number, true_or_false, whole_number
from headrace.errors import HeadraceError, brief
from headrace.formats.reader import ListCell
from headrace.loading.making.collation import collate, new_batch
from headrace.loading.making.fields import WHOLE_SAMPLE, Field, array_of, widened

_IGNORED_LABEL = -100
_MOST_AXES = 64
_NUMBERS = (int, float, np.number, np.bool_)
_fixed: ContextVar[tuple[int, int] | None] = ContextVar("fixed", default=None)


@dataclass(frozen=True)
class PadCollate:
    """A `collate_fn` for samples of uneven length. It pads sequences at their end, to the batch's longest.

    A sequence is a list of numbers, a field's list of such lists, an array or a tensor. It is padded if its length
    varies in the batch, if an argument names its field, or if it has one dimension and `pad_values` is no dict. So
    for one shape in every batch, name the fields that have several dimensions, such as boxes.

    Args:
        pad_values: One value for all, or `{field: value}`. Where none is given it is 0, but -100 for integers named
            `labels`, so that the loss leaves padding out. Unsigned labels then become int64.
        multiple_of: Round the length up to a multiple of this. Equal to `max_length`, it gives one fixed shape.
        max_length: Cut longer sequences off at this length. One for all, or `{field: length}`. By default nothing is
            cut, so that no data is lost unasked.
        lengths: Add `<field>_lengths` for each sequence of a dict, and make any other `(padded, lengths)`.
        axis: The axis of a sample along which it is padded. One for all, or `{field: axis}`. The default is the first,
            as for torch's `pad_sequence`.

    Example:
        >>> batch = PadCollate()([{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": [7], "labels": [7]}])
        >>> batch["input_ids"].tolist(), batch["labels"].tolist()
        ([[5, 6], [7, 0]], [[5, 6], [7, -100]])
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.

    # Older pickles lack the later attributes, and get these defaults.
    pad_values: int | float | dict[str, int | float] | None = None
    _: KW_ONLY
    multiple_of: int | None = None
    max_length: int | dict[str, int] | None = None
    lengths: bool = False
    axis: int | dict[str, int] = 0

    def __post_init__(self) -> None:
        optional_number("multiple_of", self.multiple_of)
        for length in _values(self.max_length):
            optional_number("max_length", length)
        for axis in _values(self.axis):
            whole_number("axis", axis, least=-_MOST_AXES)
        if self.pad_values is not None and not all(isinstance(each, _NUMBERS) for each in _values(self.pad_values)):
            raise HeadraceError(f"pad_values must be a number or {{field: number}}, but is {brief(self.pad_values)}.")
        true_or_false("lengths", self.lengths)

    def __call__(self, samples: Sequence[Any]) -> Any:
        return padded_batch(self, samples, WHOLE_SAMPLE)


@contextmanager
def padding_to(fixed: tuple[int, int]) -> Iterator[None]:
    """Pad to a bucket's bound. `fixed` has that, and the greatest length that the batch's samples had as keys."""
    token = _fixed.set(fixed)
    try:
        yield
    finally:
        _fixed.reset(token)


def padded_batch(options: PadCollate, samples: Sequence[Any], field: Field) -> Any:
    sequences: list[_Sequences] = []
    build = _plan(options, samples, field, None, sequences)
    for name in ("pad_values", "max_length", "axis"):
        given = getattr(options, name)
        if isinstance(given, Mapping) and not set(given) <= _keys_in(samples[0]):
            known = _keys_in(samples[0])
            raise HeadraceError(
                f"{name} names {brief(sorted(set(given) - known))}, but the samples' fields are {brief(known)}."
            )
    for labels in (each for each in sequences if each.is_labels):
        labels.is_padded |= any(each.is_padded and each.lengths == labels.lengths for each in sequences)
    if options.max_length and not isinstance(options.max_length, Mapping):
        _check_one_limit(options.max_length, [each for each in sequences if each.is_padded])
    return build()


class _Sequences:
    """One field's sequence in each sample."""

    def __init__(self, options: PadCollate, values: Sequence[Any], field: Field, key: Any) -> None:
        self._options, self.field = options, field
        tensors = [_as_tensor(value, field, row) for row, value in enumerate(values)]
        if len({each.dtype for each in tensors}) > 1:
            tensors = list(map(torch.from_numpy, widened(tensors, field)))
        first = max(tensors, key=torch.Tensor.dim)
        if first.ndim > 1:  # An empty list, as of an image without boxes, has the others' shape.
            empty = first.new_empty(0, *first.shape[1:])
            tensors = [
                empty if type(own) is list and not own else each for own, each in zip(values, tensors, strict=True)
            ]
        self._value, self._limit = _for_field(options.pad_values, key), _for_field(options.max_length, key)
        self.is_labels = key == "labels" and not (first.is_floating_point() or first.dtype == torch.bool)
        if self._value is None:
            self._value = _IGNORED_LABEL if self.is_labels else 0
            if self.is_labels and not first.dtype.is_signed:
                tensors = [each.long() for each in tensors]
        axis = _for_field(options.axis, key) or 0
        if not -first.ndim <= axis < first.ndim:
            raise HeadraceError(f"{field} has no axis {axis}. Give each field its own, as axis={{field: number}}.")
        self._axis = axis = axis % first.ndim
        shapes = {(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in tensors}
        if len(shapes) > 1:
            others = [tuple("*" if n == axis else size for n, size in enumerate(each.shape)) for each in tensors]
            fix = f"PadCollate pads axis {axis} only. Choose another with axis=, or give it one size in a transform."
            field.check_same(RuntimeError, "shape", others, fix)
        self._tensors, self.lengths = tensors, [each.shape[axis] for each in tensors]
        by_field = options.pad_values, options.max_length, options.axis
        self.is_padded = (
            len(set(self.lengths)) > 1
            or any(isinstance(each, Mapping) and key in each for each in by_field)
            or (first.ndim == 1 and not isinstance(options.pad_values, Mapping))
        )
        self._bound, longest = _fixed.get() or (0, -1)
        self.is_padded |= max(self.lengths) == longest

    def __call__(self) -> Any:
        return (self.batch(), self.kept_lengths()) if self._options.lengths else self.batch()

    def batch(self) -> Any:
        if not self.is_padded:
            return collate(self._tensors, self.field)
        first, axis, longest = self._tensors[0], self._axis, max(self.lengths)
        length = self._bound or longest
        length += -length % (self._options.multiple_of or 1)
        if longest > length and not self._limit:
            raise HeadraceError(
                f"{self.field} has {longest:,} items, and shapes are fixed at its bucket's bound, {length:,}. Have the "
                "buckets' key count what a transform adds, or give PadCollate a max_length for this field."
            )
        length = self._limit if self._limit and longest > length else min(length, self._limit or length)
        if not (first.is_floating_point() or first.is_complex() or _holds(first.dtype, self._value)):
            raise HeadraceError(
                f"{self.field} is {first.dtype}, which can't hold the pad value {self._value}. Widen it."
            )
        shape = (len(self._tensors), *first.shape[:axis], length, *first.shape[axis + 1 :])
        batch = new_batch(first, shape).fill_(self._value)
        for row, tensor, own in zip(batch.transpose(1, axis + 1), self._tensors, self.lengths, strict=True):
            row[:own] = (tensor.transpose(0, axis) if axis else tensor)[:length]
        return batch

    def kept_lengths(self) -> torch.Tensor:
        lengths = torch.tensor(self.lengths)
        return lengths.clamp(max=self._limit) if self._limit and self.is_padded else lengths


def _plan(
    options: PadCollate, values: Sequence[Any], field: Field, key: Any, found: list[_Sequences]
) -> Callable[[], Any]:
    """Adds the sequences in these values to `found`, and gives a function that makes their batch.

    `key` is that of the nearest dict around them.
    """
    first = values[0]
    if all(isinstance(each, Mapping) for each in values):
        columns = field.columns(values).items()
        parts = {name: _plan(options, each, field.child(name), name, found) for name, each in columns}
        return partial(_build_dict, parts, lengths=options.lengths)
    if ListCell in map(type, values):
        if _has_numbers(list(values)):
            raise HeadraceError(
                f"{field} can't be padded: its column has nulls inside lists, or lists of uneven lists. "
                "Make each an array in a transform, or leave it out with columns=."
            )
        return partial(list, values)
    if all(_is_sequence(each) or (field.keys and _is_nested(each)) for each in values):
        found.append(_Sequences(options, values, field, key))
        return found[-1]
    if isinstance(first, tuple | list) and all(type(v) is type(first) and len(v) == len(first) for v in values):
        items = [_plan(options, each, field.child(n), key, found) for n, each in enumerate(zip(*values, strict=True))]
        return lambda: [build() for build in items]
    return partial(collate, values, field)


def _build_dict(parts: Mapping[Any, Callable[[], Any]], *, lengths: bool) -> dict[Any, Any]:
    batch = {}
    for key, part in parts.items():
        batch[key] = part.batch() if isinstance(part, _Sequences) else part()
        if lengths and isinstance(part, _Sequences):
            name = f"{key}_lengths"
            if name in parts:
                raise HeadraceError(f"lengths=True adds the field {brief(name)}, which the samples have. Rename yours.")
            batch[name] = part.kept_lengths()
    return batch


def _check_one_limit(limit: int, padded: Sequence[_Sequences]) -> None:
    """Fields of one length are cut together. Others count different things, as audio and its text do."""
    for row, lengths in enumerate(zip(*(each.lengths for each in padded), strict=True)):
        if min(lengths) != max(lengths) > limit:
            long, short = (padded[lengths.index(each)].field for each in (max(lengths), min(lengths)))
            raise HeadraceError(
                f"max_length={limit} would cut {long}, which has {max(lengths):,} items in {long.name_sample(row)}, "
                f"where {short} has {min(lengths):,}. Say which fields to cut, as max_length={{field: {limit}}}."
            )


def _as_tensor(value: Any, field: Field, row: int) -> torch.Tensor:
    if isinstance(value, list):
        own = Field(lambda _: field.name_sample(row), field.keys)
        value = _array_of_lists(value, own)
    # torch warns of a read-only array, and refuses a flipped one.
    needs_copy = isinstance(value, np.ndarray) and (not value.flags.writeable or min(value.strides) < 0)
    return torch.as_tensor(value.copy() if needs_copy else value)


def _array_of_lists(items: list[Any], field: Field) -> NDArray[Any]:
    shape = [len(items)]
    while items and type(items[0]) is list:
        if any(type(each) is not list or len(each) != len(items[0]) for each in items):
            raise field.refusal(
                RuntimeError,
                f"it holds lists of uneven length in {field.name_sample(0)}. To pad each as a sequence of its own, "
                "make it a tuple in a transform.",
            )
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
    return (array_of(items, field) if items else np.empty(0, np.int64)).reshape(shape)


def _values(option: Any) -> list[Any]:
    return list(option.values()) if isinstance(option, Mapping) else [option]


def _for_field(option: Any, key: Any) -> Any:
    return option.get(key) if isinstance(option, Mapping) else option


def _holds(dtype: torch.dtype, value: float) -> bool:
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def _has_numbers(value: Any) -> bool:
    return any(map(_has_numbers, value)) if isinstance(value, list) else isinstance(value, int | np.ndarray)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list):
        return all(issubclass(kind, _NUMBERS) for kind in set(map(type, value)))
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _is_nested(value: Any) -> bool:
    """A list of lists of numbers, which is how JSON and Hugging Face's datasets hold an array."""
    return type(value) is list and all(
        type(each) is list and (_is_sequence(each) or _is_nested(each)) for each in value
    )


def _keys_in(sample: Any) -> set[Any]:
    if isinstance(sample, Mapping):
        return set(sample).union(*map(_keys_in, sample.values()))
    is_nested = isinstance(sample, tuple | list) and not _is_sequence(sample)
    return set().union(*map(_keys_in, sample)) if is_nested else set()
