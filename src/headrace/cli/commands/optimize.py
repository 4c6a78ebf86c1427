"""Write a dataset from JSON Lines, CSV, TSV, Parquet, text files or folders of images.

A stopped job goes on where it was when the same command is run again.
"""

import argparse
import hashlib
import io
import json
import re
from functools import partial
from typing import Any

from headrace.cli.display.terminal import plain
from headrace.errors import HeadraceError, brief, log

MODE_HELP = "add to or replace an existing output, or keep an unfinished job's work although its settings have changed"

_FORMATS = ("jsonl", "csv", "parquet", "text", "images")
_APPLIES_TO = {
    "tokenizer": ("jsonl", "csv", "parquet", "text"),
    "encoding": ("jsonl", "csv", "text"),
    **dict.fromkeys(["delimiter", "quoting", "column_names", "column_type"], ("csv",)),
    "by_line": ("text",),
    **dict.fromkeys(["classes_from", "keep_mode", "seed"], ("images",)),
}
_NEED_A_TOKENIZER = ("text_field", "end_token", "pack")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, a folder or a quoted glob, or its URL")
    parser.add_argument("output", metavar="OUTPUT", help="a folder, or an s3://, gs:// or az:// location")

    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=_FORMATS, help="by default, the files' names tell; csv covers TSV")
    add("--encoding", help="of text without a byte order mark (default: utf-8)")
    add("--delimiter", help="between a table's cells; by default, the header tells")
    add("--quoting", choices=("csv", "none"), help="whether quotes enclose a table's cells, or are part of the text")
    add("--column-names", metavar="A,B", help="for a table whose first line is data")
    add("--column-type", action="append", metavar="NAME=int|float", help="read a table's column as numbers, not text")
    add("--by-line", action="store_true", default=None, help="a sample for each line of a text file, not one in all")

    add = parser.add_argument_group("tokens").add_argument
    add("--tokenizer", metavar="NAME_OR_FILE", help="a tokenizer.json, or a model on the Hugging Face Hub")
    add("--text-field", metavar="F", help="the field to tokenize (default: text)")
    add("--end-token", metavar="TOKEN", help="added to each document, such as '<|endoftext|>'")
    add("--pack", type=int, metavar="BLOCK_SIZE", help="pack whole documents into blocks of this many tokens")

    add = parser.add_argument_group("images").add_argument
    add("--classes-from", metavar="DATASET", help="number the classes as this dataset does")
    add("--keep-mode", action="store_true", default=None, help="keep grey, 16-bit and other modes (default: RGB)")
    add("--seed", type=int, help="of the order in which the images are stored (default: 42)")

    add = parser.add_argument_group("writing").add_argument
    add("--chunk-bytes", default="64MB", metavar="SIZE", help="the most data in one file (default: 64MB)")
    add("--compression", metavar="CODEC", help="zstd or gzip, or with a level, as in zstd:9")
    add("--mode", choices=("append", "overwrite", "resume", "resume-overwrite"), help=MODE_HELP)
    add("--on-error", choices=("raise", "skip"), default="raise", help="skip leaves out bad lines, and lists them")
    add("--num-workers", type=int, metavar="N", help="worker processes (default: one for each core)")
    add("--executor", choices=("ray", "launcher"), help="share the work between many machines")
    add("--fast-dev-run", action="store_true", help="try the first inputs and report, without touching OUTPUT")
    add("--storage-options", metavar="JSON", help='for the stores\' clients, as in {"endpoint_url": "..."}')


def run(arguments: argparse.Namespace) -> None:
    try:
        _run(arguments)
    except HeadraceError as error:
        raise HeadraceError(in_flags(str(error))) from error


def _run(arguments: argparse.Namespace) -> None:
    from headrace.datasets.tokens import TokensLoader
    from headrace.formats.finding import kind_of
    from headrace.prepare.inputs.finding import find_files
    from headrace.prepare.inputs.given import Inputs
    from headrace.prepare.inputs.overlap import OutputArea
    from headrace.prepare.optimize import Recipe, describe_contents, write_dataset
    from headrace.prepare.output.destination import Destination
    from headrace.prepare.running.team import Execution
    from headrace.prepare.stages.decoding import image_sample, labelled_images

    options = parse_storage_options(arguments.storage_options)
    execution = Execution(num_workers=arguments.num_workers, executor=arguments.executor, on_error=arguments.on_error)
    output = Destination.open(arguments.output, options)
    if kind_of(arguments.output) in _FORMATS:  # A shell's glob without an output after it.
        raise HeadraceError(f"The last argument must be the output folder, but {brief(output.store.url)} names a file.")
    files = find_files(arguments.inputs, arguments.format, options)
    _check_flags(arguments, {each.format for each in files})
    if "overwrite" in (arguments.mode or "") and not arguments.fast_dev_run:  # Pieces of a file don't name it.
        OutputArea(output.store).refuse_inputs(Inputs([each.file for each in files]), ())

    metadata: dict[str, Any] = {}
    fn: Any
    inputs: Any
    if files[0].format == "images":
        classes = _classes_of(arguments.classes_from, options) if arguments.classes_from else None
        inputs, metadata["classes"] = labelled_images(files, classes, 42 if arguments.seed is None else arguments.seed)
        fn = partial(image_sample, keep_mode=bool(arguments.keep_mode))
        log.info(f"{len(files):,} images in {len(metadata['classes']):,} classes: {brief(metadata['classes'])}")
    else:
        fn = _row_reader(arguments)
        inputs, metadata = fn.inputs(files)
        if fn.tokenizer:
            metadata["vocabulary"] = _vocabulary_digest(fn.tokenizer.definition)
    packing = None if arguments.pack is None else "best_fit"
    item_loader = TokensLoader(arguments.pack, packing=packing) if arguments.tokenizer else None
    recipe = Recipe.of(
        fn, arguments.chunk_bytes, None, arguments.compression, item_loader, own_reader=True, metadata=metadata
    )
    if index := write_dataset(recipe, Inputs(inputs), output, execution, arguments.mode, arguments.fast_dev_run):
        print(plain(f"{output.store.url} holds {describe_contents(index)}."))


def _row_reader(arguments: argparse.Namespace) -> Any:
    from headrace.formats.csv import COLUMN_TYPES, CsvOptions
    from headrace.prepare.stages.decoding import RowReader
    from headrace.prepare.stages.tokenizing import Tokenizer

    try:
        io.TextIOWrapper(io.BytesIO(), arguments.encoding or "utf-8")
    except LookupError:
        raise HeadraceError(
            f"--encoding {brief(arguments.encoding)} is unknown. Try utf-8, cp1252 or utf-16-le."
        ) from None
    delimiter = {"\\t": "\t", "tab": "\t"}.get(arguments.delimiter, arguments.delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise HeadraceError(f"--delimiter must be one character other than a quote, or tab, but is {brief(delimiter)}.")
    types = {name: kind for name, _, kind in (each.rpartition("=") for each in arguments.column_type or ())}
    if "" in types or not set(types.values()) <= set(COLUMN_TYPES):
        raise HeadraceError(f"--column-type must be NAME=int or NAME=float, but is {brief(arguments.column_type)}.")
    tokenizer = None
    if arguments.tokenizer:
        tokenizer = Tokenizer.load(arguments.tokenizer, arguments.text_field or "text", arguments.end_token)
    names = arguments.column_names and arguments.column_names.split(",")
    csv = CsvOptions(delimiter=delimiter, quoting=arguments.quoting, names=names, types=types)
    return RowReader(encoding=arguments.encoding, csv=csv, by_line=bool(arguments.by_line), tokenizer=tokenizer)


def _vocabulary_digest(definition: str) -> str:
    """Of what each token of a tokenizer.json means, and not of how the file was saved."""
    described = json.loads(definition)
    added = sorted((token["id"], token["content"]) for token in described.get("added_tokens") or ())
    return hashlib.sha256(json.dumps([described["model"].get("vocab"), added], sort_keys=True).encode()).hexdigest()


def _check_flags(arguments: argparse.Namespace, formats: set[str]) -> None:
    """A flag that would do nothing is a mistake, and is better found now than after hours."""
    for name, value in vars(arguments).items():
        flag = f"--{name.replace('_', '-')}"
        if value is not None and name in _APPLIES_TO and formats.isdisjoint(_APPLIES_TO[name]):
            raise HeadraceError(f"{flag} does not apply to {' or '.join(sorted(formats))} inputs. Leave it out.")
        if value is not None and name in _NEED_A_TOKENIZER and not arguments.tokenizer:
            raise HeadraceError(f"{flag} only applies to tokens. Add --tokenizer, or leave it out.")


def _classes_of(location: str, options: dict[str, Any] | None) -> list[str]:
    from headrace.formats.opening import open_reader
    from headrace.formats.reader import ReadOptions

    reader = open_reader(location, ReadOptions(any_splits=True, storage_options=options))
    if not reader.classes:
        raise HeadraceError(f"{reader.url} has no classes. Give --classes-from a dataset that was made from images.")
    return list(reader.classes)


def parse_storage_options(text: str | None) -> dict[str, Any] | None:
    try:
        options = json.loads(text or "null")
    except (ValueError, RecursionError):
        options = text
    if options is not None and not isinstance(options, dict):  # It is not repeated: it may hold a key.
        raise HeadraceError('--storage-options must be a JSON object, as in \'{"endpoint_url": "..."}\'.')
    return options


def in_flags(message: str) -> str:
    """The library's advice names keyword arguments."""
    return re.sub(r'\b(mode|on_error|executor)="([\w-]+)"', lambda m: f"--{m[1].replace('_', '-')} {m[2]}", message)
