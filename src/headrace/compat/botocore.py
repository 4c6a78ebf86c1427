"""botocore's private names. headrace still works where one has gone."""

import threading
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any

import botocore
from botocore import handlers
from botocore.client import BaseClient
from botocore.endpoint import Endpoint
from botocore.httpsession import URLLib3Session

PATCHED_METHODS = ((BaseClient, "_make_api_call"), (Endpoint, "make_request"), (URLLib3Session, "send"))
"""What tracers such as OpenTelemetry, and `unittest.mock`, replace."""


def is_hooked() -> bool:
    """Whether another library, such as moto, steps into this process's requests."""
    methods = [vars(owner)[name] for owner, name in PATCHED_METHODS if name in vars(owner)]
    # A wrapper takes the name and the module of what it wraps, but not its globals.
    if any(type(each) is not FunctionType or each.__globals__.get("__package__") != "botocore" for each in methods):
        return True
    return bool(getattr(botocore, "_INITIALIZERS", ())) or not all(map(_is_own, handlers.BUILTIN_HANDLERS))


def _is_own(registration: tuple[Any, ...]) -> bool:
    return str(getattr(registration[1], "__module__", "")).startswith("botocore.")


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
