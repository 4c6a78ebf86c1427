"""Scripts as LitData's users write them, with only the import changed."""

import inspect
import os
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import headrace as ld
from headrace.errors import HeadraceError
from headrace.streaming import CombinedStreamingDataset, ParallelStreamingDataset, StreamingDataLoader, StreamingDataset
from headrace.streaming.item_loader import ParquetLoader, PyTreeLoader, TokensLoader


@pytest.fixture(scope="module")
def low_and_high(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    ld.optimize(int, range(100), folder / "low", num_workers=0)
    ld.optimize(int, range(1000, 1400), folder / "high", num_workers=0)
    return str(folder / "low"), str(folder / "high")


@pytest.fixture
def low(low_and_high):
    return low_and_high[0]


@pytest.fixture
def both(low_and_high):
    return [StreamingDataset(input_dir=each, shuffle=True) for each in low_and_high]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flat(loader):
    return [number for batch in loader for number in batch.tolist()]


def test_optimize_append_and_merge_with_tuning_arguments():
    def fn(index):
        return index, os.environ["DATA_OPTIMIZER_GLOBAL_RANK"], os.environ["DATA_OPTIMIZER_NUM_WORKERS"]

    ld.optimize(
        fn=fn,
        inputs=list(range(20)),
        output_dir="first",
        num_workers=2,
        chunk_bytes="64MB",
        compression="zstd",
        compression_level="chunk",
        num_downloaders=2,
        num_uploaders=2,
        reorder_files=False,
        keep_data_ordered=True,
        use_checkpoint=True,
        weights=[1] * 20,
        num_nodes=1,
        machine=None,
        storage_options={},
    )
    ld.optimize(fn, list(range(20, 30)), "first", None, None, None, 4, mode="append", num_workers=0)
    ld.optimize(fn, [30], "second", num_workers=0, item_loader=PyTreeLoader())
    ld.merge_datasets(["first", "second"], "merged", 4)
    samples = ld.StreamingDataset("merged")[:]
    assert [index for index, _, _ in samples] == list(range(31))
    assert {count for _, _, count in samples[:20]} == {"2"}
    assert {rank for _, rank, _ in samples[:20]} <= {"0", "1"}
    assert len(list(Path("first").glob("*.chunk"))) >= 1 + 3


def test_optimize_gives_fn_batches():
    ld.optimize(sum, list(range(7)), "sums", batch_size=3, num_workers=0)
    assert list(StreamingDataset("sums")) == [0 + 1 + 2, 3 + 4 + 5, 6]


def test_tokens():
    def tokenize(start):
        yield torch.arange(start, start + 10)

    ld.optimize(tokenize, [0, 10, 20], "tokens", chunk_size=5 * 4, item_loader=TokensLoader(), num_workers=0)
    dataset = StreamingDataset(input_dir="tokens", item_loader=TokensLoader(block_size=4 + 1), drop_last=True)
    loader = StreamingDataLoader(dataset, batch_size=2, pin_memory=False, profile_batches=False, profile_dir=None)
    assert torch.equal(torch.cat(list(loader)), torch.arange(30).view(6, 5))


def test_walk_and_map():
    for name in ("raw/a.txt", "raw/deeper/b.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)

    def shout(path, output_dir):
        Path(os.path.join(output_dir, os.path.basename(path))).write_text(Path(path).read_text().upper())

    inputs = [f"{root}/{name}" for root, _, files in ld.walk("raw", max_workers=32) for name in files]
    ld.map(shout, inputs, "loud", "raw", None, 0, reorder_files=True, error_when_not_empty=False)
    assert {each.read_text() for each in Path("loud").glob("*.txt")} == {"RAW/A.TXT", "RAW/DEEPER/B.TXT"}


def test_dataset_arguments_by_position_mean_what_they_do_by_name(low):
    by_position = StreamingDataset(low, "cache", None, True, True, 7, None, "10GB", 0.5, max_pre_download=4)
    by_name = StreamingDataset(low, shuffle=True, drop_last=True, seed=7, subsample=0.5)
    order = flat(StreamingDataLoader(by_position, batch_size=8))
    assert order == flat(StreamingDataLoader(by_name, batch_size=8)) != sorted(order)
    assert len(order) == 48


def test_session_options_reach_the_store(low, s3_folder):
    options = dict(s3_folder.upload(low).storage_options)
    endpoint = {"endpoint_url": options.pop("endpoint_url")}
    assert StreamingDataset(s3_folder.url, storage_options=options, session_options=endpoint)[99] == 99


def test_parquet_loader():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"a": [1, 2], "b": ["x", "y"]}), "train-0.parquet")
    assert StreamingDataset("train-*.parquet", item_loader=ParquetLoader(low_memory=True))[1] == {"a": 2, "b": "y"}
    assert StreamingDataset("train-*.parquet", item_loader=ParquetLoader(columns=["b"]))[1] == {"b": "y"}


class WithMethod(StreamingDataset):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.factor = 2

    def transform(self, x, *args, **kwargs):
        return x * self.factor


class WithAttribute(StreamingDataset):
    def __init__(self, input_dir):
        super().__init__(input_dir)
        self.transform = [lambda x: x * 4, lambda x: x // 2]


class PassedOn(StreamingDataset):
    def __init__(self, input_dir):
        self.transform = lambda x: x * 2
        super().__init__(input_dir, transform=self.transform)


class CallsItself(WithMethod):
    def __getitem__(self, index):
        return self.transform(super().__getitem__(index))


@pytest.mark.parametrize("kind", [WithMethod, WithAttribute, PassedOn, CallsItself])
def test_a_subclass_transform_applies_once_on_every_path(low, kind):
    dataset, doubled = kind(low), list(range(0, 200, 2))
    assert [dataset[index] for index in range(100)] == list(dataset) == doubled
    assert flat(StreamingDataLoader(dataset, batch_size=10)) == doubled
    assert list(dataset.select([3, 4])) == [6, 8]


def test_attributes_that_scripts_read(low):
    dataset = StreamingDataset(low, shuffle=True)
    loader = StreamingDataLoader(dataset, batch_size=50, backend="thread", ipc_backend="shm", shm_coalesce=True)
    assert (dataset.shuffle, dataset.drop_last, dataset.seed, dataset.input_dir) == (True, True, 42, low)
    assert (loader.current_epoch, dataset.current_epoch) == (0, 1)
    assert [loader.current_epoch for _ in range(2) for _ in loader] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("policy", "passes"), [(None, ("2.50", "0.62")), ("repeat", ("2.50", "0.62")), ("stop", ("1.00", "0.25"))]
)
def test_each_sources_passes_are_logged(policy, passes, both, caplog):
    combined = CombinedStreamingDataset(both, weights=[0.5, 0.5], exhaustion_policy=policy, num_lanes=8)
    with caplog.at_level("INFO", "headrace"):
        drawn = flat(StreamingDataLoader(combined, batch_size=10))
    assert re.search(r"{} over \S*low, {} over \S*high".format(*passes), caplog.text)
    assert sum(number < 1000 for number in drawn) == pytest.approx(100 * float(passes[0]), abs=3)


def test_every_name_and_argument_of_litdata_works_or_gets_advice(low, both):
    litdata = pytest.importorskip("litdata")
    for name in litdata.__all__:
        try:
            getattr(ld, name)
        except AttributeError as error:
            assert "headrace has no" in str(error)  # noqa: PT017
    calls = {"StreamingDataset": low, "StreamingDataLoader": both[0]}
    for name, first in (calls | {"CombinedStreamingDataset": both, "ParallelStreamingDataset": both}).items():
        parameters = inspect.signature(getattr(litdata, name).__init__).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        assert len(getattr(ld, name)(first, **defaults)) in (100, 500)


def test_combined_over_all_gives_every_sample_once(both):
    combined = CombinedStreamingDataset(both, 42, None, True, batching_method="stratified")
    assert sorted(flat(StreamingDataLoader(combined, batch_size=10))) == [*range(100), *range(1000, 1400)]


def test_combined_with_weights_ends_when_the_first_source_does(both):
    combined = CombinedStreamingDataset(datasets=both, seed=42, weights=(0.5, 0.5), iterate_over_all=False)
    drawn = Counter(number < 1000 for number in flat(StreamingDataLoader(combined, batch_size=10)))
    assert drawn.total() == 200
    assert abs(drawn[True] - 100) <= 2


def test_parallel_length_cycles(low):
    cycled = ParallelStreamingDataset([StreamingDataset(low)], length=130)
    assert len(cycled) == 130
    assert [batch.item() for (batch,) in StreamingDataLoader(cycled)] == [*range(100), *range(30)]


def test_parallel_transform_gets_generators_that_repeat(both):
    def transform(samples, rngs):
        return rngs["random"].random() + rngs["numpy"].random() + torch.rand(1, generator=rngs["torch"]).item()

    def draws(seed, batch_size):
        random.seed(batch_size)
        parallel = ParallelStreamingDataset(both, 12, transform=transform, seed=seed)
        return flat(StreamingDataLoader(parallel, batch_size=batch_size))

    assert draws(1, 3) == draws(1, 4) != draws(2, 4)
    assert len(set(draws(1, 3))) == 12


def test_split(low):
    parts = ld.train_test_split(streaming_dataset=StreamingDataset(low), splits=[0.1, 0.2, 0.7], seed=1, shuffle=True)
    assert [len(part) for part in parts] == [10, 20, 70]
    assert sorted(number for part in parts for number in part) == list(range(100))


@pytest.mark.parametrize(
    ("line", "replacement"),
    [
        ("ld.optimize(str, [1], 'out', queue=object())", "iter(queue.get, None)"),
        ("ld.optimize(str, [1], 'out', num_nodes=4)", 'executor="ray"'),
        ("ld.optimize(str, [1], 'out', key_fn=str)", "Store the key as a field"),
        ("ld.optimize(str, [1], 'out', encryption=object())", "bucket's own encryption"),
        ("ld.optimize(str, [1], 'out', compression_level=9)", "zstd:9"),
        ("ld.optimize(str, [1], 'out', input_dir='s3://bucket/raw')", "list_files(url)"),
        ("ld.optimize(str, [1], 'out/{%Y}')", "time.strftime"),
        ("ld.optimize(str, iter([1]), 'out', batch_size=2)", "batches already"),
        ("ld.optimize(str, [1])", "optimized_data"),
        ("ld.map(lambda x, folder, is_last=False: 0, [1], 'out')", "own call"),
        ("ld.map(print, [1], 'out', error_when_not_empty=True)", "Check the folder"),
        ("ld.map(print, [1], 'out', fast_dev_run=True)", "inputs[:10]"),
        ("ld.map(print, [1], 'out', reader=object())", "Open each file in fn"),
        ("ld.StreamingDataset(low, serializers={'mine': 1})", "transform="),
        ("ld.StreamingDataset(low, max_cache_size=0.9)", "100GB"),
        ("ld.StreamingDataset(remote=low, local='cache')", "first argument"),
        ("ld.StreamingDataLoader(both[0], profile_batches=5)", "DataMonitor"),
        ("ld.CombinedStreamingDataset(both, weights=[1, 1], iterate_over_all=True)", "Leave out weights"),
        ("ld.CombinedStreamingDataset(both, weights=[0, 0], iterate_over_all=False)", "above zero"),
        ("ld.CombinedStreamingDataset(both, weights=[1, 1], exhaustion_policy='redistribute')", "starts again"),
        ("ld.CombinedStreamingDataset(both, weights=[1, 1], max_repeats=0)", "epoch_size"),
        ("ld.CombinedStreamingDataset(both, world_size=2, global_rank=0)", "topology="),
        ("ld.CombinedStreamingDataset(both).set_weights([1, 2])", "other weights"),
        ("from headrace import Pipeline", "batch_transform="),
        ("from headrace.streaming.weight_scheduler import LinearWeightScheduler", "other weights"),
        ("ld.ParallelStreamingDataset(both, length=float('inf'))", "large length"),
        ("ld.ParallelStreamingDataset(both, length=5, resume=False)", "select(range(length))"),
        ("ld.ParallelStreamingDataset(both, reset_rngs=True)", "seed a generator"),
        ("ld.train_test_split(both[0], [0.5, 0.5], shuffle=False)", "select(range(start, stop))"),
        ("ld.walk('s3://bucket/raw')", "list_files(url)"),
        ("ld.Image(array=None)", "PIL.Image.fromarray"),
        ("both[0].subset([1])", "select(indices)"),
        ("both[0].state_dict()", "StreamingDataLoader"),
        ("from headrace import optimize, Machine", 'executor="ray"'),
        ("from headrace import StreamingRawDataset", "Give StreamingDataset a pattern"),
        ("from headrace.streaming import Cache", "optimize()"),
        ("from headrace.streaming.resolver import Dir", "cache_dir="),
    ],
)
def test_what_cannot_run_stops_with_its_replacement(low, both, line, replacement):
    with pytest.raises((HeadraceError, ImportError, AttributeError), match=re.escape(replacement)):
        exec(line, {"ld": ld, "low": low, "both": both})
    assert not os.listdir()


def test_typos_and_probes_behave_as_in_any_library(low):
    with pytest.raises(TypeError, match="unexpected keyword argument 'shufle'"):
        StreamingDataset(low, shufle=True)
    with pytest.raises(TypeError, match="multiple values for argument 'cache_dir'"):
        StreamingDataset(low, "a", cache_dir="b")
    assert not hasattr(ld, "Machine")
    assert not hasattr(StreamingDataset(low), "state_dict")
    assert "max_pre_download" not in inspect.signature(StreamingDataset).parameters

    class Faulty(StreamingDataset):
        @property
        def size(self):
            return np.no_such_thing

    with pytest.raises(AttributeError, match="no_such_thing"):
        _ = Faulty(low).size


def test_fabric_can_copy_a_loader_that_was_given_litdata_arguments(low):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", devices=1)

    def train(fabric):
        loader = StreamingDataLoader(StreamingDataset(low), 10, profile_dir="profiles")
        return flat(fabric.setup_dataloaders(loader))

    assert fabric.launch(train) == list(range(100))


def test_inner_modules():
    from headrace.streaming.combined import CombinedStreamingDataset as Combined
    from headrace.streaming.dataset import StreamingDataset as Dataset

    assert (Combined, Dataset) == (ld.CombinedStreamingDataset, ld.StreamingDataset)
