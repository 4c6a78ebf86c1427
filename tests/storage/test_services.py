"""Google Cloud Storage, Azure, mounts and pods, with stand-ins that behave as the source named in each test says."""

import builtins
import datetime
import errno
import fcntl
import gzip
import io
import json
import logging
import os
import threading
import time

import pytest

from headrace import HeadraceError, StreamingDataset, optimize
from headrace.storage.cache import space
from headrace.storage.cache.cache import open_cache
from headrace.storage.locations import open_store
from headrace.storage.stores import mounts, retries
from headrace.storage.stores.retries import Cause, Fault, Retries
from headrace.system.threads import in_parallel
from tests.prepare.support import Notes, read_all, strays
from tests.prepare.test_launcher import launch
from tests.samples import write
from tests.servers import AZURE_ACCOUNT, AZURE_KEY, BUCKET
from tests.storage.test_s3 import written_and_appended_to

SLOW = {"slow_mount": True}


def test_an_upload_that_google_has_lost_begins_again(gcs_folder, behind_proxy):
    """python-storage issue 26: with 410, a resumable upload must start from its first byte."""
    folder, proxy = behind_proxy(gcs_folder)
    proxy.fail_next("410", when=lambda request: "uploadType=resumable" in request.path)
    folder.store().write("large", content := bytes(9 << 20))
    assert gcs_folder.store().read("large") == content
    assert "410" in [each.fault for each in proxy.requests]


def test_google_bills_the_project_that_is_named(gcs_folder, behind_proxy):
    """Its page "Use Requester Pays"."""
    said = "Bucket is a requester pays bucket but no user project provided."
    refusal = 400, json.dumps({"error": {"code": 400, "message": said}}).encode()
    folder, proxy = behind_proxy(gcs_folder)
    proxy.choose = lambda request: None if "userProject=mill" in request.path else refusal
    with pytest.raises(HeadraceError, match=said[:-1]):
        written_and_appended_to(folder)
    assert written_and_appended_to(folder, user_project="mill") == list(range(10))


def test_objects_with_a_content_encoding_are_read_or_named(gcs_folder, behind_proxy, tmp_path):
    """Its page "Transcoding of gzip-compressed files": a client that accepts gzip gets the stored bytes."""
    write(tmp_path / "native", range(5))
    (tmp_path / "rows.jsonl").write_text('{"id": 1}\n')
    (tmp_path / "a.txt").write_text("text")
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        path.write_bytes(gzip.compress(path.read_bytes()))
    folder, proxy = behind_proxy(gcs_folder.upload(tmp_path))
    proxy.headers_of_files = {"Content-Encoding": "gzip", "x-goog-stored-content-encoding": "gzip"}
    assert list(StreamingDataset(f"{folder.url}/rows.jsonl", storage_options=folder.storage_options)) == [{"id": 1}]
    for end in ("native", "*.txt"):
        with pytest.raises(HeadraceError, match="is stored with Content-Encoding: gzip"):
            StreamingDataset(f"{folder.url}/{end}", storage_options=folder.storage_options)[0]


@pytest.mark.azure
def test_azure_takes_its_usual_variables_and_a_sas_that_no_message_shows(azure_folder, monkeypatch):
    from azure.storage.blob import generate_container_sas

    def read(**options):
        return open_store(azure_folder.url, options).read("file")

    azure_folder.store().write("file", b"found")
    account_url, now = f"{azure_folder.endpoint}/{AZURE_ACCOUNT}", datetime.datetime.now(datetime.timezone.utc)
    good, expired = (
        generate_container_sas(AZURE_ACCOUNT, BUCKET, AZURE_KEY, permission="rl", expiry=now + datetime.timedelta(days))
        for days in (1, -1)
    )
    assert read(account_url=account_url, credential=good) == read(account_url=f"{account_url}?{good}") == b"found"
    with pytest.raises(HeadraceError, match="access is denied.*Storage Blob Data Reader") as caught:
        read(account_url=account_url, credential=expired)
    assert "sig" not in str(caught.value).replace("signature", "")
    with pytest.raises(HeadraceError, match="malformed") as caught:
        read(connection_string="hunter2")
    assert "hunter2" not in str(caught.value)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", good)
    assert read(account_url=account_url) == b"found"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_folder.storage_options["connection_string"])
    assert read() == b"found"


@pytest.mark.azure
def test_the_folders_of_a_data_lake_are_no_files(azure_folder):
    """The reference of List Blobs: with a hierarchical namespace, a folder is a blob that has `hdi_isfolder`."""
    from azure.storage.blob import ContainerClient

    client = ContainerClient.from_connection_string(azure_folder.storage_options["connection_string"], BUCKET)
    client.upload_blob(f"{azure_folder.name}/cats", b"", metadata={"hdi_isfolder": "true"})
    (store := azure_folder.store()).write("cats/a.wav", b"a")
    assert ([file.name for file in store.list()], store.stat("cats")) == (["cats/a.wav"], None)


@pytest.fixture
def mountpoint(monkeypatch):
    """mountpoint-s3's SEMANTICS.md: no rename, and a file shows whole, once it is closed."""

    class Upload(io.BytesIO):
        def __init__(self, path):
            super().__init__()
            self.path, self.scratch = path, builtins.open(f"{path.parent}/.{os.getpid()}{id(self)}", "wb")  # noqa: SIM115

        def fileno(self):
            return self.scratch.fileno()

        def close(self):
            if not self.closed:
                with self.scratch:
                    self.scratch.write(self.getvalue())
                os.rename(self.scratch.name, self.path)
            super().close()

    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(mounts, "open", lambda path, _: Upload(path), raising=False)


def test_a_mount_without_rename_can_be_written_to_by_several_ranks(mountpoint, tmp_path):
    def job(_):
        optimize(int, range(5, 40), out, mode="append", executor="launcher", num_workers=0, storage_options=SLOW)

    optimize(int, range(5), out := tmp_path / "out", num_workers=0, storage_options=SLOW)
    assert launch(job, Notes(tmp_path)) == [None, None]
    assert (read_all(out), strays(out)) == (list(range(40)), [])


def test_a_mount_that_may_not_delete_is_told_of_its_flags(mountpoint, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(mounts.Path, "unlink", refuse)
    with pytest.raises(HeadraceError, match="--allow-overwrite and --allow-delete"):
        optimize(int, range(5), tmp_path / "out", num_workers=0, storage_options=SLOW)


def test_one_node_wins_a_swap_where_locks_on_folders_are_local(tmp_path, monkeypatch):
    """Linux's fs/nfs/dir.c has no flock, so each node locks only its own view of a folder."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(os, "replace", lambda *names, real=os.replace: time.sleep(0.02) or real(*names))
    won = in_parallel(lambda n: open_store(tmp_path, SLOW).swap("index", b"%d" % n, None), range(8))
    assert (sum(won), os.listdir(tmp_path)) == (1, ["index"])
    assert (tmp_path / "index").read_bytes() == b"%d" % won.index(True)


def test_the_lock_of_a_killed_writer_is_outwaited(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "_ABANDONED_AFTER_SECONDS", 0.1)
    (tmp_path / f"index.{'0' * 16}.tmp").touch()
    assert open_store(tmp_path, SLOW).swap("index", b"new", None)


def test_ranks_hear_of_each_other_through_a_stat_cache_that_never_expires(tmp_path, monkeypatch):
    """GCSFuse's semantics.md: what a node has seen of a name stands, until the node writes it or lists its folder."""

    def job(_):
        def cached(self, name, *arguments):
            path = self.root / name
            if path not in seen:
                seen[path] = path.read_bytes() if path.is_file() else None
            if seen[path] is None:
                raise FileNotFoundError
            return seen[path][arguments[0] : arguments[1]]

        def forgetting(function, place):
            def call(*arguments):
                found = function(*arguments)
                for path in list(seen):
                    if arguments[place] in (path, path.parent):
                        seen.pop(path, None)
                return found

            return call

        seen = {}
        monkeypatch.setattr(mounts.SlowMountStore, "_read", cached)
        monkeypatch.setattr(os, "listdir", forgetting(os.listdir, 0))
        monkeypatch.setattr(os, "replace", forgetting(os.replace, 1))
        optimize(int, range(40), tmp_path / "out", executor="launcher", num_workers=0, storage_options=SLOW)

    monkeypatch.setattr("headrace.prepare.running.launcher.ARRIVAL_SECONDS", 15)
    assert launch(job, Notes(tmp_path), late=1) == [None, None]
    assert read_all(tmp_path / "out") == list(range(40))


@pytest.mark.parametrize(
    ("mounted", "kind", "is_capped"),
    [("/", "overlay", True), ("/pods/1/volumes/kubernetes.io~empty-dir/c", "ext4", True), ("/", "ext4", False)],
)
def test_a_pod_is_not_evicted_for_its_cache(tmp_path, monkeypatch, caplog, mounted, kind, is_capped):
    """Kubernetes' "Local ephemeral storage": a container's writable layer and its emptyDir volumes count."""
    (tmp_path / "table").write_text(f"1 0 8:1 {mounted} / rw - {kind} disk rw\n")
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", tmp_path / "table")
    monkeypatch.setattr(space.shutil, "disk_usage", lambda _: type("Usage", (), {"free": 10**12}))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with caplog.at_level(logging.INFO, "headrace"):
        assert open_cache(tmp_path / "cache").space.limit == pytest.approx(4e9 if is_capped else 5e11)
    assert ("4 GB of this pod's ephemeral-storage" in caplog.text) == is_capped
    assert open_cache(tmp_path / "cache", 10**11).space.limit == 10**11


def test_a_fault_of_the_caches_disk_is_forgotten_once_it_has_passed(tmp_path, monkeypatch):
    monkeypatch.setattr(space, "_SECONDS_BEFORE_TRYING_AGAIN", 0)
    cache = open_cache(tmp_path, 10**7)
    cache.space.note_failure(OSError(errno.EIO, "Input/output error"))
    assert cache.space.trouble
    assert cache.get("key", lambda: b"kept") == cache.get("key", bytes) == b"kept"
    assert cache.space.trouble is None


@pytest.mark.stragglers
def test_a_hedge_that_fails_at_once_does_not_drop_a_healthy_request(monkeypatch):
    def attempt():
        if is_first.acquire(blocking=False):
            assert has_failed.wait(30)
            time.sleep(0.05)
            return "first"
        has_failed.set()
        raise Fault(Cause.BUSY, "HTTP 503")

    monkeypatch.setattr(retries, "_TIMES_TO_JUDGE_BY", 1)
    is_first, has_failed, asking = threading.Lock(), threading.Event(), Retries({})
    asking.hedged(str, 0)
    assert asking.hedged(attempt, 0) == "first"


def test_no_more_than_three_requests_are_under_way_for_one_read(monkeypatch):
    monkeypatch.setattr(retries, "_SOONEST_HEDGE_SECONDS", 0.01)
    monkeypatch.setattr(retries, "_TIMES_TO_JUDGE_BY", 1)
    sent, is_over, asking = [], threading.Event(), Retries({"stall_seconds": 1})
    asking._paces.append(0)
    with pytest.raises(Fault, match="no whole answer"):
        asking.hedged(lambda: sent.append(1) or is_over.wait(30), 0)
    is_over.set()
    assert len(sent) == 3
