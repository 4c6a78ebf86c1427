"""Makes batches from tickets. It keeps no position, so any process can make any batch."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from headrace.datasets.samples import SampleMaker
from headrace.datasets.transforms import generators_restored, seed_generators, seeds_from
from headrace.loading.making.collation import batches_from_stack, collate, with_mask
from headrace.order.integers import hash_key
from headrace.order.schedule import Ticket
from headrace.order.streams import Draws
from headrace.system.meter import meter

Collate = Callable[[list[Any]], Any]

# Reading has a fixed cost for each call and source, so small batches are read several at a time. The result should
# still fit the processor's cache.
_BYTES_READ_AT_ONCE = 1_200_000
_SAMPLES_READ_AT_ONCE = 2048
_LARGE_BLOCK_BYTES = 31 << 20
_COLLATE_SEEDS = 0xC011A7E


class Job(NamedTuple):
    """Consecutive batches, in a form that is cheap to send to a worker."""

    draws: Draws
    sizes: list[int]
    labels: list[tuple[int, int, int]]
    """Each ticket's `real`, `step` and `part`."""
    urgent: bool = False
    """Whether the training loop is idle until this job is done."""

    @staticmethod
    def of(tickets: Sequence[Ticket]) -> "Job":
        draws = np.concatenate([ticket.draws for ticket in tickets], axis=1)
        return Job(draws, [each.draws.shape[1] for each in tickets], [each[1:4] for each in tickets])


class Made(NamedTuple):
    batches: Iterable[Any]
    replaced: list[str]
    seconds: dict[str, float]
    counts: dict[str, int]
    """What a worker has counted. It is empty for batches made in the loader's own process."""


class BatchMaker:
    def __init__(self, fetcher: SampleMaker, seed: int, collate_fn: Collate | None, *, masks: bool) -> None:
        self._fetcher, self._seed, self._masks = fetcher, seed, masks
        self._collate_fn = None if collate_fn is default_collate else collate_fn
        self._stacks = fetcher.can_stack and self._collate_fn is None
        # Trying to stack samples that differ wastes a read, so stop once that fails more often than it works.
        self._stacking_credit = 2
        self.is_handed_over = False
        """Set in a worker. The hand-over copies each batch, which gives it memory of its own."""
        # glibc gives freed memory back to the kernel until it has seen one large block freed, and every batch would
        # pay to fault its pages in again. This block is never touched, so it costs nothing.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)

    @property
    def runs_user_code(self) -> bool:
        return self._fetcher.catalog.runs_user_code or self._collate_fn is not None

    def batches_per_job(self, batch_size: int) -> int:
        if not self._stacks:
            return 1
        sources = self._fetcher.catalog.sources
        fitting = _BYTES_READ_AT_ONCE * min(len(sources), 4) / max(1, *(each.sample_bytes for each in sources))
        return max(1, int(min(_SAMPLES_READ_AT_ONCE * min(len(sources), 8), fitting) / batch_size))

    def __call__(self, job: Job) -> Made:
        replaced: list[str] = []
        with meter.timing("transform" if self.runs_user_code else "decode"):
            batches = self._batches(job, replaced)
            batches = list(batches) if self.is_handed_over else batches
        return Made(batches, replaced, meter.take_seconds(), {})

    def whole(self, draws: Draws, step: int) -> Any:
        """One batch of all these draws."""
        (batch,) = self(Job(draws, [draws.shape[1]], [(draws.shape[1], step, 0)])).batches
        return batch

    def _batches(self, job: Job, replaced: list[str]) -> Iterable[Any]:
        batches: Iterable[Any]
        rows = [slice(*edges) for edges in pairwise(accumulate(job.sizes, initial=0))]
        if (stack := self._stacked(job)) is not None:
            batches = batches_from_stack(stack, rows, copies=len(rows) > 1 and not self.is_handed_over)
        else:
            batches = [
                self._collated(self._fetcher.samples(job.draws[:, each], replaced, urgent=job.urgent), step, part)
                for each, (_, step, part) in zip(rows, job.labels, strict=True)
            ]
        if self._masks:
            batches = map(with_mask, batches, [real for real, _, _ in job.labels], job.sizes)
        return batches

    def _stacked(self, job: Job) -> Any | None:
        if not self._stacks or not self._stacking_credit:
            return None
        stack = self._fetcher.stacked(job.draws, urgent=job.urgent)
        self._stacking_credit += -1 if stack is None else 1
        return stack

    def _collated(self, samples: list[Any], step: int, part: int) -> Any:
        if self._collate_fn is None:
            return collate(samples)
        with generators_restored():
            seed_generators(seeds_from(np.array([hash_key(_COLLATE_SEEDS, self._seed, step, part)], np.uint64))[0])
            return self._collate_fn(samples)
