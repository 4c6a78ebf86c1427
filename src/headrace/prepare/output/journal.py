"""The record that each finished task leaves, from which a restart goes on and the index is made."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from headrace.errors import HeadraceError
from headrace.formats.native.chunk import ChunkInfo
from headrace.formats.native.writer import Written
from headrace.prepare.output.deleting import delete_from_journal
from headrace.prepare.output.destination import Destination, new_id
from headrace.storage.store import MissingFileError
from headrace.system.threads import in_parallel

_HELD_BYTES = 1 << 20
_BYTES_IN_A_RECORD = 1 << 12


@dataclass
class Lines:
    """JSON Lines of any length: the earlier ones in files of the journal, and the last few here."""

    count: int = 0
    names: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    held_bytes: int = 0

    def blocks(self, destination: Destination) -> Iterator[bytes]:
        yield from map(destination.journal.read, self.names)
        yield "".join(self.held).encode()

    def values(self, destination: Destination) -> Iterator[Any]:
        return (json.loads(line) for block in self.blocks(destination) for line in block.splitlines())


@dataclass(frozen=True, kw_only=True)
class Record:
    """The inputs from `start` to `stop` are done, and what they gave is in the store."""

    start: int
    stop: int
    inputs_digest: int
    quick_digest: int | None = None
    """The same with each file's time in place of its content. If this one matches, no file need be read."""
    written: Written
    skipped: Lines
    files: Lines
    """What `map`'s function wrote."""
    counts: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def parse(data: bytes) -> "Record":
        values = json.loads(data)
        values["written"]["chunks"] = [ChunkInfo(**each) for each in values["written"]["chunks"]]
        values["written"] = Written(**values["written"])
        if isinstance(values["skipped"], list):  # Version 1 of the job file.
            held = [f"{json.dumps(each)}\n" for each in values["skipped"]]
            values |= {"skipped": {"count": len(held), "held": held}, "files": {}}
        return Record(**values | {key: Lines(**values[key]) for key in ("skipped", "files")})


class Journal:
    """The records of one stage of one job."""

    def __init__(self, destination: Destination, job: str, stage: str) -> None:
        self.destination, self.store, self.job = destination, destination.store, job
        self._prefix = f"{job}-{stage}-"

    def add(self, record: Record) -> None:
        for lines in (record.skipped, record.files):
            self._spill(lines, _BYTES_IN_A_RECORD)
        self.destination.journal.write(self._name(record), json.dumps(asdict(record)).encode())

    def append(self, lines: Lines, value: object) -> None:
        lines.held.append(f"{json.dumps(value)}\n")
        lines.count += 1
        lines.held_bytes += len(lines.held[-1])
        self._spill(lines, _HELD_BYTES)

    def discard(self, record: Record) -> None:
        delete_from_journal(self.destination, [self._name(record)])

    def read(self) -> list[Record]:
        """Records that don't overlap, in order. A task that is damaged or has lost a file counts as not done."""
        present = set(self.destination.journal_names())
        names = [name for name in present if name.startswith(self._prefix) and name.endswith(".task")]
        records = [record for record in in_parallel(self._read, names) if record]
        # Listed after the records, which are written after their chunks.
        files = self.store.list(recursive=False) if any(record.written.chunks for record in records) else ()
        sizes = {file.name: file.size for file in files}
        return _without_overlaps(
            record
            for record in records
            if all(sizes.get(chunk.name) == chunk.file_bytes for chunk in record.written.chunks)
            and present.issuperset([*record.skipped.names, *record.files.names])
        )

    def _spill(self, lines: Lines, above: int) -> None:
        if lines.held_bytes > above:
            lines.names.append(f"{self.job}-{new_id()}.lines")
            self.destination.journal.write(lines.names[-1], "".join(lines.held).encode())
            lines.held, lines.held_bytes = [], 0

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
