"""What a store does when requests fail, and what it says."""

import errno
import json
import logging
import socket
import ssl
import subprocess
import threading
import time
import traceback
from collections import Counter
from functools import partial

import google.oauth2.credentials
import pytest
from werkzeug.serving import make_ssl_devcert

from headrace import HeadraceError
from headrace.errors import HeadraceWarning
from headrace.storage.locations import open_store
from headrace.storage.stores import retries
from headrace.storage.stores.local import LocalStore
from tests.storage.web import WebServer, serve_file

DATA = bytes(range(256)) * 400
SECRET = "hunter2"


@pytest.fixture
def faulty(remote_folder, behind_proxy):
    remote_folder.writable().write("file", DATA)
    return behind_proxy(remote_folder)


def whole_report(caught):
    """All that a crash reporter could show, the exceptions that Python hides included."""
    errors, error = [], caught.value
    while error:
        errors.append(error)
        error = error.__cause__ or error.__context__
    return repr(errors) + "".join(line for error in errors for line in traceback.format_exception_only(error))


@pytest.mark.stragglers
@pytest.mark.parametrize("fault", ["502", "503", "429", "reset", "cut", "stall", "expired"])
def test_every_kind_of_request_outlasts_a_fault(bucket_folder, behind_proxy, fault):
    folder, proxy = behind_proxy(bucket_folder)
    store, turns = folder.store(stall_seconds=0.3, retry_seconds=60), Counter()

    def first_try_fails(request):
        turns[request.method, request.path] += 1
        return fault if turns[request.method, request.path] == 1 else None

    proxy.choose = first_try_fails
    store.write("file", DATA)
    assert store.swap("index", b"new", None)
    assert store.read("file") == DATA
    assert store.stat("file").size == len(DATA)
    store.delete("file")
    assert [file.name for file in store.list()] == ["index"]


def test_a_whole_file_that_is_spoilt_on_the_way_is_read_again(bucket_folder, behind_proxy):
    bucket_folder.store().write("file", DATA)
    folder, proxy = behind_proxy(bucket_folder)
    proxy.fail_next("corrupt")
    assert folder.store().read("file") == DATA


def test_a_lasting_fault_ends_in_an_error_that_names_the_file(faulty):
    folder, proxy = faulty
    store = folder.store(retry_seconds=2)
    store.stat("file")
    proxy.choose = lambda request: "502"
    with pytest.raises(HeadraceError, match=rf"read {folder.url}/file: .*\(HTTP 502.*retry_seconds"):
        store.read("file", 0, 10)
    assert 2 < len(proxy.requests) < 15


def test_an_outage_is_ridden_out_and_logged(faulty, monkeypatch, caplog):
    folder, proxy = faulty
    monkeypatch.setattr(retries, "_QUIET_SECONDS", 0.1)
    store = folder.store()
    proxy.choose = lambda request: None if caplog.records else "503"
    with caplog.at_level(logging.INFO, "headrace"):
        assert store.read("file", 0, 10) == DATA[:10]
    failing, well = [record.message for record in caplog.records if record.name == "headrace"]
    assert f"Can't read {folder.url}/file just now (HTTP 503" in failing
    assert int(failing.split()[-3]) > 500
    assert "answers again" in well


@pytest.mark.stragglers
@pytest.mark.parametrize(
    "faults", [["stall"], ["trickle"], ["trickle", "stall"], ["trickle", "cut", "503"]], ids=", ".join
)
def test_another_request_overtakes_stragglers(faulty, faults):
    folder, proxy = faulty
    store = folder.store(stall_seconds=1000)
    for _ in range(8):
        store.read("file", 0, 10)
    proxy.fail_next(*faults)
    assert store.read("file", 0, 50_000) == DATA[:50_000]
    assert [request.fault for request in proxy.requests[-len(faults) - 1 :]] == [*faults, None]


@pytest.mark.stragglers
def test_an_answer_that_trickles_for_ever_has_a_time_limit(http_folder, behind_proxy):
    http_folder.writable().write("file", DATA)
    folder, proxy = behind_proxy(http_folder)
    proxy.choose = lambda request: "trickle"
    with pytest.raises(HeadraceError, match="still fails"):
        folder.store(stall_seconds=0.2, retry_seconds=0.1).read("file", 0, 50_000)


@pytest.mark.parametrize("refusal", ["503", "reset"])
def test_twice_as_many_readers_as_the_service_takes_all_finish(faulty, refusal):
    folder, proxy = faulty
    store, got = folder.store(), []
    store.stat("file")
    proxy.delay, proxy.choose = 0.2, lambda request: refusal if proxy.in_flight > 20 else None
    proxy.hold_until = lambda: any(request.fault for request in proxy.requests)
    readers = [
        threading.Thread(target=lambda at: got.append(store.read("file", at, at + 1)), args=[at]) for at in range(40)
    ]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert sorted(got) == [bytes([at]) for at in range(40)]
    assert refusal in {request.fault for request in proxy.requests}


def test_pauses_grow_and_differ_between_readers(monkeypatch):
    def pauses():
        taken = []

        def attempt():
            if len(taken) < 30:
                raise retries.Fault.of_status(503)

        monkeypatch.setattr(retries, "time", type("Clock", (), {"sleep": taken.append, "monotonic": time.monotonic}))
        retries.Retries({}).persist("read", attempt)
        return taken

    first, second = pauses(), pauses()
    assert first != second
    assert first[0] <= 0.05 < 1 < max(first) <= 15


def test_expired_aws_credentials_are_renewed(s3_folder, behind_proxy, tmp_path, monkeypatch):
    s3_folder.store().write("file", DATA)
    folder, proxy = behind_proxy(s3_folder)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))

    def issue(token):
        login = "aws_access_key_id=testing\naws_secret_access_key=testing-secret"
        (tmp_path / "credentials").write_text(f"[default]\n{login}\naws_session_token={token}\n")

    issue("first")
    store = open_store(folder.url, {"endpoint_url": folder.endpoint})
    for old, new, ask in [
        ("first", "second", partial(store.read, "file")),
        ("second", "third", partial(store.stat, "file")),
    ]:
        proxy.choose = lambda request: None
        answer = ask()
        issue(new)
        proxy.choose = lambda request, old=old: "expired" if request.headers["X-Amz-Security-Token"] == old else None
        assert ask() == answer
        assert [request.headers["X-Amz-Security-Token"] for request in proxy.requests[-2:]] == [old, new]


def test_credentials_that_vanish_for_a_moment_are_waited_for(s3_folder, behind_proxy, tmp_path, monkeypatch):
    s3_folder.store().write("file", DATA)
    folder, proxy = behind_proxy(s3_folder)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    store = open_store(folder.url, {"endpoint_url": folder.endpoint})
    assert store.read("file") == DATA
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(HeadraceError, match='no credentials were found.*"anonymous": True'):
        open_store(folder.url, {"endpoint_url": folder.endpoint}).read("file")
    proxy.fail_next("expired")
    return_of_credentials = threading.Timer(1, monkeypatch.setenv, ["AWS_ACCESS_KEY_ID", "testing"])
    return_of_credentials.start()
    assert store.read("file") == DATA
    return_of_credentials.join()


@pytest.mark.parametrize("refusal", ["expired", "401"])
def test_expired_google_credentials_are_renewed(gcs_folder, behind_proxy, refusal):
    gcs_folder.store().write("file", DATA)
    folder, proxy = behind_proxy(gcs_folder)
    token = json.dumps({"access_token": "second", "expires_in": 3600}).encode()

    def issue(handler):
        handler.rfile.read(int(handler.headers["Content-Length"]))
        handler.answer(200, token)

    with WebServer(issue) as issuer:
        login = {"refresh_token": "dummy", "client_id": "dummy", "client_secret": "dummy", "token_uri": issuer.url}
        store = folder.store(anonymous=False, credentials=google.oauth2.credentials.Credentials("first", **login))
        assert store.read("file") == DATA
        proxy.choose = lambda request: refusal if request.headers["Authorization"] == "Bearer first" else None
        assert store.read("file", 3, 9) == DATA[3:9]
    assert proxy.requests[-1].headers["Authorization"] == "Bearer second"


@pytest.mark.parametrize("fault", ["403", "400", "500", "reset", "expired"])
def test_no_secret_reaches_an_error_or_the_log(faulty, fault, caplog, monkeypatch):
    folder, proxy = faulty
    monkeypatch.setattr(retries, "_QUIET_SECONDS", 0)
    url, options = folder.url, {"retry_seconds": 0.1, "aws_session_token": SECRET, "headers": {"Authorization": SECRET}}
    if folder.scheme == "http":
        url = f"{url.replace('//', f'//me:{SECRET}@')}?signature={SECRET}"
        caplog.set_level(logging.DEBUG)
    store = open_store(url, folder.storage_options | options)
    proxy.choose = lambda request: fault
    with pytest.raises(HeadraceError, match=f"{folder.url}/file") as caught:
        store.read("file", 0, 10)
    assert SECRET not in whole_report(caught) + caplog.text + store.url
    if fault == "403":
        assert "access is denied" in str(caught.value)
        assert len(proxy.requests) == (4 if folder.scheme == "s3" else 2)  # boto3 repeats a refused presigned read.


@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
def test_an_address_that_never_answered_is_given_up_on_soon(scheme, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_CONTACT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        options = {"endpoint_url": endpoint, "client_options": {"api_endpoint": endpoint}, "anonymous": True}
        store = open_store(f"{endpoint}/data?signature={SECRET}" if scheme == "http" else f"{scheme}://data", options)
        with pytest.raises(HeadraceError, match="Check the address") as caught:
            store.read("file")
    assert SECRET not in whole_report(caught)


def test_a_redirect_is_followed_and_the_login_stays_with_its_host(http_folder, behind_proxy):
    http_folder.writable().write("file", DATA)
    target, proxy = behind_proxy(http_folder)
    asked = []

    def redirect(handler):
        asked.append((handler.path, handler.headers["Authorization"], handler.headers["X-Key"]))
        handler.answer(302, headers={"Location": f"{target.url}/file"})

    with WebServer(redirect) as front:
        store = open_store(f"{front.url.replace('//', '//me:pass@')}/data?sig=1", {"headers": {"X-Key": "key"}})
        assert store.read("file", 5, 9) == DATA[5:9]
    assert asked == [("/data/file?sig=1", "Basic bWU6cGFzcw==", "key")]
    assert [(each.headers["Authorization"], each.headers["X-Key"]) for each in proxy.requests] == [(None, None)]


def test_a_server_that_ignores_ranges_still_gives_the_right_bytes():
    with WebServer(lambda handler: handler.answer(200, DATA)) as server:
        with pytest.warns(HeadraceWarning, match="ignores byte ranges"):
            assert open_store(server.url).read("file", 1000, 1010) == DATA[1000:1010]
        assert open_store(server.url).stat("file").size == len(DATA)


def over_tls(respond, certificate, key):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = WebServer(respond)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    return server


def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    certificate, key = make_ssl_devcert(str(tmp_path / "server"), host="localhost")
    with over_tls(lambda handler: handler.answer(200, DATA), certificate, key) as server:
        url = f"https://localhost:{server.server_port}"
        with pytest.raises(HeadraceError, match="certificate is not trusted"):
            open_store(url).read("file")
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        assert open_store(url).read("file") == DATA


def test_https_goes_by_a_certificates_alternative_names_and_not_its_common_name(tmp_path, monkeypatch):
    certificate, key = tmp_path / "server.crt", tmp_path / "server.key"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with over_tls(lambda handler: handler.answer(200, DATA), certificate, key) as server:
        assert open_store(f"https://127.0.0.1:{server.server_port}").read("file") == DATA
        with pytest.raises(HeadraceError, match="certificate is not trusted"):
            open_store(f"https://localhost:{server.server_port}").read("file")


@pytest.mark.parametrize("scheme", ["s3", "https"])
def test_certificates_are_loaded_once_for_all_connections(tmp_path, monkeypatch, scheme):
    certificate, key = make_ssl_devcert(str(tmp_path / "server"), host="localhost")
    ports, loads = set(), []

    def answer_and_close(handler):
        ports.add(handler.client_address)
        handler.answer(200, DATA)
        handler.close_connection = True

    def counted(load):
        return lambda *arguments, **named: loads.append(load) or load(*arguments, **named)

    for name in ("load_verify_locations", "load_default_certs"):
        monkeypatch.setattr(ssl.SSLContext, name, counted(getattr(ssl.SSLContext, name)))
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    with over_tls(answer_and_close, certificate, key) as server:
        url = f"https://localhost:{server.server_port}"
        options = {"endpoint_url": url, "anonymous": True, "verify": certificate}
        store = open_store("s3://bucket/data" if scheme == "s3" else url, options)
        assert [store.read("file") for _ in range(3)] == [DATA] * 3
    assert len(ports) >= 3
    assert len(loads) == 1


def test_connections_to_a_store_are_used_again(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    ports = set()
    with WebServer(lambda handler: ports.add(handler.client_address) or serve_file(tmp_path, handler)) as server:
        store = open_store(server.url)
        assert [store.stat("file").size + len(store.read("file", 1, 9)) for _ in range(3)] == [len(DATA) + 8] * 3
    assert len(ports) == 1


def test_a_network_mount_outlasts_stale_handles(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(DATA)
    errors, read = [errno.ESTALE, errno.EIO], LocalStore._read

    def unsteady(*arguments):
        if errors:
            raise OSError(errors.pop(), "unsteady")
        return read(*arguments)

    monkeypatch.setattr(LocalStore, "_read", unsteady)
    assert open_store(tmp_path, {"slow_mount": True}).read("file", 3, 9) == DATA[3:9]
