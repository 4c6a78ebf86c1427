"""Whatever is done to a file, reading ends in a HeadraceError or in data."""

import itertools
import os
import random
import shlex
import time
import tracemalloc
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import zstandard

from headrace import HeadraceError, StreamingDataLoader, StreamingDataset, TokensLoader, optimize
from headrace.cli import main
from tests.formats import writers
from tests.formats.catalogue import BLOCKS, FORMATS
from tests.formats.checks import everything, plain
from tests.samples import assert_same
from tests.storage.datasets import wait_for_downloads

ROUNDS = int(os.environ.get("HEADRACE_TEST_MUTATIONS", "40"))
NATIVE = {
    "native": (partial(optimize, str, range(1000, 1900), num_workers=0), None),
    "native tokens": (partial(optimize, np.arange, range(1, 90), item_loader=TokensLoader(), num_workers=0), BLOCKS),
}
_times = itertools.count(1)


@pytest.fixture
def traced():
    tracemalloc.start()
    yield
    # CPython can crash if tracing stops while another thread allocates.
    wait_for_downloads()
    time.sleep(0.1)
    tracemalloc.stop()


def rewrite(path, data):
    """With a time of its own, since writes can come faster than the file system's clock ticks."""
    path.write_bytes(data)
    os.utime(path, (time.time(), next(_times)))


def read_all(folder, loader):
    dataset = StreamingDataset(folder, item_loader=loader)
    with suppress(HeadraceError):  # Most of these samples can't be collated, but the fast path reads them first.
        next(iter(StreamingDataLoader(dataset, batch_size=4)))
    return list(dataset)


def mutated(rng, data, is_tar):
    # Heads, tails and numbers decide how the rest is read, so they get most of the damage.
    data = bytearray(data)
    used = len(data.rstrip(b"\0")) or 1
    digits = [at for at, byte in enumerate(data) if 48 <= byte < 58] or [0]
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.choice([rng.randrange(48), used - 1 - rng.randrange(16), rng.randrange(used), rng.choice(digits)])
        at %= len(data)
        piece = rng.choice([bytes([rng.randrange(256)]), b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(4), b"9", b"0", b"-"])
        data[at : at + rng.choice([len(piece)] * 7 + [0])] = piece
        header = at - at % 512
        if is_tar and data[header + 257 : header + 262] == b"ustar":  # Or the checksum would catch nearly all.
            block = data[header : header + 512]
            data[header + 148 : header + 156] = b"%06o\0 " % (sum(block) - sum(block[148:156]) + 256)
    return bytes(data)


@pytest.mark.parametrize("name", FORMATS)
def test_mutations(tmp_path, name, traced):
    write, loader = FORMATS[name]
    write(tmp_path)
    files = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    assert read_all(tmp_path, loader)
    rng, errors = random.Random(name), 0
    for _ in range(ROUNDS):
        path = rng.choice(list(files))
        rewrite(path, mutated(rng, files[path], name == "tar"))
        tracemalloc.reset_peak()
        try:
            read_all(tmp_path, loader)
        except HeadraceError:
            errors += 1
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
        rewrite(path, files[path])
    assert errors


@pytest.mark.parametrize("name", FORMATS)
def test_any_truncated_file_is_named(tmp_path, name):
    write, loader = FORMATS[name]
    write(tmp_path)
    for path in sorted(tmp_path.iterdir()):
        data = path.read_bytes()
        used = len(data.rstrip(b"\0")) if name == "tar" else len(data)
        for size in (0, 3, used // 2, used - 2):
            rewrite(path, data[:size])
            with pytest.raises(HeadraceError, match=path.name):
                read_all(tmp_path, loader)
        rewrite(path, data)


@pytest.mark.parametrize("name", [*FORMATS, *NATIVE])
def test_a_file_that_is_cut_short_after_its_first_use_never_reads_as_zeros(tmp_path, name):
    write, loader = (FORMATS | NATIVE)[name]
    write(tmp_path)
    for path in sorted(tmp_path.iterdir()):
        data = path.read_bytes()
        used = len(data.rstrip(b"\0"))
        for size in (used - 1, max(used - 300, 1), used // 2):
            rewrite(path, data)
            dataset = StreamingDataset(tmp_path, item_loader=loader)
            whole = list(dataset)
            os.truncate(path, size)
            try:
                again = list(dataset)
            except HeadraceError as error:
                assert path.name in str(error)  # noqa: PT017
            else:  # It was not needed again.
                assert_same(again, whole)
        rewrite(path, data)


@pytest.mark.parametrize("name", ["litdata", "mds"])
@pytest.mark.parametrize("offset", [b"\xf0\xff\xff\xff", bytes(4)])
def test_an_offset_outside_the_samples(tmp_path, name, offset):
    FORMATS[name][0](tmp_path)
    path = next(each for each in sorted(tmp_path.iterdir()) if each.name != "index.json")
    path.write_bytes(path.read_bytes()[:8] + offset + path.read_bytes()[12:])
    with pytest.raises(HeadraceError, match=f"{path.name} is damaged"):
        everything(tmp_path)


@pytest.mark.parametrize("name", ["litdata", "mds"])
@pytest.mark.parametrize("outside", ["../secret", "/tmp/secret", "a/../../secret", "..\\secret", "a\0", ""])
def test_a_name_that_leaves_the_folder(tmp_path, name, outside):
    def change(index):
        for entry in index.get("chunks") or [shard["raw_data"] for shard in index["shards"]]:
            entry.update(filename=outside, basename=outside)

    writers.edit_index(FORMATS[name][0](tmp_path), change)
    with pytest.raises(HeadraceError, match="not inside the dataset's folder"):
        StreamingDataset(tmp_path)


@pytest.mark.parametrize("name", ["litdata", "mds"])
def test_a_missing_file_is_named(tmp_path, name):
    path = sorted(each for each in FORMATS[name][0](tmp_path).iterdir() if each.name != "index.json")[1]
    path.unlink()
    with pytest.raises(HeadraceError, match=f"{path.name} is listed .* but does not exist"):
        everything(tmp_path)


def test_a_shard_is_not_unpacked_beyond_its_recorded_size(tmp_path, traced):
    bomb = zstandard.compress(bytes(200_000_000))
    FORMATS["mds zstd"][0](tmp_path).joinpath("shard.00000.mds.zstd").write_bytes(bomb)
    writers.edit_index(tmp_path, lambda index: index["shards"][0]["zip_data"].update(bytes=len(bomb)))
    wait_for_downloads()
    tracemalloc.clear_traces()
    with pytest.raises(HeadraceError, match="does not unpack to the"):
        everything(tmp_path)
    assert tracemalloc.get_traced_memory()[1] < 20_000_000


def test_a_chunk_that_claims_more_than_the_limit(tmp_path):
    packer = zstandard.ZstdCompressor().compressobj(size=5_000_000_000)
    start = packer.compress(bytes(1000)) + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    FORMATS["litdata whole"][0](tmp_path).joinpath("chunk-0-0.zstd.bin").write_bytes(start)
    with pytest.raises(HeadraceError, match="more than 4,000,000,000 bytes"):
        everything(tmp_path)


@pytest.mark.parametrize("name", ["tar", "megatron", "npy"])
def test_a_file_that_is_replaced_after_opening(tmp_path, name):
    write, loader = FORMATS[name]
    write(tmp_path)
    dataset = StreamingDataset(tmp_path, item_loader=loader)
    for path in tmp_path.iterdir():
        rewrite(path, path.read_bytes())
    with pytest.raises(HeadraceError, match="was replaced"):
        dataset[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_an_editor_saves_it(tmp_path, encoding):
    index = FORMATS["mds"][0](tmp_path) / "index.json"
    index.write_text(index.read_text().replace(", ", ",\r\n"), encoding)
    assert plain(everything(index)) == plain(writers.mds_samples(8))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["notes.doc"], "looked for its own index.headrace, an index.json of LitData or MDS, pictures, and .parquet"),
        (["chunk-0-0.bin"], "without the index.json"),
        (["a/shard.00000.mds.zstd"], "without the index.json"),
        (["0.tar", "0.parquet"], "Choose one kind with a glob"),
        (["0.parquet", "_delta_log/0.json"], "Delta, Iceberg or Hudi table"),
        (["train/index.headrace", "val/index.headrace"], r"holds some, in \['train', 'val'\]"),
        (["0.parquet"], "Git LFS pointer"),
    ],
)
def test_folders_that_are_no_dataset(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1".ljust(130))
    with pytest.raises(HeadraceError, match=message):
        StreamingDataset(tmp_path)


@pytest.mark.parametrize("name", ["rows.csv.zst", "notes/0.TXT"])
def test_rows_and_texts_get_a_command_that_works(tmp_path, name):
    path = tmp_path / "it's $HOME" / name
    path.parent.mkdir(parents=True)
    path.write_bytes(b"weir" if name.endswith("TXT") else zstandard.compress(b"text\nweir\n"))
    with pytest.raises(HeadraceError, match="can't be read in place") as caught:
        StreamingDataset(tmp_path / "it's $HOME")
    _, *arguments, _ = shlex.split(str(caught.value).splitlines()[-1])
    assert main([*arguments, str(tmp_path / "out"), "--num-workers", "0"]) == 0
    assert len(StreamingDataset(tmp_path / "out")) == 1
