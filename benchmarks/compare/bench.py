"""Makes the data that a job needs, puts it in the state that the job starts from, and asks for a trial."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.compare.bucket import NAME, Bucket, minio_bucket
from benchmarks.compare.data import DATASETS
from benchmarks.compare.rows import Job

_WRITERS = {"baseline": "headrace", "Zephon": "LitData"}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
SECONDS_TO_WRITE, SECONDS_TO_SPARE = 180, 15


def time_limits(job: Job, heat: bool, size: float) -> tuple[float, float]:
    """The most seconds for the first epoch, from its first batch, and the seconds for later epochs."""
    decodes = DATASETS[job.data].transform is not None
    if job.start != "warm":
        return 2 if heat else 60 * max(size, 1), 0
    if heat:
        return (1.5, 0) if decodes else (0.3, 0.5)
    return 8 * max(size, 1), 2 if decodes or job.trainer else 1


class Bench:
    def __init__(self, stack: ExitStack, folder: Path, options: Any) -> None:
        self._stack, self._options = stack, options
        self._folder = folder.absolute() / f"size-{options.size:g}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="scratch-", dir=self._folder)))
        self._servers: dict[str, subprocess.Popen[str]] = {}
        self._bucket: Bucket | None = None

    def can_run(self, job: Job) -> bool:
        needed = {"Mosaic": self._options.mosaic_python, "baseline": self._options.baseline}.get(job.library, True)
        return bool(job.library in self._options.libraries and needed and (job.start != "s3" or self._options.minio))

    def start_minio(self) -> None:
        """Before any trial, since their servers inherit its address."""
        self._stack.enter_context(self._lock("minio"))
        self._bucket = self._stack.enter_context(minio_bucket(self._options.minio, self._folder / "minio"))

    def make(self, job: Job) -> None:
        """Write the job's data, unless an earlier run has."""
        if job.start == "write" or job.library == "limit" or job.data == "tensors":
            return
        folder = self._place(job)
        done = folder.with_suffix(".uploaded" if job.start == "s3" else ".written")
        with self._lock("making"):
            if done.exists():
                return
            print(f"Making {done.relative_to(self._folder)}", flush=True)
            if is_new := not folder.with_suffix(".written").exists():
                writer = replace(job, library=_WRITERS.get(job.library, job.library), start="write")
                if "error" in (answer := self._write(writer, folder)):
                    sys.exit(f"{writer.library} could not write {job.data}:\n{answer['error']}")
            if job.start == "s3":
                self._bucket.upload(folder, f"{folder.parent.name}/{folder.name}")
                if is_new:
                    shutil.rmtree(folder)
            done.touch()

    def trial(self, job: Job, heat: bool = False) -> dict[str, Any]:
        if job.start == "write":
            return self._write(job, self._scratch / job.library.replace(" ", "") / job.data)
        folder = self._place(job)
        location = f"s3://{NAME}/{folder.parent.name}/{folder.name}" if job.start == "s3" else str(folder)
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as scratch:
            if job.start == "fresh":  # Peers unpack their files in place.
                location = str(shutil.copytree(folder, Path(scratch, "copy")))
            os.sync()
            for file in filter(Path.is_file, folder.rglob("*")) if job.start in ("warm", "cold") else ():
                _load(file) if job.start == "warm" else _evict(file)
            first, later = time_limits(job, heat, self._options.size)
            timeout = first + later + SECONDS_TO_SPARE
            return self._ask(job, timeout, location=location, cache=f"{scratch}/cache", first=first, later=later)

    def forget_writing(self) -> None:
        for folder in self._scratch.glob("*/*"):
            if folder.name in DATASETS:
                shutil.rmtree(folder)

    def _lock(self, name: str) -> Any:
        file = open(self._folder / f"{name}.lock", "w")  # noqa: SIM115  The caller's `with` closes it.
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def _place(self, job: Job) -> Path:
        return self._folder / _WRITERS.get(job.library, job.library).replace(" ", "") / job.data

    def _write(self, job: Job, folder: Path) -> dict[str, Any]:
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()
        return self._ask(job, SECONDS_TO_WRITE * max(self._options.size, 1), location=str(folder))

    def _ask(self, job: Job, timeout: float, **request: Any) -> dict[str, Any]:
        if job.library not in self._servers:
            self._servers[job.library] = self._stack.enter_context(self._start(job.library))
        server = self._servers[job.library]
        request |= {"job": asdict(job), "size": self._options.size, "timeout": timeout}
        if server.poll() is None:
            print(json.dumps(request), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline() or '{"error": "It could not be started. Try --verbose."}')

    def _start(self, library: str) -> subprocess.Popen[str]:
        python = self._options.mosaic_python if library == "Mosaic" else sys.executable
        variables = _OFFLINE | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
        variables |= {"HF_HOME": str(self._scratch / "hf"), "ZEPHON_CATALOG_DIR": str(self._scratch / "zephon")}
        if library == "baseline":
            variables["PYTHONPATH"] = str(self._options.baseline / "src")
        return subprocess.Popen(
            [python, "-m", "benchmarks.compare.trial", library],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self._options.verbose else subprocess.DEVNULL,
            text=True,
        )


def _load(file: Path) -> None:
    """Into the page cache, before each trial, since some machines drop pages that have been idle for a minute."""
    buffer = bytearray(1 << 20)
    with open(file, "rb", buffering=0) as opened:
        while opened.readinto(buffer):
            pass


def _evict(file: Path) -> None:
    with open(file, "rb", buffering=0) as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
