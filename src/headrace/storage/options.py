"""What `storage_options` may hold."""

import math
from collections.abc import Mapping
from typing import Any

from headrace.errors import HeadraceError, brief

Options = Mapping[str, Any]

S3_SESSION = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "profile_name", "region_name")
S3_CLIENT = ("endpoint_url", "verify", "config")
S3_ANY_REQUEST = ("RequestPayer", "ExpectedBucketOwner")
S3_OBJECT = ("SSECustomerAlgorithm", "SSECustomerKey")
S3_UPLOAD = ("ServerSideEncryption", "SSEKMSKeyId", "SSEKMSEncryptionContext", "BucketKeyEnabled")
GCS_CLIENT = ("project", "credentials", "client_options")
GCS_OBJECT = ("encryption_key", "kms_key_name")

# One call can name several kinds of store, so each passes over the options of the others.
_KNOWN = (
    *("anonymous", "retry_seconds", "stall_seconds", "slow_mount", "headers", "token"),
    *(*S3_SESSION, *S3_CLIENT, *S3_ANY_REQUEST, *S3_OBJECT, *S3_UPLOAD),
    *(*GCS_CLIENT, *GCS_OBJECT, "user_project"),
    *("account_name", "account_url", "connection_string", "credential"),
)


def as_options(given: Any) -> dict[str, Any]:
    """A copy, without the options that are None. No message here shows a value, which may be a secret."""
    if given is not None and not isinstance(given, Mapping):
        raise HeadraceError(f"storage_options must be a dict, but is a {type(given).__name__}.")
    return {key: value for key, value in (given or {}).items() if value is not None}


def refuse_unknown(options: Options) -> None:
    if unknown := [key for key in options if key not in _KNOWN]:
        raise HeadraceError(f"storage_options has no {brief(unknown[0])}. It takes {', '.join(_KNOWN)}.")


def seconds(options: Options, key: str, default: float) -> float:
    value = options.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise HeadraceError(f"storage_options[{key!r}] must be a number of seconds above 0.")
    return float(value)


def switch(options: Options, key: str) -> bool | None:
    value = options.get(key)
    if value is not None and not isinstance(value, bool):
        raise HeadraceError(f"storage_options[{key!r}] must be True or False.")
    return value
