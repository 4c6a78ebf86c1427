"""Checkpoints of release 0.1 on data that it misread, and that now has other samples."""

import re
from dataclasses import replace

from headrace.datasets.saved import SavedSource
from headrace.datasets.sources import Source, StoredSource, fingerprint_of
from headrace.errors import HeadraceError
from headrace.formats.common.base import ForeignReader
from headrace.formats.reader import Reader


def why_recounted(source: Source, entry: SavedSource) -> str | None:
    """What that release got wrong in this source, if the entry was saved from it."""
    if not entry.contents and isinstance(source, StoredSource) and _had_no_own_length(source, entry):
        return "ignored its __len__"
    if entry.contents or source.form != entry.form or not isinstance(source, StoredSource):
        return None
    if not isinstance(source.reader, ForeignReader) or (
        source.pin and entry.pin and source.pin.conflict_with(entry.pin)
    ):
        return None
    if _was(source.reader, entry):
        return f"left out {'tokens at the end of each row group' if source.block_size else 'joined tar archives'}"
    try:
        reader: Reader | None = source.reader.files_in_0_1() if source.reader.files_in_0_1 else None
        if reader is not None and source.block_size:
            reader = reader.as_blocks(source.block_size, source.columns)
    except HeadraceError:
        return None
    if reader is None or not _was(reader, entry):
        return None
    return "missed some of its files, or read files that a writer had left behind"


def _had_no_own_length(source: StoredSource, entry: SavedSource) -> bool:
    form, count = re.subn(r"len\(\d+\)", "", source.form)
    return bool(count) and form.split() == entry.form.split() and _was(source.reader, entry)


def _was(reader: Reader, entry: SavedSource) -> bool:
    segments = [
        each if each.count_in_0_1 is None else replace(each, count=each.count_in_0_1) for each in reader.segments
    ]
    return fingerprint_of(segments[: entry.segments]) == entry.fingerprint
