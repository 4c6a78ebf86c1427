"""Amazon S3, and services that speak its protocol."""

import io
import os
from functools import cache
from typing import Any, NamedTuple

import boto3
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from botocore.session import Session

from headrace.compat.botocore import is_hooked, load_certificates_once
from headrace.errors import HeadraceError
from headrace.storage.options import S3_CLIENT, S3_SESSION, Options, switch
from headrace.storage.store import FileInfo
from headrace.storage.stores.remote import BucketStore, Page, range_header
from headrace.storage.stores.retries import Cause, Fault
from headrace.storage.stores.s3_ranges import RangeGetter
from headrace.system.threads import REQUESTS_IN_FLIGHT

_LARGEST_PUT = 5 * 10**9

# Codes whose HTTP status misleads.
_BY_CODE = {
    **dict.fromkeys(["ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"], Cause.EXPIRED),
    **dict.fromkeys(["ConditionalRequestConflict", "OperationAborted", "SlowDown", "Throttling"], Cause.BUSY),
    **dict.fromkeys(["RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"], Cause.BUSY),
    "XAmzContentChecksumMismatch": Cause.BUSY,
    "InvalidToken": Cause.DENIED,
}
_BY_TYPE: list[tuple[Any, Cause]] = [
    (exceptions.CredentialRetrievalError | exceptions.TokenRetrievalError | exceptions.SSOError, Cause.EXPIRED),
    (exceptions.ConnectionError, Cause.UNREACHABLE),
    (exceptions.HTTPClientError | exceptions.IncompleteReadError | exceptions.FlexibleChecksumError, Cause.BROKEN),
    (urllib3.exceptions.HTTPError | ResponseParserError | ConnectionError | TimeoutError, Cause.BROKEN),
]


class _Client(NamedTuple):
    boto: Any
    ranges: RangeGetter


@cache
def _models(search_path: str | None) -> Any:
    """Parsing botocore's descriptions of services takes a fifth of a second. They are data, so forks share them."""
    return create_loader(search_path)


class S3Store(BucketStore):
    _access_advice = (
        "Check the AWS credentials and their permissions: without s3:ListBucket, a missing file is denied too. "
        'For a public bucket, pass storage_options={"anonymous": True}.'
    )

    def __init__(self, url: str, options: Options) -> None:
        super().__init__(url, options)
        self._anonymous = switch(options, "anonymous")
        if not isinstance(options.get("config", Config()), Config):
            raise HeadraceError("storage_options['config'] must be a botocore.config.Config.")
        if not str(options.get("endpoint_url", "http://")).startswith(("http://", "https://")):
            raise HeadraceError("storage_options['endpoint_url'] must start with http:// or https://.")

    def suits_prefetcher(self) -> bool:
        return not is_hooked()

    def _connect(self) -> _Client:
        stall = self._retries.stall_seconds
        config = Config(connect_timeout=stall, read_timeout=stall, max_pool_connections=4 * REQUESTS_IN_FLIGHT)
        config = config.merge(self._options.get("config", Config())).merge(Config(retries={"total_max_attempts": 1}))
        if self._anonymous:
            config = config.merge(Config(signature_version=UNSIGNED))
        core = Session()
        core.register_component("data_loader", _models(os.environ.get("AWS_DATA_PATH")))
        session = boto3.Session(
            botocore_session=core, **{key: self._options[key] for key in S3_SESSION if key in self._options}
        )
        arguments = {key: self._options[key] for key in S3_CLIENT if key in self._options}
        client = session.client("s3", **arguments | {"config": config})
        load_certificates_once(client)
        return _Client(client, RangeGetter(client, session.get_credentials))

    def _diagnose(self, error: Exception) -> Fault:
        if isinstance(error, exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            code = str(error.response.get("Error", {}).get("Code"))
            # The answer to HEAD has no body, so an expired token shows only as a bare 400.
            return Fault.of_status(status, code, Cause.EXPIRED if code == "400" else _BY_CODE.get(code))
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return self._no_credentials()
        if isinstance(error, RuntimeError) and "expired" in str(error):
            return Fault(Cause.EXPIRED, "the renewed credentials have expired too")
        cause = next((cause for kinds, cause in _BY_TYPE if isinstance(error, kinds)), Cause.REFUSED)
        return Fault(cause, type(error).__name__)

    def _get(self, client: _Client, name: str, start: int, stop: int | None, version: str | None) -> bytes:
        if wanted := range_header(start, stop):
            answer = client.ranges.get(self._bucket, self._prefix + name, wanted)
        else:
            answer = client.boto.get_object(**self._object(name))
        try:
            if version not in (None, answer.get("ETag")):
                raise self.replaced(name)
            if wanted and not answer.get("ContentRange", "bytes 0-").startswith(f"bytes {start}-"):
                raise Fault(Cause.REFUSED, "the service does not honour byte ranges")
            data: bytes = answer["Body"].read()
            return data if stop is None else data[: stop - start]
        finally:
            answer["Body"].close()

    def _head(self, client: _Client, name: str) -> FileInfo:
        answer = client.boto.head_object(**self._object(name))
        return FileInfo(name, answer["ContentLength"], answer["ETag"])

    def _page(self, client: _Client, *, token: str | None, recursive: bool) -> Page:
        arguments = ({"ContinuationToken": token} if token else {}) | ({} if recursive else {"Delimiter": "/"})
        answer = client.boto.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, **arguments)
        files = [FileInfo(each["Key"], each["Size"], each["ETag"]) for each in answer.get("Contents", [])]
        return Page(files, answer.get("NextContinuationToken"))

    def _put(self, client: _Client, name: str, data: bytes | memoryview) -> None:
        if len(data) > _LARGEST_PUT:
            client.boto.upload_fileobj(io.BytesIO(data), **self._object(name))
        else:
            client.boto.put_object(**self._object(name), Body=io.BytesIO(data))

    def _put_if(self, client: _Client, name: str, data: bytes, expected: str | None) -> None:
        condition = {"IfNoneMatch": "*"} if expected is None else {"IfMatch": expected}
        client.boto.put_object(**self._object(name), Body=io.BytesIO(data), **condition)

    def _remove(self, client: _Client, name: str) -> None:
        client.boto.delete_object(**self._object(name))

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}
