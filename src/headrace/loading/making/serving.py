"""What a worker process does: it looks like one of torch's to the user's code, and answers requests for batches."""

import pickle
import random
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace.compat.torch import replace_tensor_stacking, set_worker_info
from headrace.loading.making.batches import BatchMaker, BatchRequest, Report
from headrace.loading.making.collation import stack_in_worker
from headrace.loading.making.slots import Slot
from headrace.system.channels import Channel
from headrace.system.failures import pickled_error
from headrace.system.meter import meter

# A request is the number of the slot that holds it. The answer is one of these two, or a pickled error and its trace.
DONE = b""
DONE_BUT_SLOT_KEPT = b"kept"
"""The user's code still holds a tensor in the slot, as a `collate_fn` does that mixes a batch into the next."""


@dataclass(frozen=True, kw_only=True)
class WorkerSetup:
    """All that the workers need. Forked ones inherit it, and others get it pickled."""

    maker: BatchMaker
    dataset: Any
    count: int
    base_seed: int
    init_fn: Callable[[int], None] | None

    @property
    def runs_user_code(self) -> bool:
        return self.maker.runs_user_code or self.init_fn is not None


class Ending(NamedTuple):
    report: Report
    counts: dict[str, int]
    failure: bytes | None
    """Why the request's remaining batches are missing. It is raised when the loop comes to them."""


def serve(setup: WorkerSetup, number: int, channel: Channel) -> None:
    slots: dict[bytes, Slot] = {}
    try:
        _set_up(setup, number)
    except Exception as error:
        channel.send(_failure(error))
        return
    while True:
        try:
            request = channel.receive()
            if request is None:
                return
            key, descriptor = request
            if descriptor is not None:
                slots[key] = Slot(descriptor)
            _make_into(slots[key], setup.maker)
            answer = DONE_BUT_SLOT_KEPT if slots[key].is_viewed else DONE
        except Exception as error:
            answer = _failure(error)
        if not channel.send(answer):  # The loader has hung up, and wants none of the requests that are waiting.
            return


def _set_up(setup: WorkerSetup, number: int) -> None:
    torch.set_num_threads(1)
    seed = setup.base_seed + number  # Lightning's worker_init_fn takes the number off again.
    if setup.runs_user_code:  # Importing NumPy's generators takes longer than all the rest of starting.
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(np.random.SeedSequence(seed).generate_state(4))
    set_worker_info(number=number, count=setup.count, seed=seed, dataset=setup.dataset)
    replace_tensor_stacking(stack_in_worker)
    if setup.init_fn:
        setup.init_fn(number)


def _make_into(slot: Slot, maker: BatchMaker) -> None:
    (request,) = slot.take()
    with meter.timing("hand-over"):  # It is reported with the next result.
        slot.put(_answer(maker, request, slot))


def _answer(maker: BatchMaker, request: BatchRequest, slot: Slot) -> Iterator[Any]:
    """The batches, and then an `Ending`."""
    failure = None
    try:
        yield from maker.make(request, slot.allocate)
    except Exception as error:
        failure = _failure(error)
    yield Ending(maker.report(), meter.counts(reset=True), failure)


def _failure(error: Exception) -> bytes:
    return pickle.dumps((pickled_error(error), "".join(traceback.format_exception(error))))
