import json
import logging
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from headrace import (
    Buckets,
    CombinedStreamingDataset,
    HeadraceError,
    PadCollate,
    ParallelStreamingDataset,
    StreamingDataLoader,
    StreamingDataset,
    Topology,
)
from headrace.order.views import Whole
from headrace.prefetcher.planner import Planner
from headrace.prefetcher.work import Order, PrefetchWork, Target, scheduled_epochs
from tests.prefetcher.test_pieces import Listener
from tests.ranks import Layout
from tests.samples import write
from tests.shapes.support import documents, loaders_of, named, run, samples_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LENGTHS = np.random.default_rng(0).lognormal(4, 1, 3000).astype(int).clip(1, 900)
BUDGET = {"buckets": Buckets(budget=4000)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("documents"), documents(LENGTHS), tokens=True)


@pytest.fixture
def dataset(folder):
    return StreamingDataset(folder, name="a", transform=named)


def indices_of(steps):
    return [[index for _, _, index in step.samples] for step in steps]


def rest_of_epoch(dataset, state=None, **options):
    (loader,) = loaders_of(dataset, state=state, **options)
    return [[index for _, _, index in batch] for batch in loader]


def test_a_budget_holds_with_little_padding_and_few_shapes(folder):
    loader = StreamingDataLoader(StreamingDataset(folder), shuffle=True, collate_fn=PadCollate(-1), **BUDGET)
    batches = list(loader)
    assert max(each.numel() for each in batches) <= 4000
    assert all(len(each) % 8 == 0 or len(each) < 8 for each in batches)
    assert len({len(each) for each in batches}) <= 32
    assert sum((each < 0).sum() for each in batches) / sum(each.numel() for each in batches) < 0.15
    assert len(LENGTHS) - sum(map(len, batches)) < 4000 // 900


def test_one_very_long_sample_does_not_shrink_the_other_steps():
    lengths = [*LENGTHS.clip(max=200), 4000]
    loader = StreamingDataLoader(lengths, buckets=Buckets(int, budget=4000, multiple_of=1), drop_last=False)
    assert len(loader) < 1.25 * sum(lengths) / 4000 + 32
    assert sum(len(batch) == 1 for batch in loader) < 20


def test_seconds_from_a_field_and_shapes_from_an_array(tmp_path):
    seconds = np.random.default_rng(0).uniform(0.5, 9.5, 400)
    clips = StreamingDataset(write(tmp_path, [{"id": n, "seconds": each} for n, each in enumerate(seconds.tolist())]))
    loader = StreamingDataLoader(clips, buckets=Buckets("seconds", budget=60.0), shuffle=True)
    for batch in loader:
        assert len(batch["id"]) * batch["seconds"].max() <= 60
        assert loader.step_totals == (len(batch["id"]), pytest.approx(batch["seconds"].sum().item()))
    shapes = np.array(["tall", "wide", "square"])[np.arange(400) % 3]
    loader = StreamingDataLoader(
        clips, buckets=Buckets(shapes, sizes={"tall": 5, "wide": 7, "square": 9}), shuffle=True
    )
    assert {(len(each["id"]), *set(shapes[each["id"]])) for each in loader} == {(5, "tall"), (7, "wide"), (9, "square")}
    assert loader.step_totals.length is None


@pytest.mark.parametrize("as_stored", [list, tuple, np.array])
def test_a_pair_is_one_value(as_stored):
    rows = [{"size": as_stored([n % 2, n % 3]), "n": n} for n in range(60)]
    sizes = {(high, wide): 5 for high in range(2) for wide in range(3)}
    loader = StreamingDataLoader(rows, buckets=Buckets("size", sizes=sizes), shuffle=True)
    assert [len(set((batch["n"] % 6).tolist())) for batch in loader] == [1] * 12


@pytest.mark.parametrize("by", [None, "input_ids", "audio"])
@pytest.mark.parametrize("is_stored", [True, False])
def test_the_length_of_a_field_beside_others(by, is_stored, tmp_path):
    rows = [{"text": "x", "input_ids": [1] * n, "audio": np.zeros(n), "n": n} for n in LENGTHS[:200].tolist()]
    dataset = StreamingDataset(write(tmp_path, rows)) if is_stored else rows
    loader = StreamingDataLoader(dataset, buckets=Buckets(by, budget=2000), collate_fn=list)
    assert all(loader.step_totals.length == sum(row["n"] for row in batch) for batch in loader)


def test_litdatas_per_stream_keeps_sources_apart():
    mixture = CombinedStreamingDataset([[0] * 50, [1] * 30], 42, [1, 3], False, "per_stream")
    batches = [batch.tolist() for batch in StreamingDataLoader(mixture, batch_size=4)]
    assert [len(set(each)) for each in batches] == [1] * len(batches)
    assert Counter(value for batch in batches for value in batch) == pytest.approx({0: 10, 1: 30}, abs=2)
    with pytest.raises(HeadraceError, match="Use a StreamingDataLoader"):
        next(iter(mixture))


def test_fixed_shapes_with_a_mask(folder):
    dataset, shapes, ids = StreamingDataset(folder).select(range(500)), set(), []
    options = {
        "buckets": Buckets(bounds=[50, 200, 900], sizes=[40, 10, 4]),
        "collate_fn": PadCollate(),
        "pad_last": True,
    }
    for rank in range(3):
        for batch in StreamingDataLoader(dataset, topology=Topology(rank, 3), **options):
            shapes.add(tuple(batch["data"].shape))
            ids += batch["data"][batch["sample_mask"], 0].tolist()
    assert shapes == {(14, 50), (4, 200), (2, 900)}
    assert sorted(ids) == list(range(500))
    longer = StreamingDataset(folder, transform=lambda tokens: np.append(tokens, 0))
    with pytest.raises(HeadraceError, match="shapes are fixed at its bucket's bound"):
        list(StreamingDataLoader(longer, **options))


def test_an_exclusion_at_a_resume_moves_nothing_else(dataset):
    options = {"buckets": Buckets(bounds=[30, 100, 900], sizes=[60, 30, 8])}
    steps = run(dataset, 60, **options)
    bad = {index for step in indices_of(steps[20:]) for index in step[:2]}
    resumed = run(dataset.exclude(sorted(bad)), 40, Layout(3), steps[19].state, **options)
    for before, after in zip(indices_of(steps[20:]), indices_of(resumed), strict=True):
        assert len(after) == len(before)
        assert set(before) - bad <= set(after)
        assert not bad & set(after)
        assert len(set(np.searchsorted([30, 100], LENGTHS[before + after]))) == 1


@pytest.mark.parametrize("shuffle", [True, False])
def test_excluded_samples_may_be_too_long_or_a_whole_bucket(dataset, shuffle):
    view = dataset.exclude(np.flatnonzero(LENGTHS > 100))
    options = {"buckets": Buckets(bounds=[30, 100, 200], sizes=[60, 30, 8]), "shuffle": shuffle, "drop_last": False}
    (loader,) = loaders_of(view, **options)
    steps = rest_of_epoch(view, **options)
    assert sorted(index for step in steps for index in step) == np.flatnonzero(LENGTHS <= 100).tolist()
    assert len(loader) == len(steps)


def test_a_resampled_epoch_is_its_expected_steps(dataset):
    view = dataset.resample(np.where(LENGTHS > 100, 5.0, 1.0))
    options = {"buckets": Buckets(bounds=[100, 900], sizes=[50, 10])}
    long = 5 * np.sum(LENGTHS > 100) / (5 * np.sum(LENGTHS > 100) + np.sum(LENGTHS <= 100))
    expected = int(3000 * (long / 10 + (1 - long) / 50))
    steps = run(view, 2 * expected + 5, **options)
    assert [step.state["epoch"] for step in steps].index(1) == expected - 1
    assert (
        samples_of(run(view, 20, Layout(2), steps[expected - 9].state, **options))
        == samples_of(steps)[expected - 8 :][:20]
    )


def test_a_run_keeps_its_bounds_after_an_append(tmp_path):
    write(tmp_path, documents(LENGTHS[:1000]), tokens=True)
    first = StreamingDataset(tmp_path, transform=named)
    state, rest = run(first, 10, **BUDGET)[-1].state, rest_of_epoch(first, **BUDGET)[10:]
    write(tmp_path, documents(LENGTHS[:1000]), documents([3, 2000] * 200), tokens=True)
    (loader,) = loaders_of(StreamingDataset(tmp_path, transform=named), state=state, **BUDGET)
    resumed = [[index for _, _, index in batch] for batch in loader]
    assert resumed[: len(rest)] == rest
    assert sum(map(len, loader)) > 1398


def test_another_batch_size_loses_no_waiting_sample(dataset):
    options = {"buckets": Buckets(lambda tokens: len(tokens) % 5), "drop_last": False}
    before = run(dataset, 12, global_batch_size=100, **options)
    after = rest_of_epoch(dataset, before[-1].state, global_batch_size=7, **options)
    assert sorted(index for step in indices_of(before) + after for index in step) == list(range(3000))


@pytest.mark.parametrize("other", [{"buckets": Buckets(bounds=[77, 900], budget=4000)}, {"global_batch_size": 1}])
def test_other_buckets_drop_what_waited_and_say_so(dataset, other, caplog):
    before = run(dataset, 30, **BUDGET)
    with caplog.at_level(logging.INFO, "headrace"):
        after = rest_of_epoch(dataset, before[-1].state, **other)
    given = [index for step in indices_of(before) + after for index in step]
    waited = before[-1].state["offset"] - sum(len(step.samples) for step in before)
    assert f"the {waited:,} samples that were waiting in the old buckets are dropped" in caplog.text
    assert len(set(given)) == len(given) > 3000 - waited - 4
    with pytest.raises(HeadraceError, match=f"{waited:,} samples were waiting .* drop_last=True"):
        loaders_of(dataset, state=before[-1].state, drop_last=False, **other)


def test_other_weights_and_sources_keep_the_waiting_samples(folder):
    def mixture(**weights):
        sources = {name: StreamingDataset(folder, transform=named).select(range(600)) for name in weights}
        return CombinedStreamingDataset(sources, weights=weights)

    options = {"buckets": Buckets(bounds=[30, 100, 900], sizes=[20, 15, 10])}
    steps = run(mixture(a=1, b=1), 10, **options)
    steps += run(mixture(c=1, b=1, a=3), 10, Layout(2), steps[-1].state, **options)
    steps += run(mixture(a=1, c=1), 150, Layout(3), steps[-1].state, **options)
    counts = Counter(sample for step in steps for sample in step.samples)
    assert max(counts.values()) == 1
    assert all((name, 0, index) in counts for name in "ac" for index in range(600))
    assert not any(name == "b" for step in steps[20:] for name, _, _ in step.samples)


def test_the_state_goes_through_a_distributed_checkpoint(dataset, tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    steps = run(dataset, 12, **BUDGET)
    checkpoint.save({"data": loaders_of(dataset, state=steps[5].state, **BUDGET)[0]}, checkpoint_id=tmp_path)
    (loader,) = loaders_of(dataset, **BUDGET)
    checkpoint.load({"data": loader}, checkpoint_id=tmp_path)
    assert sorted(next(iter(loader))) == steps[6].samples
    torch.save(Buckets(len, budget=5), tmp_path / "buckets.pt")
    assert torch.load(tmp_path / "buckets.pt").budget == 5


@pytest.mark.parametrize(
    ("key", "value"),
    [("filling", [0, 5, 1]), ("filling", ["x"]), ("sizes", [1]), ("buckets", [1]), ("ramp", [[3, 1]]), ("seen", [[1]])],
)
def test_a_damaged_state_is_refused(dataset, key, value):
    state = run(dataset, 3, **BUDGET)[-1].state
    state["sources"] = json.dumps(json.loads(state["sources"]) | {key: value})
    with pytest.raises(HeadraceError, match="damaged"):
        loaders_of(dataset, state=state, **BUDGET)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"buckets": Buckets(bounds=[500])}, rf"{sum(LENGTHS > 500)} sample.* last bound, 500. The longest is"),
        (lambda: {"buckets": Buckets(budget=800)}, rf"{sum(LENGTHS > 800)} sample.*than budget.*{LENGTHS.argmax()}"),
        (lambda: {"buckets": Buckets(budget=8000, device_budget=800)}, "longer than device_budget"),
        (lambda: {"buckets": Buckets(np.arange(3000))}, "3,000 distinct values, such as"),
        (lambda: {"buckets": Buckets(np.arange(30))}, "each of the 3,000 samples"),
        (lambda: {"buckets": Buckets(np.full(3000, np.nan), budget=9)}, "NaN for 3,000"),
        (lambda: {"buckets": Buckets(-LENGTHS, budget=9)}, "by is -900 for sample"),
        (lambda: {"buckets": Buckets(["x"] * 3000, budget=9)}, "must give numbers"),
        (lambda: {"buckets": Buckets(list, budget=9)}, "must give numbers"),
        (
            lambda: {"buckets": Buckets(budget=4000, device_budget=900), "topology": Topology(0, 3)},
            "2 samples in a batch, with device_budget=1,800",
        ),
        (lambda: {"buckets": Buckets("nothing")}, "nothing"),
        (
            lambda: {**BUDGET, "topology": Topology(0, 6)},
            r"A step of 4 sample\(s\), in the bucket up to 900, .* 6 rank",
        ),
        (lambda: {**BUDGET, "batch_size": 4}, "leave out batch_size"),
        (lambda: {"buckets": Buckets(), "global_batch_size": {0: 2, 5: 4}}, "one number"),
        (lambda: {"buckets": Buckets(bounds=[900], sizes=[5000]), "shuffle": True}, "fill no step"),
        (lambda: {"buckets": Buckets(bounds=[9, 9])}, "must ascend"),
        (lambda: {"buckets": Buckets(bounds=[9, 900], sizes=[4])}, "each of the 2 bounds"),
        (lambda: {"buckets": Buckets(bounds=[900], sizes=[4], budget=999)}, "not both"),
        (lambda: {"buckets": Buckets(budget="4k")}, "number above 0"),
        (lambda: {"buckets": Buckets(device_budget=900)}, "needs budget= or bounds="),
        (lambda: {"buckets": Buckets(LENGTHS % 2, sizes={0: 4})}, "no entry for 1 bucket"),
        (lambda: {"buckets": "len"}, "must be a headrace.Buckets"),
        (lambda: {"global_batch_size": {5: 8}}, "no entry for step 0"),
        (lambda: {"global_batch_size": {0: 8, "0": 4}}, "each step once"),
        (lambda: {"global_batch_size": {0: 8, "1e3": 4}}, "A step in global_batch_size must be a whole number"),
        (lambda: {"global_batch_size": {0: 2, 9: 8}, "topology": Topology(0, 4)}, "A step of 2 sample.* 4 rank"),
        (lambda: {"global_batch_size": 8, "batch_size": 1, "topology": Topology(0, 3)}, "Allow one device 2 samples"),
        (lambda: {"global_batch_size": 8, "batch_size": 2, "accumulate_grad_batches": 2}, "Leave it out"),
    ],
)
def test_bad_input(dataset, make, message):
    with pytest.raises(HeadraceError, match=message):
        StreamingDataLoader(dataset, **make())


def test_tuples_have_no_buckets(dataset):
    with pytest.raises(HeadraceError, match="join"):
        StreamingDataLoader(ParallelStreamingDataset([dataset]), **BUDGET)


def test_a_resume_may_change_only_the_ramp_ahead(dataset):
    state = run(dataset, 10, global_batch_size={0: 4, 5: 8, 20: 16})[-1].state
    steps = run(dataset, 4, state=state, global_batch_size={"0": 4, "5": 8, "12": 6})
    assert [step.totals.samples for step in steps] == [8, 8, 6, 6]
    with pytest.raises(HeadraceError, match=r"8 samples in step 5, .* says 4.* add one for step 10"):
        run(dataset, 1, state=state, global_batch_size={0: 4, 6: 8})
    state = run(dataset, 10, global_batch_size=4)[-1].state
    assert run(dataset, 1, state=state, global_batch_size={0: 4, 10: 9})[0].totals.samples == 9
    with pytest.raises(HeadraceError, match="4 samples in step 9"):
        run(dataset, 1, state=state, global_batch_size={0: 4, 9: 9})


def test_a_node_fetches_only_the_sample_where_a_step_gives_it_a_neighbours(tmp_path, monkeypatch):
    def hinted(node):
        dataset = StreamingDataset(f"local:{tmp_path}", shuffle=True, topology=Topology(node, 8))
        schedule = StreamingDataLoader(dataset, buckets=Buckets(budget=20_000)).session.schedule
        order = Order(
            schedule.stream, schedule.topology, 64, count, partial(scheduled_epochs, schedule), is_regular=False
        )
        ids, reader = set(), Listener(cache=None)
        reader.expect = lambda starts, stops, _: ids.update(
            n for span in zip(starts, stops, strict=True) for n in range(*span)
        )
        planner = Planner(PrefetchWork(order, {0: Target(reader, Whole([count]), None, 100_000)}))
        for _ in range(count // 8 // 256):
            planner.advance(256, 256)
        return len(ids)

    count = 60_000
    write(tmp_path, (np.zeros(n, np.uint8) for n in np.random.default_rng(0).integers(1, 100, count)), tokens=True)
    alone = hinted(3)
    monkeypatch.setattr("headrace.prefetcher.planner._SHARE_OF_AN_OWN_LANE", 0)
    assert count / 8 <= alone < 0.85 * hinted(3)
