"""Turns weights by step into stages of the order. The stages that have begun never change."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.datasets.sources import Catalog
from headrace.datasets.weights import WeightPlan
from headrace.errors import HeadraceError, log
from headrace.loading.state import Mix, Staging, State
from headrace.order.buckets import Bucketed, steps_per_sample
from headrace.order.schedule import Position, Schedule
from headrace.order.weighted import Stage, way_along

_SAME_SHARE = 1e-4
_MOST_KEYS_LOGGED = 20

WeightsAtStep = tuple[int, tuple[int, ...]]


def plan_of(catalog: Catalog) -> WeightPlan:
    return catalog.weight_plan or WeightPlan(((0, tuple(map(float, catalog.weights))),))


def restaged(mix: Mix, catalog: Catalog, schedule: Schedule, position: Position) -> Staging:
    """With the stages ahead placed where this schedule reaches their steps."""
    assert mix.staging
    plan, removed = plan_of(catalog), (0,) * (len(mix.sources) - len(catalog.sources))
    whole = catalog.in_samples if catalog.weight_plan else lambda _: catalog.weights
    rows = [(step, (*whole(weights), *removed)) for step, weights in plan.keys]
    now, basis = position.drawn, ""
    past = [stage for stage in mix.staging.stages if stage.start < now]
    if isinstance(schedule, Bucketed):
        # The places are estimates, which another starting point would move. So they stay while nothing changes.
        facts = rows, plan.curve, [form.size for form in schedule.buckets], sorted(schedule.skips.items())
        if (basis := xxhash.xxh3_64_hexdigest(ascii(facts).encode())) == mix.staging.basis:
            return mix.staging
        reached = max([position.step, *(stage.step for stage in past[-1:])])
        rows = rows[sum(step <= reached for step, _ in rows) - 1 :]
        starts = _expected_starts(rows, plan.curve, schedule, position)
    else:
        rows = rows[sum(step <= position.step for step, _ in rows) - 1 :]
        starts = _exact_starts(rows, schedule, position)
    stages = [Stage(step, start, weights) for (step, weights), start in zip(rows, starts, strict=True)]
    for number, (stage, following) in enumerate(pairwise(list(stages))):
        if plan.curve and stage.weights != following.weights:
            done = max(0, position.step - stage.step) / (following.step - stage.step)
            stages[number] = stage._replace(target=following.weights, stop=following.start, curve=plan.curve, done=done)
    if past and past[-1]._replace(start=now, done=stages[0].done) == stages[0]:
        del stages[0]
    return Staging(
        plan._replace(keys=tuple((step, each + removed) for step, each in plan.keys)), (*past, *stages), basis
    )


def _exact_starts(rows: Sequence[WeightsAtStep], schedule: Schedule, position: Position) -> list[int]:
    starts = [position.drawn]
    for step, _ in rows[1:]:
        position = schedule.advance(position, step - position.step)
        starts.append(position.drawn)
    return starts


def _expected_starts(rows: Sequence[WeightsAtStep], curve: str, schedule: Bucketed, position: Position) -> list[int]:
    starts, step, sizes = [position.drawn], position.step, [form.size for form in schedule.buckets]
    for (_, weights), (stop, target) in pairwise(rows):
        rates = [
            steps_per_sample(schedule.sources, each, sizes).sum() for each in (weights, target if curve else weights)
        ]
        steps = stop - step + sum(count for at, count in schedule.skips.items() if step < at <= stop)
        starts.append(starts[-1] + max(1, round(2 * steps / math.fsum(rates))))
        step = stop
    return starts


def log_stages(staging: Staging, position: Position, samples_seen: int) -> None:
    """In samples too, since LitData's keys count those."""
    weights = dict(staging.plan.keys)
    for stage in [each for each in staging.stages if each.start > position.drawn][:_MOST_KEYS_LOGGED]:
        samples = samples_seen + stage.start - position.drawn
        log.info(f"At step {stage.step:,}, after {samples:,} samples, the weights are {list(weights[stage.step])}.")


def reordered(staging: Staging, places: Sequence[int | None]) -> Staging:
    """For other sources. Each had this place before, or none."""

    def moved(weights: Sequence[float]) -> tuple[Any, ...]:
        return tuple(0 if place is None else weights[place] for place in places)

    keys = tuple((step, moved(weights)) for step, weights in staging.plan.keys)
    stages = (
        each._replace(weights=moved(each.weights), target=each.target and moved(each.target)) for each in staging.stages
    )
    return Staging(staging.plan._replace(keys=keys), tuple(stages), staging.basis)


def check_past_weights(saved: State, catalog: Catalog, places: Sequence[int | None]) -> None:
    """`places` has each source's place in the saved state. Weights without steps say nothing of the past."""
    new, now = catalog.weight_plan, saved.position.step
    if new is None or not now:
        return
    old = saved.mix.staging.plan if saved.mix.staging else WeightPlan(())
    steps = {0, now - 1, *(step - before for step, _ in (*old.keys, *new.keys) for before in (0, 1))}
    if len(old.keys) < 2:  # Of the weights that it was given, a run without steps keeps only the latest.
        old, steps = WeightPlan(((0, tuple(entry.track.weight for entry in saved.mix.sources)),)), {now - 1}
        new = new._replace(keys=tuple((step, tuple(catalog.in_samples(each))) for step, each in new.keys))
    elif new.curve and now in dict(new.keys):  # The anneal under way is ended here.
        steps = {step for step in steps if step <= max(key for key, _ in new.keys if key < now)}
    for step in sorted(step for step in steps if 0 <= step < now):
        all_sources, given = _shares_at(old, step), _shares_at(new, step)
        was = _shares([0 if place is None else all_sources[place] for place in places])
        if was.any() and np.abs(was - given).max() > _SAME_SHARE:
            raise HeadraceError(
                f"The checkpoint is at step {now:,}, and its run had the shares {was.round(4).tolist()} at step "
                f"{step:,}, where the weights now say {given.round(4).tolist()}. Only the steps ahead can change. "
                f"Keep the earlier entries, and to change the mix from here, add one for step {now}."
            )


def _shares_at(plan: WeightPlan, step: int) -> NDArray[np.float64]:
    number = sum(key <= step for key, _ in plan.keys) - 1
    (first, weights), (last, target) = plan.keys[number], plan.keys[min(number + 1, len(plan.keys) - 1)]
    way = way_along(plan.curve, (step - first) / (last - first)) if plan.curve and last > first else 0
    return np.asarray((1 - way) * _shares(weights) + way * _shares(target))


def _shares(weights: Sequence[float]) -> NDArray[np.float64]:
    return np.array(weights, np.float64) / float(sum(weights) or 1)
