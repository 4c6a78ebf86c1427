"""What may be written down of `storage_options` and URLs."""

import copy
import re
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_OPTIONS = ("storage_options", "session_options")
# A list of what may stay, so that an option that is added later is safe by default.
_HARMLESS_OPTIONS = {
    *("anonymous", "retry_seconds", "stall_seconds", "slow_mount"),
    *("endpoint_url", "profile_name", "region_name", "verify", "project", "user_project", "kms_key_name"),
    *("RequestPayer", "ExpectedBucketOwner", "ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled"),
    *("SSECustomerAlgorithm", "account_name", "account_url"),
}
_LOCATIONS = ("input_dir", "train", "val", "test", "predict", "endpoint_url", "account_url")
_URL = re.compile(r"(https?://)(?:[^/?#]*@)?([^?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_SIGNED = re.compile(r"[?&][^=&]*(sig|token|key|secret|credential|auth|password)[^=&]*=", re.IGNORECASE)
_PROSE = re.compile(r"""[('"]{0,2}((s3:|x-amz-)?[A-Za-z][A-Za-z.:'-]{0,29}(32)?|\d{1,4}|S3)[)'",.:;]{0,3}""")
_MOST_CHARACTERS_SAID = 400


def redacted(value: Any, name: Any = None, *, every_query: bool = False) -> Any:
    """The value of the argument `name` without secret options, logins and signatures. The same object if it has none.

    A location loses its whole query. Any other URL keeps a query that does not look signed, unless `every_query`.
    """
    if isinstance(value, str) and (url := _URL.fullmatch(value)):
        keeps_query = not (every_query or name in _LOCATIONS or _SIGNED.search(url[3]))
        bare = url[1] + url[2] + (url[3] if keeps_query else "")
        return value if bare == value else bare
    if isinstance(value, Namespace):
        attributes = redacted(vars(value), name, every_query=every_query)
        if attributes is not vars(value):
            value = copy.copy(value)
            vars(value).clear()
            vars(value).update(attributes)
        return value
    if isinstance(value, Mapping):
        items = {}
        for key in value:
            with suppress(Exception):  # A config may have values that are yet to be given.
                items[key] = value[key]
        keys = [key for key in items if name not in _OPTIONS or key in _HARMLESS_OPTIONS]
        kept = {key: redacted(items[key], key, every_query=every_query) for key in keys}
        return value if len(kept) == len(items) and all(kept[key] is items[key] for key in keys) else kept
    if type(value) in (list, tuple):
        parts = [redacted(each, name, every_query=every_query) for each in value]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)
    return value


def plain_words(said: str, options: Mapping[str, Any]) -> str:
    """What a service said, without whatever is not prose: its errors may quote keys, tokens and signed addresses."""
    secrets = [each for key, each in options.items() if key not in _HARMLESS_OPTIONS and isinstance(each, str) and each]
    words = said[:_MOST_CHARACTERS_SAID].split()
    kept = (word if _PROSE.fullmatch(word) and not any(each in word for each in secrets) else "..." for word in words)
    return re.sub(r"\.{3}( \.{3})+", "...", " ".join(kept)).strip(". ")
