"""What a session is told: by the user, how to cut batches, and by whatever consumes them, how it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace.arguments import by_step, optional_number, whole_number
from headrace.errors import HeadraceError
from headrace.order.shaped import Ramp
from headrace.topology import Topology


@dataclass(frozen=True, kw_only=True)
class Host:
    """A consumer of batches, such as a Trainer or a Fabric script. The defaults describe a plain loop."""

    topology: Topology | None = None
    device: torch.device | None = None
    seed: int | None = None
    """Used if the loader, its dataset and its checkpoint give none."""
    accumulate: int | None = None
    """The batches that one rank takes in a planned step, if not the loader's count."""
    window: int | None = None
    """The planned steps in an optimizer step, as far as the host knows. With None, each planned step is a step."""
    batch_limit: int | None = None
    """Epochs end after this many batches."""
    commits: bool = False
    """Whether the host says when a step was taken. Anything else that iterates the loader then only looks."""
    trains: bool = False
    """For a host that does not commit: whether it is known to train."""
    gathers: bool = False
    """Whether it gathers the ranks' results batch by batch, without the samples that only keep ranks in step."""
    fills_batches: bool = False
    """As in a `Schedule`."""


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How the user wants the stream cut up."""

    batch_size: int | None = None
    """Beside a global size it is a ceiling."""
    global_batch_size: int | None = None
    """With a ramp, the smallest."""
    ramp: Ramp = ()
    accumulate: int = 1
    pad_last: bool = False
    skips: Mapping[int, int] = field(default_factory=dict)
    repeats_first_epoch: bool = False
    """For evaluation, which should see the same samples and augmentations every time."""

    @staticmethod
    def given(batch_size: Any, global_batch_size: Any, accumulate: Any = 1, *, pad_last: bool = False) -> "Batching":
        """From the user's arguments."""
        ramp: Ramp = ()
        if isinstance(batch_size, Mapping):
            raise HeadraceError("batch_size is one number. For a ramp, give global_batch_size={step: size}.")
        if isinstance(global_batch_size, Mapping):
            entries = by_step("global_batch_size", global_batch_size)
            ramp = tuple((step, whole_number(f"global_batch_size[{step}]", size)) for step, size in entries)
            global_batch_size = min(size for _, size in ramp)
        return Batching(
            batch_size=optional_number("batch_size", batch_size),
            global_batch_size=optional_number("global_batch_size", global_batch_size),
            ramp=ramp if len(ramp) > 1 else (),
            accumulate=whole_number("accumulate_grad_batches", accumulate),
            pad_last=pad_last,
        )

    @property
    def arguments(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "global_batch_size": dict(self.ramp) or self.global_batch_size}

    @property
    def ceiling(self) -> int:
        return (self.batch_size or 0) if self.global_batch_size else 0

    def global_batch(self, world_size: int, accumulate: int) -> int:
        return self.global_batch_size or (self.batch_size or 1) * world_size * accumulate
