"""`loader.on(accelerator)`: Accelerate as a host."""

import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from headrace.compat import accelerate
from headrace.compat.lightning import wrap
from headrace.errors import HeadraceError
from headrace.loading.hosted import HostedLoader
from headrace.loading.hosts import Host
from headrace.loading.making.pipeline import Batches
from headrace.loading.resumable import HostedReader
from headrace.loading.session import Session
from headrace.loading.shaping import fixed_count
from headrace.order.schedule import Position
from headrace.topology import Topology

STATE_FILE = "headrace.json"


class LoaderOnAccelerator(HostedLoader):
    """Yields a loader's batches on the accelerator's device, and tells it where steps end.

    With `evaluates`, every batch is a step, and only the last one is short, however many ranks there are.
    """

    remainder = 0
    """Accelerate would cut so many from what it gathers last. No sample is repeated here that `gather` leaves in."""

    def __init__(self, loader: Any, accelerator: Any, *, evaluates: bool = False) -> None:
        accelerate.check_layout(accelerator)
        super().__init__(loader)
        self._accelerator, self._evaluates = accelerator, evaluates
        self._accumulate = 1 if evaluates else _usual_count(accelerator)
        self._topology = loader.session.plan.preferences.topology or Topology.detect(accelerator)
        self.end_of_dataloader = self.has_trained = False
        session = self._session()
        if accelerator.distributed_type == "DEEPSPEED" and not evaluates:
            count = fixed_count(session.schedule, "DeepSpeed")
            if count != self._accumulate:
                raise HeadraceError(f"DeepSpeed fixes the accumulation. Give it gradient_accumulation_steps={count}.")
        if not evaluates:
            _loaders_of(accelerator).append(weakref.ref(self))

    @property
    def batch_size(self) -> int:
        """DeepSpeed reads it from what is passed to `prepare`."""
        return self._session().batch_size

    def __iter__(self) -> Iterator[Any]:
        accelerator, session = self._accelerator, self._session()
        restore = partial(accelerate.count_from, accelerator, accelerator.step, accelerator.gradient_accumulation_steps)
        try:
            with accelerate.as_active_loader(accelerator, self):
                for batch in self.loader.guard.watched_pass(self._on_device):
                    ticket = session.current
                    assert ticket
                    self.end_of_dataloader = ticket.ends_epoch
                    if not self._evaluates and not ticket.part % ticket.shape.batches:
                        accelerate.count_from(accelerator, 0, ticket.shape.batches)
                    yield batch
        finally:  # An evaluation may come in the middle of another loader's step.
            restore()

    def gather(self, data: Any, use_gather_object: bool = False) -> Any:
        """The latest batch's results from all ranks, whose batches may differ in size, without any repeats."""
        utilities = import_module("accelerate.utils")
        if not use_gather_object and _has_only_tensors(data):
            return utilities.recursively_apply(self._gather_tensor, data)
        return utilities.gather_object(self._without_repeats(data) if isinstance(data, list | tuple) else data)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        own, accelerator = self._without_repeats(tensor if tensor.ndim else tensor[None]), self._accelerator
        lengths = accelerator.gather(torch.tensor([len(own)], device=accelerator.device)).tolist()
        padded = torch.cat([own, own.new_zeros(max(lengths) - len(own), *own.shape[1:])])
        parts = accelerator.gather(padded).split(max(*lengths, 1))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=False)])

    def _without_repeats(self, rows: Any) -> Any:
        """A row for each sample, or for each of a full batch, as from `loss.repeat(batch_size)`. Or else any rows."""
        session = self.loader.session
        ticket = session.current
        is_by_sample = len(rows) in (ticket.draws.shape[1], session.batch_size)
        return rows[: ticket.real] if is_by_sample or not ticket.real else rows

    def _session(self) -> Session:
        session: Session = self.loader.session
        own = session.batching.accumulate
        if own not in (1, self._accumulate) and self._accumulate > 1:
            raise HeadraceError(
                f"The loader has accumulate_grad_batches={own}, and the accelerator {self._accumulate}. Set only one."
            )
        host = Host(
            topology=self._topology,
            device=self._accelerator.device,
            accumulate=max(own, self._accumulate),
            gathers=True,
            fills_batches=self._evaluates,
        )
        session.open(host)
        return session

    def _on_device(self, session: Session, start: Position) -> Batches:
        accelerator, send = self._accelerator, import_module("accelerate.utils").send_to_device
        batches = HostedReader(self.loader, self.loader).batches(session, self.loader.make_batches(session, start))
        with closing(batches):
            for ticket, batch in batches:
                is_moved = accelerator.device_placement
                yield ticket, send(batch, accelerator.device, accelerator.non_blocking) if is_moved else batch


def _usual_count(accelerator: Any) -> int:
    """The user's own, even while a loader of ours has set another for its step."""
    for loader in accelerate.active_loaders(accelerator):
        if isinstance(loader, LoaderOnAccelerator):
            return vars(loader)["_accumulate"]  # type: ignore[no-any-return]
    return int(accelerator.gradient_accumulation_steps)


def _has_only_tensors(data: Any) -> bool:
    if isinstance(data, Mapping | list | tuple):
        return all(map(_has_only_tensors, data.values() if isinstance(data, Mapping) else data)) and bool(data)
    return isinstance(data, torch.Tensor)


_Loaders = list["weakref.ref[LoaderOnAccelerator]"]


def _loaders_of(accelerator: Any) -> _Loaders:
    """In the order of their `on()`. The first one joins the accelerator's saving, loading and gathering."""
    if "_headrace_loaders" not in vars(accelerator):
        loaders: _Loaders = []
        vars(accelerator)["_headrace_loaders"] = loaders
        accelerator.register_save_state_pre_hook(partial(_save, accelerator, loaders))
        accelerator.register_load_state_pre_hook(partial(_load, loaders))
        wrap(accelerator, "gather_for_metrics", partial(_gather_for_metrics, accelerator))
        wrap(accelerator, "backward", partial(_backward, accelerator))
    return vars(accelerator)["_headrace_loaders"]  # type: ignore[no-any-return]


def _gather_for_metrics(
    accelerator: Any, gather: Callable[..., Any], input_data: Any, *more: Any, **options: Any
) -> Any:
    latest = [None, *accelerate.active_loaders(accelerator)][-1]
    return (latest.gather if isinstance(latest, LoaderOnAccelerator) else gather)(input_data, *more, **options)


def _backward(accelerator: Any, backward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    for loader in accelerate.active_loaders(accelerator):
        if isinstance(loader, LoaderOnAccelerator):
            loader.has_trained = True
    return backward(*arguments, **options)


def _save(accelerator: Any, references: _Loaders, _models: Any, _weights: Any, folder: str) -> None:
    """An evaluation that was broken off must not go on from there, so its loader gets no position."""
    loaders = [loader for reference in references if (loader := reference()) is not None]
    trains = [each.has_trained or each.loader.session.plan.shuffled for each in loaders]
    has_told = any(each.has_trained for each in loaders)
    states = [
        each.state_dict() if is_kept or not has_told else None for each, is_kept in zip(loaders, trains, strict=True)
    ]
    on_each_node = accelerator.project_configuration.save_on_each_node
    if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
        Path(folder, STATE_FILE).write_text(json.dumps({"loaders": states}), encoding="utf-8")


def _load(references: _Loaders, _models: Any, folder: str) -> None:
    loaders, path = (
        [loader for reference in references if (loader := reference()) is not None],
        Path(folder, STATE_FILE),
    )
    try:
        states = list(json.loads(path.read_bytes())["loaders"])
    except FileNotFoundError:
        raise HeadraceError(
            f"{folder} has no position of a headrace loader: {STATE_FILE} is missing. To start the data from its "
            "beginning, call load_state() before loader.on(accelerator)."
        ) from None
    except (ValueError, LookupError, TypeError) as error:
        raise HeadraceError(f"{path} is damaged ({error!r}). Use another checkpoint.") from None
    if any(states[len(loaders) :]):
        raise HeadraceError(
            f"{folder} has the positions of {len(states)} loaders, and there are {len(loaders)} now. Call "
            "on(accelerator) for each of them, in the same order, before load_state()."
        )
    for loader, state in zip(loaders, states, strict=False):
        if state:
            loader.load_state_dict(state)
            loader.has_trained = True
