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

Share = Callable[[int], tuple[int, bool]]
"""For an input's number: where its share of the inputs stops, and whether that share is this rank's."""

_PASSED_AT_ONCE = 64


@dataclass(frozen=True)
class Span:
    start: int
    items: Sequence[Any]

    @property
    def stop(self) -> int:
        return self.start + len(self.items)

    def cut(self, at: int) -> tuple["Span", "Span"]:
        return Span(self.start, self.items[: at - self.start]), Span(at, self.items[at - self.start :])


class Backlog:
    """An iterator is read once, in order, and only as far as tasks need it."""

    def __init__(self, inputs: Inputs, share: Share) -> None:
        self._items, self._share = inputs.items, share
        self.count = inputs.count
        """None until an iterator has ended."""
        self._drawn = 0
        self._gaps: list[Span] = []

    def pass_over(self, records: Sequence[Record], *, verify: bool) -> list[Record]:
        """Leave out finished inputs. Returns the records before the first whose inputs have changed or are gone."""
        kept: list[Record] = []
        for record in records:
            self.put_back(self._draw(record.start - self._drawn))
            span = self._draw(record.stop - record.start)
            if span.stop != record.stop or (
                verify and digest_of_inputs(span.items, span.start) != record.inputs_digest
            ):
                self.put_back(span)
                break
            kept.append(record)
        return kept

    def remaining(self) -> int | None:
        return None if self.count is None else self.count - self._drawn + sum(len(gap.items) for gap in self._gaps)

    def take(self, length: int, seconds: float) -> Span | None:
        """The first inputs that are this rank's to do: `length` at most, or what a slow iterator gives in time."""
        while self._gaps or self._drawn != self.count:
            start = self._gaps[0].start if self._gaps else self._drawn
            stop, mine = self._share(start)
            stop = min(stop, start + (length if mine else _PASSED_AT_ONCE if self.count is None else stop))
            if self._gaps:
                span, rest = self._gaps.pop(0).cut(stop)
                self.put_back(rest)
            else:
                span = self._draw(stop - start, time.monotonic() + seconds)
            if mine and span.items:
                return span
        return None

    def put_back(self, span: Span) -> None:
        if span.items:
            insort(self._gaps, span, key=lambda each: each.start)

    def _draw(self, length: int, deadline: float = math.inf) -> Span:
        start = self._drawn
        if isinstance(self._items, Iterator):
            items = []
            for item in islice(self._items, length):
                items.append(item)
                if time.monotonic() > deadline:
                    break
            else:
                self.count = start + len(items) if len(items) < length else self.count
            span = Span(start, items)
        else:
            span = Span(start, self._items[start : start + length])
        self._drawn = span.stop
        return span
