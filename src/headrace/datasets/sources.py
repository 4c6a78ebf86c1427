"""What the order and the loader need to know of a dataset, whatever kind it is."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash
from torch.utils.data import Subset

from headrace.datasets.map_style import class_names_of, contents_of
from headrace.datasets.sample_info import IndexScope
from headrace.datasets.transforms import Function, apply
from headrace.datasets.weights import WeightPlan
from headrace.errors import HeadraceError, brief, log
from headrace.formats.derived.rows import Rows
from headrace.formats.reader import Columns, Pin, Reader, Segment
from headrace.order import Ints
from headrace.order.curation import Curation
from headrace.order.mixing import whole_weights
from headrace.order.shuffle import Shuffle
from headrace.order.views import OwnLength, View
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.system.meter import meter
from headrace.system.tables import Table
from headrace.topology import Topology

_MOST_SOURCES_LOGGED = 50
_MAX_NAME_LENGTH = 128


@dataclass(frozen=True, kw_only=True)
class Preferences:
    """What a dataset or a loader was told about the order. None leaves the choice to the next in line."""

    shuffle: bool | Shuffle | None = None
    seed: int | None = None
    drop_last: bool | None = None
    topology: Topology | None = None

    def over(self, other: "Preferences") -> "Preferences":
        return Preferences(**{key: vars(other)[key] if value is None else value for key, value in vars(self).items()})


def checked_name(name: Any) -> str:
    if not (type(name) is str and 0 < len(name) <= _MAX_NAME_LENGTH):
        raise HeadraceError(f"name must be a str of 1 to {_MAX_NAME_LENGTH} characters, but is {brief(name)}.")
    return name


def fingerprint_of(segments: Sequence[Segment]) -> str:
    return xxhash.xxh3_128_hexdigest(b";".join(map(_described, segments)))


def fingerprints_of_starts(segments: Sequence[Segment], counts: Container[int]) -> Iterator[str]:
    """Of the first so many segments, for each of these counts, in one pass."""
    digest = xxhash.xxh3_128()
    for count, segment in enumerate(segments, 1):
        digest.update(b";" * (count > 1) + _described(segment))
        if count in counts:
            yield digest.hexdigest()


def _described(segment: Segment) -> bytes:
    return f"{segment.count},{segment.nbytes},{segment.digest}".encode(errors="surrogateescape")


@dataclass(frozen=True, kw_only=True, eq=False)
class Source(ABC):
    name: str | None = None
    preferences: Preferences = Preferences()
    replaces_failures: bool = False
    curation: Curation | None = None
    excluded: Table | None = None
    """Stored indices, in ascending order."""

    @property
    @abstractmethod
    def label(self) -> str:
        """Names the source in a message."""

    @property
    @abstractmethod
    def segments(self) -> Sequence[Segment]: ...

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    def sample_bytes(self) -> float:
        return sum(each.nbytes for each in self.segments) / max(1, sum(each.count for each in self.segments))

    @property
    def read_bytes(self) -> float:
        """What one sample takes in memory."""
        return self.sample_bytes

    @property
    def has_own_indexing(self) -> bool:
        """Whether the user's code decides what an index means."""
        return True

    @property
    def form(self) -> str:
        """How the stored data is cut into this source's samples: its block size and view."""
        return ""

    @property
    def unit_edges(self) -> Ints | None:
        return None

    @property
    def pin(self) -> Pin | None:
        return None

    @property
    def runs_user_code(self) -> bool:
        return True

    def fingerprint(self, segments: int | None = None) -> str:
        """A digest of the data, or of its first segments."""
        return fingerprint_of(self.segments[:segments])

    def contents(self, segments: int | None = None) -> str:
        """Where the fingerprint has only names and sizes: a hash of some of the bytes too."""
        return ""

    def origin(self, index: int) -> str | None:
        """For a message: the user's own file or line that a sample is."""
        return None

    def changes_since(self, contents: str) -> str | None:
        """For a message: which files differ from when `contents` gave this."""
        return None

    @abstractmethod
    def stored_indices(self, indices: Ints) -> Ints:
        """The numbers that name these samples for good, whatever view they are seen through."""

    def rows_of(self, indices: Ints) -> Ints:
        """The order tells the copies of a sample apart, and `dataset[i]` does not."""
        return indices if self.curation is None else indices % self.count

    def stored_index(self, index: int) -> int:
        return int(self.stored_indices(np.array([index]))[0])

    def class_names(self) -> dict[str, list[Any]]:
        """For each field that is known to number classes: their names."""
        return {}

    def read(self, indices: Ints, hints: ReadHints = NO_HINTS) -> list[Any]:
        """Whatever can be done for many samples at once, and without the user's code."""
        return [None] * len(indices)

    def finish(self, index: int, stored: Any) -> Any:
        """The sample that the user's code makes of what `read` gave for it."""
        return stored


@dataclass(frozen=True, kw_only=True, eq=False)
class IndexedSource(Source):
    """A map-style dataset. Its fingerprint, which seeds its samples in a mixture, is only its length."""

    dataset: Any
    length: int

    @property
    def label(self) -> str:
        kind = f"the {type(self.dataset).__name__} dataset"
        return kind if self.name is None else f"{self.name!r} ({kind})"

    @property
    def count(self) -> int:
        return self.length

    @property
    def segments(self) -> Sequence[Segment]:
        # Nothing is known of where its samples lie, so none are kept together: each counts as a whole run.
        return [Segment(self.length, self.length << 40, "")]

    def stored_indices(self, indices: Ints) -> Ints:
        dataset = self.dataset
        while type(dataset) is Subset:
            indices, dataset = np.array([int(dataset.indices[each]) for each in indices.tolist()]), dataset.dataset
        return indices

    def contents(self, segments: int | None = None) -> str:
        return self._contents

    def class_names(self) -> dict[str, list[Any]]:
        return class_names_of(self.dataset)

    @cached_property
    def _contents(self) -> str:
        return contents_of(self.dataset)

    def finish(self, index: int, stored: Any) -> Any:
        return self.dataset[index]


class _Row(NamedTuple):
    """What was read for one call of a subclass's `__getitem__`."""

    number: int
    stored_id: int
    stored: Any


class _ReadAlready(threading.local):
    """Lets a subclass's `__getitem__` call `super()` without giving up reading by batch."""

    row: tuple[Reader, _Row] | None = None


_read_already = _ReadAlready()


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredSource(Source):
    reader: Reader
    view: View
    block_size: int | None
    columns: Columns
    transforms: Sequence[Function]
    subclass: Any = None
    """The dataset, if it has a `__getitem__` of its own."""
    cut: str = ""
    """For windows, and for blocks of a view: the form of what they are cut from, and how."""
    resampling: str = ""
    excludes_blocks: bool = False
    """Whether some blocks were excluded by their indices, which hold for one block size only."""
    classes: Table | None = None
    """The number of each row's class, if those are balanced."""

    @property
    def label(self) -> str:
        return self.reader.url if self.name is None else f"{self.name!r} ({self.reader.url})"

    @property
    def segments(self) -> Sequence[Segment]:
        return self.reader.segments

    @property
    def count(self) -> int:
        return len(self.view)

    @property
    def form(self) -> str:
        cut = self.cut or (f"blocks({self.block_size})" if self.block_size else "")
        return " ".join(filter(None, [cut, self.view.description, self.resampling]))

    @property
    def identity(self) -> str:
        """Of the rows, wherever they are stored."""
        return f"{self.fingerprint()}{self.contents()} {self.form.removesuffix(self.resampling)}".strip()

    @property
    def rows(self) -> Rows:
        return Rows(self.reader, self.view, self.columns)

    @property
    def read_bytes(self) -> float:
        return self.reader.read_bytes or self.sample_bytes

    @property
    def has_own_indexing(self) -> bool:
        return self.subclass is not None or isinstance(self.view.root, OwnLength)

    @property
    def repeats(self) -> bool:
        return len(self.view.ascending_ranges()) > 1

    def require_no_weights(self, call: str) -> None:
        if self.resampling:
            raise HeadraceError(
                f"{self.label} is resampled, so its samples change from pass to pass. Call {call} first, and "
                "resample() on the result."
            )

    def require_stored_rows(self, what: str) -> None:
        if isinstance(self.view.root, OwnLength):
            raise HeadraceError(
                f"{what} goes by stored samples, and this dataset's own __len__ counts others. Use a plain "
                "StreamingDataset for it."
            )

    @property
    def pin(self) -> Pin | None:
        return self.reader.pin

    def contents(self, segments: int | None = None) -> str:
        return self.reader.contents(segments)

    def origin(self, index: int) -> str | None:
        return self.reader.origin(self.view.ids(self.rows_of(np.array([index]))).item())

    def changes_since(self, contents: str) -> str | None:
        return self.reader.changes_since(contents)

    def class_names(self) -> dict[str, list[Any]]:
        names = self.reader.class_names() if self.subclass is None else {}
        return {name: each for name, each in names.items() if self.columns is None or name in self.columns}

    @cached_property
    def stored_count(self) -> int:
        """The samples before any view."""
        return len(self.reader)

    @cached_property
    def unit_edges(self) -> Ints | None:
        edges = self.rows.unit_edges
        return np.unique(self.curation.places_of(edges)) if self.curation and edges is not None else edges

    @property
    def runs_user_code(self) -> bool:
        return bool(self.transforms) or self.subclass is not None

    def stored_indices(self, indices: Ints) -> Ints:
        return self.view.rows(self.rows_of(indices))

    def read(self, indices: Ints, hints: ReadHints = NO_HINTS) -> list[Any]:
        ids = self.view.ids(self.rows_of(indices))
        samples = self.reader.read(ids, self.columns, hints)
        if self.subclass is None:
            return samples
        return list(map(_Row, self.stored_indices(indices).tolist(), ids.tolist(), samples))

    def read_stacked(self, indices: Ints, hints: ReadHints = NO_HINTS) -> Any | None:
        if self.subclass is not None:
            return None
        return self.reader.read_stacked(self.view.ids(self.rows_of(indices)), self.columns, hints)

    def finish(self, index: int, stored: Any) -> Any:
        if self.subclass is None:
            with IndexScope(self.name, lambda: self.stored_index(index)):
                return apply(self.transforms, stored)
        _read_already.row = self.reader, stored
        try:
            return self.subclass._headrace_own_sample(stored.number)
        finally:
            _read_already.row = None

    def stored_sample(self, stored_id: int) -> Any:
        """One sample, before any transform."""
        if _read_already.row is not None:
            reader, row = _read_already.row
            if reader is self.reader and row.stored_id == stored_id:
                _read_already.row = None
                return row.stored
        return self.reader.read(np.array([stored_id]), self.columns)[0]


Kind = Literal["concatenated", "weighted", "parallel"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Catalog:
    """All the sources behind one dataset, and how they are combined."""

    sources: Sequence[Source]
    preferences: Preferences
    kind: Kind = "concatenated"
    weights: Sequence[int] = ()
    """With a plan, each source's greatest share."""
    weight_plan: WeightPlan | None = None
    """As it was given, if it has several steps."""
    lengths: Sequence[Table | int] = ()
    """If the weights count tokens: those in each sample of each source."""
    keeps_sources_apart: bool = False
    epoch_size: int | None = None
    transforms: Sequence[Function] = ()
    """Applied to every sample, after its source's own transform."""

    @cached_property
    def size(self) -> int:
        """The samples in an epoch."""
        counts = [source.count for source in self.sources]
        if self.kind == "weighted":
            counts = [count for count, weight in zip(counts, self.weights, strict=True) if weight]
        return self.epoch_size or (min(counts) if self.kind == "parallel" else sum(counts))

    def in_samples(self, weights: Sequence[float]) -> list[int]:
        """Whole numbers for the samples' shares, from weights that may count tokens."""
        pairs = zip(weights, self._mean_lengths or repeat(1), strict=False)
        return whole_weights([weight / length for weight, length in pairs])

    @cached_property
    def _mean_lengths(self) -> list[float]:
        return [each if isinstance(each, int) else int(each.values.sum()) / len(each) for each in self.lengths]

    def log_passes(self) -> None:
        """Say how often an epoch goes through each source, since a small one may come many times."""
        if self.kind == "concatenated" or self.weight_plan:
            return
        total = sum(self.weights)
        shares = [weight / total for weight in self.weights] or [1.0] * len(self.sources)
        counts = [self.size * share / each.count for each, share in zip(self.sources, shares, strict=True)]
        labels = [
            f"{each.label} (source {number})" if isinstance(each, IndexedSource) else each.label
            for number, each in enumerate(self.sources)
        ]
        passes = sorted(zip(counts, labels, strict=True), reverse=True)
        listed = ", ".join(f"{count:,.2f} over {label}" for count, label in passes[:_MOST_SOURCES_LOGGED])
        more = ", and fewer over the others" if len(passes) > _MOST_SOURCES_LOGGED else ""
        log.info("An epoch of %s samples makes these passes: %s%s.", f"{self.size:,}", listed, more)

    @property
    def is_remote(self) -> bool:
        """Whether any data comes over a network. A slow mount counts, once something has been read from it."""
        readers = (source.reader for source in self.sources if isinstance(source, StoredSource))
        return any(reader.wants_hints for reader in readers) and bool(meter.counts().get("downloaded_bytes"))

    @property
    def runs_user_code(self) -> bool:
        return bool(self.transforms) or any(source.runs_user_code for source in self.sources)
