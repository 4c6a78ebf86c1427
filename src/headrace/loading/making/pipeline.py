"""Keeps batches coming: it plans requests ahead, has them made, and hands the results out in order."""

from collections import deque
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from headrace.datasets.prefetching import TicketPrefetch
from headrace.datasets.sources import Catalog
from headrace.loading.making.batches import BatchMaker, BatchRequest, BatchResult
from headrace.loading.making.statistics import Statistics
from headrace.loading.making.watchdog import watchdog
from headrace.loading.making.workers import Workers
from headrace.order.schedule import Position, Schedule, Ticket
from headrace.system.ahead import AheadThread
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
        self.workers = workers
        self.pin_thread = AheadThread("headrace-pin") if workers else None
        self._schedule, self._maker, self._crosses_epochs = schedule, maker, crosses_epochs
        self._position: Position | None = start
        self._groups = _groups(schedule.epochs(start), maker.batches_per_request(schedule.batch_size))
        self._prefetch = TicketPrefetch(catalog, schedule, start)
        self._in_flight: deque[list[Ticket]] = deque()

    def is_at(self, schedule: Schedule, position: Position) -> bool:
        """Whether the batches that come next are the ones wanted."""
        if self.pin_thread:
            self.pin_thread.join()
        return schedule is self._schedule and position == self._position

    def epoch(self, statistics: Statistics, timeout: float) -> Generator[tuple[Ticket, Any], None, None]:
        """The batches up to the end of the epoch."""
        self._position = None
        self._maker.forget_generators()
        while True:
            tickets, result = self._next_result(timeout)
            statistics.add_seconds(result.seconds, len(self.workers or ()) or 1)
            statistics.add_seconds(meter.take_seconds())
            statistics.replacements.add(sum(ticket.real for ticket in tickets), result.replaced)
            for ticket, batch in zip(tickets, result.batches, strict=True):
                if ticket.ends_epoch and ticket.after:
                    self._position = self._schedule.after_epoch(ticket.after)
                yield ticket, batch
            if tickets[-1].ends_epoch:
                return

    def close(self) -> None:
        if self.workers:
            self.workers.close()

    def _next_result(self, timeout: float) -> tuple[list[Ticket], BatchResult]:
        workers = self.workers
        if workers:
            self._keep_busy(workers)
        tickets = self._in_flight[0] if workers else next(self._groups)
        awaited = f"rank {self._schedule.topology.rank}'s batch of step {tickets[0].step}"
        with watchdog.watching(awaited, timeout, workers.reports if workers else None):
            if not workers:
                result = self._maker.make(self._request(tickets))
                self._prefetch.advance(tickets)
                return tickets, result
            result = workers.receive(awaited, timeout)
        self._keep_busy(workers)
        return self._in_flight.popleft(), result

    def _keep_busy(self, workers: Workers) -> None:
        in_flight = self._in_flight
        while workers.has_room and (self._crosses_epochs or not (in_flight and in_flight[-1][-1].ends_epoch)):
            in_flight.append(next(self._groups))
            request = self._request(in_flight[-1])
            workers.send(request)
            if request.hints.urgent:
                workers.wait(_IDLE_WORKERS_SECONDS)
            self._prefetch.advance(in_flight[-1])

    def _request(self, tickets: list[Ticket]) -> BatchRequest:
        return BatchRequest.of(tickets, self._prefetch.hints)


def _groups(epochs: Iterator[Iterator[Ticket]], most: int) -> Iterator[list[Ticket]]:
    """Tickets in groups that start small, so that the first batch waits for no other."""
    size = 1
    for tickets in epochs:
        while group := list(islice(tickets, size)):
            yield group
            size = min(2 * size, most)
