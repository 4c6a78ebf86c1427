"""Measure how fast a dataset streams on this machine, by stage, and find the best num_workers.

Each trial starts with an empty cache of its own. There is no model and no transform, so these rates are a ceiling.
"""

import argparse
import math
from dataclasses import asdict
from typing import TYPE_CHECKING

from headrace.cli.commands.reading import (
    DATASET_HELP,
    add_reading_arguments,
    add_sample_arguments,
    at_least,
    read_options,
    with_empty_cache,
)
from headrace.cli.display.terminal import print_json, print_table
from headrace.errors import HeadraceError
from headrace.system.progress import progress_bar

if TYPE_CHECKING:
    from headrace.cli.commands.trials import Trial

_MOST_WORKERS_TRIED = 32
# More workers cost memory and start-up time, so they must earn it.
_AS_GOOD = 0.9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", metavar="DATASET", help=DATASET_HELP)
    add("--batch-size", type=at_least(1), default=64, metavar="N", help="samples in a batch (default: 64)")
    add("--num-workers", type=_counts, metavar="A,B", help="the counts to try (default: 0, 1, 2, 4... up to the cores)")
    add("--seconds", type=float, default=5.0, metavar="S", help="for each trial (default: 5)")
    add("--no-shuffle", action="store_true", help="read in stored order, as validation does")
    add_sample_arguments(add)
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.seconds < math.inf:
        raise HeadraceError(f"--seconds must be above 0, but is {arguments.seconds}.")
    options = read_options(arguments)

    from headrace.cli.commands.trials import run_trial

    counts, stacks = arguments.num_workers or _up_to_the_cores(), True
    trials: list[Trial] = []
    with progress_bar("bench", len(counts), "trial") as bar:
        while len(trials) < len(counts):
            with with_empty_cache(options) as cold:
                trial = run_trial(arguments, cold, counts[len(trials)], stacks=stacks)
            # Trials can be compared only if they all collate alike.
            trials, stacks = ([*trials, trial], stacks) if trial else ([], False)
            bar.update(len(trials) - bar.n)
    fastest = max(trial.samples_per_second for trial in trials)
    best = next(trial for trial in trials if trial.samples_per_second >= _AS_GOOD * fastest)
    slowest = max(best.stage_seconds, key=best.stage_seconds.__getitem__)
    if arguments.json:
        print_json(
            {"best_num_workers": best.num_workers, "slowest_stage": slowest, "trials": list(map(asdict, trials))}
        )
        return
    head = ["num_workers", "samples/s", "MB/s", "downloaded MB/s", "first batch", *best.stage_seconds]
    print_table([head, *map(_row, trials)], numeric=True)
    print(f"\nBest: num_workers={best.num_workers}, the fewest within {1 - _AS_GOOD:.0%} of the fastest.")
    print(f"Its slowest stage is {slowest}. A costly transform will call for more workers.")


def _counts(text: str) -> list[int]:
    return sorted(set(map(at_least(0), text.split(","))))


def _up_to_the_cores() -> list[int]:
    from headrace.system.cpus import usable_cpus

    most = min(usable_cpus(), _MOST_WORKERS_TRIED)
    return sorted({0, most, *(1 << power for power in range(most.bit_length()))})


def _row(trial: "Trial") -> list[str]:
    total = sum(trial.stage_seconds.values()) or 1
    return [
        str(trial.num_workers),
        f"{trial.samples_per_second:,.0f}",
        f"{trial.mb_per_second:,.1f}",
        f"{trial.downloaded_bytes / 1e6 / trial.seconds:,.1f}",
        f"{trial.first_batch_seconds:.2f} s",
        *(f"{seconds / total:.0%}" for seconds in trial.stage_seconds.values()),
    ]
