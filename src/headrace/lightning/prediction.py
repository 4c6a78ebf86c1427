"""`trainer.predict`: each sample once, and the indices that a `BasePredictionWriter` is given."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from headrace.errors import warn
from headrace.lightning import internals
from headrace.loading.cursor import Cursor, Receipts
from headrace.loading.feed import Feed
from headrace.order.schedule import Position


class PredictionFeed(Feed):
    """Gives the first epoch from its start, and leaves the position alone."""

    def __init__(self, loader: Any, cursor: Cursor, trainer: Any) -> None:
        super().__init__(loader, cursor)
        schedule, size = cursor.schedule, cursor.plan.catalog.size
        repeats, self._batches = schedule.repeats_in(size), len(cursor)
        # DDP needs no other rank to predict, so those whose last batch is a repeat can stop early. It refuses a rank
        # with no batch, and strategies that shard the model need every rank in every step.
        if repeats and self._batches > 1 and type(trainer.strategy).__name__ == "DDPStrategy":
            self._batches -= schedule.topology.rank >= schedule.topology.world_size - repeats
        elif repeats:
            warn(
                f"{repeats} sample(s) are predicted twice, because {schedule.topology.world_size} ranks each need a "
                "last batch. Pass pad_last=True and use the batch's sample_mask."
            )
        self._indices: list[list[int]] = []
        if cursor.plan.catalog.kind == "concatenated":  # Other mixtures have no indices.
            self.batch_sampler = internals.batch_sampler_that_saw(trainer, self._indices)

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        self._indices.clear()
        firsts = np.cumsum([0, *(source.count for source in self.cursor.plan.catalog.sources)])
        for batch in islice(super().__iter__(), self._batches):
            ticket = self.tickets.popleft()
            if "batch_sampler" in vars(self):
                sources, _, indices = ticket.draws[:, : ticket.real]
                self._indices.append((firsts[sources] + indices).tolist())
            yield batch

    def _ask_for_receipts(self) -> None:
        self.tickets = deque()
        self.cursor.receipts = Receipts(Position(), self.tickets)
