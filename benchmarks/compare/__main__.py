"""Time headrace beside other loaders. `python -m benchmarks.compare.report` makes the tables and the chart."""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks.compare import report
from benchmarks.compare.bench import Bench
from benchmarks.compare.rows import PEERS, READING, ROWS, Job, Row

LIBRARIES = ("headrace", "baseline", *PEERS, "torch", "limit")
CLOSE = 0.75
"""The second fastest peer of a heat goes on if it had this share of the fastest one's rate."""


class Run:
    """Peers first run a short heat, and only the fastest get full trials."""

    def __init__(self, bench: Bench, options: argparse.Namespace) -> None:
        self._bench, self._options = bench, options
        self._heats: dict[Job, dict[str, Any]] = {}
        self._trials: dict[Job, list[dict[str, Any]]] = defaultdict(list)
        self._seconds: dict[Job, float] = {}

    def repeat(self, row: Row, number: int, deadline: float) -> report.Result:
        """Give each of the row's jobs its trial of that number, if there is time for all of them."""
        others = {label: job for label, job in row.other_jobs().items() if self._bench.can_run(job)}
        peers = list(filter(self._bench.can_run, row.peer_jobs()))
        jobs = others | {job.label: job for job in self._finalists(peers)}
        due = [job for job in jobs.values() if len(self._trials[job]) == number]
        if number == 0 or time.monotonic() + sum(self._seconds[job] for job in due) < deadline:
            for job in due:  # In turns, so that a slow minute of the machine falls on all alike.
                began = time.monotonic()
                self._trials[job].append(self._bench.trial(job))
                self._seconds[job] = time.monotonic() - began
            self._bench.forget_writing()
        heats = {job.label: self._heats[job] for job in peers if job in self._heats}
        trials = {label: self._trials[job] for label, job in jobs.items()}
        return report.Result(row.name, self._options.size, trials, heats)

    def _finalists(self, peers: list[Job]) -> list[Job]:
        if len(peers) <= 2 or peers[0].start == "write" or self._options.no_heats:
            return peers
        for job in peers:
            if job not in self._heats:
                self._heats[job] = self._bench.trial(job, heat=True)

        def ranked(measure: str) -> list[tuple[float, Job]]:
            rates = [(self._heats[job][measure], job) for job in peers if measure in self._heats[job]]
            return sorted(rates, key=lambda pair: -pair[0])

        # A short heat is hard on a peer that starts slowly, so its rate after the start counts too.
        steady, first = ranked("later") or ranked("flowing"), ranked("first")
        chosen = [job for rate, job in steady[:2] if rate >= CLOSE * steady[0][0]] + [job for _, job in first[:1]]
        return list(dict.fromkeys(chosen))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The rows are {', '.join(ROWS)}.")
    add = parser.add_argument
    add("rows", nargs="*", help="names or patterns, as in 'tokens-*'; by default every row but the 'write-*' ones")
    add("--data", type=Path, help="keep the datasets in this folder, for later runs")
    add("--make", action="store_true", help="only make the datasets")
    add("--results", type=Path, help="a JSON file, in which this run's rows are added or replaced")
    add("--size", type=float, default=1, help="this many times the usual number of samples")
    add("--repeats", type=int, default=3)
    add("--minutes", type=float, default=float("inf"), help="start no repeat that would end later than this")
    add("--libraries", nargs="+", default=LIBRARIES, choices=LIBRARIES)
    add("--no-heats", action="store_true", help="give every peer full trials, in every mode")
    add("--baseline", type=Path, help="another checkout of headrace, to be timed beside this one")
    add("--minio", help="the minio program; without it, nothing is read from S3")
    add("--mosaic-python", help="a Python that has mosaicml-streaming; without it, Mosaic is left out")
    add("--verbose", action="store_true", help="show what the libraries print")
    options = parser.parse_args()
    for pattern in options.rows:
        if not any(fnmatch(name, pattern) for name in ROWS):
            parser.error(f"No row matches {pattern!r}. {parser.epilog}")
    if options.make and not options.data:
        parser.error("--make needs --data, or the datasets would be deleted at once.")
    return options


def main() -> int:
    options = parse()
    rows = [row for row in ROWS.values() if any(fnmatch(row.name, each) for each in options.rows)] or READING
    rows = [row for row in rows if options.minio or row.ours.start != "s3"]
    results: dict[str, report.Result] = {}
    with ExitStack() as stack:
        folder = options.data or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-benchmark-")))
        bench = Bench(stack, folder, options)
        jobs = [job for row in rows for job in (*row.other_jobs().values(), *row.peer_jobs()) if bench.can_run(job)]
        if any(job.start == "s3" for job in jobs):
            bench.start_minio()
        for job in sorted(jobs, key=lambda job: job.start == "s3"):  # What is on the disk is then uploaded from there.
            bench.make(job)
        run, began = Run(bench, options), time.monotonic()
        for number in range(0 if options.make else options.repeats):
            for row in rows:
                result = results[row.name] = run.repeat(row, number, began + 60 * options.minutes)
                print(f"\nRepeat {number + 1}, at {time.monotonic() - began:.0f} s", report.details(result), sep="\n")
                sys.stdout.flush()
                if options.results:
                    saved = json.loads(options.results.read_text()) if options.results.exists() else {}
                    options.results.write_text(json.dumps(saved | {f"{row.name} x{options.size:g}": vars(result)}))
    print(report.tables(list(results.values())))
    return int(any("error" in trial for result in results.values() for trial in result.trials.get("headrace", [])))


if __name__ == "__main__":
    sys.exit(main())
