"""The one module that deletes or replaces finished files in a user's location.

A file's name alone never makes it ours. It may go only if a record says that headrace wrote it:

- a chunk or a list of skipped inputs, if the index that is being replaced lists it;
- a file of an unfinished job, if the job file or the journal has the id with which its name starts;
- a file of an export, if the export's record lists it with the same content.

Finished data goes only after its replacement is whole, and only in a call whose mode says to overwrite. `overlap.py`
has refused by then any call that reads it.
"""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, replace

import xxhash

from headrace.errors import HeadraceError, brief, log
from headrace.formats.native.index import INDEX_NAME, JOB_NAME, Index, is_chunk_name
from headrace.formats.parquet.exports import EXPORT_RECORD, PART, UNFINISHED_EXPORT, ExportRecord
from headrace.prepare.output.destination import (
    JOURNAL,
    Destination,
    is_litter,
    is_ours,
    new_id,
    read_with_version,
    without_staging,
    written_by,
)
from headrace.storage.store import Store
from headrace.storage.stores.local import LocalStore, explained
from headrace.system.threads import in_parallel

_FOOTER_BYTES = 1 << 16


def files_of(index: Index) -> set[str]:
    chunks = (name.decode("latin-1") for name in index.chunks.rows["name"].tolist())
    return {*chunks, *index.metadata.get("skipped", ())}


def to_retire(present: Iterable[str], old: Index | None, new: Index, jobs: Collection[str]) -> list[str]:
    """The files to delete once `new` has replaced `old`. `jobs` are the ids of this job and of those it ends."""
    listed = files_of(old) if old else set()
    if old and old.metadata.get("job") in jobs:  # Its job was stopped before it had tidied up.
        listed.update(old.retired)
    unused = set(present) - files_of(new) - {INDEX_NAME, JOB_NAME}
    retired = {name for name in unused if name in listed or written_by(jobs, name)}
    if strangers := sorted(filter(is_chunk_name, unused - retired)):
        log.info(f"Leaving {len(strangers):,} chunks that no index lists, such as {brief(strangers[0])}, as they are.")
    return sorted(retired)


def delete_retired(store: Store, index: Index) -> None:
    names = set(index.retired) - files_of(index) - {INDEX_NAME, JOB_NAME}
    _delete(store, (name for name in names if is_ours(name) or is_chunk_name(name)))


def delete_uncommitted(store: Store, job: str, index: Index | None) -> None:
    """What a job that can no longer commit has written."""
    names = {file.name for file in store.list(recursive=False)} - (files_of(index) if index else set())
    _delete(store, (name for name in names if is_ours(name) and name.startswith(job)))


def delete_from_journal(destination: Destination, names: Iterable[str]) -> None:
    _delete(destination.journal, (name for name in names if is_ours(f"{JOURNAL}/{name}")))


def delete_job_file(destination: Destination, job: str) -> None:
    """With what killed writers left of it, and the journal's folder if that is empty."""
    if isinstance(destination.journal, LocalStore):
        with suppress(OSError):
            destination.journal.root.rmdir()
    if destination.is_under_way(job):
        names = (file.name for file in destination.store.list(recursive=False))
        _delete(destination.store, (name for name in names if name != JOB_NAME == without_staging(name)))
        destination.store.delete(JOB_NAME)


class ExportFolder:
    """Puts new Parquet files in the place of an earlier export's. Each is on record before it is written.

    Beside an earlier export the new files are hidden until the last is whole, so that other tools never read both.
    """

    def __init__(self, store: Store, *, overwrite: bool) -> None:
        """Only reads. It raises if the export may not write to this folder."""
        self._store, self._id = store, new_id()
        self._stored = read_with_version(store, EXPORT_RECORD)[0]
        self._record = ExportRecord.parse(self._stored)
        present = {file.name for file in store.list() if not is_litter(file.name)}
        if UNFINISHED_EXPORT in present and not store.read(UNFINISHED_EXPORT, 0, 1) and self._stored is None:
            parts = [UNFINISHED_EXPORT, *filter(PART.fullmatch, map(without_staging, present))]
            self._record = ExportRecord(others={name: self._mark_of(name) for name in parts})
        marks = {**self._record.others, **self._record.files}
        for name in sorted(name for name in present if without_staging(name) != EXPORT_RECORD):
            recorded = without_staging(name).removeprefix(".")
            if recorded not in marks or (name == recorded and marks[name] != self._mark_of(name)):
                raise HeadraceError(
                    f"{store.url} holds other files, such as {brief(name)}, that headrace has no record of writing. "
                    "It won't delete them. Choose an empty folder."
                )
        if present & self._record.files.keys() and not overwrite:
            raise HeadraceError(
                f"{store.url} holds an export already. Choose another folder, or add --mode overwrite to delete that "
                "export once the new one is whole."
            )

    def replace_with(self, contents: Iterable[bytes]) -> int:
        """Returns the number of files."""
        self._sweep()
        old, new = self._record.files, dict[str, str]()
        first = max((int(match[1]) + 1 for match in map(PART.fullmatch, old) if match), default=0)
        try:
            for number, content in enumerate(contents, first):
                name = f"part-{number:06}.parquet"
                new[name] = _mark(len(content), content[-_FOOTER_BYTES:])
                self._save(replace(self._record, others=new))
                self._store.write(f".{name}" if old else name, content)
            for name in new if old else ():
                self._reveal(name)
        except HeadraceError:
            with suppress(HeadraceError):  # A full disk gets its space back.
                self._delete_others()
            raise
        self._save(ExportRecord(files=new, others=old))
        self._sweep()
        return len(new)

    def _sweep(self) -> None:
        self._save(self._record)  # From here on, an export that began earlier can't finish.
        self._delete_others()
        self._save(replace(self._record, others={}))

    def _delete_others(self) -> None:
        names = [file.name for file in self._store.list(recursive=False)]
        self._version_if_unchanged()
        doomed = self._record.others.keys() - self._record.files.keys()
        staged = [name for name in names if name != EXPORT_RECORD == without_staging(name)]
        _delete(self._store, [*staged, *(name for name in names if without_staging(name).removeprefix(".") in doomed)])

    def _reveal(self, name: str) -> None:
        if path := self._store.fast_path(f".{name}"):
            with explained("write", path):
                path.rename(path.with_name(name))
        else:  # Buckets, and their mounts, can't rename.
            self._store.write(name, self._store.read(f".{name}"))
            self._store.delete(f".{name}")

    def _save(self, record: ExportRecord) -> None:
        data = json.dumps({**asdict(record), "job": self._id}).encode()
        if not self._store.swap(EXPORT_RECORD, data, self._version_if_unchanged()):
            raise self._overtaken()
        self._record, self._stored = record, data

    def _version_if_unchanged(self) -> str | None:
        stored, version = read_with_version(self._store, EXPORT_RECORD)
        if stored != self._stored:
            raise self._overtaken()
        return version

    def _overtaken(self) -> HeadraceError:
        return HeadraceError(f"Another export began in {self._store.url} while this one ran. Run one at a time.")

    def _mark_of(self, name: str) -> str:
        found = self._store.stat(name)
        size = found.size if found else 0
        return _mark(size, self._store.read(name, max(size - _FOOTER_BYTES, 0), size) if size else b"")


def _mark(size: int, footer: bytes) -> str:
    """Tells a Parquet file from another that has been given its name."""
    return f"{size}-{xxhash.xxh3_64_hexdigest(footer)}"


def _delete(store: Store, names: Iterable[str]) -> None:
    in_parallel(store.delete, list(names))
