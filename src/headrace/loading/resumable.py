"""What the loader and the sampler share, and how a host reads from either."""

import copy
from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from headrace import standby
from headrace.compat import accelerate
from headrace.compat.torch import copy_of_loader
from headrace.datasets.describing import describe_source
from headrace.datasets.storing import STORED, StoredByArguments
from headrace.errors import HeadraceError
from headrace.loading.exactness import StateGuard
from headrace.loading.making.pipeline import Batches
from headrace.loading.session import Session
from headrace.order.integers import hash_key
from headrace.order.schedule import Position, Ticket


class StepTotals(NamedTuple):
    samples: int
    length: float | None
    """The sum of the buckets' key, such as tokens or seconds. None without such a key."""


class NoBatchYetError(HeadraceError, AttributeError):
    """Tools that list an object's attributes pass over it."""


class Resumable(StoredByArguments):
    """Has a session, and can make its batches."""

    gives_indices: ClassVar[bool] = False
    hosted_batches: Iterator[Any] | None = None
    """On a host's own copy: what iterating gives."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_cursor" in state and type(self) is not _FromFirstRelease:
            self.__class__ = _FromFirstRelease

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if STORED in vars(self) and not name.startswith("_"):
                self._headrace_open_stored()
            return object.__getattribute__(self, name)

    def start_session(self, session: Session) -> None:
        self.session, self.guard = session, StateGuard(session)
        standby.wake()

    def make_batches(self, session: Session, start: Position) -> Batches:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        if accelerate.is_wrapping():
            raise HeadraceError(
                f"Accelerate would shard this {type(self).__name__}'s batches again, and read ahead of its position. "
                f"{accelerate.USE_ON}"
            )
        return _Pass(self) if self.hosted_batches is None else self.hosted_batches

    def __len__(self) -> int:
        """The batches that every rank takes in a whole epoch, wherever the position is."""
        return len(self.session)

    def __repr__(self) -> str:
        if (session := vars(self).get("session")) is None:  # One from a checkpoint has none until it is used.
            return f"<{type(self).__name__}: not opened>"
        plan, position = session.plan, session.position
        sizes = [f"{name}={size}" for name, size in session.batching.arguments.items() if size]
        settings = ", ".join([*sizes, f"shuffle={plan.preferences.shuffle or False}", f"seed={plan.seed}"])
        dataset = vars(self).get("dataset", vars(self).get("_headrace_data"))
        data = repr(dataset) if isinstance(dataset, StoredByArguments) else describe_source(plan.catalog.sources[0])
        kind = next(each.__name__ for each in type(self).__mro__ if not each.__name__.startswith("_"))
        return f"<{kind} at step {position.step:,} in epoch {position.epoch:,}, {settings}: {data}>"

    @property
    def ends_step(self) -> bool:
        """Whether the latest batch is the last of its step, so that the optimizer should step after it.

        Example:
            >>> loader = StreamingDataLoader(range(8), global_batch_size=4, batch_size=2)
            >>> [loader.ends_step for batch in loader]
            [False, True, False, True]
        """
        return self._latest_ticket("ends_step").after is not None

    @property
    def step_totals(self) -> StepTotals:
        """The size of the latest batch's whole step, over all ranks, to weigh the loss with.

        Example:
            >>> loader = StreamingDataLoader(range(6), global_batch_size=4, batch_size=2)
            >>> [loader.step_totals.samples for batch in loader]
            [4, 4, 2]
        """
        shape = self._latest_ticket("step_totals").shape
        return StepTotals(shape.samples, shape.length)

    def _latest_ticket(self, name: str) -> Ticket:
        if self.session.current is None:
            raise NoBatchYetError(f"{name} describes the latest batch, and there has been none. Read it in the loop.")
        return self.session.current

    def state_dict(self) -> dict[str, Any]:
        """The position after the last whole step. It is the same on every rank, and loads on any topology.

        Example:
            >>> loader = StreamingDataLoader(range(100), 4)
            >>> batch = next(iter(loader))
            >>> loader.state_dict()["step"]
            1
        """
        return self.guard.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`, or from a Trainer's whole checkpoint.

        Example:
            >>> first, second = StreamingDataLoader(range(100), 4), StreamingDataLoader(range(100), 4)
            >>> batch = next(iter(first))
            >>> second.load_state_dict(first.state_dict())
            >>> next(iter(second)).tolist()
            [4, 5, 6, 7]
        """
        self.guard.load_state_dict(state)

    def skip(self, steps: int) -> None:
        """Jump over the samples of the next `steps` steps, without reading them.

        Example:
            >>> loader = StreamingDataLoader(range(100), 4)
            >>> loader.skip(3)
            >>> next(iter(loader)).tolist()
            [12, 13, 14, 15]
        """
        self.session.skip(steps)

    def _headrace_with_position(
        self, arguments: dict[str, Any], ours: Container[str]
    ) -> tuple[dict[str, Any], Mapping[str, Any]]:
        """What to store. Attributes that are not `ours` are a subclass's, but for the notes that Lightning leaves."""
        state = self.session.state
        stored = {"arguments": arguments, "state": None if state.position == Position() else state.to_dict()}
        names = [name for name in vars(self) if name not in ours and not name.startswith(("_headrace", "__pl_"))]
        return stored, {name: vars(self)[name] for name in names}

    def _headrace_restore(self, stored: Mapping[str, Any]) -> None:
        kind: type[Any] = next(each for each in type(self).__mro__ if each.__module__ == "headrace")
        kind.__init__(self, **stored["arguments"])
        if stored["state"]:
            self.session.load_state_dict(stored["state"])


class _FromFirstRelease(Resumable):
    """What a loader becomes if release 0.1 has pickled it, as a model's hyperparameter."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("session", "guard"):
            raise AttributeError(name)
        raise HeadraceError(
            "This loader was pickled by headrace 0.1. Make a new one, and pass it to load_from_checkpoint() by name."
        )


class _Pass(Iterator[Any]):
    """As torch's iterator, it has a length, and goes on after a batch that has failed."""

    def __init__(self, owner: Resumable) -> None:
        self._owner, self._failed = owner, False
        self._batches = self._start()

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> Any:
        if self._failed:
            epoch = self._owner.session.position.epoch
            self._owner.session.skip(1)
            self._failed = False
            self._batches = self._start() if self._owner.session.position.epoch == epoch else iter(())
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except Exception:
            self._failed = True
            raise

    def _start(self) -> Iterator[Any]:
        return self._owner.guard.watched_pass(self._owner.make_batches, gives_indices=self._owner.gives_indices)


def resumable_in(loader: Any) -> Resumable | None:
    """A `StreamingDataLoader` itself, or the `StreamingSampler` of a `DataLoader`."""
    holders = (loader, getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None))
    return next((each for each in holders if isinstance(each, Resumable)), None)


class HostedReader:
    """Passes a session's batches through a `DataLoader` over our sampler, or through a subclass's `__iter__`."""

    def __init__(self, loader: Any, owner: Resumable) -> None:
        self._loader, self._owner = loader, owner
        self._copies: tuple[Any, Resumable] | None = None

    def batches(self, session: Session, source: Batches) -> Batches:
        if type(self._loader).__iter__ is Resumable.__iter__:
            yield from source
            return
        tickets: deque[Ticket] = deque()

        def without_tickets() -> Iterator[Any]:
            for ticket, batch in source:
                tickets.append(ticket)
                yield batch

        loader, owner = self._copies = self._copies or self._copy()
        owner.hosted_batches = without_tickets()
        if owner.gives_indices and self._loader.generator is None:
            # torch would draw its workers' seeds from the model's generator, at another time in a resumed run.
            seed = hash_key(session.plan.seed, session.position.step, session.schedule.topology.rank)
            loader.generator = torch.Generator().manual_seed(seed)
        try:
            for batch in loader:
                if not tickets:
                    raise HeadraceError(
                        f"{type(loader).__name__} has given more batches than it took from headrace, so the position "
                        "can't be kept. Have it give exactly one batch for each."
                    )
                yield tickets.popleft(), batch
        finally:
            source.close()

    def close(self) -> None:
        """Stop torch's persistent workers."""
        self._copies = None

    def _copy(self) -> tuple[Any, Resumable]:
        owner = copy.copy(self._owner)
        return (owner if self._owner is self._loader else copy_of_loader(self._loader, self._owner, owner)), owner
