"""`StreamingDataset` and its views."""

import copy
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from headrace.arguments import byte_size, one_of
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.compat.litdata.names import transform_attribute
from headrace.datasets.base import CatalogDataset
from headrace.datasets.planning import checked_preferences
from headrace.datasets.sources import Catalog, StoredSource
from headrace.datasets.tokens import TokensLoader
from headrace.datasets.transforms import Transform, as_functions
from headrace.errors import HeadraceError, brief
from headrace.formats.opening import open_reader
from headrace.formats.reader import Columns, Reader, ReadOptions
from headrace.order import Ints, views
from headrace.order.shuffle import Shuffle
from headrace.storage.locations import Location
from headrace.topology import Topology

_MAX_NAME_LENGTH = 128
_MAX_SUBSAMPLE = 10_000
_MAX_LISTED_COLUMNS = 40

AnyDataset = TypeVar("AnyDataset", bound="StreamingDataset")


class SampleIndexError(HeadraceError, IndexError):
    """Also an `IndexError`, which Python's own protocols expect."""


class StreamingDataset(CatalogDataset):
    """A stored dataset. `len` counts all its samples, on every rank, and indexing goes by stored order.

    Args:
        input_dir: A folder or URL.
        item_loader: `TokensLoader(block_size)` reads documents of tokens as blocks.
        shuffle: True, False or a `Shuffle`. A loader's own value wins, here and for `seed` and `drop_last`.
        seed: Decides the order and every random transform. 42 by default.
        drop_last: Whether to leave out an epoch's last, partial step. By default, only when shuffling.
        transform: A callable on the sample, a list of them, or `{field: callable}`.
        columns: The fields to decode, for dict samples.
        subsample: The fraction of the samples to use. Above 1, they repeat.
        on_error: "replace" puts another sample in the place of one whose decoding or transform raises.
        allow_pickle: Allow pickled fields in other tools' formats. Loading them can run any code.
        name: Identifies the dataset in a mixture's state.
        topology: The ranks to shard over, if not those that are detected. `Topology()` turns sharding off.
        cache_dir: Where downloaded and decompressed data is kept.
        max_cache_size: A limit for that cache, such as "100GB".
        storage_options: Settings for the store, such as `{"endpoint_url": ...}`.
    """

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
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        one_of("on_error", on_error, ("raise", "replace"))
        if name is not None and not (type(name) is str and 0 < len(name) <= _MAX_NAME_LENGTH):
            raise HeadraceError(f"name must be a str of 1 to {_MAX_NAME_LENGTH} characters, but is {brief(name)}.")
        if item_loader is not None and not isinstance(item_loader, TokensLoader):
            raise HeadraceError(f"item_loader must be a headrace.TokensLoader, but is {brief(item_loader)}.")
        preferences, transforms = (
            checked_preferences(shuffle, seed, drop_last, topology),
            as_functions("transform", transform),
        )
        fraction = checked_fraction("subsample", subsample, _MAX_SUBSAMPLE)
        options = ReadOptions(
            allow_pickle=allow_pickle,
            cache_dir=None if cache_dir is None else os.path.abspath(os.path.expanduser(cache_dir)),
            max_cache_size=None if max_cache_size is None else byte_size("max_cache_size", max_cache_size),
            storage_options=storage_options,
        )
        reader = open_reader(input_dir, options)
        chosen = _checked_columns(columns, reader)
        if not len(reader):
            raise HeadraceError(f"The dataset at {reader.url} has no samples. Write it again, with some.")
        item_loader = item_loader or TokensLoader()
        if item_loader.packing and not reader.packed_block_size:
            raise HeadraceError(f"{reader.url} is not packed. Packing happens in optimize(): give it this item_loader.")
        if block_size := item_loader.block_size or reader.packed_block_size:
            reader = reader.as_blocks(block_size, chosen, boundaries=item_loader.boundaries)
        elif item_loader.boundaries:
            raise HeadraceError("boundaries=True marks documents inside blocks. Give TokensLoader a block_size too.")
        reader.prepare(chosen)
        view = views.subsample(views.Whole([segment.count for segment in reader.segments]), fraction)
        self._headrace_source = StoredSource(
            reader=reader,
            view=not_empty(view, f"subsample={subsample}", reader),
            block_size=block_size,
            columns=chosen,
            transforms=transforms,
            name=name,
            preferences=preferences,
            replaces_failures=on_error == "replace",
        )

    def __len__(self) -> int:
        return self._headrace_source.count

    def __getitem__(self, index: Any) -> Any:
        source = self._headrace_transformed()
        if isinstance(index, slice):
            return [self[each] for each in range(source.count)[index]]
        try:
            return source.sample(range(source.count)[operator.index(index)])
        except IndexError:
            if -source.count <= index < source.count:
                raise
            raise SampleIndexError(f"There is no sample {index}: {source.label} has {source.count:,}.") from None

    def __repr__(self) -> str:
        source = self._headrace_source
        return f"<{type(self).__name__} {source.label}: {source.count:,} samples {source.form}".rstrip() + ">"

    def select(self: AnyDataset, indices: Iterable[int]) -> AnyDataset:
        """A view of the samples with these indices, or where a boolean mask is true. They stay in stored order."""
        source = self._headrace_source
        return self._with_view(views.Selection(source.view, _checked_indices(indices, source)), source.name)

    def _with_view(self: AnyDataset, view: views.View, name: str | None) -> AnyDataset:
        viewed = copy.copy(self)
        CatalogDataset.__init__(viewed)
        viewed._headrace_source = replace(self._headrace_source, view=view, name=name)
        return viewed

    def _headrace_transformed(self) -> StoredSource:
        source = self._headrace_source
        transform = None if source.transforms else transform_attribute(self, StreamingDataset)
        return source if transform is None else replace(source, transforms=as_functions("transform", transform))

    def _headrace_catalog(self) -> Catalog:
        source = self._headrace_transformed()
        if type(self).__getitem__ is not StreamingDataset.__getitem__:
            source = replace(source, subclass=self)
        return Catalog(sources=[source], preferences=source.preferences)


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
    if reader.fields is not None and (unknown := list(filter(reader.lacks, columns))):
        known = ", ".join(map(brief, list(reader.fields)[:_MAX_LISTED_COLUMNS])) or "none, as its samples are not dicts"
        raise HeadraceError(f"{reader.url} has no column {brief(unknown[0])}. Its columns are: {known}.")
    return tuple(dict.fromkeys(columns))


def _checked_indices(indices: Iterable[int], source: StoredSource) -> Ints:
    if not isinstance(indices, Iterable):
        raise HeadraceError(f"select() takes a list of indices or a boolean mask, but got {brief(indices)}.")
    given = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
    if given.dtype == bool and given.shape == (source.count,):
        given = np.flatnonzero(given)
    if not given.size:
        raise HeadraceError(f"select() was given none of the samples of {source.label}. Select at least one.")
    if given.ndim != 1 or given.dtype.kind not in "iu":
        raise HeadraceError(f"select() takes whole numbers, or a boolean mask of length {source.count:,}.")
    ascending: Ints = np.sort(given)
    if ascending[0] < 0 or ascending[-1] >= source.count:
        wrong = ascending[0] if ascending[0] < 0 else ascending[-1]
        raise SampleIndexError(f"There is no sample {wrong} to select: {source.label} has {source.count:,}.")
    if len(twice := ascending[1:][ascending[1:] == ascending[:-1]]):
        raise HeadraceError(f"select() was given the index {twice[0]} twice. To repeat samples, use subsample above 1.")
    return ascending.astype(np.int64)
