"""A folder on a mounted file system."""

import errno
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from headrace.errors import HeadraceError
from headrace.storage.store import FileInfo, MissingFileError, Store
from headrace.storage.stores.direct import write_directly

_LOCK_TIMEOUT_SECONDS = 60
_ATTEMPTS_TO_CREATE = 100


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def fast_path(self, name: str) -> Path | None:
        return self.root / name

    def read(self, name: str, start: int = 0, stop: int | None = None, *, version: str | None = None) -> bytes:
        with explained("read", self.root / name):
            return self._read(name, start, stop, version)

    def stat(self, name: str) -> FileInfo | None:
        try:
            found = os.stat(os.path.join(self.url, name))  # A `Path` would take longer than the call.
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            with explained("read", self.root / name):
                raise
        if not stat.S_ISREG(found.st_mode):
            return None
        return FileInfo(name, found.st_size, self._version(found))

    def list(self, *, recursive: bool = True) -> Iterator[FileInfo]:
        for folder, _, names in os.walk(self.root):
            for name in names:
                if info := self.stat(Path(folder, name).relative_to(self.root).as_posix()):
                    yield info
            if not recursive:
                return

    def write(self, name: str, data: bytes | memoryview) -> None:
        with self._staged(name, data) as staged:
            os.replace(staged, self.root / name)

    def swap(self, name: str, data: bytes, expected: str | None) -> bool:
        with self._staged(name, data) as staged, _locked(staged.parent) as folder:
            current = self.stat(name)
            if (current.version if current else None) != expected:
                return False
            # Files written before this one must survive a power cut if this one does.
            _sync_folder(folder)
            os.replace(staged, self.root / name)
            _sync_folder(folder)
            return True

    def delete(self, name: str) -> None:
        with explained("delete", self.root / name):
            (self.root / name).unlink(missing_ok=True)

    def _read(self, name: str, start: int, stop: int | None, version: str | None) -> bytes:
        with open(self.root / name, "rb") as file:
            # Python allocates all that is asked for, and a damaged index may ask for terabytes.
            size = os.fstat(file.fileno()).st_size
            file.seek(min(start, size))
            data = file.read(-1 if stop is None else max(min(stop, size) - start, 0))
            if version not in (None, self._version(os.fstat(file.fileno()))):
                raise self.replaced(name)
            return data

    def _version(self, found: os.stat_result) -> str:
        return f"{found.st_ino}-{found.st_mtime_ns}-{found.st_size}"

    @contextmanager
    def _staged(self, name: str, data: bytes | memoryview) -> Iterator[Path]:
        """`data` on disk, under a name that starts with `name` and ends in `.tmp`."""
        staged = self.root / f"{name}.{secrets.token_hex(8)}.tmp"
        content = memoryview(data).cast("B")
        with explained("write", self.root / name):
            try:
                with _created(staged) as file:
                    # Network file systems do their own caching, and may be slow without it.
                    written = write_directly(file.fileno(), content) if self.fast_path(name) else 0
                    file.write(content[written:])
                    file.flush()
                    os.fsync(file.fileno())
                yield staged
            finally:
                with suppress(FileNotFoundError, NotADirectoryError):
                    staged.unlink()


@contextmanager
def explained(action: str, path: Path, advice: str = "") -> Iterator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except OSError as error:
        if action == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
            raise MissingFileError(f"{path} does not exist.") from None
        raise HeadraceError(
            f"Can't {action} {path}: {error.strerror or error}. Check the path, its permissions and the free space."
            + advice * (error.errno == errno.EPERM)
        ) from error


def _created(path: Path) -> BinaryIO:
    """With its folder. Each rank of a job removes the journal's empty folder, while another may begin the next job."""
    for _ in range(_ATTEMPTS_TO_CREATE):
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return open(path, "xb")
    path.parent.mkdir(parents=True, exist_ok=True)
    return open(path, "xb")


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    """Lock the folder itself: that needs no lock file, and the kernel lets go when a process is killed."""
    descriptor = os.open(folder, os.O_RDONLY)
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise HeadraceError(
                        f"Another writer has held the lock on {folder} for {_LOCK_TIMEOUT_SECONDS} s. "
                        "Stop that process and try again."
                    ) from None
                time.sleep(0.01)
                continue
            except OSError:
                pass  # Some network file systems have no locks. The comparison that follows is then the only guard.
            break
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_folder(descriptor: int) -> None:
    with suppress(OSError):  # Not every file system can sync a folder.
        os.fsync(descriptor)
