"""What all stores behind a network share. A subclass makes single requests; this makes them dependable."""

import encodings.idna  # noqa: F401  Sockets import it on first use, maybe on a thread while another forks.
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from headrace.errors import HeadraceError
from headrace.storage.options import Options
from headrace.storage.store import FileInfo, MissingFileError, Store
from headrace.storage.stores.retries import Cause, Fault, Retries
from headrace.system.meter import meter
from headrace.system.runtime import runtime

T = TypeVar("T")

_CLIENT_VARIABLES = re.compile(r"(AWS|GOOGLE|STORAGE|SSL)_.*|.*_PROXY", re.IGNORECASE)


class Page(NamedTuple):
    files: list[FileInfo]
    next_token: str | None


class RemoteStore(Store):
    _access_advice: str
    """What to check when a request is denied."""

    def __init__(self, url: str, options: Options) -> None:
        self.url, self._options, self._retries = url, options, Retries(options)
        variables = sorted(item for item in os.environ.items() if _CLIENT_VARIABLES.fullmatch(item[0]))
        self._client_key = (type(self).__name__, repr(options), repr(variables))

    @abstractmethod
    def _connect(self) -> Any:
        """A client that many threads can share, with its own retries turned off."""

    @abstractmethod
    def _diagnose(self, error: Exception) -> Fault:
        """What an exception of the client means."""

    @abstractmethod
    def _get(self, client: Any, name: str, start: int, stop: int | None, version: str | None) -> bytes: ...

    @abstractmethod
    def _head(self, client: Any, name: str) -> FileInfo: ...

    def read(self, name: str, start: int = 0, stop: int | None = None, *, version: str | None = None) -> bytes:
        if stop is not None and stop <= start:
            return self.read(name, start, start + 1, version=version)[:0]
        try:
            size = None if stop is None else stop - start
            data = self._request("read", name, lambda client: self._get(client, name, start, stop, version), size)
        except Fault as fault:
            if fault.cause is Cause.PAST_END:
                if version is None or ((found := self.stat(name)) and found.version == version):
                    return b""
                raise self.replaced(name) from None
            raise self._explain("read", name, fault) from None
        meter.count({"downloaded_bytes": len(data)})
        return data

    def stat(self, name: str) -> FileInfo | None:
        try:
            return self._request("read", name, lambda client: self._head(client, name), 0)
        except Fault as fault:
            if fault.cause is Cause.MISSING:
                return None
            raise self._explain("read", name, fault) from None

    def _request(self, action: str, name: str, send: Callable[[Any], T], size: int | None = None) -> T:
        """Send until it works or can't. With a `size`, the request changes nothing and may be sent twice at once."""
        once = partial(self._send_once, send)
        attempt = once if size is None else partial(self._retries.hedged, once, size)
        persist = partial(self._retries.persist, f"{action} {self.url_of(name)}", attempt)
        try:
            return persist()
        except Fault as fault:
            if fault.cause is not Cause.DENIED:
                raise
        # Some services deny expired credentials as they do wrong ones. This try has looked for new ones.
        return persist()

    def _send_once(self, send: Callable[[Any], T]) -> T:
        client = None
        try:
            client = runtime.client(self._client_key, self._connect)
            return send(client)
        except (HeadraceError, MemoryError, Warning):
            raise
        except Exception as error:
            fault = error if isinstance(error, Fault) else self._diagnose(error)
        if fault.cause in (Cause.EXPIRED, Cause.DENIED):
            runtime.discard_client(self._client_key, client)
        # Raised out here, so that the client's exception is not chained to it.
        fault.__context__ = None
        raise fault.with_traceback(None)

    def _no_credentials(self) -> Fault:
        """Where there were some before, their source is down: metadata servers throttle a node's many workers."""
        return Fault(Cause.EXPIRED if self._retries.has_answered else Cause.DENIED, "no credentials were found")

    def _explain(self, action: str, name: str, fault: Fault) -> HeadraceError:
        url = self.url_of(name)
        if action == "read" and fault.cause is Cause.MISSING:
            return MissingFileError(f"{url} does not exist ({fault}).")
        if action == "read" and fault.cause is Cause.CHANGED:
            return self.replaced(name)
        if fault.cause is Cause.DENIED:
            return HeadraceError(f"Can't {action} {url}: access is denied ({fault}). {self._access_advice}")
        if fault.cause is Cause.MISSING:
            return HeadraceError(
                f"Can't {action} {url}: there is no such bucket ({fault}). Check its name, or make it."
            )
        return HeadraceError(f"Can't {action} {url}: {fault}. Check the address and storage_options.")


class ReadOnlyStore(RemoteStore):
    _writing_advice: str

    def write(self, name: str, data: bytes | memoryview) -> None:
        raise self._read_only()

    def swap(self, name: str, data: bytes, expected: str | None) -> bool:
        raise self._read_only()

    def delete(self, name: str) -> None:
        raise self._read_only()

    def _read_only(self) -> HeadraceError:
        return HeadraceError(f"{self.url} is read-only. {self._writing_advice}")


class BucketStore(RemoteStore):
    """A prefix in a bucket, which can be listed and written too."""

    def __init__(self, url: str, options: Options) -> None:
        scheme, _, path = url.partition("://")
        self._bucket, _, folder = path.partition("/")
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,254}", self._bucket, re.ASCII):
            raise HeadraceError(
                f"A location must read {scheme}://BUCKET/FOLDER, and a bucket's name has only letters, digits, dots, "
                "hyphens and underscores. Credentials and endpoints go in storage_options."
            )
        if re.search(r"\?.*(signature|credential|token)=", folder, re.IGNORECASE):
            raise HeadraceError(f"A {scheme}:// location can't be signed. Give credentials in storage_options.")
        folder = folder.strip("/")
        self._prefix = f"{folder}/" if folder else ""
        super().__init__(f"{scheme}://{self._bucket}/{folder}".rstrip("/"), options)

    @abstractmethod
    def _page(self, client: Any, *, token: str | None, recursive: bool) -> Page:
        """Part of the listing, with names from the bucket's root."""

    @abstractmethod
    def _put(self, client: Any, name: str, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def _put_if(self, client: Any, name: str, data: bytes, expected: str | None) -> None: ...

    @abstractmethod
    def _remove(self, client: Any, name: str) -> None: ...

    def list(self, *, recursive: bool = True) -> Iterator[FileInfo]:
        token = None
        while True:
            try:
                files, token = self._request("list", "", partial(self._page, token=token, recursive=recursive))
            except Fault as fault:
                raise self._explain("list", "", fault) from None
            for file in files:
                # Consoles and FUSE drivers make empty objects that stand for folders.
                if not file.name.endswith("/"):
                    yield FileInfo(file.name[len(self._prefix) :], file.size, file.version)
            if not token:
                return

    def write(self, name: str, data: bytes | memoryview) -> None:
        try:
            self._request("write", name, lambda client: self._put(client, name, data))
        except Fault as fault:
            raise self._explain("write", name, fault) from None

    def swap(self, name: str, data: bytes, expected: str | None) -> bool:
        # Some services ignore the condition. This comparison is then the only guard.
        if ((current := self.stat(name)) and current.version) != expected:
            return False
        may_have_landed = False

        def put(_: Any) -> None:
            nonlocal may_have_landed
            try:
                self._send_once(lambda client: self._put_if(client, name, data, expected))
            except Fault as fault:
                may_have_landed |= fault.cause in (Cause.BROKEN, Cause.UNREACHABLE)
                raise

        try:
            self._request("write", name, put)
        except Fault as fault:
            if fault.cause is not Cause.CHANGED and (fault.cause is not Cause.MISSING or expected is None):
                raise self._explain("write", name, fault) from None
            if not may_have_landed:
                return False
            # An answer was lost, so the write that this one lost to may be its own.
            if self.read(name) != data:
                raise HeadraceError(
                    f"Can't tell whether {self.url_of(name)} was written: the answer was lost, and another writer has "
                    "changed the file since. Let that writer finish, then run this again."
                ) from None
        return True

    def delete(self, name: str) -> None:
        try:
            self._request("delete", name, lambda client: self._remove(client, name))
        except Fault as fault:
            if fault.cause is not Cause.MISSING:
                raise self._explain("delete", name, fault) from None


def range_header(start: int, stop: int | None) -> str | None:
    """None for a whole file: only then do services send a checksum."""
    if stop is None:
        return f"bytes={start}-" if start else None
    return f"bytes={start}-{stop - 1}"
