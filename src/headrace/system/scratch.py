"""Temporary folders that leave nothing behind, even after a kill."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from headrace.errors import HeadraceError

_PREFIX = "headrace-scratch-"


class Scratch:
    """A folder that is locked while its process lives. Making one sweeps away those that have lost their lock."""

    def __init__(self, parent: str | None = None) -> None:
        sweep(parent)
        try:
            while True:
                self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
                with suppress(FileNotFoundError):
                    self._descriptor = os.open(self.path, os.O_RDONLY)
                    with suppress(OSError):  # Where nothing can be locked, nothing is swept.
                        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
                    if self.path.exists():  # Another process may have swept it just before the lock.
                        return
                    os.close(self._descriptor)
        except OSError as error:
            raise HeadraceError(
                f"Can't write in {parent or tempfile.gettempdir()}: {error.strerror}. Check the path, its permissions "
                "and the free space."
            ) from error

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._descriptor)


def sweep(parent: str | None = None) -> None:
    for folder in Path(parent or tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
            finally:
                os.close(descriptor)
