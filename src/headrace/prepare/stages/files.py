"""The work of `map`: `fn` writes files, and we note which, so that no input's file replaces another's unseen."""

import inspect
import os
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PosixPath
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.prepare.inputs.fingerprint import digest_of_file
from headrace.prepare.inputs.given import describe_input
from headrace.prepare.output.destination import Destination
from headrace.prepare.output.journal import Record
from headrace.prepare.stages.transfers import TransferError, storage_faults
from headrace.prepare.stages.work import TaskOutput, Work
from headrace.storage.stores.local import LocalStore, explained

MAX_UPLOAD_BYTES = 5_000_000_000

# Libraries that are written in C add to these, and that can't be told from writing them anew.
_DATABASES = (".h5", ".hdf5", ".nc", ".db", ".sqlite", ".sqlite3", ".duckdb", ".mdb")
_watching: list["_Touched"] = []


class FileWork(Work):
    def __init__(self, fn: Callable[..., Any]) -> None:
        torch, owner = sys.modules.get("torch"), getattr(fn, "__self__", fn)
        self.fn = fn
        self._module = owner if torch is not None and isinstance(owner, torch.nn.Module) else None
        self._takes_device = _takes_device(getattr(fn, "forward", fn) if self._module is not None else fn)
        self.wants_device = self._takes_device or self._module is not None

    def gpus(self) -> int:
        if not self.wants_device:
            return 0
        import torch

        return torch.cuda.device_count()

    def start(self, local_rank: int) -> None:
        device = "cpu"
        if gpus := self.gpus():
            import torch

            device = f"cuda:{local_rank % gpus}"
            torch.cuda.set_device(device)
        if self._module is not None:
            self._module.to(device)
        if self._takes_device:
            self.fn = partial(self.fn, device=device)

    def add(self, output: TaskOutput, number: int, item: Any) -> None:
        if isinstance(output.store, LocalStore):
            files = self._write_in_place(item, output.store.root)
        else:
            files = self._write_and_upload(item, output)
        if files:
            output.note(output.files, [number, describe_input(item), files])

    def _write_in_place(self, item: Any, folder: Path) -> dict[str, str]:
        _install_audit_hook()
        _watching.append(touched := _Touched())
        try:
            self._call(item, folder)
        finally:
            _watching.pop()
            # Some libraries say nothing of a full disk, or nothing that can be recognised.
            space = os.statvfs(folder)
            if space.f_blocks and not space.f_bavail:
                raise TransferError(f"The disk of {folder} is full. Make room, and run the same call again.")
        inside = os.path.join(os.path.abspath(folder), "")
        paths = (path for path in map(os.path.abspath, touched.written_anew()) if path.startswith(inside))
        return {path.removeprefix(inside): digest_of_file(path).hex() for path in paths if os.path.isfile(path)}

    def _write_and_upload(self, item: Any, output: TaskOutput) -> dict[str, str]:
        with tempfile.TemporaryDirectory(dir=output.scratch().path, ignore_cleanup_errors=True) as name:
            self._call(item, folder := Path(name))
            files = list(LocalStore(folder).list())
            if large := [file.name for file in files if file.size > MAX_UPLOAD_BYTES]:
                raise HeadraceError(f"{large[0]!r} is larger than {MAX_UPLOAD_BYTES:,} bytes. Write it in parts.")
            for file in files:
                with explained("read", folder / file.name):
                    output.uploads.start(file.name, (folder / file.name).read_bytes())
            return {file.name: digest_of_file(f"{name}/{file.name}").hex() for file in files}

    def _call(self, item: Any, folder: Path) -> None:
        result = self.fn(item, _OutputPath(folder))
        if inspect.isgenerator(result):  # Its body would never run.
            for _ in result:
                pass


class CollisionCheck:
    """Stops a job in which two inputs have written different contents under one name."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._table = sqlite3.connect("")  # In a temporary file, so that any number of names fits.
        self._table.execute("CREATE TABLE files (name BLOB PRIMARY KEY, digest, writer)")

    def __call__(self, record: Record) -> None:
        for number, described, files in self._lines_of(record):
            writer = f"{number:,}, {described}"
            for name, digest in files.items():
                key = os.fsencode(name)
                if self._table.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?)", (key, digest, writer)).rowcount:
                    continue
                first = self._table.execute("SELECT digest, writer FROM files WHERE name = ?", [key]).fetchone()
                if first[0] != digest:
                    raise HeadraceError(
                        f"Inputs {first[1]}, and {writer}, both wrote {brief(name)} in {self._destination.store.url}, "
                        "so one's file has replaced the other's. Have fn give each input's files names of their own, "
                        "for example by keeping the input's folder."
                    )

    def _lines_of(self, record: Record) -> Iterator[Any]:
        with storage_faults():
            yield from record.files.values(self._destination)

    def __del__(self) -> None:
        with suppress(sqlite3.Error):
            self._table.close()


class _Touched:
    """The paths that `fn` has used in one call."""

    def __init__(self) -> None:
        self.opened: dict[str, bool] = {}
        """For writing, by Python, which tells whether the file was written anew or added to."""
        self.named: dict[str, tuple[int, int] | None] = {}
        """Made from `output_dir`, and perhaps given to a library such as OpenCV. Each with its state at the time."""

    def written_anew(self) -> list[str]:
        unseen = (path for path in self.named if path not in self.opened and not path.endswith(_DATABASES))
        changed = [path for path in unseen if _state_of(path) != self.named[path]]
        return [*changed, *(path for path, anew in self.opened.items() if anew)]


def _state_of(path: str) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        found = os.stat(path)
        return found.st_mtime_ns, found.st_size
    return None


def _named(path: str) -> str:
    if _watching and path not in _watching[-1].named:
        _watching[-1].named[path] = _state_of(path)
    return path


@cache
def _install_audit_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watching and (event == "os.rename" or (event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY)):
            path, anew = (arguments[0], arguments[2] & os.O_TRUNC) if event == "open" else (arguments[1], True)
            if not isinstance(path, int):
                opened, path = _watching[-1].opened, os.fsdecode(path)
                opened[path] = opened.get(path, False) or bool(anew)

    sys.addaudithook(hook)


class _OutputPath(PosixPath):
    def __str__(self) -> str:
        return _named(super().__str__())

    def __add__(self, text: str) -> str:
        """LitData gives `fn` a str, so its scripts write `output_dir + "/name"`."""
        return _named(super().__str__() + text)


def _takes_device(fn: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(fn)
    except ValueError:  # Some built-in functions have none.
        return False
    # A device that functools.partial has set is the user's choice.
    takes = "device" in signature.parameters and "device" not in getattr(fn, "keywords", ())
    try:
        signature.bind(None, None, **({"device": None} if takes else {}))
    except TypeError as error:
        raise HeadraceError(f"map calls fn(input, output_dir), which this fn can't take: {error}.") from None
    return takes
