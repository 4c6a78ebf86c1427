"""Copies batches into pinned memory, from which an accelerator can fetch them while it computes."""

from collections.abc import Generator, Iterator
from typing import Any

import torch

from headrace.compat.torch import pinned
from headrace.order.schedule import Ticket
from headrace.system.ahead import AheadThread
from headrace.system.runtime import runtime

_Items = Iterator[tuple[Ticket, Any]]


def pinned_batches(
    batches: _Items, preferred: torch.device, thread: AheadThread | None
) -> Generator[tuple[Ticket, Any], None, None]:
    """The batches, pinned from when the program has started its accelerator. With a thread, that is done one ahead.

    Pinning any sooner would start CUDA on GPU 0 in every rank, and forked ranks could then not use it at all.
    """
    device = _started_device(preferred)
    while device is None:
        try:
            yield next(batches)
        except StopIteration:
            return
        device = _started_device(preferred)
    yield from thread.over(_pinned(batches, device, in_thread=True)) if thread else _pinned(batches, device)


def _started_device(preferred: torch.device) -> torch.device | None:
    """Ask in the training thread, since each thread has a current device of its own."""
    for kind in ("cuda", "xpu"):
        accelerator: Any = getattr(torch, kind, None)
        if accelerator and accelerator.is_initialized():
            is_known = preferred.type == kind and preferred.index is not None
            return preferred if is_known else torch.device(kind, accelerator.current_device())
    return None


def _pinned(batches: _Items, device: torch.device, *, in_thread: bool = False) -> _Items:
    if in_thread:
        torch.set_num_threads(1)  # For this thread. Its copies would otherwise take every core.
    for ticket, batch in batches:
        with runtime.busy(background=in_thread), getattr(torch, device.type).device(device.index):
            batch = pinned(batch)
        yield ticket, batch
