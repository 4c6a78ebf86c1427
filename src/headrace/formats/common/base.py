"""What the readers of all foreign formats have in common."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from headrace.errors import HeadraceError
from headrace.formats.native.bodies import cut_at_edges
from headrace.formats.reader import Columns, Reader, Segment
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader


class ForeignReader(Reader):
    """Samples that lie in consecutive parts: chunks, shards, files or row groups."""

    holds_tokens = False
    """Whether the samples are documents of tokens, which `headrace convert` then stores as such."""

    def __init__(self, url: str, segments: Sequence[Segment], counts: Iterable[int]) -> None:
        self.url, self.segments, self._edges = url, segments, edges_of(counts)

    def __len__(self) -> int:
        return int(self._edges[-1])

    def as_blocks(self, block_size: int, columns: Columns = None, *, boundaries: bool = False) -> Reader:
        raise HeadraceError(
            f"{self.url} does not keep tokens end to end, so it can't be cut into blocks in place. Open it without "
            "TokensLoader, or write its tokens with optimize(..., item_loader=TokensLoader())."
        )

    def whole(self) -> Reader:
        """A reader whose samples hold all of the data."""
        return self

    def _locate(self, ids: Ints) -> tuple[Ints, Ints]:
        return locate(self._edges, ids)


def edges_of(counts: Iterable[int]) -> Ints:
    return np.cumsum([0, *counts], dtype=np.int64)


def locate(edges: Ints, ids: Ints) -> tuple[Ints, Ints]:
    """Each id's part, and its number inside that."""
    parts = edges.searchsorted(ids, "right") - 1
    return parts, ids - edges[parts]


def pieces_of(edges: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
    """Ranges of ids, cut so that each lies in one part: the part, the first number in it, and the count."""
    parts, firsts, counts = cut_at_edges(edges, starts, stops)
    return parts[counts > 0], firsts[counts > 0], counts[counts > 0]


def distinct(edges: Ints) -> Ints:
    """Edges without the parts that are empty."""
    return edges.compress(np.append(True, np.diff(edges) > 0))


def numbers_at(
    ranges: RangeReader[Any], blobs: Ints, starts: Ints, dtype: str, count: int = 1, hints: ReadHints = NO_HINTS
) -> Ints:
    """`count` stored integers from each start, as [start, number]."""
    content = ranges.read(blobs, starts, np.full(len(blobs), count * np.dtype(dtype).itemsize), hints)
    return content.view(dtype).astype(np.int64).reshape(len(blobs), count)


def by_group(groups: Ints, read: Callable[[int, Ints], list[Any]]) -> list[Any]:
    """Samples in their order, from `read(group, places)` for each group."""
    samples: list[Any] = [None] * len(groups)
    for group, places in _places(groups):
        for place, sample in zip(places.tolist(), read(group, places), strict=True):
            samples[place] = sample
    return samples


def _places(groups: Ints) -> Iterator[tuple[int, Ints]]:
    return ((group, np.flatnonzero(groups == group)) for group in sorted(set(groups.tolist())))
