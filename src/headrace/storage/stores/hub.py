"""A folder of a dataset repository on the Hugging Face Hub, read-only, as it was at one commit."""

import os
import re
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from headrace.errors import HeadraceError
from headrace.storage.options import Options, switch
from headrace.storage.store import FileInfo
from headrace.storage.stores.http import HttpStore
from headrace.storage.stores.remote import ReadOnlyStore
from headrace.storage.stores.retries import Cause, Fault

T = TypeVar("T")

_ADDRESS = re.compile(
    r"hf://datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[\w.-]+|[^/]+))?(?:/(?P<folder>.*))?",
    re.ASCII,
)
_ACCESS_ADVICE = (
    "Check the repository's name. If it is private or gated, accept its terms on the Hub, and log in with "
    '`hf auth login`, HF_TOKEN or storage_options={"token": ...}.'
)
# The Hub signs a file's address for an hour, and limits how often one may be asked for.
_ADDRESS_SECONDS = 600
# A listing is given as long as a download of this size.
_LISTING_BYTES = 20_000_000


class HubStore(ReadOnlyStore):
    """The Hub's own client finds the token, the commit and the files. Ranges are then read as from any web server."""

    _writing_advice = "Write to a local folder, and upload that with `hf upload`."
    _access_advice = _ACCESS_ADVICE

    def __init__(self, url: str, storage_options: Options) -> None:
        if not (parts := _ADDRESS.fullmatch(url := url.rstrip("/"))):
            raise HeadraceError("A location on the Hub must read hf://datasets/OWNER/NAME[@REVISION][/PATH].")
        super().__init__(url, storage_options)
        hub = _require_client()
        token = storage_options.get("token") or (None if switch(storage_options, "anonymous") else hub.get_token())
        if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
            raise HeadraceError("The Hub's token must be a string with no spaces or line ends. Copy it again.")
        self._token: str | bool = token or False
        self._endpoint = os.environ.get("HF_ENDPOINT", hub.constants.ENDPOINT).rstrip("/")
        self._client_key = (*self._client_key[:2], self._endpoint)
        self._repository, self._folder = parts["repository"], parts["folder"] or ""
        self._revision = unquote(parts["revision"] or "main").replace("~parquet", "refs/convert/parquet")
        self._listed: dict[str, FileInfo] = {}

    @cached_property
    def commit(self) -> str:
        """Looked up on first use. Workers get it with the store, so a push during the run changes nothing."""
        try:
            info = self._ask(lambda api: api.dataset_info(self._repository, expand=["sha"], **self._at(self._revision)))
        except Fault as fault:
            if fault.cause is Cause.MISSING:
                raise HeadraceError(
                    f"Can't open {self.url}: the Hub has no such repository or revision ({fault}). {_ACCESS_ADVICE}"
                ) from None
            raise self._explain("open", "", fault) from None
        return str(info.sha)

    def read(self, name: str, start: int = 0, stop: int | None = None, *, version: str | None = None) -> bytes:
        if version is not None and ((found := self.stat(name)) is None or found.version != version):
            raise self.replaced(name)
        _ = self._downloads  # The commit is looked up outside the request, which may be sent twice.
        return super().read(name, start, stop)

    def stat(self, name: str) -> FileInfo | None:
        _ = self.commit
        if name not in self._listed and (found := super().stat(name)):
            self._listed[name] = found
        return self._listed.get(name)

    def list(self, *, recursive: bool = True) -> Iterator[FileInfo]:
        arguments = {"recursive": recursive, "repo_type": "dataset", **self._at(self.commit)}
        try:
            entries = self._ask(
                lambda api: [*api.list_repo_tree(self._repository, self._folder or None, **arguments)], _LISTING_BYTES
            )
        except Fault as fault:
            if fault.cause is not Cause.MISSING:
                raise self._explain("list", "", fault) from None
            entries = []
        files = [self._file(each) for each in entries if hasattr(each, "blob_id") and each.path != self._folder]
        self._listed.update((file.name, file) for file in files)
        return iter(files)

    def _connect(self) -> Any:
        return _require_client().HfApi(endpoint=self._endpoint)

    def _diagnose(self, error: Exception) -> Fault:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return Fault.of_status(status)
        names = {each.__name__ for each in type(error).__mro__}
        if "OfflineModeIsEnabled" in names:
            return Fault(Cause.REFUSED, "HF_HUB_OFFLINE is set")
        if names & {"ConnectError", "ConnectTimeout", "ConnectionError", "ProxyError"}:
            return Fault(Cause.UNREACHABLE, type(error).__name__)
        return Fault(Cause.BROKEN if names & {"TransportError", "OSError"} else Cause.REFUSED, type(error).__name__)

    def _get(self, client: Any, name: str, start: int, stop: int | None, version: str | None) -> bytes:
        downloads = self._downloads
        if downloads.is_due(name):
            address = f"{downloads.url}/{quote(name)}"
            downloads.remember(name, client.get_hf_file_metadata(url=address, token=self._token).location)
        return downloads.get_once(name, start, stop)

    def _head(self, client: Any, name: str) -> FileInfo:
        path = f"{self._folder}/{name}".lstrip("/")
        for entry in client.get_paths_info(self._repository, [path], repo_type="dataset", **self._at(self.commit)):
            if hasattr(entry, "blob_id"):
                return self._file(entry)
        raise Fault(Cause.MISSING, "no such file")

    @cached_property
    def _downloads(self) -> "_FileServer":
        folder = f"{self._endpoint}/datasets/{self._repository}/resolve/{self.commit}/{quote(self._folder)}"
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        return _FileServer(folder, {**self._options, "headers": headers})

    def _ask(self, question: Callable[[Any], T], size: int = 0) -> T:
        return self._request("open", "", question, size)

    def _at(self, revision: str) -> dict[str, Any]:
        return {"revision": revision, "token": self._token}

    def _file(self, entry: Any) -> FileInfo:
        return FileInfo(entry.path[len(self._folder) :].lstrip("/"), entry.size, entry.blob_id)


class _FileServer(HttpStore):
    """Goes straight to where the Hub last said that a file is. The token is sent to the Hub's own host only."""

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._addresses: dict[str, tuple[str, float]] = {}

    def is_due(self, name: str) -> bool:
        return self._addresses.get(name, ("", 0.0))[1] < time.time()

    def remember(self, name: str, address: str) -> None:
        self._addresses[name] = address, time.time() + _ADDRESS_SECONDS

    def get_once(self, name: str, start: int, stop: int | None) -> bytes:
        try:
            return self._send_once(lambda client: self._get(client, name, start, stop, None))
        except Fault as fault:
            if fault.cause is Cause.DENIED:
                self._addresses.pop(name, None)
            raise

    def _address(self, name: str) -> str:
        return known[0] if (known := self._addresses.get(name)) else super()._address(name)


def _require_client() -> Any:
    try:
        import huggingface_hub
        import huggingface_hub.constants
    except ImportError:
        raise HeadraceError("hf:// locations need the Hub's client: pip install huggingface_hub") from None
    return huggingface_hub
