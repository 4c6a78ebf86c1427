"""Every kind of store keeps the same contract."""

import pickle
import random
from pathlib import Path

import pytest

from headrace import HeadraceError
from headrace.storage.locations import open_store
from headrace.storage.store import MissingFileError
from headrace.storage.stores import mounts, s3
from headrace.system.threads import in_parallel
from tests.servers import AZURE, S3

DATA = random.Random(0).randbytes(100_000) + b"\r\n"
WRITABLE = ["local", "mount", S3, "gcs", AZURE]


def open_kind(request, tmp_path):
    """A store of this kind, and one that writes to the same place."""
    if request.param in ("local", "mount"):
        return (open_store(tmp_path, {"slow_mount": request.param == "mount"}),) * 2
    folder = request.getfixturevalue(f"{request.param}_folder")
    return folder.store(), folder.writable()


@pytest.fixture(params=[*WRITABLE, "http"])
def pair(request, tmp_path):
    return open_kind(request, tmp_path)


@pytest.fixture(params=WRITABLE)
def store(request, tmp_path):
    return open_kind(request, tmp_path)[0]


def test_a_range_is_the_same_slice_as_in_python(pair):
    store, writer = pair
    name = "a folder/größe +%41?#.bin"
    writer.write(name, DATA)
    store = pickle.loads(pickle.dumps(store))
    end = len(DATA)
    for start, stop in [(0, None), (0, 1), (5, 5), (7, None), (9, 70_000), (end - 1, 10**12), (end, end + 5)]:
        assert store.read(name, start, stop) == DATA[start:stop]
    assert store.read(name, end + 9) == b""
    assert store.stat(name).size == end


def test_an_empty_file_is_not_a_missing_one(pair):
    store, writer = pair
    writer.write("empty", b"")
    assert (store.read("empty"), store.read("empty", 0, 9), store.stat("empty").size) == (b"", b"", 0)
    assert store.stat("absent") is None
    with pytest.raises(MissingFileError, match="/absent does not exist"):
        store.read("absent", 0, 9)


@pytest.mark.parametrize("new", [DATA[::-1] + b"!", b"short"], ids=["longer", "shorter"])
def test_a_read_of_one_version_never_gives_another(pair, new):
    store, writer = pair
    writer.write("file", DATA)
    version = store.stat("file").version
    assert store.read("file", 10, 20, version=version) == DATA[10:20]
    writer.write("file", new)
    with pytest.raises(HeadraceError, match="/file was replaced"):
        store.read("file", 10, 20, version=version)


def test_listing_and_deleting(store):
    assert list(store.list()) == []
    names = [f"{number:02}" for number in range(30)]
    in_parallel(lambda name: store.write(name, name.encode()), [*names, "deep/er/file"])
    assert sorted(file.name for file in store.list(recursive=False)) == names
    assert store.stat("deep/er/file") in list(store.list())
    for _ in range(2):
        store.delete("deep/er/file")
    assert sorted(file.name for file in store.list()) == names


def test_a_listing_has_no_neighbour_whose_name_begins_alike(bucket_folder):
    bucket_folder.store().write("train-2/file", b"x")
    bucket_folder.store().write("train/file", b"x")
    store = open_store(f"{bucket_folder.url}/train/", bucket_folder.storage_options)
    assert [file.name for file in store.list()] == ["file"]


@pytest.mark.s3
def test_a_listing_goes_past_the_thousand_keys_of_a_page(s3_folder):
    store, names = s3_folder.store(), [f"{number:04}" for number in range(1003)]
    in_parallel(lambda name: store.write(name, b""), names)
    assert sorted(file.name for file in store.list()) == names


def test_swap_needs_the_current_version(store):
    assert store.swap("index", b"one", None)
    first = store.stat("index").version
    assert not store.swap("index", b"two", None)
    assert store.swap("index", b"three", first)
    assert not store.swap("index", b"four", first)
    assert not store.swap("absent", b"five", first)
    assert store.read("index") == b"three"


@pytest.mark.parametrize("existing", [False, True])
def test_the_service_refuses_a_swap_that_is_overtaken(bucket_folder, behind_proxy, existing):
    rival = bucket_folder.store()
    if existing:
        rival.write("index", b"old")
    expected = rival.stat("index").version if existing else None
    folder, proxy = behind_proxy(bucket_folder)
    proxy.choose = lambda request: rival.write("index", b"rival") if request.method in ("PUT", "POST") else None
    assert not folder.store().swap("index", b"ours", expected)
    assert rival.read("index") == b"rival"


def test_a_swap_whose_answer_is_lost_still_counts(bucket_folder, behind_proxy):
    folder, proxy = behind_proxy(bucket_folder)
    proxy.fail_next("503", "lost", when=lambda request: request.method in ("PUT", "POST"))
    assert folder.store().swap("index", b"ours", None)
    assert [request.fault for request in proxy.requests if request.fault] == ["503", "lost"]


def test_a_large_file_goes_up_in_parts(bucket_folder, monkeypatch):
    monkeypatch.setattr(s3, "_LARGEST_PUT", 1000)
    bucket_folder.store().write("large", DATA * 90)
    assert bucket_folder.store().read("large") == DATA * 90


def test_a_missing_bucket_is_named(bucket_folder):
    store = open_store(f"{bucket_folder.scheme}://no-such-bucket/data", bucket_folder.storage_options)
    with pytest.raises(HeadraceError, match="no-such-bucket/data/: there is no such bucket"):
        list(store.list())


@pytest.mark.s3
def test_s3_takes_its_endpoint_and_credentials_from_the_usual_variables(s3_folder, monkeypatch):
    s3_folder.store().write("file", b"found")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_folder.endpoint)
    assert open_store(s3_folder.url).read("file") == b"found"


def test_an_anonymous_request_to_s3_is_not_signed(s3_folder, behind_proxy):
    folder, proxy = behind_proxy(s3_folder)
    proxy.choose = lambda request: "404"
    assert folder.store(anonymous=True).stat("file") is None
    assert [request.headers["Authorization"] for request in proxy.requests] == [None]


def test_a_web_server_is_read_only(http_folder):
    with pytest.raises(HeadraceError, match="read-only"):
        http_folder.store().write("file", b"")


@pytest.mark.parametrize(
    ("location", "options", "message"),
    [
        ("ftp://127.0.0.1/data", None, "can't open ftp://"),
        ("s3://", None, "s3://BUCKET/FOLDER"),
        ("s3://key:hunter2@bucket/data", None, "Credentials and endpoints go in storage_options"),
        ("s3://bucket/data?X-Amz-Signature=hunter2", None, "can't be signed"),
        (Path("s3://bucket/data"), None, "pathlib.Path drops one slash"),
        ("http://me:hunter2@127.0.0.1:port/data", None, "https://HOST/FOLDER"),
        ("s3://bucket/data", {"secret": "hunter2"}, "has no 'secret'.*aws_secret_access_key"),
        ("s3://bucket/data", "hunter2", "must be a dict"),
        ("s3://bucket/data", {"endpoint_url": "127.0.0.1:9000"}, "must start with http"),
        ("az://container/data", None, "needs a storage account"),
        ("az://container/data?sv=1&sig=hunter2", None, "can't be signed"),
        ("gs://bucket/data", {"retry_seconds": "long"}, "number of seconds"),
        ("gs://bucket/data", {"anonymous": "no"}, "True or False"),
        ("http://127.0.0.1/data", {"headers": "hunter2"}, "dict of strings"),
    ],
)
def test_a_bad_location_or_option_is_refused_before_any_request(location, options, message):
    with pytest.raises(HeadraceError, match=message) as caught:
        open_store(location, options)
    assert "hunter2" not in str(caught.value)


def test_network_mounts_are_told_from_local_disks(tmp_path, monkeypatch):
    kinds = {"my\\040bucket": "fuse.gcsfuse", "home": "nfs4", "home/scratch": "xfs", "box": "fuse.fuse-overlayfs"}
    kinds |= {"cray": "dvs", "guest": "virtiofs", "wsl": "9p"}
    table = "1 0 8:1 / / rw - ext4 /dev/root rw\n"
    table += "".join(f"2 1 0:9 / {tmp_path}/{at} rw shared:1 - {kind} x rw\n" for at, kind in kinds.items())
    (tmp_path / "mounts").write_text(table)
    (tmp_path / "link").symlink_to(tmp_path / "home")
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", tmp_path / "mounts")

    def is_slow(location, **options):
        return open_store(location, options).fast_path("file") is None

    names = ["my bucket", "home", "link", "home/scratch", "homework", "box"]
    assert [name for name in names if is_slow(tmp_path / name / "data")] == ["my bucket", "home", "link"]
    assert all(is_slow(tmp_path / name) for name in ("cray", "guest", "wsl"))
    assert is_slow("/gcs/bucket/data")
    assert is_slow(f"local:{tmp_path}")
    assert is_slow(tmp_path, slow_mount=True)
    assert not is_slow(tmp_path / "home", slow_mount=False)
