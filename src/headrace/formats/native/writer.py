"""Samples in, chunks out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from headrace.formats.native.buffers import joined
from headrace.formats.native.chunk import FRAME_BYTES, Chunk, ChunkInfo, build_chunk
from headrace.formats.native.compression import Codec
from headrace.formats.native.documents import encode_and_narrow
from headrace.formats.native.index import CHUNK_SUFFIX, ChunkTable, Fields, Index, join_fields
from headrace.formats.native.layouts import Layout, describe, type_names
from headrace.formats.native.pending import DIGEST_BASE, DIGEST_MODULUS, MAX_CHUNK_BYTES, Encoded, PendingChunk
from headrace.formats.native.records import RECORDS, UnstorableSampleError
from headrace.formats.native.tokens import describe_columns, token_columns
from headrace.formats.reader import Segment
from headrace.storage.store import Store
from headrace.system.threads import in_parallel

Put = Callable[[str, memoryview], None]


@dataclass(frozen=True, kw_only=True)
class ChunkOptions:
    chunk_bytes: int
    """The most that a chunk holds before compression, unless one sample is larger."""
    chunk_size: int | None = None
    """The most samples in a chunk, or tokens if `tokens` is set."""
    codec: Codec | None = None
    tokens: bool = False
    """Refuse what is not a document of tokens, and take lists of ints for int64 arrays."""
    frame_bytes: int = FRAME_BYTES

    def fill(self, chunks: Sequence[ChunkInfo]) -> float:
        """How many full chunks these amount to."""
        by_bytes = sum(chunk.body_bytes for chunk in chunks) / min(self.chunk_bytes, MAX_CHUNK_BYTES)
        weight = sum(chunk.tokens if self.tokens else chunk.samples for chunk in chunks)
        return max(by_bytes, weight / self.chunk_size if self.chunk_size else 0)


@dataclass(frozen=True, kw_only=True)
class Written:
    """Consecutive samples that are in chunks, but in no index yet."""

    chunks: Sequence[ChunkInfo]
    count: int
    nbytes: int
    digest: int
    features: Sequence[str]
    fields: Fields | None

    @staticmethod
    def join(parts: Sequence["Written"]) -> "Written":
        """What one writer would have reported for all these samples, chunk boundaries aside."""
        digest = 0
        for part in parts:
            digest = (digest * pow(DIGEST_BASE, part.count, DIGEST_MODULUS) + part.digest) % DIGEST_MODULUS
        return Written(
            chunks=[chunk for part in parts for chunk in part.chunks],
            count=sum(part.count for part in parts),
            nbytes=sum(part.nbytes for part in parts),
            digest=digest,
            features=sorted({feature for part in parts for feature in part.features}),
            fields=join_fields(part.fields for part in parts),
        )

    def as_index(self, metadata: Mapping[str, Any] | None = None) -> Index:
        """The index of a dataset that is these samples, as one segment."""
        return Index(
            chunks=ChunkTable.of(self.chunks),
            segments=[Segment(self.count, self.nbytes, f"{self.digest:032x}")],
            features=self.features,
            fields=self.fields,
            metadata=metadata or {},
        )


class ChunkWriter:
    """Writes `{prefix}-0.chunk`, `{prefix}-1.chunk` and so on through `put(name, content)`."""

    def __init__(self, put: Put, prefix: str, options: ChunkOptions) -> None:
        self._put, self._prefix, self._options = put, prefix, options
        self._token_layout: Layout | None = None
        self._written: list[Written] = []
        self._names_used = self.added = 0
        self._pending = PendingChunk(self._options.chunk_bytes)

    def add(self, sample: Any) -> None:
        """An `UnstorableSampleError` leaves the writer as it was."""
        _, record, _, content, weight = encoded = self._encode(sample)
        self._make_room(len(content), len(record), weight)
        self._pending.add(encoded)
        self.added += 1

    def add_block(self, pieces: Sequence[Any], padding: Any | None) -> None:
        """Add the documents of one packed block, and then its padding, all to the same chunk."""
        block = [self._encode(each) for each in ([*pieces] if padding is None else [*pieces, padding])]
        needs = ((len(content), len(record), weight) for _, record, _, content, weight in block)
        self._make_room(*map(sum, zip(*needs, strict=True)))
        for encoded in block:
            self._pending.add(encoded)
        if padding is not None:
            self._pending.padding_ends.append(len(self._pending))

    def mark(self) -> Callable[[], None]:
        """A function that takes back every sample added from now on. Chunks already written become unlisted files."""
        pending, state, chunks, layout = self._pending, self._pending.state(), len(self._written), self._token_layout

        def take_back() -> None:
            pending.restore(state)
            self._pending, self._token_layout = pending, layout
            del self._written[chunks:]

        return take_back

    def finish(self) -> Written:
        if self._pending:
            self._flush()
        return Written.join(self._written)

    def _encode(self, sample: Any) -> Encoded:
        sample = _with_arrays(sample) if self._options.tokens else sample
        layout, record, document = encode_and_narrow(sample)
        if self._options.tokens:
            self._check_document(layout, is_document=document is not None)
        if document is None:
            return layout, record, None, record, 1
        form, tokens = document
        return layout, record, form, tokens.tobytes(), len(tokens) if self._options.tokens else 1

    def _make_room(self, size: int, record_bytes: int, weight: int) -> None:
        pending, chunk_size = self._pending, self._options.chunk_size
        if not pending.has_room(size, record_bytes) or (
            chunk_size and pending and pending.weight + weight > chunk_size
        ):
            self._flush()

    def _check_document(self, layout: Layout, *, is_document: bool) -> None:
        if not is_document:
            raise UnstorableSampleError(
                "under TokensLoader it must be a 1-D array, tensor or list of integers, or a dict of equally long "
                f"ones, and this {describe(layout.shape)} is not. Yield one such document at a time."
            )
        first = self._token_layout = self._token_layout or layout
        if layout.hash != first.hash:
            this, earlier = (describe_columns(token_columns(each) or ()) for each in (layout, first))
            raise UnstorableSampleError(
                f"it is ({this}), but earlier documents were ({earlier}). Give them all the same keys and dtype."
            )

    def _flush(self) -> None:
        pending, codec = self._pending, self._options.codec
        encoding, tokens, body, notes = pending.pack()
        name = f"{self._prefix}-{self._names_used}{CHUNK_SUFFIX}"
        self._names_used += 1
        info = _put_chunk(self._put, name, body, {"encoding": encoding, **notes}, len(pending), tokens, self._options)
        shapes = [layout.shape for layout in pending.layouts.values()]
        features = set().union(*map(type_names, shapes), [codec.name] if codec else [])
        written = Written(
            chunks=[info],
            count=info.samples,
            nbytes=pending.nbytes,
            digest=pending.digest,
            features=sorted(features if encoding == RECORDS else {*features, "tokens"}),
            fields=join_fields(_fields(shape) for shape in shapes),
        )
        self._written.append(written)
        self._pending = PendingChunk(self._options.chunk_bytes)


def join_chunks(store: Store, parts: Sequence[ChunkInfo], name: str, options: ChunkOptions) -> ChunkInfo:
    """Write consecutive chunks of one encoding again as a single chunk, without decoding their samples."""
    contents, offsets, layouts, items = [], [np.zeros(1, "<u4")], [], 0
    for part, (chunk, body) in zip(parts, in_parallel(partial(_load, store), parts), strict=True):
        offsets_at = len(body) - 4 * (part.samples + 1)
        contents.append(body[:offsets_at])
        # A chunk has fewer than 2**31 items, so the sum leaves the padding bit as it is.
        offsets.append((np.frombuffer(body, "<u4", offset=offsets_at)[1:] + np.uint32(items)).astype("<u4"))
        items += offsets_at if part.encoding == RECORDS else part.tokens
        layouts += chunk.notes.get("layouts", [])
    notes = {"encoding": parts[0].encoding, **({"layouts": list(dict.fromkeys(layouts))} if layouts else {})}
    whole = joined([*contents, *(each.tobytes() for each in offsets)])
    del contents, body  # Writing takes another copy.
    samples, tokens = sum(part.samples for part in parts), sum(part.tokens for part in parts)
    return _put_chunk(store.write, name, whole, notes, samples, tokens, options)


def _load(store: Store, info: ChunkInfo) -> tuple[Chunk, memoryview]:
    chunk = Chunk(store, info)
    return chunk, memoryview(chunk.load(0, chunk.frames))


def _put_chunk(
    put: Put,
    name: str,
    body: memoryview,
    notes: dict[str, Any],
    samples: int,
    tokens: int,
    options: ChunkOptions,
) -> ChunkInfo:
    head, frames = build_chunk(body, notes, options.codec, options.frame_bytes)
    content = joined([head, *frames])
    put(name, content)
    return ChunkInfo(
        name=name,
        encoding=notes["encoding"],
        samples=samples,
        tokens=tokens,
        body_bytes=len(body),
        file_bytes=len(content),
        head_bytes=len(head),
        head_hash=xxhash.xxh3_64_intdigest(head),
    )


def _fields(shape: Any) -> Fields:
    if shape[0] != "dict":
        return {}
    return {key: [describe(child)] for child, key in zip(shape[1], shape[2], strict=True) if isinstance(key, str)}


def _with_arrays(document: Any, *, nested: bool = False) -> Any:
    """Tokenizers give lists of ints, bare or in a mapping."""
    if isinstance(document, Mapping) and not nested:
        return {key: _with_arrays(column, nested=True) for key, column in document.items()}
    if type(document) is list and set(map(type, document)) <= {int}:
        try:
            return np.array(document, np.int64)
        except OverflowError:
            return document
    return document
