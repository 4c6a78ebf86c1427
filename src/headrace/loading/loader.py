"""`StreamingDataLoader`."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from headrace.arguments import optional_number, whole_number
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.datasets.base import catalog_of
from headrace.datasets.planning import Plan, checked_preferences
from headrace.datasets.sources import Catalog, Preferences
from headrace.errors import HeadraceError, warn
from headrace.loading.cursor import Batching, Cursor
from headrace.loading.fabric import LoaderOnFabric
from headrace.loading.feed import is_called_from
from headrace.loading.making.batches import Collate
from headrace.loading.making.supply import MakingOptions, Supply, make_batch
from headrace.loading.sampler import Resumable
from headrace.order.schedule import Position, Ticket
from headrace.order.shuffle import Shuffle
from headrace.topology import Topology, xla


class _AlreadyDistributed(DistributedSampler[int]):
    """Never used for sampling. Its type tells Lightning to leave the loader as it is."""

    def __init__(self) -> None:
        self.shuffle = False


class StreamingDataLoader(Resumable, DataLoader[Any]):
    """A `DataLoader` whose steps are the same on any topology, and whose position can be saved.

    A shuffled loader is a cursor: `iter()` goes on from where the last one stopped, and a finished epoch leads to the
    next. An unshuffled one starts at sample 0 each time, except just after `load_state_dict` or `skip`.

    Args:
        dataset: One of headrace's datasets, or any map-style one.
        batch_size: The samples in one rank's batch. 1 if no size is given.
        global_batch_size: Instead of that, the samples in an optimizer step, over all ranks and accumulated batches.
        accumulate_grad_batches: The batches of one rank in a step. A Trainer supplies its own count.
        shuffle: True, False or a `Shuffle`. By default the dataset's, as are `seed`, `drop_last` and `topology`.
        seed: Decides the order and every random transform. 42 by default.
        drop_last: Whether to leave out an epoch's last, partial step. By default, only when shuffling.
        pad_last: Give every batch the full shape, as a dict with a boolean `sample_mask`.
        num_workers: The processes that make batches. They have no effect on what the batches hold.
        topology: The ranks to deal to, if not those that are detected.
        timeout: The seconds to wait for a worker. 0 means half an hour.
        generator: Its initial seed stands in for `seed`, on one rank.
        in_order: Batches come in order either way.

    The other arguments are `DataLoader`'s.
    """

    @with_litdata_arguments
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        accumulate_grad_batches: int = 1,
        shuffle: bool | Shuffle | None = None,
        seed: int | None = None,
        drop_last: bool | None = None,
        pad_last: bool = False,
        num_workers: int = 0,
        topology: Topology | None = None,
        collate_fn: Collate | None = None,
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
        asked = checked_preferences(shuffle, seed, False if pad_last else drop_last, topology)
        batching = Batching(
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            accumulate=accumulate_grad_batches,
            pad_last=pad_last,
        )
        self._cursor = Cursor(Plan(self._catalog(dataset), asked), batching)
        self._supply = Supply()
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
            batch_size=batching.batch_size,
            global_batch_size=batching.global_batch_size,
            accumulate_grad_batches=batching.accumulate,
            pad_last=pad_last,
        )
        # What `fabric.setup_dataloaders` returns has a copy of our attributes, and none of our methods.
        for name in ("state_dict", "load_state_dict", "skip"):
            if getattr(type(self), name) is getattr(Resumable, name):
                vars(self)[name] = getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._warn_if_trainer_is_unaware()
        if xla.device_loader_of_thread() and not is_called_from("headrace.loading.feed:_hand_out"):
            warn(
                "XLA's device loader reads ahead and hides errors, so this loader's state is too far on, and a failed "
                "read ends the epoch in silence. Use loader.on(fabric) in place of fabric.setup_dataloaders(loader)."
            )
        yield from self._cursor.follow(self._batches)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_supply": Supply()}

    def on(self, fabric: Any) -> LoaderOnFabric:
        """Stands in for `fabric.setup_dataloaders`: batches on the device, and a state that is exact under XLA too."""
        return LoaderOnFabric(self, fabric)

    def batch_at(self, step: int) -> Any:
        """The batch of all ranks in a past or future step, with its augmentations. The position does not move.

        Steps count from 0 at the start of the run, as `trainer.global_step` does inside `training_step`.
        """
        return self._whole(self._cursor, self._cursor.draws_at(step), step)

    def _catalog(self, dataset: Any) -> Catalog:
        return catalog_of(dataset)

    def _visit_count(self) -> int:
        """How many batches `_visit` has, which give every sample once, in stored order, whatever the topology."""
        return -(-self._cursor.plan.catalog.size // self._visit_size())

    def _visit(self, number: int) -> Any:
        plan = self._cursor.plan
        cursor = Cursor(replace(plan, asked=Preferences(shuffle=False, drop_last=False).over(plan.asked)), Batching())
        positions = np.arange(number * self._visit_size(), min((number + 1) * self._visit_size(), plan.catalog.size))
        return self._whole(cursor, cursor.stream.draws(0, positions), number)

    def _visit_size(self) -> int:
        return self._cursor.batching.batch_size or self._cursor.batching.global_batch_size or 1

    def _whole(self, cursor: Cursor, draws: Any, step: int) -> Any:
        masks = cursor.batching.pad_last
        return make_batch(cursor.plan.catalog, cursor.stream, draws, step, self.collate_fn, masks=masks)

    def _batches(self, start: Position) -> Generator[tuple[Ticket, Any], None, None]:
        given = {each.name: getattr(self, each.name, None) for each in fields(MakingOptions)}
        options = MakingOptions(**given)  # type: ignore[arg-type]
        return self._supply.batches(self._cursor.plan.catalog, self._cursor.schedule, start, options)

    def _stop_workers(self) -> None:
        self._supply.close()

    @property
    def _statistics(self) -> Any:
        return self._supply.statistics
