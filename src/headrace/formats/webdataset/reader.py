"""WebDataset shards: tar archives in which consecutive members with one key make a sample.

A shard has no index, so each node scans it once, and keeps in its cache where the samples start and stop.
"""

import io
import json
import re
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from headrace.errors import HeadraceError, brief
from headrace.formats.common import values
from headrace.formats.common.base import PROBE_BYTES, ForeignReader, distinct, edges_of, numbers_at, pieces_of
from headrace.formats.common.decompression import codec_of, unpack, unpacking
from headrace.formats.common.faults import MAX_UNPACKED_BYTES, too_large
from headrace.formats.common.files import Derived, File, Stored, Window, survey
from headrace.formats.common.images import PICTURE_SUFFIXES, open_image
from headrace.formats.common.look_ahead import LookAhead, Spans
from headrace.formats.reader import Columns, Segment
from headrace.formats.webdataset import tar
from headrace.order import Ints
from headrace.storage.blobs import Blob
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.ranges import RangeReader

_KEY = "__key__"
_METADATA = re.compile(r"__[^/]*__(/|$)")
_ROW_BYTES = 16
_FACTS = struct.Struct("<qqQ")
_HASHED_SAMPLES = 16
_SCAN_BYTES, _LOCAL_SCAN_BYTES = 1 << 22, 1 << 14
_PICKLED = ("pkl", "pickle", "pyd", "pth")


class _Archive(NamedTuple):
    file: File
    samples: int
    size: int
    """Unpacked."""
    in_first_archive: int
    digest: int
    codec: str | None


class WebDatasetReader(ForeignReader):
    def __init__(self, url: str, files: Sequence[File], *, allow_pickle: bool) -> None:
        shards = survey(files, _summarize, "scanning tar shards")
        segments = [Segment(s.samples, s.size, s.file.name, f"{s.digest:x}", s.in_first_archive) for s in shards]
        super().__init__(url, segments, (each.samples for each in shards))
        self.unit_edges = distinct(self._edges) if any(each.codec for each in shards) else None
        self.wants_hints = not files[0].is_local or self.unit_edges is not None
        self._shards, self._allow_pickle = shards, allow_pickle
        self._tables = RangeReader(len(shards), partial(_open_table, shards), files[0].cache)
        self._archives = RangeReader(len(shards), partial(_open_archive, shards), files[0].cache)
        self._look_ahead = LookAhead(self._tables, self._archives)

    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        shards, numbers = self._locate(ids)
        starts, stops = numbers_at(self._tables, shards, _ROW_BYTES * numbers, "<i8", 2, hints).T
        content = self._archives.read(shards, starts, stops - starts, hints).data
        spans = zip(shards.tolist(), pairwise(edges_of(stops - starts).tolist()), strict=True)
        return [self._sample(self._shards[shard].file.url, content[a:b], columns) for shard, (a, b) in spans]

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:
        self._look_ahead.expect(partial(_spans, *pieces_of(self._edges, starts, stops)))

    def _sample(self, url: str, content: memoryview, columns: Columns) -> dict[str, Any]:
        sample: dict[str, Any] = {}
        found = tar.members(url, lambda start, count: bytes(content[start : start + count]), len(content))
        for key, name, member in _fields(found):
            sample[_KEY] = key
            if columns is None or name in columns:
                sample[name] = self._decode(name, content[member.start : member.stop])
        return sample if columns is None else {name: sample[name] for name in columns if name in sample}

    def _decode(self, name: str, data: memoryview) -> Any:
        extension = name.rpartition(".")[2]
        if extension in _PICKLED and not (extension == "pth" and self._allow_pickle):
            return values.pickled(self.url, name, self._allow_pickle).decode(data)
        if extension not in ("npy", "npz"):
            return _DECODERS.get(extension, bytes)(data)
        try:
            loaded = np.load(io.BytesIO(data), allow_pickle=self._allow_pickle)
            return loaded if isinstance(loaded, np.ndarray) else _unzipped(self.url, loaded)
        except ValueError as error:
            if "allow_pickle" in str(error) and bytes(data[:2]) in (b"\x93N", b"PK"):
                raise values.pickle_refused(self.url, name) from None
            raise


def _unzipped(url: str, archive: Any) -> dict[str, Any]:
    if sum(each.file_size for each in archive.zip.infolist()) > MAX_UNPACKED_BYTES:
        raise too_large(f"A .npz member of {url}")
    return dict(archive)


def _integer(data: memoryview) -> int:
    return int(str(data, "utf-8-sig"))


_DECODERS: dict[str, values.Decode] = {
    **dict.fromkeys(["txt", "text", "transcript"], values.text),
    **dict.fromkeys(["cls", "cls2", "index", "inx", "id"], _integer),
    **dict.fromkeys(["json", "jsn"], values.from_json),
    **dict.fromkeys(PICTURE_SUFFIXES, open_image),
}


def _fields(members: Iterator[tar.Member]) -> Iterator[tuple[str, str, tar.Member]]:
    """Each member that belongs to a sample, with its key and the name of its field."""
    for member in members:
        folder, slash, base = member.name.rpartition("/")
        stem, dot, name = base.partition(".")
        # With no stem, it is a hidden file, such as those that tar adds on macOS.
        if stem and dot and not _METADATA.match(member.name):
            yield folder + slash + stem, name.lower(), member


def _summarize(file: File) -> _Archive:
    def summary() -> bytes:
        table = file.derive("tar table", partial(_scan, file))
        facts = _FACTS.unpack(table[-_FACTS.size :])
        return json.dumps([(len(table) - _FACTS.size) // _ROW_BYTES, *facts, codec_of(file.head(tar.BLOCK))]).encode()

    return _Archive(file, *json.loads(file.derive("tar summary", summary)))


def _scan(file: File) -> bytes:
    """The start and stop of each sample, and then `_FACTS`."""
    codec = codec_of(file.head(tar.BLOCK))
    window = Window(file.read, 0, file.size, _LOCAL_SCAN_BYTES if file.is_local and not codec else _SCAN_BYTES)
    size = 0

    def read(start: int, count: int) -> bytes:
        nonlocal size
        if codec is None:
            size = window.seek(start)
        elif start + count > MAX_UNPACKED_BYTES:
            raise too_large(file.url)
        while size < start and (passed := stream.read(min(start - size, _SCAN_BYTES))):
            size += len(passed)
        data: bytes = stream.read(count)
        size += len(data)
        return data

    with unpacking(file.url, codec, window) as stream:
        edges, in_first_archive, digest = _find_samples(file.url, read)
    return np.array(edges, "<i8").tobytes() + _FACTS.pack(size if codec else file.size, in_first_archive, digest)


def _find_samples(url: str, read: Callable[[int, int], bytes]) -> tuple[list[int], int, int]:
    """Their edges, how many of them come before the first closing block, and a hash of the first ones."""
    edges: list[int] = []
    seen: dict[tuple[int, str], set[str]] = {}
    digest, in_first_archive = xxhash.xxh3_64(), 0
    fields = _fields(tar.members(url, read))
    for key, group in groupby(fields, lambda field: (field[2].archive, field[0])):
        names: set[str] = set()
        for _, name, member in group:
            if member.is_link:
                raise HeadraceError(
                    f"{brief(member.name)} in {url} is a link, so its sample would lack it. Pack the shard with "
                    "`tar --dereference --hard-dereference`."
                )
            if name in names:
                raise HeadraceError(f"{url} has {brief(member.name)} twice in a row. Give each sample its own key.")
            edges += [] if names else [member.first_header, 0]
            names.add(sys.intern(name))
            edges[-1] = member.stop
            if len(edges) <= 2 * _HASHED_SAMPLES:
                digest.update(read(member.start, min(member.stop - member.start, PROBE_BYTES)))
        if key in seen and names.isdisjoint(seen[key]):
            raise HeadraceError(
                f"The members of {brief(key[1])} in {url} do not follow each other, so they would be half samples. "
                "Pack the shard with `tar --sort=name`. A run that began on it goes on from its weights alone."
            )
        seen[key], in_first_archive = names, in_first_archive + (key[0] == 0)
    return edges, in_first_archive, digest.intdigest()


def _open_table(shards: Sequence[_Archive], number: int) -> Blob:
    shard = shards[number]
    return Derived(shard.file, "tar table", _ROW_BYTES * shard.samples + _FACTS.size, partial(_scan, shard.file))


def _open_archive(shards: Sequence[_Archive], number: int) -> Blob:
    file, _, size, _, _, codec = shards[number]
    if codec is None:
        return Stored(file)
    return Derived(file, "unpacked", size, lambda: unpack(file.url, codec, file.read(), size))


def _spans(shards: Ints, firsts: Ints, counts: Ints, tables: RangeReader[Any]) -> Spans:
    at = np.concatenate([_ROW_BYTES * firsts, _ROW_BYTES * (firsts + counts) - 8])
    starts, stops = numbers_at(tables, np.tile(shards, 2), at, "<i8").reshape(2, -1)
    return shards, starts, stops - starts
