"""The place of this process, or of this thread's replica, in a running XLA runtime."""

import os
import sys
import threading
from functools import cache

from headrace.compat import xla
from headrace.order.dealing import Ranks
from headrace.system.runtime import runtime


class _BeforeFork(threading.local):
    """A forked worker must not call into its parent's runtime, so the thread that forks asks for it."""

    pid: int | None = None
    found: tuple[str, Ranks] | None = None


_before_fork = _BeforeFork()


def from_runtime() -> tuple[str, Ranks] | None:
    if _before_fork.pid not in (None, os.getpid()):
        return _before_fork.found
    if not xla.is_running():
        return None
    pjrt = sys.modules["torch_xla.runtime"]
    if pjrt.is_spmd():
        return "XLA's SPMD runtime", Ranks(pjrt.process_index(), pjrt.process_count())
    if not xla.has_replicas():
        return None
    # Two replicas may share a process. A thread that is neither's own would be told the first one's ordinals.
    thread, own_device = xla.device_loader_thread(), sys.modules["torch_xla"].device()
    device = thread.device if thread else own_device
    size, per_host = pjrt.world_size(), pjrt.local_device_count()
    if size <= per_host or pjrt.device_type() == "NEURON":  # Neuron's runtime numbers no hosts.
        return "the XLA runtime", Ranks(xla.ordinal_of(device), size, per_host)
    # Ordinals follow the chips' wiring, so a host's are not consecutive. Its ranks must be, as they share a cache.
    local = pjrt.local_ordinal() - own_device.index + device.index
    return "the XLA runtime", Ranks(_first_rank_of_host(size, per_host) + local, size, per_host)


@cache  # The runtime asks the cloud's metadata server each time.
def _first_rank_of_host(size: int, per_host: int) -> int:
    """Each slice of a multislice job numbers its hosts from 0."""
    slice_size = size // int(os.environ.get("MEGASCALE_NUM_SLICES") or 1)
    host = int(sys.modules["torch_xla.runtime"].host_index()) % (slice_size // per_host)
    return int(os.environ.get("MEGASCALE_SLICE_ID") or 0) * slice_size + host * per_host


def _remember_for_child() -> None:
    if _before_fork.pid in (None, os.getpid()) and xla.is_running():
        _before_fork.found, _before_fork.pid = from_runtime(), os.getpid()


runtime.before_fork(_remember_for_child)
