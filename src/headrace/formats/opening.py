"""Recognise the format of a location, and open it."""

import os
from collections.abc import Sequence
from functools import partial

import xxhash

from headrace.errors import HeadraceError
from headrace.formats.native.index import INDEX_NAME, JOB_NAME, is_chunk_name, read_index
from headrace.formats.native.reader import NativeReader
from headrace.formats.reader import Pin, Reader, ReadOptions
from headrace.formats.recognising import JSON_INDEX, Folder, kind_of, until_sure
from headrace.storage.cache.cache import open_cache
from headrace.storage.listing import Place, matching, visible
from headrace.storage.locations import Location, open_store
from headrace.storage.store import FileInfo, Store


def open_reader(location: Location, options: ReadOptions) -> Reader:
    """`location` is a folder, a file, the prefix of a Megatron pair, a glob, or a list of shards in braces."""
    if not isinstance(location, str | os.PathLike) or not isinstance(os.fspath(location), str):
        open_store(location)  # It says what is wrong.
    place = Place.parse(os.fspath(location))
    open_files = partial(_open_files, place, options)
    if pattern := place.as_pattern():
        store = open_store(pattern[0], options.storage_options)
        if not (files := matching(store, pattern[1])):
            raise HeadraceError(f"No file matches {store.url_of(pattern[1])}. Check the path and the pattern.")
        return open_files(store, store.url_of(pattern[1]), files)
    above = place.as_file()
    if above and above[1] in (INDEX_NAME, JSON_INDEX):
        return _open_folder(place, options, open_store(above[0], options.storage_options))
    if above and kind_of(above[1]) and (reader := _open_file(place, options, *above)):
        return reader
    return _open_folder(place, options, open_store(place.location, options.storage_options))


def _open_folder(place: Place, options: ReadOptions, store: Store) -> Reader:
    if index := read_index(store):
        return _pinned(NativeReader(store, index, options), store)
    if (info := store.stat(JSON_INDEX)) and (reader := _folder(place, options, store, store.url).open_index(info)):
        return _pinned(reader, store)
    above = place.as_file()
    # A web server can't be asked what a folder holds, so the prefix is tried first.
    if above and store.url.startswith("http") and (pair := _open_file(place, options, above[0], f"{above[1]}.idx")):
        return pair
    files = until_sure(visible(store.list()))
    if any(is_chunk_name(file.name) or file.name == JOB_NAME for file in files):
        raise HeadraceError(
            f"The dataset at {store.url} is unfinished: it has no {INDEX_NAME} yet. "
            "Wait for optimize() to end, or run it again if it was stopped."
        )
    if files:
        return _open_files(place, options, store, store.url, files)
    for name in (f"{above[1]}.idx", above[1]) if above else ():
        if above and (single := _open_file(place, options, above[0], name)):
            return single
    raise HeadraceError(
        f"There is no dataset at {store.url}: the folder is missing or holds no files. "
        "Check the path, or write a dataset there with optimize()."
    )


def _open_file(place: Place, options: ReadOptions, folder: str, name: str) -> Reader | None:
    store = open_store(folder, options.storage_options)
    info = store.stat(name)
    return _open_files(place, options, store, store.url_of(name), [info]) if info else None


def _open_files(place: Place, options: ReadOptions, store: Store, url: str, files: Sequence[FileInfo]) -> Reader:
    return _pinned(_folder(place, options, store, url).open_files(files), store, files)


def _folder(place: Place, options: ReadOptions, store: Store, url: str) -> Folder:
    cache = open_cache(options.cache_dir, options.max_cache_size)
    return Folder(store=store, cache=cache, url=url, allow_pickle=options.allow_pickle, dtype=place.dtype)


def _pinned(reader: Reader, store: Store, files: Sequence[FileInfo] | None = None) -> Reader:
    """On the Hub, a file's version is a hash of its content."""
    if commit := getattr(store, "commit", None):
        data = sorted((each.name, each.version) for each in files or visible(store.list()) if each.name[-3:] != ".md")
        reader.pin = Pin(commit, xxhash.xxh3_64_hexdigest(ascii(data).encode()))
    return reader
