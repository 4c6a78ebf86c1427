"""`StreamingSampler`: the order alone."""

from collections.abc import Mapping, Sized
from typing import Any

from torch.utils.data import Sampler

from headrace.arguments import whole_number
from headrace.datasets.base import CatalogDataset, catalog_of
from headrace.datasets.planning import Plan, checked_preferences
from headrace.datasets.prefetching import prefetched_tickets
from headrace.errors import HeadraceError
from headrace.loading.hosts import Batching
from headrace.loading.making.pipeline import Batches
from headrace.loading.resumable import Resumable
from headrace.loading.session import Session
from headrace.order.schedule import Position, Ticket
from headrace.order.shuffle import Shuffle
from headrace.topology import Topology


class StreamingSampler(Resumable, Sampler[list[int]]):
    """headrace's order, as a `batch_sampler` for any map-style dataset.

    Args:
        data: The dataset, or its length.
        batch_size: The indices in one rank's batch.
        global_batch_size: The indices in a step, over all ranks, as for `StreamingDataLoader`.
        shuffle: True, False or a `Shuffle`. It is on by default, as for `DistributedSampler`.
        seed: By default, the value of `seed_everything` under a Trainer, and otherwise 42, since all ranks must agree.
        drop_last: Whether to leave out an epoch's last, partial step. By default that happens only when shuffling, so
            that training has equal steps and evaluation sees every sample.
        topology: The ranks to deal to, if not those that are detected.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> words = ["weir", "sluice", "race", "wheel"]
        >>> list(DataLoader(words, batch_sampler=StreamingSampler(words, 2, shuffle=False)))
        [['weir', 'sluice'], ['race', 'wheel']]
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.
    gives_indices = True

    def __init__(
        self,
        data: Sized | int,
        batch_size: int | None = None,
        *,
        global_batch_size: int | Mapping[int, int] | None = None,
        shuffle: bool | Shuffle = True,
        seed: int | None = None,
        drop_last: bool | None = None,
        topology: Topology | None = None,
    ) -> None:
        if isinstance(data, CatalogDataset):
            catalog = catalog_of(data)
            if len(catalog.sources) > 1 or catalog.kind != "concatenated":
                raise HeadraceError("A mixture has no indices to sample. Give it to StreamingDataLoader instead.")
        else:
            catalog = catalog_of(range(len(data) if isinstance(data, Sized) else whole_number("data", data)))
        self._headrace_data = data if isinstance(data, CatalogDataset) else catalog.size
        plan = Plan(catalog, checked_preferences(shuffle, seed, drop_last, topology))
        self.start_session(Session(plan, Batching.given(batch_size, global_batch_size)))

    @property
    def batch_size(self) -> int:
        """The indices in one rank's batch."""
        return self.session.batch_size

    @property
    def drop_last(self) -> bool:
        return self.session.plan.drops_last

    def batch_at(self, step: int) -> list[int]:
        """The indices of all ranks in a step, counted from 0 at the start of the run.

        Example:
            >>> StreamingSampler(100, 4, shuffle=False).batch_at(1)
            [4, 5, 6, 7]
        """
        return _indices(self.session, self.session.ticket_at(step))

    def make_batches(self, session: Session, start: Position) -> Batches:
        for ticket in prefetched_tickets(session.plan.catalog, session.schedule, start):
            yield ticket, _indices(session, ticket)

    def _headrace_to_store(self) -> tuple[dict[str, Any], Mapping[str, Any]]:
        sizes = self.session.batching.arguments
        asked = {name: getattr(self.session.plan.asked, name) for name in ("shuffle", "seed", "drop_last", "topology")}
        return self._headrace_with_position({"data": self._headrace_data, **sizes, **asked}, ("session", "guard"))


def _indices(session: Session, ticket: Ticket) -> list[int]:
    indices: list[int] = session.plan.catalog.sources[0].rows_of(ticket.draws[2]).tolist()
    return indices
