"""The private names of `torch.distributed` that headrace uses. Nothing here imports it."""

import gc
import sys
from typing import Any


def is_initialized() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def own_groups() -> list[tuple[str, list[int]]]:
    """The description and the members of each process group that this rank is in. A mesh's are "mesh_<dimension>"."""
    distributed = sys.modules["torch.distributed"]
    groups = dict(distributed.distributed_c10d._world.pg_group_ranks)
    rank = distributed.get_rank()
    return [(getattr(group, "group_desc", ""), list(members)) for group, members in groups.items() if rank in members]


def live_meshes() -> list[Any]:
    """torch keeps no list of meshes, so this searches the heap."""
    kind = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", None)
    if kind is None:
        return []
    frozen = gc.get_freeze_count()
    gc.unfreeze()  # The search passes over frozen objects.
    try:
        return [each for each in gc.get_referrers(kind) if type(each) is kind]
    finally:
        if frozen:
            gc.freeze()


def collectives_so_far() -> int:
    """A count that rises whenever this rank takes part in a collective."""
    if not is_initialized():
        return 0
    groups = sys.modules["torch.distributed"].distributed_c10d._world.pg_map
    count = 0
    for group in list(groups):
        try:
            count += group._get_sequence_number_for_group()
        except RuntimeError:  # Only gloo, NCCL and UCC keep count.
            continue
    return count


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def sync_buffers_now(model: Any) -> None:
    """DDP would do this in the first forward pass of an evaluation, and in no later one."""
    if hasattr(model, "will_sync_module_buffers") and model.will_sync_module_buffers():
        model._sync_buffers()
        model.require_forward_param_sync = False
