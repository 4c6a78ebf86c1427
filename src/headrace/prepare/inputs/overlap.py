"""Keeps what a job reads apart from where it writes, however each was named."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from headrace.errors import HeadraceError, log
from headrace.formats.finding import Listing
from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.inputs.fingerprint import Fingerprint
from headrace.prepare.inputs.given import Inputs, describe_input, members
from headrace.prepare.output.destination import JOURNAL, is_ours
from headrace.storage.locations import open_store
from headrace.storage.store import Store

_MAX_PATH_LENGTH = 4096
_WILDCARD = re.compile(r"[*?\[{]")
_OUR_SUFFIXES = (".chunk", ".headrace", ".skipped.jsonl", ".task", ".lines", ".claim", ".status", ".tmp")
_NAMES_OF_FILES = (str, PurePath, RemoteFile)
_LOCAL = re.compile(r"^(local:(//)?|file://)")


class OutputArea:
    """An output folder with all that is below it."""

    def __init__(self, output: Store) -> None:
        self._url = output.url
        self._root = _resolved(output.url)
        self._holds_folder = lru_cache(maxsize=4096)(self._is_below)  # A million files are in far fewer folders.

    def holds(self, location: str) -> bool:
        location = os.path.expanduser(_LOCAL.sub("", location))
        is_named_inside = (
            "://" not in location and not location.endswith("..") and self._holds_folder(os.path.dirname(location))
        )
        may_lead_inside = "://" in location or os.path.islink(location) or os.path.isdir(location)
        return is_named_inside or (may_lead_inside and self._is_below(location))

    def without_own_files(self, inputs: Inputs) -> Inputs:
        """A listing of a folder that holds the output takes in what earlier runs have written there."""
        told = False

        def wanted(item: Any) -> bool:
            nonlocal told
            for each in () if type(item) is int else members(item):
                if isinstance(each, _NAMES_OF_FILES) and str(each).endswith(_OUR_SUFFIXES):
                    name = os.path.basename(str(each))
                    if (is_ours(name) or is_ours(f"{JOURNAL}/{name}")) and self.holds(str(each)):
                        if not told:
                            log.info(f"Leaving the files of the dataset in {self._url} out of the inputs.")
                        told = True
                        return False
            return True

        if isinstance(inputs.items, range) or inputs.dataset is not None:
            return inputs
        kept = filter(wanted, inputs.items)
        return replace(inputs, items=kept if isinstance(inputs.items, Iterator) else list(kept))

    def refuse_inputs(self, inputs: Inputs, holders: object) -> Inputs:
        """The same inputs, unless one is in this area. `holders` are searched for datasets."""
        search = Fingerprint().add(holders)
        for url in search.datasets:
            self.refuse_dataset(url)

        def checked(item: Any) -> Any:
            for each in (each for member in members(item) for each in members(member)):
                location = os.fspath(each) if isinstance(each, os.PathLike) else each
                if isinstance(each, os.PathLike | RemoteFile) or (isinstance(each, str) and self._is_location(each)):
                    self._refuse(str(location))
            return item

        if isinstance(inputs.items, Iterator):
            return replace(inputs, items=map(checked, inputs.items))
        for item in () if isinstance(inputs.items, range) else inputs.items:
            checked(item)
        return inputs

    def refuse_dataset(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        """`url` is a folder, a file or a pattern. Any of the files behind it may be a link into this area."""
        folder, pattern = _split_pattern(url)
        self._refuse(folder)
        if os.path.isdir(folder) or (pattern and self.is_inside(folder)):
            store = open_store(folder, storage_options)
            for file in Listing.of(store, pattern or None, in_place=False).files:
                self._refuse(store.url_of(file.name))

    def is_inside(self, location: str) -> bool:
        return f"{self._root}/".startswith(f"{_resolved(location)}/")

    def _refuse(self, location: str) -> None:
        if self.holds(location):
            raise HeadraceError(
                f"{describe_input(location)} is an input, and writing to {self._url} could overwrite it. "
                "Choose an output folder that holds none of the inputs."
            )

    def _is_below(self, location: str) -> bool:
        path = _resolved(location)
        # Another letter case or a second mount gives one folder two real paths.
        while "://" not in path and path not in (self._root, "/"):
            with suppress(OSError):
                if os.path.samefile(path, self._root):
                    return True
            path = os.path.dirname(path)
        return f"{path}/".startswith(f"{self._root.rstrip('/')}/")

    def _is_location(self, text: str) -> bool:
        """A bare word is more likely a label than a folder, unless it names the output itself."""
        if not 0 < len(text) < _MAX_PATH_LENGTH or "\0" in text:
            return False
        path = os.path.expanduser(_LOCAL.sub("", text))
        if "/" in text:
            return "://" in path or os.path.exists(_split_pattern(path)[0])
        return os.path.exists(path) and (os.path.isfile(path) or _resolved(path) == self._root)


def _resolved(location: str) -> str:
    scheme, mark, rest = location.partition("://")
    return f"{scheme.lower()}://{rest.rstrip('/')}" if mark else os.path.realpath(location)


def _split_pattern(location: str) -> tuple[str, str]:
    """The part before the first wildcard, and the rest. A folder's own name may hold such characters."""
    parts = location.split("/")
    for number, part in enumerate(parts):
        if _WILDCARD.search(part) and not os.path.exists("/".join(parts[: number + 1])):
            return "/".join(parts[:number]), "/".join(parts[number:])
    return location, ""
