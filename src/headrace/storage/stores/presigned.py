"""Reads from S3 through presigned URLs, for a third of the processor time that `get_object` takes.

boto3 presigns one URL in a bucket, which settles the endpoint, the region and the headers. Other objects' URLs differ
only in their path and signature. A request that is refused is left to boto3, which knows what to make of it.
"""

import hashlib
import hmac
import os
import re
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from botocore.httpsession import get_cert_path

from headrace.storage.stores.retries import Cause, Fault
from headrace.storage.stores.web import Connections, trusting

# boto3 renews credentials ten minutes before they expire, so a URL that is used for less does not outlive them.
_SECONDS_IN_USE, _SECONDS_VALID = 240, 1200
_MOST_URLS, _ANY_KEY = 8192, "key"
_MOST_FAILURES = 4
_LONGEST_ERROR_BYTES = 1 << 16


class Answer(NamedTuple):
    content: bytes
    version: str | None
    span: str | None
    """Its `Content-Range`."""


class _Template:
    """Signs as the S3 API reference says, in "Authenticating Requests: Using Query Parameters"."""

    def __init__(self, url: str, headers: dict[str, str], secret: str) -> None:
        parts = urlsplit(url)
        query = dict(
            each.partition("=")[::2] for each in parts.query.split("&") if not each.startswith("X-Amz-Signature=")
        )
        scope, names = unquote(query.get("X-Amz-Credential", "")).split("/")[-4:], query.get("X-Amz-SignedHeaders", "")
        values = {name.lower(): value for name, value in headers.items()} | {"host": parts.netloc}
        signed = "".join(f"{name}:{values.get(name)}\n" for name in unquote(names).split(";"))
        in_order = "&".join(map("=".join, sorted(query.items())))
        self.headers, self._origin, self._folder = (
            headers,
            f"{parts.scheme}://{parts.netloc}",
            parts.path[: -len(_ANY_KEY)],
        )
        self._query = parts.query.partition("&X-Amz-Signature=")[0]
        self._after_path = f"\n{in_order}\n{signed}\n{unquote(names)}\nUNSIGNED-PAYLOAD"
        self._before_digest = f"AWS4-HMAC-SHA256\n{query.get('X-Amz-Date')}\n{'/'.join(scope)}\n"
        self._key = reduce(lambda key, part: hmac.digest(key, part.encode(), "sha256"), scope, f"AWS4{secret}".encode())

    def url(self, key: str) -> str:
        path = self._folder + quote(key, safe="/~")
        if not self._query:
            return self._origin + path
        digest = hashlib.sha256(f"GET\n{path}{self._after_path}".encode()).hexdigest()
        signature = hmac.digest(self._key, (self._before_digest + digest).encode(), "sha256").hex()
        return f"{self._origin}{path}?{self._query}&X-Amz-Signature={signature}"


class PresignedReads:
    def __init__(
        self,
        signer: Callable[[str | None], Any],
        credentials: Callable[[], Any],
        verify: bool | str | None,
        timeout: float,
    ) -> None:
        """`signer` makes a client that signs for a region, or for the usual one."""
        self._signer, self._verify, self._timeout = signer, verify, timeout
        self._clients: dict[str | None, Any] = {}
        self._credentials = credentials
        self._signed, self._template = lru_cache(_MOST_URLS)(self._sign), lru_cache(self._make_template)
        self._regions: dict[str, str] = {}
        self._failures: dict[str, int] = {}
        """For each bucket, the requests in a row that only boto3 could make."""
        self._last, self._lock = threading.local(), threading.RLock()
        self._pools: Connections | None = None

    def get(self, arguments: Mapping[str, Any], wanted: str | None, through_boto3: Callable[[], Answer]) -> Answer:
        """`arguments` are those of `get_object`, and `wanted` is a Range header."""
        bucket = arguments["Bucket"]
        failures = self._failures.get(bucket, 0)
        # After an odd count, the last GET broke. boto3 makes the retry, in case only ours fail.
        if failures < 2 * _MOST_FAILURES and failures % 2 == 0:
            try:
                answer = self._get(arguments, wanted)
            except Exception:
                self._failures[bucket] = failures + 1
                raise
            if answer:
                self._failures[bucket] = 0
                return answer
        answer = through_boto3()
        self._failures[bucket] = failures + 2 - failures % 2
        return answer

    def _get(self, arguments: Mapping[str, Any], wanted: str | None) -> Answer | None:
        """None if it is refused."""
        region = self._regions.get(arguments["Bucket"])
        when = region, int(time.time() // _SECONDS_IN_USE)
        if template := self._template(tuple({**arguments, "Key": _ANY_KEY}.items()), *when):
            url, headers = template.url(arguments["Key"]), template.headers
        else:
            url, headers = self._signed(tuple(arguments.items()), *when)
        with self._connections().get(url, headers | ({"Range": wanted} if wanted else {}), self._timeout) as answer:
            if answer.status in (200, 206):
                return Answer(answer.read(), answer.headers.get("ETag"), answer.headers.get("Content-Range"))
            named = re.search(rb"<Region>([\w-]+)</Region>", answer.read(_LONGEST_ERROR_BYTES))
        if (fault := Fault.of_status(answer.status)).cause in (Cause.BUSY, Cause.BROKEN):
            raise fault  # A service in trouble is not asked again at once.
        true_region = answer.headers.get("x-amz-bucket-region") or (named and named[1].decode())
        if true_region and region is None:
            self._regions[arguments["Bucket"]] = true_region
            return self._get(arguments, wanted)
        self._signed.cache_clear()
        self._template.cache_clear()
        return None

    def _sign(self, arguments: tuple[Any, ...], region: str | None, _: int) -> tuple[str, dict[str, str]]:
        """The URL, and the headers that its signature covers, such as those of SSE-C."""
        url = self._client_for(region).generate_presigned_url("get_object", dict(arguments), _SECONDS_VALID)
        return url, dict(self._last.headers)

    def _make_template(self, arguments: tuple[Any, ...], region: str | None, period: int) -> _Template | None:
        """None unless it gives the very URL that boto3 does. boto3 takes half a millisecond for each."""
        url, headers = self._sign(arguments, region, period)
        secret = self._credentials().get_frozen_credentials().secret_key if "X-Amz-Signature=" in url else ""
        template = _Template(url, headers, secret)
        return template if template.url(_ANY_KEY) == url else None

    def _client_for(self, region: str | None) -> Any:
        with self._lock:  # A session can't make two clients at once.
            if region not in self._clients:
                self._clients[region] = self._signer(region)
                self._clients[region].meta.events.register("before-sign.s3.GetObject", self._note)
            return self._clients[region]

    def _note(self, request: Any, **_: Any) -> None:
        self._last.headers = request.headers.items()

    def _connections(self) -> Connections:
        with self._lock:
            if self._pools is None:
                context = trusting(get_cert_path(self._verify or os.environ.get("REQUESTS_CA_BUNDLE", True)))
                if self._verify is False:
                    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                self._pools = Connections(context, self._client_for(None).meta.config.proxies)
            return self._pools
