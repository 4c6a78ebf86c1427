"""`train_test_split`."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from headrace.arguments import whole_number
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.datasets.base import catalog_of
from headrace.datasets.planning import DEFAULT_SEED
from headrace.datasets.streaming import AnyDataset, StreamingDataset, checked_fraction, not_empty
from headrace.errors import HeadraceError, brief
from headrace.order import views


@with_litdata_arguments
def train_test_split(dataset: AnyDataset, splits: Sequence[float], *, seed: int = 42) -> list[AnyDataset]:
    """Disjoint views with these fractions of the dataset, each drawn from all over it.

    Nothing is rewritten, and no sample changes sides when the dataset is appended to.
    """
    if not isinstance(dataset, StreamingDataset):
        raise HeadraceError(
            f"train_test_split takes a StreamingDataset, not a {type(dataset).__name__}. "
            "To split a mixture, split each source and mix the parts."
        )
    if not isinstance(splits, list | tuple) or not splits:
        raise HeadraceError(f"splits must be a list of fractions, such as [0.9, 0.1], but is {brief(splits)}.")
    fractions = [checked_fraction("Each split", each, 1) for each in splits]
    if float(total := sum(fractions)) > 1 + 1e-9:
        raise HeadraceError(f"The splits add up to {float(total):g}, but may add up to 1 at most.")
    if abs(float(total) - 1) <= 1e-9:  # As with three times 1 / 3: no sample should fall between the floats.
        fractions[-1] += 1 - total
    source = dataset._headrace_rows()
    if len(source.view.ascending_ranges()) > 1:
        raise HeadraceError(
            "This dataset repeats samples (subsample is above 1), so its splits would overlap. "
            "Split the plain dataset, and give the training part more weight or more epochs."
        )
    parts = views.split(source.view, fractions, whole_number("seed", seed, least=0))
    call = {"splits": [float(each) for each in splits], "seed": int(seed)}
    return [
        dataset._with_view(
            not_empty(view, f"A split of {float(fraction):g}", source.reader), {"split": call, "part": part}
        )
        for part, (view, fraction) in enumerate(zip(parts, fractions, strict=True))
    ]


def split_map_style(dataset: Any, held_out: float) -> list[Subset[Any]]:
    """The rest of a map-style dataset, and that fraction of it, drawn from all over it."""
    (source,) = catalog_of(dataset).sources
    fraction = checked_fraction("val_split", held_out, 1)
    parts = views.split(views.Whole([source.count]), [1 - fraction, fraction], DEFAULT_SEED)
    if not all(map(len, parts)):
        raise HeadraceError(f"val_split={held_out} leaves a part of {source.label} empty. Give it more samples.")
    # An array takes little memory, and gives plain ints.
    return [Subset(dataset, array("q", each.ids(np.arange(len(each))).tobytes())) for each in parts]
