"""A source's tokens in blocks of an earlier size, and the new blocks that a pass in those has left."""

import re
from dataclasses import replace

from headrace.datasets.sources import Source, StoredSource
from headrace.errors import HeadraceError
from headrace.order.recut import Recut, Rest, blocks_within
from headrace.order.streams import Track
from headrace.order.views import Whole

BLOCK_SIZE_IN_A_FORM = re.compile(r"(?<=blocks\()\d+|(?<=cut\()\d+|(?<=packed\()\d+")

_RUN_BYTES = 1_000_000
_DAMAGED = "The loader's state is damaged: its earlier block size does not fit the data. Use another checkpoint."


def at_block_size(source: Source, block_size: int) -> StoredSource | None:
    """None unless it is all the blocks that are cut from some tokens."""
    if not isinstance(source, StoredSource) or source.view.description or source.resampling or block_size < 1:
        return None
    try:
        reader = source.reader.with_block_size(block_size)
    except HeadraceError:  # There are too few tokens.
        return None
    if reader is None:
        return None
    reader.pin, view = source.reader.pin, Whole([each.count for each in reader.segments])
    view.splits = source.view.splits
    cut = BLOCK_SIZE_IN_A_FORM.sub(str(block_size), source.cut)
    return replace(source, reader=reader, view=view, block_size=block_size, cut=cut, curation=None)


def rest_of(source: Source, recut: Recut) -> Rest:
    old = at_block_size(source, recut.block_size)
    if old is None or not isinstance(source, StoredSource) or not source.block_size or recut.size > old.count:
        raise HeadraceError(_DAMAGED)
    cuts = (recut.block_size, old.reader.cut_edges), (source.block_size, source.reader.cut_edges)
    ranges = blocks_within(*recut.untouched(old.unit_edges), *cuts)
    run_bytes = recut.shuffling.run * old.sample_bytes if recut.shuffling else _RUN_BYTES
    return Rest(recut.pass_number, *ranges, max(1, int(run_bytes / source.sample_bytes)), source.unit_edges)


def with_rest(track: Track, source: Source) -> Track:
    if track.recut is None or not track.is_recut_in(track.recut.pass_number):
        return track
    rest, stretch = rest_of(source, track.recut), track.stretch_for(track.recut.pass_number)
    if stretch is None or stretch.size != rest.count:
        raise HeadraceError(_DAMAGED)
    return replace(track, rest=rest)
