"""A restarted job never mixes two versions of an input, or of the user's code."""

import importlib
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from headrace import HeadraceError
from headrace.formats.native.index import JOB_NAME
from headrace.prepare.inputs import fingerprint
from tests.prepare.support import contents, read_all, skipped_in, strays, write

SCRIPT = """
import os
{imports}
def fn(number):
    {inside}
    assert number < 5 or os.path.exists({mended!r})
    return {call}
"""
HELPER = """
from .deeper import factor
import functools
LIMIT = int(open(__file__ + ".setting").read())
def clean(number): return number * factor() + {offset} + LIMIT
class Cleaner:
    _offset = {offset}
    @functools.cached_property
    def _factor(self): return factor()
    def __call__(self, number): return number * self._factor + self._offset + LIMIT
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes the user's modules, and gives the function as a new process would see it."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("my_project", "my_script")]:
            del sys.modules[name]

    def load(imports, inside, call, offset=0, factor=1, limit=0, comment=""):
        (package := tmp_path / "my_project").mkdir(exist_ok=True)
        (package / "helper.py").write_text(comment + HELPER.format(offset=offset))
        (package / "helper.py.setting").write_text(str(limit))
        (package / "deeper.py").write_text(f"def factor(): return {factor}")
        source = SCRIPT.format(imports=imports, inside=inside, call=call, mended=str(tmp_path / "mended"))
        (tmp_path / "my_script.py").write_text(source)
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("my_script").fn

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield load
    forget()


@pytest.mark.parametrize(
    ("style", "edits"),
    [
        (("from my_project import helper", "", "helper.clean(number)"), ["offset", "factor", "limit"]),
        (("import my_project.helper", "", "my_project.helper.clean(number)"), ["offset", "factor", "limit"]),
        (("from my_project.helper import Cleaner", "", "Cleaner()(number)"), ["offset", "factor", "limit"]),
        (("from my_project import helper", "", "getattr(helper, 'clean')(number)"), ["offset", "factor"]),
        (("from my_project import helper\nALL = [helper]", "", "ALL[0].clean(number)"), ["offset", "factor"]),
        (("", "from my_project.helper import clean", "clean(number)"), ["offset", "factor"]),
        (("", "from my_project import helper", "helper.clean(number)"), ["offset", "factor"]),
    ],
)
def test_an_edit_in_the_users_own_module_stops_a_restart_and_loses_nothing(tmp_path, out, project, style, edits):
    with pytest.raises(HeadraceError, match="AssertionError"):
        write(range(9), out, project(*style))
    before = contents(out)
    (tmp_path / "mended").touch()
    for edit in edits:
        with pytest.raises(HeadraceError, match="the function changed"):
            write(range(9), out, project(*style, **{edit: 7}))
    assert contents(out) == before
    write(range(9), out, project(*style, comment="# A comment is no change.\n\n"))
    assert read_all(out) == list(range(9))


@dataclass
class Clip:
    path: str


def edit_the_middle(path):
    """As quietly as can be: the size and the time stay."""
    found = path.stat()
    with open(path, "r+b") as file:
        file.seek(50_000)
        file.write(b"\1")
    os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Path, Path),
        (str, Path),
        (lambda path: {"files": [str(path)]}, lambda item: Path(item["files"][0])),
        (lambda path: Clip(str(path)), lambda item: Path(item.path)),
    ],
)
def test_an_input_file_that_was_edited_in_its_middle_is_noticed(tmp_path, out, notes, wrap, unwrap):
    paths = [tmp_path / f"{number}.bin" for number in range(9)]
    for path in paths:
        path.write_bytes(bytes(100_000))

    def fn(item):
        assert unwrap(item) != paths[-1] or not notes.first_time("failure")
        notes.add(unwrap(item).name)
        return sum(unwrap(item).read_bytes())

    with pytest.raises(HeadraceError, match="AssertionError"):
        write(list(map(wrap, paths)), out, fn, mode="overwrite")
    edit_the_middle(paths[5])
    before = contents(out)
    with pytest.raises(HeadraceError, match="inputs changed since it began. The first change is among inputs"):
        write(list(map(wrap, paths)), out, fn)
    assert contents(out) == before
    write(list(map(wrap, paths)), out, fn, mode="overwrite")
    assert read_all(out) == [0, 0, 0, 0, 0, 1, 0, 0, 0]
    assert notes.read().count("0.bin") == 1


@pytest.mark.parametrize("limit", [10, 10**6])
def test_an_edit_of_a_large_input_or_of_a_file_that_fn_holds_is_noticed(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(fingerprint, "MAX_COMPARED_BYTES", limit)
    (path := tmp_path / "data").write_bytes(b"a" * 100)

    def jobs(message):
        with open(path, "rb") as file, pytest.raises(HeadraceError, match=message):
            write([1, 0], tmp_path / "held", lambda number: file.read(1 // number))
        with pytest.raises(HeadraceError, match=message):
            write([path, None], tmp_path / "named", Path.read_bytes)

    jobs("failed")
    jobs("failed")
    path.write_bytes(b"a" * 50 + b"b" + b"a" * 49)
    jobs("changed")


@pytest.fixture
def left_by_release(tmp_path):
    """Samples 0 to 2, and a job of 0.1 that got through inputs 10 to 14 of 20, skipping 12."""
    return lambda mode: Path(shutil.copytree(Path(__file__).parents[1] / "golden/v1-jobs" / mode, tmp_path / mode))


@pytest.mark.parametrize(
    ("began", "mode", "old"), [("append", "resume", [0, 1, 2]), ("overwrite", "resume-overwrite", [])]
)
def test_a_job_that_the_first_release_left_goes_on(left_by_release, began, mode, old):
    folder = left_by_release(began)
    assert read_all(folder) == [0, 1, 2]
    with pytest.warns(match="1 failed"):
        write(range(10, 20), folder, lambda number: -number, mode=mode)
    assert read_all(folder) == [*old, 10, 11, 13, 14, -15, -16, -17, -18, -19]
    assert ([each["input"] for each in skipped_in(folder)], len(strays(folder))) == (["12"], 1)


@pytest.mark.parametrize("began", ["append", "overwrite"])
def test_a_job_that_the_first_release_left_can_be_overwritten_or_given_up(left_by_release, tmp_path, began):
    folder = left_by_release(began)
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert (read_all(write([7], folder, mode="overwrite")), strays(folder)) == ([7], [])
    with pytest.raises(HeadraceError, match=f"delete .*{JOB_NAME}"):
        write([7], copy, mode="append")
    (copy / JOB_NAME).unlink()
    assert (read_all(write([7], copy, mode="append")), strays(copy)) == ([0, 1, 2, 7], [])
