"""Check every byte of a dataset, and name each bad file.

Everything is read from the store, never from the cache. The exit status is 1 if any file is bad.
"""

import argparse
from dataclasses import replace

from headrace.cli.commands.reading import DATASET_HELP, add_reading_arguments, read_options, with_empty_cache
from headrace.cli.display.terminal import counted, plain, print_json
from headrace.errors import HeadraceError

# Nothing is read twice, so room for a few of the largest shards will do.
_CACHE_BYTES = 16_000_000_000
_WITHOUT_CHECKSUMS = (
    "Files of this format need not have checksums. Any that these have were checked, and every sample was decoded, "
    "but damage that still decodes can go unseen."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help=DATASET_HELP)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from headrace.formats.verify import Findings, check_dataset

    def announce(problem: str) -> None:
        if not arguments.json:
            print(f"bad: {plain(problem)}", flush=True)

    found = Findings(announce)
    with with_empty_cache(read_options(arguments)) as options:
        check_dataset(arguments.dataset, replace(options, max_cache_size=options.max_cache_size or _CACHE_BYTES), found)
    has_checksums = found.format == "headrace"
    if arguments.json:
        bad = [{"file": name, "problem": problem} for name, problem in sorted(found.bad.items())]
        print_json(
            {"ok": not bad, "format": found.format, "checksums": has_checksums, "files": found.files, "bad": bad}
        )
    elif has_checksums and not found.bad:
        print(f"ok: every byte of the index and of {counted(found.files, 'chunk')} matches its checksum.")
    elif not has_checksums:
        if not found.bad:
            print(f"ok: {counted(found.files, 'file')} can be read in full.")
        print(_WITHOUT_CHECKSUMS)
    if found.bad:
        verb = "is" if len(found.bad) == 1 else "are"
        raise HeadraceError(f"{len(found.bad):,} of {counted(found.files, 'file')} {verb} bad.")
