"""What all stores behind a network share. A subclass makes single requests; this makes them dependable."""

import encodings.idna  # noqa: F401  Sockets import it on first use, maybe on a thread while another forks.
import os
import re
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import xxhash

from headrace.errors import HeadraceError
from headrace.storage.options import Options
from headrace.storage.secrets import plain_words
from headrace.storage.store import FileInfo, MissingFileError, Store
from headrace.storage.stores.retries import Cause, Fault, Retries
from headrace.system.meter import meter
from headrace.system.runtime import runtime

T = TypeVar("T")

_CLIENT_VARIABLES = re.compile(r"(AWS|AZURE|GOOGLE|STORAGE|SSL)_.*|.*_PROXY", re.IGNORECASE)
_NAMES_A_PLACE = re.compile("endpoint|account|connection_string|emulator|profile", re.IGNORECASE)


class RemoteStore(Store):
    _access_advice: str
    """What to check when a request is denied."""

    def __init__(self, url: str, options: Options) -> None:
        self.url, self._options, self._retries = url, options, Retries(options)
        variables = sorted(item for item in os.environ.items() if _CLIENT_VARIABLES.fullmatch(item[0]))
        self._client_key = (type(self).__name__, repr(options), repr(variables))
        places = [str(value) for key, value in (*options.items(), *variables) if _NAMES_A_PLACE.search(key)]
        self.account = xxhash.xxh3_64_hexdigest(ascii(places).encode())

    @abstractmethod
    def _connect(self) -> Any:
        """A client that many threads can share, with its own retries turned off."""

    @abstractmethod
    def _diagnose(self, error: Exception) -> Fault:
        """What an exception of the client means."""

    @abstractmethod
    def _get(self, client: Any, name: str, start: int, stop: int | None, version: str | None) -> bytes: ...

    def _head(self, client: Any, name: str) -> FileInfo:
        raise NotImplementedError

    def quickest_answer(self) -> float:
        return self._retries.quickest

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

    def _given(self, *groups: tuple[str, ...]) -> dict[str, Any]:
        """Those of these options that were given."""
        return {key: self._options[key] for group in groups for key in group if key in self._options}

    def _without_secrets(self, words: str) -> str:
        return plain_words(words, self._options)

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


def range_header(start: int, stop: int | None) -> str | None:
    """None for a whole file: only then do services send a checksum."""
    if stop is None:
        return f"bytes={start}-" if start else None
    return f"bytes={start}-{stop - 1}"
