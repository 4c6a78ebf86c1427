"""`train_test_split`."""

from array import array
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
from torch.utils.data import Subset

from headrace.arguments import whole_number
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.datasets.base import CatalogDataset, catalog_of
from headrace.datasets.planning import DEFAULT_SEED
from headrace.datasets.streaming import AnyDataset, StreamingDataset, checked_fraction, not_empty
from headrace.errors import HeadraceError, brief
from headrace.order import views


@with_litdata_arguments
def train_test_split(
    dataset: AnyDataset, splits: Sequence[float], *, seed: int = 42, max_block: int = views.SPLIT_BLOCK
) -> list[AnyDataset]:
    """Disjoint views with these fractions of the dataset, each drawn from all over it.

    Nothing is rewritten, and no sample changes sides when the dataset is appended to.

    Args:
        dataset: A `StreamingDataset`, or a view of one.
        splits: The fraction for each part. They may add up to less than 1.
        seed: Decides which samples go where.
        max_block: Large data is dealt out in blocks of up to so many consecutive samples. Longer ones make a small
            part cheaper to download, and can take a whole class from sorted data. 256 gives the split of release 0.1.
    """
    if not isinstance(dataset, StreamingDataset):
        fix = (
            "To split a mixture, split each source and mix the parts."
            if isinstance(dataset, CatalogDataset)
            else "For a map-style dataset, use the data module's val_split=, or torch's random_split."
        )
        raise HeadraceError(f"train_test_split takes a StreamingDataset, not this {type(dataset).__name__}. {fix}")
    if not isinstance(splits, list | tuple) or not splits:
        raise HeadraceError(f"splits must be a list of fractions, such as [0.9, 0.1], but is {brief(splits)}.")
    fractions = [Fraction(0) if _is_zero(each) else checked_fraction("Each split", each, 1) for each in splits]
    if float(total := sum(fractions)) > 1 + 1e-9:
        raise HeadraceError(f"The splits add up to {float(total):g}, but may add up to 1 at most.")
    if abs(float(total) - 1) <= 1e-9:  # As with three times 1 / 3: no sample should fall between the floats.
        fractions[max(number for number, each in enumerate(fractions) if each)] += 1 - total
    source = dataset._headrace_rows()
    if len(source.view.ascending_ranges()) > 1:
        raise HeadraceError(
            "This dataset repeats samples (subsample is above 1), so its splits would overlap. "
            "Split the plain dataset, and give the training part more weight or more epochs."
        )
    max_block = whole_number("max_block", max_block, most=views.LONGEST_BLOCK)
    parts = views.split(source.view, fractions, whole_number("seed", seed, least=0), max_block)
    for view, fraction in zip(parts, fractions, strict=True):
        if fraction:
            not_empty(view, f"A split of {float(fraction):g}", source.reader)
    call = {"splits": [float(each) for each in splits], "seed": int(seed), "max_block": max_block}
    return [dataset._with_view(view, {"split": call, "part": part}) for part, view in enumerate(parts)]


def split_map_style(dataset: Any, held_out: float) -> list[Subset[Any]]:
    """The rest of a map-style dataset, and that fraction of it, drawn from all over it."""
    (source,) = catalog_of(dataset).sources
    fraction = checked_fraction("val_split", held_out, 1)
    parts = views.split(views.Whole([source.count]), [1 - fraction, fraction], DEFAULT_SEED, max_block=1)
    if not all(map(len, parts)):
        raise HeadraceError(f"val_split={held_out} leaves a part of {source.label} empty. Give it more samples.")
    # An array takes little memory, and gives plain ints.
    return [Subset(dataset, array("q", each.ids(np.arange(len(each))).tobytes())) for each in parts]


def _is_zero(value: object) -> bool:
    """So is what `1 - 0.8 - 0.2` leaves."""
    return isinstance(value, Real) and not isinstance(value, bool) and abs(float(value)) < 1e-15
