"""What the scheduler needs from a set of workers, and the simplest such set."""

import os
import pickle
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import cloudpickle

from headrace.errors import HeadraceError
from headrace.prepare.running.tasks import Assignment, Outcome, Task, TaskWorker, WorkerPlace


@dataclass(frozen=True)
class Death:
    how: str
    number: int | None
    """The input that the worker had in hand, if that is known."""


class Pool(ABC):
    """Workers, known by their slots. Each has one task at a time."""

    size: int
    expects_losses = False
    """Whether workers die for reasons that have nothing to do with their inputs."""

    @abstractmethod
    def submit(self, slot: int, task: Task) -> None: ...

    @abstractmethod
    def wait(self, seconds: float) -> list[tuple[int, Outcome | Death]]:
        """The tasks that have ended, as soon as there is one or the time is up."""

    def idle(self, busy: set[int]) -> list[int]:
        return [slot for slot in range(self.size) if slot not in busy]

    def current(self, slot: int) -> int | None:
        """The number of the input that a busy worker has in hand, if that is known."""
        return None

    @abstractmethod
    def close(self) -> None: ...


class ThisProcess(Pool):
    size = 1

    def __init__(self, assignment: Assignment, place: WorkerPlace) -> None:
        self._worker = TaskWorker(assignment, place, [0])
        self._task: Task | None = None
        self._environment = {name: os.environ.get(name) for name in place.environment}
        os.environ.update(place.environment)

    def submit(self, slot: int, task: Task) -> None:
        self._task = task

    def wait(self, seconds: float) -> list[tuple[int, Outcome | Death]]:
        task, self._task = self._task, None
        return [] if task is None else [(0, self._worker.run(task))]

    def close(self) -> None:
        self._worker.close()
        for name, value in self._environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def pickled(value: Any, what: str, *, by_name: bool = False) -> bytes:
    """With `by_name`, classes are sent by name where that works, so that a forked worker finds its own."""
    try:
        if by_name:
            try:
                return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            except (AttributeError, pickle.PicklingError):
                pass
        data: bytes = cloudpickle.dumps(value)
    except Exception as error:
        raise HeadraceError(
            f"{what} can't be sent to the workers ({error}). Make open files, locks and connections inside fn, "
            "or pass num_workers=0."
        ) from error
    return data
