"""Finds the documents that begin in stretches of tokens, with one small read for each stretch."""

from array import array
from collections.abc import Sequence
from operator import getitem

import numpy as np

from headrace.formats.native.bodies import ChunkBodies
from headrace.formats.native.index import PADDING_BIT
from headrace.order import Ints
from headrace.storage.ranges import spread

# That makes 8 kB for a chunk, and 32 MB at most.
_CELLS = 2048
_MOST_CHUNKS_KEPT = 4096


class DocumentFinder:
    """It cuts a chunk's tokens into equal cells, and keeps the first document of each cell."""

    def __init__(self, bodies: ChunkBodies) -> None:
        self._bodies = bodies
        self._firsts: dict[int, Sequence[int]] = {}

    def near(self, chunks: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
        """Each document that begins in a stretch, and a few beside them: the stretch's number, and both its offsets."""
        cell_tokens, numbers = self._cell_tokens(chunks), chunks.tolist()
        known = {chunk: self._firsts_of(chunk) for chunk in set(numbers)}
        tables = [known[chunk] for chunk in numbers]
        low, high = (
            np.fromiter(map(getitem, tables, cells.tolist()), np.int64, len(numbers))
            for cells in (starts // cell_tokens, -(-stops // cell_tokens))
        )
        offsets = self._bodies.offsets_from(chunks, low, high - low + 1)
        stretches, _ = spread(high - low)
        at = np.arange(len(stretches)) + stretches
        return stretches, offsets[at], offsets[at + 1]

    def _cell_tokens(self, chunks: Ints | int) -> Ints:
        edges = self._bodies.token_edges
        tokens: Ints = edges[chunks + 1] - edges[chunks]
        return tokens // _CELLS + 1

    def _firsts_of(self, chunk: int) -> Sequence[int]:
        firsts = self._firsts.get(chunk)
        if firsts is None:
            if len(self._firsts) >= _MOST_CHUNKS_KEPT:
                self._firsts.clear()
            begins = self._bodies.offsets(chunk)[:-1] & ~PADDING_BIT
            cell_starts = np.arange(_CELLS + 1) * self._cell_tokens(chunk)
            firsts = self._firsts[chunk] = array("I", begins.searchsorted(cell_starts).tolist())
        return firsts
