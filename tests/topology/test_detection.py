"""Each source of the topology, in the order in which they count."""

import gc
import json
import logging
import subprocess
import sys

import lightning as L
import pytest
import torch

from headrace import HeadraceError, StreamingDataLoader, Topology, VertexAIEnvironment
from headrace.errors import HeadraceWarning
from tests.topology.ranks import join_group, on_ranks, outcome_of
from tests.training import Recorder, quiet_trainer

needs_meshes = pytest.mark.skipif(torch.__version__ < "2.4", reason="This torch has no meshes with named groups.")

POOLS = {
    "workerpool0": ["first:2222"],
    "workerpool1": ["b:2222", "c:2222"],
    "workerpool2": ["d:1"],
    "workerpool3": ["e:1"],
}
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
SRUN = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3"


def spec(pool="workerpool1", index=1, cluster=POOLS):
    job = {"args": ["--token=hunter2"]}
    return json.dumps({"cluster": cluster, "task": {"type": pool, "index": index}, "job": job}, separators=",:")


@pytest.fixture
def export(monkeypatch):
    def export(variables):
        for assignment in variables.split():
            monkeypatch.setenv(*assignment.split("=", 1))

    return export


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param("CUDA_VISIBLE_DEVICES=0,1,2,3", (0, 1, 1), id="visible GPUs"),
        pytest.param(TORCHRUN, (5, 8, 4), id="torchrun"),
        pytest.param("RANK=3 WORLD_SIZE=12 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", (3, 12, 1), id="torchrun, uneven nodes"),
        pytest.param(f"{SRUN} {TORCHRUN}", (5, 8, 4), id="srun torchrun"),
        pytest.param("RANK=2 WORLD_SIZE=3", (2, 3, 1), id="Kubeflow"),
        pytest.param(f"{SRUN} SLURM_STEP_TASKS_PER_NODE=2(x2)", (3, 4, 2), id="srun"),
        pytest.param(f"{SRUN} SLURM_STEP_TASKS_PER_NODE=3,1", (3, 4, 1), id="srun, uneven nodes"),
        pytest.param(f"{SRUN} WORLD_SIZE=4", (3, 4, 1), id="srun, with the size exported"),
        pytest.param(f"{SRUN} WORLD_SIZE=4 RANK=3", (3, 4, 1), id="srun, with both exported"),
        pytest.param("SLURM_JOB_ID=9 SLURM_NTASKS=16 SLURM_PROCID=0", (0, 1, 1), id="batch script"),
        pytest.param(f"{SRUN} SLURM_PROCID=0 SLURM_PTY_PORT=1234", (0, 1, 1), id="srun --pty"),
        pytest.param(f"{SRUN} SLURM_PROCID=0 SLURM_STEP_ID=4294967290", (0, 1, 1), id="salloc"),
        pytest.param(f"{SRUN} OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8", (6, 8, 1), id="mpirun under SLURM"),
        pytest.param("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", (1, 2, 2), id="MPICH"),
        pytest.param(f"CLUSTER_SPEC={spec()} RANK=2 WORLD_SIZE=5", (2, 3, 1), id="Vertex AI"),
        pytest.param(f"CLUSTER_SPEC={spec()} {TORCHRUN}", (5, 8, 4), id="torchrun on Vertex AI"),
        pytest.param(f"CLUSTER_SPEC={spec('workerpool3', 0)}", (0, 1, 1), id="Vertex AI's evaluator"),
        pytest.param(f"CLUSTER_SPEC={spec('chief', 0, {'chief': ['a']})}", (0, 1, 1), id="Vertex AI, one replica"),
        pytest.param("WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=0", (0, 1, 1), id="Lightning's child before launch"),
    ],
)
def test_launchers(variables, expected, export):
    export(variables)
    assert Topology.detect() == Topology(*expected)


@pytest.mark.parametrize(
    ("variables", "says"),
    [
        ("RANK=4 WORLD_SIZE=4", "RANK=4 is outside a world of WORLD_SIZE=4"),
        ("RANK=0 WORLD_SIZE=0", "outside a world"),
        ("RANK=one WORLD_SIZE=4", "RANK must be a whole number, but is 'one'"),
        ("RANK=2", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=2", "RANK is not set"),
        (f"{TORCHRUN} LOCAL_RANK=4", "LOCAL_WORLD_SIZE=4 contradicts"),
        (f"{TORCHRUN} LOCAL_WORLD_SIZE=9", "LOCAL_WORLD_SIZE=9 contradicts"),
        (f"{SRUN} RANK=0 WORLD_SIZE=4", "rank 0 of 4, but SLURM_PROCID and SLURM_STEP_NUM_TASKS say 3 of 4"),
        ("CLUSTER_SPEC={hunter2", "not JSON"),
        ("CLUSTER_SPEC=[]", 'no "cluster"'),
        ('CLUSTER_SPEC={"cluster":{}}', 'no "task"'),
        (f"CLUSTER_SPEC={spec('workerpool7')}", "'workerpool7', is not among"),
        (f"CLUSTER_SPEC={spec(index=2)}", "index is 2, and its pool has 2"),
        (f"CLUSTER_SPEC={spec(index='1')}", "index is '1'"),
        (f"CLUSTER_SPEC={spec(cluster=POOLS | {'workerpool0': 'a:1'})}", "not a list"),
        (f"CLUSTER_SPEC={spec(cluster=POOLS | {'workerpool0': ['a']})}", "not host:port"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_variables(variables, says, export):
    export(variables)
    with pytest.raises(HeadraceError, match=says) as caught:
        Topology.detect()
    assert "hunter2" not in str(caught.value)


def test_a_stated_topology_wins_and_is_checked(export):
    export("RANK=9 WORLD_SIZE=2")
    assert [batch.tolist() for batch in StreamingDataLoader(range(4), 2, topology=Topology(1, 2))] == [[2, 3]]
    with pytest.raises(HeadraceError, match="rank is 2, but with world_size=2"):
        Topology(2, 2)
    with pytest.raises(HeadraceError, match="takes a Trainer, a Fabric, an Accelerator or a DeviceMesh"):
        Topology.detect("ddp")


@pytest.mark.parametrize("sizes", [(2, 4, 6), (4, 2, 4, 2), (1, 3, 8)])
def test_nodes_of_different_sizes_still_get_disjoint_shares(sizes, export):
    ids = []
    for node, size in enumerate(sizes):
        for local in range(size):
            export(f"RANK={sum(sizes[:node]) + local} WORLD_SIZE=12 LOCAL_RANK={local} LOCAL_WORLD_SIZE={size}")
            ids += torch.cat(list(StreamingDataLoader(range(480), 8, shuffle=True))).tolist()
    assert sorted(ids) == list(range(480))


def test_one_line_says_what_was_found(export, caplog):
    export("PMI_RANK=0 PMI_SIZE=37")
    with caplog.at_level(logging.INFO, "headrace"):
        loader = StreamingDataLoader(range(74), 2)
        assert len(loader) == len(list(loader)) == 1
    assert caplog.messages == ["Data-parallel rank 0 of 37, from PMI_RANK and PMI_SIZE."]


def test_detection_imports_no_torch():
    code = "import sys, headrace; headrace.Topology.detect(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "False\n"


@pytest.mark.parametrize(
    "host",
    [
        lambda: L.Fabric(accelerator="cpu", strategy="ddp", devices=2),
        lambda: quiet_trainer(devices=2, strategy="ddp_fork"),
    ],
)
def test_asking_before_the_launch_is_an_error_and_not_rank_0(host):
    with pytest.raises(HeadraceError, match="not known until"):
        Topology.detect(host())


def test_the_vertex_environment(export):
    assert (VertexAIEnvironment.detect(), VertexAIEnvironment().num_nodes) == (False, 1)
    export(f"CLUSTER_SPEC={spec()}")
    cluster = VertexAIEnvironment()
    assert (cluster.num_nodes, cluster.node_rank(), cluster.main_address, cluster.main_port) == (3, 2, "first", 2222)
    with pytest.raises(HeadraceError, match="num_nodes is 5, but this job has 3"):
        cluster.validate_settings(num_devices=2, num_nodes=5)
    export(f"CLUSTER_SPEC={spec('workerpool3', 0)}")
    with pytest.warns(HeadraceWarning, match="takes no part in training"):
        assert VertexAIEnvironment().num_nodes == 1


def first_batch(**options):
    return next(iter(StreamingDataLoader(range(64), 2, **options))).tolist()


def test_groups_of_unknown_purpose_must_be_explained():
    def rank():
        number = join_group()
        before = first_batch()
        for members in ([0, 1], [2, 3]):
            torch.distributed.new_group(members)
        model = Recorder()
        quiet_trainer(devices=4, max_steps=1).fit(model, StreamingDataLoader(range(64), 2))
        return before, outcome_of(first_batch)["error"], first_batch(topology=Topology(number // 2, 2)), model.steps

    for number, (before, error, told, steps) in enumerate(on_ranks(4, rank)):
        assert before == [2 * number, 2 * number + 1]
        assert "tensor or pipeline parallelism" in error
        assert "topology=" in error
        assert (told, steps) == ([[0, 1], [2, 3]][number // 2], [list(range(8))])


@needs_meshes
def test_a_mesh_is_not_missed_after_the_collector_is_frozen():
    from torch.distributed.device_mesh import init_device_mesh

    def rank(shape, names):
        join_group()
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        gc.freeze()
        return outcome_of(first_batch), mesh.ndim

    lightnings = ("data_parallel", "tensor_parallel")
    assert [each["value"] for each, _ in on_ranks(4, rank, (2, 2), lightnings)] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert [each["value"] for each, _ in on_ranks(2, rank, (1, 2), lightnings)] == [[0, 1], [0, 1]]
    assert all("need the same batch" in each["error"] for each, _ in on_ranks(2, rank, (2,), ("tp",)))


@needs_meshes
def test_replicas_whose_ranks_are_not_neighbours():
    from torch.distributed.device_mesh import init_device_mesh

    def rank():
        replica = join_group() // 2 % 2
        mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
        told = [Topology(replica, 2), Topology.detect(mesh), Topology.detect(mesh["dp"])]
        bare, part = outcome_of(first_batch), outcome_of(Topology.detect, mesh["tp"])
        return [first_batch(topology=each) for each in told], bare["error"], part["error"]

    for number, (batches, bare, part) in enumerate(on_ranks(8, rank)):
        assert batches == [[0, 1] if number in (0, 1, 4, 5) else [2, 3]] * 3
        assert "need the same batch" in bare
        assert "is one replica" in part


@needs_meshes
@pytest.mark.parametrize(
    ("names", "ranks", "size"),
    [(("dp_replicate", "dp_shard"), [0, 1, 2, 3], 4), (("data_parallel", "tensor_parallel"), [0, 0, 1, 1], 2)],
)
def test_meshes_that_a_bare_loader_understands(names, ranks, size):
    from torch.distributed.device_mesh import init_device_mesh

    def rank():
        join_group()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        return [(each.rank, each.world_size) for each in (Topology.detect(), Topology.detect(mesh))]

    assert on_ranks(4, outcome_of, rank) == [{"value": [[n, size]] * 2, "error": None, "warnings": []} for n in ranks]


@needs_meshes
def test_a_mesh_with_unknown_names_is_not_guessed_at():
    from torch.distributed.device_mesh import init_device_mesh

    def rank():
        join_group()
        return Topology.detect(init_device_mesh("cpu", (2, 1), mesh_dim_names=("x", "y")))

    assert all("dimension 'x'" in outcome["error"] for outcome in on_ranks(2, outcome_of, rank))


@needs_meshes
def test_a_bare_loader_refuses_a_mesh_that_has_no_group_of_its_own():
    from torch.distributed.device_mesh import init_device_mesh

    def rank():
        join_group()
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        return outcome_of(first_batch)["error"], first_batch(topology=Topology.detect(mesh))

    for error, batch in on_ranks(2, rank):
        assert "need the same batch" in error
        assert batch == [0, 1]
