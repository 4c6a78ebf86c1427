"""One field of a batch's samples: how its values are brought to one type, or refused if they disagree."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.errors import HeadraceError, brief
from headrace.system.failures import recast

EVEN_OUT = "Even them out in a transform or collate_fn."
_EXACT_IN_FLOAT64 = 2**53


class Field(NamedTuple):
    """Names a field and the samples that it is taken from, for messages."""

    name_sample: Callable[[int], str] = "sample {} of the batch".format
    keys: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return "sample" + "".join(f"[{brief(key)}]" for key in self.keys)

    def child(self, key: Any) -> "Field":
        return Field(self.name_sample, (*self.keys, key))

    def starting_at(self, start: int) -> "Field":
        return Field(lambda place: self.name_sample(start + place), self.keys)

    def refusal(self, kind: type[Exception], reason: str) -> HeadraceError:
        """`kind` is what torch's collation would raise, which a program may be catching."""
        return recast(kind(), f"{self} can't be batched: {reason}")

    def check_same(self, kind: type[Exception], what: str, traits: Sequence[Any], fix: str) -> None:
        for place, trait in enumerate(traits):
            if trait != traits[0]:
                raise self.refusal(
                    kind,
                    f"its {what} varies. It is {traits[0]} in {self.name_sample(0)}, and {trait} in "
                    f"{self.name_sample(place)}. {fix}",
                )

    def columns(self, samples: Sequence[Any]) -> dict[Any, list[Any]]:
        """Mappings, key by key."""
        first = samples[0]
        if type(first) is dict and len(set(map(len, samples))) == 1 and len(set(map(type, samples))) == 1:
            try:
                return {key: [each[key] for each in samples] for key in first}
            except KeyError:
                pass
        samples = _with_same_masks(samples)
        first = samples[0]
        for place, other in enumerate(samples):
            for key in (key for key in (*first, *other) if (key in first) != (key in other)):
                has, lacks = map(self.name_sample, (0, place) if key in first else (place, 0))
                raise self.refusal(
                    KeyError,
                    f"the field {brief(key)} is in {has}, but not in {lacks}. Choose the common fields with columns=, "
                    "or fill the others in with a transform.",
                )
        return {key: [each[key] for each in samples] for key in first}


WHOLE_SAMPLE = Field()


def _with_same_masks(samples: Sequence[Any]) -> Sequence[Any]:
    """A table that has no null in a column has no mask for it, and may be mixed with one that has."""
    if set(map(type, samples)) != {dict}:
        return samples
    masks = {key for each in samples for key in each if type(each[key]) is bool and str(key).endswith("_mask")}
    return [each | {mask: each.get(mask, True) for mask in sorted(masks) if mask[:-5] in each} for each in samples]


def array_of(numbers: Sequence[Any], field: Field) -> NDArray[Any]:
    """Single numbers of any types, with their exact values."""
    array = np.array(numbers)
    if array.dtype.kind in "biu" or (array.dtype.kind == "f" and not (abs(array) >= _EXACT_IN_FLOAT64).any()):
        return array
    return np.stack(widened(numbers, field))


def widened(values: Sequence[Any], field: Field) -> list[NDArray[Any]]:
    """Numbers, arrays or tensors as arrays of one dtype, which holds every value. torch would round to float32."""
    arrays = list(map(_as_array, values))
    dtypes = {each.dtype for each in [each for each in arrays if each.size] or arrays}  # An empty list has no dtype.
    kinds = {each.kind for each in dtypes}
    if not kinds <= set("biufc") and kinds not in ({"m"}, {"M"}):
        field.check_same(TypeError, "dtype", [each.dtype for each in arrays], EVEN_OUT)
        raise field.refusal(TypeError, f"no tensor can hold its values in {field.name_sample(0)}. {EVEN_OUT}")
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and "f" not in kinds:  # NumPy's choice for uint64 with a signed type.
        dtype = np.dtype(np.int64)
    wide = [each.astype(dtype, copy=False) for each in arrays]
    for place, (before, after) in enumerate(zip(arrays, wide, strict=True)):
        if before.dtype != dtype and not _is_exact(before, after):
            other = next(number for number, each in enumerate(arrays) if each.size and each.dtype != before.dtype)
            raise field.refusal(
                TypeError,
                f"it is {before.dtype} in {field.name_sample(place)}, and {arrays[other].dtype} in "
                f"{field.name_sample(other)}, and no dtype holds both exactly. {EVEN_OUT}",
            )
    return wide


def _as_array(value: Any) -> NDArray[Any]:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    numpy_lacks_it = value.is_floating_point() and value.dtype not in (torch.float16, torch.float64)
    return (value.float() if numpy_lacks_it else value).numpy()


def _is_exact(before: NDArray[Any], after: NDArray[Any]) -> bool:
    if before.dtype.kind in "mM":
        return after.astype(before.dtype).tobytes() == before.tobytes()
    # Python compares an integer with a float exactly, which NumPy doesn't.
    return before.dtype.kind not in "iu" or before.itemsize < 8 or before.tolist() == after.tolist()
