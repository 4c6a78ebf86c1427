"""The cache and prefetching, under a blob that counts its loads."""

import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import HeadraceError, HeadraceWarning
from headrace.storage.blobs import Blob
from headrace.storage.cache import cache as cache_module
from headrace.storage.cache import frames, space
from headrace.storage.cache.cache import frame_hash, open_cache
from headrace.storage.hints import ReadHints
from headrace.storage.ranges import RangeReader
from tests.storage.waiting import cache_bytes, data_file, wait_until

FRAME = 8000
CONTENT = [random.Random(number).randbytes(40 * FRAME - 123) for number in range(3)]
FORK = multiprocessing.get_context("fork")


class Counted(Blob):
    def __init__(self, loads, frame_bytes, number):
        self.url = self.key = f"blob {number} in frames of {frame_bytes}"
        self.size, self.frame_bytes, self._number, self._loads = len(CONTENT[number]), frame_bytes, number, loads

    def load(self, first, stop):
        self._loads.append((self._number, first, stop))
        return CONTENT[self._number][first * self.frame_bytes : stop * self.frame_bytes]


def reader_of(folder, limit=None, frame_bytes=FRAME, loads=None):
    loads = [] if loads is None else loads
    return RangeReader(len(CONTENT), partial(Counted, loads, frame_bytes), open_cache(folder, limit)), loads


def check_read(reader, *ranges, each=False):
    expected = [CONTENT[number][start : start + size] for number, start, size in ranges]
    if each:
        assert reader.read_each(*np.array(ranges).T) == expected
    else:
        assert reader.read(*np.array(ranges).T).tobytes() == b"".join(expected)


def kept(folder):
    """The first frame of each extent that is whole."""
    return sorted(each.first for each in open_cache(folder).contents() if each.ready)


def frames_at(*numbers):
    return [(0, number * FRAME, FRAME - 200) for number in numbers]


def read_in_turn(reader, numbers):
    for each in frames_at(*numbers):
        check_read(reader, each)


def prefetch(reader, folder, *hints):
    for ranges in hints:
        reader.expect(*np.array(ranges).T)
        wait_until(lambda: not reader._prefetcher._planning and len(kept(folder)) == len(open_cache(folder).contents()))


def room_for(count):
    return count * space.disk_cost(FRAME + 16)


ACTIONS = ("hint", "read", "read each", "hurry")
a_range = st.tuples(st.integers(0, 2), st.integers(0, 30 * FRAME), st.integers(0, 9 * FRAME))


@pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.sampled_from(ACTIONS), st.lists(a_range, min_size=1, max_size=5)), max_size=8
    ),
    st.sampled_from([1, 50_000, 200_000, None]),
    st.sampled_from([FRAME, 1 << 20]),
)
def test_any_reads_and_hints_give_the_right_bytes_within_the_limit(tmp_path_factory, steps, limit, frame_bytes):
    folder = tmp_path_factory.mktemp("cache")
    readers = [reader_of(folder, limit, frame_bytes)[0] for _ in range(2)]
    for who, action, ranges in steps:
        if action == "hint":
            readers[who].expect(*np.array(ranges).T)
        elif action == "hurry":
            readers[who].read(*np.array(ranges).T, ReadHints(urgent=True))
        else:
            check_read(readers[who], *ranges, each=action == "read each")
        with open_cache(folder, limit).space.exclusive():
            assert cache_bytes(folder) <= (limit or 1 << 21)


def test_a_second_reader_loads_only_the_frames_that_the_first_did_not(tmp_path):
    check_read(reader_of(tmp_path)[0], (0, 2 * FRAME, 2 * FRAME))
    second, loads = reader_of(tmp_path)
    check_read(second, (0, FRAME, 5 * FRAME))
    assert sorted(loads) == [(0, 1, 2), (0, 4, 6)]


def test_a_large_blob_is_spread_over_names(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_BYTES_PER_NAME", 16 * FRAME)
    reader, loads = reader_of(tmp_path)
    check_read(reader, (1, 0, len(CONTENT[1])))
    assert sorted(loads) == [(1, 0, 16), (1, 16, 32), (1, 32, 40)]


def test_ranges_that_touch_are_prefetched_in_one_request(tmp_path):
    reader, loads = reader_of(tmp_path)
    prefetch(reader, tmp_path, [(0, start, 100) for start in range(0, 3 * FRAME, 1000)] + [(2, 0, 1)])
    check_read(reader_of(tmp_path, loads=loads)[0], (0, 5, 2 * FRAME), (2, 9, 9))
    assert sorted(loads) == [(0, 0, 3), (2, 0, 1)]


def test_eviction_takes_what_is_done_with_and_then_what_is_needed_last(tmp_path):
    reader, loads = reader_of(tmp_path, room_for(5))
    prefetch(reader, tmp_path, frames_at(8, 6, 4, 2, 0))
    prefetch(reader, tmp_path, frames_at(10, 8, 4, 6))
    assert len(loads) == 6
    check_read(reader, *frames_at(20))
    assert kept(tmp_path) == [4, 6, 8, 10, 20]
    check_read(reader, *frames_at(30))
    assert kept(tmp_path) == [4, 8, 10, 20, 30]


def test_a_hint_that_does_not_fit_keeps_its_start_and_warns_once_with_its_size(tmp_path):
    reader, loads = reader_of(tmp_path, room_for(3))
    ranges = [(number, start, size) for _, start, size in frames_at(*range(38, 0, -2)) for number in (2, 1, 0)]
    with pytest.warns(HeadraceWarning, match=r"limited to 0.0246 MB.*needs about 1 MB.*max_cache_size") as caught:
        prefetch(reader, tmp_path, ranges, ranges)
    assert sorted(loads) == [(0, 38, 39), (1, 38, 39), (2, 38, 39)]
    assert len(caught) == 1


def test_a_slow_reader_gets_what_was_evicted_under_it(tmp_path):
    (slow, loads), (fast, _) = reader_of(tmp_path, room_for(2)), reader_of(tmp_path, room_for(2))
    check_read(slow, *frames_at(0))
    read_in_turn(fast, range(10))
    check_read(slow, *frames_at(0))
    assert loads == [(0, 0, 1)] * 2
    assert cache_bytes(tmp_path) <= room_for(2)


@pytest.mark.parametrize(
    ("spoil", "fetches"),
    [
        (lambda data: bytes(len(data)), 4),
        (lambda data: data[:-1], 4),
        (lambda _: b"", 4),
        (lambda data: b"?" + data[1:], 1),
    ],
)
def test_what_is_spoilt_in_the_cache_is_fetched_again_and_mended(tmp_path, spoil, fetches):
    check_read(reader_of(tmp_path)[0], *frames_at(0, 2, 4))
    open_cache(tmp_path).get("key", lambda: b"value")
    data_file(tmp_path).write_bytes(spoil(data_file(tmp_path).read_bytes()))
    loads = []
    for _ in range(2):
        check_read(reader_of(tmp_path, loads=loads)[0], *frames_at(0, 2, 4))
        assert open_cache(tmp_path).get("key", lambda: loads.append("key") or b"value") == b"value"
    assert len(loads) == fetches


def test_the_cache_can_be_deleted_while_it_is_in_use(tmp_path):
    reader, _ = reader_of(tmp_path / "cache")
    check_read(reader, *frames_at(0))
    shutil.rmtree(tmp_path / "cache")
    check_read(reader, *frames_at(0, 5))
    assert 5 in kept(tmp_path / "cache")


def test_a_cache_that_cannot_be_written_warns_once_and_reading_goes_on(tmp_path):
    (tmp_path / "file").write_text("Not a folder, which stops root too.")
    reader, loads = reader_of(tmp_path / "file")
    with pytest.warns(HeadraceWarning, match=r"can't be written \(Not a directory\).*needs at least") as caught:
        read_in_turn(reader, [0, 1, 0, 1])
    assert (len(caught), len(loads)) == (1, 2)


def test_bytes_that_find_no_room_do_not_pile_up_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "_MAX_HELD_BYTES", 20 * FRAME)
    reader, loads = reader_of(tmp_path, 1)
    with pytest.warns(HeadraceWarning, match="limited to"):
        read_in_turn(reader, [*range(39), 0])
    assert loads.count((0, 0, 1)) == 2


def test_a_blob_that_loads_the_wrong_size_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(Counted, "load", lambda *_: b"short")
    with pytest.raises(HeadraceError, match="should have 8,000 bytes has 5"):
        check_read(reader_of(tmp_path)[0], *frames_at(0))


def produce_slowly(log, seconds):
    with open(log, "a") as file:
        file.write("x")
    time.sleep(seconds)
    return b"made"


def get_slowly(folder, seconds):
    assert open_cache(folder).get("scan", partial(produce_slowly, folder / "log", seconds)) == b"made"


def test_keyed_bytes_are_produced_once_for_all_processes(tmp_path):
    processes = [FORK.Process(target=get_slowly, args=[tmp_path, 0.3]) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert (tmp_path / "log").read_text() == "x"


def test_keyed_bytes_can_be_read_in_part_as_a_blob(tmp_path):
    reader, loads = reader_of(tmp_path, frame_bytes=len(CONTENT[0]))
    open_cache(tmp_path).get(reader.blob(0).key, lambda: CONTENT[0])
    check_read(reader, (0, 77, 99))
    assert loads == []


def test_a_producer_that_is_stuck_or_killed_holds_nobody_up(tmp_path):
    stuck = FORK.Process(target=get_slowly, args=[tmp_path, 100])
    stuck.start()
    try:
        wait_until((tmp_path / "log").exists)
        assert open_cache(tmp_path).get("scan", lambda: b"mine", timeout=0.1) == b"mine"
    finally:
        stuck.kill()
        stuck.join()
    assert open_cache(tmp_path).get("scan", lambda: b"again") == b"mine"


def test_a_child_does_not_keep_the_lock_of_its_killed_parent(tmp_path):
    def parent():
        threading.Thread(target=get_slowly, args=[tmp_path, 100]).start()
        wait_until((tmp_path / "log").exists)
        if (child := os.fork()) == 0:
            time.sleep(100)
        (tmp_path / "child").write_text(str(child))
        os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=parent)
    process.start()
    wait_until(lambda: not process.is_alive())
    try:
        (claim,) = data_file(tmp_path).parent.glob("claims/*")
        with open_cache(tmp_path).space.claim(claim.name, 20) as is_mine:
            assert is_mine
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


def test_the_default_cache_is_under_xdg_cache_home_and_takes_half_the_free_disk():
    cache = open_cache()
    assert cache.space.root.startswith(os.environ["XDG_CACHE_HOME"])
    assert cache.space.limit == pytest.approx(shutil.disk_usage(os.environ["XDG_CACHE_HOME"]).free / 2, rel=0.2)


def test_a_home_on_a_network_mount_is_not_used(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", "/gcs/home")
    monkeypatch.setattr(cache_module.tempfile, "tempdir", str(tmp_path))
    assert open_cache().space.root.startswith(str(tmp_path))


def plant(folder):
    """Fill a cache, then change its entries as another user could: other bytes, under their right hashes."""
    reader, _ = reader_of(folder)
    check_read(reader, *frames_at(0))
    cache = open_cache(folder)
    cache.get("key", lambda: b"true")
    for extent in cache.contents():
        forged = b"!" * (extent.place.size - 16)
        cache.space.write(extent.place, [forged, frame_hash(extent, 0, forged), extent.seal])
    assert cache.get("key", lambda: b"true") == b"!!!!"
    return Path(cache.space.root)


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770])
def test_a_folder_that_others_can_write_is_passed_over(tmp_path, mode):
    plant(tmp_path).chmod(mode)
    for downloads in (1, 0):
        with pytest.warns(HeadraceWarning, match="Other users can write"):
            (reader, loads), cache = reader_of(tmp_path), open_cache(tmp_path)
        check_read(reader, *frames_at(0))
        assert (len(loads), cache.get("key", lambda: b"true")) == (downloads, b"true")


def test_such_a_folder_is_neither_read_nor_written_if_it_appears_later(tmp_path):
    (reader, _), cache = reader_of(tmp_path), open_cache(tmp_path)
    root = plant(tmp_path)
    root.chmod(0o777)
    before = sorted(root.rglob("*"))
    with pytest.warns(HeadraceWarning, match="not trusted"):
        check_read(reader, *frames_at(0, 1))
    assert cache.get("key", lambda: b"true") == b"true"
    assert sorted(root.rglob("*")) == before


def test_another_users_folder_is_not_private(tmp_path, monkeypatch):
    assert space.is_private(tmp_path)
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert not space.is_private(tmp_path)


def test_an_empty_folder_that_others_can_write_is_made_anew(tmp_path):
    root = Path(open_cache(tmp_path).space.root)
    root.mkdir()
    root.chmod(0o777)
    check_read(reader_of(tmp_path)[0], *frames_at(0))
    assert (root.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o700, [root])
