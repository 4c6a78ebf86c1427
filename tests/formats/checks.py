"""What the tests of all foreign formats share."""

import hashlib
from pathlib import Path

import numpy as np
import torch

from headrace import StreamingDataLoader, StreamingDataset, Topology
from headrace.formats.reader import Unstacked
from headrace.loading.making.collation import collate
from tests.samples import assert_same


def snapshot(folder):
    """Every file and folder, with its content and time."""
    return {
        path: (path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_mtime_ns)
        for path in [Path(folder), *Path(folder).rglob("*")]
    }


def everything(location, **options):
    """Read as one batch, in an order that jumps between files, and then put back in stored order."""
    source = StreamingDataset(location, **options)._headrace_source
    order = np.random.default_rng(0).permutation(source.count)
    samples = source.read(order)
    return [samples[place] for place in order.argsort()]


def cut(streams, size):
    """Each stream's whole blocks."""
    return [stream[start : start + size] for stream in streams for start in range(0, len(stream) - size + 1, size)]


def marks(streams_of_documents, size):
    """`position_ids` and `document_ids` for each block, worked out token by token."""
    owners = [[n for n, document in enumerate(stream) for _ in document] for stream in streams_of_documents]
    found = []
    for block in cut(owners, size):
        present = sorted(set(block))
        found.append(([at - block.index(n) for at, n in enumerate(block)], [present.index(n) for n in block]))
    return found


def marks_in(blocks):
    return [(block["position_ids"].tolist(), block["document_ids"].tolist()) for block in blocks]


def assert_fast_path_agrees(dataset, *, stacks=()):
    """A batch read field by field equals the collated samples, and the fields in `stacks` came as arrays."""
    source = dataset._headrace_source
    stack = source.read_stacked(np.arange(len(dataset)))
    assert not any(isinstance(stack[key], Unstacked) for key in stacks)
    batch = next(iter(StreamingDataLoader(dataset, batch_size=len(dataset))))
    assert_same(batch, collate([dataset[number] for number in range(len(dataset))]))


class Numbered(StreamingDataset):
    def __getitem__(self, index):
        return index, super().__getitem__(index)


def shuffled_with_resume(location, **options):
    """One epoch on 3 ranks, by fresh datasets after the first step: (index, sample) for all that was read."""
    seen, state = [], None
    for steps in (1, None):
        loaders = [
            StreamingDataLoader(
                Numbered(location, **options),
                batch_size=1,
                shuffle=True,
                drop_last=True,
                collate_fn=list,
                topology=Topology(rank, 3, 1),
            )
            for rank in range(3)
        ]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            for step, batch in enumerate(loader, 1):
                seen += batch
                if step == steps:
                    break
        state = loaders[0].state_dict()
    return seen


def plain(value):
    """Lists in place of arrays and tensors."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value
