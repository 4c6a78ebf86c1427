import argparse
import datetime
import io
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from headrace import HeadraceError, StreamingDataset, TokensLoader, optimize
from headrace.cli.commands import convert as command
from headrace.formats import scan
from headrace.formats.tokens import flat
from headrace.prepare import export
from headrace.storage.stores.local import LocalStore
from tests.formats import writers
from tests.formats.checks import cut, everything, snapshot
from tests.prepare.support import killed_at
from tests.samples import assert_same, write

SAMPLES = writers.mds_samples(23)


def convert(*arguments):
    command.add_arguments(parser := argparse.ArgumentParser())
    workers = [] if {"parquet", "--num-workers"} & set(arguments) else ["--num-workers", "0"]
    command.run(parser.parse_args([*map(str, arguments), *workers]))
    return arguments[1]


@pytest.mark.parametrize(
    ("source", "workers"),
    [
        (lambda folder: writers.mds(folder, SAMPLES, compression="zstd"), "2"),
        (lambda folder: writers.litdata(folder, SAMPLES, chunk_size=7), "0"),
        (lambda folder: write(folder, SAMPLES), "0"),
    ],
)
def test_samples_and_their_order_are_kept(tmp_path, capsys, source, workers):
    before = snapshot(folder := source(tmp_path / "in"))
    output = convert(folder, tmp_path / "out", "--compression", "zstd", "--num-workers", workers)
    assert (output / "index.headrace").exists()
    assert_same(everything(output), SAMPLES)
    assert "holds 23 samples" in capsys.readouterr().out
    assert snapshot(folder) == before


@pytest.mark.s3
def test_a_conversion_between_buckets_that_fails_can_be_run_again(tmp_path, s3_folder):
    writers.mds(tmp_path / "in", SAMPLES, compression="gz")
    store, name = s3_folder.upload(tmp_path).store(), "in/shard.00003.mds.gz"
    arguments = (
        f"{s3_folder.url}/in",
        f"{s3_folder.url}/out",
        "--storage-options",
        json.dumps(s3_folder.storage_options),
    )
    store.delete(name)
    with pytest.raises(HeadraceError, match="shard.00003.mds.gz is listed"):
        convert(*arguments)
    store.write(name, (tmp_path / name).read_bytes())
    assert_same(everything(convert(*arguments), storage_options=s3_folder.storage_options), SAMPLES)


def test_a_jpeg_is_not_encoded_again(tmp_path):
    file = writers.image_file(writers.picture(0), "JPEG")
    source = writers.tar(tmp_path / "in" / "a.tar", [{"__key__": "k", "jpg": file, "cls": 3}])
    [sample] = everything(convert(source, tmp_path / "out", "--columns", "jpg,cls"))
    assert (list(sample), sample["jpg"].fp.getvalue(), sample["cls"]) == (["jpg", "cls"], file, 3)


def test_dates_stay_dates_and_decimals_become_text(tmp_path):
    source = writers.parquet(tmp_path / "a.parquet", [{"day": datetime.date(2024, 2, 29), "price": Decimal("1.50")}])
    assert everything(convert(source, tmp_path / "out")) == [{"day": np.datetime64("2024-02-29"), "price": "1.50"}]


def test_no_token_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(flat, "_PIECE_TOKENS", 16)
    documents = writers.documents(9, "uint16")
    for number, tokens in enumerate(documents):
        writers.llmc(tmp_path / "flat" / f"{number}.bin", tokens)
    writers.megatron(tmp_path / "megatron" / "a", [[each] for each in documents], code=8)
    for name in ("flat", "megatron"):
        output = convert(tmp_path / name, tmp_path / f"{name}-out")
        assert_same(everything(output, item_loader=TokensLoader(3)), cut([np.concatenate(documents)], 3))
    assert_same(everything(output), documents)


def test_pickles_need_the_flag(tmp_path):
    source = writers.tar(tmp_path / "in" / "a.tar", [{"__key__": "k", "pyd": [1]}])
    with pytest.raises(HeadraceError, match="pass --allow-pickle"):
        convert(source, tmp_path / "refused")
    assert everything(convert(source, tmp_path / "out", "--allow-pickle")) == [{"__key__": "k", "pyd": [1]}]


def test_a_sample_that_can_not_be_decoded_is_named(tmp_path):
    samples = [{"__key__": str(n), "json": b"{" if n == 2 else b"1"} for n in range(4)]
    with pytest.raises(HeadraceError, match="Sample 2 of .* can't be decoded"):
        convert(writers.tar(tmp_path / "in" / "a.tar", samples), tmp_path / "out", "--to", "parquet")


def test_an_export_is_read_by_pyarrow_and_by_headrace(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_MOST_SAMPLES_AT_ONCE", 2)
    monkeypatch.setattr(export, "_FILE_BYTES", 1)
    samples = [
        {"id": n, "note": "é" if n > 3 else None, "grid": np.full((2, 1), n, "uint8"), "image": writers.picture(n)}
        | {"half": torch.tensor([n], dtype=torch.bfloat16), "meta": {"a": n} | ({"b": [0.5]} if n > 2 else {})}
        | ({"late": b"\0"} if n == 4 else {})
        for n in range(5)
    ]
    output = convert(write(tmp_path / "in", samples), tmp_path / "out", "--to", "parquet", "--compression", "zstd")
    schemas = [pq.read_schema(path) for path in sorted(output.glob("*.parquet"))]
    assert schemas == schemas[:1] * 3
    assert schemas[0].field("grid").type == pa.list_(pa.list_(pa.uint8()))
    rows = pq.read_table(output).to_pylist()
    assert_same([Image.open(io.BytesIO(row.pop("image")["bytes"])) for row in rows], [s["image"] for s in samples])
    assert rows == [
        {"id": n, "note": each["note"], "grid": [[n], [n]], "half": [n], "late": each.get("late")}
        | {"meta": {"a": n, "b": each["meta"].get("b")}}
        for n, each in enumerate(samples)
    ]
    assert_same([each["image"] for each in everything(output)], [each["image"] for each in samples])


@pytest.mark.parametrize(
    ("samples", "rows"),
    [
        ([np.arange(3), np.arange(0)], [{"value": [0, 1, 2]}, {"value": []}]),
        ([(1, "a"), (2.5, "")], [{"0": 1, "1": "a"}, {"0": 2.5, "1": ""}]),
    ],
)
def test_samples_that_are_not_dicts(tmp_path, samples, rows):
    output = convert(write(tmp_path / "in", samples), tmp_path / "out", "--to", "parquet")
    assert pq.read_table(output).to_pylist() == rows


@pytest.mark.parametrize("through", [None, "convert", "optimize"])
def test_types_nulls_and_features_come_back_from_an_export(tmp_path, headrace, through):
    features = {
        "audio": {"_type": "Audio", "sampling_rate": 16_000},
        "label": {"_type": "ClassLabel", "names": ["cat", "dog"]},
    }
    columns = {
        "audio": pa.array(
            [{"bytes": b"RIFF", "path": None}] * 2, pa.struct({"bytes": pa.binary(), "path": pa.string()})
        ),
        "label": pa.array([1, None]),
        "small": pa.array([None, 3], pa.int8()),
        "price": pa.array([Decimal("1.50"), None], pa.decimal128(9, 2)),
        "day": pa.array([datetime.date(2024, 2, 29), None]),
        "when": pa.array([1, 2], pa.timestamp("ns", "Europe/Berlin")),
        "far": pa.array([3_000_000, None], pa.date32()),
        "took": pa.array([None, 1_500_000_000], pa.duration("ns")),
        "vector": pa.array([[0.5, 1], [2, 3]], pa.list_(pa.float32(), 2)),
        "words": pa.array([["a"], []], pa.large_list(pa.large_string())),
    }
    pq.write_table(
        pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}), "a.parquet"
    )
    assert not through or headrace(through, "a.parquet", "native", "--num-workers", 0).status == 0
    assert headrace("convert", "native" if through else "a.parquet", "out", "--to", "parquet").status == 0
    exported = pq.read_table("out")
    assert exported.equals(pq.read_table("a.parquet"))
    assert json.loads(exported.schema.metadata[b"huggingface"])["info"]["features"] == features
    headrace("convert", "native" if through else "a.parquet", "one", "--to", "parquet", "--columns", "small")
    assert pq.read_table("one").to_pydict() == {"small": [None, 3]}


def test_the_datasets_library_finds_the_classes_and_images_of_an_export(tmp_path, headrace):
    import datasets

    for name in ("cat", "dog"):
        (tmp_path / "in" / name).mkdir(parents=True)
        writers.picture(0).save(tmp_path / "in" / name / "a.png")
    headrace("optimize", "in", "native", "--num-workers", 0)
    headrace("convert", "native", "out", "--to", "parquet")
    found = datasets.Features.from_arrow_schema(pq.read_table("out").schema)
    assert found == {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}


def test_tables_whose_class_names_differ_are_not_joined(tmp_path, headrace):
    for name, classes in (("a", ["cat", "dog"]), ("b", ["dog", "cat"])):
        notes = json.dumps({"info": {"features": {"kind": {"_type": "ClassLabel", "names": classes}}}})
        pq.write_table(pa.table({"kind": [0]}, metadata={"huggingface": notes}), f"{name}.parquet")
    flags = "out", "--mode", "append", "--num-workers", 0
    assert [headrace("convert", "a.parquet", *flags).status for _ in range(2)] == [0, 0]
    assert "'kind' means different things" in headrace("convert", "b.parquet", *flags).error


def test_an_append_of_other_types_is_not_cast_to_the_first_tables(tmp_path, headrace):
    pq.write_table(pa.table({"x": pa.array([0.5], pa.float32())}), "a.parquet")
    headrace("convert", "a.parquet", "native", "--num-workers", 0)
    optimize(lambda x: {"x": x}, [0.1], "native", mode="append", num_workers=0)
    headrace("convert", "native", "out", "--to", "parquet")
    assert pq.read_table("out")["x"].to_pylist() == [0.5, 0.1]


def test_a_field_of_two_types_is_named(headrace, caplog):
    Path("a.csv").write_text("id\n1\n")
    flags = "a.csv", "native", "--mode", "append", "--num-workers", 0
    assert headrace("optimize", *flags, "--column-type", "id=int").status == 0
    assert "'id' is int in" in headrace("optimize", *flags).error
    assert headrace("optimize", *flags, "--column-type", "id=float").status == 0
    optimize(lambda text: {"id": text}, ["x"], "native", mode="append", num_workers=0)
    assert "but str in the new data" in caplog.text
    assert "the field 'id'" in headrace("convert", "native", "out", "--to", "parquet").error
    assert "--to parquet" in headrace("convert", "native", "out.parquet").error


def test_classes_survive_parquet(headrace):
    for name in ("pictures/cat", "pictures/dog", "more/dog"):
        Path(name).mkdir(parents=True)
        writers.picture(0).save(f"{name}/a.png")
    headrace("optimize", "pictures", "first", "--num-workers", 0)
    headrace("convert", "first", "table", "--to", "parquet")
    headrace("convert", "table", "second", "--num-workers", 0)
    for name in ("table", "second"):
        assert headrace("info", name, "--json").json["classes"] == ["cat", "dog"]
        headrace("optimize", "more", f"{name}-more", "--classes-from", name, "--num-workers", 0)
        assert everything(f"{name}-more")[0]["label"] == 1


def test_times_of_pandas_are_stored_unless_they_have_a_zone(tmp_path):
    pandas = pytest.importorskip("pandas")
    times = [pandas.Timestamp(1), pandas.Timedelta(1)]
    optimize(lambda each: each, times, tmp_path / "a", num_workers=0)
    assert everything(tmp_path / "a") == [np.datetime64(1, "ns"), np.timedelta64(1, "ns")]
    with pytest.raises(HeadraceError, match="isoformat.*datetime64"):
        optimize(lambda zone: pandas.Timestamp(1, tz=zone), ["UTC"], tmp_path / "b", num_workers=0)


def test_a_packed_dataset_is_exported_as_its_blocks(tmp_path):
    loader = TokensLoader(4, packing="best_fit", pad_values=9)
    optimize(list, [[1, 2], [3], [4, 5, 6, 7]], tmp_path / "in", item_loader=loader, num_workers=0)
    rows = pq.read_table(convert(tmp_path / "in", tmp_path / "out", "--to", "parquet")).to_pylist()
    blocks = StreamingDataset(tmp_path / "in", item_loader=TokensLoader(4, boundaries=True))
    assert rows == [{key: each.tolist() for key, each in block.items()} for block in blocks]
    assert [row["input_ids"] for row in rows] == [[1, 2, 3, 9], [4, 5, 6, 7]]


@pytest.mark.parametrize("to", ["native", "parquet"])
def test_a_mistake_gets_one_line_and_names_stay_text(tmp_path, headrace, to):
    odd = "a\x1b[31m\u202eb"
    write(tmp_path / odd, [{"id": n, "noise": bytes(100)} for n in range(9)])
    (tmp_path / "file").touch()
    done = headrace("convert", odd, f"{odd}2", "--to", to)
    assert (done.status, (done.out + done.err).replace("\n", "").isprintable()) == (0, True)
    mistakes = [[odd, f"{odd}2"], [odd, "file"], [odd, "file/out"], ["missing", "out"], [odd, ""], [odd, "ftp://a/b"]]
    mistakes += [[odd, "out", *flags] for flags in (["--columns", odd], ["--compression", odd], ["--chunk-bytes", "0"])]
    for arguments in mistakes:
        assert headrace("convert", *arguments, "--to", to).error.isprintable()
    chunk = next((tmp_path / odd).glob("*.chunk"))
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"!")
    error = headrace("convert", odd, "out", "--to", to).error
    assert ("is damaged" in error, "Traceback" in error, error.isprintable()) == (True, False, True)


def test_mixed_types_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(HeadraceError, match="columns of one type each"):
        convert(write(tmp_path / "in", [{"a": 1}, {"a": "x"}]), tmp_path / "out", "--to", "parquet")
    assert not (tmp_path / "out").exists()


def test_a_stopped_export_does_not_open_and_can_be_run_again(tmp_path):
    arguments = write(tmp_path / "in", [{"id": 1}]), tmp_path / "out", "--to", "parquet"
    assert killed_at(("write", ".parquet"), lambda: convert(*arguments), LocalStore)
    with pytest.raises(HeadraceError, match="unfinished"):
        StreamingDataset(tmp_path / "out")
    assert everything(convert(*arguments)) == [{"id": 1}]
    with pytest.raises(HeadraceError, match="--mode overwrite"):
        convert(*arguments)
    (tmp_path / "out" / "mine.txt").touch()
    with pytest.raises(HeadraceError, match="other files"):
        convert(*arguments, "--mode", "overwrite")
