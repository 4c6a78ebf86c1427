"""Samples and blocks of a LitData dataset, a batch at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import ForeignReader, by_group, distinct, edges_of, locate, numbers_at, pieces_of
from headrace.formats.common.decompression import ZSTD_MAGIC, unpack
from headrace.formats.common.faults import checked_count, checked_name, damaged, parsing
from headrace.formats.common.files import File, survey
from headrace.formats.common.look_ahead import LookAhead, Spans
from headrace.formats.common.records import OFFSET_BYTES, VARIABLE, Records, spans
from headrace.formats.common.tensors import TENSOR_DTYPES
from headrace.formats.litdata.chunks import ARROW_BATCH_ROWS, Listed, LitDataChunk, open_chunk
from headrace.formats.litdata.leaves import bare_dtype, field_of
from headrace.formats.litdata.nesting import Branch, leaf_names, parse_spec, samples_of, selected, stack_of
from headrace.formats.parquet.reader import ParquetReader
from headrace.formats.parquet.rows import PackedRows, read_as_python
from headrace.formats.reader import Columns, Reader, Segment
from headrace.formats.tokens.blocks import Blocks, Documents, Streams
from headrace.order import Ints
from headrace.storage.cache.cache import Cache
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader, spread
from headrace.storage.store import Store
from headrace.system.gather import Bytes

_UNKNOWN, _PLAIN, _FRAMED, _ARROW = range(4)
_ARROW_SERIALIZERS = {"str", "int", "float", "bool", "bytes", "json", "pickle"}
_UNIT_BYTES = 1_000_000
_MOST_SAMPLES_IN_A_CHUNK = 1 << 30


def open_litdata(store: Store, cache: Cache, index: Any, *, allow_pickle: bool) -> ForeignReader:
    with parsing(url := store.url_of("index.json"), "its list of chunks"):
        config = index["config"]
        if not index["chunks"]:
            raise HeadraceError(f"The dataset at {store.url} has no samples. Write it again, with some.")
        loader, codec = config.get("item_loader"), config.get("compression")
        if config.get("encryption"):
            raise HeadraceError(f"{store.url} uses LitData's encryption, which headrace can't read. Write it without.")
        if loader not in (None, "PyTreeLoader", "TokensLoader", "ParquetLoader"):
            raise HeadraceError(
                f"{store.url} needs LitData's {brief(loader)}, which headrace does not have. Write it without that."
            )
        if codec and codec.partition(":")[0] != "zstd":
            raise HeadraceError(f"{store.url} uses the compression {brief(codec)}, which headrace does not know.")
        if loader != "ParquetLoader":
            return LitDataReader(store, cache, index["chunks"], config, allow_pickle=allow_pickle)
        names = [checked_name(url, each["filename"]) for each in index["chunks"]]
    return ParquetReader(store.url, survey(names, partial(File.listed_in_index, store, cache), "finding files"))


class LitDataReader(ForeignReader):
    def __init__(self, store: Store, cache: Cache, entries: Sequence[Any], config: Any, *, allow_pickle: bool) -> None:
        url, serializers = store.url_of("index.json"), config["data_format"]
        chunks = [_listed(url, entry) for entry in entries]
        sizes = [checked_count(entry["chunk_bytes"]) for entry in entries]
        segments = [Segment(each.count, size, each.name) for each, size in zip(chunks, sizes, strict=True)]
        super().__init__(store.url, segments, (each.count for each in chunks))
        self._counts, self._chunks = np.diff(self._edges), chunks
        self._root = parse_spec(url, config["data_spec"])
        self._leaves = [
            field_of(store.url, name, serializer, allow_pickle=allow_pickle, is_old="item_loader" not in config)
            for name, serializer in zip(leaf_names(self._root), serializers, strict=True)
        ]
        self._is_bare = config.get("item_loader") == "TokensLoader" or any(each.tokens is not None for each in chunks)
        self._bare_dtype = bare_dtype(serializers[0]) if self._is_bare else None
        if self._is_bare and (self._bare_dtype is None or len(serializers) > 1):
            raise damaged(url, f"it counts tokens, but its samples are {brief(serializers)}, not 1-D arrays")
        self._itemsize = TENSOR_DTYPES[self._bare_dtype or "uint8"].itemsize
        self.holds_tokens = self._is_bare and "int" in str(self._bare_dtype)
        self._items_are_packed = config.get("compression_level") == "sample"

        is_dict = isinstance(self._root, Branch) and self._root.kind is dict
        may_be_arrow = is_dict and "compression_level" in config and set(serializers) <= _ARROW_SERIALIZERS
        self._is_whole = any(".zstd" in each.name for each in chunks)
        frame_rows = checked_count(config.get("compression_batch_size") or 0) if not may_be_arrow else 0
        self._part_edges = self._cut(ARROW_BATCH_ROWS, sum(sizes))
        if self._is_whole or may_be_arrow:
            self.unit_edges = self._part_edges
        elif config.get("compression_level") == "batch" and frame_rows * sum(sizes) > _UNIT_BYTES * len(self):
            self.unit_edges = self._cut(frame_rows, sum(sizes))
        # A row of an Arrow chunk may have keys that the first sample, which the index describes, did not.
        self.fields = None if may_be_arrow else self._fields() if is_dict else {}
        self.wants_hints = store.fast_path("") is None or bool(config.get("compression")) or may_be_arrow

        opener = partial(_open_chunk, store, cache, chunks, self._itemsize, self._is_bare)
        self._ranges = RangeReader(len(chunks), opener, cache)
        self._layouts = np.zeros(len(chunks), np.int8)
        part_opener = partial(_open_part, opener, self._edges, self._part_edges)
        self._parts = RangeReader(len(self._part_edges) - 1, part_opener, cache)
        self._look_ahead = LookAhead(self._ranges, self._ranges)
        self._probed = None if config.get("compression") else self._ranges

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        chunks, numbers = self._locate(ids)
        root = selected(self._root, columns)

        def read_alike(layout: int, places: Ints) -> list[Any]:
            if layout == _ARROW:
                return read_as_python(self._parts, *locate(self._part_edges, ids[places]), columns, hints)
            records = self._records(layout, chunks[places], numbers[places], hints)
            return samples_of(root, lambda leaf: records.values(leaf, self._leaves[leaf]), len(places))

        return by_group(self._layouts_of(chunks), read_alike)

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any | None:
        chunks, numbers = self._locate(ids)
        layouts = self._layouts_of(chunks)
        if layouts[0] == _ARROW or (layouts != layouts[0]).any():
            return None
        records = self._records(int(layouts[0]), chunks, numbers, hints)
        return stack_of(selected(self._root, columns), lambda leaf: records.stack(leaf, self._leaves[leaf]))

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        self._look_ahead.expect(partial(self._spans_ahead, *pieces_of(self._edges, starts, stops)))

    def as_blocks(self, block_size: int, columns: Columns = None, *, boundaries: bool = False) -> Reader:
        if not self.holds_tokens:
            return super().as_blocks(block_size)
        starts = OFFSET_BYTES * (self._counts + 2)
        # The writer forgets to count a chunk whose first item is empty.
        counts = [
            (self._ranges.blob(number).size - starts[number]) // self._itemsize if each.tokens is None else each.tokens
            for number, each in enumerate(self._chunks)
        ]
        streams = Streams(
            ranges=self._ranges,
            counts=np.array(counts, np.int64),
            columns={None: (np.dtype(self._bare_dtype), starts)},
            as_tensors=self._leaves[0].type_name == "tensor",
            in_units=self._is_whole,
            documents=Documents(self._counts, self._document_starts),
        )
        return Blocks(self, streams, block_size, boundaries=boundaries)

    def _fields(self) -> dict[str, list[str]]:
        assert isinstance(self._root, Branch)
        return {
            key: [child.kind.__name__ if isinstance(child, Branch) else self._leaves[child].type_name]
            for key, child in self._root.children.items()
        }

    def _cut(self, rows: int, nbytes: int) -> Ints:
        """Edges that cut each chunk into multiples of `rows`, of about a megabyte or more."""
        if self._is_whole:
            return distinct(self._edges)
        rows *= max(1, _UNIT_BYTES * len(self) // (rows * max(nbytes, 1)))
        chunks, pieces = spread(-(-self._counts // rows))
        return np.append(self._edges[chunks] + rows * pieces, len(self))

    def _layouts_of(self, chunks: Ints) -> Ints:
        if not self._layouts[chunks].all():
            self._layouts[chunks] = list(map(_layout_of, self._ranges.blobs(chunks)))
        return self._layouts[chunks].astype(np.int64)

    def _records(self, layout: int, chunks: Ints, numbers: Ints, hints: ReadHints) -> Records:
        if layout == _FRAMED:
            starts, stops = _framed_spans(self._ranges, chunks, numbers)
            sizes = stops - starts
        else:
            starts, sizes = spans(self._ranges, chunks, numbers, self._counts[chunks], hints)
        content = self._ranges.read(chunks, starts, sizes, hints)

        def url_of(place: int) -> str:
            return self._ranges.blob(int(chunks[place])).url

        if self._items_are_packed:
            content, sizes = _unpacked_items(self.url, content, sizes)
        return Records(content, sizes, None if self._is_bare else np.full(len(self._leaves), VARIABLE), url_of)

    def _document_starts(self, chunks: Ints, numbers: Ints) -> Ints:
        offsets = numbers_at(self._ranges, chunks, OFFSET_BYTES * (numbers + 1), "<u4")[:, 0]
        starts: Ints = (offsets - OFFSET_BYTES * (self._counts[chunks] + 2)) // self._itemsize
        return starts

    def _spans_ahead(self, chunks: Ints, firsts: Ints, counts: Ints, scout: RangeReader[LitDataChunk]) -> Spans:
        """What to fetch for these stretches of samples. Those in Arrow chunks are handed to their own reader."""
        blobs = scout.blobs(chunks)
        layouts = np.array(list(map(_layout_of, blobs)))
        ids = (self._edges[chunks] + firsts)[layouts == _ARROW]
        parts = pieces_of(self._part_edges, ids, ids + counts[layouts == _ARROW])[0]
        self._parts.expect(parts, np.zeros_like(parts), np.ones_like(parts))
        # Any byte of a chunk that is one frame stands for all of it.
        starts, stops = np.zeros_like(chunks), (layouts != _ARROW).astype(np.int64)
        ranged = (layouts == _PLAIN) & ~np.array([each.is_whole for each in blobs], bool)
        if (framed := layouts == _FRAMED).any():
            starts[framed] = _framed_spans(scout, chunks[framed], firsts[framed])[0]
            stops[framed] = _framed_spans(scout, chunks[framed], (firsts + counts - 1)[framed])[1]
        at = OFFSET_BYTES * (np.stack([firsts, firsts + counts])[:, ranged] + 1)
        starts[ranged], stops[ranged] = numbers_at(scout, np.tile(chunks[ranged], 2), at.ravel(), "<u4").reshape(2, -1)
        return chunks, starts, stops - starts


def _listed(url: str, entry: Any) -> Listed:
    count, tokens = checked_count(entry["chunk_size"]), entry.get("dim")
    # Up to about 0.2.38 `chunk_bytes` leaves out the offsets, and packed chunks are smaller still.
    if count > min(_MOST_SAMPLES_IN_A_CHUNK, ARROW_BATCH_ROWS * (entry["chunk_bytes"] + 1)):
        raise damaged(url, f"it gives a chunk {count:,} samples in only {entry['chunk_bytes']:,} bytes")
    return Listed(checked_name(url, entry["filename"]), count, None if tokens is None else checked_count(tokens))


def _layout_of(chunk: LitDataChunk) -> int:
    return _ARROW if chunk.is_arrow else _FRAMED if chunk.is_framed else _PLAIN


def _open_chunk(
    store: Store, cache: Cache, chunks: Sequence[Listed], itemsize: int, bare: bool, number: int
) -> LitDataChunk:
    return open_chunk(store, cache, chunks[number], itemsize, is_bare=bare)


def _open_part(opener: Callable[[int], LitDataChunk], edges: Ints, part_edges: Ints, number: int) -> PackedRows:
    (chunk,), (first,) = locate(edges, part_edges[[number]])
    return opener(int(chunk)).open_rows(int(first), int(first + part_edges[number + 1] - part_edges[number]))


def _framed_spans(ranges: RangeReader[LitDataChunk], chunks: Ints, numbers: Ints) -> Ints:
    found = np.empty((2, len(chunks)), np.int64)
    for chunk in set(chunks.tolist()):
        places = chunks == chunk
        found[:, places] = ranges.blob(chunk).framed_spans(numbers[places])
    return found


def _unpacked_items(url: str, content: Bytes, sizes: Ints) -> tuple[Bytes, Ints]:
    stored = (content.data[start:stop] for start, stop in pairwise(edges_of(sizes).tolist()))
    items = [unpack(f"A sample of {url}", "zstd", each) if each[:4] == ZSTD_MAGIC else each for each in stored]
    return np.frombuffer(b"".join(items), np.uint8), np.array([len(each) for each in items], np.int64)
