"""Serves one library's trials: a request on each line of input, an answer on each line of output.

The library is imported once. Each trial runs in a fresh fork, so none inherits another's open files or memory.
"""

import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
import psutil

from benchmarks.compare.data import DATASETS, Data, photograph, warm_up
from benchmarks.compare.loaders import FORK, LIBRARIES, Limit
from benchmarks.compare.rows import Job

MOST_SAMPLES_IN_RAM = 25_000


@dataclass
class Epoch:
    ids: list[np.ndarray]
    ends: tuple[Any, Any]
    """The first batch and the last."""
    first_at: float
    whole: bool

    def __len__(self) -> int:
        return sum(map(len, self.ids))

    def check(self, data: Data) -> None:
        seen = np.concatenate(self.ids)
        for batch in self.ends:
            data.check(batch)
        assert len(np.unique(seen)) == len(seen), "Samples came twice."
        assert not self.whole or len(seen) == data.count, f"{data.count - len(seen)} samples are missing."
        assert (np.diff(self.ids[0]) != 1).mean() > 0.5, "The samples are not shuffled."


def _epoch(data: Data, loader: Iterable[Any], workers: int, seconds: float) -> Epoch:
    """An epoch, or as much of it as comes within `seconds` of its first batch."""
    batches = iter(loader)
    first = last = next(batches)
    first_at, ids = time.perf_counter(), [data.ids_in(first)]
    for last in batches:
        ids.append(data.ids_in(last))
        # Workers finish their batches together, so stopping between two would drop work that is done.
        if time.perf_counter() - first_at > seconds and len(ids) % max(workers, 1) == 0:
            return Epoch(ids, (first, last), first_at, whole=False)
    return Epoch(ids, (first, last), first_at, whole=True)


def read(library: Any, data: Data, job: Job, location: str, cache: str, first: float, later: float) -> dict[str, Any]:
    """Up to `first` seconds of the first epoch, and then `later` seconds of those after it."""
    in_memory = isinstance(library, Limit)
    data = replace(data, count=min(data.count, MOST_SAMPLES_IN_RAM)) if in_memory else data
    began, spent = time.perf_counter(), _cpu_seconds()
    loader = library.read(data, job, location, cache)
    if job.trainer:
        return {"later": import_module("benchmarks.compare.training").steps_a_second(data, loader, later)}
    if in_memory:
        began, spent = time.perf_counter(), _cpu_seconds()
    epoch = _epoch(data, loader, job.workers, first)
    ended = time.perf_counter()
    answer = {
        "first": len(epoch) / (ended - began),
        "flowing": len(epoch) / (ended - epoch.first_at),
        "wait": epoch.first_at - began,
        "cpu": (_cpu_seconds() - spent) / len(epoch),
        "cut": not epoch.whole,
    }
    if later:
        # Checks wait until the end, or workers would go on while the clock stood.
        spent, began, count = _cpu_seconds(), time.perf_counter(), 0
        while (left := began + later - time.perf_counter()) > 0:
            last = None  # Its batches are given back first, as a loop's would be.
            last = _epoch(data, loader, job.workers, left)
            count += len(last)
        answer |= {"later": count / (time.perf_counter() - began), "cpu": (_cpu_seconds() - spent) / count}
        last.check(data)
    epoch.check(data)
    return answer


def write(library: Any, data: Data, location: str) -> dict[str, float]:
    began, spent = time.perf_counter(), _cpu_seconds()
    library.write(data, location)
    # Until it is on the disk: some writers sync their files, and others leave that to the kernel.
    os.sync()
    return {"first": data.count / (time.perf_counter() - began), "cpu": (_cpu_seconds() - spent) / data.count}


def _cpu_seconds() -> float:
    seconds = sum(os.times()[:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def _private_bytes(pid: int) -> int:
    """What the process tree has written to memory since it was forked. Cached files are the kernel's to reclaim."""
    total = 0
    for each in _family(pid):
        with suppress(OSError, KeyError), open(f"/proc/{each.pid}/smaps_rollup") as file:
            fields = dict(line.split()[:2] for line in file)
            total += 1024 * (int(fields["Pss_Anon:"]) + int(fields["Pss_Shmem:"]))
    return total


def _attempt(library: Any, data: Data, job: Job, request: dict[str, Any], answers: Any) -> None:
    os.setsid()
    try:
        answers.send(write(library, data, **request) if job.start == "write" else read(library, data, job, **request))
    except BaseException:
        answers.send({"error": traceback.format_exc()})
    threading.Event().wait()


def _prepare(data: Data, job: Job) -> None:
    """What a trial would otherwise import or make while its clock runs."""
    if job.trainer:
        import_module("benchmarks.compare.training")
    if data.make is photograph:
        import_module("torchvision.transforms.v2")
    if job.start == "write":
        warm_up()
    gc.freeze()  # Or a trial's first collection would copy this process, which no real job does.


def _trial(library: Any, job: dict[str, Any], size: float, timeout: float, **request: Any) -> dict[str, Any]:
    work = Job(**job)
    data = replace(DATASETS[work.data], count=round(DATASETS[work.data].count * size))
    _prepare(data, work)
    ours, theirs = FORK.Pipe()
    child = FORK.Process(target=_attempt, args=(library, data, work, request, theirs))
    child.start()
    peak, deadline = 0, time.monotonic() + timeout
    while not ours.poll(0.5) and child.is_alive() and time.monotonic() < deadline:
        peak = max(peak, _private_bytes(child.pid))
    failure = f"It was stopped after {timeout:.0f} s." if child.is_alive() else f"It died with code {child.exitcode}."
    answer = ours.recv() if ours.poll() else {"error": failure}
    peak = max(peak, _private_bytes(child.pid))
    for process in _family(child.pid):
        with suppress(psutil.Error):
            process.kill()
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.join()
    return answer | {"memory": peak}


def serve(name: str) -> None:
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    library = LIBRARIES[name]()
    for line in sys.stdin:
        print(json.dumps(_trial(library, **json.loads(line))), file=output, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
