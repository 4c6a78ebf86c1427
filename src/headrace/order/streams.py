"""Streams turn positions into draws: which source, which pass over it, and which of its samples."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace.order import Ints
from headrace.order.integers import divide, hash_each, hash_key
from headrace.order.mixing import Drawn
from headrace.order.recut import Recut, Rest
from headrace.order.shuffle import ResolvedShuffle, Shuffler

Draws = Ints
"""Three rows, of sources, passes and indices, and a column for each position. A parallel stream adds a last axis."""

UnitEdges = Sequence[Ints | None]


class Stretch(NamedTuple):
    """How a source is read from `first_pass` on. An append or another `Shuffle` begins a new one."""

    first_pass: int
    start: int
    """In a concatenation, where the source starts in it. Otherwise, where the stretch starts in the source's draws."""
    size: int
    shuffling: ResolvedShuffle | None
    """None for stored order."""


@dataclass(frozen=True, kw_only=True)
class Track:
    """A source's part in a stream."""

    key: int
    """Sets the source's shuffles and augmentations apart from those of the others."""
    stretches: tuple[Stretch, ...]
    weight: int = 0
    drawn: Drawn = 0
    """Before this stage."""
    removed_at: int | None = None
    """For a source that was taken out of a concatenation in mid-epoch, the position in the epoch's full order."""
    recut: Recut | None = None
    rest: Rest | None = field(default=None, compare=False)
    """Worked out from `recut`, and not saved."""

    def is_recut_in(self, pass_number: int) -> bool:
        """Whether that pass has only what another block size left of it. A stretch of whole passes follows then."""
        is_kept = any(each.first_pass == pass_number for each in self.stretches[:-1])
        return is_kept and self.recut is not None and self.recut.pass_number == pass_number

    def rest_in(self, pass_number: int) -> Rest | None:
        return self.rest if self.rest and self.rest.pass_number == pass_number else None

    def unit_edges(self, stretch: Stretch, stored: Ints | None) -> Ints | None:
        rest = self.rest_in(stretch.first_pass)
        return rest.edges if rest else stored

    def stretch_for(self, pass_number: int) -> Stretch | None:
        return next((each for each in reversed(self.stretches) if each.first_pass <= pass_number), None)


class Stream(ABC):
    endless: bool
    """Whether positions count from the start of the stage rather than of the epoch."""

    def __init__(self, seed: int, tracks: Sequence[Track], unit_edges: UnitEdges) -> None:
        self.seed, self.tracks, self._unit_edges = seed, tracks, unit_edges
        self._rests = {source: track.rest for source, track in enumerate(tracks) if track.rest}

    @abstractmethod
    def size(self, epoch: int) -> int: ...

    @abstractmethod
    def is_shuffled(self, epoch: int) -> bool: ...

    @abstractmethod
    def draws(self, epoch: int, positions: Ints) -> Draws: ...

    @abstractmethod
    def runs_around(self, source: int, pass_number: int, indices: Ints) -> tuple[Ints, Ints]:
        """The range of the source's indices that is read together with each of these."""

    def counts(self, epoch: int, start: int, stop: int) -> Ints | None:
        """How many of these positions each source has, if that is known without drawing them."""
        return np.array([stop - start]) if len(self.tracks) == 1 else None

    def is_in_stored_order(self, epoch: int) -> bool:
        """Whether the epoch is its sources' samples, end to end."""
        return False

    @property
    def plain(self) -> "Stream":
        """The stream before any source's weights and exclusions. Its indices are the places that `rows` takes."""
        return self

    def rows(self, source: int, passes: Ints, places: Ints) -> Ints:
        return places

    def plain_positions(self, epoch: int, positions: Ints) -> Ints:
        return positions

    def own_position(self, epoch: int, plain: int) -> int:
        """The first position that is at this one of the plain stream, or after it."""
        return plain


class _Lineup(NamedTuple):
    sources: Ints
    edges: Ints
    key: int
    shuffler: Shuffler | None


class Concatenation(Stream):
    """One or more sources end to end, shuffled as one. Each epoch is one pass."""

    endless = False

    def __init__(self, seed: int, tracks: Sequence[Track], unit_edges: UnitEdges) -> None:
        super().__init__(seed, tracks, unit_edges)
        first_epochs = sorted({each.first_pass for track in tracks for each in track.stretches}, reverse=True)
        self._lineups = {epoch: self._line_up(epoch) for epoch in first_epochs}

    def size(self, epoch: int) -> int:
        return int(self._lineup(epoch).edges[-1])

    def is_shuffled(self, epoch: int) -> bool:
        return self._lineup(epoch).shuffler is not None

    def is_in_stored_order(self, epoch: int) -> bool:
        return not self.is_shuffled(epoch) and not any(track.rest_in(epoch) for track in self.tracks)

    def draws(self, epoch: int, positions: Ints) -> Draws:
        sources, edges, key, shuffler = self._lineup(epoch)
        if shuffler:
            positions = shuffler.indices(positions, np.array([hash_key(self.seed, key, epoch)], np.uint64))
        places = edges.searchsorted(positions, "right") - 1 if len(sources) > 1 else 0
        draws = np.empty((3, len(positions)), np.int64)
        draws[0], draws[1], draws[2] = sources[places], epoch, positions - edges[places]
        for source, rest in self._rests.items():
            if rest.pass_number == epoch:
                draws[2, draws[0] == source] = rest.blocks(draws[2, draws[0] == source])
        return draws

    def runs_around(self, source: int, pass_number: int, indices: Ints) -> tuple[Ints, Ints]:
        shuffler, stretch = self._lineup(pass_number).shuffler, self.tracks[source].stretch_for(pass_number)
        if shuffler is None or stretch is None:
            return indices, indices + 1
        if rest := self.tracks[source].rest_in(pass_number):
            return rest.runs_around(indices)
        starts, stops = shuffler.runs_around(indices + stretch.start)
        return np.maximum(starts - stretch.start, 0), np.minimum(stops - stretch.start, stretch.size)

    def _lineup(self, epoch: int) -> _Lineup:
        return next(lineup for first_epoch, lineup in self._lineups.items() if first_epoch <= epoch)

    def _line_up(self, epoch: int) -> _Lineup:
        stretches = {source: each for source, track in enumerate(self.tracks) if (each := track.stretch_for(epoch))}
        sources = sorted(stretches, key=lambda source: stretches[source].start)
        edges = np.cumsum([0, *(stretches[source].size for source in sources)])
        key = self.tracks[sources[0]].key if len(sources) == 1 else 0
        if (shuffling := stretches[sources[0]].shuffling) is None:
            return _Lineup(np.array(sources), edges, key, None)
        units = None
        if shuffling.by_units:
            units = np.concatenate([self._unit_starts(source, stretches[source], shuffling) for source in sources])
        return _Lineup(np.array(sources), edges, key, Shuffler(int(edges[-1]), shuffling, units))

    def _unit_starts(self, source: int, stretch: Stretch, shuffling: ResolvedShuffle) -> Ints:
        edges = self.tracks[source].unit_edges(stretch, self._unit_edges[source])
        return stretch.start + (
            np.arange(0, stretch.size, shuffling.run) if edges is None else edges[edges < stretch.size]
        )


class Endless(Stream):
    """Each source is an endless series of its own passes, and an epoch is just a count of positions."""

    endless = True

    def __init__(self, seed: int, tracks: Sequence[Track], unit_edges: UnitEdges, epoch_size: int) -> None:
        """Tracks beyond `unit_edges` are of removed sources, which earlier positions may still draw."""
        super().__init__(seed, tracks[: len(unit_edges)], unit_edges)
        self._epoch_size, self._all_tracks = epoch_size, tracks
        self._shufflers = [
            {
                each: Shuffler(each.size, each.shuffling, track.unit_edges(each, edges))
                for each in track.stretches
                if each.shuffling
            }
            for track, edges in zip(self.tracks, unit_edges, strict=True)
        ]

    def size(self, epoch: int) -> int:
        return self._epoch_size

    def is_shuffled(self, epoch: int) -> bool:
        return any(self._shufflers)

    def runs_around(self, source: int, pass_number: int, indices: Ints) -> tuple[Ints, Ints]:
        stretch = self.tracks[source].stretch_for(pass_number)
        if stretch is None or stretch.shuffling is None:
            return indices, indices + 1
        return (self.tracks[source].rest_in(pass_number) or self._shufflers[source][stretch]).runs_around(indices)

    def _source_draws(self, source: int, numbers: Ints) -> Draws:
        draws = np.full((3, len(numbers)), source)
        if source >= len(self.tracks):
            return draws
        track = self.tracks[source]
        for stretch, chosen in _by_stretch(track, numbers):
            passes, indices = divide(numbers[chosen] - stretch.start, stretch.size)
            passes += stretch.first_pass
            if stretch.shuffling:
                keys = hash_each(hash_key(self.seed, track.key), passes)
                indices = self._shufflers[source][stretch].indices(indices, keys)
            if rest := track.rest_in(stretch.first_pass):
                indices = rest.blocks(indices)
            draws[1, chosen], draws[2, chosen] = passes, indices
        return draws


def _by_stretch(track: Track, numbers: Ints) -> list[tuple[Stretch, Any]]:
    """The stretches that these draws fall in, each with an index that picks its own."""
    if len(track.stretches) == 1:
        return [(track.stretches[0], slice(None))]
    current = np.searchsorted([each.start for each in track.stretches], numbers, "right") - 1
    return [(track.stretches[number], current == number) for number in np.unique(current).tolist()]


class Parallel(Endless):
    """One sample of every source at each position."""

    def draws(self, epoch: int, positions: Ints) -> Draws:
        numbers = [positions + np.sum(track.drawn) for track in self.tracks]
        return np.stack([self._source_draws(source, each) for source, each in enumerate(numbers)], axis=-1)

    def counts(self, epoch: int, start: int, stop: int) -> Ints:
        return np.full(len(self.tracks), stop - start)
