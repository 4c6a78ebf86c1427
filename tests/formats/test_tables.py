"""The form of each Arrow type in a batch, and what makes Parquet files one table."""

import datetime
import json
import math
import pickle
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from headrace import (
    CombinedStreamingDataset,
    HeadraceError,
    PadCollate,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
)
from headrace.cli import main
from headrace.formats.reader import ListCell
from tests.formats import writers
from tests.formats.checks import cut, everything, plain
from tests.formats.routes import ROUTES, by_every_route, command, one_batch
from tests.samples import assert_same
from tests.storage.waiting import cache_bytes

NAN, DAY = math.nan, datetime.date(2024, 2, 29)


def tensor(values, dtype):
    return torch.from_numpy(np.array(values, dtype))


def masked(values, dtype):
    return {"x": tensor(values, dtype), "x_mask": torch.tensor([True, False])}


def cells(*values):
    return {"x": [each if each is None else ListCell(each) for each in values]}


FORMS = {
    "int8": (pa.array([-128, 127], pa.int8()), {"x": tensor([-128, 127], "int8")}),
    "int64": (pa.array([2**63 - 1, 0]), {"x": tensor([2**63 - 1, 0], "int64")}),
    "int32 with nulls": (pa.array([7, None], pa.int32()), masked([7, 0], "int32")),
    "bool with nulls": (pa.array([True, None]), masked([True, False], "bool")),
    "float32 with nulls": (pa.array([0.1, None], pa.float32()), {"x": tensor([0.1, NAN], "float32")}),
    "float64": (pa.array([0.1, NAN]), {"x": tensor([0.1, NAN], "float64")}),
    "text with nulls": (pa.array([None, "水"]), {"x": [None, "水"]}),
    "bytes": (pa.array([b"", b"\0"]), {"x": [b"", b"\0"]}),
    "category": (pa.array(["a", None]).dictionary_encode(), {"x": ["a", None]}),
    "only nulls": (pa.nulls(2), {"x": [None, None]}),
    "date": (pa.array([DAY, None]), {"x": np.array([DAY, "NaT"], "M8[D]")}),
    "date beyond Python's": (
        pa.array([3_000_000, -800_000], pa.date32()),
        {"x": np.array([3_000_000, -800_000], "M8[D]")},
    ),
    "timestamp": (pa.array([1, None], pa.timestamp("ns", "UTC")), {"x": np.array([1, "NaT"], "M8[ns]")}),
    "duration": (pa.array([1_500_000_000, 0], pa.duration("ns")), {"x": np.array([1_500_000_000, 0], "m8[ns]")}),
    "time": (pa.array([5, None], pa.time32("ms")), {"x": np.array([5, "NaT"], "m8[ms]")}),
    "list": (pa.array([[1, 2, 3], [4, 5, 6]]), {"x": tensor([[1, 2, 3], [4, 5, 6]], "int64")}),
    "list with NaN": (pa.array([[1, None], [3, 4]], pa.list_(pa.float32())), {"x": tensor([[1, NAN], [3, 4]], "f4")}),
    "fixed list": (pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)), {"x": tensor([[1, 2], [3, 4]], "int16")}),
    "lists of lists": (pa.array([[[1], [2]], [[3], [4]]]), {"x": tensor([[[1], [2]], [[3], [4]]], "int64")}),
    "list of integers and nulls": (pa.array([[1, None], [2, 3]]), cells([1, None], [2, 3])),
    "list of texts": (pa.array([["a", "b"], ["c", "d"]]), cells(["a", "b"], ["c", "d"])),
    "list of structs": (pa.array([[{"a": 1}], None]), cells([{"a": 1}], None)),
    "map": (pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())), cells([("k", 1)], [])),
    "struct": (pa.array([{"x": 1, "y": "a"}, None]), {"x": masked([1, 0], "int64") | {"y": ["a", None]}}),
}


def test_every_type_has_its_form_in_a_batch_by_every_route(tmp_path):
    path = writers.parquet(tmp_path / "in" / "a.parquet", pa.table({name: each[0] for name, each in FORMS.items()}))
    wanted = {name + key[1:]: value for name, (_, form) in FORMS.items() for key, value in form.items()}
    for dataset in by_every_route(path, tmp_path, but=["optimize()"]).values():
        assert_same(one_batch(dataset), wanted)
    assert_same(one_batch(StreamingDataset(path, transform=dict)), wanted)
    assert_same(one_batch(StreamingDataset(path), num_workers=1), wanted)
    with pytest.raises(HeadraceError, match="'list of integers and nulls'. can't be padded"):
        one_batch(StreamingDataset(path), collate_fn=PadCollate())
    del wanted["list of integers and nulls"]
    assert_same(one_batch(StreamingDataset(path, columns=list(wanted)), collate_fn=PadCollate()), wanted)


def test_extension_types_and_decimals(tmp_path):
    if not hasattr(pa, "uuid"):
        pytest.skip("this pyarrow has no UUID type")
    grids, ids = np.arange(24, dtype="float32").reshape(2, 3, 2, 2), [uuid.UUID(int=1), None]
    turned = pa.fixed_shape_tensor(pa.float32(), [3, 2, 2], permutation=[1, 2, 0])
    columns = {
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(grids),
        "turned": pa.ExtensionArray.from_storage(turned, pa.array(list(grids.reshape(2, 12)), turned.storage_type)),
        "id": pa.array([ids[0].bytes, None], pa.uuid()),
        "json": pa.array(["{}", "[1]"], pa.json_()),
        "view": pa.array(["a", None], pa.string_view()),
        "price": pa.array([Decimal("1.50"), None]),
        "holed": pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
    }
    wanted = {"grid": torch.from_numpy(grids), "turned": torch.from_numpy(grids).permute(0, 2, 3, 1), "id": ids}
    wanted |= {"json": ["{}", "[1]"], "view": ["a", None], "price": [Decimal("1.50"), None]}
    wanted |= {"holed": tensor([[1, 2], [0, 0]], "int8"), "holed_mask": torch.tensor([True, False])}
    assert_same(one_batch(StreamingDataset(writers.parquet(tmp_path / "a.parquet", pa.table(columns)))), wanted)


def test_ragged_lists_name_the_collate_function_that_pads_them(tmp_path):
    dataset = StreamingDataset(writers.parquet(tmp_path / "a.parquet", [{"ids": [1, 2]}, {"ids": []}]))
    with pytest.raises(HeadraceError, match="PadCollate"):
        one_batch(dataset)
    assert plain(one_batch(dataset, collate_fn=PadCollate())) == {"ids": [[1, 2], [0, 0]]}


@pytest.mark.parametrize("statistics", [True, False])
def test_nulls_are_decided_once_for_the_dataset(tmp_path, statistics):
    rows = [{"n": 1, "whole": 1, "ids": [1]}, {"n": 2, "whole": 2, "ids": []}, {"n": None, "whole": 3, "ids": None}]
    for number, row in enumerate(rows):  # In the last file, two columns have the type null.
        writers.parquet(tmp_path / f"{number}.parquet", [row], write_statistics=statistics)
    assert [plain(batch) for batch in StreamingDataLoader(StreamingDataset(tmp_path))] == [
        {"n": [n], "n_mask": [bool(n)], "whole": [whole], "ids": [ids], "ids_mask": [bool(n)]}
        for n, whole, ids in [(1, 1, [1]), (2, 2, []), (0, 3, [])]
    ]
    assert list(StreamingDataset(tmp_path / "[01].parquet")[0]) == ["n", "whole", "ids"]


def test_a_mask_comes_with_its_column_and_whenever_it_is_named(tmp_path):
    holed = writers.parquet(tmp_path / "a" / "a.parquet", [{"k": 1, "j": 1}, {"k": None, "j": 2}])
    whole = writers.parquet(tmp_path / "b" / "b.parquet", [{"k": 3, "j": None}, {"k": 4, "j": 4}])
    for route, make in ROUTES.items():
        first, second = (make(each, tmp_path / route / each.stem) for each in (holed, whole))
        assert everything(first, columns=["k"]) == [{"k": 1, "k_mask": True}, {"k": 0, "k_mask": False}], route
        named = StreamingDataset(second, columns=["k", "k_mask"])
        assert named[0] == {"k": 3, "k_mask": True}, route
        assert plain(one_batch(named)) == {"k": [3, 4], "k_mask": [True, True]}, route
    for collate_fn in (None, PadCollate()):
        mixture = CombinedStreamingDataset([StreamingDataset(holed), StreamingDataset(whole)])
        batch = plain(one_batch(mixture, collate_fn=collate_fn))
        assert sorted(zip(batch["k"], batch["k_mask"], strict=True)) == [(0, False), (1, True), (3, True), (4, True)]
    appended = command("optimize", whole, tmp_path / "convert" / "a", "--mode", "append")
    assert [each["k_mask"] for each in StreamingDataset(appended)] == [True, False, True, True]
    exported = command("convert", appended, tmp_path / "out", "--to", "parquet", "--columns", "k")
    assert pq.read_table(exported).to_pydict() == {"k": [1, None, 3, 4]}


@pytest.mark.parametrize("index", [["x", "y"], range(10, 14, 2)])
def test_pandas_reads_the_same_frame_from_an_export(tmp_path, index):
    pandas = pytest.importorskip("pandas")
    columns = {"k": pandas.array([2**53 + 1, None], "Int64"), "point": [{"x": 1}, {"x": None}], "f": [0.5, NAN]}
    columns |= {"kind": pandas.Categorical(["a", "b"]), "when": pandas.to_datetime([0, None], utc=True)}
    pandas.DataFrame(columns, pandas.Index(index, name="key")).to_parquet(source := tmp_path / "a.parquet")
    for number, each in enumerate([source, command("convert", source, tmp_path / "native")]):
        exported = command("convert", each, tmp_path / f"out{number}", "--to", "parquet")
        pandas.testing.assert_frame_equal(pandas.read_parquet(exported), pandas.read_parquet(source), check_exact=True)
        part = command("convert", each, tmp_path / f"part{number}", "--to", "parquet", "--columns", "k")
        assert pandas.read_parquet(part)["k"].tolist() == [2**53 + 1, pandas.NA]


def test_leading_zeros_in_partition_folders_are_read_as_pyarrow_does(tmp_path):
    for folder in ("a=007/b=007", "a=7/b=x"):
        writers.parquet(tmp_path / folder / "0.parquet", [{"x": 1}])
    assert everything(tmp_path) == pq.read_table(tmp_path).to_pylist()
    assert [(each["a"], each["b"]) for each in everything(tmp_path)] == [(7, "007"), (7, "x")]


def test_a_mask_hides_no_column(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", [{"loss": 1, "loss_mask": 2}, {"loss": None, "loss_mask": 3}])
    with pytest.raises(HeadraceError, match="would hide the field 'loss_mask'"):
        StreamingDataset(path)
    assert everything(path, columns=["loss_mask"]) == [{"loss_mask": 2}, {"loss_mask": 3}]


def test_a_column_whose_type_differs_between_files(tmp_path):
    writers.parquet(tmp_path / "a.parquet", [{"x": 16_777_217, "id": 1, "big": 2**53 + 1}])
    writers.parquet(tmp_path / "b.parquet", [{"x": 0.5, "id": "b", "big": 0.5}])
    assert_same(one_batch(StreamingDataset(tmp_path, columns=["x"])), {"x": tensor([16_777_217, 0.5], "float64")})
    assert everything(tmp_path, columns=["id"]) == [{"id": 1}, {"id": "b"}]
    with pytest.raises(HeadraceError, match="'big' is int64 in .*a.parquet and double in other files"):
        everything(tmp_path)


def test_partition_folders_and_an_index_are_columns(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [1, 2, 3], "label": [0, 0, 10], "city": ["a/b é", "c", None]})
    frame.to_parquet(tmp_path / "in", partition_cols=["label", "city"])
    for route, dataset in by_every_route(tmp_path / "in", tmp_path).items():
        assert list(dataset) == json.loads(frame.to_json(orient="records")), route
    assert everything(tmp_path / "in" / "label=1*", columns=["label"]) == [{"label": 10}]

    indexed = pandas.DataFrame({"x": range(5)}, pandas.RangeIndex(100, 110, 2, name="user_id"))
    (tmp_path / "ids").mkdir()
    indexed.to_parquet(tmp_path / "ids" / "a.parquet", row_group_size=2)
    for route, dataset in by_every_route(tmp_path / "ids", tmp_path / "out").items():
        assert list(dataset) == [{"x": n, "user_id": 100 + 2 * n} for n in range(5)], route


def test_an_export_keeps_types_nulls_and_features(tmp_path):
    features = {"audio": {"_type": "Audio", "sampling_rate": 16_000}, "n": {"_type": "ClassLabel", "names": ["a", "b"]}}
    rows = [{"audio": {"bytes": b"RIFF", "path": None}, "n": n, "price": Decimal("1.50")} for n in (1, None)]
    table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    source = writers.parquet(tmp_path / "in" / "a.parquet", table)
    exported = pq.read_table(command("convert", source, tmp_path / "out", "--to", "parquet"))
    assert exported.equals(table)
    assert json.loads(exported.schema.metadata[b"huggingface"])["info"]["features"] == features


def test_sparks_timestamps_reach_the_year_9999(tmp_path):
    table = pa.table({"until": [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)]})
    path = writers.parquet(
        tmp_path / "in" / "a.parquet", table, use_deprecated_int96_timestamps=True, store_schema=False
    )
    for route, dataset in by_every_route(path, tmp_path).items():
        assert [each["until"].item() for each in dataset] == table["until"].to_pylist(), route


@pytest.mark.parametrize("arguments", [["optimize"], ["convert"], ["convert", "--to", "parquet"]])
@pytest.mark.parametrize(("rows", "message"), [(0, "no samples|no rows"), (1, "a.parquet.* is damaged")])
def test_no_rows_and_a_failed_checksum_are_named_by_every_command(tmp_path, capsys, arguments, rows, message):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    path = writers.parquet(tmp_path / "in" / "a.parquet", pa.table({"text": ["penstock"]})[:rows], **options)
    path.write_bytes(path.read_bytes().replace(b"penstock", b"penstick"))
    workers = [] if "parquet" in arguments else ["--num-workers", "0"]
    assert main([*arguments, *workers, str(path.parent), str(tmp_path / "out")]) == 1
    with pytest.raises(HeadraceError, match=message):
        raise HeadraceError(error := capsys.readouterr().err)
    assert "Traceback" not in error
    with pytest.raises(HeadraceError, match=message):
        everything(path.parent)


@pytest.mark.parametrize(("block_size", "group"), [(64, 1), (64, 7), (5, 100)])
def test_blocks_cross_row_groups(tmp_path, block_size, group):
    files = [writers.documents(60, seed=seed, shortest=0) for seed in range(2)]
    for number, documents in enumerate(files):
        writers.parquet(tmp_path / f"{number}.parquet", pa.table({"ids": documents}), row_group_size=group)
    dataset = StreamingDataset(tmp_path, item_loader=TokensLoader(block_size))
    wanted = plain(cut(map(np.concatenate, files), block_size))
    assert plain(one_batch(dataset)["ids"]) == wanted
    assert sorted(plain(one_batch(dataset, shuffle=True)["ids"])) == sorted(wanted)


def test_the_cache_holds_the_columns_at_their_size_and_no_pickle(tmp_path, monkeypatch):
    count = 20_000
    table = pa.table({"n": np.arange(count), "when": np.arange(count).astype("M8[us]"), "point": [{"x": 0.5}] * count})
    dataset = StreamingDataset(writers.parquet(tmp_path / "a.parquet", table), cache_dir=tmp_path / "cache")
    monkeypatch.setattr(pickle, "loads", None)
    assert one_batch(dataset)["n"].tolist() == list(range(count))
    cached = cache_bytes(tmp_path / "cache")
    assert table.nbytes * 0.9 < cached < table.nbytes * 1.1


def test_a_row_groups_columns_take_one_request(tmp_path, http_folder, behind_proxy):
    values = np.random.default_rng(0).random((8, 20_000))
    writers.parquet(tmp_path / "a.parquet", pa.table(dict(zip("abcdefgh", values, strict=True))), row_group_size=10_000)
    remote, proxy = behind_proxy(http_folder.upload(tmp_path))
    dataset = StreamingDataset(f"{remote.url}/a.parquet")
    proxy.requests.clear()
    assert list(dataset[15_000].values()) == values[:, 15_000].tolist()
    assert len(proxy.requests) == 1
