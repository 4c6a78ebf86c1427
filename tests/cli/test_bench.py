import os
import threading
from pathlib import Path

import numpy as np
import pytest

from headrace import optimize
from tests.formats import writers


def test_every_trial_downloads_the_data_once(headrace, http_folder, behind_proxy):
    optimize(lambda n: np.random.default_rng(n).random(1000), range(250), "data", num_workers=0)
    folder, proxy = behind_proxy(http_folder.upload("data"))
    report = headrace("bench", folder.url, "--num-workers", "1,0", "--seconds", 200, "--json").json
    trials = report["trials"]
    assert [(each["num_workers"], each["samples"]) for each in trials] == [(0, 250), (1, 250)]
    for trial in trials:
        assert trial["downloaded_bytes"] == pytest.approx(250 * 8000, rel=0.1)
        assert trial["samples_per_second"] == pytest.approx(250 / trial["seconds"])
        assert list(trial["stage_seconds"]) == ["download", "decode", "transform", "hand-over"]
    assert sum(each["downloaded_bytes"] for each in trials) == pytest.approx(proxy.downloaded, rel=0.02)
    slower, faster = sorted(trials, key=lambda each: each["samples_per_second"])
    close = slower["samples_per_second"] >= 0.9 * faster["samples_per_second"]
    assert report["best_num_workers"] == (0 if close else faster["num_workers"])
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).iterdir())


@pytest.mark.parametrize("sample", [int, np.arange, lambda n: {"image": writers.picture(n), "label": n}])
def test_any_samples_can_be_measured(headrace, sample):
    optimize(sample, range(1, 40), "data", num_workers=0)
    result = headrace("bench", "data", "--num-workers", 0, "--seconds", 0.05, "--batch-size", 8)
    assert result.status == 0, result.err
    assert "Best: num_workers=0" in result.out
    assert result.out.splitlines()[1].split()[3] == "0.0"


def test_a_trial_that_is_cut_short_leaves_nothing(headrace, http_folder):
    optimize(lambda n: np.random.default_rng(n).random(10_000), range(400), "data", num_workers=0)
    flags = ["--num-workers", 0, "--seconds", 1e-6, "--batch-size", 2, "--json"]
    threads = set(threading.enumerate())
    (trial,) = headrace("bench", http_folder.upload("data").url, *flags).json["trials"]
    assert trial["samples"] == 4
    assert "headrace" not in {each.name for each in set(threading.enumerate()) - threads}
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).iterdir())


def test_damage_ends_it(headrace):
    optimize(int, range(40), "data", num_workers=0)
    next(Path("data").glob("*.chunk")).unlink()
    assert "does not exist" in headrace("bench", "data", "--num-workers", 0).error
