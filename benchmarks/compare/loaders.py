"""How each library writes and reads the datasets, in the way that its documentation recommends.

Each class imports its library only when it is made, since they don't all fit one environment.
"""

import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from benchmarks.compare import recipe
from benchmarks.compare.data import BLOCK, PARTS, Data, blob, open_jpeg, photo, photograph, row, tensor, unchanged
from benchmarks.compare.rows import Job

WRITERS = 2
SHARD_BYTES = 64_000_000
FORK = multiprocessing.get_context("fork")


def _in_parallel(write: Any) -> None:
    processes = [FORK.Process(target=write, args=[number]) for number in range(WRITERS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0


def _share(data: Data, writer: int) -> Iterator[Any]:
    for part in range(PARTS * writer // WRITERS, PARTS * (writer + 1) // WRITERS):
        yield from data.part(part)


def _for_optimize(data: Data, as_image: Callable[[bytes], Any], part: int) -> Iterator[Any]:
    for sample in data.part(part):
        yield {**sample, "data": as_image(sample["data"])} if data.as_images else sample


def _litdata_jpeg(content: bytes) -> Any:
    """It would encode a PIL image again."""
    return import_module("litdata").Jpeg(bytes=content)


def _transform(data: Data, job: Job) -> Callable[[Any], Any] | None:
    return unchanged if job.code in ("transform", "unseeded") else data.transform


def _collate(samples: list[Any]) -> Any:
    """For bare arrays, this is faster than torch's own."""
    return torch.from_numpy(np.stack(samples)) if isinstance(samples[0], np.ndarray) else default_collate(samples)


def _workers(job: Job) -> dict[str, Any]:
    return {"num_workers": job.workers, "persistent_workers": job.workers > 0}


class Headrace:
    def __init__(self) -> None:
        self.library = import_module("headrace")
        # No library's imports are timed, and headrace leaves these until they are first used.
        self.library.StreamingDataset, self.library.StreamingDataLoader, self.library.optimize  # noqa: B018
        import_module("boto3")
        self.as_image = open_jpeg

    def write(self, data: Data, folder: str, **options: Any) -> None:
        self.library.optimize(
            partial(_for_optimize, data, self.as_image),
            list(range(PARTS)),
            folder,
            chunk_bytes="64MB",
            compression="zstd" if data.zstd else None,
            item_loader=self.library.TokensLoader() if data.is_tokens else None,
            num_workers=WRITERS,
            **options,
        )

    def read(self, data: Data, job: Job, location: str, cache: str) -> Iterable[Any]:
        transform, options = _transform(data, job), _workers(job)
        if job.code == "recipe":
            transform, options["batch_transform"] = recipe.from_the_manual()
        options |= {"unseeded": {"seed_samples": False}, "batch": {"batch_transform": unchanged}}.get(job.code, {})
        if data.make is tensor:
            return self.library.StreamingDataLoader(_Tensors(data), data.batch_size, shuffle=True, **options)
        tokens = self.library.TokensLoader(BLOCK, boundaries=job.code == "boundaries") if data.is_tokens else None
        dataset = self.library.StreamingDataset(
            location, item_loader=tokens, shuffle=True, drop_last=False, cache_dir=cache, transform=transform
        )
        return self.library.StreamingDataLoader(dataset, data.batch_size, **options)


class LitData(Headrace):
    def __init__(self) -> None:
        self.library = import_module("litdata")
        self.as_image = _litdata_jpeg

    def write(self, data: Data, folder: str, **options: Any) -> None:
        # Forked like the others, so that starting Python is not counted against it.
        options = {"start_method": "fork", "verbose": False}
        super().write(data, folder, **options, **{"compression_level": "chunk"} if data.zstd else {})

    def read(self, data: Data, job: Job, location: str, cache: str) -> Iterable[Any]:
        dataset = self.library.StreamingDataset(
            location,
            cache if "://" in location else None,
            self.library.TokensLoader(BLOCK) if data.is_tokens else None,
            shuffle=True,
            drop_last=False,
            transform=_transform(data, job),
        )
        modes = {"threads": {"backend": "thread"}, "iceoryx2": {"ipc_backend": "iceoryx2"}}
        options = _workers(job) | modes.get(job.mode, {})
        return self.library.StreamingDataLoader(dataset, batch_size=data.batch_size, **options)


class Mosaic:
    def __init__(self) -> None:
        self.library = import_module("streaming")
        self.tools = import_module("streaming.base.util")

    def write(self, data: Data, folder: str) -> None:
        columns = {
            row: {"id": "int", "label": "int", "x": "ndarray:float32:32", "caption": "str"},
            blob: {"data": "bytes", "id": "int"},
            photo: {"data": "jpeg" if data.as_images else "bytes", "id": "int"},
            photograph: {"data": "jpeg", "id": "int"},
        }.get(data.make, {"tokens": f"ndarray:int32:{BLOCK}"})

        def write_share(writer: int) -> None:
            options = {"size_limit": SHARD_BYTES, "compression": "zstd" if data.zstd else None}
            with self.library.MDSWriter(out=f"{folder}/{writer}", columns=columns, **options) as out:
                for sample in _share(data, writer):
                    out.write({"tokens": sample} if data.is_tokens else sample)

        _in_parallel(write_share)
        self.tools.merge_index(folder)

    def read(self, data: Data, job: Job, location: str, cache: str) -> Iterable[Any]:
        transform = _transform(data, job)

        class Finished(self.library.StreamingDataset):
            def __getitem__(self, index: int) -> Any:
                sample = super().__getitem__(index)
                sample = sample["tokens"] if data.is_tokens else sample
                return transform(sample) if transform else sample

        self.tools.clean_stale_shared_memory()
        where = {"remote": location, "local": cache} if "://" in location else {"local": location}
        dataset = Finished(**where, shuffle=True, batch_size=data.batch_size)
        return DataLoader(dataset, data.batch_size, collate_fn=_collate, **_workers(job))


class Zephon:
    """It has no writer, and reads what LitData wrote."""

    def __init__(self) -> None:
        self.library, self.io, self.work = map(import_module, ["zephon", "zephon.io", "zephon.work"])
        import_module("litdata")

    def read(self, data: Data, job: Job, location: str, cache: str) -> Iterable[Any]:
        source = self.work.StaticMixtureWorkSource(
            [self.io.Dataset.from_path("data", location)],
            {"data": 1.0},
            shuffle_within_shard=True,
            exhausted_policy="redistribute",
        )
        width, transform = max(job.workers, 1), _transform(data, job)
        options = {"runner": {"": "inline", "threads": "threads", "processes": "process"}[job.mode], "mp_context": FORK}
        options |= {"max_workers": width} if job.workers else {"prefetch_batches": 0, "default_stage_prefetch": 0}
        if remote := "://" in location:
            options["io_options"] = {"cache": {"enabled": True, "root": cache}}

        def epoch() -> Iterator[Any]:
            pipeline = self.library.Pipeline(source).fetch(width)
            pipeline = pipeline.prefetch() if remote else pipeline
            pipeline = pipeline.map_transform(transform, parallelism=width) if transform else pipeline
            for batch in pipeline.batch(data.batch_size, drop_last=False).options(**options):
                yield _collate([record.payload for record in batch.records])

        return _Epochs(epoch)


class HuggingFace:
    def __init__(self) -> None:
        self.library = import_module("datasets")
        self.library.disable_progress_bars()

    def write(self, data: Data, folder: str) -> None:
        hf = self.library
        features = {"tokens": hf.Sequence(hf.Value("int32"), BLOCK)} if data.is_tokens else {"id": hf.Value("int64")}
        if data.make is row:
            features |= {
                "label": hf.Value("int64"),
                "x": hf.Sequence(hf.Value("float32"), 32),
                "caption": hf.Value("string"),
            }
        elif not data.is_tokens:
            features["data"] = hf.Image() if data.as_images else hf.Value("binary")

        def samples(parts: list[int]) -> Iterator[Any]:
            for part in parts:
                yield from ({"tokens": sample} if data.is_tokens else sample for sample in data.part(part))

        # Its Arrow files are read where they were written, which saves the copy that save_to_disk makes.
        hf.Dataset.from_generator(
            samples, hf.Features(features), folder, gen_kwargs={"parts": list(range(PARTS))}, num_proc=WRITERS
        )

    def read(self, data: Data, job: Job, location: str, cache: str) -> Iterable[Any]:
        parts = [self.library.Dataset.from_file(str(file)) for file in sorted(Path(location).rglob("*.arrow"))]
        dataset = self.library.concatenate_datasets(parts)
        if data.is_tokens or data.make is row:
            dataset = dataset.with_format("numpy", **{"dtype": np.int32} if data.is_tokens else {})

        transform = _transform(data, job)

        class Batches:
            """Asking for a batch at once is its fastest way."""

            def __getitem__(self, indices: list[int]) -> Any:
                batch = dataset[indices]["tokens"] if data.is_tokens else dataset[indices]
                if not transform:
                    return batch
                if not data.is_tokens:
                    batch = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
                return _collate(list(map(transform, batch)))

        order = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(dataset), data.batch_size, drop_last=False)
        return DataLoader(Batches(), None, sampler=order, **_workers(job))


class WebDataset:
    def __init__(self) -> None:
        self.library = import_module("webdataset")

    def write(self, data: Data, folder: str) -> None:
        def write_share(writer: int) -> None:
            with self.library.ShardWriter(f"{folder}/{writer}-%03d.tar", maxsize=SHARD_BYTES, verbose=0) as out:
                for number, sample in enumerate(_share(data, writer)):
                    # One member a sample: it pays for each.
                    out.write(
                        {"__key__": str(number), "bin": sample.tobytes() if data.is_tokens else pickle.dumps(sample)}
                    )

        os.makedirs(folder)
        _in_parallel(write_share)
        Path(folder, "shards").write_text("\n".join(sorted(file.name for file in Path(folder).glob("*.tar"))))

    def read(self, data: Data, job: Job, location: str, cache: str) -> Iterable[Any]:
        transform = _transform(data, job)

        def decode(members: dict[str, Any]) -> Any:
            sample = np.frombuffer(members["bin"], np.int32) if data.is_tokens else pickle.loads(members["bin"])
            if data.as_images:
                sample["data"] = open_jpeg(sample["data"])
            return transform(sample) if transform else sample

        base = location.replace("s3:/", os.environ.get("AWS_ENDPOINT_URL", ""))
        with self.library.gopen(f"{base}/shards") as listing:
            shards = [f"{base}/{name}" for name in listing.read().decode().split()]
        dataset = self.library.WebDataset(shards, shardshuffle=100).shuffle(1000).map(decode)
        return DataLoader(dataset, data.batch_size, collate_fn=_collate, **_workers(job))


class Torch:
    def read(self, data: Data, job: Job, location: str, cache: str) -> Iterable[Any]:
        return DataLoader(_Tensors(data), data.batch_size, shuffle=True, **_workers(job))


class Limit:
    """The same batches from memory, with no format, no checksum and no file."""

    def write(self, data: Data, folder: str) -> None:
        """As many bytes as headrace has just stored, from one buffer."""
        stored = sum(file.stat().st_size for file in Path(folder).parents[1].glob(f"headrace/{data.name}/*"))
        piece = os.urandom(1 << 16) * 16

        def write_share(writer: int) -> None:
            for number, start in enumerate(range(0, stored // WRITERS, SHARD_BYTES)):
                with open(f"{folder}/{writer}-{number}", "wb", buffering=0) as file:
                    while file.tell() < min(SHARD_BYTES, stored // WRITERS - start):
                        file.write(piece)
                    os.fsync(file.fileno())

        os.makedirs(folder)
        _in_parallel(write_share)

    def read(self, data: Data, job: Job, location: str, cache: str) -> Iterable[Any]:
        samples = list(map(data.make, range(data.count)))
        if data.transform:
            return DataLoader(_Decoded(data, samples), data.batch_size, shuffle=True, **_workers(job))
        order = np.array_split(np.random.default_rng(0).permutation(data.count), data.count // data.batch_size)
        if data.is_tokens:
            tokens = np.stack(samples)
            if job.trainer:
                return DataLoader([torch.from_numpy(tokens[indices]) for indices in order], batch_size=None)
            return _Epochs(lambda: (torch.from_numpy(tokens[indices]) for indices in order))
        kinds = {"caption": object, "data": object}
        columns = {key: np.array([each[key] for each in samples], kinds.get(key)) for key in samples[0]}

        def batch(rows: np.ndarray) -> dict[str, Any]:
            taken = {key: each[rows] for key, each in columns.items()}
            return {key: each.tolist() if key in kinds else torch.from_numpy(each) for key, each in taken.items()}

        return _Epochs(lambda: map(batch, order))


class _Epochs:
    def __init__(self, epoch: Callable[[], Iterator[Any]]) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        return self._epoch()


class _Decoded:
    def __init__(self, data: Data, samples: list[Any]) -> None:
        self._transform, self._samples = data.transform, samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._transform(self._samples[index])


class _Tensors:
    """Samples that are made already, so that only collating them and handing them over is timed."""

    def __init__(self, data: Data) -> None:
        self._count, self._pool = data.count, [torch.from_numpy(tensor(number)["data"]) for number in range(128)]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        return {"data": self._pool[index % 128], "id": index}


LIBRARIES = {
    "headrace": Headrace,
    "baseline": Headrace,
    "LitData": LitData,
    "Mosaic": Mosaic,
    "HF datasets": HuggingFace,
    "WebDataset": WebDataset,
    "Zephon": Zephon,
    "torch": Torch,
    "limit": Limit,
}
