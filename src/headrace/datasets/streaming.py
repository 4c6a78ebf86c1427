"""`StreamingDataset`."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from headrace.arguments import byte_size, one_of
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.datasets import subclassing
from headrace.datasets.base import CatalogDataset
from headrace.datasets.curating import blocks_in_place
from headrace.datasets.describing import describe_source
from headrace.datasets.planning import checked_preferences
from headrace.datasets.sample_info import IndexScope
from headrace.datasets.sources import Catalog, StoredSource, checked_name
from headrace.datasets.storing import STORED
from headrace.datasets.tokens import TokensLoader
from headrace.datasets.transforms import Transform, apply, as_functions
from headrace.datasets.viewing import SampleIndexError, Viewable
from headrace.errors import HeadraceError, brief, brief_names
from headrace.formats.opening import open_reader
from headrace.formats.reader import Columns, Reader, ReadOptions
from headrace.order import views
from headrace.order.shuffle import Shuffle
from headrace.storage.locations import Location
from headrace.topology import Topology

_MAX_SUBSAMPLE = 10_000

AnyDataset = TypeVar("AnyDataset", bound="StreamingDataset")


class StreamingDataset(Viewable):
    """A dataset in a folder or a bucket, in any format that headrace reads.

    `len` counts all its samples, on every rank, and indexing goes by stored order. A subclass's own `__getitem__` and
    `__len__` count the whole dataset, also under a view, as under torch's `Subset`.

    Args:
        input_dir: A folder, file, pattern or URL.
        item_loader: `TokensLoader(block_size)` reads documents of tokens as blocks. By default, samples come whole.
        shuffle: True, False or a `Shuffle`. By default the loader decides, so that one dataset can serve training and
            evaluation. A loader's own value always wins, here and for `seed` and `drop_last`.
        seed: Decides the order and every random transform. It is 42 by default, since all ranks must agree on it.
        drop_last: Whether to leave out an epoch's last, partial step. By default that happens only when shuffling, so
            that training has equal steps and evaluation sees every sample.
        transform: A callable on the sample, a list of them, or `{field: callable}`.
        columns: The fields to decode, for dict samples. By default, all of them.
        subsample: The fraction of the samples to use. Above 1, they repeat.
        on_error: "replace" puts another sample in the place of one whose decoding or transform raises. The default is
            to raise, so that a bug in a transform can't go unnoticed.
        allow_pickle: Allow pickled fields in other tools' formats. It is off because loading them can run any code.
        name: Identifies the dataset in a mixture's state. Without one, the dataset is known by its content.
        topology: The ranks to shard over, if not those that are detected. `Topology()` turns sharding off.
        cache_dir: Where downloaded and decompressed data is kept. The default is the user's cache folder, so that all
            jobs on a node share it.
        max_cache_size: A limit for that cache, such as "100GB". The default is half of the free disk space, which
            leaves room for checkpoints.
        scan_dir: A shared folder or URL that keeps scans, such as those of JSON Lines, for other nodes and runs. By
            default each node scans for itself, since reading never writes into a dataset.
        storage_options: Settings for the store, such as `{"endpoint_url": ...}`. By default they come from the
            environment, as for the store's own client.

    Example:
        >>> dataset = StreamingDataset("rows", columns=["id", "label"])
        >>> len(dataset), dataset[13]
        (100, {'id': 13, 'label': 3})
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.
    _headrace_fixed = ("input_dir", "item_loader", "subsample", "on_error", "cache_dir", "max_cache_size", "scan_dir")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__getitem__ is not StreamingDataset.__getitem__:
            subclassing.surround(cls, "__getitem__", "_headrace_around_getitem")
            if cls.__getattribute__ is object.__getattribute__:
                cls.__getattribute__ = subclassing.noting_transform  # type: ignore[method-assign]

    @with_litdata_arguments
    def __init__(
        self,
        input_dir: Location,
        *,
        item_loader: TokensLoader | None = None,
        shuffle: bool | Shuffle | None = None,
        seed: int | None = None,
        drop_last: bool | None = None,
        transform: Transform | None = None,
        columns: Sequence[str] | None = None,
        subsample: float = 1.0,
        on_error: str = "raise",
        allow_pickle: bool = False,
        name: str | None = None,
        topology: Topology | None = None,
        cache_dir: Location | None = None,
        max_cache_size: int | str | None = None,
        scan_dir: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(locals())
        one_of("on_error", on_error, ("raise", "replace"))
        name = None if name is None else checked_name(name)
        if item_loader is not None and not isinstance(item_loader, TokensLoader):
            raise HeadraceError(f"item_loader must be a headrace.TokensLoader, but is {brief(item_loader)}.")
        preferences, transforms = (
            checked_preferences(shuffle, seed, drop_last, topology),
            as_functions("transform", transform),
        )
        checked_fraction("subsample", subsample, _MAX_SUBSAMPLE)
        options = ReadOptions(
            allow_pickle=allow_pickle,
            cache_dir=None if cache_dir is None else os.path.abspath(os.path.expanduser(cache_dir)),
            max_cache_size=None if max_cache_size is None else byte_size("max_cache_size", max_cache_size),
            scan_dir=None if scan_dir is None else os.fspath(scan_dir),
            storage_options=storage_options,
        )
        reader = open_reader(input_dir, options)
        chosen = _checked_columns(columns, reader)
        if not len(reader):
            raise HeadraceError(f"The dataset at {reader.url} has no samples. Write it again, with some.")
        item_loader = item_loader or TokensLoader()
        if item_loader.packing and not reader.packed_block_size:
            raise HeadraceError(
                f"{reader.url} is not packed. Open it without item_loader and call blocks(..., packing=), or give this "
                "item_loader to optimize()."
            )
        if block_size := item_loader.block_size or reader.packed_block_size:
            reader = blocks_in_place(reader, block_size, chosen, boundaries=item_loader.boundaries)
        elif item_loader.boundaries:
            raise HeadraceError("boundaries=True marks documents inside blocks. Give TokensLoader a block_size too.")
        reader.prepare(chosen)
        self._headrace_location = _absolute(input_dir)
        self._headrace_source = StoredSource(
            reader=reader,
            view=views.Whole([segment.count for segment in reader.segments]),
            block_size=block_size,
            columns=chosen,
            transforms=transforms,
            name=name,
            preferences=preferences,
            replaces_failures=on_error == "replace",
        )

    def __len__(self) -> int:
        source = self._headrace_source
        return source.stored_count if source.view.description else source.count

    def __getitem__(self, index: Any) -> Any:
        source = self._headrace_source
        is_whole = self._headrace_indexes_itself  # Then the view has been applied already.
        count = source.stored_count if is_whole else source.count
        if isinstance(index, slice):
            return [StreamingDataset.__getitem__(self, each) for each in range(count)[index]]
        place = _checked_index(index, count, source)
        stored_id = place if is_whole else int(source.view.ids(np.array([place]))[0])
        stored = source.stored_sample(stored_id)
        with IndexScope(source.name, lambda: stored_id):
            return apply(self._headrace_transforms(tuple(source.transforms)), stored)

    def __repr__(self) -> str:
        if STORED in vars(self):
            return f"<{type(self).__name__} {vars(self)[STORED]['arguments']['input_dir']}>"
        if "_headrace_source" not in vars(self) or "_headrace_is_unfinished" in vars(self):
            return object.__repr__(self)
        operations = ["split" if "held_out" in given else name for name, given in self._headrace_views]
        return f"<{type(self).__name__}: {describe_source(self._headrace_rows(), operations)}>"

    @property
    def _headrace_indexes_itself(self) -> bool:
        return type(self).__getitem__ is not StreamingDataset.__getitem__

    def _headrace_made(self) -> None:
        super()._headrace_made()
        if "_headrace_source" not in vars(self):
            return
        given, kind = self._headrace_given.get("transform"), type(self)
        attribute = getattr(self, "transform", None) if "transform" in self._headrace_own else None
        is_another = attribute is not None and attribute != given
        if self._headrace_indexes_itself and (is_another or given is None):
            self._headrace_own |= {"transform"}
        elif is_another and ("transform" in vars(self) if given else kind.__iter__ is not CatalogDataset.__iter__):
            raise HeadraceError(
                f"{kind.__name__} has a transform attribute beside {'transform=' if given else 'its own __iter__'}, so "
                "it is not clear what to apply. Pass all that samples need as transform=, and rename the attribute."
            )
        else:
            self._headrace_own -= {"transform"}
            if attribute is None:
                vars(self).pop("transform", None)
        # Only now, so that a subclass's __init__ sees the rows that its __getitem__ will be asked for.
        subsample = self._headrace_given.get("subsample", 1)
        if subsample != 1:
            source = self._headrace_rows()
            view = views.subsample(source.view, checked_fraction("subsample", subsample, _MAX_SUBSAMPLE))
            self._headrace_source = replace(source, view=not_empty(view, f"subsample={subsample}", source.reader))

    def _headrace_length(self, method: Callable[[Any], int]) -> int:
        view = self._headrace_source.view
        return len(view) if view.description else subclassing.own_length(self)

    def _headrace_around_getitem(self, method: Callable[..., Any], index: Any, *more: Any, **options: Any) -> Any:
        if more or options or not subclassing.is_from_outside(self, "__getitem__", method):
            return method(self, index, *more, **options)
        source = self._headrace_source
        if source.view.description and isinstance(index, slice):
            return [self[each] for each in range(source.count)[index]]
        if source.view.description:
            index = source.stored_index(_checked_index(index, source.count, source))
        with IndexScope(source.name, lambda: index + len(self) if index < 0 else int(index)):
            return self._headrace_own_sample(index)

    def _headrace_own_sample(self, row: Any) -> Any:
        if "_headrace_is_unfinished" in vars(self):
            return subclassing.own_sample(self, row, owns_transform=False, is_transformed=False)
        owns = "transform" in self._headrace_own
        applied = not owns and bool(self._headrace_transforms(tuple(self._headrace_source.transforms)))
        return subclassing.own_sample(self, row, owns_transform=owns, is_transformed=applied)

    def _headrace_rows(self) -> StoredSource:
        """The source, with a view that has as many samples as `len` says."""
        source, length, kind = self._headrace_source, len(self), type(self).__name__
        if length == source.count:
            return source
        if not length or (length > source.count and not self._headrace_indexes_itself):
            raise HeadraceError(
                f"{kind}.__len__ gives {length:,}, and {source.label} has {source.count:,} samples. Return 1 to "
                f"{source.count:,}, or override __getitem__ to make the others. For repeats, use subsample above 1."
            )
        return replace(source, view=views.OwnLength(length, source.count))

    def _headrace_catalog(self) -> Catalog:
        source = self._headrace_rows()
        source = replace(
            source,
            transforms=self._headrace_transforms(tuple(source.transforms)),
            preferences=self._headrace_assigned().over(source.preferences),
            subclass=self if self._headrace_indexes_itself else None,
        )
        return Catalog(sources=[source], preferences=source.preferences)

    def _headrace_to_store(self) -> tuple[dict[str, Any], Mapping[str, Any]] | None:
        state = super()._headrace_to_store()
        if state is not None:
            arguments = state[0]["arguments"]
            folders = {name: os.fspath(arguments[name]) for name in ("cache_dir", "scan_dir") if arguments.get(name)}
            arguments.update(folders, input_dir=self._headrace_location, allow_pickle=None)
            state[0]["views"] = self._headrace_stored_views()
        return state

    def _headrace_restore(self, stored: Mapping[str, Any]) -> None:
        # A file must not be able to allow itself to run code.
        arguments = {**stored["arguments"], "allow_pickle": False}
        self._headrace_init_again(StreamingDataset.__init__, arguments, stored["own"])
        self._headrace_restore_views(stored["views"])


def _absolute(location: Location) -> str:
    text = os.fspath(location)
    return text if "://" in text or text.startswith("local:") else os.path.join(os.getcwd(), os.path.expanduser(text))


def _checked_index(index: Any, count: int, source: StoredSource) -> int:
    if not -count <= operator.index(index) < count:
        raise SampleIndexError(f"There is no sample {index}: {source.label} has {count:,}.")
    return operator.index(index) % count


def checked_fraction(name: str, value: Any, most: int) -> Fraction:
    number: float = float(value) if isinstance(value, Real) and not isinstance(value, bool) else 0
    if not 0 < number <= most:
        raise HeadraceError(f"{name} must be a number above 0 and at most {most:,}, but is {brief(value)}.")
    # So that 1 - 0.9 is the 0.1 that was meant.
    return Fraction(f"{number:.12g}")


def not_empty(view: views.View, what: str, reader: Reader) -> views.View:
    if not len(view):
        raise HeadraceError(f"{what} leaves none of the {len(reader):,} samples of {reader.url}. Use a larger part.")
    return view


def _checked_columns(columns: Sequence[str] | None, reader: Reader) -> Columns:
    if columns is None:
        return None
    if not isinstance(columns, list | tuple) or not columns or not all(isinstance(each, str) for each in columns):
        raise HeadraceError(f"columns must be a list of the names of fields, but is {brief(columns)}.")
    if unknown := list(filter(reader.lacks, columns)):
        known = brief_names(reader.fields or ())
        raise HeadraceError(f"{reader.url} has no column {brief(unknown[0])}. Its columns are: {known}.")
    return tuple(dict.fromkeys(columns))
