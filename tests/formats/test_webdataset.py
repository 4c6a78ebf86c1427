import gzip
import io
import tarfile

import numpy as np
import pytest
import zstandard

from headrace import HeadraceError, StreamingDataset
from headrace.formats.webdataset import reader as webdataset
from tests.formats import writers
from tests.formats.checks import everything, shuffled_with_resume, snapshot
from tests.samples import assert_same


def sample(n):
    fields = {"cls": n, "json": {"a": [None, "é"]}, "seg.png": writers.picture(n), "txt": "水車" * (n % 3)}
    fields |= {"x.npy": np.arange(n), "raw": bytes(n * 128)} if n % 2 else {"npz": {"a": np.eye(2)}}
    return {"__key__": f"v1.2/{'水' * 30 * (n % 3)}{n}", **dict(sorted(fields.items()))}


def archive(path, members, kind=tarfile.GNU_FORMAT):
    with tarfile.open(path, "w", format=kind) as file:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.type, info.size = (tarfile.DIRTYPE, 0) if data is None else (tarfile.REGTYPE, len(data))
            file.addfile(info, io.BytesIO(data or b""))
    return path


@pytest.mark.parametrize("codec", ["", "gz", "bz2", "xz", "zst"])
def test_shards_give_back_what_was_written(tmp_path, codec):
    samples = [sample(n) for n in range(12)]
    for number, part in enumerate([samples[:7], [], samples[7:]]):
        path = tmp_path / f"shard-{number:02}.tar.{codec}".rstrip(".")
        writers.tar(path, part, compress={"gz": True, "zst": False}.get(codec, codec or False))
        if codec == "zst":
            path.write_bytes(zstandard.compress(path.read_bytes()))
    before = snapshot(tmp_path)
    assert_same(everything(tmp_path), samples)
    assert everything(tmp_path, columns=["cls", "raw"])[:2] == [{"cls": 0}, {"cls": 1, "raw": bytes(128)}]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_archives_as_tar_programs_make_them(tmp_path, kind):
    long = f"{'folder' * 20}/{'é' * 20}"
    members = [("./d", None), ("./d/._a.cls", b"\0"), ("./d/a.CLS", b"\xef\xbb\xbf7\r\n"), ("LICENSE", b"x")]
    members += [("./d/a.txt", b""), ("__meta__/a.txt", b"x"), (f"{long}.txt", b"long"), ("./d/a.txt", b"again")]
    wanted = [{"__key__": "./d/a", "cls": 7, "txt": ""}, {"__key__": long, "txt": "long"}]
    assert everything(archive(tmp_path / "A.TAR", members, kind)) == [*wanted, {"__key__": "./d/a", "txt": "again"}]


def test_a_list_of_shards_on_the_web_is_scanned_once(tmp_path, http_folder, behind_proxy):
    samples = [{"__key__": str(n), "cls": n} for n in range(30)]
    for number in range(3):
        writers.tar(tmp_path / f"s-{number + 8:02}.tar", samples[10 * number : 10 * number + 10])
    remote, proxy = behind_proxy(http_folder.upload(tmp_path))
    StreamingDataset(location := remote.url + "/s-{08..10}.tar")
    proxy.requests.clear()
    assert len(StreamingDataset(location)) == 30
    assert sum(each.answered_bytes for each in proxy.requests) <= 3
    assert sorted(shuffled_with_resume(location), key=lambda pair: pair[0]) == list(enumerate(samples))
    with pytest.raises(HeadraceError, match="s-11.tar does not exist"):
        StreamingDataset(remote.url + "/s-{08..11}.tar")


@pytest.mark.parametrize(("name", "value"), [("pyd", {1}), ("npy", np.array([{1}]))])
def test_pickles_are_loaded_only_when_allowed(tmp_path, name, value):
    path = writers.tar(tmp_path / "a.tar", [{"__key__": "k", name: value}])
    assert everything(path, allow_pickle=True)[0][name] == value
    with pytest.raises(HeadraceError, match=f"'{name}' of .* is pickled"):
        everything(path)


def test_a_bad_image_is_the_fault_of_its_sample_alone(tmp_path):
    good = writers.image_file(writers.picture(0), "JPEG")
    path = archive(tmp_path / "a.tar", [(f"{n}.jpg", b"no image" if n == 3 else good) for n in range(9)])
    keys = [each["__key__"] for each in StreamingDataset(path, on_error="replace")]
    assert (len(keys), sorted(set(keys))) == (9, list("01245678"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])
def test_shards_joined_with_cat_are_read_whole(tmp_path, pack):
    shards = [[{"__key__": str(n), "cls": 10 * shard + n} for n in range(shard or 1)] for shard in range(4)]
    parts = [pack(writers.tar(tmp_path / "part.tar", shard).read_bytes()) for shard in shards]
    (tmp_path / "all.tar").write_bytes(b"".join(parts))
    assert everything(tmp_path / "all.tar") == [sample for shard in shards for sample in shard]
    (tmp_path / "cut.tar").write_bytes(b"".join(parts[:3]) + parts[3][: 700 if pack is bytes else 30])
    with pytest.raises(HeadraceError, match="cut.tar is damaged"):
        everything(tmp_path / "cut.tar")


def test_members_that_are_not_sorted_by_key(tmp_path):
    members = [("a.txt", b"x"), ("b.txt", b"y"), ("a.cls", b"1"), ("b.cls", b"2")]
    with pytest.raises(HeadraceError, match="members of 'a' .* half samples.*--sort=name"):
        StreamingDataset(archive(tmp_path / "a.tar", members))


def test_a_linked_member_is_not_dropped_in_silence(tmp_path):
    (tmp_path / "a.txt").write_text("x")
    (tmp_path / "b.txt").hardlink_to(tmp_path / "a.txt")
    with tarfile.open(tmp_path / "a.tar", "w") as file:
        for name in ("a.txt", "b.txt"):
            file.add(tmp_path / name, name)
    with pytest.raises(HeadraceError, match="'b.txt' .* is a link.*--hard-dereference"):
        StreamingDataset(tmp_path / "a.tar")


def test_a_field_twice(tmp_path):
    with pytest.raises(HeadraceError, match="'a.TXT' twice"):
        StreamingDataset(archive(tmp_path / "a.tar", [("a.txt", b""), ("a.TXT", b"")]))


def test_a_shard_that_unpacks_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(webdataset, "MAX_UNPACKED_BYTES", 5_000_000)
    writers.tar(tmp_path / "a.tgz", [{"__key__": "k", "raw": bytes(6_000_000)}], compress=True)
    with pytest.raises(HeadraceError, match="a.tgz unpacks to more than"):
        StreamingDataset(tmp_path)
