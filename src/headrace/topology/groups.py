"""torch's process groups and device meshes."""

import sys
from functools import lru_cache
from typing import Any

from headrace.compat import torch_distributed
from headrace.errors import HeadraceError, brief
from headrace.order.dealing import Ranks
from headrace.topology.launchers import from_launcher

# The words of a dimension's name, as in "dp_shard" or "tensor_parallel".
_DATA_WORDS = {"dp", "ddp", "fsdp", "hsdp", "data", "batch", "replicate", "shard"}
_MODEL_WORDS = {"tp", "pp", "cp", "sp", "mp", "tensor", "pipeline", "context", "sequence", "model"}
_LIGHTNING_GROUPS = ("mesh_data_parallel", "mesh_tensor_parallel")
_STATE_IT = "Pass topology=Topology.detect(mesh), or topology=Topology(data_parallel_rank, data_parallel_size)."


def from_process_group() -> tuple[str, Ranks] | None:
    if not torch_distributed.is_initialized():
        return None
    distributed = sys.modules["torch.distributed"]
    rank, size = distributed.get_rank(), distributed.get_world_size()
    groups = torch_distributed.own_groups()
    # Along a dimension that spans the world, a mesh may use the default group.
    replicas, partners = (dict(groups).get(name, range(size)) for name in _LIGHTNING_GROUPS)
    if size > 1 and len(replicas) * len(partners) == size:
        return "Lightning's device mesh", Ranks(replicas.index(rank), len(replicas))
    _refuse_model_parallel_meshes(id(distributed.group.WORLD), len(groups))
    for name, members in groups:
        if 1 < len(members) < size and not _splits_data(name):
            raise HeadraceError(
                f"The {size} ranks have formed smaller process groups. If those are for tensor or pipeline "
                f"parallelism, their ranks need the same batch. {_STATE_IT} If every rank should get its own data, "
                "that is topology=Topology(torch.distributed.get_rank(), torch.distributed.get_world_size())."
            )
    return "torch.distributed", Ranks(rank, size, ranks_per_node(rank, size))


def from_mesh(mesh: Any) -> tuple[str, Ranks]:
    coordinate, shape = mesh.get_coordinate(), tuple(mesh.mesh.shape)
    if coordinate is None:
        raise HeadraceError("This rank is not in the mesh. Pass the mesh that it belongs to.")
    names = mesh.mesh_dim_names or [""] * len(shape)
    rank, size = 0, 1
    for name, place, length in zip(names, coordinate, shape, strict=True):
        if length == 1 or _splits_model(name):
            continue
        if len(shape) > 1 and not _splits_data(name):
            raise HeadraceError(
                f"It is not clear whether ranks along the mesh's dimension {brief(name)} take different data. Pass the "
                "dimension that does, as in Topology.detect(mesh['dp']), or state Topology(rank, world_size)."
            )
        rank, size = rank * length + place, size * length
    is_part = mesh.size() < sys.modules["torch.distributed"].get_world_size()
    if is_part and all(map(_splits_model, names)):
        raise HeadraceError(f"The mesh {brief(names)} is one replica, and says nothing of the others. Pass the whole.")
    return "the device mesh", Ranks(rank, size)


@lru_cache(maxsize=1)
def _refuse_model_parallel_meshes(world: int, group_count: int) -> None:
    """The search is slow, so it is made again only when the process groups have changed."""
    for mesh in torch_distributed.live_meshes():
        for name, length in zip(mesh.mesh_dim_names or (), mesh.mesh.shape, strict=False):
            if length > 1 and _splits_model(name):
                raise HeadraceError(
                    f"The ranks along the mesh's dimension {brief(name)} need the same batch, and this loader was not "
                    f"told how the mesh is used. {_STATE_IT}"
                )


def _splits_model(name: str) -> bool:
    return not _MODEL_WORDS.isdisjoint(name.lower().split("_"))


def _splits_data(name: str) -> bool:
    return not _splits_model(name) and not _DATA_WORDS.isdisjoint(name.lower().split("_"))


def ranks_per_node(rank: int, size: int) -> int:
    try:
        launched = from_launcher()
    except HeadraceError:  # The group has formed, so whatever is wrong with the variables did no harm.
        return 1
    found = launched[1] if launched else Ranks()
    return found.ranks_per_node if (found.rank, found.world_size) == (rank, size) else 1
