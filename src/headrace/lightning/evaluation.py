"""Validation, testing and prediction, in which every sample counts once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.compat import lightning, torch_distributed
from headrace.errors import HeadraceError
from headrace.lightning.feeds import Feed, Transfer
from headrace.loading.making.pipeline import Batches
from headrace.loading.resumable import Resumable
from headrace.loading.session import Session
from headrace.order.schedule import Position

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer


class EvaluationFeed(Feed):
    """Gives the first epoch from its start, each time.

    If there are too few samples to give every rank a last batch, some ranks stop one batch early. That is safe only
    while no step talks to the other ranks.
    """

    def __init__(
        self, loader: Any, owner: Resumable, session: Session, transfer: Transfer | None, trainer: Trainer, stage: str
    ) -> None:
        super().__init__(loader, owner, session, transfer)
        self._trainer, self._collectives = trainer, 0
        catalog, schedule = session.plan.catalog, session.schedule
        limit = getattr(
            trainer, {"test": "limit_test_batches", "predict": "limit_predict_batches"}.get(stage, "limit_val_batches")
        )
        reaches_end = limit >= (len(self) if isinstance(limit, int) else 1)
        self._missing = schedule.repeats_from(Position()) if reaches_end else 0
        if self._missing and not lightning.is_plain_ddp(trainer):
            raise self._refusal(f"{type(trainer.strategy).__name__} needs every rank in every step")
        if self._missing and stage != "predict" and schedule.leaves_a_rank_out:
            raise self._refusal("Lightning can't combine the metrics of a rank that had none")
        self._indices: list[list[int]] | None = None
        if stage == "predict" and catalog.kind == "concatenated":  # Other mixtures have no indices.
            self._indices = []
            self.batch_sampler = lightning.batch_sampler_that_saw(trainer, self._indices)

    def __iter__(self) -> Iterator[Any]:
        counts = np.array([source.count for source in self.session.plan.catalog.sources])
        firsts = counts.cumsum() - counts
        if self._indices is not None:
            self._indices.clear()
        if self._missing:
            torch_distributed.sync_buffers_now(self._trainer.strategy.model)
        for ticket, batch in self._read(self._without_repeats()):
            if self._indices is not None:
                sources, _, indices = ticket.draws[:, : ticket.real]
                self._indices.append((firsts[sources] + indices % counts[sources]).tolist())
            self.step_starts()
            yield batch
            self.step_has_ended()

    def step_starts(self) -> None:
        self._collectives = torch_distributed.collectives_so_far() if self._missing else 0

    def step_has_ended(self) -> None:
        if self._missing and torch_distributed.collectives_so_far() != self._collectives:
            raise self._refusal("each step talks to the other ranks")

    def _without_repeats(self) -> Batches:
        with closing(self.session.batches(self.owner.make_batches)) as batches:
            is_padded = self.session.schedule.pad_last
            yield from (each for each in batches if each[0].real or is_padded)

    def _refusal(self, cause: str) -> HeadraceError:
        ranks = self.session.schedule.topology.world_size
        return HeadraceError(
            f"{self._missing} sample(s) would count twice: there are too few to give each of {ranks} ranks a last "
            f"batch, and {cause}. Pass pad_last=True and use the batch's sample_mask."
        )
