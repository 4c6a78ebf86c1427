"""What all of headrace's datasets share: a catalog for our loader, and self-sharding under a plain `DataLoader`."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from headrace import standby, stored_names
from headrace.arguments import whole_number
from headrace.compat.litdata.names import missing_attribute
from headrace.compat.torch import calling_loader_drops_last
from headrace.datasets.planning import Plan
from headrace.datasets.prefetching import prefetch_share
from headrace.datasets.samples import ReplacementCount, SampleMaker
from headrace.datasets.sharing import TRAINER, USER, SharedWithWorkers
from headrace.datasets.sources import Catalog, IndexedSource, Preferences
from headrace.errors import HeadraceError, warn
from headrace.order.share import Share
from headrace.topology import Topology

_SAMPLES_READ_AT_ONCE = 256
_BYTES_READ_AT_ONCE = 4 << 20
_MAX_EPOCH = 1 << 48

if not TYPE_CHECKING:
    __getattr__ = partial(stored_names.class_from_release, __name__)  # Every dataset's pickle of release 0.1 asks.


class CatalogDataset(IterableDataset[Any]):
    """Everything of ours is kept in attributes that start with `_headrace`. All other names are the subclass's."""

    def __init__(self) -> None:
        self._headrace_shared = SharedWithWorkers()
        standby.wake()

    if not TYPE_CHECKING:
        __getattr__ = missing_attribute

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._headrace_shared, stored_names.Remnant):
            self._headrace_shared = SharedWithWorkers()
            stored_names.mend_dataset(vars(self))

    @abstractmethod
    def _headrace_catalog(self) -> Catalog: ...

    def __len__(self) -> int:
        """The samples in an epoch, over all ranks."""
        return self._headrace_catalog().size

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that plain iteration gives, in place of counting. `StreamingDataLoader` does not use it."""
        self._headrace_shared.set_epoch(whole_number("epoch", epoch, least=0, most=_MAX_EPOCH), USER)

    def __iter__(self) -> Iterator[Any]:
        plan = Plan(self._headrace_catalog(), Preferences(drop_last=calling_loader_drops_last() or None))
        topology = plan.preferences.topology or self._headrace_shared.topology()
        if topology.world_size > 1 and plan.preferences.topology is None and self._headrace_shared.first_to_warn():
            warn(
                f"This dataset is sharding itself over {topology.world_size} ranks. A plain DataLoader can't know its "
                "true length or resume it: StreamingDataLoader does both. If something else "
                "shards the batches, pass topology=Topology()."
            )
        shared = self._headrace_shared
        return _own_samples(plan, topology, shared.begin_pass(shuffled=plan.shuffled), shared)


def tell_epoch(dataset: CatalogDataset, epoch: int) -> None:
    """From a Trainer. A user's own `set_epoch` wins."""
    dataset._headrace_shared.set_epoch(epoch, TRAINER)


def catalog_of(dataset: Any) -> Catalog:
    """The catalog of one of our datasets, or of any map-style one."""
    if isinstance(dataset, CatalogDataset):
        if not hasattr(dataset, "_headrace_shared"):
            raise HeadraceError(f"{type(dataset).__name__}.__init__ must call super().__init__(...).")
        if type(dataset).__iter__ is not CatalogDataset.__iter__:
            raise HeadraceError(
                f"{type(dataset).__name__} overrides __iter__, which headrace's loaders and mixtures never call, since "
                "they choose each sample themselves. Override __getitem__ instead, or pass transform=."
            )
        return dataset._headrace_catalog()
    if isinstance(dataset, str | bytes | os.PathLike):
        raise HeadraceError("Expected a dataset, but got a path. Wrap it: StreamingDataset(path).")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise HeadraceError(
            f"A {type(dataset).__name__} can't be read by index, so it can't be ordered or resumed. Use a dataset with "
            "__len__ and __getitem__, or write it out with optimize() and open it as a StreamingDataset."
        )
    if not len(dataset):
        raise HeadraceError(f"The {type(dataset).__name__} dataset is empty. Give one that has samples.")
    return Catalog(sources=[IndexedSource(dataset=dataset, length=len(dataset))], preferences=Preferences())


def _own_samples(plan: Plan, topology: Topology, epoch: int, shared: SharedWithWorkers) -> Iterator[Any]:
    catalog, stream = plan.catalog, plan.stream(plan.fresh_tracks())
    maker, replacements = SampleMaker(catalog, stream), ReplacementCount()
    largest = max(source.sample_bytes for source in catalog.sources)
    at_once = int(np.clip(_BYTES_READ_AT_ONCE // max(largest, 1), 1, _SAMPLES_READ_AT_ONCE))

    worker = get_worker_info()
    share = Share(
        stream=stream,
        epoch=epoch,
        size=catalog.size,
        topology=topology,
        worker=worker.id if worker else 0,
        workers=worker.num_workers if worker else 1,
        shuffled=plan.shuffled,
        drop_last=plan.drops_last,
        batch_size=at_once,
    )
    prefetch = prefetch_share(catalog, share, in_worker=worker is not None)
    for draws in share.batches():
        replaced: list[str] = []
        samples = maker.samples(draws, replaced, prefetch.hints)
        prefetch.advance(draws.shape[1])
        replacements.add(len(samples), replaced)
        yield from samples
    if plan.shuffled:
        shared.finish_pass(epoch)
