"""Slots: nameless files in memory through which a worker and its loader pass objects, again and again.

torch makes a new file in /dev/shm for every tensor, and sends its descriptor over a socket. That, and not reading,
limits other loaders. Here a worker collates straight into a slot, and the loader lends it to the training loop.
"""

import pickle
import pkgutil
import struct
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from headrace.compat.torch import reduce_storage
from headrace.formats.common.tensors import TENSOR_DTYPES, from_tensor, to_tensor
from headrace.system.shared_file import SharedFile

_HEAD = struct.Struct("Q")
_ALIGNMENT = 64
# Smaller buffers are copied, so that keeping a batch's labels keeps no slot.
_LARGE_BYTES = 1 << 17
_MOST_STORAGE_PER_BYTE = 4


class Slot(SharedFile):
    """The two processes must take turns.

    | where the table starts | for each value: its large buffers, its pickle | the table of where all those are |
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._end = _HEAD.size
        self._allocated: list[tuple[int, int, int]] = []
        """The address, start and size of each buffer that is already in place for a value that is yet to be put."""

    def allocate(self, size: int) -> memoryview | None:
        """Memory for a part of the next value, which `put` then doesn't copy. None if it is too small to matter."""
        if size < _LARGE_BYTES:
            return None
        start = self._reserve(size)
        view = self.view(start, size)
        self._allocated.append((_address(view), start, size))
        return view

    def put(self, values: Iterable[Any]) -> None:
        """Each is written before the next is made, since the code that makes them may use its memory again."""
        try:
            table = list(map(self._write, values))
            table_start = self._append([pickle.dumps(table)])
            _HEAD.pack_into(self.memory, 0, table_start)
        finally:
            self._end, self._allocated = _HEAD.size, []

    def take(self, *, as_views: bool = False) -> list[Any]:
        """The values that the other process has put. Their large buffers are copies, or views of the slot."""
        self.map_all()
        (table_start,), values = _HEAD.unpack_from(self.memory), []
        for pickle_start, places in pickle.loads(self.memory[table_start:]):
            buffers = [self.view(start, size) for start, size in places]
            buffers = buffers if as_views else [np.array(each).data for each in buffers]
            values.append(pickle.loads(self.memory[pickle_start:], buffers=buffers))
        return values

    def _write(self, value: Any) -> tuple[int, list[tuple[int, int]]]:
        pieces: list[Any] = []
        places: list[tuple[int, int]] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            content = buffer.raw()
            if content.readonly or len(content) < _LARGE_BYTES:
                return True
            places.append((self._start_of(content) or self._append([content]), len(content)))
            return False

        # The pickler passes long bytes and buffers on as they are, so each is copied once.
        _Pickler(SimpleNamespace(write=pieces.append), stays_inside).dump(value)
        # If a later value uses this one's memory again, it gets a copy.
        self._allocated = []
        return self._append([pickle.PickleBuffer(each).raw() for each in pieces]), places

    def _start_of(self, content: memoryview) -> int | None:
        for address, start, size in self._allocated:
            if 0 <= _address(content) - address <= size - len(content):
                return start + _address(content) - address
        return None

    def _append(self, pieces: list[Any]) -> int:
        start = place = self._reserve(sum(map(len, pieces)))
        for piece in pieces:
            self.memory[place : place + len(piece)] = piece
            place += len(piece)
        return start

    def _reserve(self, size: int) -> int:
        start = self._end + -self._end % _ALIGNMENT
        self._end = start + size
        self.make_room(self._end)
        return start


def _address(buffer: memoryview) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


class _Pickler(pickle.Pickler):
    """Gives the memory of tensors to pickle as buffers. They keep their strides and their classes."""

    def __init__(self, file: Any, buffer_callback: Callable[[pickle.PickleBuffer], bool]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._storages: dict[tuple[int, int], Any] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            return _reduce_tensor(value)
        if kind is torch.TypedStorage or kind is torch.UntypedStorage:
            return reduce_storage(value, self._storages)
        if isinstance(value, type) and value.__module__ == "__main__":
            # A spawned worker has a copy of the script's class, which pickle would refuse.
            return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
        return NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not tensor.is_cpu or tensor.requires_grad or tensor.layout != torch.strided or tensor.is_nested:
        return NotImplemented
    dense = from_tensor(tensor) if tensor.is_contiguous() and tensor.numel() else None
    if dense:  # Several times as fast as torch's own way.
        values, dtype = dense
        return _rebuild_tensor, (pickle.PickleBuffer(values.data), dtype, values.shape, values.strides)
    if tensor.untyped_storage().nbytes() > _MOST_STORAGE_PER_BYTE * tensor.nbytes:
        # A crop travels without all that it was cut from.
        return tensor.clone().__reduce_ex__(5)  # type: ignore[no-untyped-call]
    return NotImplemented


def _rebuild_tensor(content: memoryview, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return to_tensor(np.ndarray(shape, TENSOR_DTYPES[dtype], content, 0, strides), dtype)
