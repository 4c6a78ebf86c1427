"""Turns a loader's statistics into rates, and names the stage that holds training up."""

import re
import time
from collections import Counter
from typing import Any

from headrace.errors import log
from headrace.loading.making.statistics import STAGES
from headrace.loading.seen import passes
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
        if ticket := self.session.current:
            self._samples += ticket.shape.samples / ticket.shape.batches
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
        state, sources = self.session.state, self.session.plan.catalog.sources
        counts = {key: each for key, *each in state.seen or ()}
        samples, tokens = (sum(each[row] for each in counts.values()) for row in (0, 1))
        samples //= len(sources) if state.mix.kind == "parallel" else 1
        metrics["samples_seen"] = samples
        if tokens:
            metrics |= {"tokens_seen": tokens, "tokens_per_second": since["tokens"] / seconds}
        rows = zip(sources, self.session.stream.tracks, passes(state, self.session.stream), strict=True)
        for number, (source, track, count) in enumerate(rows):
            name, (own_samples, own_tokens) = _metric_name(source.name, number), counts.get(track.key, (0, 0))
            metrics |= {f"passes/{name}": count, f"samples_seen/{name}": own_samples}
            metrics |= {f"tokens_seen/{name}": own_tokens} if tokens else {}
        return {f"data/{name}": float(value) for name, value in metrics.items()}

    def _totals(self) -> Counter[str]:
        own: dict[str, Any] = {"seconds": time.perf_counter(), "idle": self._idle, "samples": self._samples}
        own["tokens"] = sum(tokens for _, _, tokens in self.session.state.seen or ())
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


def _metric_name(name: str | None, number: int) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name or f"source_{number}")


def seconds_by_stage(seconds: Any, *, downloads: bool) -> dict[str, float]:
    """Local data that is waited for is being decompressed."""
    by_stage = {stage: float(seconds.get(stage, 0)) for stage in STAGES}
    if not downloads:
        by_stage |= {"download": 0.0, "decode": by_stage["decode"] + by_stage["download"]}
    return by_stage


def slowest_stage(seconds: Any, *, downloads: bool) -> str:
    by_stage = seconds_by_stage(seconds, downloads=downloads)
    return max(by_stage, key=by_stage.__getitem__)
