"""Files as inputs, in a folder or a bucket."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.storage.locations import Location, open_store
from headrace.storage.store import Store
from headrace.storage.stores.local import LocalStore, explained

_GLOB_PARTS = re.compile(r"\*\*/|\*\*|\*|\?|\[!?\]?[^\]]*\]|.", re.DOTALL)
_GLOB_MEANINGS = {"**/": "(?:[^/]+/)*", "**": ".*", "*": "[^/]*", "?": "[^/]"}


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
    """
    store = open_store(location, storage_options)
    files = files_in(store, pattern)
    if not files:
        raise HeadraceError(f"No file in {store.url} matches {brief(pattern)}. Check the location and the pattern.")
    return list(files.values())


def files_in(store: Store, pattern: str = "**/*") -> dict[str, Path | RemoteFile]:
    """The matching files by their relative names, in the order of those."""
    matches = _glob(pattern).fullmatch
    hidden_too = "/." in f"/{pattern}"
    recursive = "/" in pattern or "**" in pattern
    found: Iterable[tuple[str, int, str]]
    if isinstance(store, LocalStore):
        found = ((name, 0, "") for name in _walk(store.root, recursive=recursive, hidden_too=hidden_too))
    else:
        found = ((file.name, file.size, file.version) for file in store.list(recursive=recursive))
    return {
        name: as_input(store, name, size, version)
        for name, size, version in sorted(found)
        if matches(name) and not name.endswith("/") and (hidden_too or "/." not in f"/{name}")
    }


def _walk(root: Path, *, recursive: bool, hidden_too: bool) -> Iterator[str]:
    """Follows links, as subsets of a corpus are often made of them. What can't be read is an error, not a gap."""
    folders: list[tuple[str, tuple[str, ...]]] = [("", ())] if root.is_dir() else []
    while folders:
        prefix, above = folders.pop()
        if (real := os.path.realpath(root / prefix)) in above:
            continue
        with explained("read", root / prefix), os.scandir(root / prefix) as entries:
            for entry in entries:
                if not entry.is_dir():
                    if entry.is_file() or not os.path.exists(entry):  # A broken link fails later, by its name.
                        yield prefix + entry.name
                elif recursive and (hidden_too or not entry.name.startswith(".")) and entry.name != "lost+found":
                    folders.append((f"{prefix}{entry.name}/", (*above, real)))


def as_input(store: Store, name: str, size: int, version: str) -> Path | RemoteFile:
    if isinstance(store, LocalStore):
        return store.root / name
    return RemoteFile(store.url_of(name), size, version, store, name)


def _glob(pattern: str) -> re.Pattern[str]:
    def translated(part: str) -> str:
        if part.startswith("[") and len(part) > 1:
            return "[" + re.sub(r"^!", "^", re.sub(r"[\\\[&~|^]", r"\\\g<0>", part[1:]))
        return _GLOB_MEANINGS.get(part) or re.escape(part)

    try:
        return re.compile("".join(map(translated, _GLOB_PARTS.findall(pattern))), re.DOTALL)
    except (re.error, TypeError):
        raise HeadraceError(f'pattern must be a glob such as "**/*.jpg", but is {brief(pattern)}.') from None
