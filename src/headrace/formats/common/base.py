"""What the readers of all foreign formats have in common."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from headrace.errors import HeadraceError
from headrace.formats.common.files import File
from headrace.formats.native.bodies import cut_at_edges
from headrace.formats.reader import Columns, Reader, Segment
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader

PROBE_BYTES = 4096


class ForeignReader(Reader):
    """Samples that lie in consecutive parts: chunks, shards, files or row groups."""

    holds_tokens = False
    """Whether the samples are documents of tokens, which `headrace convert` then stores as such."""
    files_in_0_1: Callable[[], "ForeignReader"] | None = None
    """For a folder or a pattern: opens the files that release 0.1 took there, to recognise its checkpoints."""
    _probed: RangeReader[Any] | None = None
    """Set by formats whose files are not opened with the dataset. The middle of the first then stands for all."""

    def __init__(self, url: str, segments: Sequence[Segment], counts: Iterable[int]) -> None:
        self.url, self.segments, self._edges = url, segments, edges_of(counts)

    def __len__(self) -> int:
        return int(self._edges[-1])

    def contents(self, segments: int | None = None) -> str:
        return self._probe + super().contents(segments)

    @cached_property
    def _probe(self) -> str:
        if self._probed is None:
            return ""
        size = self._probed.blob(0).size
        span = np.array([[0], [max(size - PROBE_BYTES, 0) // 2], [min(size, PROBE_BYTES)]])
        return xxhash.xxh3_64_hexdigest(self._probed.read(*span).data)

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


def probes_of(file: File) -> bytes:
    """Pieces from a file's start, middle and end, each at a multiple of 8 bytes."""
    if file.size <= 3 * PROBE_BYTES:
        return file.head(file.size)
    starts = [(file.size - PROBE_BYTES) * half // 16 * 8 for half in range(3)]
    return b"".join(file.small_part(start, start + PROBE_BYTES) for start in starts)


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
    if len(groups) and (groups == groups[0]).all():
        return read(int(groups[0]), np.arange(len(groups)))
    samples: list[Any] = [None] * len(groups)
    for group in np.unique(groups).tolist():
        places = np.flatnonzero(groups == group)
        for place, sample in zip(places.tolist(), read(group, places), strict=True):
            samples[place] = sample
    return samples
