import os

import numpy as np

from headrace import StreamingDataLoader, StreamingDataset, optimize
from tests.storage.waiting import data_file


def sample(n):
    return np.full(4000, float(n))


def compressed():
    optimize(sample, range(300), "data", compression="zstd", num_workers=0)
    return StreamingDataset("data", cache_dir="cache", shuffle=True)


def test_an_unused_cache_is_empty_and_stays_unmade(headrace):
    for action in ("show", "clear"):
        assert headrace("cache", action, "--cache-dir", "cache", "--json").json["bytes"] == 0
    assert "0 bytes in 0 pieces" in headrace("cache").out
    assert not os.listdir()


def test_clearing_frees_the_space_and_spares_what_is_not_ours(headrace):
    dataset, data = compressed(), data_file("cache")
    assert [dataset[n][0] for n in range(300)] == list(range(300))
    held, size = headrace("cache", "--cache-dir", "cache", "--json").json, data.stat().st_size
    assert 300 * 4000 * 8 < held["bytes"] <= size < held["bytes"] + 4096 * held["pieces"]
    notes = [data.parent / name / "notes" for name in ("", "index", "claims")]
    for each in notes:
        each.write_text("mine")
    cleared = headrace("cache", "clear", "--cache-dir", "cache", "--json").json
    assert (cleared["freed_bytes"], cleared["bytes"], data.stat().st_size) == (size, 0, 0)
    assert [each.read_text() for each in notes] == ["mine"] * 3


def test_clearing_takes_what_a_killed_command_left(headrace):
    os.makedirs("cache/headrace-scratch-left/data")
    assert headrace("cache", "clear", "--cache-dir", "cache").status == 0
    assert not os.listdir("cache")


def test_a_running_job_gets_the_right_samples(headrace):
    seen, freed = [], 0
    for batch in StreamingDataLoader(compressed(), 20, num_workers=1):
        assert (batch == batch[:, :1]).all()
        seen += batch[:, 0].tolist()
        freed += headrace("cache", "clear", "--cache-dir", "cache", "--json").json["freed_bytes"]
    assert sorted(seen) == list(range(300))
    assert freed > 0
