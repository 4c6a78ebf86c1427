"""How many CPUs this process may really use, which in a container or a cluster's job is fewer than the host has."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus(ranks_on_node: int = 1) -> int:
    """One rank's share."""
    allowed = _allowed()
    share = min(allowed, _quota() or allowed) // ranks_on_node
    # Where SLURM starts a task for each rank, the CPUs that it binds one to are that rank's alone.
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if per_task.isdecimal() and ranks_on_node > 1 and os.environ.get("SLURM_NTASKS_PER_NODE") == str(ranks_on_node):
        share = min(allowed, int(per_task))
    return max(1, share)


def _allowed() -> int:
    with suppress(AttributeError, OSError):  # The call is Linux's own, and a container may forbid it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _quota() -> int | None:
    """A container's limit, under version 2 of cgroups or version 1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUPS / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None
