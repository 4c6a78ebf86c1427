"""The last stage under XLA: batches go to the device, with their tickets kept beside them."""

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from importlib import import_module
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from headrace.compat import xla
from headrace.errors import HeadraceError
from headrace.loading.making.pipeline import Batches
from headrace.order.dealing import Ranks
from headrace.order.schedule import Ticket


def to_xla_device(
    batches: Batches, device: torch.device, wrap: Callable[[Any], Any], ranks: Ranks, input_sharding: Any
) -> Batches:
    """`wrap` is the strategy's `process_dataloader`. Batches may still be on the CPU if it has no device loader."""
    with closing(batches):
        if xla.is_spmd() and (ranks.world_size > 1 or input_sharding is not None):
            for ticket, batch in batches:
                rows = ticket.draws.shape[1] if ranks.world_size > 1 else None
                yield ticket, as_global(batch, device, rows, input_sharding)
            return
        source = _Source(batches)
        device_loader = wrap(source)
        if device_loader is source:
            yield from batches
            return
        try:
            for batch in device_loader:
                yield source.tickets.popleft(), batch
        finally:
            xla.stop_threads(device_loader)  # They must be out of `batches` before that can be closed.


def splits_batch_over_all_devices(input_sharding: Any) -> bool:
    """Only then can each host load a share. Otherwise XLA needs the whole batch on every host."""
    if isinstance(input_sharding, Mapping):
        return all(map(splits_batch_over_all_devices, input_sharding.values()))
    if input_sharding is None:
        return True
    mesh = input_sharding.mesh
    return math.prod(mesh.mesh_shape[axis] for axis in _batch_axes(input_sharding)) == int(mesh.size())


def _batch_axes(spec: Any) -> list[int]:
    first = spec.partition_spec[0]
    axes = [each for each in (first if isinstance(first, tuple) else (first,)) if each is not None]
    return [spec.mesh.get_axis_name_idx(each) if isinstance(each, str) else each for each in axes]


def as_global(batch: Any, device: torch.device, rows: int | None, input_sharding: Any) -> Any:
    """Under SPMD: this host's `rows`, as its part of one global batch. With None, the host has the whole batch."""
    spmd, pjrt = import_module("torch_xla.distributed.spmd"), sys.modules["torch_xla.runtime"]
    if isinstance(input_sharding, Mapping):
        if not isinstance(batch, Mapping):
            raise HeadraceError("input_sharding is a dict, but the batch is not. Give one ShardingSpec.")
        return {key: as_global(value, device, rows, input_sharding.get(key)) for key, value in batch.items()}
    mesh = input_sharding.mesh if input_sharding else spmd.get_global_mesh() or spmd.get_1d_mesh()
    axes = tuple(
        dict.fromkeys([*(_batch_axes(input_sharding) if input_sharding else ()), *range(len(mesh.mesh_shape))])
    )
    devices = pjrt.addressable_runtime_device_count()

    def send(tensor: torch.Tensor) -> Any:
        if rows is None:
            spec = input_sharding and spmd.ShardingSpec(mesh, input_sharding.partition_spec)
        elif tensor.shape[:1] == (rows,) and not rows % devices:
            # XLA ignores a spec of another length than the tensor's shape, and would take the share for the whole.
            spec = spmd.ShardingSpec(mesh, (axes, *[None] * (tensor.dim() - 1)), minibatch=True)
        else:
            raise HeadraceError(
                f"Under SPMD each tensor needs a row for each of this host's {rows} samples, and the {devices} devices "
                f"must divide those, but one has the shape {tuple(tensor.shape)}. Use a batch size that all devices "
                "divide and pad_last=True for evaluation, or have every host load it all with topology=Topology()."
            )
        return sys.modules["torch_xla.core.xla_model"].send_cpu_data_to_device(tensor, device, spec)[0]

    return apply_to_collection(batch, torch.Tensor, send)


class _Source:
    """What XLA's device loader reads, in a thread of its own."""

    dataset = None

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self.tickets: deque[Ticket] = deque()

    def __iter__(self) -> Iterator[Any]:
        try:
            for ticket, batch in self._batches:
                self.tickets.append(ticket)
                yield batch
        except Exception as error:
            thread = xla.device_loader_thread()
            if thread is None:
                raise
            thread.report(error)
