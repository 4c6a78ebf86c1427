"""The prefetcher process, through the public API. The answer is what the same loader gives from a local folder."""

import gc
import logging
import os
import shutil
import sys
import threading
from itertools import islice

import boto3
import google.oauth2.credentials
import psutil
import pytest
from botocore.config import Config
from torch.utils.data import DataLoader

from headrace import (
    CombinedStreamingDataset,
    StreamingDataLoader,
    StreamingDataset,
    StreamingSampler,
    TokensLoader,
    Topology,
)
from headrace.prefetcher import prefetch as prefetch_module
from headrace.prefetcher import process as process_module
from headrace.prefetcher.packing import CannotSendError, pack
from headrace.prefetcher.process import prefetchers
from headrace.storage.locations import open_store
from headrace.storage.stores.http import HttpStore
from headrace.system.meter import meter
from tests.formats.catalogue import FORMATS
from tests.samples import write
from tests.storage.datasets import (
    COUNT,
    NARROW,
    SAMPLE_BYTES,
    batches,
    opened,
    sample,
    stored_bytes,
    wait_for_downloads,
)
from tests.storage.waiting import wait_until
from tests.storage.web import WebServer
from tests.topology.ranks import in_process, output_of, started

SECRET = "hunter2"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write(tmp_path_factory.mktemp("local"), [sample(number) for number in range(COUNT)])


@pytest.fixture
def served(local, http_folder, behind_proxy):
    return behind_proxy(http_folder.upload(local))


@pytest.fixture
def no_prefetcher_yet():
    wait_for_downloads()
    prefetchers.stop()
    prefetchers.start_afresh()
    yield
    prefetchers._deaths = []


def prefetcher():
    wait_until(lambda: prefetchers.current and prefetchers.current.pid)
    return psutil.Process(prefetchers.current.pid)


def has_prefetcher():
    return bool(prefetchers.current and prefetchers.current._sender)


def downloaded_by_prefetcher():
    wait_for_downloads()
    return prefetchers.current.counts["downloaded_bytes"] if prefetchers.current else 0


def kill_prefetcher():
    current = prefetchers.current
    prefetcher().kill()
    wait_until(lambda: current.has_ended)


def refuse_all(proxy):
    wait_for_downloads()
    proxy.choose = lambda request: "403"


def from_loader(dataset):
    return (each["id"] for batch in StreamingDataLoader(dataset, 8, collate_fn=list) for each in batch)


def from_sampler(dataset):
    return (dataset[index]["id"] for indices in StreamingSampler(dataset, 8, shuffle=False) for index in indices)


def from_iteration(dataset):
    return (each["id"] for each in dataset)


@pytest.mark.parametrize("read", [from_loader, from_sampler, from_iteration])
def test_it_downloads_for_every_way_of_reading_and_its_bytes_are_counted(local, served, read):
    folder, proxy = served
    before, counted = downloaded_by_prefetcher(), meter.counts().get("downloaded_bytes", 0)
    stream = read(opened(folder))
    assert next(stream) == 0
    refuse_all(proxy)
    assert list(stream) == list(range(1, COUNT))
    assert downloaded_by_prefetcher() - before > stored_bytes(local) / 2
    assert meter.counts()["downloaded_bytes"] - counted == proxy.downloaded


def test_it_serves_every_store_without_torch_and_no_secret_shows(local, remote_folder, caplog):
    caplog.set_level(logging.DEBUG, "headrace")
    before = downloaded_by_prefetcher()
    options = {"headers": {"X-Key": SECRET}, "config": Config(user_agent_extra=SECRET)}
    dataset = opened(remote_folder.upload(local), options, transform=lambda each: each, topology=Topology(1, 2))
    next(iter(StreamingDataLoader(dataset, 8, shuffle=NARROW)))
    assert downloaded_by_prefetcher() > before
    child = prefetcher()
    assert SECRET not in repr([child.cmdline(), child.environ(), caplog.text])
    assert not [each.path for each in child.memory_maps() if "torch" in each.path]
    for guard in ("RES_OPTIONS", "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"):
        assert child.environ()[guard] == os.environ[guard]
    assert {each.raddr.ip for each in child.net_connections() if each.raddr} <= {"127.0.0.1"}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_can_be_sent_to_it(tmp_path, name, caplog):
    write_data, blocks = FORMATS[name]
    write_data(tmp_path)
    dataset = StreamingDataset(f"local:{tmp_path}", item_loader=blocks and TokensLoader(blocks.block_size))
    next(iter(StreamingDataLoader(dataset, 1, collate_fn=list)))
    wait_for_downloads()
    assert dataset._headrace_source.reader in prefetchers.current._shared
    assert not [each.path for each in prefetcher().memory_maps() if "torch" in each.path]
    assert "prefetcher" not in caplog.text


@pytest.mark.parametrize("name", ["mds", "mds zstd", "parquet"])
def test_local_data_starts_no_process(tmp_path, no_prefetcher_yet, name):
    FORMATS[name][0](tmp_path)
    assert len(list(StreamingDataLoader(StreamingDataset(tmp_path), 1, collate_fn=list))) > 5
    assert not has_prefetcher()


@pytest.mark.parametrize("workers", [0, 3])
def test_batches_that_come_before_it_has_started_do_not_cut_up_its_requests(
    served, no_prefetcher_yet, monkeypatch, workers
):
    monkeypatch.setattr(prefetch_module, "_SMALLEST_BYTES_WORTH_A_WAIT", 0)
    monkeypatch.setattr(prefetch_module, "_START_SECONDS", 1e6)
    monkeypatch.setattr(process_module, "_PROGRAM", f"import time; time.sleep(0.5); {process_module._PROGRAM}")
    folder, proxy = served
    assert len(list(StreamingDataLoader(opened(folder), 1, num_workers=workers, collate_fn=len))) == COUNT
    assert len(proxy.requests) < COUNT * SAMPLE_BYTES / 65536 / 2


def test_a_plain_loaders_workers_start_no_process(served):
    dataset = opened(served[0], transform=lambda each: has_prefetcher())
    assert list(DataLoader(dataset, None, num_workers=2)) == [False] * COUNT


def test_a_mixture_of_local_and_remote_data_prefetches_both(served, tmp_path):
    folder, proxy = served
    FORMATS["parquet"][0](tmp_path)
    sources = [opened(folder), StreamingDataset(tmp_path)]
    stream = iter(StreamingDataLoader(CombinedStreamingDataset(sources, weights=[9, 1]), 8, collate_fn=list))
    next(stream)
    refuse_all(proxy)
    assert [each._headrace_source.reader in prefetchers.current._shared for each in sources] == [True, False]
    assert len(list(islice(stream, 20))) == 20


def test_no_batch_waits_for_a_prefetcher_that_never_answers(local, served, no_prefetcher_yet, monkeypatch):
    monkeypatch.setattr(process_module, "_PROGRAM", "import time; time.sleep(300)")
    dataset = opened(served[0], {"project": "more than a pipe holds" * 50_000})
    try:
        assert batches(dataset) == batches(StreamingDataset(local))
        assert prefetcher().is_running()
    finally:
        prefetchers.stop()


@pytest.mark.parametrize("workers", [0, 2])
def test_one_that_is_killed_is_replaced_and_goes_on_from_where_the_run_is(
    local, served, no_prefetcher_yet, tmp_path, workers
):
    folder, proxy = served

    def loader(dataset):
        return iter(StreamingDataLoader(dataset, 1, num_workers=workers, collate_fn=lambda each: each[0]["id"]))

    # The cache holds only a third of the data, so a prefetcher that began at the start would be of no use.
    stream = loader(opened(folder, cache_dir=tmp_path, max_cache_size="2MB"))
    assert list(islice(stream, 300)) == list(range(300))
    first = prefetcher().pid
    kill_prefetcher()
    shutil.rmtree(tmp_path, ignore_errors=True)  # Workers may still be writing there.
    seen = []
    while prefetchers.current.has_ended:  # Some batches were read together with earlier ones.
        seen.append(next(stream))
    assert downloaded_by_prefetcher() > 0
    assert prefetcher().pid != first
    refuse_all(proxy)
    assert [*seen, *islice(stream, 20)] == list(range(300, 320 + len(seen)))


@pytest.mark.parametrize("fault", ["crash", "no interpreter"])
def test_threads_take_over_from_one_that_keeps_failing(local, served, no_prefetcher_yet, monkeypatch, caplog, fault):
    folder, proxy = served
    if fault == "crash":
        monkeypatch.setattr(process_module, "_PROGRAM", "raise SystemExit(3)")
    else:
        monkeypatch.setattr(sys, "executable", str(local / "absent"))
    stream = from_loader(opened(folder))
    seen = []
    while "Threads of this process take over" not in caplog.text:
        seen += islice(stream, 8)
        wait_for_downloads()
    seen += islice(stream, 8)
    refuse_all(proxy)
    assert [*seen, *stream] == list(range(COUNT))
    assert caplog.text.count("The prefetcher process") == 3


def test_threads_take_over_where_only_this_process_can_reach_the_store(served, monkeypatch, caplog):
    folder, proxy = served
    monkeypatch.setattr(HttpStore, "_address", lambda store, name: f"{store.url}/{name}?patched")
    proxy.choose = lambda request: None if request.path.endswith("?patched") else "403"
    wait_for_downloads()
    stream = from_loader(opened(folder))
    seen = []
    while "can't download" not in caplog.text:
        assert len(seen) < COUNT
        seen += islice(stream, 40)
        wait_for_downloads()
    refuse_all(proxy)
    assert [*seen, *stream] == list(range(COUNT))


def test_a_credentials_object_is_used_by_threads(local, gcs_folder, behind_proxy, no_prefetcher_yet):
    folder, proxy = behind_proxy(gcs_folder.upload(local))
    options = {"anonymous": False, "credentials": google.oauth2.credentials.Credentials("dummy")}
    stream = from_loader(opened(folder, options))
    next(stream)
    refuse_all(proxy)
    assert list(stream) == list(range(1, COUNT))
    assert not has_prefetcher()


def test_under_a_mock_threads_prefetch_and_every_request_goes_through_the_client(local):
    def read():
        escaped, seen = [], []
        with WebServer(lambda handler: escaped.append(handler.path) or handler.answer(403)) as service:
            os.environ.update(AWS_ENDPOINT_URL=service.url, MOTO_S3_CUSTOM_ENDPOINTS=service.url)
            import botocore.handlers
            import moto

            note = lambda request, **_: seen.append("amz-sdk-invocation-id" in request.headers)  # noqa: E731
            botocore.handlers.BUILTIN_HANDLERS.append(("before-send.s3.GetObject", note))
            with moto.mock_aws():
                boto3.client("s3").create_bucket(Bucket="bucket")
                for path in local.iterdir():
                    open_store("s3://bucket/data").write(path.name, path.read_bytes())
                stream = from_loader(StreamingDataset("s3://bucket/data"))
                next(stream)
                wait_for_downloads()
                requests = len(seen)
                assert list(stream) == list(range(1, COUNT))
                return has_prefetcher(), escaped, len(seen) - requests, sorted(set(seen))

    assert in_process(read) == [False, [], 0, [True]]  # moto patches botocore for good.


def test_it_sees_credentials_that_were_set_after_it_started(local, s3_folder, behind_proxy, monkeypatch):
    folder, proxy = behind_proxy(s3_folder.upload(local))
    next(from_loader(opened(folder, max_cache_size="2MB")))
    before, first = downloaded_by_prefetcher(), prefetcher()
    monkeypatch.setenv("AWS_SESSION_TOKEN", "later")
    proxy.requests.clear()
    stream = from_loader(StreamingDataset(folder.url, storage_options={"endpoint_url": folder.endpoint}))
    next(stream)
    assert downloaded_by_prefetcher() > before
    signed = [request.headers["X-Amz-Security-Token"] or request.path for request in proxy.requests]
    assert signed
    assert all(each == "later" or "X-Amz-Security-Token=later" in each for each in signed)
    assert prefetcher() == first


def test_the_watchdog_hears_of_its_requests(served):
    folder, proxy = served
    stream = from_loader(opened(folder))
    next(stream)
    released = threading.Event()
    proxy.hold_until = released.is_set
    try:
        wait_until(lambda: any(f"Trying to read {folder.url}" in line for line in meter.activity()))
    finally:
        released.set()
    wait_for_downloads()
    assert meter.activity() == []


class UsersOwn(str):
    pass


@pytest.mark.parametrize("value", [UsersOwn("x"), lambda: 0, sample, StreamingDataset, (each for each in ())])
def test_only_plain_data_is_sent(value):
    with pytest.raises(CannotSendError):
        pack([value])


JOB = """
import ctypes, os, sys, time
from headrace.formats.opening import open_reader
from headrace.formats.reader import ReadOptions
from headrace.prefetcher.process import prefetchers
reader, process = open_reader(sys.argv[1], ReadOptions()), prefetchers.get()
process.share(reader)
while not (process.pid if sys.argv[2] == "starting" else process.is_idle):
    time.sleep(0.01)
fork = {"fork": os.fork, "fork without hooks": ctypes.PyDLL(None).fork}.get(sys.argv[2])
if fork and not fork():
    time.sleep(300)
if sys.argv[2] == "exec":  # The parent lives on, so only the pipe tells. The fork must not hold it open.
    if not os.fork():
        time.sleep(300)
    print(process.pid, flush=True)
    os.execv(sys.executable, [sys.executable, "-c", "import time; time.sleep(300)"])
print(process.pid, flush=True)
if sys.argv[2] != "exit":
    time.sleep(300)
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", ["exit", "kill", "starting", "fork", "fork without hooks", "exec"])
def test_it_never_outlives_its_job(served, how):
    with started("-W", "ignore", "-c", JOB, served[0].url, how) as job:
        pid = int(job.stdout.readline())
        if how == "exit":
            assert output_of(job) == ""
            assert not psutil.pid_exists(pid)
        elif how != "exec":
            assert not has_ended(pid)
            job.kill()
        wait_until(lambda: has_ended(pid))


def test_ctrl_c_in_the_terminal_does_not_reach_it(served):
    next(from_loader(opened(served[0])))
    assert os.getpgid(prefetcher().pid) != os.getpgrp()


def test_a_dataset_that_is_dropped_is_not_downloaded_further(tmp_path, http_folder, behind_proxy):
    data = write(tmp_path, [sample(number) for number in range(COUNT)], chunk_size=2)
    folder, proxy = behind_proxy(http_folder.upload(data))
    stream = from_loader(opened(folder))
    next(stream)
    asked = len(proxy.requests)
    proxy.delay = 0.2
    wait_until(lambda: len(proxy.requests) > asked)
    del stream
    gc.collect()
    wait_for_downloads()
    assert proxy.downloaded < stored_bytes(data) / 2
