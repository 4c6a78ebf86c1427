"""`VertexAIEnvironment`."""

import sys

from lightning.fabric.plugins.environments.lightning import LightningEnvironment

from headrace.errors import HeadraceError, brief, warn
from headrace.topology.vertex import Cluster, vertex_cluster


class VertexAIEnvironment(LightningEnvironment):
    """Tells a Trainer or Fabric about the nodes of a Vertex AI job, from `CLUSTER_SPEC`. Elsewhere there is one node.

    Vertex AI starts one process on each node, and Lightning starts the others.

    Example:
        >>> from lightning import Trainer
        >>> cluster = VertexAIEnvironment()
        >>> Trainer(plugins=[cluster], num_nodes=cluster.num_nodes).num_nodes
        1
    """

    def __init__(self) -> None:
        super().__init__()
        self._cluster = vertex_cluster() or Cluster()
        if self._cluster.other_pool:
            warn(
                f"This machine is in the pool {brief(self._cluster.other_pool)}, which takes no part in training, so "
                "it runs on its own. Machines that train belong in the first two pools."
            )
        # `pytorch_lightning` has its own copy of the base class, and accepts no other as a plugin.
        if standalone := sys.modules.get("lightning_fabric.plugins.environments"):
            standalone.ClusterEnvironment.register(VertexAIEnvironment)

    @property
    def num_nodes(self) -> int:
        """The machines that train. Reduction servers and evaluators are left out."""
        return self._cluster.num_nodes

    @property
    def main_address(self) -> str:
        return self._cluster.main_address

    @property
    def main_port(self) -> int:
        return self._cluster.main_port or super().main_port

    @staticmethod
    def detect() -> bool:
        return vertex_cluster() is not None

    def node_rank(self) -> int:
        return self._cluster.node_rank

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if num_nodes != self.num_nodes:
            raise HeadraceError(
                f"num_nodes is {num_nodes}, but this job has {self.num_nodes} node(s) that train. "
                "Pass num_nodes=VertexAIEnvironment().num_nodes."
            )
