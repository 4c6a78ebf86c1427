"""Rewrite a dataset in the native format, or export one as Parquet.

SOURCE is anything that StreamingDataset opens: LitData, MDS, Parquet, the Hub, Megatron, flat tokens or WebDataset.
It is never changed. A stopped conversion to the native format goes on where it was when the command is run again.
"""

import argparse

from headrace.cli.commands.optimize import MODE_HELP, in_flags, parse_storage_options
from headrace.cli.display.terminal import counted, plain
from headrace.errors import HeadraceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, a file or a quoted glob, or its URL")
    add("output", metavar="OUTPUT", help="a folder, or an s3://, gs:// or az:// location")
    add("--to", choices=("native", "parquet"), help="the format to write (default: native)")
    add("--columns", metavar="A,B", help="the fields to keep (default: all)")
    add("--allow-pickle", action="store_true", help="load pickled fields, which can run any code")
    add("--compression", metavar="CODEC", help="zstd or gzip; for the native format also with a level, as in zstd:9")
    add("--chunk-bytes", metavar="SIZE", help="the most data in one native file (default: 64MB)")
    add("--mode", choices=("append", "overwrite", "resume", "resume-overwrite"), help=MODE_HELP)
    add("--num-workers", type=int, metavar="N", help="processes for the native format (default: one for each core)")
    add("--storage-options", metavar="JSON", help='for the stores\' clients, as in {"endpoint_url": "..."}')


def run(arguments: argparse.Namespace) -> None:
    try:
        _run(arguments)
    except HeadraceError as error:
        # The library's advice names keyword arguments.
        message = str(error).replace("allow_pickle=True", "--allow-pickle").replace("columns=", "--columns")
        raise HeadraceError(in_flags(message)) from error


def _run(arguments: argparse.Namespace) -> None:
    from headrace.formats.finding import kind_of
    from headrace.formats.opening import open_reader
    from headrace.formats.reader import ReadOptions
    from headrace.formats.scan import Scan
    from headrace.prepare.convert import check_apart, to_native
    from headrace.prepare.export import to_parquet
    from headrace.prepare.optimize import describe_contents
    from headrace.prepare.output.destination import Destination
    from headrace.prepare.running.team import Execution

    only_native = (
        arguments.chunk_bytes or arguments.num_workers is not None or arguments.mode not in (None, "overwrite")
    )
    if arguments.to == "parquet" and only_native:
        raise HeadraceError("--chunk-bytes, --num-workers and --mode append or resume do not apply to --to parquet.")
    if arguments.to is None and kind_of(arguments.output.rstrip("/")) == "parquet":
        raise HeadraceError("The output is named as Parquet. Add --to parquet to export that, or else --to native.")
    options = parse_storage_options(arguments.storage_options)
    output = Destination.open(arguments.output, options)
    reader = open_reader(arguments.source, ReadOptions(allow_pickle=arguments.allow_pickle, storage_options=options))
    check_apart(reader, output.store, options)
    source = Scan.of(reader, arguments.columns and arguments.columns.split(","))
    if arguments.to == "parquet":
        files, rows = to_parquet(
            source, output.store, compression=arguments.compression, overwrite=bool(arguments.mode)
        )
        print(plain(f"{output.store.url} holds {rows:,} rows in {counted(files, 'Parquet file')}."))
        return
    execution = Execution(num_workers=arguments.num_workers, executor=None, on_error="raise")
    settings = {"chunk_bytes": arguments.chunk_bytes or "64MB", "compression": arguments.compression}
    if index := to_native(source, output, execution, mode=arguments.mode, **settings):
        print(plain(f"{output.store.url} holds {describe_contents(index)}."))
