"""Sorts a catalog's samples into buckets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from headrace.datasets.buckets import MAX_BUCKETS, Buckets
from headrace.datasets.columns import as_array, classes_of, values_for
from headrace.datasets.sources import Catalog, Source, StoredSource
from headrace.errors import HeadraceError, brief
from headrace.formats.common.boundaries import TOKENS_KEY
from headrace.order.bounds import least_padding
from headrace.order.buckets import NO_BUCKET, Sorted
from headrace.order.curation import Curation
from headrace.order.integers import hash_each
from headrace.storage.cache.cache import Cache
from headrace.storage.cache.tables import derived, mapped_or_shared
from headrace.system.tables import Array, Table, digest_of

_LENGTHS_TO_JUDGE_BY = 1 << 18


class Choice(NamedTuple):
    """The bounds that a budget has led to. A run keeps them, whatever data joins it."""

    budget: float
    bounds: Sequence[float]


@dataclass(frozen=True, kw_only=True, eq=False)
class Sorting:
    asked: Buckets
    labels: Sequence[str]
    """What is in each bucket: a range, a value, or a source's number."""
    bounds: Sequence[float] | None
    sizes: Sequence[int] | None
    sources: Sequence[Sorted]
    keys: Sequence[Array | None]
    """Each source's column."""

    def digest(self, source: int, rows: int) -> str:
        """Of the keys of a source's first rows."""
        keys = self.keys[source]
        return "" if keys is None else _digest(keys[:rows])

    def of_first_rows(self, counts: Sequence[int]) -> "Sorting":
        """As it was before an append."""
        sources = []
        for own, count in zip(self.sources, counts, strict=True):
            buckets = np.full(count, own.buckets) if isinstance(own.buckets, int) else own.buckets.values[:count]
            sources.append(own._replace(histogram=np.bincount(buckets, minlength=len(self.labels))))
        return replace(self, sources=sources)

    def with_exclusions(self, catalog: Catalog, *, stand_ins: bool) -> tuple[list[Sorted], list[Curation | None]]:
        """A stand-in is from the same bucket. An excluded row that gets none has no bucket, and so never comes."""
        sources, curations = list(self.sources), [source.curation for source in catalog.sources]
        for number, (source, curation) in enumerate(zip(catalog.sources, curations, strict=True)):
            if curation is None or not len(curation.excluded):
                continue
            own, lengths, _ = sources[number]
            buckets = np.full(source.count, own, np.int16) if isinstance(own, int) else own.values.copy()
            if stand_ins or curation.edges is not None:
                curations[number] = within = curation.within(buckets, required=True)
                assert within.peers
                buckets[curation.excluded[within.peers.counts == 0]] = NO_BUCKET
            else:
                curations[number], buckets[curation.excluded] = None, NO_BUCKET
            table = mapped_or_shared(_cache(source), buckets)
            sources[number] = Sorted(table, lengths, _histogram(source, table, len(self.labels)))
        return sources, curations


def for_buckets(catalog: Catalog) -> Catalog:
    """What a bucket gets of a resampled pass is left to chance, so such a pass can't end an epoch of a known length."""
    if catalog.kind == "parallel":
        raise HeadraceError("Buckets can't sort the tuples of a ParallelStreamingDataset. Use join() to pair samples.")
    is_resampled = any(source.curation and source.curation.edges is not None for source in catalog.sources)
    if catalog.kind == "weighted" or not is_resampled:
        return catalog
    return replace(catalog, kind="weighted", weights=[source.count for source in catalog.sources])


def sorted_into(asked: Buckets, catalog: Catalog, kept: Choice | None = None) -> Sorting:
    if asked.by is None:
        return _by_source(asked, catalog.sources)
    keys = _keys(asked, catalog.sources)
    return _by_bounds(asked, catalog, keys, kept) if asked.is_bounded else _by_value(asked, catalog.sources, keys)


def _keys(asked: Buckets, sources: Sequence[Source]) -> list[Array]:
    """An array has the sources' values end to end."""
    by, convert = asked.by, None if asked.is_bounded else _shapes_as_text
    if isinstance(by, str) or callable(by):
        return [values_for(own, "by", key, convert) for own, key in map(partial(_key_for, asked), sources)]
    values, counts = as_array("by", by), [source.count for source in sources]
    if len(values) != sum(counts):
        raise HeadraceError(
            f"by needs one value for each of the {sum(counts):,} samples, but has {len(values):,}. Beside a split such "
            "as val_split, make the array a field with join(), and give that field's name."
        )
    parts = np.split(values, np.cumsum(counts[:-1], dtype=int))
    return [values_for(source, "by", part, convert) for source, part in zip(sources, parts, strict=True)]


def _shapes_as_text(values: Array) -> Array:
    """A pair such as (height, width) is one value, however its format holds it."""
    is_nested = values.ndim == 2 or (values.dtype.hasobject and all(np.ndim(each) == 1 for each in values))
    return np.array([str(tuple(np.asarray(each).tolist())) for each in values]) if is_nested else values


def _key_for(asked: Buckets, source: Source) -> tuple[Source, Any]:
    """A dict's length is that of its tokens. Under bounds, a field that is a sequence stands for its length."""
    by = asked.by
    if not isinstance(by, str):
        return source, by
    first = source.rows.first() if isinstance(source, StoredSource) else source.finish(0, None)
    fields = first if isinstance(first, Mapping) else {}
    if by == "len" and by not in fields:
        if TOKENS_KEY not in fields:
            return source, len
        by = TOKENS_KEY
    elif not (asked.is_bounded and _is_sequence(fields.get(by))):
        return source, by
    if by == TOKENS_KEY and isinstance(source, StoredSource):  # The format may know these without reading them.
        return replace(source, columns=(by,)), len
    return source, lambda sample: len(sample[by])


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or bool(getattr(value, "ndim", 0))


def _by_source(asked: Buckets, sources: Sequence[Source]) -> Sorting:
    if len(sources) > MAX_BUCKETS:
        raise HeadraceError(f"Buckets() can keep {MAX_BUCKETS:,} sources apart, and there are {len(sources):,}.")
    if isinstance(asked.sizes, list) and len(asked.sizes) != len(sources):
        raise HeadraceError(f"sizes must have a size for each of the {len(sources)} sources, but is {asked.sizes}.")
    sizes = asked.sizes if isinstance(asked.sizes, list) else _sizes_of(asked, [source.name for source in sources])
    rows = np.diag([source.count for source in sources])
    each = [Sorted(number, None, histogram) for number, histogram in enumerate(rows)]
    labels = [source.label for source in sources]
    return Sorting(asked=asked, labels=labels, bounds=None, sizes=sizes, sources=each, keys=[None] * len(sources))


def _by_value(asked: Buckets, sources: Sequence[Source], keys: list[Array]) -> Sorting:
    classes = [classes_of("by", each) for each in keys]
    values = sorted({value for each in classes for value in each.names[: MAX_BUCKETS + 1].tolist()}, key=_in_any_order)
    if len(values) > MAX_BUCKETS:
        count = max(len(values), *(len(each.names) for each in classes))
        raise HeadraceError(
            f"by has {count:,} distinct values, such as {brief(values[-1])}, and the limit is {MAX_BUCKETS:,} buckets. "
            "Give bounds= or budget=, or a function that rounds the value."
        )
    places, each = {value: place for place, value in enumerate(values)}, []
    for source, (names, numbers, _), own in zip(sources, classes, keys, strict=True):
        buckets = mapped_or_shared(_cache(source), np.array([places[name] for name in names.tolist()], "i2")[numbers])
        lengths = mapped_or_shared(_cache(source), own) if own.dtype.kind in "iuf" else None
        each.append(Sorted(buckets, lengths, _histogram(source, buckets, len(values))))
    labels, sizes = list(map(repr, values)), _sizes_of(asked, values)
    return Sorting(asked=asked, labels=labels, bounds=None, sizes=sizes, sources=each, keys=keys)


def _in_any_order(value: Any) -> tuple[Any, ...]:
    return (0, value) if isinstance(value, int | float) else (1, repr(value))


def _sizes_of(asked: Buckets, values: Sequence[Any]) -> list[int] | None:
    if not isinstance(asked.sizes, dict):
        return None
    sizes = {str(value): size for value, size in asked.sizes.items()}  # A config file may give numbers as text.
    if missing := [value for value in values if str(value) not in sizes]:
        raise HeadraceError(f"sizes has no entry for {len(missing):,} bucket(s), such as {brief(missing[0])}.")
    return [sizes[str(value)] for value in values]


def _by_bounds(asked: Buckets, catalog: Catalog, keys: list[Array], kept: Choice | None) -> Sorting:
    sources = catalog.sources
    longest = max(_longest(asked, source, each) for source, each in zip(sources, keys, strict=True))
    if not longest:
        raise HeadraceError("Every sample has the length 0, so there is nothing to bucket. Check by=.")
    bounds: list[Any] = list(asked.bounds or ())
    if not bounds and kept and kept.budget == asked.budget:
        bounds = [*kept.bounds, *([longest] if longest > kept.bounds[-1] else [])]
    bounds = bounds or _chosen_bounds(catalog, keys, longest)
    if all(each.dtype.kind in "iu" for each in keys):
        bounds = [each if math.isinf(each) or each < 1 else int(each) for each in bounds]
    else:
        bounds = list(map(float, bounds))
    sizes = asked.sizes
    if asked.budget:
        fitting = (int(asked.budget // bound) for bound in bounds)
        sizes = [each - each % asked.multiple_of or each for each in fitting]
    assert not isinstance(sizes, dict)
    each = [_within(bounds, source, own) for source, own in zip(sources, keys, strict=True)]
    labels = [f"{low:,} to {high:,}" for low, high in zip([0, *bounds], bounds, strict=False)]
    return Sorting(asked=asked, labels=labels, bounds=bounds, sizes=sizes, sources=each, keys=keys)


def _longest(asked: Buckets, source: Source, lengths: Array) -> Any:
    """Of the samples that are not excluded. It refuses any that has no bucket."""
    if lengths.dtype.kind not in "iuf":
        raise HeadraceError(f"With bounds or budget, by must give numbers, but {source.label} has {brief(lengths[0])}.")
    if source.curation and len(source.curation.excluded):
        lengths = lengths.copy()
        lengths[source.curation.excluded] = 0
    limits = {"the last bound": asked.bounds and asked.bounds[-1], "budget": asked.budget}
    limits["device_budget"] = asked.device_budget
    longest, shortest = lengths.max().item(), lengths.min().item()
    if shortest < 0:
        raise HeadraceError(
            f"by is {shortest} for sample {source.stored_index(int(lengths.argmin()))} of {source.label}."
        )
    for name, limit in limits.items():
        if limit and longest > limit:
            raise HeadraceError(
                f"{np.count_nonzero(lengths > limit):,} sample(s) of {source.label} are longer than {name}, {limit:,}. "
                f"The longest is sample {source.stored_index(int(lengths.argmax()))}, at {longest:,}. Raise the limit, "
                f"or leave them out with dataset.select(dataset.column(...) <= {limit})."
            )
    return longest


def _chosen_bounds(catalog: Catalog, keys: list[Array], longest: Any) -> list[Any]:
    """From a fixed sample of each source."""
    lengths, weights = [np.array([longest])], [np.zeros(1)]
    shares = catalog.weights or [source.count for source in catalog.sources]
    most = max(_LENGTHS_TO_JUDGE_BY // len(keys), 256)
    for own, share in zip(keys, shares, strict=True):
        if len(own) > most:
            own = own[hash_each(np.zeros(1, np.uint64), np.arange(most)) % np.uint64(len(own))]
        lengths.append(np.minimum(own.astype(lengths[0].dtype if own.dtype.kind != "f" else float), longest))
        weights.append(np.full(len(own), share / len(own)))
    return least_padding(np.concatenate(lengths), np.concatenate(weights))


def _within(bounds: list[Any], source: Source, lengths: Array) -> Sorted:
    def buckets_of_rows() -> Array:
        # Only an excluded row can lie beyond the last bound.
        return np.array(bounds[:-1]).searchsorted(lengths).astype(np.int16)

    name, cache = f"buckets {bounds} of {lengths.dtype} {digest_of(lengths)}", _cache(source)
    buckets = derived(cache if source.count > _LENGTHS_TO_JUDGE_BY else None, name, buckets_of_rows)
    return Sorted(buckets, mapped_or_shared(cache, lengths), _histogram(source, buckets, len(bounds)))


def _histogram(source: Source, buckets: Table, count: int) -> Array:
    edges, step = (
        source.curation and source.curation.edges,
        1 << 18,
    )  # In parts, so that no copy is as long as the data.
    total = np.zeros(count + 1)
    for start in range(0, source.count, step):
        weights = np.diff(edges.values[start : start + step + 1]) * (source.count / edges.values[-1]) if edges else None
        total += np.bincount(buckets.values[start : start + step] - NO_BUCKET, weights, count + 1)
    return total[1:]


def _digest(keys: Array) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(keys.tolist()).encode()) if keys.dtype.hasobject else digest_of(keys)


def _cache(source: Source) -> Cache | None:
    return source.reader.cache if isinstance(source, StoredSource) else None
