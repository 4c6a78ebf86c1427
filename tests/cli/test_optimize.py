import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import math
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from headrace.cli import main
from headrace.formats import text
from headrace.prepare.stages import decoding
from tests.prepare.support import contents, read_all, reader_of, skipped_in

ROWS = [{"id": "1", "text": 'Zoë said "hi", twice;\nthen left'}, {"id": "007", "text": ""}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", rows=ROWS, end="\n", **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, lineterminator=end, **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder of its own. Gives the samples, or the error."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, files=None, out="out"):
        save(tmp_path, files or {})
        failed = main(["optimize", "--num-workers", "0", *map(str, arguments), out])
        printed = capsys.readouterr()
        if failed:
            return printed.err.partition("headrace: error: ")[2]
        assert printed.out.startswith(f"{tmp_path / out} holds ")
        return read_all(tmp_path / out)

    return command


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("A.JSONL", "\ufeff\n" + JSONL.replace("\n", "\r\n \r\n")),
        ("a.ndjson", JSONL.rstrip().encode("utf-16")),
        ("a.jsonl", JSONL.encode("utf-16-le")),
        ("a.json.gz", gzip.compress(JSONL.encode())),
        ("a.jsonl.gz", JSONL),
        ("a.jsonl.ZST", b"".join(zstandard.compress(f"\ufeff{line}\n".encode()) for line in JSONL.splitlines())),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode())),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())),
        ("a.csv", table()),
        ("A.CSV", "\ufeff" + table(";", end="\r\n") + ";\r\n\r\n"),
        ("a.csv", "sep=|\n\n" + table("|", quoting=csv.QUOTE_ALL)),
        ("a.csv", 'id, text,\n1, "Zoë said ""hi"", twice;\nthen left",\n007,,\n'.replace("text,", "text")),
        ("a.csv", table(rows=[{**row, "": ""} for row in ROWS])),
        ("a.tsv", table("\t")),
        ("a.csv", table("\t").encode("utf-16")),
        ("a.tsv.gz", gzip.compress(table("\t", quoting=csv.QUOTE_ALL, end="\r").encode())),
    ],
    ids=lambda value: value if isinstance(value, str) and value[1] == "." else "",
)
def test_files_as_people_save_them(run, name, content):
    assert run(name, files={name: content}) == ROWS


@settings(max_examples=30)
@given(
    cells=st.lists(st.tuples(*[st.text('ab é,;\t|"\n', max_size=6)] * 2), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, cells, delimiter):
    expected = [{"a": first, "b": second, "c": "x"} for first, second in cells]
    save(folder := tmp_path_factory.mktemp("csv"), {"a.csv": table(delimiter, expected)})
    assert main(["optimize", str(folder / "a.csv"), str(folder / "out"), "--num-workers", "0"]) == 0
    assert read_all(folder / "out") == expected


def test_tsv_without_quoting_numbers_and_other_encodings(run):
    files = {"a.tsv": '\ttext\tn\tx\n0\t"Quote" me\t3\t1e-2\n1\t"café\t-4\t-Inf\n'.encode("cp1252")}
    assert run("a.tsv", "--encoding", "cp1252", "--column-type", "n=int", "--column-type", "x=float", files=files) == [
        {"index": "0", "text": '"Quote" me', "n": 3, "x": 0.01},
        {"index": "1", "text": '"café', "n": -4, "x": -math.inf},
    ]


@pytest.mark.parametrize(
    ("name", "content", "flags", "cells"),
    [
        ("a.tsv", 'a\tb\n1\t"Come in.\n2\tGo."\n', ["--quoting", "none"], [("1", '"Come in.'), ("2", 'Go."')]),
        ("a.tsv", 'a\tb\n1\t"Come in.\n2\tGo."\n', ["--quoting", "csv"], [("1", "Come in.\n2\tGo.")]),
        (
            "a.tsv",
            'a\tb\n"Come in.\t1\nGo."\t2\n"Yes"\t3\n',
            ["--quoting", "none"],
            [('"Come in.', "1"), ('Go."', "2"), ('"Yes"', "3")],
        ),
        ("a.tsv", 'a\tb\n1\t"No," he said\n2\t"Yes"\n', [], [("1", '"No," he said'), ("2", '"Yes"')]),
        ("a.csv", 'a,b\n1,"x" y\n', ["--quoting", "none"], [("1", '"x" y')]),
        ("a.csv", 'a,b\r\n"x\r\ny","z\rw"\r\n', [], [("x\r\ny", "z\rw")]),
        ("a.csv", "1, 2\n3,4\n", ["--column-names", "a,b"], [("1", " 2"), ("3", "4")]),
        ("a.csv", "Preis, EUR;Gewicht, kg\n1,5;2,5\n", ["--delimiter", ";"], [("1,5", "2,5")]),
        ("a.csv", "Preis, EUR;Gewicht, kg\n1;2\n", [], [("1", "2")]),
        ("a.csv", "a,b\nx,nan\ny,\nz,NaN\n", ["--column-type", "b=float"], [(each, math.nan) for each in "xyz"]),
    ],
)
def test_cells_keep_their_text(run, name, content, flags, cells):
    assert repr([tuple(row.values()) for row in run(name, *flags, files={name: content})]) == repr(cells)


def test_text_files_whole_or_by_line(run):
    files = {"in/b.TXT": "\ufeffone\r\n\r\ntwo", "in/a/c.md": "first\n", "in/empty.txt": "", "in/README.md": "no"}
    assert run("in", files=files) == [{"text": "first\n"}, {"text": "one\n\ntwo"}]
    assert run("in", "--by-line", out="lines") == [{"text": "first"}, {"text": "one"}, {"text": "two"}]


@pytest.mark.parametrize("compression", ["zstd", "gzip"])
def test_parquet(run, compression):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    day = datetime.datetime(2024, 1, 2, 3, 4, 5)
    for number in range(10):
        columns = {
            "id": range(number * 30, number * 30 + 30),
            "nested": [{"when": [day], "price": decimal.Decimal("1.10"), "raw": b"x", "no": None}] * 30,
            "exact": arrow.array([1_000_000_001] * 30, arrow.timestamp("ns")),
        }
        parquet.write_table(arrow.table(columns), f"{number}.parquet", row_group_size=7)
    nested = {"when": [np.datetime64(day)], "price": "1.10", "raw": b"x", "no": None}
    assert run("*.parquet", "--compression", compression) == [
        {"id": number, "nested": nested, "exact": np.datetime64(1_000_000_001, "ns")} for number in range(300)
    ]
    assert "'cut.parquet'" in run(
        "cut.parquet", files={"cut.parquet": Path("0.parquet").read_bytes()[:-9]}, out="b"
    ).replace(f"{Path.cwd()}/", "")


@pytest.mark.parametrize(("module", "flags"), [("pyarrow.parquet", []), ("tokenizers", ["--tokenizer", "any"])])
def test_a_missing_extra_is_named_before_any_work(run, monkeypatch, module, flags):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {module.partition('.')[0]}" in run("a.parquet", *flags, files={"a.parquet": ""})
    assert not Path("out").exists()


BIG = "".join(f'{{"n": {number}}}\n' for number in range(30_000)).encode()


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.jsonl", JSONL + '\n{"id": \x1b[31m}\n', [], "a.jsonl', line 4: it is not JSON"),
        ("a.json", json.dumps(ROWS), [], "line 1: it holds [{"),
        ("a.jsonl", '{"a":' + "[" * 70 + "]" * 70 + "}", [], "line 1: sample['a']"),
        ("a.jsonl", "[" * 100_000, [], "line 1: it is nested more than 64 deep"),
        ("a.jsonl", b"{}\n" + JSONL.encode("cp1252"), [], "line 2 is not valid utf-8"),
        ("a.jsonl.gz", gzip.compress(BIG)[:-20], [], "it is truncated"),
        ("a.jsonl.zst", zstandard.compress(BIG)[:-20], [], "it is truncated"),
        ("a.jsonl", "\n", [], "inputs are empty"),
        ("a.csv", table() + "3,too,many\n", [], "a.csv', line 5: it has 3 cells, but the header has 2"),
        ("a.csv", table() + '3,"never closed\n4,x\n', [], "starts on line 5 has a stray or unclosed quote"),
        ("a.csv", "Report,\n" + table(), [], "no title above it"),
        ("a.csv", "a,a\n1,2\n", [], "two columns 'a'"),
        ("a.csv", "a;b,c\n1;2,3\n", [], "--delimiter"),
        ("a.csv", "Preis, EUR;Gewicht, kg\n1,5;2,5\n", [], "--delimiter"),
        ("a.tsv", 'n\tt\n1\t"Come in.\n2\tIt was late.\n3\tGo home."\n', [], "lines 2 to 4 may be one row or many"),
        ("a.tsv", 't\n"Come in.\nIt was late.\nGo home."\n', [], "--quoting none"),
        ("a.tsv", 'n\tt\n1\t"Yes"\n2\t"No," he said\n', [], "line 2 has a cell in quotes, and line 3 a lone"),
        ("a.csv", "1,1\n2,3\n", [], "give --column-names"),
        ("a.csv", "x\n1e999\n", ["--column-type", "x=float"], "'1e999' in column 'x' is no float"),
        ("a.csv", "a;b\n1;2,5\n", ["--column-type", "b=float"], "line 2: '2,5' in column 'b' is no float"),
        ("a.csv", table(), ["--column-type", "b=float"], "no column 'b'"),
        ("a.csv", table(), ["--column-type", "id=date"], "NAME=int"),
        ("a.csv", b"PK\3\4\x14\0\x08\0\xe9\xff", [], "Excel workbook"),
        ("a.csv", table(), ["--encoding", "zip"], "is unknown"),
        ("a.csv", table(), ["--delimiter", ";;"], "one character"),
        ("a.csv", table(), ["--by-line"], "--by-line does not apply to csv"),
        ("a.csv", table(), ["--pack", "8"], "Add --tokenizer"),
        ("a.csv", table(), ["--tokenizer", "missing.json"], "Can't load the tokenizer"),
        ("a.csv", table(), ["--storage-options", "{secret"], "must be a JSON object"),
        ("a.csv", table(), ["a.csv"], "among the inputs twice"),
        ("a.csv", table(), ["b.csv"], "There is no file at 'b.csv'"),
        ("a.data", table(), [], "Add --format"),
        ("a.jpg", "", [], "has no class"),
    ],
    ids=lambda value: "" if len(value) > 40 or not isinstance(value, str) else None,
)
def test_bad_input_is_named(run, name, content, flags, message):
    error = run(*flags, name, files={name: content})
    assert message in error
    assert "Traceback" not in error
    assert "\x1b" not in error
    assert not Path("out/index.headrace").exists()


def test_an_endless_line_is_refused(run, monkeypatch):
    monkeypatch.setattr(text, "MAX_ASCII_LENGTH", 2_000_000)
    assert "line 1 is longer than 2,000,000" in run(
        "a.jsonl.zst", files={"a.jsonl.zst": zstandard.compress(b"x" * 10**7)}
    )


def test_folders_and_outputs(run):
    files = {"in/a.jsonl": JSONL, "in/b.csv": table(), "plain/part-0": JSONL}
    assert "several formats: 1 jsonl, 1 csv" in run("in", files=files)
    assert "names a file" in run("in/a.jsonl", out="in/b.csv")
    assert run("in", "--format", "csv") == ROWS
    assert "--mode append" in run("in/a.jsonl")
    assert run("plain", "--format", "jsonl", "--mode", "append") == ROWS * 2
    for inside in ("in/b.csv", "in/*.jsonl"):
        assert "is an input" in run(inside, "--mode", "overwrite", out="in")
    assert contents(Path("in")) == {"a.jsonl": JSONL.encode(), "b.csv": table().encode()}


@pytest.mark.parametrize("many_files", [1, 100])
def test_a_bad_line_stops_the_job_which_goes_on_when_told_to_skip(run, monkeypatch, many_files):
    monkeypatch.setattr(decoding, "_MANY_FILES", many_files)
    files = {"in/a.jsonl": BIG, "in/b.jsonl": BIG.replace(b'{"n": 20000}', b"oops")}
    assert "b.jsonl', line 20001: it is not JSON" in run("in", files=files)
    samples = run("in", "--on-error", "skip", "--num-workers", 2)
    assert [each["n"] for each in samples] == [*range(30_000), *range(20_000), *range(20_001, 30_000)]
    assert [each["input"] for each in skipped_in(Path("out"))] == [f"'{Path.cwd()}/in/b.jsonl', line 20001"]


@pytest.mark.parametrize("many_files", [1, 100])
def test_remote_inputs(run, remote_folder, monkeypatch, many_files):
    monkeypatch.setattr(decoding, "_MANY_FILES", many_files)
    remote_folder.writable().write("in/a.jsonl.zst", zstandard.compress(JSONL.encode()))
    url, options = remote_folder.url, ["--storage-options", json.dumps(remote_folder.storage_options)]
    assert run(f"{url}/in/a.jsonl.zst", *options) == ROWS
    assert "There is no file" in run(f"{url}/in/b.jsonl", *options, out="none")
    if remote_folder.scheme != "http":
        assert run(f"{url}/in", *options, out="folder") == run(f"{url}/*/*.zst", *options, out="glob") == ROWS


def test_parquet_and_images_in_a_bucket(run, bucket_folder):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(ROWS), file := io.BytesIO())
    bucket_folder.store().write("a.parquet", file.getvalue())
    bucket_folder.store().write("images/cat/1.png", picture("L", 9, "PNG"))
    options = ["--storage-options", json.dumps(bucket_folder.storage_options)]
    assert run(f"{bucket_folder.url}/a.parquet", *options) == ROWS
    assert run(f"{bucket_folder.url}/images", *options, out="images")[0]["image"].getpixel((0, 0)) == (9, 9, 9)


def picture(mode, colour, format):
    Image.new(mode, (8, 6), colour).save(file := io.BytesIO(), format)
    return file.getvalue()


def test_image_folders(run):
    red = picture("RGB", (255, 0, 0), "JPEG")
    odd = {
        "train/b grey/1.JPEG": picture("L", 100, "JPEG"),
        "train/b grey/really a png.jpg": picture("LA", (100, 255), "PNG"),
        "train/b grey/deep/16.png": picture("I;16", 100 * 257, "PNG"),
        "train/c blue/cmyk.jpg": picture("CMYK", (255, 255, 0, 0), "JPEG"),
        "train/c blue/a.bmp": picture("RGB", (0, 0, 255), "BMP"),
        "train/c blue/a.gif": picture("RGB", (0, 0, 255), "GIF"),
    }
    litter = {
        "train/labels.csv": "a",
        "train/a red/Thumbs.db": "",
        "train/a red/._0.jpg": "",
        "train/.cache/1.jpg": red,
    }
    samples = run("train", files={f"train/a red/{number}.jpg": red for number in range(20)} | odd | litter)
    labels = [sample["label"] for sample in samples]
    assert sorted(labels) == [0] * 20 + [1] * 3 + [2] * 3 != labels
    for sample in samples:
        assert (sample["image"].mode, sample["image"].size) == ("RGB", (8, 6))
        colour = [(255, 0, 0), (100, 100, 100), (0, 0, 255)][sample["label"]]
        assert np.abs(np.asarray(sample["image"], int) - colour).max() <= 3
    assert b"".join(contents(Path("out")).values()).count(red) == 20
    assert reader_of("out").index.metadata["classes"] == ["a red", "b grey", "c blue"]
    assert [each["label"] for each in run("train", "--num-workers", 2, out="again")] == labels
    assert [each["label"] for each in run("train", "--seed", 1, out="other")] != labels

    validation = {"val/c blue/1.jpg": red}
    assert run("val", "--classes-from", "out", files=validation, out="v")[0]["label"] == 2
    assert "--classes-from" in run("val", "--mode", "append")
    assert "no class 'new'" in run("val", "--classes-from", "out", files={"val/new/1.jpg": red[:-40]}, out="w")
    assert "new/1.jpg': it can't be read as an image" in run("val", out="x")
    assert "look like splits" in run("*/*/*.jpg", out="y")


@pytest.fixture
def gpt2(tmp_path, monkeypatch):
    """Fetched by a new interpreter, since this one sends no DNS queries. The test's other children may too."""
    tokenizers = pytest.importorskip("tokenizers")
    monkeypatch.delenv("RES_OPTIONS")
    fetch = "import tokenizers; tokenizers.Tokenizer.from_pretrained('openai-community/gpt2').save('gpt2.json')"
    done = subprocess.run([sys.executable, "-c", fetch], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    if done.returncode:
        pytest.skip(f"the GPT-2 tokenizer can't be fetched: {done.stderr[-200:]}")
    loaded = tokenizers.Tokenizer.from_file(str(tmp_path / "gpt2.json"))
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def test_real_text_goes_through_gpt2_and_back(tmp_path, gpt2):
    texts = [file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:20]]
    texts += ["Zoë 日本語 🙂\r\n\ttabs  and spaces ", ""]
    lines = "".join(json.dumps({"content": text}) + "\n" for text in texts)
    save(tmp_path, {"a.jsonl.zst": zstandard.compress(lines.encode())})
    flags = ["--tokenizer", "openai-community/gpt2", "--text-field", "content", "--num-workers", "2"]
    subprocess.run(
        [sys.executable, "-m", "headrace", "optimize", "a.jsonl.zst", "out", *flags], cwd=tmp_path, check=True
    )
    assert [gpt2.decode(document.tolist()) for document in read_all(tmp_path / "out")] == texts


def test_a_tokenizer_file_with_an_end_token_and_packing(run):
    pytest.importorskip("tokenizers")
    definition = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2, "END": 3}, "unk_token": "?"},
    }
    files = {"tokenizer.json": json.dumps(definition), "a.jsonl": '{"text": "a b a b"}\n{"text": "b"}\n'}
    flags = ["a.jsonl", "--tokenizer", "tokenizer.json"]
    assert [each.tolist() for each in run(*flags, "--end-token", "END", files=files)] == [[1, 2, 1, 2, 3], [2, 3]]
    assert main(["optimize", *flags, "packed", "--pack", "8"]) == 0
    assert reader_of("packed").as_blocks(8).read(np.array([0]))[0].tolist() == [1, 2, 1, 2, 2, 0, 0, 0]
    other = {"other.json": files["tokenizer.json"].replace('"a": 1, "b": 2', '"b": 1, "a": 2')}
    assert "different vocabularies" in run("a.jsonl", "--tokenizer", "other.json", "--mode", "append", files=other)
    assert len(run(*flags, "--mode", "append")) == 4
    assert "no token 'EOS'" in run(*flags, "--end-token", "EOS", out="b")
    assert "line 1: it has no field 'body'. Give --text-field one of ['text']" in run(
        *flags, "--text-field", "body", out="b"
    )
    assert "line 1: its field 'text' is None" in run(*flags, files={"a.jsonl": '{"text": null}'}, out="b")
    assert "surrogate" in run(*flags, files={"a.jsonl": '{"text": "\\ud83d"}'}, out="b")


@pytest.mark.parametrize("many_files", [1, 100])
def test_a_damaged_parquet_file_stops_the_job_which_goes_on_when_told_to_skip(run, monkeypatch, many_files):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(decoding, "_MANY_FILES", many_files)
    for name, number in [("k=1/a", 1), ("k=2/c", None)]:
        parquet.write_table(arrow.table({"n": arrow.array([number], "int64")}), file := io.BytesIO())
        save(Path("in"), {f"{name}.parquet": file.getvalue(), "k=1/b.parquet": file.getvalue()[:-9]})
    assert "b.parquet': it is damaged" in run("in")
    assert run("in", "--on-error", "skip", "--num-workers", 2) == [
        {"n": 1, "n_mask": True, "k": 1},
        {"n": 0, "n_mask": False, "k": 2},
    ]
