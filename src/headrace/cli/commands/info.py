"""Describe a dataset: its samples, size, fields, files and format."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from headrace.cli.commands.reading import DATASET_HELP, add_reading_arguments, read_options
from headrace.cli.display.terminal import print_json, print_table, size_text
from headrace.errors import HeadraceError, brief, warn

if TYPE_CHECKING:
    from headrace.formats.common.base import ForeignReader
    from headrace.formats.native.reader import NativeReader

_MOST_FIELDS_SHOWN = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help=DATASET_HELP)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from headrace.formats.common.base import ForeignReader
    from headrace.formats.loose import LooseReader
    from headrace.formats.native.reader import NativeReader
    from headrace.formats.opening import open_reader
    from headrace.formats.verify import format_of

    reader = open_reader(arguments.dataset, read_options(arguments))
    # Every format gives every key, so that a script needs no special cases.
    facts: dict[str, Any] = {
        "location": reader.url,
        "format": format_of(reader),
        "version": None,
        "commit": reader.pin and reader.pin.commit,
        "samples": len(reader),
        "tokens": None,
        "packed_block_size": reader.packed_block_size,
        "data_bytes": sum(segment.nbytes for segment in reader.segments),
        "stored_bytes": None,
        "compression": None,
        "chunks": len(reader) if isinstance(reader, LooseReader) else len(reader.segments),
        "classes": reader.classes,
        "types": None,
        "fields": reader.fields and {str(name): list(types) for name, types in reader.fields.items()},
    }
    if isinstance(reader, NativeReader):
        facts |= _native_facts(reader)
    elif isinstance(reader, ForeignReader):
        facts |= _foreign_facts(reader)
    if arguments.json:
        print_json(facts)
    else:
        _print(facts)


def _native_facts(reader: "NativeReader") -> dict[str, Any]:
    from headrace.formats.native.index import read_version
    from headrace.formats.native.layouts import TYPE_NAMES
    from headrace.formats.native.records import RECORDS
    from headrace.formats.native.tokens import TokenEncoding

    index, rows = reader.index, reader.index.chunks.rows
    encodings = [TokenEncoding.parse(text) for text in index.chunks.encodings if text != RECORDS]
    token_types = {f"{column.dtype} {column.kind}" for encoding in encodings for column in encoding.columns}
    return {
        "version": read_version(reader.store),
        "tokens": int(rows["tokens"].sum()) if encodings else None,
        "stored_bytes": int(rows["file_bytes"].sum()),
        "compression": " and ".join(sorted({"zstd", "gzip"}.intersection(index.features))) or "none",
        "chunks": len(rows),
        "types": sorted(token_types or set(TYPE_NAMES).intersection(index.features)),
    }


def _foreign_facts(reader: "ForeignReader") -> dict[str, Any]:
    import numpy as np

    try:
        if reader.holds_tokens:
            return {"tokens": len(reader.as_blocks(1))}
        if reader.fields is None and len(reader) and isinstance(first := reader.read(np.array([0]))[0], dict):
            return {"fields": {str(name): [type(value).__name__] for name, value in first.items()}}
    except HeadraceError as error:
        # What the index says is still worth having.
        warn(f"Some facts are left out. {error}")
    return {}


def _print(facts: dict[str, Any]) -> None:
    def bytes_text(size: int) -> str:
        return size_text(size) + (f" ({size:,} bytes)" if size >= 1000 else "")

    shown: dict[str, tuple[str, Callable[[Any], str]]] = {
        "location": ("location", str),
        "format": ("format", str),
        "version": ("format version", str),
        "commit": ("commit", str),
        "samples": ("samples", "{:,}".format),
        "tokens": ("tokens", "{:,}".format),
        "packed_block_size": ("packed into", "blocks of {:,} tokens".format),
        "data_bytes": ("data", bytes_text),
        "stored_bytes": ("stored", bytes_text),
        "compression": ("compression", str),
        "chunks": ("chunks", "{:,}".format),
        "classes": ("classes", lambda classes: f"{len(classes):,}: {brief(classes)}"),
        **({} if facts["fields"] else {"types": ("types", ", ".join)}),
    }
    print_table([(label, text(facts[key])) for key, (label, text) in shown.items() if facts[key] is not None])
    if fields := facts["fields"]:
        print("fields")
        print_table([(name, " or ".join(types)) for name, types in fields.items()][:_MOST_FIELDS_SHOWN], indent="  ")
        if len(fields) > _MOST_FIELDS_SHOWN:
            print(f"  and {len(fields) - _MOST_FIELDS_SHOWN:,} more, which --json lists")
