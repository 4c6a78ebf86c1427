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
from headrace.datasets import curating
from headrace.datasets.base import CatalogDataset, catalog_of
from headrace.datasets.columns import Classes, classes_for
from headrace.datasets.planning import DEFAULT_SEED
from headrace.datasets.sources import StoredSource
from headrace.datasets.streaming import AnyDataset, StreamingDataset, checked_fraction, not_empty
from headrace.errors import HeadraceError, brief
from headrace.order import Ints, views
from headrace.order.integers import hash_each, hash_key
from headrace.storage.cache.tables import shared


@with_litdata_arguments
def train_test_split(
    dataset: AnyDataset,
    splits: Sequence[float],
    *,
    seed: int = 42,
    stratify: Any = None,
    groups: Any = None,
    max_block: int = views.SPLIT_BLOCK,
) -> list[AnyDataset]:
    """Disjoint views with these fractions of the dataset, each drawn from all over it.

    Nothing is rewritten. Without `stratify` and `groups`, no sample changes sides when the dataset is appended to.

    Args:
        dataset: A `StreamingDataset`, or a view of one.
        splits: The fraction for each part. They may add up to less than 1.
        seed: Decides which samples go where. It is apart from the run's seed, so that all runs share one split.
        stratify: A key as for `column`, or an array. Each of its values is divided by the same fractions.
        groups: The same. All samples with one value, such as a patient or a video, go to one part.
        max_block: Large data is dealt out in blocks of up to so many consecutive samples. Longer ones make a small
            part cheaper to download, and can take a whole class from sorted data, so the default is short. 256
            gives the split of release 0.1.

    Example:
        >>> train, val = train_test_split(StreamingDataset("rows"), [0.8, 0.2], stratify="label")
        >>> len(train), len(val)
        (80, 20)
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
    source.require_no_weights("train_test_split()")
    if source.repeats:
        raise HeadraceError(
            "This dataset repeats samples (subsample is above 1), so its splits would overlap. "
            "Split the plain dataset, and give the training part more weight or more epochs."
        )
    if source.cut and not source.block_size:
        raise HeadraceError("Windows share rows, so their splits would overlap. Split first, and then call windows().")
    seed, max_block = (
        whole_number("seed", seed, least=0),
        whole_number("max_block", max_block, most=views.LONGEST_BLOCK),
    )
    if stratify is None and groups is None:
        call = {"fractions": list(map(str, fractions)), "seed": seed, "max_block": max_block}
        parts = [
            dataset._headrace_with(curating.viewed(source, view), ("split", call | {"part": part}))
            for part, view in enumerate(views.split(source.view, fractions, seed, max_block))
        ]
    else:
        classes = None if stratify is None else _classes_to_stratify(source, stratify, fractions)
        if groups is not None:
            rows = _by_group(source, classes_for(source, "groups", groups), classes, fractions, seed)
        elif classes:
            order = classes.numbers.argsort(kind="stable")
            by_class = views.split(views.Whole(classes.counts), fractions, seed, max_block, at_least_one=True)
            rows = [order[each.all_ids()] for each in by_class]
        largest, cache = fractions.index(max(fractions)), source.reader.cache
        parts = [
            dataset._headrace_view("selected", indices=shared(cache, np.sort(each)), held_out=part != largest)
            for part, each in enumerate(rows)
        ]
    for part, fraction in zip(parts, fractions, strict=True):
        if fraction:
            not_empty(part._headrace_source.view, f"A split of {float(fraction):g}", source.reader)
    return parts


def _classes_to_stratify(source: StoredSource, stratify: Any, fractions: list[Fraction]) -> Classes:
    classes, needed = classes_for(source, "stratify", stratify), sum(map(bool, fractions))
    if len(small := classes.names[classes.counts < needed]):
        raise HeadraceError(
            f"{len(small):,} class(es) of {source.label}, such as {brief(small[:1].tolist()[0])}, have fewer samples "
            f"than the {needed} parts. Merge the rare classes for stratify=, or leave them out with select()."
        )
    return classes


def _by_group(
    source: StoredSource, groups: Classes, classes: Classes | None, fractions: list[Fraction], seed: int
) -> list[Ints]:
    """The rows of each part. The groups of each class are shuffled, and cut where the fractions of its samples end."""
    count, wanted = len(groups.counts), [part for part, fraction in enumerate(fractions) if fraction]
    if count < len(wanted):
        raise HeadraceError(f"{source.label} has {count} group(s), too few for {len(wanted)} parts. Use finer groups.")
    strata = np.zeros(count, np.int64)
    if classes:  # A group with several classes counts as one of the rarest.
        strata += len(classes.counts)
        np.minimum.at(strata, groups.numbers, classes.counts.argsort(kind="stable").argsort()[classes.numbers])
    order, sides = np.lexsort([hash_each(hash_key(seed), np.arange(count)), strata]), np.full(count, -1)
    shares = np.cumsum([float(fractions[part]) for part in wanted])
    for own in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        sizes, start = groups.counts[own], 0
        stops = (sizes.cumsum() - sizes / 2).searchsorted(shares * sizes.sum())
        for later, part, stop in zip(range(len(wanted) - 1, -1, -1), wanted, stops.tolist(), strict=True):
            if len(own) >= len(wanted):  # Then every part gets at least one.
                stop = min(max(stop, start + 1), len(own) - later)
            sides[own[start:stop]], start = part, stop
    sides = sides[groups.numbers]
    return [np.flatnonzero(sides == part) for part in range(len(fractions))]


def split_map_style(dataset: Any, held_out: float) -> list[Subset[Any]]:
    """The rest of a map-style dataset, and that fraction of it, drawn from all over it."""
    (source,) = catalog_of(dataset).sources
    fraction = checked_fraction("val_split", held_out, 1)
    parts = views.split(views.Whole([source.count]), [1 - fraction, fraction], DEFAULT_SEED, max_block=1)
    if not all(map(len, parts)):
        raise HeadraceError(f"val_split={held_out} leaves a part of {source.label} empty. Give it more samples.")
    # An array takes little memory, and gives plain ints.
    return [Subset(dataset, array("q", each.all_ids().tobytes())) for each in parts]


def _is_zero(value: object) -> bool:
    """So is what `1 - 0.8 - 0.2` leaves."""
    return isinstance(value, Real) and not isinstance(value, bool) and abs(float(value)) < 1e-15
