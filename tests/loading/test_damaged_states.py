"""A state with any one value changed is refused on loading, or is a state that works."""

import copy
import json
from itertools import islice

import pytest

from headrace import CombinedStreamingDataset, HeadraceError, ParallelStreamingDataset, StreamingDataLoader

ODD_VALUES = [0, -1, 3, 10**6, 2**63, 10**30, 1.5, float("nan"), None, True, "x", [], [1], {}]
DATASETS = {
    "one": range(50),
    "concatenated": CombinedStreamingDataset([range(20), range(30)]),
    "weighted": CombinedStreamingDataset([range(20), range(5000)], weights=[1, 2], epoch_size=50),
    "parallel": ParallelStreamingDataset([range(50), range(60)], transform=sum),
}


def paths_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths_in(value[key], (*path, key))


def changed(state, path, value):
    state = inner = copy.deepcopy(state)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return state if path == ("sources",) else state | {"sources": json.dumps(state["sources"])}


def saved_state(dataset):
    loader = StreamingDataLoader(dataset, 10, shuffle=True)
    list(islice(loader, 2))
    state = loader.state_dict()
    return state | {"sources": json.loads(state["sources"])}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", DATASETS)
def test_any_one_changed_value(name):
    state, refused = saved_state(DATASETS[name]), 0
    for path in list(paths_in(state))[1:]:
        for value in ODD_VALUES:
            loader = StreamingDataLoader(DATASETS[name], 10, shuffle=True)
            try:
                loader.load_state_dict(changed(state, path, value))
            except HeadraceError:
                refused += 1
                continue
            assert len(loader.batch_at(loader.state_dict()["step"])) == 10, (path, value)
            assert 1 <= len(list(loader)) <= 5, (path, value)
    assert refused > 300


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        (("sources", "sources", 0, "stretches", 0, 3, 2), 0, "window can't be 0"),
        (("offset",), 50, "offset can't be 50"),
        (("epoch",), 1.5, "epoch can't be 1.5"),
        (("sources", "sources", 0, "stretches", 0, 2), 51, "size of"),
    ],
)
def test_the_message_names_the_value(path, value, named):
    with pytest.raises(HeadraceError, match=named):
        StreamingDataLoader(range(50), 10).load_state_dict(changed(saved_state(range(50)), path, value))


@pytest.mark.parametrize("call", ["skip", "batch_at"])
@pytest.mark.parametrize("value", [-1, 1.5, 2**63, "1"])
def test_a_step_out_of_range(call, value):
    with pytest.raises(HeadraceError, match="steps? must be"):
        getattr(StreamingDataLoader(range(50), 10), call)(value)
