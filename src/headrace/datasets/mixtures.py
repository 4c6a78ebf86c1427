"""Several datasets as one."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from torch.utils.data import Dataset

from headrace.arguments import optional_number
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.datasets.base import CatalogDataset, catalog_of
from headrace.datasets.planning import checked_preferences
from headrace.datasets.sources import Catalog, Preferences, Source
from headrace.datasets.transforms import Transform, as_functions
from headrace.errors import HeadraceError, brief
from headrace.order.mixing import whole_weights
from headrace.order.shuffle import Shuffle

MAX_SOURCES = 10_000
Datasets = Sequence[Dataset]  # type: ignore[type-arg]  # With a parameter, LightningCLI would refuse every dataset.


class _Mixture(CatalogDataset):
    _headrace_mixture: Catalog

    def _headrace_catalog(self) -> Catalog:
        if type(self).__getitem__ is not _Mixture.__getitem__ or type(self).__len__ is not _Mixture.__len__:
            raise HeadraceError(
                f"{type(self).__name__} overrides __getitem__ or __len__, but a mixture has no index. Give its sources "
                "a transform, or override these there. For the length of an epoch, pass epoch_size=."
            )
        catalog, given, assigned = self._headrace_mixture, self._headrace_given, self._headrace_assigned()
        if given:  # A source may have been given another transform or shuffle since.
            sources = _sources_of(given["datasets"])
            preferences = checked_preferences(seed=given.get("seed")).over(_agreed(sources))
            catalog = replace(catalog, sources=sources, preferences=preferences)
        if assigned.shuffle is not None:
            shuffle = Preferences(shuffle=assigned.shuffle)
            sources = [replace(each, preferences=shuffle.over(each.preferences)) for each in catalog.sources]
            catalog = replace(catalog, sources=sources)
        transforms = self._headrace_transforms(tuple(catalog.transforms))
        return replace(catalog, preferences=assigned.over(catalog.preferences), transforms=transforms)

    def _headrace_restore(self, stored: Mapping[str, Any]) -> None:
        kind = CombinedStreamingDataset if isinstance(self, CombinedStreamingDataset) else ParallelStreamingDataset
        self._headrace_init_again(kind.__init__, stored["arguments"], stored["own"])

    def __getitem__(self, index: Any) -> Any:
        raise HeadraceError("A mixture has no stored order to index. Index a source, or use loader.batch_at(step).")


class CombinedStreamingDataset(_Mixture):
    """Draws each sample from one of several datasets.

    Args:
        datasets: The sources. Each keeps its own location, format and transform.
        weights: The share of each source in every batch. A small source wraps around, reshuffled, and a large one
            goes on in the next epoch. Without weights, every sample comes once an epoch.
        seed: By default, that of the first source that has one, or else 42.
        epoch_size: With weights, the samples in an epoch. By default, the sum of the sources' lengths.
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.
    _headrace_fixed = ("weights", "epoch_size")

    @with_litdata_arguments
    def __init__(
        self,
        datasets: Datasets,
        *,
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        epoch_size: int | None = None,
    ) -> None:
        sources = _sources_of(datasets)
        catalog = Catalog(sources=sources, preferences=checked_preferences(seed=seed).over(_agreed(sources)))
        if weights is not None:
            weights = checked_weights(weights, len(sources))
            size = optional_number("epoch_size", epoch_size)
            catalog = replace(catalog, kind="weighted", weights=whole_weights(weights), epoch_size=size)
        elif epoch_size is not None:
            raise HeadraceError("Without weights, an epoch is every sample once. Give weights too, or no epoch_size.")
        super().__init__({"datasets": list(datasets), "weights": weights, "seed": seed, "epoch_size": epoch_size})
        self._headrace_mixture = catalog


class ParallelStreamingDataset(_Mixture):
    """Gives a tuple with one sample of every dataset. Each is shuffled on its own, and wraps around when it ends.

    Args:
        datasets: The sources.
        epoch_size: The tuples in an epoch. By default, the length of the shortest source.
        transform: Applied to each tuple, after the sources' own transforms.
    """

    __module__ = "headrace"
    _headrace_fixed = ("epoch_size",)

    @with_litdata_arguments
    def __init__(
        self, datasets: Datasets, *, epoch_size: int | None = None, transform: Transform | None = None
    ) -> None:
        sources = _sources_of(datasets)
        size, transforms = optional_number("epoch_size", epoch_size), as_functions("transform", transform)
        super().__init__({"datasets": list(datasets), "epoch_size": size, "transform": transform})
        self._headrace_mixture = Catalog(
            sources=sources, preferences=_agreed(sources), kind="parallel", epoch_size=size, transforms=transforms
        )


def _sources_of(datasets: Datasets) -> list[Source]:
    if not isinstance(datasets, list | tuple) or not 0 < len(datasets) <= MAX_SOURCES:
        raise HeadraceError(f"datasets must be a list of 1 to {MAX_SOURCES:,} datasets, but is {brief(datasets)}.")
    if any(isinstance(dataset, _Mixture) for dataset in datasets):
        raise HeadraceError("Mixtures can't be nested. List all the sources in one, with their weights multiplied out.")
    sources = [catalog_of(dataset).sources[0] for dataset in datasets]
    if empty := [source for source in sources if not source.count]:
        raise HeadraceError(f"A part of {empty[0].label} has no samples. Leave a split of 0 out of the mixture.")
    for name, count in Counter(source.name for source in sources).items():
        if name is not None and count > 1:
            raise HeadraceError(f"{count} sources have the name {brief(name)}. Give each a name of its own.")
    return sources


def _agreed(sources: Sequence[Source]) -> Preferences:
    """The mixture's preferences. It is shuffled if any source is, and otherwise the first to say something decides."""
    agreed = Preferences()
    for source in sources:
        agreed = agreed.over(source.preferences)
    shuffles = [source.preferences.shuffle for source in sources]
    shuffle = next((each for each in shuffles if isinstance(each, Shuffle)), any(shuffles) or None)
    return replace(agreed, shuffle=False if all(each is False for each in shuffles) else shuffle)


def checked_weights(weights: Any, count: int) -> list[float]:
    values = weights.tolist() if hasattr(weights, "tolist") else weights
    if not isinstance(values, list | tuple) or len(values) != count:
        raise HeadraceError(f"weights must be a list of {count} numbers, one for each dataset, but is {brief(values)}.")
    for value in values:
        if not isinstance(value, Real) or not math.isfinite(value) or value < 0:
            raise HeadraceError(f"Each weight must be a finite number, 0 or more, but one is {brief(value)}.")
    if not any(values):
        raise HeadraceError("All the weights are zero. Give at least one source a weight above zero.")
    return list(values)
