"""Tokens that lie end to end in several streams, read as blocks. Each segment is cut on its own.

A segment is one stream, or in Parquet one for each row group:

    segment 0   |    stream 0   |      stream 1      |
                | block 0 | block 1 | block 2 |unused|
    segment 1   |         stream 2         |
                | block 3 | block 4 |unused|
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.formats.common.base import ForeignReader, distinct, edges_of, locate, pieces_of
from headrace.formats.common.boundaries import blocks_between, document_marks, with_marks
from headrace.formats.common.tensors import to_tensor
from headrace.formats.reader import Columns, LateRows, settled
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader, spread


@dataclass(frozen=True)
class Documents:
    counts: Ints
    """For each stream."""
    starts_of: Callable[[Ints, Ints], Ints]
    """Given streams and numbers of documents in them: the token at which each document starts."""

    def first_from(self, streams: Ints, tokens: Ints) -> Ints:
        """The first document that starts at each token or later. The table may be gigabytes, so it is bisected."""
        low, high = np.zeros_like(streams), self.counts[streams]
        while len(open_ := np.flatnonzero(low < high)):
            middle = (low[open_] + high[open_]) // 2
            before = self.starts_of(streams[open_], middle) < tokens[open_]
            low[open_[before]], high[open_[~before]] = middle[before] + 1, middle[~before]
        return low


@dataclass(frozen=True, kw_only=True)
class Streams:
    """Stream `n` is in blob `n` of `ranges`."""

    ranges: RangeReader[Any]
    counts: Ints
    """The tokens in each stream."""
    columns: Mapping[str | None, tuple[np.dtype[Any], Ints]]
    """Each column's dtype, and the byte at which it starts in each stream. Bare tokens have the key None."""
    segment_edges: Ints | None = None
    """The stream with which each segment starts, and then their count. By default, each is a segment."""
    as_tensors: bool = False
    in_units: bool = False
    documents: Documents | None = None


class Blocks(ForeignReader):
    def __init__(self, source: ForeignReader, streams: Streams, block_size: int, *, boundaries: bool) -> None:
        segment_edges = np.arange(len(streams.counts) + 1) if streams.segment_edges is None else streams.segment_edges
        self._token_edges = edges_of(streams.counts)
        self._segment_starts = self._token_edges[segment_edges]
        tokens = np.diff(self._segment_starts)
        if (longest := int(tokens.max(initial=0))) < block_size:
            raise HeadraceError(
                f"{source.url} is cut into blocks one file or chunk at a time, and the longest has "
                f"{longest:,} tokens, too few for a block of {block_size:,}. Use a smaller block_size."
            )
        if boundaries and streams.documents is None:
            raise HeadraceError(
                f"{source.url} does not record where its documents start, so it has no boundaries. "
                "Leave out boundaries=True, and find them from the end-of-text token in a transform."
            )
        counts = (tokens // block_size).tolist()
        by_stream = np.diff(edges_of(streams.counts // block_size)[segment_edges]).tolist()
        segments = [
            replace(a, count=b, count_in_0_1=c) for a, b, c in zip(source.segments, counts, by_stream, strict=True)
        ]
        super().__init__(source.url, segments, counts)
        self.fields, self.pin, self.wants_hints = source.fields, source.pin, source.wants_hints
        self.files_in_0_1, self._source = source.files_in_0_1, source
        if streams.in_units:  # A block belongs to the unit in which it ends.
            owners = spread(np.diff(segment_edges))[0]
            ends = self._edges[owners] + (self._token_edges[1:] - self._segment_starts[owners]) // block_size
            self.unit_edges = distinct(np.append(0, ends))
        self._streams, self._block_size = streams, block_size
        self._documents = streams.documents if boundaries else None

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        stack = self.read_stacked(ids, columns, hints)
        if isinstance(stack, dict):
            fields = settled(stack).items()
            return [{key: self._own(rows[row]) for key, rows in fields} for row in range(len(ids))]
        return [self._own(row) for row in stack]

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any:
        (streams, firsts, counts), arrays = self._pieces(*self._locate(ids), 1), {}
        for key, (dtype, starts) in self._streams.columns.items():
            at = starts[streams] + firsts * dtype.itemsize
            content = self._streams.ranges.read(streams, at, counts * dtype.itemsize, hints)
            arrays[key] = content.view(dtype).astype(dtype.newbyteorder("=")).reshape(len(ids), self._block_size)
        tokens = arrays.get(None, arrays)
        return with_marks(tokens, self._marks(self._documents, streams, firsts, counts)) if self._documents else tokens

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        streams, firsts, counts = self._pieces(*pieces_of(self._edges, starts, stops))
        # Streams of several columns are fetched whole, so the first column stands for all.
        dtype, stream_starts = next(iter(self._streams.columns.values()))
        self._streams.ranges.expect(streams, stream_starts[streams] + firsts * dtype.itemsize, counts * dtype.itemsize)

    def contents(self, segments: int | None = None) -> str:
        return self._source.contents(segments)

    def with_block_size(self, block_size: int) -> "Blocks":
        return Blocks(self._source, self._streams, block_size, boundaries=False)

    @property
    def cut_edges(self) -> Ints:
        return self._edges

    @property
    def document_count(self) -> int | None:
        return int(self._streams.documents.counts.sum()) if self._streams.documents else None

    def documents_in(self, ids: Ints) -> Ints:
        documents = self._streams.documents
        assert documents
        streams, firsts, counts = self._pieces(*self._locate(ids), 1)
        low = np.maximum(documents.first_from(streams, firsts + 1) - 1, 0)
        owners, within = spread(documents.first_from(streams, firsts + counts) - low)
        found = np.unique(edges_of(documents.counts)[streams[owners]] + low[owners] + within)
        _, starts, stops = self._spans_of(found)
        return found.compress(starts < stops)

    def samples_with(self, documents: Ints) -> Ints:
        streams, starts, stops = self._spans_of(documents)
        edges = self._streams.segment_edges
        segments = streams if edges is None else edges.searchsorted(streams, "right") - 1
        shifts = self._token_edges[streams] - self._segment_starts[segments] + self._edges[segments] * self._block_size
        return blocks_between(starts + shifts, stops + shifts, self._block_size, self._edges[segments + 1])

    def _spans_of(self, found: Ints) -> tuple[Ints, Ints, Ints]:
        """Each document's stream, and the tokens at which it starts and stops there."""
        documents = self._streams.documents
        assert documents
        streams, numbers = locate(edges_of(documents.counts), found)
        following = documents.starts_of(streams, np.minimum(numbers + 1, documents.counts[streams] - 1))
        stops = np.where(numbers + 1 < documents.counts[streams], following, self._streams.counts[streams])
        return streams, documents.starts_of(streams, numbers), stops

    def _pieces(self, segments: Ints, blocks: Ints, counts: Ints | int) -> tuple[Ints, Ints, Ints]:
        """Ranges of blocks, as pieces that lie in one stream each: the stream, the first token and the count."""
        firsts, sizes = blocks * self._block_size, np.full(len(blocks), self._block_size) * counts
        if self._streams.segment_edges is None:
            return segments, firsts, sizes
        starts = self._segment_starts[segments] + firsts
        return pieces_of(self._token_edges, starts, starts + sizes)

    def _own(self, row: NDArray[Any]) -> Any:
        return to_tensor(row.copy(), row.dtype.name) if self._streams.as_tensors else row.copy()

    def _marks(self, documents: Documents, streams: Ints, firsts: Ints, counts: Ints) -> dict[str, LateRows]:
        ends = np.concatenate([firsts, firsts + counts])
        low, high = documents.first_from(np.tile(streams, 2), ends).reshape(2, -1)
        rows, within = spread(np.maximum(high - low, 0))
        places = documents.starts_of(streams[rows], low[rows] + within) - firsts[rows] if len(rows) else rows
        if ((places < 0) | (places >= counts[rows])).any():
            raise HeadraceError(f"{self.url} is damaged: its documents are not in order. Restore it from a copy.")
        starts = (counts.cumsum() - counts)[rows] + places
        return document_marks(int(counts.sum()) // self._block_size, self._block_size, starts)


def one_dtype(url: str, dtypes: Mapping[str, np.dtype[Any]]) -> np.dtype[Any]:
    """The dtype that all of these files have."""
    examples = {dtype: name for name, dtype in dtypes.items()}
    if len(examples) > 1:
        found = " and ".join(f"{dtype} in {name!r}" for dtype, name in examples.items())
        raise HeadraceError(f"{url} mixes types: {found}. Choose files of one type with a glob.")
    return next(iter(examples))
