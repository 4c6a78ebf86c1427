import errno
import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import headrace
from headrace import HeadraceError, StreamingDataLoader, StreamingDataset, list_files, optimize
from headrace.prepare.stages.files import FileWork
from headrace.storage.stores.local import LocalStore
from tests.prepare.support import contents, killed_at


def square(number, output_dir):
    (output_dir / f"{number}.txt").write_text(str(number**2))


SQUARES = {f"{number}.txt": str(number**2).encode() for number in range(100)}


@pytest.mark.parametrize("workers", [0, 3])
def test_each_plain_input_gets_its_file_and_nothing_else_is_left(out, workers):
    headrace.map(square, iter(range(100)), out, num_workers=workers)
    assert contents(out) == SQUARES
    assert len(os.listdir(out)) == 100


def test_the_folder_also_joins_as_the_str_that_litdata_gives(out):
    headrace.map(lambda number, folder: os.mkdir(folder + f"/{number}"), range(3), out, num_workers=0)
    assert sorted(os.listdir(out)) == ["0", "1", "2"]


@pytest.mark.parametrize("moment", [2, 3, ("write", ".task"), 14, ("delete", ".task")])
def test_a_killed_map_goes_on(out, moment):
    assert killed_at(moment, lambda: headrace.map(square, range(100), out, num_workers=2), LocalStore)
    headrace.map(square, range(100), out, num_workers=2)
    assert contents(out) == SQUARES


def test_a_rerun_redoes_only_what_is_unfinished(out, notes):
    def fn(number, output_dir):
        notes.add(number)
        assert number != 60

    with pytest.raises(HeadraceError, match="Input 60, 60, failed"):
        headrace.map(fn, range(100), out, num_workers=0)
    with pytest.raises(HeadraceError, match="function changed"):
        headrace.map(square, range(100), out, num_workers=0)
    headrace.map(square, range(100), out, num_workers=0, mode="resume")
    assert notes.read() == list(range(61))
    assert contents(out) == dict(list(SQUARES.items())[60:])


@pytest.mark.parametrize("inputs", [range(10), iter(range(10)), torch.arange(10)])
def test_batches(out, notes, inputs):
    headrace.map(lambda batch, _: notes.add([int(each) for each in batch]), inputs, out, batch_size=4, num_workers=2)
    assert sorted(notes.read()) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_a_loader_gives_each_sample_once_and_a_module_learns_its_device(tmp_path, out, notes):
    class Embedder(torch.nn.Linear):
        def to(self, device):
            self.moved_to = device
            return super().to(device)

        def forward(self, batch, output_dir, device):
            assert device == self.moved_to == str(self.weight.device)
            notes.add([batch.tolist(), os.getpid()])

    optimize(int, range(103), tmp_path / "data", num_workers=0)
    loader = StreamingDataLoader(StreamingDataset(tmp_path / "data"), batch_size=10, shuffle=True, drop_last=True)
    headrace.map(Embedder(1, 1), loader, out, num_workers=3)
    assert sorted(sample for batch, _ in notes.read() for sample in batch) == list(range(103))
    assert len({pid for _, pid in notes.read()}) == 3


def test_workers_take_the_gpus_in_turn(out, notes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", notes.add)
    works = [FileWork(lambda item, output_dir, device: device) for _ in range(3)]
    for number, work in enumerate(works):
        work.start(number)
    assert [work.fn(0, out) for work in works] == notes.read() == ["cuda:0", "cuda:1", "cuda:0"]


def test_a_device_that_the_user_set_is_kept(out, notes):
    headrace.map(functools.partial(lambda *_, device: notes.add(device), device="mine"), [1], out, num_workers=0)
    assert notes.read() == ["mine"]


@pytest.fixture
def classes(tmp_path):
    for label in range(4):
        (folder := tmp_path / "photos" / str(label)).mkdir(parents=True)
        for number in range(5):
            (folder / f"{number}.txt").write_text(f"{label} {number}")
    return list_files(tmp_path / "photos")


def by_renaming(path, output_dir):
    os.replace(shutil.copy(path, output_dir / f"{os.getpid()}.part"), output_dir / path.name)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "fn",
    [
        lambda path, output_dir: (output_dir / path.name).write_text(path.read_text()),
        lambda path, output_dir: shutil.copy(path, os.path.join(output_dir, path.name)),
        lambda path, output_dir: np.save(f"{output_dir}/{path.name}", np.array(path.read_text())),
        lambda path, output_dir: torch.save(path.read_text() * int(path.parent.name), output_dir / path.name),
        by_renaming,
    ],
)
def test_two_inputs_that_write_one_file_are_both_named(classes, out, workers, fn):
    with pytest.raises(HeadraceError, match=r"Inputs \d+, '.*/\d/(\d.txt)', and \d+, '.*/\d/\1', both wrote '\1"):
        headrace.map(fn, classes, out, num_workers=workers, on_error="skip")


def test_a_file_from_before_a_restart_is_not_replaced_unseen(classes, out, notes):
    def fn(path, output_dir):
        assert path != classes[5] or not notes.first_time("failure")
        shutil.copy(path, output_dir)

    for message in ("AssertionError", "both wrote"):
        with pytest.raises(HeadraceError, match=message):
            headrace.map(fn, classes[:10], out, num_workers=0)


@pytest.mark.s3
def test_two_inputs_that_write_one_object_are_named(classes, s3_folder):
    with pytest.raises(HeadraceError, match="both wrote '0.txt'"):
        headrace.map(shutil.copy, classes[::5], s3_folder.url, num_workers=0, storage_options=s3_folder.storage_options)


def test_inputs_may_add_to_one_file_or_write_the_same_into_it(classes, out):
    def fn(path, output_dir):
        (output_dir / "version").write_text("1")
        with open(output_dir / "list", "a") as file:
            file.write(f"{path}\n")

    for _ in range(2):
        headrace.map(fn, classes, out, num_workers=0)
    assert (out / "list").read_text().splitlines() == list(map(str, classes)) * 2


def wrapped(*_):
    try:
        raise OSError(errno.EDQUOT, "Disk quota exceeded")
    except OSError as error:
        raise RuntimeError("a library's own words") from error


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("fn", [lambda *_: Path("/dev/full").write_text("x"), wrapped])
def test_a_full_disk_is_no_inputs_fault(out, fn):
    for job in (headrace.map, optimize):
        with pytest.raises(HeadraceError, match="out of disk space.*(No space|Disk quota)"):
            job(fn, range(5), out, num_workers=2, on_error="skip")


def test_a_full_disk_stops_a_job_whose_library_says_nothing(out, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, 1000, 0, 0, 9, 9, 9, 0, 255)))
    with pytest.raises(HeadraceError, match="is full"):
        headrace.map(square, range(5), out, num_workers=0, on_error="skip")


def test_a_link_in_the_output_is_an_input_too(classes, out):
    out.mkdir()
    (out / "0.txt").symlink_to(classes[0])
    with pytest.raises(HeadraceError, match="is an input"):
        headrace.map(lambda path, output_dir: (output_dir / path.name).write_text(""), list_files(out), out)
    assert classes[0].read_text() == "0 0"


def test_bad_calls_touch_nothing(tmp_path):
    (file := tmp_path / "1.txt").write_text("precious")
    with pytest.raises(HeadraceError, match="is an input"):
        headrace.map(lambda path, output_dir: (output_dir / path.name).write_text(""), [file], tmp_path)
    with pytest.raises(HeadraceError, match=r"calls fn\(input, output_dir\)"):
        headrace.map(lambda number: number, [1], tmp_path)
    with pytest.raises(HeadraceError, match="batch_size must be"):
        headrace.map(square, [1], tmp_path, batch_size=0)
    assert contents(tmp_path) == {"1.txt": b"precious"}
