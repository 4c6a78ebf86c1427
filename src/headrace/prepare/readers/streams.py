"""A local or remote file as bytes, and as lines of text, whatever its compression and byte order mark."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.stages.work import BadFileError
from headrace.storage.stores.local import explained

MAX_LINE_LENGTH = 256_000_000

_REMOTE_BUFFER_BYTES = 8_000_000
# zstd unpacks all that it is fed, to 32,768 times the size at most.
_ZSTD_STEP_BYTES = 4096
_ZSTD_MAX_WINDOW = 1 << 31
_ZSTD_START = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {b"PK\3\4": "a zip archive or an Excel workbook", b"\xd0\xcf\x11\xe0": "an Excel workbook"}
_UNDECODED = re.compile("[\udc80-\udcff]")


def open_bytes(file: Path | RemoteFile) -> "io.BufferedReader[Any]":
    if isinstance(file, RemoteFile):
        return io.BufferedReader(_Ranges(file), _REMOTE_BUFFER_BYTES)
    with explained("read", file):
        return open(file, "rb")


def lines_of(file: Path | RemoteFile, encoding: str) -> Iterator[str]:
    """Each ends in "\\n", however the file ends its lines. The last may have no end."""
    number = 0
    with open_bytes(file) as raw:
        try:
            content = io.BufferedReader(_unpacked(raw))
            text = io.TextIOWrapper(content, _encoding_of(content.peek(4), encoding), "surrogateescape")
            while line := text.readline(MAX_LINE_LENGTH + 1):
                number += 1
                if len(line) > MAX_LINE_LENGTH:
                    raise BadFileError(f"line {number} is longer than {MAX_LINE_LENGTH:,} characters. Split it.")
                if not line.isascii() and _UNDECODED.search(line):
                    raise UnicodeError
                yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError:
            raise BadFileError(
                f"line {max(number, 1)} is not valid {encoding}. Name the file's encoding, as in --encoding cp1252."
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise BadFileError(
                f"it is damaged or cut short after line {number} ({error}). Copy or download it again."
            ) from None


def _unpacked(raw: "io.BufferedReader[Any]") -> Any:
    """By content, not by name: browsers unpack files and leave them called .gz."""
    start = raw.peek(10)[:10]
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if _ZSTD_START.match(start):
        return _Zstd(raw)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(raw)
    return bz2.BZ2File(raw) if re.match(rb"BZh\d1AY&SY", start) else raw


def _encoding_of(start: bytes, given: str) -> str:
    if kind := _NOT_TEXT.get(start[:4]):
        raise BadFileError(f"it is {kind}, not text. Unpack it, or save it as CSV.")
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if b"\0" in start[:4] and given == "utf-8":
        raise BadFileError("it is not UTF-8 text. If it is UTF-16, add --encoding utf-16-le.")
    return given


class _Zstd(io.RawIOBase):
    """Unlike the library's own reader, this one notices a file that ends in the middle of a frame."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._pieces = self._unpack(packed)
        self._piece = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._piece = self._piece or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._piece))
        buffer[:size], self._piece = self._piece[:size], self._piece[size:]
        return size

    @staticmethod
    def _unpack(packed: IO[bytes]) -> Iterator[bytes]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_MAX_WINDOW)
        frame, data = None, b""
        while data := data or packed.read(_ZSTD_STEP_BYTES):
            frame = frame or decompressor.decompressobj()
            if piece := frame.decompress(data):
                yield piece
            frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame is not None:
            raise EOFError("the last frame is incomplete")


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._place = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._file.size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._place, self._place + len(buffer))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)
