"""From a location that may name a file, a prefix, a glob or a list of shards to a folder and a choice in it."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from headrace.errors import HeadraceError, brief
from headrace.storage.locations import open_store
from headrace.storage.store import FileInfo, MissingFileError, Store
from headrace.storage.stores.local import LocalStore, explained
from headrace.system.threads import in_parallel

_DTYPE = re.compile(r"#(u?int(?:8|16|32|64)|files)$")
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[]")
_GLOB_PARTS = re.compile(r"\*\*/|\*\*|\*|\?|\[!?\]?[^\]]*\]|.", re.DOTALL)
_GLOB_MEANINGS = {"**/": "(?:[^/]+/)*", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_ROOT = re.compile(
    r"hf://[^/]*/[^/]*/[^/@]*(@refs/\w+/|@)?[^/]*/?|s3://arn:.*?accesspoint[/:][^/]*/?|(?!file:|local:)\w+://[^/]*/?"
)
_MAX_NAMES = 1_000_000


@dataclass(frozen=True)
class ParsedLocation:
    path: str
    query: str
    """Of a web address. It may be a signature, so it goes into no message."""
    dtype: str | None
    """Of bare tokens, from a `#uint32` at the end. With `#files` it is "files", and each file is a sample."""

    @staticmethod
    def parse(text: str) -> "ParsedLocation":
        dtype = None if os.path.exists(os.path.expanduser(text)) else _DTYPE.search(text)
        text = text[: dtype.start()] if dtype else text
        path, mark, query = text.partition("?") if re.match("https?://", text, re.IGNORECASE) else (text, "", "")
        if re.search(r"\.[a-zA-Z]\w*::", path) and not os.path.exists(os.path.expanduser(path)):
            raise HeadraceError(
                "headrace does not join locations with '::'. List the shards in braces, as in folder/{a,b}.tar, or "
                "join datasets with CombinedStreamingDataset."
            )
        return ParsedLocation(path, mark + query, dtype[1] if dtype else None)

    @property
    def location(self) -> str:
        return self.path + self.query

    def as_pattern(self, options: Mapping[str, Any] | None) -> tuple[Store, str] | None:
        """A folder, and the pattern of names in it. A part that exists, such as `[v2]`, is a name and no pattern."""
        for part in re.compile("[^/]+").finditer(self.path, self._root_end):
            if _WILDCARD.search(part[0]) or ("{" in part[0] and _BRACES.search(self.path, part.start())):
                folder, pattern = self._cut(part.start())
                store = open_store(folder, options)
                if not _exists(store, pattern.partition("/")[0], options):
                    return store, pattern
        return None

    def as_file(self) -> tuple[str, str] | None:
        """The folder above, and the last part of the path."""
        start = self.path.rfind("/") + 1
        return self._cut(start) if self._root_end <= start < len(self.path) else None

    @property
    def _root_end(self) -> int:
        """The end of a bucket, host or repository."""
        root = _ROOT.match(self.path)
        return root.end() if root else 0

    def _cut(self, start: int) -> tuple[str, str]:
        folder, rest = self.path[:start] or ".", self.path[start:]
        if re.match("https?://", folder, re.IGNORECASE):
            return folder + self.query, unquote(rest)
        return (".", rest.removeprefix("local:")) if not start else (folder, rest)


def files_in(
    store: Store, pattern: str = "**/*", *, with_sizes: bool = True, any_case: bool = False
) -> Iterator[FileInfo]:
    """The files that a pattern names, in no order. A list of shards, such as `a-{00..15}.tar`, must be complete.

    As in a shell, hidden files are left out unless the pattern has a part that starts with a dot. Local files have a
    size and a version only `with_sizes`, which is slow for millions. With `any_case`, `*.jpg` takes `.JPG` too.
    """
    if _BRACES.search(pattern) and not _WILDCARD.search(pattern):
        names = _expanded(pattern)
        for name, found in zip(names, in_parallel(store.stat, names), strict=True):
            if found is None:
                raise MissingFileError(f"{store.url_of(name)} does not exist. Check the list of shards.")
            yield found
        return
    matches = matcher(pattern, any_case=any_case)
    if isinstance(store, LocalStore):
        for name in filter(matches, _walk(store.root, pattern)):
            # A broken link fails later, by its name.
            yield (store.stat(name) if with_sizes else None) or FileInfo(name, 0, "")
    else:
        yield from (file for file in store.list(recursive=_is_recursive(pattern)) if matches(file.name))


def folder_times(root: Path, pattern: str) -> dict[str, float]:
    """When each folder in which `files_in` looks last gained or lost a file."""
    times: dict[str, float] = {}
    deque(_walk(root, pattern, lambda folder: times.update({str(folder): folder.stat().st_mtime})), 0)
    return times


def matcher(pattern: str, *, any_case: bool = False) -> Callable[[str], object]:
    def translated(part: str) -> str:
        if part.startswith("[") and len(part) > 1:  # One of its characters, or a name that has the brackets.
            return f"(?:{re.escape(part)}|[" + re.sub(r"^!", "^", re.sub(r"[\\\[&~|^]", r"\\\g<0>", part[1:])) + ")"
        return _GLOB_MEANINGS.get(part) or re.escape(part)

    def whole(glob: str) -> str:
        parts = _GLOB_PARTS.findall(glob)
        suffix = re.search(r"(?<=\*)\.[^/]*$", glob) if any_case else None
        cut = len(parts) - len(_GLOB_PARTS.findall(suffix[0] if suffix else ""))
        return f"{''.join(map(translated, parts[:cut]))}(?i:{''.join(map(translated, parts[cut:]))})"

    choices = "|".join(map(whole, _expanded(pattern)))
    hidden = "" if "/." in f"/{pattern}" else r"(?!(?:.*/)?\.)"
    try:
        return re.compile(f"{hidden}(?:{choices})(?<!/)", re.DOTALL).fullmatch
    except re.error:
        raise HeadraceError(f'A pattern must be a glob such as "**/*.jpg", but is {brief(pattern)}.') from None


def _exists(store: Store, name: str, options: Mapping[str, Any] | None) -> bool:
    if isinstance(store, LocalStore):
        return os.path.exists(store.root / name)
    if re.search(r"[*?{]", name) or store.url.startswith("http"):
        return False
    return bool(store.stat(name) or next(iter(open_store(store.url_of(name), options).list()), None))


def _is_recursive(pattern: str) -> bool:
    return "/" in pattern or "**" in pattern


def _walk(root: Path, pattern: str, enter: Callable[[Path], object] = id) -> Iterator[str]:
    """Follows links, as subsets of a corpus are often made of them. What can't be read is an error, not a gap."""
    folders: list[tuple[str, tuple[str, ...]]] = [("", ())] if root.is_dir() else []
    recursive, hidden_too = _is_recursive(pattern), "/." in f"/{pattern}"
    while folders:
        prefix, above = folders.pop()
        if (real := os.path.realpath(root / prefix)) in above:
            continue
        with explained("read", root / prefix), os.scandir(root / prefix) as entries:
            enter(root / prefix)
            for entry in entries:
                if not entry.is_dir():
                    if entry.is_file() or not os.path.exists(entry):
                        yield prefix + entry.name
                elif recursive and (hidden_too or not entry.name.startswith(".")) and entry.name != "lost+found":
                    folders.append((f"{prefix}{entry.name}/", (*above, real)))


def _expanded(pattern: str) -> list[str]:
    parts = _BRACES.split(pattern)
    choices: list[Sequence[str | int]] = [[part] for part in parts]
    widths = [0] * len(parts)
    for place in range(1, len(parts), 2):
        first, _, last = parts[place].partition("..")
        choices[place] = parts[place].split(",") if "," in parts[place] else range(int(first), int(last) + 1)
        widths[place] = len(first) if first.startswith("0") and "," not in parts[place] else 0
    if not 0 < prod(map(len, choices)) <= _MAX_NAMES:
        raise HeadraceError(f"A list of shards in braces must name 1 to {_MAX_NAMES:,} files. Use a glob with *.")
    rows = product(*choices)
    return list(dict.fromkeys("".join(str(a).zfill(b) for a, b in zip(row, widths, strict=True)) for row in rows))
