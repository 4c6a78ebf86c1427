"""From sources, and what was asked for, to the stream that orders them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import xxhash

from headrace.arguments import optional_number
from headrace.datasets.recutting import with_rest
from headrace.datasets.sorting import Sorting
from headrace.datasets.sources import Catalog, Preferences, Source, StoredSource
from headrace.errors import HeadraceError, brief, log
from headrace.order import ORDER_VERSION
from headrace.order.buckets import Sorted
from headrace.order.curation import Curated, Curation
from headrace.order.depleted import Depleted
from headrace.order.mixing import MIX_LANES, has_lanes
from headrace.order.shuffle import ResolvedShuffle, Shuffle, resolve
from headrace.order.streams import Concatenation, Parallel, Stream, Stretch, Track
from headrace.order.weighted import Mixers, Stage, Weighted
from headrace.topology import Topology

DEFAULT_SEED = 42


def checked_preferences(
    shuffle: Any = None, seed: Any = None, drop_last: Any = None, topology: Any = None
) -> Preferences:
    for name, value, kinds, wanted in (
        ("shuffle", shuffle, bool | Shuffle, "True, False or a Shuffle"),
        ("drop_last", drop_last, bool, "True or False"),
        ("topology", topology, Topology, "a Topology, such as Topology.detect(fabric)"),
    ):
        if value is not None and not isinstance(value, kinds):
            raise HeadraceError(f"{name} must be {wanted}, but is {brief(value)}.")
    seed = optional_number("seed", seed, least=0)
    return Preferences(shuffle=shuffle, seed=seed, drop_last=drop_last, topology=topology)


@dataclass(frozen=True, eq=False)
class Plan:
    """A catalog with every choice made. `asked` is what the loader was told, which wins over the dataset."""

    catalog: Catalog
    asked: Preferences
    default_seed: int | None = None
    """From the host or the checkpoint."""
    order: int = ORDER_VERSION
    """A run keeps the version of the order that it began in."""
    trains: bool = False
    """Whether a host or a checkpoint has shown that the data is trained on."""
    keeps_places: bool = False
    """Whether excluded samples get stand-ins even in stored order, as in a Trainer's training."""
    sorting: Sorting | None = None

    @property
    def preferences(self) -> Preferences:
        return self.asked.over(self.catalog.preferences)

    @property
    def seed(self) -> int:
        return next(each for each in (self.preferences.seed, self.default_seed, DEFAULT_SEED) if each is not None)

    @property
    def shuffled(self) -> bool:
        return bool(self.preferences.shuffle)

    @property
    def drops_last(self) -> bool:
        if self.preferences.drop_last is not None:
            return self.preferences.drop_last
        # The small parts of a split are shuffled because their dataset was, but are there to be evaluated whole.
        held_out = all(isinstance(each, StoredSource) and each.view.is_held_out for each in self.catalog.sources)
        return self.shuffled and (self.trains or not held_out)

    @property
    def size(self) -> int:
        """The samples in an epoch, less those that are left out."""
        if self._has_stand_ins:
            return self.catalog.size
        curations = (source.curation for source in self.catalog.sources)
        return self.catalog.size - sum(len(each.excluded) for each in curations if each and each.edges is None)

    def log_passes(self) -> None:
        self.catalog.log_passes()
        if left_out := self.catalog.size - self.size:
            log.info(f"An epoch leaves out {left_out:,} excluded samples.")
        elif count := sum(source.curation.stand_ins for source in self.catalog.sources if source.curation):
            log.info(f"Excluded samples have stand-ins, so {count:,} samples come again in a pass over the data.")

    def fresh_tracks(self) -> list[Track]:
        """The tracks of a run that starts here."""
        sources = self.catalog.sources
        if self.catalog.kind == "concatenated":
            keys = [0] if len(sources) == 1 else _keys(sources)
            shuffling = _shuffling(self.preferences.shuffle, sources, self.order)
            starts = accumulate((source.count for source in sources[:-1]), initial=0)
            return [
                Track(key=key, stretches=(Stretch(0, start, source.count, shuffling),))
                for source, key, start in zip(sources, keys, starts, strict=True)
            ]
        weights = self.catalog.weights or [1] * len(sources)
        return [self._endless_track(*each) for each in zip(sources, _keys(sources), weights, strict=True)]

    def stream(self, tracks: Sequence[Track], stage: int = 0, stages: Sequence[Stage] = ()) -> Stream:
        """`tracks` has one for each source, and then those of sources that were removed."""
        plain, curations = self._plain_stream(tracks, stage, stages), [each.curation for each in self.catalog.sources]
        if self.sorting:  # A row that is to be left out has no bucket.
            curations = self.sorted_sources[1]
        leaves_out = not self.keeps_places and not self.sorting
        return Curated(plain, curations, leaves_out=leaves_out) if any(curations) else plain

    @cached_property
    def sorted_sources(self) -> tuple[list[Sorted], list[Curation | None]]:
        assert self.sorting
        return self.sorting.with_exclusions(self.catalog, stand_ins=self._has_stand_ins)

    @property
    def _has_stand_ins(self) -> bool:
        return self.keeps_places or self.shuffled or self.catalog.kind != "concatenated"

    def _plain_stream(self, tracks: Sequence[Track], stage: int, stages: Sequence[Stage]) -> Stream:
        sources = self.catalog.sources
        unit_edges = [source.unit_edges for source in sources]
        tracks, removed = [*map(with_rest, tracks, sources)], tracks[len(sources) :]
        if self.catalog.kind == "concatenated" and removed:
            return Depleted(self.seed, tracks, unit_edges, removed)
        if self.catalog.kind == "concatenated":
            return Concatenation(self.seed, tracks, unit_edges)
        if self.catalog.kind == "parallel":
            return Parallel(self.seed, tracks, unit_edges, self.catalog.size)
        tracks = [*tracks, *removed]
        return Weighted(self.seed, tracks, unit_edges, self.catalog.size, Mixers(self.seed, tracks, stage, stages))

    def _endless_track(self, source: Source, key: int, weight: int) -> Track:
        shuffle = self.asked.over(source.preferences).over(self.catalog.preferences).shuffle
        shuffling = _shuffling(shuffle, [source], self.order)
        by_lane = self.catalog.kind == "weighted" and shuffling and has_lanes(source.count)
        stretch = Stretch(0, 0, source.count, shuffling)
        return Track(key=key, stretches=(stretch,), weight=weight, drawn=(0,) * MIX_LANES if by_lane else 0)


def _keys(sources: Sequence[Source]) -> list[int]:
    """A key for each source that neither an append nor its place in the list changes."""
    seen: Counter[str] = Counter()
    keys = []
    for source in sources:
        identity = f"content {source.fingerprint(1)} {source.form}" if source.name is None else f"name {source.name}"
        text = f"{identity} {seen[identity]} {source.preferences.seed}"
        keys.append(xxhash.xxh3_64_intdigest(text.encode("utf-8", "surrogatepass")))
        seen[identity] += 1
    return keys


def _shuffling(shuffle: bool | Shuffle | None, sources: Sequence[Source], order: int) -> ResolvedShuffle | None:
    if not shuffle:
        return None
    count = sum(source.count for source in sources)
    nbytes = sum(int(source.count * source.sample_bytes) for source in sources)
    in_units = [(source.count, len(edges) - 1) for source in sources if (edges := source.unit_edges) is not None]
    # Sources that have no units are cut into pieces as long as the others' units.
    units = count * sum(units for _, units in in_units) // max(1, sum(samples for samples, _ in in_units))
    if all(isinstance(source, StoredSource) and source.block_size for source in sources):
        order = 1  # Blocks of tokens keep whole runs: they have no classes to forget, and come by the terabyte.
    return resolve(shuffle if isinstance(shuffle, Shuffle) else Shuffle(), count, nbytes, units, order)
