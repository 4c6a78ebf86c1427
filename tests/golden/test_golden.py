"""What earlier releases stored must open whole, and resume in the same order."""

import json
from pathlib import Path

import numpy as np
import pytest

from headrace import StreamingDataset, TokensLoader
from headrace.order.integers import hash_each
from headrace.order.shuffle import ResolvedShuffle, Shuffler
from tests.golden.make import document, everything, fit, loaders, take
from tests.samples import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")


@pytest.fixture(params=["v1"])
def folder(request):
    return Path(__file__).parent / request.param


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def test_datasets_open_whole(folder):
    assert_same(list(StreamingDataset(folder / "types")), [everything(number) for number in range(3)])
    assert_same(list(StreamingDataset(folder / "tokens")), [document(number) for number in range(30)])
    assert list(StreamingDataset(folder / "numbers")) == list(range(150))
    blocks = StreamingDataset(folder / "packed", item_loader=TokensLoader(boundaries=True))
    pieces = [each["input_ids"][each["document_ids"] == n].tolist() for each in blocks for n in range(8)]
    assert sorted(filter(None, pieces)) == [document(number).tolist() for number in range(1, 9)]


def test_orders_start_and_resume_as_they_did(folder, expected):
    for name, loader in loaders(folder).items():
        saved = expected["loaders"][name]
        assert take(loader, 3) == saved["first"], name
        loader.load_state_dict(saved["state"])
        assert take(loader, 8) == saved["next"], name
        assert loader.state_dict().keys() == saved["state"].keys()


def test_a_trainers_checkpoint_resumes_as_it_did(folder, expected):
    assert fit(folder, 10, folder / "trainer.ckpt")[1] == expected["trainer"]


def test_the_order_of_large_units_is_as_it_was():
    shuffler = Shuffler(100, ResolvedShuffle(20, 2, 1, by_units=True), np.array([0, 7, 30, 55, 60, 100]))
    assert shuffler.indices(np.arange(0, 100, 9), hash_each(1, np.zeros(12, int))).tolist() == [
        66,
        16,
        62,
        36,
        2,
        23,
        77,
        57,
        87,
        56,
        98,
        45,
    ]
