"""A loader's batches by number, for jobs that must see every sample once, whatever the rank."""

from dataclasses import replace
from typing import Any

import numpy as np

from headrace.datasets.sources import Preferences
from headrace.errors import HeadraceError
from headrace.loading.loader import StreamingDataLoader
from headrace.loading.making.batches import BatchMaker
from headrace.order.schedule import Shape, Ticket


class BatchesInStoredOrder:
    def __init__(self, loader: StreamingDataLoader) -> None:
        plan, batching = loader.session.plan, loader.session.batching
        if plan.sorting or plan.catalog.weight_plan:
            raise HeadraceError("A loader with buckets or weights by step has no stored order. Give its dataset.")
        self._plan = replace(plan, asked=Preferences(shuffle=False, drop_last=False).over(plan.asked))
        self._stream = self._plan.stream(self._plan.fresh_tracks())
        self._hooks, self._masks = (loader.collate_fn, loader.batch_transform), batching.pad_last
        self._size = batching.batch_size or batching.global_batch_size or 1

    def __len__(self) -> int:
        return -(-self._plan.size // self._size)

    def __getitem__(self, number: int) -> Any:
        catalog = self._plan.catalog
        draws = self._stream.draws(0, np.arange(number * self._size, min((number + 1) * self._size, self._plan.size)))
        ticket = Ticket(draws, draws.shape[1], number, 0, None, False, Shape(draws.shape[1]))
        return BatchMaker(catalog, self._stream, *self._hooks, masks=self._masks, seed_samples=True).make_one(ticket)
