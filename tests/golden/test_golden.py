"""What earlier releases stored must open whole, and resume in the same order."""

import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch

from headrace import HeadraceError, StreamingDataLoader, StreamingDataset, TokensLoader
from headrace.order.integers import hash_each
from headrace.order.shuffle import ResolvedShuffle, Shuffler
from tests.golden import make_trainer
from tests.golden.make import document, everything, fit, loaders, take
from tests.samples import assert_same
from tests.topology.ranks import output_of, started

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")


@pytest.fixture(params=["v1", "v2"])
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


TRAINER = Path(__file__).parent / "v1-trainer"


def stored_arguments(name, **options):
    return torch.load(TRAINER / name, **options)["hyper_parameters"]["arguments"]


def test_pickled_values_open_and_are_stored_under_public_names_now():
    expected = make_trainer.values()
    expected[0] = TokensLoader(8, boundaries=True, pad_values=0)  # The default at the time.
    assert stored_arguments("values.ckpt", weights_only=torch.__version__ >= "2.6") == expected
    assert {arg for op, arg, _ in pickletools.genops(pickle.dumps(expected, 2)) if "headrace" in str(arg)} == {
        f"headrace {type(each).__name__}" for each in expected
    }
    batch = stored_arguments("values.ckpt", weights_only=False)[2]([{"labels": [1]}])
    assert batch["labels"].tolist() == [[1, -100, -100, -100]]


def test_pickled_datasets_open_with_their_views_and_transforms(monkeypatch):
    monkeypatch.chdir(TRAINER.parent)
    *stored, types = stored_arguments("datasets.ckpt", weights_only=False)
    assert_same(list(types), [everything(number) for number in range(3)])
    for dataset, expected in zip(stored, make_trainer.datasets(), strict=True):
        assert_same(list(StreamingDataLoader(dataset, 2, num_workers=1)), list(StreamingDataLoader(expected, 2)))


@pytest.mark.parametrize("name", ["values", "datasets", "loaders"])
def test_checkpoints_with_pickles_open_where_nothing_has_been_imported(name):
    load = f"import torch; print(len(torch.load({str(TRAINER / name)!r} + '.ckpt', weights_only=False)['steps']))"
    with started("-c", load) as process:
        assert output_of(process).splitlines()[-1] == "2"


def test_a_pickled_loader_says_what_to_do():
    for loader in stored_arguments("loaders.ckpt", weights_only=False)[:2]:
        with pytest.raises(HeadraceError, match="pickled by headrace 0.1. Make a new one"):
            list(loader)


@pytest.mark.parametrize("way", ["scheduler", "callback"])
def test_runs_whose_accumulation_changed_start_and_resume_as_they_did(way):
    expected = json.loads((TRAINER / "expected.json").read_text())[way]
    trainer, steps = make_trainer.accumulating(way, 10, TRAINER / f"{way}.ckpt")
    assert steps == expected
    assert trainer.train_dataloader.state_dict()["step"] == 10
    assert make_trainer.accumulating(way, 10)[1] == expected
