"""Small files that unpack to gigabytes are refused by the limit's name, in a process that has too little memory."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import zstandard

from tests.formats import writers

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000, 1_500_000_000))
from headrace.cli import main
sys.exit(main(sys.argv[1:]))
"""


def repeated(start, piece, megabytes, end=""):
    megabyte = zstandard.compress((piece * (1_000_000 // len(piece.encode()))).encode())
    return lambda path: path.write_bytes(
        zstandard.compress(start.encode()) + megabyte * megabytes + zstandard.compress(end.encode())
    )


def one_long_list(path):
    values = pa.ListArray.from_arrays([0, 30_000_000], pa.nulls(30_000_000, pa.int8()))
    writers.parquet(path, pa.table({"x": values}), compression="zstd")


def one_text_many_times(path):
    values = pa.DictionaryArray.from_arrays(np.zeros(50_000, "int8"), ["x" * 100_000])
    writers.parquet(path, pa.table({"x": values}), compression="zstd", store_schema=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a process to its limit")
@pytest.mark.parametrize(
    ("command", "name", "write", "message"),
    [
        ("optimize", "a.txt.zst", repeated("", "a line\n", 2000), "longer than 256,000,000 characters"),
        ("optimize", "a.txt.zst", repeated("🙂", "a", 250), "longer than 64,000,000 characters"),
        ("optimize", "a.jsonl.zst", repeated('{"a":[', "{},", 100, "0]}"), "more than 10,000,000 values"),
        ("optimize", "a.csv.zst", repeated("a,b\n", "x,", 100), "more than 10,000,000 values"),
        ("optimize", "a.csv.zst", repeated("a,b\n", '"\n' + "x" * 997 + '",', 2000), "a row is longer than"),
        ("optimize", "a.tsv.zst", repeated('a\tb\n1\t"', "x" * 999 + "\n", 2000), "a row is longer than 64,000,000"),
        ("optimize", "a.parquet", one_long_list, "more than 25,000,000 values"),
        ("convert", "a.parquet", one_long_list, "more than 25,000,000 values"),
        ("convert", "a.parquet", one_text_many_times, "more than 4,000,000,000 bytes"),
    ],
)
def test_past_a_limit(tmp_path, command, name, write, message):
    (tmp_path / "in").mkdir()
    write(path := tmp_path / "in" / name)
    assert path.stat().st_size < 400_000
    if write is one_text_many_times and int(pa.__version__.split(".")[0]) < 20:
        pytest.skip("this pyarrow does not record what its texts unpack to")
    arguments = [command, path, tmp_path / "out", "--num-workers", "0"]
    done = subprocess.run([sys.executable, "-c", CAPPED, *arguments], capture_output=True, text=True, timeout=120)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, name in line, message in line) == (1, True, True), line
