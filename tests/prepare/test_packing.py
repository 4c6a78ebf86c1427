import sysconfig
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import HeadraceError, StreamingDataset, TokensLoader, optimize
from headrace.formats.native.chunk import Chunk
from headrace.formats.native.index import read_index
from headrace.formats.native.tokens import TokenEncoding
from headrace.prepare.stages import packing
from headrace.storage.locations import open_store


def stored_blocks(folder):
    """From the stored bytes: each block's documents, and its padding or None. A token is a tuple of its columns."""
    index = read_index(store := open_store(folder))
    size, blocks = index.metadata["packed_block_size"], []
    assert "packed" in index.features
    for info in (index.chunks[number] for number in range(len(index.chunks))):
        assert info.tokens % size == 0
        chunk = Chunk(store, info)
        body = chunk.load(0, chunk.frames)
        tokens = np.frombuffer(body, TokenEncoding.parse(info.encoding).token_type, info.tokens).tolist()
        for start, end in pairwise(np.frombuffer(body[-4 * (info.samples + 1) :], "<u4").tolist()):
            start, stop = start % 2**31, end % 2**31
            assert start // size == (stop - 1) // size
            if start % size == 0:
                blocks.append([[], None])
            if end >= 2**31:
                assert stop % size == 0
                blocks[-1][1] = tokens[start:stop]
            else:
                blocks[-1][0].append(tokens[start:stop])
    return blocks


def chat(item):
    number, length = item
    return {"input_ids": [number * 1000 + place for place in range(length)], "labels": [number] * length}


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(0, 40), max_size=150),
    size=st.integers(1, 16),
    too_long=st.sampled_from(["split", "truncate", "drop"]),
    chunk_bytes=st.sampled_from([1, 300, 10**6]),
)
def test_blocks_hold_whole_documents_whatever_the_workers(tmp_path_factory, lengths, size, too_long, chunk_bytes):
    items = list(enumerate([*lengths, 1]))
    loader = TokensLoader(size, packing="best_fit", too_long=too_long, pad_values={"input_ids": 7, "labels": -100})
    one, other = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("other")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_WINDOW_BLOCKS", 8)
        optimize(chat, items, one, item_loader=loader, num_workers=0)
        optimize(chat, items, other, item_loader=loader, num_workers=3, chunk_bytes=chunk_bytes, compression="zstd")
    expected = []
    for item in items:
        tokens = list(zip(*chat(item).values(), strict=True))
        pieces = [tokens[start : start + size] for start in range(0, len(tokens), size)]
        expected += pieces if len(pieces) < 2 else {"split": pieces, "truncate": pieces[:1], "drop": []}[too_long]
    blocks = stored_blocks(one)
    assert sorted(document for documents, _ in blocks for document in documents) == sorted(expected)
    assert {token for _, padding in blocks for token in padding or ()} <= {(7, -100)}
    assert stored_blocks(other) == blocks
    assert read_index(open_store(one)).segments == read_index(open_store(other)).segments


def test_packed_chats_are_read_back_as_blocks_after_an_append(out):
    loader = TokensLoader(4, packing="best_fit", pad_values={"input_ids": 7, "labels": -100})
    for items in ([(1, 3), (2, 2), (3, 1)], [(4, 1)]):
        optimize(chat, items, out, item_loader=loader, mode="append", num_workers=0)
    blocks = StreamingDataset(out, item_loader=TokensLoader(4))
    assert [(block["input_ids"].tolist(), block["labels"].tolist()) for block in blocks] == [
        ([1000, 1001, 1002, 3000], [1, 1, 1, 3]),
        ([2000, 2001, 7, 7], [2, 2, -100, -100]),
        ([4000, 7, 7, 7], [4, -100, -100, -100]),
    ]


@pytest.mark.parametrize("form", [np.int64, np.uint16, torch.uint8])
@pytest.mark.parametrize(
    ("pads", "padding"), [(None, (0, -100)), ({"input_ids": 7}, (7, -100)), (0, (0, 0)), (5, (5, 5))]
)
def test_labels_are_padded_so_that_the_loss_leaves_the_padding_out(out, form, pads, padding):
    def document(number):
        tokens = torch.full((3,), number, dtype=form) if form is torch.uint8 else np.full(3, number, form)
        return {"input_ids": tokens, "labels": tokens}

    loader = TokensLoader(4, packing="best_fit", pad_values=pads)
    for number in (1, 2):
        optimize(document, [number], out, item_loader=loader, mode="append", num_workers=0)
    assert [(block["input_ids"].tolist(), block["labels"].tolist()) for block in StreamingDataset(out)] == [
        ([number] * 3 + [padding[0]], [number] * 3 + [padding[1]]) for number in (1, 2)
    ]


@pytest.mark.parametrize("too_long", ["split", "truncate", "drop"])
def test_the_summary_counts_the_documents_that_were_too_long(out, caplog, monkeypatch, too_long):
    monkeypatch.setattr(packing, "_WINDOW_BLOCKS", 8)
    items = [(number, 9 if number < 37 else 8) for number in range(50)]
    optimize(chat, items, out, item_loader=TokensLoader(8, packing="best_fit", too_long=too_long), num_workers=3)
    assert f'too_long="{too_long}": 37 of 50.' in caplog.text


def test_wrong_pad_values_on_resuming_cost_no_finished_work(out, notes):
    def pack(pads, mode, fails):
        def fn(number):
            assert number != fails
            return notes.add(number) or np.ones(3, np.uint8)

        optimize(
            fn,
            range(9),
            out,
            item_loader=TokensLoader(4, packing="best_fit", pad_values=pads),
            mode=mode,
            num_workers=0,
        )

    with pytest.raises(HeadraceError, match="AssertionError"):
        pack(0, None, 5)
    with pytest.raises(HeadraceError, match="does not fit"):
        pack(-1, "resume", None)
    pack(7, "resume", None)
    assert (notes.read(), len(stored_blocks(out))) == (list(range(9)), 9)


def test_real_documents_waste_under_one_percent(out):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    documents = [text for file in files for text in file.read_bytes().split(b"\n\n\n")]
    optimize(list, documents, out, item_loader=TokensLoader(2048, packing="best_fit"), num_workers=0)
    blocks = stored_blocks(out)
    padding = sum(len(each or ()) for _, each in blocks)
    assert len(blocks) * 2048 - padding == sum(map(len, documents))
    assert padding < 0.01 * len(blocks) * 2048


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (chat, {"pad_values": {"labels": 0}}, r"a value for each of \['input_ids', 'labels'\]"),
        (list, {"pad_values": {"input_ids": 0}}, "need a single number"),
        (lambda _: np.ones(3, np.uint16), {"pad_values": -100}, "-100 does not fit.*uint16"),
        (chat, {"too_long": "drop"}, "No input gave a sample.*drop.: 1 of 1"),
        (chat, {"too_long": "wrap"}, "too_long must be"),
        (chat, {"pad_values": 0.5}, "A pad value must be"),
        (chat, {"packing": "first_fit"}, "packing must be"),
        (chat, {"block_size": None}, "needs a block_size"),
        (chat, {"packing": None, "pad_values": 3}, "only apply to packing"),
    ],
)
def test_bad_settings_are_named_and_can_be_corrected(out, fn, options, message):
    def pack(function, **changes):
        loader = TokensLoader(**{"block_size": 4, "packing": "best_fit"} | changes)
        optimize(function, [(1, 9)], out, item_loader=loader, num_workers=0)

    with pytest.raises(HeadraceError, match=message):
        pack(fn, **options)
    pack(chat)
    assert len(stored_blocks(out)) == 3
