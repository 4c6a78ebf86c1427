"""Another block size at a resume. Each token is its own number, so that a repeat shows."""

import json
import logging
import re
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import (
    CombinedStreamingDataset,
    HeadraceError,
    Shuffle,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
    get_sample_info,
    train_test_split,
)
from tests.ranks import Layout
from tests.samples import write
from tests.shapes.support import run, samples_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COUNT = 200_000
NARROW = Shuffle(lanes=4, window=2, run_bytes=2000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokens = tmp_path_factory.mktemp("tokens"), np.arange(COUNT, dtype=np.int32)
    write(folder / "native", np.split(tokens, 400), tokens=True)
    write(folder / "other", np.split(tokens[:100_000] + COUNT, 100), tokens=True)
    for kind in ("npy", "parquet"):
        (folder / kind).mkdir()
    for number, part in enumerate(np.split(tokens, [70_000, 130_500])):
        np.save(folder / f"npy/{number}.npy", part)
        table = pa.table({"input_ids": list(part.reshape(-1, 500))})
        pq.write_table(table, folder / f"parquet/{number}.parquet", row_group_size=1)
    return folder


def span(block):
    tokens = block["input_ids"] if isinstance(block, dict) else block
    return get_sample_info().epoch, int(tokens[0]), int(tokens[-1]) + 1


def blocks(folder, kind, size):
    if kind == "view":
        return StreamingDataset(folder / "native").select(range(400)).blocks(size)
    if kind in ("two", "weighted"):
        sources = {name: blocks(folder, name, size) for name in ("native", "other")}
        return CombinedStreamingDataset(sources, weights=[2, 1] if kind == "weighted" else None)
    return StreamingDataset(folder / kind, item_loader=TokensLoader(size))


def spans(folder, kind, size):
    dataset = blocks(folder, kind, size)
    dataset.transform = span
    return dataset


def times_in_pass(steps, number):
    times = np.zeros(COUNT + 100_000, int)
    for epoch, start, stop in (sample for step in steps for sample in step.samples):
        times[start:stop] += epoch == number
    return times


@pytest.mark.parametrize(
    ("kind", "shuffle", "new"),
    [
        *product(["native", "npy", "parquet", "view", "two", "weighted"], [NARROW], [33, 12]),
        *product(["native", "npy", "two"], [False], [33]),
    ],
)
def test_no_token_comes_twice_and_the_log_counts_those_left_out(folder, kind, shuffle, new, caplog):
    options = {"global_batch_size": 192, "shuffle": shuffle, "drop_last": False}
    total = COUNT + 100_000 * (kind in ("two", "weighted"))
    before = run(spans(folder, kind, 17), 21, **options)
    with caplog.at_level(logging.INFO, "headrace"):
        after = run(spans(folder, kind, new), 2 * total // new // 192, state=before[-1].state, **options)
    times = times_in_pass(before + after, 0)
    logged = int(re.search(r"leaves out ([\d,]+) of", caplog.text)[1].replace(",", ""))
    assert times.max() == 1
    assert logged == pytest.approx(total - times.sum(), abs=6000 if kind == "weighted" else 60)
    assert times.sum() > 0.9 * total
    assert times_in_pass(after, 1).sum() > total - 100
    assert {stop - start for step in after for _, start, stop in step.samples} == {new}
    for stop in (1, 20):
        resumed = run(spans(folder, kind, new), 8, Layout(2, 3), after[stop - 1].state, **options)
        assert samples_of(resumed) == samples_of(after[stop : stop + 8])


@pytest.mark.parametrize("kind", ["native", "weighted"])
def test_a_second_change_waits_for_the_next_pass(folder, kind):
    def loaded(size, state):
        loader = StreamingDataLoader(blocks(folder, kind, size), 100, shuffle=NARROW)
        loader.load_state_dict(state)
        return loader

    first = StreamingDataLoader(blocks(folder, kind, 17), 100, shuffle=NARROW)
    first.skip(30)
    second = loaded(33, first.state_dict())
    with pytest.raises(HeadraceError, match="changed once in this pass already"):
        loaded(65, second.state_dict())
    second.skip(80)
    assert next(iter(loaded(65, second.state_dict()))).shape == (100, 65)


def test_weights_that_join_right_after_it_repeat_nothing(folder):
    options = {"global_batch_size": 192, "shuffle": NARROW}
    before = run(spans(folder, "native", 17), 21, **options)
    loader = StreamingDataLoader(spans(folder, "native", 33), **options)
    loader.load_state_dict(before[-1].state)
    mixture = CombinedStreamingDataset([spans(folder, "native", 33)], weights=[1])
    assert times_in_pass(before + run(mixture, 30, state=loader.state_dict(), **options), 0).max() == 1


@pytest.mark.filterwarnings("error::headrace.errors.HeadraceWarning")
def test_excluded_documents_stay_excluded_and_block_indices_are_refused(folder, caplog):
    def view(size, **excluded):
        return spans(folder, "native", size).exclude(**excluded)

    options = {"global_batch_size": 192, "shuffle": NARROW}
    before = run(view(17, indices=[5], documents=[300]), 21, **options)
    with pytest.raises(HeadraceError, match=r"hold other tokens at another size. Give exclude\(\) only documents="):
        run(view(33, indices=[5], documents=[300]), 1, state=before[-1].state, **options)
    with caplog.at_level(logging.INFO, "headrace"):
        after = run(view(33, documents=[300]), 60, state=before[-1].state, **options)
    assert not times_in_pass(before + after, 0)[150_000:150_500].any()
    assert "applies from epoch" not in caplog.text


def test_small_data_changes_only_at_an_epochs_end(folder):
    loader = StreamingDataLoader(blocks(folder, "native", 17), 1000, shuffle=True)
    longer = StreamingDataLoader(blocks(folder, "native", 33), 1000, shuffle=True)
    next(iter(loader))
    with pytest.raises(HeadraceError, match=r"over a tenth\. Change the block size at an epoch's end"):
        longer.load_state_dict(loader.state_dict())
    list(loader)
    longer.load_state_dict(loader.state_dict())
    assert [each.shape for each in longer] == [(1000, 33)] * 6
    assert json.loads(longer.state_dict()["sources"])["seen"][0][1:] == [18_000, 12_000 * 17 + 6000 * 33]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data, size: train_test_split(data.blocks(size), [0.9, 0.1])[0], "Split the documents, and then call"),
        (lambda data, size: data.blocks(size).select(range(900)), "Split the documents, and then call"),
        (lambda data, size: data.blocks(size, packing="best_fit"), "Packed blocks can't be cut again"),
    ],
)
def test_views_of_blocks_and_packed_blocks_are_refused(folder, make, message):
    data = StreamingDataset(folder / "native")
    loader = StreamingDataLoader(make(data, 17), 8)
    next(iter(loader))
    with pytest.raises(HeadraceError, match=message):
        StreamingDataLoader(make(data, 33), 8).load_state_dict(loader.state_dict())
