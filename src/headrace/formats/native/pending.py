"""The samples of a chunk that is not written yet, and the body that they make.

A body is its samples end to end, then their offsets: `samples + 1` of `u32`, which count bytes between records, or
tokens between documents.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import xxhash

from headrace.formats.native.buffers import joined, new_buffer
from headrace.formats.native.documents import DocumentForm, common_encoding
from headrace.formats.native.index import PADDING_BIT
from headrace.formats.native.layouts import Layout
from headrace.formats.native.records import RECORDS
from headrace.order import Ints

MAX_CHUNK_BYTES = 2_000_000_000  # With one largest sample on top, offsets still fit 32 bits.
# The digest is a polynomial in the samples' hashes, so that parts written separately can be joined.
DIGEST_MODULUS = 2**127 - 1
DIGEST_BASE = 0x2545F4914F6CDD1D9E3779B97F4A7C15
# Samples whose keys all differ would swell the head. Past this, a record carries its own layout.
_MAX_LAYOUT_BYTES_IN_HEAD = 1 << 16
_LARGEST_FIRST_BUFFER = 1 << 27

Encoded = tuple[Layout, bytes, DocumentForm | None, bytes, int]
"""A sample's layout, its record, its form if it is a document, what is stored (the record, or narrowed tokens), and
how much it counts towards `chunk_size`."""


class PendingChunk:
    def __init__(self, chunk_bytes: int) -> None:
        self.layouts: dict[int, Layout] = {}
        self.nbytes = self.record_bytes = self.weight = self.digest = 0
        self.padding_ends: list[int] = []
        self._byte_limit = min(chunk_bytes, MAX_CHUNK_BYTES)
        self._buffer = new_buffer(min(chunk_bytes, _LARGEST_FIRST_BUFFER))
        self._edges = [0]
        self._forms: list[DocumentForm | None] = []
        self._layouts_in_head: dict[int, str] = {}
        self._head_room = _MAX_LAYOUT_BYTES_IN_HEAD

    def __len__(self) -> int:
        return len(self._forms)

    def state(self) -> tuple[int, ...]:
        return (
            *(self.nbytes, self.record_bytes, self.weight, self.digest, self._head_room),
            *(len(self), len(self.layouts), len(self._layouts_in_head)),
        )

    def restore(self, state: tuple[int, ...]) -> None:
        self.nbytes, self.record_bytes, self.weight, self.digest, self._head_room = state[:5]
        samples, layouts, layouts_in_head = state[5:]
        del self._edges[samples + 1 :], self._forms[samples:]
        self.padding_ends = [end for end in self.padding_ends if end <= samples]
        self.layouts = dict(islice(self.layouts.items(), layouts))
        self._layouts_in_head = dict(islice(self._layouts_in_head.items(), layouts_in_head))

    def has_room(self, size: int, record_bytes: int) -> bool:
        """An empty chunk takes any sample."""
        count = len(self._forms)
        fits = self.nbytes + size + 4 * (count + 2) <= self._byte_limit
        return not count or (fits and self.record_bytes + record_bytes <= MAX_CHUNK_BYTES)

    def add(self, encoded: Encoded) -> None:
        layout, record, form, content, weight = encoded
        self.digest = (self.digest * DIGEST_BASE + xxhash.xxh3_64_intdigest(record)) % DIGEST_MODULUS
        if layout.hash not in self.layouts:
            self.layouts[layout.hash] = layout
            if len(layout.text) <= self._head_room or not self._layouts_in_head:
                self._layouts_in_head[layout.hash] = layout.text
                self._head_room -= len(layout.text)
        tail = b"" if layout.hash in self._layouts_in_head else self._tail(layout)
        self._edges.append(self._append(content if form else content + tail))
        self._forms.append(form)
        self.nbytes += len(content)
        self.record_bytes += len(record) + len(tail)
        self.weight += weight

    def pack(self) -> tuple[str, int, memoryview, dict[str, Any]]:
        """The chunk's encoding, its count of tokens, its body, and the notes for its head."""
        forms = set(self._forms)
        if len(self.layouts) > 1 or None in forms:
            notes = {"layouts": list(self._layouts_in_head.values())}
            if forms == {None}:
                return RECORDS, 0, self._body(np.array(self._edges)), notes
            records = [form.record(each) + self._tail(form.layout) if form else each for form, each in self._samples()]
            return RECORDS, 0, self._body(_edges_of(records), records), notes
        encoding = common_encoding([form.encoding for form in forms if form])
        widened = None
        if len(forms) > 1:
            documents = (np.frombuffer(each, form.encoding.token_type) for form, each in self._samples() if form)
            widened = [each.astype(encoding.token_type).tobytes() for each in documents]
        offsets = (np.array(self._edges) if widened is None else _edges_of(widened)) // encoding.token_type.itemsize
        tokens = int(offsets[-1])
        offsets[self.padding_ends] |= PADDING_BIT
        return encoding.text, tokens, self._body(offsets, widened), {}

    def _body(self, offsets: Ints, samples: Sequence[bytes | memoryview] | None = None) -> memoryview:
        """These samples, or else those in the buffer as they lie, and then their offsets."""
        table = offsets.astype("<u4").tobytes()
        if samples is not None:
            return joined([*samples, table])
        stop = self._append(table)
        return self._buffer[:stop]

    def _samples(self) -> Iterator[tuple[DocumentForm | None, memoryview]]:
        return zip(self._forms, (self._buffer[start:stop] for start, stop in pairwise(self._edges)), strict=True)

    def _tail(self, layout: Layout) -> bytes:
        if layout.hash in self._layouts_in_head:
            return b""
        return layout.text.encode() + len(layout.text).to_bytes(4, "little")

    def _append(self, data: bytes) -> int:
        """Put bytes after the last sample, and return where they end."""
        start = self._edges[-1]
        stop = start + len(data)
        if stop > len(self._buffer):
            larger = new_buffer(2 * stop)
            larger[:start] = self._buffer[:start]
            self._buffer = larger
        self._buffer[start:stop] = data
        return stop


def _edges_of(samples: Sequence[bytes | memoryview]) -> Ints:
    return np.cumsum([0, *map(len, samples)])
