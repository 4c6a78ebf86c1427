"""Records with large parts, such as the bytes of a file. Each such part is read straight into its `bytes`.

Gathering whole records first would copy those parts twice, and keep a buffer of the batch's size.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from headrace.formats.native.bodies import ChunkBodies
from headrace.formats.native.layouts import Layout, PartsApart, layout_hashes
from headrace.order import Ints
from headrace.storage.hints import ReadHints
from headrace.system.gather import Bytes

# Below these, the system call for each part and the further reads cost more than the copy that they save.
_LARGE_PART_BYTES = 1 << 15
_LARGE_BATCH_BYTES = 1 << 20
_USUAL_HEAD_BYTES = 256


class LargeRecords(NamedTuple):
    layout: Layout
    buffer: Bytes
    starts: Ints
    apart: PartsApart


def read_large(
    bodies: ChunkBodies,
    layout_for: Callable[[int, int, Callable[[], Bytes]], Layout],
    chunks: Ints,
    starts: Ints,
    sizes: Ints,
    hints: ReadHints,
) -> LargeRecords | None:
    """None unless the records share a layout that has large parts."""
    if sizes.sum() < max(_LARGE_PART_BYTES * len(sizes), _LARGE_BATCH_BYTES):
        return None
    bodies.fetch(chunks, starts, sizes, hints)
    read = partial(bodies.read, hints=hints)
    head_sizes = np.minimum(sizes, _USUAL_HEAD_BYTES)
    heads, head_starts = read(chunks, starts, head_sizes).copy(), head_sizes.cumsum() - head_sizes
    hashes = layout_hashes(heads, head_starts)
    if (hashes != hashes[0]).any():
        return None
    layout = layout_for(int(hashes[0]), int(chunks[0]), partial(read, chunks[:1], starts[:1], sizes[:1]))
    if layout.head.size > _USUAL_HEAD_BYTES:
        head_sizes = np.full(len(sizes), layout.head.size)
        heads, head_starts = read(chunks, starts, head_sizes), head_sizes.cumsum() - head_sizes
    edges = np.stack(layout.edges(heads, head_starts), axis=1) + (starts - head_starts)[:, None]
    is_large = np.diff(edges).sum(axis=0) >= _LARGE_PART_BYTES * len(sizes)
    large = [part for part in layout.plain_parts if is_large[part]]
    if not large:
        return None
    begins, ends = edges[:, large], edges[:, 1:][:, large]
    parts = bodies.read_each(chunks.repeat(len(large)), begins.ravel(), (ends - begins).ravel(), hints)
    rest_starts = np.column_stack([starts, ends])
    rest_sizes = np.column_stack([begins, edges[:, -1]]) - rest_starts
    rest = read(chunks.repeat(len(large) + 1), rest_starts.ravel(), rest_sizes.ravel())
    sizes = rest_sizes.sum(axis=1)
    starts = sizes.cumsum() - sizes
    layout.empty_parts(rest, starts, large)
    return LargeRecords(layout, rest, starts, {part: parts[place :: len(large)] for place, part in enumerate(large)})
