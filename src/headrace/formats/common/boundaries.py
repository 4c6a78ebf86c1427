"""Marks where documents lie in blocks of tokens, so that attention can be masked per document."""

from typing import Any

import numpy as np

from headrace.errors import HeadraceError
from headrace.order import Ints

TOKENS_KEY = "input_ids"
"""The name that bare tokens get beside their marks."""
PADDING = -1


def document_marks(blocks: int, block_size: int, starts: Ints, padding_starts: Ints | None = None) -> dict[str, Ints]:
    """`position_ids` and `document_ids`, each as [block, token].

    `starts` say where documents begin, counting the tokens of the blocks end to end. Both marks count from 0 in each
    block, so a document that a block cuts into starts anew. Padding lasts to its block's end, as document -1.
    """
    begins = np.zeros(blocks * block_size, bool)
    begins[::block_size] = begins[starts] = True
    if padding_starts is not None:
        begins[padding_starts] = True
    edges = np.flatnonzero(begins)
    lengths = np.diff(edges, append=len(begins))
    numbers = np.arange(len(edges)) - edges.searchsorted(edges - edges % block_size)
    if padding_starts is not None:
        numbers[edges.searchsorted(padding_starts)] = PADDING
    return {
        "position_ids": (np.arange(len(begins)) - edges.repeat(lengths)).reshape(blocks, block_size),
        "document_ids": numbers.repeat(lengths).reshape(blocks, block_size),
    }


def with_marks(tokens: Any, marks: dict[str, Any]) -> dict[str, Any]:
    """A block or a batch, which is an array or a dict of them, together with its marks."""
    fields = tokens if isinstance(tokens, dict) else {TOKENS_KEY: tokens}
    if clashes := sorted(fields.keys() & marks.keys()):
        raise HeadraceError(f"boundaries=True adds {clashes[0]!r}, which the data has too. Leave it out with columns=.")
    return fields | marks
