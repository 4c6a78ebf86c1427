"""What a large batch from a worker costs the training loop, beside torch's loader: `python -m benchmarks.hand_over`.

The step sleeps, as a loop does that waits for its accelerator, for long enough that the workers keep up.
"""

import argparse
import os
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.scale import in_a_fork
from headrace import StreamingDataLoader

BATCH_SIZE, SHAPE = 64, (3, 224, 224)
WARM_UP_STEPS = 8
TARGET = 0.5


class Pictures:
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full(SHAPE, float(index)), index


def measure(loader: Any, arguments: argparse.Namespace) -> list[float]:
    """Milliseconds for a step: in `next()`, in all of the loop's work on the batch, and of CPU in all processes."""
    torch.set_num_threads(1)
    if arguments.pin_memory:
        torch.cuda.init()
    steps = WARM_UP_STEPS + arguments.steps
    options = {"num_workers": arguments.workers, "pin_memory": arguments.pin_memory}
    batches, times, spent = iter(loader(Pictures(steps * BATCH_SIZE), BATCH_SIZE, **options)), [], sum(os.times()[:4])
    for _ in range(steps):
        began = time.perf_counter()
        pictures, labels = next(batches)
        taken = time.perf_counter()
        # A value from every page, as a copy to a device would read. Memory that is newly mapped pays for that.
        assert (pictures.flatten(1)[:, ::1024] == labels[:, None]).all()
        del pictures, labels
        times.append((taken - began, time.perf_counter() - began))
        time.sleep(arguments.step_seconds)
    assert next(batches, None) is None
    # The last step is left out, since it stops the workers.
    return [*1000 * np.median(times[WARM_UP_STEPS:-1], axis=0), 1000 * (sum(os.times()[:4]) - spent) / steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--step-seconds", type=float, default=0.1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pin-memory", action="store_true", help="needs a GPU")
    arguments = parser.parse_args()
    # In turns, so that a slow minute of the machine falls on both alike.
    trials = [partial(measure, loader, arguments) for loader in (StreamingDataLoader, DataLoader)]
    ours, theirs = np.median([[in_a_fork(each) for each in trials] for _ in range(arguments.repeats)], axis=0)
    print("| Milliseconds for a batch | headrace | torch | Ratio |\n|---|--:|--:|--:|")
    names = "`next()`", "`next()`, reading every page, and freeing it", "CPU time of the loop and the workers"
    for name, one, other in zip(names, ours, theirs, strict=True):
        print(f"| {name} | {one:.2f} | {other:.2f} | {one / other:.2f} |")
    print(f"\nThe target for `next()` is {TARGET}: {'met' if ours[0] <= TARGET * theirs[0] else 'missed'}.")


if __name__ == "__main__":
    main()
