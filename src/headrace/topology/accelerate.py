"""What an `Accelerator` knows."""

from typing import Any

from headrace.errors import HeadraceError
from headrace.order.dealing import Ranks
from headrace.topology.groups import from_mesh, ranks_per_node


def from_accelerator(accelerator: Any) -> tuple[str, Ranks]:
    if accelerator.distributed_type == "MEGATRON_LM":
        raise HeadraceError("Under Megatron-LM, pass topology=Topology(data_parallel_rank, data_parallel_size).")
    rank, size = accelerator.process_index, accelerator.num_processes
    mesh = getattr(accelerator, "torch_device_mesh", None)
    if mesh is not None and (found := from_mesh(mesh))[1].world_size < size:
        return found
    return "Accelerate", Ranks(rank, size, ranks_per_node(rank, size))
