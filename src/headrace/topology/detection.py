"""`Topology`, and how it is found."""

import logging
import threading
from dataclasses import astuple, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from headrace.arguments import whole_number
from headrace.compat.accelerate import is_accelerator
from headrace.errors import HeadraceError, log
from headrace.order.dealing import Ranks
from headrace.topology import xla
from headrace.topology.accelerate import from_accelerator
from headrace.topology.groups import from_mesh, from_process_group
from headrace.topology.launchers import from_launcher
from headrace.topology.strategies import from_strategy

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer

_NOTHING = "the absence of any launcher"


class _Announced(threading.local):
    """What a running Trainer has said. Two XLA replicas may be threads of one process."""

    found: tuple[str, Ranks] | None = None


_announced = _Announced()


@dataclass(frozen=True)
class Topology(Ranks):
    """A process's place among the ranks that take different data. The defaults describe a single process.

    Args:
        rank: The data-parallel rank. Ranks of one tensor- or pipeline-parallel replica share it.
        world_size: The number of data-parallel ranks.
        ranks_per_node: How many consecutive ranks share a node's cache. It affects downloads, and never a step.

    Example:
        >>> loader = StreamingDataLoader(range(8), 2, topology=Topology(rank=1, world_size=2))
        >>> [batch.tolist() for batch in loader]
        [[2, 3], [6, 7]]
    """

    __module__ = "headrace"  # Checkpoints may pickle it, so its stored name must outlive this file.

    def __post_init__(self) -> None:
        for name, least in (("rank", 0), ("world_size", 1), ("ranks_per_node", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=least))
        if self.rank >= self.world_size:
            raise HeadraceError(f"rank is {self.rank}, but with world_size={self.world_size} it must be below that.")

    @staticmethod
    def detect(source: Any = None) -> "Topology":
        """Ask a Trainer, a Fabric, an `Accelerator` or a `DeviceMesh`.

        Without one, ask a running Trainer or XLA runtime, then `torch.distributed`, then the launcher's variables.

        Example:
            >>> Topology.detect()
            Topology(rank=0, world_size=1, ranks_per_node=1)
        """
        return _logged(*_find(source))


def detect_quietly() -> Topology:
    """For worker processes, each of which would log the same line."""
    return Topology(*astuple(_find(None)[1]))


def announce(trainer: "Trainer | None") -> None:
    """Use this Trainer's ranks for all that it does not read from itself, until it is done and announces None."""
    _announced.found = None if trainer is None else from_strategy(trainer)


def _find(source: Any) -> tuple[str, Ranks]:
    if source is None:
        return _announced.found or xla.from_runtime() or from_process_group() or from_launcher() or (_NOTHING, Ranks())
    if hasattr(source, "strategy"):
        return from_strategy(source)
    if is_accelerator(source):
        return from_accelerator(source)
    if hasattr(source, "get_coordinate"):
        return from_mesh(source)
    raise HeadraceError(
        f"Topology.detect takes a Trainer, a Fabric, an Accelerator or a DeviceMesh, but got a {type(source).__name__}."
    )


@cache
def _logged(origin: str, ranks: Ranks) -> Topology:
    level = logging.DEBUG if ranks.rank or origin == _NOTHING else logging.INFO
    log.log(level, "Data-parallel rank %d of %d, from %s.", ranks.rank, ranks.world_size, origin)
    return Topology(*astuple(ranks))
