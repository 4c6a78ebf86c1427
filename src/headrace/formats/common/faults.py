"""The limits and the errors that all foreign formats share."""

from collections.abc import Iterator
from contextlib import contextmanager
from struct import error as StructError
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.storage.store import DamagedFileError

MAX_UNPACKED_BYTES = 4_000_000_000
"""Of one shard, chunk or row group. Offsets of 32 bits, which these formats use, reach little further."""
MAX_INDEX_BYTES = 1_000_000_000
MAX_DEPTH = 64
_MAX_COUNT = 1 << 40


class BadFileError(HeadraceError):
    """A row or a file makes no sense. The message says why, and whoever reports it adds the file and the row."""


def damaged(url: str, how: str) -> HeadraceError:
    return DamagedFileError(f"{url} is damaged: {how}. Restore it from a copy.")


def too_large(url: str) -> HeadraceError:
    return BadFileError(
        f"{url} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes in one piece, which is the limit. "
        "Write it again in smaller shards or row groups."
    )


@contextmanager
def parsing(url: str, what: str) -> Iterator[None]:
    """For code that takes a file's structure on trust: whatever goes wrong in it, the file is to blame."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, StructError, TypeError, ValueError) as error:
        raise damaged(url, f"{what} can't be parsed ({type(error).__name__}: {brief(str(error))})") from error


def checked_count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < _MAX_COUNT:
        raise ValueError(f"{brief(value)} is not a count")
    return value


def checked_name(index_url: str, name: Any) -> str:
    """A file's name from an index, which must not lead out of the dataset's folder."""
    if not isinstance(name, str) or not name.isprintable() or {"", ".."} & set(name.replace("\\", "/").split("/")):
        raise HeadraceError(
            f"{index_url} names the file {brief(name)}, which is not inside the dataset's folder. "
            "Use an index whose names are relative to its own folder."
        )
    return name.removeprefix("./")
