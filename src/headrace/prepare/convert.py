"""Rewrite a dataset of any format that can be opened, in the native one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.datasets.tokens import TokensLoader
from headrace.errors import HeadraceError
from headrace.formats.common.base import ForeignReader
from headrace.formats.common.values import storable
from headrace.formats.native.index import Index
from headrace.formats.native.reader import NativeReader
from headrace.formats.parquet.reader import ParquetReader
from headrace.formats.reader import Reader
from headrace.formats.scan import Scan
from headrace.prepare.inputs.overlap import OutputArea
from headrace.prepare.optimize import Recipe, write_dataset
from headrace.prepare.output.destination import Destination
from headrace.prepare.running.team import Execution
from headrace.storage.store import Store

_NOTES = ("tokens", "classes", "vocabulary", "list_columns", "arrow_schema", "features", "pandas")


@dataclass(frozen=True)
class _Copy:
    source: Scan

    def __call__(self, span: tuple[int, int]) -> Iterator[Any]:
        for batch in self.source.batches(span):
            yield from map(storable, batch)


def to_native(
    source: Scan,
    output: Destination,
    execution: Execution,
    *,
    chunk_bytes: str,
    compression: str | None,
    mode: str | None,
) -> Index | None:
    reader = source.reader
    if reader.packed_block_size:
        raise HeadraceError(f"{reader.url} is packed, and in the native format already. Copy its folder instead.")
    kept = notes_on(source)
    holds_tokens = kept.pop("tokens", False) or (isinstance(reader, ForeignReader) and reader.holds_tokens)
    loader = TokensLoader() if holds_tokens else None
    recipe = Recipe.of(_Copy(source), chunk_bytes, None, compression, loader, own_reader=True, metadata=kept)
    return write_dataset(recipe, source.spans(), output, execution, mode, False)


def notes_on(source: Scan) -> dict[str, Any]:
    """What a dataset says about the meaning of its samples, in the keys of a native index's metadata."""
    if isinstance(source.reader, ParquetReader):
        return source.reader.table.notes(source.columns)
    if source.reader.folder_classes() and "label" in (source.columns or ["label"]):
        return {"classes": source.reader.classes}
    metadata = source.reader.index.metadata if isinstance(source.reader, NativeReader) else {}
    return {key: metadata[key] for key in _NOTES if key in metadata}


def check_apart(reader: Reader, output: Store, storage_options: Mapping[str, Any] | None) -> None:
    area = OutputArea(output)
    if area.is_inside(reader.url):  # What is written there would become part of the dataset.
        raise HeadraceError(f"{output.url} is among the files of {reader.url}. Choose an output folder elsewhere.")
    area.refuse_dataset(reader.url, storage_options)
