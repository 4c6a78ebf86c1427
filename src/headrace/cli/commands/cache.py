"""Show what the node's cache holds, or clear it.

Clearing is safe beside a running job, which downloads again what it still needs.
"""

import argparse
import os
import shutil

from headrace.cli.display.terminal import counted, plain, print_json, print_table, size_text
from headrace.system.progress import progress_bar

_DELETED_AT_ONCE = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("show", "clear"), default="show", help="(default: show)")
    add("--cache-dir", metavar="FOLDER", help="the cache_dir that the jobs were given, if any")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from headrace.storage.cache.cache import open_cache
    from headrace.system.scratch import sweep

    space = open_cache(arguments.cache_dir).space
    sizes, freed = space.contents(), 0
    if arguments.action == "clear":
        sweep(os.path.dirname(space.root))  # What a killed `verify` or `bench` has left.
        paths = list(sizes)
        with progress_bar("clear", len(paths), "piece") as bar:
            for first in range(0, len(paths), _DELETED_AT_ONCE):
                # The lock is let go in between, so that no job waits long for it.
                with space.exclusive():
                    freed += sum(sizes[path] for path in paths[first : first + _DELETED_AT_ONCE] if space.remove(path))
                bar.update(_DELETED_AT_ONCE)
        sizes = space.contents()
    whole = [size for path, size in sizes.items() if not path.endswith(".part")]
    facts = {
        "location": space.root,
        "pieces": len(whole),
        "bytes": sum(whole),
        "reserved_pieces": len(sizes) - len(whole),
        "reserved_bytes": sum(sizes.values()) - sum(whole),
        "disk_free_bytes": shutil.disk_usage(space.root).free if os.path.isdir(space.root) else None,
        "freed_bytes": freed,
    }
    if arguments.json:
        print_json(facts)
    elif arguments.action == "clear":
        print(f"Freed {size_text(freed)} in {plain(space.root)}.")
        if sizes:
            print(f"A running job is writing, or has since added, {size_text(sum(sizes.values()))}.")
    else:
        reserved = size_text(sum(sizes.values()) - sum(whole))
        rows = [
            ("location", space.root),
            ("holds", f"{size_text(sum(whole))} in {counted(len(whole), 'piece')}"),
            ("reserved", f"{reserved} for {counted(len(sizes) - len(whole), 'piece')} not yet fetched"),
        ]
        free = facts["disk_free_bytes"]
        print_table([*rows, ("free on disk", size_text(free))] if isinstance(free, int) else rows)
