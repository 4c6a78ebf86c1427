import json
from itertools import islice

import pytest
import torch

from headrace import (
    CombinedStreamingDataset,
    HeadraceError,
    StreamingDataset,
    StreamingSampler,
    Topology,
    get_sample_info,
)
from headrace.cli import main
from tests.samples import write

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), range(101))


def with_noise(number):
    return number * 1000 + int(torch.randint(100, ())) * 10 + get_sample_info().epoch


def batches_of(loader):
    while True:
        yield from (batch.tolist() for batch in loader)


@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_any_resume_equals_the_unbroken_run(data, options, is_mixed):
    def loader():
        dataset = StreamingDataset(data, shuffle=True, transform=with_noise, topology=Topology(1, 2))
        return StatefulDataLoader(
            CombinedStreamingDataset([dataset], weights=[1]) if is_mixed else dataset, 8, **options
        )

    unbroken, batches, states = loader(), [], []
    for _ in range(4):
        for batch in unbroken:
            batches.append(batch.tolist())
            states.append((len(batches), unbroken.state_dict()))
        states.append((len(batches), unbroken.state_dict()))
    each = len(states) // 4
    assert len({str(batch) for batch in batches}) == len(batches)
    for done, state in [states[number] for number in (2, each + 1, 2 * each - 2, 2 * each - 1)]:
        resumed = loader()
        resumed.load_state_dict(state)
        assert list(islice(batches_of(resumed), len(batches) - done)) == batches[done:]


def test_nothing_is_read_to_get_there(tmp_path):
    def loader(transform):
        return StatefulDataLoader(StreamingDataset(tmp_path, shuffle=True, transform=transform), 1000)

    write(tmp_path, range(20_000))
    first, read = loader(None), []
    batches = batches_of(first)
    list(islice(batches, 29))
    resumed = loader(lambda number: read.append(number) or number)
    resumed.load_state_dict(first.state_dict())
    assert next(iter(resumed)).tolist() == next(batches) == read[:1000]


@pytest.mark.parametrize(
    ("other", "message"), [({"seed": 1}, "seed"), ({"topology": Topology(0, 2)}, "ranks and nodes")]
)
def test_another_set_up_is_refused(data, other, message):
    first, second = (StatefulDataLoader(StreamingDataset(data, shuffle=True, **each), 8) for each in ({}, other))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(HeadraceError, match=f"saved with other (sources and )?{message}.*StreamingDataLoader"):
        next(iter(second))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_resumes_too(workers):
    first, second = (
        StatefulDataLoader(range(50), batch_sampler=StreamingSampler(50, 4), num_workers=workers) for _ in "12"
    )
    batches = batches_of(first)
    list(islice(batches, 15))
    second.load_state_dict(first.state_dict())
    assert list(islice(batches_of(second), 20)) == list(islice(batches, 20))


@pytest.mark.parametrize("workers", [0, 3])
def test_show_finds_the_batches_of_all_ranks(data, workers, tmp_path, capsys):
    datasets = [StreamingDataset(data, shuffle=True, topology=Topology(rank, 2)) for rank in range(2)]
    loaders = [StatefulDataLoader(each, 7, num_workers=workers) for each in datasets]
    steps = [first + second for first, second in islice(zip(*map(batches_of, loaders), strict=True), 20)]
    torch.save({"loader": loaders[1].state_dict()}, tmp_path / "state.pt")
    for step in (0, 7, 8, 19):
        assert main(["show", str(data), "--step", str(step), "--checkpoint", str(tmp_path / "state.pt"), "--json"]) == 0
        assert [each["index"] for each in json.loads(capsys.readouterr().out)["samples"]] == steps[step]


def test_a_copy_of_loose_files_resumes(tmp_path):
    def loader_for(folder):
        folder.mkdir()
        for number in range(12):
            (folder / f"{number}.wav").write_bytes(bytes([number]))
        return StatefulDataLoader(StreamingDataset(f"{folder}/*.wav", shuffle=True), 2)

    next(batches := iter(first := loader_for(tmp_path / "data")))
    (second := loader_for(tmp_path / "copy")).load_state_dict(first.state_dict())
    assert len(rest := list(batches)) == 5
    assert list(second) == rest
