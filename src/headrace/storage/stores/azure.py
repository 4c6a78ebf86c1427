"""Azure Blob Storage."""

import hashlib
import os
import re
from typing import Any

import requests
from azure.core import MatchConditions, exceptions
from azure.core.pipeline.transport import RequestsTransport
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobPrefix, ContainerClient

from headrace.errors import HeadraceError
from headrace.storage.options import Options, switch
from headrace.storage.store import FileInfo
from headrace.storage.stores.buckets import BucketStore, Page
from headrace.storage.stores.retries import Cause, Fault
from headrace.system.threads import REQUESTS_IN_FLIGHT

_LARGEST_REQUEST_BYTES = 5000 << 20

_BY_CODE = {"BlobAlreadyExists": Cause.CHANGED, "Md5Mismatch": Cause.BUSY, "InvalidAuthenticationInfo": Cause.EXPIRED}
_BY_TYPE: list[tuple[Any, Cause]] = [
    (exceptions.ServiceRequestError, Cause.UNREACHABLE),
    (exceptions.AzureError | requests.RequestException | ConnectionError | TimeoutError, Cause.BROKEN),
]


class AzureStore(BucketStore):
    _access_advice = (
        "Check the Azure credentials (`az login` makes some), and that they have the role Storage Blob Data Reader, or "
        'Contributor to write. For a public container, pass storage_options={"anonymous": True}.'
    )

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._anonymous = switch(options, "anonymous")
        self._client_key = (f"Azure's container {self._bucket}", *self._client_key[1:])
        if not self._connection_string() and not self._account_url():
            raise HeadraceError(
                f'{self.url} needs a storage account. Pass storage_options={{"account_name": ...}}, or set '
                "AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING."
            )

    def _connection_string(self) -> str | None:
        names_an_account = self._given(("account_name", "account_url"))
        usual = None if names_an_account else os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
        return self._options.get("connection_string", usual)  # type: ignore[no-any-return]

    def _account_url(self) -> str | None:
        name = self._options.get("account_name", os.environ.get("AZURE_STORAGE_ACCOUNT"))
        return self._options.get("account_url", name and f"https://{name}.blob.core.windows.net")  # type: ignore[no-any-return]

    def _connect(self) -> Any:
        session, stall = requests.Session(), self._retries.stall_seconds
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=4 * REQUESTS_IN_FLIGHT))
        settings: dict[str, Any] = {
            "transport": RequestsTransport(
                session=session, connection_timeout=stall, read_timeout=stall, connection_data_block_size=1 << 20
            ),
            "retry_total": 0,
            "max_single_get_size": _LARGEST_REQUEST_BYTES,
            "max_single_put_size": _LARGEST_REQUEST_BYTES,
        }
        credential = self._options.get("credential")
        try:
            if text := self._connection_string():
                return ContainerClient.from_connection_string(text, self._bucket, credential, **settings)
            address = str(self._account_url())
            if credential is None and not self._anonymous and "sig=" not in address:
                secret = os.environ.get("AZURE_STORAGE_KEY") or os.environ.get("AZURE_STORAGE_SAS_TOKEN")
                credential = secret or DefaultAzureCredential()
            return ContainerClient(address, self._bucket, credential, **settings)
        except (TypeError, ValueError):
            raise Fault(Cause.REFUSED, "the connection string, account or credential is malformed") from None

    def _diagnose(self, error: Exception) -> Fault:
        if isinstance(error, exceptions.ClientAuthenticationError) and error.response is None:
            return self._no_credentials()
        if isinstance(error, exceptions.HttpResponseError) and (error.status_code or 0) >= 300:
            code = getattr(error, "error_code", None) or ""
            code, words = getattr(code, "value", code), str(error.message).partition("\n")[0]
            return Fault.of_status(error.status_code or 0, code, _BY_CODE.get(code), self._without_secrets(words))
        if re.search("SigningError", type(error).__name__):
            return Fault(Cause.REFUSED, "the account's key is malformed")
        cause = next((cause for kinds, cause in _BY_TYPE if isinstance(error, kinds)), Cause.REFUSED)
        return Fault(cause, type(error).__name__)

    def _get(self, client: Any, name: str, start: int, stop: int | None, version: str | None) -> bytes:
        is_whole = not start and stop is None
        span = () if is_whole else (start, None if stop is None else stop - start)
        download = client.download_blob(self._prefix + name, *span, decompress=False)
        if version not in (None, _version(download.properties)):
            raise self.replaced(name)
        data: bytes = download.readall()
        recorded = download.properties.content_settings.content_md5
        if is_whole and recorded and hashlib.md5(data, usedforsecurity=False).digest() != recorded:
            raise Fault(Cause.BROKEN, "a failed checksum")
        return data

    def _head(self, client: Any, name: str) -> FileInfo:
        blob = client.get_blob_client(self._prefix + name).get_blob_properties()
        if _is_folder(blob):
            raise Fault(Cause.MISSING, "it is a folder")
        return FileInfo(name, blob.size, _version(blob))

    def _page(self, client: Any, prefix: str, token: str | None, *, recursive: bool) -> Page:
        listing = (client.list_blobs if recursive else client.walk_blobs)(prefix or None, include=["metadata"])
        pages = listing.by_page(token)
        found = list(next(pages, ()))
        blobs = [each for each in found if not isinstance(each, BlobPrefix) and not _is_folder(each)]
        folders = [each.name for each in found if isinstance(each, BlobPrefix)]
        return Page([FileInfo(b.name, b.size, _version(b)) for b in blobs], folders, pages.continuation_token)

    def _put(self, client: Any, name: str, data: bytes | memoryview, **condition: Any) -> None:
        client.upload_blob(self._prefix + name, bytes(data), validate_content=True, **{"overwrite": True} | condition)

    def _put_if(self, client: Any, name: str, data: bytes, expected: str | None) -> None:
        if expected is None:
            self._put(client, name, data, overwrite=False)
        else:
            self._put(client, name, data, etag=f'"{expected}"', match_condition=MatchConditions.IfNotModified)

    def _remove(self, client: Any, name: str) -> None:
        client.delete_blob(self._prefix + name)


def _version(blob: Any) -> str:
    """A listing gives the ETag bare, and a header in quotes."""
    return str(blob.etag).strip('"')


def _is_folder(blob: Any) -> bool:
    """An account with a hierarchical namespace shows its folders as empty blobs."""
    return bool((blob.metadata or {}).get("hdi_isfolder") == "true")
