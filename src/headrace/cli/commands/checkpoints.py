"""Rebuilds a run's order from its checkpoint and the locations of its data."""

import inspect
import math
import re
import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from headrace.cli.commands.finding_states import Iteration
from headrace.datasets import curating
from headrace.datasets.base import catalog_of
from headrace.datasets.buckets import Buckets
from headrace.datasets.planning import Plan
from headrace.datasets.saved import SavedSource
from headrace.datasets.sorting import sorted_into
from headrace.datasets.sources import Catalog, Preferences, StoredSource
from headrace.errors import HeadraceError, brief, log
from headrace.formats.reader import Columns, Reader
from headrace.loading.loader import StreamingDataLoader
from headrace.loading.open_steps import has_same_keys
from headrace.loading.scheduling import replay
from headrace.loading.state import State
from headrace.order import views
from headrace.order.dealing import Ranks
from headrace.order.share import Share
from headrace.order.streams import Draws, Stream
from headrace.system.tables import Table
from headrace.topology import Topology

_FORM_PART = re.compile(r"(\w+)\(([^)]*)\)")
_KEPT_IN_A_STATE = ("blocks", "subsample", "split")


def draws_of_steps(
    state: State,
    given: Sequence[StoredSource],
    steps: range,
    buckets: Buckets | None = None,
    cut: Iteration | None = None,
) -> list[tuple[int, StoredSource, int]]:
    """The step, source and stored index of each sample that all the ranks take."""
    if not state.anchor.pace.global_batch:
        raise HeadraceError("This checkpoint is from before the first step, so it has no batch size. Use a later one.")
    entries = [entry for entry in state.mix.sources if entry.track.removed_at is None]
    found = [[_as_saved(source, entry) for source in given] for entry in entries]
    sources = [next((each for each in row if each), None) for row in found]
    is_weighted = state.mix.kind == "weighted"
    for entry, source in zip(entries, sources, strict=True):
        if source is None and (entry.track.weight or state.mix.kind == "concatenated"):
            if any(name not in _KEPT_IN_A_STATE for name, _ in _FORM_PART.findall(entry.form)):
                raise HeadraceError(
                    f"The run read {entry.label} as {entry.form}, and a checkpoint does not keep the tables of such a "
                    "view. In place of the location, give a function that returns that dataset, as FILE.py:FUNCTION."
                )
            raise HeadraceError(
                f"The checkpoint has {entry.label}, and none of the datasets given is that data. Give the location of "
                "every dataset that the run read. They may have moved or been appended to, but not rewritten."
            )
    for number, each in enumerate(given):
        if not any(row[number] for row in found):
            raise HeadraceError(f"The run did not read {each.reader.url}. Leave it out.")
    if state.mix.kind == "parallel":
        sources = [source for source, entry in zip(sources, entries, strict=True) if entry.track.weight]
    # A source without weight is never drawn, so any other can hold its place.
    listed = [source or next(each for each in sources if each) for source in sources]
    catalog = Catalog(
        sources=listed,
        preferences=Preferences(seed=state.seed, topology=Topology()),
        kind=state.mix.kind,
        weights=[entry.track.weight for entry in entries] if is_weighted else (),
        epoch_size=None if state.mix.kind == "concatenated" else state.mix.epoch_size,
    )
    # Not a resume, which would take appended data or another Shuffle for a change, and forget the past.
    plan = Plan(catalog, Preferences(), keeps_places=state.stand_ins)
    if state.mix.buckets:
        plan = _with_saved_buckets(plan, state, buckets)
    stream = plan.stream([entry.track for entry in state.mix.sources], state.mix.stage, state.mix.stages)
    start = state.anchor.position
    for entry, source in zip(entries, sources, strict=False):
        if source and entry.excluded and not source.excluded:
            is_in_order = stream.plain.is_in_stored_order(start.epoch) and not state.stand_ins
            _without_the_list(entry, is_left_out=is_in_order)
    start, drawn = start._replace(offset=stream.own_position(start.epoch, start.offset)), []
    for step in steps:
        if cut:
            draws = _in_plain_iteration(stream, cut, step)
        else:
            schedule = replay(plan, stream, state.anchor, step, {})
            draws = schedule.whole_step(start := schedule.advance(start, step - start.step))
        numbers, _, indices = draws.reshape(3, -1)
        for number in set(numbers.tolist()):
            indices[numbers == number] = listed[number].view.ids(listed[number].rows_of(indices[numbers == number]))
        drawn += [
            (step, listed[number], index) for number, index in zip(numbers.tolist(), indices.tolist(), strict=True)
        ]
    return drawn


def _in_plain_iteration(stream: Stream, cut: Iteration, step: int) -> Draws:
    """The batch of this number on every rank, counted over whole epochs. Workers take turns while they have any."""

    def share_of(rank: int, worker: int) -> Share:
        ranks, shuffled = Ranks(rank, cut.ranks, cut.ranks // cut.nodes), stream.is_shuffled(0)
        sizes = {"size": stream.size(0), "workers": cut.workers, "batch_size": cut.batch_size}
        return Share(
            stream=stream, epoch=0, topology=ranks, worker=worker, shuffled=shuffled, drop_last=cut.drop_last, **sizes
        )

    counts = [-(-len(share_of(0, worker)) // cut.batch_size) for worker in range(cut.workers)]
    epoch, number = divmod(step, sum(counts))
    epoch *= stream.is_shuffled(0)
    turn, worker = divmod(number, cut.workers)
    shares = [replace(share_of(rank, worker), epoch=epoch, given=turn * cut.batch_size) for rank in range(cut.ranks)]
    positions = [list(islice(chain.from_iterable(share.positions()), cut.batch_size)) for share in shares]
    return stream.draws(epoch, np.concatenate(positions).astype(np.int64))


def _with_saved_buckets(plan: Plan, state: State, given: Buckets | None) -> Plan:
    saved, entries = state.mix.buckets, state.mix.sources
    assert saved
    fix = "Give a function that returns the run's StreamingDataLoader, as FILE.py:FUNCTION."
    if saved.by == "" and given is None:
        raise HeadraceError(f"The run's buckets go by a function or an array, which a checkpoint does not keep. {fix}")
    by, bounds = given.by if given else saved.by, [*saved.bounds[:-1], math.inf] if saved.bounds else None
    count = len(saved.columns)
    catalog = replace(plan.catalog, sources=plan.catalog.sources[:count], weights=plan.catalog.weights[:count])
    sorting = sorted_into(Buckets(by, bounds=bounds), catalog)
    sizes = [(source.count, rows) for source, (_, rows, _) in zip(catalog.sources, saved.columns, strict=True)]
    if len(sorting.labels) != len(saved.labels) or not has_same_keys(saved, sorting, entries):
        raise HeadraceError(f"This data does not fall into the buckets that the run had. {fix}")
    if any(now != then for now, then in sizes):
        sorting = sorting.of_first_rows([then for _, then in sizes])
    shuffle = any(entry.track.stretches[-1].shuffling for entry in entries)
    return replace(plan, catalog=catalog, sorting=sorting, asked=Preferences(shuffle=shuffle))


def _without_the_list(entry: SavedSource, *, is_left_out: bool) -> None:
    assert entry.excluded
    cause = f"The run excluded {entry.excluded[0]:,} samples of {entry.label}, and a checkpoint does not keep which."
    fix = "Give a function that returns the dataset with that same list, as FILE.py:FUNCTION and --arguments."
    if is_left_out:
        raise HeadraceError(f"{cause} {fix}")
    log.warning(f"{cause} Any of them is shown here in place of its stand-in. To see the stand-ins: {fix}")


def _as_saved(given: StoredSource, entry: SavedSource) -> StoredSource | None:
    """The source cut and viewed further, as this entry's was, if it holds the same data."""
    parts, source = _FORM_PART.findall(entry.form.removeprefix(given.form)), given
    if not entry.form.startswith(given.form) or any(name not in _KEPT_IN_A_STATE for name, _ in parts):
        return None
    if SavedSource.of(given, entry.track).excluded != entry.excluded:
        source = curating.excluding(source, Table(np.zeros(0, np.int64)))
    if parts and parts[0][0] == "blocks":
        try:
            source = source_of(source.reader, int(parts.pop(0)[1]))
        except (HeadraceError, ValueError):  # Another of the datasets may be the one that has tokens.
            return None
    if source.fingerprint(entry.segments) != entry.fingerprint:
        return None
    if source.pin and entry.pin and (conflict := source.pin.conflict_with(entry.pin)):
        raise HeadraceError(f"{source.reader.url} is not what the run read: {conflict}.")
    max_blocks = iter(entry.blocks_of_splits()[len(source.view.splits) :])
    for name, settings in parts:
        fractions, _, seed = settings.partition(";")
        if name == "subsample":
            source = curating.viewed(source, views.subsample(source.view, Fraction(fractions)))
        else:
            source = curating.split(source, fractions.split(","), int(seed), next(max_blocks), -1)
    return replace(source, name=entry.name)


def source_of(reader: Reader, block_size: int | None = None, columns: Columns = None) -> StoredSource:
    """All of the reader's samples or blocks."""
    reader = curating.blocks_in_place(reader, block_size, columns, boundaries=False) if block_size else reader
    view = views.Whole([segment.count for segment in reader.segments])
    return StoredSource(reader=reader, view=view, block_size=block_size, columns=None, transforms=())


def sources_from(file: str, name: str, arguments: Mapping[str, Any]) -> tuple[list[StoredSource], Buckets | None]:
    """Those of the dataset or loader that a function of the user's returns, and a loader's buckets."""
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise HeadraceError(f"There is no file {path}. Check the path.")
    sys.path.insert(0, str(path.parent))  # As when it is run as a script.
    function = runpy.run_path(str(path)).get(name)
    if not callable(function):
        raise HeadraceError(f"{path} has no function {brief(name)}. Name one that returns the training dataset.")
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise HeadraceError(f"{name}() can't be called: {error}. Give its arguments as --arguments JSON.") from None
    made = function(**arguments)
    dataset, buckets = (made.dataset, vars(made)["buckets"]) if isinstance(made, StreamingDataLoader) else (made, None)
    sources = catalog_of(dataset).sources
    if not all(isinstance(source, StoredSource) for source in sources):
        raise HeadraceError(f"{name}() must return a StreamingDataset, or a mixture of them. For others, use batch_at.")
    return cast(list[StoredSource], sources), buckets
