"""The cache uses its space again. Whatever happens meanwhile, no reader gets another frame's bytes.

The blobs have no checksums and equal sizes, so nothing but the cache's own rules tells them apart.
"""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from headrace.errors import HeadraceWarning
from headrace.storage import ranges as ranges_module
from headrace.storage.blobs import Blob
from headrace.storage.cache import space
from headrace.storage.cache.cache import open_cache
from headrace.storage.cache.frames import CachedFrames
from headrace.storage.ranges import RangeReader
from headrace.system.threads import has_working_threads
from tests.storage.waiting import cache_bytes, data_file, wait_until
from tests.topology.ranks import in_process

FRAME, FRAMES, BLOBS = 8000, 50, 20
PLACE = 8192
FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
both_ways = pytest.mark.parametrize("each", [False, True], ids=["gathered", "each"])


def content(number, start, size):
    """Every four bytes say where they belong."""
    words = np.arange(start // 4, (start + size) // 4 + 1, dtype="<u4") + (number << 20)
    return words.tobytes()[start % 4 :][:size]


class Numbered(Blob):
    size, frame_bytes = FRAME * FRAMES, FRAME

    def __init__(self, loaded, number):
        self.url = self.key = f"blob {number}"
        self._number, self._loaded = number, loaded

    def load(self, first, stop):
        self._loaded((self._number, first))
        return content(self._number, first * FRAME, (stop - first) * FRAME)


def reader_of(folder, places=None, loaded=lambda _: None):
    return RangeReader(BLOBS, partial(Numbered, loaded), open_cache(folder, places and places * PLACE))


def check(reader, *ranges, each=False):
    columns = np.array(ranges).T
    got = b"".join(reader.read_each(*columns)) if each else reader.read(*columns).tobytes()
    assert got == b"".join(content(*one) for one in ranges)


def read_frames(reader, number, count=FRAMES, each=False):
    for frame in range(count):
        check(reader, (number, frame * FRAME, FRAME), each=each)


def loads_of(folder, places, number, count):
    loads = []
    read_frames(reader_of(folder, places, loads.append), number, count)
    return len(loads)


@contextmanager
def running(work, *arguments):
    process = FORK.Process(target=work, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@both_ways
def test_a_place_that_is_written_over_during_a_read_is_not_used(tmp_path, monkeypatch, each):
    reader = reader_of(tmp_path, 2)
    check(reader, (0, 0, FRAME), each=each)
    owner, name = (RangeReader, "_copy") if each else (ranges_module, "gather")

    def overtaken(*arguments):
        monkeypatch.undo()
        in_process(lambda: read_frames(reader_of(tmp_path, 2), 1, 4))
        assert content(0, 0, FRAME) not in data_file(tmp_path).read_bytes()
        return getattr(owner, name)(*arguments)

    monkeypatch.setattr(owner, name, overtaken)
    check(reader, (0, 0, FRAME), each=each)


@both_ways
def test_a_read_gets_through_though_all_that_it_fetches_is_evicted(tmp_path, monkeypatch, each):
    reader, bring = reader_of(tmp_path, 4), CachedFrames.bring

    def overtaken(*arguments, **named):
        bring(*arguments, **named)
        in_process(lambda: monkeypatch.undo() or read_frames(reader_of(tmp_path, 4), 1, 12))

    monkeypatch.setattr(CachedFrames, "bring", overtaken)
    check(reader, (0, 100, FRAME), (2, 0, 0), each=each)


def halt_in_a_write(folder, places, how):
    write = os.writev

    def halting(descriptor, parts):
        if len(parts[0]) != FRAME:
            return write(descriptor, parts)
        written = os.write(descriptor, parts[0][: FRAME // 2])
        os.kill(os.getpid(), how)
        return written

    os.writev = halting
    read_frames(reader_of(folder, places), 0, 1)


def test_a_kill_during_a_write_loses_only_that_write_and_no_room(tmp_path):
    read_frames(reader_of(tmp_path, 3), 1, 3)
    with running(halt_in_a_write, tmp_path, 3, signal.SIGKILL) as writer:
        writer.join(60)
        assert writer.exitcode == -signal.SIGKILL
    assert [each.ready for each in open_cache(tmp_path).contents()].count(True) == 2
    assert [loads_of(tmp_path, 3, 0, 1) for _ in range(2)] == [1, 0]
    assert [loads_of(tmp_path, 3, 2, 3) for _ in range(2)] == [3, 0]


@pytest.mark.parametrize("meanwhile", ["evicted", "cleared", "deleted", "cut"])
def test_a_writer_that_stalls_and_goes_on_spoils_nothing(tmp_path, meanwhile):
    read_frames(reader_of(tmp_path, 3), 1, 2)
    with running(halt_in_a_write, tmp_path, 3, signal.SIGSTOP) as writer:
        os.waitpid(writer.pid, os.WUNTRACED)
        if meanwhile == "cleared":
            cache = open_cache(tmp_path)
            with cache.space.exclusive():
                cache.space.clear()
        elif meanwhile == "deleted":
            shutil.rmtree(data_file(tmp_path).parent)
        elif meanwhile == "cut":
            read_frames(reader_of(tmp_path, 1), 3, 2)
        reader = reader_of(tmp_path, 3)
        for number in range(2, 6):
            check(reader, (number, 0, 3 * FRAME))
        os.kill(writer.pid, signal.SIGCONT)
        writer.join(60)
        assert writer.exitcode == 0
    check(reader, (5, 0, 3 * FRAME))


def read_at_random(folder, places, seed, reads):
    dice, reader = random.Random(seed), reader_of(folder, places)
    while True:
        # Few frames, so that most reads are of places that were verified before.
        ranges = [(dice.randrange(3), dice.randrange(8 * FRAME), dice.randrange(2 * FRAME)) for _ in range(2)]
        if dice.random() < 0.1:
            reader.expect(*np.array(ranges).T)
        else:
            check(reader, *ranges, each=dice.random() < 0.5)
            reads[0] += 1


def test_jobs_share_a_small_cache_while_some_are_killed_or_paused(tmp_path):
    dice, reads = random.Random(0), FORK.RawArray("q", 1)

    def start():
        process = FORK.Process(target=read_at_random, args=[tmp_path, dice.choice([12, 20]), dice.random(), reads])
        process.start()
        return process

    def read_more():
        wanted = reads[0] + dice.randrange(20, 100)
        wait_until(lambda: reads[0] > wanted or not all(each.is_alive() for each in readers))

    readers = [start() for _ in range(4)]
    try:
        for _ in range(40):
            read_more()
            assert all(each.is_alive() for each in readers)
            os.kill(dice.choice(readers).pid, signal.SIGSTOP)
            time.sleep(0.02)
            for each in readers:
                os.kill(each.pid, signal.SIGCONT)
            read_more()
            victim = readers.pop(dice.randrange(4))
            victim.kill()
            victim.join()
            assert victim.exitcode == -signal.SIGKILL
            readers.append(start())
            assert cache_bytes(tmp_path) <= 20 * PLACE
    finally:
        for each in readers:
            each.kill()
            each.join()
    assert [loads_of(tmp_path, 12, 5, 10) for _ in range(2)] == [10, 0]


@pytest.mark.parametrize("name", ["data", "ledger", "stamps", "index/*"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_damage_to_any_of_its_files_costs_only_downloads(tmp_path, name, harm):
    dice = random.Random(0)
    for trial in range(12):
        folder = tmp_path / str(trial)
        old = reader_of(folder, 4)
        read_frames(old, 0, 6)
        (path,) = data_file(folder).parent.glob(name)
        size = path.stat().st_size
        at = dice.randrange(size) if trial else size - 1
        if harm == "flip":
            with open(path, "r+b") as file:
                os.pwrite(file.fileno(), bytes([path.read_bytes()[at] ^ 1 << trial % 8]), at)
        else:
            os.truncate(path, at) if harm == "cut" else path.unlink()
        # A process verifies a frame once, so only the others notice a later flip in it.
        for reader in [reader_of(folder, 4)] if (name, harm) == ("data", "flip") else [old, reader_of(folder, 4)]:
            for frame in reversed(range(6)):
                check(reader, (0, frame * FRAME, FRAME), each=trial % 2)
        assert [loads_of(folder, 4, 1, 3) for _ in range(2)] == [3, 0]


@pytest.mark.parametrize("lost", ["ledger", "data", "index"])
def test_after_a_power_cut_one_of_the_files_may_be_older_than_the_others(tmp_path, monkeypatch, lost):
    root = data_file(tmp_path).parent
    read_frames(reader_of(tmp_path, 4), 0, 4)
    earlier = {path: path.read_bytes() for path in [root / lost, *root.glob(f"{lost}/*")] if path.is_file()}
    read_frames(reader_of(tmp_path, 4), 1, 2)
    for path, stored in earlier.items():
        path.write_bytes(stored)
    monkeypatch.setattr(space, "_boot", lambda: 1)
    reader = reader_of(tmp_path, 4)
    for number in (0, 1, 0, 2, 1):
        read_frames(reader, number, 4)
    assert [loads_of(tmp_path, 4, 3, 4) for _ in range(2)] == [4, 0]


def test_what_is_cached_outlasts_a_restart_of_the_machine(tmp_path, monkeypatch):
    read_frames(reader_of(tmp_path, 4), 0, 4)
    monkeypatch.setattr(space, "_boot", lambda: 1)
    assert loads_of(tmp_path, 4, 0, 4) == 0


def outgrow_the_disk(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reader = reader_of(folder, 10_000)
        for number in range(10):
            read_frames(reader, number)
    assert [each.category for each in caught] == [HeadraceWarning]
    loads = []
    check(reader_of(folder, 10_000, loads.append), (9, (FRAMES - 1) * FRAME, FRAME))
    assert loads == []
    return str(caught[0].message)


def test_at_the_largest_size_of_a_file_it_goes_on_in_less_room(tmp_path):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))
        return outgrow_the_disk(tmp_path)

    assert "can't be written (File too large)" in in_process(limited)


def test_on_a_full_disk_it_goes_on_in_less_room(tmp_path):
    # The small disk is mounted only for this command.
    script = 'mount -t tmpfs -o size=1m small "$0" && exec "$@"'
    on_a_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    program = f"from tests.storage.test_cache_reuse import *; print(outgrow_the_disk({str(tmp_path)!r}))"
    command = [*on_a_small_disk, sys.executable, "-c", program]
    said = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=120)
    assert "can't be written (No space left on device)" in said


@pytest.mark.parametrize("days", [1, -1])
def test_eviction_goes_on_after_the_clock_is_changed(tmp_path, monkeypatch, days):
    clock = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: clock() + days * 86_400 * 10**9)
    read_frames(reader_of(tmp_path, 8), 0, 8)
    monkeypatch.undo()
    assert [loads_of(tmp_path, 8, 1, 8) for _ in range(2)] == [8, 0]


def test_the_files_stop_growing_and_eviction_lists_no_entries(tmp_path, monkeypatch):
    reader, sizes, listed, listdir = reader_of(tmp_path, 10), [], [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(listdir(path)) or listdir(path))
    for _ in range(10):
        read_frames(reader, 0)
        sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()))
    assert sizes[1] == sizes[-1] < 11 * PLACE
    assert not [name for name in listed if "headrace" not in name and "-" in name]


def test_a_job_with_a_lower_limit_gives_the_space_back(tmp_path):
    large = reader_of(tmp_path, 40)
    read_frames(large, 0, 40)
    read_frames(reader_of(tmp_path, 5), 1, 1)
    assert cache_bytes(tmp_path) == 5 * PLACE
    read_frames(large, 0, 40)


def test_the_last_releases_cache_is_left_alone(tmp_path):
    (entry := tmp_path / f"headrace-cache-v1-{os.getuid()}" / ("0" * 32) / "0-1").parent.mkdir(parents=True)
    entry.write_bytes(bytes(10 * PLACE))
    assert loads_of(tmp_path, 2, 0, 4) == 4
    assert entry.stat().st_size == 10 * PLACE


def test_a_thousand_sources_share_a_few_threads(tmp_path):
    counts, before = [], threading.active_count()

    def open_slowly(source, number):
        time.sleep(0.02)
        counts.append(threading.active_count() - before)
        return Numbered(lambda _: None, source * 4 + number)

    cache = open_cache(tmp_path)
    readers = [RangeReader(4, partial(open_slowly, source), cache) for source in range(1000)]
    for reader in readers:
        reader.expect(np.arange(4), np.zeros(4, int), np.ones(4, int))
    wait_until(lambda: not has_working_threads(), 200)
    assert sum(each.ready for each in cache.contents()) == 4000
    assert max(counts) < 150
