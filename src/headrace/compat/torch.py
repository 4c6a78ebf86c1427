"""Every private or undocumented name of torch that headrace uses."""

import copy
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_typed_storage
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate, pin_memory, worker

from headrace.compat.stack import callers


def set_worker_info(*, number: int, count: int, seed: int, dataset: Any) -> None:
    """Decide what `get_worker_info()` returns in this process."""
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)


def replace_tensor_stacking(stack: Callable[[list[torch.Tensor]], torch.Tensor]) -> None:
    """Have `default_collate` stack dense tensors and arrays with this, unless the program has chosen its own way."""
    original = collate.collate_tensor_fn

    def replacement(batch: Any, **options: Any) -> Any:
        is_dense = batch[0].layout == torch.strided and not batch[0].is_nested
        return stack(list(batch)) if is_dense else original(batch, **options)

    if collate.default_collate_fn_map.get(torch.Tensor) is original:
        collate.default_collate_fn_map[torch.Tensor] = replacement


def collates_as_usual(*kinds: type) -> bool:
    """False if the program has told `default_collate` another way to batch one of these types."""
    functions = collate.default_collate_fn_map
    return {getattr(functions.get(kind), "__module__", None) for kind in kinds} <= {collate.__name__, __name__}


def has_own_collation(container: Any) -> bool:
    """Whether the program has told `default_collate` how to batch this type."""
    return isinstance(container, tuple(collate.default_collate_fn_map))


def pinned(batch: Any) -> Any:
    """The batch with its tensors in pinned memory. A type of the user's takes part through its `pin_memory()`."""
    return pin_memory.pin_memory(batch)  # type: ignore[no-untyped-call]


def reduce_storage(storage: Any, seen: dict[tuple[int, int], Any]) -> Any:
    """For a pickler: a CPU storage as one buffer, where torch would copy it twice. `seen` is for one `dump`."""
    if isinstance(storage, torch.TypedStorage):  # Its own methods warn that it is deprecated.
        rebuild, (untyped, dtype) = reduce_typed_storage(storage)  # type: ignore[no-untyped-call]
        if untyped.device.type != "cpu":
            return NotImplemented
        # Older torch makes a new object for each view of a storage, and pickle would part them.
        return rebuild, (seen.setdefault((untyped.data_ptr(), untyped.nbytes()), untyped), dtype)
    if storage.device.type != "cpu":
        return NotImplemented
    content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return _rebuild_storage, (pickle.PickleBuffer(content.data),)


def _rebuild_storage(content: memoryview) -> torch.UntypedStorage:
    return torch.from_numpy(np.frombuffer(content, np.uint8)).untyped_storage()


def calling_loader_drops_last() -> bool:
    """A `DataLoader` never tells its dataset, so ask the fetcher that is calling, through any wrappers in between."""
    for frame in callers("data._utils.fetch:__init__", "data._utils.fetch:fetch"):
        fetcher = frame.f_locals.get("self")
        return type(fetcher).__name__ == "_IterableDatasetFetcher" and bool(getattr(fetcher, "drop_last", False))
    return False


def batch_size_of_calling_loader() -> int:
    for frame in callers("data._utils.fetch:fetch"):
        indices = frame.f_locals.get("possibly_batched_index")
        return len(indices) if isinstance(indices, list) else 1
    return 1


def loader_that_asks_for_length(dataset: Any, *, frames_up: int) -> Any:
    """The `DataLoader` over this dataset, if its `__len__` is that many frames above the caller."""
    frame = sys._getframe(frames_up + 1)
    loader = frame.f_locals["self"] if frame.f_code is DataLoader.__len__.__code__ else None
    return loader if loader is not None and loader.dataset is dataset else None


def batches_given_by_calling_loader() -> Callable[[], int] | None:
    """If a `DataLoader` is taking indices for its workers: tells how many batches it has given to the loop."""
    for frame in callers("data.dataloader:_try_put_index"):
        attributes = vars(frame.f_locals["self"])  # The iterator itself would keep its workers alive.
        return lambda: int(attributes["_num_yielded"])
    return None


def copy_of_loader(loader: Any, sampler: Any, replacement: Any) -> Any:
    """A `DataLoader` like this one, with another sampler and no workers yet."""
    loader = copy.copy(loader)
    vars(loader).update({name: replacement for name, value in vars(loader).items() if value is sampler}, _iterator=None)
    return loader
