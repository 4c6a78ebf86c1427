import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import CombinedStreamingDataset, HeadraceError, StreamingDataset, TokensLoader, get_sample_info, optimize
from headrace.errors import HeadraceWarning
from headrace.prepare.running import scheduler
from tests.prepare.support import (
    contents,
    is_running,
    read_all,
    reader_of,
    skipped_in,
    start_script,
    strays,
)
from tests.samples import assert_same
from tests.storage.waiting import wait_until


def varied(number):
    for copy in range(number % 4):
        yield {"id": (number, copy), "items": list(range(number % 7)), f"key{number % 3}": np.arange(copy)}


@settings(max_examples=15)
@given(
    count=st.integers(2, 300),
    workers=st.sampled_from([0, 1, 4]),
    chunk_bytes=st.sampled_from([1, 700, "1MB"]),
    compression=st.sampled_from([None, "zstd:9", "gzip:1"]),
    lazily=st.booleans(),
)
def test_samples_and_fingerprint_depend_on_the_inputs_alone(
    tmp_path_factory, count, workers, chunk_bytes, compression, lazily
):
    plain, other = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("other")
    optimize(varied, list(range(count)), plain, num_workers=0)
    inputs = iter(range(count)) if lazily else range(count)
    optimize(varied, inputs, other, num_workers=workers, chunk_bytes=chunk_bytes, compression=compression)
    assert_same(read_all(other), [sample for number in range(count) for sample in varied(number)])
    assert reader_of(other).segments == reader_of(plain).segments
    assert strays(other) == []


def test_returning_and_yielding_tokens_give_one_dataset(tmp_path):
    def yields(number):
        yield torch.arange(number)

    for name, fn in (("returned", torch.arange), ("yielded", yields)):
        optimize(fn, range(1, 9), tmp_path / name, num_workers=1, chunk_size=2049 * 1024, item_loader=TokensLoader())
    assert reader_of(tmp_path / "returned").segments == reader_of(tmp_path / "yielded").segments
    assert_same(read_all(tmp_path / "yielded"), [torch.arange(number) for number in range(1, 9)])


def test_a_script_needs_no_main_guard_and_no_torch_and_prints_only_one_bar(tmp_path):
    source = """
        import sys, threading
        from dataclasses import dataclass
        import headrace

        @dataclass
        class Item:
            number: int

        print("started")
        lock = threading.Lock()
        items = (Item(number) for number in range(50))
        fn = lambda item: (lock.locked(), isinstance(item, Item), item.number)
        headrace.optimize(fn, items, "~/a b", num_workers=2)
        assert "torch" not in sys.modules
    """
    stdout, stderr = start_script(tmp_path, source, HOME=str(tmp_path)).communicate()
    assert stdout == "started\n"
    assert all(line.startswith("optimize: ") for line in stderr.splitlines() if line), stderr
    assert read_all(tmp_path / "a b") == [(False, True, number) for number in range(50)]


def test_workers_that_are_not_forked_get_a_scripts_functions(tmp_path):
    source = """
        import os, sys
        import headrace.prepare.running.processes
        from types import SimpleNamespace

        headrace.prepare.running.processes.sys = SimpleNamespace(**vars(sys) | {"platform": "darwin"})
        print("started")
        del os.fork
        offset = 100
        headrace.optimize(lambda number: number + offset, range(50), "out", num_workers=2)
    """
    stdout, stderr = start_script(tmp_path, source).communicate()
    assert stdout == "started\n", stderr
    assert read_all(tmp_path / "out") == list(range(100, 150))


def test_on_a_machine_with_gpus_workers_are_forked_only_if_fn_cant_be_pickled(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    lock = threading.Lock()
    optimize(lambda _: "pytest" in sys.modules, [0], tmp_path / "fresh", num_workers=1)
    optimize(lambda _: lock and "pytest" in sys.modules, [0], tmp_path / "forked", num_workers=1)
    assert read_all(tmp_path / "fresh") + read_all(tmp_path / "forked") == [False, True]


@pytest.mark.parametrize("workers", [0, 3])
def test_workers_know_their_rank(out, workers):
    def ranks(_):
        return os.environ["DATA_OPTIMIZER_GLOBAL_RANK"], os.environ["DATA_OPTIMIZER_NUM_WORKERS"]

    optimize(ranks, range(9), out, num_workers=workers)
    assert set(read_all(out)) == ({("0", "3"), ("1", "3"), ("2", "3")} if workers else {("0", "1")})
    assert "DATA_OPTIMIZER_GLOBAL_RANK" not in os.environ


def test_workers_draw_different_random_numbers(out):
    optimize(lambda _: [np.random.rand(), torch.rand(1, dtype=torch.float64).item()], range(4), out, num_workers=4)
    assert len({value for pair in read_all(out) for value in pair}) == 8


def test_one_sample_inputs_give_full_chunks(out):
    optimize(lambda number: number, range(1_000_000), out, chunk_bytes="2MB", num_workers=2)
    sizes = reader_of(out).index.chunks.rows["body_bytes"]
    assert sizes.max() <= 2_000_000
    assert sizes.mean() >= 1_000_000
    assert (reader_of(out).read_stacked(np.arange(1_000_000)) == np.arange(1_000_000)).all()


def test_chunks_that_are_full_enough_are_not_written_again(out):
    def slow(number):
        time.sleep(0.8)  # So that each input is a task.
        return bytes([number]) * [400_000, 400_000, 900_000, 900_000][number]

    optimize(slow, range(4), out, chunk_bytes="1MB", num_workers=2)
    assert reader_of(out).index.chunks.rows["samples"].tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("chunk_bytes", [None, "64MB"])
def test_chunk_size_counts_samples_or_tokens(tmp_path, chunk_bytes):
    options = {"chunk_bytes": chunk_bytes, "chunk_size": 100, "num_workers": 2}
    optimize(str, range(1000), tmp_path / "samples", **options)
    optimize(lambda _: [1] * 10, range(100), tmp_path / "tokens", item_loader=TokensLoader(), **options)
    for column in ("samples", "tokens"):
        counts = reader_of(tmp_path / column).index.chunks.rows[column]
        assert (counts.sum(), counts.max() <= 100, counts.mean() >= 50) == (1000, True, True)


def test_slow_inputs_after_many_quick_ones_are_shared_and_no_process_remains(out):
    def uneven(number):
        time.sleep(0.4 * (number >= 3000))
        return number, os.getpid()

    optimize(uneven, range(3012), out, num_workers=4)
    numbers, pids = zip(*read_all(out), strict=True)
    assert numbers == tuple(range(3012))
    assert len(set(pids[3000:])) == 4
    assert not any(psutil.pid_exists(pid) for pid in set(pids))


def test_a_long_wait_names_its_input(out, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "_QUIET_SECONDS", 0.1)
    optimize(lambda name: time.sleep(0.7) or name, ["sluggish"], out, num_workers=1)
    assert "Waiting for input 0, 'sluggish'" in caplog.text


def test_input_files_are_untouched_and_other_inputs_arrive_unchanged(tmp_path, out):
    paths = [tmp_path / "in" / name / "tensor.pt" for name in ("a", "b/c", "d/e/f", "g")]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        torch.save(torch.full((4, 4), number), path)
    before = contents(tmp_path / "in")
    inputs = [(path.name, path, str(path)) for path in paths]
    optimize(lambda item: (torch.load(item[1]), item in inputs), inputs, out, num_workers=1)
    assert_same(read_all(out), [(torch.full((4, 4), number), True) for number in range(4)])
    assert contents(tmp_path / "in") == before


def test_datasets_are_inputs(tmp_path):
    class Squares(torch.utils.data.IterableDataset):
        def __len__(self):
            return 600

        def __iter__(self):
            return (number**2 for number in range(600))

    class Negated(StreamingDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    optimize(int, Squares(), tmp_path / "a", num_workers=2)
    optimize(int, Negated(tmp_path / "a", transform=lambda each: each + 1, shuffle=True), tmp_path / "b", num_workers=2)
    assert read_all(tmp_path / "b") == [-(number**2) - 1 for number in range(600)]
    both = CombinedStreamingDataset([StreamingDataset(tmp_path / name).select(range(9)) for name in "ab"])
    optimize(int, both, tmp_path / "c", num_workers=2)
    assert read_all(tmp_path / "c") == read_all(tmp_path / "a")[:9] + read_all(tmp_path / "b")[:9]


@pytest.mark.parametrize("codec", ["zstd", "gzip", "zstd:19", "gzip:9"])
def test_compression_makes_smaller_output(tmp_path, codec):
    for name, compression in (("plain", None), ("small", codec)):
        optimize(lambda n: f"row {n} " * 50, range(200), tmp_path / name, compression=compression, num_workers=0)
    assert read_all(tmp_path / "small") == read_all(tmp_path / "plain")
    assert sum(map(len, contents(tmp_path / "small").values())) * 5 < sum(
        map(len, contents(tmp_path / "plain").values())
    )


def test_a_str_that_names_a_file_draws_one_warning(tmp_path, out):
    (file := tmp_path / "photo.jpg").write_bytes(b"content")
    with pytest.warns(HeadraceWarning, match="give a pathlib.Path") as caught:
        optimize(lambda _: {"image": str(file)}, range(100), out, num_workers=2)
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimize(lambda _: {"image": file, "name": str(file)}, [0], tmp_path / "beside", num_workers=0)
        optimize(lambda _: {"image": file}, range(2), out, mode="overwrite", num_workers=2)
    assert read_all(out) == [{"image": b"content"}] * 2


def test_fast_dev_run_reports_and_touches_nothing(out, scratch, notes, caplog):
    optimize(lambda number: notes.add(number) or {"x": number}, range(1000), out, fast_dev_run=True, num_workers=2)
    assert sorted(notes.read()) == list(range(10))
    assert "10 inputs gave 10 samples" in caplog.text
    assert "'x' (int)" in caplog.text
    assert not out.exists()
    optimize(str, range(5), out, num_workers=0)
    before = contents(out)
    optimize(str, iter(range(1000)), out, fast_dev_run=3, mode="overwrite", executor="ray")
    assert "3 inputs gave 3 samples" in caplog.text
    assert contents(out) == before
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fn": "text"}, "fn must be a function"),
        ({"inputs": []}, "inputs are empty"),
        ({"inputs": iter(())}, "inputs are empty"),
        ({"inputs": "some/folder"}, "list_files"),
        ({"inputs": {1, 2}}, "can't be a set"),
        ({"inputs": 5}, "must be a list"),
        ({"inputs": iter([threading.Lock()])}, "can't be sent to the workers"),
        ({"fn": lambda _: iter(())}, "No input gave a sample"),
        ({"chunk_bytes": 0}, "chunk_bytes must be"),
        ({"chunk_bytes": "lots"}, "chunk_bytes must be"),
        ({"chunk_size": 0}, "chunk_size must be"),
        ({"num_workers": -1}, "num_workers must be"),
        ({"compression": "lz4"}, "compression must be"),
        ({"mode": "a"}, "mode must be"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"executor": "spark"}, "executor must be"),
        ({"executor": "ray", "num_workers": 0}, "can't go with"),
        ({"item_loader": TokensLoader}, "item_loader must be"),
        ({"fast_dev_run": -1}, "fast_dev_run must be"),
        ({"output_dir": None}, "Expected a path"),
        ({"output_dir": f"{__file__}/out"}, "Can't write"),
    ],
)
def test_bad_arguments(out, change, message):
    with pytest.raises(HeadraceError, match=message):
        optimize(**{"fn": str, "inputs": range(3), "output_dir": out, "num_workers": 1} | change)
    assert contents(out) == {}
    optimize(str, range(3), out, num_workers=0)
    assert strays(out) == []


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unstorable_sample_names_its_input_and_field(out, workers):
    with pytest.raises(HeadraceError, match=r"Input 7, 'h', failed: sample\['tags'\] can't be stored.* list\("):
        optimize(lambda name: {"tags": {1} if name == "h" else [1]}, list("abcdefghij"), out, num_workers=workers)


def test_tokens_of_two_dtypes_are_refused_across_tasks_and_can_be_mended(out):
    with pytest.raises(HeadraceError, match=r"int32.*int64|int64.*int32"):
        optimize(lambda dtype: np.ones(3, dtype), ["i4", "i8"], out, num_workers=0, item_loader=TokensLoader())
    optimize(lambda _: np.zeros(3, "i4"), ["i4", "i8"], out, num_workers=0, item_loader=TokensLoader(), mode="resume")
    assert_same(read_all(out), [np.ones(3, "i4"), np.zeros(3, "i4")])


def test_an_exception_ends_the_call_while_other_workers_are_busy(out, notes):
    def fails(number):
        notes.add(os.getpid())
        if number == 0:
            time.sleep(3600)
        wait_until(lambda: len(notes.read()) == 2)
        raise KeyError("no \x1b[31m such key")

    with pytest.raises(HeadraceError, match=r"(?s)Input 1, 1, failed:.*test_optimize.py.*in fails.*KeyError") as caught:
        optimize(fails, range(2), out, num_workers=2)
    assert "\x1b" not in str(caught.value)
    assert not any(map(psutil.pid_exists, notes.read()))


def die(how):
    if how == "segfault":
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGSEGV)
    elif how == "memory":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "exit":
        os._exit(3)
    elif how == "sys.exit":
        sys.exit(4)
    return how


@pytest.mark.parametrize(
    ("how", "said"),
    [("segfault", "SIGSEGV"), ("memory", "memory ran out"), ("exit", "status 3"), ("sys.exit", "Exit: 4")],
)
def test_a_dead_worker_is_reported_with_its_input(out, how, said, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # In case of a core file.
    inputs = ["fine"] * 150 + [how] + ["fine"] * 50
    with pytest.raises(HeadraceError, match=f"(?s)nput 150, '{how}'.*{said}"):
        optimize(die, inputs, out, num_workers=2)
    with pytest.warns(HeadraceWarning, match="1 failed"):
        optimize(die, inputs, out, num_workers=2, on_error="skip")
    assert read_all(out) == ["fine"] * 200
    assert [(each["number"], said in each["error"]) for each in skipped_in(out)] == [(150, True)]


def test_an_input_is_not_skipped_for_one_chance_death(out, notes):
    optimize(lambda n: die("memory") if n == 20 and notes.first_time("x") else n, range(50), out, on_error="skip")
    assert read_all(out) == list(range(50))


@pytest.mark.parametrize(("workers", "chunk_bytes"), [(0, "1MB"), (2, 100)])
def test_skipping_leaves_out_all_of_a_failed_input(tmp_path, out, workers, chunk_bytes):
    def half_way(number):
        yield from [number] * 9
        if number % 5 == 2:
            yield {"only_here": b""}
            raise ValueError(f"bad {number}")

    with pytest.warns(HeadraceWarning, match="6 failed and were skipped"):
        optimize(half_way, range(30), out, on_error="skip", num_workers=workers, chunk_bytes=chunk_bytes)
    optimize(half_way, [number for number in range(30) if number % 5 != 2], tmp_path / "clean", num_workers=0)
    assert read_all(out) == read_all(tmp_path / "clean")
    assert (reader_of(out).segments, reader_of(out).fields) == (reader_of(tmp_path / "clean").segments, {})
    assert skipped_in(out) == [{"number": n, "input": str(n), "error": f"ValueError: bad {n}"} for n in range(2, 30, 5)]
    assert len(strays(out)) == 1


def test_signed_urls_reach_no_message_or_file(out):
    def fetch(url):
        if url != "fine":
            raise OSError(f"can't get {url}")
        return url

    inputs = ["fine", "https://me:hunter2@127.0.0.1/" + "x" * 300 + "?Expires=1&Signature=hunter2"]
    with pytest.raises(HeadraceError) as error:
        optimize(fetch, inputs, out, num_workers=0)
    with pytest.warns(HeadraceWarning) as caught:
        optimize(fetch, inputs, out, num_workers=0, on_error="skip")
    assert "hunter2" not in f"{error.value} {caught[0].message} {contents(out)}"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_kill_leaves_no_process(tmp_path, notes, how):
    source = """
        import os, subprocess, sys, time
        import headrace

        def stuck(number):
            pids = [os.getpid()] + [subprocess.Popen(["sleep", "3600"]).pid for _ in range(sys.argv[2] == "children")]
            with open(sys.argv[1] + "/notes", "a") as file:
                file.write(f"{pids}\\n")
            time.sleep(3600)

        headrace.optimize(stuck, range(9), "out", num_workers=2)
    """
    process = start_script(tmp_path, source, notes.folder, "children" if how == signal.SIGINT else "alone")
    wait_until(lambda: len(notes.read()) == 2)
    os.killpg(process.pid, how)  # As a terminal does.
    try:
        stderr = process.communicate(timeout=30)[1]
    except subprocess.TimeoutExpired:
        process.kill()
        raise
    assert stderr.count("KeyboardInterrupt") == (how == signal.SIGINT)
    wait_until(lambda: not any(is_running(pid) for pids in notes.read() for pid in pids), 10)


def test_a_view_as_inputs_gives_its_transformed_samples(tmp_path):
    optimize(int, range(100, 110), tmp_path / "a", num_workers=0)
    view = StreamingDataset(tmp_path / "a", transform=lambda each: [each, get_sample_info().index]).select([2, 7])
    optimize(tuple, view, tmp_path / "b", num_workers=2)
    assert list(StreamingDataset(tmp_path / "b")) == [(102, 2), (107, 7)]
