"""What a prefetcher is asked to do, as plain data, and how much room in the cache that takes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from headrace.formats.reader import Columns, Reader
from headrace.order import Ints
from headrace.order.dealing import Ranks
from headrace.order.schedule import Position, Schedule
from headrace.order.share import Share
from headrace.order.shuffle import ResolvedShuffle
from headrace.order.streams import Stream
from headrace.order.views import View
from headrace.order.weighted import Weighted

Epoch = tuple[int, Iterator[Ints]]
"""Its number, and one rank's positions in it, many at a time."""

_ALWAYS_RARE, _NEVER_RARE = 1 / 256, 1 / 8


class Target(NamedTuple):
    """A source that must be downloaded or decompressed before it can be read."""

    reader: Reader
    view: View
    columns: Columns
    sample_bytes: float


@dataclass(frozen=True)
class Order:
    """One rank's batches to come."""

    stream: Stream
    topology: Ranks
    batch_size: int
    epoch_size: int
    epochs: Callable[[Position], Iterable[Epoch]]
    """From a position on."""
    start: Position = Position()  # noqa: RUF009
    passed: int = 0
    """The samples after `start` that have been read already."""
    is_regular: bool = True
    """Whether positions come lane after lane, in a mix that stays the same."""


def scheduled_epochs(schedule: Schedule, start: Position) -> Iterator[Epoch]:
    """Each must be used up before the next is asked for."""

    def positions() -> Iterator[Ints]:
        nonlocal start
        start = schedule.after_epoch((yield from schedule.positions(start)))

    while True:
        yield start.epoch, positions()


def shared_epoch(share: Share, _: Position) -> list[Epoch]:
    """Plain iteration always starts at the beginning, and ends with its epoch."""
    return [(share.epoch, share.positions())]


@dataclass(frozen=True)
class PrefetchWork:
    order: Order
    targets: Mapping[int, Target]
    """By the number of their source in the order's stream."""

    def shuffling(self, number: int) -> ResolvedShuffle | None:
        return self.order.stream.tracks[number].stretches[-1].shuffling

    @cached_property
    def shares(self) -> dict[int, float]:
        """The part of all positions that each target's shuffle gets. A concatenation has one shuffle for all."""
        tracks = self.order.stream.tracks
        if not isinstance(self.order.stream.plain, Weighted):
            return dict.fromkeys(self.targets, 1.0)
        total = sum(track.weight for track in tracks)
        return {number: tracks[number].weight / total for number in self.targets if tracks[number].weight}

    @cached_property
    def total_bytes(self) -> float:
        return sum(len(target.view) * target.sample_bytes for target in self.targets.values())

    @cached_property
    def largest_bytes(self) -> float:
        return max([1, *(target.sample_bytes for target in self.targets.values())])

    @cached_property
    def cache_limit(self) -> float:
        caches = {target.reader.cache for target in self.targets.values()}
        return min((cache.space.limit for cache in caches if cache), default=math.inf)

    @cached_property
    def rare(self) -> set[int]:
        """The sources of a mixture that come too seldom for whole runs to pay, or for the cache to keep them by age."""
        node_bytes = sum(share * self.targets[number].sample_bytes for number, share in self.shares.items())
        node_bytes /= self.order.topology.nodes

        def is_evicted_between_uses(number: int, share: float) -> bool:
            shuffling = self.shuffling(number)
            return shuffling is not None and 2 * shuffling.places / share * node_bytes > self.cache_limit

        return {
            number
            for number, share in self.shares.items()
            if share < _ALWAYS_RARE or (share < _NEVER_RARE and is_evicted_between_uses(number, share))
        }

    def working_bytes(self, *, whole_runs: bool) -> float:
        """What a node has open of all but the rare sources, twice over, since windows straddle runs."""
        needed = 0.0
        for number in self.shares.keys() - self.rare:
            if shuffling := self.shuffling(number):
                samples = 2 * shuffling.places * shuffling.run / (1 if whole_runs else shuffling.pieces)
                target = self.targets[number]
                needed += min(samples, len(target.view)) * target.sample_bytes
        return needed / self.order.topology.nodes

    @cached_property
    def has_room_for_runs(self) -> bool:
        """If not, each piece of a run is a request."""
        return self.working_bytes(whole_runs=True) <= self.cache_limit
