"""Files as inputs, in a folder or a bucket."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.storage.listing import files_in
from headrace.storage.locations import Location, open_store
from headrace.storage.store import FileInfo, Store
from headrace.storage.stores.local import LocalStore


@dataclass(frozen=True, order=True, repr=False)
class RemoteFile:
    """A file in a bucket. As an input, or inside one, it reaches `fn` as the `Path` of a local copy."""

    url: str
    size: int
    version: str
    store: Store = field(compare=False)
    name_in_store: str = field(compare=False)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def read(self, start: int, stop: int) -> bytes:
        """A range of the file as it was listed."""
        stop = min(stop, self.size)
        data = self.store.read(self.name_in_store, start, stop, version=self.version) if start < stop else b""
        if len(data) < stop - start:
            raise HeadraceError(f"{self.url} has shrunk since it was listed. Run the job again once it is complete.")
        return data

    def __str__(self) -> str:
        return self.url

    def __repr__(self) -> str:
        return repr(self.url)


def list_files(
    location: Location, pattern: str = "**/*", *, storage_options: Mapping[str, Any] | None = None
) -> list[Any]:
    """The files in a folder or bucket whose relative names match a glob pattern, sorted by name.

    Local files are `Path`s. A remote file has a `url`, a `name` and a `size`, and `optimize` and `map` hand it to
    `fn` as the `Path` of a local copy. As in a shell, hidden files and folders are left out unless the pattern has
    a part that starts with a dot.

    Example:
        >>> [path.name for path in list_files("rows", "*.headrace")]
        ['index.headrace']
    """
    store = open_store(location, storage_options)
    if not isinstance(pattern, str):
        raise HeadraceError(f'pattern must be a glob such as "**/*.jpg", but is {brief(pattern)}.')
    files = sorted(files_in(store, pattern, with_sizes=False), key=lambda file: file.name)
    if not files:
        raise HeadraceError(f"No file in {store.url} matches {brief(pattern)}. Check the location and the pattern.")
    return [as_input(store, file) for file in files]


def as_input(store: Store, file: FileInfo) -> Path | RemoteFile:
    if isinstance(store, LocalStore):
        return store.root / file.name
    return RemoteFile(store.url_of(file.name), file.size, file.version, store, file.name)
