"""Keeps the downloads for one order ahead of whoever reads it."""

import time
import weakref
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from headrace.errors import log
from headrace.formats.native.chunk import FRAME_BYTES
from headrace.order.schedule import Position
from headrace.prefetcher.lead import Lead
from headrace.prefetcher.packing import CannotSendError, pack
from headrace.prefetcher.planner import Planner
from headrace.prefetcher.process import PrefetcherProcess, prefetchers
from headrace.prefetcher.work import Order, PrefetchWork, Target
from headrace.storage.hints import ReadHints

# The prefetcher plans a quarter of its lead at a time, so it needs no word of every batch.
_MESSAGES_IN_A_LEAD = 16
_FAILURES_TO_JUDGE_BY = 3
# How long the batches after the first may wait for a plan. Less data is downloaded sooner than a process starts.
_START_SECONDS, _PLAN_SECONDS = 1.5, 0.25
_SMALLEST_BYTES_WORTH_A_WAIT = 1 << 26
# An urgent batch fetches its own frames, which the cache then gets a second time with their runs.
_LARGEST_URGENT_SHARE = 0.03


class Prefetch:
    """Call `advance` after each read. Downloads begin at the first call, so that they don't slow the first batch.

    A target that the prefetcher process can't take is served by threads of this process, as all are with
    `in_threads`. That includes local data, which only needs decompressing.
    """

    def __init__(self, order: Order, targets: Mapping[int, Target], *, in_threads: bool = False) -> None:
        self._order, self._targets, self._in_threads = order, targets, in_threads
        work = PrefetchWork(order, targets)
        self._lead, self._total_bytes = Lead(work), work.total_bytes
        step_bytes = order.batch_size * order.topology.world_size * (work.largest_bytes + FRAME_BYTES)
        may_guess = not targets or (order.topology.nodes == 1 and not work.rare)
        self.hints = ReadHints(urgent=step_bytes < _LARGEST_URGENT_SHARE * work.total_bytes, may_guess=may_guess)
        """For the next read."""
        self._has_advanced = False
        self._planner: Planner | None = None
        self._remote: _RemotePlanner | None = None
        if targets:
            self._begin()

    def advance(self, samples: int, reached: Position | None = None) -> None:
        """So many more samples have been read, or given to a worker. If `reached` is known, they lead there."""
        if not self._targets:
            return
        if self._remote and self._remote.gets_nothing:
            log.warning("The prefetcher process can't download. Threads of this process take over its work.")
            self._in_threads = True
        if self._remote and (self._in_threads or self._remote.process.has_ended):
            self._begin()
        if not self._has_advanced:
            self._has_advanced, self.hints = True, self.hints._replace(urgent=False, planned_by=self._planned_by())
        lead = self._lead.after(samples)
        if self._remote:
            self._remote.advance(samples, lead)
        if self._planner:
            self._planner.advance(samples, lead)
        if reached is None:
            self._order = replace(self._order, passed=self._order.passed + samples)
        else:
            self._order = replace(self._order, start=reached, passed=0)

    def _planned_by(self) -> float:
        if self._total_bytes < _SMALLEST_BYTES_WORTH_A_WAIT:
            return 0
        is_starting = self._remote and not self._remote.process.counts
        return time.monotonic() + (_START_SECONDS if is_starting else _PLAN_SECONDS)

    def _begin(self) -> None:
        self._remote = None
        if not self._in_threads:
            with suppress(CannotSendError):
                self._remote = _RemotePlanner(self._order, self._targets)
        sent = self._remote.targets if self._remote else {}
        kept = {number: target for number, target in self._targets.items() if number not in sent}
        self._planner = Planner(PrefetchWork(self._order, kept)) if kept else None


class _RemotePlanner:
    """A `Planner` in the prefetcher process, for those of the targets that can be sent there."""

    def __init__(self, order: Order, targets: Mapping[int, Target]) -> None:
        self.process: PrefetcherProcess = prefetchers.get()
        self.targets: dict[int, Target] = {}
        sent = {}
        for number, target in targets.items():
            with suppress(CannotSendError):
                reader, view = self.process.share(target.reader), self.process.share(target.view)
                sent[number], self.targets[number] = (reader, view, target.columns, target.sample_bytes), target
        if not sent:
            raise CannotSendError
        self._key = self.process.new_key()
        self.process.update_environment(now=True)
        self.process.send("plan", self._key, pack(order).data, sent)
        weakref.finalize(self, self.process.send, "end_plan", self._key).atexit = False
        self._unsent, self._is_new = 0, True
        self._counts_before = Counter(dict(self.process.counts))

    @property
    def gets_nothing(self) -> bool:
        """Whether it only fails, as when this process has been given certificates or a proxy by patching a library."""
        now, before = self.process.counts, self._counts_before
        failures = now["failed_prefetches"] - before["failed_prefetches"]
        return failures >= _FAILURES_TO_JUDGE_BY and now["downloaded_bytes"] == before["downloaded_bytes"]

    def advance(self, samples: int, lead: int) -> None:
        self._unsent += samples
        if self._is_new or self._unsent >= lead // _MESSAGES_IN_A_LEAD:
            self.process.update_environment()
            self.process.send("advance", self._key, self._unsent, lead)
            self._unsent, self._is_new = 0, False
