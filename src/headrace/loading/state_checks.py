"""Refuses a state that no run could have saved, before it can hang one or send it astray."""

import math
from itertools import accumulate, pairwise
from typing import Any, get_args

import numpy as np

from headrace.datasets.saved import SavedSource
from headrace.datasets.sources import Catalog, Kind
from headrace.errors import HeadraceError, brief
from headrace.loading.state import MAX_COUNT, State
from headrace.order.schedule import Position
from headrace.order.shuffle import MAX_LANES
from headrace.order.streams import Stretch
from headrace.order.views import LONGEST_BLOCK
from headrace.order.weighted import CURVES

_FLAGS = ("drop_last", "rewinds", "by_units", "stand_ins")


def checked_state(saved: Any) -> State:
    """The state in what `state_dict()` returned, or in a Trainer's whole checkpoint."""
    state = State.from_dict(saved)
    position, (anchor, pace), mix = state.position, state.anchor, state.mix
    _require("seed", state.seed, type(state.seed) is int and state.seed >= 0)
    _require("kind", mix.kind, mix.kind in get_args(Kind))
    _in_range(0, MAX_COUNT, **_counters(position), merged=state.merged, stand_ins=state.stand_ins, stage=mix.stage)
    numbers = _counters(anchor) | {key: each for key, each in pace._asdict().items() if key not in ("ramp", "sizes")}
    _in_range(0, MAX_COUNT, **{f"anchor's {key}": value for key, value in numbers.items()})
    _in_range(1, MAX_COUNT, epoch_size=mix.epoch_size, **{"count of sources": len(mix.sources)})
    for source in mix.sources:
        _check_source(source)
    try:
        _check_shapes(state)
        _check_staging(state)
    except (TypeError, ValueError, LookupError) as error:
        _require("schedule", error, is_valid=False)
    _require("anchor", anchor, anchor.step <= position.step and anchor.epoch <= position.epoch)
    fits = not pace.drop_last or bool(pace.sizes) or (pace.drop_unit or pace.global_batch) <= mix.epoch_size
    _require("anchor", pace, not pace.global_batch or (pace.steps_per_epoch > 0 and fits))
    if mix.kind == "concatenated":
        _require(
            "offset", position.offset, position.offset < _epoch_size(state, position.epoch) + bool(position.filling)
        )
        for epoch in (anchor.epoch, position.epoch + 1):
            _epoch_size(state, epoch)
    else:
        _in_range(1, 1 << 46, **{"sum of weights": sum(source.track.weight for source in mix.sources)})
        for stretch in (each for source in mix.sources if source.track.weight for each in source.track.stretches):
            _in_range(1, stretch.size, run=stretch.shuffling.run if stretch.shuffling else 1)
    return state


def check_fit(state: State, catalog: Catalog) -> None:
    """The state must name no sample or unit that the data lacks."""
    for entry, source in zip(state.mix.sources, catalog.sources, strict=False):
        for stretch in entry.track.stretches:
            _require(f"size of {entry.label}", stretch.size, stretch.size <= source.count)
            has_own_units = state.mix.kind == "concatenated" or entry.track.is_recut_in(stretch.first_pass)
            if stretch.shuffling and stretch.shuffling.by_units and not has_own_units:
                _require(f"shuffle of {entry.label}", stretch.shuffling, source.unit_edges is not None)


def _counters(position: Position) -> dict[str, Any]:
    return {key: value for key, value in position._asdict().items() if key != "filling"}


def _check_shapes(state: State) -> None:
    pace, buckets = state.anchor.pace, state.mix.buckets
    for key, samples, tokens in state.seen or ():
        _in_range(0, (1 << 64) - 1, key=key)
        _in_range(0, 1 << 62, seen=samples, tokens=tokens)
    steps = [step for step, _ in pace.ramp]
    _require("ramp", pace.ramp, steps == sorted({0, *steps}) or not steps)
    for size in (*pace.sizes, *(size for _, size in pace.ramp)):
        _in_range(1, pace.global_batch, size=size)
    count = len(buckets.labels) if buckets else 0
    _require("sizes", pace.sizes, len(pace.sizes) in (0, count))
    if buckets:
        bounds = [0, *(buckets.bounds or ())]
        is_valid = all(low < high for low, high in pairwise(bounds)) and len(bounds) in (1, count + 1)
        _require(
            "buckets", buckets, is_valid and all(isinstance(each, str) for each in (buckets.by or "", *buckets.labels))
        )
        for key, rows, _ in buckets.columns:
            _in_range(0, (1 << 64) - 1, key=key, rows=rows)
    for position in (state.position, state.anchor.position):
        if position.filling:
            _in_range(0, MAX_COUNT, steps=position.filling.steps)
            counts, backs = np.frombuffer(position.filling.waiting, np.int64).reshape(count, 2).T
            reach = position.offset if state.mix.kind == "concatenated" else position.drawn
            _require("filling", counts.tolist(), bool(((counts >= 0) & (counts <= backs) & (backs <= reach)).all()))


def _check_staging(state: State) -> None:
    if (staging := state.mix.staging) is None:
        return
    count, steps = len(state.mix.sources), [step for step, _ in staging.plan.keys]
    _require("weights", staging.plan, steps == sorted({0, *steps}) and staging.plan.curve in ("", *CURVES))
    for _, given in staging.plan.keys:
        _require("weights", given, len(given) == count and all(0 <= each < math.inf for each in given))
    starts = [stage.start for stage in staging.stages]
    _require("stages", starts, state.mix.kind == "weighted" and (not starts or starts == sorted({0, *starts})))
    for step, start, weights, target, stop, curve, done in staging.stages:
        _in_range(0, 4 * MAX_COUNT, step=step, start=start, stop=stop)
        _require("stages", curve, target is None or (stop > start and curve in CURVES and 0 <= done < 1))
        for each in (weights, target or weights):
            _require("weights", each, len(each) == count and 0 < sum(each) <= 1 << 46)
            _in_range(0, MAX_COUNT, **{f"weight {number}": weight for number, weight in enumerate(each)})


def _check_source(source: SavedSource) -> None:
    track = source.track
    texts = {"name": "" if source.name is None else source.name, "fingerprint": source.fingerprint, "form": source.form}
    texts |= {"contents": "" if source.contents is None else source.contents, "stamp": source.stamp}
    for name, text in (texts | (source.pin._asdict() if source.pin else {})).items():
        _require(name, text, isinstance(text, str))
    draws = (track.drawn,) if isinstance(track.drawn, int) else track.drawn
    _in_range(0, (1 << 64) - 1, key=track.key)
    _in_range(0, MAX_COUNT, segments=source.segments, weight=track.weight, drawn=max(draws), draws=min(draws))
    _in_range(1, MAX_COUNT, removed_at=1 if track.removed_at is None else track.removed_at)
    _require("max_blocks", source.max_blocks, len(source.blocks_of_splits()) == source.form.count("split("))
    for max_block in source.max_blocks:
        _in_range(1, LONGEST_BLOCK, max_block=max_block)
    _require("excluded", source.excluded, source.excluded is None or list(map(type, source.excluded)) == [int, str])
    _require("stretches", track.stretches, len(track.stretches) > 0)
    stretches = list(track.stretches)
    if recut := track.recut:
        _in_range(0, (1 << 64) - 1, key=recut.key)
        _in_range(1, MAX_COUNT, block_size=recut.block_size, size=recut.size, total=recut.total)
        _in_range(1, recut.total, consumed=recut.consumed, run=recut.shuffling.run if recut.shuffling else 1)
        stretches.append(Stretch(recut.pass_number, recut.start, recut.total, recut.shuffling))
    for first_pass, start, size, shuffling in stretches:
        _in_range(0, MAX_COUNT, first_pass=first_pass, start=start)
        _in_range(1, MAX_COUNT, size=size)
        if shuffling is not None:
            _require("shuffle", shuffling, isinstance(shuffling, tuple))
            _in_range(1, MAX_LANES, lanes=shuffling.lanes)
            _in_range(1, MAX_COUNT, run=shuffling.run)
            _in_range(1, MAX_COUNT // shuffling.run, window=shuffling.window)
            _in_range(0, 1, by_units=shuffling.by_units)
            _in_range(1, 1 if shuffling.by_units else shuffling.run, pieces=shuffling.pieces)


def _epoch_size(state: State, epoch: int) -> int:
    """Of a concatenation, whose sources must lie end to end."""
    tracks = [source.track for source in state.mix.sources]
    tracks = [each for each in tracks if each.removed_at is None or each.stretches[0].first_pass == epoch]
    stretches = sorted(filter(None, (each.stretch_for(epoch) for each in tracks)), key=lambda each: each.start)
    edges = [0, *accumulate(each.size for each in stretches)]
    _require("stretches", stretches, bool(stretches) and [each.start for each in stretches] == edges[:-1])
    _in_range(1, edges[-1], run=stretches[0].shuffling.run if stretches[0].shuffling else 1)
    return edges[-1]


def _in_range(least: int, most: int, **values: Any) -> None:
    for name, value in values.items():
        is_number = type(value) is int or (type(value) is bool and name.endswith(_FLAGS))
        _require(name, value, is_number and least <= value <= most)


def _require(name: str, value: Any, is_valid: bool) -> None:
    if not is_valid:
        raise HeadraceError(
            f"The loader's state is damaged: its {name} can't be {brief(value)}. Use another checkpoint."
        )
