import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from headrace import TokensLoader, optimize
from tests.formats import writers


def test_native_facts_match_the_files(headrace):
    def sample(n):
        return {"id": n, "pixels": torch.zeros(3), "note": "text" if n % 2 else None}

    optimize(sample, range(25), "data", chunk_size=10, compression="zstd", num_workers=0)
    chunks = list(Path("data").glob("*.chunk"))
    facts = headrace("info", "data", "--json").json
    assert (facts["format"], facts["version"], facts["samples"], facts["compression"]) == ("headrace", 1, 25, "zstd")
    assert (facts["chunks"], facts["stored_bytes"]) == (len(chunks), sum(each.stat().st_size for each in chunks))
    assert facts["fields"] == {"id": ["int"], "pixels": ["float32 tensor"], "note": ["none", "str"]}
    lines = [line.split() for line in headrace("info", "data").out.splitlines()]
    assert ["samples", "25"] in lines
    assert ["note", "none", "or", "str"] in lines


def test_tokens_are_counted(headrace):
    optimize(np.arange, [5, 7, 11], "data", item_loader=TokensLoader(), num_workers=0)
    facts = headrace("info", "data", "--json").json
    assert (facts["samples"], facts["tokens"], facts["types"]) == (3, 23, ["int64 array"])


def test_other_formats(headrace, tmp_path):
    writers.mds(tmp_path / "mds", writers.mds_samples(12))
    writers.parquet(tmp_path / "parquet/a.parquet", [{"id": n} for n in range(12)])
    writers.litdata(tmp_path / "litdata", [{"id": n} for n in range(12)], chunk_size=5)
    writers.tar(tmp_path / "tar/a.tar", [{"__key__": str(n), "txt": "x"} for n in range(12)])
    writers.megatron(tmp_path / "megatron/a", [[np.arange(3, dtype="int32")]] * 12)
    names = {"mds": "MDS", "parquet": "Parquet", "litdata": "LitData", "tar": "WebDataset", "megatron": "Megatron"}
    for folder, name in names.items():
        facts = headrace("info", folder, "--json").json
        assert (facts["format"], facts["samples"]) == (name, 12)
        assert facts["tokens"] == (36 if folder == "megatron" else None)
        assert folder == "megatron" or {"id", "txt"} & set(facts["fields"])
        assert name in headrace("info", folder).out


def test_any_store(headrace, remote_folder):
    optimize(int, range(9), "data", num_workers=0)
    options = json.dumps(remote_folder.upload("data").storage_options)
    assert headrace("info", remote_folder.url, "--storage-options", options, "--json").json["samples"] == 9


def test_help_and_info_do_not_import_torch(headrace, tmp_path):
    optimize(torch.arange, [5, 7], "data", num_workers=0)
    writers.litdata(tmp_path / "litdata", [{"x": torch.ones(2)}], chunk_size=5)
    script = """
import contextlib, sys
from headrace.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert "numpy" not in sys.modules
assert main(["info", "data"]) == main(["info", "litdata"]) == main(["verify", "data"]) == main(["cache"]) == 0
assert not {"torch", "lightning"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_names_stay_text(headrace):
    optimize(lambda n: {"\x1b[2J\u202e": n}, [1], "data", num_workers=0)
    assert "\\x1b[2J\\u202e" in headrace("info", "data").out
    assert "no dataset at" in (error := headrace("info", "no\x1b]0;\nthing").error)
    assert error.isprintable()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["info"], 2, "DATASET"),
        (["inof", "data"], 2, "invalid choice"),
        (["bench", "data", "--batch-size", "0"], 2, "1 or more"),
        (["bench", "data", "--seconds", "nan"], 1, "above 0"),
        (["info", "data", "--storage-options", "secret"], 1, "JSON object"),
        (["info", "data", "--storage-option5", "secret"], 2, "--storage-option5"),
        (["show", "data", "--storage-option5=secret"], 2, "--storage-option5"),
        (["info", "lines"], 1, "headrace optimize"),
    ],
)
def test_errors_are_one_line(headrace, arguments, status, words):
    os.mkdir("lines")
    Path("lines/a.csv").write_text("a,b\n")
    result = headrace(*arguments)
    assert (result.status, result.out) == (status, "")
    assert words in result.error
    assert "secret" not in result.error


def test_a_closed_pipe_is_quiet(headrace):
    optimize(str, range(10), "data", num_workers=0)
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "headrace", "show", "data"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
