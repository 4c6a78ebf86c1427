import itertools
import os
import shutil
import time
from contextlib import suppress

import pytest

from headrace import HeadraceError, StreamingDataset, TokensLoader, optimize
from headrace.formats.native.index import INDEX_NAME
from headrace.prepare.output.destination import JOB_NAME, JOURNAL
from headrace.storage.stores.buckets import BucketStore
from headrace.storage.stores.local import LocalStore
from tests.prepare.support import contents, killed_at, read_all, reader_of, start_script, strays
from tests.storage.waiting import wait_until

OLD = ["old"] * 3


def twice(number):
    yield from (number, -number)


def doubled(count):
    return [sample for number in range(count) for sample in (number, -number)]


def visible(location, options=None):
    with suppress(HeadraceError):
        return read_all(location, options)


def check_kill(moment, location, options, mode, store_type):
    """Returns whether the job ran long enough to be killed."""

    def job():
        optimize(twice, iter(range(4)), location, mode=mode, chunk_size=6, num_workers=2, storage_options=options)

    if mode:
        optimize(str, OLD, location, num_workers=0, chunk_size=2, storage_options=options)
    new = OLD * (mode == "append") + doubled(4)
    killed = killed_at(moment, job, store_type)
    assert visible(location, options) in (OLD if mode else None, new)
    # Once the job's own file is gone the job is over, and the same call would be a new one.
    if visible(location, options) != new or JOB_NAME in strays(location, options):
        job()
    assert read_all(location, options) == new
    assert strays(location, options) == []
    return killed


@pytest.mark.parametrize("mode", [None, "append", "overwrite"])
def test_a_kill_at_any_change_to_a_folder(tmp_path, mode):
    moments = itertools.takewhile(
        lambda n: check_kill(n, tmp_path / str(n), None, mode, LocalStore), itertools.count(1)
    )
    assert len(list(moments)) > 20


@pytest.mark.s3
@pytest.mark.parametrize(
    ("mode", "moment"),
    [
        (None, 2),
        (None, ("write", ".chunk")),
        (None, 11),
        (None, ("swap", INDEX_NAME)),
        ("append", ("write", ".task")),
        ("append", ("swap", INDEX_NAME)),
        ("append", ("delete", ".task")),
        ("overwrite", 14),
        ("overwrite", ("delete", ".chunk")),
    ],
)
def test_a_kill_on_s3(s3_folder, mode, moment):
    assert check_kill(moment, s3_folder.url, s3_folder.storage_options, mode, BucketStore)


def test_a_kill_while_packing(tmp_path):
    def job(folder):
        loader = TokensLoader(4, packing="best_fit")
        optimize(lambda n: [n] * (n % 11), range(7000), folder, item_loader=loader, num_workers=2)

    job(tmp_path / "unbroken")
    for number, moment in enumerate([20, 45, ("swap", INDEX_NAME)]):
        assert killed_at(moment, lambda folder=tmp_path / str(number): job(folder), LocalStore)
        job(tmp_path / str(number))
        assert reader_of(tmp_path / str(number)).segments == reader_of(tmp_path / "unbroken").segments
        assert strays(tmp_path / str(number)) == []


def test_a_killed_script_redoes_only_unfinished_tasks(tmp_path, notes):
    source = """
        import os, sys, time
        import headrace

        WORDS = {"sets", "have", "no", "fixed", "order"}

        class Records:
            def __init__(self, count):
                self.count = count

            def __call__(self, number):
                with open(sys.argv[1] + "/notes", "a") as file:
                    file.write(f"{number}\\n")
                time.sleep(float(os.environ["PAUSE"]) * (10_000 if number == 45 else 1))
                yield from ((number, each, "no" in WORDS) for each in range(self.count))

        headrace.optimize(Records(100), (number for number in range(49)), "out", num_workers=int(sys.argv[2]))
    """
    first = start_script(tmp_path, source, notes.folder, 6, PAUSE="0.2", PYTHONHASHSEED="1")
    wait_until(lambda: 45 in notes.read())
    time.sleep(1)
    first.kill()
    first.communicate()
    notes.take()
    stderr = start_script(tmp_path, source, notes.folder, 2, PAUSE="0", PYTHONHASHSEED="2").communicate()[1]
    assert "Going on with the unfinished job" in stderr
    assert 45 in notes.read()
    assert len(notes.read()) < 20
    assert read_all(tmp_path / "out") == [(number, each, True) for number in range(49) for each in range(100)]


@pytest.fixture
def fragile(notes):
    """Makes functions that fail on input 30 the first time."""

    def make(factor=1):
        def fn(number):
            if number == 30 and notes.first_time("failure"):
                raise OSError("hiccup")
            notes.add(number)
            return number * factor

        return fn

    return make


def break_off(fn, inputs, out, **options):
    with pytest.raises(HeadraceError, match="hiccup"):
        optimize(fn, inputs, out, num_workers=0, **options)


def test_an_error_keeps_all_that_came_before_it(out, notes, fragile):
    break_off(fragile(), range(50), out)
    with pytest.raises(HeadraceError, match="unfinished"):
        StreamingDataset(out)
    optimize(fragile(), range(50), out, num_workers=0)
    assert notes.read() == read_all(out) == list(range(50))


def test_an_error_in_the_inputs_generator_keeps_finished_work(out, notes):
    def numbers():
        yield from range(100)
        if notes.first_time("failure"):
            raise ConnectionError

    def fn(number):
        return notes.add(number) or number

    with pytest.raises(ConnectionError):
        optimize(fn, numbers(), out, num_workers=0)
    optimize(fn, numbers(), out, num_workers=0)
    assert notes.read() == read_all(out) == list(range(100))


def test_a_slow_generator_is_not_read_far_ahead_of_the_work(out, notes):
    def numbers():
        yield from range(600)
        for number in range(600, 700):
            if 600 in notes.read():
                return
            time.sleep(0.1)
            yield number

    optimize(lambda number: notes.add(number) or number, numbers(), out, num_workers=0)
    assert 600 < len(read_all(out)) < 650


@pytest.mark.parametrize(
    ("first", "factor", "second", "options", "what"),
    [
        (range(50), 2, range(50), {}, "function"),
        (range(50), 1, range(51), {}, "inputs"),
        (list(range(50)), 1, [*range(49), 7], {}, "inputs"),
        (iter(range(50)), 1, iter(range(1, 51)), {}, "inputs"),
        (iter(range(50)), 1, iter(range(20)), {}, "inputs"),
        (range(50), 2, range(50), {"compression": "zstd"}, "function and the options"),
    ],
)
def test_a_change_stops_the_job_and_says_so(out, fragile, first, factor, second, options, what):
    break_off(fragile(), first, out)
    with pytest.raises(HeadraceError, match=f'the {what} changed since it began.*mode="resume"'):
        optimize(fragile(factor), second, out, num_workers=0, **options)
    optimize(fragile(-1), range(50), out, mode="resume", num_workers=0, compression="gzip")
    assert read_all(out) == [*range(30), *range(-30, -50, -1)]


def test_resume_with_fewer_inputs_and_overwrite_start_from_what_applies(tmp_path, fragile):
    break_off(fragile(), range(50), tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    optimize(int, iter(range(20)), tmp_path / "a", mode="resume", num_workers=2)
    optimize(str, range(20), tmp_path / "b", mode="overwrite", num_workers=2)
    assert (read_all(tmp_path / "a"), strays(tmp_path / "a")) == (list(range(20)), [])
    assert (read_all(tmp_path / "b"), strays(tmp_path / "b")) == (list(map(str, range(20))), [])


@pytest.mark.parametrize("second", [[*range(20), *range(100, 130)], list(range(5)), list(range(100, 150))])
def test_overwrite_redoes_what_a_generator_now_gives_differently(out, fragile, second):
    break_off(fragile(), iter(range(50)), out)
    optimize(fragile(), iter(second), out, mode="overwrite", num_workers=2)
    assert (read_all(out), strays(out)) == (second, [])


def test_resume_remembers_that_the_job_was_an_append(out, fragile):
    optimize(str, OLD, out, num_workers=0)
    break_off(fragile(), range(50), out, mode="append")
    with pytest.raises(HeadraceError, match=f"function changed.*delete .*{JOB_NAME}"):
        optimize(int, range(50), out, mode="append", num_workers=0)
    optimize(int, range(50), out, mode="resume", num_workers=0)
    assert read_all(out) == [*OLD, *range(50)]


def test_a_changed_input_file_is_noticed_but_a_fresh_copy_is_not(tmp_path, out, fragile):
    paths = [tmp_path / f"{number}.txt" for number in range(50)]
    for path in paths:
        path.write_text(path.stem)
    fn = fragile()

    def job():
        optimize(lambda path: fn(int(path.read_text())), paths, out, num_workers=0)

    with pytest.raises(HeadraceError, match="hiccup"):
        job()
    paths[3].write_text("4")
    with pytest.raises(HeadraceError, match="inputs changed"):
        job()
    paths[3].write_text("3")
    job()
    assert read_all(out) == list(range(50))


def test_a_dataset_that_was_read_is_still_the_same_input(tmp_path, out, notes, fragile):
    optimize(int, range(50), tmp_path / "source", num_workers=0)
    source = StreamingDataset(tmp_path / "source")
    break_off(fragile(), source, out)
    with pytest.raises(HeadraceError, match="inputs changed"):
        optimize(fragile(), StreamingDataset(tmp_path / "source", transform=abs), out, num_workers=0)
    assert len(list(source)) == 50
    optimize(fragile(), source, out, num_workers=0)
    assert notes.read() == list(range(50))


def test_damaged_records_and_lost_chunks_are_redone(out, fragile):
    break_off(fragile(), range(50), out, chunk_size=4)
    min((out / JOURNAL).iterdir()).write_text('{"start": 0')
    min(out.glob("*.chunk")).unlink()
    os.truncate(max(out.glob("*.chunk")), 10)
    optimize(fragile(), range(50), out, chunk_size=4, num_workers=2)
    assert (read_all(out), strays(out)) == (list(range(50)), [])


def test_another_append_is_not_taken_for_one_that_was_killed_after_its_commit(out):
    def append(start):
        optimize(int, iter(range(start, start + 3)), out, mode="append", num_workers=0)

    append(0)
    assert killed_at(("swap", INDEX_NAME), lambda: append(3), LocalStore)
    with pytest.raises(HeadraceError, match="this call has written nothing"):
        append(6)
    append(6)
    assert read_all(out) == list(range(9))
    assert not any(name.startswith(JOURNAL) for name in contents(out))
