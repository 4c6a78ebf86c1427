"""Samples of a native dataset, a batch at a time."""

import re
from collections.abc import Callable, Container
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from headrace.errors import HeadraceError
from headrace.formats.common.images import require_pillow
from headrace.formats.native.blocks import BlockReader
from headrace.formats.native.bodies import ChunkBodies
from headrace.formats.native.index import INDEX_NAME, PADDING_BIT, Index
from headrace.formats.native.large import read_large
from headrace.formats.native.layouts import Layout, layout_hashes, parse_layout
from headrace.formats.native.tokens import TokenEncoding, Tokens, as_sample
from headrace.formats.reader import Columns, ListCell, Reader, ReadOptions, class_names_in
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.store import Store
from headrace.system.gather import Bytes

_MAX_KNOWN_LAYOUTS = 1 << 16


class NativeReader(Reader):
    def __init__(self, store: Store, index: Index, options: ReadOptions) -> None:
        if "image" in index.features:
            require_pillow()
        self.url, self.segments, self.fields, self.index = store.url, index.segments, index.fields, index
        self.wants_hints = store.fast_path(INDEX_NAME) is None
        self.packed_block_size = index.metadata.get("packed_block_size")
        self._bodies = ChunkBodies(store, index.chunks, options)
        self._layouts: dict[int, Layout] = {}
        self.store, self.made_from = store, index.metadata.get("made_from")
        self.version = xxhash.xxh3_128_hexdigest(index.chunks.rows["head_hash"].tobytes())
        self._list_columns = index.metadata.get("list_columns", ())
        self.classes, self.masks = index.metadata.get("classes"), _masks_of(index)
        # Of tables that were appended to each other, only some may have had nulls.
        self._table_masks = [
            mask for mask in self.masks if "arrow_schema" in index.metadata and mask in (self.fields or ())
        ]

    def class_names(self) -> dict[str, list[Any]]:
        return class_names_in(self.index.metadata)

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        columns, masks = self._with_masks(columns)
        samples = self._read(ids, columns, hints)
        for mask in masks:
            for sample in samples:
                if type(sample) is dict and self.masks[mask] in sample:
                    sample.setdefault(mask, True)
        return samples

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any | None:
        columns, masks = self._with_masks(columns)
        stack = self._read_stacked(ids, columns, hints)
        for mask in masks:
            if type(stack) is dict and self.masks[mask] in stack:
                stack.setdefault(mask, np.ones(len(ids), bool))
        return stack

    def _with_masks(self, columns: Columns) -> tuple[Columns, list[str]]:
        """A column and its mask come together. Also gives the masks that are true in a sample that lacks them."""
        if columns is None:
            return None, self._table_masks
        stored = (f"{name}_mask" for name in columns if f"{name}_mask" in (self.fields or ()))
        masks = [name for name in (*columns, *stored) if name in self.masks]
        return (*columns, *(name for mask in masks for name in (self.masks[mask], mask))), masks

    def _read(self, ids: Ints, columns: Columns, hints: ReadHints) -> list[Any]:
        chunks, starts, stops = self._locate(ids, hints)
        samples: list[Any] = [None] * len(ids)
        for encoding, places in self._bodies.by_encoding(chunks):
            read = self._read_records if encoding is None else partial(self._read_documents, encoding)
            group = read(chunks[places], starts[places], stops[places], columns, hints)
            if len(group) == len(ids):
                return group
            for place, sample in zip(places.tolist(), group, strict=True):
                samples[place] = sample
        return samples

    def _read_stacked(self, ids: Ints, columns: Columns, hints: ReadHints) -> Any | None:
        if any(columns is None or name in columns for name in self._list_columns):
            return None
        chunks, starts, stops = self._locate(ids, hints)
        (encoding, _), *others = self._bodies.by_encoding(chunks)
        sizes = stops - starts
        if others or (encoding is not None and (sizes != sizes[0]).any()):
            return None
        if encoding is None and (large := read_large(self._bodies, self._layout, chunks, starts, sizes, hints)):
            return large.layout.stack(large.buffer, large.starts, columns, large.apart)
        content = self._bodies.read(chunks, starts, sizes, hints)
        if encoding is not None:
            arrays = encoding.widen(content, columns).items()
            return as_sample({column: each.reshape(len(ids), sizes[0]) for column, each in arrays}, stacked=True)
        stops = sizes.cumsum()
        hashes = layout_hashes(content, stops - sizes)
        if (hashes != hashes[0]).any():
            return None
        layout = self._layout(int(hashes[0]), int(chunks[0]), lambda: content[: stops[0]])
        return layout.stack(content, stops - sizes, columns)

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        self._bodies.expect_samples(starts, stops)

    def lengths(self, ids: Ints, columns: Columns) -> Ints | None:
        if None in self._bodies.encodings:
            return None
        _, starts, stops = self._locate(ids, NO_HINTS)
        return stops - starts

    def read_tokens(
        self, ids: Ints, starts: Ints, counts: Ints, columns: Columns, hints: ReadHints
    ) -> dict[str | None, Tokens] | None:
        if len({each and each.columns for each in self._bodies.encodings}) > 1 or None in self._bodies.encodings:
            return None
        chunks, firsts, _ = self._locate(ids, hints)
        arrays = self._bodies.read_tokens(chunks, firsts + starts, counts, columns, hints)
        return {column.key: tokens for column, tokens in arrays.items()}

    def as_blocks(self, block_size: int, columns: Columns = None, *, boundaries: bool = False) -> Reader:
        if self.packed_block_size not in (None, block_size):
            raise HeadraceError(
                f"{self.url} was packed into blocks of {self.packed_block_size:,} tokens, so blocks of {block_size:,} "
                f"would cut its documents. Use TokensLoader({self.packed_block_size}), or pack it again."
            )
        return BlockReader(self, self._bodies, block_size, boundaries=boundaries)

    def _locate(self, ids: Ints, hints: ReadHints) -> tuple[Ints, Ints, Ints]:
        chunks, starts, stops = self._bodies.locate(ids, hints)
        if self.packed_block_size:
            return chunks, starts & ~PADDING_BIT, stops & ~PADDING_BIT
        return chunks, starts, stops

    def _read_documents(
        self, encoding: TokenEncoding, chunks: Ints, starts: Ints, stops: Ints, columns: Columns, hints: ReadHints
    ) -> list[Any]:
        arrays = encoding.widen(self._bodies.read(chunks, starts, stops - starts, hints), columns).items()
        edges = [0, *(stops - starts).cumsum().tolist()]
        return [as_sample({column: each[a:b].copy() for column, each in arrays}) for a, b in pairwise(edges)]

    def _read_records(self, chunks: Ints, starts: Ints, stops: Ints, columns: Columns, hints: ReadHints) -> list[Any]:
        sizes = stops - starts
        if not self._list_columns and (large := read_large(self._bodies, self._layout, chunks, starts, sizes, hints)):
            return large.layout.decode(large.buffer, large.starts, columns, large.apart)
        content = self._bodies.read(chunks, starts, sizes, hints)
        stops = sizes.cumsum()
        starts = stops - sizes
        samples: list[Any] = [None] * len(chunks)
        hashes = layout_hashes(content, starts)
        order = hashes.argsort(kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(hashes[order])) + 1) if len(order) > 1 else [order]:
            first = places[0]
            record = content[starts[first] : stops[first]]
            layout = self._layout(int(hashes[first]), int(chunks[first]), record.view)
            decoded = layout.decode(content, starts[places], columns)
            if self._list_columns:
                decoded = [_with_list_cells(sample, self._list_columns) for sample in decoded]
            if len(decoded) == len(samples):
                return decoded
            for place, sample in zip(places.tolist(), decoded, strict=True):
                samples[place] = sample
        return samples

    def _layout(self, layout_hash: int, chunk: int, read_record: Callable[[], Bytes]) -> Layout:
        """A record's layout is in its chunk's head or, if that was full, at the record's own end."""
        if layout := self._layouts.get(layout_hash):
            return layout
        listed = {each.hash: each for each in map(parse_layout, self._bodies.chunk(chunk).notes["layouts"])}
        if layout_hash not in listed:
            record = read_record()
            text_bytes = int.from_bytes(record[-4:].tobytes(), "little")
            listed[layout_hash] = parse_layout(record[-4 - text_bytes : -4].tobytes().decode())
        self._layouts = listed if len(self._layouts) > _MAX_KNOWN_LAYOUTS else self._layouts | listed
        return listed[layout_hash]


def _masks_of(index: Index) -> dict[str, str]:
    fields, masks = index.fields or {}, {}
    whole_numbers = (
        r"(u?int\d*|bool)( scalar| array)?" if "arrow_schema" in index.metadata else r"int|bool|u?int\d+ scalar"
    )
    for name, types in fields.items():
        stored = fields.get(f"{name}_mask")
        if stored == ["bool"] or (stored is None and all(re.fullmatch(whole_numbers, each) for each in types)):
            masks[f"{name}_mask"] = name
    return masks


def _with_list_cells(value: Any, names: Container[str]) -> Any:
    """A table's row as it was before it was stored."""
    if type(value) is not dict:
        return ListCell(value) if type(value) is list else value
    return {key: _with_list_cells(each, each) if key in names else each for key, each in value.items()}
