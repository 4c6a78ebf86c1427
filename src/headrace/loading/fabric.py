"""`loader.on(fabric)`: Fabric as a host."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from headrace.compat import lightning, xla
from headrace.errors import HeadraceError
from headrace.loading.agreement import seed_of_rank_zero
from headrace.loading.hosted import HostedLoader
from headrace.loading.hosts import Host
from headrace.loading.making.pipeline import Batches
from headrace.loading.resumable import HostedReader, Resumable
from headrace.loading.session import Session
from headrace.loading.transfer import splits_batch_over_all_devices, to_xla_device
from headrace.order.schedule import Position
from headrace.topology import Topology
from headrace.topology.strategies import check_vertex_nodes

if TYPE_CHECKING:
    from lightning import Fabric

    from headrace.compat.lightning import Trainer


def topology_under(host: Trainer | Fabric, session: Session, input_sharding: Any) -> Topology:
    if input_sharding is not None and not xla.is_spmd():
        raise HeadraceError(
            "input_sharding is for XLA's SPMD mode. Call torch_xla.runtime.use_spmd(), or leave it out."
        )
    stated = session.plan.preferences.topology
    return stated or (Topology.detect(host) if splits_batch_over_all_devices(input_sharding) else Topology())


class LoaderOnFabric(HostedLoader):
    """Yields a loader's batches on Fabric's device."""

    def __init__(self, loader: Any, fabric: Fabric, input_sharding: Any) -> None:
        if not (hasattr(fabric, "strategy") and hasattr(fabric, "to_device")):
            raise HeadraceError(
                f"on() takes a Fabric or an Accelerator, not a {type(fabric).__name__}. "
                "A Trainer takes the loader itself."
            )
        if loader.session.plan.preferences.topology is None:
            check_vertex_nodes(fabric)  # Now, since `launch` would wait for nodes that never come.
        super().__init__(loader)
        self._fabric, self._input_sharding = fabric, input_sharding
        self._host: Host | None = None
        loader.guard.fabric_restores = True
        if getattr(vars(fabric.strategy).get("load_checkpoint"), "func", None) is not _load_with_loaders:
            lightning.wrap(fabric.strategy, "load_checkpoint", _load_with_loaders)
        if lightning.has_launched(fabric):
            self._session()

    def __iter__(self) -> Iterator[Any]:
        self._session()
        yield from self.loader.guard.watched_pass(self._on_device)

    def state_dict(self) -> dict[str, Any]:
        if lightning.has_launched(self._fabric):
            self._session()
        return super().state_dict()

    def _session(self) -> Session:
        """Telling it of this host may be put off, so that `on` can come before `launch`."""
        session: Session = self.loader.session
        if self._host is None:
            topology = topology_under(self._fabric, session, self._input_sharding)
            seed = seed_of_rank_zero(self._fabric, session)
            self._host = Host(topology=topology, device=self._fabric.device, seed=seed)
        session.open(self._host)
        return session

    def _on_device(self, session: Session, start: Position) -> Batches:
        fabric, reader = self._fabric, HostedReader(self.loader, self.loader)
        batches = reader.batches(session, self.loader.make_batches(session, start))
        if fabric.device.type == "xla":
            wrap, ranks = fabric.strategy.process_dataloader, session.schedule.topology
            batches = to_xla_device(batches, fabric.device, wrap, ranks, self._input_sharding)
        with closing(batches):
            for ticket, batch in batches:
                yield ticket, fabric.to_device(batch)


def _load_with_loaders(load: Callable[..., Any], path: Any, state: Any = None, *more: Any, **options: Any) -> Any:
    """From a sharded checkpoint, Fabric puts a loader's saved state in the loader's place. Load it, and swap back."""
    given = dict(state) if isinstance(state, dict) else {}
    remainder = load(path, state, *more, **options)
    for key, loader in given.items():
        if isinstance(loader, Resumable | LoaderOnFabric) and state[key] is not loader:
            loader.load_state_dict(state[key])
            state[key] = loader
    return remainder
