"""Tells each of our loaders about the Trainer, and puts a feed in its place."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from headrace.compat import lightning, xla
from headrace.datasets.base import CatalogDataset
from headrace.errors import HeadraceError, warn
from headrace.lightning.feeds import Feed, TrainingFeed, Transfer
from headrace.loading.agreement import check_ranks_agree, gather, seed_of_rank_zero
from headrace.loading.exactness import refuse_checkpoints
from headrace.loading.fabric import topology_under
from headrace.loading.hosts import Host
from headrace.loading.resumable import Resumable, resumable_in
from headrace.loading.session import Session
from headrace.loading.transfer import to_xla_device

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer


def loader_behind(given: Any) -> tuple[Any, Resumable | None, Any]:
    """The user's loader, its part that has a session, and the `input_sharding` of an XLA device loader around it."""
    loader, input_sharding = xla.unwrapped(given.loader if isinstance(given, Feed) else given)
    return loader, resumable_in(loader), input_sharding


def open_session(trainer: Trainer, session: Session, input_sharding: Any, accumulation: int | None) -> Transfer | None:
    """`accumulation` is None outside training. Returns what moves batches to the device, if Lightning doesn't."""
    # Lightning doubts the length of any iterable dataset. Ours is exact.
    warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__` defined")
    topology, device = topology_under(trainer, session, input_sharding), trainer.strategy.root_device
    accumulate = None
    if accumulation is not None:
        check_trainer_options(trainer, is_sized=bool(session.batching.global_batch_size) or session.is_shaped)
        own = session.batching.accumulate
        accumulate = accumulation if trainer.lightning_module.automatic_optimization else own
        if own not in (1, accumulate):
            raise HeadraceError(
                f"The loader has accumulate_grad_batches={own}, and the Trainer {accumulate}. Set only the Trainer's."
            )
    if not session.host.commits:
        session.open(Host(topology=topology, device=device, accumulate=accumulate))
    check_ranks_agree(trainer, session)
    if accumulation is not None and not session.host.commits:
        session.open(replace(session.host, seed=seed_of_rank_zero(trainer, session)))
    if device.type != "xla":
        return None
    wrap = partial(type(trainer.strategy).process_dataloader, trainer.strategy)
    return partial(to_xla_device, device=device, wrap=wrap, ranks=topology, input_sharding=input_sharding)


def keep_feeds_unwrapped(trainer: Trainer) -> lightning.Undo:
    """A feed runs XLA's device loader itself, so that it knows which batches the Trainer has taken."""

    def process(original: Callable[[Any], Any], loader: Any) -> Any:
        return loader if isinstance(loader, Feed) and trainer.strategy.root_device.type == "xla" else original(loader)

    return lightning.wrap(trainer.strategy, "process_dataloader", process)


def check_trainer_options(trainer: Trainer, *, is_sized: bool = False) -> None:
    """`is_sized` says that the data states how large a whole step is."""
    if trainer.overfit_batches:
        raise HeadraceError(
            "overfit_batches works by replacing a loader's sampler, and headrace's loaders have none. For the same "
            "batches in every epoch, pass limit_train_batches= to the Trainer and shuffle=False to the data."
        )
    if is_sized and any(hasattr(each, "get_accumulate_grad_batches") for each in trainer.callbacks):
        raise HeadraceError("GradientAccumulationScheduler varies the global batch. Give batch_size instead.")


def begin_training(trainer: Trainer, feeds: Sequence[TrainingFeed], *, in_mid_epoch: bool) -> None:
    """Loaders that nothing has placed start where the Trainer is. Callbacks see the loaders, and not their feeds."""
    for feed in feeds:
        feed.session.begin_run(trainer.current_epoch, trainer.global_step)
    loaders = lightning.training_loaders(trainer)
    lightning.show_as_training_loaders(trainer, [each.loader if isinstance(each, Feed) else each for each in loaders])
    accumulate = feeds[0].session.schedule.accumulate
    cycled = [each for each in feeds if len(each) < trainer.num_training_batches]
    if lightning.combining_mode(trainer) == "max_size_cycle" and any(len(each) % accumulate for each in cycled):
        refuse_checkpoints(
            trainer, "A short training loader starts again in the middle of a step. Give it drop_last=True."
        )
    others = [each for each in loaders if not isinstance(each, Feed)]
    if in_mid_epoch and not all(hasattr(each, "load_state_dict") for each in others):
        warn("A training loader that is not headrace's starts its epoch again. A StreamingDataLoader would resume.")


def check_equal_batches(trainer: Trainer, loader: Any) -> None:
    """Under a plain `DataLoader`, a rank with one batch more would pair its gradients with another step's, or hang."""
    if trainer.world_size == 1 or not isinstance(loader, DataLoader) or not isinstance(loader.dataset, CatalogDataset):
        return
    counts = [count for (count,) in gather(trainer, [min(len(loader), (1 << 31) - 1)])]
    limits = (trainer.limit_train_batches, trainer.max_steps * trainer.accumulate_grad_batches)
    if min(counts) < max(counts) and not any(isinstance(each, int) and 0 <= each <= min(counts) for each in limits):
        raise HeadraceError(
            f"Under this DataLoader the ranks have {min(counts):,} to {max(counts):,} batches, so training would fall "
            "out of step. Give it drop_last=True, or use StreamingDataLoader, which keeps every sample."
        )


def datasets_that_shard_themselves(loader: Any) -> Iterator[CatalogDataset]:
    """Ours under torch's own `DataLoader`, also inside a `ChainDataset` or a wrapper."""
    waiting, seen = [loader.dataset] if isinstance(loader, DataLoader) else [], set()
    while waiting:
        dataset = waiting.pop()
        if isinstance(dataset, CatalogDataset):
            yield dataset
        elif isinstance(dataset, IterableDataset) and id(dataset) not in seen:
            seen.add(id(dataset))
            for value in getattr(dataset, "__dict__", {}).values():
                waiting += value if isinstance(value, list | tuple) else [value]
