"""Turns a loader's statistics into rates, and names the stage that holds training up."""

import re
import time
from collections import Counter
from typing import Any

import numpy as np

from headrace.errors import log
from headrace.loading.making.statistics import STAGES
from headrace.loading.resuming import drawn_by_now
from headrace.loading.session import Session
from headrace.system.meter import meter

_BOTTLENECK_SHARE = 0.2
_SECONDS_TO_JUDGE_BY = 1.0
_ADVICE = {
    "download": "Run nearer to the data, compress it, or raise max_cache_size so that later epochs download nothing.",
    "decode": "Raise num_workers, read fewer fields with columns=, or store the data uncompressed.",
    "transform": "Raise num_workers, or move work from the transform and collate_fn to optimize() or the accelerator.",
    "hand-over": "Make batches cheaper to pass between processes: tensors in place of Python objects, and narrow "
    "dtypes such as uint8. For light samples, num_workers=0 may be faster.",
}


class Gauge:
    """Readings of one loader, each over the time since the last."""

    def __init__(self, session: Session) -> None:
        self.session, self._statistics = session, session.supply.statistics
        self._last: Counter[str] | None = None
        self._judged: Counter[str] = Counter()
        self._idle = self._samples = 0.0
        self.bottleneck: str | None = None

    def add_batch(self, idle_seconds: float) -> None:
        """The training loop has a batch, after so long without one."""
        self._idle += idle_seconds
        self._samples += self.session.schedule.global_batch / self.session.schedule.accumulate
        if self._last is None:  # Starting up is not what the user can tune.
            self._last = self._totals()

    def read(self) -> dict[str, float]:
        now = self._totals()
        since = Counter({key: value - (self._last or now)[key] for key, value in now.items()})
        self._last = now
        # The loop is also idle while it logs or saves. And under XLA the loader works while the loop does.
        since["waited"] = min(since["waited"], since["idle"])
        self._judge(since)
        seconds, looked_up = max(since["seconds"], 1e-9), since["cache_hits"] + since["cache_misses"]
        metrics = {
            "wait_share": since["waited"] / seconds,
            "samples_per_second": since["samples"] / seconds,
            "download_mb_per_second": since["downloaded_bytes"] / 1e6 / seconds,
            "cache_hit_share": since["cache_hits"] / looked_up if looked_up else 1.0,
            "retries": now["retries"],
            "replaced_samples": self._statistics.replacements.replaced,
        }
        if tokens := self._tokens_per_sample():
            metrics["tokens_per_second"] = metrics["samples_per_second"] * tokens
        for number, (source, passes) in enumerate(
            zip(self.session.plan.catalog.sources, _passes(self.session), strict=True)
        ):
            metrics[f"passes/{re.sub(r'[^A-Za-z0-9_.-]', '_', source.name or f'source_{number}')}"] = passes
        return {f"data/{name}": float(value) for name, value in metrics.items()}

    def _totals(self) -> Counter[str]:
        own: dict[str, Any] = {"seconds": time.perf_counter(), "idle": self._idle, "samples": self._samples}
        return Counter({**meter.counts(), **self._statistics.seconds, **own, "waited": self._statistics.waited})

    def _judge(self, since: Counter[str]) -> None:
        self._judged.update(since)
        if self.bottleneck or self._judged["seconds"] < _SECONDS_TO_JUDGE_BY:
            return
        judged, self._judged = self._judged, Counter()
        if (share := judged["waited"] / judged["seconds"]) > _BOTTLENECK_SHARE:
            self.bottleneck = slowest_stage(judged, downloads=self.session.plan.catalog.is_remote)
            log.warning(
                f"Rank {self.session.schedule.topology.rank} waits for data {share:.0%} of the time. The slowest "
                f"stage is {self.bottleneck}. {_ADVICE[self.bottleneck]}"
            )

    def _tokens_per_sample(self) -> float:
        catalog = self.session.plan.catalog
        sizes = [getattr(source, "block_size", None) or 0 for source in catalog.sources]
        if catalog.kind == "parallel":
            return sum(sizes)
        return float(np.average(sizes, weights=catalog.weights or [source.count for source in catalog.sources]))


def _passes(session: Session) -> list[float]:
    """How many times each source has been gone through."""
    stream, position = session.stream, session.position
    if not stream.endless:
        return [position.epoch + position.offset / stream.size(position.epoch)] * len(stream.tracks)
    passes = []
    for track, counts in zip(stream.tracks, drawn_by_now(session.state), strict=False):
        total = counts if isinstance(counts, int) else sum(counts)
        stretch = next((each for each in reversed(track.stretches) if each.start <= total), track.stretches[0])
        passes.append(stretch.first_pass + (total - stretch.start) / stretch.size)
    return passes


def seconds_by_stage(seconds: Any, *, downloads: bool) -> dict[str, float]:
    """Local data that is waited for is being decompressed."""
    by_stage = {stage: float(seconds.get(stage, 0)) for stage in STAGES}
    if not downloads:
        by_stage |= {"download": 0.0, "decode": by_stage["decode"] + by_stage["download"]}
    return by_stage


def slowest_stage(seconds: Any, *, downloads: bool) -> str:
    by_stage = seconds_by_stage(seconds, downloads=downloads)
    return max(by_stage, key=by_stage.__getitem__)
