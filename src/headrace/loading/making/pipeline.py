"""Keeps batches coming: it plans requests ahead, has them made, and hands the results out in order."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

from headrace.datasets.prefetching import TicketPrefetch
from headrace.datasets.sources import Catalog
from headrace.loading.making.batches import BatchMaker, BatchRequest
from headrace.loading.making.statistics import Statistics
from headrace.loading.making.watchdog import watchdog
from headrace.loading.making.workers import Workers
from headrace.order.schedule import Position, Schedule, Ticket
from headrace.system.ahead import AheadThread

# For so long at most, the first batch from remote data keeps other workers idle, and the prefetcher waiting.
_IDLE_WORKERS_SECONDS = 0.5
# A request has a fixed cost, which only a fast loop feels. The user's code runs no further ahead than that needs.
_ROUND_SECONDS = 0.02

Batches = Generator[tuple[Ticket, Any], None, None]


class _Turn(NamedTuple):
    """One worker's request in a round. As under torch, workers take batches in turn, however many a request has."""

    tickets: list[Ticket]
    passed: list[Ticket]
    """Equally many consecutive tickets, by which the prefetcher moves on."""
    ends_round: bool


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
        self._epochs = schedule.epochs(start)
        self._tickets: Iterator[Ticket] | None = None
        """What is not yet planned of an epoch. None between epochs."""
        self._size, self._largest_size = 1, maker.batches_per_request(schedule.usual_batch_size)
        """The batches in a request. It starts small, so that the first batch waits for no other."""
        self._prefetch = TicketPrefetch(catalog, schedule, start)
        self._planned: deque[_Turn] = deque()
        self._in_flight: deque[_Turn] = deque()

    def is_at(self, schedule: Schedule, position: Position) -> bool:
        """Whether the batches that come next are the ones wanted."""
        if self.pin_thread:
            self.pin_thread.join()
        return schedule is self._schedule and position == self._position

    def epoch(self, statistics: Statistics, timeout: float) -> Batches:
        """The batches up to the end of the epoch."""
        self._position = None
        self._maker.forget_generators()
        if self.workers and not self._in_flight:
            self.workers.start_with_first()
        while True:
            began, count = time.perf_counter(), 0
            for ticket, batch in (self._round_of_workers if self.workers else self._round_here)(statistics, timeout):
                if ticket.ends_epoch and ticket.after:
                    self._position = self._schedule.after_epoch(ticket.after)
                yield ticket, batch
                if ticket.ends_epoch:
                    return
                count += 1
            if self._maker.runs_user_code:
                fitting = _ROUND_SECONDS * count / (len(self.workers or ()) or 1) / (time.perf_counter() - began)
                self._size = max(1, min(int(fitting), 2 * self._size, self._largest_size))

    def close(self) -> None:
        if self.workers:
            self.workers.close()

    def _round_here(self, statistics: Statistics, timeout: float) -> Batches:
        tickets, maker = self._next_tickets(1), self._maker
        with self._watching(tickets[0], timeout):
            batches = maker.make(BatchRequest.of(tickets, self._prefetch.hints))
        statistics.replacements.add(sum(ticket.real for ticket in tickets), ())
        for ticket in tickets:
            with self._watching(ticket, timeout) if maker.runs_user_code or ticket is tickets[0] else nullcontext():
                batch = next(batches)
            if ticket is tickets[0]:
                self._prefetch.advance(tickets)
            if maker.has_replaced or ticket is tickets[0] or ticket is tickets[-1]:
                statistics.add(maker.report())
            yield ticket, batch

    def _round_of_workers(self, statistics: Statistics, timeout: float) -> Batches:
        workers = self.workers
        assert workers
        unfinished: deque[tuple[deque[Ticket], Iterator[Any]]] = deque()
        is_received = False
        while unfinished or not is_received:
            if is_received:
                tickets, batches = unfinished.popleft()
            else:
                self._keep_busy(workers)
                turn = self._in_flight[0]
                with self._watching(turn.tickets[0], timeout):
                    batches, report = workers.receive(self._awaited(turn.tickets[0]), timeout)
                self._keep_busy(workers)
                tickets, is_received = deque(turn.tickets), self._in_flight.popleft().ends_round
                statistics.replacements.add(sum(ticket.real for ticket in tickets), ())
                statistics.add(report, len(workers))
                statistics.add(self._maker.report())
            if len(tickets) > 1:
                unfinished.append((tickets, batches))
            yield tickets.popleft(), next(batches)

    def _keep_busy(self, workers: Workers) -> None:
        while workers.has_room and (self._planned or self._tickets or self._crosses_epochs or not self._in_flight):
            if not self._planned:
                self._plan_round(len(workers))
            turn = self._planned.popleft()
            self._in_flight.append(turn)
            request = BatchRequest.of(turn.tickets, self._prefetch.hints)
            workers.send(request)
            if request.hints.urgent:
                workers.wait(_IDLE_WORKERS_SECONDS)
            self._prefetch.advance(turn.passed)

    def _plan_round(self, workers: int) -> None:
        tickets = self._next_tickets(workers)
        in_order, turns = iter(tickets), min(workers, len(tickets))
        for turn in range(turns):
            own = tickets[turn::workers]
            self._planned.append(_Turn(own, list(islice(in_order, len(own))), turn == turns - 1))

    def _next_tickets(self, requests: int) -> list[Ticket]:
        tickets: list[Ticket] = []
        while not tickets:
            epoch = self._tickets or next(self._epochs)
            tickets = list(islice(epoch, requests * self._size))
            self._tickets = epoch if tickets and not tickets[-1].ends_epoch else None
        if not self._maker.runs_user_code:
            self._size = min(2 * self._size, self._largest_size)
        return tickets

    def _awaited(self, ticket: Ticket) -> str:
        return f"rank {self._schedule.topology.rank}'s batch of step {ticket.step}"

    def _watching(self, ticket: Ticket, timeout: float) -> AbstractContextManager[None]:
        return watchdog.watching(self._awaited(ticket), timeout, self.workers.reports if self.workers else None)
