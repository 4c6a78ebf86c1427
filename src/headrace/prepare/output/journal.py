"""The record that each finished task leaves, from which a restart goes on and the index is made."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from headrace.errors import HeadraceError
from headrace.formats.native.chunk import ChunkInfo
from headrace.formats.native.writer import Written
from headrace.prepare.output.deleting import delete_from_journal
from headrace.prepare.output.destination import Destination
from headrace.storage.store import MissingFileError
from headrace.system.threads import in_parallel


@dataclass(frozen=True)
class Skipped:
    number: int
    input: str
    error: str


@dataclass(frozen=True, kw_only=True)
class Record:
    """The inputs from `start` to `stop` are done, and what they gave is in the store."""

    start: int
    stop: int
    inputs_digest: int
    written: Written
    skipped: Sequence[Skipped]

    @staticmethod
    def parse(data: bytes) -> "Record":
        values = json.loads(data)
        values["written"]["chunks"] = [ChunkInfo(**each) for each in values["written"]["chunks"]]
        values["written"] = Written(**values["written"])
        values["skipped"] = [Skipped(**each) for each in values["skipped"]]
        return Record(**values)


class Journal:
    """The records of one stage of one job."""

    def __init__(self, destination: Destination, job: str, stage: str) -> None:
        self.destination, self.store, self.job = destination, destination.store, job
        self._prefix = f"{job}-{stage}-"

    def add(self, record: Record) -> None:
        self.destination.journal.write(self._name(record), json.dumps(asdict(record)).encode())

    def discard(self, record: Record) -> None:
        delete_from_journal(self.destination, [self._name(record)])

    def read(self) -> list[Record]:
        """Records that don't overlap, in order. A task that is damaged or has lost a chunk counts as not done."""
        names = [name for name in self.destination.journal_names() if name.startswith(self._prefix)]
        records = [record for record in in_parallel(self._read, [n for n in names if n.endswith(".task")]) if record]
        # Listed after the records, which are written after their chunks.
        files = self.store.list(recursive=False) if any(record.written.chunks for record in records) else ()
        sizes = {file.name: file.size for file in files}
        return _without_overlaps(
            record
            for record in records
            if all(sizes.get(chunk.name) == chunk.file_bytes for chunk in record.written.chunks)
        )

    def _name(self, record: Record) -> str:
        return f"{self._prefix}{record.start}-{record.stop}.task"

    def _read(self, name: str) -> Record | None:
        try:
            return Record.parse(self.destination.journal.read(name))
        except (MissingFileError, LookupError, TypeError, ValueError):
            return None


def _without_overlaps(records: Iterable[Record]) -> list[Record]:
    """A worker that was given up for lost may have finished after all."""
    kept: list[Record] = []
    for record in sorted(records, key=lambda each: (each.start, -each.stop)):
        if not kept or record.start >= kept[-1].stop:
            kept.append(record)
    return kept


def in_order(records: Iterable[Record], count: int) -> list[Record]:
    """The records of a finished stage, which must hold each input once."""
    ordered = sorted(records, key=lambda record: record.start)
    if [0, *(record.stop for record in ordered)] != [*(record.start for record in ordered), count]:
        raise HeadraceError("Some finished work has gone missing from the output folder. Run the same call again.")
    return ordered
