"""Which foreign format some files are in, and a reader for it."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import ForeignReader
from headrace.formats.common.faults import MAX_INDEX_BYTES, damaged, parsing
from headrace.formats.common.file_list import FileList, KeptListing
from headrace.formats.common.files import File, survey
from headrace.formats.finding import INDEXED_KINDS, Listing, is_data, kind_of, names_a_type
from headrace.formats.jsonl import JsonLinesReader
from headrace.formats.litdata.reader import open_litdata
from headrace.formats.loose import LooseReader
from headrace.formats.mds.reader import MdsReader
from headrace.formats.native.index import INDEX_NAME
from headrace.formats.parquet.reader import ParquetReader
from headrace.formats.reader import ReadOptions
from headrace.formats.tokens.flat import FlatReader
from headrace.formats.tokens.megatron import MegatronReader
from headrace.formats.webdataset.reader import WebDatasetReader
from headrace.storage.cache.cache import Cache, open_cache
from headrace.storage.listing import matcher
from headrace.storage.scans import Scans
from headrace.storage.store import FileInfo, Store

JSON_INDEX = "index.json"

_INDEXED_ELSEWHERE = re.compile(r"(^|/)chunk-\d+-\d+(\.zstd(:\d+)?)?\.bin$|\.mds(\.\w+)?$")
_LFS_POINTER, _LFS_POINTER_SIZES = b"version https://git-lfs", range(120, 150)
_MINOR_SHARE = 100


@dataclass(frozen=True, kw_only=True)
class Folder:
    store: Store
    cache: Cache
    options: ReadOptions
    dtype: str | None
    scans: Scans

    @staticmethod
    def of(store: Store, options: ReadOptions, dtype: str | None) -> "Folder":
        cache = open_cache(options.cache_dir, options.max_cache_size)
        plain = replace(options, storage_options=None)
        return Folder(store=store, cache=cache, options=plain, dtype=dtype, scans=options.scans())

    def open_as_listed(self, pattern: str | None) -> ForeignReader | None:
        """Loose files whose listing this node has already."""
        kept = KeptListing(self.store, pattern, self.cache)
        files, url = None if self.dtype else kept.find(), Listing(self.store, [], pattern).url
        return LooseReader(url, self.store, files, kept, self.cache) if files else None

    def open_index(self, info: FileInfo) -> ForeignReader | None:
        """None if this index.json is of some other tool."""
        index = self._load(info)
        if isinstance(index, dict) and "shards" in index:
            return MdsReader(self.store, self.cache, {info.name: index}, allow_pickle=self.options.allow_pickle)
        if isinstance(index, dict) and "chunks" in index:
            return open_litdata(self.store, self.cache, index, allow_pickle=self.options.allow_pickle)
        return None

    def open_files(self, listing: Listing) -> ForeignReader:
        if (reader := self._open_subfolders(listing)) is not None:
            return reader
        if self.dtype == "files":
            return self._open_loose(listing, "files")
        by_kind = listing.by_kind()
        _refuse_without_index(listing.url, (file.name for file in listing.files))
        if (kind := _only_kind(listing, by_kind)) in ("images", "files"):
            return self._open_loose(listing, kind)
        if not self.options.any_splits:
            listing.refuse_splits(file.name for file in by_kind[kind])
        if kind in ("parquet", "jsonl"):
            listing.note_left_out(by_kind[kind])
        reader = self._open(listing.url, kind, by_kind[kind])
        reader.files_in_0_1 = partial(self._open_as_0_1, listing.url, kind, listing.pattern or "**")
        return reader

    def _open_loose(self, listing: Listing, kind: str) -> ForeignReader:
        def chosen() -> Iterator[FileInfo]:
            for file in chain(listing.files, listing.rest or ()):
                its_kind = None if takes_all else kind_of(file.name)
                if takes_all or (its_kind == kind if kind == "images" else is_data(file.name)):
                    yield file
                elif its_kind in ("parquet", "webdataset"):
                    raise _several_formats(listing.url, [file.name, listing.files[0].name])

        takes_all, kept = names_a_type(listing.pattern), KeptListing(self.store, listing.pattern, self.cache)
        if not self.options.any_splits:
            listing.refuse_splits((file.name for file in listing.files), "images")
        if kind == "images":
            listing.note_left_out([file for file in listing.files if kind_of(file.name) == kind])
        # Only a long listing is worth keeping, and `#files` must not decide what the location means without it.
        is_kept = listing.rest and self.dtype is None
        files = kept.get(chosen, self.scans) if is_kept else FileList.of(chosen(), self.cache, self.scans)
        if not files:
            raise HeadraceError(f"{listing.url} holds no data. Check the path and the pattern.")
        return LooseReader(listing.url, self.store, files, kept, self.cache)

    def _open(self, url: str, kind: str, found: Sequence[FileInfo]) -> ForeignReader:
        files = [
            File(self.store, self.cache, i) if i.version else File.named(self.store, self.cache, i.name) for i in found
        ]
        for file in files:
            if file.size in _LFS_POINTER_SIZES and file.head(len(_LFS_POINTER)) == _LFS_POINTER:
                raise HeadraceError(f"{file.url} is a Git LFS pointer, not the data. Run `git lfs pull` there.")
        if kind == "parquet":
            return ParquetReader(url, files)
        if kind == "jsonl":
            return JsonLinesReader(url, files, self.scans)
        if kind == "webdataset":
            return WebDatasetReader(url, files, allow_pickle=self.options.allow_pickle)
        return self._open_tokens(url, files)

    def _open_as_0_1(self, url: str, kind: str, pattern: str) -> ForeignReader:
        """Release 0.1 followed no linked folder, went by suffixes alone, and took what Spark had left behind."""
        matches = matcher(pattern)
        files = [file for file in self.store.list() if matches(file.name) and kind_of(file.name) == kind]
        files = [file for file in files if kind != "parquet" or file.name.lower().endswith((".parquet", ".pq"))]
        if not files:
            raise HeadraceError(f"Release 0.1 found no data at {url}.")
        return self._open(url, kind, sorted(files, key=lambda file: file.name))

    def _load(self, info: FileInfo) -> Any:
        file = File(self.store, self.cache, info)
        if file.size > MAX_INDEX_BYTES:
            raise HeadraceError(f"{file.url} is over the limit of {MAX_INDEX_BYTES:,} bytes. Use larger shards.")
        with parsing(file.url, "its JSON"):
            return json.loads(file.read())

    def _open_subfolders(self, listing: Listing) -> ForeignReader | None:
        """Parallel MDS writers leave an index in each subfolder, and nobody need have merged them."""
        files = {info.name: info for info in listing.files}
        folders = {name.rpartition("/")[0] for name in files if name.endswith((f"/{JSON_INDEX}", f"/{INDEX_NAME}"))}
        tops = sorted(each for each in folders if folders.isdisjoint(_folders_above(each)))
        names = [name for each in tops if (name := f"{each}/{JSON_INDEX}") in files]
        loaded = survey([files[name] for name in names], self._load, "reading indexes")
        indexes = {name: each for name, each in zip(names, loaded, strict=True) if isinstance(each, dict)}
        if tops and sum("shards" in each for each in indexes.values()) == len(tops):
            outside = [name for name in files if folders.isdisjoint(_folders_above(name))]
            _refuse_without_index(listing.url, outside)
            if not self.options.any_splits:
                listing.refuse_splits(names)
            return MdsReader(self.store, self.cache, indexes, allow_pickle=self.options.allow_pickle)
        if len(names) < len(tops) or any(each.keys() & {"shards", "chunks"} for each in indexes.values()):
            raise HeadraceError(
                f"{listing.url} is not a dataset, but holds some, in {brief(tops)}. Open one of those, or join several "
                "with CombinedStreamingDataset."
            )
        return None

    def _open_tokens(self, url: str, files: Sequence[File]) -> ForeignReader:
        by_name = {file.name[:-3] + file.name[-3:].lower(): file for file in files}
        stems = sorted({name[:-4] for name in by_name if not name.endswith(".npy")})
        # A file or a glob may name only one half of each pair.
        pairs = survey(stems, partial(self._pair, by_name), "finding indexes")
        if not any(index for _, index in pairs):
            return FlatReader(url, files, self.dtype)
        for stem, (tokens, index) in zip(stems, pairs, strict=True):
            if tokens is None or index is None:
                raise damaged(url, f"it lacks {brief(stem + ('.idx' if tokens else '.bin'))}, which Megatron needs")
        bins, indexes = ([file for file in half if file] for half in zip(*pairs, strict=True))
        return MegatronReader(url, bins, indexes)

    def _pair(self, known: dict[str, File], stem: str) -> tuple[File | None, File | None]:
        def find(name: str) -> File | None:
            if name in known:
                return known[name]
            return File(self.store, self.cache, info) if (info := self.store.stat(name)) else None

        return find(f"{stem}.bin"), find(f"{stem}.idx")


def _refuse_without_index(url: str, names: Iterable[str]) -> None:
    if name := next(filter(_INDEXED_ELSEWHERE.search, names), None):
        raise HeadraceError(
            f"{url} has {brief(name)}, a file of LitData or MDS, without the {JSON_INDEX} that lists it. "
            "Open the folder that has the index, or let the writer finish."
        )


def _only_kind(listing: Listing, by_kind: dict[str | None, list[FileInfo]]) -> str:
    """With "files", each file is a sample."""
    url, known = listing.url, {kind: files for kind, files in by_kind.items() if kind}
    sizes = {kind: sum(file.size for file in files) for kind, files in known.items()}
    kinds = [kind for kind in known if kind in INDEXED_KINDS]
    # A tokenizer or an array of statistics beside far more data is not the dataset.
    if "tokens" in kinds and sizes["tokens"] * _MINOR_SHARE < max(sizes.values()):
        kinds.remove("tokens")
    if len(kinds) > 1:
        raise _several_formats(url, [known[kind][0].name for kind in kinds])
    if kinds:
        return kinds[0]
    if names_a_type(listing.pattern):
        return "jsonl" if list(by_kind) == ["jsonl"] else "files"
    count, others = sum(map(len, known.values())), [file for file in by_kind.get(None, ()) if is_data(file.name)]
    # Folders of pictures often come with a table or a note, or a caption for each.
    if listing.rest or 2 * len(known.get("images", ())) >= max(count, len(others), 1):
        return "images"
    if "jsonl" in known and len(known["jsonl"]) >= len(others) and known.keys().isdisjoint(("csv", "images")):
        # A .json beside other JSON Lines is more often a note on them than more of them.
        if len(examples := {file.name.lower().endswith(".json"): file.name for file in known["jsonl"]}) > 1:
            raise _several_formats(url, [examples[False], examples[True]])
        return "jsonl"
    if len(known) + bool(others) > 1:
        raise _several_formats(url, [files[0].name for files in (*known.values(), others) if files])
    if known.keys() & {"csv", "text"}:
        raise HeadraceError(
            f"{url} holds rows or lines of text, which can't be read in place. Write a dataset from them, and open "
            f"that. Or, if each file is one sample, end the location in #files.\n\n"
            f"    headrace optimize {_quoted(url)} OUTPUT"
        )
    raise HeadraceError(
        f"{url} is not a dataset in a known format. headrace looked for its own {INDEX_NAME}, an {JSON_INDEX} of "
        "LitData or MDS, pictures, and .parquet, .jsonl, .tar, .bin, .idx and .npy files. If each file is one sample, "
        "name their type, as in /**/*.wav, or end the location in #files. Or write a dataset with optimize()."
    )


def _several_formats(url: str, names: list[str]) -> HeadraceError:
    examples, glob = " and ".join(map(brief, names)), brief(f"/**/*{''.join(PurePosixPath(names[0]).suffixes[-2:])}")
    return HeadraceError(f"{url} has files of several formats: {examples}. Choose one kind with a glob, as in {glob}.")


def _folders_above(name: str) -> list[str]:
    return [name[:place] for place, letter in enumerate(name) if letter == "/"]


def _quoted(url: str) -> str:
    """For a shell. Control characters are spelt out, so that they never reach a terminal."""
    if url.isprintable():
        return shlex.quote(url)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in url.encode(errors="surrogateescape")) + "'"
