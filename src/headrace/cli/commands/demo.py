"""Train a tiny language model, kill it, resume it on more processes, and compare with an unbroken run.

The text is Python's own standard library. It needs no network, and works in a temporary folder.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from headrace.errors import HeadraceError

BLOCK_SIZE, GLOBAL_BATCH, EPOCHS, SAVE_EVERY = 129, 48, 2, 20

_TEXT_BYTES = 600_000
_TIMEOUT_SECONDS = 600


class _Step(NamedTuple):
    blocks: list[str]
    loss: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(prefix="headrace-demo-") as temporary:
        folder = Path(temporary)
        per_epoch = _write_dataset(folder / "data")

        _say(f"2. An unbroken run: {EPOCHS} epochs of {per_epoch} steps, on 1 process")
        unbroken = _train(folder, "unbroken", processes=1)

        kill_at = per_epoch // 2 // SAVE_EVERY * SAVE_EVERY + SAVE_EVERY // 2
        _say(f"3. The same run again, with a loader worker, until SIGKILL at step {kill_at}")
        killed = _train(folder, "killed", processes=1, workers=1, kill_at=kill_at)

        checkpoint = max((folder / "killed").glob("*.ckpt"))
        _say(f"4. Resuming from the checkpoint of step {int(checkpoint.stem)}, on 2 processes")
        resumed = _train(folder, "resumed", processes=2, checkpoint=str(checkpoint))

    _compare(unbroken, {step: each for step, each in killed.items() if step < int(checkpoint.stem)} | resumed)


def _write_dataset(output: Path) -> int:
    """Returns the steps in an epoch."""
    import numpy as np

    from headrace.datasets.tokens import TokensLoader
    from headrace.prepare.optimize import optimize

    files, size = [], 0
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if size < _TEXT_BYTES:
            files.append(file)
            size += file.stat().st_size
    if size < _TEXT_BYTES:
        raise HeadraceError("The demo trains on the source of Python's standard library, which this Python lacks.")
    _say(f"1. Writing {len(files)} files of Python's standard library as {size:,} one-byte tokens")
    optimize(lambda file: np.fromfile(file, np.uint8), files, output, item_loader=TokensLoader(), compression="zstd")
    return size // BLOCK_SIZE // GLOBAL_BATCH


def _train(folder: Path, name: str, **options: Any) -> dict[int, _Step]:
    """Run the Trainer in processes of its own, and return what all its ranks trained on at each step."""
    output = folder / name
    output.mkdir()
    command = [
        sys.executable,
        "-m",
        "headrace.cli.commands.demo_training",
        json.dumps({"output": str(output), **options}),
    ]
    # Inside a cluster's job, its variables would make the demo a rank of that job.
    launchers = ("SLURM_", "OMPI_", "PMI_", "MASTER_", "TORCHELASTIC_", "CLUSTER_SPEC", "WORLD_SIZE", "RANK", "LOCAL_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(launchers)}
    # Where torch_xla is installed, even a Trainer for the CPU would ask the cloud's metadata server about TPUs.
    environment |= {"OMP_NUM_THREADS": "1", "TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}
    with open(output / "log", "wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_TIMEOUT_SECONDS)
        status = process.returncode
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if status != (-signal.SIGKILL if "kill_at" in options else 0):
        ending = f"was still running after {_TIMEOUT_SECONDS} s" if status is None else f"ended with status {status}"
        raise HeadraceError(f"The {name} run {ending}:\n{(output / 'log').read_text(errors='replace')[-3000:]}")
    by_step: dict[int, list[_Step]] = {}
    for file in output.glob("*.jsonl"):
        for step, blocks, loss in map(json.loads, file.read_text().splitlines()):
            by_step.setdefault(step, []).append(_Step(blocks, loss))
    return {
        step: _Step(sorted(block for rank in ranks for block in rank.blocks), statistics.mean(r.loss for r in ranks))
        for step, ranks in by_step.items()
    }


def _compare(unbroken: dict[int, _Step], broken: dict[int, _Step]) -> None:
    same = {step for step in unbroken.keys() & broken.keys() if unbroken[step].blocks == broken[step].blocks}
    if differing := sorted((unbroken.keys() | broken.keys()) - same):
        raise HeadraceError(f"{len(differing)} steps differ from the unbroken run's, the first being {differing[0]}.")
    _say("\n  step   loss, unbroken   loss, killed and resumed")
    last = len(unbroken) - 1
    for step in sorted({last * part // 8 for part in range(9)}):
        _say(f"{step:6}   {unbroken[step].loss:14.3f}   {broken[step].loss:24.3f}")
    _say(f"\nAll {len(same)} steps held the same {GLOBAL_BATCH} blocks as in the unbroken run.")
    _say(f"The loss went from {broken[0].loss:.2f} to {broken[last].loss:.2f}.")


def _say(line: str) -> None:
    print(line, flush=True)
