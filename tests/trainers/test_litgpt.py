"""examples/litgpt_data.py under the real litgpt. Run by `nox -s trainers`."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from headrace import StreamingDataLoader, StreamingDataset, TokensLoader
from headrace.cli import main
from tests.samples import write
from tests.topology.ranks import ROOT, output_of, started

pytestmark = pytest.mark.skipif(not find_spec("litgpt"), reason="Run by `nox -s trainers`.")

MODEL = {"block_size": 16, "vocab_size": 64, "padding_multiple": 64, "n_layer": 1, "n_head": 2, "n_embd": 16}
MODULES = {
    "ours": "--data litgpt_data.Headrace --data.train data --data.val data --data.global_batch_size 8",
    "its own": "--data LitData --data.data_path data",
}


def pretrain(folder, module, out):
    sizes = "--train.global_batch_size 8 --train.micro_batch_size 4 --train.max_tokens 2560 --train.save_interval 4"
    more = "--train.lr_warmup_steps 2 --train.max_norm 1 --eval.interval 3 --eval.max_iters 2 --logger_name csv"
    flags = f"{MODULES[module]} --data.num_workers 1 {sizes} {more} --precision 32-true --resume auto --out_dir {out}"
    arguments = "pretrain", "pythia-14m", "--model_config", json.dumps(MODEL), *flags.split()
    with started(ROOT / "examples/litgpt_data.py", *arguments, cwd=folder, TORCHDYNAMO_DISABLE="1") as process:
        return output_of(process), torch.load(folder / out / "final/lit_model.pth")


@pytest.mark.parametrize("module", MODULES)
def test_a_resumed_run_ends_as_the_unbroken_one(module, tmp_path, capsys):
    write(tmp_path / "data", np.random.default_rng(0).integers(64, size=(20, 100)), tokens=True)
    _, unbroken = pretrain(tmp_path, module, "unbroken")
    shutil.copytree(tmp_path / "unbroken/step-00000008", tmp_path / "resumed/step-00000008")
    output, resumed = pretrain(tmp_path, module, "resumed")
    assert "Resuming training from" in output
    assert (resumed["step_count"], resumed["train_dataloader"]["epoch"]) == (20, 1)
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)

    checkpoint = str(tmp_path / "resumed/step-00000008")
    assert main(["show", str(tmp_path / "data"), "--step", "3", "--checkpoint", checkpoint, "--json"]) == 0
    dataset = StreamingDataset(tmp_path / "data", item_loader=TokensLoader(17), shuffle=True)
    batch = StreamingDataLoader(dataset, 8 if module == "ours" else 4).batch_at(3)
    assert [each["sample"] for each in json.loads(capsys.readouterr().out)["samples"]] == batch.tolist()
