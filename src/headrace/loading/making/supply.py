"""The one entrance to this package: it starts, keeps and stops whatever makes a loader's batches."""

import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory as pinned

from headrace.datasets.samples import SampleMaker
from headrace.datasets.sources import Catalog
from headrace.errors import HeadraceError
from headrace.loading.making.batches import BatchMaker, Collate
from headrace.loading.making.pipeline import Pipeline
from headrace.loading.making.statistics import Statistics
from headrace.loading.making.workers import WorkerOptions, Workers
from headrace.order.schedule import Position, Schedule, Ticket
from headrace.order.streams import Draws, Stream
from headrace.topology import xla

# Two XLA replicas may be threads of one process. One's fork would keep the pipes that the other is handing over open.
_STARTING_WORKERS = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class MakingOptions:
    """A `DataLoader`'s arguments, as they are when a pass begins."""

    dataset: Any
    collate_fn: Collate | None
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
        self._idle: Pipeline | None = None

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
        pipeline = self._pipeline(catalog, schedule, start, options)
        pins = options.pin_memory and torch.cuda.is_available()
        finished = False
        try:
            for ticket, batch in pipeline.epoch(self.statistics, options.timeout):
                # Now and not after the loop: a Trainer never asks for the batch after the last.
                finished = ticket.ends_epoch
                if finished:
                    self._put_aside(pipeline, options)
                yield ticket, pinned(batch) if pins else batch  # type: ignore[no-untyped-call]
        finally:
            if not finished:
                pipeline.close()

    def close(self) -> None:
        """Stop the workers that were kept for the next epoch."""
        idle, self._idle = self._idle, None
        if idle:
            idle.close()

    def _pipeline(self, catalog: Catalog, schedule: Schedule, start: Position, options: MakingOptions) -> Pipeline:
        idle, self._idle = self._idle, None
        if idle and idle.is_at(schedule, start):
            return idle
        if idle:
            idle.close()
        seed, workers = schedule.stream.seed, None
        maker = BatchMaker(SampleMaker(catalog, schedule.stream), seed, options.collate_fn, masks=schedule.pad_last)
        # Under XLA other threads draw from the generators that make a transform repeatable.
        count = options.num_workers or int(maker.runs_user_code and xla.is_running())
        if count:
            worker_options = WorkerOptions(
                count=count,
                jobs_each=options.prefetch_factor or 2,
                timeout=options.timeout,
                context=options.multiprocessing_context,
                init_fn=options.worker_init_fn,
            )
            with _STARTING_WORKERS:
                workers = Workers(maker, options.dataset, seed, worker_options)
        return Pipeline(catalog, schedule, start, maker, workers, crosses_epochs=options.persistent_workers)

    def _put_aside(self, pipeline: Pipeline, options: MakingOptions) -> None:
        if options.persistent_workers or not options.num_workers:
            self._idle = pipeline
        else:
            pipeline.close()


def make_batch(
    catalog: Catalog, stream: Stream, draws: Draws, step: int, collate_fn: Collate | None, *, masks: bool
) -> Any:
    """One batch of all these draws, made in this process."""
    return BatchMaker(SampleMaker(catalog, stream), stream.seed, collate_fn, masks=masks).whole(draws, step)
