"""Which form each Arrow type takes. docs/formats.md has the table."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.images import open_image, upright
from headrace.formats.parquet.arrow import bare_array, bare_type, item_type, require_pyarrow
from headrace.formats.parquet.forms import BytesForm, Form, ListForm, NullableForm, NumberForm, StructForm
from headrace.formats.reader import ListCell

FieldPath = tuple[str, ...]
"""A column's name, and those of the structs' fields below it. `ITEMS` stands for all that is inside a list."""

ITEMS = "[]"
_DTYPES = {"halffloat": "float16", "float": "float32", "double": "float64", "date32[day]": "M8[D]"}
_PYTHON_DTYPES = ("bool", "int64", "float64")


def list_columns(forms: Iterable[StructForm]) -> dict[str, list[str]]:
    """For a native index's metadata: the columns that may hold a `ListCell`, which is stored as a plain list."""

    def has_list(form: Form) -> bool:
        if isinstance(form, ListForm):
            return form.container is not None or isinstance(form.item, ListForm)
        inner = (
            form.fields.values()
            if isinstance(form, StructForm)
            else [form.form]
            if isinstance(form, NullableForm)
            else []
        )
        return any(map(has_list, inner))

    names = sorted({name for each in forms for name, form in each.fields.items() if has_list(form)})
    return {"list_columns": names} if names else {}


def features_of(schema: Any) -> dict[str, Any]:
    """The `datasets` library's notes on the columns."""
    with suppress(LookupError, RecursionError, TypeError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def row_form(url: str, schema: Any, names: Iterable[str], nulls: Collection[FieldPath] | None) -> StructForm:
    """`nulls` are the fields that are null anywhere in the dataset. With None, all values are Python's own."""
    images = {}
    with suppress(AttributeError, LookupError, RecursionError, TypeError):
        images = _images_in(features_of(schema))  # Nothing else tells an image from any other struct.
    return _struct(url, [schema.field(name) for name in names], (), images, nulls)


def _struct(url: str, fields: Iterable[Any], path: FieldPath, images: Any, nulls: Any) -> StructForm:
    images = images if isinstance(images, dict) else {}
    forms = {each.name: _form(url, each.type, (*path, each.name), images.get(each.name), nulls) for each in fields}
    for name, form in forms.items():
        if isinstance(form, NullableForm) and form.masked and f"{name}_mask" in forms:
            raise HeadraceError(
                f"{brief(name)} in {url} has nulls, and its mask would hide the field {brief(name + '_mask')}. "
                "Leave one of the two out with columns=."
            )
    return StructForm(forms)


def _form(url: str, declared: Any, path: FieldPath, images: Any, nulls: Collection[FieldPath] | None) -> Form:
    kind, types = bare_type(declared), require_pyarrow().types
    masked = nulls is not None and path in nulls and needs_mask(kind)
    if nulls is not None and (*path, ITEMS) not in nulls and (numbers := _numeric_form(declared)):
        return NullableForm(numbers, masked=True) if masked else numbers
    if base := _dtype_of(kind):
        return NullableForm(NumberForm(base, as_python=np.dtype(base).kind not in "Mm"))
    if (items := item_type(kind)) is not None:
        item = _form(url, items, path, images, None)
        item = replace(item, convert=_pair) if types.is_map(kind) else item  # type: ignore[type-var]
        return NullableForm(ListForm(item, list if nulls is None else ListCell), masked)
    if types.is_struct(kind):
        if images is True or nulls is None:
            return NullableForm(_struct(url, kind, path, images, None), convert=_image if images is True else None)
        return _struct(url, kind, path, images, nulls)
    if types.is_decimal(kind):
        return NullableForm(BytesForm(is_text=True), convert=Decimal)
    if re.search("binary|string|null", str(kind)) and not kind.num_fields:
        is_uuid = getattr(declared, "extension_name", None) == "arrow.uuid"
        return NullableForm(BytesForm(is_text="binary" not in str(kind)), convert=_uuid if is_uuid else None)
    raise HeadraceError(f"headrace can't read {brief(path[0])} in {url}, a {kind}. Leave it out with columns=.")


def _numeric_form(declared: Any) -> Form | None:
    """For a number, or lists of numbers to any depth."""
    kind = bare_type(declared)
    if (items := item_type(kind)) is None:
        return NumberForm(base, base in _PYTHON_DTYPES) if (base := _dtype_of(kind)) else None
    item = _numeric_form(items)
    size: int = getattr(kind, "list_size", 0)
    if not (size and isinstance(item, NumberForm)):
        return item and ListForm(item)
    if getattr(declared, "extension_name", None) != "arrow.fixed_shape_tensor":
        return NumberForm(item.base, shape=(size, *item.shape))
    axes = tuple(declared.permutation or range(len(declared.shape)))
    return NumberForm(item.base, shape=tuple(declared.shape[axis] for axis in axes), axes=axes)


def _dtype_of(kind: Any) -> str | None:
    name = str(kind)
    if time := re.match(r"(timestamp|date64|duration|time32|time64)\[(\w+)", name):
        return f"{'M8' if time[1] in ('timestamp', 'date64') else 'm8'}[{time[2]}]"
    return name if re.fullmatch(r"u?int\d+|bool", name) else _DTYPES.get(name)


def needs_mask(kind: Any) -> bool:
    """Whether a type is stacked as numbers, and has no NaN or NaT to stand for a null."""
    form = _numeric_form(kind)
    return form is not None and form.dtype.kind not in "fMm"


def leaves(kind: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, bool]]:
    """For each of a type's columns in Parquet: its field, and whether its form depends on having nulls."""
    if (items := item_type(kind)) is not None:
        yield from (((*path, ITEMS), needs_mask(kind)) for _ in leaves(items))
    elif bare_type(kind).num_fields:
        yield from (leaf for each in bare_type(kind) for leaf in leaves(each.type, (*path, each.name)))
    else:
        yield path, needs_mask(kind)


def nulls_in(array: Any, path: FieldPath) -> Iterator[FieldPath]:
    array = bare_array(array)
    if item_type(array.type) is None and array.type.num_fields:
        for each, child in zip(array.type, array.flatten(), strict=True):
            yield from nulls_in(child, (*path, each.name))
    elif array.null_count:
        yield path
    while item_type(array.type) is not None:
        array = bare_array(array.flatten())
        if array.null_count and needs_mask(array.type):
            yield (*path, ITEMS)


def _images_in(feature: Any) -> Any:
    """True for an image or a list of them, and for a struct the same for each field."""
    if isinstance(feature, list):
        return _images_in(feature[0])
    if not isinstance(kind := feature.get("_type"), str):
        return {name: _images_in(each) for name, each in feature.items()}
    if kind == "Image":
        return bool(feature.get("decode", True))
    return "feature" in feature and _images_in(feature["feature"])


def _image(cell: dict[str, Any]) -> Any:
    """As the `datasets` library decodes it."""
    if cell["bytes"] is None and cell["path"] is not None:
        raise ValueError(f"the image is not in the Parquet file, which has only its path, {brief(cell['path'])}")
    return None if cell["bytes"] is None else upright(open_image(cell["bytes"]))


def _pair(entry: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(entry.values())


def _uuid(data: bytes) -> UUID:
    return UUID(bytes=data)
