import json

import numpy as np
import pyarrow as pa
import pytest

from headrace import HeadraceError, StreamingDataset, TokensLoader
from headrace.formats.parquet import forms
from headrace.formats.reader import ListCell
from tests.formats import writers
from tests.formats.checks import cut, everything, marks, marks_in, plain, shuffled_with_resume
from tests.samples import assert_same


def test_files_folders_and_globs(tmp_path):
    for name, ids in {"a/0.parquet": [0, 1], "a/1.PARQUET": [2], "b [x]/2.parquet": [3], "c.parquet/p.pq": [4]}.items():
        writers.parquet(tmp_path / name, [{"id": n} for n in ids])
    writers.parquet(tmp_path / "a" / "empty.parquet", pa.table({"id": pa.array([], pa.int64())}))
    for other in ("README.md", "a/_SUCCESS", "a/._0.parquet", "dataset_info.json"):
        (tmp_path / other).write_text("not data")
    wanted = {"": [0, 1, 2, 3, 4], "/a/": [0, 1, 2], "/a/0.parquet": [0, 1], "/*/*.parquet": [0, 1, 2, 3]}
    wanted |= {"/b [x]": [3], "/**/[12].*": [2, 3], "/c.parquet": [4], "/a/{0,empty}.parquet": [0, 1]}
    assert {end: [row["id"] for row in everything(f"{tmp_path}{end}")] for end in wanted} == wanted


def test_only_the_needed_groups_and_columns_are_fetched_and_footers_once(tmp_path, http_folder, behind_proxy):
    rng = np.random.default_rng(0)
    rows = [{"id": n, "large": rng.bytes(20_000), "small": rng.bytes(1000)} for n in range(200)]
    writers.parquet(tmp_path / "rows.parquet", rows, row_group_size=20)
    remote, proxy = behind_proxy(http_folder.upload(tmp_path))
    StreamingDataset(f"{remote.url}/rows.parquet")
    proxy.requests.clear()
    dataset = StreamingDataset(f"{remote.url}/rows.parquet", columns=["small"])
    assert [dataset[n] for n in (45, 59)] == [{"small": rows[n]["small"]} for n in (45, 59)]
    assert 20_000 < sum(each.answered_bytes for each in proxy.requests) < 30_000


def test_shuffled_with_a_resume(tmp_path):
    rows = [{"id": n} for n in range(270)]
    seen = shuffled_with_resume(writers.parquet(tmp_path / "rows.parquet", rows, row_group_size=1))
    assert sorted(seen, key=lambda pair: pair[0]) == list(enumerate(rows))


def test_images_as_the_datasets_library_marks_them(tmp_path):
    image = writers.picture(0)
    cell = {"bytes": writers.image_file(image, "PNG"), "path": None}
    features = {"one": {"_type": "Image"}, "many": {"_type": "List", "feature": {"_type": "Image"}}}
    features |= {"raw": {"_type": "Image", "decode": False}, "inner": {"image": {"_type": "Image"}}}
    rows = [{"one": one, "many": [cell], "raw": cell, "inner": {"image": cell}} for one in (cell, None)]
    table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    wanted = [{"one": one, "many": ListCell([image]), "raw": cell, "inner": {"image": image}} for one in (image, None)]
    assert_same(everything(writers.parquet(tmp_path / "images.parquet", table)), wanted)


@pytest.mark.parametrize("options", [{}, {"write_statistics": False}, {"data_page_version": "2.0"}])
def test_lists_of_integers_as_blocks(tmp_path, options):
    arrays = writers.documents(30)
    arrays[4] = arrays[7] = arrays[10] = arrays[4][:0]
    lists = [None if n == 7 else each for n, each in enumerate(arrays)]
    labels = pa.array([None if each is None else -each for each in lists], pa.large_list(pa.int64()))
    table = pa.table({"text": ["x"] * 30, "input_ids": pa.array(lists, pa.list_(pa.int32())), "labels": labels})
    path = writers.parquet(tmp_path / "tokens.parquet", table, row_group_size=10, **options)
    blocks = cut([np.concatenate(arrays)], 16)
    wanted = [{"input_ids": each, "labels": -each.astype("int64")} for each in blocks]
    assert_same(everything(path, item_loader=TokensLoader(16)), wanted)
    marked = everything(path, item_loader=TokensLoader(16, boundaries=True), columns=["labels"])
    assert ([plain(-each["labels"]) for each in marked], marks_in(marked)) == (plain(blocks), marks([arrays], 16))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "x"}], "lists of integers, and the columns of .* are {'text': \\['string'"),
        ([{"a": [1, 2, 3], "b": [1, 2]}], "differ in length"),
        ([{"a": [1, 2], "b": [1]}, {"a": [1], "b": [1, 2]}], "differ in length"),
        ([{"a": [1, None, 3, 4]}], "hold nulls"),
        ([{"a": [1]}], "too few for a block of 2"),
    ],
)
def test_columns_that_are_not_tokens(tmp_path, rows, message):
    with pytest.raises(HeadraceError, match=message):
        everything(writers.parquet(tmp_path / "rows.parquet", rows), item_loader=TokensLoader(2))


def test_every_byte_of_a_footer_may_be_wrong(tmp_path):
    """Some of these make pyarrow abort the process if it is asked about the column."""
    path = writers.parquet(tmp_path / "rows.parquet", [{"ids": [1, 2]}], store_schema=False)
    data, errors = path.read_bytes(), 0
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data) - 8):
        (path := tmp_path / f"{at}.parquet").write_bytes(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])
        try:
            assert [each.tolist() for each in StreamingDataset(path, item_loader=TokensLoader(2))[0].values()] == [
                [1, 2]
            ]
        except HeadraceError:
            errors += 1
    assert errors


def test_page_checksums_are_verified(tmp_path):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    path = writers.parquet(tmp_path / "rows.parquet", [{"text": "penstock"}], **options)
    path.write_bytes(path.read_bytes().replace(b"penstock", b"penstick"))
    with pytest.raises(HeadraceError, match="rows.parquet is damaged"):
        everything(path)


def test_a_dictionary_that_unpacks_beyond_the_limit(tmp_path, monkeypatch):
    path = writers.parquet(tmp_path / "rows.parquet", [{"text": "x" * 1000}] * 5000)
    monkeypatch.setattr(forms, "MAX_UNPACKED_BYTES", 2_000_000)
    with pytest.raises(HeadraceError, match="A row group of .* unpacks to more than"):
        StreamingDataset(path)[0]
