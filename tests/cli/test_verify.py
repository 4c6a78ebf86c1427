import json
import os
from pathlib import Path

import numpy as np
import pytest

from headrace import StreamingDataset, optimize
from tests.formats import writers


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0xFF
    path.write_bytes(data)


def bad_files(result):
    assert result.status == (0 if result.json["ok"] else 1)
    return [each["file"] for each in result.json["bad"]]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_each_bad_chunk_is_named(headrace, compression):
    def sample(n):
        return np.random.default_rng(n).integers(0, 4, 100_000, np.uint8).tobytes()

    optimize(sample, range(14), "data", chunk_size=2, compression=compression, num_workers=0)
    assert len(list(StreamingDataset("data"))) == 14  # The cache now has good copies.
    chunks = sorted(Path("data").glob("*.chunk"))
    assert f"every byte of the index and of {len(chunks)} chunks" in headrace("verify", "data").out
    flip(chunks[0], 20)
    flip(chunks[1], -3000)
    os.truncate(chunks[2], chunks[2].stat().st_size - 1)
    chunks[3].unlink()
    chunks[4].write_bytes(chunks[4].read_bytes() + b"\0")
    assert bad_files(headrace("verify", "data", "--json")) == [each.name for each in chunks[:5]]
    result = headrace("verify", "data")
    assert [each.name in result.out for each in chunks] == [True] * 5 + [False] * (len(chunks) - 5)
    assert f"5 of {len(chunks)} files are bad" in result.error


def test_no_byte_of_any_file_can_change_unseen(headrace):
    optimize(str, range(3), "data", num_workers=0)
    for path in [*Path("data").glob("*.chunk"), Path("data/index.headrace")]:
        for at in range(0, path.stat().st_size, 7):
            flip(path, at)
            result = headrace("verify", "data")
            assert result.status == 1
            assert path.name in result.out + result.err
            flip(path, at)


def test_a_bucket_is_read_and_not_its_cached_copy(headrace, s3_folder):
    optimize(str, range(10), "data", chunk_size=5, num_workers=0)
    flags = [s3_folder.upload("data").url, "--json", "--storage-options", json.dumps(s3_folder.storage_options)]
    assert len(list(StreamingDataset(s3_folder.url, storage_options=s3_folder.storage_options))) == 10
    assert bad_files(headrace("verify", *flags)) == []
    flip(chunk := min(Path("data").glob("*.chunk")), -1)
    s3_folder.upload("data")
    assert bad_files(headrace("verify", *flags)) == [chunk.name]


def write_parquet(folder):
    return [writers.parquet(folder / f"{n}.parquet", [{"id": n}] * 50) for n in range(4)]


def write_tars(folder):
    return [writers.tar(folder / f"{n}.tar", [{"__key__": "a", "data": bytes(20_000)}]) for n in range(4)]


def write_megatron(folder):
    for n in range(4):
        writers.megatron(folder / str(n), [[np.arange(30, dtype="int32")]])
    return sorted(folder.glob("*.bin"))


def write_tokens(folder):
    return [writers.llmc(folder / f"{n}.bin", np.arange(3000, dtype="uint16")) for n in range(4)]


def write_mds(folder):
    return sorted(writers.mds(folder, writers.mds_samples(20)).glob("*.mds"))


def write_litdata(folder):
    return sorted(writers.litdata(folder, [{"id": n} for n in range(20)], chunk_size=5).glob("*.bin"))


@pytest.mark.parametrize("write", [write_parquet, write_tars, write_megatron, write_tokens, write_mds, write_litdata])
def test_other_formats_go_on_after_a_bad_file(headrace, tmp_path, write):
    files = write(tmp_path / "data")
    result = headrace("verify", "data")
    assert result.status == 0
    assert "4 files" in result.out
    assert "need not have checksums" in result.out
    for path in files[::2]:
        os.truncate(path, path.stat().st_size // 2)
    assert bad_files(headrace("verify", "data", "--json")) == [each.name for each in files[::2]]


def test_a_hash_is_checked_again_though_the_cache_vouches_for_it(headrace, tmp_path):
    shard = writers.mds(tmp_path / "data", writers.mds_samples(10), hashed=True) / "shard.00001.mds"
    assert len(list(StreamingDataset("data"))) == 10
    before = shard.stat()
    flip(shard, -1)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bad_files(headrace("verify", "data", "--json")) == [shard.name]


def test_a_refusal_to_unpickle_blames_no_file(headrace, tmp_path):
    writers.tar(tmp_path / "data/a.tar", [{"__key__": "a", "pickle": {1, 2}}])
    result = headrace("verify", "data")
    assert "--allow-pickle" in result.error
    assert not result.out
    assert headrace("verify", "data", "--allow-pickle").status == 0


def test_images_are_decoded(headrace, tmp_path):
    whole = writers.image_file(writers.picture(0, (64, 64)), "JPEG")
    writers.tar(tmp_path / "data/a.tar", [{"__key__": "a", "jpg": whole}, {"__key__": "b", "jpg": whole[:-900]}])
    result = headrace("verify", "data")
    assert result.status == 1
    assert "a.tar" in result.out
    assert "its sample 1 can't be decoded" in result.out
