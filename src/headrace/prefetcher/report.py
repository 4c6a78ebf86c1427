"""What a prefetcher tells its training process."""

from typing import NamedTuple

from headrace.storage.cache.cache import Cache


class PrefetchReport(NamedTuple):
    """What the prefetcher has done since its last report."""

    counts: dict[str, int]
    requests: list[str]
    """Those that are under way."""
    warnings: list[tuple[Cache, str]]
    idle_after: int | None
    """If it has nothing left to do: how many messages it has handled."""
