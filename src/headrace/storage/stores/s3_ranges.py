"""Ranged GETs from S3, for a third of the processor time that `get_object` takes.

boto3 works out the endpoint, region and headers anew for each request, and holds the interpreter meanwhile. Here it
does so once for a bucket. Later requests copy that one, and use botocore's own credentials, signer and connections.
Whatever is unusual, such as a refusal or another kind of signature, is left to boto3. So is every request once
something else has hooked botocore: a mock or a tracer must see them all.
"""

import re
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.response import StreamingBody

from headrace.compat.botocore import connections_of, is_hooked
from headrace.storage.stores.retries import Cause, Fault

_BEFORE_SEND = "before-send.s3.GetObject"
_MOST_TRIES = 4
_PLAIN_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^/]+/\d+/([^/]+)/s3/aws4_request,")


class _Route(NamedTuple):
    address: str
    """What comes before an object's key."""
    region: str | None
    """None for requests that are not signed."""
    agent: str


class RangeGetter:
    def __init__(self, client: Any, credentials: Callable[[], Any]) -> None:
        self._client, self._credentials = client, credentials
        self._connections = connections_of(client)
        self._routes: dict[str, _Route | None] = {}
        self._tries: Counter[str] = Counter()
        """For each bucket, the routes taken from boto3 since a copy last worked."""
        self._last = threading.local()
        client.meta.events.register(_BEFORE_SEND, self._note)

    def get(self, bucket: str, key: str, wanted: str) -> Any:
        """The `Body`, `ETag` and `ContentRange` of `get_object`, for the Range header `wanted`."""
        if is_hooked():
            return self._client.get_object(Bucket=bucket, Key=key, Range=wanted)
        if route := self._routes.get(bucket):
            try:
                answer = self._copy(route, key, wanted)
            except Exception:
                self._routes[bucket] = None  # boto3 makes the retry, in case only copies fail.
                raise
            if answer:
                self._tries[bucket] = 0
                return answer
        answer = self._client.get_object(Bucket=bucket, Key=key, Range=wanted)
        if self._connections and self._routes.get(bucket) is route:
            self._tries[bucket] += 1
            self._routes[bucket] = _route_of(self._last.request, key) if self._tries[bucket] <= _MOST_TRIES else None
        return answer

    def _note(self, request: Any, **_: Any) -> None:
        self._last.request = request

    def _copy(self, route: _Route, key: str, wanted: str) -> dict[str, Any] | None:
        """None if it is refused."""
        assert self._connections
        headers = {"Range": wanted, "User-Agent": route.agent}
        request = AWSRequest("GET", route.address + _quoted(key), headers, stream_output=True)
        if route.region:
            S3SigV4Auth(self._credentials().get_frozen_credentials(), "s3", route.region).add_auth(request)
        answer = self._connections.send(request.prepare())
        body = StreamingBody(answer.raw, answer.headers.get("Content-Length"))
        if answer.status_code in (200, 206):
            span = answer.headers.get("Content-Range", "bytes 0-")
            return {"Body": body, "ETag": answer.headers.get("ETag"), "ContentRange": span}
        body.close()
        if (fault := Fault.of_status(answer.status_code)).cause in (Cause.BUSY, Cause.BROKEN):
            raise fault  # A service in trouble is not asked again at once.
        return None


def _route_of(request: Any, key: str) -> _Route | None:
    login, agent = (_text(request.headers.get(name, "")) for name in ("Authorization", "User-Agent"))
    signature = _PLAIN_SIGNATURE.match(login)
    if (login and not signature) or not request.url.endswith(f"/{_quoted(key)}"):
        return None
    return _Route(request.url.removesuffix(_quoted(key)), signature[1] if signature else None, agent)


def _quoted(key: str) -> str:
    return quote(key, safe="/~")


def _text(header: str | bytes) -> str:
    return header.decode() if isinstance(header, bytes) else header
