"""Which foreign format some files are in, and a reader for it."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from headrace.errors import HeadraceError, brief, warn
from headrace.formats.common.base import ForeignReader
from headrace.formats.common.faults import MAX_INDEX_BYTES, damaged, parsing
from headrace.formats.common.files import File, scan
from headrace.formats.litdata.reader import open_litdata
from headrace.formats.mds.reader import MdsReader
from headrace.formats.native.index import INDEX_NAME
from headrace.formats.parquet.exports import UNFINISHED_EXPORT, finished_files
from headrace.formats.parquet.reader import ParquetReader
from headrace.formats.tokens.flat import FlatReader
from headrace.formats.tokens.megatron import MegatronReader
from headrace.formats.webdataset.reader import WebDatasetReader
from headrace.storage.cache.cache import Cache
from headrace.storage.store import FileInfo, Store

JSON_INDEX = "index.json"

_KINDS = {
    "Parquet": re.compile(r"\.(parquet|pq)$"),
    "WebDataset": re.compile(r"\.(tar(\.(gz|zst|zstd|bz2|xz))?|tgz)$"),
    "token": re.compile(r"\.(bin|idx|npy)$"),
    "text": re.compile(r"\.(jsonl|ndjson|json|csv|tsv|txt)(\.(gz|gzip|zst|zstd|bz2|xz))?$"),
    "image": re.compile(r"\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|ppm|pgm|avif)$"),
}
_WITHOUT_INDEX = ("text", "image")
_INDEXED_ELSEWHERE = re.compile(r"(^|/)chunk-\d+-\d+(\.zstd(:\d+)?)?\.bin$|\.mds(\.\w+)?$")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_LFS_POINTER, _LFS_POINTER_SIZES = b"version https://git-lfs", range(120, 150)
# Listing a million images only to refuse them would take minutes.
_RAW_FILES_TO_JUDGE_BY = 20_000
_MINOR_SHARE = 100


def kind_of(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(name.lower())), None)


def until_sure(files: Iterator[FileInfo]) -> list[FileInfo]:
    """All the files, or the first thousands if those are nothing but images."""
    found: list[FileInfo] = []
    for file in files:
        found.append(file)
        if len(found) == _RAW_FILES_TO_JUDGE_BY:
            kinds = Counter(kind_of(each.name) for each in found)
            if kinds["image"] > len(found) // 4 and kinds.keys() <= {None, *_WITHOUT_INDEX}:
                break
    return found


@dataclass(frozen=True, kw_only=True)
class Folder:
    store: Store
    cache: Cache
    url: str
    """Of the user's choice in the folder."""
    allow_pickle: bool
    dtype: str | None

    def open_index(self, info: FileInfo) -> ForeignReader | None:
        """None if this index.json is of some other tool."""
        index = self._load(info)
        if isinstance(index, dict) and "shards" in index:
            return MdsReader(self.store, self.cache, {info.name: index}, allow_pickle=self.allow_pickle)
        if isinstance(index, dict) and "chunks" in index:
            return open_litdata(self.store, self.cache, index, allow_pickle=self.allow_pickle)
        return None

    def open_files(self, found: Sequence[FileInfo]) -> ForeignReader:
        files = {info.name: info for info in sorted(found, key=lambda info: info.name)}
        if reader := self._open_subfolders(files):
            return reader
        self._refuse_incomplete(files)
        files = {name: files[name] for name in finished_files(self.store, files)}
        by_kind: dict[str, list[File]] = {}
        for name, info in files.items():
            if kind := kind_of(name):
                by_kind.setdefault(kind, []).append(File(self.store, self.cache, info))
        kind = self._only_kind(by_kind)
        chosen = by_kind[kind]
        for file in chosen:
            if file.size in _LFS_POINTER_SIZES and file.head(len(_LFS_POINTER)) == _LFS_POINTER:
                raise HeadraceError(f"{file.url} is a Git LFS pointer, not the data. Run `git lfs pull` there.")
        self._warn_of_splits([file.name for file in chosen])
        if kind == "Parquet":
            return ParquetReader(self.url, chosen)
        if kind == "WebDataset":
            return WebDatasetReader(self.url, chosen, allow_pickle=self.allow_pickle)
        return self._open_tokens(chosen)

    def _load(self, info: FileInfo) -> Any:
        file = File(self.store, self.cache, info)
        if file.size > MAX_INDEX_BYTES:
            raise HeadraceError(f"{file.url} is over the limit of {MAX_INDEX_BYTES:,} bytes. Use larger shards.")
        with parsing(file.url, "its JSON"):
            return json.loads(file.read())

    def _open_subfolders(self, files: dict[str, FileInfo]) -> ForeignReader | None:
        """Parallel MDS writers leave an index in each subfolder, and nobody need have merged them."""
        folders = {name.rpartition("/")[0] for name in files if name.endswith((f"/{JSON_INDEX}", f"/{INDEX_NAME}"))}
        tops = sorted(each for each in folders if folders.isdisjoint(_folders_above(each)))
        names = [name for each in tops if (name := f"{each}/{JSON_INDEX}") in files]
        loaded = scan([files[name] for name in names], self._load, "reading indexes")
        indexes = {name: each for name, each in zip(names, loaded, strict=True) if isinstance(each, dict)}
        if tops and sum("shards" in each for each in indexes.values()) == len(tops):
            outside = [name for name in files if folders.isdisjoint(_folders_above(name))]
            self._refuse_incomplete(outside)
            self._warn_of_splits(tops)
            return MdsReader(self.store, self.cache, indexes, allow_pickle=self.allow_pickle)
        if len(names) < len(tops) or any(each.keys() & {"shards", "chunks"} for each in indexes.values()):
            raise HeadraceError(
                f"{self.url} is not a dataset, but holds some, in {brief(tops)}. Open one of those, or join several "
                "with CombinedStreamingDataset."
            )
        return None

    def _refuse_incomplete(self, names: Sequence[str] | dict[str, FileInfo]) -> None:
        for name in names:
            if name == UNFINISHED_EXPORT:
                raise HeadraceError(f"The export at {self.url} is unfinished. Run `headrace convert` again.")
            if name.startswith("_delta_log/"):
                raise HeadraceError(f"{self.url} is a Delta table, whose files may hold deleted rows. Export it first.")
            if _INDEXED_ELSEWHERE.search(name):
                raise HeadraceError(
                    f"{self.url} has {brief(name)}, a file of LitData or MDS, without the {JSON_INDEX} that lists it. "
                    "Open the folder that has the index, or let the writer finish."
                )

    def _only_kind(self, by_kind: dict[str, list[File]]) -> str:
        sizes = {kind: sum(file.size for file in files) for kind, files in by_kind.items()}
        kinds = [kind for kind in by_kind if kind not in _WITHOUT_INDEX]
        # A tokenizer or an array of statistics beside far more data is not the dataset.
        if "token" in kinds and sizes["token"] * _MINOR_SHARE < max(sizes.values()):
            kinds.remove("token")
        if len(kinds) > 1:
            examples = " and ".join(f"{kind} files, such as {brief(by_kind[kind][0].name)}," for kind in kinds)
            raise HeadraceError(f"{self.url} has {examples} together. Choose one kind with a glob, as in /*.tar.")
        if kinds:
            return kinds[0]
        if by_kind:
            what = "images" if "image" in by_kind else "lines of text"
            raise HeadraceError(
                f"{self.url} holds {what}, which have no index and so can't be shuffled or resumed in place. "
                f"Write a dataset from them, and open that:\n\n    headrace optimize {_quoted(self.url)} OUTPUT"
            )
        raise HeadraceError(
            f"{self.url} is not a dataset in a known format. headrace looked for its own {INDEX_NAME}, an {JSON_INDEX} "
            "of LitData or MDS, and .parquet, .tar, .bin, .idx and .npy files. Write one with optimize()."
        )

    def _open_tokens(self, files: Sequence[File]) -> ForeignReader:
        by_name = {file.name[:-3] + file.name[-3:].lower(): file for file in files}
        stems = sorted({name[:-4] for name in by_name if not name.endswith(".npy")})
        # A file or a glob may name only one half of each pair.
        pairs = scan(stems, partial(self._pair, by_name), "finding indexes")
        if not any(index for _, index in pairs):
            return FlatReader(self.url, files, self.dtype)
        for stem, (tokens, index) in zip(stems, pairs, strict=True):
            if tokens is None or index is None:
                raise damaged(
                    self.url, f"it lacks {brief(stem + ('.idx' if tokens else '.bin'))}, which Megatron needs"
                )
        bins, indexes = ([file for file in half if file] for half in zip(*pairs, strict=True))
        return MegatronReader(self.url, bins, indexes)

    def _pair(self, known: dict[str, File], stem: str) -> tuple[File | None, File | None]:
        def find(name: str) -> File | None:
            if name in known:
                return known[name]
            return File(self.store, self.cache, info) if (info := self.store.stat(name)) else None

        return find(f"{stem}.bin"), find(f"{stem}.idx")

    def _warn_of_splits(self, names: Sequence[str]) -> None:
        examples = {found[-1]: name for name in names if (found := _SPLIT.findall(name.lower()))}
        if len(examples) > 1:
            warn(
                f"{self.url} seems to hold several splits, such as {brief(list(examples.values()))}, and all are read "
                "as one dataset. To read one, give its folder, or a glob such as /**/*train*."
            )


def _folders_above(name: str) -> list[str]:
    return [name[:place] for place, letter in enumerate(name) if letter == "/"]


def _quoted(url: str) -> str:
    """For a shell. Control characters are spelt out, so that they never reach a terminal."""
    if url.isprintable():
        return shlex.quote(url)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in url.encode(errors="surrogateescape")) + "'"
