"""What the strategy of a Trainer or a Fabric knows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headrace.compat.lightning import has_launched
from headrace.errors import HeadraceError
from headrace.order.dealing import Ranks
from headrace.topology import xla
from headrace.topology.vertex import vertex_cluster

if TYPE_CHECKING:
    from lightning import Fabric

    from headrace.compat.lightning import Trainer


def from_strategy(host: Trainer | Fabric) -> tuple[str, Ranks]:
    strategy, origin = host.strategy, "the Trainer" if hasattr(host, "fit_loop") else "Fabric"
    check_vertex_nodes(host)
    if not has_launched(host):
        raise HeadraceError(
            f"The ranks are not known until {origin} has launched them. Ask later, or leave topology= out: a loader "
            "finds its rank when it is first used."
        )
    # The runtime knows more than the strategy: which host a replica is on, and under SPMD that there are other hosts.
    found = xla.from_runtime() if strategy.root_device.type == "xla" else None
    ranks = getattr(strategy, "distributed_sampler_kwargs", None)
    if found or ranks is None or host.world_size == 1:
        return found or (origin, Ranks())
    replicas = ranks["num_replicas"]
    per_node = len(getattr(strategy, "parallel_devices", ())) * replicas // host.world_size
    return origin, Ranks(ranks["rank"], replicas, max(1, per_node))


def check_vertex_nodes(host: Trainer | Fabric) -> None:
    """Lightning does not recognise Vertex AI, and would have every node claim rank 0."""
    strategy = host.strategy
    environment = type(getattr(strategy, "cluster_environment", None)).__name__
    is_default = environment in ("LightningEnvironment", "NoneType") and "XLA" not in type(strategy).__name__
    cluster = vertex_cluster() if is_default or environment == "VertexAIEnvironment" else None
    if cluster is None or cluster.num_nodes == 1:
        return
    if getattr(strategy, "num_nodes", 1) == 1 or (cluster.node_rank and not host.node_rank):
        raise HeadraceError(
            f"This is one of {cluster.num_nodes} nodes on Vertex AI, and each would take itself for the first. Give "
            f"the Trainer or Fabric plugins=[headrace.VertexAIEnvironment()] and num_nodes={cluster.num_nodes}."
        )
