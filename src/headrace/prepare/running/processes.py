"""Workers that are processes on this machine.

They are forked where that is safe, which is quick and works for any `fn`. Otherwise they are new interpreters that
get `fn` by cloudpickle. Neither way imports the user's script again, so it needs no `__main__` guard.
"""

import ctypes
import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import connection
from typing import Any, NoReturn

import numpy as np

from headrace.errors import HeadraceError
from headrace.prepare.running import inheriting
from headrace.prepare.running.pool import Death, Pool, pickled
from headrace.prepare.running.tasks import Assignment, Outcome, Task, TaskWorker, WorkerPlace
from headrace.system.processes import collector_paused, set_inherited_aside
from headrace.system.scratch import sweep

_PR_SET_PDEATHSIG = 1
_NUMBER_BYTES = 8
_START = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from headrace.prepare.running.processes import start_afresh; start_afresh(*map(int, sys.argv[1:4]))"
)


class Processes(Pool):
    def __init__(
        self, assignment: Assignment, places: Sequence[WorkerPlace], items: object, open_files: Sequence[Any]
    ) -> None:
        self.size = len(places)
        self._assignment, self._places, self._open_files = assignment, places, open_files
        self._payload = _payload_unless_forking(assignment)
        self._forks = self._payload is None
        # A forked worker has the list already, so its items needn't be picklable.
        self._inherited = items if self._forks and isinstance(items, Sequence) else None
        self._children: dict[int, _Child] = {}
        self._busy: set[int] = set()

    def submit(self, slot: int, task: Task) -> None:
        if self._inherited is not None:
            task = replace(task, items=range(task.start, task.start + len(task.items)))
        message = pickled(task, f"Input {task.start:,} or one soon after it", by_name=self._forks)
        child = self._children.get(slot) or self._start(slot)
        child.current[0] = task.start
        self._busy.add(slot)
        child.send(message)

    def wait(self, seconds: float) -> list[tuple[int, Outcome | Death]]:
        connection.wait([self._children[slot].pipe for slot in self._busy], seconds)
        ended = [(slot, result) for slot in self._busy if (result := self._children[slot].result())]
        for slot, result in ended:
            self._busy.remove(slot)
            if isinstance(result, Death):
                del self._children[slot]
        return ended

    def current(self, slot: int) -> int | None:
        return self._children[slot].current[0]

    def close(self) -> None:
        """Nothing is lost by a kill: a worker flushes what `fn` printed before it reports on a task."""
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.reap()
        sweep()

    def _start(self, slot: int) -> "_Child":
        ours, theirs = connection.Pipe()
        parent = os.getpid()
        with theirs, tempfile.TemporaryFile() as file:
            file.truncate(_NUMBER_BYTES)
            current = _shared_number(file.fileno())
            # Until the child is on record, Ctrl-C would leave it running.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                process = None
                if not self._forks:
                    descriptors = [theirs.fileno(), file.fileno()]
                    command = [sys.executable, "-c", _START, *map(str, [parent, *descriptors, *sys.path])]
                    process = subprocess.Popen(command, pass_fds=descriptors, stdin=subprocess.DEVNULL)
                    pid = process.pid
                else:
                    pid, to_reopen = _fork(self._open_files)
                    if pid == 0:
                        start = self._assignment, self._places[slot], self._inherited, self._open_files, to_reopen
                        _live(parent, theirs, current, start)
                child = self._children[slot] = _Child(pid, ours, current, process)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self._payload is not None:
            child.send(pickle.dumps(self._places[slot]))
            child.send(self._payload)
        return child


def _payload_unless_forking(assignment: Assignment) -> bytes | None:
    torch = sys.modules.get("torch")
    if sys.platform != "linux" or assignment.work.gpus() or (torch and torch.cuda.is_initialized()):
        return pickled(assignment, "fn")
    # Even torch.cuda.is_available() bars forked processes from CUDA, and nothing tells whether it was called.
    if torch and torch.cuda.device_count():
        with suppress(HeadraceError):
            return pickled(assignment, "fn")
    return None


class _Child:
    def __init__(self, pid: int, pipe: Any, current: memoryview, process: "subprocess.Popen[bytes] | None") -> None:
        self.pipe, self.current = pipe, current
        self._pid, self._process = pid, process
        self._status: int | None = None

    def send(self, message: bytes) -> None:
        with suppress(OSError):  # It is dead, which result() will report.
            self.pipe.send_bytes(message)

    def result(self) -> Outcome | Death | None:
        # The pipe alone can't tell: a process that fn started may hold its other end open.
        self._wait(os.WNOHANG)
        ended = self._status is not None
        try:
            if self.pipe.poll():
                outcome: Outcome = self.pipe.recv()
                return outcome
        except (EOFError, OSError):
            ended = True
        if not ended:
            return None
        self.kill()
        return Death(_describe_end(self.reap()), self.current[0])

    def kill(self) -> None:
        """With all that it started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def reap(self) -> int:
        if self._status is None:
            self._wait(0)
        self.pipe.close()
        if self._process:
            self._process.returncode = self._status
        return self._status or 0

    def _wait(self, options: int) -> None:
        try:
            pid, status = os.waitpid(self._pid, options)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        except ChildProcessError:  # The program ignores SIGCHLD.
            self._status = 0


def _describe_end(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    hint = ", which usually means that memory ran out" if status == -signal.SIGKILL else ""
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"it was killed by {name}{hint}"


def _shared_number(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, _NUMBER_BYTES)).cast("q")


def _fork(open_files: Sequence[Any]) -> tuple[int, dict[int, tuple[int, int]]]:
    descriptors = inheriting.before_fork(open_files)
    with warnings.catch_warnings(), collector_paused():
        # Python warns if there are threads. The runtime replaces our clients and locks in the child.
        warnings.simplefilter("ignore", DeprecationWarning)
        if (pid := os.fork()) == 0:
            set_inherited_aside()
        return pid, descriptors


def start_afresh(parent: int, pipe: int, shared: int) -> NoReturn:
    _live(parent, connection.Connection(pipe), _shared_number(shared), None)


def _live(parent: int, pipe: Any, current: memoryview, forked: tuple[Any, ...] | None) -> NoReturn:
    try:
        _detach(parent)
        assignment, place, items, open_files, to_reopen = forked or (None, pipe.recv(), None, (), {})
        inheriting.reopen(to_reopen)
        os.environ.update(place.environment)
        _use_one_thread()  # Before fn's imports, which unpickling it runs.
        worker = TaskWorker(assignment or pipe.recv(), place, current, open_files)
        while True:
            task = pipe.recv()
            if items is not None:
                task = replace(task, items=items[task.items.start : task.items.stop])
            outcome = worker.run(task)
            inheriting.flush([sys.stdout, sys.stderr])
            pipe.send(outcome)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        inheriting.flush([sys.stdout, sys.stderr])
        os._exit(1)  # Nothing of the parent's may run here: not its handlers, and not the rest of its script.


def _detach(parent: int) -> None:
    """Leave Ctrl-C to the parent, which ends this group of processes, and die if the parent does."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Drops one that is pending.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_DFL)
    # Outside the terminal's group, reading from it would stop the process for good.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


def _use_one_thread() -> None:
    """The workers fill the cores between them, and a thread pool doesn't survive a fork."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Forked workers would all draw the same numbers. Python's own generator sees to that itself.
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.default_generator.seed()
