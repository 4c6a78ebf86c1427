"""Servers on loopback, as fixtures.

`s3_folder`, `gcs_folder`, `azure_folder` and `http_folder` each give an empty `Folder`, and `bucket_folder` and
`remote_folder` each kind in turn. `behind_proxy(folder)` gives the same folder through a `FaultyProxy`, and that proxy.
"""

import base64
import itertools
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest

from headrace.storage.locations import open_store
from headrace.storage.stores import retries
from headrace.system.threads import in_parallel
from tests.storage.web import FaultyProxy, WebServer, serve_file

BUCKET = "bucket"
S3_LOGIN = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing-secret", "region_name": "us-east-1"}
# Each process has its own servers. A random name would now and then hold text that a test looks for or replaces.
_FOLDER_NAMES = (f"folder-{number:04}" for number in itertools.count())

AZURE_ACCOUNT, AZURE_KEY = "testing", base64.b64encode(b"testing-secret").decode()
S3, AZURE = pytest.param("s3", marks=pytest.mark.s3), pytest.param("azure", marks=pytest.mark.azure)


@dataclass(frozen=True)
class Folder:
    scheme: str
    endpoint: str
    name: str
    served_from: Path | None = None

    @property
    def url(self):
        return f"{self.endpoint if self.scheme == 'http' else f'{self.scheme}://{BUCKET}'}/{self.name}"

    @property
    def storage_options(self):
        if self.scheme == "az":
            login = f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY}"
            return {"connection_string": f"{login};BlobEndpoint={self.endpoint}/{AZURE_ACCOUNT}"}
        if self.scheme == "gs":
            return {"anonymous": True, "client_options": {"api_endpoint": self.endpoint}}
        return {"endpoint_url": self.endpoint, **S3_LOGIN} if self.scheme == "s3" else {}

    def store(self, **options):
        return open_store(self.url, self.storage_options | options)

    def writable(self):
        return open_store(self.served_from / self.name) if self.served_from else self.store()

    def upload(self, local_folder):
        """Make this folder a copy of a local one."""
        source, target = open_store(local_folder), self.writable()
        names = [file.name for file in source.list()]
        in_parallel(target.delete, [file.name for file in target.list() if file.name not in names])
        in_parallel(lambda name: target.write(name, source.read(name)), names)
        return self


@contextmanager
def running(command, **variables):
    """Run `command(port)` until the block ends, and give its address once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command(port), env=os.environ | variables, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 120
            while True:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    output.seek(0)
                    raise RuntimeError(f"{command(port)} did not start:\n{output.read().decode()}")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


@contextmanager
def s3_server(minio=None):
    """The address of moto, or of this `minio` program, with one empty bucket."""
    import boto3
    from botocore.config import Config

    with tempfile.TemporaryDirectory() as data:
        if minio:
            server = running(
                lambda port: [minio, "server", data, "--address", f"127.0.0.1:{port}", "--certs-dir", f"{data}/.certs"],
                MINIO_ROOT_USER=S3_LOGIN["aws_access_key_id"],
                MINIO_ROOT_PASSWORD=S3_LOGIN["aws_secret_access_key"],
                MINIO_BROWSER="off",
                MINIO_UPDATE="off",
            )
        else:
            server = running(lambda port: [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)])
        with server as endpoint:
            # MinIO listens before it is ready.
            patient = Config(retries={"total_max_attempts": 10})
            boto3.client("s3", endpoint_url=endpoint, config=patient, **S3_LOGIN).create_bucket(Bucket=BUCKET)
            yield endpoint


@pytest.fixture(autouse=True)
def _no_chance_stragglers(request, monkeypatch):
    """Tests count requests and bytes. A short pause of this process, where servers run too, would add second ones."""
    if not request.node.get_closest_marker("stragglers"):
        monkeypatch.setattr(retries, "_SOONEST_HEDGE_SECONDS", math.inf)


@pytest.fixture(scope="session")
def s3_endpoint():
    with s3_server(os.environ.get("HEADRACE_TEST_MINIO")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def gcs_endpoint():
    script = Path(__file__).parent / "storage" / "gcs_emulator.py"
    with running(lambda port: [sys.executable, script, str(port), BUCKET]) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azure_endpoint():
    from azure.storage.blob import ContainerClient

    if not (program := os.environ.get("HEADRACE_TEST_AZURITE")):
        pytest.skip("This needs Azurite: run `nox -s azure`.")
    flags = "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"
    with running(
        lambda port: [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags],
        AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}",
    ) as endpoint:
        login = Folder("az", endpoint, "").storage_options["connection_string"]
        ContainerClient.from_connection_string(login, BUCKET).create_container()
        yield endpoint


@pytest.fixture
def azure_folder(azure_endpoint):
    return Folder("az", azure_endpoint, next(_FOLDER_NAMES))


@pytest.fixture
def s3_folder(s3_endpoint):
    return Folder("s3", s3_endpoint, next(_FOLDER_NAMES))


@pytest.fixture
def gcs_folder(gcs_endpoint):
    return Folder("gs", gcs_endpoint, next(_FOLDER_NAMES))


@pytest.fixture
def http_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    with WebServer(partial(serve_file, root)) as server:
        yield Folder("http", server.url, "data", root)


@pytest.fixture(params=[S3, "gcs", AZURE])
def bucket_folder(request):
    return request.getfixturevalue(f"{request.param}_folder")


@pytest.fixture(params=[S3, "gcs", AZURE, "http"])
def remote_folder(request):
    return request.getfixturevalue(f"{request.param}_folder")


@pytest.fixture
def behind_proxy():
    with ExitStack() as proxies:

        def start(folder):
            proxy = proxies.enter_context(FaultyProxy(folder.endpoint))
            return replace(folder, endpoint=proxy.url), proxy

        yield start
