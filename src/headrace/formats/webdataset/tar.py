"""The members of a tar archive. `tarfile` would be ten times as slow, and this runs for every sample."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.formats.common.faults import damaged

BLOCK = 512

_MAX_EXTRA_HEADER_BYTES = 1 << 20
_END = bytes(BLOCK)
_FILE_TYPES = b"0\0007"
_LINK_TYPES = b"12"
_WITHOUT_DATA = b"123456"
_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_LINK, _SPARSE = b"xgLKS"


class Member(NamedTuple):
    name: str
    first_header: int
    start: int
    stop: int
    archive: int
    """How many closing blocks came before it."""
    is_link: bool


def members(url: str, read: Callable[[int, int], bytes], size: int | None = None) -> Iterator[Member]:
    """The files and links, to the end, or up to `size` in a part that is known to be whole.

    Archives that were joined with `cat` are read as one.

    `read(start, count)` is called with rising starts, and gives fewer bytes only at the end.
    """
    place = first_header = closings = 0
    is_closed = False
    extra: dict[bytes, bytes] = {}
    while size is None or place < size:
        header = read(place, BLOCK)
        if header == _END or (is_closed and not header.strip(b"\0")):
            if len(header) < BLOCK:
                return
            place = first_header = place + BLOCK
            closings, is_closed = closings + 1, True
            continue
        is_closed = False
        try:
            if len(header) < BLOCK:
                raise damaged(url, "it is truncated: it ends before its closing block")
            # The checksum counts its own place as spaces. Half of Adler-32 is 1 + the bytes' sum, and far quicker.
            if zlib.adler32(header) & 0xFFFF != (_number(header[148:156]) + sum(header[148:156]) - 255) % 65521:
                raise ValueError
            kind, length, start = header[156], _number(header[124:136]), place + BLOCK
            if kind in (_PAX, _LONG_NAME):
                if length > _MAX_EXTRA_HEADER_BYTES:
                    raise ValueError
                data = read(start, length)
                extra |= _pax_records(data) if kind == _PAX else {b"path": data.rstrip(b"\0")}
            elif kind not in (_GLOBAL_PAX, _LONG_LINK):
                length = 0 if kind in _WITHOUT_DATA else int(extra.get(b"size", length))
            if length < 0:
                raise ValueError
        except ValueError:
            raise damaged(url, f"it is truncated, or has no valid tar header at byte {place:,}") from None
        place = start + length + -length % BLOCK
        if kind == _SPARSE or b"GNU.sparse.major" in extra or b"GNU.sparse.size" in extra:
            raise HeadraceError(f"{url} has a sparse member, which headrace can't read. Pack it without --sparse.")
        if kind not in (_PAX, _LONG_NAME, _LONG_LINK):
            if kind in _FILE_TYPES or kind in _LINK_TYPES:
                name = extra.get(b"path") or _name(header)
                text = name.decode(errors="surrogateescape")
                yield Member(text, first_header, start, start + length, closings, kind in _LINK_TYPES)
            first_header, extra = place, {}


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
    return prefix + b"/" + name if prefix else name


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # How GNU tar writes what does not fit in octal.
        return int.from_bytes(field[1:], "big")
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records, place = {}, 0
    while place < len(data):
        space = data.index(b" ", place)
        stop = place + int(data[place:space])
        if not space < stop <= len(data):
            raise ValueError
        key, _, records[key] = data[space + 1 : stop - 1].partition(b"=")
        place = stop
    return records
