"""The record that `headrace convert --to parquet` keeps beside its files, which says which of them are the export."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from headrace.errors import HeadraceError
from headrace.storage.store import MissingFileError, Store
from headrace.system.threads import in_parallel

EXPORT_RECORD = ".headrace-export"
UNFINISHED_EXPORT = "_unfinished"
"""What release 0.1 kept beside the files, in place of a record, until it had written the last."""
PART = re.compile(r"part-(\d{6,})\.parquet")


@dataclass(frozen=True)
class ExportRecord:
    files: Mapping[str, str] = field(default_factory=dict)
    """Those of the finished export, each with a mark of its content."""
    others: Mapping[str, str] = field(default_factory=dict)
    """Those of an export that is unfinished, or has been replaced."""

    @staticmethod
    def parse(data: bytes | None) -> "ExportRecord":
        """A damaged record vouches for nothing."""
        try:
            values = json.loads(data or b"")
            return ExportRecord(dict(values["files"]), dict(values["others"]))
        except (LookupError, TypeError, ValueError, RecursionError):
            return ExportRecord()


def finished_files(store: Store, names: Collection[str]) -> list[str]:
    """These names, without the files that a stopped or running export has left beside a finished one."""

    def others_in(folder: str) -> list[str]:
        record = ExportRecord()
        with suppress(MissingFileError):
            record = ExportRecord.parse(store.read(folder + EXPORT_RECORD))
        if record.others and not record.files:
            raise HeadraceError(f"The export at {store.url_of(folder)} is unfinished. Run `headrace convert` again.")
        return [folder + name for name in record.others]

    parts = (name.rpartition("/") for name in names)
    folders = {folder + slash for folder, slash, name in parts if PART.fullmatch(name)}
    others = {name for found in in_parallel(others_in, sorted(folders)) for name in found}
    return [name for name in names if name not in others]
