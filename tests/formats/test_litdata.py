import io
import json
import pickle
import struct
from collections import OrderedDict

import numpy as np
import pyarrow as pa
import pytest
import torch
import zstandard
from PIL import Image

from headrace import HeadraceError, StreamingDataLoader, StreamingDataset, TokensLoader
from tests.formats import writers
from tests.formats.checks import assert_fast_path_agrees, cut, everything, marks, marks_in, plain, snapshot
from tests.samples import assert_same

LAYOUTS = {
    "plain": {},
    "whole": {"compression": "zstd", "compression_level": "chunk"},
    "framed": {"compression": "zstd", "compression_level": "batch", "compression_batch_size": 3},
    "by sample": {"compression": "zstd:9", "compression_level": "sample"},
}


def rich(n):
    return {
        "id": n - 3,
        "score": [0.5, float("inf"), -0.0][n % 3],
        "flag": n % 2 == 0,
        "text": ["水車 ✓", "", "a\0b"][n % 3] * (n + 1),
        "blob": bytes(range(n)),
        "vector": np.arange(n % 4 + 1, dtype="float16"),
        "grid": np.full((2, n % 3 + 1), n, "uint32"),
        "pair": (torch.full((2, 2), n, dtype=torch.float16), torch.arange(n + 1)),
        "scalar": torch.tensor(n, dtype=torch.int8),
        "image": writers.picture(n, mode="L"),
    }


def rows(count):
    return [
        {"id": n, "text": "é" * (n % 7), "note": None if n % 3 else "x", "ids": list(range(n % 4)), "meta": {"n": [n]}}
        for n in range(count)
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_back_what_was_written(tmp_path, layout):
    samples = [rich(n) for n in range(23)]
    folder = writers.litdata(tmp_path, samples, chunk_size=7, **LAYOUTS[layout])
    before = snapshot(folder)
    assert_same(everything(folder), samples)
    assert_same(everything(folder, columns=["text", "id"]), [{"text": s["text"], "id": s["id"]} for s in samples])
    assert snapshot(folder) == before
    assert (StreamingDataset(folder)._headrace_source.unit_edges is not None) == (layout == "whole")


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}])
def test_arrow_chunks_of_several_batches(tmp_path, options):
    folder = writers.litdata(tmp_path, samples := rows(900), chunk_size=600, **options)
    assert (folder / "chunk-0-0.bin").read_bytes().endswith(b"LDARW01\0")
    assert everything(folder) == samples
    assert everything(folder, columns=["note"]) == [{"note": each["note"]} for each in samples]


def test_a_part_of_a_large_arrow_chunk_is_fetched_alone(tmp_path, http_folder, behind_proxy):
    rng = np.random.default_rng(0)
    samples = [{"id": n, "text": rng.bytes(2500).hex()} for n in range(1100)]
    remote, proxy = behind_proxy(http_folder.upload(writers.litdata(tmp_path, samples, chunk_size=2000)))
    dataset = StreamingDataset(remote.url)
    assert (dataset[300], dataset[1099]) == (samples[300], samples[1099])
    assert sum(each.answered_bytes for each in proxy.requests) < (tmp_path / "chunk-0-0.bin").stat().st_size / 2


@pytest.mark.parametrize("form", ["stream", "uneven batches", "compressed whole"])
def test_rarer_forms_of_arrow_chunks(tmp_path, form):
    chunk = writers.litdata(tmp_path, samples := rows(300), chunk_size=300) / "chunk-0-0.bin"
    table, ipc = pa.Table.from_pylist(samples), io.BytesIO()
    with (pa.ipc.new_stream if form == "stream" else pa.ipc.new_file)(ipc, table.schema) as writer:
        writer.write_table(table, 170)
    data = chunk.read_bytes()[: 4 * 302] + ipc.getvalue() + struct.pack("<I", ipc.tell()) + b"LDARW01\0"
    chunk.write_bytes(zstandard.compress(data) if form == "compressed whole" else data)
    assert everything(tmp_path) == samples


def test_tuples_jpegs_and_json_leaves(tmp_path):
    files = [writers.image_file(writers.picture(n), "JPEG") for n in range(4)]
    for n, file in enumerate(files):
        (tmp_path / f"{n}.jpg").write_bytes(file)
    extras = [[1, 2], [], ["é", ""], [{"a": 1, "b": None}, {"a": 2.5, "b": "x"}]]
    samples = [
        {"image": Image.open(tmp_path / f"{n}.jpg"), "extra": extra, "inner": OrderedDict(z=(n, "x"))}
        for n, extra in enumerate(extras)
    ]
    read = everything(writers.litdata(tmp_path, samples, chunk_size=3))
    assert [each["image"].fp.getvalue() for each in read] == files
    assert [(each["extra"], each["inner"]) for each in read] == [(extras[n], {"z": (n, "x")}) for n in range(4)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_fast_path_agrees(tmp_path, layout):
    samples = [
        {"id": n, "ok": n > 4, "text": str(n), "grid": np.full((2, 3), n / 2), "pair": (torch.tensor([n, 1]), n / 4)}
        | {"square": torch.full((2, 2), n)}
        for n in range(10)
    ]
    dataset = StreamingDataset(writers.litdata(tmp_path, samples, chunk_size=4, **LAYOUTS[layout]))
    assert_fast_path_agrees(dataset, stacks=["id", "ok", "grid", "square"])


def test_bfloat16_which_has_a_code_though_this_release_cannot_write_it(tmp_path):
    samples = [(torch.full((2, 2), n, dtype=torch.bfloat16), torch.full((3,), n, dtype=torch.bfloat16)) for n in (1, 2)]
    folder = writers.litdata(
        tmp_path, [tuple(each.view(torch.int16) for each in pair) for pair in samples], chunk_size=9
    )
    chunk = folder / "chunk-0-0.bin"
    chunk.write_bytes(chunk.read_bytes().replace(struct.pack(">II", 14, 2), struct.pack(">II", 10, 2)))
    writers.edit_index(folder, lambda index: index["config"].update(data_format=["tensor", "no_header_tensor:10"]))
    assert_same(everything(folder), samples)
    assert_fast_path_agrees(StreamingDataset(folder))


def test_arrays_of_one_size_and_two_shapes_are_not_stacked_as_one(tmp_path):
    folder = writers.litdata(tmp_path, [(np.zeros((2, 3)), 0), (np.zeros((3, 2)), 1)], chunk_size=4)
    with pytest.raises(HeadraceError, match="shape varies"):
        next(iter(StreamingDataLoader(StreamingDataset(folder), batch_size=2)))


@pytest.mark.parametrize("layout", ["plain", "whole"])
@pytest.mark.parametrize("as_tensors", [False, True])
def test_token_chunks_are_cut_one_by_one(tmp_path, layout, as_tensors):
    arrays = writers.documents(40, "int32" if as_tensors else "uint16")
    given = [torch.from_numpy(each) for each in arrays] if as_tensors else arrays
    folder = writers.litdata(tmp_path, given, tokens=True, chunk_size=150, **LAYOUTS[layout])
    left = iter(arrays)
    chunks = [
        [next(left) for _ in range(c["chunk_size"])] for c in json.loads((folder / "index.json").read_text())["chunks"]
    ]
    blocks = cut(map(np.concatenate, chunks), 16)
    assert_same(everything(folder), given)
    assert_same(
        everything(folder, item_loader=TokensLoader(16)), [*map(torch.from_numpy, blocks)] if as_tensors else blocks
    )
    marked = everything(folder, item_loader=TokensLoader(16, boundaries=True))
    assert ([plain(each["input_ids"]) for each in marked], marks_in(marked)) == (plain(blocks), marks(chunks, 16))


def test_a_token_chunk_that_was_not_counted(tmp_path):
    folder = writers.litdata(tmp_path, arrays := writers.documents(5), tokens=True, chunk_size=1000)
    writers.edit_index(folder, lambda index: index["chunks"][0].update(dim=None))
    assert_same(everything(folder, item_loader=TokensLoader(8)), cut([np.concatenate(arrays)], 8))


def test_a_chunk_that_litdata_has_unpacked_in_place(tmp_path):
    folder = writers.litdata(tmp_path, samples := [(n, "x") for n in range(5)], chunk_size=9, **LAYOUTS["whole"])
    packed = folder / "chunk-0-0.zstd.bin"
    (folder / "chunk-0-0.bin").write_bytes(zstandard.decompress(packed.read_bytes()))
    packed.unlink()
    assert everything(folder) == samples


def test_an_index_of_parquet_files(tmp_path):
    writers.parquet(tmp_path / "b.parquet", rows(5)[:2])
    writers.parquet(tmp_path / "a.parquet", rows(5)[2:])
    chunks = [{"filename": "b.parquet"}, {"filename": "a.parquet"}]
    (tmp_path / "index.json").write_text(json.dumps({"chunks": chunks, "config": {"item_loader": "ParquetLoader"}}))
    assert plain(everything(tmp_path)) == rows(5)


def test_pickles_are_loaded_only_when_allowed(tmp_path, monkeypatch):
    folder = writers.litdata(tmp_path, samples := [{"v": np.zeros(2), "set": {n}} for n in range(3)], chunk_size=9)
    assert_same(everything(folder, allow_pickle=True), samples)
    monkeypatch.setattr(pickle, "loads", pytest.fail)
    assert_same(everything(folder, columns=["v"]), [{"v": np.zeros(2)}] * 3)
    with pytest.raises(HeadraceError, match="'set' of .* is pickled.*allow_pickle=True"):
        everything(folder, on_error="replace")


def deep_spec(depth):
    node = {"type": None}
    for _ in range(depth):
        node = {"type": "builtins.tuple", "children_spec": [node]}
    return json.dumps([1, node])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_format": ["int", "mine"]}, "serializer 'mine'"),
        ({"data_format": ["int", "no_header_numpy:14"]}, "serializer 'no_header_numpy:14'"),
        ({"encryption": {"algorithm": "fernet"}}, "encryption"),
        ({"item_loader": "TemporalArrayLoader"}, "TemporalArrayLoader"),
        ({"compression": "lz4"}, "'lz4'"),
        ({"data_spec": '[2, {"type": null}]'}, "version 2"),
        ({"data_spec": '[1, {"type": "my.Box"}]'}, "'my.Box'"),
        ({"data_spec": deep_spec(70)}, "more than 64 deep"),
    ],
)
def test_what_is_unknown_is_named_on_opening(tmp_path, change, message):
    folder = writers.litdata(tmp_path, [(1, "x")], chunk_size=9)
    writers.edit_index(folder, lambda index: index["config"].update(change))
    with pytest.raises(HeadraceError, match=message):
        StreamingDataset(folder)


def test_samples_that_are_not_tokens_are_not_cut(tmp_path):
    with pytest.raises(HeadraceError, match="can't be cut into blocks"):
        StreamingDataset(writers.litdata(tmp_path, [(1, "x")], chunk_size=9), item_loader=TokensLoader(2))
