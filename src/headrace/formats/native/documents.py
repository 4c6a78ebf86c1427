"""From the record of a document to its narrowed tokens, and back."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from headrace.formats.native.layouts import Layout
from headrace.formats.native.records import MAX_SAMPLE_BYTES, encode
from headrace.formats.native.tokens import TokenColumn, TokenEncoding, Tokens, token_columns

_NARROW_TYPES = [np.iinfo(each) for each in (np.int16, np.int32)]


class DocumentForm:
    """What documents of one layout and one width have in common."""

    def __init__(self, layout: Layout, encoding: TokenEncoding) -> None:
        self.layout, self.encoding = layout, encoding

    def record(self, stored: memoryview) -> bytes:
        """For a document that shares its chunk with other samples."""
        columns = self.encoding.widen(np.frombuffer(stored, np.uint8), None).values()
        head = self.layout.head.pack(self.layout.hash, *map(len, columns), *(each.nbytes for each in columns))
        return b"".join([head, *(each.tobytes() for each in columns)])


def encode_and_narrow(sample: Any) -> tuple[Layout, bytes, tuple[DocumentForm, Tokens] | None]:
    """The sample's layout and record and, if it is a document, its tokens as a chunk holds them."""
    is_bare = type(sample) is np.ndarray and sample.ndim == 1 and sample.nbytes <= MAX_SAMPLE_BYTES
    if is_bare and (found := _bare_layout(sample.dtype)):
        # The commonest document. The general way gives the same, and takes over twice as long.
        layout, column = found
        record = layout.head.pack(layout.hash, len(sample), sample.nbytes) + sample.tobytes()
        stored = _narrowest(sample, column)
        return layout, record, (_form(layout, (stored,)), sample.astype(stored))
    layout, record = encode(sample)
    return layout, record, _narrowed(layout, record)


def _narrowed(layout: Layout, record: bytes) -> tuple[DocumentForm, Tokens] | None:
    if (columns := token_columns(layout)) is None:
        return None
    numbers, start = layout.head.unpack_from(record), layout.head.size
    arrays = []
    for column, length in zip(columns, numbers[1:], strict=False):
        if length != numbers[1]:
            return None
        arrays.append(np.frombuffer(record, column.dtype, length, start))
        start += arrays[-1].nbytes
    form = _form(layout, tuple(map(_narrowest, arrays, columns)))
    if len(arrays) == 1:
        return form, arrays[0].astype(form.encoding.stored_dtypes[0])
    table = np.empty(numbers[1], form.encoding.token_type)
    for number, tokens in enumerate(arrays):
        table[f"f{number}"] = tokens
    return form, table


def common_encoding(encodings: Sequence[TokenEncoding]) -> TokenEncoding:
    """The narrowest that holds the documents of all these."""
    columns, stored = encodings[0].columns, zip(*(each.stored_dtypes for each in encodings), strict=True)
    return TokenEncoding(columns, tuple(map(_holding, stored, columns)))


@lru_cache(maxsize=4096)
def _form(layout: Layout, stored_dtypes: tuple[str, ...]) -> DocumentForm:
    return DocumentForm(layout, TokenEncoding(token_columns(layout) or (), stored_dtypes))


@lru_cache(maxsize=64)
def _bare_layout(dtype: np.dtype[Any]) -> tuple[Layout, TokenColumn] | None:
    if dtype.kind not in "iu":
        return None
    layout, _ = encode(np.empty(0, dtype))
    return (layout, columns[0]) if (columns := token_columns(layout)) else None


def _narrowest(tokens: Tokens, column: TokenColumn) -> str:
    """The smallest dtype of 16 bits or more that holds these tokens, unless theirs is smaller still."""
    if tokens.itemsize > 2:
        if not int(np.bitwise_or.reduce(tokens)) >> 16:  # The usual case, in one pass.
            return "uint16"
        low, high = int(tokens.min()), int(tokens.max())
        for narrow in _NARROW_TYPES:
            if narrow.min <= low and high <= narrow.max:
                return narrow.dtype.name
    return column.dtype


def _holding(narrow: Sequence[Any], column: TokenColumn) -> str:
    return column.dtype if column.dtype in narrow else np.result_type(*narrow).name
