"""What each view does to a source. The arguments are plain values and tables, so a stored dataset can do it again."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from headrace.datasets.columns import column_of
from headrace.datasets.sources import Preferences, StoredSource
from headrace.datasets.tokens import TokensLoader, pads_for
from headrace.errors import HeadraceError
from headrace.formats.derived.blocks import CutBlocks, PackedBlocks, fields_of, not_a_document
from headrace.formats.derived.joined import Arrays, Joined
from headrace.formats.derived.rows import Rows
from headrace.formats.derived.windows import Windows
from headrace.formats.native.reader import NativeReader
from headrace.formats.reader import Columns, Reader
from headrace.order import views
from headrace.order.curation import Curation
from headrace.order.packing import packing_plan
from headrace.storage.cache.tables import derived, shared
from headrace.system.tables import Table, digest_of


def viewed(source: StoredSource, view: views.View) -> StoredSource:
    return _curated(replace(source, view=view), None)


def selected(source: StoredSource, indices: Table, held_out: bool = False) -> StoredSource:
    view = views.Selection(source.view, indices)
    view.is_held_out |= held_out
    return viewed(source, view)


def split(source: StoredSource, fractions: list[str], seed: int, max_block: int, part: int) -> StoredSource:
    return viewed(source, views.split(source.view, list(map(Fraction, fractions)), seed, max_block)[part])


def resampled(source: StoredSource, edges: Table, classes: Table | None) -> StoredSource:
    # Copies lie side by side, and whoever used torch's WeightedRandomSampler never had to ask for a shuffle.
    preferences = source.preferences.over(Preferences(shuffle=True))
    form = f"resample({digest_of(edges.values)})"
    return _curated(replace(source, preferences=preferences, resampling=form, classes=classes), edges)


def excluding(source: StoredSource, indices: Table, names_blocks: bool = False) -> StoredSource:
    """`indices` take the place of any that were excluded before."""
    edges = source.curation.edges if source.curation else None
    return _curated(replace(source, excluded=indices if len(indices) else None, excludes_blocks=names_blocks), edges)


def joined(source: StoredSource, side: Any, matches: Table | None, on: str | None, is_bare: bool) -> StoredSource:
    """`side` is a dataset, or tables by name."""
    main = Rows(source.reader, views.Whole([each.count for each in source.segments]), source.columns)
    rows = side_source(side).rows
    version = rows.reader.version_of(rows.columns)
    version = version and f"{version} {rows.columns} {side_source(side).form} {matches and digest_of(matches.values)}"
    reader = Joined(main, rows, matches, key=on, is_bare=is_bare, version=version)
    reader.prepare(None)
    return replace(source, reader=reader, columns=None)


def side_source(side: Any) -> StoredSource:
    if isinstance(side, Mapping):
        reader = Arrays(side)
        return StoredSource(
            reader=reader, view=views.Whole([len(reader)]), block_size=None, columns=None, transforms=()
        )
    source: StoredSource = side._headrace_catalog().sources[0]
    return source


def in_windows(source: StoredSource, length: int, stride: int, groups: Table) -> StoredSource:
    reader = Windows(source.rows, length, stride, groups)
    if not len(reader):
        raise HeadraceError(
            f"{source.label} has no {length:,} consecutive rows in one group: the most is "
            f"{np.diff(groups.values).max():,}. Use a shorter window, or write each group's rows together."
        )
    by_groups = f",{digest_of(groups.values)}" if len(groups) > 2 else ""
    return _cut(source, reader, f"{source.form} windows({length},{stride}{by_groups})".strip(), None)


def in_blocks(source: StoredSource, **options: Any) -> StoredSource:
    """The options are those of `TokensLoader`."""
    tokens, reader = TokensLoader(**options), source.reader
    size = tokens.block_size
    assert size is not None
    is_native = isinstance(reader, NativeReader) and reader.lengths(np.zeros(1, np.int64), None) is not None
    if (is_native or not reader.has_samples) and not source.view.description and not tokens.packing:
        blocks = blocks_in_place(reader, size, source.columns, boundaries=tokens.boundaries)
        return replace(_cut(source, blocks, "", size), columns=source.columns)
    if not reader.has_samples:
        raise HeadraceError(f"{reader.url} does not say where its documents start. Use a plain blocks({size}).")
    try:
        dtypes = {key: each.dtype for key, each in fields_of(source.rows.first()).items()}
    except ValueError as error:
        raise not_a_document(reader.url, source.stored_index(0), error) from None
    lengths = column_of(source, len)
    edges = shared(reader.cache, np.concatenate([[0], lengths.cumsum()]))
    if tokens.packing:
        pads, cut = pads_for(tokens, dtypes), f"packed({size},{tokens.too_long},{digest_of(edges.values)})"
        plan = derived(reader.cache, cut, lambda: packing_plan(lengths, size, tokens.too_long))
        blocks = PackedBlocks(source.rows, edges, size, plan, pads, boundaries=tokens.boundaries)
    else:
        blocks, cut = CutBlocks(source.rows, edges, size, boundaries=tokens.boundaries), f"cut({size})"
    if not len(blocks):
        raise HeadraceError(
            f"The {edges.values[-1]:,} tokens of {source.label} make no block of {size:,}. Use "
            + ('too_long="split".' if tokens.packing else "a smaller block_size.")
        )
    return _cut(source, blocks, f"{source.form} {cut}".strip(), size)


def blocks_in_place(reader: Reader, block_size: int, columns: Columns, *, boundaries: bool) -> Reader:
    """The format's own way, which needs no table of lengths."""
    blocks = reader.as_blocks(block_size, columns, boundaries=boundaries)
    blocks.cache, blocks.pin, blocks.scans = reader.cache, reader.pin, reader.scans
    blocks.version = reader.version and f"{reader.version} {block_size} {columns} {boundaries}"
    return blocks


OPERATIONS = {each.__name__: each for each in (selected, split, resampled, excluding, joined, in_windows, in_blocks)}


def _cut(source: StoredSource, reader: Reader, cut: str, block_size: int | None) -> StoredSource:
    """A source of the reader's samples. Those that hold an excluded one are excluded."""
    view = views.Whole([each.count for each in reader.segments])
    view.splits, view.is_held_out = source.view.splits, source.view.is_held_out
    made = replace(source, reader=reader, view=view, columns=None, cut=cut, block_size=block_size, curation=None)
    if source.excluded is None:
        return made
    if reader.document_count is None:
        raise HeadraceError(f"{reader.url} does not say where its documents start. Call exclude() after blocks().")
    return excluding(made, shared(reader.cache, reader.samples_with(source.excluded.values)))


def _curated(source: StoredSource, edges: Table | None) -> StoredSource:
    rows = source.excluded and shared(source.reader.cache, source.view.places_of(source.excluded.values))
    curation = Curation(source.count, edges, rows) if edges or rows else None
    if curation and not curation.has_rows_left:
        raise HeadraceError(f"Every sample of this view of {source.label} is excluded. Leave at least one.")
    if curation and rows and source.classes:
        curation = curation.within(source.classes.values)
    return replace(source, curation=curation)
