"""From a location that may name a file, a prefix, a glob or a list of shards to a folder and a choice in it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product
from math import prod
from urllib.parse import unquote

from headrace.errors import HeadraceError
from headrace.storage.store import FileInfo, MissingFileError, Store
from headrace.system.threads import in_parallel

_DTYPE = re.compile(r"#(u?int(?:8|16|32|64))$")
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[]")
_MAX_NAMES = 1_000_000


@dataclass(frozen=True)
class Place:
    path: str
    query: str
    """Of a web address. It may be a signature, so it goes into no message."""
    dtype: str | None
    """Of bare tokens, from a `#uint32` at the end."""

    @staticmethod
    def parse(text: str) -> "Place":
        dtype = None if os.path.exists(os.path.expanduser(text)) else _DTYPE.search(text)
        text = text[: dtype.start()] if dtype else text
        path, mark, query = text.partition("?") if re.match("https?://", text, re.IGNORECASE) else (text, "", "")
        return Place(path, mark + query, dtype[1] if dtype else None)

    @property
    def location(self) -> str:
        return self.path + self.query

    def as_pattern(self) -> tuple[str, str] | None:
        """A folder, and the pattern of names in it."""
        marks = [found.start() for each in (_WILDCARD, _BRACES) if (found := each.search(self.path, self._root_end))]
        if not marks or os.path.exists(os.path.expanduser(self.path)):
            return None
        return self._cut(self.path.rfind("/", 0, min(marks)) + 1)

    def as_file(self) -> tuple[str, str] | None:
        """The folder above, and the last part of the path."""
        start = self.path.rfind("/") + 1
        return self._cut(start) if self._root_end <= start < len(self.path) else None

    @property
    def _root_end(self) -> int:
        """The end of a bucket, host or repository."""
        root = re.match(r"hf://[^/]*/[^/]*/[^/@]*(@refs/\w+/|@)?[^/]*/?|(?!file:|local:)\w+://[^/]*/?", self.path)
        return root.end() if root else 0

    def _cut(self, start: int) -> tuple[str, str]:
        folder, rest = self.path[:start] or ".", self.path[start:]
        if re.match("https?://", folder, re.IGNORECASE):
            return folder + self.query, unquote(rest)
        return (".", rest.removeprefix("local:")) if not start else (folder, rest)


def matching(store: Store, pattern: str) -> list[FileInfo]:
    """The files that a pattern names. A list of shards, such as `a-{00..15}.tar`, must be complete."""
    names = _expanded(pattern)
    if _WILDCARD.search(pattern):
        patterns = [name.split("/") for name in names]
        files = visible(store.list(recursive="/" in pattern or "**" in pattern))
        return [file for file in files if any(_matches(file.name.split("/"), each) for each in patterns)]
    found = in_parallel(store.stat, names)
    if None in found:
        raise MissingFileError(f"{store.url_of(names[found.index(None)])} does not exist. Check the list of shards.")
    return [file for file in found if file]


def visible(files: Iterator[FileInfo]) -> Iterator[FileInfo]:
    return (file for file in files if "/." not in f"/{file.name}" and not file.name.startswith("__MACOSX/"))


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


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern) or len(pattern) == 1
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
