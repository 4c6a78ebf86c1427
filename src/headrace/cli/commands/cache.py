"""Show what the node's cache holds, or clear it.

Clearing is safe beside a running job, which downloads again what it still needs.
"""

import argparse
import os
import shutil

from headrace.cli.display.terminal import counted, plain, print_json, print_table, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("show", "clear"), default="show", help="what to do (default: show)")
    add("--cache-dir", metavar="FOLDER", help="the cache_dir that the jobs were given, if any")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from headrace.storage.cache.cache import open_cache
    from headrace.storage.cache.tables import table_files
    from headrace.system.scratch import sweep

    cache, freed = open_cache(arguments.cache_dir), 0
    space = cache.space
    if arguments.action == "clear":
        sweep(os.path.dirname(space.root))  # What a killed `verify` or `bench` has left.
        if os.path.isdir(space.root):
            with space.exclusive() as ledger:
                freed = ledger.size
                space.clear()
            for path, size in table_files(cache).items():
                path.unlink(missing_ok=True)
                freed += size
    tables = table_files(cache)
    sizes = [(each.ready, each.place.size) for each in cache.contents() if each.place]
    whole, reserved = ([size for ready, size in sizes if ready is wanted] for wanted in (True, False))
    free = shutil.disk_usage(space.root).free if os.path.isdir(space.root) else None
    if arguments.json:
        facts = {
            "location": space.root,
            "pieces": len(whole),
            "bytes": sum(whole),
            "reserved_pieces": len(reserved),
            "reserved_bytes": sum(reserved),
            "table_bytes": sum(tables.values()),
            "disk_free_bytes": free,
            "freed_bytes": freed,
        }
        print_json(facts)
    elif arguments.action == "clear":
        print(f"Freed {size_text(freed)} in {plain(space.root)}.")
        if sizes:
            print(f"A running job has since added {size_text(sum(whole + reserved))}.")
    else:
        rows = [
            ("location", space.root),
            ("holds", f"{size_text(sum(whole))} in {counted(len(whole), 'piece')}"),
            ("reserved", f"{size_text(sum(reserved))} for {counted(len(reserved), 'piece')} not yet fetched"),
            ("tables", f"{size_text(sum(tables.values()))} of columns and views"),
        ]
        print_table(rows if free is None else [*rows, ("free on disk", size_text(free))])
