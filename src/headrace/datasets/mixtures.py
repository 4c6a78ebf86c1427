"""Several datasets as one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset

from headrace.arguments import one_of, optional_number
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.datasets.base import CatalogDataset, catalog_of
from headrace.datasets.columns import column_of
from headrace.datasets.describing import describe_mixture
from headrace.datasets.planning import checked_preferences
from headrace.datasets.sources import Catalog, Preferences, Source, StoredSource, checked_name
from headrace.datasets.transforms import Transform, as_functions
from headrace.datasets.weights import WeightPlan, Weights, is_by_step, weight_plan
from headrace.errors import HeadraceError, brief
from headrace.order.mixing import whole_weights
from headrace.order.shuffle import Shuffle
from headrace.order.weighted import CURVES
from headrace.storage.cache.tables import mapped_or_shared
from headrace.system.tables import Table

MAX_SOURCES = 10_000
Datasets = Sequence[Dataset]  # type: ignore[type-arg]  # With a parameter, LightningCLI would refuse every dataset.
NamedDatasets = Mapping[str, Dataset]  # type: ignore[type-arg]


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

    def __repr__(self) -> str:
        catalog = vars(self).get("_headrace_mixture")  # One from a checkpoint has none until it is used.
        return f"<{type(self).__name__}: {describe_mixture(catalog) if catalog else 'not opened'}>"

    def __getitem__(self, index: Any) -> Any:
        raise HeadraceError("A mixture has no stored order to index. Index a source, or use loader.batch_at(step).")


class CombinedStreamingDataset(_Mixture):
    """Draws each sample from one of several datasets.

    Args:
        datasets: The sources, in a list or by name. Each keeps its own location, format and transform.
        weights: The share of each source in every batch, in a list or by name. A small source wraps around,
            reshuffled, and a large one goes on in the next epoch. `{step: weights}` changes them during the run.
            Without weights, every sample comes once an epoch.
        interpolate: "linear" or "cosine" anneals from one step's weights to the next. By default they jump, so that
            the mix at each step is one that you wrote down.
        weight_by: With "tokens", the weights are shares of the tokens. The default, "samples", needs no lengths read.
        seed: By default, that of the first source that has one, or else 42.
        epoch_size: With weights, the samples in an epoch. By default it is the sum of the sources' lengths, so that
            adding weights doesn't change the length of a run.
        batching_method: LitData's "per_stream" means `buckets=Buckets()` for any loader that is given none.

    Example:
        >>> rows = StreamingDataset("rows")
        >>> sources = {"low": rows.select(range(50)), "high": rows.select(range(50, 100))}
        >>> mixture = CombinedStreamingDataset(sources, weights={"low": 3, "high": 1}, epoch_size=1024)
        >>> round(sum(sample["id"] < 50 for sample in mixture) / len(mixture), 2)
        0.75
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.
    _headrace_fixed = ("weights", "epoch_size", "interpolate", "weight_by")

    @with_litdata_arguments
    def __init__(
        self,
        datasets: Datasets | NamedDatasets,
        *,
        weights: Weights | None = None,
        interpolate: str | None = None,
        weight_by: str = "samples",
        seed: int | None = None,
        epoch_size: int | None = None,
        batching_method: str = "stratified",
    ) -> None:
        given = {name: each for name, each in locals().items() if name not in ("self", "__class__")}
        check_weight_options(weights, interpolate, weight_by)
        one_of("batching_method", batching_method, ("stratified", "per_stream"))
        sources = _sources_of(datasets)
        preferences, apart = checked_preferences(seed=seed).over(_agreed(sources)), batching_method == "per_stream"
        catalog = Catalog(sources=sources, preferences=preferences, keeps_sources_apart=apart)
        if weights is not None:
            plan = weight_plan(weights, [source.name for source in sources], interpolate)
            lengths = list(map(_tokens_of, sources)) if weight_by == "tokens" else ()
            size = optional_number("epoch_size", epoch_size)
            catalog = _weighted(replace(catalog, kind="weighted", epoch_size=size, lengths=lengths), plan)
            given["weights"] = _as_given(weights, plan)
        elif epoch_size is not None:
            raise HeadraceError("Without weights, an epoch is every sample once. Give weights too, or no epoch_size.")
        super().__init__(given | {"datasets": dict(datasets) if isinstance(datasets, Mapping) else list(datasets)})
        self._headrace_mixture = catalog


class ParallelStreamingDataset(_Mixture):
    """Gives a tuple with one sample of every dataset. Each is shuffled on its own, and wraps around when it ends.

    Args:
        datasets: The sources.
        epoch_size: The tuples in an epoch. By default it is the length of the shortest source, as with `zip`.
        transform: Applied to each tuple, after the sources' own transforms.

    Example:
        >>> pairs = ParallelStreamingDataset([StreamingDataset("rows"), StreamingDataset("documents")])
        >>> row, document = next(iter(pairs))
        >>> row["id"], document.tolist()
        (0, [1])
    """

    __module__ = "headrace"
    _headrace_fixed = ("epoch_size",)

    @with_litdata_arguments
    def __init__(
        self, datasets: Datasets, *, epoch_size: int | None = None, transform: Transform | None = None
    ) -> None:
        if isinstance(datasets, Mapping):
            raise HeadraceError("A ParallelStreamingDataset gives tuples, so give its datasets in a list.")
        sources = _sources_of(datasets)
        size, transforms = optional_number("epoch_size", epoch_size), as_functions("transform", transform)
        super().__init__({"datasets": list(datasets), "epoch_size": size, "transform": transform})
        self._headrace_mixture = Catalog(
            sources=sources, preferences=_agreed(sources), kind="parallel", epoch_size=size, transforms=transforms
        )


def _sources_of(datasets: Datasets | NamedDatasets) -> list[Source]:
    if isinstance(datasets, Mapping):
        pairs = zip(datasets, _listed_sources(list(datasets.values())), strict=True)
        return [replace(source, name=checked_name(name)) for name, source in pairs]
    sources = _listed_sources(datasets)
    for name, count in Counter(source.name for source in sources).items():
        if name is not None and count > 1:
            raise HeadraceError(f"{count} sources have the name {brief(name)}. Give each a name of its own.")
    return sources


def _listed_sources(datasets: Datasets) -> list[Source]:
    if not isinstance(datasets, list | tuple) or not 0 < len(datasets) <= MAX_SOURCES:
        raise HeadraceError(f"datasets must be a list of 1 to {MAX_SOURCES:,} datasets, but is {brief(datasets)}.")
    if any(isinstance(dataset, _Mixture) for dataset in datasets):
        raise HeadraceError("Mixtures can't be nested. List all the sources in one, with their weights multiplied out.")
    sources = [catalog_of(dataset).sources[0] for dataset in datasets]
    if empty := [source for source in sources if not source.count]:
        raise HeadraceError(f"A part of {empty[0].label} has no samples. Leave a split of 0 out of the mixture.")
    return sources


def _agreed(sources: Sequence[Source]) -> Preferences:
    """The mixture's preferences. It is shuffled if any source is, and otherwise the first to say something decides."""
    agreed = Preferences()
    for source in sources:
        agreed = agreed.over(source.preferences)
    shuffles = [source.preferences.shuffle for source in sources]
    shuffle = next((each for each in shuffles if isinstance(each, Shuffle)), any(shuffles) or None)
    return replace(agreed, shuffle=False if all(each is False for each in shuffles) else shuffle)


def check_weight_options(weights: Any, interpolate: Any, weight_by: Any) -> None:
    one_of("interpolate", interpolate, (None, *CURVES))
    one_of("weight_by", weight_by, ("samples", "tokens"))
    if weights is None and (interpolate or weight_by == "tokens"):
        raise HeadraceError("interpolate and weight_by say how to read the weights. Give weights too.")


def _weighted(catalog: Catalog, plan: WeightPlan) -> Catalog:
    rows = [catalog.in_samples(weights) for _, weights in plan.keys]
    if len(rows) == 1:
        return replace(catalog, weights=rows[0])
    shares = [[weight / total for weight in row] for row, total in zip(rows, map(sum, rows), strict=True)]
    return replace(catalog, weights=whole_weights(list(map(max, *shares))), weight_plan=plan)


def _as_given(weights: Any, plan: WeightPlan) -> Any:
    """In plain values, which a checkpoint can hold."""
    if is_by_step(weights):
        return {step: list(each) for step, each in plan.keys}
    return {name: float(each) for name, each in weights.items()} if isinstance(weights, Mapping) else [*plan.keys[0][1]]


def _tokens_of(source: Source) -> Table | int:
    if isinstance(source, StoredSource) and source.block_size:
        return source.block_size
    lengths = column_of(source, len)
    if not lengths.any():
        raise HeadraceError(f'{source.label} has no tokens, so weight_by="tokens" can give it no share.')
    return mapped_or_shared(source.reader.cache if isinstance(source, StoredSource) else None, lengths)
