"""A resume with another block size. The pass goes on in the runs that it has not opened, so no token comes twice."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.datasets.planning import Plan
from headrace.datasets.recutting import rest_of
from headrace.datasets.saved import SavedSource
from headrace.datasets.sources import Source, StoredSource
from headrace.errors import HeadraceError
from headrace.loading.state import State
from headrace.order.integers import hash_key
from headrace.order.mixing import Drawn, span_of
from headrace.order.recut import Recut, Rest
from headrace.order.shuffle import ResolvedShuffle
from headrace.order.streams import Stretch, Track

_MOST_SKIPPED = 0.1
_AT_THE_END = "Change the block size at an epoch's end, or load only the model's weights."
_AS_A_NEW_SOURCE = "Give the source another name, so that it joins the mixture as a new one and starts a new pass."

Resized = Mapping[int, tuple[int, StoredSource]]
"""By the number of a saved entry: the number of its source, and that source at the saved block size."""


def recut_concatenation(saved: State, plan: Plan, resized: Resized, changes: list[str]) -> State:
    position, entries, fresh = saved.position, list(saved.mix.sources), plan.fresh_tracks()
    sources, epoch = plan.catalog.sources, position.epoch
    _refuse_second_change([entry.track for entry in entries], epoch, _AT_THE_END)
    stretches = {number: each for number, entry in enumerate(entries) if (each := entry.track.stretch_for(epoch))}
    rests: dict[int, tuple[Recut, Rest]] = {}
    if position.offset:
        shuffling, total = next(iter(stretches.values())).shuffling, sum(each.size for each in stretches.values())
        if stretches.keys() - resized.keys() or (len(stretches) > 1 and shuffling and shuffling.by_units):
            raise HeadraceError(
                "In the middle of an epoch of a mixture without weights, all sources must change their block size "
                f"together, and none may be read in large units, as Parquet is. {_AT_THE_END}"
            )
        key = hash_key(saved.seed, entries[min(stretches)].track.key if len(stretches) == 1 else 0, epoch)
        for number, (_, start, size, _) in stretches.items():
            recut = Recut(
                epoch, resized[number][1].block_size or 0, position.offset, start, size, total, key, shuffling
            )
            rests[number] = recut, rest_of(sources[resized[number][0]], recut)
    _report([(sources[resized[number][0]], *each) for number, each in rests.items()], changes, _AT_THE_END)
    start, shuffling = 0, _in_runs(list(rests.values()))
    if rests and not any(rest.count for _, rest in rests.values()):
        position = position._replace(epoch=epoch + 1)
    for number, (place, _) in resized.items():
        track = replace(entries[number].track, recut=None)
        track = replace(track, stretches=(fresh[place].stretches[0]._replace(first_pass=epoch + bool(rests)),))
        if number in rests and (count := rests[number][1].count):
            stretch, start = Stretch(epoch, start, count, shuffling), start + count
            track = replace(track, stretches=(stretch, *track.stretches), recut=rests[number][0])
        entries[number] = _resized(entries[number], sources[place], track)
    mix = replace(saved.mix, epoch_size=plan.catalog.size, sources=entries)
    return replace(saved, position=position._replace(offset=0), mix=mix)


def recut_endless(saved: State, plan: Plan, resized: Resized, drawn: Sequence[Drawn], changes: list[str]) -> State:
    """A new stage, in which the other sources keep their places. `drawn` has each entry's draws so far."""
    entries = [replace(e, track=replace(e.track, drawn=own)) for e, own in zip(saved.mix.sources, drawn, strict=True)]
    fresh, rests = plan.fresh_tracks(), []
    for number, (place, old) in resized.items():
        source, track, following = plan.catalog.sources[place], entries[number].track, fresh[place].stretches[0]
        foremost = span_of(track.drawn)[1]
        stretch = next((each for each in reversed(track.stretches) if each.start <= foremost), track.stretches[0])
        passes, consumed = divmod(foremost - stretch.start, stretch.size)
        current, key = stretch.first_pass + passes, track.key
        _refuse_second_change([track], current, _AS_A_NEW_SOURCE)
        following = following._replace(first_pass=current + bool(consumed))
        track = replace(track, stretches=(following,), drawn=fresh[place].drawn, recut=None)
        if consumed:
            size, shuffle_key = stretch.size, hash_key(saved.seed, key, current)
            recut = Recut(current, old.block_size or 0, consumed, 0, size, size, shuffle_key, stretch.shuffling)
            rests.append((source, recut, rest := rest_of(source, recut)))
            if rest.count:
                first = Stretch(current, 0, rest.count, _in_runs([(recut, rest)]))
                track = replace(track, stretches=(first, following._replace(start=rest.count)), recut=recut)
        entries[number] = _resized(entries[number], source, track)
    _report(rests, changes, _AS_A_NEW_SOURCE)
    staging = saved.mix.staging and saved.mix.staging._replace(stages=(), basis="")
    mix = replace(saved.mix, sources=entries, stage=saved.mix.stage + 1, staging=staging)
    return replace(saved, position=saved.position._replace(drawn=0), mix=mix)


def _resized(entry: SavedSource, source: Source, track: Track) -> SavedSource:
    new = SavedSource.of(source, track)
    if entry.excluded and isinstance(source, StoredSource) and source.excludes_blocks:
        has_documents = source.reader.document_count is not None
        if has_documents or new.excluded == entry.excluded:
            fix = "Give exclude() only documents=." if has_documents else "Work out the new blocks' indices."
            raise HeadraceError(
                f"{source.label} excludes blocks by index, and those hold other tokens at another size. {fix}"
            )
    return replace(new, excluded=new.excluded or entry.excluded)


def _in_runs(rests: Sequence[tuple[Recut, Rest]]) -> ResolvedShuffle | None:
    """As wide as the old shuffle, over the runs that are left."""
    if not rests or (old := rests[0][0].shuffling) is None:
        return None
    blocks, runs = sum(rest.count for _, rest in rests), sum(len(rest.edges) - 1 for _, rest in rests)
    return ResolvedShuffle(max(1, blocks // max(runs, 1)), old.lanes, old.window, True)


def _refuse_second_change(tracks: Sequence[Track], pass_number: int, advice: str) -> None:
    if any(track.is_recut_in(pass_number) for track in tracks):
        raise HeadraceError(f"The block size has changed once in this pass already, and can't change again. {advice}")


def _report(rests: Sequence[tuple[Source, Recut, Rest]], changes: list[str], advice: str) -> None:
    """Logs the tokens that are passed over, and refuses too many."""
    if not rests:
        return
    tokens = sum(recut.size * recut.block_size for _, recut, _ in rests)
    left = sum(recut.size * recut.block_size * (recut.total - recut.consumed) // recut.total for _, recut, _ in rests)
    skipped = max(0, left - sum(rest.count * getattr(source, "block_size", 0) for source, _, rest in rests))
    if skipped > _MOST_SKIPPED * tokens:
        raise HeadraceError(
            f"Another block size would leave out {skipped:,} of this pass's {tokens:,} tokens, which lie among those "
            f"that have been read. That is over a tenth. {advice}"
        )
    changes.append(f"this pass leaves out {skipped:,} of its {tokens:,} tokens, so that none comes twice")
