"""From `TrainingArguments` to a loader."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from headrace.compat.transformers import collator_without_unused_columns
from headrace.datasets.base import CatalogDataset
from headrace.errors import HeadraceError
from headrace.loading.loader import StreamingDataLoader

_TOKEN_FIELDS = ("input_ids", "decoder_input_ids", "labels")


def can_stream(dataset: Any) -> bool:
    """Other iterables are left to the Trainer."""
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, CatalogDataset) or (is_indexed and not isinstance(dataset, IterableDataset))


def check_arguments(trainer: Any) -> None:
    args = trainer.args
    for name in ("dispatch_batches", "split_batches"):
        if getattr(args.accelerator_config, name):
            raise HeadraceError(
                f"{name} is set in accelerator_config, but each rank loads only its own batches here. Leave it out."
            )
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise HeadraceError(
            f'train_sampling_strategy="{args.train_sampling_strategy}" would not resume exactly. Leave it out, and to '
            "batch by length, pass StreamingTrainer(buckets=Buckets(budget=...))."
        )
    if trainer.get_sp_size() > 1 or trainer.is_fsdp_xla_v2_enabled:
        raise HeadraceError(
            "Sequence parallelism and FSDP on XLA replace the Trainer's loader, so its position can't be kept. Use a "
            "loop of your own, with StreamingDataLoader(...).on(accelerator)."
        )


def loader_for(trainer: Any, dataset: Any, description: str, **options: Any) -> StreamingDataLoader:
    args = trainer.args
    return StreamingDataLoader(
        dataset,
        collate_fn=_Collate(collator_without_unused_columns(trainer, description)),
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        **options,
    )


@dataclass(frozen=True)
class _Collate:
    """Tokens are stored bare or in few bits, and a model takes them by name, as int64."""

    collator: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.collator(list(map(_as_features, samples)))


def _as_features(sample: Any) -> Any:
    if _is_tokens(sample):
        sample = {"input_ids": sample}
    if not isinstance(sample, Mapping):
        return sample
    tokens = {key: sample[key] for key in _TOKEN_FIELDS if _is_tokens(sample.get(key))}
    return {
        **sample,
        **{key: each.long() if torch.is_tensor(each) else each.astype(np.int64) for key, each in tokens.items()},
    }


def _is_tokens(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 1 and not value.is_floating_point() and value.dtype != torch.bool
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
