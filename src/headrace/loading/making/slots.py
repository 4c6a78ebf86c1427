"""Passes objects between processes through slots: nameless files in memory that are used again and again.

torch makes a new shared-memory file for every tensor, and sends its descriptor over a socket. That, and not reading,
limits other loaders. Here a batch is copied into a slot and out again, so it also owns its memory.
"""

import mmap
import os
import pickle
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from headrace.formats.common.tensors import TENSOR_DTYPES, from_tensor, to_tensor

_PLACE_BYTES = 8
# From this size NumPy asks for huge pages, which are ten times cheaper to touch than those of a new bytearray.
_LARGE_BYTES = 1 << 22


class Slot:
    """The two processes must take turns. Both map the file, which only ever grows, so no access can fault.

    | where the sizes are | the pickle | its large buffers | their sizes |
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = memoryview(b"")

    def put(self, value: Any) -> None:
        pieces: list[Any] = []
        large: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (content := buffer.raw()).readonly or len(content) < _LARGE_BYTES:
                return True
            large.append(content)
            return False

        # The pickler passes long bytes and buffers on as they are, so each is copied once.
        _Pickler(SimpleNamespace(write=pieces.append), protocol=5, buffer_callback=stays_inside).dump(value)
        pieces = [pickle.PickleBuffer(each).raw() for each in pieces] + large
        place = _PLACE_BYTES + sum(map(len, pieces))
        pieces = [place.to_bytes(_PLACE_BYTES, "little"), *pieces, pickle.dumps([len(each) for each in large])]
        if (size := place + len(pieces[-1])) > os.fstat(self.descriptor).st_size:
            os.ftruncate(self.descriptor, size + size // 2)
        memory, start = self._mapped(), 0
        for piece in pieces:
            memory[start : start + len(piece)] = piece
            start += len(piece)

    def take(self) -> Any:
        memory = self._mapped()
        place = int.from_bytes(memory[:_PLACE_BYTES], "little")
        sizes = pickle.loads(memory[place:])
        edges = pairwise(accumulate(sizes, initial=place - sum(sizes)))
        large = [np.array(memory[start:stop]).data for start, stop in edges]
        return pickle.loads(memory[_PLACE_BYTES:], buffers=large)

    def close(self) -> None:
        self._memory = memoryview(b"")
        os.close(self.descriptor)

    def _mapped(self) -> memoryview:
        if (size := os.fstat(self.descriptor).st_size) > len(self._memory):
            self._memory = memoryview(mmap.mmap(self.descriptor, size))
        return self._memory


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        plain = type(value) is torch.Tensor and value.device.type == "cpu" and not value.requires_grad
        if plain and value.numel() and (dense := from_tensor(value.contiguous())):
            # Protocol 5 passes a buffer to the slot as it is, and reads it straight into new memory.
            return _rebuild_tensor, (pickle.PickleBuffer(dense[0].data), dense[1], dense[0].shape)
        return NotImplemented


def _rebuild_tensor(content: bytearray | memoryview, dtype: str, shape: tuple[int, ...]) -> Any:
    return to_tensor(np.ndarray(shape, TENSOR_DTYPES[dtype], content), dtype)
