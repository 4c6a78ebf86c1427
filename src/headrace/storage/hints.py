"""What a caller knows about a read that can make it cheaper. Hints never change what is read."""

from typing import NamedTuple


class ReadHints(NamedTuple):
    read_around: int = 0
    """How many bytes around a missing frame will be wanted too. A file and a request for each frame cost ten times as
    much as for a megabyte."""
    urgent: bool = False
    """Whether the caller is idle until the read is done. It then fetches only its own frames, into memory, and does
    not wait for the megabytes around them."""
    planned_by: float = 0
    """A `time.monotonic()` until which a prefetcher may still be starting. Until then a reader waits for it to promise
    a missing frame, since guessing at the ranges would cut its large requests into many small ones."""
    may_guess: bool = True
    """False where what lies around a sample may be another node's, or may not be wanted for a long time."""
    is_collated: bool = False
    """Whether the samples are stacked at once, so that they may be views of one array."""

    def around(self, size: int) -> "ReadHints":
        return self._replace(read_around=size if self.may_guess else 0)


NO_HINTS = ReadHints()
