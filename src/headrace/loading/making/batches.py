"""Makes batches from tickets. It keeps no position, so any process can make any batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from headrace.datasets.samples import MOST_BYTES_READ_AT_ONCE, SampleMaker, blamed
from headrace.datasets.seeding import Generators
from headrace.datasets.sources import Catalog
from headrace.datasets.transforms import Transform, apply, as_functions
from headrace.errors import HeadraceError
from headrace.loading.making.collation import Allocate, batches_from_stack, collate, collating_into, with_mask
from headrace.loading.making.fields import Field
from headrace.loading.making.padding import PadCollate, padded_batch, padding_to
from headrace.order.integers import hash_key
from headrace.order.schedule import Ticket
from headrace.order.streams import Draws, Stream
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.system.meter import meter

Collate = Callable[[list[Any]], Any]
Label = tuple[int, int, int, tuple[int, int] | None]
"""A ticket's `real`, `step` and `part`, and its shape's `fixed`."""

# Reading has a fixed cost for each call and source, so small batches are read several at a time. The result should
# still fit the processor's cache.
_BYTES_READ_AT_ONCE = 1_200_000
_SAMPLES_READ_AT_ONCE = 2048
_LARGE_BLOCK_BYTES = 31 << 20
_COLLATE_SEEDS = 0xC011A7E
_BATCH_TRANSFORM_SEEDS = 0xBA7C4


class BatchRequest(NamedTuple):
    """Consecutive batches, in a form that is cheap to send to a worker."""

    draws: Draws
    sizes: list[int]
    labels: list[Label]
    hints: ReadHints = NO_HINTS

    @staticmethod
    def of(tickets: Sequence[Ticket], hints: ReadHints) -> "BatchRequest":
        draws = np.concatenate([ticket.draws for ticket in tickets], axis=1)
        labels = [(each.real, each.step, each.part, each.shape.fixed) for each in tickets]
        return BatchRequest(draws, [each.draws.shape[1] for each in tickets], labels, hints)


class Report(NamedTuple):
    """What a process has met with since its last report."""

    replaced: list[str]
    seconds: dict[str, float]
    has_drawn_unseeded: bool


class BatchMaker:
    def __init__(
        self,
        catalog: Catalog,
        stream: Stream,
        collate_fn: Collate | None,
        batch_transform: Transform | None,
        *,
        masks: bool,
        seed_samples: bool,
    ) -> None:
        self._masks = masks
        self._collate_key = hash_key(_COLLATE_SEEDS, stream.seed)
        self._transform_key = hash_key(_BATCH_TRANSFORM_SEEDS, stream.seed)
        self._collate_fn = None if collate_fn is default_collate else collate_fn
        self._samples = SampleMaker(
            catalog, stream, takes_ready_batches=self._collate_fn is not None, seeds=seed_samples
        )
        self._transforms = as_functions("batch_transform", batch_transform)
        self.runs_user_code = catalog.runs_user_code or self._collate_fn is not None or bool(self._transforms)
        self._replaced: list[str] = []
        self.forget_generators()
        self._stacks = self._samples.can_stack and self._collate_fn is None
        # Trying to stack samples that differ wastes a read, so stop once that fails more often than it works.
        self._stacking_credit = 2
        # glibc gives freed memory back to the kernel until it has seen one large block freed, and every batch would
        # pay to fault its pages in again. This block is never touched, so it costs nothing.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)

    @property
    def has_replaced(self) -> bool:
        return bool(self._replaced)

    def report(self) -> Report:
        replaced, self._replaced = self._replaced, []
        return Report(replaced, meter.take_seconds(), self._samples.has_drawn_unseeded)

    def forget_generators(self) -> None:
        """Between passes, the user's code may have been given new ones."""
        self._samples.generators.clear()
        self._collate_generators = Generators(self._collate_fn)
        self._transform_generators = Generators(self._transforms)

    def batches_per_request(self, batch_size: int) -> int:
        if not (self._stacks or self._samples.reads_ahead):
            return 1
        sources = len(self._samples.catalog.sources)
        fitting = _BYTES_READ_AT_ONCE * min(sources, 4) / self._samples.largest_bytes
        return max(1, int(min(_SAMPLES_READ_AT_ONCE * min(sources, 8), fitting) / batch_size))

    def make(self, request: BatchRequest, allocate: Allocate | None = None) -> Iterator[Any]:
        """The samples are read now, and the user's code runs on each batch when that is taken.

        A worker passes `allocate`, so that large tensors are collated straight into its slot.
        """
        self._samples.is_in_own_worker = allocate is not None
        rows = [slice(*edges) for edges in pairwise(accumulate(request.sizes, initial=0))]
        draws = request.draws.copy()  # It will tell which samples were replaced.
        with meter.timing("decode"):
            stack = self._stacked(request)
            if stack is not None:
                # A worker's slot gives each batch memory of its own.
                batches = batches_from_stack(stack, rows, self._field(draws), copies=len(rows) > 1 and not allocate)
            else:
                stored = self._samples.read(draws, request.hints._replace(is_collated=self._collate_fn is None))
                batches = (
                    self._batch(draws[:, each], stored and stored[each], label, request.hints, allocate)
                    for each, label in zip(rows, request.labels, strict=True)
                )
        if self._transforms:
            batches = map(self._transformed, batches, [draws[:, each] for each in rows], request.labels)
        if self._masks:
            batches = map(with_mask, batches, [label[0] for label in request.labels], request.sizes)
        return batches

    def make_one(self, ticket: Ticket) -> Any:
        return next(self.make(BatchRequest.of([ticket], NO_HINTS)))

    def _batch(
        self,
        draws: Draws,
        stored: list[Any] | None,
        label: Label,
        hints: ReadHints,
        allocate: Allocate | None,
    ) -> Any:
        _, step, part, fixed = label
        with meter.timing("transform" if self.runs_user_code else "decode"):
            samples = self._samples.samples(draws, self._replaced, hints, step, stored)
            with collating_into(allocate), padding_to(fixed) if fixed else nullcontext():
                return self._collated(samples, draws, step, part)

    def _stacked(self, request: BatchRequest) -> Any | None:
        is_huge = request.draws.shape[1] * self._samples.largest_bytes > MOST_BYTES_READ_AT_ONCE
        if not self._stacks or not self._stacking_credit or is_huge:
            return None
        stack = self._samples.stacked(request.draws, request.hints)
        self._stacking_credit += -1 if stack is None else 1
        return stack

    def _field(self, draws: Draws) -> Field:
        return Field(partial(self._samples.name, draws))

    def _collated(self, samples: list[Any], draws: Draws, step: int, part: int) -> Any:
        if self._collate_fn is None:
            return collate(samples, self._field(draws))
        if type(self._collate_fn) is PadCollate and isinstance(samples, list):
            return padded_batch(self._collate_fn, samples, self._field(draws))
        key = hash_key(self._collate_key ^ step, part)
        with self._samples.globals_restored(), self._samples.scope(draws, lambda _: key, step):
            return self._collate_generators.call_seeded(key, self._collate_fn, samples)

    def _transformed(self, batch: Any, draws: Draws, label: Label) -> Any:
        _, step, part, _ = label
        key = hash_key(self._transform_key ^ step, part)
        with (
            meter.timing("transform"),
            self._samples.globals_restored(),
            self._samples.scope(draws, lambda _: key, step),
        ):
            try:
                batch = self._transform_generators.call_seeded(key, apply, self._transforms, batch)
            except HeadraceError:
                raise
            except Exception as error:
                raise blamed(error, f"The batch transform failed on part {part} of step {step}") from error
        if batch is None:
            raise HeadraceError("The batch transform gave None. Have it return the batch.")
        return batch
