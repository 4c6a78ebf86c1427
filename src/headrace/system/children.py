"""Child processes that run users' code. They outlast Ctrl-C, say where they are stuck, and die with their parent."""

import faulthandler
import functools
import io
import multiprocessing
import os
import select
import signal
import sys
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from headrace.errors import HeadraceError
from headrace.system.channels import Channel
from headrace.system.gather import memory_file
from headrace.system.meter import meter
from headrace.system.processes import collector_paused, set_inherited_aside
from headrace.system.runtime import runtime

Serve = Callable[[Channel], None]

_FORK_TIMEOUTS_SECONDS = (3, 10, 60)
_EXIT_SECONDS = 10
_LONGEST_POLL_SECONDS = 2_000_000  # `poll` counts milliseconds in 32 bits.
_REPORT_SIGNAL = signal.SIGURG  # Harmless to a child that has no handler yet.
_REPORT_SECONDS = 0.5
_LONGEST_REPORT = 1 << 14


class Child:
    """A process that runs `serve` with the other end of `channel`. `serve` should return when that is hung up."""

    def __init__(self, context: Any, serve: Serve) -> None:
        self._report = open(memory_file(), "r+b", buffering=0)  # noqa: SIM115
        try:
            self.process, self.channel = _start(context, serve)
        except BaseException:
            self._report.close()
            raise
        self.channel.send(descriptor=self._report.fileno())
        self._events = select.poll()
        for each in (self.channel, self.process.sentinel):
            self._events.register(each, select.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Whether the child has sent a message, or died, within this time."""
        return bool(self._events.poll(1000 * min(seconds, _LONGEST_POLL_SECONDS)))

    def receive(self) -> bytes | None:
        """After `wait`: the message, or None if the child is dead."""
        is_readable = self.channel.fileno() in dict(self._events.poll(0))
        received = self.channel.receive() if is_readable else None
        return received[0] if received else None

    def cause_of_death(self) -> str:
        self.process.join(_EXIT_SECONDS)
        code = self.process.exitcode
        if code == -signal.SIGKILL:
            return "was killed (SIGKILL), most likely for lack of memory. Use fewer workers or a smaller batch."
        how = f"of {signal.strsignal(-code)!r}" if code and code < 0 else f"with exit code {code}"
        return f"died {how}. Run with num_workers=0 to see where."

    def ask_for_report(self) -> None:
        self._report.truncate(0)
        self._report.seek(0)
        os.kill(self.process.pid, _REPORT_SIGNAL)

    def read_report(self) -> str:
        text = os.pread(self._report.fileno(), _LONGEST_REPORT, 0).decode(errors="replace")
        return f"The worker with process id {self.process.pid}:\n{text or 'It does not answer.'}"

    def reap(self) -> None:
        self.process.join(_EXIT_SECONDS)
        self._report.close()


def reports_of(children: Sequence[Child]) -> list[str]:
    """What each is doing, and its stack."""
    try:
        living = [child for child in children if child.process.is_alive()]
        for child in living:
            child.ask_for_report()
        time.sleep(_REPORT_SECONDS)
        return [child.read_report() for child in living]
    except (OSError, ValueError):  # They may be stopped at any moment.
        return []


def stop_children(children: list[Child], grace_seconds: float) -> None:
    """Give them so long, together, to finish what they are doing and exit. Then kill them."""
    for child in children:
        child.channel.hang_up()
    deadline = time.monotonic() + grace_seconds
    try:
        for child in children:
            child.process.join(max(0, deadline - time.monotonic()))
    finally:  # A second Ctrl-C cuts the wait short.
        for child in children:
            child.process.kill()
        for child in children:
            child.reap()


def _start(context: Any, serve: Serve) -> tuple[Any, Channel]:
    """A fork can freeze at birth, on a lock that another thread held, as gloo's do just after a collective."""
    forks = context.get_start_method() == "fork"
    for timeout in _FORK_TIMEOUTS_SECONDS:
        ours, theirs = Channel.pair()
        arguments = (serve, theirs, ours) if forks else (_ByValue(serve), theirs, None)
        process = context.Process(target=_run, args=arguments, daemon=True)
        with collector_paused():
            process.start()
        theirs.close()
        if not forks:
            return process, ours
        greeting = select.poll()
        greeting.register(ours, select.POLLIN)
        if greeting.poll(1000 * timeout):
            ours.receive()  # If it has died, that is reported when its first answer is awaited.
            return process, ours
        process.kill()
        process.join(_EXIT_SECONDS)
    raise HeadraceError(
        f"A forked worker froze before it could start, {len(_FORK_TIMEOUTS_SECONDS)} times in a row. "
        'Pass multiprocessing_context="spawn".'
    )


class _ByValue:
    """Unpickles as its value. It travels by cloudpickle, which takes lambdas and what a notebook defines."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        # multiprocessing's own reducers keep shared memory and locks shared. Some may be used only once.
        reducers = ForkingPickler(io.BytesIO()).dispatch_table
        stand_ins = {kind: lambda _: (int, ()) for kind in reducers if kind is not functools.partial}
        try:
            self._pickled(stand_ins)
        except Exception:  # As when a function of the script names a global lock. The child can import it by name.
            return next, (iter([self._value]),)
        return cloudpickle.loads, (self._pickled(reducers),)

    def _pickled(self, reducers: Mapping[type, Any]) -> bytes:
        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            dispatch_table = ChainMap(cloudpickle.Pickler.dispatch_table, dict(reducers))  # noqa: RUF012

        file = io.BytesIO()
        Pickler(file).dump(self._value)
        return file.getvalue()


def _run(serve: Serve, channel: Channel, inherited_end: Channel | None) -> None:
    set_inherited_aside()
    _leave_signals_to_parent()
    with suppress(RuntimeError):  # With no thread to be had, the end of the channel still stops an idle child.
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    if inherited_end:
        inherited_end.close()
        channel.send()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Or a kill would lose what was printed to a file.
        with suppress(OSError, ValueError):
            sys.stdout.reconfigure(line_buffering=True)
    _, report = channel.receive() or (b"", None)
    if report is not None:
        _report_on_request(report)
        serve(channel)


def _leave_signals_to_parent() -> None:
    """Ctrl-C and preemption reach the whole process group. The parent decides what follows, and may need more work."""
    signals = signal.SIGINT, signal.SIGTERM
    signal.set_wakeup_fd(-1)  # An inherited one would tell the parent's event loop of our signals.
    for each in signals:
        signal.signal(each, lambda *_: None)  # Not SIG_IGN, which the programs that this child starts would inherit.
        signal.siginterrupt(each, False)
    runtime.after_fork(lambda: [signal.signal(each, signal.SIG_DFL) for each in signals])


def _report_on_request(descriptor: int) -> None:
    def write_activity(*_: object) -> None:
        os.write(descriptor, "".join(f"{line}\n" for line in meter.activity()).encode(errors="replace"))

    signal.signal(_REPORT_SIGNAL, write_activity)
    # Unlike a handler in Python, this also answers from inside a C function that never returns.
    faulthandler.register(_REPORT_SIGNAL, descriptor, all_threads=False, chain=True)


def _exit_with_parent(first_parent: int) -> None:
    # Under forkserver the system's parent is the server. Under fork a sibling may hold the real parent's pipe open.
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive() and os.getppid() == first_parent:
        time.sleep(0.5)
    os._exit(0)
