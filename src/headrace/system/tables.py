"""Arrays with an entry for each sample, of which a node needs only one copy."""

import os
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Array = NDArray[Any]


class Table:
    """An array that nobody changes. If it is mapped from a file, a child process maps that too."""

    def __init__(self, values: Array, path: str | None = None) -> None:
        self.values, self._path = values, path

    @staticmethod
    def mapped(path: str) -> "Table":
        """From a `.npy` file."""
        return Table(np.asarray(np.load(path, mmap_mode="c")), path)

    def __len__(self) -> int:
        return len(self.values)

    def __deepcopy__(self, _: object) -> "Table":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Any other pickle may be on its way to another machine.
        return self.for_this_node() if get_spawning_popen() else (Table, (self.values,))

    def for_this_node(self) -> tuple[Any, ...]:
        """As `__reduce__`."""
        return (Table.mapped, (self._path,)) if self._path and os.path.exists(self._path) else (Table, (self.values,))


def digest_of(values: Array) -> str:
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
