"""What a dataset shares with its copies in a plain `DataLoader`'s workers: the epoch, and the topology."""

import multiprocessing
import os
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import get_worker_info

from headrace.errors import HeadraceError
from headrace.system.runtime import runtime
from headrace.topology.detection import Topology, detect_quietly

_EPOCH, _CHOSEN_BY, _PASS_SEED, _PASS_EPOCH, _OUT_OF_ORDER = range(5)
NOBODY, TRAINER, USER = range(3)


class SharedWithWorkers:
    """A few numbers in shared memory, because persistent workers keep their copy of the dataset."""

    def __init__(
        self, numbers: Any = (0, NOBODY, 0, 0, 0), parent_topology: Topology | HeadraceError | None = None
    ) -> None:
        self._numbers = multiprocessing.RawArray("q", numbers) if isinstance(numbers, tuple) else numbers
        self._owner = os.getpid() if isinstance(numbers, tuple) else None
        # The process that unpickles this may be a rank and not a worker. Its own workers must then not use it.
        self._parent_topology = {os.getpid(): parent_topology}
        self._worker_epoch: dict[int, int] = {}
        _ALL_SHARED.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return type(self), (tuple(self._numbers),)
        self.claim()
        # A spawned worker has no process group to ask.
        try:
            return type(self), (self._numbers, detect_quietly())
        except HeadraceError as error:
            return type(self), (self._numbers, error)

    def set_epoch(self, epoch: int, chosen_by: int) -> None:
        self.claim()
        if chosen_by >= self._numbers[_CHOSEN_BY]:
            self._numbers[_EPOCH], self._numbers[_CHOSEN_BY] = epoch, chosen_by

    @property
    def is_epoch_chosen(self) -> bool:
        return bool(self._numbers[_CHOSEN_BY] != NOBODY)

    def begin_pass(self, *, shuffled: bool) -> int:
        """The epoch to give. Unless someone has chosen it, each shuffled pass of a loader's workers is a new one."""
        numbers, worker = self._numbers, get_worker_info()
        epoch = int(numbers[_EPOCH])  # Read first, since another worker may be at the lines below.
        if not shuffled or numbers[_CHOSEN_BY] or worker is None:
            return epoch
        seed = (worker.seed - worker.id) % (1 << 62) + 1  # torch draws one for all the workers that it starts together.
        if os.getpid() in self._worker_epoch:
            epoch = self._worker_epoch[os.getpid()] + 1
        elif numbers[_PASS_SEED] == seed:
            epoch = int(numbers[_PASS_EPOCH])
        else:
            numbers[_PASS_EPOCH], numbers[_PASS_SEED] = epoch, seed
        self._worker_epoch[os.getpid()], numbers[_EPOCH] = epoch, max(numbers[_EPOCH], epoch + 1)
        return epoch

    def resume_pass(self, epoch: int, *, is_finished: bool) -> None:
        """The pass that has just begun is that epoch after all, so the next ones follow it."""
        if get_worker_info() is None:
            self.set_epoch(epoch + is_finished, NOBODY)
        elif not self._numbers[_CHOSEN_BY]:
            self._worker_epoch[os.getpid()], self._numbers[_EPOCH] = epoch, epoch + 1

    def finish_pass(self, epoch: int) -> None:
        """Without workers, only a finished pass counts. So a look at one sample on one rank moves nothing."""
        if get_worker_info() is None:
            self.set_epoch(epoch + 1, NOBODY)

    def claim(self) -> None:
        """Ranks that came from one parent each count their own epochs, and share them with their own workers."""
        if self._owner != os.getpid() and not get_worker_info():
            self._numbers, self._owner = multiprocessing.RawArray("q", tuple(self._numbers)), os.getpid()

    def topology(self) -> Topology:
        if not get_worker_info():
            return Topology.detect()
        found = self._parent_topology.get(os.getpid())
        if isinstance(found, HeadraceError):
            raise found
        return found or detect_quietly()

    @property
    def epoch(self) -> int:
        return int(self._numbers[_EPOCH])

    @property
    def given_out_of_order(self) -> int:
        """The most samples that a pass has given in another order than the stored one, unless it was for training."""
        return int(self._numbers[_OUT_OF_ORDER])

    def note_out_of_order(self, samples: int) -> None:
        if not self._numbers[_CHOSEN_BY]:
            self._numbers[_OUT_OF_ORDER] = max(samples, self.given_out_of_order)


def _claim_all() -> None:
    for shared in list(_ALL_SHARED):
        shared.claim()


_ALL_SHARED: "weakref.WeakSet[SharedWithWorkers]" = weakref.WeakSet()
runtime.before_fork(_claim_all)
