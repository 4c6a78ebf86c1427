"""Each view by itself: its formats, its promises and its errors."""

import io
import logging
import multiprocessing
import os
import pickle
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from headrace import (
    HeadraceError,
    StreamingDataLoader,
    StreamingDataModule,
    StreamingDataset,
    StreamingSampler,
    TokensLoader,
    Topology,
    get_sample_info,
    optimize,
    train_test_split,
)
from headrace.datasets import columns
from headrace.order.packing import packing_plan, parts_of
from tests.formats import writers
from tests.formats.catalogue import FORMATS
from tests.samples import assert_same, write
from tests.training import Recorder, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::headrace.errors.HeadraceWarning")

ROWS = [{"id": n, "label": int(n >= 180), "text": f"row {n}", "x": np.float32([n, -n])} for n in range(200)]
TOKENS = writers.documents(40, "uint16")


@pytest.fixture
def rows(tmp_path):
    return StreamingDataset(write(tmp_path / "rows", ROWS, chunk_size=30))


@pytest.fixture
def documents(tmp_path):
    return StreamingDataset(write(tmp_path / "documents", TOKENS, chunk_size=100, tokens=True))


def ids_of(loader):
    return [each for batch in loader for each in batch["id"].tolist()]


def table_files():
    return sorted(Path(os.environ["XDG_CACHE_HOME"]).glob("*/tables/*"))


@pytest.mark.parametrize("name", [name for name, (_, blocks) in FORMATS.items() if blocks is None])
def test_columns_joins_and_windows_in_every_format(tmp_path, name):
    FORMATS[name][0](tmp_path)
    dataset = StreamingDataset(tmp_path)
    samples = dataset[:]
    if type(samples[0]) is not dict:
        assert dataset.column(len).tolist() == list(map(len, samples))
        return
    for key, value in samples[0].items():
        if isinstance(value, int | str | np.integer):
            assert dataset.column(key).tolist() == [each[key] for each in samples]
    windows = dataset.join({"added": np.arange(len(samples))}).windows(2)
    assert len(windows) == len(samples) - 1
    for start, window in enumerate(windows):
        assert window.pop("added").tolist() == [start, start + 1]
        for key, pair in window.items():
            for got, sample in zip(pair, samples[start:], strict=False):
                assert np.array_equal(got, sample[key])


WRITERS = {
    "native": lambda folder: write(folder, TOKENS, chunk_size=100, tokens=True),
    "megatron": lambda folder: writers.megatron(folder / "a", [[each] for each in TOKENS], code=8),
    "litdata": lambda folder: writers.litdata(folder, TOKENS, tokens=True, chunk_size=200),
    "parquet": lambda folder: writers.parquet(folder / "a.parquet", [{"t": t} for t in TOKENS], row_group_size=9),
}


def tokens_in(block):
    return (block.get("t", block.get("input_ids")) if type(block) is dict else block).tolist()


@pytest.mark.parametrize("name", WRITERS)
def test_blocks_of_a_filter_in_every_format(tmp_path, name):
    WRITERS[name](tmp_path)
    dataset = StreamingDataset(tmp_path)
    assert dataset.column(len).tolist() == list(map(len, TOKENS))
    stream = np.concatenate([each for each in TOKENS if len(each) > 10])
    blocks = dataset.select(dataset.column(len) > 10).blocks(16)
    assert list(map(tokens_in, blocks)) == stream[: len(stream) // 16 * 16].reshape(-1, 16).tolist()


@pytest.mark.parametrize("name", [*WRITERS, "packed"])
def test_documents_are_excluded_from_a_formats_own_blocks(tmp_path, name, monkeypatch):
    numbered = [np.full(len(each), number + 1, "uint16") for number, each in enumerate(TOKENS)]
    monkeypatch.setitem(globals(), "TOKENS", numbered)
    if name == "packed":
        optimize(np.copy, numbered, tmp_path, item_loader=TokensLoader(16, packing="best_fit"), num_workers=0)
    else:
        WRITERS[name](tmp_path)
    blocks = StreamingDataset(tmp_path, item_loader=TokensLoader(16))
    everything, reader = list(map(tokens_in, blocks)), blocks._headrace_source.reader
    for index, block in enumerate(everything):
        found = reader.documents_in(np.array([index])).tolist()
        left = list(map(tokens_in, blocks.exclude(documents=found)))
        if name == "packed":  # Its documents are the pieces.
            assert (len(found), len(left)) == (len(set(block) - {0}), len(everything) - 1)
        else:
            assert found == sorted({token - 1 for token in block})
            assert left == [each for each in everything if not {*each} & {*block}]


def test_a_stream_of_tokens_has_blocks_but_no_documents(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    blocks = StreamingDataset(tmp_path).blocks(10)
    assert [each[0] for each in blocks.exclude([1])] == [0, *range(20, 100, 10)]
    with pytest.raises(HeadraceError, match="do not say where"):
        blocks.exclude(documents=[0])


def test_packing_wastes_little_and_loses_nothing():
    lengths = np.random.default_rng(0).lognormal(6, 1.2, 1_200_000).astype(np.int64)
    _, blocks, starts = parts_of(packing_plan(lengths, 2048, "split"))
    edges = np.append(0, lengths.cumsum())
    sizes = np.minimum(edges[edges.searchsorted(starts, "right")] - starts, 2048)
    order = starts.argsort()
    assert np.array_equal(np.append(0, sizes[order].cumsum()), np.append(starts[order], edges[-1]))
    filled = np.add.reduceat(sizes, blocks[:-1])
    assert filled.max() == 2048
    assert filled.mean() > 0.99 * 2048


def test_unsigned_labels_are_padded_so_that_a_loss_ignores_them(tmp_path):
    chats = [{"input_ids": torch.ones(3, dtype=torch.int32), "labels": np.uint16([1, 2, 3])}]
    block = StreamingDataset(write(tmp_path, chats)).blocks(4, packing="best_fit")[0]
    assert_same(
        block, {"input_ids": torch.tensor([1, 1, 1, 0], dtype=torch.int32), "labels": np.array([1, 2, 3, -100])}
    )


def test_windows_of_an_array_and_of_tensors(tmp_path):
    series = np.arange(600, dtype="f4").reshape(200, 3)
    np.save(tmp_path / "a.npy", series)
    batch = next(iter(StreamingDataLoader(StreamingDataset(tmp_path / "a.npy").windows(96, stride=50), 8)))
    assert np.array_equal(batch, [series[start : start + 96] for start in (0, 50, 100)])
    frames = [(torch.full((2,), n), f"frame {n}") for n in range(4)]
    pixels, names = StreamingDataset(write(tmp_path / "frames", frames)).windows(2)[1]
    assert_same(pixels, torch.tensor([[1, 1], [2, 2]]))
    assert names == ["frame 1", "frame 2"]


def test_a_column_is_read_once_and_again_after_a_change_or_damage(tmp_path, monkeypatch):
    scans, scan = [], columns._Scan.values
    monkeypatch.setattr(columns._Scan, "values", lambda self: scans.append(1) or scan(self))
    path = writers.parquet(tmp_path / "a.parquet", [{"n": 1}, {"n": 2}])
    StreamingDataset(path).column("n")[0] = 99
    assert StreamingDataset(path).column("n").tolist() == [1, 2]
    assert StreamingDataset(path).select([1]).column("n").tolist() == [2]
    assert len(scans) == 1
    (file,) = table_files()
    file.write_bytes(file.read_bytes().replace(b"\2\0\0\0", b"\7\0\0\0"))
    assert StreamingDataset(path).column("n").tolist() == [1, 2]
    writers.parquet(path, [{"n": 3}, {"n": 4}])
    assert StreamingDataset(path).column("n").tolist() == [3, 4]
    assert len(scans) == 3


def test_a_killed_scan_leaves_no_column(rows):
    def killed():
        np.save = lambda file, _: (file.write(b"\x93NUMPY"), file.flush(), os.kill(os.getpid(), signal.SIGKILL))
        rows.column("id")

    child = multiprocessing.get_context("fork").Process(target=killed)
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert [each.suffix for each in table_files()] == [".part"]
    assert rows.column("id").tolist() == list(range(200))
    assert [each.suffix for each in table_files()] == [".npy"]


def test_a_long_scan_uses_workers_and_names_a_sample_that_fails(rows, monkeypatch):
    for name, value in (("_SECONDS_WORTH_WORKERS", 0), ("_SAMPLES_IN_A_READ", 7), ("usable_cpus", lambda: 5)):
        monkeypatch.setattr(columns, name, value)
    found = rows.column(lambda sample: np.array([sample["id"], os.getpid()]))
    assert found[:, 0].tolist() == list(range(200))
    assert len(set(found[:, 1])) == 6
    with pytest.raises(ZeroDivisionError, match="Sample 150 of"):
        rows.column(lambda sample: 1 / (sample["id"] - 150))
    with pytest.raises(HeadraceError, match="was killed"):
        rows.column(lambda sample: sample["id"] == 99 and os.kill(os.getpid(), signal.SIGKILL))
    assert not multiprocessing.active_children()


def test_tables_keep_to_a_quarter_of_the_cache(tmp_path):
    dataset = StreamingDataset(write(tmp_path, ROWS), max_cache_size=4 * 4000)
    for part in range(6):
        assert dataset.select(range(part, 200)).column("id").tolist() == list(range(part, 200))
    assert 0 < sum(each.stat().st_size for each in table_files()) <= 4200


def mapped_tables(samples):
    return torch.stack([torch.from_numpy(each["wide"]) for each in samples]), Path("/proc/self/maps").read_text()


def test_a_spawned_worker_maps_a_joined_array_and_a_pickle_holds_it(rows):
    wide = np.random.default_rng(0).random((200, 1000))
    joined = rows.join({"wide": wide})
    loader = StreamingDataLoader(joined, 4, num_workers=1, multiprocessing_context="spawn", collate_fn=mapped_tables)
    batch, maps = next(iter(loader))
    (file,) = table_files()
    assert np.array_equal(batch, wide[:4])
    assert str(file) in maps
    pickled = pickle.dumps(joined)
    file.unlink()
    assert np.array_equal(pickle.loads(pickled)[5]["wide"], wide[5])


def test_a_side_dataset_joins_at_a_resume_and_only_its_own_data(rows, tmp_path):
    optimize(lambda row: {"text": row["text"].upper()}, rows, tmp_path / "side", num_workers=2)
    before = StreamingDataLoader(rows, 8, shuffle=True)
    before.skip(3)
    after = StreamingDataLoader(rows.join(tmp_path / "side"), 8, shuffle=True)
    after.load_state_dict(before.state_dict())
    for old, new in zip(before, after, strict=True):
        assert new["text"] == [each.upper() for each in old["text"]]
        assert torch.equal(new["x"], old["x"])
    assert rows.select([3, 9]).join(StreamingDataset(tmp_path / "side").select([3, 9]))[1]["text"] == "ROW 9"
    with pytest.raises(HeadraceError, match="made from other data"):
        StreamingDataset(write(tmp_path / "reversed", ROWS[::-1])).join(tmp_path / "side")
    with pytest.raises(HeadraceError, match="made from other data"):
        rows.select([3, 9]).join(StreamingDataset(tmp_path / "side").select([3, 8]))


def test_joins_by_text_keys_data_frames_and_bare_tokens(rows, documents):
    frame = pd.DataFrame({"text": [f"row {n}" for n in range(300)], "score": np.arange(300) / 2}).sample(frac=1)
    assert rows.join(frame, on="text").column("score").tolist() == [n / 2 for n in range(200)]
    names = rows.join({"label": np.uint64([1, 0]), "name": ["rare", "common"]}, on="label")
    assert Counter(names.column("name").tolist()) == {"common": 180, "rare": 20}
    assert_same(documents.join({"weight": np.ones(40)})[3], {"input_ids": TOKENS[3], "weight": np.float64(1)})


def test_nulls_keep_their_masks_in_a_join_and_are_refused_as_keys(tmp_path):
    def table(name, values):
        rows = [{"id": number, "n": each} for number, each in enumerate(values)]
        return StreamingDataset(writers.parquet(tmp_path / f"{name}.parquet", rows))

    main = table("main", [5, None, 7])
    frame = pd.DataFrame({"id": [0.0, 1.0, 2.0], "n": pd.array([None, 2**53 + 1, 8], "Int64")})
    for side in (table("side", [None, 2**53 + 1, 8]), frame):
        joined = main.join(side, on="id")
        batch = next(iter(StreamingDataLoader(joined, 3)))
        assert batch["n_mask"].tolist() == joined.column("n_mask").tolist() == [False, True, True]
        assert (batch["id"].dtype, joined[1]) == (torch.int64, {"id": 1, "n": 2**53 + 1, "n_mask": True})
    assert main.join({"n": [1, 2, 3]})[1] == {"id": 1, "n": 2}
    times = pd.date_range("2026-01-01", periods=3, tz="Etc/GMT-1")
    row = main.join(pd.DataFrame({"at": times, "text": [None, "a", "b"]}))[0]
    assert (row["at"], row["text"]) == (np.datetime64("2025-12-31T23:00"), None)
    for use in (lambda: main.join({"n": [0, 5, 7]}, on="n"), lambda: main.resample(balance="n")):
        with pytest.raises(HeadraceError, match="null or NaN for 1 samples"):
            use()


def test_stand_ins_keep_the_classes_balanced(rows):
    excluded = range(180, 198)
    for view in (rows.exclude(excluded).resample(balance="label"), rows.resample(balance="label").exclude(excluded)):
        rare = [each for each in ids_of(StreamingDataLoader(view, 20)) if each >= 180]
        assert (len(rare) in (99, 100, 101), set(rare)) == (True, {198, 199})


def test_balance_gives_each_class_half_and_other_copies_in_each_pass(rows):
    balanced = rows.resample(balance="label")
    loader = StreamingDataLoader(balanced, 20)
    passes = [ids_of(loader) for _ in range(30)]
    assert {sum(each >= 180 for each in ids) for ids in passes} <= {99, 100, 101}
    assert passes[0] != sorted(passes[0])
    assert set(passes[0]) != set(passes[1])
    assert {each for ids in passes for each in ids} == set(range(200))
    assert [each for batch in StreamingSampler(balanced, 20) for each in batch] == passes[0]
    assert sorted(ids_of(DataLoader(balanced, 10, num_workers=2))) == sorted(passes[0])


def test_a_long_excluded_stretch_gets_many_stand_ins_beside_it(rows, caplog):
    with caplog.at_level(logging.INFO, "headrace"):
        counts = Counter(ids_of(StreamingDataLoader(rows.exclude(range(80, 120)), 10, shuffle=True)))
    assert set(counts) == {*range(80), *range(120, 200)}
    assert max(counts.values()) == 2
    assert all(50 < each < 150 for each, count in counts.items() if count == 2)
    assert "40 samples come again" in caplog.text


def test_what_is_excluded_never_replaces_a_failure_or_gets_written(tmp_path):
    def fails_once(number):
        return 1 // (get_sample_info().index != 0) and number

    numbers = StreamingDataset(write(tmp_path / "a", range(20)), transform=fails_once, on_error="replace")
    for seed in range(5):
        assert set(next(iter(StreamingDataLoader(numbers.exclude(range(5, 20)), 5, seed=seed))).tolist()) == {
            1,
            2,
            3,
            4,
        }
    optimize(int, StreamingDataset(tmp_path / "a").exclude(range(2, 19)), tmp_path / "b", num_workers=2)
    assert list(StreamingDataset(tmp_path / "b")) == [0, 1, 19]


def test_a_trainer_keeps_steps_in_stored_order_and_evaluates_without_the_excluded(tmp_path):
    numbers = StreamingDataset(write(tmp_path, range(24))).exclude([4, 9])
    model, trainer = Recorder(), quiet_trainer(max_epochs=1)
    loader = StreamingDataLoader(numbers, 4)
    trainer.fit(model, loader, StreamingDataLoader(numbers, 4, shuffle=True))
    assert len(model.steps) == 6
    assert not {4, 9} & {each for step in model.steps for each in step}
    assert all({*range(4 * n, 4 * n + 4)} - {4, 9} <= {*step} for n, step in enumerate(model.steps))
    assert torch.cat(model.validated).tolist() == [n for n in range(24) if n not in (4, 9)]
    replay = StreamingDataLoader(numbers, 4)
    replay.load_state_dict(loader.state_dict())
    assert sorted(replay.batch_at(2).tolist()) == model.steps[2]
    plain = [DataLoader(StreamingDataset(tmp_path, topology=Topology(r, 2)).exclude([4, 9]), 1) for r in (0, 1)]
    assert [len(each) for each in plain] == [len(list(each)) for each in plain] == [11, 11]


def test_stratified_and_grouped_splits(rows):
    train, val = train_test_split(rows, [0.8, 0.2], stratify="label")
    assert (np.bincount(train.column("label")).tolist(), np.bincount(val.column("label")).tolist()) == (
        [144, 16],
        [36, 4],
    )
    small = train_test_split(rows, [0.98, 0.01, 0.01], stratify="label")
    assert [np.bincount(each.column("label"))[1] for each in small] == [18, 1, 1]
    assert sorted(np.concatenate([each.column("id") for each in small])) == list(range(200))
    groups = rows.column("id") // 10
    parts = train_test_split(rows, [0.9, 0.1], groups=groups, stratify="label")
    assert not set(parts[0].column("id") // 10) & set(parts[1].column("id") // 10)
    assert [np.bincount(each.column("label")).tolist() for each in parts] == [[160, 10], [20, 10]]
    assert list(map(len, train_test_split(rows, [0.5, 0, 0.25], groups=groups))) == [100, 0, 50]


def test_every_view_survives_a_checkpoint_with_weights_only(rows, documents, tmp_path):
    side = write(tmp_path / "side", [{"id": n, "more": -n} for n in range(200)])
    part = train_test_split(train_test_split(rows, [0.9, 0.1])[0], [0.9, 0.1], stratify="label")[0]
    joined = part.join(side, on="id").join(
        {"note": ["x" * 99] * len(part), "n": np.arange(2 * len(part)).reshape(-1, 2)}
    )
    windows = joined.exclude([5]).windows(3, groups="label")
    blocks = documents.select(range(30)).blocks(16, packing="best_fit").exclude(documents=[2])
    for view in (windows.resample(np.arange(len(windows))), blocks):
        torch.save(view, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert_same(*(list(StreamingDataLoader(each, 4, collate_fn=list)) for each in (loaded, view)))


def test_a_resume_with_another_view_is_refused_and_a_shorter_list_warned_of(rows):
    def resume(before, after):
        StreamingDataLoader(after, 4).load_state_dict(StreamingDataLoader(before, 4).state_dict())

    weights = np.arange(200)
    for before, after in [
        (rows.resample(weights), rows.resample(weights[::-1])),
        (rows, rows.resample(weights)),
        (rows.select(range(9)), rows.select(range(1, 10))),
        (rows.windows(4), rows.windows(4, groups="label")),
    ]:
        with pytest.raises(HeadraceError, match="saved with other data"):
            resume(before, after)
    with pytest.warns(UserWarning, match="trained on again"):
        resume(rows.exclude([1, 2]), rows.exclude([1]))


class Shifted(StreamingDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


MISTAKES = {
    "has no field 'lable'": lambda rows, _: rows.column("lable"),
    "a field's name, len or a function": lambda rows, _: rows.column(3),
    "'text' is neither a number": lambda rows, _: rows.column(len),
    "has 3 rows, and this view": lambda rows, _: rows.join({"a": [1, 2, 3]}),
    "lengths \\[1, 200\\]": lambda rows, _: rows.join({"a": [1], "b": range(200)}),
    "takes a location, a dataset or": lambda rows, _: rows.join(np.arange(200)),
    "lacks 199 values of 'id', such as 1": lambda rows, _: rows.join({"id": [0]}, on="id"),
    "Pass on='id'": lambda rows, _: rows.join(pd.DataFrame({"id": range(200), "score": 0}).iloc[::-1]),
    "reset_index": lambda rows, _: rows.join(pd.DataFrame({"id": range(200), "score": 0}).set_index("id"), on="id"),
    "groups are interleaved": lambda rows, _: rows.windows(4, groups=np.minimum(np.arange(200), 190) % 3),
    "has the 'label' 0 twice": lambda rows, _: rows.join({"label": [0, 0, 1]}, on="label"),
    "can't be compared": lambda rows, _: rows.join({"id": list(map(str, range(200)))}, on="id"),
    "needs fields": lambda rows, tokens: rows.select(range(40)).join(tokens),
    "which a join would ignore": lambda rows, _: rows.join(rows.exclude([1])),
    "Blocks can't be joined": lambda _, tokens: tokens.blocks(8).join({"a": [1]}),
    "one value for each of the 200": lambda rows, _: rows.resample([1, 2]),
    "that of sample 0 is -1": lambda rows, _: rows.resample(np.arange(-1, 199)),
    "null or NaN for 200": lambda rows, _: rows.resample(np.full(200, np.nan)),
    "All the weights are zero": lambda rows, _: rows.resample(np.zeros(200)),
    "must be numbers": lambda rows, _: rows.resample("text"),
    "needs weights, or a key": lambda rows, _: rows.resample(),
    "resampled already": lambda rows, _: rows.resample("id").resample("id"),
    "Call select\\(\\) first": lambda rows, _: rows.resample("id").select([1]),
    "Call windows\\(\\) first": lambda rows, _: rows.resample("id").windows(2),
    "Call train_test_split": lambda rows, _: StreamingDataModule(rows.resample("id"), val_split=0.1).val_dataloader(),
    "no sample 200 for exclude": lambda rows, _: rows.exclude([200]),
    "no sample 40 for documents=": lambda _, tokens: tokens.blocks(8).exclude(documents=[40]),
    "boolean mask of length 200": lambda rows, _: rows.select([1, 2]).exclude([True, False]),
    "Every sample .* is excluded": lambda rows, _: rows.exclude(range(100)).select(range(50)),
    "Every sample of": lambda rows, _: rows.resample("label").exclude(range(180, 200)),
    "no 181 consecutive rows": lambda rows, _: rows.windows(181, groups="label"),
    "Split first": lambda rows, _: train_test_split(rows.windows(2).select([1, 2, 3]), [0.5, 0.5]),
    "into windows already": lambda rows, _: rows.windows(2).windows(2),
    "into blocks already": lambda _, tokens: tokens.blocks(8).blocks(4),
    "is not a document of tokens": lambda rows, _: rows.blocks(8),
    "make no block": lambda _, tokens: tokens.select([0]).blocks(999),
    "does not fit": lambda _, tokens: tokens.blocks(8, packing="best_fit", pad_values=-1),
    "__getitem__ or __len__ of its own": lambda rows, _: Shifted(rows.input_dir).windows(2),
    "repeats samples": lambda rows, _: StreamingDataset(rows.input_dir, subsample=2).windows(2),
    "200 class\\(es\\)": lambda rows, _: train_test_split(rows, [0.5, 0.5], stratify="id"),
    "too few for 3 parts": lambda rows, _: train_test_split(rows, [0.4, 0.3, 0.3], groups="label"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_when_the_view_is_made(rows, documents, message):
    with pytest.raises(HeadraceError, match=message):
        MISTAKES[message](rows, documents)
