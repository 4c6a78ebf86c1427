"""What every format must do under a loader."""

import logging
import pickle
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import HeadraceError, StreamingDataLoader, StreamingDataset, TokensLoader
from headrace.storage.stores.local import LocalStore
from tests.formats import writers
from tests.formats.catalogue import FORMATS
from tests.formats.checks import everything
from tests.samples import assert_same

PLAIN_PARQUET = {"compression": "none", "use_dictionary": False, "write_statistics": False}


def location_of(folder, url):
    """A web server can't be listed."""
    return url if (folder / "index.json").exists() else f"{url}/{min(folder.iterdir()).name}"


@pytest.mark.parametrize("name", FORMATS)
def test_after_a_hint_nothing_is_left_to_download(tmp_path, http_folder, behind_proxy, caplog, name):
    caplog.set_level(logging.DEBUG, "headrace")
    write, loader = FORMATS[name]
    write(tmp_path)
    loader = loader and TokensLoader(loader.block_size)
    remote, proxy = behind_proxy(http_folder.upload(tmp_path))
    source = StreamingDataset(location_of(tmp_path, remote.url), item_loader=loader)._headrace_source
    before = set(threading.enumerate())
    assert source.reader.wants_hints
    source.reader.expect(np.array([1, 0, source.count]), np.array([source.count, 1, source.count]))
    while working := [each for each in threading.enumerate() if each.name == "headrace" and each not in before]:
        working[0].join()
    proxy.requests.clear()
    assert_same(source.read(np.arange(source.count)), everything(tmp_path, item_loader=loader))
    assert [each.path for each in proxy.requests if each.headers["Range"] != "bytes=0-0"] == []
    assert "failed" not in caplog.text


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.filterwarnings("ignore:The cache at")
def test_a_pickled_reader_reads_the_same_with_a_cache_that_holds_nothing(tmp_path, name):
    write, loader = FORMATS[name]
    write(tmp_path)
    source = StreamingDataset(tmp_path, item_loader=loader, max_cache_size=1)._headrace_source
    ids = np.arange(source.count)
    source.reader.expect(ids[:1], ids[:1] + 1)
    assert_same(pickle.loads(pickle.dumps(source)).read(ids), everything(tmp_path, item_loader=loader))


def _same_sizes(folder, kind, seed):
    tokens = np.random.default_rng(seed).integers(300, 30_000, (6, 8)).astype("uint16")
    writes = {
        "flat": lambda: writers.llmc(folder / "a.bin", tokens.ravel()),
        "megatron": lambda: writers.megatron(folder / "a", [list(tokens)], code=8),
        "litdata": lambda: writers.litdata(folder, list(tokens), tokens=True, chunk_size=100),
        "parquet": lambda: writers.parquet(folder / "a.parquet", [{"ids": row} for row in tokens], **PLAIN_PARQUET),
        "tar": lambda: writers.tar(folder / "a.tar", [{"__key__": str(n), "npy": row} for n, row in enumerate(tokens)]),
        "mds": lambda: writers.mds(folder, [each | {"id": seed} for each in writers.mds_samples(6)]),
        "mds hashed": lambda: writers.mds(
            folder, [each | {"id": seed} for each in writers.mds_samples(6)], hashed=True
        ),
    }
    writes[kind]()
    item_loader = TokensLoader(4) if kind in ("flat", "litdata", "parquet") else None
    return StreamingDataLoader(StreamingDataset(folder, item_loader=item_loader), collate_fn=list)


@pytest.mark.parametrize("kind", ["flat", "megatron", "litdata", "parquet", "tar", "mds", "mds hashed"])
def test_a_resume_tells_a_copy_from_other_data_of_the_same_names_and_sizes(tmp_path, kind):
    first, copy, other = (_same_sizes(tmp_path / name, kind, seed) for name, seed in [("a", 0), ("b", 0), ("c", 1)])
    batches = iter(first)
    next(batches)
    copy.load_state_dict(state := first.state_dict())
    assert_same(list(copy), list(batches))
    with pytest.raises(HeadraceError, match="same names and sizes, but other contents"):
        other.load_state_dict(state)


def test_many_parquet_files_reopen_without_their_footers_and_weigh_little_in_a_worker(tmp_path, monkeypatch):
    def opened():
        read.clear()
        return StreamingDataset(tmp_path)

    def add(number):
        pq.write_table(pa.table({"id": [2 * number, 2 * number + 1]}), tmp_path / f"part-{number:04}.parquet")

    read, real = set(), LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda self, name, *a, **k: read.add(name) or real(self, name, *a, **k))
    for number in range(1, 1500):
        add(number)
    assert len(opened()) == 2998
    assert len(opened()) == 2998
    assert not [name for name in read if name.endswith(".parquet")]
    add(0)
    dataset = opened()
    assert 0 < len(read) < 750
    sent = pickle.dumps(dataset)
    assert len(sent) < 1500 * 150
    assert [int(row["id"]) for row in pickle.loads(sent)[2990:]] == list(range(2990, 3000))
