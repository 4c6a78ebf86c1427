"""The prefetcher process: it obeys the messages of one training process, and reports back."""

import gc
import os
import pickle
import socket
import threading
import time
import warnings
import weakref
from multiprocessing.connection import wait
from typing import Any

from headrace.formats.reader import Columns
from headrace.prefetcher.planner import Planner
from headrace.prefetcher.report import PrefetchReport
from headrace.prefetcher.work import PrefetchWork, Target
from headrace.storage.cache.cache import Cache, open_caches
from headrace.system.channels import Channel
from headrace.system.meter import meter
from headrace.system.threads import has_working_threads

_REPORT_SECONDS = 0.1
# With Python's 700, collecting takes a tenth of the time to start.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class Server:
    """Each message is the name of a method here, and its arguments."""

    def __init__(self, pipe: Channel, parent: int) -> None:
        self._pipe, self._parent = pipe, parent
        self._shared: dict[int, Any] = {}
        self._planners: dict[int, Planner] = {}
        self._progress: dict[int, tuple[int, int]] = {}
        self._handled = 0

    def set_environment(self, variables: dict[str, str]) -> None:
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())

    def share(self, key: int, data: bytes) -> None:
        """Keep a reader or a view, which outlives the plans that use it."""
        self._shared[key] = pickle.loads(data)

    def forget(self, key: int) -> None:
        del self._shared[key]
        gc.collect()  # A reader's downloads stop when it is freed.

    def plan(self, key: int, order: bytes, targets: dict[int, tuple[int, int, Columns, float]]) -> None:
        found = {
            number: Target(self._shared[reader], self._shared[view], columns, sample_bytes)
            for number, (reader, view, columns, sample_bytes) in targets.items()
        }
        self._planners[key] = Planner(PrefetchWork(pickle.loads(order), found))

    def advance(self, key: int, samples: int, lead: int) -> None:
        self._progress[key] = self._progress.get(key, (0, 0))[0] + samples, lead

    def end_plan(self, key: int) -> None:
        self._catch_up()
        del self._planners[key]

    def obey(self) -> None:
        """Returns when the pipe closes."""
        for received, (message, _) in enumerate(iter(self._pipe.receive, None), 1):
            name, *arguments = pickle.loads(message)
            getattr(self, name)(*arguments)
            # Progress that has piled up is taken in one stride, so that nothing is fetched that was read long ago.
            if not wait([self._pipe.fileno()], 0):
                self._catch_up()
                self._handled = received

    def report(self) -> None:
        """Returns when the parent has gone. A fork that ran no hooks may hold the pipe open, so look at both."""
        last = None
        warned: weakref.WeakSet[Cache] = weakref.WeakSet()
        while os.getppid() == self._parent:
            handled = self._handled
            idle_after = None if has_working_threads() else handled
            news = [(cache, cache.warning) for cache in open_caches() if cache.warning and cache not in warned]
            warned.update(cache for cache, _ in news)
            report = PrefetchReport(meter.counts(reset=True), meter.requests_under_way(), news, idle_after)
            if report.counts or report != last:
                self._pipe.send(pickle.dumps(report))
            last = report
            time.sleep(_REPORT_SECONDS)

    def _catch_up(self) -> None:
        while self._progress:
            key, (samples, lead) = self._progress.popitem()
            self._planners[key].advance(samples, lead)


def serve(descriptor: int, parent: int) -> None:
    """Run until the pipe closes or the parent dies. The cache needs no cleaning up, so it then stops at once."""
    warnings.simplefilter("ignore")
    os.set_inheritable(descriptor, False)
    server = Server(Channel(socket.socket(fileno=descriptor)), parent)
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()

    def report() -> None:
        try:
            server.report()
        finally:
            os._exit(0)

    try:
        threading.Thread(target=report, daemon=True).start()
        server.obey()
        os._exit(0)
    finally:
        os._exit(1)
