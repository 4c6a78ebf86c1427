"""Documents of tokens: 1-D integer arrays, or dicts of equally long ones. A chunk of them holds no records, but
its tokens end to end, with the columns interleaved, so that any block is one range of bytes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.common.tensors import TENSOR_DTYPES, to_tensor
from headrace.formats.native.layouts import Layout
from headrace.formats.reader import Columns

Tokens = NDArray[Any]


class TokenColumn(NamedTuple):
    key: str | None
    """None where the document is a bare array."""
    kind: str
    """"array" or "tensor"."""
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} {self.kind}" if self.key is None else f"{self.key!r}: {self.dtype} {self.kind}"


def describe_columns(columns: Sequence[TokenColumn]) -> str:
    return ", ".join(map(str, columns))


@lru_cache(maxsize=4096)
def token_columns(layout: Layout) -> tuple[TokenColumn, ...] | None:
    """The columns, if samples of this layout can be documents."""
    shape = layout.shape
    is_dict = shape[0] == "dict"
    columns = []
    for leaf, key in zip(shape[1], shape[2], strict=True) if is_dict else [(shape, None)]:
        if leaf[0] not in ("array", "tensor") or leaf[2] != 1 or isinstance(key, int):
            return None
        dtype = TENSOR_DTYPES[leaf[1]] if leaf[0] == "tensor" else np.dtype(leaf[1])
        if dtype.kind not in "iu" or not dtype.isnative or (leaf[0] == "tensor" and dtype.name != leaf[1]):
            return None
        columns.append(TokenColumn(key, leaf[0], dtype.name))
    return tuple(columns) or None


@dataclass(frozen=True)
class TokenEncoding:
    """How one chunk holds its documents."""

    columns: tuple[TokenColumn, ...]
    stored_dtypes: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> "TokenEncoding":
        rows = json.loads(text)["tokens"]
        return TokenEncoding(tuple(TokenColumn(*row[:3]) for row in rows), tuple(row[3] for row in rows))

    def __post_init__(self) -> None:
        if any(np.dtype(name).kind not in "iu" for name in (*self.stored_dtypes, *(c.dtype for c in self.columns))):
            raise ValueError("tokens are integers")

    @property
    def text(self) -> str:
        rows = [[*column, stored] for column, stored in zip(self.columns, self.stored_dtypes, strict=True)]
        return json.dumps({"tokens": rows})

    @cached_property
    def token_type(self) -> np.dtype[Any]:
        """One token of every column."""
        return np.dtype([(f"f{number}", stored) for number, stored in enumerate(self.stored_dtypes)])

    def widen(self, stored: NDArray[np.uint8], columns: Columns) -> dict[TokenColumn, Tokens]:
        """New arrays of the wanted columns, in the dtypes that were given to the writer."""
        table = stored.view(self.token_type)
        numbers = {column.key: number for number, column in enumerate(self.columns)}
        wanted = numbers.values() if columns is None else [numbers[key] for key in columns if key in numbers]
        return {self.columns[number]: table[f"f{number}"].astype(self.columns[number].dtype) for number in wanted}


def as_sample(arrays: dict[TokenColumn, Tokens], *, stacked: bool = False) -> Any:
    """Columns in the form that was written: an array, a tensor or a dict. A stacked batch keeps NumPy arrays."""
    values = {
        column.key: to_tensor(tokens, column.dtype) if column.kind == "tensor" and not stacked else tokens
        for column, tokens in arrays.items()
    }
    return values.get(None, values)


def as_samples(arrays: dict[TokenColumn, Tokens], *, as_views: bool = False) -> list[Any]:
    """`as_sample` of each row. Unless they are views, each has memory of its own."""
    fields = {}
    for column, rows in arrays.items():
        copies = list(rows if as_views else map(np.ndarray.copy, rows))
        fields[column.key] = [to_tensor(each, column.dtype) for each in copies] if column.kind == "tensor" else copies
    if None in fields:
        return fields[None]
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]
