"""States that release 0.1 saved on other tools' files, some of which it misread."""

import json
import logging
import re
from pathlib import Path

import pytest

from headrace import HeadraceError
from tests.golden.make_foreign import fit, loader

FOLDER = Path(__file__).parent / "v1_foreign"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def resumed(name, ending="", *, state_of=None):
    made = loader(FOLDER, name, ending)
    made.load_state_dict(EXPECTED[state_of or name]["state"])
    return made


@pytest.mark.parametrize("name", ["table", "tar", "one_group", "flat"])
def test_data_that_reads_as_before_resumes_in_the_same_order(name):
    assert list(loader(FOLDER, name)) == EXPECTED[name]["first"] + EXPECTED[name]["rest"]
    assert list(resumed(name)) == EXPECTED[name]["rest"]


@pytest.mark.parametrize(
    ("name", "samples", "reason"),
    [
        ("row_groups", range(0, 60, 4), "left out tokens at the end of each row group"),
        ("joined", range(16), "left out joined tar archives"),
        ("missed", range(24), "missed some of its files"),
        ("leftovers", range(8), "a writer had left behind"),
        ("leftover_tokens", range(0, 60, 4), "a writer had left behind"),
    ],
)
def test_data_that_is_counted_otherwise_starts_a_new_pass(caplog, name, samples, reason):
    caplog.set_level(logging.INFO, "headrace")
    made = resumed(name)
    assert re.search(f"{name} starts a new pass, because release 0.1 .*{reason}", caplog.text)
    batches = iter(made)
    first, state, rest = next(batches), made.state_dict(), list(batches)
    assert sorted([first, *rest]) == list(samples)
    assert state["step"] == 7
    again = loader(FOLDER, name)
    again.load_state_dict(state)
    assert list(again) == rest


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trainer_goes_on_with_a_whole_pass():
    trainer, seen = fit(FOLDER, FOLDER / "trainer.ckpt", max_epochs=2)
    assert sorted(seen[:15]) == sorted(seen[15:]) == list(range(0, 60, 4))
    assert trainer.global_step == 6 + 30


def test_in_a_mixture_the_other_source_keeps_its_place():
    numbers = list(resumed("mixture"))
    before = [number for number in EXPECTED["mixture"]["rest"] if number >= 100]
    assert [number for number in numbers if number >= 100][:40] == before[:40]
    assert sorted([number for number in numbers if number < 100][:16]) == list(range(16))


@pytest.mark.parametrize("name", ["splits", "iceberg"])
def test_data_that_is_now_refused_resumes_by_the_pattern_in_the_message(name):
    with pytest.raises(HeadraceError, match="a run that began so") as caught:
        loader(FOLDER, name)
    ending = str(caught.value).rpartition(str(FOLDER / name))[2].removesuffix(".")
    assert list(resumed(name, ending)) == EXPECTED[name]["rest"]


def test_other_data_is_still_refused():
    with pytest.raises(HeadraceError, match="other data"):
        resumed("missed", state_of="leftovers")
