"""Loose files and JSON Lines, read where they lie."""

import gzip
import io
import json
import logging
import os
import pickle
import random
import signal

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from headrace import HeadraceError, StreamingDataLoader, StreamingDataModule, StreamingDataset
from headrace.cli import main
from headrace.errors import HeadraceWarning
from headrace.formats import finding, jsonl, lines
from headrace.formats.common import file_list
from headrace.prefetcher.process import prefetchers
from headrace.storage.stores.local import LocalStore
from tests.servers import AZURE, S3
from tests.storage.datasets import wait_for_downloads
from tests.topology.ranks import on_ranks
from tests.training import KeepAll, Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

PACKERS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def png(number, mode="RGB"):
    Image.new("RGB", (4, 3), (number, 0, 0)).convert(mode).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pictures(folder, count=12, classes=("cat", "cat-big", "dog")):
    return put(folder, {f"{classes[n % len(classes)]}/{n:03}.png": png(n) for n in range(count)})


def rows(folder, files=3, each=20):
    for number, (end, pack) in zip(range(files), [*PACKERS.items()] * files, strict=False):
        text = "".join(f'{{"id": {n}, "text": "é {n}"}}\n' for n in range(number * each, (number + 1) * each))
        put(folder, {f"{number}.jsonl{end}": pack(text.encode())})
    return folder


def ids_of(dataset):
    return [row["id"] for row in dataset]


def with_id(sample):
    return {"id": sample["image"].getpixel((0, 0))[0] if "image" in sample else sample["id"]}


@pytest.mark.parametrize("end", ["", "/**/*.png", "/**/*.{png,jpg}", "/*/*"])
def test_pictures_are_what_optimize_makes_of_them(tmp_path, end):
    put(pictures(tmp_path / "in"), {"dog/grey.png": png(200, "L"), "README.md": b"", "dog/.hidden.png": b""})
    assert main(["optimize", str(tmp_path / "in"), str(tmp_path / "out"), "--num-workers", "0"]) == 0
    dataset = StreamingDataset(f"{tmp_path}/in{end}")
    found, wanted = (
        sorted((s["label"], s["image"].tobytes()) for s in d) for d in (dataset, StreamingDataset(tmp_path / "out"))
    )
    assert found == wanted
    assert [sample["path"] for sample in dataset] == sorted(sample["path"] for sample in dataset)
    assert {key: dataset[0][key] for key in ("label", "class_name", "path")} == {
        "label": 1,
        "class_name": "cat-big",
        "path": "cat-big/001.png",
    }
    assert dataset.column("label").tolist() == [sample["label"] for sample in dataset]


def test_a_file_of_any_type_is_a_sample_on_any_store(bucket_folder, tmp_path):
    dice = random.Random(0)
    files = {f"{n:03} é.wav": dice.randbytes(dice.choice([0, 1, 511, 512, 4096, 70_000])) for n in range(40)}
    bucket_folder.upload(put(tmp_path, files | {"a.json": b"[\n1\n]", "notes.txt": b"x"}))
    dataset = StreamingDataset(f"{bucket_folder.url}/*.wav", storage_options=bucket_folder.storage_options)
    wanted = [{"bytes": content, "path": name} for name, content in files.items()]
    assert list(StreamingDataset(f"{tmp_path}/*.wav")) == [dataset[n] for n in range(40)] == wanted
    batches = StreamingDataLoader(pickle.loads(pickle.dumps(dataset)), 8, shuffle=True, collate_fn=list)
    assert sorted((each for batch in batches for each in batch), key=lambda each: each["path"]) == wanted
    assert list(StreamingDataset(f"{tmp_path}/*.json#files")) == [{"bytes": b"[\n1\n]", "path": "a.json"}]


@pytest.mark.parametrize("make", [pictures, rows])
def test_the_prefetcher_fetches_each_file_once(s3_folder, behind_proxy, tmp_path, make):
    folder, proxy = behind_proxy(s3_folder.upload(make(tmp_path, 60)))
    dataset = StreamingDataset(folder.url, storage_options=folder.storage_options, transform=with_id)
    batches = iter(StreamingDataLoader(dataset, 2, shuffle=True))
    proxy.requests.clear()
    next(batches)
    wait_for_downloads()
    assert dataset._headrace_source.reader in prefetchers.current._shared
    assert 60 <= (ahead := len(proxy.requests)) <= 70
    assert len(list(batches)) == len(dataset) // 2 - 1
    assert len(proxy.requests) == ahead


def test_the_data_module_numbers_the_classes_of_all_splits_together(tmp_path):
    splits = {"train": ("bee", "dog"), "val": ("cat", "dog"), "test": ("ant",), "predict": ("unknown",)}
    paths = {name: str(pictures(tmp_path / name, 4, classes)) for name, classes in splits.items()}
    labels = {}
    for name in splits:
        module = StreamingDataModule(**paths, batch_size=4, num_workers=0, columns=["class_name", "label"])
        (batch,) = getattr(module, f"{name}_dataloader")()
        labels[name] = dict(zip(batch["class_name"], batch["label"].tolist(), strict=True))
    assert labels == {
        "train": {"bee": 1, "dog": 3},
        "val": {"cat": 2, "dog": 3},
        "test": {"ant": 0},
        "predict": {"unknown": 0},
    }
    with pytest.raises(HeadraceError, match="several splits"):
        StreamingDataset(tmp_path)


def loader_of(location, state=None, **options):
    loader = StreamingDataLoader(StreamingDataset(location, transform=with_id, **options), 2, shuffle=True)
    if state:
        loader.load_state_dict(state)
    return loader


def stopped(location, **options):
    """The state after one batch, and the ids that are still to come."""
    batches = iter(loader := loader_of(location, **options))
    next(batches)
    return loader.state_dict(), [batch["id"].tolist() for batch in batches]


@pytest.mark.parametrize("on_another_node", [False, True])
@pytest.mark.parametrize(
    ("make", "name", "content"), [(pictures, "cat/000.png", png(0, "L")), (rows, "0.jsonl", b'{"id": 0}')]
)
def test_a_resume_names_the_files_that_have_changed(tmp_path, make, name, content, on_another_node):
    def resumed(folder):
        options = {"cache_dir": tmp_path / "other", "scan_dir": tmp_path / "scans"} if on_another_node else {}
        return [batch["id"].tolist() for batch in loader_of(folder, state, **options)]

    state, rest = stopped(folder := make(tmp_path / "data"), scan_dir=tmp_path / "scans")
    assert resumed(make(tmp_path / "copy")) == rest
    other = name.replace("0.", "00.")
    for change, said in (
        (lambda: put(folder, {other: content}), f"'{other}' was added"),
        (lambda: put(folder, {name: content}), f"'{other}' was added, and '{name}' was changed"),
        (lambda: (folder / name).unlink(), f"'{name}' was removed"),
    ):
        change()
        with pytest.raises(HeadraceError, match=said):
            resumed(folder)


@pytest.mark.parametrize("part_bytes", [1 << 13, 1 << 26])
@pytest.mark.parametrize(
    "edit",
    [
        (b'{"id": 700,', b'{"id": 701,'),
        (b'700"}\n{"id": 701', b'70"}\n{"id": 7010'),
        (b'{"id": 700, "text": "\xc3\xa9 700"}', b'{"id": 700}\n{"id":     70000}'),
    ],
    ids=["a value", "where a line ends", "the count of lines"],
)
def test_a_resume_names_lines_that_were_edited_to_the_same_size(tmp_path, monkeypatch, part_bytes, edit):
    monkeypatch.setattr(lines, "PART_BYTES", part_bytes)
    monkeypatch.setattr(jsonl, "PART_BYTES", part_bytes)
    state, rest = stopped(folder := rows(tmp_path / "data", 2, 900))
    put(folder, {"0.jsonl": (text := (folder / "0.jsonl").read_bytes())})
    assert [batch["id"].tolist() for batch in loader_of(folder, state)] == rest
    put(folder, {"0.jsonl": (edited := text.replace(*edit))})
    assert (len(edited), edited == text) == (len(text), False)
    with pytest.raises(HeadraceError, match=r"'0.jsonl' was changed"):
        loader_of(folder, state)


def test_a_resume_goes_on_when_files_of_lines_are_appended(tmp_path):
    state, rest = stopped(folder := rows(tmp_path, 2))
    loader = loader_of(put(folder, {"2.jsonl": b'{"id": 40}\n{"id": 41}'}), state)
    assert [batch["id"].tolist() for batch in loader] == rest
    assert sorted(each for batch in loader for each in batch["id"].tolist()) == list(range(42))


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_resume_names_a_loose_file_that_was_edited_to_the_same_size(gcs_folder, tmp_path, is_remote):
    def resumed(**more):
        return [batch["id"].tolist() for batch in loader_of(location, state, **options, **more)]

    folder = pictures(tmp_path / "data", 24)
    location = gcs_folder.upload(folder).url if is_remote else folder
    options = {"storage_options": gcs_folder.storage_options} if is_remote else {}
    state, rest = stopped(location, scan_dir=tmp_path / "scans", **options)
    assert resumed() == rest
    assert len(png(50)) == len(png(6))
    (gcs_folder.store() if is_remote else LocalStore(folder)).write("cat/006.png", png(50))
    edited = [[50 if each == 6 else each for each in batch] for batch in rest]
    assert edited != rest
    for node in ({}, {"cache_dir": tmp_path / "other", "scan_dir": tmp_path / "scans"}):
        with pytest.warns(HeadraceWarning, match=r"'cat/006.png' was written again"):
            assert resumed(**node) == edited
    if is_remote:
        with pytest.warns(HeadraceWarning, match="some of its files were written again"):
            assert resumed(cache_dir=tmp_path / "third") == edited


def test_loose_files_that_each_node_copies_for_itself_resume_without_a_word(tmp_path):
    state, rest = stopped(folder := pictures(tmp_path / "data"))
    folder.rename(tmp_path / "of the lost node")
    for options in ({}, {"cache_dir": tmp_path / "other"}):
        assert [batch["id"].tolist() for batch in loader_of(pictures(folder), state, **options)] == rest


def fit_own_copy(folder):
    module = StreamingDataModule(pictures(folder / os.environ["LOCAL_RANK"]), batch_size=2, train_transform=with_id)
    quiet_trainer(max_epochs=1, devices=2, strategy="ddp").fit(model := Recorder(), module)
    return model.steps


def test_ranks_with_their_own_copies_of_loose_files_agree(tmp_path):
    assert sorted(each for step in on_ranks(2, fit_own_copy, tmp_path)[0] for each in step) == list(range(12))


@pytest.mark.parametrize(("make", "name"), [(pictures, "cat-big/001.png"), (rows, "0.jsonl")])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_file_that_changes_during_a_run_is_named(gcs_folder, tmp_path, make, name, is_remote):
    location = gcs_folder.upload(make(tmp_path)).url if is_remote else make(tmp_path)
    options = gcs_folder.storage_options if is_remote else None
    store = gcs_folder.store() if is_remote else LocalStore(tmp_path)
    changed, removed = (StreamingDataset(location, storage_options=options) for _ in range(2))
    store.write(name, store.read(name)[::-1])
    with pytest.raises(HeadraceError, match=f"{name} was replaced"):
        changed[0]
    store.delete(name)
    with pytest.raises(HeadraceError, match=f"{name} does not exist"):
        removed[0]


@pytest.fixture
def every_listing_is_long(monkeypatch):
    monkeypatch.setattr(finding, "_FILES_TO_JUDGE_BY", 8)
    monkeypatch.setattr(file_list, "_SECONDS_WORTH_KEEPING", 0)
    monkeypatch.setattr("headrace.storage.cache.tables._SMALLEST_SHARED_BYTES", 0)
    monkeypatch.setenv(file_list._JOB_BEGAN, "0")


def test_a_long_local_listing_holds_until_a_folder_changes(tmp_path, every_listing_is_long, monkeypatch):
    def count():
        looked_at.clear()
        return len(StreamingDataset(f"{tmp_path}/**/*.png"))

    looked_at, real = [], LocalStore.stat
    monkeypatch.setattr(LocalStore, "stat", lambda self, name: looked_at.append(name) or real(self, name))
    for folder in (pictures(tmp_path), *tmp_path.iterdir()):
        os.utime(folder, (1, 1))
    assert (count(), len(looked_at)) == (12, 12)
    assert (count(), looked_at) == (12, [])
    put(tmp_path, {"cat/000.png": png(9, "L")})
    with pytest.raises(HeadraceError, match="000.png was replaced"):
        list(StreamingDataset(f"{tmp_path}/**/*.png"))
    assert len(list(StreamingDataset(f"{tmp_path}/**/*.png"))) == 12
    put(tmp_path, {"dog/new.png": png(1)})
    assert count() == 13


def test_a_long_listing_of_a_bucket_serves_one_job(
    gcs_folder, behind_proxy, tmp_path, every_listing_is_long, monkeypatch
):
    def count():
        return len(StreamingDataset(f"{folder.url}/**/*.png", storage_options=folder.storage_options))

    folder, proxy = behind_proxy(gcs_folder.upload(pictures(tmp_path)))
    assert on_ranks(3, count) == [12] * 3
    gcs_folder.store().write("dog/new.png", png(1))
    proxy.requests.clear()
    assert (count(), proxy.requests) == (12, [])
    monkeypatch.setenv(file_list._JOB_BEGAN, str(file_list.time.time()))
    assert count() == 13


def test_a_bad_picture_is_named_and_can_be_replaced(tmp_path, capsys):
    noise = Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(64 * 64 * 3))
    noise.save(file := io.BytesIO(), "JPEG")
    put(pictures(tmp_path), {"dog/bad.png": b"<html>", "dog/cut.jpg": file.getvalue()[:1500]})
    dataset = StreamingDataset(tmp_path, transform=with_id)
    for index, said in ((12, "'dog/bad.png': it can't be read as an image"), (13, "it is 'dog/cut.jpg'")):
        with pytest.raises(HeadraceError, match=said.replace("'t", ".+t")):
            list(StreamingDataLoader(dataset.select([index]), 1))
    assert len(list(StreamingDataLoader(StreamingDataset(tmp_path, transform=with_id, on_error="replace"), 1))) == 14
    assert main(["verify", str(tmp_path), "--json"]) != 0
    said = capsys.readouterr().out
    assert ("dog/bad.png" in said, "dog/cut.jpg" in said, "cat/" in said) == (True, True, False)


@given(
    st.lists(st.sampled_from(["row", "  row\t", "\ufeffrow", "", " \t", "bad"]), max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.sampled_from(list(PACKERS)),
    st.integers(5, 40),
    st.integers(4, 30),
)
def test_lines_are_found_wherever_the_parts_and_the_reads_end(
    tmp_path_factory, kinds, end, is_ended, packing, part, step
):
    texts = [kind.replace("row", f'{{"id": {n}, "é": "{"x" * n * 3}"}}') for n, kind in enumerate(["row", *kinds])]
    content = (end.join(texts) + end * is_ended).encode()
    folder = put(tmp_path_factory.mktemp("lines"), {f"a.jsonl{packing}": PACKERS[packing](content)})
    with pytest.MonkeyPatch.context() as patch:
        for module in (lines, jsonl):
            patch.setattr(module, "PART_BYTES", part)
        patch.setattr(lines, "_STEP_BYTES", step)
        patch.setattr(lines, "_STEP_PAST_THE_END", 3)
        dataset = StreamingDataset(folder)
        wanted = [(number, text) for number, text in enumerate(texts, 1) if text.strip()]
        assert len(dataset) == len(wanted)
        for index, (number, text) in enumerate(wanted):
            if text == "bad":
                with pytest.raises(ValueError, match=rf"line {number} of .*a\.jsonl.*it is not JSON"):
                    dataset[index]
            else:
                assert dataset[index] == json.loads(text.lstrip("\ufeff"))


def test_a_malformed_line_follows_on_error(tmp_path, caplog):
    put(rows(tmp_path), {"1.jsonl.gz": gzip.compress(b'{"id": 20}\n\n{"id": \n{"id": "\xe9"}\n')})
    with pytest.raises(HeadraceError, match=r"line 3 of .*1\.jsonl\.gz: it is not JSON.*on_error"):
        list(StreamingDataLoader(StreamingDataset(tmp_path), 4, collate_fn=list))
    with caplog.at_level(logging.WARNING, "headrace"):
        assert sum(StreamingDataLoader(StreamingDataset(tmp_path, on_error="replace"), 4, collate_fn=len)) == 43
    assert "line 4 of" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", '{"id": 1}\n'.encode("utf-16"), "is in utf-16"),
        ("a.json", b'[{"id": 1},\n{"id": 2}]', "jq -c"),
        ("a.json", b'{\r\n  "id": 1\r\n}', "is not JSON Lines"),
        ("a.jsonl.gz", gzip.compress(b'{"id": 1}\n' * 9)[:-9], "is truncated"),
        ("a.jsonl", b'{"id": 1}\n{"text": "' + b"x" * 600, "byte 10 of .* is longer than 500 bytes"),
        ("a.jsonl.zst", zstandard.compress(b'{"id": 1}\n' * 999), "unpacks to more than 5,000 bytes"),
        ("a.jsonl", b"\n\n", "has no samples"),
    ],
)
def test_what_can_not_be_read_in_place_is_refused_with_its_cause(tmp_path, monkeypatch, name, content, said):
    monkeypatch.setattr(lines, "MAX_ASCII_LENGTH", 500)
    monkeypatch.setattr(lines, "MAX_UNPACKED_BYTES", 5000)
    with pytest.raises(HeadraceError, match=said):
        StreamingDataset(put(tmp_path, {name: content}))


def test_a_scan_is_made_once_for_all_nodes_unless_it_is_stale_or_damaged(tmp_path, monkeypatch):
    def scanned_by_a_new_node():
        scanned.clear()
        dataset = StreamingDataset(folder, cache_dir=tmp_path / f"node {next(nodes)}", scan_dir=tmp_path / "scans")
        assert ids_of(dataset) == wanted
        return sorted(set(scanned))

    scanned, nodes, real, wanted = [], iter(range(99)), jsonl.scan_part, list(range(60))
    monkeypatch.setattr(jsonl, "scan_part", lambda file, *more: scanned.append(file.name) or real(file, *more))
    names = sorted(os.listdir(folder := rows(tmp_path / "data")))
    assert [scanned_by_a_new_node(), scanned_by_a_new_node()] == [names, []]
    for damage in (lambda kept: kept[:-3], lambda kept: b"\1" + kept[1:], lambda kept: kept[:-6] + b"?" + kept[-5:]):
        for path in (tmp_path / "scans").iterdir():
            path.write_bytes(damage(path.read_bytes()))
        assert [scanned_by_a_new_node(), scanned_by_a_new_node()] == [names, []]
    put(folder, {"0.jsonl": b'{"id": 7}'})
    wanted = [7, *range(20, 60)]
    assert scanned_by_a_new_node() == ["0.jsonl"]
    assert sorted(os.listdir(folder)) == names


def test_a_column_is_kept_for_other_nodes_too(tmp_path, monkeypatch):
    options = {"input_dir": rows(tmp_path / "data"), "scan_dir": tmp_path / "scans"}
    assert StreamingDataset(**options).column("id").tolist() == list(range(60))
    monkeypatch.delattr(jsonl, "parse_json")
    assert StreamingDataset(**options, cache_dir=tmp_path / "other").column("id").tolist() == list(range(60))


def test_lines_of_tokens_can_be_cut_into_blocks(tmp_path):
    put(tmp_path, {"a.jsonl": b'{"ids": [1, 2, 3]}\n{"ids": [4, 5]}\n'})
    assert [np.asarray(block["ids"]).tolist() for block in StreamingDataset(tmp_path).blocks(2)] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(("make", "name", "count"), [(pictures, "loose files", 12), (rows, "JSON Lines", 60)])
def test_the_commands(tmp_path, capsys, make, name, count):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    folder = make(tmp_path / "in")
    facts = json.loads(run("info", folder, "--json", "--scan-dir", tmp_path / "scans"))
    assert (facts["format"], facts["samples"]) == (name, count)
    assert json.loads(run("verify", folder, "--json"))["format"] == name
    assert ("cat-big/001.png" if make is pictures else "é 0") in run("show", folder)
    run("convert", folder, tmp_path / "out", "--num-workers", "0")
    converted, original = (StreamingDataset(each) for each in (tmp_path / "out", folder))
    assert [with_id(each) | {"path": each.get("path")} for each in converted] == [
        with_id(each) | {"path": each.get("path")} for each in original
    ]
    assert json.loads(run("info", tmp_path / "out", "--json"))["classes"] == facts["classes"]


def fit(bucket, folder, kill_at=None):
    def hook(model, _):
        if model.global_step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    ranks = int(os.environ["WORLD_SIZE"])
    module = StreamingDataModule(
        [f"{bucket.url}/photos/**/*.png", f"{bucket.url}/rows/*.jsonl.*"],
        weights=[1, 2],
        train_transform=with_id,
        global_batch_size=12,
        num_workers=ranks - 1,
        scan_dir=f"{bucket.url}/scans",
        cache_dir=str(folder / f"cache of {ranks}"),
        storage_options=bucket.storage_options,
    )
    latest = max(folder.glob("*/*.ckpt"), key=os.path.getmtime, default=None)
    keeper = KeepAll(folder / f"until {kill_at}", every_n_train_steps=4)
    model, trainer = Recorder(hook), quiet_trainer(max_steps=20, devices=ranks, strategy="ddp", callbacks=[keeper])
    trainer.fit(model, module, ckpt_path=latest)
    return model.steps


@pytest.mark.parametrize("kind", [S3, AZURE])
def test_a_run_on_pictures_and_compressed_lines_is_killed_and_resumes_on_other_ranks(request, tmp_path, kind):
    pictures(tmp_path / "data/photos", 48)
    rows(tmp_path / "data/rows", 3, 48)
    bucket = request.getfixturevalue(f"{kind}_folder").upload(tmp_path / "data")
    (unbroken,) = on_ranks(1, fit, bucket, tmp_path / "unbroken")
    assert {each for step in unbroken for each in step} == set(range(144))
    with pytest.raises(EOFError):
        on_ranks(2, fit, bucket, tmp_path / "killed", 10)
    assert torch.load(max(tmp_path.glob("killed/*/*.ckpt")))["global_step"] == 8
    assert on_ranks(3, fit, bucket, tmp_path / "killed")[0] == unbroken


def test_folders_as_people_really_have_them(tmp_path):
    put(tmp_path, {"p/train/cat/a.jpg": png(1), "p/train/cat/B.JPG": png(2), "p/val/cat/c.Jpg": png(3)})
    assert [each["path"] for each in StreamingDataset(f"{tmp_path}/p/train/**/*.jpg")] == ["cat/B.JPG", "cat/a.jpg"]
    assert [sorted(each) for each in StreamingDataset(f"{tmp_path}/p/**")] == [["image", "path"]] * 3
    assert main(["info", f"{tmp_path}/p"]) == 0
    folder = put(tmp_path / "j", {"a.jsonl": b'{"id": 0}\n{"id": 1, "rare": 2}', "dataset_info.json": b'{"rows": 2}'})
    for _ in range(2):
        assert list(StreamingDataset(folder, scan_dir=folder / "scans", columns=["rare"])) == [{}, {"rare": 2}]
    with pytest.raises(HeadraceError, match=r"has the field 'idd'. They have 'id', 'rare'"):
        StreamingDataset(folder, columns=["idd"])
    with pytest.raises(HeadraceError, match=r"'a.jsonl' and 'notes.json'.*\*.jsonl"):
        StreamingDataset(put(folder, {"notes.json": b'{"rows": 2}'}))
