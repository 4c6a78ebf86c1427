"""Write a dataset as Parquet files, which any tool can read."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.images import image_file, is_image
from headrace.formats.common.tensors import from_tensor, is_tensor
from headrace.formats.parquet.arrow import parse_schema, require_pyarrow
from headrace.formats.parquet.reader import ParquetReader
from headrace.formats.scan import Scan
from headrace.prepare.convert import notes_on
from headrace.prepare.output.deleting import ExportFolder
from headrace.storage.store import Store
from headrace.system.progress import progress_bar

_FILE_BYTES = 256_000_000
_ROW_GROUP_BYTES = 4_000_000
_IMAGE = {"_type": "Image"}


def to_parquet(source: Scan, output: Store, *, compression: str | None, overwrite: bool) -> tuple[int, int]:
    """Returns the numbers of files and rows. The data is read twice, as every file needs the types of all samples."""
    arrow = require_pyarrow(source.reader.url)
    if compression not in (None, "zstd", "gzip"):
        raise HeadraceError(f"For Parquet, --compression must be zstd or gzip, but is {brief(compression)}.")
    folder = ExportFolder(output, overwrite=overwrite)
    if size := source.reader.packed_block_size:  # As documents, its padding would pass for data.
        source = Scan(source.reader.as_blocks(size, source.columns, boundaries=True), source.columns)
    if isinstance(source.reader, ParquetReader):  # Its columns are copied with their types, nulls and notes.
        tables = source.reader.table.tables(source.columns, _ROW_GROUP_BYTES)
    else:
        tables = _tables(arrow, source)
    tables = chain([next(tables)], tables)  # Samples that don't fit are refused before the folder is touched.
    return folder.replace_with(_files(arrow, source, tables, compression or "snappy")), len(source.reader)


def _tables(arrow: Any, source: Scan) -> Iterator[Any]:
    """Data that came from Parquet gets its types back, where they hold its values. The rest is typed by pyarrow."""
    notes, schema, images = notes_on(source), arrow.schema([]), dict[str, Any]()
    types = {each.name: each.type for each in parse_schema(notes["arrow_schema"])} if "arrow_schema" in notes else {}
    masked = [name for name in types if f"{name}_mask" not in types]
    if source.columns and masked:
        source = Scan(source.reader, (*source.columns, *(f"{name}_mask" for name in source.columns if name in masked)))
    with progress_bar("reading types", len(source.reader), "sample") as bar, _explained(arrow, source):
        for rows in _rows(source, masked, images):
            table = _table(arrow, rows, dict.fromkeys(name for row in rows for name in row))
            schema = arrow.unify_schemas([schema, table.schema], promote_options="permissive")
            types = {name: kind for name, kind in types.items() if _can_cast(arrow, table, name, kind)}
            bar.update(len(rows))
    if not len(schema):
        raise HeadraceError(f"The samples of {source.reader.url} have no fields, and Parquet needs a column.")
    # This is how the `datasets` library marks images, sounds and classes.
    labels = {"label": {"_type": "ClassLabel", "names": notes["classes"]}} if "classes" in notes else {}
    features = {
        name: each for name, each in (images | labels | notes.get("features", {})).items() if name in schema.names
    }
    described = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    schema = arrow.schema({each.name: types.get(each.name, each.type) for each in schema}, described)
    for rows in _rows(source, masked, {}):
        with _explained(arrow, source):
            try:
                table = _table(arrow, rows, schema.names).cast(schema)
            except arrow.ArrowException:  # Structs that lack a field, which older releases of pyarrow can't cast.
                table = arrow.Table.from_pylist(rows, schema)
        yield table


def _table(arrow: Any, rows: list[dict[str, Any]], names: Iterable[str]) -> Any:
    return arrow.table({name: arrow.array([row.get(name) for row in rows]) for name in names})


def _can_cast(arrow: Any, table: Any, name: str, kind: Any) -> bool:
    with suppress(arrow.ArrowException):
        return name not in table.schema.names or table[name].cast(kind) is not None
    return False


def _files(arrow: Any, source: Scan, tables: Iterator[Any], compression: str) -> Iterator[bytes]:
    writer = None
    with progress_bar("writing", len(source.reader), "sample") as bar:
        for table in tables:
            with _explained(arrow, source):
                if writer is None:
                    file, options = io.BytesIO(), {"compression": compression, "write_page_checksum": True}
                    writer = arrow.parquet.ParquetWriter(file, table.schema, **options)
                writer.write_table(table, max(_ROW_GROUP_BYTES * len(table) // max(table.nbytes, 1), 1))
            bar.update(len(table))
            if file.tell() >= _FILE_BYTES:
                writer.close()
                writer = None
                yield file.getvalue()
    if writer is not None:
        writer.close()
        yield file.getvalue()


@contextmanager
def _explained(arrow: Any, source: Scan) -> Iterator[None]:
    try:
        yield
    except (arrow.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise HeadraceError(
            f"The samples of {source.reader.url} don't fit into columns of one type each ({brief(str(error))}). "
            "Choose fields that do with --columns."
        ) from error


def _rows(source: Scan, masked: list[str], images: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    """`masked` are the columns whose nulls, if they had any, were read as a mask beside them."""

    def row_of(sample: Any) -> Any:
        row = _plain(sample if isinstance(sample, dict | tuple) else {"value": sample}, images)
        nulls = {name: None for name in masked if not row.pop(f"{name}_mask", True)}
        return row | nulls

    return (batch for span in source.spans() for batch in source.batches(span, row_of))


def _plain(value: Any, feature: dict[str, Any]) -> Any:
    """A value as pyarrow takes it. `feature` learns where the images are."""
    if isinstance(value, dict | tuple):
        fields = {}
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            inner = feature.get(str(key), {})
            fields[str(key)] = _plain(each, inner)
            if inner:
                feature[str(key)] = inner
        return fields
    if isinstance(value, list):
        inner = feature.get("feature", {})
        items = [_plain(each, inner) for each in value]
        if inner:
            feature.update(_type="List", feature=inner)
        return items
    if is_image(value):
        feature.update(_IMAGE)
        return {"bytes": image_file(value), "path": ""}
    if is_tensor(value) and (dense := from_tensor(value)):
        # Arrow has no bfloat16 or float8, and float32 holds both exactly.
        value = dense[0] if dense[0].dtype.name == dense[1] else value.float().numpy()
    if isinstance(value, np.ndarray) and value.ndim != 1:
        return [_plain(row, {}) for row in value] if value.ndim else _plain(value[()], {})
    if isinstance(value, np.datetime64 | np.timedelta64):  # pyarrow knows days and NaT only in arrays.
        return require_pyarrow().array(np.array([value]))[0]
    return value
