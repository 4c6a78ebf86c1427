"""Amazon S3, and services that speak its protocol."""

import base64
import hashlib
import io
import os
import zlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import boto3
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from botocore.session import Session

from headrace.compat.botocore import is_hooked, load_certificates_once
from headrace.errors import HeadraceError
from headrace.storage.options import S3_ANY_REQUEST, S3_CLIENT, S3_OBJECT, S3_SESSION, S3_UPLOAD, Options, switch
from headrace.storage.store import FileInfo
from headrace.storage.stores.buckets import BUCKET_NAME, BucketStore, Page
from headrace.storage.stores.presigned import Answer, PresignedReads
from headrace.storage.stores.remote import range_header
from headrace.storage.stores.retries import Cause, Fault
from headrace.system.threads import REQUESTS_IN_FLIGHT

T = TypeVar("T")

_LARGEST_PUT = 5 * 10**9

_THROTTLED = (
    "BandwidthLimitExceeded EC2ThrottledException LimitExceededException PriorRequestNotComplete "
    "ProvisionedThroughputExceededException RequestLimitExceeded RequestThrottled RequestThrottledException SlowDown "
    "ThrottledException Throttling ThrottlingException TooManyRequestsException TransactionInProgressException"
)
# Codes whose HTTP status misleads.
_BY_CODE = {
    **dict.fromkeys(["ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"], Cause.EXPIRED),
    **dict.fromkeys(["ConditionalRequestConflict", "OperationAborted", *_THROTTLED.split()], Cause.BUSY),
    **dict.fromkeys(["RequestTimeout", "RequestTimeoutException", "IncompleteBody", "BadDigest"], Cause.BUSY),
    **dict.fromkeys(["XAmzContentSHA256Mismatch", "XAmzContentChecksumMismatch"], Cause.BUSY),
    **dict.fromkeys(["InvalidObjectState", "RequestTimeTooSkewed"], Cause.REFUSED),
    "InvalidToken": Cause.DENIED,
}
_BY_TYPE: list[tuple[Any, Cause]] = [
    (exceptions.CredentialRetrievalError | exceptions.TokenRetrievalError | exceptions.SSOError, Cause.EXPIRED),
    (exceptions.ConnectionError | urllib3.exceptions.ConnectTimeoutError, Cause.UNREACHABLE),
    (exceptions.HTTPClientError | exceptions.IncompleteReadError | exceptions.FlexibleChecksumError, Cause.BROKEN),
    (urllib3.exceptions.HTTPError | ResponseParserError | ConnectionError | TimeoutError, Cause.BROKEN),
]
_UNKNOWN_HEADER_CODES = ("InvalidArgument", "InvalidRequest", "NotImplemented")
# From boto3 1.36, uploads would end in a trailer, which some services refuse and others store as data.
_NO_CHECKSUMS = dict.fromkeys(["request_checksum_calculation", "response_checksum_validation"], "when_required")


@dataclass
class _Client:
    boto: Any
    presigned: PresignedReads
    knows_checksums: bool = True

    def with_checksum(self, send: Callable[..., T], checksum: Callable[[], Any], older: Callable[[], Any] = dict) -> T:
        """Send with the arguments from `checksum`. Services from before those headers get the `older` ones."""
        if self.knows_checksums:
            try:
                return send(**checksum())
            except exceptions.ClientError as error:
                if error.response.get("Error", {}).get("Code") not in _UNKNOWN_HEADER_CODES:
                    raise
        answer = send(**older())
        self.knows_checksums = False
        return answer


@cache
def _models(search_path: str | None) -> Any:
    """Parsing botocore's descriptions of services takes a fifth of a second. They are data, so forks share them."""
    return create_loader(search_path)


class S3Store(BucketStore):
    _access_advice = (
        "Check the AWS credentials and their permissions: without s3:ListBucket, a missing file is denied too. "
        'For a public bucket, pass storage_options={"anonymous": True}, and if the requester pays, '
        '{"RequestPayer": "requester"}.'
    )
    _bucket_pattern = rf"arn:[\w-]+:s3[\w-]*:[\w-]*:\d+:(outpost[/:][\w-]+[/:])?accesspoint[/:][\w.-]+|{BUCKET_NAME}"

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
        config = Config(
            connect_timeout=stall,
            read_timeout=stall,
            max_pool_connections=4 * REQUESTS_IN_FLIGHT,
            **{key: value for key, value in _NO_CHECKSUMS.items() if key in Config.OPTION_DEFAULTS},
        )
        config = config.merge(self._options.get("config", Config())).merge(Config(retries={"total_max_attempts": 1}))
        if self._anonymous:
            config = config.merge(Config(signature_version=UNSIGNED))
        core = Session()
        core.register_component("data_loader", _models(os.environ.get("AWS_DATA_PATH")))
        session = boto3.Session(botocore_session=core, **self._given(S3_SESSION))
        make = partial(session.client, "s3", **self._given(S3_CLIENT) | {"config": config})
        load_certificates_once(client := make())
        # Left alone, boto3 presigns with an old signature in some regions.
        signer = partial(make, config=Config(signature_version="s3v4").merge(config))
        verify = self._options.get("verify", core.get_config_variable("ca_bundle"))
        reads = PresignedReads(lambda region: signer(region_name=region), session.get_credentials, verify, stall)
        return _Client(client, reads)

    def _diagnose(self, error: Exception) -> Fault:
        if isinstance(error, exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            code, words = (str(error.response.get("Error", {}).get(key, "")) for key in ("Code", "Message"))
            cause = Cause.BUSY if code == "400" else _BY_CODE.get(code.removeprefix("KMS."))
            return Fault.of_status(status, code, cause, self._without_secrets(words))
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return self._no_credentials()
        if isinstance(error, RuntimeError) and "expired" in str(error):
            return Fault(Cause.EXPIRED, "the renewed credentials have expired too")
        cause = next((cause for kinds, cause in _BY_TYPE if isinstance(error, kinds)), Cause.REFUSED)
        return Fault(cause, type(error).__name__)

    def _get(self, client: _Client, name: str, start: int, stop: int | None, version: str | None) -> bytes:
        arguments, wanted = self._object(name), range_header(start, stop)

        def through_boto3(**more: str) -> Answer:
            found = client.boto.get_object(**arguments, **more, **({"Range": wanted} if wanted else {}))
            with closing(found["Body"]) as body:
                return Answer(body.read(), found.get("ETag"), found.get("ContentRange"))

        if not wanted and version is None:
            answer = client.with_checksum(through_boto3, lambda: {"ChecksumMode": "ENABLED"})
        else:  # A mock or a tracer must see every request.
            answer = through_boto3() if is_hooked() else client.presigned.get(arguments, wanted, through_boto3)
        if version not in (None, answer.version):
            raise self.replaced(name)
        if not (answer.span or "bytes 0-").startswith(f"bytes {start}-"):
            raise Fault(Cause.REFUSED, "the service does not honour byte ranges")
        return answer.content if stop is None else answer.content[: stop - start]

    def _head(self, client: _Client, name: str) -> FileInfo:
        try:
            answer = client.boto.head_object(**self._object(name))
        except exceptions.ClientError as error:
            # The answer to HEAD has no body. A GET says whether a token has expired, or a key is lacking.
            if error.response.get("Error", {}).get("Code") == "400":
                client.boto.get_object(**self._object(name), Range="bytes=0-0")["Body"].close()
            raise
        return FileInfo(name, answer["ContentLength"], answer["ETag"])

    def _page(self, client: _Client, prefix: str, token: str | None, *, recursive: bool) -> Page:
        arguments = ({"ContinuationToken": token} if token else {}) | ({} if recursive else {"Delimiter": "/"})
        arguments |= self._given(S3_ANY_REQUEST)
        answer = client.boto.list_objects_v2(Bucket=self._bucket, Prefix=prefix, **arguments)
        files = [FileInfo(each["Key"], each["Size"], each["ETag"]) for each in answer.get("Contents", [])]
        folders = [each["Prefix"] for each in answer.get("CommonPrefixes", [])]
        return Page(files, folders, answer.get("NextContinuationToken"))

    def _put(self, client: _Client, name: str, data: bytes | memoryview, **condition: str) -> None:
        def put(**checksum: str) -> None:
            client.boto.put_object(**self._object(name, S3_UPLOAD), Body=io.BytesIO(data), **checksum, **condition)

        if len(data) > _LARGEST_PUT and not condition:
            more = self._given(S3_ANY_REQUEST, S3_OBJECT, S3_UPLOAD)
            client.boto.upload_fileobj(io.BytesIO(data), self._bucket, self._prefix + name, more)
            return
        client.with_checksum(
            put,
            lambda: {"ChecksumAlgorithm": "CRC32", "ChecksumCRC32": _base64(zlib.crc32(data).to_bytes(4, "big"))},
            lambda: {"ContentMD5": _base64(hashlib.md5(data, usedforsecurity=False).digest())},
        )

    def _put_if(self, client: _Client, name: str, data: bytes, expected: str | None) -> None:
        if expected is None:
            return self._put(client, name, data, IfNoneMatch="*")
        # Ceph and DigitalOcean take the ETag only without its quotes.
        for spelling in dict.fromkeys([expected, expected.strip('"')]):
            try:
                return self._put(client, name, data, IfMatch=spelling)
            except exceptions.ClientError as error:
                if self._diagnose(error).cause is not Cause.CHANGED or self._head(client, name).version != expected:
                    raise
        raise Fault(Cause.UNSUPPORTED, "the service refuses a condition that holds")

    def _remove(self, client: _Client, name: str) -> None:
        client.boto.delete_object(Bucket=self._bucket, Key=self._prefix + name, **self._given(S3_ANY_REQUEST))

    def _object(self, name: str, *more: tuple[str, ...]) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + name, **self._given(S3_ANY_REQUEST, S3_OBJECT, *more)}


def _base64(digest: bytes) -> str:
    return base64.b64encode(digest).decode()
