"""The scripts in examples/. tests/test_recipes.py, tests/test_configs.py and tests/trainers run the others."""

import importlib
import json
import signal

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from headrace import StreamingDataLoader, StreamingDataset, TokensLoader
from headrace.cli import main
from tests.topology.ranks import ROOT, in_process, kill_group, on_ranks, output_of, started

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

TEXTS = [str(ROOT / "pyproject.toml"), str(ROOT / "noxfile.py")]


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")


def run(name, *arguments):
    return importlib.import_module(name).main(list(arguments))


def test_every_example_is_run_by_a_test():
    names = {"aspect_ratios", "fine_tune", "image_text", "prepare_text", "pretrain_fabric"}
    names |= {"curate", "litgpt_data", "pretrain_mesh", "token_noise", "train_from_config"}
    names |= {"classify_images", "forecast", "pretrain_mixture", "segment", "speech", "tabular"}
    assert {each.stem for each in (ROOT / "examples").glob("*.py")} == names


def test_fabric_pretraining_is_killed_and_started_again(tmp_path):
    in_process(run, "prepare_text", *TEXTS, "text")
    assert [bytes(each) for each in StreamingDataset("text")] == [(ROOT / each).read_bytes() for each in TEXTS]
    sizes = ("--context=16", "--width=16", "--depth=1", "--global-batch-size=8", "--save-every=10")
    arguments = ("text", "--accelerator=cpu", *sizes)
    with started(ROOT / "examples/pretrain_fabric.py", *arguments, "--steps=100000", cwd=tmp_path) as process:
        assert any(line.startswith("Step 20:") for line in process.stdout)
        kill_group(process.pid)
        assert process.wait(30) == -signal.SIGKILL
    killed_at = torch.load("runs/fabric/last.ckpt")["step"]
    arguments += (f"--steps={killed_at + 50}",)
    with started(ROOT / "examples/pretrain_fabric.py", *arguments, cwd=tmp_path) as process:
        output = output_of(process)
    assert f"Resuming at step {killed_at}" in output
    assert "HeadraceWarning" not in output

    in_process(run, "pretrain_fabric", *arguments, "--checkpoint-dir=unbroken")
    on_ranks(2, run, "pretrain_fabric", *arguments, "--checkpoint-dir=two", "--devices=2", "--accumulate=2")
    resumed, unbroken, two = (torch.load(f"{each}/last.ckpt") for each in ("runs/fabric", "unbroken", "two"))
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)
    assert resumed["data"] == unbroken["data"] == two["data"]
    torch.testing.assert_close(two["model"]["head.1.weight"], unbroken["model"]["head.1.weight"], rtol=0, atol=1e-4)


def test_image_text_learns_and_resumes():
    def train(epochs):
        torch.manual_seed(0)  # The example leaves the model's first weights to chance.
        trainer = run("image_text", "train", "shapes", "--devices=2", f"--epochs={epochs}")
        return trainer.global_step, bool(trainer.ckpt_path), float(trainer.callback_metrics["val_similarity"])

    in_process(run, "image_text", "prepare", "shapes", "--samples=400")
    assert on_ranks(2, train, 1)[0][:2] == [11, False]
    steps, resumed, similarity = on_ranks(2, train, 5)[0]
    assert (steps, resumed) == (55, True)
    assert similarity > 0.5  # Unrelated vectors give about 0.


def test_fine_tuning_on_a_budget_gives_one_model_on_any_ranks():
    def train(folder, devices, epochs):
        trainer = run("fine_tune", "train", "chats", f"--devices={devices}", f"--epochs={epochs}", f"--runs={folder}")
        return trainer.global_step, float(trainer.callback_metrics["val_loss"])

    in_process(run, "fine_tune", "prepare", "chats", "--samples=600")
    first = on_ranks(2, train, "elastic", 2, 1)[0]
    resumed, unbroken = on_ranks(3, train, "elastic", 3, 3)[0], in_process(train, "unbroken", 1, 3)
    assert resumed == [unbroken[0], pytest.approx(unbroken[1], rel=1e-3)]
    assert resumed[0] == 3 * first[0]
    assert resumed[1] < 0.8 * first[1]


def test_pictures_train_in_buckets_of_their_own_shape():
    def train():
        trainer = run("aspect_ratios", "train", "pictures", "--devices=2", "--epochs=4")
        return sorted(trainer.lightning_module.shapes), float(trainer.callback_metrics["val_accuracy"])

    in_process(run, "aspect_ratios", "prepare", "pictures", "--samples=400")
    shapes, accuracy = on_ranks(2, train)[0]
    assert [tuple(each) for each in shapes] == [(24, 48), (32, 32), (48, 24)]
    assert accuracy > 0.9


def test_a_distributed_checkpoint_resumes_on_another_mesh(capsys):
    def train(ranks, folder, steps, *more):
        arguments = "text", f"--checkpoints={folder}", f"--steps={steps}", "--save-every=2", *more
        assert on_ranks(ranks, run, "pretrain_mesh", *arguments) == [steps] * ranks
        in_process(dcp_to_torch_save, f"{folder}/step-{steps:08}", "whole.pt")
        return torch.load("whole.pt", weights_only=False)

    in_process(run, "prepare_text", *TEXTS, "text")
    train(4, "run", 3, "--tensor-parallel=2")
    resumed, unbroken = train(3, "run", 9), train(1, "unbroken", 9)
    assert resumed["dataloader"] == unbroken["dataloader"]
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=1e-4)
    capsys.readouterr()
    assert main(["show", "text", "--step", "5", "--checkpoint", "run/step-00000002", "--json"]) == 0
    loader = StreamingDataLoader(StreamingDataset("text", item_loader=TokensLoader(65)), 32, shuffle=True)
    assert [each["sample"] for each in json.loads(capsys.readouterr().out)["samples"]] == loader.batch_at(5).tolist()
