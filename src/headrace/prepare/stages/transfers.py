"""Downloads of inputs and uploads of outputs, which go on while `fn` works."""

import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError
from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.inputs.given import members
from headrace.storage.store import Store
from headrace.storage.stores.local import explained
from headrace.system.runtime import runtime
from headrace.system.scratch import Scratch
from headrace.system.threads import start_thread

AHEAD_FILES = 8
AHEAD_BYTES = 256_000_000
_RANGE_BYTES = 32_000_000
_MAX_UPLOADS = 8
_MAX_UPLOAD_BYTES = 64_000_000


class TransferError(HeadraceError):
    """A fault of storage. It is no input's fault, so `on_error="skip"` does not hide it."""


def in_background(action: Callable[..., Any], *arguments: Any) -> "Future[Any]":
    future: Future[Any] = Future()

    def run() -> None:
        try:
            with runtime.busy():
                future.set_result(action(*arguments))
        except BaseException as error:
            future.set_exception(error)

    start_thread(run)
    return future


@contextmanager
def storage_faults() -> Iterator[None]:
    try:
        yield
    except HeadraceError as error:
        raise TransferError(str(error)) from error


def _outcome(transfer: "Future[Any]") -> Any:
    with storage_faults():
        return transfer.result()


class Uploads:
    """Starting an upload waits while too many, or too much, is under way."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._running: deque[tuple[Future[Any], int]] = deque()

    def start(self, name: str, data: bytes | memoryview) -> None:
        size = len(data)
        while self._running and (
            len(self._running) >= _MAX_UPLOADS or size + sum(each for _, each in self._running) > _MAX_UPLOAD_BYTES
        ):
            _outcome(self._running.popleft()[0])
        self._running.append((in_background(self._store.write, name, data), size))

    def finish(self) -> None:
        while self._running:
            _outcome(self._running.popleft()[0])


def remote_files(items: Iterable[Any]) -> list[RemoteFile]:
    return [each for item in items if type(item) is not int for each in members(item) if type(each) is RemoteFile]


class LocalCopies:
    """A worker's copies of remote inputs: those in use, and the next few."""

    def __init__(self, scratch: Callable[[], Scratch]) -> None:
        self._scratch = scratch
        self._waiting: deque[RemoteFile] = deque()
        self._started: deque[_Download] = deque()

    def expect(self, files: list[RemoteFile]) -> None:
        """These will be used next, in this order. Downloads that are already right go on."""
        if [download.file for download in self._started] != files[: len(self._started)]:
            while self._started:
                self._started.popleft().discard()
        self._waiting = deque(files[len(self._started) :])
        self._start_more()

    @contextmanager
    def of(self, item: Any) -> Iterator[Any]:
        """The next input, with paths in place of its remote files."""
        downloads = []
        try:
            for _ in remote_files([item]):
                downloads.append(self._started.popleft())
                _outcome(downloads[-1].done)
                self._start_more()
            paths = iter(download.path for download in downloads)
            values = [next(paths) if type(each) is RemoteFile else each for each in members(item)]
            if type(item) is dict:
                yield dict(zip(item, values, strict=True))
            else:
                yield type(item)(values) if type(item) in (list, tuple) else values[0]
        finally:
            for download in downloads:
                download.discard()

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < AHEAD_FILES:
            if self._started and self._waiting[0].size + sum(each.file.size for each in self._started) > AHEAD_BYTES:
                return
            self._started.append(_Download(self._waiting.popleft(), self._scratch().path))


class _Download:
    def __init__(self, file: RemoteFile, scratch: Path) -> None:
        self.file = file
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        # An object's name may hold anything, and must not lead out of the folder.
        parts = [part for part in file.url.partition("://")[2].split("/") if part not in ("", ".", "..")]
        self.path = self._folder.joinpath(*parts)
        self._wanted = True
        self.done = in_background(self._fetch)

    def discard(self) -> None:
        self._wanted = False
        self.done.add_done_callback(lambda _: shutil.rmtree(self._folder, ignore_errors=True))

    def _fetch(self) -> None:
        with explained("write", self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "wb") as copy:
                for start in range(0, self.file.size, _RANGE_BYTES):
                    if not self._wanted:
                        return
                    copy.write(self.file.read(start, start + _RANGE_BYTES))
