"""From the command line's inputs (files, folders and globs, local or remote) to files and their formats."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from headrace.errors import HeadraceError, brief, log
from headrace.prepare.inputs.files import RemoteFile, as_input, files_in
from headrace.prepare.inputs.given import without_secrets
from headrace.prepare.output.destination import is_ours
from headrace.storage.locations import open_store

_SUFFIXES = {
    "jsonl": ".jsonl .ndjson .json",
    "csv": ".csv .tsv .tab",
    "parquet": ".parquet .pq",
    "text": ".txt .text .md",
    "images": ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif",
}
_FORMAT_ADVICE = f"Add --format {'|'.join(_SUFFIXES)}."
_FORMAT_OF = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_NOT_DATA = re.compile(r"(^|/)(__macosx/|(readme|license|licence)(\.\w+)?$)")


@dataclass(frozen=True)
class Found:
    file: Path | RemoteFile
    name: str
    """Relative to the folder that was given."""
    format: str


def find_files(locations: Sequence[str], wanted: str | None, options: Mapping[str, Any] | None) -> list[Found]:
    """In the order of the locations, and by name within each. `wanted` is the format that the user named."""
    found = [each for location in locations for each in _files_at(location, wanted, options)]
    if repeated := [file for file, count in Counter(str(each.file) for each in found).items() if count > 1]:
        raise HeadraceError(f"{brief(repeated[0])} is among the inputs twice. Give each file once.")
    if len({each.format == "images" for each in found}) > 1:
        raise HeadraceError("Some inputs are images and some are not. Make a dataset of each kind.")
    return found


def format_of(name: str) -> str | None:
    return _FORMAT_OF.get(PurePosixPath(_COMPRESSED.sub("", name.lower())).suffix)


def _files_at(location: str, wanted: str | None, options: Mapping[str, Any] | None) -> list[Found]:
    shown = brief(without_secrets(location))
    if single := _single_file(location, options):
        if (kind := wanted or format_of(single.name)) is None:
            raise HeadraceError(f"The name of {shown} does not tell its format. {_FORMAT_ADVICE}")
        return [Found(single, single.name, kind)]
    folder, pattern = _split_glob(location)
    files = files_in(open_store(folder, options), pattern)
    files = {name: file for name, file in files.items() if not is_ours(file.name)}
    if not files:
        raise HeadraceError(f"There is no file at {shown}. Check the path.")
    formats = {name: None if _NOT_DATA.search(name.lower()) else format_of(name) for name in files}
    kind = wanted or _only_format(Counter(each for each in formats.values() if each), shown)
    # --format picks one kind out of several, or says what files with other names are.
    taken = [name for name in files if formats[name] == kind] or list(files)
    if others := sorted(files.keys() - taken):
        log.info(f"Leaving out {len(others):,} other files in {shown}, such as {brief(others[0])}.")
    return [Found(files[name], name, kind) for name in taken]


def _only_format(counts: Counter[str], shown: str) -> str:
    # Folders of images often come with a table or a note.
    if len(counts) == 1 or 2 * counts["images"] > counts.total():
        return counts.most_common(1)[0][0]
    if counts:
        kinds = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
        raise HeadraceError(f"{shown} holds files of several formats: {kinds}. Choose one with --format, or a glob.")
    raise HeadraceError(f"No file in {shown} has a name that tells its format. {_FORMAT_ADVICE}")


def _single_file(location: str, options: Mapping[str, Any] | None) -> Path | RemoteFile | None:
    on_the_web = location.lower().startswith(("http://", "https://"))
    path, mark, query = location.partition("?") if on_the_web else (location, "", "")
    folder, slash, name = re.sub(r"^local:(//)?", "", path).rpartition("/")
    if not name or folder.endswith(":/"):
        return None
    try:
        store = open_store(f"{folder or slash or '.'}{mark}{query}", options)
        found = store.stat(unquote(name) if on_the_web else name)
    except HeadraceError:
        if on_the_web:
            raise
        return None  # A folder's parent need not be open to us. A real fault will show again on listing.
    if found is None and on_the_web:
        raise HeadraceError(f"There is no file at {brief(without_secrets(location))}. Check the address.")
    return None if found is None else as_input(store, found.name, found.size, found.version)


def _split_glob(location: str) -> tuple[str, str]:
    wildcard = None if os.path.isdir(os.path.expanduser(location)) else re.search(r"[*?\[]", location)
    if wildcard is None:
        return location, "**/*"
    start = location.rfind("/", 0, wildcard.start()) + 1
    return location[:start] or ".", location[start:]
