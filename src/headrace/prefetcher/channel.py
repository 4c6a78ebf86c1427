"""The pipe between a training process and its prefetcher, and what comes back through it."""

import pickle
import socket
import struct
from typing import Any, NamedTuple

from headrace.storage.cache.cache import Cache

_SIZE = struct.Struct("<Q")
# A program may have SIGPIPE end it, and a dead prefetcher must not.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Report(NamedTuple):
    """What the prefetcher has done since its last report."""

    counts: dict[str, int]
    requests: list[str]
    """Those that are under way."""
    warnings: list[tuple[Cache, str]]
    idle_after: int | None
    """If it has nothing left to do: how many messages it has handled."""


def send(pipe: socket.socket, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    pipe.sendall(_SIZE.pack(len(data)) + data, _NO_SIGPIPE)


def receive(pipe: socket.socket) -> Any:
    """Raises `EOFError` once the other end is closed."""
    (size,) = _SIZE.unpack(_read(pipe, _SIZE.size))
    return pickle.loads(_read(pipe, size))


def _read(pipe: socket.socket, size: int) -> bytearray:
    data, done = bytearray(size), 0
    while done < size:
        count = pipe.recv_into(memoryview(data)[done:])
        if not count:
            raise EOFError
        done += count
    return data
