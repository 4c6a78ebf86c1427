"""All the ranks of a run, in one process."""

import json
from typing import NamedTuple

import numpy as np

from headrace import StreamingDataLoader, Topology, get_sample_info
from tests.ranks import Layout


class Step(NamedTuple):
    batches: list
    """The samples of each, over all ranks."""
    totals: tuple
    state: dict

    @property
    def samples(self):
        return sorted(sample for batch in self.batches for sample in batch)


def named(_):
    """A transform that gives a sample's source, pass and index."""
    info = get_sample_info()
    return info.source, info.epoch, info.index


def loaders_of(dataset, layout=Layout(), state=None, **options):  # noqa: B008
    ranks, loaders = layout.nodes * layout.per_node, []
    options = {"collate_fn": list, "accumulate_grad_batches": layout.accumulate, "shuffle": True} | options
    for rank in range(ranks):
        loaders.append(StreamingDataLoader(dataset, topology=Topology(rank, ranks, layout.per_node), **options))
        if state:
            loaders[-1].load_state_dict(json.loads(json.dumps(state)))
    return loaders


def steps_of(loaders, count):
    """It checks what holds for every run: ranks agree on where steps end, and `len` is what a whole epoch yields."""
    steps, batches = [], []
    while True:
        lengths, is_whole, yielded = set(map(len, loaders)), not loaders[0].state_dict()["offset"], 0
        is_whole &= "recut" not in loaders[0].state_dict()["sources"] and not loaders[0].session.batching.skips
        for each in zip(*loaders, strict=True):
            batches, yielded = [*batches, *each], yielded + 1
            ((ends_step, totals),) = {(loader.ends_step, loader.step_totals) for loader in loaders}
            if ends_step:
                (state,) = {json.dumps(loader.state_dict()) for loader in (loaders[0], loaders[-1])}
                steps, batches = [*steps, Step(batches, totals, json.loads(state))], []
                if len(steps) == count:
                    return steps
        assert not batches
        assert lengths == {yielded} or not is_whole


def run(dataset, count, layout=Layout(), state=None, **options):  # noqa: B008
    return steps_of(loaders_of(dataset, layout, state, **options), count)


def samples_of(steps):
    return [step.samples for step in steps]


def documents(lengths, first=0):
    return [np.full(length, first + number, np.int32) for number, length in enumerate(lengths)]


def seen_in(state):
    return sorted((samples, tokens) for _, samples, tokens in json.loads(state["sources"])["seen"])
