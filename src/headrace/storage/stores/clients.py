"""Each process's own clients. Stores hold none, so they can be pickled, and a forked child can't use its parent's."""

import os
import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

_MAX_CLIENTS = 32
_FORK_PATIENCE_SECONDS = 10

# `connect` is kept with its client. It holds the options, whose addresses may be part of the key.
_clients: dict[Hashable, tuple[Any, Callable[[], Any]]] = {}
_inherited: list[Any] = []
_making = threading.Lock()
_forking = threading.local()


def client_for(key: Hashable, connect: Callable[[], Any]) -> Any:
    """Stores with equal keys share a client, since one takes a tenth of a second and megabytes to make."""
    if found := _clients.get(key):
        return found[0]
    with _making:
        if key not in _clients:
            if len(_clients) >= _MAX_CLIENTS:
                del _clients[next(iter(_clients))]
            _clients[key] = connect(), connect
        return _clients[key][0]


def discard_client(key: Hashable, client: Any) -> None:
    """Have the next request look for credentials afresh, unless another thread has seen to that."""
    with _making:
        if key in _clients and _clients[key][0] is client:
            del _clients[key]


def load_certificates_once(context: Any) -> None:
    """urllib3 loads them into a shared TLS context again for each connection, which costs as much as ten requests."""
    load, lock = cache(context.load_verify_locations), threading.Lock()

    def load_in_turn(*places: Any, **named: Any) -> None:
        with lock:
            load(*places, **named)

    context.load_verify_locations = load_in_turn


def _before_fork() -> None:
    # Making a client imports modules. A child forked in the middle of that would wait on their locks for ever.
    _forking.holds_lock = _making.acquire(timeout=_FORK_PATIENCE_SECONDS)


def _in_parent() -> None:
    if getattr(_forking, "holds_lock", False):
        _making.release()


def _in_child() -> None:
    global _making
    _making = threading.Lock()
    # Kept for ever: closing a pool takes locks that the parent's threads may have held.
    _inherited.extend(_clients.values())
    _clients.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
