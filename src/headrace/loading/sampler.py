"""`StreamingSampler`: the order alone."""

from collections.abc import Generator, Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import Sampler

from headrace.arguments import whole_number
from headrace.datasets.base import CatalogDataset, catalog_of
from headrace.datasets.planning import Plan, checked_preferences
from headrace.datasets.prefetching import prefetched_tickets
from headrace.errors import HeadraceError, warn
from headrace.loading.cursor import Batching, Cursor
from headrace.loading.feed import is_called_from
from headrace.order.schedule import Position, Ticket
from headrace.order.shuffle import Shuffle
from headrace.topology import Topology


class Resumable:
    """The methods that the sampler and the loader share."""

    _cursor: Cursor

    def __len__(self) -> int:
        """The batches that every rank takes in a whole epoch, wherever the position is."""
        return len(self._cursor)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last whole step. It is the same on every rank, and loads on any topology."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`, or from a Trainer's whole checkpoint."""
        self._cursor.load_state_dict(state)

    def skip(self, steps: int) -> None:
        """Jump over the samples of the next `steps` steps, without reading them."""
        self._cursor.skip(steps)

    def _warn_if_trainer_is_unaware(self) -> None:
        unaware = self._cursor.receipts is None and not self._cursor.driven
        not_training = (".loops.evaluation_loop:run", ":_call_callback_hooks")
        if unaware and is_called_from(".loops.fit_loop:run") and not any(map(is_called_from, not_training)):
            warn(
                "The Trainer is not keeping this loader's position, so a resume may repeat or skip data. If something "
                "wraps the loader, give the Trainer the loader itself. If headrace is not installed as a package, add "
                "its callback: Trainer(callbacks=headrace.lightning.callbacks())"
            )


class StreamingSampler(Resumable, Sampler[list[int]]):
    """headrace's order, as a `batch_sampler` for any map-style dataset.

    Args:
        data: The dataset, or its length.
        batch_size: The indices in one rank's batch.
        global_batch_size: Instead of that, the indices in a step, over all ranks.
        shuffle: True, False or a `Shuffle`.
        seed: 42 by default.
        drop_last: Whether to leave out an epoch's last, partial step. By default, only when shuffling.
        topology: The ranks to deal to, if not those that are detected.
    """

    def __init__(
        self,
        data: Sized | int,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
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
        plan = Plan(catalog, checked_preferences(shuffle, seed, drop_last, topology))
        self._cursor = Cursor(plan, Batching(batch_size=batch_size, global_batch_size=global_batch_size))
        self._read_ahead = False

    def __iter__(self) -> Iterator[list[int]]:
        self._warn_if_trainer_is_unaware()
        self._read_ahead = self._cursor.receipts is None and is_called_from("dataloader:_try_put_index")
        yield from self._cursor.follow(self._batches)

    def state_dict(self) -> dict[str, Any]:
        if self._read_ahead and self._cursor.position.offset:
            warn(
                "A DataLoader's workers take indices ahead of the training loop, so this state is a few batches too "
                "far on. For an exact one, use StreamingDataLoader(dataset), which takes any map-style dataset."
            )
        return super().state_dict()

    def batch_at(self, step: int) -> list[int]:
        """The indices of all ranks in a step, counted from 0 at the start of the run."""
        indices: list[int] = self._cursor.draws_at(step)[2].tolist()
        return indices

    def _batches(self, start: Position) -> Generator[tuple[Ticket, list[int]], None, None]:
        for ticket in prefetched_tickets(self._cursor.plan.catalog, self._cursor.schedule, start):
            yield ticket, ticket.draws[2].tolist()
