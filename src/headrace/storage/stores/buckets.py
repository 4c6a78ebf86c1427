"""What S3, Google Cloud Storage and Azure share: listing, writing, and the conditional write that commits."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from headrace.errors import HeadraceError
from headrace.storage.options import Options
from headrace.storage.store import FileInfo
from headrace.storage.stores.remote import RemoteStore
from headrace.storage.stores.retries import Cause, Fault
from headrace.system.threads import REQUESTS_IN_FLIGHT, in_parallel

BUCKET_NAME = r"[A-Za-z0-9$][\w.-]{0,254}"

# Most listings end within these, and a caller may want only their start.
_PAGES_IN_TURN = 24
_FEWEST_FILES_IN_A_FOLDER = 100


class Page(NamedTuple):
    """Part of a listing, with names from the bucket's root."""

    files: list[FileInfo]
    folders: list[str]
    next_token: str | None


class BucketStore(RemoteStore):
    """A prefix in a bucket, which can be listed and written too."""

    _bucket_pattern = BUCKET_NAME

    def __init__(self, url: str, options: Options) -> None:
        scheme, _, path = url.partition("://")
        if not (parts := re.fullmatch(rf"(?P<bucket>{self._bucket_pattern})(/(?P<folder>.*))?", path, re.A | re.S)):
            raise HeadraceError(
                f"A location must read {scheme}://BUCKET/FOLDER, and a bucket's name has only letters, digits, dots, "
                "hyphens and underscores. Credentials and endpoints go in storage_options."
            )
        self._bucket, folder = parts["bucket"], parts["folder"] or ""
        if re.search(r"\?.*(sig|signature|credential|token)=", folder, re.IGNORECASE):
            raise HeadraceError(f"A {scheme}:// location can't be signed. Give credentials in storage_options.")
        folder = folder.strip("/")
        self._prefix = f"{folder}/" if folder else ""
        super().__init__(f"{scheme}://{self._bucket}/{folder}".rstrip("/"), options)

    @abstractmethod
    def _page(self, client: Any, prefix: str, token: str | None, *, recursive: bool) -> Page: ...

    @abstractmethod
    def _put(self, client: Any, name: str, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def _put_if(self, client: Any, name: str, data: bytes, expected: str | None) -> None: ...

    @abstractmethod
    def _remove(self, client: Any, name: str) -> None: ...

    def list(self, *, recursive: bool = True) -> Iterator[FileInfo]:
        files = self._all_under(self._prefix) if recursive else _files_of(self._pages(self._prefix, recursive=False))
        # Consoles and FUSE drivers make empty objects that stand for folders.
        return (FileInfo(f.name[len(self._prefix) :], f.size, f.version) for f in files if not f.name.endswith("/"))

    def _all_under(self, prefix: str) -> Iterator[FileInfo]:
        """Each page names the next, so only different folders can be listed at once."""
        pages, seen, is_long = self._pages(prefix, recursive=True), set[str](), False
        for page in islice(pages, _PAGES_IN_TURN):
            yield from page.files
            seen.update(file.name for file in page.files)
            is_long = bool(page.next_token)
        tops = {name[: name.find("/", len(prefix)) + 1] or name for name in seen}
        if not is_long or len(tops) * _FEWEST_FILES_IN_A_FOLDER > len(seen):
            yield from _files_of(pages)
            return
        for files, folders, _ in self._pages(prefix, recursive=False):
            yield from (file for file in files if file.name not in seen)
            for start in range(0, len(folders), REQUESTS_IN_FLIGHT):
                listed = in_parallel(lambda each: [*self._all_under(each)], folders[start : start + REQUESTS_IN_FLIGHT])
                yield from (file for part in listed for file in part if file.name not in seen)

    def _pages(self, prefix: str, *, recursive: bool) -> Iterator[Page]:
        """A page may be empty, and still have another after it."""
        token = None
        while True:
            try:
                page = self._request("list", "", partial(self._page, prefix=prefix, token=token, recursive=recursive))
            except Fault as fault:
                raise self._explain("list", "", fault) from None
            yield page
            if not (token := page.next_token):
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
            if fault.cause is Cause.UNSUPPORTED:
                self.write(name, data)
                return self.read(name) == data  # It tells of most rivals, though not of one that is slower still.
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

    def excludes_rivals(self, name: str, data: bytes) -> bool:
        try:
            self._request("write", name, lambda client: self._put_if(client, name, data, None))
        except Fault as fault:
            return fault.cause is Cause.CHANGED
        return False

    def delete(self, name: str) -> None:
        try:
            self._request("delete", name, lambda client: self._remove(client, name))
        except Fault as fault:
            if fault.cause is not Cause.MISSING:
                raise self._explain("delete", name, fault) from None


def _files_of(pages: Iterator[Page]) -> Iterator[FileInfo]:
    return (file for page in pages for file in page.files)
