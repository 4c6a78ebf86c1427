"""Loose files, each of which is a sample. Pictures often lie in folders by class."""

import operator
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from headrace.errors import HeadraceError, brief, log
from headrace.formats.common.base import PROBE_BYTES, ForeignReader, pieces_of
from headrace.formats.common.faults import MAX_UNPACKED_BYTES, BadFileError
from headrace.formats.common.file_list import FileList, KeptListing, told
from headrace.formats.common.images import KEPT_AS_THEY_CAME, PICTURE_SUFFIXES, image_file, open_image, require_pillow
from headrace.formats.reader import Columns, Segment
from headrace.order import Ints
from headrace.storage.blobs import Blob
from headrace.storage.cache.cache import Cache
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader
from headrace.storage.store import FileInfo, MissingFileError, ReplacedFileError, Store
from headrace.system.threads import in_parallel

_SPLITS = {"train", "training", "val", "valid", "validation", "test"}
_FILES_IN_A_GROUP, _FILES_AT_ONCE = 4096, 8
_FRAME_BYTES = 1 << 9, 1 << 20
"""The least and the most."""
_NEAR_SECONDS = 0.005
_FILES_WORTH_ADVICE, _SMALL_BYTES = 10_000, 50_000


class LooseReader(ForeignReader):
    def __init__(self, url: str, store: Store, files: FileList, kept: KeptListing, cache: Cache) -> None:
        nbytes = int(files.sizes.sum())
        if (largest := files[int(files.sizes.argmax())]).size > MAX_UNPACKED_BYTES:
            raise HeadraceError(
                f"{store.url_of(largest.name)} has over {MAX_UNPACKED_BYTES:,} bytes, the limit of a sample. Split it."
            )
        groups = np.diff([*range(0, len(files), _FILES_IN_A_GROUP), len(files)])
        super().__init__(url, [Segment(len(files), nbytes, files.digest())], groups)
        frame_bytes = int(np.clip(2 ** (nbytes // len(files) // 16).bit_length(), *_FRAME_BYTES))
        self.files, self._folder, self._cache = files, _Folder(store, files, kept, frame_bytes), cache
        self._own_classes = _top_folders(url, files)
        self.stamp = f"{xxhash.xxh3_64_hexdigest(os.fsencode(store.url))}-{files.version()}"
        self._version = f"{url} {store.account} {self.stamp}"
        self.number_classes(self._own_classes)
        self.fields = {"image": ["image"]} if _is_picture(files[0].name) else {"bytes": ["bytes"]}
        self.fields |= {"label": ["int"], "class_name": ["str"], "path": ["str"]} if self.classes else {"path": ["str"]}
        self.wants_hints = store.fast_path("") is None
        self._groups = RangeReader(len(groups), self._folder.open_group, cache)
        if self.wants_hints and len(files) >= _FILES_WORTH_ADVICE and nbytes < len(files) * _SMALL_BYTES:
            log.info(
                f"The files of {url} are small, and each takes a request, which will hold reading back. For more "
                "speed, write a dataset from them with `headrace convert`."
            )

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        files = [self.files[number] for number in ids.tolist()]
        samples = [self._described(file.name) for file in files]
        if columns is None or "image" in columns or "bytes" in columns:
            if self.wants_hints:
                groups, numbers = self._locate(ids)
                starts = self._folder.starts(groups, numbers)
                contents = self._groups.read_each(groups, starts, self.files.sizes[ids], hints.around(0))
            else:
                contents = [self._folder.read(file) for file in files]
            samples = list(map(operator.or_, map(self._decoded, files, contents), samples))
        return samples if columns is None else [{key: row[key] for key in columns if key in row} for row in samples]

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        if columns is None or "image" in columns or "bytes" in columns:
            groups, firsts, counts = pieces_of(self._edges, starts, stops)
            begin, end = self._folder.starts(groups, firsts), self._folder.starts(groups, firsts + counts)
            self._groups.expect(groups, begin, end - begin)

    def lacks(self, column: str) -> bool:
        return super().lacks(column) and column not in ("image", "bytes")  # A pattern may name both kinds.

    def class_names(self) -> dict[str, list[Any]]:
        return {"label": list(self.classes)} if self.classes else {}

    def folder_classes(self) -> Sequence[str]:
        return self._own_classes

    def number_classes(self, names: Sequence[str]) -> None:
        self.classes, self._labels = list(names) or None, {name: label for label, name in enumerate(names)}
        self._numbering = xxhash.xxh3_64_hexdigest(ascii([self._labels[each] for each in self._own_classes]).encode())
        self.version = xxhash.xxh3_128_hexdigest(ascii((self._version, self._numbering)).encode())

    def origin(self, stored_id: int) -> str:
        return brief(self.files[stored_id].name)

    def contents(self, segments: int | None = None) -> str:
        return f"{self.files.digest()}-{self._probes}-{self._numbering}"

    def changes_since(self, contents: str) -> str | None:
        if contents.startswith(f"{self.files.digest()}-{self._probes}-"):
            return "its classes had other numbers, since the other splits had other folders"
        return self.files.changes_since(contents.partition("-")[0], self._cache, self.scans)

    def rewritten_since(self, stamp: str) -> str | None:
        place, _, version = stamp.partition("-")
        if stamp == self.stamp or not self.stamp.startswith(f"{place}-"):
            return None
        names = self.files.rewritten_since(version, self._cache, self.scans)
        # Jobs often copy their data to the same path on each new node, which gives every file another version.
        if "://" not in self._folder.store.url and (names is None or len(names) == len(self)):
            return None
        return told(names, "written again") if names else "some of its files were written again"

    @cached_property
    def _probes(self) -> str:
        files = [self.files[(len(self.files) - 1) * half // 2] for half in range(3)]
        starts = in_parallel(lambda file: self._folder.read(file, 0, min(file.size, PROBE_BYTES)), files)
        return xxhash.xxh3_64_hexdigest(b"".join(starts))

    def _described(self, name: str) -> dict[str, Any]:
        if not self.classes:
            return {"path": name}
        return {"label": self._labels[folder := name.partition("/")[0]], "class_name": folder, "path": name}

    def _decoded(self, file: FileInfo, content: bytes) -> dict[str, Any]:
        if not _is_picture(file.name):
            return {"bytes": content}
        try:
            with _as_a_picture():
                image = open_image(content)
                return {"image": image if image.mode == "RGB" else _in_rgb(image)}
        except BadFileError as error:
            raise ValueError(f"{brief(file.name)}: {error}") from None


@dataclass(frozen=True)
class _Folder:
    """For the cache, a group of files is one blob, in which each starts at a frame's edge."""

    store: Store
    files: FileList
    kept: KeptListing
    frame_bytes: int

    def read(self, file: FileInfo, start: int = 0, stop: int | None = None) -> bytes:
        """It is an error if the file is no longer as it was listed."""
        try:
            is_whole = not start and stop in (None, file.size)
            content = self.store.read(file.name, start, None if is_whole else stop, version=file.version or None)
            if len(content) != (file.size if stop is None else stop) - start:
                raise self.store.replaced(file.name)
        except (MissingFileError, ReplacedFileError):
            self.kept.forget()
            raise
        return content

    def edges(self, group: int) -> Ints:
        sizes = self.files.sizes[group * _FILES_IN_A_GROUP :][:_FILES_IN_A_GROUP]
        return np.append(0, (sizes + -sizes % self.frame_bytes).cumsum())

    def starts(self, groups: Ints, numbers: Ints) -> Ints:
        starts = np.zeros_like(numbers)
        for group in np.unique(groups).tolist():
            starts[groups == group] = self.edges(group)[numbers[groups == group]]
        return starts

    def open_group(self, number: int) -> Blob:
        return _Group(self, number)


class _Group(Blob):
    def __init__(self, folder: _Folder, number: int) -> None:
        self._folder, self._edges, self._first = folder, folder.edges(number), number * _FILES_IN_A_GROUP
        self.url, self.size, self.frame_bytes = folder.store.url, int(self._edges[-1]), folder.frame_bytes
        version = folder.files.version(self._first, self._first + len(self._edges) - 1)
        self.key = f"loose {self.frame_bytes} {version} {folder.store.account} {self.url}"

    def load(self, first: int, stop: int) -> bytes:
        def part_of(number: int) -> bytes:
            file, (at, end) = self._folder.files[self._first + number], self._edges[number : number + 2].tolist()
            begin, end = max(low - at, 0), min(high, end) - at
            return self._folder.read(file, begin, min(end, file.size)).ljust(end - begin, b"\0") if file.size else b""

        low, high = first * self.frame_bytes, stop * self.frame_bytes
        numbers = range(self._edges.searchsorted(low, "right") - 1, self._edges[:-1].searchsorted(high))
        # Threads hide a store's latency. Where there is none, they only fight over the interpreter.
        is_near = self._folder.store.quickest_answer() < _NEAR_SECONDS
        return b"".join(map(part_of, numbers) if is_near else in_parallel(part_of, numbers, _FILES_AT_ONCE))


def _is_picture(name: str) -> bool:
    return name.rpartition(".")[2].lower() in PICTURE_SUFFIXES


def _top_folders(url: str, files: FileList) -> list[str]:
    """None unless every file is in one. A folder's files follow each other, so it takes a search for each."""
    firsts, place = list[str](), 0
    while place < len(files):
        folder, slash, _ = (name := files[place].name).partition("/")
        if not slash:
            if firsts or "/" in files[-1].name:
                log.info(f"The samples of {url} have no label, since {brief(name)} is in no folder.")
            return []
        firsts.append(name)
        place = bisect_left(files, os.fsencode(f"{folder}0"), place, key=lambda file: os.fsencode(file.name))
    if _are_splits(firsts):
        log.info(f"The samples of {url} have no label, since its folders are splits. Open one of those for labels.")
        return []
    return sorted(class_names(firsts))


def _are_splits(names: Sequence[str]) -> bool:
    return {name.partition("/")[0].lower() for name in names} <= _SPLITS and any(name.count("/") > 1 for name in names)


def class_names(names: Sequence[str]) -> list[str]:
    """The top folder of each picture."""
    if loose := next((name for name in names if "/" not in name), None):
        raise HeadraceError(
            f"{brief(loose)} has no class. Give a folder that holds one folder of images for each class."
        )
    classes = [name.partition("/")[0] for name in names]
    if _are_splits(names):
        found = brief(sorted(set(classes)))
        raise HeadraceError(f"The folders {found} look like splits, not classes. Give one of them as the input.")
    return classes


def picture(file: bytes, *, keep_mode: bool) -> Any:
    """In RGB, or in its own mode. It is still undecoded, so that a file and not its pixels is what gets stored."""
    with _as_a_picture():
        image = open_image(file)
        image.load()  # A damaged file must fail now, and not in the middle of training.
    if image.mode != "RGB" and not keep_mode:
        return open_image(image_file(_in_rgb(image)))
    return open_image(file if image.format in KEPT_AS_THEY_CAME else image_file(image))


@contextmanager
def _as_a_picture() -> Iterator[None]:
    pillow = require_pillow()
    try:
        yield
    except (HeadraceError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        unknown = isinstance(error, pillow.UnidentifiedImageError)
        reason = "its content is in no known format" if unknown else brief(error)
        raise BadFileError(f"it can't be read as an image: {reason}. Replace or remove it.") from None


def _in_rgb(image: Any) -> Any:
    notes = {key: value for key, value in image.info.items() if key == "exif"}
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        # 8 bits do for a picture that reaches into the upper half of 16 bits, or was made from one of 8 bits.
        fits = 0 <= values.min() <= values.max() < 1 << 16 and (values.max() >= 1 << 15 or not (values % 257).any())
        if image.mode == "F" or not fits:
            raise BadFileError(
                f"its values, from {values.min()} to {values.max()} in mode {image.mode}, would be lost in 8-bit RGB. "
                "`headrace optimize --keep-mode` stores every picture in its own mode."
            )
        image = require_pillow().fromarray((values >> 8).astype(np.uint8))
    # A palette with transparency can only be converted by way of RGBA.
    converted = (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    converted.info = notes
    return converted
