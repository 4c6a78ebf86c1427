"""Buckets, ramps and ceilings on any topology, against loops over plain lists."""

import math
from bisect import bisect_left
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from headrace import Buckets, CombinedStreamingDataset, HeadraceError, Shuffle, StreamingDataLoader, StreamingDataset
from tests.ranks import Layout
from tests.samples import write
from tests.shapes.support import documents, loaders_of, named, run, samples_of, seen_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNG = np.random.default_rng(0)
LENGTHS = {name: RNG.lognormal(2.5, 0.7, size).astype(int).clip(1, 60) for name, size in (("a", 420), ("b", 180))}
LAYOUTS = st.builds(Layout, st.integers(1, 4), st.integers(1, 3), st.integers(1, 2))
SHUFFLES = st.sampled_from([True, False, Shuffle(lanes=4, window=2, run_bytes=200)])
QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    paths = {name: write(folder / name, documents(each), tokens=True) for name, each in LENGTHS.items()}
    return {name: StreamingDataset(path, name=name, transform=named) for name, path in paths.items()}


def data_of(sources, kind):
    if kind == "one":
        return sources["a"]
    return CombinedStreamingDataset(sources, weights={"a": 1, "b": 2} if kind == "weighted" else None)


def length_of(sample):
    return LENGTHS[sample[0]][sample[2]]


def epochs_in_order(dataset, shuffle):
    """The ordinary order, from a loader that has none of these features."""
    loader = StreamingDataLoader(dataset, len(dataset), shuffle=shuffle, collate_fn=list, drop_last=False)
    return (next(iter(loader)) for _ in count())


def bucketed(epochs, bucket_of, sizes, *, moves_up, drop_last, carries_on):
    waiting = {bucket: [] for bucket in sorted(sizes)}
    for epoch in epochs:
        for sample in epoch:
            own = waiting[bucket := bucket_of(sample)]
            own.append(sample)
            if len(own) == sizes[bucket]:
                yield sorted(own)
                own.clear()
        if carries_on:
            continue
        left, present = [], sorted(set(map(bucket_of, epoch)))
        for bucket in present:
            left, waiting[bucket] = left + waiting[bucket], []
            while len(left) >= sizes[bucket]:
                yield sorted(left[: sizes[bucket]])
                del left[: sizes[bucket]]
            if left and (not moves_up or bucket == present[-1]):
                yield from [] if drop_last else [sorted(left)]
                left = []


def without_repeats(steps):
    """A short step repeats samples, so that every rank has a batch."""
    return [step.samples if len(step.samples) == step.totals.samples else sorted(set(step.samples)) for step in steps]


def check_run(dataset, expected, data, options):
    """On one topology, and from any step on another."""
    layouts, stop = (data.draw(LAYOUTS), data.draw(LAYOUTS)), data.draw(st.integers(1, len(expected) - 1))
    if options.get("batch_size") or getattr(options.get("buckets"), "device_budget", None):
        layouts = [each._replace(accumulate=1) for each in layouts]
    try:
        steps = run(dataset, len(expected), layouts[0], **options)
        resumed = run(dataset, len(expected) - stop, layouts[1], steps[stop - 1].state, **options)
    except HeadraceError as error:
        assume("can't give" not in str(error) and "would count twice" not in str(error))
        raise
    assert without_repeats(steps) == expected
    assert without_repeats(resumed) == expected[stop:]
    assert resumed[-1].state == steps[-1].state
    for step, samples in zip(steps, expected, strict=True):
        assert step.totals.samples == len(samples)
        assert max(map(len, step.batches)) - min(map(len, step.batches)) <= 1
    (alone,) = loaders_of(dataset, state=steps[stop - 1].state, **options)
    for step in (0, stop - 1, stop, len(expected) - 1):
        assert sorted(alone.batch_at(step)) == expected[step]
    by_source = Counter(source for step in expected for source, _, _ in step)
    assert [samples for samples, _ in seen_in(steps[-1].state)] == sorted(by_source.values())
    return steps


@QUICK
@given(data=st.data(), kind=st.sampled_from(["one", "two", "weighted"]), shuffle=SHUFFLES, drop_last=st.booleans())
def test_buckets(sources, data, kind, shuffle, drop_last):
    dataset, options = data_of(sources, kind), {"shuffle": shuffle, "drop_last": drop_last}
    way = data.draw(st.sampled_from(["sizes", "budget", "value", "source"]))
    bounds = [*sorted(data.draw(st.sets(st.integers(1, 59), max_size=5))), 60]
    device_budget = data.draw(st.sampled_from([None, 130, 500]))
    if way == "sizes":
        sizes = dict(enumerate(data.draw(st.integers(24, 50)) for _ in bounds))
        options["buckets"] = Buckets(bounds=bounds, sizes=list(sizes.values()), device_budget=device_budget)
    elif way == "budget":
        bounds = [each for each in bounds if each > 10]
        sizes = {number: 1500 // bound // 4 * 4 for number, bound in enumerate(bounds)}
        options["buckets"] = Buckets(bounds=bounds, budget=1500, multiple_of=4, device_budget=device_budget)
    else:
        sizes = dict.fromkeys(range(3) if way == "value" else "ab", 29)
        options["buckets"] = Buckets(lambda tokens: len(tokens) % 3) if way == "value" else Buckets()
        options |= {"global_batch_size": 29, "batch_size": data.draw(st.sampled_from([None, 2, 5]))}
    keys = {"value": lambda each: length_of(each) % 3, "source": lambda each: each[0]}
    bucket_of = keys.get(way, lambda each: bisect_left(bounds, length_of(each)))
    rules = {"moves_up": way not in keys, "drop_last": drop_last, "carries_on": kind == "weighted" and bool(shuffle)}
    expected = list(islice(bucketed(epochs_in_order(dataset, shuffle), bucket_of, sizes, **rules), 45))

    steps = check_run(dataset, expected, data, options)
    if way not in keys:
        assert [step.totals.length for step in steps] == [sum(map(length_of, each)) for each in expected]
        assert sum(tokens for _, tokens in seen_in(steps[-1].state)) == sum(step.totals.length for step in steps)
        padded = [len(batch) * max(map(length_of, batch)) for step in steps for batch in step.batches]
        assert max(padded) <= (device_budget or math.inf)
    if shuffle or kind != "weighted":
        assert max(Counter(sample for step in expected for sample in step).values()) == 1


def ramped(epochs, ramp, *, drop_last, is_endless):
    step, left = 0, []
    for epoch in epochs:
        left, room = (left if is_endless else []) + epoch, len(epoch)
        while room >= (size := ramp[max(key for key in ramp if key <= step)]) or (room and not drop_last):
            taken, left = left[: min(size, room)], left[min(size, room) :]
            yield sorted(taken)
            step, room = step + 1, room - len(taken)
            if drop_last and room < size:
                break


@QUICK
@given(data=st.data(), kind=st.sampled_from(["one", "two", "weighted"]), shuffle=SHUFFLES, drop_last=st.booleans())
def test_ramps_and_ceilings(sources, data, kind, shuffle, drop_last):
    dataset, sizes = data_of(sources, kind), st.integers(24, 130)
    ramp = data.draw(st.dictionaries(st.integers(1, 25), sizes, max_size=4)) | {0: data.draw(sizes)}
    ceiling = data.draw(st.sampled_from([2, 3, 16, *[None] * (len(ramp) > 1)]))
    rules = {"drop_last": drop_last, "is_endless": kind == "weighted" and bool(shuffle)}
    expected = list(islice(ramped(epochs_in_order(dataset, shuffle), ramp, **rules), 30))
    options = {"global_batch_size": ramp, "batch_size": ceiling, "shuffle": shuffle, "drop_last": drop_last}
    steps = check_run(dataset, expected, data, options)
    assert max(len(batch) for step in steps for batch in step.batches) <= (ceiling or math.inf)


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8])
def test_a_ceiling_takes_the_fewest_batches(sources, ranks):
    (step,) = run(sources["a"], 1, Layout(ranks), global_batch_size=64, batch_size=6)
    assert len(step.batches) == ranks * math.ceil(64 / (ranks * 6))


@pytest.mark.parametrize("kind", ["one", "weighted"])
def test_workers_skips_and_parts_agree_with_plain_iteration(sources, kind):
    dataset, options = data_of(sources, kind), {"buckets": Buckets(budget=700, device_budget=150)}
    steps = run(dataset, 40, Layout(2), **options)
    with_workers = run(dataset, 40, Layout(2), num_workers=3, persistent_workers=True, **options)
    assert with_workers == steps

    loader = loaders_of(dataset, Layout(2), steps[20].state, **options)[0]
    for number in (3, 33):
        parts = [loader.batch_at(number, part) for part in range(len(steps[number].batches))]
        assert parts == steps[number].batches[::2] + steps[number].batches[1::2]

    (loader,) = loaders_of(dataset, state=steps[4].state, **options)
    loader.skip(25)
    assert samples_of(run(dataset, 5, Layout(3), loader.state_dict(), **options)) == samples_of(steps[30:35])
    assert seen_in(loader.state_dict()) == seen_in(steps[4].state)
