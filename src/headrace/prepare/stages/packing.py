"""Best-fit packing of documents into blocks: a second stage, which reads the documents that the first one wrote.

The documents are cut into windows by their place in the whole stream of tokens, and each window is packed on its
own. So the blocks depend on the documents alone, and not on tasks, workers or restarts.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.datasets.tokens import TokensLoader, pads_for
from headrace.formats.common.tensors import is_tensor
from headrace.formats.native.chunk import Chunk, ChunkInfo
from headrace.formats.native.tokens import TokenColumn, TokenEncoding, Tokens, as_sample
from headrace.formats.native.writer import ChunkOptions, Written
from headrace.order import Ints
from headrace.prepare.inputs.fingerprint import Fingerprint
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.stages.transfers import storage_faults
from headrace.prepare.stages.work import JobStage, TaskOutput, Work
from headrace.storage.store import Store

# Each window ends in about one block that is partly empty, and is held in memory.
_WINDOW_BLOCKS = 4096
_MAX_WINDOW_TOKENS = 1 << 26

Document = dict[TokenColumn, Tokens]


def packing_stage(store: Store, documents: Written, packing: TokensLoader, options: ChunkOptions) -> JobStage:
    check_pad_values(packing, TokenEncoding.parse(documents.chunks[0].encoding).columns)
    work = _PackingWork(store, documents.chunks, packing, options)
    windows = -(-sum(chunk.tokens for chunk in documents.chunks) // work.window_tokens)
    # If mode="resume" changes the documents or the settings, earlier blocks must not count.
    name = Fingerprint().add([documents.digest, packing]).hex()[:16]
    return JobStage(name=f"pack{name}", label="pack", work=work, inputs=Inputs(range(windows)))


def check_pad_values(packing: TokensLoader, columns: Iterable[TokenColumn]) -> dict[str | None, Tokens]:
    return pads_for(packing, {column.key: column.dtype for column in columns})


def with_signed_labels(document: Any) -> Any:
    labels = document.get("labels") if isinstance(document, Mapping) else None
    if labels is None or "uint" not in str(getattr(labels, "dtype", "")):
        return document
    return {**document, "labels": labels.long() if is_tensor(labels) else labels.astype(np.int64)}


def best_fit(lengths: Sequence[int], block_size: int) -> list[list[int]]:
    """The numbers of the pieces in each block. Longest first, each goes to the fullest block that has room."""
    blocks: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for piece in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        place = bisect_left(rooms, (lengths[piece], 0))
        if place == len(rooms):
            room, block = block_size, len(blocks)
            blocks.append([])
        else:
            room, block = rooms.pop(place)
        blocks[block].append(piece)
        if room > lengths[piece]:
            insort(rooms, (room - lengths[piece], block))
    # As near to the order of the inputs as can be, so that lengths don't fall from a window's start to its end.
    return sorted(sorted(block) for block in blocks)


@dataclass(frozen=True)
class _PackingWork(Work):
    store: Store
    chunks: Sequence[ChunkInfo]
    packing: TokensLoader
    options: ChunkOptions

    @property
    def block_size(self) -> int:
        assert self.packing.block_size is not None
        return self.packing.block_size

    @property
    def window_tokens(self) -> int:
        return min(_WINDOW_BLOCKS * self.block_size, _MAX_WINDOW_TOKENS)

    @cached_property
    def _edges(self) -> Ints:
        return np.cumsum([0, *(chunk.tokens for chunk in self.chunks)])

    def add(self, output: TaskOutput, number: int, item: int) -> None:
        pieces: list[Document] = []
        size, too_long = self.block_size, self.packing.too_long
        with storage_faults():
            for document in self._documents(item):
                length = _length(document)
                if length > size:
                    output.counts[too_long] += 1
                    length = {"split": length, "truncate": size, "drop": 0}[too_long]
                for start in range(0, length, size):
                    pieces.append({column: tokens[start : start + size] for column, tokens in document.items()})
        lengths = [_length(piece) for piece in pieces]
        pads = check_pad_values(self.packing, pieces[0]) if pieces else {}
        for block in best_fit(lengths, size):
            room = size - sum(lengths[piece] for piece in block)
            padding = {column: np.full(room, pads[column.key], column.dtype) for column in pieces[0]}
            output.writer.add_block([as_sample(pieces[piece]) for piece in block], as_sample(padding) if room else None)

    def _documents(self, window: int) -> Iterator[Document]:
        """Those that start in the window."""
        start, stop = window * self.window_tokens, (window + 1) * self.window_tokens
        first = int(self._edges.searchsorted(start, "right")) - 1
        for number in range(first, min(int(self._edges.searchsorted(stop)), len(self.chunks))):
            info, edge = self.chunks[number], int(self._edges[number])
            chunk, encoding = Chunk(self.store, info), TokenEncoding.parse(info.encoding)
            width = encoding.token_type.itemsize
            offsets = _read(chunk, info.tokens * width, info.body_bytes).view("<u4").astype(np.int64)
            low, high = offsets[:-1].searchsorted([start - edge, stop - edge])
            offsets = offsets[low : high + 1]
            columns = encoding.widen(_read(chunk, offsets[0] * width, offsets[-1] * width), None)
            for a, b in pairwise((offsets - offsets[0]).tolist()):
                yield {column: tokens[a:b] for column, tokens in columns.items()}


def _read(chunk: Chunk, start: int, stop: int) -> Any:
    first = start // chunk.frame_bytes
    frames = chunk.load(first, -(-stop // chunk.frame_bytes)) if stop > start else b""
    return np.frombuffer(frames, np.uint8)[start - first * chunk.frame_bytes :][: stop - start]


def _length(document: Document) -> int:
    return len(next(iter(document.values())))
