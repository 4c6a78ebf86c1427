"""LitData's arguments, turned into ours before a public function sees them.

Each is dropped if its intent is met anyway, translated if we spell it otherwise, and else refused with what to use.
An argument that neither library has is left alone, so a typo is Python's own TypeError.
"""

import functools
import inspect
import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from headrace.arguments import whole_number
from headrace.compat.litdata.names import NEW_WEIGHTS
from headrace.errors import HeadraceError

P = ParamSpec("P")
T = TypeVar("T")
Given = dict[str, Any]


@dataclass(frozen=True)
class PyTreeLoader:
    """LitData's name for reading whole samples, which needs no item_loader here."""

    batch_decode: Any = "auto"


@dataclass(frozen=True)
class ParquetLoader:
    """Parquet is recognised by itself, so only `columns` has an effect."""

    pre_load_chunk: bool = False
    low_memory: bool = True
    columns: Sequence[str] | None = None


@dataclass(frozen=True)
class _Dialect:
    positional: str
    """The order in which LitData takes them."""
    met: str = ""
    refused: Mapping[str, str] = field(default_factory=dict)
    """The advice for each. They pass while they are None, False, 0 or empty."""
    translate: Callable[[Given], None] = lambda given: None


def _refusal(what: str, advice: str) -> HeadraceError:
    return HeadraceError(f"headrace has no {what}. {advice}")


def _dataset(given: Given) -> None:
    if isinstance(given.get("max_cache_size"), float):
        raise _refusal("max_cache_size as a share of the disk", 'Give a size, such as "100GB".')
    if session := given.pop("session_options", None):
        given["storage_options"] = {**session, **(given.get("storage_options") or {})}
    if isinstance(loader := given.get("item_loader"), ParquetLoader | PyTreeLoader):
        del given["item_loader"]
        if columns := getattr(loader, "columns", None):
            given.setdefault("columns", columns)


def _combined(given: Given) -> None:
    over_all, weights = given.pop("iterate_over_all", None), given.get("weights")
    if "weight_mode" in given:
        given["weight_by"] = given.pop("weight_mode")
    if given.pop("max_repeats", None) is not None:
        raise _refusal("max_repeats", "Choose weights and epoch_size. The log gives each source's passes in an epoch.")
    policy = given.pop("exhaustion_policy", None)
    if policy == "stop":
        over_all = False
    elif policy not in (None, *(("redistribute",) if weights is None else ("repeat", "reshuffle_on_repeat"))):
        raise _refusal(
            "such exhaustion_policy",
            "With weights, every source starts again when it ends. Without, every sample comes once an epoch.",
        )
    if over_all and weights is not None:
        raise _refusal("iterate_over_all=True with weights", "Leave out weights to get every sample once an epoch.")
    if over_all is False and weights is not None and "epoch_size" not in given:
        # LitData's epoch then ends with the first source to run out. Bad weights are the mixture's to refuse.
        with suppress(ArithmeticError, KeyError, TypeError, ValueError):
            datasets = given["datasets"]
            if isinstance(datasets, Mapping):
                weights = [weights[name] for name in datasets] if isinstance(weights, Mapping) else weights
                datasets = datasets.values()
            if not isinstance(weights, Mapping) and given.get("weight_by", "samples") == "samples":
                pairs = zip(datasets, weights, strict=True)
                passes = min(len(each) / weight for each, weight in pairs if weight)
                given["epoch_size"] = max(1, round(passes * sum(weights)))


def _parallel(given: Given) -> None:
    length, resume, seed = given.pop("length", None), given.pop("resume", True), given.pop("seed", 42)
    if length == math.inf:
        raise _refusal("length=inf", "Give a large length, or loop over epochs: each goes on where the last ended.")
    if length is not None:
        if not resume:
            raise _refusal("resume=False", "For the same samples every epoch, use dataset.select(range(length)).")
        if "epoch_size" in given:
            raise HeadraceError("length is LitData's name for epoch_size. Give only one of them.")
        given["epoch_size"] = whole_number("length", length)
    parameters = _parameters_of(given.get("transform"))
    if len(parameters) == 2 and (parameters[1].name == "rngs" or parameters[1].default is inspect.Parameter.empty):
        given["transform"] = _WithGenerators(given["transform"], seed)


@dataclass(frozen=True)
class _WithGenerators:
    """Hands `transform(samples, rngs)` generators that follow the sample's seed, and so repeat on any topology."""

    transform: Callable[[Any, dict[str, Any]], Any]
    seed: int

    def __call__(self, samples: Any) -> Any:
        import numpy as np
        import torch

        python = random.Random(f"{self.seed} {random.getrandbits(64)}")
        numpy = np.random.default_rng(python.getrandbits(64))
        rngs = {"random": python, "numpy": numpy, "torch": torch.Generator().manual_seed(python.getrandbits(63))}
        return self.transform(samples, rngs)


def _split(given: Given) -> None:
    if "streaming_dataset" in given:
        given["dataset"] = given.pop("streaming_dataset")
    if not given.pop("shuffle", True):
        raise _refusal("shuffle=False for splits", "For consecutive samples, use dataset.select(range(start, stop)).")


def _job(given: Given) -> None:
    if "://" in str(given.pop("input_dir", None)):
        raise _refusal("remote input_dir", "Pass inputs=list_files(url): each file then reaches fn as a local path.")
    if given.pop("num_nodes", None) not in (None, 1):
        raise _refusal("num_nodes", _MANY_MACHINES)
    if "{%" in str(given.get("output_dir")):
        raise _refusal("time templates in output_dir", "Fill in the time yourself, with time.strftime().")
    if any(each.name == "is_last" for each in _parameters_of(given.get("fn"))):
        raise _refusal("is_last for fn", "Finish each input in its own call, or group the inputs with batch_size=.")


def _optimize(given: Given) -> None:
    _job(given)
    if given.pop("compression_level", None) not in (None, "batch", "chunk", "sample"):
        raise _refusal("compression_level", 'Write the level after the codec, as in compression="zstd:9".')
    if isinstance(given.get("item_loader"), PyTreeLoader):
        del given["item_loader"]
    if "output_dir" not in given:
        raise _refusal("default output_dir", 'Pass one. LitData\'s is output_dir="optimized_data".')
    if (size := given.pop("batch_size", None)) is not None:
        size, inputs = whole_number("batch_size", size), given.get("inputs")
        if not isinstance(inputs, list | tuple | range):
            raise _refusal("batch_size for inputs that are not a list", "Give inputs that are batches already.")
        given["inputs"] = [list(inputs[start : start + size]) for start in range(0, len(inputs), size)]


def _parameters_of(function: Any) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


_MANY_MACHINES = 'To use many machines, pass executor="ray" or executor="launcher".'
_ENCRYPTION = "Use the bucket's own encryption, or encrypt fields in fn and decrypt them in a transform."
_RANKS = "The ranks are detected. To state them, give the loader topology=Topology(rank, world_size)."
_PROFILING = "DataMonitor() and `headrace bench` give the time of each stage."
_JOB_MET = (
    "weights num_downloaders num_uploaders reorder_files start_method optimize_dns keep_data_ordered broadcast_paths"
)
_JOB_REFUSED = {"machine": _MANY_MACHINES, "reader": "Open each file in fn, or use `headrace optimize` for Parquet."}
_DIALECTS = {
    "StreamingDataset": _Dialect(
        "self input_dir cache_dir item_loader shuffle drop_last seed serializers max_cache_size subsample encryption "
        "storage_options session_options max_pre_download index_path force_override_state_dict transform",
        "max_pre_download index_path force_override_state_dict num_canonical_nodes batch_decode item_shuffle_window",
        {
            "serializers": "Store such a value as bytes, and rebuild it with transform=.",
            "encryption": _ENCRYPTION,
            "window_direct_io": "Read whole samples, and cut windows from them in a transform.",
            # MosaicML Streaming's class has the same name.
            "remote": "Give the location as the first argument, and local= as cache_dir=.",
            "local": "Give the location as the first argument, and a cache folder as cache_dir=.",
            "streams": "Use CombinedStreamingDataset(datasets, weights=...).",
            "batch_size": "Only the loader takes it.",
            "shuffle_seed": "Use seed=.",
        },
        _dataset,
    ),
    "StreamingDataLoader": _Dialect(
        "self dataset batch_size",
        "profile_skip_batches profile_dir backend ipc_backend iceoryx2_zero_copy shm_coalesce "
        "shm_coalesce_threshold_bytes",
        {"profile_batches": _PROFILING, "profile_cprofile": _PROFILING},
    ),
    "CombinedStreamingDataset": _Dialect(
        "self datasets seed weights iterate_over_all batching_method force_override_state_dict",
        "force_override_state_dict rng_mode num_lanes lane_policy tokens_per_byte tokens_per_sample tokenizer "
        "calibration_samples",
        {
            "weight_schedule": NEW_WEIGHTS,
            "world_size": _RANKS,
            "global_rank": _RANKS,
            "max_cache_size": "Give it to each StreamingDataset.",
        },
        _combined,
    ),
    "ParallelStreamingDataset": _Dialect(
        "self datasets length force_override_state_dict transform seed resume reset_rngs",
        "force_override_state_dict",
        {"reset_rngs": "For the same random numbers every epoch, seed a generator from the sample in the transform."},
        _parallel,
    ),
    "train_test_split": _Dialect("dataset splits seed shuffle", translate=_split),
    "optimize": _Dialect(
        "fn inputs output_dir queue input_dir weights chunk_size chunk_bytes align_chunking compression",
        f"{_JOB_MET} align_chunking compression_batch_size use_checkpoint verbose",
        {
            **_JOB_REFUSED,
            "queue": "Pass inputs=iter(queue.get, None), and put None in the queue last.",
            "encryption": _ENCRYPTION,
            "key_fn": "Store the key as a field, and build a dict from key to index with columns=[key].",
        },
        _optimize,
    ),
    "map": _Dialect(
        "fn inputs output_dir input_dir weights num_workers",
        _JOB_MET,
        {
            **_JOB_REFUSED,
            "fast_dev_run": "Try it on inputs[:10].",
            "error_when_not_empty": "Check the folder before the call: a stopped map goes on in it.",
        },
        _job,
    ),
    "merge_datasets": _Dialect("input_dirs output_dir max_workers storage_options", "max_workers"),
}


def with_litdata_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """The function keeps its own signature, for type checkers, LightningCLI and Lightning's copying of loaders."""
    name = function.__qualname__.partition(".")[0]
    dialect = _DIALECTS[name]
    positional = dialect.positional.split()

    @functools.wraps(function)
    def call(*values: Any, **given: Any) -> T:
        if len(values) > len(positional):
            raise TypeError(f"{name}() got too many arguments by position. Give them by name.")
        for key, value in zip(positional, values, strict=False):
            if key in given:
                raise TypeError(f"{name}() got multiple values for argument {key!r}")
            given[key] = value
        for key in dialect.met.split():
            given.pop(key, None)
        for key, advice in dialect.refused.items():
            if given.pop(key, None):
                raise _refusal(f"{name}({key}=...)", advice)
        dialect.translate(given)
        # Lightning wraps the __init__ of DataLoaders, and expects `self` by position.
        first = [given.pop("self")] if "self" in given else []
        return function(*first, **given)

    return call
