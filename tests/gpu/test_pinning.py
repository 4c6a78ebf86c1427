from dataclasses import dataclass

import pytest
import torch

from headrace import StreamingDataLoader
from tests.making.datasets import Computed
from tests.topology.ranks import in_process

COUNT = 24


def loader_of(workers, **options):
    dataset = Computed(COUNT, lambda index: {"x": torch.full((500_000,), index), "id": index})
    return StreamingDataLoader(dataset, 1, num_workers=workers, pin_memory=True, **options)


@dataclass
class Boxed:
    content: torch.Tensor

    def pin_memory(self):
        return Boxed(self.content.pin_memory())


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_and_reach_the_gpu_whole(workers):
    def train():
        torch.zeros(1, device="cuda")  # So the workers are forked from a process that uses CUDA.
        moved = []
        for batch in loader_of(workers):
            assert batch["x"].is_pinned()
            assert batch["id"].is_pinned()
            moved.append(batch["x"].to("cuda", non_blocking=True))
        return [each.unique().tolist() for each in moved]

    assert in_process(train) == [[index] for index in range(COUNT)]


def test_a_batch_type_pins_itself():
    def train():
        torch.zeros(1, device="cuda")
        return [each.content.is_pinned() for each in loader_of(1, collate_fn=lambda samples: Boxed(samples[0]["x"]))]

    assert in_process(train) == [True] * COUNT


@pytest.mark.parametrize("workers", [0, 2])
def test_a_look_before_training_leaves_cuda_to_a_forked_rank(workers):
    def rank(loader):
        torch.zeros(1, device="cuda")
        return all(batch["x"].is_pinned() for batch in loader)

    def launcher():
        loader = loader_of(workers)
        next(iter(loader))
        return torch.cuda.is_initialized(), in_process(rank, loader)

    assert in_process(launcher) == [False, True]


def test_pinning_touches_only_the_ranks_own_gpu(gpus):
    if gpus < 2:
        pytest.skip("It needs two GPUs.")

    def train():
        torch.cuda.set_device(1)
        torch.zeros(1, device="cuda")
        assert all(batch["x"].is_pinned() for batch in loader_of(1))
        return [torch._C._cuda_hasPrimaryContext(index) for index in range(2)]

    assert in_process(train) == [False, True]
