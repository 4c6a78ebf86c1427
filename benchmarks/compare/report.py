"""Make the Markdown tables and the README's chart from a file of results."""

import argparse
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.compare.data import DATASETS
from benchmarks.compare.rows import ROWS, Row

NOT_PEERS = ("headrace", "baseline", "reference", "limit")


@dataclass(frozen=True)
class Result:
    name: str
    size: float
    trials: dict[str, list[dict[str, Any]]]
    heats: dict[str, dict[str, Any]]

    @property
    def row(self) -> Row:
        return ROWS[self.name]

    @property
    def has_transform(self) -> bool:
        job = self.row.ours
        return job.code in ("transform", "unseeded") or DATASETS[job.data].transform is not None

    def values(self, label: str | None, measure: str | None = None) -> list[float]:
        measure = measure or self.row.ours.measure
        return [trial[measure] for trial in self.trials.get(label, []) if measure in trial]

    def median(self, label: str | None, measure: str | None = None) -> float | None:
        return statistics.median(values) if (values := self.values(label, measure)) else None

    def fastest_peer(self, measure: str | None = None) -> str | None:
        peers = [label for label in self.trials if label not in NOT_PEERS and self.values(label, measure)]
        return max(peers, key=lambda label: self.median(label, measure), default=None)

    def rival(self, measure: str | None = None) -> str | None:
        return "reference" if self.row.reference else self.fastest_peer(measure)

    def ratio(self, label: str | None, measure: str | None = None) -> float | None:
        ours, theirs = self.median("headrace", measure), self.median(label, measure)
        return ours / theirs if ours and theirs else None

    def rate(self, label: str | None, measure: str | None = None) -> str:
        """The median and the spread, with a mark if a first epoch was stopped by its time limit."""
        if not (values := self.values(label, measure)):
            return ""
        median, measure = statistics.median(values), measure or self.row.ours.measure
        spread = f" ({(max(values) - min(values)) / median:.0%})" if len(values) > 1 else ""
        return f"{_rounded(median)}{spread}{' †' if measure == 'first' and any(self.values(label, 'cut')) else ''}"

    def named_rate(self, label: str | None, measure: str | None = None) -> str:
        name = self.row.reference[0] if label == "reference" else label
        return f"{name}: {rate}" if (rate := self.rate(label, measure)) else ""

    def pair(self, label: str | None, measure: str, unit: float, digits: int) -> str:
        """headrace's figure, then the other's."""
        medians = self.median("headrace", measure), self.median(label, measure)
        return " / ".join(f"{each / unit:,.{digits}f}" for each in medians if each is not None)

    def verdict(self) -> str:
        if self.row.target is None or (ratio := self.ratio(self.rival())) is None:
            return ""
        return f"{_times(self.row.target, 'g')}, {'met' if ratio >= self.row.target else '**missed**'}"


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}"


def _times(ratio: float | None, form: str = ".2f") -> str:
    return "" if ratio is None else f"{ratio:{form}}\N{MULTIPLICATION SIGN}"


def details(result: Result) -> str:
    """Every library's figures, with those that went no further than the heat."""
    columns = {"later": 1, "first": 1, "wait": 1e-3, "cpu": 1e-6, "memory": 1e6}
    lines = [f"{result.row.title:58}{'later':>10}{'first':>10}{'wait, ms':>10}{'CPU, us':>10}{'MB':>10}{'ratio':>7}"]
    beaten = {f"{label}, heat": [heat] for label, heat in result.heats.items() if label not in result.trials}
    result = Result(result.name, result.size, result.trials | beaten, {})
    for label, trials in result.trials.items():
        medians = [(result.median(label, measure) or float("nan")) / unit for measure, unit in columns.items()]
        cells = "".join(f"{each:10,.{0 if each >= 100 else 1}f}" for each in medians).replace("nan", "   ")
        lines.append(f"  {label:56}{cells}{_times(result.ratio(label)):>7}")
        lines += [f"    failed: {each['error'].strip().splitlines()[-1]}" for each in trials if "error" in each]
    return "\n".join(lines)


def _table(heading: str, rows: Iterable[dict[str, str]]) -> str:
    if not (rows := list(rows)):
        return ""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    rule = "".join("---|" if name in ("Work", "Target") else "--:|" for name in names)
    lines = [f"| {' | '.join(row[name] for name in names)} |" for row in rows]
    return "\n".join([f"\n### {heading}\n", f"| {' | '.join(names)} |", f"|{rule}", *lines, ""])


def _main_cells(result: Result) -> dict[str, str]:
    rival = result.rival()
    return {
        "Work": result.row.title,
        "headrace": result.rate("headrace"),
        "Against": result.named_rate(rival),
        "Ratio": _times(result.ratio(rival)),
        "Target": result.verdict(),
        "Fastest peer": result.named_rate(result.fastest_peer()) if result.row.reference else "",
        "Limit": result.rate("limit"),
        "To the baseline": _times(result.ratio("baseline")),
        "CPU, µs": result.pair(rival, "cpu", 1e-6, 1),
        "Memory, MB": result.pair(rival, "memory", 1e6, 0),
    }


def _first_cells(result: Result) -> dict[str, str]:
    rival = result.rival("first")
    return {
        "Work": result.row.title,
        "headrace": result.rate("headrace", "first"),
        "Against": result.named_rate(rival, "first"),
        "Ratio": _times(result.ratio(rival, "first")),
        "To the baseline": _times(result.ratio("baseline", "first")),
        "First batch, s": result.pair(rival, "wait", 1, 2),
    }


def _size_cells(result: Result, usual: Result | None) -> dict[str, str]:
    def beside(measure: str, unit: float = 1) -> str:
        medians = [each.median("headrace", measure) for each in (usual, result) if each]
        return " / ".join(_rounded(each / unit) for each in medians if each)

    return {
        "Work": result.row.title,
        "Size": _times(result.size, "g"),
        "Later epochs": beside("later"),
        "First epoch": beside("first"),
        "Memory, MB": beside("memory", 1e6),
    }


def _in_order(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: (not result.has_transform, list(ROWS).index(result.name)))


def tables(results: Sequence[Result]) -> str:
    usual_size = min((result.size for result in results), default=1)
    usual = {result.name: result for result in _in_order(results) if result.size == usual_size}
    larger = [result for result in _in_order(results) if result.size != usual_size]

    def starting(*starts: str) -> list[Result]:
        return [each for each in usual.values() if each.row.ours.start in starts and not each.row.ours.trainer]

    cold = starting("s3", "cold", "fresh")
    waits = [{"First batch, s": each.pair(each.rival(), "wait", 1, 2)} for each in cold]
    return "".join(
        [
            _table("Later epochs", map(_main_cells, starting("warm"))),
            _table("First epochs", (_first_cells(each) for each in starting("warm") if not each.row.reference)),
            _table("Cold epochs", (_main_cells(each) | wait for each, wait in zip(cold, waits, strict=True))),
            _table("Under a Trainer", (_main_cells(each) for each in usual.values() if each.row.ours.trainer)),
            _table("Writing", map(_main_cells, starting("write"))),
            _table("More data", (_size_cells(each, usual.get(each.name)) for each in larger)),
        ]
    )


def draw(results: Sequence[Result], file: Path) -> None:
    """Every row that reads against a peer, those with a transform first."""
    import matplotlib.pyplot as plt

    size = min(result.size for result in results)
    reading = [each for each in _in_order(results) if each.size == size and each.row.ours.start != "write"]
    shown = [each for each in reading if not each.row.reference and each.ratio(each.fastest_peer())]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 10}
    figure, axes = plt.subplots(figsize=(9, 0.3 * len(shown) + 0.9), layout="constrained")
    for has_transform, colour, label in ((True, "#2a78b5", "With a transform"), (False, "#9bbcd6", "Without")):
        group = [each for each in shown if each.has_transform == has_transform]
        ratios = [each.ratio(each.fastest_peer()) for each in group]
        bars = axes.barh([each.row.title for each in group], ratios, height=0.62, color=colour, label=label)
        texts = [f"{_times(ratio)} {each.fastest_peer()}" for ratio, each in zip(ratios, group, strict=True)]
        axes.bar_label(bars, texts, padding=4, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5})
    axes.axvline(1, color="#444444", linewidth=1, zorder=0)
    axes.margins(x=0.45, y=0.01)
    axes.set(xlabel="headrace's samples a second, over the fastest other loader's")
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, help="draw the chart into this file")
    parser.add_argument("--details", action="store_true", help="show every library's figures instead of the tables")
    options = parser.parse_args()
    results = [Result(**each) for each in json.loads(options.results.read_text()).values()]
    print("\n\n".join(map(details, _in_order(results))) if options.details else tables(results))
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
