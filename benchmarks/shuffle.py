"""What a model learns from data that is sorted by class, in the default order and under a uniform shuffle.

    python -m benchmarks.shuffle [--seeds 3]

Softmax regression takes one epoch over 1.28 million samples in 1,000 classes. A sample's size matters only to the
order, so nothing is stored: the order is planned for a source of that size, and features are drawn for each label.
The last rows take as many steps from the middle of an epoch over 100 times the data.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from headrace import Shuffle
from headrace.datasets.planning import Plan
from headrace.datasets.sources import Catalog, Preferences, Source
from headrace.formats.reader import Segment

SAMPLES, CLASSES, FEATURES, BATCH = 1_280_000, 1000, 32, 256
NOISE, LEARNING_RATE = 0.9, 0.5
CASES = [(SAMPLES, 500), (SAMPLES, 3000), (SAMPLES, 110_000), (100 * SAMPLES, 500), (100 * SAMPLES, 3000)]
WHOLE_RUNS = Shuffle(window=4, run_bytes="1MB")


@dataclass(frozen=True, kw_only=True, eq=False)
class Described(Source):
    samples: int
    size: int
    label = "sorted classes"

    @property
    def count(self) -> int:
        return self.samples

    @property
    def segments(self) -> list[Segment]:
        return [Segment(self.samples, self.samples * self.size, "")]


def labels_in_order(count: int, sample_bytes: int, shuffle: bool | Shuffle, seed: int) -> np.ndarray:
    catalog = Catalog(sources=[Described(samples=count, size=sample_bytes)], preferences=Preferences())
    plan = Plan(catalog, Preferences(shuffle=shuffle, seed=seed))
    positions = (count - SAMPLES) // 2 + np.arange(SAMPLES)
    return plan.stream(plan.fresh_tracks()).draws(0, positions)[2] * CLASSES // count


def accuracy(labels: np.ndarray, seed: int) -> float:
    """In percent, on fresh samples, after plain SGD at a constant rate."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(CLASSES, FEATURES, generator=generator)

    def features(wanted: torch.Tensor) -> torch.Tensor:
        return centres[wanted] + NOISE * torch.randn(len(wanted), FEATURES, generator=generator)

    weight, bias, rows = torch.zeros(CLASSES, FEATURES), torch.zeros(CLASSES), torch.arange(BATCH)
    for batch in torch.from_numpy(labels).reshape(-1, BATCH):
        inputs = features(batch)
        errors = functional.linear(inputs, weight, bias).softmax(1)
        errors[rows, batch] -= 1
        weight.addmm_(errors.T, inputs, alpha=-LEARNING_RATE / BATCH)
        bias.sub_(errors.sum(0), alpha=LEARNING_RATE / BATCH)
    held_out = torch.arange(CLASSES).repeat(50)
    return 100 * (functional.linear(features(held_out), weight, bias).argmax(1) == held_out).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    stored = np.arange(SAMPLES) * CLASSES // SAMPLES
    uniform = np.mean([accuracy(np.random.default_rng(seed).permutation(stored), seed) for seed in seeds])
    print("| Samples | Bytes each | Uniform shuffle | Default | Whole runs |\n|---|---|---|---|---|")
    for count, size in CASES:
        default, whole = (
            np.mean([accuracy(labels_in_order(count, size, shuffle, seed), seed) for seed in seeds])
            for shuffle in (True, WHOLE_RUNS)
        )
        print(f"| {count:,} | {size:,} | {uniform:.1f}% | {default:.1f}% | {whole:.1f}% |", flush=True)


if __name__ == "__main__":
    main()
