"""Parquet files. The unit of reading is the wanted columns of one row group."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common import values
from headrace.formats.common.base import ForeignReader, distinct, edges_of, locate, numbers_at, pieces_of
from headrace.formats.common.faults import (
    MAX_INDEX_BYTES,
    MAX_UNPACKED_BYTES,
    checked_count,
    damaged,
    parsing,
    too_large,
)
from headrace.formats.common.files import File, Window, scan
from headrace.formats.parquet.cells import CELL_BYTES, Cells, is_list, read_rows, require_pyarrow, through_pyarrow
from headrace.formats.parquet.counts import value_counts
from headrace.formats.reader import Columns, Reader, Segment
from headrace.formats.tokens.blocks import Blocks, Documents, Streams, one_dtype
from headrace.order import Ints
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader

_MAGIC = b"PAR1"
_TAIL_BYTES = 1 << 16
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class _Summary:
    """What is needed of a footer before any row is read. Each list has an entry for each row group."""

    rows: list[int]
    unpacked_bytes: list[int]
    types: dict[str, str]
    images: dict[str, Any]
    """The columns that hold images: True, or the same again for the fields of a struct."""
    token_types: dict[str, str]
    """The dtype of each column that is a list of integers."""


class ParquetReader(ForeignReader):
    def __init__(self, url: str, files: Sequence[File]) -> None:
        require_pyarrow(url)
        summaries = scan(files, _summarize, "reading Parquet footers")
        pairs = list(zip(files, summaries, strict=True))
        for file, summary in pairs:
            if max(summary.unpacked_bytes, default=0) > MAX_UNPACKED_BYTES:
                raise too_large(f"A row group of {file.url}")
        segments = [
            Segment(sum(each.rows), sum(each.unpacked_bytes), f"{file.name} {file.size}") for file, each in pairs
        ]
        super().__init__(url, segments, (rows for each in summaries for rows in each.rows))
        self.fields = {name: [kind] for each in summaries for name, kind in each.types.items()}
        self.unit_edges, self.wants_hints = distinct(self._edges), True
        self._images = {name: tree for each in summaries for name, tree in each.images.items()}
        self._groups = _RowGroups(files, edges_of(len(each.rows) for each in summaries))
        self._summaries = summaries
        self._ranges: dict[Columns, RangeReader[Cells]] = {}

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        samples = read_rows(self._ranges_of(columns), *self._locate(ids), columns, hints)
        return [_with_images(self._images, sample) for sample in samples] if self._images else samples

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        groups = pieces_of(self._edges, starts, stops)[0]
        self._ranges_of(columns).expect(groups, np.zeros_like(groups), np.ones_like(groups))

    def as_blocks(self, block_size: int, columns: Columns = None, *, boundaries: bool = False) -> Reader:
        named = list(zip((file.name for file in self._groups.files), self._summaries, strict=True))
        usable = [name for name in self.fields or () if all(name in each.token_types for _, each in named)]
        if not (chosen := columns or tuple(usable)) or not set(chosen) <= set(usable):
            raise HeadraceError(
                f"TokensLoader needs columns that are lists of integers, and {self.url} has {brief(usable or None)}. "
                "Choose among those with columns=, or tokenize its text with `headrace optimize --tokenizer`."
            )
        counts, *others = (self._token_counts(name) for name in chosen)
        if any((each != counts).any() for each in others):
            raise HeadraceError(f"The lists in {brief(chosen)} of {self.url} differ in length. Choose with columns=.")
        laid_out: dict[str | None, tuple[np.dtype[Any], Ints]] = {}
        starts = np.zeros_like(counts)
        for name in chosen:
            dtype = one_dtype(self.url, {file: np.dtype(each.token_types[name]) for file, each in named})
            laid_out[name], starts = (dtype, starts), starts + counts * dtype.itemsize
        ranges = self._groups.ranges(partial(self._groups.open_tokens, chosen, counts))
        document_starts = partial(_document_starts, ranges, starts, len(chosen), laid_out[chosen[0]][0].itemsize)
        streams = Streams(
            ranges=ranges,
            counts=counts,
            columns=laid_out,
            per_segment=np.diff(self._groups.file_edges).tolist(),
            in_units=True,
            documents=Documents(np.diff(self._edges), document_starts),
        )
        return Blocks(self, streams, block_size, boundaries=boundaries)

    def _ranges_of(self, columns: Columns) -> RangeReader[Cells]:
        if columns not in self._ranges:
            self._ranges[columns] = self._groups.ranges(partial(self._groups.open, columns))
        return self._ranges[columns]

    def _token_counts(self, name: str) -> Ints:
        files = list(zip(self._groups.files, np.diff(self._groups.file_edges).tolist(), strict=True))
        listed = scan(files, lambda each: _listed_counts(name, *each), "reading Parquet footers")
        counts = [count for each in listed for count in each]
        unknown = [group for group, count in enumerate(counts) if count is None]
        counted = scan(unknown, partial(self._groups.count_tokens, name), "counting tokens")
        for group, count in zip(unknown, counted, strict=True):
            counts[group] = count
        return np.array(counts, np.int64)


@dataclass(frozen=True)
class _RowGroups:
    """Those of all files, numbered in one series."""

    files: Sequence[File]
    file_edges: Ints

    def ranges(self, open_group: Any) -> RangeReader[Cells]:
        return RangeReader(int(self.file_edges[-1]), open_group, self.files[0].cache)

    def open(self, columns: Columns, number: int) -> Cells:
        file, group = self._find(number)
        return Cells(file, f"row group {group} {columns!r}", partial(_read_group, file, group, columns))

    def open_tokens(self, columns: tuple[str, ...], counts: Ints, number: int) -> Cells:
        file, group = self._find(number)
        read = partial(_read_tokens, file, group, columns, int(counts[number]))
        return Cells(file, f"tokens of row group {group} {columns!r}", read)

    def count_tokens(self, name: str, number: int) -> int:
        file, group = self._find(number)

        def count() -> bytes:
            with through_pyarrow(file.url):
                return b"%d" % sum(len(chunk.flatten()) for chunk in _read_group(file, group, (name,))[name].chunks)

        return int(file.derive(f"token count {group} {name!r}", count))

    def _find(self, number: int) -> tuple[File, int]:
        files, groups = locate(self.file_edges, np.array([number]))
        return self.files[files[0]], int(groups[0])


def _metadata(arrow: Any, file: File) -> Any:
    return arrow.parquet.read_metadata(io.BytesIO(_MAGIC + _kept_footer(file)))


def _kept_footer(file: File) -> bytes:
    return _footer(file) if file.is_local else file.derive("footer", partial(_footer, file))


def _footer(file: File) -> bytes:
    tail = file.read(max(file.size - _TAIL_BYTES, 0))
    if tail.endswith(b"PARE"):
        raise HeadraceError(f"{file.url} is encrypted, which headrace can't read. Write it without encryption.")
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or size > min(file.size - len(_MAGIC), MAX_INDEX_BYTES):
        raise damaged(file.url, "it is truncated, or does not end as a Parquet file does")
    return tail[-size:] if size <= len(tail) else file.read(file.size - size, file.size - len(tail)) + tail


def _summarize(file: File) -> _Summary:
    def summary() -> bytes:
        with through_pyarrow(file.url) as arrow:
            metadata = _metadata(arrow, file)
            schema = metadata.schema.to_arrow_schema()
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            lists = [
                each for each in schema if is_list(arrow, each.type) and arrow.types.is_integer(each.type.value_type)
            ]
            found = _Summary(
                rows=[checked_count(each.num_rows) for each in groups],
                unpacked_bytes=[checked_count(each.total_byte_size) for each in groups],
                types={each.name: str(each.type) for each in schema},
                images=_image_columns(schema.metadata or {}),
                token_types={each.name: str(each.type.value_type) for each in lists},
            )
            return json.dumps(vars(found)).encode()

    return _Summary(**json.loads(file.derive("parquet summary", summary)))


def _listed_counts(name: str, file: File, groups: int) -> list[int | None]:
    def counts() -> bytes:
        with parsing(file.url, "its footer"):
            if len(found := value_counts(_kept_footer(file), name)) != groups:
                raise ValueError("its row groups can't be counted")
        return json.dumps(found).encode()

    return list(json.loads(file.derive(f"listed counts {name!r}", counts)))


def _read_group(file: File, group: int, columns: Columns) -> Any:
    arrow = require_pyarrow(file.url)
    metadata = _metadata(arrow, file)
    window = Window(file.read, 0, file.size)
    source = arrow.parquet.ParquetFile(window, metadata=metadata, pre_buffer=False, page_checksum_verification=True)
    names = [name for name in columns or source.schema_arrow.names if name in source.schema_arrow.names]
    batches, size = [], 0
    # By batch, since a dictionary or a run of repeats unpacks to far more than the footer says.
    for batch in source.iter_batches(_BATCH_ROWS, [group], names, use_threads=False):
        batches.append(batch)
        if (size := size + batch.nbytes + CELL_BYTES * len(batch)) > MAX_UNPACKED_BYTES:
            raise too_large(f"A row group of {file.url}")
    table = (arrow.Table.from_batches(batches) if batches else source.schema_arrow.empty_table()).select(names)
    if table.num_rows != metadata.row_group(group).num_rows:
        raise damaged(file.url, f"row group {group} does not have as many rows as the footer says")
    return table


def _read_tokens(file: File, group: int, columns: tuple[str, ...], count: int) -> Any:
    import pyarrow.compute

    table = _read_group(file, group, columns)
    lengths = [pyarrow.compute.list_value_length(each).fill_null(0).to_numpy() for each in table.columns]
    has_nulls = any(chunk.flatten().null_count for column in table.columns for chunk in column.chunks)
    if has_nulls or lengths[0].sum() != count or any((each != lengths[0]).any() for each in lengths):
        raise HeadraceError(
            f"Row group {group} of {file.url} can't be read as tokens: the lists in {brief(columns)} hold nulls, "
            "differ in length, or do not match the footer. Choose another column with columns=, or write it again."
        )
    return table


def _document_starts(
    ranges: RangeReader[Cells], tables_at: Ints, columns: int, itemsize: int, groups: Ints, rows: Ints
) -> Ints:
    return numbers_at(ranges, groups, tables_at[groups] + CELL_BYTES * columns * rows, "<u4")[:, 0] // itemsize


def _image_columns(metadata: Mapping[bytes, bytes]) -> dict[str, Any]:
    """Only the notes that the `datasets` library leaves tell an image from any other struct."""
    with suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: tree for name, feature in features.items() if (tree := _images_in(feature))}
    return {}


def _images_in(feature: Any) -> Any:
    if isinstance(feature, list):
        return _images_in(feature[0])
    if isinstance(kind := feature.get("_type"), str):
        if kind == "Image":
            return bool(feature.get("decode", True))
        return "feature" in feature and _images_in(feature["feature"])
    return {name: tree for name, each in feature.items() if (tree := _images_in(each))}


def _with_images(tree: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [_with_images(tree, each) for each in value]
    if not isinstance(value, dict):
        return value
    if tree is not True:
        return {name: _with_images(tree[name], each) if name in tree else each for name, each in value.items()}
    if value["bytes"] is None and value["path"] is not None:
        raise ValueError(f"the image is not in the Parquet file, which has only its path, {brief(value['path'])}")
    return None if value["bytes"] is None else values.image_file(value["bytes"])
