"""Plain iteration: one worker's samples of one epoch, for a loader that is not headrace's."""

import json
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from headrace.compat.torch import batch_size_of_calling_loader
from headrace.datasets.planning import Plan
from headrace.datasets.prefetching import prefetch_share
from headrace.datasets.samples import ReplacementCount, SampleMaker
from headrace.datasets.saved import SavedSource, source_to_json
from headrace.datasets.sharing import SharedWithWorkers
from headrace.errors import HeadraceError
from headrace.order.share import Share
from headrace.topology import Topology

PLAIN_STATE_KEY = "headrace_iteration"
_SAMPLES_READ_AT_ONCE = 256
_BYTES_READ_AT_ONCE = 4 << 20


class OwnSamples(Iterator[Any]):
    """It has a state, which torchdata's `StatefulDataLoader` saves for each worker."""

    def __init__(self, plan: Plan, topology: Topology, shared: SharedWithWorkers) -> None:
        self._plan, self._topology, self._shared, self._worker = plan, topology, shared, get_worker_info()
        self._progress = _Progress(shared.begin_pass(shuffled=plan.shuffled))
        self._samples = _samples(plan, topology, shared, self._progress)

    def __next__(self) -> Any:
        return next(self._samples)

    def close(self) -> None:
        self._samples.close()

    def state_dict(self) -> dict[str, Any]:
        return {PLAIN_STATE_KEY: 1, **self._facts, **vars(self._progress)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if other := [name for name, value in self._facts.items() if state.get(name) != value]:
            raise HeadraceError(
                f"This state was saved with other {' and '.join(other)}, and under torchdata each worker has a "
                "place of its own. Use the same ones. A StreamingDataLoader resumes on any ranks and "
                "workers, and after an append."
            )
        vars(self._progress).update({name: state[name] for name in vars(self._progress)})
        if self._plan.shuffled:
            self._shared.resume_pass(state["epoch"], is_finished=state["is_finished"])

    @cached_property
    def _facts(self) -> dict[str, Any]:
        plan, catalog = self._plan, self._plan.catalog
        entries = map(SavedSource.of, catalog.sources, plan.fresh_tracks())
        sources = [source_to_json(replace(entry, stamp="")) for entry in entries]  # A copy of the files must resume.
        return {
            "sources": json.dumps({"kind": catalog.kind, "epoch_size": catalog.size, "stage": 0, "sources": sources}),
            "seed": plan.seed,
            "drop_last": plan.drops_last,
            "ranks": self._topology.world_size,
            "nodes": self._topology.nodes,
            "workers": self._worker.num_workers if self._worker else 1,
        }


class _Progress:
    """Apart from the iterator, so that no cycle keeps its downloads going."""

    def __init__(self, epoch: int) -> None:
        self.epoch, self.given, self.is_finished = epoch, 0, False
        self.batch_size = 0
        """Only so that `headrace show` can find a step."""


def _samples(
    plan: Plan, topology: Topology, shared: SharedWithWorkers, progress: _Progress
) -> Generator[Any, None, None]:
    catalog, stream, worker = plan.catalog, plan.stream(plan.fresh_tracks()), get_worker_info()
    maker, replacements = SampleMaker(catalog, stream), ReplacementCount()
    largest = max(source.read_bytes for source in catalog.sources)
    share = Share(
        stream=stream,
        epoch=progress.epoch,
        size=plan.size,
        topology=topology,
        worker=worker.id if worker else 0,
        workers=worker.num_workers if worker else 1,
        shuffled=plan.shuffled,
        drop_last=plan.drops_last,
        batch_size=int(np.clip(_BYTES_READ_AT_ONCE // max(largest, 1), 1, _SAMPLES_READ_AT_ONCE)),
        given=progress.given,
    )
    prefetch, progress.batch_size = (
        prefetch_share(catalog, share, in_worker=worker is not None),
        batch_size_of_calling_loader(),
    )
    if not (progress.epoch or topology.rank or share.worker):
        plan.log_passes()
    try:
        for draws in share.batches():
            replaced: list[str] = []
            samples = maker.samples(draws, replaced, prefetch.hints)
            prefetch.advance(draws.shape[1])
            replacements.add(len(samples), replaced)
            for sample in samples:
                progress.given += 1
                yield sample
        progress.is_finished = True
    finally:
        if plan.shuffled or topology.world_size > 1 or share.workers > 1 or stream.plain is not stream:
            shared.note_out_of_order(catalog.size if progress.is_finished else progress.given)
    if plan.shuffled:
        shared.finish_pass(progress.epoch)
