"""Keeps a forked worker's garbage collector away from what the worker inherited.

Destroying the parent's garbage can wait for ever on threads that the child lacks, as with a gloo process group. Even
visiting the inherited objects would copy the parent's memory page by page.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Fork inside this. The child runs every library's fork handlers before it can call `set_inherited_aside`."""
    if was_running := gc.isenabled():  # Or another thread may have paused it, and be about to start it again.
        gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def set_inherited_aside() -> None:
    """A worker's first act."""
    gc.freeze()
    gc.enable()
