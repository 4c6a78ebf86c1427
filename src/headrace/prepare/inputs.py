"""What `optimize` and `map` take as inputs."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.prepare.lookups import lookup_for
from headrace.storage.locations import Location, open_store
from headrace.storage.store import Store
from headrace.storage.stores.local import LocalStore, explained

_GLOB_PARTS = re.compile(r"\*\*/|\*\*|\*|\?|\[!?\]?[^\]]*\]|.", re.DOTALL)
_GLOB_MEANINGS = {"**/": "(?:[^/]+/)*", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_URL_SECRETS = re.compile(r"(?<=://)[^/\s'\"]*@|(?<=[?&])([\w.-]+=)[^&\s'\"]*")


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


@dataclass(frozen=True)
class Inputs:
    """The inputs of a job: a sequence, which can be read again, or an iterator, which can't."""

    items: Sequence[Any] | Iterator[Any]
    dataset: Any = None
    """If set, the items are indices into this, and the workers look them up."""

    @staticmethod
    def of(inputs: Any) -> "Inputs":
        if isinstance(inputs, str | bytes | PurePath):
            raise HeadraceError(
                f"inputs must be a list, a generator or a dataset, but is {describe_input(inputs)}. "
                "For the files in a folder, use list_files(folder)."
            )
        if isinstance(inputs, Mapping | set | frozenset) or hasattr(inputs, "iloc"):
            raise HeadraceError(
                f"inputs can't be a {type(inputs).__name__}: what its items are, or their order, is open to doubt. "
                "Make a list of them, for example with sorted(...)."
            )
        if isinstance(inputs, list | tuple | range):
            return Inputs(inputs)
        if (lookup := lookup_for(inputs)) is not None:
            return Inputs(range(len(lookup)), lookup)
        if not isinstance(inputs, Iterable):
            raise HeadraceError(f"inputs must be a list, a generator or a dataset, but is {brief(inputs)}.")
        return Inputs(iter(inputs))

    @property
    def count(self) -> int | None:
        return len(self.items) if isinstance(self.items, Sequence) else None


def members(item: Any) -> Sequence[Any]:
    """The places where an input may name a file: itself, or directly inside a list, tuple or dict."""
    if type(item) is dict:
        return list(item.values())
    return item if type(item) is list or type(item) is tuple else (item,)


def describe_input(item: Any) -> str:
    # Secrets go first: shortening could cut off what marks them as such.
    if isinstance(item, str | PurePath | RemoteFile):
        return brief(without_secrets(str(item)))
    if type(item) is dict:
        item = {key: without_secrets(each) if isinstance(each, str) else each for key, each in item.items()}
    elif type(item) is list or type(item) is tuple:
        item = type(item)(without_secrets(each) if isinstance(each, str) else each for each in item)
    return without_secrets(brief(item))


def without_secrets(text: str) -> str:
    """Inputs are often signed URLs, and exceptions repeat them."""
    return _URL_SECRETS.sub(lambda match: f"{match[1] or ''}***", text)
