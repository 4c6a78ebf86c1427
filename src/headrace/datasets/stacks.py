"""Samples held field by field, as `Reader.read_stacked` gives them."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from headrace.formats.reader import LateRows, Unstacked
from headrace.order import Ints

_LARGE_ROW_BYTES = 2048


def same_form(first: Any, second: Any) -> bool:
    """Whether two stacks have the same nesting, dtypes and shapes of samples."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return list(first) == list(second) and all(map(same_form, first.values(), second.values()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same_form, first, second))
    return isinstance(first, Unstacked) or (first.dtype, first.shape[1:]) == (second.dtype, second.shape[1:])


def interleave(stacks: Sequence[Any], places: Sequence[Ints]) -> Any:
    """One stack from several of the same form, each sample going to its place."""
    first, count = stacks[0], sum(map(len, places))
    if isinstance(first, dict):
        return {key: interleave([stack[key] for stack in stacks], places) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(interleave(fields, places) for fields in zip(*stacks, strict=True))
    if isinstance(first, Unstacked):
        return Unstacked(in_order([stack.values for stack in stacks], places))
    size = first[:1].nbytes
    if size >= _LARGE_ROW_BYTES and first.dtype.kind not in "mM":
        contents = [stack.ravel().view(np.uint8).data for stack in stacks]
        rows = [[content[at : at + size] for at in range(0, len(content), size)] for content in contents]
        ordered, shape = in_order(rows, places), (-1, *first.shape[1:])
        return LateRows(lambda which: np.frombuffer(bytearray().join(ordered[which]), first.dtype).reshape(shape))
    joined = np.empty((count, *first.shape[1:]), first.dtype)
    for stack, where in zip(stacks, places, strict=True):
        joined[where] = stack
    return joined


def in_order(parts: Sequence[Sequence[Any]], places: Sequence[Ints]) -> list[Any]:
    where = np.concatenate(places)
    values = np.empty(len(where), object)
    values[where] = np.fromiter(chain.from_iterable(parts), object, len(where))
    ordered: list[Any] = values.tolist()
    return ordered
