"""The private names of Google's storage client."""

from typing import Any


def session_of(client: Any) -> Any:
    """The `requests.Session` through which a client sends its requests."""
    return client._http


def turn_off_bucket_tracing(client: Any) -> None:
    """Only for tracing, it would ask about the bucket on a thread of its own, which most readers are not allowed to."""
    client._bucket_metadata_cache = None
