import os
import signal
import time
from pathlib import Path

import pytest

import headrace
from headrace import HeadraceError, TokensLoader, optimize
from headrace.prepare.running import launcher
from tests.prepare.support import FORK, contents, read_all, reader_of, start_script, strays


def launch(job, notes, ranks=(0, 1), world_size=2, late=None):
    """Run `job(rank)` on each rank. Returns each one's error, or None."""

    def run(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        time.sleep(0.5 * (rank == late))
        try:
            job(rank)
        except HeadraceError as error:
            notes.add({"rank": rank, "error": str(error)})

    processes = [FORK.Process(target=run, args=[rank]) for rank in ranks]
    for each in processes:
        each.start()
    for each in processes:
        each.join()
    errors = {each["rank"]: each["error"] for each in notes.take()}
    return [errors.get(rank, each.exitcode or None) for rank, each in zip(ranks, processes, strict=True)]


def test_two_scripts_share_the_work_and_append_once(tmp_path):
    source = """
        import os, time
        import headrace

        RANK = int(os.environ["RANK"])

        def fn(number):
            time.sleep(0.005)
            yield number, RANK, int(os.environ["DATA_OPTIMIZER_GLOBAL_RANK"])

        for start in (0, 200):
            inputs = iter(range(start, start + 200))
            headrace.optimize(fn, inputs, "out", executor="launcher", num_workers=2, mode="append")
            assert os.path.exists("out/index.headrace")
        headrace.map(lambda n, folder: (folder / str(n)).touch(), range(100), "files", executor="launcher")
    """
    variables = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    processes = [start_script(tmp_path, source, RANK=rank, **variables) for rank in "01"]
    errors = [each.communicate()[1] for each in processes]
    assert [each.returncode for each in processes] == [0, 0], errors
    samples = read_all(tmp_path / "out")
    assert [sample[0] for sample in samples] == list(range(400))
    assert {sample[1:] for sample in samples} == {(0, 0), (0, 1), (1, 2), (1, 3)}
    assert strays(tmp_path / "out") == []
    assert sorted(os.listdir(tmp_path / "files")) == sorted(map(str, range(100)))


def test_a_job_begins_while_another_rank_tidies_up_the_last(out, notes, monkeypatch):
    def mkdir_and_lose_it(folder, *arguments, mkdir=Path.mkdir, **options):
        mkdir(folder, *arguments, **options)
        if folder.name == ".headrace-journal" and notes.first_time("removal"):
            folder.rmdir()

    def job(rank):
        if rank == 0:
            monkeypatch.setattr(Path, "mkdir", mkdir_and_lose_it)
        optimize(int, range(20), out, executor="launcher", num_workers=0)

    monkeypatch.setattr(launcher, "ARRIVAL_SECONDS", 20)
    assert launch(job, notes, late=1) == [None, None]
    assert read_all(out) == list(range(20))
    assert not notes.first_time("removal")


@pytest.mark.parametrize("late", [0, 2])
def test_a_late_rank_and_packing_change_nothing(tmp_path, out, notes, late):
    def job(_, folder=out, executor="launcher"):
        loader = TokensLoader(4, packing="best_fit")
        optimize(lambda n: [n] * (n % 11), range(7000), folder, item_loader=loader, executor=executor, num_workers=0)

    assert launch(job, notes, (0, 1, 2), 3, late) == [None] * 3
    job(0, tmp_path / "alone", None)
    assert (reader_of(out).segments, strays(out)) == (reader_of(tmp_path / "alone").segments, [])


@pytest.mark.parametrize("where", ["folder", pytest.param("s3", marks=pytest.mark.s3)])
def test_after_a_rank_is_killed_another_launch_goes_on(request, out, notes, monkeypatch, where):
    folder = request.getfixturevalue("s3_folder") if where == "s3" else None
    url, options = (folder.url, folder.storage_options) if folder else (out, None)

    def fn(number):
        if number == 12 and notes.first_time("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    def job(_):
        optimize(fn, range(20), url, executor="launcher", num_workers=0, storage_options=options)

    with monkeypatch.context() as patch:
        patch.setattr(launcher, "SILENCE_SECONDS", 3)
        patch.setattr(launcher, "_BEAT_SECONDS", 0.3)
        results = launch(job, notes)
    assert -signal.SIGKILL in results
    assert f"Rank {results.index(-signal.SIGKILL)} has given no sign of life" in str(results)
    assert launch(job, notes, (0, 1, 2), 3, late=0) == [None] * 3
    assert (read_all(url, options), strays(url, options)) == (list(range(20)), [])


def test_an_error_on_one_rank_or_a_changed_function_stops_all(out, notes):
    results = launch(lambda _: optimize(lambda n: 1 / (n - 19), range(20), out, executor="launcher"), notes)
    assert all("ZeroDivisionError" in each for each in results)
    results = launch(lambda _: optimize(lambda n: n, range(20), out, executor="launcher"), notes)
    assert all("function changed" in each for each in results)


def test_ranks_with_different_inputs_are_refused(out, notes):
    results = launch(lambda rank: optimize(int, range(rank, 20, 2), out, executor="launcher"), notes)
    assert all("different inputs" in each for each in results)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_arrives_is_named(out, notes, monkeypatch, rank):
    monkeypatch.setattr(launcher, "ARRIVAL_SECONDS", 0.2)
    results = launch(
        lambda _: headrace.map(lambda n, to: Path(to, "x").touch(), [1], out, executor="launcher"), notes, [rank]
    )
    assert f"for rank {1 - rank} to arrive" in results[0]
    assert "x" not in contents(out)
