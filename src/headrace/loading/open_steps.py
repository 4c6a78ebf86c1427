"""Carries the samples that wait in buckets over a resume, at which the buckets or the data may have changed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from headrace.datasets.planning import Plan
from headrace.datasets.saved import SavedSource
from headrace.datasets.sorting import Choice, Sorting, sorted_into
from headrace.errors import HeadraceError
from headrace.loading.state import SavedBuckets, State


def saved_buckets(plan: Plan, entries: Sequence[SavedSource]) -> SavedBuckets | None:
    """`entries` begin with those of the plan's sources."""
    if (sorting := plan.sorting) is None:
        return None
    asked, pairs = sorting.asked, list(enumerate(zip(plan.catalog.sources, entries, strict=False)))
    names = sorting.labels if asked.by is not None else [str(entry.track.key) for _, (_, entry) in pairs]
    return SavedBuckets(
        by=asked.by if isinstance(asked.by, str | None) else "",
        labels=tuple(xxhash.xxh32_hexdigest(ascii(name).encode()) for name in names),
        bounds=sorting.bounds and tuple(sorting.bounds),
        budget=None if asked.bounds else asked.budget,
        columns=tuple((entry.track.key, source.count, sorting.digest(n, source.count)) for n, (source, entry) in pairs),
    )


def with_saved_bounds(plan: Plan, saved: SavedBuckets | None) -> Plan:
    """A run keeps the bounds that its budget has chosen."""
    sorting = plan.sorting
    if not (sorting and sorting.bounds and saved and saved.bounds and saved.budget == sorting.asked.budget):
        return plan
    if sorting.asked.bounds or not saved.budget or tuple(sorting.bounds) == saved.bounds:
        return plan
    return replace(plan, sorting=sorted_into(sorting.asked, plan.catalog, Choice(saved.budget, saved.bounds)))


def with_open_steps(state: State, saved: State, plan: Plan, changes: list[str]) -> State:
    """`state` is `saved`, fitted to the plan in all but this. A bucket that is still there keeps its samples."""
    old, new, filling = saved.mix.buckets, saved_buckets(plan, state.mix.sources), saved.position.filling
    state = replace(state, mix=replace(state.mix, buckets=new))
    is_alike = bool(old and plan.sorting and has_same_keys(old, plan.sorting, state.mix.sources))
    if (old or new) and not (old and new and is_alike and old.labels == new.labels):
        changes.append("the buckets are others")
    if filling is None or old is None:
        return state
    is_in_place = (state.mix.stage, state.position) == (saved.mix.stage, saved.position)
    waiting = dict(zip(old.labels, np.frombuffer(filling.waiting, np.int64).reshape(-1, 2).tolist(), strict=True))
    kept = None
    if new and is_alike and is_in_place:
        kept = filling._replace(waiting=np.array([waiting.pop(each, [0, 0]) for each in new.labels], "i8").tobytes())
    is_repeated = state.mix.kind == "concatenated" and not state.position.offset
    if (lost := sum(count for count, _ in waiting.values())) and not is_repeated:
        if not plan.drops_last:
            raise HeadraceError(
                f"{lost:,} samples were waiting in buckets that this loader lacks. Keep the buckets until the epoch's "
                "end, or pass drop_last=True to go on without those samples."
            )
        changes.append(f"the {lost:,} samples that were waiting in the old buckets are dropped")
    return replace(state, position=state.position._replace(filling=kept))


def has_same_keys(saved: SavedBuckets, sorting: Sorting, entries: Sequence[SavedSource]) -> bool:
    """For the rows that the run has had."""
    numbers = {entry.track.key: number for number, entry in enumerate(entries[: len(sorting.sources)])}
    return all(sorting.digest(numbers[key], rows) == digest for key, rows, digest in saved.columns if key in numbers)
