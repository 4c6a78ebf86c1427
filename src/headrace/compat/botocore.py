"""botocore's private names. Each only saves time, so headrace still works where one has gone."""

import threading
from contextlib import suppress
from functools import cache
from typing import Any


def connections_of(client: Any) -> Any | None:
    """What sends a client's prepared requests."""
    with suppress(AttributeError):
        return client._endpoint.http_session
    return None


def tls_context_of(client: Any) -> Any | None:
    with suppress(AttributeError, KeyError):
        return client._endpoint.http_session._manager.connection_pool_kw["ssl_context"]
    return None


def load_certificates_once(client: Any) -> None:
    """urllib3 loads them into a shared TLS context again for each connection, which costs as much as ten requests."""
    context = tls_context_of(client)
    if context is None:
        return
    load, lock = cache(context.load_verify_locations), threading.Lock()

    def load_in_turn(*places: Any, **named: Any) -> None:
        with lock:
            load(*places, **named)

    context.load_verify_locations = load_in_turn
