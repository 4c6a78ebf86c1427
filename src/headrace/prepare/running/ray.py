"""Workers that are actors on a Ray cluster. A lost one is replaced, and its task is done again."""

import os
import pickle
import time
from typing import Any

from headrace.errors import HeadraceError
from headrace.prepare.running.pool import Death, Pool, pickled
from headrace.prepare.running.tasks import Assignment, Outcome, Task, TaskWorker, WorkerPlace

try:
    import ray
    from ray.exceptions import RayError, RayTaskError
except ImportError:
    raise HeadraceError('executor="ray" needs Ray: pip install ray') from None

_START_TIMEOUT_SECONDS = 900
_MAX_FAILED_STARTS = 3
_SECONDS_BETWEEN_GROWTHS = 10


class _Actor:
    def start(self, assignment: bytes, place: WorkerPlace) -> str | None:
        """Returns what is wrong, if anything is."""
        os.environ.update(place.environment)
        loaded: Assignment = pickle.loads(assignment)
        journal = loaded.journal
        if not journal.destination.is_under_way(journal.job):
            return (
                f"A Ray worker can't see the job in {journal.store.url}. Write to a bucket, or to a file system that "
                "every node has at that path."
            )
        self._worker = TaskWorker(loaded, place, [0])
        return None

    def run(self, task: bytes) -> Outcome:
        return self._worker.run(pickle.loads(task))


class RayActors(Pool):
    expects_losses = True

    def __init__(self, assignment: Assignment, workers: int | None) -> None:
        payload = pickled(assignment, "fn")
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            _connect()
        resources = _resources()
        # With fewer GPUs than workers, the workers share them, as they do on one machine.
        gpus = int(resources.get("GPU", 0)) if assignment.work.wants_device else 0
        self._resource, self._may_grow = "GPU" if gpus else "CPU", workers is None
        self.size = workers or gpus or max(int(resources.get("CPU", 0)), 1)
        share = 1 / -(-self.size // gpus) if gpus else 0
        remote: Any = ray.remote(num_cpus=1, num_gpus=int(share * 1000) / 1000)
        self._class, self._assignment = remote(_Actor), ray.put(payload)
        self._actors: dict[int, Any] = {}
        self._starting: dict[Any, int] = {}
        self._running: dict[Any, int] = {}
        self._failed_starts = 0
        self._last_alive = self._last_grown = time.monotonic()
        for slot in range(self.size):
            self._start(slot)

    def idle(self, busy: set[int]) -> list[int]:
        # An actor that waits for a node gets no task, so the job ends on however many there are.
        return super().idle(busy | set(self._starting.values()))

    def submit(self, slot: int, task: Task) -> None:
        message = pickled(task, f"Input {task.start:,} or one soon after it")
        self._running[self._actors[slot].run.remote(message)] = slot

    def wait(self, seconds: float) -> list[tuple[int, Outcome | Death]]:
        calls = [*self._starting, *self._running]
        ray.wait(calls, timeout=seconds)
        ended: list[tuple[int, Outcome | Death]] = []
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else ():
            starts = call in self._starting
            slot = (self._starting if starts else self._running).pop(call)
            try:
                result = ray.get(call)
            except RayTaskError as error:
                raise HeadraceError(
                    f"A Ray worker failed. Check that every node has headrace and all that fn imports.\n\n{error}"
                ) from None
            except RayError as error:
                self._replace(slot, error, starts=starts)
                if not starts:
                    ended.append((slot, Death(f"Ray reports {type(error).__name__}", None)))
                continue
            self._failed_starts = 0
            if not starts:
                ended.append((slot, result))
            elif result is not None:
                raise HeadraceError(result)
        self._check_start_timeout()
        self._grow()
        return ended

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        if self._connected_here:
            ray.shutdown()

    def _start(self, slot: int) -> None:
        actor = self._actors[slot] = self._class.remote()
        # Ray shows an actor only the GPU that is its own.
        self._starting[actor.start.remote(self._assignment, WorkerPlace(slot, self.size, 0))] = slot

    def _grow(self) -> None:
        """Take the nodes that have joined. One more actor waits for room, which makes an autoscaler add a node."""
        if self._may_grow and time.monotonic() - self._last_grown > _SECONDS_BETWEEN_GROWTHS:
            self._last_grown, before = time.monotonic(), self.size
            self.size = max(before, int(_resources().get(self._resource, 0)) + 1)
            for slot in range(before, self.size):
                self._start(slot)

    def _replace(self, slot: int, error: Exception, *, starts: bool) -> None:
        self._failed_starts += starts
        if self._failed_starts > _MAX_FAILED_STARTS * self.size:
            raise HeadraceError(
                f"Ray's workers keep dying as they start. Check that every node has headrace.\n\n{error}"
            )
        ray.kill(self._actors[slot])
        self._start(slot)

    def _check_start_timeout(self) -> None:
        if len(self._starting) < self.size:
            self._last_alive = time.monotonic()
        elif time.monotonic() - self._last_alive > _START_TIMEOUT_SECONDS:
            raise HeadraceError(
                f"The Ray cluster has had no room for a worker for {_START_TIMEOUT_SECONDS} s. Each needs a free CPU. "
                "Check `ray status`, and run the same call again."
            )


def _connect() -> None:
    try:
        ray.init(address=os.environ.get("RAY_ADDRESS", "auto"))
    except ConnectionError as error:
        raise HeadraceError(
            'executor="ray" found no cluster. Set RAY_ADDRESS, or call ray.init() first. '
            "On one machine, leave executor out."
        ) from error


def _resources() -> dict[str, float]:
    cluster_resources: Any = ray.cluster_resources
    return dict(cluster_resources())
