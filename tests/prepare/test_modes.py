import os

import numpy as np
import pytest

from headrace import HeadraceError, StreamingDataset, TokensLoader, merge_datasets
from headrace.formats.native.index import INDEX_NAME
from headrace.prepare.output.job import OutputJob
from headrace.storage.stores.local import LocalStore
from tests.prepare.support import FORK, contents, killed_at, read_all, reader_of, strays, write
from tests.storage.waiting import wait_until


def write_tokens(folder, dtype, loader=None, **options):
    return write(
        range(1, 9), folder, lambda n: np.arange(n, dtype=dtype), item_loader=loader or TokensLoader(), **options
    )


def test_small_appends_give_each_sample_once_and_a_running_reader_survives(out):
    running = iter(StreamingDataset(write(range(1000), out, chunk_size=10)))
    first = next(running)
    for start in (1000, 1003, 1006):
        write(range(start, start + 3), out, mode="append", compression="zstd", num_workers=2)
    assert [first, *running] == list(range(1000))
    assert read_all(out) == list(range(1009))
    assert [segment.count for segment in reader_of(out).segments] == [1000, 3, 3, 3]


def test_a_folder_that_holds_something_is_refused(tmp_path, out):
    before = contents(write(range(3), out))
    for mode in (None, "resume"):
        with pytest.raises(HeadraceError, match=r'already holds a dataset.*mode="append"'):
            write(range(3), out, mode=mode)
    for mode in (None, "append"):
        with pytest.raises(HeadraceError, match=r"already holds files.*my data/"):
            write(range(3), tmp_path, mode=mode)
    assert contents(out) == before


def test_overwriting_deletes_only_what_headrace_wrote(out):
    write(range(50), out, chunk_size=5)
    theirs = {
        "notes.txt": b"1",
        "mine.chunk": b"2",
        "index.headrace.bak": b"3",
        "sub/index.headrace": b"4",
        "a.tmp": b"",
    }
    (out / "sub").mkdir()
    for name, content in theirs.items():
        (out / name).write_bytes(content)
    write(range(3), out, mode="overwrite")
    assert read_all(out) == [0, 1, 2]
    assert {name: contents(out)[name] for name in strays(out)} == theirs


def test_a_damaged_dataset_can_be_overwritten_but_not_appended_to(out):
    os.truncate(write(range(50), out) / INDEX_NAME, 40)
    with pytest.raises(HeadraceError, match="damaged"):
        write(range(3), out, mode="append")
    unlisted = sorted(path.name for path in out.glob("*.chunk"))
    write(range(3), out, mode="overwrite")
    assert (read_all(out), strays(out)) == ([0, 1, 2], unlisted)


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_readers_see_the_old_dataset_during_a_job_and_after_its_failure(out, mode):
    def fn(number):
        assert read_all(out) == [0, 1, 2]
        return 1 / (20 - number)

    write(range(3), out)
    with pytest.raises(HeadraceError, match="ZeroDivisionError"):
        write(range(30), out, fn, mode=mode, chunk_size=2)
    assert read_all(out) == [0, 1, 2]


def test_a_dataset_can_be_appended_to_itself(out):
    write(StreamingDataset(write(range(3), out)), out, mode="append", num_workers=2)
    assert read_all(out) == [0, 1, 2] * 2


def test_tokens_join_only_with_their_like(tmp_path):
    narrow, wide = write_tokens(tmp_path / "narrow", "i4"), write_tokens(tmp_path / "wide", "i8")
    packed, other = (write_tokens(tmp_path / str(n), "i4", TokensLoader(n, packing="best_fit")) for n in (8, 16))
    before = reader_of(narrow).segments
    for attempt, message in [
        (lambda: write_tokens(narrow, "i8", mode="append", num_workers=2), "int32.*int64"),
        (lambda: write([3], narrow, np.arange, mode="append"), "int32.*int64"),
        (lambda: write([3], narrow, mode="append"), "int32.*other samples"),
        (lambda: write_tokens(packed, "i4", mode="append"), "blocks of 8.*not packed"),
        (lambda: merge_datasets([narrow, wide], tmp_path / "merged"), "int32.*int64"),
        (lambda: merge_datasets([narrow, packed], tmp_path / "merged"), "not packed.*blocks of 8"),
        (lambda: merge_datasets([packed, other], tmp_path / "merged"), "blocks of 8.*blocks of 16"),
    ]:
        with pytest.raises(HeadraceError, match=message):
            attempt()
    assert reader_of(narrow).segments == before
    write_tokens(narrow, "i4", mode="append")
    assert (len(read_all(narrow)), strays(narrow)) == (16, [])


@pytest.mark.parametrize(("slow_mode", "quick_mode"), [(None, None), ("append", "append"), ("append", "overwrite")])
def test_of_two_writers_the_later_commit_fails_and_the_dataset_is_whole(out, notes, slow_mode, quick_mode):
    old = read_all(write(range(3), out)) if slow_mode else []

    def overtaken(number):
        # Another job may only start beside one that has finished nothing, unless it overwrites.
        if number == (10 if quick_mode == "overwrite" else 0):
            write([7], out, mode=quick_mode)
        return number

    with pytest.raises(HeadraceError, match="Another writer"):
        write(range(20), out, overtaken, mode=slow_mode, chunk_size=2)
    assert (read_all(out), strays(out)) == ([*old * (quick_mode == "append"), 7], [])


def test_an_append_that_lands_just_as_another_begins_is_kept(out, monkeypatch):
    write([0], out)
    begin = OutputJob.begin

    def overtaken(job):
        monkeypatch.setattr(OutputJob, "begin", begin)
        assert killed_at(("swap", INDEX_NAME), lambda: write([1], out, mode="append"), LocalStore)
        begin(job)

    monkeypatch.setattr(OutputJob, "begin", overtaken)
    write([2], out, mode="append")
    assert (read_all(out), strays(out)) == ([0, 1, 2], [])


def test_racing_appends_each_land_whole_or_not_at_all(out, notes):
    def append(writer):
        wait_until(lambda: "go" in notes.read())
        for attempt in range(8):
            try:
                write([(writer, attempt, n) for n in range(5)], out, tuple, mode="append", chunk_size=2)
            except HeadraceError:
                continue
            notes.add([writer, attempt])

    write([(9, 9, n) for n in range(5)], out, tuple)
    writers = [FORK.Process(target=append, args=[number]) for number in range(3)]
    for each in writers:
        each.start()
    notes.add("go")
    for each in writers:
        each.join()
    landed = [[9, 9], *notes.read()[1:]]
    assert [each.exitcode for each in writers] == [0, 0, 0]
    assert len(landed) > 1
    assert sorted(read_all(out)) == sorted((*each, n) for each in landed for n in range(5))


def test_merging_copies_chunks_and_equals_appending(tmp_path, out):
    parts = [write(range(10), tmp_path / "a", chunk_size=3), write(range(10, 15), tmp_path / "b", compression="zstd")]
    before = contents(tmp_path)
    assert killed_at(("write", ".task"), lambda: merge_datasets(parts, out), LocalStore)
    merge_datasets(parts, out)
    assert (read_all(out), strays(out)) == (list(range(15)), [])
    assert sorted(map(bytes, map(type(out).read_bytes, out.glob("*.chunk")))) == sorted(
        content for name, content in before.items() if name.endswith(".chunk")
    )
    assert before.items() <= contents(tmp_path).items()
    assert reader_of(out).segments == reader_of(write(range(10, 15), parts[0], mode="append")).segments


def test_bad_merges(tmp_path, out):
    source = write(range(10), tmp_path / "a")
    for inputs, output, message in [
        ([], out, "is empty"),
        (source, out, "must be a list"),
        ([source, tmp_path / "nothing"], out, "nothing has no index.*headrace convert"),
        ([source], source, r"already holds a dataset. Choose another folder\.$"),
    ]:
        with pytest.raises(HeadraceError, match=message):
            merge_datasets(inputs, output)
    os.truncate(chunk := next(source.glob("*.chunk")), chunk.stat().st_size - 1)
    with pytest.raises(HeadraceError, match=f"{chunk.name} is damaged"):
        merge_datasets([source], out)
    assert contents(out) == {}
