"""What the prefetcher and the cache need to be told about a catalog."""

from collections.abc import Iterator
from functools import partial

from headrace.datasets.sources import Catalog, Source, StoredSource
from headrace.order.schedule import Position, Schedule, Ticket
from headrace.order.shaped import Shaped
from headrace.order.share import Share
from headrace.order.streams import Track
from headrace.prefetcher.planner import samples_in_a_request
from headrace.prefetcher.prefetch import Prefetch
from headrace.prefetcher.work import Order, Target, scheduled_epochs, shared_epoch
from headrace.storage.hints import ReadHints

_MOST_BYTES_AROUND = 1 << 20


class TicketPrefetch:
    """Prefetches for the tickets of a schedule, from `start` on and across the ends of epochs."""

    def __init__(self, catalog: Catalog, schedule: Schedule, start: Position) -> None:
        epochs = partial(scheduled_epochs, schedule)
        is_regular = not isinstance(schedule, Shaped) and not catalog.weight_plan
        order = Order(
            schedule.stream, schedule.topology, schedule.usual_batch_size, catalog.size, epochs, start, 0, is_regular
        )
        self._schedule, self._prefetch = schedule, Prefetch(order, _targets(catalog))

    @property
    def hints(self) -> ReadHints:
        """For the next tickets' read."""
        return self._prefetch.hints

    def advance(self, tickets: list[Ticket]) -> None:
        """These have been read, or given to a worker. The first call starts the downloads."""
        last = tickets[-1]
        reached = self._schedule.after_epoch(last.after) if last.after and last.ends_epoch else last.after
        self._prefetch.advance(sum(ticket.draws.shape[1] for ticket in tickets), reached)


def prefetched_tickets(catalog: Catalog, schedule: Schedule, start: Position) -> Iterator[Ticket]:
    """An epoch's tickets, for a caller that has them read elsewhere."""
    prefetch = TicketPrefetch(catalog, schedule, start)
    for ticket in schedule.tickets(start):
        prefetch.advance([ticket])
        yield ticket


def prefetch_share(catalog: Catalog, share: Share, *, in_worker: bool) -> Prefetch:
    """For plain iteration. A `DataLoader`'s worker is apart from the training loop already, so it uses threads."""
    order = Order(share.stream, share.topology, share.batch_size, catalog.size, partial(shared_epoch, share))
    return Prefetch(order, _targets(catalog), in_threads=in_worker)


def read_around_bytes(source: Source, track: Track) -> int:
    """How much around a sample the order will soon want too, for a reader that gets there before the prefetcher."""
    if not isinstance(source, StoredSource) or 2 * source.count < len(source.reader):
        return 0
    if not source.reader.wants_hints:  # Local data is not prefetched, and is cheap to read.
        return _MOST_BYTES_AROUND
    _, _, size, shuffling = track.stretches[-1]
    # A guess at a whole run would overlap the runs of other nodes by half.
    samples = samples_in_a_request(size, shuffling, source.sample_bytes) or shuffling.run // 4 if shuffling else 0
    return min(_MOST_BYTES_AROUND, int(samples * source.sample_bytes))


def _targets(catalog: Catalog) -> dict[int, Target]:
    return {
        number: Target(source.reader, source.view, source.columns, source.sample_bytes)
        for number, source in enumerate(catalog.sources)
        if isinstance(source, StoredSource) and source.reader.wants_hints
    }
