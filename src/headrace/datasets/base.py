"""What all of headrace's datasets share: a catalog for our loader, and self-sharding under a plain `DataLoader`."""

import multiprocessing
import os
import sys
import weakref
from abc import abstractmethod
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from headrace.arguments import whole_number
from headrace.compat.litdata.names import missing_attribute
from headrace.datasets.planning import Plan
from headrace.datasets.prefetching import prefetch_share
from headrace.datasets.samples import ReplacementCount, SampleMaker
from headrace.datasets.sources import Catalog, IndexedSource, Preferences
from headrace.errors import HeadraceError, warn
from headrace.order.share import Share
from headrace.system.runtime import runtime
from headrace.topology.detection import Topology, detect_quietly

_SAMPLES_READ_AT_ONCE = 256
_BYTES_READ_AT_ONCE = 4 << 20


class CatalogDataset(IterableDataset[Any]):
    """Everything of ours is kept in attributes that start with `_headrace`. All other names are the subclass's."""

    def __init__(self) -> None:
        self._headrace_shared = _SharedWithWorkers()

    if not TYPE_CHECKING:
        __getattr__ = missing_attribute

    @abstractmethod
    def _headrace_catalog(self) -> Catalog: ...

    def __len__(self) -> int:
        """The samples in an epoch, over all ranks."""
        return self._headrace_catalog().size

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that plain iteration gives. `StreamingDataLoader` counts epochs itself."""
        self._headrace_shared.set_epoch(whole_number("epoch", epoch, least=0))

    def __iter__(self) -> Iterator[Any]:
        # A DataLoader tells its dataset nothing, but its maker, which calls us, has `drop_last` as an argument.
        caller = sys._getframe(1)
        loader_drops = caller.f_globals.get("__name__") == "torch.utils.data._utils.fetch" and bool(
            caller.f_locals.get("drop_last")
        )
        plan = Plan(self._headrace_catalog(), Preferences(drop_last=loader_drops or None))
        topology = plan.preferences.topology or self._headrace_shared.topology()
        if topology.world_size > 1 and plan.preferences.topology is None and self._headrace_shared.first_to_warn():
            warn(
                f"This dataset is sharding itself over {topology.world_size} ranks. A plain DataLoader can't know its "
                "true length, resume it, or reshuffle it without dataset.set_epoch(): StreamingDataLoader does all "
                "three. If something else shards the batches, pass topology=Topology()."
            )
        return _own_samples(plan, topology, self._headrace_shared.epoch)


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


def _own_samples(plan: Plan, topology: Topology, epoch: int) -> Iterator[Any]:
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
        drop_last=plan.shuffled if plan.preferences.drop_last is None else plan.preferences.drop_last,
        batch_size=at_once,
    )
    prefetch = prefetch_share(catalog, share, in_worker=worker is not None)
    for draws in share.batches():
        replaced: list[str] = []
        samples = maker.samples(draws, replaced, prefetch.hints)
        prefetch.advance(draws.shape[1])
        replacements.add(len(samples), replaced)
        yield from samples


class _SharedWithWorkers:
    """A few numbers in shared memory, because a DataLoader's persistent workers keep their copy of the dataset."""

    _EPOCH, _WARNED = range(2)

    def __init__(self, numbers: Any = (0, 0), parent_topology: Topology | HeadraceError | None = None) -> None:
        self._numbers = multiprocessing.RawArray("q", numbers) if isinstance(numbers, tuple) else numbers
        self._owner = os.getpid() if isinstance(numbers, tuple) else None
        # The process that unpickles this may be a rank and not a worker. Its own workers must then not use it.
        self._parent_topology = {os.getpid(): parent_topology}
        _ALL_SHARED.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return type(self), (tuple(self._numbers),)
        self.claim()
        # A spawned worker has no process group to ask.
        try:
            return type(self), (self._numbers, detect_quietly())
        except HeadraceError as error:
            return type(self), (self._numbers, error)

    @property
    def epoch(self) -> int:
        return int(self._numbers[self._EPOCH])

    def set_epoch(self, epoch: int) -> None:
        self.claim()
        self._numbers[self._EPOCH] = epoch

    def claim(self) -> None:
        """Ranks that came from one parent each count their own epochs, and share them with their own workers."""
        if self._owner != os.getpid() and not get_worker_info():
            self._numbers, self._owner = multiprocessing.RawArray("q", tuple(self._numbers)), os.getpid()

    def topology(self) -> Topology:
        if not get_worker_info():
            return Topology.detect()
        if isinstance(found := self._parent_topology.get(os.getpid()), HeadraceError):
            raise found
        return found or detect_quietly()

    def first_to_warn(self) -> bool:
        worker = get_worker_info()
        if self._numbers[self._WARNED] or (worker and worker.id):
            return False
        self._numbers[self._WARNED] = 1
        return True


def _claim_all() -> None:
    for shared in list(_ALL_SHARED):
        shared.claim()


_ALL_SHARED: "weakref.WeakSet[_SharedWithWorkers]" = weakref.WeakSet()
runtime.before_fork(_claim_all)
