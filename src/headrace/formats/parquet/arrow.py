"""pyarrow, which is imported on first use, and what its types and arrays have in common."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.formats.common.faults import BadFileError, damaged


def require_pyarrow(url: str = "Parquet") -> Any:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise HeadraceError(f"Reading {url} needs pyarrow: pip install pyarrow") from None
    return pyarrow


@contextmanager
def through_pyarrow(url: str) -> Iterator[Any]:
    arrow = require_pyarrow(url)
    try:
        yield arrow
    except MemoryError:
        raise BadFileError(f"Memory ran out while decoding {url}. Read fewer columns, or use more memory.") from None
    except (arrow.ArrowException, ArithmeticError, LookupError, OSError, ValueError) as error:
        raise damaged(url, f"pyarrow can't read it ({brief(str(error))})") from error


def schema_text(schema: Any) -> str:
    """Readers keep schemas as text, which can be compared, cached and sent to any process."""
    return base64.b64encode(schema.serialize()).decode()


@lru_cache(maxsize=256)
def parse_schema(text: str) -> Any:
    arrow = require_pyarrow()
    return arrow.ipc.read_schema(arrow.py_buffer(base64.b64decode(text)))


def bare_type(kind: Any) -> Any:
    """The type of the values behind an extension type or a dictionary."""
    if hasattr(kind, "storage_type"):
        return bare_type(kind.storage_type)
    return bare_type(kind.value_type) if hasattr(kind, "index_type") else kind


def bare_array(array: Any) -> Any:
    """The same for an array. A map becomes a list of its entries."""
    if hasattr(array.type, "storage_type"):
        return bare_array(array.storage)
    if hasattr(array.type, "key_type"):
        return require_pyarrow().ListArray.from_arrays(array.offsets, array.values)
    return bare_array(array.dictionary_decode()) if hasattr(array.type, "index_type") else array


def item_type(kind: Any) -> Any | None:
    """Of a list or a map. None for any other type."""
    kind = bare_type(kind)
    return bare_type(kind.field(0).type) if hasattr(kind, "value_type") or hasattr(kind, "key_type") else None
