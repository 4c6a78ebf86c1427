"""Best-fit packing of documents into blocks, from their lengths alone.

Documents are packed in *groups* of about 256 blocks, so that a block's pieces lie near each other in storage. Many
groups are packed side by side, one piece of each at a time, which takes one loop in Python for all of them.
"""

from itertools import pairwise

import numpy as np

from headrace.order import Ints

_BLOCKS_IN_A_GROUP = 256
_MOST_PIECES_IN_A_BLOCK = 128
"""For the size of a group only."""
_PIECES_SIDE_BY_SIDE = 1 << 20


def packing_plan(lengths: Ints, block_size: int, too_long: str) -> Ints:
    """The plan as one array, which `parts_of` takes apart."""
    counts = {"split": -(-lengths // block_size), "truncate": lengths > 0}.get(too_long)
    counts = ((lengths > 0) & (lengths <= block_size) if counts is None else counts).astype(np.int64)
    ends = lengths.cumsum()
    starts = (ends - lengths - (counts.cumsum() - counts) * block_size).repeat(counts)
    starts += np.arange(0, len(starts) * block_size, block_size)
    sizes = np.minimum(ends.repeat(counts) - starts, block_size)
    del counts, ends
    costs = np.maximum(sizes, block_size // _MOST_PIECES_IN_A_BLOCK).cumsum()
    marks = np.arange(0, costs[-1] if len(costs) else 0, _BLOCKS_IN_A_GROUP * block_size)
    groups = np.append(costs.searchsorted(marks, "right"), len(sizes))
    del costs
    firsts = [groups[:0]]
    batches = np.unique(np.append(groups.searchsorted(np.arange(0, len(sizes), _PIECES_SIDE_BY_SIDE)), len(marks)))
    for low, high in pairwise(batches.tolist()):
        own = slice(groups[low], groups[high])
        leaders = _leaders(sizes[own], groups[low : high + 1] - own.start, block_size)
        order = leaders.argsort(kind="stable")
        starts[own] = starts[own][order]
        firsts.append(own.start + np.flatnonzero(np.diff(leaders[order], prepend=-1)))
    block_edges = np.append(np.concatenate(firsts), len(starts))
    return np.concatenate([[len(groups), len(block_edges)], block_edges.searchsorted(groups), block_edges, starts])


def parts_of(plan: Ints) -> tuple[Ints, Ints, Ints]:
    """Each group's first block and each block's first piece, both with the end, and each piece's first token.

    Tokens are counted over all documents, end to end. A piece ends with its document, or after a block's length.
    """
    groups, blocks, starts = np.split(plan[2:], plan[:2].cumsum())
    return groups, blocks, starts


def _leaders(sizes: Ints, groups: Ints, block_size: int) -> Ints:
    """For each piece, the first piece of its block. Longest first, each goes to the fullest block that has room."""
    counts = np.diff(groups)
    owners = np.arange(len(counts)).repeat(counts)
    by_size = (owners * (block_size + 1) - sizes).argsort(kind="stable")
    turns = np.arange(len(sizes)) - groups[owners]
    # Unsigned, so that a block without room seems to have the most.
    kind = np.min_scalar_type(2 * block_size)
    waiting = np.zeros((counts.max(), len(counts)), kind)
    waiting[turns, owners] = sizes[by_size]
    rooms = np.full((len(counts), 2 * _BLOCKS_IN_A_GROUP + 4), block_size, kind)
    chosen, everyone, open_blocks = np.empty(waiting.shape, np.int16), np.arange(len(counts)), 1
    for turn, pieces in enumerate(waiting):
        chosen[turn] = best = (rooms[:, :open_blocks] - pieces[:, None]).argmin(axis=1)
        rooms[everyone, best] -= pieces
        open_blocks = max(open_blocks, int(best.max()) + 2)
    blocks = np.empty(len(sizes), np.int64)
    blocks[by_size] = owners * rooms.shape[1] + chosen[turns, owners]
    _, firsts, numbers = np.unique(blocks, return_index=True, return_inverse=True)
    return firsts[numbers]
