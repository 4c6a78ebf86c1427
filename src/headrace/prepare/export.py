"""Write a dataset as Parquet files, which any tool can read."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.images import image_file, is_image
from headrace.formats.common.tensors import from_tensor, is_tensor
from headrace.formats.parquet.arrow import require_pyarrow
from headrace.formats.parquet.reader import ParquetReader
from headrace.formats.scan import Scan
from headrace.prepare.output.deleting import ExportFolder
from headrace.storage.store import Store
from headrace.system.progress import progress_bar

_FILE_BYTES = 256_000_000
_ROW_GROUP_BYTES = 4_000_000
_IMAGE = {"_type": "Image"}


def to_parquet(source: Scan, output: Store, *, compression: str | None, overwrite: bool) -> int:
    """Returns the number of files. The data is read twice, since every file needs the types of all samples."""
    arrow = require_pyarrow(source.reader.url)
    if compression not in (None, "zstd", "gzip"):
        raise HeadraceError(f"For Parquet, --compression must be zstd or gzip, but is {brief(compression)}.")
    folder = ExportFolder(output, overwrite=overwrite)
    if isinstance(source.reader, ParquetReader):  # Its columns are copied with their types, nulls and notes.
        tables = source.reader.table.tables(source.columns, _ROW_GROUP_BYTES)
    else:
        tables = _tables(arrow, source, _schema(arrow, source))
    return folder.replace_with(_files(arrow, source, tables, compression or "snappy"))


def _schema(arrow: Any, source: Scan) -> Any:
    schema, features = arrow.schema([]), dict[str, Any]()
    for rows in _rows(source, "reading types", features):
        with _explained(arrow, source):
            names = dict.fromkeys(name for row in rows for name in row)
            found = arrow.schema([(name, arrow.array([row.get(name) for row in rows]).type) for name in names])
            schema = arrow.unify_schemas([schema, found], promote_options="permissive")
    if not len(schema):
        raise HeadraceError(f"The samples of {source.reader.url} have no fields, and Parquet needs a column.")
    # This is how the `datasets` library marks images.
    return schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})}) if features else schema


def _tables(arrow: Any, source: Scan, schema: Any) -> Iterator[Any]:
    for rows in _rows(source, "writing", {}):
        with _explained(arrow, source):
            table = arrow.table([arrow.array([row.get(each.name) for row in rows]) for each in schema], schema.names)
            try:
                table = table.cast(schema)
            except arrow.ArrowException:  # Structs that lack a field, which older releases of pyarrow can't cast.
                table = arrow.Table.from_pylist(rows, schema)
        yield table


def _files(arrow: Any, source: Scan, tables: Iterator[Any], compression: str) -> Iterator[bytes]:
    writer = None
    for table in tables:
        with _explained(arrow, source):
            if writer is None:
                file = io.BytesIO()
                writer = arrow.parquet.ParquetWriter(
                    file, table.schema, compression=compression, write_page_checksum=True
                )
            writer.write_table(table, max(_ROW_GROUP_BYTES * len(table) // max(table.nbytes, 1), 1))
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


def _rows(source: Scan, what: str, features: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    with progress_bar(what, len(source.reader), "sample") as bar:
        for span in source.spans():
            for batch in source.batches(span):
                yield [_plain(each if isinstance(each, dict | tuple) else {"value": each}, features) for each in batch]
                bar.update(len(batch))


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
        return [_plain(row, {}) for row in value] if value.ndim else value[()]
    return value
