"""Checks that two datasets belong together, and finds each sample's row in the other."""

import os
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from headrace.datasets.columns import as_array, column_of, values_for
from headrace.datasets.sources import StoredSource
from headrace.errors import HeadraceError, brief
from headrace.formats.common.tensors import is_tensor
from headrace.formats.derived.joined import Arrays
from headrace.order import Ints
from headrace.storage.cache.tables import shared
from headrace.system.tables import Array, Table

_ROWS_TO_JUDGE_BY = 64
_LONGEST_ID_WITH_SPACES = 64
_BY_KEY = "or join by a field that both have, with on=."


def options_for(location: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the main dataset. Its secrets go only to a store of the same kind, or to the same web server."""
    ours, theirs = (urlsplit(os.fspath(each)) for each in (given["input_dir"], location))
    is_same = ours.scheme == theirs.scheme and (ours.netloc == theirs.netloc or not ours.scheme.startswith("http"))
    return {
        name: given.get(name) for name in ("cache_dir", "max_cache_size", *["scan_dir", "storage_options"] * is_same)
    }


def tables_of(source: StoredSource, arrays: Any) -> dict[str, Table]:
    fields = dict(field for name, each in arrays.items() for field in _as_fields(name, each))
    if not fields or not all(isinstance(name, str) for name in fields):
        raise HeadraceError(f"join() needs arrays by name, but got the names {brief(list(fields))}.")
    if len(lengths := {len(each) for each in fields.values()}) > 1 or 0 in lengths:
        raise HeadraceError(
            f"The arrays to join have the lengths {brief(sorted(lengths))}. Give each a row for each sample."
        )
    for name, each in fields.items():
        if each.dtype.kind not in "biufcmMOSU":
            raise HeadraceError(
                f"The field {brief(name)} has the dtype {each.dtype}. Give each part a name of its own."
            )
    return {name: shared(source.reader.cache, each) for name, each in fields.items()}


def _as_fields(name: str, given: Any) -> Iterator[tuple[str, Array]]:
    """A pandas column gets the forms that it would have from a Parquet file."""
    if hasattr(given, "isna"):
        is_null, dtype = np.asarray(given.isna()), given.dtype
        if getattr(dtype, "tz", None):
            given = given.dt.tz_convert(None)
        elif hasattr(dtype, "numpy_dtype") and dtype.kind in "biuf":
            given = given.to_numpy(dtype.numpy_dtype, na_value=np.nan if dtype.kind == "f" else 0)
            if dtype.kind != "f" and is_null.any():
                yield f"{name}_mask", ~is_null
        elif dtype.kind == "O" and is_null.any():
            given = np.where(is_null, np.array(None), given.to_numpy(object))
    yield name, as_array(f"The field {brief(name)}", given)


def holds_bare_tokens(source: StoredSource, side: StoredSource) -> bool:
    """Anything else on either side must be dicts."""
    if side.runs_user_code or side.curation:
        raise HeadraceError(
            f"{side.label} has a transform, weights or exclusions, which a join would ignore. Join the plain dataset, "
            "and give those to the result."
        )
    if type(row := side.rows.first()) is not dict:
        raise HeadraceError(f"{side.label} holds a {type(row).__name__}, and join() needs fields. Write it as dicts.")
    sample = source.rows.first()
    is_array = isinstance(sample, np.ndarray) or is_tensor(sample)
    is_bare = is_array and sample.ndim == 1 and "int" in str(sample.dtype)
    if type(sample) is not dict and not is_bare:
        raise HeadraceError(
            f"{source.label} holds a {type(sample).__name__}, and fields can be added only to dicts and tokens. "
            "Look the values up in a transform, by get_sample_info().index."
        )
    return is_bare


def matches_of(source: StoredSource, side: StoredSource, on: str | None) -> Table | None:
    """As `Joined` takes them."""
    if on is None:
        _check_same_rows(source, side)
    rows = None if on is None else _by_key(source, side, on)
    if not source.view.description:
        return None if rows is None else shared(source.reader.cache, rows)
    rows = np.arange(source.count) if rows is None else rows
    ids = source.view.all_ids()
    if source.repeats:
        ids, places = np.unique(ids, return_index=True)
        rows = rows[places]
    following = np.append(rows, rows[-1] + 1).repeat(np.diff(ids, prepend=-1, append=source.stored_count - 1))
    matches = np.invert(following, out=following)
    matches[ids] = rows
    return shared(source.reader.cache, matches)


def _check_same_rows(source: StoredSource, side: StoredSource) -> None:
    if source.repeats:
        raise HeadraceError(f"{source.label} repeats samples (subsample is above 1). Leave that out, {_BY_KEY}")
    if side.count != source.count:
        raise HeadraceError(
            f"{side.label} has {side.count:,} rows, and this view of {source.label} has {source.count:,}. Join at the "
            f"view that it was made from. Make it before any exclude(), and select or split afterwards, {_BY_KEY}"
        )
    made_from = side.reader.made_from
    expected = [source.identity, source.reader.made_from and f"{source.reader.made_from} {source.form}".strip()]
    if made_from and f"{made_from} {side.form}".strip() not in expected:
        raise HeadraceError(
            f"{side.label} was made from other data than this view of {source.label}, so their rows would not match. "
            f"Make it again with optimize(fn, dataset, ...), {_BY_KEY}"
        )
    if not made_from and (key := _shuffled_key(source, side)):
        raise HeadraceError(
            f"{side.label} has the values of {brief(key)} in another order than {source.label}, so their rows would "
            f"not match. Pass on={brief(key)}, or leave that field out."
        )


def _shuffled_key(source: StoredSource, side: StoredSource) -> str | None:
    """A field of both that looks like an id, judged by some of the rows."""
    rows, shared_names = np.unique(np.linspace(0, source.count - 1, _ROWS_TO_JUDGE_BY).astype(np.int64)), _names(source)
    for name in filter(shared_names.__contains__, side.columns or _names(side)):
        own = _values_at(source, rows, name)
        if all(map(_may_be_an_id, own)) and len(set(own)) == len(own) and _values_at(side, rows, name) != own:
            theirs = column_of(side, name)
            if _has_all(theirs, own):
                return name
    return None


def _names(source: StoredSource) -> list[str]:
    """Some formats, such as JSON Lines, don't list their fields."""
    if source.reader.fields is not None:
        return list(source.reader.fields)
    first = source.reader.read(np.array([0]))[0]
    return list(first) if type(first) is dict else []


def _values_at(source: StoredSource, rows: Ints, name: str) -> list[Any]:
    return [each.get(name) if type(each) is dict else None for each in source.rows.read(rows, (name,))]


def _may_be_an_id(value: Any) -> bool:
    """A path or a URL may be long. Long prose is no id, and would be costly to read whole."""
    if isinstance(value, str):
        return len(value) <= _LONGEST_ID_WITH_SPACES or " " not in value
    return isinstance(value, int | np.integer)


def _has_all(column: Array, values: list[Any]) -> bool:
    if column.dtype.kind == "O":
        return set(values) <= set(filter(_may_be_an_id, column))
    return column.ndim == 1 and column.dtype.kind in "iuU" and bool(np.isin(np.array(values), column).all())


def _by_key(source: StoredSource, side: StoredSource, on: str) -> Ints:
    if not isinstance(on, str):
        raise HeadraceError(f"on must be the name of a field, but is {brief(on)}.")
    if side.reader.lacks(on) and isinstance(side.reader, Arrays):
        raise HeadraceError(f"The table has no column {brief(on)}. If that is its index, call reset_index() first.")
    keys, known = (values_for(each, f"The key {brief(on)}", on) for each in (source, side))
    kinds = {keys.dtype.kind, known.dtype.kind}
    if len(kinds) > 1 and (kinds != {"i", "u"} or np.uint64 in (keys.dtype, known.dtype)):
        keys, known = keys.astype(object), known.astype(object)  # NumPy would compare them as floats or as texts.
    try:
        order = known.argsort(kind="stable")
        known = known[order]
        places = np.minimum(known.searchsorted(keys), len(known) - 1)
    except (TypeError, ValueError):
        raise HeadraceError(
            f"{brief(on)} can't be compared: it is like {brief(keys[:1].tolist()[0])} in {source.label} and like "
            f"{brief(known[:1].tolist()[0])} in {side.label}. Give it one type in both."
        ) from None
    if len(twice := known[1:][known[1:] == known[:-1]]):
        raise HeadraceError(
            f"{side.label} has the {brief(on)} {brief(twice[:1].tolist()[0])} twice. Keep one row for each."
        )
    if len(missing := keys[known[places] != keys]):
        raise HeadraceError(
            f"{side.label} lacks {len(missing):,} values of {brief(on)}, such as {brief(missing[:1].tolist()[0])}. Add "
            f"them, or first keep the others: dataset.select(np.isin(dataset.column({brief(on)}), its_keys))."
        )
    return order[places]
