"""Says what a shuffle costs on many nodes, and which `Shuffle` removes that cost."""

import math
from functools import lru_cache

import numpy as np

from headrace.datasets.sources import Catalog, Source, StoredSource
from headrace.errors import log, warn
from headrace.order.dealing import Ranks, deal
from headrace.order.mixing import MIX_LANES
from headrace.order.schedule import Schedule
from headrace.order.shuffle import MAX_LANES, ResolvedShuffle

_MOST_DOWNLOADS = 1.5
_STEPS_TO_JUDGE_BY, _POSITIONS_TO_JUDGE_BY = 64, 1 << 16


def report_shuffle_costs(catalog: Catalog, schedule: Schedule) -> None:
    """Each message names the first source that it holds for."""
    if schedule.topology.nodes == 1:
        return
    shufflings = (track.stretches[-1].shuffling for track in schedule.stream.tracks)
    pairs = zip(catalog.sources, shufflings, strict=False)
    in_runs = [(source, shuffling) for source, shuffling in pairs if shuffling and shuffling.run > 1]
    dealt_lanes = MIX_LANES if catalog.kind == "weighted" else MAX_LANES
    if message := next(filter(None, (_downloads(*pair, schedule, dealt_lanes) for pair in in_runs)), None):
        warn(message)
    if message := next(filter(None, (_variety(*pair, schedule) for pair in in_runs)), None):
        log.info(message)


def _downloads(source: Source, shuffling: ResolvedShuffle, schedule: Schedule, dealt_lanes: int) -> str | None:
    if not isinstance(source, StoredSource) or not source.reader.wants_hints:
        return None
    nodes, size = schedule.topology.nodes, schedule.global_batch
    lanes = min(shuffling.lanes, dealt_lanes)
    if (times := _nodes_in_a_lane(nodes, size, lanes)) <= _MOST_DOWNLOADS:
        return None
    cost = f"{source.label} is dealt in {lanes} lanes, so {nodes:,} nodes will download it up to {times:.1f} times."
    while _nodes_in_a_lane(nodes, size, lanes) > _MOST_DOWNLOADS:
        if (lanes := 2 * lanes) > dealt_lanes:
            limited = "A mixture with weights" if dealt_lanes == MIX_LANES else "A shuffle"
            return f"{cost} {limited} is dealt in at most {dealt_lanes:,} lanes, so no Shuffle removes all of that."
    return f"{cost} To download it about once, pass shuffle={_shuffle_with(lanes, source, shuffling)}."


def _variety(source: Source, shuffling: ResolvedShuffle, schedule: Schedule) -> str | None:
    nodes, batch_size, in_a_lane = schedule.topology.nodes, schedule.batch_size, shuffling.window * shuffling.pieces
    places = max(shuffling.lanes // nodes, 1) * in_a_lane
    if places >= batch_size:
        return None
    if shuffling.by_units:
        in_a_lane = 1
    lanes = min(1 << (nodes * math.ceil(batch_size / in_a_lane) - 1).bit_length(), MAX_LANES)
    return (
        f"On {nodes:,} nodes, a rank's batch of {batch_size:,} comes from about {places} places in {source.label}, and "
        f"a whole step from up to {shuffling.places:,}. That matters only to what looks at one rank's batch, such as "
        f"BatchNorm. To widen it, pass shuffle={_shuffle_with(lanes, source, shuffling)}, which needs a larger cache."
    )


def _shuffle_with(lanes: int, source: Source, shuffling: ResolvedShuffle) -> str:
    if not shuffling.by_units:
        return f"Shuffle(lanes={lanes})"
    unit_bytes = math.ceil(1.01 * (shuffling.run + 1) * source.sample_bytes)
    return f"Shuffle(lanes={lanes}, window=1, run_bytes={unit_bytes})"


@lru_cache(maxsize=64)
def _nodes_in_a_lane(nodes: int, step_size: int, lanes: int) -> float:
    """On average. It deals some steps to a few nodes, since uneven numbers make neighbours share lanes."""
    steps = max(1, min(_STEPS_TO_JUDGE_BY, _POSITIONS_TO_JUDGE_BY * nodes // step_size))
    chosen = {0, nodes // 3, nodes // 2, nodes * 5 // 7}
    dealt = (deal(0, steps, step_size, Ranks(node, nodes), shuffled=True) for node in chosen)
    return float(np.mean([len(np.unique(positions % lanes)) for positions in dealt])) * nodes / lanes
