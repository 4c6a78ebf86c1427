"""Finds each source's entry in a saved state, and says why data is not the saved data."""

import heapq
import re
from collections.abc import Iterable, Sequence

from headrace.datasets.recutting import BLOCK_SIZE_IN_A_FORM, at_block_size
from headrace.datasets.saved import SavedSource, splits_of
from headrace.datasets.sources import IndexedSource, Source, StoredSource, fingerprints_of_starts
from headrace.errors import HeadraceError, warn

START_ANEW = "To train on this data from its start, load only the model's weights."


class OtherDataError(HeadraceError):
    """The state belongs to other data, or to another seed."""


class OtherSourceError(OtherDataError):
    """One source of a mixture is not the saved one."""


class ByContent:
    """Finds a source's entry without comparing it with all the others."""

    def __init__(self, entries: Sequence[SavedSource]) -> None:
        self._entries, self._counts = entries, {entry.segments for entry in entries}
        self._numbers: dict[tuple[str, str], list[int]] = {}
        for number, entry in enumerate(entries):
            self._numbers.setdefault((entry.form, entry.fingerprint), []).append(number)

    def find(self, source: Source, *, take: bool = False) -> SavedSource | None:
        """The first that is this source, with or without more appended."""
        keys = [(source.form, each) for each in fingerprints_of_starts(source.segments, self._counts)]
        for number in heapq.merge(*(self._numbers.get(key, ()) for key in keys)):
            entry = self._entries[number]
            if not difference(source, entry):
                if take:
                    self._numbers[entry.form, entry.fingerprint].remove(number)
                return entry
        return None


def match(sources: Sequence[Source], saved: Sequence[SavedSource], *, weighted: bool) -> list[SavedSource | None]:
    """Each source's saved entry, found by its name or else by its content."""
    by_name = {entry.name: entry for entry in saved if entry.name is not None}
    matches = [by_name.get(source.name or "") for source in sources]
    for source, entry in zip(sources, matches, strict=True):
        if entry and (cause := difference(source, entry)):
            raise OtherSourceError(
                f"{source.label} is not the data that this state was saved with: {cause}. Use the same data, or "
                f"in a mixture give it another name, so that it joins as a new source. {START_ANEW}"
            )
    unclaimed = ByContent(without(saved, matches))
    matches = [entry or unclaimed.find(source, take=True) for source, entry in zip(sources, matches, strict=True)]
    free = without(saved, matches)
    strangers = [source for source, entry in zip(sources, matches, strict=True) if entry is None]
    # Names and weights show that a wholly new mixture is meant, as for annealing.
    if len(strangers) == len(sources) and not (weighted and all(source.name for source in sources)):
        raise OtherDataError(
            f"This state was saved with other data than {strangers[0].label}: {difference(strangers[0], free[0])}. "
            f"Use the same data, which may have moved or been appended to. {START_ANEW}"
        )
    missing = [entry for entry in free if entry.track.weight] if any(each.track.weight for each in saved) else free
    if missing and (unnamed := [source for source in strangers if source.name is None]):
        fix = "give the new source a name="
        if isinstance(unnamed[0], IndexedSource):
            fix = "keep the old source in the list with a weight of 0"
        raise OtherSourceError(
            f"{unnamed[0].label} is not in this state, and the state has {missing[0].label}, which is not in the "
            f"mixture. If one replaces the other, {fix}. If they should be the same data, it has "
            f"changed: {difference(unnamed[0], missing[0])}."
        )
    return matches


def without(entries: Iterable[SavedSource], others: Iterable[SavedSource | None]) -> list[SavedSource]:
    taken = set(map(id, others))
    return [entry for entry in entries if id(entry) not in taken]


def check_splits(source: Source, entry: SavedSource) -> None:
    """No `OtherDataError`, after which a run that reloads its data would go on."""
    for split, max_block in zip(splits_of(source), entry.blocks_of_splits(), strict=False):
        if not split.agrees_with(max_block, entry.segments):
            raise HeadraceError(
                f"{source.label} is split otherwise than when this state was saved, so samples would change sides "
                f"between training and validation. Pass max_block={max_block} to train_test_split."
            )


def warn_of_rewritten_files(source: Source, entry: SavedSource) -> None:
    """No error, since a file that was only restored or touched can't be told from one that was edited."""
    if isinstance(source, StoredSource) and (files := source.reader.rewritten_since(entry.stamp)):
        warn(
            f"In {source.label}, {files} since this state was saved. Every file keeps its step, and is read as it is "
            "now. To repeat the earlier run exactly, restore any that you edited."
        )


def difference(source: Source, entry: SavedSource) -> str | None:
    """What keeps a source from being the saved one, with or without more appended."""
    if source.form != entry.form:
        before, now = (form or "whole samples" for form in (entry.form, source.form))
        return f"its view or block size has changed: it was read as {before}, and now as {now}"
    if source.pin and entry.pin and (conflict := source.pin.conflict_with(entry.pin)):
        return conflict
    if source.fingerprint(entry.segments) == entry.fingerprint:
        if not entry.contents or source.contents(entry.segments) in ("", entry.contents):
            return None
        if isinstance(source, IndexedSource):
            return "it has the same length, but is of another class or holds other rows"
        return source.changes_since(entry.contents) or "its files have the same names and sizes, but other contents"
    if changes := source.changes_since(entry.contents):
        return changes
    size = entry.track.stretches[-1].size
    return "its samples differ" if size == source.count else f"it had {size:,} samples, and now {source.count:,} others"


def match_resized(sources: Sequence[Source], saved: Sequence[SavedSource]) -> dict[int, tuple[int, StoredSource]]:
    """For each entry that had another block size: the number of its source, and that source at the old size."""
    given, known = ({(each.name, each.form) for each in both} for both in (sources, saved))
    changed = {place: source for place, source in enumerate(sources) if (source.name, source.form) not in known}
    resized = {}
    for number, entry in enumerate(saved):
        sizes = BLOCK_SIZE_IN_A_FORM.findall(entry.form)
        if not sizes or (entry.name, entry.form) in given or entry.track.removed_at is not None:
            continue
        for place, source in changed.items():
            if source.name != entry.name or _but_for_sizes(source.form) != _but_for_sizes(entry.form):
                continue
            if (old := at_block_size(source, int(sizes[-1]))) is None:
                raise OtherSourceError(_why_not_recut(source, entry))
            if not difference(old, entry):
                resized[number] = place, old
                del changed[place]
                break
    return resized


def _but_for_sizes(form: str) -> str:
    """Digests go too, since those of a view over blocks depend on their size."""
    return re.sub(r"\(.*?\)", "()", form)


def _why_not_recut(source: Source, entry: SavedSource) -> str:
    cause = f"{source.label} is not the data that this state was saved with: {difference(source, entry)}."
    if BLOCK_SIZE_IN_A_FORM.findall(source.form) == BLOCK_SIZE_IN_A_FORM.findall(entry.form):
        return f"{cause} Use the same view. {START_ANEW}"
    if isinstance(source, StoredSource) and (source.view.description or source.resampling):
        return (
            f"{cause} A split or another view of blocks would hold other tokens at another size, and could move "
            f"validation tokens into training. Split the documents, and then call blocks(). {START_ANEW}"
        )
    return f"{cause} Packed blocks can't be cut again. Keep their size. {START_ANEW}"
