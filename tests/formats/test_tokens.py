"""Megatron pairs and flat files."""

from pathlib import Path

import numpy as np
import pytest

from headrace import HeadraceError, StreamingDataLoader, StreamingDataset, TokensLoader
from tests.formats import writers
from tests.formats.checks import assert_fast_path_agrees, cut, everything, marks, marks_in
from tests.samples import assert_same

BLOCKS = {"item_loader": TokensLoader(16)}
TOKENS = np.random.default_rng(0).integers(0, 30_000, 100)
PROSE = Path(__file__).with_name("writers.py").read_bytes() * 3


def test_megatron_sequences_blocks_and_documents(tmp_path):
    first, second = writers.documents(30, shortest=0), writers.documents(9, seed=1)
    pairs = [[first[:1], [], first[1:4], *([each] for each in first[4:]), []], [second[:5], second[5:]]]
    for name, documents in zip("ab", pairs, strict=True):
        writers.megatron(tmp_path / f"{name}.v1_text", documents)
    assert_same(everything(tmp_path), first + second)
    assert_same(everything(tmp_path, **BLOCKS), cut(map(np.concatenate, (first, second)), 16))
    joined = [[[token for sequence in document for token in sequence] for document in pair] for pair in pairs]
    assert marks_in(everything(tmp_path, item_loader=TokensLoader(16, boundaries=True))) == marks(joined, 16)
    assert_fast_path_agrees(StreamingDataset(tmp_path, item_loader=TokensLoader(16, boundaries=True)))


@pytest.mark.parametrize("ending", ["b", "b.bin", "b.idx", "{b,b}.bin"])
def test_a_pair_by_any_of_its_names(tmp_path, http_folder, ending):
    writers.megatron(tmp_path / "a", [writers.documents(3, seed=1)])
    writers.megatron(tmp_path / "b", [sequences := writers.documents(3, "uint16")], code=8)
    for folder in (tmp_path, http_folder.upload(tmp_path).url):
        assert_same(everything(f"{folder}/{ending}"), sequences)
    with pytest.raises(HeadraceError, match="mixes types: int32 in 'a.bin' and uint16 in 'b.bin'"):
        StreamingDataset(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "b.idx").unlink(), "lacks 'b.idx'"),
        (lambda folder: (folder / "b.bin").unlink(), "lacks 'b.bin'"),
        (lambda folder: writers.megatron(folder / "b", [], code=9), "dtype code 9"),
        (lambda folder: (folder / "b.idx").write_bytes(b"MMIDIDX\0\0\2".ljust(34, b"\0")), "version 2"),
    ],
)
def test_bad_pairs(tmp_path, spoil, message):
    for name in "ab":
        writers.megatron(tmp_path / name, [writers.documents(3)])
    spoil(tmp_path)
    with pytest.raises(HeadraceError, match=message):
        StreamingDataset(tmp_path)


@pytest.mark.parametrize(
    ("write", "dtype", "ending"),
    [
        (lambda path, tokens: writers.llmc(path.with_suffix(".bin"), tokens), "uint16", ""),
        (lambda path, tokens: writers.llmc(path.with_suffix(".BIN"), tokens), "uint32", ""),
        (lambda path, tokens: tokens.tofile(path.with_suffix(".bin")), "uint16", ""),
        (lambda path, tokens: tokens.tofile(path.with_suffix(".bin")), "uint32", "#uint32"),
        (lambda path, tokens: tokens.tofile(path.with_suffix(".npy")), "int32", "/*.npy#int32"),
        (np.save, "int64", ""),
        (lambda path, tokens: np.save(path, tokens.astype(">i4").reshape(-1, 10)), "int32", ""),
    ],
)
def test_flat_files_are_cut_one_by_one(tmp_path, write, dtype, ending):
    streams = [TOKENS[:60].astype(dtype), TOKENS[:10].astype(dtype), TOKENS[60:].astype(dtype)]
    for number, tokens in enumerate(streams):
        write(tmp_path / f"part{number}", tokens)
    assert_same(everything(f"{tmp_path}{ending}", **BLOCKS), cut(streams, 16))


def test_the_rows_of_an_array_are_its_samples(tmp_path):
    np.save(tmp_path / "grids.npy", grids := np.random.default_rng(0).random((5, 2, 3), "float32"))
    assert_same(everything(tmp_path / "grids.npy"), list(grids))


@pytest.mark.parametrize(
    ("name", "write", "options", "message"),
    [
        ("a.bin", TOKENS.astype("uint32").tofile, BLOCKS, "look wider.*#uint32"),
        ("a.bin", TOKENS.astype("uint16").tofile, {}, "item_loader=TokensLoader"),
        ("a.bin", TOKENS.astype("uint16").tofile, {"item_loader": TokensLoader(8, boundaries=True)}, "no boundaries"),
        ("a.bin", np.array([20240522, 1, 0], "int32").tofile, BLOCKS, "evaluation file"),
        ("a.bin", np.array([20240520, 9, 0], "int32").tofile, BLOCKS, "llm.c version 9"),
        ("a.npy", TOKENS.tofile, BLOCKS, "does not begin as a .npy"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), {"allow_pickle": True}, "object array"),
        ("a.bin", np.concatenate([np.zeros(3000, int), TOKENS.repeat(90)]).astype("uint32").tofile, BLOCKS, "wider"),
        ("a.bin", np.concatenate([[-100] * 50, TOKENS]).astype("int32").tofile, BLOCKS, "look wider"),
        ("a.bin", (TOKENS % 5).astype("int64").tofile, BLOCKS, "look wider"),
        ("a.bin", np.zeros(9000, "uint32").tofile, BLOCKS, "all the same"),
        ("a.bin", lambda path: path.write_bytes(PROSE[:9000]), BLOCKS, "single bytes.*#uint8"),
        ("a.bin", lambda path: path.write_bytes("水車は回る。".encode() * 900), BLOCKS, "single bytes"),
        ("a.bin", (TOKENS.repeat(3) % 65).astype("uint8").tofile, BLOCKS, "single bytes"),
        ("a.bin", TOKENS[:99].astype("uint8").tofile, BLOCKS, "single bytes"),
        ("a.npy", lambda path: np.save(path, np.zeros((9, 9))), BLOCKS, "float64 values"),
    ],
)
def test_flat_files_that_could_be_misread(tmp_path, name, write, options, message):
    write(tmp_path / name)
    with pytest.raises(HeadraceError, match=message):
        everything(tmp_path, **options)


def test_a_resume_with_another_token_type_is_refused(tmp_path):
    TOKENS.astype("uint16").tofile(tmp_path / "a.bin")
    first, second = (StreamingDataLoader(StreamingDataset(f"{tmp_path}#{t}", **BLOCKS)) for t in ("uint16", "int16"))
    with pytest.raises(HeadraceError, match="other data"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "tokens",
    [
        np.random.default_rng(0).zipf(1.1, 20_000) % 50_257,
        np.frombuffer(PROSE, "uint8") % 65,
        np.append(np.frombuffer(PROSE, "uint8"), [256] * 16),
        np.concatenate([np.full(5000, 50_256), TOKENS.repeat(50)]),
        np.concatenate([np.zeros(5000, int), TOKENS.repeat(50)]),
        np.arange(20_000),
    ],
    ids=["words", "characters", "bytes and an end token", "padded", "padded with zeros", "counting"],
)
def test_bare_uint16_opens_without_a_type(tmp_path, tokens):
    tokens.astype("uint16").tofile(tmp_path / "train.bin")
    assert_same(everything(tmp_path / "train.bin", **BLOCKS), cut([tokens.astype("uint16")], 16))


def test_a_series_of_floats_is_read_as_values_or_as_blocks(tmp_path):
    np.save(tmp_path / "a.npy", series := np.random.default_rng(0).random(40, "float32"))
    assert_same(everything(tmp_path), list(series))
    assert_same(everything(tmp_path, **BLOCKS), cut([series], 16))


@pytest.mark.parametrize("shape", [(7, 3), (5, 2, 3), (40_000, 2)])
def test_an_array_in_fortran_order(tmp_path, shape):
    array = np.asfortranarray(np.random.default_rng(0).random(shape))
    np.save(tmp_path / "a.npy", array)
    dataset = StreamingDataset(tmp_path)
    rows = [len(array) - 1, 0, len(array) // 2]
    assert_same([dataset[row] for row in rows], [array[row] for row in rows])
