"""`StreamingDataLoader`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from headrace.arguments import optional_number, true_or_false, whole_number
from headrace.compat import accelerate
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.datasets.base import catalog_of
from headrace.datasets.buckets import Buckets
from headrace.datasets.planning import Plan, checked_preferences
from headrace.datasets.sources import Catalog
from headrace.datasets.transforms import Transform, as_functions
from headrace.errors import HeadraceError
from headrace.loading.accelerate import LoaderOnAccelerator
from headrace.loading.fabric import LoaderOnFabric
from headrace.loading.hosted import HostedLoader
from headrace.loading.hosts import Batching
from headrace.loading.making.batches import BatchMaker, Collate
from headrace.loading.making.pipeline import Batches
from headrace.loading.making.supply import MakingOptions
from headrace.loading.resumable import Resumable
from headrace.loading.session import Session
from headrace.loading.shaping import with_buckets
from headrace.order.schedule import Position
from headrace.order.shuffle import Shuffle
from headrace.topology import Topology

if TYPE_CHECKING:
    from lightning import Fabric


class _AlreadyDistributed(DistributedSampler[int]):
    """Never used for sampling. Its type tells Lightning to leave the loader as it is."""

    def __init__(self) -> None:
        self.shuffle = False


class _BatchSizes:
    """What strategies such as DeepSpeed's read from a loader's `batch_sampler`."""

    def __init__(self, session: Session) -> None:
        self._session, self.drop_last = session, session.plan.drops_last

    @property
    def batch_size(self) -> int:
        return self._session.batch_size

    def __len__(self) -> int:
        return len(self._session)

    def __iter__(self) -> Iterator[list[int]]:
        raise HeadraceError("StreamingDataLoader has no sampler to iterate. For indices, use a StreamingSampler.")


class StreamingDataLoader(Resumable, DataLoader[Any]):  # type: ignore[misc]
    """A `DataLoader` whose steps are the same on any topology, and whose position can be saved.

    Each `iter()` is a whole, new epoch. The first one after `load_state_dict` or `skip` finishes the epoch under way.
    Arguments that are not listed here have the meaning and the default that they have for `DataLoader`.

    Args:
        dataset: One of headrace's datasets, or any map-style one.
        batch_size: The samples in one rank's batch. If no size is given it is 1, as for `DataLoader`.
        global_batch_size: The samples in an optimizer step, over all ranks and accumulated batches, or `{step: size}`
            for a ramp. Beside it, `batch_size` is the most for one device, and decides the accumulation.
        buckets: A `Buckets`, to make each step of samples that are alike, such as in length.
        accumulate_grad_batches: The batches of one rank in a step. A Trainer supplies its own count.
        shuffle: True, False or a `Shuffle`. By default the dataset's, as are `seed`, `drop_last` and `topology`.
        seed: Decides the order and every random transform. By default, the value of `seed_everything` under a
            Trainer or `on(fabric)`, and otherwise 42, since all ranks must agree on it.
        drop_last: Whether to leave out an epoch's last, partial step. By default that happens only when shuffling, so
            that training has equal steps and evaluation sees every sample.
        pad_last: Give every batch the full shape, as a dict with a boolean `sample_mask`. It is off by default, since
            the model has to use that mask.
        num_workers: The processes that make batches. They have no effect on what the batches hold. With the default, 0,
            batches are made in the calling process, as by `DataLoader`.
        topology: The ranks to deal to, if not those that are detected.
        batch_transform: Runs in the worker on each collated batch. A callable, a list of them, or `{field: callable}`.
        seed_samples: False saves the time of seeding the generators for each sample. It is for transforms that draw
            nothing, or only from `get_sample_info().rng`. The default keeps any random transform exact on a resume.
        timeout: The seconds to wait for a worker. 0 means half an hour, so that a job never hangs for good.
        generator: Its initial seed stands in for `seed`, on one rank.
        in_order: Batches come in order either way.

    Example:
        >>> loader = StreamingDataLoader(StreamingDataset("rows"), global_batch_size=4)
        >>> len(loader), next(iter(loader))["id"].tolist()
        (25, [0, 1, 2, 3])
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.

    @with_litdata_arguments
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        global_batch_size: int | Mapping[int, int] | None = None,
        buckets: Buckets | None = None,
        accumulate_grad_batches: int = 1,
        shuffle: bool | Shuffle | None = None,
        seed: int | None = None,
        drop_last: bool | None = None,
        pad_last: bool = False,
        num_workers: int = 0,
        topology: Topology | None = None,
        collate_fn: Collate | None = None,
        batch_transform: Transform | None = None,
        seed_samples: bool = True,
        pin_memory: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        generator: torch.Generator | None = None,
        sampler: None = None,
        batch_sampler: None = None,
    ) -> None:
        attributes_before = set(vars(self))
        if sampler is not None or batch_sampler is not None:
            raise HeadraceError(
                "StreamingDataLoader chooses the order itself, so it takes no sampler or batch_sampler. Use shuffle= "
                "and seed=, or dataset.select(indices) for a subset."
            )
        if generator is not None:
            if not isinstance(generator, torch.Generator) or seed not in (None, generator.initial_seed()):
                raise HeadraceError("generator must be a torch.Generator, whose seed stands in for seed=. Give one.")
            seed = generator.initial_seed()
        if pad_last and drop_last:
            raise HeadraceError("pad_last fills the last step up, and drop_last leaves it out. Choose one.")
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise HeadraceError(f"timeout must be 0 or more seconds, but is {timeout}.")
        as_functions("batch_transform", batch_transform)
        self.batch_transform, self.seed_samples = batch_transform, true_or_false("seed_samples", seed_samples)
        asked = checked_preferences(shuffle, seed, False if pad_last else drop_last, topology)
        batching = Batching.given(batch_size, global_batch_size, accumulate_grad_batches, pad_last=pad_last)
        self.start_session(Session(with_buckets(Plan(self._catalog(dataset), asked), buckets, batching), batching))
        has_workers = whole_number("num_workers", num_workers, least=0) > 0
        super().__init__(
            dataset,
            batch_size=None,
            sampler=None if isinstance(dataset, IterableDataset) else _AlreadyDistributed(),
            num_workers=num_workers,
            collate_fn=collate_fn or default_collate,
            pin_memory=pin_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context if has_workers else None,
            prefetch_factor=optional_number("prefetch_factor", prefetch_factor) if has_workers else None,
            persistent_workers=persistent_workers and has_workers,
            pin_memory_device=pin_memory_device,
            generator=generator,
        )
        # Lightning copies a loader by passing its attributes to __init__. DataLoader forbids setting some of these.
        vars(self).update(
            vars(asked),
            **batching.arguments,
            buckets=buckets,
            accumulate_grad_batches=batching.accumulate,
            pad_last=pad_last,
            batch_sampler=_BatchSizes(self.session),
        )
        # What `fabric.setup_dataloaders` returns has a copy of our attributes, and none of our methods.
        for name, owner in (("state_dict", self.guard), ("load_state_dict", self.guard), ("skip", self.session)):
            if getattr(type(self), name) is getattr(Resumable, name):
                vars(self)[name] = getattr(owner, name)
        self._headrace_ours = set(vars(self)) - attributes_before

    if not TYPE_CHECKING:

        @property
        def dataset(self) -> Any:
            """Accelerate asks for it to make a loader of its own, which would lack our order and our position."""
            if accelerate.is_wrapping():
                raise HeadraceError(f"Accelerate can't rebuild a StreamingDataLoader. {accelerate.USE_ON}")
            if "dataset" not in vars(self):  # It is yet to be opened, which `__getattr__` does.
                raise AttributeError("dataset")
            return vars(self)["dataset"]

        @dataset.setter
        def dataset(self, dataset: Any) -> None:
            vars(self)["dataset"] = dataset

    @property
    def current_epoch(self) -> int:
        """The epochs that have begun, as LitData counts: 1 during the first.

        Example:
            >>> loader = StreamingDataLoader(range(4), 2)
            >>> [loader.current_epoch for _ in range(2) for batch in loader]
            [1, 1, 2, 2]
        """
        return self.session.epochs_begun

    def on(self, fabric: "Fabric | Any", *, input_sharding: Any = None) -> HostedLoader:
        """Gives the batches on the device of a Fabric or an `Accelerator`, with a state that is always exact.

        It stands in for `fabric.setup_dataloaders` or `accelerator.prepare`. Under XLA's SPMD mode, `input_sharding` is
        a `ShardingSpec`, or one for each field. By default a pod's batch is split over all its devices.

        Example:
            >>> from lightning import Fabric
            >>> loader = StreamingDataLoader(StreamingDataset("rows"), 4).on(Fabric(accelerator="cpu"))
            >>> next(iter(loader))["id"].device
            device(type='cpu')
        """
        if not accelerate.is_accelerator(fabric):
            return LoaderOnFabric(self, fabric, input_sharding)
        if input_sharding is not None:
            raise HeadraceError("input_sharding is for Fabric under XLA's SPMD mode. Leave it out.")
        return LoaderOnAccelerator(self, fabric)

    def batch_at(self, step: int, part: int | None = None) -> Any:
        """The batch of all ranks in a past or future step, with its augmentations. The position does not move.

        Steps count from 0 at the start of the run, as `trainer.global_step` does inside `training_step`.

        `collate_fn` and `batch_transform` see one rank's batch at a time. To rebuild such a batch exactly, give `part`:
        the rank times the accumulated batches, plus the batch's number among those.

        Example:
            >>> StreamingDataLoader(StreamingDataset("rows"), 4).batch_at(2)["id"].tolist()
            [8, 9, 10, 11]
        """
        session = self.session
        session.follow(self._catalog(self.dataset))
        ticket = session.ticket_at(step, part)
        masks = session.schedule.pad_last if session.is_shaped else session.batching.pad_last
        hooks = self.collate_fn, self.batch_transform
        maker = BatchMaker(session.plan.catalog, session.stream, *hooks, masks=masks, seed_samples=self.seed_samples)
        return maker.make_one(ticket)

    def make_batches(self, session: Session, start: Position) -> Batches:
        session.follow(self._catalog(self.dataset))
        given = {each.name: getattr(self, each.name, None) for each in fields(MakingOptions)}
        options = MakingOptions(**given | {"device": session.host.device})  # type: ignore[arg-type]
        return session.supply.batches(session.plan.catalog, session.schedule, start, options)

    def _catalog(self, dataset: Any) -> Catalog:
        return catalog_of(dataset)

    def _headrace_to_store(self) -> tuple[dict[str, Any], Mapping[str, Any]]:
        names = inspect.signature(StreamingDataLoader.__init__).parameters.keys() & vars(self).keys()
        arguments = {name: vars(self)[name] for name in sorted(names - {"sampler", "batch_sampler", "generator"})}
        arguments["collate_fn"] = None if self.collate_fn is default_collate else self.collate_fn
        context: Any = self.multiprocessing_context
        arguments["multiprocessing_context"] = context and context.get_start_method()
        return self._headrace_with_position(arguments, self._headrace_ours)
