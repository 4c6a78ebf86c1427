"""`StreamingDataModule`, apart from its Lightning base class."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from headrace.arguments import optional_number, step_number, true_or_false, whole_number
from headrace.compat.lightning import redact_hyperparameters
from headrace.datasets.base import CatalogDataset, catalog_of
from headrace.datasets.buckets import Buckets
from headrace.datasets.describing import describe_given, listed
from headrace.datasets.mixtures import CombinedStreamingDataset, check_weight_options
from headrace.datasets.planning import checked_preferences
from headrace.datasets.sources import Catalog
from headrace.datasets.splits import split_map_style, train_test_split
from headrace.datasets.storing import StoredByArguments
from headrace.datasets.streaming import StreamingDataset
from headrace.datasets.tokens import TokensLoader
from headrace.datasets.transforms import Function, Transform, as_functions
from headrace.datasets.weights import weight_plan
from headrace.errors import HeadraceError, brief
from headrace.lightning.adoption import check_trainer_options
from headrace.lightning.callback import ExactResumeBase
from headrace.lightning.classes import check_same_classes, number_together, readers_with_folders
from headrace.lightning.redaction import as_hyperparameters, redact_saved_config
from headrace.lightning.splits import NamedSplit, Split, as_list, is_named, names_in
from headrace.loading.hosts import Batching, Host
from headrace.loading.loader import StreamingDataLoader
from headrace.loading.resumable import NoBatchYetError, StepTotals
from headrace.loading.shaping import check_buckets
from headrace.loading.state import max_block_of
from headrace.loading.state_checks import checked_state
from headrace.order.shuffle import Shuffle
from headrace.order.views import SPLIT_BLOCK
from headrace.system.cpus import usable_cpus
from headrace.topology import Topology
from headrace.topology.strategies import check_vertex_nodes

if TYPE_CHECKING:
    from headrace.compat.lightning import Trainer

_MOST_DEFAULT_WORKERS = 8
_SHOWN_ARGUMENTS = ("weights", "val_split", "batch_size", "global_batch_size")
_HOMES = {"lightning": "headrace.lightning", "pytorch_lightning": "headrace.lightning.standalone"}


class _TransformingLoader(StreamingDataLoader):
    """Applies the data module's transform without changing the user's dataset."""

    def __init__(self, dataset: Any, transforms: Sequence[Function], **options: Any) -> None:
        self.transforms = transforms
        super().__init__(dataset, **options)

    def _catalog(self, dataset: Any) -> Catalog:
        catalog = catalog_of(dataset)
        return replace(catalog, transforms=(*catalog.transforms, *self.transforms))


class DataModuleBase(StoredByArguments):
    """Streams datasets into a Trainer, on any topology, and resumes exactly from `ckpt_path=`.

    Arguments that it shares with `StreamingDataset` or `CombinedStreamingDataset` have the same defaults as there.

    Args:
        train: A path or URL, a dataset, or a list or dict of them to mix.
        val: The same. A list gives several validation sets, and so for `test` and `predict`.
        test: The data for `trainer.test`.
        predict: The data for `trainer.predict`.
        batch_size: The samples in one rank's batch.
        global_batch_size: The samples in an optimizer step, over all ranks and accumulated batches, or `{step: size}`
            for a ramp. Beside it, `batch_size` is the most for one device, and decides the accumulation.
        buckets: A `Buckets`, to make each step of samples that are alike. Evaluation uses it too.
        eval_batch_size: One rank's batch outside training. By default it is the training's, which is known to fit.
        num_workers: Processes for each loader. By default, this rank's CPUs less one for the training loop, up to 8.
        shuffle: True, False or a `Shuffle`, for training. It is on unless the dataset says otherwise, since stored
            data is often sorted.
        seed: Decides the order and every random transform. By default, the value of `seed_everything`, or else 42.
        seed_samples: False saves the time of seeding the generators for each sample. It is for transforms that draw
            nothing, or only from `get_sample_info().rng`. The default keeps any random transform exact on a resume.
        train_transform: A callable on the sample, a list of them, or `{field: callable}`.
        eval_transform: The same, outside training.
        train_batch_transform: Runs in the worker on each collated training batch, as for MixUp. In the same forms.
        eval_batch_transform: The same, outside training.
        collate_fn: Makes a batch from a list of samples.
        eval_collate_fn: Takes the place of `collate_fn` outside training.
        item_loader: `TokensLoader(block_size)`, for the paths and URLs.
        columns: The fields to decode, for the paths and URLs.
        weights: The share of each of the `train` sources, in a list or by name, or `{step: weights}`.
        interpolate: "linear" or "cosine" anneals from one step's weights to the next. By default they jump.
        weight_by: With "tokens", the weights are shares of the tokens, and not of the samples.
        val_split: The fraction of each `train` source to hold out for validation.
        pad_last: Give every evaluation batch the full shape, as a dict with a boolean `sample_mask`. It is off by
            default, since the model has to use that mask.
        pin_memory: By default it is on under CUDA, where it speeds up the copy to the GPU.
        skip_steps: `{at_step: n}` leaves out the samples of n steps on reaching that step.
        cache_dir: Where downloaded and decompressed data is kept.
        max_cache_size: A limit for that cache, such as "100GB".
        scan_dir: A shared folder or URL that keeps scans, such as those of JSON Lines, for other nodes and runs.
        storage_options: Settings for the store, such as `{"endpoint_url": ...}`.

    Example:
        >>> from lightning import Trainer
        >>> from headrace.lightning.example import TinyLanguageModel
        >>> data = StreamingDataModule("documents", item_loader=TokensLoader(9), global_batch_size=4)
        >>> Trainer(max_steps=3, barebones=True).fit(TinyLanguageModel(), datamodule=data)
        >>> data.state_dict()["step"]
        3
    """

    _callback_type: ClassVar[type[ExactResumeBase]]
    _max_block = SPLIT_BLOCK
    _seed_samples = True
    _buckets: Buckets | None = None
    _weight_options: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        train: NamedSplit = None,
        val: Split = None,
        test: Split = None,
        predict: Split = None,
        *,
        batch_size: int | None = None,
        global_batch_size: int | dict[int | str, int] | None = None,
        buckets: Buckets | None = None,
        eval_batch_size: int | None = None,
        num_workers: int | None = None,
        shuffle: bool | Shuffle | None = None,
        seed: int | None = None,
        seed_samples: bool = True,
        train_transform: Transform | None = None,
        eval_transform: Transform | None = None,
        train_batch_transform: Transform | None = None,
        eval_batch_transform: Transform | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        eval_collate_fn: Callable[[list[Any]], Any] | None = None,
        item_loader: TokensLoader | None = None,
        columns: list[str] | None = None,
        weights: list[float] | dict[Any, Any] | None = None,
        interpolate: str | None = None,
        weight_by: str = "samples",
        val_split: float | None = None,
        pad_last: bool = False,
        pin_memory: bool | None = None,
        skip_steps: dict[int | str, int] | None = None,
        cache_dir: str | None = None,
        max_cache_size: int | str | None = None,
        scan_dir: str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        arguments = {name: each for name, each in locals().items() if name not in ("self", "__class__")}
        attributes_before = set(vars(self))
        super().__init__()
        check_buckets(buckets, Batching.given(batch_size, global_batch_size))
        check_weight_options(weights, interpolate, weight_by)
        self._buckets, self._weight_options = buckets, {"interpolate": interpolate, "weight_by": weight_by}
        self.batch_size, self.global_batch_size = batch_size, global_batch_size
        self.eval_batch_size = optional_number("eval_batch_size", eval_batch_size)
        self.num_workers = optional_number("num_workers", num_workers, least=0)
        self._splits: dict[str, Any] = {"train": train, "val": val, "test": test, "predict": predict}
        self._preferences = checked_preferences(shuffle, seed)
        self._seed_samples = true_or_false("seed_samples", seed_samples)
        self._train_transforms = as_functions("train_transform", train_transform)
        self._eval_transforms = as_functions("eval_transform", eval_transform)
        self._train_batch_transforms = as_functions("train_batch_transform", train_batch_transform)
        self._eval_batch_transforms = as_functions("eval_batch_transform", eval_batch_transform)
        self._collate_fn, self._eval_collate_fn = collate_fn, eval_collate_fn or collate_fn
        self._pad_last, self._pin_memory = pad_last, pin_memory
        self._weights, self._val_split, self._skips = weights, val_split, _checked_skips(skip_steps)
        self._opening: dict[str, Any] = {
            "item_loader": item_loader,
            "columns": columns,
            "cache_dir": cache_dir,
            "max_cache_size": max_cache_size,
            "scan_dir": scan_dir,
            "storage_options": storage_options,
        }
        self._opened: dict[str, list[Any]] = {}
        self._train_loaders: list[StreamingDataLoader] = []
        self._tries_sizes = False
        self._loaded_state: Mapping[str, Any] | None = None
        self._check_splits()
        self._hide_missing_validation()
        self._headrace_given = arguments
        self._headrace_ours = {name for name in vars(self) if name[0] == "_"} - attributes_before | {"val_dataloader"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._headrace_open_stored()

    def __repr__(self) -> str:
        splits = {name: as_list(each) for name, each in vars(self).get("_splits", {}).items() if each is not None}
        parts = [f"{name}={listed(list(map(describe_given, each)), ' + ')}" for name, each in splits.items()]
        given = vars(self).get("_headrace_given", {})
        parts += [f"{name}={brief(given[name])}" for name in _SHOWN_ARGUMENTS if given.get(name) is not None]
        return f"<{type(self).__name__}: {', '.join(parts) or 'no data'}>"

    @property
    def trainer(self) -> "Trainer | None":
        return vars(self).get("_trainer")

    @trainer.setter
    def trainer(self, trainer: "Trainer | None") -> None:
        # Here and not in setup(), which a subclass may override.
        vars(self)["_trainer"] = trainer
        if trainer is None:
            return
        # Nothing else of ours runs before the nodes wait for each other, or before the config is saved.
        check_vertex_nodes(trainer)
        self._check_trainer(trainer)
        redact_saved_config(trainer)
        self._join_package_of(trainer)
        if not any(isinstance(each, ExactResumeBase) for each in trainer.callbacks):
            trainer.callbacks = [self._callback_type(), *trainer.callbacks]

    @property
    def ends_step(self) -> bool:
        """As the training loader's."""
        return self._training_loader().ends_step

    @property
    def step_totals(self) -> StepTotals:
        """As the training loader's."""
        return self._training_loader().step_totals

    def save_hyperparameters(self, *args: Any, **options: Any) -> None:
        """As Lightning's, but with no credentials and no dataset objects."""
        options["frame"] = options.get("frame") or inspect.stack(0)[1].frame
        super().save_hyperparameters(*args, **options)  # type: ignore[misc]
        redact_hyperparameters(self, as_hyperparameters)

    def train_dataloader(self) -> StreamingDataLoader:
        """A new loader, at the start of the data. A Trainer moves it on from its checkpoint."""
        datasets = self._datasets("train")
        self._number_classes(datasets)
        check_same_classes(datasets)
        dataset, given = datasets[0], self._splits["train"]
        if len(datasets) > 1 or self._weights is not None or is_named(given):
            sources = dict(zip(given, datasets, strict=True)) if is_named(given) else datasets
            dataset = CombinedStreamingDataset(sources, weights=self._weights, **self._weight_options)
        unsaid = self._preferences.shuffle is None and catalog_of(dataset).preferences.shuffle is None
        loader = self._loader(
            dataset,
            self._train_transforms,
            collate_fn=self._collate_fn,
            batch_transform=self._train_batch_transforms,
            batch_size=self.batch_size,
            global_batch_size=self.global_batch_size,
            buckets=self._buckets,
            shuffle=True if unsaid else self._preferences.shuffle,
            # The batch size finder stops only after it has tried a batch that is larger than the data.
            drop_last=False if self._tries_sizes and (self.batch_size or 0) > len(dataset) else None,
        )
        accumulate = self.trainer.accumulate_grad_batches if self.trainer else 1
        loader.session.batching = replace(loader.session.batching, skips=self._skips)
        current = self._current_loader()
        seed = None if current is None else current.session.plan.default_seed
        loader.session.open(Host(accumulate=accumulate, seed=seed))
        if self._loaded_state is not None:
            loader.load_state_dict(self._loaded_state)
        self._train_loaders = [current, loader] if current is not None and self._running_trainer() else [loader]
        return loader

    def val_dataloader(self) -> StreamingDataLoader | list[StreamingDataLoader]:
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> StreamingDataLoader | list[StreamingDataLoader]:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> StreamingDataLoader | list[StreamingDataLoader]:
        return self._evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        """The position of the loader that a Trainer is training on, or else of the latest one."""
        loader = self._current_loader()
        return dict(self._loaded_state or {}) if loader is None else loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Start training loaders from this position. A running Trainer's callback does that in its own way."""
        if state_dict and self._val_split is not None:  # What a model was trained on must never validate it.
            max_block = max_block_of(checked_state(state_dict))
            if max_block != self._max_block:
                self._max_block, self._opened = max_block, {}
        if state_dict and not self._running_trainer():
            self._loaded_state, self._train_loaders = state_dict, []

    def check_package(self, trainer: "Trainer") -> None:
        """Each of Lightning's two packages accepts only its own base class."""
        package = type(trainer.fit_loop).__module__.partition(".")[0]
        if _HOMES.get(package, self._callback_type.__module__) != self._callback_type.__module__:
            raise HeadraceError(
                f"This Trainer is from {package}, so use: from {_HOMES[package]} import StreamingDataModule"
            )

    def _headrace_to_store(self) -> tuple[dict[str, Any], Mapping[str, Any]] | None:
        if "_headrace_given" not in vars(self):  # It came from a checkpoint of release 0.1.
            return None
        names = [name for name in vars(self) if name not in self._headrace_ours and not name.startswith("_headrace")]
        return {"arguments": self._headrace_given}, {name: vars(self)[name] for name in names}

    def _headrace_restore(self, stored: Mapping[str, Any]) -> None:
        attributes = dict(vars(self))
        vars(self).clear()
        DataModuleBase.__init__(self, **stored["arguments"])
        vars(self).update(attributes)

    def _current_loader(self) -> StreamingDataLoader | None:
        """A callback may make a loader of its own, just to look at a batch. That is not the one that trains."""
        trained = [each for each in self._train_loaders if each.session.has_trained]
        return next(reversed(trained or self._train_loaders), None)

    def _training_loader(self) -> StreamingDataLoader:
        if (loader := self._current_loader()) is None:
            raise NoBatchYetError("The data module has made no training loader yet. Ask inside training_step.")
        return loader

    def _running_trainer(self) -> "Trainer | None":
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    def _check_trainer(self, trainer: "Trainer") -> None:
        if trainer.state.fn == "fit":
            check_trainer_options(trainer, is_sized=bool(self.global_batch_size or self._buckets))
        self._tries_sizes = any(hasattr(each, "scale_batch_size") for each in trainer.callbacks)
        if self._tries_sizes and self.batch_size is None:
            raise HeadraceError(
                "The batch size finder tries values of batch_size, which is one device's batch. Give the data module "
                "batch_size= for the search, and then choose accumulate_grad_batches to reach your global_batch_size."
            )

    def _hide_missing_validation(self) -> None:
        has_none = self._splits["val"] is None and self._val_split is None
        if has_none and type(self).val_dataloader is DataModuleBase.val_dataloader:
            # Lightning validates if this hook is overridden, so give it its own stub back.
            vars(self)["val_dataloader"] = partial(super().val_dataloader.__func__, self)  # type: ignore[misc]

    def _join_package_of(self, trainer: "Trainer") -> None:
        """Our two classes differ only in their base class, so one can turn into the other. A subclass can't."""
        home = _HOMES.get(type(trainer.fit_loop).__module__.partition(".")[0], self._callback_type.__module__)
        if (
            home != self._callback_type.__module__
            and type(self) is import_module(self._callback_type.__module__).StreamingDataModule
        ):
            self.__class__ = import_module(home).StreamingDataModule
            self._hide_missing_validation()
        self.check_package(trainer)

    def _check_splits(self) -> None:
        splits = self._splits
        for name, split in splits.items():
            if isinstance(split, Mapping) and (name != "train" or not is_named(split)):
                raise HeadraceError(f"{name} is a dict. Give a list, or for train, {{name: path or dataset}}.")
            if isinstance(split, list | tuple) and not split:
                raise HeadraceError(f"{name} is an empty list. Give a path, a dataset, or None.")
        if self._val_split is not None:
            if not isinstance(self._val_split, float) or not 0 < self._val_split < 1:
                raise HeadraceError(f"val_split must be a fraction between 0 and 1, but is {brief(self._val_split)}.")
            if splits["val"] is not None or splits["train"] is None:
                raise HeadraceError("val_split holds out a part of train, so give train, and not val as well.")
        if self._weights is not None:
            weight_plan(self._weights, names_in(splits["train"]), self._weight_options["interpolate"])

    def _datasets(self, name: str) -> list[Any]:
        if name in self._opened:
            return self._opened[name]
        if self._val_split is not None and name in ("train", "val"):
            parts = [self._split(self._open(each), self._val_split) for each in as_list(self._splits["train"])]
            self._opened |= {"train": [part[0] for part in parts], "val": [part[1] for part in parts]}
        elif self._splits[name] is not None:
            self._opened[name] = [self._open(each) for each in as_list(self._splits[name])]
        else:
            raise HeadraceError(f"The data module has no {name} data. Give it {name}=, a path or a dataset.")
        return self._opened[name]

    def _split(self, dataset: Any, held_out: float) -> list[Any]:
        if isinstance(dataset, CatalogDataset):
            return train_test_split(dataset, [1 - held_out, held_out], max_block=self._max_block)
        return split_map_style(dataset, held_out)

    def _number_classes(self, wanted: Sequence[Any]) -> None:
        """Classes that come from folders are numbered over all splits, so that each has one label in all of them."""
        if readers_with_folders(wanted):
            given = [name for name in ("train", "val", "test") if self._splits[name] is not None]
            number_together([each for name in given for each in self._datasets(name)], wanted)

    def _check_classes(self, name: str) -> None:
        """Training data that can't be reached, as on a machine that only evaluates, is no obstacle."""
        evaluated, trained = self._datasets(name), []
        if any(source.class_names() for each in evaluated for source in catalog_of(each).sources):
            with suppress(HeadraceError):
                trained = self._datasets("train")
        for dataset in evaluated if trained else ():
            check_same_classes([*trained, dataset])

    def _open(self, data: Any) -> Any:
        return StreamingDataset(data, **self._opening) if isinstance(data, str | os.PathLike) else data

    def _evaluation_loaders(self, name: str) -> StreamingDataLoader | list[StreamingDataLoader]:
        self._number_classes(self._datasets(name))
        if name != "predict":
            self._check_classes(name)
        options = self._evaluation_sizes(keeps_order=name == "predict") | {
            "shuffle": False,
            "drop_last": False,
            "pad_last": self._pad_last,
        }
        hooks = {"collate_fn": self._eval_collate_fn, "batch_transform": self._eval_batch_transforms}
        loaders = [self._loader(dataset, self._eval_transforms, **options, **hooks) for dataset in self._datasets(name)]
        for loader in loaders:
            loader.session.batching = replace(loader.session.batching, repeats_first_epoch=True)
        return loaders[0] if len(loaders) == 1 else loaders

    def _evaluation_sizes(self, *, keeps_order: bool) -> dict[str, Any]:
        """Evaluation has the training's buckets, unless those go by source, or by an array of the training samples."""
        trainer, buckets, size = self._running_trainer(), self._buckets, self.eval_batch_size or self.batch_size
        accumulate = trainer.accumulate_grad_batches if trainer else 1
        if buckets and keeps_order:  # Without buckets, only a batch of one is sure to have a single shape.
            return {"batch_size": self.eval_batch_size or 1}
        if buckets and (isinstance(buckets.by, str) or callable(buckets.by)):
            if size is None and buckets.has_sizes:
                return {"buckets": buckets, "accumulate_grad_batches": accumulate}
            buckets = None if buckets.budget else replace(buckets, sizes=None)
        elif buckets and buckets.has_sizes and size is None:
            raise HeadraceError("These buckets can't sort the data of an evaluation, so give eval_batch_size too.")
        else:
            buckets = None
        if size is None and (smallest := Batching.given(None, self.global_batch_size).global_batch_size):
            size = max(1, smallest // (Topology.detect(trainer).world_size * accumulate))
        return {"buckets": buckets, "batch_size": size}

    def _loader(self, dataset: Any, transforms: Sequence[Function], **options: Any) -> StreamingDataLoader:
        # Unlike is_available(), device_count() leaves ranks that are forked later free to use CUDA.
        on_cuda = self.trainer.strategy.root_device.type == "cuda" if self.trainer else torch.cuda.device_count() > 0
        return _TransformingLoader(
            dataset,
            transforms,
            seed=self._preferences.seed,
            seed_samples=self._seed_samples,
            num_workers=self._default_workers() if self.num_workers is None else self.num_workers,
            persistent_workers=True,
            pin_memory=on_cuda if self._pin_memory is None else self._pin_memory,
            **options,
        )

    def _default_workers(self) -> int:
        """This rank's share of the CPUs, less one for the training loop."""
        return min(_MOST_DEFAULT_WORKERS, usable_cpus(self.trainer.num_devices if self.trainer else 1) - 1)


def _checked_skips(skip_steps: Any) -> dict[int, int]:
    if not isinstance(skip_steps, Mapping | None):
        raise HeadraceError(f"skip_steps must be {{at_step: number of steps}}, but is {brief(skip_steps)}.")
    return {
        step_number("A step in skip_steps", at_step): whole_number("A count in skip_steps", steps)
        for at_step, steps in (skip_steps or {}).items()
    }
