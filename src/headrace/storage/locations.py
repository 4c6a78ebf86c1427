"""From a user's path or URL to a store."""

import os
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.storage.options import as_options, refuse_unknown, switch
from headrace.storage.store import Store
from headrace.storage.stores.local import LocalStore
from headrace.storage.stores.mounts import MountStore, SlowMountStore, is_slow_mount

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")

# Imported on first use: the clients are slow to load, and two are extras.
_REMOTE_STORES = {
    "s3": ("s3", "S3Store"),
    "gs": ("gcs", "GcsStore"),
    "az": ("azure", "AzureStore"),
    "http": ("http", "HttpStore"),
    "https": ("http", "HttpStore"),
    "hf": ("hub", "HubStore"),
}

_PACKAGES = {"gs": "google-cloud-storage", "az": "azure-storage-blob azure-identity"}


def open_store(location: Location, storage_options: Mapping[str, Any] | None = None) -> Store:
    """The store for a folder. Nothing is read or created yet."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise HeadraceError(f"Expected a path or URL, but got {brief(location)}.")
    if "\0" in text:
        raise HeadraceError("Expected a path or URL, but got a text with a null character in it.")
    options = as_options(storage_options)
    # `local:` is how LitData's users mark a network drive.
    slow = True if text.startswith("local:") else switch(options, "slow_mount")
    text = re.sub(r"^(local:(//)?|file://)", "", text)
    if scheme := _SCHEME.match(text):
        return _open_remote(scheme[1].lower(), text[scheme.end() :], options)
    if mangled := re.match(r"(s3|gs|az|https?|hf):/", text):
        raise HeadraceError(f"A URL starts with {mangled[0]}/. Give it as a string: pathlib.Path drops one slash.")
    # Absolute, because workers and launchers may run in another directory.
    root = Path(os.path.expanduser(text)).absolute()
    if slow or is_slow_mount(root):
        return MountStore(root) if slow is False else SlowMountStore(root, options)
    return LocalStore(root)


def _open_remote(scheme: str, rest: str, options: dict[str, Any]) -> Store:
    if scheme not in _REMOTE_STORES:
        known = ", ".join(f"{each}://" for each in _REMOTE_STORES)
        raise HeadraceError(f"headrace can't open {scheme}:// locations. Give a local folder, or one of {known}.")
    refuse_unknown(options)
    module, name = _REMOTE_STORES[scheme]
    try:
        store: Store = getattr(import_module(f"headrace.storage.stores.{module}"), name)(f"{scheme}://{rest}", options)
    except ImportError as error:
        if scheme not in _PACKAGES:
            raise
        raise HeadraceError(f"{scheme}:// locations need their client: pip install {_PACKAGES[scheme]}") from error
    return store
