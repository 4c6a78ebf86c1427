"""A folder of a dataset repository on the Hugging Face Hub, read-only, as it was at one commit."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from headrace.errors import HeadraceError
from headrace.storage.options import Options, switch
from headrace.storage.store import FileInfo
from headrace.storage.stores.http import HttpStore
from headrace.storage.stores.remote import ReadOnlyStore
from headrace.storage.stores.retries import Cause, Fault
from headrace.storage.stores.web import seconds_to_wait
from headrace.system.runtime import runtime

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
_LARGEST_PLAIN_BYTES, _MOST_HELD_FILES = 10 << 20, 16
_LOCKS = 64
_ALL_FOLDERS = "/"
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
        self._listed_folders: set[str] = set()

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
        """The Hub allows few calls, so one listing answers for a whole folder."""
        folder = name.rpartition("/")[0]
        with runtime.lock(f"listing {self.url}"):
            if name not in self._listed and self._listed_folders.isdisjoint([folder, _ALL_FOLDERS]):
                self._list(folder, recursive=False)
        return self._listed.get(name)

    def list(self, *, recursive: bool = True) -> Iterator[FileInfo]:
        return iter(self._list("", recursive=recursive))

    def _list(self, folder: str, *, recursive: bool) -> Sequence[FileInfo]:
        path, at = f"{self._folder}/{folder}".strip("/"), self._at(self.commit)
        arguments = {"path_in_repo": path or None, "recursive": recursive, "repo_type": "dataset", **at}
        try:
            entries = self._ask(lambda api: [*api.list_repo_tree(self._repository, **arguments)], _LISTING_BYTES)
        except Fault as fault:
            if fault.cause is not Cause.MISSING:
                raise self._explain("list", "", fault) from None
            entries = []
        files = [self._file(each) for each in entries if hasattr(each, "blob_id") and each.path != path]
        self._listed.update((file.name, file) for file in files)
        self._listed_folders.add(_ALL_FOLDERS if recursive else folder)
        return files

    def _connect(self) -> Any:
        return _require_client().HfApi(endpoint=self._endpoint)

    def _diagnose(self, error: Exception) -> Fault:
        if (answer := getattr(error, "response", None)) is not None:
            words = self._without_secrets(answer.headers.get("X-Error-Message", ""))
            fault = Fault.of_status(answer.status_code, answer.headers.get("X-Error-Code", ""), None, words)
            fault.retry_after = seconds_to_wait(answer.headers)
            return fault
        names = {each.__name__ for each in type(error).__mro__}
        if "OfflineModeIsEnabled" in names:
            return Fault(Cause.REFUSED, "HF_HUB_OFFLINE is set")
        if names & {"ConnectError", "ConnectTimeout", "ConnectionError", "ProxyError"}:
            return Fault(Cause.UNREACHABLE, type(error).__name__)
        return Fault(Cause.BROKEN if names & {"TransportError", "OSError"} else Cause.REFUSED, type(error).__name__)

    def _get(self, client: Any, name: str, start: int, stop: int | None, version: str | None) -> bytes:
        return self._downloads.get_once(name, start, stop, self._listed.get(name))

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
    """Asks the Hub's own host for a file once, since that counts requests. It sends the token to no other."""

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._addresses: dict[str, str] = {}
        """Where the Hub has sent us for each file. It signs these for an hour."""

    def get_once(self, name: str, start: int, stop: int | None, info: FileInfo | None) -> bytes:
        def get(start: int, stop: int | None) -> bytes:
            return self._send_once(lambda client: self._get(client, name, start, stop, None))

        with runtime.lock(f"address {self.url} {hash(name) % _LOCKS}"):
            if name not in self._addresses and (info is None or info.size):
                self._send_once(lambda client: self._head(client, name))
            # Files that are not in large file storage come from the Hub's own host.
            if info and info.size <= _LARGEST_PLAIN_BYTES and self._is_own(self._address(name)):
                return _held(self.url_of(name), lambda: get(0, None))[start:stop]
        try:
            return get(start, stop)
        except Fault as fault:
            if fault.cause is Cause.DENIED:
                self._addresses.pop(name, None)
            raise

    def _address(self, name: str) -> str:
        return self._addresses.get(name) or super()._address(name)

    def _found(self, name: str, address: str) -> None:
        self._addresses[name] = address


_contents: dict[str, bytes] = {}


def _held(url: str, download: Callable[[], bytes]) -> bytes:
    """The content of a file at a commit, which is kept while it is among the last few."""
    content = _contents[url] = _contents.pop(url, b"") or download()
    for old in list(_contents)[:-_MOST_HELD_FILES]:
        _contents.pop(old, None)
    return content


def _require_client() -> Any:
    try:
        import huggingface_hub
        import huggingface_hub.constants
    except ImportError:
        raise HeadraceError("hf:// locations need the Hub's client: pip install huggingface_hub") from None
    return huggingface_hub
