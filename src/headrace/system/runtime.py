"""What belongs to one process and must not reach a forked child, and the package's one fork hook.

A child has only the thread that forked. A lock that another thread held stays locked there for ever. For locks of our
own, the child makes new ones. For other libraries' locks, and Python's import locks, the fork waits for our threads.
"""

import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import MethodType
from typing import Any

_MAX_CLIENTS = 32
# Work that has lasted this long is waiting for the network, which holds no lock that a child needs.
_STALLED_SECONDS = 2
_FORK_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.05


class Runtime:
    """The process's clients and locks, and the list of everything else that a forked child must renew."""

    def __init__(self) -> None:
        self.forks = 0
        """Goes up before and after each fork. Memory that was in use while it changed is shared with a child."""
        self._before_fork: list[Callable[[], object]] = []
        self._after_fork: list[Callable[[], object]] = []
        self._methods_after_fork: weakref.WeakKeyDictionary[object, Callable[[Any], object]]
        self._methods_after_fork = weakref.WeakKeyDictionary()
        self._inherited: list[object] = []
        self._start_afresh()

    def before_fork(self, action: Callable[[], object]) -> None:
        """Call `action` before each fork, in the thread that forks."""
        self._before_fork.append(action)

    def after_fork(self, action: Callable[[], object]) -> None:
        """Call `action` in each forked child. An object may give one method, which does not keep it alive."""
        if isinstance(action, MethodType):
            self._methods_after_fork[action.__self__] = action.__func__
        else:
            self._after_fork.append(action)

    def lock(self, name: str) -> threading.Lock:
        """The process's lock of this name. Ask for it at each use, since a forked child has new ones."""
        return self._locks.get(name) or self._locks.setdefault(name, threading.Lock())

    def client(self, key: Hashable, connect: Callable[[], Any]) -> Any:
        """Stores with equal keys share a client, since one takes a tenth of a second and megabytes to make."""
        found = self._clients.get(key)
        if found:
            return found[0]
        with self.busy(), self.lock("clients"):
            if key not in self._clients:
                if len(self._clients) >= _MAX_CLIENTS:
                    del self._clients[next(iter(self._clients))]
                # `connect` holds the options, whose addresses may be part of the key.
                self._clients[key] = connect(), connect
            return self._clients[key][0]

    def discard_client(self, key: Hashable, client: Any) -> None:
        """Have the next request look for credentials afresh, unless another thread has seen to that."""
        with self.lock("clients"):
            if key in self._clients and self._clients[key][0] is client:
                del self._clients[key]

    @contextmanager
    def busy(self, *, background: bool = False) -> Iterator[None]:
        """Forks wait for this block. Put it around each piece of work that a thread of ours does.

        Background work also lets a waiting fork go first. Other work can't, as a busy thread may be waiting for it.
        """
        token = object()
        with self._gate:
            self._gate.wait_for(lambda: not (background and self._waiting_forks))
            self._busy[token] = threading.get_ident(), time.monotonic()
        try:
            yield
        finally:
            with self._gate:
                self._busy.pop(token, None)
                self._gate.notify_all()

    def register_fork_hook(self) -> None:
        os.register_at_fork(before=self._prepare_fork, after_in_parent=self._resume, after_in_child=self._renew)

    def _start_afresh(self) -> None:
        self._locks: dict[str, threading.Lock] = {}
        self._clients: dict[Hashable, tuple[Any, Callable[[], Any]]] = {}
        self._gate = threading.Condition()
        self._busy: dict[object, tuple[int, float]] = {}
        self._waiting_forks: set[int] = set()

    def _prepare_fork(self) -> None:
        with ExitStack() as stack:  # If one action raises, the others still run.
            stack.callback(self._close_gate)
            for action in self._before_fork:
                stack.callback(action)

    def _close_gate(self) -> None:
        self._gate.acquire()
        self.forks += 1
        self._waiting_forks.add(threading.get_ident())
        deadline = time.monotonic() + _FORK_TIMEOUT_SECONDS
        while self._may_hold_locks() and time.monotonic() < deadline:
            self._gate.wait(_POLL_SECONDS)

    def _may_hold_locks(self) -> bool:
        stalled = time.monotonic() - _STALLED_SECONDS
        others = [(thread, began) for thread, began in self._busy.values() if thread not in self._waiting_forks]
        return any(began > stalled or _is_importing(thread) for thread, began in others)

    def _resume(self) -> None:
        self.forks += 1
        self._waiting_forks.discard(threading.get_ident())
        with suppress(RuntimeError):  # Ctrl-C can end the hook before it has the gate.
            self._gate.notify_all()
            self._gate.release()

    def _renew(self) -> None:
        # Kept for ever: closing a client's pool takes locks that the parent's threads may have held.
        self._inherited.append(self._clients)
        self._start_afresh()
        for action in self._after_fork:
            action()
        for reference in self._methods_after_fork.keyrefs():
            owner = reference()
            if owner is not None:
                self._methods_after_fork[owner](owner)


def calls_of(thread: int) -> traceback.StackSummary:
    """Where a thread is now, outermost call first."""
    frame = sys._current_frames().get(thread)
    stack = traceback.StackSummary.extract(traceback.walk_stack(frame) if frame else iter(()), lookup_lines=False)
    stack.reverse()
    return stack


def _is_importing(thread: int) -> bool:
    return any(call.filename.startswith("<frozen importlib") for call in calls_of(thread))


runtime = Runtime()
runtime.register_fork_hook()
