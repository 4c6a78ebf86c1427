"""Weights by step, by name and by tokens."""

import json
import logging
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import Buckets, CombinedStreamingDataset, HeadraceError, StreamingDataset, TokensLoader
from tests.ranks import Layout, layouts
from tests.samples import write
from tests.shapes.support import documents, loaders_of, named, run, samples_of, seen_in, steps_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = {"a": 5000, "b": 300, "c": 40}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    sources = {name: StreamingDataset(write(folder / name, range(n)), transform=named) for name, n in SIZES.items()}

    def make(weights, names="abc", **options):
        return CombinedStreamingDataset({name: sources[name] for name in names}, weights=weights, **options)

    return make


def shares_at(plan, curve, step):
    low, high = max(key for key in plan if key <= step), min((key for key in plan if key > step), default=None)
    first, last = (np.array(plan[key]) / sum(plan[key]) for key in (low, low if high is None or not curve else high))
    way = 0 if high is None else (step - low) / (high - low)
    return first + (last - first) * (way if curve == "linear" else (1 - math.cos(math.pi * way)) / 2)


def counts_in(steps):
    return np.array([[sum(each[0] == name for each in step.samples) for name in SIZES] for step in steps])


def check_passes(steps):
    """No sample comes twice in a pass, and a small source's passes are whole."""
    counts = Counter(sample for step in steps for sample in step.samples)
    assert max(counts.values()) == 1
    for name in "bc":
        passes = Counter(number for source, number, _ in counts if source == name)
        assert all(passes[number] == SIZES[name] for number in range(len(passes) - 1))


WEIGHTS = st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(data=st.data(), curve=st.sampled_from([None, "linear", "cosine"]), shuffle=st.booleans())
def test_the_mix_follows_the_plan_on_any_topology_and_after_any_resume(mixed, data, curve, shuffle):
    plan = data.draw(st.dictionaries(st.integers(1, 45), WEIGHTS, min_size=1, max_size=3)) | {0: data.draw(WEIGHTS)}
    dataset, options = mixed(plan, interpolate=curve, epoch_size=500), {"global_batch_size": 24, "shuffle": shuffle}
    steps = run(dataset, 50, data.draw(layouts()), drop_last=True, **options)
    wanted = [np.mean([shares_at(plan, curve, step + n / 8 + 1 / 16) for n in range(8)], axis=0) for step in range(50)]
    assert np.abs(counts_in(steps).cumsum(axis=0) - 24 * np.cumsum(wanted, axis=0)).max() < 16
    assert not counts_in(steps)[np.array(wanted) == 0].any()
    check_passes(steps)
    stop = data.draw(st.integers(1, 49))
    resumed = loaders_of(dataset, data.draw(layouts()), steps[stop - 1].state, drop_last=True, **options)
    assert [sorted(resumed[0].batch_at(step)) for step in (0, 49)] == [steps[0].samples, steps[49].samples]
    resumed = steps_of(resumed, 50 - stop)
    assert (samples_of(resumed), resumed[-1].state) == (samples_of(steps[stop:]), steps[-1].state)
    assert [count for count, _ in seen_in(steps[-1].state)] == sorted(filter(None, counts_in(steps).sum(axis=0)))


@pytest.mark.parametrize("curve", ["linear", "cosine"])
def test_rounding_does_not_add_up_and_the_state_does_not_grow(mixed, curve):
    dataset = mixed({0: [1000, 1, 0], 100_000: [1, 1, 1]}, interpolate=curve, epoch_size=10**9)
    (loader,) = loaders_of(dataset, global_batch_size=1000)
    counts = loader.batch_at(0) and loader.session.stream.counts(0, 0, 10**8)
    assert np.abs(counts - 10**8 * (np.array([1000, 1, 0]) / 1001 + 1 / 3) / 2).max() < 20
    assert len(json.dumps(loader.state_dict())) < 2000


def test_keys_count_steps_under_a_ramp_and_skips(mixed, caplog):
    dataset = mixed({"0": {"a": 1, "b": 0, "c": 0}, "10": {"b": 1, "c": 0, "a": 0}})
    (loader,) = loaders_of(dataset, global_batch_size={0: 4, 6: 30})
    loader.skip(3)
    with caplog.at_level(logging.INFO, "headrace"):
        steps = steps_of([loader], 12)
    assert [{each[0] for each in step.samples} for step in steps] == [{"a"}] * 10 + [{"b"}] * 2
    assert "At step 10, after 144 samples, the weights are [0.0, 1.0, 0.0]" in caplog.text
    assert "At step 6, after 24 samples, the global batch is 30" in caplog.text


def test_another_batch_size_in_an_anneal_keeps_its_steps(mixed):
    plan = {0: [1, 0, 0], 40: [0, 1, 0]}
    dataset = mixed(plan, interpolate="linear")
    steps = run(dataset, 20, global_batch_size=100)
    steps += run(dataset, 22, state=steps[-1].state, global_batch_size=200)
    shares = counts_in(steps)[:, 1] / counts_in(steps).sum(axis=1)
    assert np.abs(shares[:40] - (np.arange(40) + 0.5) / 40).max() < 0.08
    assert shares[40:].tolist() == [1, 1]
    check_passes(steps)


@pytest.mark.parametrize("earlier", [[3, 1, 0], {0: [3, 1, 0], 15: [1, 1, 1]}])
def test_a_plan_that_is_changed_ahead_gives_the_steps_of_one_that_never_was(mixed, earlier):
    plan, options = {0: [3, 1, 0], 12: [3, 1, 0], 20: [0, 1, 1]}, {"global_batch_size": 24}
    state = run(mixed(earlier, epoch_size=999), 10, **options)[-1].state
    changed = mixed({step: each[::-1] for step, each in plan.items()}, "cba", interpolate="cosine", epoch_size=999)
    unbroken = run(mixed(plan, interpolate="cosine", epoch_size=999), 25, **options)
    assert samples_of(run(changed, 15, Layout(2), state, **options)) == samples_of(unbroken[10:])


def test_the_past_of_a_plan_is_fixed(mixed):
    def resume(plan, curve="linear", names="ab"):
        return run(mixed(plan, names, interpolate=curve), 9, state=steps[-1].state, global_batch_size=50)

    steps = run(mixed({0: [1, 0], 20: [0, 1]}, "ab", interpolate="linear"), 10, global_batch_size=50)
    for plan, curve in [
        ({0: [1, 1], 20: [0, 1]}, "linear"),
        ({0: [1, 0], 30: [0, 1]}, "linear"),
        ({0: [1, 0], 20: [0, 1]}, None),
    ]:
        with pytest.raises(HeadraceError, match=r"at step 10, and its run had .* add one for step 10"):
            resume(plan, curve)
    ended = resume({0: [1, 0, 0], 10: [1, 1, 0], 14: [0, 0, 1]}, names="abc")
    assert counts_in(ended)[4:, 2].tolist() == [50] * 5
    check_passes(steps + ended)
    assert counts_in(resume([1], None, "a"))[:, 0].tolist() == [50] * 9


def test_with_buckets_the_mix_changes_around_its_step(mixed):
    dataset, options = mixed({0: [1, 1, 0], 30: [0, 1, 3]}), {"buckets": Buckets(sizes={"a": 30, "b": 10, "c": 6})}
    steps = run(dataset, 80, **options)
    sources = [step.samples[0][0] for step in steps]
    assert 27 <= sources.index("c") <= 33
    assert "a" not in sources[33:]
    for stop in (12, 29, 31, 60):
        assert samples_of(run(dataset, 15, Layout(3), steps[stop - 1].state, **options)) == samples_of(
            steps[stop:][:15]
        )


@pytest.mark.parametrize("buckets", [None, Buckets()])
def test_weights_can_count_tokens(tmp_path, buckets):
    lengths = np.random.default_rng(0).integers(1, 20, 500)
    short = StreamingDataset(write(tmp_path, documents(lengths), tokens=True), transform=named)
    blocks = StreamingDataset(tmp_path, item_loader=TokensLoader(40), transform=named)
    dataset = CombinedStreamingDataset({"short": short, "blocks": blocks}, weights=[1, 3], weight_by="tokens")
    steps = run(dataset, 100, global_batch_size=20, buckets=buckets)
    tokens = Counter()
    for name, _, index in (sample for step in steps for sample in step.samples):
        tokens[name] += lengths[index] if name == "short" else 40
    assert tokens["blocks"] / tokens["short"] == pytest.approx(3, rel=0.05)
    assert sorted(count for _, count in seen_in(steps[-1].state)) == sorted(tokens.values())


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({5: [1, 1, 1]}, {}, "no entry for step 0"),
        ({0: [1, 1, 1], 9: [1, 1]}, {}, r"weights\[9\] must be a list of 3 numbers"),
        ({0: [1, 1, 1], 9: [0, 0, 0]}, {}, r"weights\[9\] are zero"),
        ({0: [1, 1, 1], -1: [1, 1, 1]}, {}, "A step in weights"),
        ({"a": 1, "b": 1, "d": 1}, {}, r"names \['a', 'b', 'd'\], but the sources' names are"),
        ({0: 1, 1: 1, 2: 1}, {}, "For steps, give"),
        ([1, 1, 1], {"interpolate": "linear"}, "two steps or more"),
        ({0: [1, 1, 1]}, {"interpolate": "cubic"}, "interpolate must be one of"),
        (None, {"weight_by": "tokens"}, "Give weights too"),
        ([1, 1, 1], {"weight_by": "tokens"}, "has no 'len'"),
    ],
)
def test_bad_input(mixed, weights, options, message):
    with pytest.raises(HeadraceError, match=message):
        mixed(weights, **options)
