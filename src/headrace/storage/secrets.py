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
    *("endpoint_url", "profile_name", "region_name", "verify", "project"),
}
_LOCATIONS = ("input_dir", "train", "val", "test", "predict", "endpoint_url")
_URL = re.compile(r"(https?://)(?:[^/?#]*@)?([^?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_SIGNED = re.compile(r"[?&][^=&]*(sig|token|key|secret|credential|auth|password)[^=&]*=", re.IGNORECASE)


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
