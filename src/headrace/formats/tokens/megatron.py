"""Megatron-LM's indexed datasets: tokens in X.bin, and in X.idx where the sequences and documents lie.

X.idx   | head | i32 length of each sequence | i64 byte at which each starts | i64 first sequence of each document |
"""

import struct
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from headrace.errors import HeadraceError
from headrace.formats.common.base import ForeignReader, edges_of, numbers_at, pieces_of, probes_of
from headrace.formats.common.faults import damaged
from headrace.formats.common.files import File, stored_file, survey
from headrace.formats.common.look_ahead import LookAhead, Spans
from headrace.formats.reader import Columns, Reader, Segment
from headrace.formats.tokens.blocks import Blocks, Documents, Streams, one_dtype
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader

_HEAD = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


class _Pair(NamedTuple):
    dtype: np.dtype[Any]
    sequences: int
    documents: int
    digest: str


class MegatronReader(ForeignReader):
    """A sample is a sequence."""

    holds_tokens = True

    def __init__(self, url: str, bins: Sequence[File], indexes: Sequence[File]) -> None:
        pairs = survey(list(zip(bins, indexes, strict=True)), lambda files: _read_pair(*files), "reading indexes")
        self._dtype = one_dtype(url, {file.name: pair.dtype for file, pair in zip(bins, pairs, strict=True)})
        segments = [Segment(p.sequences, file.size, file.name, p.digest) for file, p in zip(bins, pairs, strict=True)]
        super().__init__(url, segments, (pair.sequences for pair in pairs))
        self.fields, self.wants_hints = {}, not bins[0].is_local
        self._sequences, self._documents = np.diff(self._edges), np.array([pair.documents for pair in pairs])
        self._sizes = np.array([file.size for file in bins])
        self._index = RangeReader(len(bins), partial(stored_file, indexes), bins[0].cache)
        self._tokens = RangeReader(len(bins), partial(stored_file, bins), bins[0].cache)
        self._look_ahead = LookAhead(self._index, self._tokens)

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        pairs, numbers = self._locate(ids)
        lengths = numbers_at(self._index, pairs, _HEAD.size + 4 * numbers, "<i4", hints=hints)[:, 0]
        tokens = self._tokens.read(pairs, self._starts(pairs, numbers, hints), lengths * self._dtype.itemsize, hints)
        return [tokens.view(self._dtype)[a:b].copy() for a, b in pairwise(edges_of(lengths).tolist())]

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        pairs, firsts, counts = pieces_of(self._edges, starts, stops)
        starts_at = _HEAD.size + 4 * self._sequences[pairs] + 8 * firsts
        # One range from the lengths to the starts would take in a third of the index, so there are two.
        at, sizes = np.stack([_HEAD.size + 4 * firsts, starts_at], 1).ravel(), np.outer(counts, [4, 8]).ravel()
        self._index.expect(pairs.repeat(2), at, sizes)
        self._look_ahead.expect(partial(self._token_spans, pairs, firsts, counts))

    def lengths(self, ids: Ints, columns: Columns) -> Ints:
        pairs, numbers = self._locate(ids)
        return numbers_at(self._index, pairs, _HEAD.size + 4 * numbers, "<i4")[:, 0]

    def read_tokens(
        self, ids: Ints, starts: Ints, counts: Ints, columns: Columns, hints: ReadHints
    ) -> dict[str | None, Any]:
        (pairs, numbers), size = self._locate(ids), self._dtype.itemsize
        content = self._tokens.read(pairs, self._starts(pairs, numbers, hints) + starts * size, counts * size, hints)
        return {None: content.view(self._dtype).copy()}

    def as_blocks(self, block_size: int, columns: Columns = None, *, boundaries: bool = False) -> Reader:
        streams = Streams(
            ranges=self._tokens,
            counts=self._sizes // self._dtype.itemsize,
            columns={None: (self._dtype, np.zeros_like(self._sizes))},
            documents=Documents(self._documents, self._document_starts),
        )
        return Blocks(self, streams, block_size, boundaries=boundaries)

    def _token_spans(self, pairs: Ints, firsts: Ints, counts: Ints, index: RangeReader[Any]) -> Spans:
        at = _HEAD.size + 4 * self._sequences[pairs] + 8 * np.stack([firsts, firsts + counts - 1])
        first, last = numbers_at(index, np.tile(pairs, 2), at.ravel(), "<i8").reshape(2, -1)
        length = numbers_at(index, pairs, _HEAD.size + 4 * (firsts + counts - 1), "<i4")[:, 0]
        return pairs, first, last - first + length * self._dtype.itemsize

    def _starts(self, pairs: Ints, numbers: Ints, hints: ReadHints = NO_HINTS) -> Ints:
        at = _HEAD.size + 4 * self._sequences[pairs] + 8 * numbers
        return numbers_at(self._index, pairs, at, "<i8", hints=hints)[:, 0]

    def _document_starts(self, pairs: Ints, numbers: Ints) -> Ints:
        counts = self._sequences[pairs]
        firsts = numbers_at(self._index, pairs, _HEAD.size + 12 * counts + 8 * numbers, "<i8")[:, 0]
        # Empty documents at the end start after the last sequence.
        starts = np.where(firsts < counts, self._starts(pairs, np.clip(firsts, 0, counts - 1)), self._sizes[pairs])
        return starts // self._dtype.itemsize


def _read_pair(tokens: File, index: File) -> _Pair:
    head = index.head(_HEAD.size)
    if len(head) < _HEAD.size or not head.startswith(_MAGIC):
        raise damaged(index.url, "it is truncated, or does not begin as Megatron's indexes do")
    _, version, code, sequences, document_edges = _HEAD.unpack(head)
    if version != _VERSION or code not in _DTYPES:
        unknown = f"version {version}" if version != _VERSION else f"dtype code {code}"
        raise HeadraceError(f"{index.url} has the {unknown}, which headrace does not know. Write it with Megatron-LM.")
    if index.size < (needed := _HEAD.size + 12 * sequences + 8 * document_edges):
        raise damaged(index.url, f"it is truncated: it has {index.size:,} bytes, not {needed:,}")
    dtype, end = np.dtype(_DTYPES[code]), 0
    if sequences:
        length_stop, start_stop = _HEAD.size + 4 * sequences, _HEAD.size + 12 * sequences
        end = int.from_bytes(index.small_part(start_stop - 8, start_stop), "little")
        end += int.from_bytes(index.small_part(length_stop - 4, length_stop), "little") * dtype.itemsize
    if tokens.size != end:
        raise damaged(
            tokens.url, f"it is truncated or replaced: it has {tokens.size:,} bytes, and its .idx says {end:,}"
        )
    return _Pair(dtype, sequences, max(document_edges - 1, 0), xxhash.xxh3_64_hexdigest(probes_of(tokens)))
