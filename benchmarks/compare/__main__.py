"""python -m benchmarks.compare [--minio PROGRAM] [--mosaic-python PYTHON] [--chart FILE] [--only WORD ...]"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.compare import report
from benchmarks.compare.bucket import Bucket, minio_bucket
from benchmarks.compare.data import DATASETS

PEERS = ("LitData", "Mosaic", "HF datasets", "WebDataset")
OURS = ("headrace", "baseline")
EVERYONE = (*OURS, *PEERS)
WITH_LIMIT = (*EVERYONE, "limit")
ON_S3 = (*OURS, "LitData", "Mosaic", "WebDataset")
SECONDS_FOR_A_WARM_TRIAL = 1.5


@dataclass(frozen=True)
class Work:
    title: str
    data: str
    workers: int
    libraries: tuple[str, ...]
    target: float | None = None
    start: str = "warm"
    """"warm": in the page cache. "fresh": as it was written. "cold": not in the page cache. "s3": in MinIO alone."""
    against_limit: bool = False


WORKS = (
    Work("Token blocks, 0 workers", "tokens", 0, WITH_LIMIT, 3),
    Work("Token blocks, 2 workers", "tokens", 2, EVERYONE, 3),
    Work("Token blocks in zstd, first epoch", "tokens-zstd", 0, (*OURS, "LitData", "Mosaic"), 2, "fresh"),
    Work("Small dicts, 0 workers", "dicts", 0, WITH_LIMIT, 5),
    Work("Small dicts, 2 workers", "dicts", 2, EVERYONE, 4),
    Work("Large bytes, 0 workers", "bytes", 0, EVERYONE),
    Work("Large bytes, 2 workers", "bytes", 2, EVERYONE, 2),
    Work("JPEGs decoded by the transform", "jpegs", 2, WITH_LIMIT, 0.95, against_limit=True),
    Work("JPEGs stored as images", "images", 2, EVERYONE, 1.15),
    Work("Token blocks, cold page cache", "tokens", 0, (*OURS, "LitData"), None, "cold"),
    Work("Token blocks from MinIO", "tokens", 2, ON_S3, 2, "s3"),
    Work("Large bytes from MinIO", "bytes", 2, ON_S3, 2, "s3"),
    Work("8 video frames from MinIO", "video", 2, (*OURS, "LitData", "WebDataset"), None, "s3"),
)
WRITING_TARGET, FIRST_BATCH_TARGET = 1.5, 4


class Bench:
    def __init__(self, stack: ExitStack, arguments: argparse.Namespace) -> None:
        self._stack, self._arguments = stack, arguments
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-benchmark-")))
        self._bucket: Bucket | None = None
        if arguments.minio:
            self._bucket = stack.enter_context(minio_bucket(arguments.minio, self._folder / "minio"))
        self._servers: dict[str, subprocess.Popen[str]] = {}
        self._uploaded: dict[Path, str] = {}
        self.results: list[report.Result] = []

    def can_run(self, library: str) -> bool:
        needed = {"Mosaic": self._arguments.mosaic_python, "baseline": self._arguments.baseline}.get(library, True)
        return library in self._arguments.libraries and bool(needed)

    def time_writing(self, data: str, libraries: list[str]) -> None:
        trials: dict[str, list[Any]] = {library: [] for library in libraries}
        for _ in range(self._arguments.write_repeats):
            for library in trials:
                shutil.rmtree(self._place(library, data), ignore_errors=True)
                os.sync()
                trials[library].append(
                    self._ask(library, action="write", data=data, location=str(self._place(library, data)))
                )
        self._record(report.Result(f"Writing {data}", "overall", WRITING_TARGET, trials))

    def time_reading(self, work: Work) -> None:
        if work.start == "s3" and self._bucket is None:
            return
        # In turns, so that a slow minute of the machine falls on all alike.
        trials: dict[str, list[Any]] = {library: [] for library in filter(self.can_run, work.libraries)}
        repeats = self._arguments.s3_repeats if work.start == "s3" else self._arguments.repeats
        for _ in range(repeats):
            for library in trials:
                trials[library].append(self._read(library, work))
        if work.start == "s3" and self._bucket and not DATASETS[work.data].transform:
            prefix, count = f"headrace/{work.data}", DATASETS[work.data].count
            gets = [{"overall": count / self._bucket.seconds_to_get(prefix)} for _ in range(repeats)]
            self._record(report.Result(f"{work.title}, first batch", "first", FIRST_BATCH_TARGET, trials))
            trials = trials | {"limit": gets}
        measure = "steady" if work.start == "warm" else "overall"
        self._record(report.Result(work.title, measure, work.target, trials, work.against_limit))

    def discard(self, data: str) -> None:
        for folder in self._folder.glob(f"*/{data}"):
            shutil.rmtree(folder)

    def _record(self, result: report.Result) -> None:
        self.results.append(result)
        print(report.details(result), flush=True)

    def _place(self, library: str, data: str) -> Path:
        return self._folder / library.replace(" ", "") / data

    def _read(self, library: str, work: Work) -> Any:
        folder = self._place(library, work.data)
        location = str(folder)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            if work.start == "fresh":  # Peers unpack their files in place.
                location = str(shutil.copytree(folder, Path(scratch, "copy")))
            elif work.start == "s3" and self._bucket:
                if folder not in self._uploaded:
                    self._uploaded[folder] = self._bucket.upload(folder, f"{folder.parent.name}/{work.data}")
                location = self._uploaded[folder]
            os.sync()
            for file in filter(Path.is_file, folder.rglob("*")) if work.start in ("warm", "cold") else ():
                with open(file, "rb", buffering=0) as opened:
                    if work.start == "cold":
                        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    # Some machines drop pages that have been idle for a minute.
                    while work.start == "warm" and opened.read(1 << 20):
                        pass
            seconds = SECONDS_FOR_A_WARM_TRIAL if work.start == "warm" else None
            options = {"workers": work.workers, "cache": f"{scratch}/cache", "seconds": seconds}
            return self._ask(library, action="read", data=work.data, location=location, **options)

    def _ask(self, library: str, **request: Any) -> Any:
        if library not in self._servers:
            python = self._arguments.mosaic_python if library == "Mosaic" else sys.executable
            quiet = {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
            source = {"PYTHONPATH": str(self._arguments.baseline / "src")} if library == "baseline" else {}
            server = subprocess.Popen(
                [python, "-m", "benchmarks.compare.trial", library],
                env=os.environ | quiet | source | {"OMP_NUM_THREADS": "1", "HF_HOME": str(self._folder / "hf")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if self._arguments.verbose else subprocess.DEVNULL,
                text=True,
            )
            self._servers[library] = self._stack.enter_context(server)
        server = self._servers[library]
        print(json.dumps(request), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline() or '{"error": "It could not be started. Try --verbose."}')


def main() -> int:
    parser = argparse.ArgumentParser(description="Time headrace beside other loaders.")
    parser.add_argument("--minio", help="the minio program; without it, nothing is read from S3")
    parser.add_argument("--mosaic-python", help="a Python that has mosaicml-streaming; without it, Mosaic is left out")
    parser.add_argument("--baseline", type=Path, help="another checkout of headrace, to be timed beside this one")
    parser.add_argument("--only", nargs="+", default=list(DATASETS), choices=DATASETS, help="these datasets")
    parser.add_argument("--libraries", nargs="+", default=WITH_LIMIT, choices=WITH_LIMIT)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--s3-repeats", type=int, default=3)
    parser.add_argument("--write-repeats", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the README's chart into this SVG file")
    parser.add_argument("--verbose", action="store_true", help="show what the libraries print")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        bench = Bench(stack, arguments)
        for data in arguments.only:
            works = [work for work in WORKS if work.data == data]
            bench.time_writing(data, list(filter(bench.can_run, dict.fromkeys([*works[0].libraries, "limit"]))))
            for work in works:
                bench.time_reading(work)
            bench.discard(data)
    print(report.summary(bench.results, PEERS))
    if arguments.chart:
        report.draw(bench.results, PEERS, arguments.chart)
    return int(any("error" in trial for result in bench.results for trial in result.trials.get("headrace", [])))


if __name__ == "__main__":
    sys.exit(main())
