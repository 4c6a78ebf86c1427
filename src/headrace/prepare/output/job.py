"""A job's life in its output folder: it begins or goes on, and ends in a commit.

Three rules keep a folder whole, whatever is killed and whoever else writes there:

1. A job may only replace the index that it found when it began, by compare-and-swap.
2. No chunk is deleted while the job that wrote it could still commit.
3. So what a job deletes after its swap, it has listed before. Such a file, unless the new index needs it, belongs
   to a job that rule 1 now bars.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import xxhash

from headrace.errors import HeadraceError, brief, log
from headrace.formats.native.index import INDEX_NAME, JOB_NAME, Index, is_chunk_name, parse_index
from headrace.prepare.output import deleting
from headrace.prepare.output.destination import (
    JOURNAL,
    Destination,
    is_litter,
    job_of,
    new_id,
    read_with_version,
    written_by,
)

MODES = (None, "append", "overwrite", "resume", "resume-overwrite")

_VERSION = 2
_ATTEMPTS = 5


@dataclass(frozen=True, kw_only=True)
class Call:
    """What was asked for."""

    kind: str
    """"optimize", "map" or "merge_datasets"."""
    mode: str | None
    digests: Mapping[str, str]
    """Of all that must be the same for a job to go on, by the names that a message gives them."""
    open_files: Sequence[Any] = ()
    """Those that the function or the inputs hold."""

    @property
    def resumes(self) -> bool:
        """Whether finished work is kept even though the call has changed."""
        return self.mode in ("resume", "resume-overwrite")

    @property
    def overwrites(self) -> bool:
        """Only such a call replaces a dataset, whatever an unfinished job was asked to do."""
        return self.mode in ("overwrite", "resume-overwrite")


@dataclass(frozen=True, kw_only=True)
class _JobFile:
    id: str
    kind: str
    mode: str | None
    digests: Mapping[str, str]
    base: str | None
    """A digest of the index that the job may replace."""
    abandoned: Sequence[str] = ()
    """The ids of the jobs whose place this one took. Their files go when it commits."""
    version: int = _VERSION


class OutputJob:
    """Making one only reads. It raises if the call may not write to this folder."""

    _saved: _JobFile
    _saved_version: str | None
    _index: bytes | None
    _index_version: str | None

    def __init__(self, destination: Destination, call: Call) -> None:
        self.destination, self.store, self.call = destination, destination.store, call
        self.committed = False
        """Whether an earlier run got as far as the commit, so that only its tidying up is left."""
        self._makes_index = call.kind != "map"
        self._look()

    @property
    def id(self) -> str:
        return self._saved.id

    @property
    def appends(self) -> bool:
        return self._saved.mode == "append" and self._index is not None and not self.committed

    def begin(self) -> None:
        for _ in range(_ATTEMPTS):
            if self.store.swap(
                JOB_NAME, json.dumps(asdict(self._saved) | {"version": _VERSION}).encode(), self._saved_version
            ):
                return
            self._look()
        raise HeadraceError(f"Other jobs keep starting in {self.store.url}. Run one at a time.")

    def follow(self, job_id: str, *, committed: bool) -> None:
        """Take part in the job that another rank began."""
        self._saved, self.committed = replace(self._saved, id=job_id), committed

    def index(self) -> Index:
        """The one that the job found or, after the commit, its own."""
        assert self._index is not None
        return parse_index(self._index, self.store.url_of(INDEX_NAME))

    def check_unchallenged(self) -> None:
        if not self._makes_index:
            return
        now = self.store.stat(INDEX_NAME)
        if (now and now.version) != self._index_version:
            data, version = read_with_version(self.store, INDEX_NAME)
            if data != self._index:
                raise self.lost()
            self._index_version = version

    def commit(self, index: Index) -> None:
        sizes = {file.name: file.size for file in self.store.list(recursive=False)}
        journal = self.destination.journal_names()
        self.check_unchallenged()
        for chunk in map(index.chunks.__getitem__, range(len(index.chunks))):
            if sizes.get(chunk.name) != chunk.file_bytes:
                raise HeadraceError(
                    f"{self.store.url_of(chunk.name)} is missing or has the wrong size, so nothing was committed. If "
                    "it is from this job, run the same call again. If it is older, restore it from a copy."
                )
        present = [*sizes, *(f"{JOURNAL}/{name}" for name in journal if not self._is_own(name))]
        retired = deleting.to_retire(present, self._readable_index(), index, self._known_jobs(journal))
        data = replace(index, retired=retired, metadata={**index.metadata, "job": self.id}).to_bytes()
        if not self.store.swap(INDEX_NAME, data, self._index_version):
            raise self.lost()
        self._index = data

    def tidy_up(self) -> None:
        """The job's own file goes last: while it is there, the same call comes back here, and appends nothing."""
        if self._makes_index:
            deleting.delete_retired(self.store, self.index())
        names = self.destination.journal_names()
        deleting.delete_from_journal(self.destination, filter(self._is_own, names) if self._makes_index else names)
        deleting.delete_job_file(self.destination, self.id)

    def withdraw(self) -> None:
        """After a failure, remove what no later run can use: all of a job that lost, or has written nothing."""
        with suppress(HeadraceError):
            data = read_with_version(self.store, INDEX_NAME)[0] if self._makes_index else None
            if data is not None and _digest(data) != self._saved.base:
                now = parse_index(data, self.store.url_of(INDEX_NAME))
                if now.metadata.get("job") == self.id:
                    return
                deleting.delete_uncommitted(self.store, self.id, now)
                self.forget_records()
            jobs = self._known_jobs(())
            names = [*self.destination.journal_names(), *(file.name for file in self.store.list(recursive=False))]
            if not any(job_of(name) in jobs for name in names):  # The job file is the record that these are ours.
                deleting.delete_job_file(self.destination, self.id)

    def forget_records(self) -> None:
        names = self.destination.journal_names()
        deleting.delete_from_journal(self.destination, (name for name in names if name.startswith(self.id)))

    def changed(self, what: str, where: str = "") -> HeadraceError:
        """The call can't go on with the saved job as it is. Nothing has been lost."""
        saved, url = self._saved, self.store.url
        give_up = f"delete {self.store.url_of(JOB_NAME)}"
        if self.call.kind == "merge_datasets" or saved.kind != self.call.kind:
            return HeadraceError(
                f"{url} holds another, unfinished job. Run that again to finish it, or choose another folder. "
                f"To give it up, and lose its finished work, {give_up}."
            )
        if saved.mode == "overwrite" and saved.base is not None and not self.call.overwrites:
            return HeadraceError(
                f"{url} holds a dataset, and an unfinished job that was to overwrite it. To keep the dataset and lose "
                f"that job's work, {give_up} and run this call again. To finish that job, which deletes the "
                'dataset\'s samples, run it again as it was, or with mode="resume-overwrite" if it has changed.'
            )
        what += " (or headrace's version)" * (saved.version < _VERSION)
        return HeadraceError(
            f"{url} holds an unfinished job, and the {what} changed since it began.{where} Its finished work is kept: "
            "undo the change to go on. To go on in spite of it, so that the finished inputs, by position, keep their "
            f'old results, pass mode="resume". To start again, and lose that work, '
            + ('pass mode="overwrite"' if self._index is None else give_up)
            + ". If that job is still running, let it end."
        )

    def lost(self) -> HeadraceError:
        return HeadraceError(
            f"Another writer changed the dataset in {self.store.url} while this job ran, so this job committed "
            "nothing. The dataset is whole. Run one job at a time there, and run this one again if it is still needed."
        )

    def _look(self) -> None:
        self._index, self._index_version = (
            read_with_version(self.store, INDEX_NAME) if self._makes_index else (None, None)
        )
        data, self._saved_version = read_with_version(self.store, JOB_NAME)
        call, base, saved = self.call, _digest(self._index), None if data is None else self._parse(data)
        changed = ["kind of job"]
        if saved and saved.kind == call.kind:
            changed = [name for name, digest in call.digests.items() if saved.digests.get(name) != digest]
            if saved.mode != call.mode and saved.base is not None:  # Without a dataset, each mode does the same.
                changed.append("mode")
            same_aim = saved.base is None or call.overwrites == (saved.mode == "overwrite")
            goes_on = not changed or (call.resumes and same_aim)
            index = self._readable_index() if goes_on and saved.base != base else None
            self.committed = index is not None and index.metadata.get("job") == saved.id
            if self.committed or (goes_on and saved.base == base):
                self._saved = replace(saved, digests=call.digests)
                return
        if saved and (saved.base == base or saved.kind != call.kind) and self._has_records(saved.id):
            if call.mode != "overwrite":
                self._saved = saved
                began = f' It began with mode="{saved.mode}".' * ("mode" in changed)
                raise self.changed(" and the ".join(changed), began)
            log.info(f"The {' and the '.join(changed)} changed, so the job in {self.store.url} starts again.")
        mode = "overwrite" if call.overwrites else None if call.resumes else call.mode
        abandoned = [*saved.abandoned, saved.id] if saved else []
        self._saved = _JobFile(
            id=new_id(), kind=call.kind, mode=mode, digests=call.digests, base=base, abandoned=abandoned
        )
        if self._makes_index and not call.overwrites:
            self._check_vacant()

    def _check_vacant(self) -> None:
        has_modes, url = self.call.kind == "optimize", self.store.url
        if self._index is not None:
            if self.call.mode != "append":
                modes = ', or pass mode="append" to add to it or mode="overwrite" to delete and replace its samples'
                raise HeadraceError(f"{url} already holds a dataset. Choose another folder{modes * has_modes}.")
            return
        jobs = self._known_jobs(self.destination.journal_names())
        for file in self.store.list():
            name = file.name
            if written_by(jobs, name) or is_litter(name) or name == JOB_NAME or name.startswith(f"{JOURNAL}/"):
                continue
            if is_chunk_name(name):
                raise HeadraceError(
                    f"{url} holds chunks, such as {brief(name)}, but no {INDEX_NAME}, as a dataset does that is only "
                    "partly copied. Finish the copy, or choose another folder."
                )
            modes = ', or pass mode="overwrite" to write beside them' * has_modes
            raise HeadraceError(
                f"{url} already holds files that are no headrace dataset, such as {brief(name)}. "
                f"Choose an empty folder{modes}."
            )

    def _known_jobs(self, journal_names: Sequence[str]) -> set[str]:
        return {self.id, *self._saved.abandoned, *map(job_of, journal_names)}

    def _parse(self, data: bytes) -> _JobFile | None:
        try:
            values = json.loads(data)
            if values["version"] > _VERSION:
                raise HeadraceError(
                    f"{self.store.url} holds an unfinished job of a newer release of headrace. Upgrade headrace, or "
                    f"delete {self.store.url_of(JOB_NAME)} to start again and lose its finished work."
                )
            return _JobFile(**values)
        except (LookupError, TypeError, ValueError):
            log.warning(f"{self.store.url_of(JOB_NAME)} can't be read, so the job starts from the beginning.")
            return None

    def _readable_index(self) -> Index | None:
        """A damaged dataset can still be overwritten."""
        with suppress(HeadraceError):
            return None if self._index is None else self.index()
        return None

    def _is_own(self, journal_name: str) -> bool:
        return journal_name.startswith(self.id) or ".status" in journal_name

    def _has_records(self, job_id: str) -> bool:
        return any(name.startswith(job_id) and name.endswith(".task") for name in self.destination.journal_names())


def _digest(index: bytes | None) -> str | None:
    return None if index is None else xxhash.xxh3_128_hexdigest(index)
