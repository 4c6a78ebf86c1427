"""Runs an iterator in a thread, one item ahead of its consumer."""

import threading
from collections.abc import Generator, Iterator
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_EXIT_SECONDS = 5


class AheadThread:
    """It serves one iterator at a time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None

    def over(self, items: Iterator[T]) -> Generator[T, None, None]:
        """The items, and any error in its turn. If this is dropped, the thread ends after the item that it is on."""
        wanted: SimpleQueue[bool] = SimpleQueue()
        ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def work() -> None:
            try:
                while wanted.get():
                    ready.put((next(items), None))
            except BaseException as error:
                ready.put((None, error))
            finally:
                at_exit.cancel()

        def stop() -> None:
            wanted.put(False)
            thread.join(_EXIT_SECONDS)

        thread = threading.Thread(target=work, name=self._name, daemon=True)
        thread.start()
        self._thread = thread
        # A daemon thread that is inside C++ code when Python exits can abort the process.
        at_exit = Finalize(None, stop, exitpriority=5)
        try:
            wanted.put(True)
            while True:
                item, error = ready.get()
                if isinstance(error, StopIteration):
                    return
                if error:
                    raise error
                wanted.put(True)
                yield item
        finally:
            wanted.put(False)

    def join(self) -> None:
        """Wait until the thread has let go of an iterator that was finished or dropped."""
        if self._thread:
            self._thread.join()
