"""Ranks never talk about data while they train. At the start they agree on a seed, and check that they read alike."""

from __future__ import annotations

import os
import sys
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from headrace.compat import torch_distributed, xla
from headrace.errors import HeadraceError, brief
from headrace.loading.session import Session
from headrace.loading.transfer import as_global
from headrace.topology import Topology

if TYPE_CHECKING:
    from lightning import Fabric

    from headrace.compat.lightning import Trainer

_MOVED_BRANCH = "The repository was pushed to while the job started. Start it again, or add @COMMIT to its name."
_ADVICE = {
    "seed": "Give every rank the same seed=: each already gets its own samples and augmentations.",
    "Hub commit": _MOVED_BRANCH,
    "data": "Check that the path leads to the same dataset on every node, and is shuffled and mixed alike.",
    "batch size": "Give every rank the same batch size and drop_last.",
}
_MOST_RANKS = 1 << 20
_passes: Counter[str] = Counter()


def seed_of_rank_zero(host: Trainer | Fabric, session: Session) -> int | None:
    """What `seed_everything` was given there. Scripts often add the rank to it, and the data needs one seed."""
    if session.plan.preferences.seed is not None:
        return None
    text = os.environ.get("PL_GLOBAL_SEED", "")
    parts = [*divmod(int(text), 1 << 16)] if text.isdecimal() else [0, -1]
    high, low = parts if session.plan.preferences.topology == Topology() else gather(host, parts)[0]
    return None if low < 0 else high << 16 | low


def check_ranks_agree(host: Trainer | Fabric, session: Session) -> None:
    """All ranks call this, and all raise or none. A user who states the topology may mean them to differ."""
    if session.plan.preferences.topology is not None or not _has_other_ranks(host):
        return
    mix = replace(session.mix, sources=[replace(each, pin=None) for each in session.mix.sources])
    facts = (session.plan.preferences.seed, _hub_files(session), mix, (session.schedule.global_batch, len(session)))
    everyone = gather(host, [zlib.crc32(ascii(fact).encode()) >> 8 for fact in facts])
    for (what, advice), column in zip(_ADVICE.items(), zip(*everyone, strict=True), strict=True):
        odd = [rank for rank, digest in enumerate(column) if digest != column[0]]
        if odd:
            raise HeadraceError(
                f"The {what} of rank {odd[0]} differs from that of rank 0, as on {len(odd)} of {len(column)} ranks. "
                f"{advice}"
            )


def check_same_pass(session: Session) -> None:
    """In a plain loop, a rank that has iterated alone is in another epoch than the others, and would repeat their data.

    This waits for no rank: each adds its epoch to a sum in the process group's store, whose low bits count the ranks.
    """
    if session.plan.preferences.topology is not None or not torch_distributed.is_initialized():
        return
    run = (session.mix.sources, session.mix.stage, session.plan.seed, session.batching, session.resumed_at)
    if (other := _differing(run, epoch := session.position.epoch % _MOST_RANKS)) is not None:
        raise HeadraceError(
            f"This rank is in epoch {epoch} of the data, and another in epoch {other}. Each iter() is a new epoch, so "
            "all ranks must iterate alike. To look at a batch on one rank alone, use loader.batch_at(0)."
        )


def check_same_hub_files(session: Session) -> None:
    """For a plain loop, in the same way."""
    if session.plan.preferences.topology is None and torch_distributed.is_initialized() and _hub_files(session):
        places = [each.label for each in session.plan.catalog.sources]
        if _differing(places, zlib.crc32(ascii(_hub_files(session)).encode()) % _MOST_RANKS) is not None:
            raise HeadraceError(f"This rank has other files of {brief(places)} than another. {_MOVED_BRANCH}")


def _differing(topic: object, own: int) -> int | None:
    """The mean of the numbers that other ranks have given on this topic, if those are not all ours."""
    key = f"headrace/pass/{zlib.crc32(ascii(topic).encode())}"
    _passes[key] += 1
    # The store's compare_set would be simpler, but crashes torch 2.1.
    total = torch_distributed.default_store().add(f"{key}/{_passes[key]}", own * _MOST_RANKS + 1)
    numbers, ranks = divmod(total, _MOST_RANKS)
    return None if numbers == ranks * own else round((numbers - own) / (ranks - 1))


def _hub_files(session: Session) -> list[str]:
    """Each rank has resolved a branch for itself. Commits that differ only in the README are as good as one."""
    return [each.pin.contents for each in session.mix.sources if each.pin]


def gather(host: Trainer | Fabric, numbers: Sequence[int]) -> list[list[int]]:
    """Each rank's numbers. Small ones in a tensor are what every strategy can gather, XLA's included."""
    if not _has_other_ranks(host):
        return [list(numbers)]
    own, device = torch.tensor(numbers, dtype=torch.int32), host.strategy.root_device
    if xla.is_spmd():
        devices = sys.modules["torch_xla.runtime"].addressable_runtime_device_count()
        everyone = as_global(own.repeat(devices, 1), device, devices, None).cpu()[::devices]
    else:
        everyone = host.strategy.all_gather(own.to(device)).cpu()
    return everyone.reshape(-1, len(numbers)).tolist()  # type: ignore[no-any-return]


def _has_other_ranks(host: Trainer | Fabric) -> bool:
    return host.world_size > 1 or (xla.is_spmd() and sys.modules["torch_xla.runtime"].process_count() > 1)
