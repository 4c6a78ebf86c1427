"""Where a job writes, and the names of its files there.

index.headrace                               the dataset
{job}-{number}-{random}-{number}.chunk       its chunks
{job}.skipped.jsonl, {job}-2.skipped.jsonl   inputs that failed under on_error="skip"
unfinished.headrace                          the job under way
.headrace-journal/
    {job}-{stage}-{start}-{stop}.task        one for each finished task
    {job}-{random}.lines                     a part of a task's list that was too long to hold
    {job}-{launch}-{stage}-{number}.claim    which rank took which inputs
    {rank}.status                            each rank's signs of life
"""

import json
import os
import re
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.formats.native.index import INDEX_NAME, JOB_NAME
from headrace.storage.locations import Location, open_store
from headrace.storage.store import MissingFileError, Store

JOURNAL = ".headrace-journal"

_OURS = re.compile(
    rf"{re.escape(INDEX_NAME)}|{re.escape(JOB_NAME)}"
    r"|[0-9a-f]{16}(-\d+-[0-9a-f]{8}-\d+\.chunk|(-\d+)?\.skipped\.jsonl)"
    rf"|{re.escape(JOURNAL)}/[0-9a-z-]+\.(task|lines|claim|status)"
)
_LITTER = (".DS_Store", ".gitignore", ".gitkeep", "Thumbs.db")


@dataclass(frozen=True)
class Destination:
    store: Store
    journal: Store
    """A store of its own, so that it can be listed without all that `map` has written."""

    @staticmethod
    def open(location: Location, storage_options: Mapping[str, Any] | None = None) -> "Destination":
        store = open_store(location, storage_options)
        return Destination(store, open_store(f"{os.fspath(location).rstrip('/')}/{JOURNAL}", storage_options))

    def journal_names(self) -> list[str]:
        return [file.name for file in self.journal.list(recursive=False)]

    def is_under_way(self, job: str) -> bool:
        """`job` is a job's id, or one of the digests of its call."""
        with suppress(MissingFileError, LookupError, TypeError, ValueError):
            saved = json.loads(self.store.read_latest(JOB_NAME))
            return job in (saved["id"], *saved["digests"].values())
        return False


def without_staging(name: str) -> str:
    """A local file is written under a longer name and then renamed, so a kill can leave that."""
    return re.sub(r"\.[0-9a-f]{16}\.tmp$", "", name)


def is_ours(name: str) -> bool:
    """Whether some job, here or wherever the file was copied from, may have given this name."""
    return _OURS.fullmatch(without_staging(name)) is not None


def written_by(jobs: Collection[str], name: str) -> bool:
    """Whether a file is from one of these jobs, or is an index or a job file that never got its name."""
    half_written = name != without_staging(name) in (INDEX_NAME, JOB_NAME)
    return half_written or (is_ours(name) and job_of(name) in jobs)


def job_of(name: str) -> str:
    return name.removeprefix(f"{JOURNAL}/")[:16]


def is_litter(name: str) -> bool:
    return name in _LITTER


def read_with_version(store: Store, name: str) -> tuple[bytes | None, str | None]:
    """If the file is replaced in between, the version is the older one, and so a swap fails."""
    with suppress(MissingFileError):
        if found := store.stat(name):
            return store.read(name), found.version
    return None, None


def new_id() -> str:
    return secrets.token_hex(8)


def chunk_prefix(job: str, number: int) -> str:
    """Never the same twice, so that a worker that was given up for lost can't replace a chunk."""
    return f"{job}-{number}-{secrets.token_hex(4)}"


def skipped_name(job: str, part: int) -> str:
    return f"{job}.skipped.jsonl" if part == 1 else f"{job}-{part}.skipped.jsonl"
