"""Folders on network file systems, which other machines change too."""

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.storage.options import Options
from headrace.storage.store import MissingFileError
from headrace.storage.stores.local import LocalStore, explained
from headrace.storage.stores.retries import Cause, Fault, Retries
from headrace.system.meter import meter

_MOUNT_TABLE = Path("/proc/self/mountinfo")
_NETWORK_TYPES = re.compile(
    r"nfs4?|lustre|cifs|smb3|ceph|gpfs|beegfs|panfs|wekafs|afs|dvs|virtiofs|9p|gcsfuse|fuse(\..*)?"
)
_LOCAL_FUSE_TYPES = re.compile(r"fuse\.(.*overlay.*|squashfuse.*|mergerfs|bindfs|gocryptfs|encfs|fuse2fs)")
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNABORTED, errno.EHOSTDOWN)
_NOT_IMPLEMENTED = (errno.ENOSYS, errno.EOPNOTSUPP)
_ABANDONED_AFTER_SECONDS = 60
_MOUNTPOINT_ADVICE = " mountpoint-s3 must be started with --allow-overwrite and --allow-delete."


def is_slow_mount(folder: Path) -> bool:
    path = Path(os.path.realpath(folder))
    # Vertex AI mounts buckets here, under a type that depends on its sandbox.
    if path.is_relative_to("/gcs"):
        return True
    kind = _mount_of(path)[0]
    return bool(_NETWORK_TYPES.fullmatch(kind)) and not _LOCAL_FUSE_TYPES.fullmatch(kind)


def is_ephemeral_in_a_pod(folder: Path) -> bool:
    """Whether it is on a container's own disk or an emptyDir, which Kubernetes counts as `ephemeral-storage`."""
    kind, source = _mount_of(Path(os.path.realpath(folder)))
    return "KUBERNETES_SERVICE_HOST" in os.environ and (kind == "overlay" or "kubernetes.io~empty-dir" in source)


def _mount_of(path: Path) -> tuple[str, str]:
    """The type of its file system, and which folder of that is mounted."""
    try:
        rows = [line.split(" ") for line in os.fsdecode(_MOUNT_TABLE.read_bytes()).split("\n") if line]
    except OSError:
        return "", ""
    # A later mount on the same folder hides an earlier one.
    mounts = {re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), row[4]): row for row in rows}
    row = next((mounts[str(each)] for each in (path, *path.parents) if str(each) in mounts), None)
    return (row[row.index("-") + 1], row[3]) if row else ("", "")


class MountStore(LocalStore):
    """A lock on a folder holds only on one node, what the node knows of files may be old, and some can't rename."""

    _can_rename = True

    def read_latest(self, name: str) -> bytes:
        # Listing goes to the server, and renews what GCSFuse and mountpoint-s3 have cached.
        with explained("read", (self.root / name).parent):
            if Path(name).name not in os.listdir((self.root / name).parent):
                raise MissingFileError(f"{self.root / name} does not exist.")
        return self.read(name)

    def write(self, name: str, data: bytes | memoryview) -> None:
        if self._can_rename:
            try:
                super().write(name, data)
                return
            except HeadraceError as error:
                if not self._lacks_rename(error):
                    raise
        # Such a file system uploads a file whole, so nobody sees a part of it.
        with explained("write", self.root / name, _MOUNTPOINT_ADVICE):
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            with open(self.root / name, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())

    def swap(self, name: str, data: bytes, expected: str | None) -> bool:
        with self._lock_file(name):
            try:
                self.read_latest(name)
                current = self.stat(name)
            except MissingFileError:
                current = None
            if (current and current.version) != expected:
                return False
            self.write(name, data)
            return True

    def excludes_rivals(self, name: str, data: bytes) -> bool:
        return self._can_rename

    def _lacks_rename(self, error: HeadraceError) -> bool:
        """Also if the staged file then could not be deleted."""
        errors = (error.__cause__, error.__cause__ and error.__cause__.__context__)
        self._can_rename = not any(getattr(each, "errno", None) in _NOT_IMPLEMENTED for each in errors)
        return not self._can_rename

    @contextmanager
    def _lock_file(self, name: str) -> Iterator[None]:
        """Creating a file is exclusive among nodes. A killed writer leaves it, under a name that jobs clear away."""
        path, holder, since = self.root / f"{name}.{'0' * 16}.tmp", None, time.monotonic()
        with explained("write", self.root / name, _MOUNTPOINT_ADVICE):
            while True:
                with suppress(FileExistsError, FileNotFoundError):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.touch(exist_ok=False)
                    break
                with suppress(FileNotFoundError):
                    if holder != (holder := path.stat().st_mtime_ns):
                        since = time.monotonic()
                    elif time.monotonic() - since > _ABANDONED_AFTER_SECONDS:
                        path.unlink()
                time.sleep(0.02)
            try:
                yield
            finally:
                path.unlink(missing_ok=True)


class SlowMountStore(MountStore):
    """It is read like a bucket: in large ranges, ahead, through the cache."""

    def __init__(self, root: Path, options: Options) -> None:
        super().__init__(root)
        self._retries = Retries(options)

    def fast_path(self, name: str) -> Path | None:
        return None

    def read(self, name: str, start: int = 0, stop: int | None = None, *, version: str | None = None) -> bytes:
        def once() -> bytes:
            with explained("read", self.root / name):
                try:
                    return self._read(name, start, stop, version)
                except OSError as error:
                    if error.errno in _PASSING_ERRORS:
                        raise Fault(Cause.BROKEN, os.strerror(error.errno)) from None
                    raise

        attempt = once if stop is None else partial(self._retries.hedged, once, max(stop - start, 0))
        data = self._retries.persist(f"read {self.root / name}", attempt)
        meter.count({"downloaded_bytes": len(data)})
        return data

    def _version(self, found: os.stat_result) -> str:
        # FUSE drivers number a file anew whenever the kernel has forgotten it, so its inode says nothing.
        return f"{found.st_mtime_ns}-{found.st_size}"
