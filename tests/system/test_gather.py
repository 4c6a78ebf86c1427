"""Reading works, with the same errors, where Linux's own calls are forbidden or missing."""

import ctypes
import errno
import os
import platform
import struct
import sys
import warnings

import numpy as np
import pytest

from headrace import HeadraceError, StreamingDataLoader, StreamingDataset
from headrace.system import gather
from headrace.system.cpus import usable_cpus
from tests.samples import write
from tests.storage.waiting import data_file
from tests.topology.ranks import in_process, output_of, started

CALLS = {
    "x86_64": {"pwritev": 296, "pwritev2": 328, "memfd_create": 319, "madvise": 28, "sched_getaffinity": 204},
    "aarch64": {"pwritev": 70, "pwritev2": 287, "memfd_create": 279, "madvise": 233, "sched_getaffinity": 123},
}.get(platform.machine() if sys.platform == "linux" else "", {})
TEXTS = [f"sample {number} " * (number % 7 * 400) for number in range(150)]

needs_seccomp = pytest.mark.skipif(not CALLS, reason="needs Linux's seccomp")


def forbid(names, code):
    """Have the kernel answer these calls with an error, in this process and its children, as a container does."""
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    steps = [(load_number, 0, 0, 0)]
    for name in names:
        steps += [(jump_if_equal, 0, 1, CALLS[name]), (answer, 0, 0, 0x50000 | code)]
    steps.append((answer, 0, 0, 0x7FFF0000))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    no_new_privileges, set_seccomp, as_filter = 38, 22, 2
    assert prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert prctl(set_seccomp, word(as_filter), struct.pack("HP", len(steps), ctypes.addressof(program))) == 0


def texts_of(dataset, **options):
    return [text for batch in StreamingDataLoader(dataset, 10, **options) for text in batch]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write(tmp_path_factory.mktemp("data"), TEXTS, compression=codec) for codec in (None, "zstd")]


@needs_seccomp
@pytest.mark.parametrize(
    ("names", "code"),
    [
        (["pwritev", "pwritev2"], errno.EPERM),
        (["memfd_create"], errno.EPERM),
        (["pwritev", "pwritev2", "memfd_create", "madvise"], errno.ENOSYS),
    ],
    ids=["the gathering call", "memory files", "all"],
)
def test_forbidden_calls_change_no_sample(folders, tmp_path, names, code):
    def read():
        warnings.simplefilter("ignore")
        forbid(names, code)
        in_place, packed = folders
        assert texts_of(StreamingDataset(in_place), num_workers=2) == TEXTS
        assert texts_of(StreamingDataset(packed, max_cache_size=1)) == TEXTS
        cached = StreamingDataset(packed, cache_dir=tmp_path)
        assert texts_of(cached) == TEXTS
        os.truncate(data_file(tmp_path), 0)
        assert texts_of(cached) == TEXTS
        forbid(["sched_getaffinity"], code)  # Only now, since torch needs it.
        return gather._state.can_gather, usable_cpus() > 0

    assert in_process(read) == [False, True]


@needs_seccomp
@pytest.mark.parametrize("has_read", [False, True])
def test_a_short_file_gives_the_same_error_either_way(tmp_path, has_read):
    def error_with(names):
        forbid(names, errno.EPERM)
        dataset = StreamingDataset(write(tmp_path, TEXTS, chunk_bytes=1 << 30))
        if has_read:
            assert dataset[:] == TEXTS
        (chunk,) = tmp_path.glob("*.chunk")
        os.truncate(chunk, 20_000)
        with pytest.raises(HeadraceError, match="truncated") as caught:
            dataset[148]
        return str(caught.value).replace(chunk.name, "CHUNK")

    assert in_process(error_with, ["pwritev", "pwritev2"]) == in_process(error_with, [])


@pytest.mark.parametrize("can_gather", [False, gather._state.can_gather])
def test_any_ranges_of_files_and_memory_come_in_order(tmp_path, monkeypatch, can_gather):
    monkeypatch.setattr(gather._state, "can_gather", can_gather)
    dice = np.random.default_rng(0)
    contents = [dice.bytes(300_000) for _ in range(6)]
    regions = [gather.HeldBytes(content) for content in contents[:3]]
    for number, content in enumerate(contents[3:]):
        (tmp_path / str(number)).write_bytes(content)
        regions.append(gather.MappedFile(tmp_path / str(number)))
    ranges = dice.integers(0, [6, 299_000, 1000], (3000, 3))
    addresses = np.array([regions[number].address + start for number, start, _ in ranges])
    expected = b"".join(contents[number][start : start + size] for number, start, size in ranges)
    assert gather.gather(addresses, ranges[:, 2]).tobytes() == expected
    os.truncate(tmp_path / "1", 0)
    with pytest.raises(gather.UnreadableRangeError) as caught:
        gather.gather(addresses, ranges[:, 2])
    assert ranges[caught.value.number, 0] == 4


def test_plain_reads_never_take_bytes_from_a_file_that_replaced_theirs(tmp_path, monkeypatch):
    monkeypatch.setattr(gather._state, "can_gather", False)
    for name in ("old", "new"):
        (tmp_path / name).write_text(name)
    file = gather.MappedFile(tmp_path / "old")
    os.replace(tmp_path / "new", tmp_path / "old")
    with pytest.raises(gather.UnreadableRangeError):
        gather.gather(np.array([file.address]), np.array([3]))


WITHOUT_LINUX = """
import os, sys, numpy as np, zstandard
sys.platform = "darwin"
for name in ("memfd_create", "sched_getaffinity", "O_DIRECT", "posix_fadvise", "pwritev", "preadv"):
    vars(os).pop(name, None)
from headrace.formats.opening import open_reader
from headrace.formats.reader import ReadOptions
from headrace.system import cpus, gather
os.close(gather.memory_file())
for folder in sys.argv[1:]:
    print(open_reader(folder, ReadOptions()).read(np.array([8]))[0][:8], cpus.usable_cpus() > 0)
"""


def test_a_python_without_linuxs_calls_reads_too(folders):
    with started("-c", WITHOUT_LINUX, *folders) as process:
        assert output_of(process) == "sample 8 True\n" * 2
