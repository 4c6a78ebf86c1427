"""Keeps batches coming: it plans jobs ahead, has them made, and hands the results out in order."""

import os
import time
from collections import deque
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from headrace.datasets.prefetching import TicketPrefetch
from headrace.datasets.sources import Catalog
from headrace.loading.making.batches import BatchMaker, Job, Made
from headrace.loading.making.statistics import Statistics
from headrace.loading.making.watchdog import watchdog
from headrace.loading.making.workers import Workers
from headrace.order.schedule import Position, Schedule, Ticket
from headrace.system.meter import meter

# For so long at most, the first batch from remote data keeps other workers idle, and the prefetcher waiting.
_IDLE_WORKERS_SECONDS = 0.5


class Pipeline:
    def __init__(
        self,
        catalog: Catalog,
        schedule: Schedule,
        start: Position,
        maker: BatchMaker,
        workers: Workers | None,
        *,
        crosses_epochs: bool,
    ) -> None:
        self.schedule = schedule
        self._maker, self._workers, self._crosses_epochs = maker, workers, crosses_epochs
        self._position: Position | None = start
        self._owner = os.getpid()
        self._groups = _groups(schedule.epochs(start), maker.batches_per_job(schedule.batch_size))
        self._prefetch = TicketPrefetch(catalog, schedule, start)
        self._in_flight: deque[list[Ticket]] = deque()
        self._urgent = self._prefetch.first_batch_is_urgent

    def is_at(self, schedule: Schedule, position: Position) -> bool:
        """Whether the batches that come next are the ones wanted. A forked child can't use its parent's workers."""
        return schedule is self.schedule and position == self._position and os.getpid() == self._owner

    def epoch(self, statistics: Statistics, timeout: float) -> Generator[tuple[Ticket, Any], None, None]:
        """The batches up to the end of the epoch."""
        self._position = None
        while True:
            began = time.perf_counter()
            tickets, made = self._next_made(timeout)
            statistics.add_seconds(made.seconds, len(self._workers or ()) or 1)
            statistics.add_seconds(meter.take_seconds())
            statistics.replacements.add(sum(ticket.real for ticket in tickets), made.replaced)
            for ticket, batch in zip(tickets, made.batches, strict=True):
                if ticket.ends_epoch and ticket.after:
                    self._position = self.schedule.after_epoch(ticket.after)
                statistics.waited += time.perf_counter() - began
                yield ticket, batch
                began = time.perf_counter()
            if tickets[-1].ends_epoch:
                return

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _next_made(self, timeout: float) -> tuple[list[Ticket], Made]:
        workers = self._workers
        if workers:
            self._keep_busy(workers)
        tickets = self._in_flight[0] if workers else next(self._groups)
        awaited = f"rank {self.schedule.topology.rank}'s batch of step {tickets[0].step}"
        with watchdog.watching(awaited, timeout, workers.reports if workers else None):
            if not workers:
                made = self._maker(self._job(tickets))
                self._prefetch.advance(tickets)
                return tickets, made
            made = workers.receive(awaited)
        self._keep_busy(workers)
        return self._in_flight.popleft(), made

    def _keep_busy(self, workers: Workers) -> None:
        in_flight = self._in_flight
        while workers.has_room and (self._crosses_epochs or not (in_flight and in_flight[-1][-1].ends_epoch)):
            in_flight.append(next(self._groups))
            workers.send(job := self._job(in_flight[-1]))
            if job.urgent:
                workers.wait(_IDLE_WORKERS_SECONDS)
            self._prefetch.advance(in_flight[-1])

    def _job(self, tickets: list[Ticket]) -> Job:
        job, self._urgent = Job.of(tickets)._replace(urgent=self._urgent), False
        return job


def _groups(epochs: Iterator[Iterator[Ticket]], most: int) -> Iterator[list[Ticket]]:
    """Tickets in groups that start small, so that the first batch waits for no other."""
    size = 1
    for tickets in epochs:
        while group := list(islice(tickets, size)):
            yield group
            size = min(2 * size, most)
