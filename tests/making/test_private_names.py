"""Each private name of torch that compat/torch.py uses exists, and means what we take it to."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import default_collate, get_worker_info

from headrace.compat import torch as compat


def test_worker_info(monkeypatch):
    monkeypatch.setattr(compat.worker, "_worker_info", None)  # This fails if there is no such name.
    compat.set_worker_info(number=1, count=2, seed=3, dataset="data")
    info = get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "data")


def test_tensor_stacking(monkeypatch):
    functions = compat.collate.default_collate_fn_map
    monkeypatch.setitem(functions, torch.Tensor, functions[torch.Tensor])
    compat.replace_tensor_stacking(len)
    assert default_collate([{"x": torch.ones(1), "y": torch.ones(1).numpy()}] * 3) == {"x": 3, "y": 3}


def test_pinning():
    assert compat.pinned({"x": [SimpleNamespace(pin_memory=lambda: "pinned")]}) == {"x": ["pinned"]}


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_typed_storage():
    rebuild, (untyped, dtype) = compat.reduce_storage(torch.arange(3).storage(), {})
    assert type(untyped) is torch.UntypedStorage
    assert rebuild(untyped, dtype).tolist() == [0, 1, 2]
