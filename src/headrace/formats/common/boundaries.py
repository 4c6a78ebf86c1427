"""Marks where documents lie in blocks of tokens, so that attention can be masked per document."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.formats.reader import LateRows
from headrace.order import Ints
from headrace.storage.ranges import spread

TOKENS_KEY = "input_ids"
"""The name that bare tokens get beside their marks."""
PADDING = -1


def document_marks(
    blocks: int, block_size: int, starts: Ints, padding_starts: Ints | None = None
) -> dict[str, LateRows]:
    """`position_ids` and `document_ids`, each as [block, token].

    `starts` say where documents begin, counting the tokens of the blocks end to end. Both marks count from 0 in each
    block, so a document that a block cuts into starts anew. Padding lasts to its block's end, as document -1.
    """
    block_edges = np.arange(blocks + 1) * block_size
    edges = np.sort(np.concatenate([block_edges, starts, starts[:0] if padding_starts is None else padding_starts]))
    edges = edges[np.diff(edges, prepend=-1) > 0]
    firsts, lengths = edges.searchsorted(block_edges), np.diff(edges)
    numbers = np.arange(len(lengths)) - firsts[:-1].repeat(np.diff(firsts))
    if padding_starts is not None:
        numbers[edges.searchsorted(padding_starts)] = PADDING
    narrow = np.min_scalar_type(block_size)  # Subtracting takes time by the byte.
    columns, begins = np.arange(block_size, dtype=narrow), (edges[:-1] % block_size).astype(narrow)

    def for_each_token(values: NDArray[Any], rows: slice) -> NDArray[Any]:
        first, stop, _ = rows.indices(blocks)
        documents = slice(firsts[first], firsts[stop])
        return values[documents].repeat(lengths[documents]).reshape(-1, block_size)

    return {
        "position_ids": LateRows(lambda rows: (columns - for_each_token(begins, rows)).astype(np.int64)),
        "document_ids": LateRows(partial(for_each_token, numbers)),
    }


def with_marks(tokens: Any, marks: dict[str, Any]) -> dict[str, Any]:
    """A block or a batch, which is an array or a dict of them, together with its marks."""
    fields = tokens if isinstance(tokens, dict) else {TOKENS_KEY: tokens}
    if clashes := sorted(fields.keys() & marks.keys()):
        raise HeadraceError(f"boundaries=True adds {clashes[0]!r}, which the data has too. Leave it out with columns=.")
    return fields | marks


def blocks_between(starts: Ints, stops: Ints, block_size: int, blocks: int | Ints) -> Ints:
    """Those of the first so many blocks that hold a token of these stretches."""
    firsts = starts // block_size
    owners, within = spread(np.maximum(np.minimum(-(-stops // block_size), blocks) - firsts, 0) * (starts < stops))
    return np.unique(firsts[owners] + within)
