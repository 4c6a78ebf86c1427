"""Google Cloud Storage."""

import http.client
import re
from typing import Any

import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth import exceptions as auth_errors
from google.auth.credentials import AnonymousCredentials
from google.cloud.storage import Client

from headrace.compat.google import session_of, turn_off_bucket_tracing
from headrace.storage.options import GCS_CLIENT, Options, switch
from headrace.storage.store import FileInfo
from headrace.storage.stores.remote import BucketStore, Page
from headrace.storage.stores.retries import Cause, Fault
from headrace.system.threads import REQUESTS_IN_FLIGHT

_BY_TYPE: list[tuple[Any, Cause]] = [
    (auth_errors.InvalidOperation, Cause.DENIED),
    (auth_errors.RefreshError, Cause.EXPIRED),
    (auth_errors.TransportError | requests.ConnectionError, Cause.UNREACHABLE),
    (requests.Timeout | requests.exceptions.ChunkedEncodingError | requests.JSONDecodeError, Cause.BROKEN),
    (urllib3.exceptions.HTTPError | http.client.HTTPException | ConnectionError | TimeoutError, Cause.BROKEN),
]


class GcsStore(BucketStore):
    _access_advice = (
        "Check the Google credentials (`gcloud auth application-default login` makes some) and their permissions. "
        'For a public bucket, pass storage_options={"anonymous": True}.'
    )

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._anonymous = switch(options, "anonymous")
        self._once: dict[str, Any] = {"retry": None, "timeout": self._retries.stall_seconds}

    def _connect(self) -> Any:
        # Objects are reached without a project. Left unsaid, the client would insist on finding one.
        arguments = {"project": None} | {key: self._options[key] for key in GCS_CLIENT if key in self._options}
        if self._anonymous:
            arguments["credentials"] = AnonymousCredentials()  # type: ignore[no-untyped-call, unused-ignore]
        client = Client(**arguments)
        turn_off_bucket_tracing(client)
        session = session_of(client)
        if not getattr(session, "is_mtls", False):
            for scheme in ("http://", "https://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=4 * REQUESTS_IN_FLIGHT))
        return client

    def _diagnose(self, error: Exception) -> Fault:
        if isinstance(error, GoogleAPICallError) and error.code:
            status, said = int(error.code), str(getattr(error.response, "text", ""))
            if status in (400, 401) and re.search("expired", said, re.IGNORECASE):
                if credentials := self._options.get("credentials"):
                    credentials.token = None  # A new client would get this same object. Now it refreshes itself.
                return Fault.of_status(status, "ExpiredToken", Cause.EXPIRED)
            if status == 400 and re.search("match calculated", said):
                return Fault.of_status(status, "BadDigest", Cause.BUSY)
            return Fault.of_status(status)
        if isinstance(error, auth_errors.DefaultCredentialsError):
            return self._no_credentials()
        # By name, since it moved between packages in version 3 of the client.
        if type(error).__name__ == "DataCorruption":
            return Fault(Cause.BROKEN, "a failed checksum")
        cause = next((cause for kinds, cause in _BY_TYPE if isinstance(error, kinds)), Cause.REFUSED)
        return Fault(cause, type(error).__name__)

    def _get(self, client: Any, name: str, start: int, stop: int | None, version: str | None) -> bytes:
        whole = not start and stop is None
        data: bytes = self._blob(client, name).download_as_bytes(
            start=None if whole else start,
            end=None if stop is None else stop - 1,
            raw_download=True,
            checksum="crc32c" if whole else None,
            if_generation_match=None if version is None else int(version),
            **self._once,
        )
        return data

    def _head(self, client: Any, name: str) -> FileInfo:
        blob = self._blob(client, name)
        blob.reload(**self._once)
        return FileInfo(name, blob.size, str(blob.generation))

    def _page(self, client: Any, *, token: str | None, recursive: bool) -> Page:
        listing = client.list_blobs(
            self._bucket,
            prefix=self._prefix,
            delimiter=None if recursive else "/",
            page_token=token,
            fields="items(name,size,generation),nextPageToken",
            **self._once,
        )
        files = [FileInfo(blob.name, blob.size, str(blob.generation)) for blob in next(listing.pages)]
        return Page(files, listing.next_page_token)

    def _put(self, client: Any, name: str, data: bytes | memoryview, generation: int | None = None) -> None:
        self._blob(client, name).upload_from_string(
            bytes(data), "application/octet-stream", checksum="crc32c", if_generation_match=generation, **self._once
        )

    def _put_if(self, client: Any, name: str, data: bytes, expected: str | None) -> None:
        self._put(client, name, data, int(expected or 0))

    def _remove(self, client: Any, name: str) -> None:
        self._blob(client, name).delete(**self._once)

    def _blob(self, client: Any, name: str) -> Any:
        return client.bucket(self._bucket).blob(self._prefix + name)
