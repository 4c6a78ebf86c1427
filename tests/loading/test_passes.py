"""What each `iter()` gives in a plain loop, and where it leaves the position."""

import copy
import json
import pickle
from functools import cache
from itertools import islice

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.utils.data import DataLoader

from headrace import (
    CombinedStreamingDataset,
    HeadraceError,
    ParallelStreamingDataset,
    StreamingDataLoader,
    StreamingSampler,
    Topology,
)
from tests.ranks import Layout, layouts
from tests.topology.ranks import in_process


def flat(batches):
    return [id_ for batch in batches for id_ in batch.tolist()]


def epochs_of(loader, count):
    return [flat(loader) for _ in range(count)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 3, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_iter_is_a_whole_new_epoch(shuffle, options):
    expected = epochs_of(StreamingDataLoader(range(96), 8, shuffle=shuffle), 6)
    loader = StreamingDataLoader(range(96), 8, shuffle=shuffle, **options)
    unused = iter(loader)
    assert len(unused) == 12
    assert flat([next(iter(loader))]) == expected[0][:8]
    assert flat(loader) == expected[1]
    assert [flat(islice(loader, 7)) for _ in range(3)] == [epoch[:56] for epoch in expected[2:5]]
    assert flat(unused) == expected[5]


def test_a_shuffled_mixture_goes_on_after_a_break():
    def loader():
        return StreamingDataLoader(
            CombinedStreamingDataset([range(40), range(100, 140)], weights=[1, 1]), 4, shuffle=True
        )

    broken = loader()
    assert [id_ for _ in range(4) for id_ in flat(islice(broken, 5))] == flat(loader())


def test_a_look_from_inside_a_loop_leaves_the_loops_position():
    loader, plain = (StreamingDataLoader(range(40), 4, shuffle=True) for _ in range(2))
    for batch, expected in zip(loader, plain, strict=True):
        next(iter(loader))
        assert (batch.tolist(), loader.state_dict()) == (expected.tolist(), plain.state_dict())
    assert flat(loader) == flat(plain)


def test_two_passes_at_once_are_both_whole():
    loader = StreamingDataLoader(range(40), 4, shuffle=True)
    first, second = map(flat, zip(*zip(loader, loader, strict=True), strict=True))
    assert [first, second, flat(loader)] == epochs_of(StreamingDataLoader(range(40), 4, shuffle=True), 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_iterator_goes_on_after_a_batch_that_failed(workers):
    class Faulty(list):
        def __getitem__(self, index):
            return {n: n for n in range(12) if n not in (4, 11)}[index]

    batches, outcomes = iter(StreamingDataLoader(Faulty(range(12)), 2, num_workers=workers)), []
    for _ in range(7):
        try:
            outcomes.append(next(batches, torch.tensor([])).tolist())
        except HeadraceError:
            outcomes.append("failed")
    assert outcomes == [[0, 1], [2, 3], "failed", [6, 7], [8, 9], "failed", []]


@pytest.mark.parametrize("taken", [0, 3, 7, 10, 14])
@pytest.mark.parametrize(
    "dataset",
    [
        CombinedStreamingDataset([range(10)], weights=[1], epoch_size=7),
        ParallelStreamingDataset([range(10), range(20)], epoch_size=7, transform=sum),
    ],
)
def test_an_unshuffled_endless_dataset_resumes_as_it_would_have_gone_on(dataset, taken):
    def steps(loader):
        while True:
            yield from (batch.item() for batch in loader)

    loader, resumed = StreamingDataLoader(dataset), StreamingDataLoader(dataset)
    unbroken = list(islice(steps(StreamingDataLoader(dataset)), 28))
    assert unbroken == unbroken[:7] * 4
    first = list(islice(steps(loader), taken))
    resumed.load_state_dict(loader.state_dict())
    assert first + list(islice(steps(resumed), 28 - taken)) == unbroken
    assert [resumed.batch_at(step).item() for step in range(28)] == unbroken


@pytest.mark.parametrize("taken", [1, 9])
def test_a_samplers_state_is_refused_while_workers_have_read_ahead(taken):
    sampler = StreamingSampler(40, 4)
    loader = DataLoader(range(40), batch_sampler=sampler, num_workers=2)
    assert len(list(islice(loader, taken))) == taken
    with pytest.raises(HeadraceError, match="taken indices ahead.*StreamingDataLoader"):
        sampler.state_dict()
    assert sorted(flat(loader)) == list(range(40))
    assert (sampler.state_dict()["epoch"], sampler.state_dict()["offset"]) == (2, 0)
    next(iter(DataLoader(range(40), batch_sampler=sampler)))
    assert sampler.state_dict()["offset"] == 4


SAMPLES, GLOBAL_BATCH, STEPS = 62, 12, 5


@cache
def step_of(epoch, number):
    return sorted(StreamingSampler(SAMPLES, GLOBAL_BATCH).batch_at(epoch * STEPS + number))


class Sessions(RuleBasedStateMachine):
    """The model is a place, as (epoch, step), and what the next `iter()` does with it."""

    @initialize(layout=layouts(GLOBAL_BATCH))
    def start(self, layout):
        self.place, self.steps, self.saved = (0, 0), 0, []
        self.resume_at, self.looked = None, False
        self.build(layout)

    def build(self, layout):
        ranks = layout.nodes * layout.per_node
        options = {"global_batch_size": GLOBAL_BATCH, "accumulate_grad_batches": layout.accumulate, "shuffle": True}
        topologies = [Topology(rank, ranks, layout.per_node) for rank in range(ranks)]
        self.layout, self.loaders = (
            layout,
            [StreamingDataLoader(range(SAMPLES), topology=each, **options) for each in topologies],
        )

    def move(self, steps):
        self.place = divmod(self.place[0] * STEPS + self.place[1] + steps, STEPS)

    @rule(most=st.integers(1, STEPS + 1))
    def iterate_and_break(self, most):
        if self.resume_at:
            self.place, self.steps = self.resume_at
        elif self.place[1]:
            self.place = (self.place[0] + 1, 0)
        accumulate, count = self.layout.accumulate, min(most, STEPS - self.place[1])
        ranks = [list(islice(loader, most * accumulate)) for loader in self.loaders]
        assert {len(batches) for batches in ranks} == {count * accumulate}
        for number in range(count):
            step = [batch for batches in ranks for batch in batches[number * accumulate :][:accumulate]]
            assert sorted(flat(step)) == step_of(*self.place)
            self.move(1)
        self.steps += count
        if most * accumulate > 1 or self.looked:
            self.resume_at = None
        self.looked = True

    @rule(steps=st.integers(1, 12))
    def skip(self, steps):
        for loader in self.loaders:
            loader.skip(steps)
        self.move(steps)
        self.resume_at, self.looked = (self.place, self.steps), False

    @rule()
    def save(self):
        self.saved.append((json.dumps(self.loaders[0].state_dict()), self.place, self.steps))

    @precondition(lambda self: self.saved)
    @rule(choice=st.data(), layout=st.none() | layouts(GLOBAL_BATCH))
    def load_on_any_topology(self, choice, layout):
        text, self.place, self.steps = choice.draw(st.sampled_from(self.saved))
        if layout:
            self.build(layout)
        for loader in self.loaders:
            loader.load_state_dict(json.loads(text))
        self.resume_at, self.looked = (self.place, self.steps), False

    @rule(clone=st.sampled_from([copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]))
    def go_on_with_copies(self, clone):
        self.loaders = list(map(clone, self.loaders))

    @precondition(lambda self: self.layout == Layout())
    @rule()
    def iterate_in_a_fork(self):
        assert in_process(lambda: flat(self.loaders[0])) == flat(copy.deepcopy(self.loaders[0]))

    @invariant()
    def all_ranks_are_where_the_model_is(self):
        for loader in self.loaders:
            state = loader.state_dict()
            assert (state["epoch"], state["offset"] // GLOBAL_BATCH, state["step"]) == (*self.place, self.steps)
        assert sorted(self.loaders[0].batch_at(self.steps).tolist()) == step_of(*self.place)


TestSessions = Sessions.TestCase
TestSessions.settings = settings(max_examples=40, stateful_step_count=15)
