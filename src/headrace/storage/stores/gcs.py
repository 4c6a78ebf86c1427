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
from headrace.errors import HeadraceError
from headrace.storage.options import GCS_CLIENT, GCS_OBJECT, Options, switch
from headrace.storage.store import FileInfo
from headrace.storage.stores.buckets import BucketStore, Page
from headrace.storage.stores.retries import Cause, Fault
from headrace.system.threads import REQUESTS_IN_FLIGHT

_BY_TYPE: list[tuple[Any, Cause]] = [
    (auth_errors.InvalidOperation, Cause.DENIED),
    (auth_errors.RefreshError, Cause.EXPIRED),
    (auth_errors.TransportError | requests.ConnectionError, Cause.UNREACHABLE),
    (requests.Timeout | requests.exceptions.ChunkedEncodingError | requests.JSONDecodeError, Cause.BROKEN),
    (urllib3.exceptions.HTTPError | http.client.HTTPException | ConnectionError | TimeoutError, Cause.BROKEN),
]

_PACKED = re.compile(r"\.t?gz$")
_UNPACKED_AS_IT_IS_READ = re.compile(r"(?<!\bindex)\.(t?gz|tar|json|jsonl|ndjson|csv|tsv|txt)$")


class GcsStore(BucketStore):
    _access_advice = (
        "Check the Google credentials (`gcloud auth application-default login` makes some) and their permissions. "
        'For a public bucket, pass storage_options={"anonymous": True}, and if the requester pays, '
        '{"user_project": ...}.'
    )

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._anonymous = switch(options, "anonymous")
        self._once: dict[str, Any] = {"retry": None, "timeout": self._retries.stall_seconds}

    def _connect(self) -> Any:
        # Objects are reached without a project. Left unsaid, the client would insist on finding one.
        arguments = {"project": None} | self._given(GCS_CLIENT)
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
            # With 410, an upload in parts must begin again.
            cause, words = Cause.BROKEN if status == 410 else None, re.search(r'"message": *"(.*?)"|^([^<{]*)$', said)
            return Fault.of_status(status, "", cause, self._without_secrets(words[1] or words[2]) if words else "")
        if isinstance(error, auth_errors.DefaultCredentialsError):
            return self._no_credentials()
        # By name, since it moved between packages in version 3 of the client.
        if type(error).__name__ == "DataCorruption":
            return Fault(Cause.BROKEN, "a failed checksum")
        cause = next((cause for kinds, cause in _BY_TYPE if isinstance(error, kinds)), Cause.REFUSED)
        return Fault(cause, type(error).__name__)

    def _get(self, client: Any, name: str, start: int, stop: int | None, version: str | None) -> bytes:
        blob, whole = self._blob(client, name), not start and stop is None
        data: bytes = blob.download_as_bytes(
            start=None if whole else start,
            end=None if stop is None else stop - 1,
            raw_download=True,
            checksum="crc32c" if whole else None,
            if_generation_match=None if version is None else int(version),
            **self._once,
        )
        if blob.content_encoding == "gzip" and not (_PACKED if whole else _UNPACKED_AS_IT_IS_READ).search(name):
            raise HeadraceError(
                f"{self.url_of(name)} is stored with Content-Encoding: gzip, so parts of it can't be read. Upload it "
                "again without gzip, that is without -Z or --gzip-local."
            )
        return data

    def _head(self, client: Any, name: str) -> FileInfo:
        blob = self._blob(client, name)
        blob.reload(**self._once)
        return FileInfo(name, blob.size, str(blob.generation))

    def _page(self, client: Any, prefix: str, token: str | None, *, recursive: bool) -> Page:
        listing = client.list_blobs(
            self._bucket_of(client),
            prefix=prefix,
            delimiter=None if recursive else "/",
            page_token=token,
            fields="items(name,size,generation),prefixes,nextPageToken",
            **self._once,
        )
        files = [FileInfo(blob.name, blob.size, str(blob.generation)) for blob in next(listing.pages)]
        return Page(files, sorted(listing.prefixes), listing.next_page_token)

    def _put(self, client: Any, name: str, data: bytes | memoryview, generation: int | None = None) -> None:
        self._blob(client, name).upload_from_string(
            bytes(data), "application/octet-stream", checksum="crc32c", if_generation_match=generation, **self._once
        )

    def _put_if(self, client: Any, name: str, data: bytes, expected: str | None) -> None:
        self._put(client, name, data, int(expected or 0))

    def _remove(self, client: Any, name: str) -> None:
        self._blob(client, name).delete(**self._once)

    def _blob(self, client: Any, name: str) -> Any:
        return self._bucket_of(client).blob(self._prefix + name, **self._given(GCS_OBJECT))

    def _bucket_of(self, client: Any) -> Any:
        return client.bucket(self._bucket, self._options.get("user_project"))
