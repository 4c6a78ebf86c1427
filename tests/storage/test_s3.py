"""S3 and its relatives, with stand-ins that behave as the source named in each test says."""

import base64
import datetime
import hashlib
import logging
import os
import re
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
from botocore.config import Config

from headrace import HeadraceError, StreamingDataset, optimize
from headrace.storage.locations import open_store
from headrace.storage.store import MissingFileError
from headrace.storage.stores import buckets, presigned
from tests.prepare.support import Notes
from tests.prepare.test_launcher import launch
from tests.servers import S3_LOGIN
from tests.storage.web import WebServer, error_page
from tests.topology.ranks import in_process

DATA = bytes(range(256))
NAMES = ["plain", "a b+c", "50%25 ~é😀", "x?y=1&z#top", "deep/(er)/it's*;,@$:[]!"]


def is_from_boto3(request):
    return "amz-sdk-invocation-id" in request.headers


class Service(WebServer):
    """Answers every request with the same bytes, unless it is signed for a region other than `region`."""

    def __init__(self, region=None):
        super().__init__(self._respond)
        self.region, self.requests = region, []

    def _respond(self, handler):
        self.requests.append((handler.path, handler.headers))
        if self.region and self.region not in f"{handler.path} {handler.headers['Authorization']}":
            said = f"<Error><Code>AuthorizationQueryParametersError</Code><Region>{self.region}</Region></Error>"
            return handler.answer(400, said.encode())
        return handler.answer(206, b"abc", {"Content-Range": "bytes 0-2/9"})

    def queries(self):
        return [{key: each[0] for key, each in parse_qs(urlsplit(path).query).items()} for path, _ in self.requests]


@pytest.mark.s3
def test_any_name_is_read_through_one_presigned_url(s3_folder, behind_proxy, caplog):
    for number, name in enumerate(NAMES):
        s3_folder.store().write(name, DATA[number:])
    folder, proxy = behind_proxy(s3_folder)
    store = folder.store()
    caplog.set_level(logging.DEBUG, "urllib3")
    for number, name in enumerate(NAMES):
        version = store.stat(name).version
        assert store.read(name, 5, 9, version=version) == DATA[number + 5 : number + 9]
        assert store.read(name, version=version) == DATA[number:]
        assert not any(map(is_from_boto3, proxy.requests[-2:]))
        assert proxy.requests[-1].path.partition("?")[0] == proxy.requests[-3].path
    assert "Signature" not in caplog.text


@pytest.mark.s3
@pytest.mark.parametrize("fault", ["503", "400", "expired", "reset"])
def test_a_missing_file_or_passing_faults_do_not_end_presigned_reads(fault, s3_folder, behind_proxy):
    s3_folder.store().write("file", DATA)
    folder, proxy = behind_proxy(s3_folder)
    store = folder.store()
    with pytest.raises(MissingFileError, match="NoSuchKey"):
        store.read("other", 0, 1)
    for _ in range(6):
        proxy.fail_next(fault)
        assert [store.read("file", at, at + 1) for at in (1, 2)] == [b"\1", b"\2"]
    assert list(map(is_from_boto3, proxy.requests)) == [False, True] + [False, True, False] * 6


@pytest.mark.s3
@pytest.mark.parametrize("status", ["301", "400", "403", "500", "501", "reset"])
def test_a_service_that_fails_every_presigned_url_gets_only_four(status, s3_folder, behind_proxy):
    s3_folder.store().write("file", DATA)
    folder, proxy = behind_proxy(s3_folder)
    proxy.choose = lambda request: None if is_from_boto3(request) else status
    store = folder.store()
    assert b"".join(store.read("file", at, at + 1) for at in range(9)) == DATA[:9]
    assert [request.fault for request in proxy.requests if request.fault] == [status] * 4


def test_nothing_gets_past_a_mock():
    def read():
        with Service() as service:
            os.environ.update(AWS_ENDPOINT_URL=service.url, MOTO_S3_CUSTOM_ENDPOINTS=service.url)
            import moto

            with moto.mock_aws():
                boto3.client("s3").create_bucket(Bucket="bucket")
                store = open_store("s3://bucket/data")
                store.write("file", b"mocked")
                return [store.read("file", at, at + 2).decode() for at in (0, 2, 4)], len(service.requests)

    assert in_process(read) == [["mo", "ck", "ed"], 0]  # moto patches botocore for good.


def test_presigned_reads_keep_the_proxy_the_buckets_host_and_its_true_region():
    with Service("eu-north-1") as service:
        config = Config(proxies={"http": service.url}, s3={"addressing_style": "virtual"})
        options = {"endpoint_url": "http://s3.example.invalid", "config": config, **S3_LOGIN}
        for bucket in ("one", "two"):
            store = open_store(f"s3://{bucket}/data", options)
            assert store.read("a", 0, 3) == store.read("b", 0, 3) == b"abc"
    assert [urlsplit(path)[1:3] for path, _ in service.requests] == [
        (f"{bucket}.s3.example.invalid", f"/data/{name}") for bucket in ("one", "two") for name in "aab"
    ]
    assert {query["X-Amz-Algorithm"] for query in service.queries()} == {"AWS4-HMAC-SHA256"}


@pytest.mark.parametrize("more", [{}, {"aws_session_token": "a/b+c="}, {"RequestPayer": "requester"}])
def test_urls_are_those_that_boto3_would_sign_and_are_renewed_before_they_expire(monkeypatch, more):
    asked, now, real = [], datetime.datetime(2030, 1, 2), presigned.PresignedReads._sign
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: now)
    monkeypatch.setattr(presigned.PresignedReads, "_sign", lambda *each: asked.append(each) or real(*each))
    with Service() as service:
        login = {"endpoint_url": service.url, **S3_LOGIN} | more
        store = open_store("s3://bucket/data", login)
        for seconds, name in zip((0, 9, 100, 300, 310), NAMES, strict=True):
            monkeypatch.setattr(presigned, "time", SimpleNamespace(time=lambda seconds=seconds: seconds))
            assert store.read(name, 0, 3) == b"abc"
    payer = {"RequestPayer": login.pop("RequestPayer")} if "RequestPayer" in login else {}
    client = boto3.client("s3", config=Config(signature_version="s3v4"), **login)
    objects = [{"Bucket": "bucket", "Key": f"data/{name}", **payer} for name in NAMES]
    assert [service.url + path for path, _ in service.requests] == [
        client.generate_presigned_url("get_object", each, 1200) for each in objects
    ]
    assert len(asked) == 2


def test_an_anonymous_read_is_not_signed():
    with Service() as service:
        assert (
            open_store("s3://bucket/data", {"endpoint_url": service.url, "anonymous": True}).read("a", 0, 3) == b"abc"
        )
    assert [(path, headers["Authorization"]) for path, headers in service.requests] == [("/bucket/data/a", None)]


def test_an_access_point_stands_for_a_bucket():
    """The S3 user guide, "Referencing access points": the host is NAME-ACCOUNT."""
    arn = "arn:aws:s3:us-east-1:123456789012:accesspoint/photos"
    with Service() as service:
        options = {"endpoint_url": "http://s3.example.invalid", "config": Config(proxies={"http": service.url})}
        store = open_store(f"s3://{arn}/data", options | S3_LOGIN)
        assert store.read("a", 0, 3) == store.read("a") == b"abc"
    assert store.url == f"s3://{arn}/data"
    assert [urlsplit(path)[1:3] for path, _ in service.requests] == [
        ("photos-123456789012.s3.example.invalid", "/data/a")
    ] * 2


def written_and_appended_to(folder, **options):
    options |= folder.storage_options
    for start, mode in ((0, None), (5, "append")):
        optimize(int, range(start, start + 5), folder.url, mode=mode, num_workers=0, storage_options=options)
    return list(StreamingDataset(folder.url, storage_options=options))


def backblaze(request):
    """Its "S3-Compatible API" page, and boto3 issue 4400: it knows neither conditions nor the newer checksums."""
    if unknown := next((name for name in request.headers if re.match("x-amz-(sdk-)?checksum", name.lower())), None):
        return error_page(400, "InvalidArgument", f"Unsupported header '{unknown}' received for this API call.")
    if request.method == "PUT" and ("If-Match" in request.headers or "If-None-Match" in request.headers):
        return error_page(501, "NotImplemented", "A header you provided implies functionality that is not implemented")
    return None


def ceph(request):
    """slatedb issue 1818: an ETag in `If-Match` counts only without its quotes."""
    return error_page(412, "PreconditionFailed") if '"' in request.headers.get("If-Match", "") else None


def refuses_every_etag(request):
    return error_page(412, "PreconditionFailed") if "If-Match" in request.headers else None


def ignores_conditions(request):
    del request.headers["If-Match"], request.headers["If-None-Match"]


@pytest.mark.parametrize("service", [backblaze, ceph, refuses_every_etag, ignores_conditions])
def test_a_service_with_other_conditions_can_be_written_to(s3_folder, behind_proxy, service):
    folder, proxy = behind_proxy(s3_folder)
    proxy.choose = service
    assert written_and_appended_to(folder) == list(range(10))
    puts = [each.headers for each in proxy.requests if each.method == "PUT" and not each.fault]
    assert all(each["Content-MD5"] or each["x-amz-checksum-crc32"] for each in puts)
    assert not any("aws-chunked" in each.get("Content-Encoding", "") for each in puts)
    assert any(each["If-Match"] for each in puts) == (service is ceph)


@pytest.mark.parametrize("service", [backblaze, ignores_conditions])
def test_ranks_that_can_not_claim_shares_take_them_in_turn(s3_folder, behind_proxy, tmp_path, service):
    def job(rank):
        optimize(
            lambda n: (n, rank), range(60), folder.url, executor="launcher", num_workers=0, storage_options=options
        )

    folder, proxy = behind_proxy(s3_folder)
    proxy.choose, options = service, folder.storage_options
    assert launch(job, Notes(tmp_path), ranks=(0, 1, 2), world_size=3) == [None] * 3
    samples = list(StreamingDataset(folder.url, storage_options=options))
    assert ([n for n, _ in samples], {rank for _, rank in samples}) == (list(range(60)), {0, 1, 2})
    assert not any(".claim" in each.path for each in proxy.requests)


@pytest.mark.parametrize("code", ["ThrottlingException", "KMS.ThrottlingException", "RequestLimitExceeded"])
def test_throttling_with_status_400_is_waited_for(s3_folder, behind_proxy, code):
    """The codes are those of botocore/retries/standard.py."""
    folder, proxy = behind_proxy(s3_folder)
    store = folder.store()
    for call in (lambda: store.write("file", DATA), lambda: store.read("file", 0, 9), lambda: store.stat("file")):
        proxy.fail_next(*[error_page(400, code, "Rate exceeded")] * 4)
        call()
    assert store.read("file") == DATA


def test_every_request_names_the_payer_and_the_keys(s3_folder, behind_proxy):
    """The S3 user guide, on Requester Pays, SSE-C, and a bucket policy that asks for SSE-KMS."""

    def service(request):
        headers, is_object = request.headers, "list-type" not in request.path and request.method != "DELETE"
        signed = headers.get("Authorization") or parse_qs(urlsplit(request.path).query)["X-Amz-SignedHeaders"][0]
        if headers["x-amz-request-payer"] != "requester" or "x-amz-request-payer" not in signed:
            return error_page(403, "AccessDenied", "Access Denied")
        if request.method == "PUT" and "SSEKMSKeyId" in wanted and headers[f"{prefix}-aws-kms-key-id"] != "alias/data":
            return error_page(403, "AccessDenied", "Access Denied")
        if is_object and "SSECustomerKey" in wanted and headers[f"{prefix}-customer-key-MD5"] != digest:
            return error_page(400, "InvalidRequest", "The object was stored using a form of Server Side Encryption.")
        return None

    folder, proxy = behind_proxy(s3_folder)
    prefix, key, payer = "x-amz-server-side-encryption", "hunter2-" * 4, {"RequestPayer": "requester"}
    proxy.choose, digest = service, base64.b64encode(hashlib.md5(key.encode()).digest()).decode()
    wanted = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "alias/data"}
    with pytest.raises(HeadraceError, match="access is denied.*RequestPayer"):
        written_and_appended_to(folder)
    assert written_and_appended_to(folder, **payer, **wanted) == list(range(10))
    wanted = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key}
    proxy.requests.clear()
    (store := folder.store(**payer, **wanted)).write("file", DATA)
    assert (store.read("file", 1, 3), store.stat("file").size) == (DATA[1:3], len(DATA))
    assert [each.fault for each in proxy.requests] == [None] * 3
    with pytest.raises(HeadraceError, match="InvalidRequest: The object was stored using a form of Server Side Enc"):
        folder.store(**payer).stat("file")


def test_an_archived_object_stops_the_job_at_once_in_the_services_words(s3_folder, behind_proxy):
    folder, proxy = behind_proxy(s3_folder)
    said = "The operation is not valid for the object's storage class"
    proxy.choose = lambda request: error_page(403, "InvalidObjectState", f"{said} testing-secret AKIA1234567890")
    with pytest.raises(HeadraceError, match=rf"InvalidObjectState: {said}\. Check"):
        folder.store().read("file", 0, 9)
    assert len(proxy.requests) == 2


def test_an_empty_page_does_not_end_a_listing():
    """The reference of ListObjectsV2: a page may have fewer keys than were asked for."""

    def respond(handler):
        page = "<IsTruncated>true</IsTruncated><NextContinuationToken>on</NextContinuationToken>"
        if "continuation-token" in handler.path:
            page = "<Contents><Key>data/a</Key><Size>1</Size><ETag>x</ETag></Contents>"
        handler.answer(200, f"<ListBucketResult>{page}</ListBucketResult>".encode())

    with WebServer(respond) as server:
        assert [f.name for f in open_store("s3://bucket/data", {"endpoint_url": server.url}).list()] == ["a"]


def test_a_long_listing_goes_through_its_folders_at_once(gcs_folder, behind_proxy, monkeypatch):
    names = [f"{folder}/{number:02}" for folder in ("a", "b/deep", "c", "d") for number in range(30)] + ["top"]
    for name in names:
        gcs_folder.store().write(name, b"")
    monkeypatch.setattr(buckets, "_PAGES_IN_TURN", 1)
    monkeypatch.setattr(buckets, "_FEWEST_FILES_IN_A_FOLDER", 10)
    folder, proxy = behind_proxy(gcs_folder)
    most, proxy.delay = [], 0.1
    proxy.choose = lambda request: most.append(proxy.in_flight)
    assert sorted(file.name for file in folder.store().list()) == names
    assert max(most) >= 3
