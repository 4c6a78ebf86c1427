"""A job's life in its output folder: it begins or goes on, and ends in a commit.

Three rules keep a folder whole, whatever is killed and whoever else writes there:

1. A job may only replace the index that it found when it began, by compare-and-swap.
2. No chunk is deleted while the job that wrote it could still commit.
3. So what a job deletes after its swap, it has listed before. Such a file, unless the new index needs it, belongs
   to a job that rule 1 now bars.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import xxhash

from headrace.errors import HeadraceError, brief, log
from headrace.formats.native.index import INDEX_NAME, JOB_NAME, Index, is_chunk_name, parse_index
from headrace.prepare.destination import JOURNAL, Destination, is_ours, new_id
from headrace.storage.store import MissingFileError, Store
from headrace.system.threads import in_parallel

_VERSION = 1
_ATTEMPTS = 5
_LITTER = (".DS_Store", ".gitignore", ".gitkeep", "Thumbs.db")


@dataclass(frozen=True, kw_only=True)
class Call:
    """What was asked for."""

    kind: str
    """"optimize", "map" or "merge_datasets"."""
    mode: str | None
    digests: Mapping[str, str]
    """Of all that must be the same for a job to go on, by the names that a message gives them."""


@dataclass(frozen=True, kw_only=True)
class _Saved:
    id: str
    kind: str
    mode: str | None
    digests: Mapping[str, str]
    base: str | None
    """A digest of the index that the job may replace."""
    version: int = _VERSION


class Job:
    """Making one only reads. It raises if the call may not write to this folder."""

    _saved: _Saved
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

    @property
    def overwrites(self) -> bool:
        return self._saved.mode == "overwrite"

    def begin(self) -> None:
        for _ in range(_ATTEMPTS):
            if self.store.swap(JOB_NAME, json.dumps(asdict(self._saved)).encode(), self._saved_version):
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
            data, version = _read(self.store, INDEX_NAME)
            if data != self._index:
                raise self.lost()
            self._index_version = version

    def commit(self, index: Index) -> None:
        sizes = {file.name: file.size for file in self.store.list(recursive=False)}
        others = [f"{JOURNAL}/{name}" for name in self.destination.journal_names() if not self._is_own(name)]
        self.check_unchallenged()
        for name, size in zip(_chunk_names(index), index.chunks.rows["file_bytes"].tolist(), strict=True):
            if sizes.get(name) != size:
                raise HeadraceError(
                    f"{self.store.url_of(name)} is missing or has the wrong size, so nothing was committed. If it is "
                    "from this job, run the same call again. If it is older, restore it from a copy."
                )
        old = self._readable_index()
        listed = {*_chunk_names(old), *old.retired} if old else set()
        ours = {name for name in [*sizes, *others] if is_ours(name) or (name in listed and is_chunk_name(name))}
        retired = sorted(ours - _files_of(index) - {JOB_NAME})
        data = replace(index, retired=retired, metadata={**index.metadata, "job": self.id}).to_bytes()
        if not self.store.swap(INDEX_NAME, data, self._index_version):
            raise self.lost()
        self._index = data

    def tidy_up(self) -> None:
        """The job's own file goes last: while it is there, the same call comes back here, and appends nothing."""
        names = self.destination.journal_names()
        doomed = {f"{JOURNAL}/{name}" for name in names if self._is_own(name) or not self._makes_index}
        if self._makes_index:
            index = self.index()
            doomed |= set(index.retired) - _files_of(index)
            doomed -= {JOB_NAME}
        else:
            doomed |= {file.name for file in self.store.list(recursive=False) if file.name.startswith(f"{JOB_NAME}.")}
        self._delete(name for name in doomed if is_ours(name) or is_chunk_name(name))
        self._remove_own_file()

    def withdraw(self) -> None:
        """After a failure, remove what no later run can use: all of a job that lost, or has finished nothing."""
        with suppress(HeadraceError):
            data = _read(self.store, INDEX_NAME)[0] if self._makes_index else None
            if data is not None and _digest(data) != self._saved.base:
                now = parse_index(data, self.store.url_of(INDEX_NAME))
                if now.metadata.get("job") == self.id:
                    return
                names = [file.name for file in self.store.list(recursive=False)]
                own = {name for name in names if name.startswith(self.id) and is_ours(name)} - _files_of(now)
                self._delete(own)
                self.forget_records()
            if not self._has_records(self.id):
                self._remove_own_file()

    def forget_records(self) -> None:
        self._delete(f"{JOURNAL}/{name}" for name in self.destination.journal_names() if name.startswith(self.id))

    def changed(self, what: str) -> HeadraceError:
        afresh = f"delete {self.store.url_of(JOB_NAME)}"
        if self.call.kind == "merge_datasets":
            return HeadraceError(f"{self.store.url} holds another, unfinished job. To start afresh there, {afresh}.")
        if self._index is None:
            afresh = 'pass mode="overwrite"'
        return HeadraceError(
            f"{self.store.url} holds an unfinished job, and the {what} changed since it began. To keep its finished "
            f'work anyway, by the inputs\' positions, pass mode="resume". '
            f"To start again, {afresh}. If that job is still running, let it end."
        )

    def lost(self) -> HeadraceError:
        return HeadraceError(
            f"Another writer changed the dataset in {self.store.url} while this job ran, so this job committed "
            "nothing. The dataset is whole. Run one job at a time there, and run this one again if it is still needed."
        )

    def _look(self) -> None:
        self._index, self._index_version = _read(self.store, INDEX_NAME) if self._makes_index else (None, None)
        data, self._saved_version = _read(self.store, JOB_NAME)
        call, base, saved = self.call, _digest(self._index), None if data is None else self._parse(data)
        changed = ["kind of job"]
        if saved and saved.kind == call.kind:
            changed = [name for name, digest in call.digests.items() if saved.digests.get(name) != digest]
            if saved.mode != call.mode and saved.base is not None:  # Without a dataset, each mode does the same.
                changed.append("mode")
            goes_on = call.mode == "resume" or not changed
            index = self._readable_index() if goes_on and saved.base != base else None
            self.committed = index is not None and index.metadata.get("job") == saved.id
            if self.committed or (goes_on and saved.base == base):
                self._saved = replace(saved, digests=call.digests)
                return
        if saved and saved.base == base and call.mode != "overwrite" and self._has_records(saved.id):
            raise self.changed(" and the ".join(changed))
        mode = None if call.mode == "resume" else call.mode
        self._saved = _Saved(id=new_id(), kind=call.kind, mode=mode, digests=call.digests, base=base)
        if self._makes_index and mode != "overwrite":
            self._check_vacant()

    def _check_vacant(self) -> None:
        has_modes = self.call.kind == "optimize"
        if self._index is not None:
            if self.call.mode != "append":
                modes = ', or pass mode="append" to add to it or mode="overwrite" to replace it' * has_modes
                raise HeadraceError(f"{self.store.url} already holds a dataset. Choose another folder{modes}.")
            return
        names = (file.name for file in self.store.list())
        if other := next((name for name in names if not is_ours(name) and name not in _LITTER), None):
            modes = ', or pass mode="overwrite" to write beside them' * has_modes
            raise HeadraceError(
                f"{self.store.url} already holds files that are no headrace dataset, such as {brief(other)}. "
                f"Choose an empty folder{modes}."
            )

    def _parse(self, data: bytes) -> _Saved | None:
        try:
            values = json.loads(data)
            if values["version"] > _VERSION:
                raise HeadraceError(
                    f"{self.store.url} holds an unfinished job of a newer release of headrace. Upgrade headrace, or "
                    f"delete {self.store.url_of(JOB_NAME)} to start again."
                )
            return _Saved(**values)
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

    def _delete(self, names: Iterable[str]) -> None:
        in_parallel(self.store.delete, list(names))

    def _remove_own_file(self) -> None:
        self.destination.remove_empty_journal()
        if self.destination.is_under_way(self.id):
            self.store.delete(JOB_NAME)


def _read(store: Store, name: str) -> tuple[bytes | None, str | None]:
    """A file and its version. If it is replaced in between, the version is the older one, and so a swap fails."""
    with suppress(MissingFileError):
        if found := store.stat(name):
            return store.read(name), found.version
    return None, None


def _digest(index: bytes | None) -> str | None:
    return None if index is None else xxhash.xxh3_128_hexdigest(index)


def _chunk_names(index: Index) -> list[str]:
    return [name.decode("latin-1") for name in index.chunks.rows["name"].tolist()]


def _files_of(index: Index) -> set[str]:
    return {INDEX_NAME, *_chunk_names(index), *index.metadata.get("skipped", ())}
