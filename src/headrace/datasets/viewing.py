"""The methods that make views of a `StreamingDataset`, and how a view is stored."""

import copy
import io
import zlib
from collections.abc import Iterable, Mapping
from importlib import import_module
from os import PathLike
from typing import Any, TypeVar

import numpy as np

from headrace.arguments import whole_number
from headrace.datasets import curating, joining
from headrace.datasets.base import CatalogDataset
from headrace.datasets.columns import Key, as_array, classes_for, column_of, values_for
from headrace.datasets.sources import StoredSource
from headrace.datasets.tokens import TokensLoader
from headrace.errors import HeadraceError, brief, log
from headrace.order import Ints
from headrace.order.curation import weight_edges
from headrace.storage.cache.cache import Cache
from headrace.storage.cache.tables import shared
from headrace.system.tables import Array, Table

Viewed = TypeVar("Viewed", bound="Viewable")
ViewCall = tuple[str, dict[str, Any]]
"""The name of one of `curating.OPERATIONS`, and its arguments."""

_LONGEST_WINDOW = 1 << 24


class SampleIndexError(HeadraceError, IndexError):
    """Also an `IndexError`, which Python's own protocols expect."""


class Viewable(CatalogDataset):
    """A view rewrites nothing. It keeps the dataset's class and settings, and its transform runs last."""

    _headrace_source: StoredSource
    _headrace_views: tuple[ViewCall, ...] = ()
    """The calls that made this view."""

    def column(self, key: Key) -> Array:
        """A value for each sample of this view, before any transform.

        Args:
            key: A field's name, `len` for a document's tokens, or a function of the stored sample. The first two are
                read once on each node, and kept in its cache.

        Example:
            >>> StreamingDataset("rows").column("label")[8:12].tolist()
            [8, 9, 0, 1]
        """
        return column_of(self._headrace_rows(), key)

    def select(self: Viewed, indices: Iterable[int]) -> Viewed:
        """A view of the samples with these indices, or where a boolean mask is true. They stay in stored order.

        Example:
            >>> rows = StreamingDataset("rows")
            >>> len(rows.select(rows.column("label") == 7))
            10
        """
        source = self._headrace_rows()
        source.require_no_weights("select()")
        ascending = _checked_indices("select()", indices, source.count, f"this view of {source.label}")
        if not len(ascending):
            raise HeadraceError(f"select() was given none of the samples of {source.label}. Select at least one.")
        if len(twice := ascending[1:][ascending[1:] == ascending[:-1]]):
            fix = "A mask must be boolean." if ascending[-1] <= 1 else "To repeat samples, use resample()."
            raise HeadraceError(f"select() was given the index {twice[0]} twice. {fix}")
        is_scattered = ascending[-1] - ascending[0] >= len(ascending) or len(ascending) == 1 < ascending[0]
        if is_scattered and ascending[-1] < self._headrace_shared.given_out_of_order:
            raise HeadraceError(
                "select() counts samples in stored order, but iterating this dataset gave them shuffled or sharded, so "
                "indices from that loop are wrong. Open it again, and loop over dataset[i] in place of the dataset. "
                "If the indices came from elsewhere, call select() before iterating."
            )
        return self._headrace_view("selected", indices=shared(source.reader.cache, ascending))

    def join(self: Viewed, other: Any, *, on: str | None = None) -> Viewed:
        """A view whose samples also have the other's fields.

        Fields of the same name are replaced. The order stays the same, so a join can be added at a resume.

        Args:
            other: A location, a `StreamingDataset`, a data frame, or `{name: array}`.
            on: A field that both have. Without it, the other has a row for each sample of this view.

        Example:
            >>> int(StreamingDataset("rows").join({"score": range(100, 200)})[5]["score"])
            105
        """
        source = self._headrace_rows()
        source.require_stored_rows("join()")
        if source.block_size:
            raise HeadraceError("Blocks can't be joined. Open the documents, join them, and then call blocks().")
        if isinstance(other, str | PathLike):
            other = import_module("headrace").StreamingDataset(
                other, **joining.options_for(other, self._headrace_given)
            )
        elif not isinstance(other, Viewable):
            if not hasattr(other, "items") or getattr(other, "ndim", 2) != 2:
                raise HeadraceError(f"join() takes a location, a dataset or {{name: array}}, but got {brief(other)}.")
            other = joining.tables_of(source, other)
        side = curating.side_source(other)
        is_bare = joining.holds_bare_tokens(source, side)
        matches = joining.matches_of(source, side, on)
        return self._headrace_view("joined", side=other, matches=matches, on=on, is_bare=is_bare)

    def resample(self: Viewed, weights: Any = None, *, balance: Any = None) -> Viewed:
        """A view of the same length, in which samples come by their weights.

        The counts are drawn afresh for each pass. It is shuffled unless the dataset or its loader says otherwise.

        Args:
            weights: A number for each sample of this view, or a key that gives one.
            balance: A key, or an array. Each of its values gets an equal share, which `weights` then divide.

        Example:
            >>> rows = StreamingDataset("rows")
            >>> {sample["label"] for sample in rows.resample(1.0 * (rows.column("label") == 7))}
            {7}
        """
        source = self._headrace_rows()
        if source.resampling:
            raise HeadraceError("This dataset is resampled already. Call resample() once, with the weights multiplied.")
        if weights is None and balance is None:
            raise HeadraceError('resample() needs weights, or a key to balance, as in balance="label".')
        shares = np.ones(source.count) if weights is None else _checked_weights(values_for(source, "weights", weights))
        cache, numbers = source.reader.cache, None
        if balance is not None:
            classes = classes_for(source, "balance", balance)
            shares = shares / shares.max()
            totals = np.bincount(classes.numbers, shares)
            shares /= np.where(totals > 0, totals, 1)[classes.numbers]
            numbers = shared(cache, classes.numbers.astype(np.min_scalar_type(len(totals))))
        return self._headrace_view("resampled", edges=shared(cache, weight_edges(shares)), classes=numbers)

    def exclude(self: Viewed, indices: Iterable[int] = (), *, documents: Iterable[int] = ()) -> Viewed:
        """A view that never gives these samples. The list may grow at a resume.

        In training, a neighbour stands in for each, so every other sample stays at its step. Evaluation leaves them
        out. `len`, indexing and `column` don't change.

        Args:
            indices: Stored indices, as `get_sample_info().index` and `headrace show` give them.
            documents: The stored indices of documents. Every block or window that touches one is excluded.

        Example:
            >>> [sample["id"] for sample in StreamingDataset("rows").exclude([1, 2])][:3]
            [0, 3, 4]
        """
        source = self._headrace_rows()
        reader, stored = source.reader, source.view.root
        whole = f"the blocks of {source.block_size:,} tokens" if source.block_size else "the stored data"
        parts = [_checked_indices("exclude()", indices, len(stored), f"{whole} of {source.label}")]
        is_cut = bool(source.block_size or source.cut)
        count = reader.document_count if is_cut else len(stored)
        found = _checked_indices("documents=", documents, count, f"the documents of {source.label}")
        parts.append(reader.samples_with(np.unique(found)) if is_cut and len(found) else found)
        parts += [source.excluded.values] if source.excluded else []
        names_blocks = source.excludes_blocks or bool(source.block_size and len(parts[0]))
        table = shared(reader.cache, np.unique(np.concatenate(parts)))
        return self._headrace_view("excluding", indices=table, names_blocks=names_blocks)

    def windows(self: Viewed, length: int, *, stride: int = 1, groups: Any = None) -> Viewed:
        """A view in which each `length` consecutive rows are one sample.

        Args:
            length: The rows in a window. Every field gets a leading axis of this size.
            stride: The rows from one window's start to the next. The default gives every possible window.
            groups: A key, or an array. No window crosses a change of its value.

        Example:
            >>> StreamingDataset("rows").windows(3, stride=2)[1]["id"].tolist()
            [2, 3, 4]
        """
        source = self._headrace_to_cut("windows()")
        length, stride = whole_number("length", length, most=_LONGEST_WINDOW), whole_number("stride", stride)
        values = np.zeros(0) if groups is None else values_for(source, "groups", groups)
        edges = np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [source.count]])
        _check_series(source, values, edges, length)
        return self._headrace_view(
            "in_windows", length=length, stride=stride, groups=shared(source.reader.cache, edges)
        )

    def blocks(
        self: Viewed,
        block_size: int,
        *,
        boundaries: bool = False,
        packing: str | None = None,
        too_long: str = "split",
        pad_values: int | Mapping[str, int] | None = None,
    ) -> Viewed:
        """This view's documents as blocks of tokens.

        The arguments are those of `TokensLoader`. A field that is one number for a document is repeated for each token.

        Example:
            >>> StreamingDataset("documents").blocks(4)[0].tolist()  # The documents are [1], [2, 2], [3, 3, 3] ...
            [1, 2, 2, 3]
        """
        self._headrace_to_cut("blocks()")
        size = whole_number("block_size", block_size)
        tokens = TokensLoader(size, boundaries=boundaries, packing=packing, too_long=too_long, pad_values=pad_values)
        return self._headrace_view("in_blocks", **vars(tokens))

    def _headrace_rows(self) -> StoredSource:
        """The source, with a view that has as many samples as `len` says."""
        raise NotImplementedError

    def _headrace_to_cut(self, call: str) -> StoredSource:
        source = self._headrace_rows()
        source.require_no_weights(call)
        if source.block_size or source.cut:
            raise HeadraceError(
                f"{source.label} is cut into {'blocks' if source.block_size else 'windows'} already. Call {call} on "
                "the stored samples: open them without a block size."
            )
        if source.repeats:
            raise HeadraceError(f"{source.label} repeats samples. Leave out subsample, and call {call} and resample().")
        if self._headrace_catalog().sources[0].has_own_indexing:
            raise HeadraceError(
                f"{type(self).__name__} has a __getitem__ or __len__ of its own, which counts stored samples. Call "
                f"{call} on a plain StreamingDataset, and move that work to a transform."
            )
        return source

    def _headrace_view(self: Viewed, operation: str, **arguments: Any) -> Viewed:
        source = curating.OPERATIONS[operation](self._headrace_rows(), **arguments)
        return self._headrace_with(source, (operation, arguments))

    def _headrace_with(self: Viewed, source: StoredSource, call: ViewCall) -> Viewed:
        viewed = copy.copy(self)
        viewed._headrace_shared = type(self._headrace_shared)()
        viewed._headrace_source, viewed._headrace_views = source, (*self._headrace_views, call)
        return viewed

    def _headrace_stored_views(self) -> list[Any]:
        return [[operation, _as_plain(arguments)] for operation, arguments in self._headrace_views]

    def _headrace_restore_views(self, stored: list[Any]) -> None:
        viewed, cache = self, self._headrace_source.reader.cache
        for operation, arguments in stored:
            viewed = viewed._headrace_view(operation, **_from_plain(arguments, cache))
        self._headrace_source, self._headrace_views = viewed._headrace_source, viewed._headrace_views


def _as_plain(value: Any) -> Any:
    """What `torch.load` takes under `weights_only`. A table becomes a tuple, which nothing else here is."""
    if isinstance(value, dict):
        return {key: _as_plain(each) for key, each in value.items()}
    if not isinstance(value, Table):
        return value
    if value.values.dtype.hasobject:
        return ("objects", value.values.tolist())
    # Indices ascend, so their differences compress far better.
    np.save(file := io.BytesIO(), np.diff(value.values, prepend=0) if value.values.dtype == np.int64 else value.values)
    return ("npy", zlib.compress(file.getbuffer(), 1))


def _from_plain(value: Any, cache: Cache | None) -> Any:
    if isinstance(value, dict):
        return {key: _from_plain(each, cache) for key, each in value.items()}
    if not isinstance(value, tuple):
        return value
    if value[0] == "objects":
        return Table(as_array("A stored field", value[1]))
    values = np.load(io.BytesIO(zlib.decompress(value[1])))
    return shared(cache, values.cumsum(axis=-1) if values.dtype == np.int64 else values)


def _checked_indices(call: str, indices: Any, count: int | None, where: str) -> Ints:
    """In ascending order."""
    if not isinstance(indices, Iterable) or isinstance(indices, str | bytes | Mapping):
        fix = "dataset.select(dataset.column(key) > 0)" if call == "select()" else "exclude(**json.load(file))"
        raise HeadraceError(f"{call} takes a list of indices or a boolean mask, as in {fix}, but got {brief(indices)}.")
    given = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
    if not given.size:
        return np.zeros(0, np.int64)
    if count is None:
        raise HeadraceError(f"The files do not say where {where} start. Exclude blocks, by their indices.")
    if given.dtype == bool and given.shape == (count,):
        return np.flatnonzero(given)
    if given.ndim != 1 or given.dtype.kind not in "iu":
        raise HeadraceError(
            f"{call} takes whole numbers, or a boolean mask of length {count:,}, as {where} has. It got {given.dtype} "
            f"values in the shape {given.shape}."
        )
    ascending = np.sort(given)
    if ascending[0] < 0 or ascending[-1] >= count:
        wrong = ascending[0] if ascending[0] < 0 else ascending[-1]
        raise SampleIndexError(f"There is no sample {wrong} for {call} in {where}: the count is {count:,}.")
    return ascending.astype(np.int64, copy=False)


def _check_series(source: StoredSource, groups: Array, edges: Ints, length: int) -> None:
    sizes = np.diff(edges)
    if len(sizes) == 1 or not (unused := int(sizes[sizes < length].sum())):
        return
    cause = f"{unused:,} of the {source.count:,} rows of {source.label} are in no window"
    if 2 * unused > source.count and len(set(groups[edges[:-1]].tolist())) < len(sizes):
        raise HeadraceError(
            f"{cause}, because the groups are interleaved. Write the rows sorted by group, then by time."
        )
    log.info(f"{cause}, because their groups are shorter than {length:,}.")


def _checked_weights(weights: Array) -> Array:
    if weights.dtype.kind not in "biuf":
        raise HeadraceError(f"weights must be numbers, but the first is {brief(weights[:1].tolist()[0])}.")
    weights = weights.astype(np.float64, copy=False)
    if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise HeadraceError(
            f"Each weight must be a finite number, 0 or more, but {len(wrong):,} are not: that of sample {wrong[0]} is "
            f"{weights[wrong[0]]}."
        )
    if not weights.any():
        raise HeadraceError("All the weights are zero. Give at least one sample a weight above zero.")
    return weights
