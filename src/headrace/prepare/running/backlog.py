"""The inputs that no task has finished or taken yet."""

import math
import time
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from headrace.prepare.inputs.fingerprint import digest_of_inputs
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.output.journal import Record

FindShare = Callable[[int], tuple[int, bool]]
"""For an input's number: where its share of the inputs stops, and whether that share is this rank's."""

MAX_INPUT_BYTES = 64_000_000

_PASSED_AT_ONCE = 64


@dataclass(frozen=True)
class InputSlice:
    start: int
    items: Sequence[Any]

    @property
    def stop(self) -> int:
        return self.start + len(self.items)

    def cut(self, at: int) -> tuple["InputSlice", "InputSlice"]:
        return InputSlice(self.start, self.items[: at - self.start]), InputSlice(at, self.items[at - self.start :])


class Backlog:
    """An iterator is read once, in order, and only as far as tasks need it."""

    def __init__(self, inputs: Inputs, share: FindShare) -> None:
        self._items, self._copier, self._share = inputs.items, inputs.copier, share
        self.count = inputs.count
        """None until an iterator has ended."""
        self._drawn = 0
        self._gaps: list[InputSlice] = []

    def pass_over(self, records: Sequence[Record], *, verify: bool) -> list[Record]:
        """Leave out finished inputs. Returns the records before the first whose inputs have changed or are gone."""
        kept: list[Record] = []
        for record in records:
            self.put_back(self._draw(record.start - self._drawn))
            part = self._draw(record.stop - record.start)
            if part.stop != record.stop or (verify and not _unchanged(part, record)):
                self.put_back(part)
                break
            kept.append(record)
        return kept

    def remaining(self) -> int | None:
        return None if self.count is None else self.count - self._drawn + sum(len(gap.items) for gap in self._gaps)

    def take(self, length: int, seconds: float) -> InputSlice | None:
        """The first inputs that are this rank's to do: `length` at most, or what a slow iterator gives in time."""
        while self._gaps or self._drawn != self.count:
            start = self._gaps[0].start if self._gaps else self._drawn
            stop, mine = self._share(start)
            stop = min(stop, start + (length if mine else _PASSED_AT_ONCE if self.count is None else stop))
            if self._gaps:
                part, rest = self._gaps.pop(0).cut(stop)
                self.put_back(rest)
            else:
                part = self._draw(stop - start, time.monotonic() + seconds)
            if mine and part.items:
                return part
        return None

    def put_back(self, part: InputSlice) -> None:
        if part.items:
            insort(self._gaps, part, key=lambda each: each.start)

    def _draw(self, length: int, deadline: float = math.inf) -> InputSlice:
        start = self._drawn
        if isinstance(self._items, Iterator):
            items, copier = [], self._copier
            full = math.inf if deadline == math.inf else copier.nbytes + MAX_INPUT_BYTES
            for item in islice(self._items, length):
                items.append(item)
                if time.monotonic() > deadline or copier.nbytes > full:
                    break
            else:
                self.count = start + len(items) if len(items) < length else self.count
            part = InputSlice(start, items)
        else:
            part = InputSlice(start, self._items[start : start + length])
        self._drawn = part.stop
        return part


def _unchanged(part: InputSlice, record: Record) -> bool:
    if digest_of_inputs(part.items, part.start, quick=True) == record.quick_digest:
        return True
    return digest_of_inputs(part.items, part.start) == record.inputs_digest
