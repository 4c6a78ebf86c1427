"""Every file in configs/, on the CPU. tests/xla runs the one for TPUs on XLA too."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from headrace.cli import main
from tests.samples import write
from tests.topology.ranks import ROOT, in_process, in_processes, vertex_nodes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

ON_CPU = ("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--data.num_workers=0")
FORKED = ("--trainer.strategy=ddp_fork", "--trainer.devices=2")
RUNS = {
    "local": ("runs/local", 48, ()),
    "curated": ("runs/curated", 48, ("--trainer.callbacks.save_top_k=1",)),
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


def fit(name, steps, *more):
    from train_from_config import main

    changes = (*ON_CPU, *RUNS[name][2], f"--trainer.max_steps={steps}", "--trainer.callbacks.every_n_train_steps=2")
    return main(["fit", f"--config={ROOT}/configs/{name}.yaml", *changes, *more]).trainer.num_nodes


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


def test_the_vertex_job_spec_runs_its_command_on_every_replica(tmp_path):
    def replica():
        program, script, *arguments = (*container["command"], *container["args"])
        assert program == "python"
        arguments = [
            each.replace("gs://YOUR-BUCKET", "data").replace("=configs", f"={ROOT}/configs") for each in arguments
        ]
        changes = *ON_CPU, "--trainer.devices=1", "--trainer.max_steps=2", "--trainer.callbacks.every_n_train_steps=2"
        return runpy.run_path(str(ROOT / script))["main"]([*arguments, *changes]).trainer.world_size

    pools = yaml.safe_load((ROOT / "examples/vertex_job.yaml").read_text())["workerPoolSpecs"]
    container, nodes = pools[0]["containerSpec"], vertex_nodes(sum(pool["replicaCount"] for pool in pools))
    assert pools[1]["containerSpec"] == container
    assert in_processes([node | {"AIP_CHECKPOINT_DIR": tmp_path / "saved"} for node in nodes], replica) == [3] * 3
    assert torch.load("saved/last.ckpt")["headrace"]["loaders"][0]["offset"] == 96
    assert 48 % sum(pool["replicaCount"] * pool["machineSpec"]["acceleratorCount"] for pool in pools) == 0


def test_two_commands_resume_a_curated_run_without_the_samples_of_some_steps():
    assert in_process(fit, "curated", 2) == 1
    show = f"show {ROOT}/examples/curate.py:long_documents --step 2:4 --checkpoint runs/curated/last.ckpt"
    assert main([*show.split(), "--save-indices", "bad.json"]) == 0
    bad = json.loads(Path("bad.json").read_text())
    assert len(bad["indices"]) == 96
    # Those steps touch most documents of so small a dataset.
    Path("bad.json").write_text(json.dumps({"indices": bad["indices"]}))
    assert in_process(fit, "curated", 4, "--data.train.excluded=bad.json") == 1
    state = torch.load("runs/curated/last.ckpt")["headrace"]["loaders"][0]
    assert (state["step"], json.loads(state["sources"])["sources"][0]["excluded"][0]) == (4, 96)
