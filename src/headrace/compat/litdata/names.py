"""LitData's classes, functions, methods and modules that headrace lacks, and what to use in their place."""

import dis
import os
import sys
from collections.abc import Iterator
from typing import Any

from headrace.errors import HeadraceError

NEW_WEIGHTS = "To change the mix, pass weights={step: [...]}, or resume from a checkpoint with other weights."
_ADVICE = {
    "WeightSchedule WeightScheduler LambdaWeightScheduler MultiStepWeightScheduler LinearWeightScheduler "
    "CosineAnnealingWeightScheduler CooldownWeightScheduler SequentialWeightScheduler "
    "LossAdaptiveWeightScheduler": NEW_WEIGHTS,
    "Pipeline": "Use StreamingDataset(transform=...), and StreamingDataLoader(num_workers=..., batch_transform=...).",
    "Image Jpeg JpegArray Pil": "Return a PIL image from fn, as from PIL.Image.open(path) or "
    "PIL.Image.fromarray(array). It is read back as a PIL image, not a tensor.",
    "Audio Video File Mesh Pdf Nifti Tiff Serializer": "Return bytes from fn, and decode them with transform=.",
    "Tensor Text": "Return the tensor or the str itself from fn.",
    "Graph": "Return a dict of tensors from fn, and build the graph with transform=.",
    "litdata_collate": "Leave out collate_fn, or use torch.utils.data.default_collate.",
    "StreamingRawDataset": "Give StreamingDataset a pattern, such as folder/**/*.jpg. Each file is then a sample.",
    "list_media_folder": "Use list_files(location, pattern), or `headrace optimize FOLDER OUTPUT` for images by class.",
    "iter_webdataset_tar": "StreamingDataset opens WebDataset shards as they are.",
    "index_parquet_dataset index_hf_dataset": "Delete the call: StreamingDataset needs no index for Parquet.",
    "optimize_hf": "Open hf://datasets/OWNER/NAME with StreamingDataset, or copy it with `headrace convert`.",
    "complete_dataset is_complete_dataset": "Call optimize() again: it finishes a job that was stopped.",
    "dataset_update build_keys_index": 'Samples never change. Use optimize() with mode="append" or "overwrite".',
    "Cache BinaryWriter": "Write with optimize(), and read with StreamingDataset.",
    "Dir": "Give the location as a string, and a cache folder as cache_dir=.",
    "TemporalArrayLoader": "Store arrays as they are, and cut windows from them in a transform.",
    "Machine": 'To use many machines, pass executor="ray" or executor="launcher".',
    "NumaAffinity get_gpu_affinity get_numa_affinity": "Call os.sched_setaffinity() in the loader's worker_init_fn.",
    "ChunkWaitTimeoutError": "Catch HeadraceError.",
    "breakpoint": "Pass num_workers=0, and use Python's own breakpoint().",
}
_METHOD_ADVICE = {
    "state_dict load_state_dict reset_state_dict elastic_state_dict load_elastic_state_dict "
    "merge_elastic_state_dicts": "The position is kept by StreamingDataLoader: call it there.",
    "set_shuffle set_drop_last": "Assign dataset.shuffle or dataset.drop_last, before making the loader.",
    "set_batch_size set_num_workers batch_size num_workers": "The setting belongs to StreamingDataLoader.",
    "set_weights clear_live_weights weight_schedule": NEW_WEIGHTS,
    "get_weights effective_sample_weights": "Use dataset.weights.",
    "storage_options session_options": "They may hold secrets, so keep them in a variable of your own.",
    "get_len": "Use len(loader) for one rank's batches, and len(dataset) for all the samples.",
    "subset": "Use select(indices), which keeps the stored order.",
    "get_by_key": "Store the key as a field, and build a dict from key to index with columns=[key].",
    "read_window": "Read the sample, and cut the window from it.",
}


def walk(folder: str | os.PathLike[str], max_workers: int | None = None) -> Iterator[tuple[str, list[str], list[str]]]:
    """LitData's `walk`, which is `os.walk` through links."""
    if not os.path.isdir(folder):
        raise HeadraceError("walk() was not given a local folder. Check the path, or use list_files(url) for a bucket.")
    return os.walk(folder, followlinks=True)


def missing_name(module: str, name: str) -> Exception:
    """The error for a module's `__getattr__` to raise."""
    if not (advice := _look_up(_ADVICE, name)):
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    # `from ... import` would replace an AttributeError's message, and `hasattr` accepts nothing else.
    caller = sys._getframe(2)
    is_import = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
    return (ImportError if is_import else AttributeError)(f"headrace has no {name}. {advice}")


def missing_attribute(dataset: Any, name: str) -> Any:
    """A dataset's `__getattr__`."""
    if advice := _look_up(_METHOD_ADVICE, name):
        raise AttributeError(f"headrace's datasets have no {name}. {advice}")
    # The fault may lie inside a subclass's property, so let the original error come again.
    return object.__getattribute__(dataset, name)


def _look_up(advice: dict[str, str], name: str) -> str | None:
    return next((text for names, text in advice.items() if name in names.split()), None)
