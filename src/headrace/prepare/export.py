"""Write a dataset as Parquet files, which any tool can read."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
    notes, found, images = notes_on(source), dict[str, Any](), dict[str, Any]()
    given = parse_schema(notes["arrow_schema"]) if "arrow_schema" in notes else []
    # The order of a category's values is not stored, and another must not pass for it.
    types = {each.name: each.type for each in given if not getattr(each.type, "ordered", False)}
    nesting = _nesting(given)
    with progress_bar("reading types", len(source.reader), "sample") as bar, _explained(arrow, source):
        for rows in _rows(source, nesting, images):
            for name in dict.fromkeys(name for row in rows for name in row):
                with _explained(arrow, source, name):
                    table = _table(arrow, rows, [name])
                    both = [found.get(name, table.schema), table.schema]
                    found[name] = arrow.unify_schemas(both, promote_options="permissive")
                try:
                    table[name].cast(types[name])
                except (KeyError, arrow.ArrowException):
                    types.pop(name, None)
            bar.update(len(rows))
    schema = arrow.schema([each[0] for each in found.values()])
    if not len(schema):
        raise HeadraceError(f"The samples of {source.reader.url} have no fields, and Parquet needs a column.")
    # This is how the `datasets` library marks images, sounds and classes.
    labels = {"label": {"_type": "ClassLabel", "names": notes["classes"]}} if "classes" in notes else {}
    features = {
        name: each for name, each in (images | labels | notes.get("features", {})).items() if name in schema.names
    }
    described = {"huggingface": json.dumps({"info": {"features": features}})} if features else {}
    if given and "pandas" in notes:
        described["pandas"] = notes["pandas"]
    schema = arrow.schema({each.name: types.get(each.name, each.type) for each in schema}, described)
    for rows in _rows(source, nesting, {}):
        with _explained(arrow, source):
            try:
                table = _table(arrow, rows, schema.names).cast(schema)
            except arrow.ArrowException:  # Structs that lack a field, which older releases of pyarrow can't cast.
                table = arrow.Table.from_pylist(rows, schema)
        yield table


def _table(arrow: Any, rows: list[dict[str, Any]], names: Iterable[str]) -> Any:
    return arrow.table({name: arrow.array([row.get(name) for row in rows]) for name in names})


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
def _explained(arrow: Any, source: Scan, field: str | None = None) -> Iterator[None]:
    try:
        yield
    except (arrow.ArrowException, OverflowError, TypeError, ValueError) as error:
        where = "" if field is None else f", because of the field {brief(field)}"
        raise HeadraceError(
            f"The samples of {source.reader.url} don't fit into columns of one type each{where} ({brief(str(error))}). "
            "Choose fields that do with --columns."
        ) from error


def _nesting(fields: Any) -> dict[str, Any]:
    return {each.name: _nesting(each.type if str(each.type).startswith("struct") else ()) for each in fields}


def _with_nulls(row: Any, nesting: dict[str, Any]) -> Any:
    """A table's row as it was before its nulls were read as masks."""
    for name, inner in nesting.items() if isinstance(row, dict) else ():
        if f"{name}_mask" not in nesting and not row.pop(f"{name}_mask", True):
            row[name] = None
        elif inner:
            _with_nulls(row.get(name), inner)
    return row


def _rows(source: Scan, nesting: dict[str, Any], images: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    def row_of(sample: Any) -> Any:
        return _with_nulls(_plain(sample if isinstance(sample, dict | tuple) else {"value": sample}, images), nesting)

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
