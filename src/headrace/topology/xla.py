"""A running XLA runtime. Nothing here imports torch_xla or starts the runtime: either would stop a later spawn."""

import os
import sys
import threading
from typing import Any

from headrace.system.runtime import runtime
from headrace.topology.finding import Finding


class _BeforeFork(threading.local):
    """A forked worker must not call into its parent's runtime, so the thread that forks asks for it."""

    pid: int | None = None
    finding: Finding | None = None


_before_fork = _BeforeFork()


def is_running() -> bool:
    core = getattr(sys.modules.get("torch_xla"), "_XLAC", None)
    return "torch_xla.runtime" in sys.modules and bool(getattr(core, "_xla_runtime_is_initialized", bool)())


def device_loader_of_thread() -> Any:
    """The `ParallelLoader` for which this thread reads ahead, if any."""
    owner = getattr(getattr(threading.current_thread(), "_target", None), "__self__", None)
    return owner if type(owner).__module__.startswith("torch_xla.") and hasattr(owner, "_devices") else None


def from_runtime() -> Finding | None:
    if _before_fork.pid not in (None, os.getpid()):
        return _before_fork.finding
    if not is_running():
        return None
    runtime, core = sys.modules["torch_xla.runtime"], sys.modules["torch_xla"]._XLAC
    if runtime.is_spmd():
        return Finding("XLA's SPMD runtime", runtime.process_index(), runtime.process_count())
    if not core._xla_get_replication_devices_count():  # world_size() would answer 1 from now on.
        return None
    # Two replicas may share a process. A thread that is neither's own would be told the first one's ordinal.
    loader = device_loader_of_thread()
    rank = core._xla_get_device_ordinal(str(loader._devices[0])) if loader else runtime.global_ordinal()
    return Finding("the XLA runtime", rank, runtime.world_size(), runtime.local_device_count())


def _remember_for_child() -> None:
    if _before_fork.pid in (None, os.getpid()) and is_running():
        _before_fork.finding, _before_fork.pid = from_runtime(), os.getpid()


runtime.before_fork(_remember_for_child)
