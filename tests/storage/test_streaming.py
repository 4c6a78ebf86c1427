"""Remote datasets through the public API. The answer is always what the same loader gives from a local folder."""

import multiprocessing
import random
import warnings
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from headrace import (
    CombinedStreamingDataset,
    HeadraceError,
    Shuffle,
    StreamingDataLoader,
    StreamingDataset,
    TokensLoader,
    train_test_split,
)
from headrace.errors import HeadraceWarning
from headrace.storage.cache.cache import open_cache
from tests.samples import assert_same, write
from tests.storage.datasets import (
    COUNT,
    NARROW,
    SAMPLE_BYTES,
    batches,
    opened,
    sample,
    stored_bytes,
    wait_for_downloads,
)
from tests.storage.waiting import cache_bytes, wait_until
from tests.storage.web import READ_FAULTS

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("error::headrace.errors.HeadraceWarning")


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write(tmp_path_factory.mktemp("local"), [sample(number) for number in range(COUNT)])


@pytest.fixture(scope="module")
def expected(local):
    return batches(StreamingDataset(local))


@pytest.fixture
def served(local, http_folder, behind_proxy):
    return behind_proxy(http_folder.upload(local))


def test_two_shuffled_epochs_download_the_dataset_once(local, remote_folder, behind_proxy):
    folder, proxy = behind_proxy(remote_folder.upload(local))
    assert batches(opened(folder), epochs=2, num_workers=2) == batches(StreamingDataset(local), epochs=2)
    assert proxy.downloaded == stored_bytes(local)
    proxy.requests.clear()
    assert len(batches(opened(folder), seed=7)) == COUNT // 8
    assert [request.path for request in proxy.requests if "index.headrace" not in request.path] == []


@pytest.mark.parametrize("workers", [0, 2])
def test_the_first_batch_of_large_data_waits_for_no_run(tmp_path, http_folder, behind_proxy, workers):
    data = write(tmp_path / "data", [sample(number) for number in range(3000)], chunk_bytes=1 << 30)
    folder, proxy = behind_proxy(http_folder.upload(data))

    def refuse_runs(request):
        first, last = map(int, request.headers.get("Range", "0-0").removeprefix("bytes=").split("-"))
        return "403" if last - first > 300_000 else None

    def loader(dataset):
        return iter(StreamingDataLoader(dataset, 8, shuffle=True, num_workers=workers))

    local = list(loader(StreamingDataset(data)))
    proxy.choose = refuse_runs
    assert_same(next(loader(opened(folder, cache_dir=tmp_path))), local[0])
    proxy.choose = lambda request: None
    assert_same(list(loader(opened(folder, cache_dir=tmp_path))), local)
    wait_for_downloads()
    proxy.requests.clear()
    next(loader(opened(folder, cache_dir=tmp_path)))
    assert [request.path for request in proxy.requests if "index.headrace" not in request.path] == []


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_token_blocks_and_documents(tmp_path, http_folder, compression):
    documents = [np.arange(number, number + 1 + number * 37 % 900) for number in range(1500)]
    folder = http_folder.upload(write(tmp_path, documents, compression=compression, chunk_bytes=200_000))
    blocks = StreamingDataLoader(opened(folder, item_loader=TokensLoader(100)), 50, shuffle=NARROW, drop_last=False)
    tokens = np.concatenate(documents)
    assert sorted(torch.cat(list(blocks)).tolist()) == sorted(
        tokens[: len(tokens) // 100 * 100].reshape(-1, 100).tolist()
    )
    assert_same(list(opened(folder, cache_dir=tmp_path / "another")), documents)


@pytest.mark.parametrize(
    ("compression", "prefix", "cached"), [(None, "", False), ("zstd", "", True), (None, "local:", True)]
)
def test_local_data_goes_through_the_cache_only_if_compressed_or_on_a_slow_mount(tmp_path, compression, prefix, cached):
    texts = [f"sample {number} " * 500 for number in range(200)]
    data = write(tmp_path / "data", texts, compression=compression)
    loader = StreamingDataLoader(StreamingDataset(f"{prefix}{data}", cache_dir=tmp_path), 10, num_workers=2)
    assert [text for batch in loader for text in batch] == texts
    assert cache_bytes(tmp_path) >= len("".join(texts)) if cached else not cache_bytes(tmp_path)


@pytest.mark.parametrize("shuffle", [False, NARROW])
def test_later_batches_arrive_before_they_are_asked_for(served, tmp_path, shuffle):
    folder, proxy = served
    stream = iter(StreamingDataLoader(opened(folder, cache_dir=tmp_path), 8, shuffle=shuffle))
    next(stream)
    wait_for_downloads()
    proxy.choose = lambda request: "403"
    assert len(list(islice(stream, 20))) == 20


def test_prefetching_crosses_the_end_of_an_epoch(served, tmp_path):
    folder, proxy = served
    loader = StreamingDataLoader(opened(folder, cache_dir=tmp_path), 8, shuffle=NARROW)
    loader.skip(len(loader) - 1)
    assert len(list(loader)) == 1
    wait_for_downloads()
    proxy.choose = lambda request: "403"
    assert len(list(islice(loader, 20))) == 20


def test_many_requests_are_in_flight_and_each_is_for_a_run(served):
    folder, proxy = served
    most = []
    proxy.delay, proxy.choose = 0.2, lambda request: most.append(proxy.in_flight)
    batches(opened(folder), shuffle=Shuffle(lanes=2, window=1, run_bytes="400kB"))
    assert max(most) >= 8
    assert len(proxy.requests) < COUNT * SAMPLE_BYTES / 65536 / 2


def test_indexing_fetches_only_the_frames_of_one_sample(tmp_path, remote_folder, behind_proxy):
    data = write(tmp_path, [sample(number) for number in range(200)], chunk_bytes=1 << 30)
    folder, proxy = behind_proxy(remote_folder.upload(data))
    assert opened(folder)[77] == sample(77)
    assert proxy.downloaded < 3.1 * 65536 < stored_bytes(data) / 5


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_small_split_does_not_download_what_lies_between_its_samples(local, served, shuffle):
    folder, proxy = served
    views = [train_test_split(dataset, [0.98, 0.02])[1] for dataset in (opened(folder), StreamingDataset(local))]
    assert batches(views[0], shuffle=shuffle) == batches(views[1], shuffle=shuffle)
    wait_for_downloads()
    assert proxy.downloaded < stored_bytes(local) / 3


def test_an_overwritten_dataset_is_never_served_from_the_cache(tmp_path, remote_folder):
    for word in ("old", "new"):
        texts = [f"{word} {number}" for number in range(100)]
        assert list(opened(remote_folder.upload(write(tmp_path, texts)))) == texts


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda store, name: store.delete(name), "does not exist. If the dataset was replaced"),
        (lambda store, name: store.write(name, store.read(name)[::-1]), "If it was replaced while it was being read"),
    ],
    ids=["deleted", "rewritten"],
)
def test_a_dataset_that_is_replaced_mid_run_is_an_error_that_names_the_file(tmp_path, remote_folder, change, message):
    dataset = opened(remote_folder.upload(write(tmp_path, [sample(number) for number in range(40)])))
    (name,) = [path.name for path in tmp_path.glob("*.chunk")]
    assert dataset[0] == sample(0)
    change(remote_folder.writable(), name)
    with pytest.raises(HeadraceError, match=f"{remote_folder.url}/{name} .*{message}"):
        dataset[20]


def test_damage_in_a_run_does_not_spoil_its_other_frames(local, served):
    folder, _ = served
    store, name = folder.writable(), min(path.name for path in local.glob("*.chunk"))
    data = bytearray(store.read(name))
    data[500_000] ^= 1
    store.write(name, bytes(data))
    dataset = opened(folder)
    with pytest.raises(HeadraceError, match=f"{name} is damaged: frame 7"):
        list(StreamingDataLoader(dataset, 8))
    assert dataset[30] == sample(30)


def test_a_cache_smaller_than_a_chunk_warns_once_and_gives_the_same_batches(served, expected, tmp_path):
    with pytest.warns(HeadraceWarning, match=r"limited to 0.3 MB.*It needs about [4-9] MB") as caught:
        assert batches(opened(served[0], cache_dir=tmp_path, max_cache_size="300kB"), num_workers=2) == expected
    assert len([each for each in caught if each.category is HeadraceWarning]) == 1
    with open_cache(tmp_path).space.exclusive():
        assert 0 < cache_bytes(tmp_path) <= 300_000


def test_a_cache_that_cannot_be_written_warns_once_and_gives_the_same_batches(served, expected, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(HeadraceWarning, match=r"can't be written.*It needs about [4-9] MB") as caught:
        assert batches(opened(served[0], cache_dir=tmp_path / "file"), num_workers=2) == expected
    assert len([each for each in caught if each.category is HeadraceWarning]) == 1


def test_stored_order_needs_little_room(local, served, tmp_path):
    folder, proxy = served
    dataset = opened(folder, cache_dir=tmp_path, max_cache_size="2MB")
    loaders = (StreamingDataLoader(each, 8) for each in (dataset, StreamingDataset(local)))
    for number, (ours, wanted) in enumerate(zip(*loaders, strict=True)):
        assert ours["data"] == wanted["data"]
        if number % 2 == 0:  # Or else so little data would be read before the prefetcher has started.
            wait_for_downloads()
    assert proxy.downloaded < 1.5 * stored_bytes(local)  # With the start of the next epoch.


@pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
def test_a_local_source_in_a_mixture_is_untouched_even_inside_the_cache_folder(local, served, tmp_path):
    mine = write(tmp_path / "mine", [sample(-number) for number in range(100)])
    before = {path: path.read_bytes() for path in mine.iterdir()}
    options = {"cache_dir": mine, "max_cache_size": "500kB"}

    def mixed(other):
        return CombinedStreamingDataset([StreamingDataset(mine, **options), other], weights=[1, 3], epoch_size=400)

    assert batches(mixed(opened(served[0], **options))) == batches(mixed(StreamingDataset(local)))
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.stragglers
def test_a_chunk_that_is_arriving_slowly_is_not_read_before_it_is_whole(tmp_path, http_folder, behind_proxy):
    samples = [{f"a long key, to make a large head {number}" * 20: sample(number)} for number in range(360)]
    folder, proxy = behind_proxy(http_folder.upload(write(tmp_path, samples, chunk_size=3)))
    dataset = opened(folder)
    proxy.delay = 0.02
    proxy.inject(["cut", "trickle"], 0.05)
    next(iter(StreamingDataLoader(dataset, 1)))
    lasts = list(range(2, 360, 3))
    assert list(DataLoader(dataset.select(lasts), None, collate_fn=dict)) == [samples[number] for number in lasts]


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_workers_start_while_the_parent_is_downloading(local, expected, bucket_folder, behind_proxy, context, tmp_path):
    folder, proxy = behind_proxy(bucket_folder.upload(local))
    proxy.delay = 0.05
    training = opened(folder)
    assert training[5] == sample(5)
    stream = iter(StreamingDataLoader(training, 8, shuffle=NARROW))
    seen = [next(stream)]
    # With a cache that takes nothing, the worker must use the store itself.
    validation = opened(folder, cache_dir=tmp_path, max_cache_size=1).select(range(16))
    got = batches(validation, shuffle=False, num_workers=1, multiprocessing_context=context)
    assert [number for batch in got for number, _ in batch] == list(range(16))
    seen += islice(stream, 3)
    assert [batch["id"].tolist() for batch in seen] == [[number for number, _ in batch] for batch in expected[:4]]


def read_and_compare(dataset, expected):
    warnings.simplefilter("ignore")
    assert batches(dataset) == expected


@pytest.mark.stragglers
def test_readers_that_share_a_cache_survive_faults_and_each_others_deaths(
    local, expected, remote_folder, behind_proxy, tmp_path
):
    folder, proxy = behind_proxy(remote_folder.upload(local))
    dataset = opened(folder, cache_dir=tmp_path, max_cache_size="4MB", storage_options={"stall_seconds": 1})
    dice = random.Random(1)
    proxy.inject(READ_FAULTS, 0.2)

    def start():
        reader = FORK.Process(target=read_and_compare, args=[dataset, expected])
        reader.start()
        return reader

    def let_them_ask(count):
        wait_until(lambda: len(proxy.requests) >= count or not any(reader.is_alive() for reader in readers))

    readers = [start() for _ in range(3)]
    try:
        for _ in range(8):
            let_them_ask(len(proxy.requests) + dice.randrange(1, 25))
            victim = readers.pop(dice.randrange(3))
            victim.kill()
            victim.join()
            assert victim.exitcode in (0, -9)
            readers.append(start())
            with open_cache(tmp_path).space.exclusive():
                assert cache_bytes(tmp_path) <= 4_000_000
        wait_until(lambda: not any(reader.is_alive() for reader in readers), 150)
    finally:
        for reader in readers:
            reader.kill()
    assert [reader.exitcode for reader in readers] == [0, 0, 0]
    assert len({request.fault for request in proxy.requests}) > len(READ_FAULTS) // 2


@pytest.mark.stragglers
@pytest.mark.parametrize("fault", READ_FAULTS)
def test_a_fifth_of_all_requests_fail_and_the_batches_are_the_same(local, expected, remote_folder, behind_proxy, fault):
    folder, proxy = behind_proxy(remote_folder.upload(local))
    dataset = opened(folder, storage_options={"stall_seconds": 1})
    proxy.inject([fault], 0.2)
    assert batches(dataset) == expected
    assert fault in {request.fault for request in proxy.requests}
