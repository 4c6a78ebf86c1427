"""Refuses to save a position that would not resume exactly, as when something reads ahead of the training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.compat import lightning, xla
from headrace.compat.torch import batches_given_by_calling_loader
from headrace.errors import HeadraceError
from headrace.loading.agreement import check_same_hub_files, check_same_pass
from headrace.loading.session import Make, Session

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer

_USE_ON = "Use loader.on(fabric) in place of fabric.setup_dataloaders(loader) or MpDeviceLoader."


class StateGuard:
    """Watches who reads a plain loop's batches. A copy knows nothing of that."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._on_device_loader = False
        self._handed_out = 0
        self._given: Callable[[], int] | None = None
        self.fabric_restores = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._session,), {"fabric_restores": self.fabric_restores}

    def state_dict(self) -> dict[str, Any]:
        if self._on_device_loader:
            raise HeadraceError(f"XLA's device loader reads ahead, so this loader's state is too far on. {_USE_ON}")
        if self._given and self._given() < self._handed_out:
            raise HeadraceError(
                "A DataLoader's workers have taken indices ahead of the training loop, so this state is too far on. "
                "Use StreamingDataLoader(dataset), which takes any map-style dataset, or num_workers=0."
            )
        if not self.fabric_restores and lightning.is_saving_shards_for_fabric():
            raise HeadraceError(
                "Fabric never restores a loader from a sharded checkpoint. Use loader.on(fabric), which sees to that, "
                "or save loader.state_dict() and call loader.load_state_dict() yourself."
            )
        return self._session.state.to_dict()

    def load_state_dict(self, state: Any) -> None:
        self._session.load_state_dict(state)
        self._on_device_loader, self._given = False, None

    def watched_pass(self, make: Make, *, gives_indices: bool = False) -> Iterator[Any]:
        """One pass of a plain loop."""
        session, thread = self._session, xla.device_loader_thread()
        if not session.host.commits:
            self._on_device_loader, self._handed_out = thread is not None, 0
            self._given = batches_given_by_calling_loader() if gives_indices else None
        try:
            _check_reader(session, thread)
            for number, batch in enumerate(session.loop(make)):
                if number == 1 and not session.host.commits:  # It is more than a look.
                    check_same_hub_files(session)
                    if session.plan.shuffled:
                        check_same_pass(session)
                self._handed_out += 1
                yield batch
        except Exception as error:
            if thread is None:
                raise
            thread.report(error)


def refuse_checkpoints(trainer: Trainer, why: str) -> None:
    """Stop now if the Trainer is going to save checkpoints, and otherwise when it does."""
    if any(not getattr(each, "save_weights_only", False) for each in trainer.checkpoint_callbacks):
        raise HeadraceError(f"This run's checkpoints would not resume exactly. {why}")
    allow_checkpoints(trainer)
    lightning.wrap(trainer, "save_checkpoint", partial(_save_and_refuse, why))


def allow_checkpoints(trainer: Trainer) -> None:
    if getattr(vars(trainer).get("save_checkpoint"), "func", None) is _save_and_refuse:
        del trainer.save_checkpoint


def _save_and_refuse(why: str, save: Callable[..., None], filepath: Any, weights_only: Any = None, **more: Any) -> None:
    save(filepath, weights_only, **more)
    if not weights_only:
        raise HeadraceError(f"The model was saved, but this checkpoint would not resume exactly. {why}")


def _check_reader(session: Session, thread: xla.DeviceLoaderThread | None) -> None:
    trainer = lightning.trainer_that_reads_for_training()
    if trainer is not None:
        refuse_checkpoints(
            trainer,
            "The Trainer is not keeping this loader's position. If something wraps the loader, give the Trainer the "
            "loader itself, and move the wrapper's work to collate_fn or on_before_batch_transfer. If headrace is not "
            "installed as a package, add its callback: Trainer(callbacks=headrace.lightning.callbacks())",
        )
    is_told = session.plan.preferences.topology or session.host.topology
    if xla.is_spmd() and not is_told and session.schedule.topology.world_size > 1:
        sharding = thread.input_sharding if thread else None
        specs = sharding.values() if isinstance(sharding, dict) else [sharding]
        if not all(getattr(each, "minibatch", False) for each in specs):
            raise HeadraceError(
                "Under SPMD each host loads a share of the batch, which XLA would take for the whole. "
                f"{_USE_ON} If you send the shares with minibatch=True yourself, pass topology=Topology.detect()."
            )
