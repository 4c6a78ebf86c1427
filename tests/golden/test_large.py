"""A run keeps the order and the split that it began with. `v1-large` was written by release 0.1."""

import json
import pickle
from pathlib import Path

import pytest
import torch

from headrace import HeadraceError, Shuffle, StreamingDataLoader, StreamingDataset, train_test_split
from headrace.cli.commands.checkpoints import draws_of_steps, source_of
from headrace.cli.commands.finding_states import saved_state
from headrace.formats.opening import open_reader
from headrace.formats.reader import ReadOptions
from tests.golden.make import take
from tests.golden.make_large import data_module, fit, loaders, now_and_in_later_passes, validate, write_numbers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")
HERE = Path(__file__).parent
MAX_BLOCKS = {"v1-large": 256, "v2-large": 8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("numbers"))


def expected_of(version):
    return json.loads((HERE / version / "expected.json").read_text())


def loaders_of(version, data):
    return loaders(data, pickle.loads((HERE / version / "shuffle.pickle").read_bytes()), max_block=MAX_BLOCKS[version])


@pytest.mark.parametrize("version", MAX_BLOCKS)
def test_the_order_goes_on_through_two_resumes_and_in_later_passes(data, version):
    again = loaders_of(version, data)
    for name, loader in loaders_of(version, data).items():
        saved = expected_of(version)["loaders"][name]
        loader.load_state_dict(saved["state"])
        again[name].load_state_dict(loader.state_dict())
        assert now_and_in_later_passes(again[name]) == saved["next"], name


def test_fresh_runs_change_only_where_the_default_reads_in_pieces(data):
    saved = expected_of("v1-large")["loaders"]
    same = [name for name, loader in loaders_of("v1-large", data).items() if take(loader, 2) == saved[name]["first"]]
    assert same == ["pickled", "blocks"]


@pytest.mark.parametrize("version", MAX_BLOCKS)
def test_val_split_follows_the_checkpoint(data, version):
    checkpoint, expected, module = HERE / version / "trainer.ckpt", expected_of(version), data_module(data)
    assert fit(data, 4, checkpoint)[1] == expected["trainer"]
    assert (validate(module, None) == expected["validation"]) == (MAX_BLOCKS[version] == 8)
    assert validate(module, checkpoint) == expected["validation"]


@pytest.mark.parametrize("version", MAX_BLOCKS)
def test_show_rebuilds_the_split(data, version):
    state, _ = saved_state(str(HERE / version / "trainer.ckpt"), None, None)
    draws = draws_of_steps(state, [source_of(open_reader(data, ReadOptions()))], range(3, 4))
    assert sorted(index for _, _, index in draws) == expected_of(version)["trainer"][3]


def test_another_explicit_split_stops_and_names_the_old_one(data):
    with pytest.raises(HeadraceError, match="Pass max_block=256"):
        loaders(data, Shuffle())["split"].load_state_dict(expected_of("v1-large")["loaders"]["split"]["state"])
    loader = StreamingDataLoader(train_test_split(StreamingDataset(data), [0.9, 0.1], max_block=4)[0], 16)
    with pytest.raises(HeadraceError, match="Pass max_block=256"):
        loader.load_state_dict(torch.load(HERE / "v1-large" / "trainer.ckpt"))
