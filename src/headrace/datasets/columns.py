"""A value for each sample of a source, before any transform."""

import multiprocessing
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.datasets.samples import blamed
from headrace.datasets.sources import IndexedSource, Source, StoredSource
from headrace.errors import HeadraceError, brief, brief_names, log
from headrace.formats.derived.blocks import length_of
from headrace.formats.derived.rows import Rows
from headrace.formats.reader import Unstacked, settled
from headrace.order import Ints
from headrace.storage.cache import tables
from headrace.system.channels import Channel
from headrace.system.children import Child, stop_children
from headrace.system.cpus import usable_cpus
from headrace.system.failures import pickled_error
from headrace.system.progress import progress_bar
from headrace.system.tables import Array

Key = str | Callable[[Any], Any]
"""A field's name, `len`, or a function of the stored sample."""

_BYTES_IN_A_READ, _READS_IN_A_SPAN = 8_000_000, 8
_SAMPLES_IN_A_READ, _OFFSETS_IN_A_READ = 1 << 14, 1 << 18
_SECONDS_WORTH_WORKERS, _MOST_WORKERS = 1, 16
_LONGEST_FIXED_TEXT = 64
_BYTES_WORTH_ADVICE = 2e9


class Classes(NamedTuple):
    names: Array
    numbers: Ints
    """Of each sample's class."""
    counts: Ints


def column_of(source: Source, key: Key) -> Array:
    if not isinstance(key, str) and not callable(key):
        raise HeadraceError(f"A column's key is a field's name, len or a function, but this is {brief(key)}.")
    if isinstance(source, IndexedSource):
        return _by_indexing(source, key)
    assert isinstance(source, StoredSource)
    reader, view = source.reader, source.view
    source.require_stored_rows("A column")
    if isinstance(key, str) and reader.lacks(key):
        known = brief_names(reader.fields or ())
        raise HeadraceError(f"{reader.url} has no field {brief(key)}. Its fields are {known}.")
    if not source.count or (key is len and source.block_size):
        return np.full(source.count, source.block_size or 0)
    scan = _Scan(Rows(reader, view, (key,) if isinstance(key, str) else source.columns), key)
    version = reader.version_of(scan.rows.columns) if isinstance(key, str) or key is len else None
    if version is None:
        return scan.values()
    name = f"column {key!r} {scan.rows.columns} of {version}"
    if view.description and (whole := tables.found(reader.cache, name)):
        return whole.values[view.all_ids()]
    name += f"{view.description} {[each.max_block for each in view.splits]}" if view.description else ""
    return tables.derived(reader.cache, name, partial(reader.scans.array, name, scan.values)).values


def values_for(source: Source, argument: str, given: Any, convert: Callable[[Array], Array] | None = None) -> Array:
    """One for each sample, from a key or from an array. A null would pass for a value, so it is refused."""
    is_key = isinstance(given, str) or callable(given)
    if not is_key and (
        not hasattr(given, "__len__") or (isinstance(given, list | tuple) and len(given) != source.count)
    ):
        raise HeadraceError(
            f"{argument} needs a field's name, a function of the sample, or one value for each of the {source.count:,} "
            f"samples of {source.label}, but is {brief(given)}."
        )
    values = column_of(source, given) if is_key else as_array(argument, given)
    values = convert(values) if convert else values
    if values.shape != (source.count,):
        fix = "Give a function that picks one." if is_key else "Make it from this view, as with dataset.column()."
        raise HeadraceError(
            f"{argument} needs one value for each of the {source.count:,} samples of {source.label}, but has the shape "
            f"{values.shape}. {fix}"
        )
    is_null = values != values if values.dtype.kind in "fcmM" else np.zeros(0, bool)
    if values.dtype.hasobject:
        is_null = np.array([each is None or (np.isscalar(each) and each != each) for each in values])
    is_field = isinstance(source, StoredSource) and isinstance(given, str)
    if is_field and f"{given}_mask" in source.rows.read(np.zeros(1, np.int64), (given,))[0]:  # type: ignore[attr-defined]
        is_null = ~column_of(source, f"{given}_mask").astype(bool)
    if len(nulls := np.flatnonzero(is_null)):
        raise HeadraceError(
            f"{argument} is null or NaN for {len(nulls):,} samples of {source.label}, such as row {nulls[0]}. Leave "
            "them out with select(), or give an array that has a value for them."
        )
    return values


def classes_for(source: StoredSource, argument: str, given: Any) -> Classes:
    return classes_of(argument, values_for(source, argument, given))


def classes_of(argument: str, values: Array) -> Classes:
    if values.dtype.kind in "biu" and 0 <= values.min() <= values.max() < len(values):  # That needs no sorting.
        counts = np.bincount(values := values.astype(np.int64, copy=False))
        return Classes(np.flatnonzero(counts), ((counts > 0).cumsum() - 1)[values], counts[counts > 0])
    try:
        return Classes(*np.unique(values, return_inverse=True, return_counts=True))
    except (TypeError, ValueError):
        kinds = brief(sorted({type(each).__name__ for each in values}))
        raise HeadraceError(f"{argument} needs numbers or texts, all of one kind, but has {kinds}.") from None


def as_array(argument: str, given: Any) -> Array:
    try:
        values = np.asarray(given) if hasattr(given, "__array__") else None
    except (TypeError, RuntimeError) as error:
        raise HeadraceError(f"{argument} can't be made a NumPy array: {error}") from error
    if values is None and isinstance(given, Sequence) and not isinstance(given, str | bytes):
        return _as_column(list(given))
    if values is None or not values.ndim:
        raise HeadraceError(f"{argument} must be an array or a list, but is {brief(given)}.")
    if values.dtype.hasobject and values.ndim == 1:
        return _as_column(values.tolist())
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _by_indexing(source: IndexedSource, key: Key) -> Array:
    values = []
    with progress_bar(f"headrace: reading the column {brief(_name(key))}", source.count, "sample") as bar:
        for index in range(source.count):
            values.append(_value_of(key, source.dataset[index], index, source.label))
            bar.update(1)
    return _as_column(values)


def _as_column(values: list[Any]) -> Array:
    """Long texts, and values that differ in kind or shape, stay Python objects."""
    kinds = set(map(type, values))
    if kinds and kinds <= {str, np.str_}:
        if max(map(len, values)) <= _LONGEST_FIXED_TEXT and "\0" not in "".join(values):
            return np.array(values, str)
    elif all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds) or kinds == {np.datetime64}:
        return np.array(values)
    elif kinds <= {np.ndarray, torch.Tensor} and len({each.shape for each in values}) == 1:
        return np.stack(values)
    return np.fromiter(values, object, len(values))


def _end_to_end(parts: list[Array]) -> Array:
    if len({(each.dtype.kind in "biuf" or each.dtype.kind, each.shape[1:]) for each in parts}) > 1:
        parts = [np.fromiter(each if each.ndim > 1 else each.tolist(), object, len(each)) for each in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class _NoValueError(Exception):
    pass


class _Scan:
    def __init__(self, rows: Rows, key: Key) -> None:
        self.rows, self._key = rows, key
        self._step = int(np.clip(_BYTES_IN_A_READ // max(rows.read_bytes, 1), 1, _SAMPLES_IN_A_READ))
        self._is_direct = False
        """Whether the format has the values apart from the rest of the samples."""

    def values(self) -> Array:
        rows, reader, key = self.rows, self.rows.reader, self._key
        reader.prepare(rows.columns)
        if key is len:
            self._by_sample(first := rows.view.ids(np.zeros(1, np.int64)))  # It refuses what has no length.
            self._is_direct = reader.lengths(first, rows.columns) is not None
        else:
            self._is_direct = isinstance(key, str) and reader.stores_by_column
        if "://" in reader.url and not self._is_direct and len(rows) * rows.stored_bytes > _BYTES_WORTH_ADVICE:
            log.info(
                f"This column needs all {len(rows) * rows.stored_bytes / 1e9:,.0f} GB of {reader.url}, on each node. "
                'To read them only once, give scan_dir=, or write it with optimize(fn, dataset, "side") and join that.'
            )
        step = _OFFSETS_IN_A_READ if self._is_direct else self._step * (_READS_IN_A_SPAN if reader.wants_hints else 1)
        edges = rows.unit_edges
        spans = list(pairwise([*range(0, len(rows), step), len(rows)] if edges is None else edges.tolist()))
        parts = []
        with progress_bar(f"headrace: reading the column {brief(_name(key))}", len(rows), "sample") as bar:
            for part in _in_workers(self._span, spans):
                parts.append(part)
                bar.update(len(part))
        return _end_to_end(parts)

    def _span(self, start: int, stop: int) -> Array:
        rows = self.rows
        ids = rows.view.ids(np.arange(start, stop))
        if self._is_direct and (values := self._at_once(ids)) is not None:
            return values
        if stop - start > self._step and ids[0] < ids[-1]:
            rows.expect(np.array([start]), np.array([stop]))
        parts = np.split(ids, range(self._step, len(ids), self._step))
        return _end_to_end([self._by_sample(each) if (got := self._at_once(each)) is None else got for each in parts])

    def _at_once(self, ids: Ints) -> Array | None:
        reader, key, columns = self.rows.reader, self._key, self.rows.columns
        if not isinstance(key, str):
            return reader.lengths(ids, columns) if self._is_direct else None
        try:
            stack = settled(reader.scan_stacked(ids, columns))
        except HeadraceError:
            raise
        except Exception:  # Reading one by one will name the sample.
            return None
        values = stack.get(key) if isinstance(stack, dict) else None
        if isinstance(values, Unstacked):
            return _as_column(values.values)
        return values if isinstance(values, np.ndarray) else None

    def _by_sample(self, ids: Ints) -> Array:
        reader = self.rows.reader
        try:
            samples = reader.read(ids, self.rows.columns)
        except HeadraceError:
            raise
        except Exception as error:
            if len(ids) > 1:
                return _end_to_end([self._by_sample(each) for each in ids[:, None]])
            raise blamed(error, f"Sample {ids[0]} of {reader.url} could not be decoded") from error
        pairs = zip(ids.tolist(), samples, strict=True)
        return _as_column([_value_of(self._key, sample, number, reader.url) for number, sample in pairs])


def _name(key: Key) -> str:
    return key if isinstance(key, str) else getattr(key, "__name__", type(key).__name__)


def _value_of(key: Key, sample: Any, number: int, place: str) -> Any:
    try:
        return _value(key, sample)
    except _NoValueError as error:
        raise HeadraceError(f"Sample {number} of {place} has no {_name(key)!r}: {error}.") from None
    except Exception as error:
        raise blamed(error, f"Sample {number} of {place} has no {brief(_name(key))}") from error


def _value(key: Key, sample: Any) -> Any:
    if isinstance(key, str):
        if not isinstance(sample, Mapping):
            raise _NoValueError(f"it is a {type(sample).__name__}, and has no fields. Give a function of the sample")
        if key not in sample:
            raise _NoValueError("it lacks that field. Give a function of the sample, with a value for that case")
        return sample[key]
    if key is len and isinstance(sample, Mapping):
        try:
            return length_of(sample)
        except ValueError as error:
            raise _NoValueError(f"{error}. Name a field in place of len, or choose its tokens with columns=") from None
    return key(sample)


def _in_workers(read: Callable[[int, int], Array], spans: list[tuple[int, int]]) -> Iterator[Array]:
    """The spans' values, in order. The first two show whether workers are worth their start."""
    for span in spans[:2]:
        began = time.perf_counter()
        yield read(*span)
    rest, seconds = spans[2:], time.perf_counter() - began
    count = min(usable_cpus(), _MOST_WORKERS, len(rest))
    can_fork = not multiprocessing.current_process().daemon and not torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if count < 2 or seconds * len(rest) < _SECONDS_WORTH_WORKERS or not can_fork:
        yield from (read(*span) for span in rest)
        return
    children: list[Child] = []
    try:
        for number in range(count):
            children.append(Child(multiprocessing.get_context("fork"), partial(_serve, read, rest[number::count])))
        for number in range(len(rest)):
            child = children[number % count]
            while not child.wait(60):
                pass
            if (message := child.receive()) is None:
                raise HeadraceError(f"A process that was reading a column {child.cause_of_death()}")
            if isinstance(answer := pickle.loads(message), Exception):
                raise answer
            yield answer
    finally:
        stop_children(children, 0)


def _serve(read: Callable[[int, int], Array], spans: list[tuple[int, int]], channel: Channel) -> None:
    torch.set_num_threads(1)
    try:
        for span in spans:
            channel.send(pickle.dumps(read(*span)))
    except Exception as error:
        channel.send(pickled_error(error))
