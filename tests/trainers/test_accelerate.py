import json
import os
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from headrace import Buckets, StreamingDataLoader, StreamingDataset, StreamingSampler, Topology
from headrace.cli import main
from tests.samples import write
from tests.topology.ranks import in_process, on_ranks, outcome_of

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LENGTHS = np.random.default_rng(0).integers(1, 40, 103)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(write(tmp_path_factory.mktemp("data"), [{"id": n, "length": int(k)} for n, k in enumerate(LENGTHS)]))


def accelerator_with(accumulate=1, **options):
    return accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulate, **options)


def train(data, folder, options, accumulate=1, kill_at=None):
    """The same call starts a run or resumes it. Every third batch has an evaluation that is broken off."""
    accelerator, model = accelerator_with(accumulate), torch.nn.Linear(1, 1, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    loader = StreamingDataLoader(StreamingDataset(data), shuffle=True, drop_last=False, **options).on(accelerator)
    validation = StreamingDataLoader(StreamingDataset(data), 2).on(accelerator)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.2, 0.5), loader)
    steps, window = [], []
    if folder.exists():
        accelerator.load_state(folder)
        steps = json.loads((folder / "steps.json").read_text())
    for _ in range(loader.state_dict()["epoch"], 3):
        for number, batch in enumerate(loader):
            if len(steps) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if number % 3 == 0:
                assert next(iter(validation))["id"][0] == 2 * accelerator.process_index
            with accelerator.accumulate(model):
                errors = (model(batch["length"][:, None].double() / 40)[:, 0] - batch["id"] / 100) ** 2
                parts = accelerator.num_processes * accelerator.gradient_accumulation_steps
                accelerator.backward(errors.sum() * parts / loader.step_totals.samples)
                optimizer.step()
                optimizer.zero_grad()
            window += accelerator.gather_for_metrics(batch["id"]).tolist()
            if accelerator.sync_gradients:
                steps, window = [*steps, sorted(window)], []
                if len(steps) % 3 == 0 and kill_at:
                    accelerator.save_state(folder)
                    (folder / "steps.json").write_text(json.dumps(steps))
                    accelerator.wait_for_everyone()
    assert accelerator.gradient_accumulation_steps == accumulate
    return steps, [each.item() for each in model.parameters()]


@pytest.mark.parametrize(
    ("options", "accumulations"),
    [
        ({"global_batch_size": 24}, (3, 4, 2)),
        ({"global_batch_size": {0: 10, 4: 23}, "batch_size": 3}, (1, 1, 1)),
        ({"buckets": Buckets("length", budget=400, device_budget=90)}, (1, 1, 1)),
    ],
)
def test_killed_on_two_ranks_and_resumed_on_one_and_on_three(data, options, accumulations, tmp_path, capsys):
    steps, weights = in_process(train, data, tmp_path / "none", options)
    with pytest.raises((EOFError, AssertionError)):
        on_ranks(2, train, data, tmp_path / "run", options, accumulations[0], 7)
    assert json.loads((tmp_path / "run/headrace.json").read_text())["loaders"][0]["step"] == 6
    expected = [steps, pytest.approx(weights, rel=1e-6)]
    assert in_process(train, data, tmp_path / "run", options, accumulations[1]) == expected
    assert on_ranks(3, train, data, tmp_path / "run", options, accumulations[2]) == [expected] * 3
    assert main(["show", data, "--step", "8", "--checkpoint", str(tmp_path / "run"), "--json"]) == 0
    assert sorted(each["index"] for each in json.loads(capsys.readouterr().out)["samples"]) == steps[8]


@pytest.mark.parametrize(("ranks", "batch_size", "count"), [(3, 1, 103), (3, 8, 103), (4, 5, 2), (2, 4, 97)])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_metrics_count_each_sample_once_and_in_order(data, ranks, batch_size, count, accumulate):
    def evaluate():
        accelerator, ids, texts, losses = accelerator_with(accumulate), [], [], []
        for batch in StreamingDataLoader(StreamingDataset(data).select(range(count)), batch_size).on(accelerator):
            ids += accelerator.gather_for_metrics({"ids": (batch["id"],)})["ids"][0].tolist()
            texts += accelerator.gather_for_metrics([str(each) for each in batch["id"].tolist()])
            losses += accelerator.gather_for_metrics(batch["id"].double().mean().repeat(batch_size)).tolist()
        return ids, list(map(int, texts)), sum(losses)

    assert on_ranks(ranks, evaluate) == [[[*range(count)], [*range(count)], pytest.approx(sum(range(count)))]] * ranks


def test_a_step_may_be_fetched_whole_before_it_is_trained_on(data):
    def syncs():
        accelerator = accelerator_with(3)
        batches, flags = iter(StreamingDataLoader(StreamingDataset(data), 4).on(accelerator)), []
        for _ in range(2):
            for _ in [next(batches) for _ in range(3)]:
                with accelerator.accumulate():
                    flags.append(accelerator.sync_gradients)
        return flags

    assert in_process(syncs) == [False, False, True] * 2


def test_ranks_of_one_replica_get_the_same_batch(data):
    def first():
        accelerator = accelerator_with()
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
        accelerator.state.device_mesh = mesh  # As a ParallelismConfig sets it, which needs accelerators.
        return next(iter(StreamingDataLoader(StreamingDataset(data), 2).on(accelerator)))["id"].tolist()

    assert on_ranks(4, first) == [[0, 1], [0, 1], [2, 3], [2, 3]]


LOADERS = {
    "ours": lambda data: StreamingDataLoader(StreamingDataset(data), 4),
    "ours, map-style": lambda _: StreamingDataLoader(range(103), 4),
    "a dataset": lambda data: DataLoader(StreamingDataset(data), 4),
    "spawned": lambda data: DataLoader(StreamingDataset(data), 4, num_workers=1, multiprocessing_context="spawn"),
    "a stated topology": lambda data: DataLoader(StreamingDataset(data, topology=Topology.detect()), 4),
    "a sampler": lambda _: DataLoader(range(103), batch_sampler=StreamingSampler(103, 4)),
}


def test_prepare_and_skipping_name_the_line_to_use(data):
    def errors(dispatch):
        configuration = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator, found = accelerator_with(dataloader_config=configuration), {}
        for name, make in LOADERS.items():
            found[name] = outcome_of(lambda make: list(accelerator.prepare(make(data))), make)["error"]
            if name != "spawned":
                skipping = outcome_of(lambda make: list(accelerate.skip_first_batches(make(data), 1)), make)
                found[f"{name}, skipping"] = skipping["error"]
        hosted = LOADERS["ours"](data).on(accelerator)
        return found | {"hosted": outcome_of(accelerate.skip_first_batches, hosted, 1)["error"]}

    for dispatch in (None, False):
        for found in on_ranks(2, errors, dispatch):
            assert {name: each for name, each in found.items() if "True).on(accelerator)" not in str(each)} == {}


def test_bad_checkpoints_and_unknown_layouts(data, tmp_path):
    def errors():
        accelerator = accelerator_with(2)
        accelerator.save_state(tmp_path / "none")
        loaders = [StreamingDataLoader(range(9), shuffle=True).on(accelerator) for _ in range(2)]
        accelerator.save_state(tmp_path / "two")
        del loaders[1]
        found = [outcome_of(accelerator.load_state, tmp_path / name)["error"] for name in ("none", "two")]
        found.append(outcome_of(StreamingDataLoader(range(9), accumulate_grad_batches=3).on, accelerator)["error"])
        del accelerator.step
        return [*found, outcome_of(StreamingDataLoader(range(9)).on, accelerator)["error"]]

    wanted = ("call load_state() before", "positions of 2 loaders", "Set only one", "that headrace does not know")
    assert [part in error for part, error in zip(wanted, in_process(errors), strict=True)] == [True] * 4
