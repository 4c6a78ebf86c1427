"""From the command line's inputs (files, folders and globs, local or remote) to files and their formats."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.formats.finding import Listing
from headrace.prepare.inputs.files import RemoteFile, as_input
from headrace.prepare.inputs.given import without_secrets
from headrace.prepare.output.destination import is_ours
from headrace.storage.listing import ParsedLocation
from headrace.storage.locations import open_store

_FORMATS = ("jsonl", "csv", "parquet", "text", "images")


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


def _files_at(location: str, wanted: str | None, options: Mapping[str, Any] | None) -> list[Found]:
    shown, listing = brief(without_secrets(location)), _listing(ParsedLocation.parse(location), options)
    by_kind = {
        kind: [file for file in files if not is_ours(file.name.rpartition("/")[2])]
        for kind, files in listing.by_kind().items()
    }
    if not any(by_kind.values()):
        raise HeadraceError(f"There is no file at {shown}. Check the path.")
    kind = wanted or _only_format(Counter({each: len(by_kind[each]) for each in _FORMATS if each in by_kind}), shown)
    # --format picks one kind out of several, or says what files with other names are.
    taken = by_kind.get(kind) or sorted(
        (file for files in by_kind.values() for file in files if not listing.is_leftover(file.name, kind)),
        key=lambda file: file.name,
    )
    listing.refuse_splits([file.name for file in taken], kind)
    listing.note_left_out(taken)
    return [Found(as_input(listing.store, file), file.name, kind) for file in taken]


def _listing(place: ParsedLocation, options: Mapping[str, Any] | None) -> Listing:
    if pattern := place.as_pattern(options):
        return Listing.of(*pattern, in_place=False)
    if above := place.as_file():
        store = open_store(above[0], options)
        try:
            found = store.stat(above[1])
        except HeadraceError:
            if store.url.startswith("http"):
                raise
            found = None  # A folder's parent need not be open to us. A real fault will show again on listing.
        if found or store.url.startswith("http"):
            return Listing(store, [found] if found else [], above[1])
    return Listing.of(open_store(place.location, options), in_place=False)


def _only_format(counts: Counter[str], shown: str) -> str:
    # Folders of images often come with a table or a note.
    if len(counts) == 1 or 2 * counts["images"] > counts.total():
        return counts.most_common(1)[0][0]
    if counts:
        kinds = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
        raise HeadraceError(f"{shown} holds files of several formats: {kinds}. Choose one with --format, or a glob.")
    raise HeadraceError(
        f"No name at {shown} tells of rows, text or images. Add --format {'|'.join(_FORMATS)}. For a dataset that "
        "StreamingDataset opens, use `headrace convert`."
    )
