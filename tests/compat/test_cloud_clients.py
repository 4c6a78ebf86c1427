"""The private names that headrace uses of botocore and of Google's client still exist, and still do their jobs."""

import ssl
from functools import wraps

import boto3
import botocore
import pytest
import requests
from botocore import handlers

from headrace.compat import botocore as private
from headrace.compat.google import session_of
from tests.servers import S3_LOGIN


def test_a_client_has_its_tls_context():
    client = boto3.client("s3", endpoint_url="https://127.0.0.1:1", **S3_LOGIN)
    assert isinstance(private.tls_context_of(client), ssl.SSLContext)


@pytest.mark.parametrize(("owner", "name"), private.PATCHED_METHODS)
def test_a_wrapped_method_is_a_hook(monkeypatch, owner, name):
    assert not private.is_hooked()
    original = vars(owner)[name]
    monkeypatch.setattr(owner, name, wraps(original)(lambda *arguments: original(*arguments)))
    assert private.is_hooked()


def test_a_handler_for_every_session_is_a_hook(monkeypatch):
    monkeypatch.setattr(handlers, "BUILTIN_HANDLERS", [*handlers.BUILTIN_HANDLERS, ("before-send", lambda **_: None)])
    assert private.is_hooked()


def test_an_initializer_is_a_hook():
    botocore.register_initializer(id)
    try:
        assert private.is_hooked()
    finally:
        botocore.unregister_initializer(id)


def test_googles_client_has_its_session_and_its_bucket_cache():
    client = pytest.importorskip("google.cloud.storage").Client.create_anonymous_client()
    assert isinstance(session_of(client), requests.Session)
    assert "_bucket_metadata_cache" in vars(client)
