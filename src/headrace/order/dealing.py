"""Which of a step's positions each rank takes."""

from dataclasses import dataclass

import numpy as np

from headrace.order import Ints
from headrace.order.integers import divide

_LANE_BITS = 16
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)])


@dataclass(frozen=True)
class Ranks:
    """Which rank this is, of how many. Users know it as `Topology`, which can also detect it."""

    rank: int = 0
    world_size: int = 1
    ranks_per_node: int = 1
    """A step is dealt out by this number, so all ranks of one node must find the same. When in doubt it is 1."""

    @property
    def nodes(self) -> int:
        """As steps are dealt: where nodes differ in size, each rank counts as one."""
        return self.world_size if self.world_size % self.ranks_per_node else self.world_size // self.ranks_per_node


def deal(first: int, steps: int, step_size: int, topology: Ranks, *, shuffled: bool) -> Ints:
    """One rank's positions in `steps` whole steps from position `first`, in ascending order.

    Shuffled steps are dealt so that a node keeps to the same lanes, and so each run is downloaded by one node. The
    ranks of a node share its lanes, as they share its cache.
    """
    rank, world_size, per_node = topology.rank, topology.world_size, topology.world_size // topology.nodes
    starts, share = first + step_size * np.arange(steps)[:, None], step_size // world_size
    if not shuffled:
        return (starts + rank * share + np.arange(share)).ravel()
    places = rank // per_node * per_node * share + rank % per_node + per_node * np.arange(share)
    if world_size == per_node:
        return (starts + places).ravel()
    return np.sort(_by_lane(starts, step_size, places), axis=1).ravel()


def in_order_of_lanes(positions: Ints) -> Ints:
    """The places of any positions, sorted as `deal` sorts a step."""
    reversed_bits: Ints = _REVERSED_BYTES[positions & 255] << 8 | _REVERSED_BYTES[positions >> 8 & 255]
    return reversed_bits.astype(np.uint16).argsort(kind="stable")


def _by_lane(starts: Ints, size: int, places: Ints) -> Ints:
    """What is at these places once `size` positions from each start are sorted by their low bits, reversed.

    Neighbours then share a lane, whichever power of two the count of lanes is. It goes a bit at a time and sorts
    nothing, so that its cost does not grow with the ranks.
    """
    even_bits = min((size & -size).bit_length() - 1, _LANE_BITS)  # These halve a step exactly.
    groups, places = divide(places, size >> even_bits)
    low_bits = (_REVERSED_BYTES[groups & 255] << 8 | _REVERSED_BYTES[groups >> 8]) >> (_LANE_BITS - even_bits)
    found = starts + ((low_bits - starts) & ((1 << even_bits) - 1))
    # Each place now chooses among `counts` positions, which begin at `found` and are 2**bit apart.
    counts: int | Ints = size >> even_bits
    for bit in range(even_bits, min((size - 1).bit_length(), _LANE_BITS)):
        first_is_one = found >> bit & 1
        zeros = (counts + 1 - first_is_one) >> 1
        is_one = places >= zeros
        found += (is_one ^ first_is_one) << bit
        places, counts = places - zeros * is_one, np.where(is_one, counts - zeros, zeros)
    found += places << _LANE_BITS
    return np.asarray(found)
