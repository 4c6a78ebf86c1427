"""Folders on network file systems. They are read like buckets: in large ranges, ahead, through the cache."""

import errno
import os
import re
from functools import partial
from pathlib import Path

from headrace.storage.options import Options
from headrace.storage.stores.local import LocalStore, explained
from headrace.storage.stores.retries import Cause, Fault, Retries
from headrace.system.meter import meter

_MOUNT_TABLE = Path("/proc/self/mounts")
_NETWORK_TYPES = re.compile(r"nfs4?|lustre|cifs|smb3|ceph|gpfs|beegfs|panfs|wekafs|afs|gcsfuse|fuse(\..*)?")
_LOCAL_FUSE_TYPES = re.compile(r"fuse\.(.*overlay.*|squashfuse.*|mergerfs|bindfs|gocryptfs|encfs|fuse2fs)")
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNABORTED, errno.EHOSTDOWN)


def is_slow_mount(folder: Path) -> bool:
    path = Path(os.path.realpath(folder))
    # Vertex AI mounts buckets here, under a type that depends on its sandbox.
    if path.is_relative_to("/gcs"):
        return True
    try:
        rows = [line.split(" ") for line in os.fsdecode(_MOUNT_TABLE.read_bytes()).split("\n") if line]
    except OSError:
        return False
    # A later mount on the same folder hides an earlier one.
    kinds = {re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), row[1]): row[2] for row in rows}
    kind = next((kinds[str(each)] for each in (path, *path.parents) if str(each) in kinds), "")
    return bool(_NETWORK_TYPES.fullmatch(kind)) and not _LOCAL_FUSE_TYPES.fullmatch(kind)


class SlowMountStore(LocalStore):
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
