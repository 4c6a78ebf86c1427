"""The variables that torchrun, Kubeflow, MPI, SLURM and Vertex AI set."""

import os
import re
from dataclasses import replace

from headrace.errors import HeadraceError, brief
from headrace.order.dealing import Ranks
from headrace.topology.vertex import vertex_cluster

_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)
# SLURM numbers a batch script and an interactive shell from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def from_launcher() -> tuple[str, Ranks] | None:
    """Launchers nest, as in `srun torchrun`, and the innermost counts."""
    if _is_set("LOCAL_WORLD_SIZE") and (found := _torchrun()):
        return found
    # On Vertex AI, RANK and WORLD_SIZE count machines, and perhaps reduction servers too.
    if not (_is_set("LOCAL_RANK") and _is_set("RANK")) and (cluster := vertex_cluster()):
        return "CLUSTER_SPEC", Ranks(cluster.node_rank, cluster.num_nodes)
    plain, outer = _pair("RANK", "WORLD_SIZE"), _mpi() or _slurm()
    if plain and outer and plain[1].world_size <= outer[1].world_size:
        (_, said), (origin, task) = plain, outer
        if (said.rank, said.world_size) != (task.rank, task.world_size):
            raise HeadraceError(
                f"RANK and WORLD_SIZE say that this is rank {said.rank} of {said.world_size}, but {origin} say "
                f"{task.rank} of {task.world_size}. Unset the first two, or set them inside each task."
            )
        return outer
    if not (plain or outer):
        _refuse_half_a_pair()
    return plain or outer


def _torchrun() -> tuple[str, Ranks] | None:
    pair = _pair("RANK", "WORLD_SIZE")
    if pair is None:
        return None
    origin, found = pair
    local_size, local_rank = _number("LOCAL_WORLD_SIZE"), _number("LOCAL_RANK", found.rank)
    if not 0 < local_size <= found.world_size or (_is_set("LOCAL_RANK") and local_rank >= local_size):
        raise HeadraceError(
            f"LOCAL_WORLD_SIZE={local_size} contradicts LOCAL_RANK={local_rank} or WORLD_SIZE={found.world_size}. "
            "Leave these variables to the launcher."
        )
    # Nodes may differ in size. One can share its lanes only if it starts at a multiple of its own.
    return origin, replace(found, ranks_per_node=local_size if found.rank % local_size == local_rank else 1)


def _mpi() -> tuple[str, Ranks] | None:
    for rank, size, local_size in _MPI_VARIABLES:
        pair = _pair(rank, size)
        if pair:
            origin, found = pair
            # With several nodes, nothing tells a rank whether the others have as many.
            on_one_node = _number(local_size, 1) == found.world_size
            return origin, replace(found, ranks_per_node=found.world_size if on_one_node else 1)
    return None


def _slurm() -> tuple[str, Ranks] | None:
    # A batch script and an interactive shell see the job's count of tasks too, but are one process.
    step = _number("SLURM_STEP_ID", _number("SLURM_STEPID", -1)) & 0xFFFFFFFF
    if _is_set("SLURM_PTY_PORT") or (_is_set("SLURM_JOB_ID") and step >= _FIRST_SPECIAL_STEP):
        return None
    found = _pair("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") or _pair("SLURM_PROCID", "SLURM_NTASKS")
    uniform = re.fullmatch(r"([1-9]\d{0,8})(\(x\d+\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return (found[0], replace(found[1], ranks_per_node=int(uniform[1]))) if found and uniform else found


def _refuse_half_a_pair() -> None:
    # Lightning's own launcher sets WORLD_SIZE and these. Its ranks are known once it has launched them.
    if _is_set("LOCAL_RANK") or _is_set("NODE_RANK"):
        return
    for given, missing, alone in (("RANK", "WORLD_SIZE", 0), ("WORLD_SIZE", "RANK", 1)):
        if (value := _number(given, alone)) > alone:
            raise HeadraceError(
                f"{given} is {value}, but {missing} is not set. Set both or neither, or pass topology=."
            )


def _pair(rank_name: str, size_name: str) -> tuple[str, Ranks] | None:
    if not (_is_set(rank_name) and _is_set(size_name)):
        return None
    rank, size = _number(rank_name), _number(size_name)
    if rank == -1:  # What some scripts set to say "not distributed".
        return None
    if not 0 <= rank < size:
        raise HeadraceError(
            f"{rank_name}={rank} is outside a world of {size_name}={size}. Ranks count from 0 and stay below the size."
        )
    return f"{rank_name} and {size_name}", Ranks(rank, size)


def _is_set(name: str) -> bool:
    return bool(os.environ.get(name))


def _number(name: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise HeadraceError(
            f"{name} must be a whole number, but is {brief(os.environ[name])}. Fix or unset it."
        ) from None
