"""Parquet files as one table, with one type for each column. Every route decodes Parquet through `FilePlan`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError, brief
from headrace.formats.common.faults import BadFileError, damaged
from headrace.formats.common.files import File, Files, Window, survey
from headrace.formats.parquet.arrow import parse_schema, require_pyarrow, schema_text, through_pyarrow
from headrace.formats.parquet.footer import Summary, column_chunks, open_parquet, parsed_footer, summarize_all
from headrace.formats.parquet.forms import StructForm
from headrace.formats.parquet.types import (
    ITEMS,
    FieldPath,
    features_of,
    leaves,
    list_columns,
    needs_mask,
    nulls_in,
    row_form,
)
from headrace.formats.reader import Columns, class_names_in
from headrace.system.paged import Paged
from headrace.system.progress import progress_bar

MAX_ROW_VALUES = 25_000_000

_BATCH_BYTES, _MOST_BATCH_ROWS = 1 << 20, 4096
_LARGEST_REQUEST_BYTES, _BUFFER_BYTES = 1 << 27, 1 << 23
_PARTITION, _NULL_PARTITION = re.compile(r"(?<![^/=])([^/=]+)=([^/]*)/"), "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class FilePlan:
    """How one file's rows become the table's. It is plain data, so any process can follow it."""

    summary: Summary
    schema: str
    """The file's columns in the table's types, and then those that come from its folders and its index."""
    partitions: Mapping[str, int | str | None]

    def names(self, columns: Columns) -> list[str]:
        present = parse_schema(self.schema).names
        return [name for name in columns or present if name in present]

    def chunks(self, file: File, names: Sequence[str]) -> NDArray[Any]:
        """The footer's facts about these columns."""
        wanted = [field.name in names for field in parse_schema(self.summary.schema) for _ in leaves(field.type)]
        with through_pyarrow(file.url):
            return column_chunks(file)[:, wanted]

    def batches(self, file: File, group: int, names: Sequence[str], *, as_rows: bool = True) -> Iterator[Any]:
        """These columns of a row group, as Arrow batches of a few megabytes."""
        rows, chunks = self.summary.rows[group], self.chunks(file, names)[group]
        if as_rows and chunks["values"].sum() > MAX_ROW_VALUES * max(rows, 1):
            raise BadFileError(
                f"Row group {group} of {file.url} has rows of more than {MAX_ROW_VALUES:,} values, which is the limit. "
                "Split them, or leave the column out with columns=."
            )
        start, stop = chunks["start"].min(initial=file.size), (chunks["start"] + chunks["stored_bytes"]).max(initial=0)
        window, stored_bytes = Window(file.read, 0, file.size), chunks["stored_bytes"].sum()
        if rows and not file.is_local and 0 < stop - start <= min(stored_bytes * 1.2, _LARGEST_REQUEST_BYTES):
            window.hold(int(start), int(stop))  # Columns that lie together take one request.
        size = min(max(_BATCH_BYTES * rows // max(int(chunks["decoded_bytes"].sum()), 1), 1), _MOST_BATCH_ROWS)
        first, done = sum(self.summary.rows[:group]), 0
        with through_pyarrow(file.url) as arrow:
            buffer_size = _BUFFER_BYTES if stored_bytes > _LARGEST_REQUEST_BYTES else 0
            source = open_parquet(arrow, window, metadata=parsed_footer(file), buffer_size=buffer_size)
            stored = [name for name in names if name in parse_schema(self.summary.schema).names]
            for batch in source.iter_batches(size, [group], stored, use_threads=False) if rows else ():
                columns = [self._column(file, batch, name, first + done) for name in names]
                yield arrow.RecordBatch.from_arrays(columns, names) if names else batch
                done += len(batch)
        if done != rows:
            raise damaged(file.url, f"row group {group} does not have as many rows as the footer says")

    def all_batches(self, file: File, names: Sequence[str]) -> Iterator[Any]:
        return (batch for group in range(len(self.summary.rows)) for batch in self.batches(file, group, names))

    def nulls(self, file: File, names: Sequence[str]) -> Iterator[FieldPath]:
        """The footer tells for a plain column. It counts empty lists as nulls, so lists in doubt are read."""
        own = parse_schema(self.summary.schema)
        for name in set(names).intersection(own.names):
            paths = [path for path, _ in leaves(own.field(name).type, (name,))]
            doubtful = np.zeros(len(self.summary.rows), bool)
            for path in (path for path, needs in leaves(parse_schema(self.schema).field(name).type, (name,)) if needs):
                counts = self.chunks(file, [name])["nulls"][:, paths.index(path)] if path in paths else np.array([-1])
                if path[-1] != ITEMS and (counts > 0).any():
                    yield path
                else:
                    doubtful |= counts != 0
            for group in np.flatnonzero(doubtful).tolist():
                yield from (path for batch in self.batches(file, group, [name]) for path in nulls_in(batch[0], (name,)))

    def _column(self, file: File, batch: Any, name: str, first_row: int) -> Any:
        arrow, kind = require_pyarrow(), parse_schema(self.schema).field(name).type
        if name in self.partitions:
            return arrow.repeat(arrow.scalar(self.partitions[name], kind), len(batch))
        if name in batch.schema.names:
            column = batch[name]
        else:
            start, step = self.summary.range_index[name]
            column = arrow.array(start + step * np.arange(first_row, first_row + len(batch)))
        try:
            return column if column.type == kind else column.cast(kind)
        except (arrow.ArrowInvalid, arrow.ArrowNotImplementedError, arrow.ArrowTypeError) as error:
            raise BadFileError(
                f"The column {brief(name)} is {column.type} in {file.url} and {kind} in other files, which would "
                f"change it ({brief(str(error))}). Write it with one type, or leave it out with columns=."
            ) from None


class ParquetTable:
    def __init__(self, url: str, files: Sequence[File]) -> None:
        arrow = require_pyarrow(url)
        self.url, self.files = url, Files(files)
        summaries = summarize_all(files)
        partitions, partition_types = _partitions(files)
        owns = {each.schema: parse_schema(each.schema) for each in summaries}
        types = _common_types(arrow, list(owns.values()))
        schemas: dict[tuple[Any, ...], str] = {}
        plans = []
        for file, summary, folders in zip(files, summaries, partitions, strict=True):
            own = owns[summary.schema]
            folders = {name: value for name, value in folders.items() if name not in own.names}
            key = summary.schema, *summary.range_index, *folders
            if key not in schemas:
                if len(set(own.names)) < len(own.names):
                    raise HeadraceError(f"{file.url} has two columns of one name: {brief(own.names)}. Rename one.")
                fields = {each.name: types.get(each.name, each.type) for each in own}
                fields |= {name: types.get(name, arrow.int64()) for name in summary.range_index if name not in fields}
                fields |= {name: arrow.type_for_alias(partition_types[name]) for name in folders}
                schemas[key] = schema_text(arrow.schema(fields, own.metadata))
            plans.append(FilePlan(summary, schemas[key], folders))
        self.plans = Paged(plans)
        self.schemas = list(dict.fromkeys(schemas.values()))
        """Files may have other columns than each other."""
        self._promoted = {text for text, own in owns.items() if any(types.get(f.name, f.type) != f.type for f in own)}
        kinds = {each.name: each.type for text in self.schemas for each in parse_schema(text)}
        self.masks = {f"{name}_mask": name for name in kinds if needs_mask(kinds[name]) and f"{name}_mask" not in kinds}
        self._features = features_of(parse_schema(self.schemas[0])) if self.schemas else {}
        label = self._features.get("label")
        self.classes = label.get("names") if isinstance(label, dict) else None

    def forms(self, columns: Columns) -> dict[str, StructForm]:
        """The form of the rows of each schema. Which fields have nulls is decided here, once for all files."""
        named, columns = {(self.masks[name],) for name in columns or () if name in self.masks}, self._stored(columns)

        def nulls_of(number: int) -> list[list[str]]:
            file, plan = self.files[number], self.plans[number]
            what = f"nulls {columns!r} {plan.schema}"
            found = file.derive(what, lambda: json.dumps([*{*plan.nulls(file, plan.names(columns))}]).encode())
            return list(json.loads(found))

        summaries = enumerate(plan.summary for plan in self.plans)
        doubtful = [number for number, each in summaries if each.may_need_masks or each.schema in self._promoted]
        nulls = named | {tuple(path) for found in survey(doubtful, nulls_of, "looking for nulls") for path in found}
        nulls |= {(name,) for plan in self.plans for name, value in plan.partitions.items() if value is None}
        plans = {plan.schema: plan for plan in self.plans}
        return {
            text: row_form(self.url, parse_schema(text), plan.names(columns), nulls) for text, plan in plans.items()
        }

    def schema(self, columns: Columns) -> Any:
        """One Arrow schema for all files, with the notes of pandas and the `datasets` library on its columns."""
        arrow, schemas = require_pyarrow(), list(map(parse_schema, self.schemas))
        names = self._stored(columns) or dict.fromkeys(name for schema in schemas for name in schema.names)
        types = {name: {each.field(name).type for each in schemas if name in each.names} for name in names}
        if mixed := next((name for name in names if len(types[name]) > 1), None):
            found = brief(sorted(map(str, types[mixed])))
            raise HeadraceError(f"{brief(mixed)} in {self.url} has the types {found}. Leave it out with columns=.")
        schema = arrow.schema({name: types[name].pop() for name in names})
        return schema.with_metadata((schemas[0].metadata or {}) | _pandas_notes(self.files[0], self.plans[0], schema))

    def class_names(self) -> dict[str, list[Any]]:
        return class_names_in({"features": self._features} | ({"classes": self.classes} if self.classes else {}))

    def notes(self, columns: Columns) -> dict[str, Any]:
        """For a native index's metadata: what the columns mean beyond their values, which an export gives back."""
        notes: dict[str, Any] = list_columns(self.forms(columns).values())
        with suppress(HeadraceError, IndexError):  # There is no one schema if types differ, or no file is whole.
            schema = self.schema(columns)
            notes["arrow_schema"] = schema_text(schema.remove_metadata())
            found = {
                "features": {name: each for name, each in self._features.items() if name in schema.names},
                "classes": "label" in schema.names and self.classes,
                "pandas": (schema.metadata or {}).get(b"pandas", b"").decode(),
            }
            notes |= {key: value for key, value in found.items() if value}
        return notes

    def tables(self, columns: Columns, nbytes: int) -> Iterator[Any]:
        """All rows in stored order and in that schema, in tables of about this size. Missing columns are null."""
        arrow, schema, held, size = require_pyarrow(), self.schema(columns), list[Any](), 0
        with progress_bar("writing", sum(sum(plan.summary.rows) for plan in self.plans), "row") as bar:
            for file, plan in zip(self.files, self.plans, strict=True):
                names = plan.names(self._stored(columns))
                for batch in plan.all_batches(file, names):
                    if size + batch.nbytes > nbytes and held:
                        yield arrow.Table.from_batches(held)
                        held, size = [], 0
                    arrays = [batch[f.name] if f.name in names else arrow.nulls(len(batch), f.type) for f in schema]
                    held.append(arrow.RecordBatch.from_arrays(arrays, schema=schema))
                    size += batch.nbytes
                    bar.update(len(batch))
        yield arrow.Table.from_batches(held, schema)

    def _stored(self, columns: Columns) -> Columns:
        """With each mask's column in its place."""
        return columns and tuple(dict.fromkeys(self.masks.get(name, name) for name in columns))


def _pandas_notes(file: File, plan: FilePlan, schema: Any) -> dict[bytes, str]:
    """A file's, for the columns that keep their type. An index that was only in the notes is a column now."""
    own = parse_schema(plan.summary.schema)
    with suppress(LookupError, RecursionError, TypeError, ValueError):
        notes = json.loads(parsed_footer(file).metadata[b"pandas"])
        kept = {each.name for each in own if each.name in schema.names and schema.field(each.name).type == each.type}
        notes["columns"] = [each for each in notes["columns"] if each["field_name"] in kept]
        notes["index_columns"] = [each for each in notes["index_columns"] if isinstance(each, dict) or each in kept]
        for name in plan.summary.range_index.keys() - own.names:
            types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            notes["columns"].append({"name": name, "field_name": name, **types})
            notes["index_columns"] = [name]
        return {b"pandas": json.dumps(notes)}
    return {}


def _common_types(arrow: Any, schemas: Sequence[Any]) -> dict[str, Any]:
    """For each column whose type differs between files, one that holds them all, if there is one."""
    found: dict[str, list[Any]] = {}
    for field in (field for schema in schemas for field in schema):
        if field.type not in found.setdefault(field.name, []):
            found[field.name].append(field.type)
    types = {}
    for name, kinds in found.items():
        try:
            alone = [arrow.schema({name: kind}) for kind in kinds]
            types[name] = arrow.unify_schemas(alone, promote_options="permissive")[0].type
        except arrow.ArrowException:
            continue
    return types


def _partitions(files: Sequence[File]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The values of each file's folders, such as `year=2024`, and the type of each of those columns."""
    folders = [_PARTITION.findall(file.name) for file in files]
    texts = [
        {unquote(key): None if text == _NULL_PARTITION else unquote(text) for key, text in each} for each in folders
    ]
    types = {name: "int64" for each in texts for name in each}
    for name, text in (item for each in texts for item in each.items()):
        if text is not None and not re.fullmatch(r"-?[0-9]{1,18}", text):
            types[name] = "string"
    return [
        {n: int(text) if text and types[n] == "int64" else text for n, text in each.items()} for each in texts
    ], types
