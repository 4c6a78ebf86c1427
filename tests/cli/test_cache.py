import os
from pathlib import Path

import numpy as np

from headrace import StreamingDataLoader, StreamingDataset, optimize
from headrace.system.locks import locked


def sample(n):
    return np.full(4000, float(n))


def compressed():
    optimize(sample, range(300), "data", compression="zstd", num_workers=0)
    return StreamingDataset("data", cache_dir="cache", shuffle=True)


def pieces():
    return list(Path("cache").glob("*/*/*-*"))


def test_an_unused_cache_is_empty_and_stays_unmade(headrace):
    for action in ("show", "clear"):
        assert headrace("cache", action, "--cache-dir", "cache", "--json").json["bytes"] == 0
    assert "0 bytes in 0 pieces" in headrace("cache").out
    assert not os.listdir()


def test_clearing_spares_what_is_being_written_and_what_is_not_ours(headrace):
    dataset = compressed()
    assert [dataset[n][0] for n in range(300)] == list(range(300))
    held = headrace("cache", "--cache-dir", "cache", "--json").json
    assert (held["pieces"], held["bytes"]) == (len(pieces()), sum(each.stat().st_size for each in pieces()))
    assert held["bytes"] > 300 * 4000 * 8
    folder = pieces()[0].parent
    (notes := folder / "notes").write_text("mine")
    (promise := folder / "900-901.part").write_bytes(bytes(10))
    with locked(str(promise), os.O_RDWR, 0):
        cleared = headrace("cache", "clear", "--cache-dir", "cache", "--json").json
    assert (cleared["freed_bytes"], cleared["bytes"], cleared["reserved_bytes"]) == (held["bytes"], 0, 10)
    assert pieces() == [promise]
    assert notes.read_text() == "mine"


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
