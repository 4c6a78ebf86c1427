"""Messages between two processes, each of which may carry an open file."""

import errno
import os
import socket
import struct
import weakref
from contextlib import suppress
from typing import Any

_MOST_BYTES_AT_ONCE = 1 << 20
_SIZE = struct.Struct("Q")
_DESCRIPTOR = struct.Struct("i")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end. It is closed when it is dropped, so one thread may hang up while another is still reading."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever default timeout the program has set.
        self._end = end
        weakref.finalize(self, end.close).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (self._end,)

    @staticmethod
    def pair() -> tuple["Channel", "Channel"]:
        first, second = socket.socketpair()
        return Channel(first), Channel(second)

    def fileno(self) -> int:
        return self._end.fileno()

    def send(self, message: bytes = b"", descriptor: int | None = None) -> bool:
        """False if the other end is gone."""
        content = _SIZE.pack(len(message)) + message
        files = [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor))]
        try:
            sent = self._end.sendmsg([content], files, _NO_SIGPIPE)
            if sent < len(content):
                self._end.sendall(content[sent:], _NO_SIGPIPE)
        except ConnectionError:
            return False
        return True

    def receive(self) -> tuple[bytes, int | None] | None:
        """A message and the descriptor that came with it, or None if the other end is gone."""
        try:
            start, descriptors, flags, _ = socket.recv_fds(self._end, _SIZE.size, 1)
            (size,) = _SIZE.unpack(self._completed(start, _SIZE.size))
            message = self._completed(b"", size)
        except (EOFError, ConnectionError):
            return None
        if flags & socket.MSG_CTRUNC:  # The kernel has dropped the file.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not descriptors:
            return message, None
        os.set_inheritable(descriptors[0], False)
        return message, descriptors[0]

    def hang_up(self) -> None:
        """End the conversation for both sides, whichever forked processes hold copies of the ends."""
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Give up this process's copy of the end."""
        self._end.close()

    def _completed(self, start: bytes, size: int) -> bytes:
        parts, missing = [start], size - len(start)
        while missing:
            parts.append(self._end.recv(min(missing, _MOST_BYTES_AT_ONCE)))
            if not parts[-1]:
                raise EOFError
            missing -= len(parts[-1])
        return b"".join(parts)
