"""What the commands that read a dataset share: their flags, and the names of the formats."""

import argparse
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from headrace.arguments import byte_size
from headrace.cli.commands.optimize import parse_storage_options

if TYPE_CHECKING:
    from headrace.formats.reader import ReadOptions

DATASET_HELP = "a folder, a file or a quoted glob, or its URL"

_TIMEOUT_SECONDS = 30


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("storage").add_argument
    add("--storage-options", metavar="JSON", help='for the store\'s client, as in {"endpoint_url": "..."}')
    add("--cache-dir", metavar="FOLDER", help="where downloaded and decompressed data is kept")
    add("--max-cache-size", metavar="SIZE", help="a limit for the cache, such as 100GB")
    add("--scan-dir", metavar="FOLDER", help="a shared folder or URL that keeps scans, such as those of JSON Lines")
    add("--allow-pickle", action="store_true", help="load other tools' pickled fields, which can run any code")


def add_sample_arguments(add: Callable[..., Any]) -> None:
    add("--block-size", type=at_least(1), metavar="N", help="read tokens as blocks of this many")
    add("--columns", type=lambda text: text.split(","), metavar="A,B", help="the fields to read (default: all)")


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) <= 18 and int(text) >= least):
            raise argparse.ArgumentTypeError(f"must be a whole number, {least} or more")
        return int(text)

    return parse


def read_options(arguments: argparse.Namespace) -> "ReadOptions":
    from headrace.formats.reader import ReadOptions

    limit = arguments.max_cache_size
    return ReadOptions(
        allow_pickle=arguments.allow_pickle,
        any_splits=True,
        cache_dir=arguments.cache_dir,
        max_cache_size=None if limit is None else byte_size("--max-cache-size", limit),
        scan_dir=arguments.scan_dir,
        storage_options=parse_storage_options(arguments.storage_options),
    )


@contextmanager
def with_empty_cache(options: "ReadOptions") -> Iterator["ReadOptions"]:
    """So that every byte comes from the store, and nothing of a running job's is evicted."""
    from headrace.storage.cache.cache import open_cache
    from headrace.system.scratch import Scratch

    # On the usual cache's disk, since the temporary folder is often small or in memory.
    beside = os.path.dirname(open_cache(options.cache_dir).space.root)
    with suppress(OSError):
        os.makedirs(beside, exist_ok=True)
    with closing(Scratch(beside if options.cache_dir or os.access(beside, os.W_OK) else None)) as scratch:
        earlier = set(threading.enumerate())
        yield replace(options, cache_dir=str(scratch.path))
        _wait_for_downloads(earlier)


def _wait_for_downloads(earlier: set[threading.Thread]) -> None:
    """Those under way would make the folder again, and count towards the next trial."""
    from headrace.prefetcher.process import prefetchers

    prefetchers.stop()

    def busy() -> bool:
        return any(each.name == "headrace" for each in set(threading.enumerate()) - earlier)

    if busy():
        gc.collect()  # A reader stops fetching ahead when it is collected.
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while busy() and time.monotonic() < deadline:
        time.sleep(0.01)
