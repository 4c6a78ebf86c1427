"""A folder on a web server, read-only."""

import http.client
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import urllib3

from headrace.errors import HeadraceError, warn
from headrace.storage.options import Options
from headrace.storage.store import FileInfo
from headrace.storage.stores.remote import ReadOnlyStore, range_header
from headrace.storage.stores.retries import Cause, Fault
from headrace.storage.stores.web import Connections, basic_login, seconds_to_wait, trusting

_MAX_REDIRECTS = 10
_PIECE_BYTES = 1 << 22


class HttpStore(ReadOnlyStore):
    """The address's query, its password and `options["headers"]` go with every request, but to no other host."""

    _writing_advice = "Write to a folder, or to an s3://, gs:// or az:// location."
    _access_advice = 'Check that a signed address has not expired, or send a token: storage_options={"headers": {...}}.'

    def __init__(self, url: str, options: Options) -> None:
        try:
            parts = urlsplit(url)
            valid = bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise HeadraceError("A web address must read https://HOST/FOLDER, with a password percent-encoded.")
        super().__init__(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}", options)
        headers = options.get("headers", {})
        if not isinstance(headers, Mapping) or not all(isinstance(x, str) for pair in headers.items() for x in pair):
            raise HeadraceError("storage_options['headers'] must be a dict of strings.")
        self._headers = basic_login("Authorization", parts) | dict(headers)
        self._query = f"?{parts.query}" if parts.query else ""
        self._warned_of_ranges = False

    def list(self, *, recursive: bool = True) -> Iterator[FileInfo]:
        raise HeadraceError(
            f"Can't list {self.url}: a web server does not list its files. If it should be a dataset, check the "
            "address, because no index was found there."
        )

    def _connect(self) -> Connections:
        return Connections(trusting())

    def _diagnose(self, error: Exception) -> Fault:
        errors, name = urllib3.exceptions, type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return Fault(Cause.REFUSED, "the server's certificate is not trusted (SSL_CERT_FILE names those that are)")
        if isinstance(error, errors.ConnectTimeoutError | errors.ProxyError | errors.SSLError):
            return Fault(Cause.UNREACHABLE, name)
        broken = isinstance(error, errors.HTTPError | http.client.HTTPException | OSError)
        return Fault(Cause.BROKEN if broken and not isinstance(error, ValueError) else Cause.REFUSED, name)

    def _address(self, name: str) -> str:
        return f"{self.url}/{quote(name)}{self._query}"

    def _get(self, client: Any, name: str, start: int, stop: int | None, version: str | None) -> bytes:
        with self._answer(client, name, range_header(start, stop)) as answer:
            first, size = _extent(answer)
            if version not in (None, _version(answer, size)):
                raise self.replaced(name)
            if first > start:
                raise Fault(Cause.REFUSED, "the server answers with another range than was asked for")
            if first < start and not self._warned_of_ranges:
                self._warned_of_ranges = True
                warn(f"{self.url} ignores byte ranges, so reading is slow. Use a server that honours them.")
            for _ in _pieces(answer, start - first):
                pass
            data = b"".join(_pieces(answer, None if stop is None else stop - start))
            if size is not None and start + len(data) < min(size, stop or size):
                raise Fault(Cause.BROKEN, "the answer was cut short")
            return data

    def _head(self, client: Any, name: str) -> FileInfo:
        # Not HEAD: an address that is signed for GET refuses it.
        with self._answer(client, name, range_header(0, 1), also=416) as answer:
            size = 0 if answer.status == 416 else _extent(answer)[1]
            if size is None:
                raise Fault(Cause.REFUSED, "the server does not give the file's size")
            answer.read(1)
            return FileInfo(name, size, _version(answer, size))

    @contextmanager
    def _answer(self, client: Connections, name: str, wanted: str | None, *, also: int = 200) -> Iterator[Any]:
        """The successful answer to a GET, after any redirects, with its body unread."""
        address = self._address(name)
        for _ in range(_MAX_REDIRECTS):
            headers = (self._headers if self._is_own(address) else {}) | ({"Range": wanted} if wanted else {})
            with client.get(address, headers, self._retries.stall_seconds) as answer:
                if answer.status in (200, 206, also):
                    self._found(name, address)
                    yield answer
                    return
                if not (target := answer.get_redirect_location()):
                    fault = Fault.of_status(answer.status)
                    fault.retry_after = seconds_to_wait(answer.headers)
                    raise fault
                address = urljoin(address, target)
                answer.read(_PIECE_BYTES)
        raise Fault(Cause.REFUSED, "too many redirects")

    def _is_own(self, address: str) -> bool:
        return urlsplit(address)[:2] == urlsplit(self.url)[:2]

    def _found(self, name: str, address: str) -> None:
        """The redirects for a file have ended at this address."""


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,18}", text) else None


def _extent(answer: Any) -> tuple[int, int | None]:
    """Where in the file the body starts, and the file's size if the server gives it."""
    if answer.status != 206:
        return 0, _number(answer.headers.get("Content-Length"))
    if not (match := re.fullmatch(r"bytes (\d+)-\d+/(.+)", answer.headers.get("Content-Range", ""))):
        raise Fault(Cause.REFUSED, "the server sends part of the file, and does not say which")
    return int(match[1]), _number(match[2])


def _version(answer: Any, size: int | None) -> str:
    return f"{answer.headers.get('ETag') or answer.headers.get('Last-Modified')}-{size}"


def _pieces(answer: Any, count: int | None) -> Iterator[bytes]:
    """The body's next `count` bytes, or as many as it has."""
    while count != 0 and (piece := answer.read(min(count or _PIECE_BYTES, _PIECE_BYTES))):
        count = None if count is None else count - len(piece)
        yield piece
