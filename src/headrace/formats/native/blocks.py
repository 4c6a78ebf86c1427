"""A dataset of documents, read as blocks of equally many tokens. Blocks run across documents and chunks."""

from typing import Any

import numpy as np

from headrace.errors import HeadraceError
from headrace.formats.common.boundaries import blocks_between, document_marks, with_marks
from headrace.formats.native.bodies import ChunkBodies, cut_at_edges
from headrace.formats.native.document_finder import DocumentFinder
from headrace.formats.native.index import PADDING_BIT
from headrace.formats.native.tokens import TokenColumn, Tokens, as_sample, as_samples, describe_columns
from headrace.formats.reader import Columns, LateRows, Reader, Segment, settled
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints


class BlockReader(Reader):
    def __init__(self, documents: Reader, bodies: ChunkBodies, block_size: int, *, boundaries: bool) -> None:
        kinds = {None if encoding is None else encoding.columns for encoding in bodies.encodings}
        if len(kinds) > 1 or None in kinds:
            found = "; ".join(sorted(describe_columns(kind) if kind else "other samples" for kind in kinds))
            raise HeadraceError(
                f"{documents.url} can't be read as blocks of tokens. That needs 1-D integer arrays, or dicts of "
                f"equally long ones, all of one dtype, and it holds: {found}. Open it without TokensLoader, or write "
                "it with optimize(..., item_loader=TokensLoader())."
            )
        if bodies.token_edges[-1] < block_size:
            raise HeadraceError(
                f"{documents.url} has {bodies.token_edges[-1]:,} tokens, too few for one block of {block_size:,}. "
                "Use a smaller block_size."
            )
        self.url, self.fields, self.wants_hints = documents.url, documents.fields, documents.wants_hints
        self._bodies, self._block_size, self._boundaries = bodies, block_size, boundaries
        self._source, self._documents = documents, DocumentFinder(bodies)
        # A block belongs to the segment that completes it, so an append leaves every earlier block where it was.
        last_chunks = bodies.sample_edges.searchsorted(np.cumsum([each.count for each in documents.segments]))
        counts = np.diff(bodies.token_edges[last_chunks] // block_size, prepend=0).tolist()
        self.segments = [
            Segment(count, each.nbytes, each.digest) for count, each in zip(counts, documents.segments, strict=True)
        ]

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        arrays = self._read(ids, columns, hints)
        blocks = as_samples(arrays, as_views=hints.is_collated)
        if not self._boundaries:
            return blocks
        kind = next(iter(arrays)).kind
        marks = as_samples({TokenColumn(key, kind, "int64"): each for key, each in settled(self._marks(ids)).items()})
        return list(map(with_marks, blocks, marks))

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any:
        blocks = as_sample(self._read(ids, columns, hints), stacked=True)
        return with_marks(blocks, self._marks(ids)) if self._boundaries else blocks

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        starts, stops = starts * self._block_size, stops * self._block_size
        if self._boundaries:
            self._bodies.expect_offsets(cut_at_edges(self._bodies.token_edges, starts, stops)[0])
        self._bodies.expect_tokens(starts, stops)

    def with_block_size(self, block_size: int) -> Reader | None:
        return None if self._source.packed_block_size else self._source.as_blocks(block_size, None)

    @property
    def document_count(self) -> int:
        return int(self._bodies.sample_edges[-1])

    def documents_in(self, ids: Ints) -> Ints:
        found = []
        for chunk, start, count in zip(*(each.tolist() for each in self._pieces(ids)), strict=True):
            offsets = self._bodies.offsets(chunk)
            begins, ends = offsets[:-1] & ~PADDING_BIT, offsets[1:]
            is_inside = (np.maximum(begins, start) < np.minimum(ends, start + count)) & (ends < PADDING_BIT)
            found.append(self._bodies.sample_edges[chunk] + np.flatnonzero(is_inside))
        return np.unique(np.concatenate(found))

    def samples_with(self, documents: Ints) -> Ints:
        chunks, *offsets = self._bodies.locate(documents)
        starts, stops = (self._bodies.token_edges[chunks] + (each & ~PADDING_BIT) for each in offsets)
        return blocks_between(starts, stops, self._block_size, len(self))

    def _pieces(self, ids: Ints) -> tuple[Ints, Ints, Ints]:
        return cut_at_edges(self._bodies.token_edges, ids * self._block_size, (ids + 1) * self._block_size)

    def _marks(self, ids: Ints) -> dict[str, LateRows]:
        chunks, starts, counts = self._pieces(ids)
        pieces, begins, ends = self._documents.near(chunks, starts, starts + counts)
        within = (begins & ~PADDING_BIT) - starts[pieces]
        inside = np.flatnonzero((within >= 0) & (within < counts[pieces]))
        places = (counts.cumsum() - counts)[pieces[inside]] + within[inside]
        return document_marks(len(ids), self._block_size, places, places[ends[inside] >= PADDING_BIT])

    def _read(self, ids: Ints, columns: Columns, hints: ReadHints) -> dict[TokenColumn, Tokens]:
        arrays = self._bodies.read_tokens(*self._pieces(ids), columns, hints)
        return {column: tokens.reshape(len(ids), self._block_size) for column, tokens in arrays.items()}
