"""Which of a step's positions each rank takes."""

from dataclasses import dataclass

import numpy as np

from headrace.order import Ints

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint16)


@dataclass(frozen=True)
class Ranks:
    """Which rank this is, of how many. Users know it as `Topology`, which can also detect it."""

    rank: int = 0
    world_size: int = 1
    ranks_per_node: int = 1
    """A step is dealt out by this number, so all ranks of one node must find the same. When in doubt it is 1."""


def deal(first: int, steps: int, step_size: int, topology: Ranks, *, shuffled: bool) -> Ints:
    """One rank's positions in `steps` whole steps from position `first`, in ascending order.

    Shuffled steps are dealt so that a node keeps to the same lanes, and so each run is downloaded by one node. The
    ranks of a node share its lanes, as they share its cache.
    """
    rank, world_size, per_node = topology.rank, topology.world_size, topology.ranks_per_node
    positions = np.arange(first, first + steps * step_size).reshape(steps, step_size)
    if not shuffled:
        return positions.reshape(steps, world_size, -1)[:, rank].ravel()
    if world_size % per_node:
        per_node = 1
    if world_size > per_node:
        # Sorted by reversed bits, neighbours share a lane whichever power of two the count of lanes is.
        reversed_bits = _REVERSED_BYTES[positions & 255] << 8 | _REVERSED_BYTES[positions >> 8 & 255]
        by_lane = positions[:, :1] + reversed_bits.argsort(axis=1, kind="stable")
        positions = by_lane.reshape(steps, world_size // per_node, -1)[:, rank // per_node]
    return np.sort(positions[:, rank % per_node :: per_node], axis=1).ravel()
