"""Plain GETs over urllib3, for web servers and for signed addresses."""

import base64
import logging
import re
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import urllib3

from headrace.system.threads import REQUESTS_IN_FLIGHT

# urllib3 logs the addresses that it asks for, and ours may be signed.
_requesting = ContextVar("requesting", default=False)
for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(lambda record: not _requesting.get())


class Connections:
    """Pools that many threads can share. Without `proxies`, those of the environment apply."""

    def __init__(self, context: ssl.SSLContext, proxies: Mapping[str, str] | None = None) -> None:
        # Without a context to share, each connection would load the certificates again.
        shared: dict[str, Any] = {"maxsize": 4 * REQUESTS_IN_FLIGHT, "ssl_context": context}
        shared["cert_reqs"] = context.verify_mode
        self._direct, self._proxied = urllib3.PoolManager(**shared), {}
        self._is_exempt = cache(urllib.request.proxy_bypass) if proxies is None else lambda _: False
        for scheme, proxy in (urllib.request.getproxies() if proxies is None else proxies).items():
            if scheme in ("http", "https"):
                proxy = proxy if "://" in proxy else f"http://{proxy}"
                login = basic_login("Proxy-Authorization", urlsplit(proxy))
                self._proxied[scheme] = urllib3.ProxyManager(proxy, proxy_headers=login, **shared)

    @contextmanager
    def get(self, address: str, headers: Mapping[str, str], timeout: float) -> Iterator[Any]:
        """The answer, whatever its status, with its body unread."""
        parts, token = urlsplit(address), _requesting.set(True)
        is_proxied = parts.scheme in self._proxied and not self._is_exempt(parts.netloc)
        try:
            answer = (self._proxied[parts.scheme] if is_proxied else self._direct).urlopen(
                "GET",
                address,
                headers={"Accept-Encoding": "identity", **headers},
                redirect=False,
                retries=False,
                preload_content=False,
                decode_content=False,
                enforce_content_length=True,
                timeout=timeout,
            )
        finally:
            _requesting.reset(token)
        try:
            yield answer
        finally:
            # A connection that was read to the end is back in its pool already, and stays open.
            answer.close()
            answer.release_conn()


def trusting(certificates: str | None = None) -> ssl.SSLContext:
    """A context that trusts the certificates in this file, or else the system's."""
    context: ssl.SSLContext = urllib3.util.ssl_.create_urllib3_context()
    if certificates:
        context.load_verify_locations(certificates)
    else:
        context.load_default_certs()
    return context


def basic_login(header: str, parts: SplitResult) -> dict[str, str]:
    if parts.username is None:
        return {}
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return {header: f"Basic {base64.b64encode(login.encode()).decode()}"}


def seconds_to_wait(headers: Mapping[str, str]) -> int:
    """From `Retry-After`, or from a `RateLimit` that is used up, as the Hub sends."""
    used_up = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})", headers.get("RateLimit", ""))
    found = used_up or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    return int(found[1]) if found else 0
