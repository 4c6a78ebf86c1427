"""Limits hold under a cap on memory, and memory does not grow with the work."""

import sys

import pytest

from tests.prepare.support import start_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")

PRELUDE = """
import resource, sys, warnings
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000, 1_500_000_000))
import numpy as np
import headrace
from headrace.cli import main

def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) * 1024

def sparse(name, size):
    with open(name, "wb") as file:
        file.truncate(size)
    return Path(name)
"""


def run(folder, source, *arguments):
    process = start_script(folder, PRELUDE + source, *arguments, OPENBLAS_NUM_THREADS="1", MALLOC_ARENA_MAX="1")
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return stdout.splitlines()


def test_a_sample_past_the_limit_is_refused_before_the_memory_is_taken(tmp_path):
    source = """
huge = lambda: np.broadcast_to(np.uint8(0), 3_000_000_000)
files = [sparse("a", 5_000_000_000), Path("/dev/zero"), sparse("b", 1_900_000_000)]
for make in (lambda: {"x": [huge()]}, huge, *(lambda file=file: file for file in files)):
    try:
        headrace.optimize(lambda _: make(), [0], "out", num_workers=0)
    except headrace.HeadraceError as error:
        print(repr(str(error)))
print(peak())
"""
    *errors, peak = run(tmp_path, source)
    assert all("the limit for a sample is 2,000,000,000" in error for error in errors[:3])
    assert "is no file" in errors[3]
    assert "out of memory" in errors[4]
    assert int(peak) < 200_000_000


@pytest.mark.parametrize(
    ("job", "size"),
    [
        # Bad lines, in one input and in many.
        ('main(["optimize", *lines(1), f"out{size}", "--on-error", "skip", "--num-workers", "0"])', 10_000),
        ('main(["optimize", *lines(64), f"out{size}", "--on-error", "skip", "--num-workers", "0"])', 10_000),
        # Inputs that grow a thousandfold once the tasks have become long.
        ("headrace.optimize(len, (bytes(10**6 if n > 5000 else 1) + b'1' for n in range(5000 + size)), **to)", 100),
        ("headrace.optimize(bytes, [10**5] * size, chunk_bytes='2MB', compression='zstd', **to)", 200),
    ],
)
def test_ten_times_the_work_takes_no_more_memory(tmp_path, job, size):
    source = f"""
from headrace.prepare.running import backlog, calls
calls._LIST_BYTES, backlog.MAX_INPUT_BYTES = 1_000_000, 16_000_000
warnings.simplefilter("ignore")

def lines(files):
    for number in range(files):
        with open(f"{{number}}.jsonl", "w") as file:
            file.writelines(['{{"a": 1}}\\n', *["bad\\n"] * (0 if number else size)])
    return [f"{{number}}.jsonl" for number in range(files)]

for size in ({size}, {size} * 10):
    to = dict(output_dir=f"out{{size}}", num_workers=0)
    assert not {job}
    print("peak", peak())
"""
    once, tenfold = (int(line.split()[1]) for line in run(tmp_path, source) if line.startswith("peak"))
    assert tenfold - once < 25_000_000
    listed = sum(path.read_bytes().count(b"\n") for path in (tmp_path / f"out{size * 10}").glob("*.skipped.jsonl"))
    assert listed == (size * 10 if "skip" in job else 0)
