"""Reads from S3 through presigned URLs, for a third of the processor time that `get_object` takes.

boto3 signs an object's URL once, and its ranges are then plain GETs. A request that is refused is left to boto3, which
knows what to make of it.
"""

import os
import re
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from botocore.httpsession import get_cert_path

from headrace.storage.stores.retries import Cause, Fault
from headrace.storage.stores.web import Connections, trusting

# boto3 renews credentials ten minutes before they expire, so a URL that is used for less does not outlive them.
_SECONDS_IN_USE, _SECONDS_VALID = 240, 1200
_MOST_URLS = 8192
_MOST_FAILURES = 4
_LONGEST_ERROR_BYTES = 1 << 16


class Answer(NamedTuple):
    content: bytes
    version: str | None
    span: str | None
    """Its `Content-Range`."""


class PresignedReads:
    def __init__(self, signer: Callable[[str | None], Any], verify: bool | str | None, timeout: float) -> None:
        """`signer` makes a client that signs for a region, or for the usual one."""
        self._signer, self._verify, self._timeout = signer, verify, timeout
        self._clients: dict[str | None, Any] = {}
        self._signed = lru_cache(_MOST_URLS)(self._sign)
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
        url, headers = self._signed(tuple(arguments.items()), region, int(time.time() // _SECONDS_IN_USE))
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
        return None

    def _sign(self, arguments: tuple[Any, ...], region: str | None, _: int) -> tuple[str, dict[str, str]]:
        """The URL, and the headers that its signature covers, such as those of SSE-C."""
        url = self._client_for(region).generate_presigned_url("get_object", dict(arguments), _SECONDS_VALID)
        return url, dict(self._last.headers)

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
