"""What every format gives the layers above it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.order import Ints
from headrace.storage.cache.cache import Cache
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.storage.locations import open_store
from headrace.storage.scans import Scans

Columns = tuple[str, ...] | None
"""The fields of dict samples to decode, or None for whole samples."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    allow_pickle: bool = False
    any_splits: bool = False
    """Whether files of several splits may be opened together, to be looked at and not trained on."""
    cache_dir: str | None = None
    max_cache_size: int | None = None
    scan_dir: str | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def scans(self) -> Scans:
        return Scans(None if self.scan_dir is None else open_store(self.scan_dir, self.storage_options))


@dataclass(frozen=True)
class Segment:
    """Consecutive samples that were added together. A dataset's segments are its fingerprint.

    Nothing here may depend on where the data lies, or a moved dataset would not resume.
    """

    count: int
    nbytes: int
    digest: str
    contents: str = ""
    """A hash of some of its bytes, where `digest` is only a name. It tells other data of the same name and size."""
    count_in_0_1: int | None = None
    """How many samples release 0.1 found in it, if that may be another number. Its checkpoints hold that count."""


class ListCell(list[Any]):
    """A table's list that is no array of numbers. It is one value, so collation never transposes it."""


@dataclass(frozen=True)
class Unstacked:
    """One field of a batch that the reader left as a list of values, for the caller to collate."""

    values: list[Any]


@dataclass(frozen=True)
class LateRows:
    """One field of a stack, whose rows are made only as each batch is taken. That saves a copy of large rows."""

    make: Callable[[slice], NDArray[Any]]


def settled(stack: Any) -> Any:
    """With arrays in place of `LateRows`, which a reader gives only as the fields of a dict."""
    if not isinstance(stack, dict):
        return stack
    return {key: each.make(slice(None)) if isinstance(each, LateRows) else each for key, each in stack.items()}


class Pin(NamedTuple):
    """The commit of a Hub repository at which a dataset is read. A loader's state keeps it, as plain strings."""

    commit: str
    contents: str
    """A digest of the dataset's files at that commit. A commit that only edits the README leaves it alone."""

    def conflict_with(self, saved: "Pin") -> str | None:
        """What keeps a run that was saved at another commit from going on at this one, and the fix."""
        if self.contents == saved.contents:
            return None
        return (
            f"its files on the Hub have changed since commit {saved.commit}. To go on with those that the run began "
            f"with, write @{saved.commit} after the repository's name, as in hf://datasets/OWNER/NAME@{saved.commit}"
        )


class Reader(ABC):
    """Samples by id, which is their place in stored order. Readers can be pickled, forked and shared by threads."""

    url: str
    """Fit for a message: it holds no secret."""
    segments: Sequence[Segment]
    fields: Mapping[str, Sequence[str]] | None = None
    """For dict samples, each key and the names of the types that it holds. None if that is not known."""
    masks: Mapping[str, str] = MappingProxyType({})
    """The masks that `columns` may name even where there is no null, each with its column."""
    classes: Sequence[str] | None = None
    """What the numbers in the field `label` stand for."""
    unit_edges: Ints | None = None
    """If the data can only be read in large units: the id at which each starts, and then the count of samples."""

    packed_block_size: int | None = None
    """If documents were packed into blocks: their size. Such data is always read as those blocks."""
    pin: Pin | None = None
    """Set by `open_reader` for data on the Hub. A resume must be refused if it has a conflict with the saved pin."""
    cache: Cache | None = None
    """Set by `open_reader`. How much room it has decides how much is fetched at once."""
    scans = Scans()
    """Set by `open_reader`."""
    wants_hints: bool = False
    """Whether `expect` is worth calling: the data must be downloaded or decompressed before it can be read."""
    version: str | None = None
    """Set by `open_reader`. It changes whenever the data does."""
    stamp: str = ""
    """For loose files, which are too many to hash: a digest of where they lie and of their versions there."""
    read_bytes: float | None = None
    """About what a sample takes in memory, if that is far from what it takes in storage."""
    made_from: str | None = None
    """If `optimize` made it from a dataset: the identity of that."""
    has_samples: bool = True
    """False for tokens end to end, which can be read only as blocks."""
    stores_by_column: bool = False
    """Whether reading one field downloads only that."""

    def __len__(self) -> int:
        return sum(segment.count for segment in self.segments)

    def contents(self, segments: int | None = None) -> str:
        """A hash of some bytes of the data, or of its first segments. Empty where the segments' digests say all."""
        text = "".join(each.contents for each in self.segments[:segments])
        return text and xxhash.xxh3_64_hexdigest(text.encode())

    def lacks(self, column: str) -> bool:
        return self.fields is not None and column not in self.fields and column not in self.masks

    def with_block_size(self, block_size: int) -> "Reader | None":
        """For blocks that are cut from tokens end to end: the same tokens in other blocks."""
        return None

    @property
    def cut_edges(self) -> Ints:
        """For such blocks: each id at which the cutting starts afresh, and then the count of blocks."""
        return np.array([0, len(self)])

    def class_names(self) -> dict[str, list[Any]]:
        """For each field that is known to number classes: their names."""
        return {}

    def folder_classes(self) -> Sequence[str]:
        """The classes that it found by itself in the names of folders. Those can be numbered anew."""
        return ()

    def number_classes(self, names: Sequence[str]) -> None:  # noqa: B027
        """Number its `folder_classes` by their places among these."""

    def origin(self, stored_id: int) -> str | None:
        """For a message: the user's own file or line that a sample is."""
        return None

    def changes_since(self, contents: str) -> str | None:
        """For a message: which files differ from when `contents` gave this."""
        return None

    def rewritten_since(self, stamp: str) -> str | None:
        """For a message: which files were written again in the same place since it had this stamp."""
        return None

    def prepare(self, columns: Columns) -> None:  # noqa: B027
        """Work out now what reading these columns needs, so that no worker has to."""

    @abstractmethod
    def read(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> list[Any]:
        """The samples, each owning its memory unless `hints` say otherwise.

        A fault of storage or of checksums is a `HeadraceError`. Any other exception means that a sample's bytes are
        as they were written, but can't be decoded.
        """

    def read_stacked(self, ids: Ints, columns: Columns = None, hints: ReadHints = NO_HINTS) -> Any | None:
        """The same samples field by field, without building each one, or None if that can't be done.

        The result is nested like one sample. Each leaf is an array with one row per sample, `LateRows` or `Unstacked`.
        """
        return None

    def expect(self, starts: Ints, stops: Ints, columns: Columns = None) -> None:  # noqa: B027
        """These ranges of ids will be read soon, the first one first. A hint: it returns at once and never fails."""

    def scan_stacked(self, ids: Ints, columns: Columns) -> Any | None:
        """As `read_stacked`, for ascending ids that won't be read again."""
        return self.read_stacked(ids, columns)

    def version_of(self, columns: Columns) -> str | None:
        """A name under which what is worked out from these fields can be kept."""
        return self.version

    def lengths(self, ids: Ints, columns: Columns) -> Ints | None:
        """The tokens in each of these ascending documents, if that is known without reading them."""
        return None

    def read_tokens(
        self, ids: Ints, starts: Ints, counts: Ints, columns: Columns, hints: ReadHints
    ) -> dict[str | None, NDArray[Any]] | None:
        """Pieces of documents end to end, by field, if they can be read alone. Bare tokens are under None."""
        return None

    @property
    def document_count(self) -> int | None:
        """For blocks and windows: how many stored samples they are cut from, if that is known."""
        return None

    def documents_in(self, ids: Ints) -> Ints:
        """The stored samples that these are cut from, in ascending order. It needs a `document_count`."""
        raise NotImplementedError

    def samples_with(self, documents: Ints) -> Ints:
        """The reverse, for ascending documents."""
        raise NotImplementedError

    def as_blocks(self, block_size: int, columns: Columns = None, *, boundaries: bool = False) -> "Reader":
        """A reader of the same data, cut into blocks of tokens. `columns` are those that will be read."""
        raise HeadraceError(f"{self.url} can't be read as blocks of tokens. Open it without TokensLoader.")


def class_names_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """From an index's metadata or a table's notes, by field."""
    features = {name: each for name, each in metadata.get("features", {}).items() if isinstance(each, dict)}
    found = {name: each.get("names") for name, each in features.items() if each.get("_type") == "ClassLabel"}
    return found | {"label": metadata["classes"]} if "classes" in metadata else found
