import lightning as L
import pytest
import torch
from lightning.fabric import strategies

from headrace import HeadraceError, StreamingDataLoader, StreamingDataset, VertexAIEnvironment
from tests.samples import write
from tests.topology.ranks import in_process, in_processes, on_ranks, outcome_of, vertex_nodes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

LEGS = ((3, 5), (2, 11), (1, 18))
WAYS = {"on": lambda fabric, loader: loader.on(fabric), "setup_dataloaders": L.Fabric.setup_dataloaders}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), [{"id": number} for number in range(100)])


def loader_of(data, **options):
    return StreamingDataLoader(StreamingDataset(data), global_batch_size=12, shuffle=True, **options)


def take(loader, count):
    batches = []
    while len(batches) < count:
        batches += [batch["id"].tolist() for _, batch in zip(range(count - len(batches)), loader, strict=False)]
    return batches


def as_steps(ranks, accumulate=1):
    starts = range(0, len(ranks[0]), accumulate)
    return [sorted(id_ for rank in ranks for batch in rank[n : n + accumulate] for id_ in batch) for n in starts]


@pytest.mark.parametrize("way", [*WAYS, "neither"])
@pytest.mark.parametrize("devices", [1, 2, 4])
def test_a_loader_built_before_the_launch(devices, way, monkeypatch):
    # With a CUDA build of torch, Fabric would refuse to fork after an earlier test's Trainer, even for the CPU.
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: False)

    def launch():
        fabric = L.Fabric(accelerator="cpu", strategy="ddp_fork" if devices > 1 else "auto", devices=devices)
        loader = StreamingDataLoader(range(64), 2, shuffle=True)
        assert len(loader) == 32
        loader = loader.on(fabric) if way == "on" else loader

        def rank(fabric):
            ours = fabric.setup_dataloaders(loader) if way == "setup_dataloaders" else loader
            return len(ours), fabric.all_gather(torch.cat(list(ours))).flatten().tolist()

        return fabric.launch(rank)

    length, ids = in_process(launch)
    assert (length, sorted(ids)) == (32 // devices, list(range(64)))


@pytest.mark.parametrize("way", WAYS)
def test_three_ranks_then_two_then_one(way, data, tmp_path):
    def leg(devices, steps):
        fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=devices)
        fabric.launch()
        loader = WAYS[way](fabric, loader_of(data, accumulate_grad_batches=2, num_workers=1))
        if (tmp_path / "state").exists():
            fabric.load(tmp_path / "state", {"loader": loader})
        batches = take(loader, 2 * (steps - loader.state_dict()["step"]))
        fabric.barrier()
        fabric.save(tmp_path / "state", {"loader": loader})
        return batches

    steps = [step for devices, end in LEGS for step in as_steps(on_ranks(devices, leg, devices, end), 2)]
    assert steps == as_steps([take(loader_of(data), 18)])


@pytest.mark.skipif(not hasattr(strategies, "ModelParallelStrategy"), reason="This Lightning has no such strategy.")
@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_parallel_mesh_with_sharded_checkpoints(way, data, tmp_path):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def split(model, mesh):
        return parallelize_module(model, mesh["tensor_parallel"], ColwiseParallel())

    def leg(replicas, steps):
        strategy = strategies.ModelParallelStrategy(split, data_parallel_size=replicas, tensor_parallel_size=2)
        fabric = L.Fabric(accelerator="cpu", strategy=strategy, devices=2 * replicas)
        fabric.launch()
        loader = WAYS[way](fabric, loader_of(data))
        state = {"model": fabric.setup(torch.nn.Linear(2, 2)), "data": None}
        if replicas < 3:
            fabric.load(tmp_path / str(replicas + 1), state)
            loader.load_state_dict(state["data"])
        batches = take(loader, steps - loader.state_dict()["step"])
        fabric.save(tmp_path / str(replicas), state | {"data": loader.state_dict()})
        return batches

    steps = []
    for replicas, end in LEGS:
        ranks = on_ranks(2 * replicas, leg, replicas, end)
        assert ranks[::2] == ranks[1::2]
        steps += as_steps(ranks[::2])
    assert steps == as_steps([take(loader_of(data), 18)])


@pytest.mark.skipif(not hasattr(strategies, "ModelParallelStrategy"), reason="This Lightning has no such strategy.")
def test_a_loader_in_a_sharded_checkpoint_is_restored_or_refused(data, tmp_path):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def rank():
        strategy = strategies.ModelParallelStrategy(
            lambda model, mesh: parallelize_module(model, mesh["tensor_parallel"], ColwiseParallel()),
            data_parallel_size=1,
            tensor_parallel_size=2,
        )
        fabric = L.Fabric(accelerator="cpu", strategy=strategy, devices=2)
        fabric.launch()
        model = fabric.setup(torch.nn.Linear(2, 2))
        for unaware in (loader_of(data), fabric.setup_dataloaders(loader_of(data))):
            with pytest.raises(HeadraceError, match=r"never restores a loader.*loader.on\(fabric\)"):
                fabric.save(tmp_path / "refused", {"model": model, "loader": unaware})
        loader = loader_of(data).on(fabric)
        first = take(loader, 3)
        fabric.save(tmp_path / "saved", {"model": model, "loader": loader})
        state = {"model": model, "loader": loader_of(data).on(fabric)}
        fabric.load(tmp_path / "saved", state)
        return first + take(state["loader"], 7)

    assert on_ranks(2, rank) == [take(loader_of(data), 10)] * 2


def test_the_seed_is_that_of_rank_zero_and_then_the_checkpoints(data):
    def rank():
        fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=2)
        fabric.launch()
        L.seed_everything(2**32 - 2 + fabric.global_rank)
        loader = loader_of(data).on(fabric)
        first = take(loader, 3)
        L.seed_everything(5)
        resumed = loader_of(data)
        resumed.load_state_dict(loader.state_dict())
        return first + take(resumed.on(fabric), 7)

    assert as_steps(on_ranks(2, rank)) == as_steps([take(loader_of(data, seed=2**32 - 2), 10)])


def test_a_look_on_one_rank_alone_is_noticed(data):
    def rank(lookers):
        fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=2)
        fabric.launch()
        loader = loader_of(data).on(fabric)
        if fabric.global_rank in lookers:
            next(iter(loader))
        error = outcome_of(take, loader, 20)["error"]
        fabric.barrier()
        return error

    assert on_ranks(2, rank, (0, 1)) == [None, None]
    (error,) = filter(None, on_ranks(2, rank, (0,)))
    assert "all ranks must iterate alike" in error


def test_two_vertex_nodes(data):
    def node():
        with pytest.raises(HeadraceError, match="VertexAIEnvironment"):
            loader_of(data).on(L.Fabric(accelerator="cpu", devices=1))
        cluster = VertexAIEnvironment()
        fabric = L.Fabric(accelerator="cpu", devices=1, plugins=[cluster], num_nodes=cluster.num_nodes)
        fabric.launch()
        return take(loader_of(data).on(fabric), 10)

    assert as_steps(in_processes(vertex_nodes(2), node)) == as_steps([take(loader_of(data), 10)])


def test_skipping_inside_the_loop(data):
    loader, steps = loader_of(data).on(L.Fabric(accelerator="cpu")), []
    for batch in loader:
        steps.append(batch["id"].tolist())
        loader.skip(2 if len(steps) == 1 else 0)
    whole = take(loader_of(data), 8)
    assert steps == whole[:1] + whole[3:]


def test_on_takes_only_a_fabric(data):
    with pytest.raises(HeadraceError, match="takes a Fabric or an Accelerator, not a str"):
        loader_of(data).on("cuda")
