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
from torch.utils.data import DataLoader

from benchmarks.compare.data import BLOCK, PARTS, Data, blob, decode_photo, open_jpeg, photo, row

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
            item_loader=self.tokens() if data.is_tokens else None,
            num_workers=WRITERS,
            **options,
        )

    def read(self, data: Data, location: str, workers: int, cache: str) -> Iterable[Any]:
        options = {"transform": data.transform} if data.transform else {}
        tokens = self.tokens(BLOCK) if data.is_tokens else None
        dataset = self.library.StreamingDataset(
            location, item_loader=tokens, shuffle=True, drop_last=False, cache_dir=cache, **options
        )
        return self.library.StreamingDataLoader(dataset, batch_size=data.batch_size, num_workers=workers)

    def tokens(self, *arguments: int) -> Any:
        return self.library.TokensLoader(*arguments)


class LitData(Headrace):
    def __init__(self) -> None:
        self.library = import_module("litdata")
        self.as_image = _litdata_jpeg

    def write(self, data: Data, folder: str, **options: Any) -> None:
        # Forked like the others, so that starting Python is not counted against it.
        options = {"start_method": "fork", "verbose": False}
        super().write(data, folder, **options, **{"compression_level": "chunk"} if data.zstd else {})

    def read(self, data: Data, location: str, workers: int, cache: str) -> Iterable[Any]:
        return super().read(data, location, workers, cache if "://" in location else None)


class Mosaic:
    def __init__(self) -> None:
        self.library = import_module("streaming")
        self.tools = import_module("streaming.base.util")

    def write(self, data: Data, folder: str) -> None:
        columns = {
            row: {"id": "int", "label": "int", "x": "ndarray:float32:32", "caption": "str"},
            blob: {"data": "bytes", "id": "int"},
            photo: {"data": "jpeg" if data.as_images else "bytes", "id": "int"},
        }.get(data.make, {"tokens": f"ndarray:int32:{BLOCK}"})

        def write_share(writer: int) -> None:
            options = {"size_limit": SHARD_BYTES, "compression": "zstd" if data.zstd else None}
            with self.library.MDSWriter(out=f"{folder}/{writer}", columns=columns, **options) as out:
                for sample in _share(data, writer):
                    out.write({"tokens": sample} if data.is_tokens else sample)

        _in_parallel(write_share)
        self.tools.merge_index(folder)

    def read(self, data: Data, location: str, workers: int, cache: str) -> Iterable[Any]:
        finish = (lambda sample: sample["tokens"]) if data.is_tokens else data.transform or (lambda sample: sample)

        class Finished(self.library.StreamingDataset):
            def __getitem__(self, index: int) -> Any:
                return finish(super().__getitem__(index))

        self.tools.clean_stale_shared_memory()
        where = {"remote": location, "local": cache} if "://" in location else {"local": location}
        dataset = Finished(**where, shuffle=True, batch_size=data.batch_size)
        return DataLoader(dataset, data.batch_size, num_workers=workers)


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

    def read(self, data: Data, location: str, workers: int, cache: str) -> Iterable[Any]:
        parts = [self.library.Dataset.from_file(str(file)) for file in sorted(Path(location).rglob("*.arrow"))]
        dataset = self.library.concatenate_datasets(parts)
        if data.is_tokens or data.make is row:
            dataset = dataset.with_format("numpy", **{"dtype": np.int32} if data.is_tokens else {})

        class Batches:
            """Asking for a batch at once is its fastest way."""

            def __getitem__(self, indices: list[int]) -> Any:
                batch = dataset[indices]
                if data.transform:
                    samples = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
                    return torch.utils.data.default_collate(list(map(data.transform, samples)))
                return batch["tokens"] if data.is_tokens else batch

        order = torch.utils.data.BatchSampler(torch.randperm(len(dataset)).tolist(), data.batch_size, drop_last=False)
        return DataLoader(Batches(), None, sampler=order, num_workers=workers)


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

    def read(self, data: Data, location: str, workers: int, cache: str) -> Iterable[Any]:
        def decode(members: dict[str, Any]) -> Any:
            if data.is_tokens:
                return np.frombuffer(members["bin"], np.int32)
            sample = pickle.loads(members["bin"])
            if data.as_images:
                sample["data"] = open_jpeg(sample["data"])
            return data.transform(sample) if data.transform else sample

        base = location.replace("s3:/", os.environ.get("AWS_ENDPOINT_URL", ""))
        with self.library.gopen(f"{base}/shards") as listing:
            shards = [f"{base}/{name}" for name in listing.read().decode().split()]
        dataset = self.library.WebDataset(shards, shardshuffle=100).shuffle(1000).map(decode)
        return DataLoader(dataset, data.batch_size, num_workers=workers)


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

    def read(self, data: Data, location: str, workers: int, cache: str) -> Iterable[Any]:
        samples = list(map(data.make, range(data.count)))
        if data.transform:
            return DataLoader(_Decoded(samples), data.batch_size, shuffle=True, num_workers=workers)
        order = np.array_split(np.random.default_rng(0).permutation(data.count), data.count // data.batch_size)
        if data.is_tokens:
            tokens = np.stack(samples)
            return (torch.from_numpy(tokens[indices]) for indices in order)
        kinds = {"caption": object, "data": object}
        columns = {key: np.array([each[key] for each in samples], kinds.get(key)) for key in samples[0]}
        return (
            {
                key: each[rows].tolist() if key in kinds else torch.from_numpy(each[rows])
                for key, each in columns.items()
            }
            for rows in order
        )


class _Decoded:
    def __init__(self, samples: list[Any]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return decode_photo(self._samples[index])


LIBRARIES = {
    "headrace": Headrace,
    "baseline": Headrace,
    "LitData": LitData,
    "Mosaic": Mosaic,
    "HF datasets": HuggingFace,
    "WebDataset": WebDataset,
    "limit": Limit,
}
