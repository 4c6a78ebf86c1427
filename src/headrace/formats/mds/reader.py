"""MosaicML's MDS shards: a count, offsets, a copy of the column settings, and records."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from headrace.errors import HeadraceError, brief
from headrace.formats.common.base import ForeignReader, by_group, distinct, pieces_of
from headrace.formats.common.decompression import require_codec, unpack
from headrace.formats.common.faults import MAX_UNPACKED_BYTES, checked_count, checked_name, damaged, parsing, too_large
from headrace.formats.common.files import Derived, File, Stored
from headrace.formats.common.records import (
    LARGE_BYTES,
    OFFSET_BYTES,
    VARIABLE,
    LargeRecords,
    Records,
    as_dicts,
    follow_offsets,
    spans,
)
from headrace.formats.common.values import StoredField
from headrace.formats.mds.encodings import field_of
from headrace.formats.reader import Columns, Segment
from headrace.order import Ints
from headrace.storage.blobs import Blob
from headrace.storage.cache.cache import Cache
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader
from headrace.storage.store import Store

_VERSION = 2
_XXHASHES = ("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32")
# The quickest first. The SHAKE algorithms have no one length of digest.
_HASHES = (*_XXHASHES, "sha1", *sorted(name for name in hashlib.algorithms_available if "shake" not in name))


@dataclass(frozen=True)
class _Listed:
    """What the index says of a file."""

    name: str
    size: int
    hash: tuple[str, str] | None
    """An algorithm, and the digest of the whole file."""

    def check_size(self, file: File) -> None:
        if file.size != self.size:
            raise damaged(file.url, f"it is truncated or replaced: it has {file.size:,} bytes, not {self.size:,}")

    def verified(self, url: str, content: bytes) -> bytes:
        if self.hash:
            name, digest = self.hash
            hasher = getattr(xxhash, name)(content) if name in _XXHASHES else hashlib.new(name, content)
            if hasher.hexdigest() != digest.lower():
                raise damaged(url, f"it does not match its {name} hash in the index")
        return content


@dataclass(frozen=True)
class _Shard:
    count: int
    schema: int
    raw: _Listed
    packed: _Listed | None
    codec: str

    @property
    def contents(self) -> str:
        return f"{self.raw.hash} {self.packed and self.packed.size}" if self.is_one_unit else ""

    @property
    def is_one_unit(self) -> bool:
        """A hash vouches only for the whole file."""
        return bool(self.packed or self.raw.hash)


@dataclass(frozen=True)
class _Schema:
    fields: Mapping[str, tuple[int, StoredField]]
    sizes: Ints

    def chosen(self, columns: Columns) -> dict[str, tuple[int, StoredField]]:
        return {name: self.fields[name] for name in columns or self.fields if name in self.fields}


class MdsReader(ForeignReader):
    def __init__(self, store: Store, cache: Cache, indexes: Mapping[str, Any], *, allow_pickle: bool) -> None:
        """`indexes` has the content of each index.json by its name: one, or one for each writer's subfolder."""
        shards: list[_Shard] = []
        numbers: dict[tuple[Any, ...], int] = {}
        self._schemas: list[_Schema] = []
        for name, index in indexes.items():
            with parsing(url := store.url_of(name), "its list of shards"):
                _check_kind(url, index)
                for entry in index["shards"]:
                    _check_kind(url, entry)
                    key = tuple(tuple(entry[f"column_{each}"]) for each in ("names", "encodings", "sizes"))
                    if numbers.setdefault(key, len(numbers)) == len(self._schemas):
                        self._schemas.append(_schema(store.url, key, allow_pickle))
                    shards.append(_shard(url, name[: name.rfind("/") + 1], entry, numbers[key]))
        segments = [Segment(each.count, each.raw.size, each.raw.name, each.contents) for each in shards]
        super().__init__(store.url, segments, (each.count for each in shards))
        self.fields = {name: [field.type_name] for each in self._schemas for name, (_, field) in each.fields.items()}
        self.unit_edges = distinct(self._edges) if any(each.is_one_unit for each in shards) else None
        self._is_in_place = store.fast_path("") is not None and not any(each.packed for each in shards)
        self.wants_hints = not self._is_in_place
        self._has_ranged_shards = not all(each.is_one_unit for each in shards)
        self._counts = np.diff(self._edges)
        self._schema_numbers = np.array([each.schema for each in shards], np.int64)
        self._ranges = RangeReader(len(shards), partial(_open_shard, store, cache, shards), cache)
        self._probed = self._ranges if shards and not shards[0].is_one_unit else None

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        shards, numbers = self._locate(ids)

        def read_alike(schema: int, places: Ints) -> list[Any]:
            records = self._records(self._schemas[schema], shards[places], numbers[places], hints)
            chosen = self._schemas[schema].chosen(columns)
            return as_dicts(list(chosen), [records.values(*each) for each in chosen.values()], len(places))

        return by_group(self._schema_numbers[shards], read_alike)

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any | None:
        shards, numbers = self._locate(ids)
        schemas = self._schema_numbers[shards]
        if (schemas != schemas[0]).any():
            return None
        schema = self._schemas[schemas[0]]
        records = self._records(schema, shards, numbers, hints)
        return {name: records.stack(*each) for name, each in schema.chosen(columns).items()}

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        shards, firsts, counts = pieces_of(self._edges, starts, stops)
        # Following the offsets of a shard that is one unit would only download it, and outside the queue.
        follow = follow_offsets if self._has_ranged_shards else None
        self._ranges.expect(shards, OFFSET_BYTES * (firsts + 1), OFFSET_BYTES * (counts + 1), follow)

    def _records(self, schema: _Schema, shards: Ints, numbers: Ints, hints: ReadHints) -> Records | LargeRecords:
        starts, sizes = spans(self._ranges, shards, numbers, self._counts[shards], hints)
        if self._is_in_place and sizes.sum() >= LARGE_BYTES * len(sizes):
            return LargeRecords(self._ranges, shards, starts, sizes, schema.sizes)
        content = self._ranges.read(shards, starts, sizes, hints)
        return Records(content, sizes, schema.sizes, lambda place: self._ranges.blob(int(shards[place])).url)


def _check_kind(url: str, entry: Any) -> None:
    if entry["version"] != _VERSION:
        raise HeadraceError(
            f"{url} has MDS version {brief(entry['version'])}, and headrace reads version {_VERSION}. Upgrade headrace."
        )
    if entry.get("format", "mds") != "mds":
        raise HeadraceError(
            f"{url} has shards in the format {brief(entry['format'])}, and headrace reads only 'mds'. "
            "Give the shards themselves to `headrace optimize`."
        )


def _schema(url: str, settings: Sequence[Sequence[Any]], allow_pickle: bool) -> _Schema:
    fields, sizes = {}, []
    for number, (name, encoding, size) in enumerate(zip(*settings, strict=True)):
        fields[str(name)] = number, field_of(url, name, encoding, allow_pickle)
        sizes.append(VARIABLE if size is None else checked_count(size))
    return _Schema(fields, np.array(sizes, np.int64))


def _shard(url: str, folder: str, entry: Any, schema: int) -> _Shard:
    count, raw = checked_count(entry["samples"]), _listed(url, folder, entry["raw_data"])
    if raw.size > MAX_UNPACKED_BYTES and entry["compression"]:
        raise too_large(f"{brief(raw.name)} in {url}")
    if OFFSET_BYTES * (count + 2) > raw.size:
        raise damaged(url, f"it gives {brief(raw.name)} {count:,} samples in only {raw.size:,} bytes")
    if not entry["compression"]:
        return _Shard(count, schema, raw, None, "")
    require_codec(url, codec := entry["compression"].partition(":")[0])
    return _Shard(count, schema, raw, _listed(url, folder, entry["zip_data"]), codec)


def _listed(url: str, folder: str, entry: Any) -> _Listed:
    hashes = entry.get("hashes") or {}
    best = next((name for name in _HASHES if name in hashes), None)
    if hashes and best is None:
        raise HeadraceError(f"{url} has only hashes that headrace does not know: {brief(list(hashes))}. Use sha1.")
    name = folder + checked_name(url, entry["basename"])
    return _Listed(name, checked_count(entry["bytes"]), (best, str(hashes[best])) if best else None)


def _open_shard(store: Store, cache: Cache, shards: Sequence[_Shard], number: int) -> Blob:
    shard = shards[number]
    # Mosaic's loader unpacks a local shard beside itself, and may delete the original.
    file = File.listed_in_index(store, cache, *(each.name for each in (shard.packed, shard.raw) if each))
    is_packed = shard.packed is not None and file.name == shard.packed.name
    (shard.packed if shard.packed and is_packed else shard.raw).check_size(file)
    what, content = f"mds {shard}", partial(_whole_shard, file, shard, is_packed)
    if is_packed or (shard.is_one_unit and not file.is_local):
        return Derived(file, what, shard.raw.size, content)
    if shard.raw.hash:
        file.derive(f"{what} verified", lambda: content()[:OFFSET_BYTES])
    _check_count(file, shard, file.head(OFFSET_BYTES))
    return Stored(file)


def _whole_shard(file: File, shard: _Shard, is_packed: bool) -> bytes:
    def checked(content: bytes) -> bytes:
        if shard.packed and is_packed:
            content = unpack(file.url, shard.codec, shard.packed.verified(file.url, content), shard.raw.size)
        _check_count(file, shard, content)
        return shard.raw.verified(file.url, content)

    # With a hash, bytes that were spoilt on the way can be told from the right ones, and are asked for again.
    return file.store.read_checked(file.name, 0, file.size, checked) if shard.raw.hash else checked(file.read())


def _check_count(file: File, shard: _Shard, head: bytes) -> None:
    if (count := int.from_bytes(head[:OFFSET_BYTES], "little")) != shard.count:
        raise damaged(file.url, f"it has {count:,} samples, and the index says {shard.count:,}")
