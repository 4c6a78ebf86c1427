"""The prefetcher as the training process sees it. One serves all of that process's loaders."""

import atexit
import itertools
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import closing, suppress

from headrace.errors import log
from headrace.prefetcher.packing import CannotSendError, pack
from headrace.prefetcher.report import PrefetchReport
from headrace.system.channels import Channel
from headrace.system.meter import meter
from headrace.system.runtime import runtime

# Not `-m`, which would put the working directory first on the path.
_PROGRAM = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; "
    "from headrace.prefetcher.server import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)
_VARIABLES = {
    # NumPy's BLAS would start a thread for each core, and is never used here.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # glibc would give each download's buffer back to the kernel, and the next would fault its pages in again.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_MOST_DEATHS, _DEATHS_WITHIN_SECONDS = 3, 60
_ENVIRONMENT_SECONDS = 1


class PrefetcherProcess:
    """It starts with the first message. Two threads sleep on the pipe, so that no caller ever waits for it."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.has_ended = False
        self._outbox: queue.SimpleQueue[tuple[object, ...] | None] = queue.SimpleQueue()
        self._pipes: tuple[Channel, ...] = ()
        self._child: subprocess.Popen[bytes] | None = None
        self._sender: threading.Thread | None = None
        self._keys = itertools.count()
        self._shared: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._sent, self._idle_after = 0, 0
        self._environment: dict[str, str] = {}
        self._environment_due = 0.0

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child and not self.has_ended else None

    @property
    def is_idle(self) -> bool:
        """Whether it has done all that it was told to, and has reported that."""
        return self.has_ended or self._sent == self._idle_after

    def share(self, value: object) -> int:
        """Send a reader or a view, unless the prefetcher has it. Returns the key that it has there."""
        with runtime.lock("sharing with the prefetcher"):
            if value not in self._shared:
                packed, key = pack(value), self.new_key()
                self._start()
                for cache in packed.caches:
                    cache.note_need(self, 0)  # The prefetcher knows how much room is needed, so it does the warning.
                self.send("share", key, packed.data)
                self._shared[value] = key
                weakref.finalize(value, self.send, "forget", key).atexit = False
            return self._shared[value]

    def new_key(self) -> int:
        return next(self._keys)

    def send(self, *message: object) -> None:
        """Takes no lock, because the garbage collector calls it too."""
        if not self.has_ended:
            self._sent += 1
            self._outbox.put(message)

    def update_environment(self, *, now: bool = False) -> None:
        """Clients find credentials and proxies in it, and a program may renew those while it runs."""
        if now or time.monotonic() > self._environment_due:
            self._environment_due = time.monotonic() + _ENVIRONMENT_SECONDS
            variables = {**os.environ, **_VARIABLES}
            if variables != self._environment:
                self._environment = variables
                self.send("set_environment", variables)

    def stop(self) -> None:
        self.has_ended = True
        self._outbox.put(None)
        with runtime.lock("starting the prefetcher"):
            if self._child:
                self._child.kill()
                self._child.wait()

    def disown(self) -> None:
        """In a forked child, which must not keep the pipe open."""
        self.has_ended = True
        for pipe in self._pipes:
            pipe.close()

    def _start(self) -> None:
        if self._sender:
            return
        sender = threading.Thread(target=self._send_all, name="headrace-prefetcher", daemon=True)
        try:
            sender.start()
        except RuntimeError:
            raise CannotSendError from None
        self._sender = sender

    def _launch(self) -> Channel:
        # A fork in the middle of this would inherit a pipe that `Popen` waits to see closed.
        with runtime.busy(), runtime.lock("starting the prefetcher"):
            ours, theirs = self._pipes = Channel.pair()
            with closing(theirs):
                if self.has_ended:
                    raise BrokenPipeError
                path = [each for each in sys.path if isinstance(each, str)]
                self._child = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid()), *path],
                    env={**os.environ, **_VARIABLES},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C, and other signals for the job's group, are the job's to handle.
                )
        return ours

    def _send_all(self) -> None:
        try:
            pipe = self._launch()
            threading.Thread(target=self._receive_all, args=[pipe], name="headrace-prefetcher", daemon=True).start()
        except (OSError, RuntimeError) as error:
            self._note_death(f"could not start ({error})")
            return
        with suppress(OSError):  # The other thread sees the end too.
            for message in iter(self._outbox.get, None):
                pipe.send(pickle.dumps(message))

    def _receive_all(self, pipe: Channel) -> None:
        with suppress(OSError):
            for message, _ in iter(pipe.receive, None):
                self._note_report(pickle.loads(message))
        meter.prefetcher_requests = []
        assert self._child
        assert self._sender
        self._note_death(f"ended with code {self._child.wait()}")
        self._sender.join()
        pipe.close()

    def _note_report(self, report: PrefetchReport) -> None:
        self.counts.update(report.counts)
        meter.count(report.counts)
        meter.prefetcher_requests = report.requests
        for cache, message in report.warnings:
            with runtime.busy(), suppress(Warning):  # A filter may turn it into an error, which nobody could catch.
                cache.warn_with(message)
        self._idle_after = -1 if report.idle_after is None else report.idle_after

    def _note_death(self, how: str) -> None:
        if not self.has_ended:
            with runtime.busy():
                prefetchers.note_death(how)
        self.stop()


class _Prefetchers:
    """The process's current prefetcher, and the deaths of earlier ones."""

    def __init__(self) -> None:
        self.current: PrefetcherProcess | None = None
        self._deaths: list[float] = []
        self._inherited: list[PrefetcherProcess] = []

    def get(self) -> PrefetcherProcess:
        """Raises `CannotSendError` if none can run here."""
        with runtime.lock("prefetchers"):
            if self.current is None or self.current.has_ended:
                if self._keeps_dying() or not sys.executable or getattr(sys, "frozen", False):
                    raise CannotSendError
                self.current = PrefetcherProcess()
            return self.current

    def note_death(self, how: str) -> None:
        self._deaths = [*self._deaths, time.monotonic()][-_MOST_DEATHS:]
        if self._keeps_dying():
            log.warning(f"The prefetcher process {how}, and keeps failing. Threads of this process take over its work.")
        else:
            log.info(f"The prefetcher process {how}. Another will take its place.")

    def stop(self) -> None:
        if self.current:
            self.current.stop()

    def start_afresh(self) -> None:
        if self.current:
            self.current.disown()
            self._inherited.append(self.current)  # Freeing its `Popen` would warn of a process that is not ours.
        self.current, self._deaths = None, []

    def _keeps_dying(self) -> bool:
        return len(self._deaths) == _MOST_DEATHS and time.monotonic() - self._deaths[0] < _DEATHS_WITHIN_SECONDS


prefetchers = _Prefetchers()
runtime.after_fork(prefetchers.start_afresh)
atexit.register(prefetchers.stop)
