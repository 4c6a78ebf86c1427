"""All that headrace knows of Lightning's private parts. It serves both package names, and so imports neither."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from headrace.compat.stack import callers
from headrace.errors import HeadraceError
from headrace.system.runtime import runtime

if TYPE_CHECKING:
    import lightning
    from lightning import Fabric

    class Trainer(lightning.Trainer):
        """With the public attributes that Lightning sets from outside the class."""

        callbacks: list[Any]
        log_every_n_steps: int
        overfit_batches: float
        val_check_batch: Any
        reload_dataloaders_every_n_epochs: int


_COUNTERS = ("ready", "started", "processed", "completed")
_BATCHES = "epoch_loop.batch_progress"
_VALIDATION_BATCHES = "epoch_loop.val_loop.batch_progress"
_OPTIMIZER = "epoch_loop.automatic_optimization.optim_progress"
_STEPS_IN_EPOCHS = "_headrace_steps_in_epochs"

Undo = Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where the Trainer's counters stand between two steps."""

    epoch: int = 0
    batches: int = 0
    """In this epoch."""
    total_batches: int = 0


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Have calls of this one object's method go to `wrapper`, which gets the method as its first argument."""
    previous = vars(owner).get(name)
    vars(owner)[name] = partial(wrapper, getattr(owner, name))
    return partial(_unwrap, owner, name, previous)


def _unwrap(owner: object, name: str, previous: Any) -> None:
    if previous is None:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = previous


def has_launched(host: Trainer | Fabric) -> bool:
    strategy: Any = host.strategy
    distributed = sys.modules["torch.distributed"]
    if getattr(strategy, "cluster_environment", None) is None:
        return True
    if distributed.is_available() and distributed.is_initialized():
        return True
    if hasattr(host, "fit_loop"):
        # A Trainer knows its rank from the start, unless it is yet to copy this process or to build its mesh.
        copies = hasattr(strategy.launcher, "_start_method")
        return bool(getattr(strategy, "_launched", not copies and not hasattr(strategy, "_device_mesh")))
    return bool(host._launched) or strategy.launcher is None


def is_plain_ddp(trainer: Trainer) -> bool:
    """Whether every rank has the whole model, and can run it without the others."""
    names = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    return "DDPStrategy" in names and not getattr(trainer.strategy, "zero_stage_3", False)


def redact_hyperparameters(module: Any, redacted: Callable[[Any], Any]) -> None:
    for saved in (getattr(module, "_hparams", None), getattr(module, "_hparams_initial", None)):
        if isinstance(saved, dict):
            saved.update(redacted(saved))


def redact_logged_hyperparameters(module: Any, redacted: Callable[[Any], Any]) -> None:
    """Loggers get a copy that was made by `save_hyperparameters`."""
    if hasattr(module, "_hparams_initial"):
        module._hparams_initial = redacted(module._hparams_initial)


def edit_checkpoints(trainer: Trainer, dump: Callable[..., dict[str, Any]]) -> None:
    """From now on `dump` makes them, from the original method. Callbacks never see those that hold only weights."""
    if "dump_checkpoint" not in vars(trainer._checkpoint_connector):
        wrap(trainer._checkpoint_connector, "dump_checkpoint", dump)


def trainer_being_made() -> Trainer | None:
    """The one that is asking for the callbacks of installed packages."""
    for frame in callers(".connectors.callback_connector:on_trainer_init"):
        return frame.f_locals["self"].trainer  # type: ignore[no-any-return]
    return None


# Loaders


def intercept_loaders(trainer: Trainer, adopt: Callable[[Any, str], Any]) -> Undo:
    """`adopt` gets each loader and its stage before the Trainer rebuilds or measures it. None leaves it alone."""

    def prepare(original: Callable[..., Any], dataloader: Any, shuffle: bool, mode: Any) -> Any:
        adopted = adopt(dataloader, mode.value)
        return original(dataloader, shuffle, mode) if adopted is None else adopted

    return wrap(trainer._data_connector, "_prepare_dataloader", prepare)


def patch_loader_classes_in_turn(trainer: Trainer) -> None:
    """Lightning patches every `DataLoader` class while it asks for a loader.

    When two threads take those patches off at once, one fails. Under XLA the other replicas then wait for it for ever.
    """
    module: Any = sys.modules[type(trainer._data_connector).__module__]
    with runtime.lock("patching loader classes"):
        if not isinstance(module._replace_dunder_methods, partial):
            module._replace_dunder_methods = partial(_in_turn, module._replace_dunder_methods)


@contextmanager
def _in_turn(patch: Callable[..., Any], *arguments: Any) -> Iterator[None]:
    """The block itself is not locked, since a hook in it may wait for the other replicas."""
    patches = patch(*arguments)
    with runtime.lock("patching loader classes"):
        patches.__enter__()
    yield
    with runtime.lock("patching loader classes"):
        patches.__exit__(None, None, None)


def given_data(trainer: Trainer) -> Any:
    """What this call was given in place of a loader: the loader itself, a data module or the model."""
    loops = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    loop: Any = loops.get(str(getattr(trainer.state.fn, "value", "")), trainer.predict_loop)
    return loop._data_source.instance


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def loaders_in_use(trainer: Trainer) -> list[Any]:
    """For training, and for the validation within it."""
    validation = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [*training_loaders(trainer), *(() if validation is None else validation.flattened)]


def combining_mode(trainer: Trainer) -> str:
    return str(getattr(trainer.fit_loop._combined_loader, "_mode", ""))


def show_as_training_loaders(trainer: Trainer, loaders: Sequence[Any]) -> None:
    """Decide what `trainer.train_dataloader` is. The Trainer still reads from what it has."""
    combined: Any = trainer.fit_loop._combined_loader
    read, combined.flattened = combined.flattened, list(loaders)
    combined._flattened = read


def restart_training_iterator(trainer: Trainer) -> None:
    if trainer.fit_loop._data_fetcher is not None:
        iter(trainer.fit_loop._data_fetcher)


def forget_saved_loader_states(trainer: Trainer) -> None:
    trainer.fit_loop._combined_loader_states_to_load = []


def reload_as_in_epoch(trainer: Trainer, epoch: int) -> None:
    """Ask for the loaders as a run that was never stopped last did, at or before this epoch."""
    every = trainer.reload_dataloaders_every_n_epochs
    if not every:
        return
    loop, asked_in = trainer.fit_loop, epoch - epoch % every
    validation = loop.epoch_loop.val_loop
    set_epoch(trainer, asked_in)
    if loop._last_train_dl_reload_epoch != asked_in:
        loop._combined_loader = None
        loop.setup_data()
    if validation._combined_loader is not None and validation._last_val_dl_reload_epoch != asked_in:
        validation._combined_loader, trainer.validating = None, True
        validation.setup_data()
        trainer.training = True


def trainer_that_reads_for_training() -> Trainer | None:
    """The Trainer whose training loop is asking for a batch in this thread, if one is."""
    frames = callers(".loops.fetchers:__next__", ".loops.evaluation_loop:run", ".loops.fit_loop:run", ":setup_data")
    fetching = next(frames, None)
    if fetching is None or fetching.f_code.co_name != "__next__":
        return None
    loop = next((each.f_locals.get("self") for each in frames if each.f_code.co_name != "__next__"), None)
    return getattr(loop, "trainer", None) if hasattr(loop, "epoch_loop") else None


def batch_sampler_that_saw(trainer: Trainer, indices: list[list[int]]) -> Any:
    """The one kind of `batch_sampler` from which the Trainer reads a prediction writer's indices."""
    sampler = sys.modules[type(trainer.predict_loop).__module__]._IndexBatchSamplerWrapper(SimpleNamespace())
    sampler.seen_batch_indices = indices
    return sampler


def is_saving_shards_for_fabric() -> bool:
    """Whether a Fabric strategy is writing a sharded checkpoint. It will not call `load_state_dict` on loading one."""
    for frame in callers("fabric.strategies.model_parallel:_save_checkpoint"):
        return not frame.f_locals.get("full_state_dict")
    for frame in callers("fabric.strategies.fsdp:save_checkpoint"):
        return getattr(frame.f_locals.get("self"), "_state_dict_type", None) == "sharded"
    return False


# Counters


def current_progress(trainer: Trainer) -> Progress:
    batches = trainer.fit_loop.epoch_loop.batch_progress
    return Progress(epoch=trainer.current_epoch, batches=batches.current.ready, total_batches=batches.total.ready)


def start_of_restored_epoch(trainer: Trainer) -> Progress:
    """The start of the epoch that Lightning has restored, or of the next if that had taken its last batch."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress
    just_finished = epochs.started > epochs.processed and batches.is_last_batch
    return Progress(epoch=epochs.processed + just_finished, total_batches=batches.total.processed)


def set_epoch(trainer: Trainer, epoch: int, *, begun: bool = False) -> None:
    trainer.fit_loop.epoch_progress.load_state_dict(_epoch_counters(epoch, begun))


def set_batches(trainer: Trainer, progress: Progress, *, step_is_counted: bool = True) -> None:
    """The loggers' step is counted only after the validation that follows a batch."""
    loop = trainer.fit_loop.epoch_loop
    counts = {"total": progress.total_batches, "current": progress.batches}
    state: dict[str, Any] = {span: dict.fromkeys(_COUNTERS, count) for span, count in counts.items()}
    loop.batch_progress.load_state_dict(state | {"is_last_batch": progress.batches == trainer.num_training_batches})
    loop.val_loop.batch_progress.reset()
    steps = trainer.global_step if trainer.lightning_module.automatic_optimization else progress.total_batches
    loop._batches_that_stepped = steps - (not step_is_counted)


def continue_at(trainer: Trainer, progress: Progress, *, begun: bool, then: Callable[[], None]) -> Undo:
    """From `on_train_start`: go on at `progress`, and call `then` before the next batch.

    Lightning's own way to restart depends on its release, and on the hook in which the checkpoint was made. So it is
    turned off. If the epoch has `begun`, its start hooks are not called again, except by releases before 2.5.
    """
    fit_loop: Any = trainer.fit_loop
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop._restarting, loop._restart_stage = False, "none"
    begun = begun and hasattr(fit_loop, "restarted_mid_epoch")
    fit_loop._restart_stage = "restarted_mid_epoch" if begun else "none"
    set_epoch(trainer, progress.epoch, begun=begun)
    set_batches(trainer, progress)

    def reset(original: Callable[[], None]) -> None:
        undo()
        original()
        set_batches(trainer, progress)
        then()

    undo = wrap(fit_loop.epoch_loop, "reset", reset)
    return undo


def make_batch_the_last(trainer: Trainer) -> bool:
    """The loader's epoch ends before the Trainer's count would. Count on, and say whether that was needed."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    gap = int(trainer.num_training_batches) - batches.current.ready
    if gap > 0:
        for counter in _COUNTERS:
            setattr(batches.current, counter, getattr(batches.current, counter) + gap)
        batches.is_last_batch = True
    return gap > 0


def set_epoch_length(trainer: Trainer, batches: int) -> None:
    loop: Any = trainer.fit_loop
    loop.max_batches = loop._data_fetcher.length = batches
    interval = trainer.val_check_interval
    if isinstance(interval, float) and isinstance(trainer.val_check_batch, int):
        trainer.val_check_batch = max(1, int(batches * interval))
    elif isinstance(interval, int) and trainer.check_val_every_n_epoch is not None:
        trainer.val_check_batch = min(interval, batches)  # Or a short epoch would never be validated.


def accumulate_by(trainer: Trainer, place: Callable[[], tuple[int, int]]) -> list[Undo]:
    """`place` gives the present batch's number in its step, and the step's count of batches.

    That count is the Trainer's from `training_step` to the optimizer's step, since the loss is divided by it.
    """

    def with_count(count: int, call: Callable[..., Any], *arguments: Any) -> Any:
        before, trainer.accumulate_grad_batches = trainer.accumulate_grad_batches, count
        try:
            return call(*arguments)
        finally:
            trainer.accumulate_grad_batches = before

    def zero_grad_fn(original: Callable[..., Any], *arguments: Any) -> Any:
        return None if place()[0] else with_count(1, original, *arguments)

    loop = trainer.fit_loop.epoch_loop
    return [
        wrap(loop, "_accumulated_batches_reached", lambda _: place()[0] + 1 == place()[1]),
        wrap(loop.automatic_optimization, "run", lambda run, *arguments: with_count(place()[1], run, *arguments)),
        wrap(loop.automatic_optimization, "_make_zero_grad_fn", zero_grad_fn),
    ]


def tell_rate_finder(trainer: Trainer, place: Callable[[], tuple[int, int]]) -> None:
    """It takes a loss from each step, and finds those by the batch's number. `place` is as above."""

    def if_step_ends(hook: Callable[..., None], _: Any, module: Any, given: Any, *more: Any) -> None:
        number, count = place()
        if number + 1 == count:
            before, trainer.accumulate_grad_batches = trainer.accumulate_grad_batches, 1
            hook(trainer, module, {"loss": given["loss"] * count} if len(more) == 2 and given else given, *more)
            trainer.accumulate_grad_batches = before

    for callback in trainer.callbacks:
        if type(callback).__name__ == "_LRCallback" and "on_train_batch_end" not in vars(callback):
            wrap(callback, "on_train_batch_start", if_step_ends)
            wrap(callback, "on_train_batch_end", if_step_ends)


class _EstimatedSteps(property):
    """Lightning's property, unless a Trainer has a better count. A property can't be replaced on one object."""

    def __get__(self, trainer: Any, owner: Any = None) -> Any:
        estimate = super().__get__(trainer, owner)  # It makes the loaders, so it goes first.
        if trainer is None or _STEPS_IN_EPOCHS not in vars(trainer) or trainer.max_epochs in (None, -1):
            return estimate
        steps = vars(trainer)[_STEPS_IN_EPOCHS](max(trainer.max_epochs, 1))
        return steps if trainer.max_steps == -1 else min(steps, trainer.max_steps)


def allow_other_estimates(trainer: Trainer) -> None:
    name = "estimated_stepping_batches"
    kind = next(each for each in reversed(type(trainer).__mro__) if name in vars(each))
    if not isinstance(original := vars(kind)[name], _EstimatedSteps):
        setattr(kind, name, _EstimatedSteps(original.fget))


def estimate_steps_with(trainer: Trainer, steps_in_epochs: Callable[[int], int]) -> Undo:
    vars(trainer)[_STEPS_IN_EPOCHS] = steps_in_epochs
    return partial(_unwrap, trainer, _STEPS_IN_EPOCHS, None)


def count_step_in(checkpoint: dict[str, Any]) -> None:
    """For a checkpoint from after the optimizer's step, but before Lightning has counted it."""
    checkpoint["global_step"] += 1
    for counters in checkpoint["loops"]["fit_loop"][_OPTIMIZER]["optimizer"]["step"].values():
        counters["completed"] += 1


def prepare_checkpoint(checkpoint: dict[str, Any], epoch: int, *, begun: bool) -> None:
    """Make the saved epoch the one that training goes on in, and take out Lightning's copies of our states."""
    try:
        loop = checkpoint["loops"]["fit_loop"]
        keys = ("epoch_progress", _BATCHES, _VALIDATION_BATCHES)
        is_known = all(set(loop[key][span]) == set(_COUNTERS) for key in keys for span in ("total", "current"))
        states = list(loop["state_dict"].get("combined_loader", ()))
    except (AttributeError, KeyError, TypeError):
        is_known = False
    if not is_known:
        raise HeadraceError(
            f"This checkpoint, from Lightning {checkpoint.get('pytorch-lightning_version')}, keeps its counters in a "
            "layout that headrace does not know, so it can't be resumed exactly. Upgrade headrace, or load only the "
            "model's weights."
        )
    loop["epoch_progress"] = _epoch_counters(epoch, begun)
    loop[_BATCHES]["is_last_batch"] = False
    loop["state_dict"]["combined_loader"] = [each for each in states if "order_version" not in each]


def _epoch_counters(epoch: int, begun: bool) -> dict[str, Any]:
    counts = (epoch + begun, epoch + begun, epoch, epoch)
    return {span: dict(zip(_COUNTERS, counts, strict=True)) for span in ("total", "current")}


# What follows a step


def step_schedulers(trainer: Trainer, interval: str, *, plateau: bool, only: Sequence[int] | None = None) -> None:
    """Step the learning rate's schedulers that are due at this "step" or "epoch"."""
    configs = trainer.strategy.lr_scheduler_configs
    chosen = [each for number, each in enumerate(configs) if only is None or number in only]
    trainer.strategy.lr_scheduler_configs = chosen
    try:
        trainer.fit_loop.epoch_loop.update_lr_schedulers(interval, update_plateau_schedulers=plateau)
    finally:
        trainer.strategy.lr_scheduler_configs = configs


def validate_if_due(trainer: Trainer) -> None:
    loop: Any = trainer.fit_loop.epoch_loop
    if loop._should_check_val_fx(trainer.fit_loop._data_fetcher):
        trainer.validating = True
        loop.val_loop.run()
        trainer.training = True


@contextmanager
def at_end_of_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    """Have the counters say so for a moment."""
    before = trainer.current_epoch
    set_epoch(trainer, epoch, begun=True)
    try:
        yield
    finally:
        set_epoch(trainer, before)


# Logged values


def known_metrics(trainer: Trainer, *, with_epoch_so_far: bool) -> dict[str, float]:
    """The values that schedulers and callbacks can monitor. No other rank is asked."""
    values: dict[str, Any] = dict(trainer._logger_connector._callback_metrics)
    for result in trainer.fit_loop.epoch_loop._results.values() if with_epoch_so_far else ():
        meta = result.meta
        if meta.on_epoch and not result.has_reset:
            value = result.value if result.is_tensor else type(result.value).compute(result.value)
            if result.is_tensor and meta.is_mean_reduction:
                value = value / result.cumulated_batch_size
            values[meta.name] = values[meta.forked_name(on_step=False)] = value
    return {name: float(value) for name, value in values.items() if getattr(value, "numel", int)() == 1}


def restore_metrics(trainer: Trainer, metrics: dict[str, Any]) -> None:
    trainer._logger_connector._callback_metrics.update(metrics)


def keep_means_exact(trainer: Trainer) -> Undo:
    """Lightning averages the ranks' counts of samples as integers, which skews a mean when the counts differ."""

    def epoch_end_reached(original: Callable[[], None]) -> None:
        for result in (trainer._results or {}).values():
            if hasattr(result, "cumulated_batch_size"):
                result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)
        original()

    return wrap(trainer._logger_connector, "epoch_end_reached", epoch_end_reached)
