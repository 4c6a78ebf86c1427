"""XLA's CPU devices as a stand-in for a TPU: threads of one process, as on TPU v2 and v3.

The runtime, the strategies and the device loader are the real ones. Only the count of chips and the collectives are
replaced, since CPU devices never meet in a compiled collective.
"""

import importlib.util
import threading
import traceback
from functools import partial, partialmethod

import pytest
import torch

from headrace.compat.lightning import _in_turn
from tests.topology.ranks import in_processes

needs_xla = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="Run by `nox -s xla`.")

_QUICK_COMPILING = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
_meeting = {}


def with_devices(count, function, *arguments):
    """Call the function in a new process, since the runtime can be started only once."""
    importlib.import_module("torch_xla.distributed.parallel_loader")  # Once, and not in every fork.

    def run():
        _stand_in(count)
        return function(*arguments)

    return in_processes([{"CPU_NUM_DEVICES": count, "XLA_FLAGS": _QUICK_COMPILING}], run)[0]


def exchange(value):
    """Every replica's value."""
    from torch_xla import runtime

    _meeting["values"][runtime.global_ordinal()] = value
    _meeting["barrier"].wait()
    values = list(_meeting["values"])
    _meeting["barrier"].wait()
    return values


def _stand_in(count):
    from lightning.fabric import fabric
    from lightning.fabric.accelerators.xla import XLAAccelerator
    from torch_xla._internal import pjrt
    from torch_xla.core import xla_model

    _meeting.update(values=[None] * count, barrier=threading.Barrier(count, timeout=60))
    XLAAccelerator.auto_device_count = staticmethod(lambda: count)
    XLAAccelerator.is_available.cache_clear()
    xla_model.rendezvous = lambda tag, payload=b"", replicas=(): exchange(payload)
    xla_model.all_gather = lambda tensor, dim=0, **_: torch.cat(exchange(tensor.cpu()), dim).to(tensor.device)
    xla_model.all_reduce = _all_reduce
    pjrt._SpawnFn.__call__ = partialmethod(_with_error_shown, pjrt._SpawnFn.__call__)
    # Fabric can fail when two threads leave `launch` at once. It is too late to prevent that once our code runs.
    fabric._replace_dunder_methods = partial(_in_turn, fabric._replace_dunder_methods)
    item, turn = torch.Tensor.item, threading.RLock()

    def item_in_turn(tensor):
        """The CPU runtime can crash in this call, rarely. Two replicas making it at once are the likely cause."""
        with turn:
            return item(tensor)

    torch.Tensor.item = item_in_turn


def _with_error_shown(replica, call):
    """XLA raises only the first replica's error, which may say no more than that the second never came."""
    try:
        call(replica)
    except Exception:
        traceback.print_exc()
        raise


@torch.no_grad()
def _all_reduce(kind, tensors, scale=1.0, **_):
    import torch_xla

    assert kind == "sum"
    torch_xla.sync()  # One graph for all the tensors, and not one for each.
    for tensor in tensors:
        tensor.copy_((sum(exchange(tensor.cpu())) * scale).to(tensor.dtype))
    return tensors
