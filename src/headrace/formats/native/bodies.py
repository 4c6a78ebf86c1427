"""Where samples and tokens lie in a dataset's chunks, and their bytes."""

from functools import partial

import numpy as np

from headrace.errors import HeadraceError
from headrace.formats.native.chunk import Chunk
from headrace.formats.native.index import INDEX_NAME, ChunkTable
from headrace.formats.native.records import RECORDS
from headrace.formats.native.tokens import TokenColumn, TokenEncoding, Tokens
from headrace.formats.reader import Columns, ReadOptions
from headrace.order import Ints
from headrace.storage.cache.cache import Cache, open_cache
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader, spread
from headrace.storage.store import Store
from headrace.system.gather import Bytes

_OFFSET_BYTES = 4
_FEWEST_READ_AS_RUNS = 64


class ChunkBodies:
    """Places inside a chunk count items: bytes in a chunk of records, tokens in a chunk of documents."""

    def __init__(self, store: Store, table: ChunkTable, options: ReadOptions) -> None:
        rows = table.rows
        try:
            self.encodings = [None if text == RECORDS else TokenEncoding.parse(text) for text in table.encodings]
        except (LookupError, TypeError, ValueError) as error:
            raise HeadraceError(
                f"{store.url_of(INDEX_NAME)} is damaged: an encoding can't be parsed. Write the dataset again."
            ) from error
        self._encoding_numbers = rows["encoding"].astype(np.int64)
        item_bytes = np.array([1 if each is None else each.token_type.itemsize for each in self.encodings], np.int64)
        self._item_bytes = item_bytes[self._encoding_numbers]
        self._offsets_at = rows["body_bytes"] - _OFFSET_BYTES * (rows["samples"] + 1)
        self.sample_edges: Ints = np.concatenate([[0], rows["samples"].cumsum()])
        self.token_edges: Ints = np.concatenate([[0], rows["tokens"].cumsum()])
        cache = open_cache(options.cache_dir, options.max_cache_size)
        self._ranges = RangeReader(len(table), partial(_open_chunk, store, table, cache), cache)
        self._follow = partial(_follow_offsets, self._item_bytes)

    def chunk(self, number: int) -> Chunk:
        return self._ranges.blob(number)

    def locate(self, ids: Ints, hints: ReadHints = NO_HINTS) -> tuple[Ints, Ints, Ints]:
        """Each sample's chunk, and the items at which it starts and stops."""
        if len(ids) > _FEWEST_READ_AS_RUNS and (ids[1:3] - ids[:2] == 1).any():
            return self._locate_runs(ids, hints)
        chunks = self.sample_edges.searchsorted(ids, "right") - 1
        at = self._offsets_at[chunks] + _OFFSET_BYTES * (ids - self.sample_edges[chunks])
        content = self._ranges.read(chunks, at, np.full(len(ids), 2 * _OFFSET_BYTES), hints)
        offsets = content.view("<u4").astype(np.int64)
        return chunks, offsets[0::2], offsets[1::2]

    def offsets(self, chunk: int) -> Ints:
        """The item at which each of a chunk's samples starts, and the end of the last."""
        chunks = np.array([chunk])
        return self.offsets_from(chunks, 0, self._sample_counts(chunks) + 1)

    def offsets_from(self, chunks: Ints, firsts: Ints | int, counts: Ints) -> Ints:
        """Stretches of those offsets, end to end."""
        at = self._offsets_at[chunks] + _OFFSET_BYTES * firsts
        return self._ranges.read(chunks, at, _OFFSET_BYTES * counts).view("<u4").astype(np.int64)

    def read(self, chunks: Ints, starts: Ints, counts: Ints, hints: ReadHints = NO_HINTS) -> Bytes:
        item_bytes = self._item_bytes[chunks]
        return self._ranges.read(chunks, starts * item_bytes, counts * item_bytes, hints)

    def read_tokens(
        self, chunks: Ints, starts: Ints, counts: Ints, columns: Columns, hints: ReadHints
    ) -> dict[TokenColumn, Tokens]:
        """End to end, from chunks of documents that all have the same columns."""
        groups = self.by_encoding(chunks)
        arrays: dict[TokenColumn, Tokens] = {}
        for encoding, places in groups:
            assert encoding is not None
            if len(groups) == 1:
                return encoding.widen(self.read(chunks, starts, counts, hints), columns)
            # Chunks are narrowed one by one, so a batch can meet several widths.
            pieces, within = spread(counts[places])
            targets = (counts.cumsum() - counts)[places][pieces] + within
            content = self.read(chunks[places], starts[places], counts[places], hints)
            for column, tokens in encoding.widen(content, columns).items():
                arrays.setdefault(column, np.empty(counts.sum(), column.dtype))[targets] = tokens
        return arrays

    def read_each(self, chunks: Ints, starts: Ints, sizes: Ints, hints: ReadHints) -> list[bytes]:
        """For chunks of records, as `fetch` is."""
        return self._ranges.read_each(chunks, starts, sizes, hints)

    def fetch(self, chunks: Ints, starts: Ints, sizes: Ints, hints: ReadHints) -> None:
        self._ranges.fetch(chunks, starts, sizes, hints)

    def by_encoding(self, chunks: Ints) -> list[tuple[TokenEncoding | None, Ints]]:
        """The encodings of these chunks (None for records), each with the places in `chunks` that have it."""
        if len(self.encodings) == 1:
            return [(self.encodings[0], np.arange(len(chunks)))]
        numbers = self._encoding_numbers[chunks]
        return [(self.encodings[number], np.flatnonzero(numbers == number)) for number in set(numbers.tolist())]

    def expect_samples(self, starts: Ints, stops: Ints) -> None:
        chunks, starts, counts = cut_at_edges(self.sample_edges, starts, stops)
        at, sizes = self._offsets_at[chunks] + _OFFSET_BYTES * starts, _OFFSET_BYTES * (counts + 1)
        self._ranges.expect(chunks, at, sizes, self._follow)

    def expect_offsets(self, chunks: Ints) -> None:
        self._ranges.expect(chunks, self._offsets_at[chunks], _OFFSET_BYTES * (self._sample_counts(chunks) + 1))

    def expect_tokens(self, starts: Ints, stops: Ints) -> None:
        chunks, starts, counts = cut_at_edges(self.token_edges, starts, stops)
        item_bytes = self._item_bytes[chunks]
        self._ranges.expect(chunks, starts * item_bytes, counts * item_bytes)

    def _locate_runs(self, ids: Ints, hints: ReadHints) -> tuple[Ints, Ints, Ints]:
        lasts = np.append(np.flatnonzero(ids[1:] != ids[:-1] + 1), len(ids) - 1)
        chunks, firsts, counts = cut_at_edges(self.sample_edges, ids[np.append(0, lasts[:-1] + 1)], ids[lasts] + 1)
        at = self._offsets_at[chunks] + _OFFSET_BYTES * firsts
        both = np.tile(chunks, 2), np.append(at, at + _OFFSET_BYTES), np.tile(_OFFSET_BYTES * counts, 2)
        offsets = self._ranges.read(*both, hints).view("<u4").astype(np.int64)
        return chunks.repeat(counts), offsets[: len(ids)], offsets[len(ids) :]

    def _sample_counts(self, chunks: Ints) -> Ints:
        return self.sample_edges[chunks + 1] - self.sample_edges[chunks]


def cut_at_edges(edges: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut ranges that may cross chunks into pieces that don't: each piece's chunk, start in it, and length."""
    chunks = edges[:-1].searchsorted(starts, "right") - 1  # An empty range at the very end is in the last chunk.
    if (stops > edges[chunks + 1]).any():
        ranges, pieces = spread(np.maximum(edges.searchsorted(stops) - chunks, 0))
        chunks = chunks[ranges] + pieces
        starts, stops = np.maximum(starts[ranges], edges[chunks]), np.minimum(stops[ranges], edges[chunks + 1])
    return chunks, starts - edges[chunks], stops - starts


def _open_chunk(store: Store, table: ChunkTable, cache: Cache, number: int) -> Chunk:
    return Chunk(store, table[number], cache)


def _follow_offsets(
    item_bytes: Ints, ranges: RangeReader[Chunk], chunks: Ints, at: Ints, sizes: Ints
) -> tuple[Ints, Ints]:
    """The bytes from the first to the last of each stretch of offsets."""
    ends = np.concatenate([at, at + sizes - _OFFSET_BYTES])
    offsets = ranges.read(np.tile(chunks, 2), ends, np.full(len(ends), _OFFSET_BYTES)).view("<u4")
    starts, stops = offsets.astype(np.int64).reshape(2, -1) * item_bytes[chunks]
    return starts, stops - starts
