"""The one entrance to this package: it starts, keeps and stops whatever makes a loader's batches."""

import os
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from headrace.compat import xla
from headrace.datasets.sources import Catalog
from headrace.datasets.transforms import Transform
from headrace.errors import HeadraceError
from headrace.loading.making.batches import BatchMaker, Collate
from headrace.loading.making.pinning import pinned_batches
from headrace.loading.making.pipeline import Pipeline
from headrace.loading.making.serving import WorkerSetup
from headrace.loading.making.statistics import Statistics
from headrace.loading.making.workers import Workers
from headrace.order.integers import hash_key
from headrace.order.schedule import Position, Schedule, Ticket
from headrace.system.failures import raise_if_system_fault
from headrace.system.runtime import runtime

_WORKER_SEEDS = 0x3042CE


@dataclass(frozen=True, kw_only=True)
class MakingOptions:
    """A `DataLoader`'s arguments, as they are when a pass begins."""

    dataset: Any
    collate_fn: Collate | None
    batch_transform: Transform | None
    seed_samples: bool
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    timeout: float
    pin_memory: bool
    pin_memory_device: str
    device: torch.device | None
    """Where this rank trains, if a Trainer or Fabric has said so."""
    generator: torch.Generator | None = None


class Supply:
    """Makes the batches of any schedule from any position. A copy of it shares nothing with the original."""

    def __init__(self) -> None:
        self.statistics = Statistics()
        self._idle: tuple[object, Pipeline] | None = None
        """The last pass's pipeline, under a key of all that a later pass must have in common with it."""
        self._closings = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def batches(
        self, catalog: Catalog, schedule: Schedule, start: Position, options: MakingOptions
    ) -> Generator[tuple[Ticket, Any], None, None]:
        """This rank's batches, from `start` to the end of its epoch."""
        if options.generator is not None and schedule.topology.world_size > 1:
            raise HeadraceError(
                "generator= can't choose the order on several ranks, since each may have seeded its own. "
                "Pass seed= in its place, with the same number on every rank."
            )
        owner, closings = os.getpid(), self._closings
        hooks = options.collate_fn, options.batch_transform, options.seed_samples, options.worker_init_fn
        key = owner, catalog, schedule.stream, schedule.pad_last, schedule.topology.rank, options.num_workers, hooks
        pipeline = None

        def put_aside(pipeline: Pipeline) -> None:
            if (options.persistent_workers or not options.num_workers) and closings == self._closings:
                self._replace_idle((key, pipeline))
            else:
                pipeline.close()

        try:
            pipeline = self._pipeline(key, catalog, schedule, start, options)
            batches = pipeline.epoch(self.statistics, options.timeout)
            if options.pin_memory:
                device = options.device or torch.device(options.pin_memory_device or "cpu")
                batches = pinned_batches(batches, device, pipeline.pin_thread)
            with closing(batches):
                while pipeline:
                    if pipeline.workers and os.getpid() != owner:
                        raise HeadraceError("This iterator's workers belong to the parent process. Call iter() again.")
                    began = time.perf_counter()
                    ticket, batch = next(batches)
                    self.statistics.waited += time.perf_counter() - began
                    if ticket.ends_epoch:  # Now, because a Trainer never asks for the batch after the last.
                        batches.close()
                        put_aside(pipeline)
                        pipeline = None
                    yield ticket, batch
        except GeneratorExit:
            if pipeline:
                put_aside(pipeline)
            raise
        except BaseException as error:
            if pipeline:
                pipeline.close()
            raise_if_system_fault(error)
            raise

    def close(self) -> None:
        """Stop the workers that were kept for the next pass. Those of a pass under way stop when it does."""
        self._closings += 1
        self._replace_idle(None)

    def _replace_idle(self, idle: tuple[object, Pipeline] | None) -> None:
        before, self._idle = self._idle, idle
        if before:
            before[1].close()

    def _pipeline(
        self, key: object, catalog: Catalog, schedule: Schedule, start: Position, options: MakingOptions
    ) -> Pipeline:
        kept, self._idle = self._idle, None
        workers = None
        if kept:
            idle_key, idle = kept
            if idle_key == key and idle.is_at(schedule, start):
                return idle
            if idle_key == key and idle.workers and idle.workers.discard_pending(options.timeout):
                workers = idle.workers
            else:
                idle.close()
        maker = BatchMaker(
            catalog,
            schedule.stream,
            options.collate_fn,
            options.batch_transform,
            masks=schedule.pad_last,
            seed_samples=options.seed_samples,
        )
        # The user's code may read what the loop sets between epochs, such as a number in shared memory.
        crosses_epochs = options.persistent_workers and not maker.runs_user_code
        workers = workers or _start_workers(maker, schedule, start, options)
        return Pipeline(catalog, schedule, start, maker, workers, crosses_epochs=crosses_epochs)


def _start_workers(maker: BatchMaker, schedule: Schedule, start: Position, options: MakingOptions) -> Workers | None:
    # Under XLA other threads draw from the generators that make a transform repeatable.
    count = options.num_workers or int(maker.runs_user_code and xla.is_running())
    if not count:
        return None
    # torch draws this from the model's generator, which would shift the dropout masks of a resumed run.
    seed = hash_key(_WORKER_SEEDS, schedule.stream.seed, schedule.topology.rank, start.epoch, start.offset) >> 2
    setup = WorkerSetup(
        maker=maker, dataset=options.dataset, count=count, base_seed=seed, init_fn=options.worker_init_fn
    )
    # Two XLA replicas may be threads of one process. One's fork would keep the other's new pipes open.
    with runtime.lock("starting workers"):
        return Workers(setup, options.multiprocessing_context, options.prefetch_factor or 2)
