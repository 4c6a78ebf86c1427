"""What the Trainer reads in place of a loader. It is no `DataLoader`, so Lightning does not rebuild it."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from headrace.lightning.steering import Steering
from headrace.loading.making.pipeline import Batches
from headrace.loading.resumable import HostedReader, Resumable
from headrace.loading.session import Session
from headrace.order.schedule import Ticket

Transfer = Callable[[Batches], Batches]


class Feed:
    """Has the loader's attributes, and reads its batches from a session."""

    def __init__(self, loader: Any, owner: Resumable, session: Session, transfer: Transfer | None) -> None:
        self.loader, self.owner, self.session, self._transfer = loader, owner, session, transfer
        self._reader, self._length = HostedReader(loader, owner), len(session)

    def __getattr__(self, name: str) -> Any:
        # Lightning restores a loader on some resumes and not on others, so it must not see that this can be done.
        if name.startswith("_") or name == "load_state_dict" or "loader" not in vars(self):
            raise AttributeError(name)
        return getattr(self.loader, name)

    @property
    def worker_init_fn(self) -> Any:
        return self.loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        """Lightning sets this under `seed_everything(workers=True)`."""
        self.loader.worker_init_fn = function

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.loader!r}>"

    def __len__(self) -> int:
        return self._length

    def close(self) -> None:
        self._reader.close()
        self.session.close()

    def _read(self, source: Batches) -> Batches:
        batches = self._reader.batches(self.session, source)
        return self._transfer(batches) if self._transfer else batches


class TrainingFeed(Feed):
    """Keeps the ticket of each batch that the Trainer has taken, until its step is committed."""

    def __init__(
        self,
        loader: Any,
        owner: Resumable,
        transfer: Transfer | None,
        before_batch: Callable[[], None],
        steering: Steering | None,
    ) -> None:
        super().__init__(loader, owner, owner.session, transfer)
        self._before_batch, self.steering = before_batch, steering
        self.taken: deque[Ticket] = deque()
        self.trained: Ticket | None = None
        """The last batch of the step under way that has been trained on."""
        self.is_spent = False
        """Whether it gave its whole epoch before a resume, while a longer loader goes on."""

    def __iter__(self) -> Iterator[Any]:
        # A generator, since Lightning makes its iterator before the position is restored.
        self._before_batch()
        if self.is_spent:
            return
        # Lightning starts a short loader again while a longer one lasts, perhaps in the middle of a step.
        if self._last is None or not self._last.ends_epoch:
            self.trained = None
            self.taken.clear()
        for ticket, batch in self.session.rest_of_epoch(self._go_on):
            self.taken.append(ticket)
            self.session.current = ticket
            if self.steering:
                self.steering.before_batch(ticket)
            yield batch
            self._before_batch()

    @property
    def _last(self) -> Ticket | None:
        return self.taken[-1] if self.taken else self.trained

    def _go_on(self) -> Batches:
        return self._read(self.session.batches(self.owner.make_batches, after=self._last))
