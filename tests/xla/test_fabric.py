import sys
import time
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from headrace import StreamingDataLoader, StreamingDataModule, StreamingDataset, Topology
from tests.samples import write
from tests.topology.ranks import ROOT, outcome_of
from tests.training import Recorder, quiet_trainer
from tests.xla.replicas import exchange, needs_xla, with_devices
from tests.xla.test_trainer import fail_from, numbered, with_noise

pytestmark = [needs_xla, pytest.mark.filterwarnings("ignore::UserWarning")]


def launch(devices, function, *arguments):
    """What each replica returned."""
    return with_devices(devices, lambda: L.Fabric(accelerator="tpu", devices=devices).launch(ask, function, *arguments))


def ask(fabric, function, *arguments):
    return exchange(function(fabric, *arguments))


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


def noisy_loader(data):
    return StreamingDataLoader(StreamingDataset(data, transform=with_noise), global_batch_size=4, shuffle=True)


def stop_and_go_on(fabric, data, path):
    loader, taken = noisy_loader(data).on(fabric), []
    for batch in loader:
        assert batch["id"].device == fabric.device
        taken.append(batch)
        if len(taken) == 3:
            time.sleep(0.5)  # The device loader gets as far ahead as it can.
            fabric.save(path, {"loader": loader})
            break
    loader = noisy_loader(data).on(fabric)
    fabric.load(path, {"loader": loader})
    for number, batch in enumerate(loader):
        taken.append(batch)
        loader.skip(5 if number == 1 else 0)
    return ids_of([*taken, *loader])


def test_the_saved_position_is_what_the_loop_was_given(tmp_path):
    data = numbered(tmp_path / "data", 200)
    replicas = launch(2, stop_and_go_on, data, tmp_path / "state")
    alone = noisy_loader(data)
    unbroken = [sorted(step) for step in ids_of([*alone, *alone])]
    assert [sorted(first + second) for first, second in zip(*replicas, strict=True)] == unbroken[:5] + unbroken[10:]


def read_until_it_fails(fabric, data):
    taken = []
    loader = StreamingDataLoader(StreamingDataset(data, transform=partial(fail_from, 20)), 2).on(fabric)
    try:
        taken.extend(loader)
    except Exception as error:
        return len(taken), loader.state_dict()["step"], "the read failed" in str(error)
    return None


def test_a_read_error_reaches_the_loop(tmp_path):
    assert launch(2, read_until_it_fails, numbered(tmp_path, 40)) == [[5, 5, True]] * 2


def read_in_every_way(fabric, data):
    dataset = StreamingDataset(data)
    loaders = [StreamingDataLoader(dataset, 2), DataLoader(dataset, 2), DataLoader(dataset, 2, num_workers=1)]
    wrapped = [loaders[0].on(fabric), *map(fabric.setup_dataloaders, [StreamingDataLoader(dataset, 2), *loaders[1:]])]
    return [ids_of(loader) for loader in (*wrapped, loaders[1])]


def test_four_devices_each_get_their_own_share(tmp_path):
    for shares in zip(*launch(4, read_in_every_way, numbered(tmp_path, 12)), strict=True):
        assert sorted(id_ for share in shares for batch in share for id_ in batch) == list(range(12))
        assert [len(share) for share in shares] == [2] * 4


def through_setup_dataloaders(fabric, data):
    loader = StreamingDataLoader(StreamingDataset(data, transform=partial(fail_from, 20)), 2)
    wrapped, taken = fabric.setup_dataloaders(loader), []
    error = outcome_of(taken.extend, wrapped)["error"]
    return len(taken), "the read failed" in error, outcome_of(loader.state_dict)["error"]


def test_under_setup_dataloaders_an_error_reaches_the_loop_and_the_state_is_refused(tmp_path):
    for taken, raised, refusal in launch(2, through_setup_dataloaders, numbered(tmp_path, 40)):
        assert (taken, raised) == (5, True)
        assert "loader.on(fabric)" in refusal


def on_two_hosts(fabric):
    """Ordinals 0 and 2 are on one host, and 1 and 3 on the other, as a pod's wiring may have it."""
    import torch_xla
    from torch_xla import runtime

    from headrace.topology import xla

    exchange(None)
    runtime.local_device_count, runtime.host_index = lambda: 2, lambda: runtime.global_ordinal() % 2
    runtime.local_ordinal = lambda: torch_xla.device().index // 2
    if fabric.global_rank == 0:  # These hosts share a process, so the answer can't be kept for it.
        xla._first_rank_of_host = xla._first_rank_of_host.__wrapped__
    exchange(None)
    topology = Topology.detect(fabric)
    return topology.rank, topology.ranks_per_node


def test_a_hosts_replicas_are_neighbours_whatever_their_ordinals():
    assert launch(4, on_two_hosts) == [[0, 2], [2, 2], [1, 2], [3, 2]]


def test_the_runtime_is_left_alone(tmp_path):
    def run():
        import torch_xla

        loader = noisy_loader(numbered(tmp_path, 8))
        counts = len(loader), len(list(loader)), len(list(DataLoader(loader.dataset, 4, num_workers=1)))
        return counts, torch_xla._XLAC._xla_runtime_is_initialized()

    assert with_devices(2, run) == [[2, 2, 2], False]


def as_host(index, count):
    """CPU devices can't span processes, so the pod is make-believe. Returns the specs that tensors are sent with."""
    import torch_xla
    from torch_xla import runtime
    from torch_xla.core import xla_model

    runtime.use_spmd()
    torch_xla.device()
    assert (runtime.global_runtime_device_count(), Topology.detect().world_size) == (2, 1)
    runtime.process_index, runtime.process_count = lambda: index, lambda: count
    send, sent = xla_model.send_cpu_data_to_device, []

    def recording(tensor, device, spec=None):
        sent.append([list(tensor.shape), spec.minibatch, spec.can_apply(tensor)])
        return send(tensor, device, spec)

    xla_model.send_cpu_data_to_device = recording
    return sent


def pairs(count):
    return [{"x": torch.full((4,), number), "y": number} for number in range(count)]


def local_rows(tensor):
    import torch_xla

    return [len(shard) for shard, _ in torch_xla._XLAC._get_local_shards([tensor])[0]]


@pytest.mark.parametrize("given", ["nothing", "one spec", "by field"])
def test_spmd_makes_one_global_batch_of_the_hosts_shares(given):
    def run():
        sent = as_host(2, 3)
        from torch_xla.distributed import spmd

        spec = spmd.ShardingSpec(spmd.Mesh([0, 1], (2, 1), ("data", "model")), ("data", "model"))
        sharding = {"nothing": None, "one spec": spec, "by field": {"x": spec}}[given]
        loader = StreamingDataLoader(pairs(600), 4, seed=1).on(
            L.Fabric(accelerator="tpu", devices=1), input_sharding=sharding
        )
        batch = next(iter(loader))
        return batch["y"].tolist(), [local_rows(batch[key]) for key in "xy"], sent, loader.state_dict()["step"]

    assert with_devices(2, run) == [[8, 9, 10, 11], [[2, 2], [2, 2]], [[[4, 4], True, True], [[4], True, True]], 1]


def test_spmd_gives_every_host_the_whole_batch_if_the_mesh_does_not_split_it_over_all_devices():
    def run():
        sent = as_host(2, 3)
        from torch_xla.distributed import spmd

        spec = spmd.ShardingSpec(spmd.Mesh([0, 1], (1, 2), ("data", "model")), ("data", "model"))
        loader = StreamingDataLoader(pairs(24), global_batch_size=6, seed=1)
        return next(iter(loader.on(L.Fabric(accelerator="tpu", devices=1), input_sharding=spec)))["y"].tolist(), sent

    assert with_devices(2, run) == [list(range(6)), [[[6, 4], False, True], [[6], False, False]]]


def test_spmd_refuses_shares_that_xla_would_take_for_the_whole():
    def run():
        as_host(1, 2)
        fabric = L.Fabric(accelerator="tpu", devices=1)
        ways = [
            fabric.setup_dataloaders(StreamingDataLoader(pairs(24), 4)),
            StreamingDataLoader(pairs(24), 3, seed=1).on(fabric),
        ]
        return [outcome_of(list, loader)["error"] for loader in ways]

    untold, uneven = with_devices(2, run)
    assert "loader.on(fabric)" in untold
    assert "2 devices must divide" in uneven


def test_spmd_under_the_trainer(tmp_path):
    def run():
        sent, model = as_host(1, 2), Recorder()
        data = StreamingDataModule(range(64), global_batch_size=8, shuffle=False, num_workers=0)
        model.save_to = tmp_path / "end.ckpt"
        quiet_trainer(accelerator="tpu", max_steps=2).fit(model, data)
        return model.steps, sent[-2:], torch.load(model.save_to)["headrace"]["loaders"][0]["offset"]

    assert with_devices(2, run) == [[[4, 5, 6, 7], [12, 13, 14, 15]], [[[4], True, True]] * 2, 16]


def test_the_example_starts_and_resumes(tmp_path):
    data = write(tmp_path / "data", [np.arange(256, dtype=np.uint8)] * 4, tokens=True)

    def run(steps):
        sys.path.insert(0, str(ROOT / "examples"))
        from pretrain_fabric import main

        sizes = ["--context=8", "--width=8", "--depth=1", "--global-batch-size=4", f"--steps={steps}"]
        main([str(data), "--accelerator=tpu", f"--checkpoint-dir={tmp_path}", *sizes])
        saved = torch.load(tmp_path / "last.ckpt")
        return saved["step"], saved["data"]["offset"], int(saved["optimizer"]["state"][0]["step"])

    assert with_devices(2, run, 2) == [2, 8, 2]
    assert with_devices(2, run, 3) == [3, 12, 3]
