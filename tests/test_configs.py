"""Every file in configs/, on the CPU. tests/xla runs the one for TPUs on XLA too."""

import sys

import numpy as np
import pytest
import torch

from tests.samples import write
from tests.topology.ranks import ROOT, in_processes, vertex_nodes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

ON_CPU = ("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--data.num_workers=0")
FORKED = ("--trainer.strategy=ddp_fork", "--trainer.devices=2")
RUNS = {
    "local": ("runs/local", 48, ()),
    "multi_gpu": ("runs/multi_gpu", 48, FORKED),
    "tpu": ("saved", 64, ("--data.train=data/text", "--trainer.devices=1")),
    "vertex_ai": ("saved", 48, ("--data.train=data/text", *FORKED)),
}


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    for name, seed in (("text", 0), ("code", 1)):
        write(
            tmp_path / "data" / name,
            np.random.default_rng(seed).integers(256, size=(80, 1000), dtype="u1"),
            tokens=True,
        )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", sys.argv[:1])


def fit(name, steps):
    from train_from_config import main

    changes = (*ON_CPU, *RUNS[name][2], f"--trainer.max_steps={steps}", "--trainer.callbacks.every_n_train_steps=2")
    return main(["fit", f"--config={ROOT}/configs/{name}.yaml", *changes]).trainer.num_nodes


def test_every_config_is_run_here():
    assert sorted(each.stem for each in (ROOT / "configs").iterdir()) == sorted(RUNS)


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_starts_and_resumes(name, tmp_path):
    folder, global_batch, _ = RUNS[name]
    for steps in (2, 4):
        nodes = vertex_nodes(2) if name == "vertex_ai" else [{}]
        where = {"AIP_CHECKPOINT_DIR": tmp_path / folder} if folder == "saved" else {}
        assert in_processes([node | where for node in nodes], fit, name, steps) == [len(nodes)] * len(nodes)
        # A run that started afresh would have left the earlier file.
        assert {each.name for each in (tmp_path / folder).glob("*.ckpt")} == {"last.ckpt", f"epoch=0-step={steps}.ckpt"}
        state = torch.load(tmp_path / folder / "last.ckpt")["headrace"]["loaders"][0]
        assert (state["step"], state["offset"]) == (steps, steps * global_batch)
