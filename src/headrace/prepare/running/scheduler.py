"""Cuts the inputs into tasks and keeps every worker supplied.

A task's length follows from the last task: it should take a small part of the time that the job has run, so that a
kill loses little, and fill whole chunks if it can.
"""

import math
import time
from collections import Counter
from collections.abc import Callable

from headrace.errors import HeadraceError, log, warn
from headrace.prepare.inputs.given import describe_input
from headrace.prepare.output.journal import Record
from headrace.prepare.running.backlog import MAX_INPUT_BYTES, Backlog, InputSlice
from headrace.prepare.running.pool import Death, Pool
from headrace.prepare.running.tasks import Assignment, Outcome, Task
from headrace.prepare.stages.transfers import AHEAD_FILES, remote_files
from headrace.system.progress import progress_bar

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.5, 600
_TASKS_IN_ELAPSED_TIME = 8
_OVERRUN = 1.5
_GROWTH = 8
_MAX_INPUTS = 1 << 20
_MAX_DRAWN_INPUTS = 1 << 16  # Those of an iterator are held in memory until their task ends.
_FULLNESS = 0.97  # Of a task's last chunk. Aiming for all of it would often spill a few samples into another.
_POLL_SECONDS = 0.2
_CHECK_SECONDS = 5
_QUIET_SECONDS = 60
_MAX_LOSSES = 3


class Scheduler:
    def __init__(
        self,
        assignment: Assignment,
        backlog: Backlog,
        pool: Pool,
        *,
        on_record: Callable[[Record], None],
        check: Callable[[], None],
    ) -> None:
        """`on_record` sees each finished task and `check` is called every few seconds. Either may raise."""
        self._assignment, self._backlog, self._pool = assignment, backlog, pool
        self._on_record, self._check = on_record, check
        self._running: dict[int, InputSlice] = {}
        self._reserved: dict[int, InputSlice] = {}
        self._length, self._seconds_each = 1, math.inf
        self._deaths: Counter[int] = Counter()
        self._fatal: dict[int, str] = {}
        self._warned: set[str] = set()
        self._began = time.monotonic()
        self._done = self._samples = 0

    def run(self, label: str | None, done: int, total: int | None) -> None:
        """The arguments are for the progress bar. Without a label there is none."""
        self._done = done
        with progress_bar(label, total, " inputs", done=done) as bar:
            checked = moved = time.monotonic()
            quiet_seconds, shown = _QUIET_SECONDS, done
            while self._supply():
                for slot, result in self._pool.wait(_POLL_SECONDS):
                    part = self._running.pop(slot)
                    if isinstance(result, Death):
                        self._handle_death(part, result)
                    else:
                        self._accept(part, result)
                now = time.monotonic()
                if self._samples:
                    bar.set_postfix_str(f"{self._samples:,} samples", refresh=False)
                if step := self._done + self._under_way() - shown:
                    moved, quiet_seconds, shown = now, _QUIET_SECONDS, shown + step
                bar.update(step)
                if now - moved > quiet_seconds:
                    log.info(f"No input has finished for {now - moved:.0f} s. Waiting for {self._awaited()}.")
                    quiet_seconds *= 2
                if now - checked > _CHECK_SECONDS:
                    self._check()
                    checked = now

    def _supply(self) -> bool:
        """Give each idle worker a task. Returns whether anything is left to wait for."""
        for slot in self._pool.idle(set(self._running)):
            part = self._reserved.pop(slot, None) or self._take()
            if part is None and self._reserved:
                part = self._reserved.pop(next(iter(self._reserved)))
            if part is None:
                break
            upcoming = []
            # A worker can only fetch ahead if it knows its next task.
            if remote_files(part.items[-1:]) and (following := self._take()):
                self._reserved[slot] = following
                upcoming = remote_files(following.items[:AHEAD_FILES])
            fatal = {number: how for number, how in self._fatal.items() if part.start <= number < part.stop}
            seconds = self._target_seconds() * _OVERRUN
            self._running[slot] = part
            self._pool.submit(
                slot, Task(start=part.start, items=part.items, seconds=seconds, upcoming=upcoming, fatal=fatal)
            )
        return bool(self._running or self._reserved) or self._backlog.remaining() != 0

    def _take(self) -> InputSlice | None:
        length, remaining = self._length, self._backlog.remaining()
        if remaining is not None and self._pool.size > 1:
            # Tasks shrink towards the end, so that workers finish together. In the last moments that only makes crumbs.
            if remaining * self._seconds_each < _SHORTEST_SECONDS:
                remaining += sum(len(part.items) for part in self._running.values()) - self._under_way() + 1
            length = min(length, max(remaining // self._pool.size, 1))
        part = self._backlog.take(length, self._target_seconds())
        if part is None:
            return None
        # An input that may have killed a worker runs alone, which settles the matter.
        if suspects := [number for number in self._deaths if part.start <= number < part.stop]:
            part, rest = part.cut(max(min(suspects), part.start + 1))
            self._backlog.put_back(rest)
        return part

    def _under_way(self) -> int:
        """The inputs that running tasks have got through."""
        return sum((self._pool.current(slot) or part.start) - part.start for slot, part in self._running.items())

    def _target_seconds(self) -> float:
        elapsed = time.monotonic() - self._began
        return min(max(elapsed / _TASKS_IN_ELAPSED_TIME, _SHORTEST_SECONDS), _LONGEST_SECONDS)

    def _accept(self, part: InputSlice, outcome: Outcome) -> None:
        for kind, message in outcome.warnings.items():
            if kind not in self._warned:
                self._warned.add(kind)
                warn(message)
        if outcome.error is not None or (record := outcome.record) is None:
            raise HeadraceError(outcome.error)
        self._on_record(record)
        self._backlog.put_back(part.cut(record.stop)[1])
        count = record.stop - record.start
        self._done += count
        self._samples += record.written.count
        each = max(outcome.seconds / count, outcome.last_seconds if record.stop < part.stop else 0, 1e-9)
        self._seconds_each = each
        length = min(
            self._target_seconds() / each,
            max(count * _GROWTH, self._length),
            count * MAX_INPUT_BYTES / (outcome.input_bytes + 1),
            _MAX_DRAWN_INPUTS if self._backlog.count is None else _MAX_INPUTS,
        )
        options = getattr(self._assignment.work, "options", None)
        fill = options.fill(record.written.chunks) if options else 0
        if chunks := int(length * fill / count):
            length = (chunks - 1 + _FULLNESS) * count / fill
        self._length = max(round(length), 1)

    def _handle_death(self, part: InputSlice, death: Death) -> None:
        if death.number is None and len(part.items) > 1:
            # Shorter tasks close in on the input, if there is one to blame.
            self._length = max(len(part.items) // _GROWTH, 1)
            for half in part.cut(part.start + len(part.items) // 2):
                self._backlog.put_back(half)
            return
        number = part.start if death.number is None else death.number
        self._deaths[number] += 1
        # Before an input is skipped for good it gets another try: the memory may have gone to a neighbour.
        tries = _MAX_LOSSES if self._pool.expects_losses else 2 if self._assignment.skips else 1
        if self._deaths[number] >= tries:
            if not self._assignment.skips or number in self._fatal:
                raise HeadraceError(
                    f"A worker died on input {number:,}, {describe_input(part.items[number - part.start])}: "
                    f"{death.how}. Finished work is kept, so run the same call again to go on: with fewer workers if "
                    'memory ran out, or with on_error="skip" to leave that input out.'
                )
            self._fatal[number] = f"The worker died: {death.how}."
        self._backlog.put_back(part)

    def _awaited(self) -> str:
        in_hand = sorted((self._pool.current(slot) or part.start, slot) for slot, part in self._running.items())
        named = []
        for number, slot in in_hand[:3]:
            part = self._running[slot]
            named.append(f"input {number:,}, {describe_input(part.items[number - part.start])}")
        return " and ".join(named) or "a worker to start"
