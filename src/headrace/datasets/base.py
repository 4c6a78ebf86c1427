"""What all of headrace's datasets share: a catalog for our loader, and self-sharding under a plain `DataLoader`."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from torch.utils.data import IterableDataset

from headrace import standby, stored_names
from headrace.arguments import whole_number
from headrace.compat import accelerate
from headrace.compat.litdata.names import missing_attribute
from headrace.compat.torch import calling_loader_drops_last, loader_that_asks_for_length
from headrace.datasets.iterating import OwnSamples
from headrace.datasets.planning import Plan, checked_preferences
from headrace.datasets.sharing import TRAINER, USER, SharedWithWorkers
from headrace.datasets.sources import Catalog, IndexedSource, Preferences
from headrace.datasets.storing import STORED, StoredByArguments
from headrace.datasets.subclassing import is_from_outside, surround
from headrace.datasets.transforms import Function, as_functions
from headrace.errors import HeadraceError
from headrace.topology import Topology

_MAX_EPOCH = 1 << 48
_PREFERENCES = ("shuffle", "seed", "drop_last", "topology")

if not TYPE_CHECKING:
    __getattr__ = partial(stored_names.class_from_release, __name__)  # Every dataset's pickle of release 0.1 asks.


class CatalogDataset(StoredByArguments, IterableDataset[Any]):
    """Everything of ours is kept in attributes that start with `_headrace`.

    `transform`, `shuffle`, `seed`, `drop_last` and `topology` may be assigned once the dataset is made. A name that a
    subclass has taken by then stays its own, as all other names do.
    """

    _headrace_fixed: ClassVar[tuple[str, ...]] = ()
    """The arguments that can be read as attributes, but not changed."""
    _headrace_given: dict[str, Any]
    """The constructor's arguments."""
    _headrace_own: frozenset[str]
    """The names of arguments that a subclass uses for itself."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        surround(cls, "__init__", "_headrace_around_init")
        surround(cls, "__len__", "_headrace_around_len")

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._headrace_shared = SharedWithWorkers()
        self._headrace_given = {name: each for name, each in given.items() if name not in ("self", "__class__")}
        self._headrace_own = frozenset(("transform", *_PREFERENCES, *self._headrace_fixed))
        standby.wake()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            known = ("transform", "shuffle", "seed", "drop_last", "current_epoch", *self._headrace_fixed)
            if STORED in vars(self) and (name in known or name.startswith("_headrace")):
                self._headrace_open_stored()
                return getattr(self, name)
            if name in known and "_headrace_given" in vars(self) and not hasattr(type(self), name):
                return self._headrace_setting(name)
            return missing_attribute(self, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state.get("_headrace_shared"), stored_names.Remnant):
            CatalogDataset.__init__(self, {})
            stored_names.mend_dataset(vars(self))
            self._headrace_made()

    def __len__(self) -> int:
        """The samples in an epoch, over all ranks."""
        return self._headrace_catalog().size

    def __iter__(self) -> Iterator[Any]:
        plan = self._headrace_plain_plan(drop_last=calling_loader_drops_last())
        if plan.catalog.weight_plan or plan.catalog.keeps_sources_apart:
            raise HeadraceError(
                'Weights by step and batching_method="per_stream" need to know the steps, which plain iteration has '
                "none of. Use a StreamingDataLoader."
            )
        shared = self._headrace_shared
        topology = plan.preferences.topology or shared.topology()
        _refuse_second_sharding(topology)
        return OwnSamples(plan, topology, shared)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that plain iteration gives, in place of counting. `StreamingDataLoader` does not use it.

        Example:
            >>> dataset = StreamingDataset("rows", shuffle=True)
            >>> dataset.set_epoch(3)
            >>> list(dataset) == list(dataset)
            True
        """
        if accelerate.is_wrapping():  # It calls this on every rank, before any of them reads or waits.
            _refuse_second_sharding(self._headrace_catalog().preferences.topology or Topology.detect())
        self._headrace_shared.set_epoch(whole_number("epoch", epoch, least=0, most=_MAX_EPOCH), USER)

    @abstractmethod
    def _headrace_catalog(self) -> Catalog: ...

    def _headrace_plain_plan(self, *, drop_last: bool) -> Plan:
        """Whoever chooses its epochs is training on it."""
        trains = self._headrace_shared.is_epoch_chosen
        return Plan(self._headrace_catalog(), Preferences(drop_last=drop_last or None), trains=trains)

    def _headrace_around_init(self, method: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
        if "_headrace_is_unfinished" in vars(self):
            method(self, *arguments, **options)
            return
        vars(self)["_headrace_is_unfinished"] = True
        method(self, *arguments, **options)
        del vars(self)["_headrace_is_unfinished"]
        if "_headrace_given" in vars(self):
            self._headrace_made()

    def _headrace_made(self) -> None:
        """The last `__init__` has returned."""
        given, attributes = self._headrace_given, vars(self)
        for name in self._headrace_own & attributes.keys() & given.keys():
            if attributes[name] is given[name] and given[name] is not None and not hasattr(type(self), name):
                del attributes[name]  # It only repeats the argument.
        taken = (name for name in self._headrace_own if name in attributes or hasattr(type(self), name))
        self._headrace_own = frozenset(taken)

    def _headrace_around_len(self, method: Callable[[Any], int]) -> int:
        if not is_from_outside(self, "__len__", method):
            return method(self)
        loader = loader_that_asks_for_length(self, frames_up=2)
        if loader is None or type(self).__iter__ is not CatalogDataset.__iter__:
            return self._headrace_length(method)
        # A plain DataLoader divides this by its batch size, and a Trainer ends the epoch after that many batches.
        plan = self._headrace_plain_plan(drop_last=loader.drop_last)
        topology, size = plan.preferences.topology or Topology.detect(), loader.batch_size or 1
        share, left = divmod(plan.size, topology.world_size)
        share += topology.rank < left and not plan.drops_last
        workers = max(1, loader.num_workers)
        shares = [len(range(worker, share, workers)) for worker in range(workers)]
        return size * int(sum(each // size if loader.drop_last else -(-each // size) for each in shares))

    def _headrace_length(self, method: Callable[[Any], int]) -> int:
        return method(self)

    def _headrace_setting(self, name: str) -> Any:
        if name == "current_epoch":  # LitData's, which counts from 1.
            return self._headrace_shared.epoch + 1
        value = self._headrace_given.get(name)
        if value is not None or name not in _PREFERENCES:
            return missing_attribute(self, name) if value is None and name == "transform" else value
        plan = self._headrace_plain_plan(drop_last=False)
        return {"shuffle": plan.preferences.shuffle or False, "seed": plan.seed, "drop_last": plan.drops_last}[name]

    def _headrace_assigned(self) -> Preferences:
        """What has been assigned since the dataset was made."""
        assigned = {name: each for name, each in vars(self).items() if name not in self._headrace_own}
        for name in assigned.keys() & self._headrace_fixed:
            raise HeadraceError(f"{name} can't be changed once a dataset is made. Make a new one, with {name}=.")
        return checked_preferences(*(assigned.get(name) for name in _PREFERENCES))

    def _headrace_transforms(self, given: tuple[Function, ...]) -> tuple[Function, ...]:
        """The `transform` attribute as functions, unless the subclass applies that itself, and else the argument."""
        attributes = vars(self)
        if "transform" in self._headrace_own:
            return given
        if "transform" in attributes:
            transform = attributes["transform"]
        elif not given and hasattr(type(self), "transform"):
            transform = self.transform  # type: ignore[attr-defined]
        elif isinstance(self._headrace_given.get("transform"), list | dict):
            transform = self._headrace_given["transform"]  # It may have been changed in place.
        else:
            return given
        parts = type(transform)(transform) if type(transform) in (list, dict) else transform
        latest = attributes.get("_headrace_latest")
        if latest is None or (latest[0] is not parts and latest[0] != parts):
            latest = attributes["_headrace_latest"] = parts, as_functions("transform", transform)
        return latest[1]

    def _headrace_to_store(self) -> tuple[dict[str, Any], Mapping[str, Any]] | None:
        if not self._headrace_given:  # It came from a checkpoint of release 0.1, and has dropped its secrets.
            return None
        stored = {"arguments": dict(self._headrace_given), "own": sorted(self._headrace_own)}
        return stored, {name: each for name, each in vars(self).items() if not name.startswith("_headrace")}

    def _headrace_init_again(self, init: Callable[..., None], arguments: Mapping[str, Any], own: list[str]) -> None:
        """Run our own constructor, and not a subclass's: its attributes have come back already."""
        assigned = {name: vars(self).pop(name) for name in ("transform", *_PREFERENCES) if name in vars(self)}
        vars(self).update({name: each for name, each in assigned.items() if name in own})
        init(self, **arguments)
        vars(self).update(assigned, _headrace_own=frozenset(own))


def _refuse_second_sharding(topology: Topology) -> None:
    if topology.world_size > 1 and accelerate.is_wrapping():
        raise HeadraceError(
            f"This dataset shards itself over {topology.world_size} ranks, and Accelerate would shard each share "
            f"again, which leaves most samples out. {accelerate.USE_ON} Or open the dataset with topology=Topology()."
        )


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
            f"This {type(dataset).__name__} can't be read by index, so it can't be ordered or resumed. Use a dataset "
            "with __len__ and __getitem__, or write it out with optimize() and open it as a StreamingDataset."
        )
    if not len(dataset):
        raise HeadraceError(f"The {type(dataset).__name__} dataset is empty. Give one that has samples.")
    return Catalog(sources=[IndexedSource(dataset=dataset, length=len(dataset))], preferences=Preferences())
