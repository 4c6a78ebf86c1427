from collections import OrderedDict, namedtuple
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from headrace import CombinedStreamingDataset, HeadraceError, PadCollate, StreamingDataLoader, StreamingDataset
from tests.samples import assert_same, write

Pair = namedtuple("Pair", "x y")
ODD = 2**24 + 1  # The first integer that float32 lacks.
COLLATORS = pytest.mark.parametrize("collate_fn", [None, PadCollate()], ids=["default", "PadCollate"])


def batch_of(samples, collate_fn=None):
    return next(iter(StreamingDataLoader(samples, len(samples), collate_fn=collate_fn)))


def test_a_tables_cells_keep_their_values_and_widths():
    columns = {
        "text": [None, "a"],
        "nothing": [None, None],
        "price": [Decimal("0.1"), None],
        "day": np.array(["2026-01-01", "NaT"], "datetime64[D]"),
        "span": np.array([[1, 2], [3, 4]], "timedelta64[ns]"),
        "weight": np.array([0.5, 2], np.float32),
    }
    (batch,) = StreamingDataLoader([{name: each[row] for name, each in columns.items()} for row in range(2)], 2)
    assert_same(batch, columns | {"weight": torch.tensor([0.5, 2])})


@COLLATORS
@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"a": 1}, {"a": 2, "b": 3}], "'b' is in sample 1 of the list dataset, but not in sample 0 of"),
        ([{"a": 1}, {"a": 1}, {"b": 3}], "'a' is in sample 0 of .* but not in sample 2 of"),
        ([[Pair(0, {"a": 1})], [Pair(0, OrderedDict(a=1, b=2))]], r"sample\[0\]\[1\] .* 'b' is in sample 1"),
        ([{"a": (1, 2)}, {"a": (1, 2, 3)}], r"sample\['a'\] .* shape varies.*\(2,\) in sample 0.*\(3,\) in sample 1"),
        ([{"a": "1"}, {"a": 1}], r"sample\['a'\] .* str in sample 0 .* int in sample 1"),
        ([{"a": 1.5}, {"a": None}], "float in sample 0 .* NoneType in sample 1"),
        ([0.5, 2**53 + 1], "int64 in sample 1 .* float64 in sample 0 .* no dtype holds both"),
        ([np.array([-1]), np.array([2**63], "u8")], "uint64 in sample 1 .* no dtype holds both"),
        ([np.datetime64("2500-01-01"), np.datetime64(1, "ns")], r"\[D\] in sample 0 .* no dtype holds both"),
        ([np.timedelta64(1, "s"), 1], "dtype varies"),
        ([None, None], "it is a NoneType"),
        (["a", None], "it is a NoneType in sample 1"),
    ],
)
def test_samples_that_disagree_are_named(samples, message, collate_fn):
    with pytest.raises(HeadraceError, match=message):
        batch_of(samples, collate_fn)


@COLLATORS
def test_messages_name_the_sources_and_stored_samples(collate_fn, tmp_path):
    for number, row in enumerate([{"a": [0, 1]}, {"a": [2], "b": [3]}]):
        parquet.write_table(pa.table(row), tmp_path / f"{number}.parquet")
    with pytest.raises(HeadraceError, match="'b' is in sample 2 of .*, but not in sample 1 of"):
        batch_of(StreamingDataset(tmp_path).select([1, 2]), collate_fn)
    chats = StreamingDataset(write(tmp_path / "chats", [{"ids": np.arange(4)}]), name="chats")
    web = StreamingDataset(write(tmp_path / "web", [np.arange(4)]), name="web")
    with pytest.raises(HeadraceError, match="dict in sample 0 of 'chats' .* ndarray in sample 0 of 'web'"):
        batch_of(CombinedStreamingDataset([chats, web]), collate_fn)


@COLLATORS
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([ODD, 0.1], torch.float64),
        ([True, 2], torch.int64),
        ([np.float32(0.5), ODD], torch.float64),
        ([np.uint8(200), np.int8(-1)], torch.int16),
        ([np.array([ODD], "i4"), np.array([0.5], "f4")], torch.float64),
        ([np.array([2**60 + 1], "u8"), np.array([-1])], torch.int64),
        ([torch.tensor([0.5], dtype=torch.bfloat16), torch.tensor([257], dtype=torch.int16)], torch.float32),
        ([torch.tensor(0.5), ODD], torch.float64),
    ],
)
def test_numbers_of_different_types_are_widened(values, dtype, collate_fn):
    batch = batch_of([{"pair": Pair(each, 0)} for each in values], collate_fn)["pair"][0]
    assert (batch.dtype, batch.tolist()) == (dtype, [getattr(each, "tolist", lambda x=each: x)() for each in values])


def test_padding_changes_no_value():
    assert PadCollate()([[1, 0, ODD], [0.5, 0.9], []]).tolist() == [[1, 0, ODD], [0.5, 0.9, 0], [0, 0, 0]]
    assert PadCollate()([np.array([1, 2], "u1"), [np.int64(300)]]).tolist() == [[1, 2], [300, 0]]
    assert PadCollate()([[], torch.ones(1)]).dtype == torch.float32
    with pytest.raises(HeadraceError, match="no dtype holds both"):
        PadCollate()([[2**53 + 1, 0.5]])


@pytest.mark.parametrize(
    ("pad_values", "dtype", "padding"),
    [(None, "i4", -100), (None, "u1", -100), ({"ids": 7}, "i8", -100), (0, "u1", 0), ({"labels": 0}, "i8", 0)],
)
def test_the_loss_leaves_padded_labels_out(pad_values, dtype, padding):
    pad = PadCollate(pad_values, multiple_of=2)
    assert pad([{"ids": [5], "labels": np.array([5], dtype)}])["labels"].tolist() == [[5, padding]]
    assert PadCollate(multiple_of=2)([{"labels": [0.5]}])["labels"].tolist() == [[0.5, 0]]


def test_limits_axes_and_lengths_by_field():
    samples = [{"mel": np.ones((2, 5)), "labels": [1, 2, 3], "id": 0}, {"mel": np.ones((2, 4)), "labels": [4], "id": 1}]
    batch = PadCollate(max_length={"labels": 2}, axis={"mel": -1}, lengths=True)(samples)
    assert {key: each.tolist() for key, each in batch.items()} == {
        "mel": [[[1] * 5] * 2, [[1, 1, 1, 1, 0]] * 2],
        "mel_lengths": [5, 4],
        "labels": [[1, 2], [4, -100]],
        "labels_lengths": [2, 1],
        "id": [0, 1],
    }
    assert PadCollate(lengths=True)(samples[:1]).keys() == batch.keys()
    assert_same(PadCollate(lengths=True)([[1, 2], [3]]), (torch.tensor([[1, 2], [3, 0]]), torch.tensor([2, 1])))
    assert PadCollate(max_length=1)([{"ids": [1, 2], "labels": [3, 4]}])["labels"].tolist() == [[3]]
    for options, message in [
        ({"max_length": 4, "axis": -1}, r"would cut sample\['mel'\].*max_length=\{field: 4\}"),
        ({}, r"sample\['mel'\] .* shape varies.*axis="),
        ({"axis": 1}, r"sample\['labels'\] has no axis 1"),
        ({"axis": -1, "max_length": {"label": 2}}, r"max_length names \['label'\]"),
        ({"max_length": {"labels": 0}}, "max_length must be"),
    ]:
        with pytest.raises(HeadraceError, match=message):
            PadCollate(**options)(samples)
    with pytest.raises(HeadraceError, match="adds the field 'a_lengths'"):
        PadCollate(lengths=True)([{"a": [1], "a_lengths": 1}])


@pytest.mark.filterwarnings("error")
def test_a_fields_list_of_lists_is_padded_as_an_array():
    """Hugging Face's datasets give a feature of two dimensions in that form."""
    pad = PadCollate(-1)
    even = pad([{"boxes": [[1, 2], [3, 4]]}, {"boxes": [[5, 6], [7, 8]]}])
    assert even["boxes"].tolist() == [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
    uneven = pad([{"boxes": [[0.5, 2]]}, {"boxes": []}, {"boxes": [[5, 6], [7, 8]]}])
    assert uneven["boxes"].tolist() == [[[0.5, 2], [-1, -1]], [[-1, -1], [-1, -1]], [[5, 6], [7, 8]]]
    with pytest.raises(HeadraceError, match="'choices'.*lists of uneven length in sample 1.*make it a tuple"):
        pad([{"choices": [[1], [2]]}, {"choices": [[1], [2, 3]]}])
    first, second = pad([{"choices": ([1], [2])}, {"choices": ([1], [2, 3])}])["choices"]
    assert (first.tolist(), second.tolist()) == ([[1], [1]], [[2, -1], [2, 3]])
    assert pad([np.frombuffer(b"ab", np.int8), np.frombuffer(b"c", np.int8)]).tolist() == [[97, 98], [99, -1]]


def test_flipped_arrays_are_padded():
    flipped = [np.arange(2 * length).reshape(length, 2)[::-1, ::-1] for length in (1, 2)]
    assert PadCollate()(flipped).tolist() == [[[1, 0], [0, 0]], [[3, 2], [1, 0]]]
