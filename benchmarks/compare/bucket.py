"""MinIO on loopback, over TLS because LitData reads S3 in no other way."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config

from tests.servers import running

NAME = "benchmark"
_LOGIN, _PASSWORD = "benchmark", "benchmark-secret"


class Bucket:
    def __init__(self, endpoint: str, certificate: Path) -> None:
        self._endpoint, self._certificate = endpoint, str(certificate)
        self.environment = {
            **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT_URL"], endpoint),
            **dict.fromkeys(["AWS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE"], self._certificate),
            "AWS_ACCESS_KEY_ID": _LOGIN,
            "AWS_SECRET_ACCESS_KEY": _PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        os.environ.update(self.environment)
        self._client = boto3.client("s3", config=Config(retries={"total_max_attempts": 10}))
        with suppress(self._client.exceptions.BucketAlreadyOwnedByYou):
            self._client.create_bucket(Bucket=NAME)
        # WebDataset reads with curl, which does not sign.
        anyone = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{NAME}/*"}
        self._client.put_bucket_policy(Bucket=NAME, Policy=json.dumps({"Version": "2012-10-17", "Statement": [anyone]}))

    def upload(self, folder: Path, prefix: str) -> str:
        for file in filter(Path.is_file, folder.rglob("*")):
            self._client.put_object(Bucket=NAME, Key=f"{prefix}/{file.relative_to(folder)}", Body=file.read_bytes())
        return f"s3://{NAME}/{prefix}"


@contextmanager
def minio_bucket(program: str, folder: Path) -> Iterator[Bucket]:
    certificates = folder / "certificates"
    certificates.mkdir(parents=True, exist_ok=True)
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", certificates / "private.key", "-out", certificates / "public.crt"]
    leaf = ["-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run(["openssl", *request.split(), *leaf, *files], check=True, capture_output=True)
    server = [program, "server", folder / "data", "--certs-dir", certificates]
    with running(
        lambda port: [*server, "--address", f"127.0.0.1:{port}"],
        MINIO_ROOT_USER=_LOGIN,
        MINIO_ROOT_PASSWORD=_PASSWORD,
        MINIO_BROWSER="off",
        MINIO_UPDATE="off",
    ) as endpoint:
        yield Bucket(endpoint.replace("http", "https"), certificates / "public.crt")
