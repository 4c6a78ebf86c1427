"""Rewrite a dataset of any format that can be opened, in the native one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.datasets.tokens import TokensLoader
from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import ForeignReader
from headrace.formats.native.index import Index
from headrace.formats.native.reader import NativeReader
from headrace.formats.reader import Columns, Reader
from headrace.prepare.inputs.overlap import OutputArea
from headrace.prepare.optimize import Recipe, write_dataset
from headrace.prepare.output.destination import Destination
from headrace.prepare.readers.parquet import storable
from headrace.prepare.running.team import Execution
from headrace.storage.store import Store

_BYTES_AT_ONCE = 8_000_000
_MOST_SAMPLES_AT_ONCE = 4096


@dataclass(frozen=True)
class Stretches:
    """A dataset's samples in stored order, a stretch at a time."""

    reader: Reader
    columns: Columns

    @staticmethod
    def of(reader: Reader, columns: Sequence[str] | None) -> "Stretches":
        if not len(reader):
            raise HeadraceError(f"The dataset at {reader.url} has no samples, so there is nothing to convert.")
        if unknown := [name for name in columns or () if reader.fields is not None and name not in reader.fields]:
            known = brief(list(reader.fields or ()))
            raise HeadraceError(f"{reader.url} has no column {brief(unknown[0])}. Its columns are {known}.")
        whole = reader.whole() if isinstance(reader, ForeignReader) else reader
        return Stretches(whole, tuple(dict.fromkeys(columns)) if columns else None)

    def spans(self) -> list[tuple[int, int]]:
        """One for each large unit, so that no two workers unpack the same. Elsewhere, one for each read."""
        edges = self.reader.unit_edges
        count = len(self.reader)
        return list(pairwise([*range(0, count, self._step), count] if edges is None else edges.tolist()))

    def batches(self, span: tuple[int, int]) -> Iterator[list[Any]]:
        for start in range(*span, step := self._step):
            yield self._read(start, min(start + step, span[1]))

    @property
    def _step(self) -> int:
        nbytes = sum(each.nbytes for each in self.reader.segments)
        return min(max(_BYTES_AT_ONCE * len(self.reader) // max(nbytes, 1), 1), _MOST_SAMPLES_AT_ONCE)

    def _read(self, start: int, stop: int) -> list[Any]:
        try:
            return self.reader.read(np.arange(start, stop), self.columns)
        except HeadraceError:
            raise
        except Exception as error:
            if stop - start > 1:
                return [sample for number in range(start, stop) for sample in self._read(number, number + 1)]
            raise HeadraceError(
                f"Sample {start} of {self.reader.url} can't be decoded: {brief(error)}. "
                "Mend it, or leave its field out with --columns."
            ) from error


@dataclass(frozen=True)
class _Copy:
    source: Stretches

    def __call__(self, span: tuple[int, int]) -> Iterator[Any]:
        for batch in self.source.batches(span):
            yield from map(storable, batch)


def to_native(
    source: Stretches,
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
    metadata = reader.index.metadata if isinstance(reader, NativeReader) else {}
    holds_tokens = "tokens" in metadata or (isinstance(reader, ForeignReader) and reader.holds_tokens)
    kept = {key: metadata[key] for key in ("classes", "vocabulary") if key in metadata}
    loader = TokensLoader() if holds_tokens else None
    recipe = Recipe.of(_Copy(source), chunk_bytes, None, compression, loader, own_reader=True, metadata=kept)
    return write_dataset(recipe, source.spans(), output, execution, mode, False)


def check_apart(reader: Reader, output: Store, storage_options: Mapping[str, Any] | None) -> None:
    area = OutputArea(output)
    if area.is_inside(reader.url):  # What is written there would become part of the dataset.
        raise HeadraceError(f"{output.url} is among the files of {reader.url}. Choose an output folder elsewhere.")
    area.refuse_dataset(reader.url, storage_options)
