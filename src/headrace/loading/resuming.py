"""Fits a saved state to the data that is given now, which may have grown or be mixed otherwise."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from headrace.datasets.planning import Plan
from headrace.datasets.saved import SavedSource
from headrace.datasets.sources import Source
from headrace.datasets.weights import WeightPlan
from headrace.errors import log, warn
from headrace.loading.matching import (
    START_ANEW,
    ByContent,
    OtherDataError,
    check_splits,
    match,
    match_resized,
    warn_of_rewritten_files,
    without,
)
from headrace.loading.open_steps import saved_buckets, with_open_steps
from headrace.loading.recounting import why_recounted
from headrace.loading.recutting import recut_concatenation, recut_endless
from headrace.loading.staging import check_past_weights, reordered
from headrace.loading.state import Anchor, Mix, Staging, State
from headrace.order.depleted import MAX_DEPLETED_EPOCH, Depleted
from headrace.order.integers import hash_key
from headrace.order.mixing import Drawn, draws_by_lane, has_lanes, span_of
from headrace.order.schedule import Position
from headrace.order.streams import Stretch, Track
from headrace.order.weighted import Mixers, Stage

_MOST_CHANGES_LOGGED = 50


def fresh_state(plan: Plan) -> State:
    catalog = plan.catalog
    sources = list(map(SavedSource.of, catalog.sources, plan.fresh_tracks()))
    mix = Mix(kind=catalog.kind, epoch_size=catalog.size, stage=0, sources=sources)
    mix = replace(mix, staging=_first_staging(plan, mix), buckets=saved_buckets(plan, sources))
    return State(seed=plan.seed, position=Position(), anchor=Anchor(), mix=mix, order=plan.order)


def _first_staging(plan: Plan, mix: Mix) -> Staging | None:
    """The later stages are placed once the size of a step is known."""
    if (given := plan.catalog.weight_plan) is None:
        return None
    return Staging(given, (Stage(0, 0, tuple(plan.catalog.in_samples(given.keys[0][1]))),))


def resumed_state(saved: State, plan: Plan) -> State:
    """The state from which `plan` goes on where `saved` stopped."""
    if saved.seed != plan.seed:
        raise OtherDataError(
            f"This state was saved with seed={saved.seed}, but the loader has seed={plan.seed}, which gives another "
            f"order. Pass seed={saved.seed}. {START_ANEW}"
        )
    changes: list[str] = []
    original, saved = saved, _with_recounted_sources(saved, plan, changes)
    resizes: list[str] = []
    saved = _with_other_block_sizes(saved, plan, resizes)
    if saved.mix.kind != plan.catalog.kind:
        saved = _as_weighted(saved, plan)
        changes.append("the sources now have weights")
    present = [entry for entry in saved.mix.sources if entry.track.removed_at is None]
    matches = match(plan.catalog.sources, present, weighted=plan.catalog.kind == "weighted")
    for source, entry in zip(plan.catalog.sources, matches, strict=True):
        if entry:
            check_splits(source, entry)
            warn_of_rewritten_files(source, entry)
    resume = _resume_concatenation if plan.catalog.kind == "concatenated" else _resume_endless
    state = resume(saved, plan, matches, changes)
    changes[:0] = resizes
    state = with_open_steps(state, original, plan, changes)
    changes += _changed_exclusions(saved, plan, matches)
    if not changes:
        return state
    if len(changes) > _MOST_CHANGES_LOGGED:
        changes[_MOST_CHANGES_LOGGED - 1 : -1] = [f"{len(changes) - _MOST_CHANGES_LOGGED:,} more"]
    log.info("Resuming at step %d with changes: %s.", state.position.step, "; ".join(changes))
    return replace(state, anchor=Anchor(state.position))


def _changed_exclusions(saved: State, plan: Plan, matches: list[SavedSource | None]) -> Iterator[str]:
    """They apply at once."""
    for source, entry in zip(plan.catalog.sources, matches, strict=True):
        if entry is None or not (entry.excluded or source.excluded):
            continue
        before, now = (each.excluded or (0, "") for each in (entry, SavedSource.of(source, entry.track)))
        if now != before:
            yield f"{source.label} excludes {now[0]:,} samples, and excluded {before[0]:,}"
            if now[0] <= before[0]:
                warn(f"Samples of {source.label} that the checkpoint's run excluded will be trained on again.")
        elif plan.keeps_places and not saved.stand_ins and not plan.shuffled:
            yield f"the excluded samples of {source.label} now have stand-ins"


def _with_recounted_sources(saved: State, plan: Plan, changes: list[str]) -> State:
    """A position in data that release 0.1 misread means nothing now, so such a source starts a new pass."""
    if saved.order > 1:
        return saved
    entries, restarted, known = list(saved.mix.sources), set(), ByContent(saved.mix.sources)
    for source, track in zip(plan.catalog.sources, plan.fresh_tracks(), strict=True):
        if known.find(source):
            continue
        for number, entry in enumerate(saved.mix.sources):
            if number not in restarted and (reason := why_recounted(source, entry)):
                changes.append(f"{source.label} starts a new pass, because release 0.1 {reason}")
                entries[number] = replace(
                    SavedSource.of(source, replace(track, weight=entry.track.weight)), name=entry.name
                )
                restarted.add(number)
                break
    if not restarted:
        return saved
    if saved.mix.kind == "concatenated":
        return replace(saved, position=saved.position._replace(offset=0), mix=replace(saved.mix, sources=entries))
    for number, drawn in enumerate(drawn_by_now(saved)):
        if number not in restarted:
            entries[number] = replace(entries[number], track=replace(entries[number].track, drawn=drawn))
    mix = replace(saved.mix, sources=entries, stage=saved.mix.stage + 1)
    return replace(saved, position=saved.position._replace(drawn=0), mix=mix)


def _with_other_block_sizes(saved: State, plan: Plan, changes: list[str]) -> State:
    sources, entries = plan.catalog.sources, saved.mix.sources
    if not (resized := match_resized(sources, entries)):
        return saved
    for number, (place, _) in resized.items():
        changes.append(f"{sources[place].label} is read as {sources[place].form}, and was as {entries[number].form}")
    if saved.mix.kind == "concatenated":
        return recut_concatenation(saved, plan, resized, changes)
    return recut_endless(saved, plan, resized, drawn_by_now(saved), changes)


def _resume_concatenation(saved: State, plan: Plan, matches: list[SavedSource | None], changes: list[str]) -> State:
    """The epoch under way ends as it was planned, and changes apply from the next."""
    sources, position, fresh = plan.catalog.sources, saved.position, plan.fresh_tracks()
    removed = without(saved.mix.sources, matches)
    changes += [f"{entry.label} was removed" for entry in removed if entry.track.removed_at is None]
    for source, entry, track in zip(sources, matches, fresh, strict=True):
        changes += _changes_of(source, entry, track)
    if not changes and all(
        _start(entry) == track.stretches[0].start for entry, track in zip(matches, fresh, strict=True)
    ):
        tracks = [entry.track for entry in matches if entry]
        return replace(saved, mix=replace(saved.mix, sources=[*map(SavedSource.of, sources, tracks), *removed]))
    changes[:] = changes or ["the sources were reordered"]
    gaps, has_begun = _gaps_left_by(removed, saved), _has_begun(saved)
    if gaps is None:
        warn(
            f"The order of epoch {position.epoch} can't be known without {removed[0].label}, so that epoch starts "
            "again. To keep every source's place, remove sources between epochs, or use a mixture with weights."
        )
        position, gaps, has_begun = position._replace(offset=0), [], False
    from_epoch = position.epoch + has_begun
    changes.append(f"this applies from epoch {from_epoch}")
    tracks = []
    for entry, track in zip(matches, fresh, strict=True):
        under_way = entry.track.stretch_for(position.epoch) if entry and has_begun else None
        following = track.stretches[0]._replace(first_pass=from_epoch)
        stretches = (under_way._replace(first_pass=position.epoch), following) if under_way else (following,)
        tracks.append(replace(entry.track if entry else track, stretches=stretches))
    mix = replace(saved.mix, epoch_size=plan.catalog.size, sources=[*map(SavedSource.of, sources, tracks), *gaps])
    return replace(saved, position=position, mix=mix)


def _has_begun(saved: State) -> bool:
    """Whether a concatenation's epoch has."""
    return bool(saved.position.offset) or any(
        each.track.is_recut_in(saved.position.epoch) for each in saved.mix.sources
    )


def _gaps_left_by(removed: list[SavedSource], saved: State) -> list[SavedSource] | None:
    """The removed sources that have a part in the epoch under way. None if its order can't be known without them."""
    epoch, offset = saved.position.epoch, saved.position.offset
    parts = [(entry, stretch) for entry in saved.mix.sources if (stretch := entry.track.stretch_for(epoch))]
    parts = [(entry, each) for entry, each in parts if entry.track.removed_at is None or each.first_pass == epoch]
    gone = set(map(id, removed))
    gaps = [(entry, stretch) for entry, stretch in parts if id(entry) in gone]
    if not _has_begun(saved) or not gaps:
        return []
    shuffling = gaps[0][1].shuffling
    too_large = sum(stretch.size for _, stretch in parts) > MAX_DEPLETED_EPOCH
    if too_large or len(gaps) == len(parts) or (shuffling and shuffling.by_units):
        return None
    earlier = [entry.track for entry, _ in gaps if entry.track.removed_at is not None]
    if earlier:
        tracks = [entry.track for entry, _ in parts if entry.track.removed_at is None]
        order = Depleted(saved.seed, tracks, [None] * len(tracks), earlier)
        offset = int(order.in_full_order(np.array([offset - 1]))[0]) + 1
    entries = []
    for entry, stretch in gaps:
        stretches, removed_at = (stretch._replace(first_pass=epoch),), entry.track.removed_at or offset
        entries.append(replace(entry, track=replace(entry.track, stretches=stretches, removed_at=removed_at)))
    return entries


def _start(entry: SavedSource | None) -> int | None:
    return entry.track.stretches[-1].start if entry else None


def _resume_endless(saved: State, plan: Plan, matches: list[SavedSource | None], changes: list[str]) -> State:
    """Every source goes on from its own place. Other weights, or other sources, begin a new stage."""
    sources, fresh = plan.catalog.sources, plan.fresh_tracks()
    drawn = dict(zip(map(id, saved.mix.sources), drawn_by_now(saved), strict=True))
    removed = without(saved.mix.sources, matches)
    changes += [f"{entry.label} was removed" for entry in removed if entry.track.weight]
    totals = sum(entry.track.weight for entry in saved.mix.sources), sum(track.weight for track in fresh)
    new_stage, places = bool(changes), {id(entry): place for place, entry in enumerate(saved.mix.sources)}
    check_past_weights(saved, plan.catalog, [places.get(id(entry)) for entry in matches])
    looks_back = bool(saved.position.filling and plan.sorting)
    tracks, used_keys = [], {entry.track.key for entry in saved.mix.sources}
    for source, entry, track in zip(sources, matches, fresh, strict=True):
        changes += _changes_of(source, entry, track)
        new_stage |= entry is None or entry.track.weight != track.weight
        if entry is None:
            tracks.append(replace(track, key=hash_key(track.key, saved.mix.stage)) if track.key in used_keys else track)
            continue
        before, now = entry.track.weight / totals[0], track.weight / totals[1]
        if before != now and plan.catalog.kind == "weighted" and not plan.catalog.weight_plan:
            changes.append(f"the share of {source.label} went from {before:.4%} to {now:.4%}")
        stretches = _stretches_going_on(entry.track, track.stretches[0], drawn[id(entry)], keeps_all=looks_back)
        tracks.append(replace(entry.track, stretches=stretches, weight=track.weight))
    if plan.catalog.size != saved.mix.epoch_size:
        changes.append(f"an epoch has {plan.catalog.size:,} samples, and had {saved.mix.epoch_size:,}")
    entries = [*map(SavedSource.of, sources, tracks), *(replace(e, track=replace(e.track, weight=0)) for e in removed)]
    mix = replace(saved.mix, epoch_size=plan.catalog.size, sources=entries)
    if saved.mix.staging or plan.catalog.weight_plan or (new_stage and looks_back):
        # Positions keep their meaning then, and the session adds the stages ahead.
        weights = tuple(entry.track.weight for entry in saved.mix.sources)
        staging = saved.mix.staging or Staging(WeightPlan(((0, weights),)), (Stage(0, 0, weights),))
        staging = reordered(staging, [places.get(id(entry)) for entry in (*matches, *removed)])
        given = [(step, each[: len(sources)]) for step, each in staging.plan.keys], staging.plan.curve
        if plan.catalog.weight_plan and given != (list(plan.catalog.weight_plan.keys), plan.catalog.weight_plan.curve):
            changes.append("the weights of the steps ahead are others")
        return replace(saved, mix=replace(mix, staging=staging))
    if not new_stage:
        return replace(saved, mix=mix)
    for number, entry in enumerate([*matches, *removed]):
        if entry:
            entries[number] = replace(entries[number], track=replace(entries[number].track, drawn=drawn[id(entry)]))
    return replace(saved, position=saved.position._replace(drawn=0), mix=replace(mix, stage=mix.stage + 1))


def _changes_of(source: Source, entry: SavedSource | None, fresh: Track) -> list[str]:
    if entry is None:
        return [f"{source.label} was added"]
    old, new = entry.track.stretches[-1], fresh.stretches[0]
    if old.size != new.size:
        return [f"{source.label} grew from {old.size:,} to {new.size:,} samples, which join its next pass"]
    return [] if old.shuffling == new.shuffling else [f"{source.label} is shuffled otherwise from its next pass"]


def drawn_by_now(saved: State) -> list[Drawn]:
    """Each saved source's draws, with those of the current stage added."""
    tracks = [entry.track for entry in saved.mix.sources]
    if saved.mix.kind == "parallel":
        return [int(np.sum(track.drawn)) + saved.position.drawn * track.weight for track in tracks]
    counts = Mixers(saved.seed, tracks, saved.mix.stage, saved.mix.stages).counts(saved.position.drawn)
    return [
        track.drawn + int(lanes.sum()) if isinstance(track.drawn, int) else tuple((lanes + track.drawn).tolist())
        for track, lanes in zip(tracks, counts, strict=True)
    ]


def _stretches_going_on(track: Track, new: Stretch, drawn: Drawn, *, keeps_all: bool) -> tuple[Stretch, ...]:
    """The passes that any lane has begun end as they were planned, and `new` follows them."""
    old = track.stretches
    if (old[-1].size, old[-1].shuffling) == (new.size, new.shuffling):
        return tuple(old)
    hindmost, foremost = span_of(drawn)
    foremost = max(foremost, int(track.is_recut_in(old[0].first_pass)))
    begun = [each for each in old if each.start < foremost]
    if not begun:
        return (new._replace(first_pass=old[0].first_pass, start=old[0].start),)
    passes = -(-(foremost - begun[-1].start) // begun[-1].size)
    begun.append(
        new._replace(first_pass=begun[-1].first_pass + passes, start=begun[-1].start + passes * begun[-1].size)
    )
    return tuple(begun if keeps_all else begun[max(0, sum(each.start <= hindmost for each in begun) - 1) :])


def _as_weighted(saved: State, plan: Plan) -> State:
    """A run on one source, or one between two epochs, restated as the start of a weighted stage."""
    position, entries = saved.position, saved.mix.sources
    if not _has_begun(saved):
        entries = [entry for entry in entries if entry.track.removed_at is None]
    if (saved.mix.kind, plan.catalog.kind) != ("concatenated", "weighted") or (_has_begun(saved) and len(entries) > 1):
        raise OtherDataError(
            f"This state is of a {saved.mix.kind} dataset, and its place has no meaning in a {plan.catalog.kind} one. "
            "Keep the kind of mixture (weights=[1] works for one source); an unweighted one can take on weights "
            f"between two epochs. {START_ANEW}"
        )
    restated = []
    for entry in entries:
        current = (entry.track.stretch_for(position.epoch) or entry.track.stretches[0])._replace(start=0)
        by_lane = current.shuffling is not None and has_lanes(current.size)
        drawn = tuple(draws_by_lane(position.offset).tolist()) if by_lane else position.offset
        stretches = [current._replace(first_pass=position.epoch)]
        if entry.track.is_recut_in(position.epoch):
            stretches.append(entry.track.stretches[-1]._replace(start=current.size))
        restated.append(replace(entry, track=replace(entry.track, stretches=tuple(stretches), weight=1, drawn=drawn)))
    mix = replace(saved.mix, kind="weighted", sources=restated)
    return replace(saved, position=position._replace(drawn=0), mix=mix)
