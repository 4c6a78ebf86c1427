"""What `loader.on(...)` returns, for any host."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.loading.resumable import StepTotals
from headrace.loading.session import Session


class HostedLoader(ABC):
    """It shares one position with its loader, so either can be saved."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    @property
    def ends_step(self) -> bool:
        return bool(self.loader.ends_step)

    @property
    def step_totals(self) -> StepTotals:
        totals: StepTotals = self.loader.step_totals
        return totals

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.loader!r}>"

    def __len__(self) -> int:
        return len(self._session())

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def state_dict(self) -> dict[str, Any]:
        """The position after the last whole step that the loop was given."""
        state: dict[str, Any] = self.loader.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)

    def skip(self, steps: int) -> None:
        self._session().skip(steps)

    def batch_at(self, step: int, part: int | None = None) -> Any:
        self._session()
        return self.loader.batch_at(step, part)

    @abstractmethod
    def _session(self) -> Session:
        """The session, told of this host."""
