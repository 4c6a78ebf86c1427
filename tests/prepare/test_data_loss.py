"""Nothing is deleted that headrace did not write, that the job reads, or that the call did not ask to replace."""

import errno
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace import HeadraceError, StreamingDataset, list_files, merge_datasets, optimize
from headrace.cli import main
from headrace.formats.native.index import INDEX_NAME, JOB_NAME
from headrace.prepare import export
from headrace.storage.stores.local import LocalStore
from tests.prepare.support import contents, killed_at, read_all, strays, write

OLD = list(range(100, 130))


def fails_at_20(number):
    return 20 // (20 - number) and number


def break_off(folder, mode):
    with pytest.raises(HeadraceError, match="ZeroDivisionError"):
        write(range(1, 30), folder, fails_at_20, mode=mode, chunk_size=4)


def rows(count):
    return [{"id": number} for number in range(count)]


def parquet(path, count):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows(count)), path)


def to_parquet(source, output, *flags):
    return main(["convert", str(source), str(output), "--to", "parquet", *flags])


@pytest.mark.parametrize("mode", [None, "append", "resume"])
def test_an_unfinished_overwrite_is_not_finished_by_a_call_that_does_not_say_overwrite(out, mode):
    break_off(write(OLD, out), "overwrite")
    before = contents(out)
    with pytest.raises(HeadraceError, match="was to overwrite it. To keep the dataset.*which deletes"):
        write(range(1, 30), out, mode=mode)
    assert contents(out) == before
    (out / JOB_NAME).unlink()  # As the message advises.
    write([1], out, mode="append")
    assert (read_all(out), strays(out)) == ([*OLD, 1], [])


def test_a_changed_overwrite_goes_on_when_the_call_says_so(out):
    break_off(write(OLD, out), "overwrite")
    write(range(1, 30), out, lambda number: -number, mode="resume-overwrite")
    assert (read_all(out), strays(out)) == ([*range(1, 20), *range(-20, -30, -1)], [])


def test_other_kinds_of_job_leave_an_unfinished_append_its_work(out):
    break_off(write(OLD, out), "append")
    before = contents(out)
    with pytest.raises(HeadraceError, match="another, unfinished job.*lose its finished work"):
        headrace.map(lambda *_: None, [1], out, num_workers=0)
    with pytest.raises(HeadraceError, match='mode changed.*began with mode="append"'):
        write(range(1, 30), out, mode="resume-overwrite")
    assert contents(out) == before


@pytest.mark.parametrize("unfinished", [False, True])
def test_a_half_copied_dataset_is_refused_and_never_deleted(tmp_path, out, unfinished):
    write(OLD, out, chunk_size=3)
    chunks = {name: content for name, content in contents(out).items() if name != INDEX_NAME}
    if unfinished:
        break_off(out, "append")
    (out / INDEX_NAME).unlink()
    for mode in (None, "append", "resume"):
        with pytest.raises(HeadraceError, match="only partly copied"):
            write([1], out, mode=mode)
    with pytest.raises(HeadraceError, match="only partly copied|another, unfinished job"):
        merge_datasets([write([1], tmp_path / "other")], out)
    write([1], out, mode="overwrite")
    assert {name: contents(out)[name] for name in strays(out)} == chunks


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_chunks_of_another_dataset_and_restored_ones_stay(tmp_path, out, mode):
    restored = contents(write(OLD, out, chunk_size=10))
    write([1], out, mode="overwrite")
    theirs = restored | contents(write(OLD, tmp_path / "other"))
    del theirs[INDEX_NAME]
    for name, content in theirs.items():
        (out / name).write_bytes(content)
    write([2], out, mode=mode)
    assert {name: contents(out)[name] for name in strays(out)} == theirs


def test_the_chunks_of_jobs_that_finished_no_input_go_with_the_next_commit(out):
    def fails_late(number):
        yield from range(9)
        raise ValueError

    for number in range(2):
        with pytest.raises(HeadraceError, match="ValueError"):
            write([number], out, fails_late, chunk_size=2)
    assert (read_all(write([1], out)), strays(out)) == ([1], [])


def linked_copy(out):
    (copy := out.parent / "copy").mkdir()
    for path in out.iterdir():
        (copy / path.name).symlink_to(path)
    return StreamingDataset(copy)


def reads(dataset):
    return lambda number: dataset[number]


@pytest.mark.parametrize(
    "call",
    [
        lambda out: (repr, StreamingDataset(out)),
        lambda out: (repr, StreamingDataset(f"file://{out}/../link/")),
        lambda out: (repr, linked_copy(out)),
        lambda out: (repr, [StreamingDataset(out)]),
        lambda out: (repr, (sample for sample in StreamingDataset(out))),
        lambda out: (repr, enumerate(sample for sample in StreamingDataset(out))),
        lambda out: (reads(StreamingDataset(out)), range(3)),
        lambda out: (repr, [out]),
        lambda out: (repr, [out.name]),
        lambda out: (repr, [f"./{out.name}/*.chunk"]),
        lambda out: (repr, [f"file://{out}"]),
        lambda out: (repr, [f"local:{out}"]),
        lambda out: (repr, list(os.scandir(out))),
        lambda out: (repr, list_files(out.parent)),
        lambda out: (repr, ({"files": [str(path)]} for path in sorted(out.iterdir()))),
        lambda out: (repr, [out.parent / "link" / INDEX_NAME]),
    ],
)
def test_overwriting_an_input_is_refused_however_it_is_named(out, monkeypatch, call):
    before = contents(write(range(3), out))
    (out.parent / "link").symlink_to(out)
    monkeypatch.chdir(out.parent)
    fn, inputs = call(out)
    with pytest.raises(HeadraceError, match="is an input"):
        optimize(fn, inputs, out, mode="overwrite", num_workers=0)
    assert contents(out) == before


@pytest.mark.parametrize("to", ["parquet", "native"])
@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("data/train/**/*.parquet", "data/train"),
        ("data/**/*.parquet", "data/train"),
        ("data/*/part-00000{0..0}.parquet", "data/train/"),
        ("data/train/part-000000.parquet", "link"),
        ("link/*.parquet", "data/../data/train"),
        ("links", "data/train"),
        ("links/*.parquet", "data/train"),
        ("data/train", "data"),
        ("data/train", "data/train/more"),
        ("data", "link"),
    ],
)
def test_convert_refuses_an_output_that_holds_any_of_its_source(tmp_path, monkeypatch, capsys, source, output, to):
    monkeypatch.chdir(tmp_path)
    assert to_parquet(write(rows(3), tmp_path / "native", dict), "data/train") == 0
    Path("link").symlink_to("data/train")
    Path("links").mkdir()
    Path("links/a.parquet").symlink_to("../data/train/part-000000.parquet")
    before = contents(tmp_path)
    assert main(["convert", source, output, "--to", to, "--mode", "overwrite"]) == 1
    assert re.search("is an input|among the files of", capsys.readouterr().err)
    assert contents(tmp_path) == before


@pytest.mark.s3
def test_an_export_in_a_bucket_is_replaced_but_not_by_itself(tmp_path, s3_folder, capsys):
    flags = "--mode", "overwrite", "--storage-options", json.dumps(s3_folder.storage_options)
    url = f"{s3_folder.url}/data/train"
    for count in (3, 5):
        assert to_parquet(write(rows(count), tmp_path / str(count), dict), url, *flags) == 0
    assert to_parquet(f"{s3_folder.url}/data/**/*.parquet", url, *flags) == 1
    assert "is an input" in capsys.readouterr().err
    assert read_all(url, s3_folder.storage_options) == rows(5)
    assert len(list(s3_folder.store().list())) == 2


@pytest.mark.parametrize("name", ["part-0.parquet", "part-000000.parquet", "sub/part-000000.parquet"])
@pytest.mark.parametrize("exported", [False, True])
def test_an_export_deletes_no_parquet_file_that_it_did_not_write(tmp_path, out, capsys, name, exported):
    source = write(rows(3), tmp_path / "in", dict)
    assert not exported or to_parquet(source, out) == 0
    parquet(out / name, 7)
    before = contents(out)
    for flags in ([], ["--mode", "overwrite"]):
        assert to_parquet(source, out, *flags) == 1
        assert re.search("no record of writing.*Choose an empty folder.$", capsys.readouterr().err)
    assert contents(out) == before


@pytest.fixture
def exported(tmp_path, out, monkeypatch):
    """An export of 3 rows in `out`, and a dataset that makes three files."""
    assert to_parquet(write(rows(3), tmp_path / "old", dict), out) == 0
    monkeypatch.setattr("headrace.formats.scan._MOST_SAMPLES_AT_ONCE", 2)
    monkeypatch.setattr(export, "_FILE_BYTES", 1)
    return write(rows(6), tmp_path / "new", dict)


def test_an_export_outlives_an_overwrite_that_meets_a_full_disk(exported, out, monkeypatch, capsys):
    def fsync(descriptor):
        if len(list(out.glob(".part*"))) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert to_parquet(exported, out, "--mode", "overwrite") == 1
    assert "No space left" in capsys.readouterr().err
    assert read_all(out) == pq.read_table(out).to_pylist() == rows(3)
    assert len(contents(out)) == 2


def test_an_export_is_the_old_or_the_new_after_a_kill_at_any_change(exported, tmp_path, out):
    def check(moment):
        folder = shutil.copytree(out, tmp_path / str(moment))
        killed = killed_at(moment, lambda: to_parquet(exported, folder, "--mode", "overwrite"), LocalStore)
        assert read_all(folder) in (rows(3), rows(6))
        assert to_parquet(exported, folder, "--mode", "overwrite") == 0
        assert (pq.read_table(folder).to_pylist(), len(contents(folder))) == (rows(6), 4)
        return killed

    assert len(list(itertools.takewhile(check, itertools.count(1)))) > 20


def test_an_export_that_the_first_release_left_unfinished_is_done_again(tmp_path, out):
    parquet(out / "part-000000.parquet", 7)
    (out / "_unfinished").touch()
    assert to_parquet(write(rows(3), tmp_path / "in", dict), out) == 0
    assert read_all(out) == rows(3)


def test_only_one_module_deletes_from_a_users_location():
    package = Path(headrace.__file__).parent
    deletes = re.compile(r"(?<!np)\.delete\b|\.unlink\(|\.rmdir\(|\.rename\(|os\.(remove|replace)\(|rmtree")
    modules = {path.name for path in (package / "prepare").rglob("*.py") if deletes.search(path.read_text())}
    # The others clear away their own scratch folders.
    assert modules - {"scratch.py", "transfers.py", "map.py"} == {"deleting.py"}
