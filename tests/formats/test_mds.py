"""The tests that take `streaming` need Mosaic's package, which the `mds` nox session has."""

import io
from decimal import Decimal

import numpy as np
import pytest
from PIL import Image

from headrace import HeadraceError, StreamingDataLoader, StreamingDataset
from tests.formats import writers
from tests.formats.checks import assert_fast_path_agrees, everything, shuffled_with_resume, snapshot
from tests.formats.mosaic import import_streaming
from tests.samples import assert_same

NUMBERS = [
    f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64) if (kind, bits) != ("float", 8)
]


@pytest.fixture(scope="module")
def streaming():
    return import_streaming() or pytest.skip("MosaicML Streaming is not installed: run `nox -s mds`")


def write(streaming, folder, columns, samples, **options):
    with streaming.MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return folder


def jpeg(n):
    return Image.open(io.BytesIO(writers.image_file(writers.picture(n), "JPEG")))


def every_encoding(n):
    return {
        **{name: np.dtype(name).type(n) for name in NUMBERS},
        "str": ["水車 ✓", "", "a\0"][n % 3] * n,
        "bytes": bytes(range(n)),
        "json": [None, {"a": [1, None, "é"]}, []][n % 3],
        "int": -(2**62) + n,
        "str_int": 10**30 + n,
        "str_float": n / 3,
        "str_decimal": Decimal(n) / 8,
        "ndarray": np.full((n % 3 + 1, 2), n, NUMBERS[n % len(NUMBERS)]),
        "ndarray:uint16": np.arange(1 + 40 * n, dtype="uint16"),
        "ndarray:float32:2,3": np.full((2, 3), n, "float32"),
        "png": writers.picture(n, mode="RGBA"),
        "pil": writers.picture(n, (n + 1, 2), "L"),
        "jpeg": jpeg(n),
        "list[png]": [writers.picture(n)] * (n % 3),
        "list[pil]": [writers.picture(n)] * (n % 2),
        "list[jpeg]": [jpeg(n)] * (n % 2),
        "pkl": {n, "x"},
    }


@pytest.mark.parametrize("compression", [None, "zstd:7", "gz", "bz2", "br:3", "snappy"])
def test_every_encoding_reads_as_in_mosaic(streaming, tmp_path, compression):
    samples, columns = [every_encoding(n) for n in range(12)], {name: name for name in every_encoding(0)}
    options = {"size_limit": 9000, "hashes": ["sha256", "xxh3_64"]}
    theirs = streaming.LocalDataset(str(write(streaming, tmp_path / "plain", columns, samples, **options)))
    folder = write(streaming, tmp_path / "ours", columns, samples, compression=compression, **options)
    before = snapshot(folder)
    read = everything(folder, allow_pickle=True)
    assert len(StreamingDataset(folder)._headrace_source.segments) > 2
    assert_same(read, [theirs[n] for n in range(12)])
    lossless = [name for name in columns if "jpeg" not in name]
    assert_same([[each[name] for name in lossless] for each in read], [[s[name] for name in lossless] for s in samples])
    assert snapshot(folder) == before
    with pytest.raises(HeadraceError, match="'pkl' of .* is pickled"):
        everything(folder)


def test_arrays_of_jpeg_files(streaming, tmp_path):
    files = [bytearray(writers.image_file(writers.picture(n), "JPEG")) for n in range(2)]
    [sample] = everything(write(streaming, tmp_path, {"a": "jpeg_array"}, [{"a": files}]))
    assert [image.fp.getvalue() for image in sample["a"]] == files


def test_folders_of_parallel_writers_with_and_without_a_merged_index(streaming, tmp_path):
    samples = writers.mds_samples(14)
    write(streaming, tmp_path / "0", writers.MDS_COLUMNS, samples[:9], size_limit=600, compression="zstd")
    write(streaming, tmp_path / "1", writers.MDS_COLUMNS, samples[9:], size_limit=600)
    assert_same(everything(tmp_path), samples)
    streaming.base.util.merge_index([str(tmp_path / name / "index.json") for name in "01"], str(tmp_path))
    assert_same(everything(tmp_path), samples)


def test_the_fast_path_agrees_for_every_number(streaming, tmp_path):
    # torch can't collate scalars of uint64.
    names = [*(name for name in NUMBERS if name != "uint64"), "int", "ndarray:float32:2,3", "str"]
    samples = [{name: every_encoding(n)[name] for name in names} | {"ndarray": np.full((2, 2), n)} for n in range(9)]
    folder = write(streaming, tmp_path, {name: name for name in samples[0]}, samples, size_limit=1500)
    assert_fast_path_agrees(StreamingDataset(folder), stacks=[*names[:-1], "ndarray"])


def test_mosaic_reads_the_shards_that_the_other_tests_write(streaming, tmp_path):
    theirs = streaming.LocalDataset(str(writers.mds(tmp_path, samples := writers.mds_samples(12))))
    assert_same([theirs[n] for n in range(len(theirs))], samples)


@pytest.mark.parametrize(
    "options", [{}, {"hashed": True}, {"compression": "zstd"}, {"compression": "gz", "hashed": True}]
)
def test_a_web_server_gives_the_order_that_a_folder_does(tmp_path, http_folder, options):
    folder = writers.mds(tmp_path, samples := writers.mds_samples(33), **options)
    seen = shuffled_with_resume(http_folder.upload(folder).url)
    assert_same(seen, [(index, samples[index]) for index, _ in shuffled_with_resume(folder)])
    assert sorted(index for index, _ in seen) == list(range(33))


def test_workers_get_the_same_batches(tmp_path):
    dataset = StreamingDataset(
        writers.mds(tmp_path, writers.mds_samples(40), compression="zstd"), columns=["id", "text"]
    )
    assert_fast_path_agrees(dataset, stacks=["id"])
    alone, helped = (list(StreamingDataLoader(dataset, 8, shuffle=True, num_workers=n)) for n in (0, 2))
    assert_same(helped, alone)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("compression", [None, "gz"])
def test_a_hash_catches_one_changed_byte(tmp_path, http_folder, compression, remote):
    shard = next(writers.mds(tmp_path, writers.mds_samples(4), compression=compression, hashed=True).glob("shard.*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\7")
    with pytest.raises(HeadraceError, match="shard.00000.mds.* does not match its sha1 hash"):
        everything(http_folder.upload(tmp_path).url if remote else tmp_path)


def test_a_shard_that_is_spoilt_on_the_way_is_fetched_again(tmp_path, http_folder, behind_proxy):
    remote, proxy = behind_proxy(
        http_folder.upload(writers.mds(tmp_path, samples := writers.mds_samples(4), hashed=True))
    )
    faults = ["corrupt"] * 2
    proxy.choose = lambda request: faults.pop() if faults and is_download(request) else None
    assert_same(everything(remote.url), samples)
    assert not faults


def is_download(request):
    return request.path.endswith(".mds") and request.headers["Range"] != "bytes=0-0"


def test_large_samples_are_read_a_field_at_a_time(tmp_path):
    samples = [
        each | {"text": f"{n}é" * (20_000 + n), "vector": each["vector"][:1]}
        for n, each in enumerate(writers.mds_samples(7))
    ]
    dataset = StreamingDataset(writers.mds(tmp_path, samples))
    assert_same(everything(tmp_path), samples)
    assert_fast_path_agrees(dataset, stacks=["id", "vector"])
    shard = tmp_path / "shard.00000.mds"
    (tmp_path / "new").write_bytes(shard.read_bytes().replace(b"1", b"2"))
    (tmp_path / "new").replace(shard)
    with pytest.raises(HeadraceError, match="was replaced"):
        dataset[1]


def test_shards_may_differ_in_their_columns(tmp_path):
    folder = writers.mds(tmp_path, samples := writers.mds_samples(10))
    writers.edit_index(folder, lambda index: index["shards"][1].update(column_names=["id", "words", "vector"]))
    assert everything(folder, columns=["text"]) == [{"text": each["text"]} for each in samples[:5]] + [{}] * 5


def test_shards_added_at_the_end_are_an_append(tmp_path):
    def ids(count, state=None):
        dataset = StreamingDataset(writers.mds(tmp_path / str(count), writers.mds_samples(count)), columns=["id"])
        loader = StreamingDataLoader(dataset, batch_size=5, shuffle=True)
        if state:
            loader.load_state_dict(state)
        return loader, (batch["id"].tolist() for batch in loader)

    loader, batches = ids(20)
    first, state = next(batches), loader.state_dict()
    rest = ids(30, state)[1]
    assert sorted(first + next(rest) + next(rest) + next(rest)) == list(range(20))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"format": "csv"}, "format 'csv'"),
        ({"column_encodings": ["int", "str", "mine"]}, "encoding 'mine'"),
        ({"compression": "lz4:1"}, "compression 'lz4'"),
        ({"samples": 10**9}, "1,000,000,000 samples in only"),
        ({"raw_data": {"basename": "a", "bytes": 10**10}}, "more than 4,000,000,000 bytes"),
        ({"zip_data": {"basename": "a", "bytes": 1, "hashes": {"crc": "0"}}}, "'crc'"),
    ],
)
def test_what_is_unknown_or_too_large_is_named_on_opening(tmp_path, change, message):
    folder = writers.mds(tmp_path, writers.mds_samples(3), compression="zstd")
    writers.edit_index(folder, lambda index: index["shards"][0].update(change))
    with pytest.raises(HeadraceError, match=message):
        StreamingDataset(folder)
