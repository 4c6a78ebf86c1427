"""Where a job writes, and the names of its files there. Nothing with another name is ever deleted.

index.headrace                               the dataset
{job}-{number}-{random}-{number}.chunk       its chunks
{job}.skipped.jsonl                          inputs that failed under on_error="skip"
unfinished.headrace                          the job under way
.headrace-journal/
    {job}-{stage}-{start}-{stop}.task        one for each finished task
    {job}-{launch}-{stage}-{number}.claim    which rank took which inputs
    {rank}.status                            each rank's signs of life
"""

import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.formats.native.index import INDEX_NAME, JOB_NAME
from headrace.storage.locations import Location, open_store
from headrace.storage.store import MissingFileError, Store
from headrace.storage.stores.local import LocalStore

JOURNAL = ".headrace-journal"

_OURS = re.compile(
    rf"({re.escape(INDEX_NAME)}|{re.escape(JOB_NAME)}|[0-9a-f]{{16}}(-\d+-[0-9a-f]{{8}}-\d+\.chunk|\.skipped\.jsonl)"
    rf"|{re.escape(JOURNAL)}/[0-9a-z-]+\.(task|claim|status))(\.[0-9a-f]{{16}}\.tmp)?"
)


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
        with suppress(MissingFileError):
            return job.encode() in self.store.read(JOB_NAME)
        return False

    def remove_empty_journal(self) -> None:
        if isinstance(self.journal, LocalStore):
            with suppress(OSError):
                self.journal.root.rmdir()


def is_ours(name: str) -> bool:
    return _OURS.fullmatch(name) is not None


def new_id() -> str:
    return secrets.token_hex(8)


def chunk_prefix(job: str, number: int) -> str:
    """Never the same twice, so that a worker that was given up for lost can't replace a chunk."""
    return f"{job}-{number}-{secrets.token_hex(4)}"


def skipped_name(job: str) -> str:
    return f"{job}.skipped.jsonl"
