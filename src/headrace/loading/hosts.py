"""What a session is told: by the user, how to cut batches, and by whatever consumes them, how it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from headrace.arguments import optional_number, whole_number
from headrace.errors import HeadraceError
from headrace.topology import Topology

MAX_GLOBAL_BATCH = 1 << 26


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


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How the user wants the stream cut up."""

    batch_size: int | None = None
    global_batch_size: int | None = None
    accumulate: int = 1
    pad_last: bool = False
    skips: Mapping[int, int] = field(default_factory=dict)
    repeats_first_epoch: bool = False
    """For evaluation, which should see the same samples and augmentations every time."""

    def __post_init__(self) -> None:
        for name in ("batch_size", "global_batch_size"):
            object.__setattr__(self, name, optional_number(name, getattr(self, name)))
        object.__setattr__(self, "accumulate", whole_number("accumulate_grad_batches", self.accumulate))
        if self.batch_size and self.global_batch_size:
            raise HeadraceError(
                "Give batch_size (for one rank and micro-batch) or global_batch_size (for a whole step), not both."
            )

    def global_batch(self, world_size: int, accumulate: int) -> int:
        parts = world_size * accumulate
        size = self.global_batch_size or (self.batch_size or 1) * parts
        if size % parts:
            nearest = " or ".join(str(each) for each in (size - size % parts, size + -size % parts) if each)
            raise HeadraceError(
                f"global_batch_size={size} can't be divided among {world_size} rank(s) with {accumulate} "
                f"accumulated batch(es) each. Use a multiple of {parts}, such as {nearest}."
            )
        if size > MAX_GLOBAL_BATCH:
            raise HeadraceError(
                f"A step of {size:,} samples is over the limit of {MAX_GLOBAL_BATCH:,}. Batch sizes count samples, "
                "not tokens."
            )
        return size
