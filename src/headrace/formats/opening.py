"""Recognise the format of a location, and open it."""

import os
from collections.abc import Sequence

import xxhash

from headrace.errors import HeadraceError
from headrace.formats.finding import Listing, kind_of
from headrace.formats.loose import LooseReader
from headrace.formats.native.index import INDEX_NAME, JOB_NAME, is_chunk_name, read_index
from headrace.formats.native.reader import NativeReader
from headrace.formats.reader import Pin, Reader, ReadOptions
from headrace.formats.recognising import JSON_INDEX, Folder
from headrace.storage.cache.cache import open_cache
from headrace.storage.listing import ParsedLocation, files_in
from headrace.storage.locations import Location, open_store
from headrace.storage.store import FileInfo, Store


def open_reader(location: Location, options: ReadOptions) -> Reader:
    """`location` is a folder, a file, the prefix of a Megatron pair, a glob, or a list of shards in braces."""
    reader = _open(location, options)
    reader.cache, reader.scans = open_cache(options.cache_dir, options.max_cache_size), options.scans()
    return reader


def _open(location: Location, options: ReadOptions) -> Reader:
    if not isinstance(location, str | os.PathLike) or not isinstance(os.fspath(location), str):
        open_store(location)  # It says what is wrong.
    place = ParsedLocation.parse(os.fspath(location))
    if pattern := place.as_pattern(options.storage_options):
        if pattern[1] == "**" and pattern[0].stat(JSON_INDEX):
            return _open_folder(place, options, pattern[0])
        if listed := Folder.of(pattern[0], options, place.dtype).open_as_listed(pattern[1]):
            return _pinned(listed, pattern[0])
        if not (listing := Listing.of(*pattern)).files:
            raise HeadraceError(f"No file matches {listing.url}. Check the path and the pattern.")
        return _open_files(place, options, listing)
    above = place.as_file()
    if above and above[1] in (INDEX_NAME, JSON_INDEX):
        return _open_folder(place, options, open_store(above[0], options.storage_options))
    if above and kind_of(above[1]) and (reader := _open_file(place, options, *above)) is not None:
        return reader
    return _open_folder(place, options, open_store(place.location, options.storage_options))


def _open_folder(place: ParsedLocation, options: ReadOptions, store: Store) -> Reader:
    if index := read_index(store):
        return _pinned(NativeReader(store, index, options), store)
    info = store.stat(JSON_INDEX)
    if info and (reader := Folder.of(store, options, place.dtype).open_index(info)) is not None:
        return _pinned(_versioned(reader, [info]), store)
    above = place.as_file()
    # A web server can't be asked what a folder holds, so the prefix is tried first.
    if above and store.url.startswith("http") and (pair := _open_file(place, options, above[0], f"{above[1]}.idx")):
        return pair
    if reader := Folder.of(store, options, place.dtype).open_as_listed(None):
        return _pinned(reader, store)
    listing = Listing.of(store)
    if any(is_chunk_name(file.name) or file.name == JOB_NAME for file in listing.files):
        raise HeadraceError(
            f"The dataset at {store.url} is unfinished: it has no {INDEX_NAME} yet. "
            "Wait for optimize() to end, or run it again if it was stopped."
        )
    if listing.files:
        return _open_files(place, options, listing)
    for name in (f"{above[1]}.idx", above[1]) if above else ():
        if above and (single := _open_file(place, options, above[0], name)) is not None:
            return single
    raise HeadraceError(
        f"There is no dataset at {store.url}: the folder is missing or holds no files. "
        "Check the path, or write a dataset there with optimize()."
    )


def _open_file(place: ParsedLocation, options: ReadOptions, folder: str, name: str) -> Reader | None:
    store = open_store(folder, options.storage_options)
    info = store.stat(name)
    return _open_files(place, options, Listing(store, [info], name)) if info else None


def _open_files(place: ParsedLocation, options: ReadOptions, listing: Listing) -> Reader:
    reader = Folder.of(listing.store, options, place.dtype).open_files(listing)
    if isinstance(reader, LooseReader):
        return _pinned(reader, listing.store)
    return _pinned(_versioned(reader, listing.files), listing.store, listing.files)


def _versioned(reader: Reader, files: Sequence[FileInfo]) -> Reader:
    facts = reader.url, [(each.name, each.size, each.version) for each in files], [s.digest for s in reader.segments]
    reader.version = xxhash.xxh3_128_hexdigest(ascii(facts).encode())
    return reader


def _pinned(reader: Reader, store: Store, files: Sequence[FileInfo] | None = None) -> Reader:
    """On the Hub, a file's version is a hash of its content."""
    if commit := getattr(store, "commit", None):
        files = reader.files if isinstance(reader, LooseReader) else files
        data = sorted((each.name, each.version) for each in files or files_in(store) if each.name[-3:] != ".md")
        reader.pin = Pin(commit, xxhash.xxh3_64_hexdigest(ascii(data).encode()))
    return reader
