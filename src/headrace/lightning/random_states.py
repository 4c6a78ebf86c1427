"""The model's random generators, as for dropout. Lightning does not save them."""

from __future__ import annotations

import base64
import json
import random
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from headrace.compat import lightning, torch_distributed
from headrace.errors import HeadraceError, log
from headrace.loading.agreement import gather
from headrace.order.integers import hash_key

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer

RandomState = tuple[Any, ...]

# A checkpoint that a signal or an error sets off may find other ranks stuck. It must be written all the same.
_TIMEOUT = timedelta(seconds=20)
_MAX_BYTES = 1 << 20
_saves_at_step: Counter[int] = Counter()


def current(device: torch.device) -> RandomState:
    """Cheap enough to call at every step."""
    if device.type == "xla":
        on_device = sys.modules["torch_xla.core.xla_model"].get_rng_state(device)
    else:
        on_device = None if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state(), on_device


def of_all_ranks(trainer: Trainer, own: RandomState) -> list[bytes]:
    """For rank 0's checkpoint. It is empty if a rank does not answer."""
    encoded = zlib.compress(json.dumps([trainer.strategy.root_device.type, *own], default=_plain).encode(), 1)
    if trainer.world_size == 1:
        return [encoded]
    if not torch_distributed.is_initialized():
        longest = max(length for (length,) in gather(trainer, [len(encoded)]))
        return list(map(bytes, gather(trainer, list(encoded.ljust(longest, b"\0")))))
    # Not a collective, which would be confused with one that another rank is in.
    _saves_at_step[trainer.global_step] += 1
    store, prefix = (
        torch_distributed.default_store(),
        f"headrace/{trainer.global_step}/{_saves_at_step[trainer.global_step]}",
    )
    if trainer.global_rank:
        store.set(f"{prefix}/{trainer.global_rank}", encoded)
        return []
    keys = [f"{prefix}/{rank}" for rank in range(1, trainer.world_size)]
    try:
        store.wait(keys, _TIMEOUT)
    except RuntimeError:
        log.info("Some ranks did not answer, so a resume from this checkpoint will draw other random numbers.")
        return []
    states = [encoded, *map(store.get, keys)]
    for key in keys:
        store.delete_key(key)
    return states


def restore(trainer: Trainer, saved: list[bytes]) -> None:
    """On other ranks or devices than the checkpoint's, only make sure that the run's first numbers don't come again."""
    device = trainer.strategy.root_device
    try:
        if len(saved) == trainer.world_size:
            text = zlib.decompressobj().decompress(saved[trainer.global_rank], _MAX_BYTES)
            kind, (version, words, gauss), numpy_state, on_cpu, on_device = json.loads(text)
            if kind == device.type and numpy_state["bit_generator"] == current(device)[1]["bit_generator"]:
                random.setstate((version, tuple(words), gauss))
                np.random.set_state(numpy_state)
                torch.set_rng_state(_tensor(on_cpu))
                _set_on_device(device, on_device)
                return
    except (LookupError, TypeError, ValueError, RuntimeError, zlib.error) as error:
        raise HeadraceError(f"The checkpoint's random state is damaged ({error!r}). Use another checkpoint.") from error
    _branch(device, trainer.global_step)


def keep_across_saves(trainer: Trainer) -> lightning.Undo:
    """Saving makes XLA run a step, which moves its seed. The run would then differ from one that resumes."""

    def save(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        device = trainer.strategy.root_device
        before = current(device)[3]
        original(*arguments, **options)
        _set_on_device(device, before)

    return lightning.wrap(trainer.strategy, "save_checkpoint", save)


def _branch(device: torch.device, step: int) -> None:
    """Each generator is seeded from itself, so ranks that drew alike still do, and the others still differ."""
    random.seed(hash_key(random.getrandbits(63), step))
    np.random.seed(hash_key(int(np.random.randint(1 << 31)), step) >> 32)
    torch.default_generator.manual_seed(hash_key(int(torch.randint(1 << 62, ())), step))
    if device.type == "xla":
        _set_on_device(device, hash_key(current(device)[3], step) >> 33)
    elif device.type != "cpu":
        getattr(torch, device.type).manual_seed(hash_key(int(torch.randint(1 << 62, (), device=device)), step))


def _set_on_device(device: torch.device, state: Any) -> None:
    if device.type == "xla":
        sys.modules["torch_xla.core.xla_model"].set_rng_state(state, device)
    elif device.type != "cpu":
        getattr(torch, device.type).set_rng_state(_tensor(state), device)


def _plain(value: Any) -> Any:
    return base64.b64encode(value.numpy().tobytes()).decode() if torch.is_tensor(value) else value.tolist()


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
