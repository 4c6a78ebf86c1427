"""What a cold epoch from MinIO costs the training process, and how fast it goes.

    python -m benchmarks.prefetch --minio PROGRAM [--against OTHER/src]

With a step that is slow enough for the downloads to keep up, it measures the CPU time of the training process's other
threads, which should stay under 1 ms a step. Without a step, it measures the time to the first batch and of the epoch.
`--against` takes turns with another checkout of headrace. Each trial is a fresh fork, and imports are not timed.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import boto3  # noqa: F401  No trial's time includes importing it.

from benchmarks.compare.data import BLOCK, DATASETS, PARTS, Data
from headrace import StreamingDataLoader, StreamingDataset, TokensLoader, optimize

FORK = multiprocessing.get_context("fork")
STEP_SECONDS = 0.1
TARGET_MS = 1
WORKS = (("bytes", 2, STEP_SECONDS), ("bytes", 2, 0), ("tokens", 2, 0), ("video", 2, 0), ("bytes", 0, 0))
"""The data, the workers and the seconds in a step."""


def epoch(data: str, location: str, workers: int, step: float, cache: str) -> dict[str, float]:
    kind, began = DATASETS[data], time.perf_counter()
    tokens = TokensLoader(BLOCK) if kind.is_tokens else None
    options = {"item_loader": tokens, "transform": kind.transform, "cache_dir": cache}
    dataset = StreamingDataset(location, shuffle=True, drop_last=False, **options)
    batches = iter(StreamingDataLoader(dataset, kind.batch_size, num_workers=workers))
    ids = [*kind.ids_in(next(batches))]
    first, others, steps = time.perf_counter() - began, time.process_time() - time.thread_time(), 0
    for batch in batches:
        ids.extend(kind.ids_in(batch))
        steps += 1
        if step:
            time.sleep(step)
    seconds, others = time.perf_counter() - began, time.process_time() - time.thread_time() - others
    assert len(set(ids)) == len(ids) == len(dataset)
    return {"first batch, s": first, "epoch, s": seconds, "other threads, ms a step": 1000 * others / steps}


def serve() -> None:
    """A request on each line of input, an answer on each line of output."""
    gc.freeze()
    for line in sys.stdin:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            trial = FORK.Process(target=_answer, args=[json.loads(line), cache])
            trial.start()
            trial.join()
        if trial.exitcode:
            sys.exit("A trial failed.")
        os.sync()
        print("ready", flush=True)


def _answer(request: list[Any], cache: str) -> None:
    print(json.dumps(epoch(*request, cache)), flush=True)


def start_server(source: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", "from benchmarks.prefetch import serve; serve()"]
    variables = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(server: subprocess.Popen[str], *request: Any) -> dict[str, float]:
    print(json.dumps(request), file=server.stdin, flush=True)
    answer, _ = server.stdout.readline(), server.stdout.readline()
    return json.loads(answer)


def write(data: Data, folder: Path) -> None:
    loader = TokensLoader() if data.is_tokens else None
    optimize(data.part, list(range(PARTS)), folder, chunk_bytes="64MB", item_loader=loader, num_workers=2)


def show(trials: dict[str, list[dict[str, float]]], measure: str) -> float:
    """Print each checkout's median and range, and return this one's median."""
    values = {name: [trial[measure] for trial in each] for name, each in trials.items()}
    medians = {name: statistics.median(each) for name, each in values.items()}
    parts = [f"{name} {medians[name]:.2f} ({min(each):.2f} to {max(each):.2f})" for name, each in values.items()]
    ratio = f", ratio {medians['this'] / medians['other']:.2f}" if "other" in medians else ""
    print(f"  {measure}: {', '.join(parts)}{ratio}", flush=True)
    return medians["this"]


def main() -> int:
    from benchmarks.compare.bucket import minio_bucket  # It needs this checkout, which a server may not have.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", required=True, help="the minio program")
    parser.add_argument("--against", type=Path, help="the src folder of another checkout")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--share", type=float, default=1, help="use this share of each dataset, for a quick look")
    arguments = parser.parse_args()
    sources = {"this": Path(__file__).parent.parent / "src", "other": arguments.against}
    missed = False
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bucket = stack.enter_context(minio_bucket(arguments.minio, scratch / "minio"))
        servers = {name: stack.enter_context(start_server(source)) for name, source in sources.items() if source}
        locations = {}
        for data in dict.fromkeys(work[0] for work in WORKS):
            write(replace(DATASETS[data], count=int(DATASETS[data].count * arguments.share)), scratch / data)
            locations[data] = bucket.upload(scratch / data, data)
        for data, workers, step in WORKS:
            print(f"{data}, {workers} workers, {f'steps of {step} s' if step else 'no step'}")
            trials: dict[str, list[dict[str, float]]] = {name: [] for name in servers}
            for name in [*servers] * (min(arguments.repeats, 3) if step else arguments.repeats):
                trials[name].append(ask(servers[name], data, locations[data], workers, step))
            show(trials, "first batch, s")
            show(trials, "epoch, s")
            if step:
                missed |= show(trials, "other threads, ms a step") >= TARGET_MS
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
