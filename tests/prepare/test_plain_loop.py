"""`optimize` gives what a plain loop over the inputs would, or says why it can't."""

import io
import itertools
import tarfile
import tempfile
import zipfile
from dataclasses import dataclass

import numpy as np
import pandas
import pytest
import torch
from PIL import Image, ImageSequence

from headrace import HeadraceError, list_files, merge_datasets, optimize
from tests.prepare.support import contents, read_all, write
from tests.samples import assert_same

MEMBERS = {f"{number}.bin": number.to_bytes(2, "big") * 5000 for number in range(600)}


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    with tarfile.open(folder / "a.tar", "w") as tar, zipfile.ZipFile(folder / "a.zip", "w") as zipped:
        for name, content in MEMBERS.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
            zipped.writestr(name, content)
    return folder


@pytest.mark.parametrize("lazily", [False, True])
def test_workers_read_a_tar_that_the_script_opened(archives, out, lazily):
    with tarfile.open(archives / "a.tar") as tar:
        members = (member.offset_data for member in tar) if lazily else [member.offset_data for member in tar]

        def read(offset):
            tar.fileobj.seek(offset)
            return tar.fileobj.read(10_000)

        optimize(read, members, out, num_workers=4)
    assert read_all(out) == list(MEMBERS.values())


def test_workers_read_a_zip_and_a_temporary_file_that_the_script_opened(archives, out):
    with zipfile.ZipFile(archives / "a.zip") as zipped, tempfile.TemporaryFile() as file:
        file.write(b"".join(MEMBERS.values()))

        def read(number):
            file.seek(number * 10_000)
            return zipped.read(f"{number}.bin"), file.read(10_000)

        optimize(read, range(600), out, num_workers=4)
    assert read_all(out) == [(content, content) for content in MEMBERS.values()]


@pytest.mark.parametrize("mode", ["w", "a", "a+"])
def test_each_line_that_fn_writes_to_the_scripts_file_comes_once(tmp_path, out, mode):
    with open(tmp_path / "log", mode) as file:
        file.write("first\n")
        optimize(lambda number: file.write(f"{number}\n"), range(3000), out, num_workers=3)
    first, *rest = (tmp_path / "log").read_text().splitlines()
    assert (first, sorted(map(int, rest))) == ("first", list(range(3000)))


def test_workers_can_not_spoil_a_file_that_is_open_for_reading_and_writing(tmp_path, out):
    with open(tmp_path / "log", "w+") as file, pytest.raises(HeadraceError, match='Open it with "a"'):
        optimize(lambda number: file.write(f"{number}\n"), range(9), out, num_workers=2, on_error="skip")


@dataclass
class Holder:
    values: object


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("make", "wrap", "unwrap"),
    [
        (lambda: np.zeros(3, int), lambda each: each, list),
        (lambda: np.zeros(3, int), lambda each: {"x": (each[1:],)}, lambda item: item["x"][0]),
        (lambda: np.zeros(3, int), Holder, lambda item: item.values),
        (lambda: torch.zeros(3), lambda each: each, list),
        (lambda: [0, 0, 0], lambda each: each, list),
        (lambda: bytearray(3), lambda each: each, list),
    ],
)
def test_a_generator_may_refill_one_buffer(out, workers, make, wrap, unwrap):
    def refilled():
        buffer = make()
        for number in range(200):
            buffer[2] = number
            yield wrap(buffer)

    optimize(lambda item: int(unwrap(item)[-1]), refilled(), out, num_workers=workers)
    assert read_all(out) == list(range(200))


@pytest.mark.parametrize("workers", [0, 2])
def test_items_that_are_only_good_until_the_next_one(tmp_path, workers):
    groups = itertools.groupby(range(300), lambda number: number // 3)
    optimize(lambda pair: list(pair[1]), groups, tmp_path / "groups", num_workers=workers)
    assert read_all(tmp_path / "groups") == [[start, start + 1, start + 2] for start in range(0, 300, 3)]
    first, *frames = (Image.new("L", (2, 2), shade) for shade in range(30))
    first.save(tmp_path / "a.tiff", save_all=True, append_images=frames)
    with Image.open(tmp_path / "a.tiff") as film:
        optimize(lambda frame: frame.getpixel((0, 0)), ImageSequence.all_frames(film), tmp_path / "a", num_workers=0)
        frames = (film.seek(number) or film for number in range(30))
        optimize(lambda frame: frame.getpixel((0, 0)), frames, tmp_path / "b", num_workers=workers)
    assert read_all(tmp_path / "a") == read_all(tmp_path / "b") == list(range(30))


def test_pandas_objects_give_what_iterating_them_does(tmp_path):
    table = pandas.DataFrame({"series": list("abab"), "value": [1.0, 2.0, 3.0, 4.0]}, index=[3, 2, 1, 0])
    cases = [
        (lambda pair: (pair[0], pair[1]["value"].to_numpy()), lambda: table.groupby("series")),
        (lambda pair: pair[1].to_numpy(), lambda: table.groupby("series")["value"]),
        (lambda window: window.to_numpy(), lambda: table["value"].rolling(2)),
        (float, lambda: table["value"]),
        (tuple, table.itertuples),
        (lambda pair: pair[1]["value"], table.iterrows),
    ]
    for number, (fn, inputs) in enumerate(cases):
        optimize(fn, inputs(), tmp_path / str(number), num_workers=2)
        assert_same(read_all(tmp_path / str(number)), [fn(item) for item in inputs()])
    with pytest.raises(HeadraceError, match=r'to_dict\("records"\)'):
        optimize(dict, table, tmp_path / "table")


@pytest.mark.parametrize("fn", [lambda n: n if n % 3 else None, lambda n: iter([n if n % 3 else None])])
def test_none_is_left_out_and_counted(out, caplog, fn):
    optimize(fn, range(30), out, num_workers=2)
    assert read_all(out) == [number for number in range(30) if number % 3]
    assert "Wrote 20 samples" in caplog.text
    assert "None 10 times" in caplog.text


def test_a_function_that_returns_nothing_is_told_so(out):
    with pytest.raises(HeadraceError, match="No input gave a sample.*None 3 times"):
        write(range(3), out, lambda _: None)


def test_the_summary_says_when_images_were_stored_as_pixels(tmp_path, caplog):
    Image.new("RGB", (8, 8)).save(photo := tmp_path / "a.jpg")
    write([photo], tmp_path / "kept", lambda path: {"image": Image.open(path)})
    assert caplog.text == ""
    write([photo], tmp_path / "raw", lambda path: {"image": Image.open(path).convert("RGB")})
    assert "stored as raw pixels" in caplog.text


def test_boxes_and_masks_do_not_come_back_as_plain_tensors(out):
    # Subclasses of Tensor, as torchvision's tv_tensors are.
    boxes = torch.tensor([[0, 0, 1, 1]]).as_subclass(type("BoundingBoxes", (torch.Tensor,), {}))
    for value in (boxes, torch.zeros(4, 4).as_subclass(type("Mask", (torch.Tensor,), {}))):
        with pytest.raises(HeadraceError, match=rf"sample\['target'\].*it is a {type(value).__name__}.*wrap it again"):
            write([value], out, lambda each: {"target": each})
    write([boxes], out, lambda each: each.as_subclass(torch.Tensor))
    assert read_all(out)[0].tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize(
    "listing", [list_files, lambda folder: ((str(path), 0) for path in sorted(folder.rglob("*")) if path.is_file())]
)
def test_an_output_inside_the_input_folder_is_not_among_the_inputs(tmp_path, listing):
    folder = tmp_path / "photos"
    folder.mkdir()
    for name in ("a", "b", "mine.chunk"):
        (folder / name).write_text(name)

    def read(item):
        with open(item[0] if isinstance(item, tuple) else item) as file:
            name = file.read()
        assert name != "b" or (tmp_path / "mended").exists()
        return name

    with pytest.raises(HeadraceError, match="AssertionError"):
        write(listing(folder), folder / "out", read, mode="overwrite")
    (tmp_path / "mended").touch()
    for mode in ("overwrite", "append"):
        write(listing(folder), folder / "out", read, mode=mode)
    assert read_all(folder / "out") == ["a", "b", "mine.chunk"] * 2


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("place", [20, -1, -70_000])
def test_a_merge_does_not_copy_a_flipped_bit(tmp_path, out, compression, place):
    noise = np.random.default_rng(0).integers(0, 16, (30, 10_000), np.uint8)
    (chunk,) = write(noise, tmp_path / "in", bytes, compression=compression).glob("*.chunk")
    content = bytearray(chunk.read_bytes())
    content[place] ^= 4
    chunk.write_bytes(content)
    with pytest.raises(HeadraceError, match=f"{chunk.name} is damaged"):
        merge_datasets([tmp_path / "in"], out)
    assert contents(out) == {}
