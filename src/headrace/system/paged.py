"""Long lists that every worker has, and of which each needs only a few items at a time."""

import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeVar

T = TypeVar("T")

_PAGE_ITEMS = 64


class Paged(Sequence[T]):
    """A list of plain data that nobody changes. A pickled copy keeps its items compressed until they are asked for."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items: list[T] | None = list(items)
        self._count = len(self._items)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if self._items is not None:
            return self._items[index]
        if isinstance(places := range(self._count)[index], range):
            return [self[place] for place in places]
        return _opened(self._pages[places // _PAGE_ITEMS])[places % _PAGE_ITEMS]

    def __iter__(self) -> Iterator[T]:
        return (item for page in self._pages for item in _opened(page)) if self._items is None else iter(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __getstate__(self) -> dict[str, Any]:
        return {"_items": None, "_count": self._count, "_pages": self._pages}

    @cached_property
    def _pages(self) -> list[bytes]:
        pages = (self[start : start + _PAGE_ITEMS] for start in range(0, self._count, _PAGE_ITEMS))
        return [zlib.compress(pickle.dumps(page), 1) for page in pages]


@lru_cache(maxsize=32)
def _opened(page: bytes) -> Any:
    return pickle.loads(zlib.decompress(page))
