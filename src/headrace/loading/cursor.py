"""The position of a loader or sampler, and everything that moves it."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from headrace.arguments import optional_number, whole_number
from headrace.datasets.planning import Plan
from headrace.errors import HeadraceError, log, warn
from headrace.loading.resuming import drawn_by_now, fresh_state, resumed_state
from headrace.loading.state import Anchor, Pace, State
from headrace.order.schedule import Position, Schedule, Ticket
from headrace.order.streams import Draws
from headrace.topology.detection import Topology

Batch = TypeVar("Batch")
MAX_GLOBAL_BATCH = 1 << 26


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How the user wants the stream cut up."""

    batch_size: int | None = None
    global_batch_size: int | None = None
    accumulate: int = 1
    pad_last: bool = False
    skips: Mapping[int, int] = field(default_factory=dict)
    repeats_first_epoch: bool = False
    """For evaluation, which should see the same samples and augmentations every time."""

    def __post_init__(self) -> None:
        for name in ("batch_size", "global_batch_size"):
            object.__setattr__(self, name, optional_number(name, getattr(self, name)))
        object.__setattr__(self, "accumulate", whole_number("accumulate_grad_batches", self.accumulate))
        if self.batch_size and self.global_batch_size:
            raise HeadraceError(
                "Give batch_size (for one rank and micro-batch) or global_batch_size (for a whole step), not both."
            )

    def global_batch(self, world_size: int) -> int:
        parts = world_size * self.accumulate
        size = self.global_batch_size or (self.batch_size or 1) * parts
        if size % parts:
            nearest = " or ".join(str(each) for each in (size - size % parts, size + -size % parts) if each)
            raise HeadraceError(
                f"global_batch_size={size} can't be divided among {world_size} rank(s) with {self.accumulate} "
                f"accumulated batch(es) each. Use a multiple of {parts}, such as {nearest}."
            )
        if size > MAX_GLOBAL_BATCH:
            raise HeadraceError(
                f"A step of {size:,} samples is over the limit of {MAX_GLOBAL_BATCH:,}. Batch sizes count samples, "
                "not tokens."
            )
        return size


@dataclass(frozen=True)
class Receipts:
    """For a consumer that moves the position itself: where to start, and where to leave each batch's ticket."""

    start: Position
    tickets: deque[Ticket]


class Cursor:
    position: Position
    _anchor: Anchor

    def __init__(self, plan: Plan, batching: Batching) -> None:
        self.plan, self.batching = plan, batching
        self.own_accumulate = batching.accumulate
        self.host_topology: Topology | None = None
        """From the Trainer or Fabric that has taken the loader on."""
        self.step_limit: int | None = None
        self.driven = False
        """While a Trainer moves the position, other iterations only peek."""
        self.receipts: Receipts | None = None
        """Set for the next iteration to start."""
        self._schedule: tuple[tuple[Any, ...], Schedule, Pace] | None = None
        self._placed = False
        self._jumps = 0
        self._take_on(fresh_state(plan))
        self._check_size(batching.global_batch((plan.preferences.topology or Topology()).world_size))

    @property
    def drop_last(self) -> bool:
        asked = self.plan.preferences.drop_last
        return self.plan.shuffled and not self.batching.pad_last if asked is None else asked

    @property
    def schedule(self) -> Schedule:
        # Detected anew each time, so that asking before the processes are launched does no harm.
        topology = self.plan.preferences.topology or self.host_topology or Topology.detect()
        rewinds = self.stream.endless and not self.plan.shuffled and not self.driven
        inputs = (topology, self.batching, self.step_limit, self.stream, rewinds)
        if self._schedule is None or self._schedule[0] != inputs:
            global_batch = self.batching.global_batch(topology.world_size)
            self._check_size(global_batch)
            schedule = Schedule(
                stream=self.stream,
                global_batch=global_batch,
                drop_last=self.drop_last,
                topology=topology,
                accumulate=self.batching.accumulate,
                pad_last=self.batching.pad_last,
                step_limit=self.step_limit,
                skips=self.batching.skips,
                rewinds=rewinds,
                repeats_first_epoch=self.batching.repeats_first_epoch,
            )
            steps = schedule.steps_in(schedule.samples_left(Position(self.position.epoch + 1)))
            self._schedule = inputs, schedule, Pace(global_batch, steps, self.drop_last)
        return self._schedule[1]

    def __len__(self) -> int:
        return self.schedule.batches_in(self.plan.catalog.size)

    def state_dict(self) -> dict[str, Any]:
        return replace(self._state, position=self.position, anchor=self._anchor).to_dict()

    def load_state_dict(self, state: Any) -> None:
        self._refuse_if_driven("load_state_dict()", "Pass ckpt_path= to fit().")
        saved, plan = State.from_dict(state), self.plan
        if plan.preferences.shuffle is None and any(each.track.stretches[-1].shuffling for each in saved.mix.sources):
            # As when a data module's checkpoint is opened with a bare loader. Saying nothing asks for no change.
            plan = replace(plan, asked=replace(plan.asked, shuffle=True))
        resumed = resumed_state(saved, plan)
        self.plan = plan
        self._take_on(resumed)
        self._placed, self._jumps = True, self._jumps + 1

    def skip(self, steps: int) -> None:
        self._refuse_if_driven(
            "skip()", "Use StreamingDataModule(skip_steps={at_step: n}), which also survives restarts."
        )
        if steps := whole_number("steps", steps, least=0):
            schedule = self.schedule
            self.move_to(schedule.jump(schedule.settle(self.position), steps))

    def move_to(self, position: Position) -> None:
        """Go somewhere that taking steps would not lead."""
        self.position, self._anchor = position, Anchor(position, self._anchor.pace)
        self._placed, self._jumps = True, self._jumps + 1

    def begin_run(self, step: int) -> None:
        """A Trainer starts at `step`, with no checkpoint. Count steps as it does, unless the user placed us."""
        if not self._placed:
            self.rewind_if_unshuffled()
            if self.position.step != step:
                self.move_to(self.position._replace(step=step))
                self._placed = False

    def for_evaluation(self) -> "Cursor":
        keeps_all = self.plan.preferences.drop_last is None
        plan = replace(self.plan, asked=replace(self.plan.asked, drop_last=False)) if keeps_all else self.plan
        return Cursor(plan, replace(self.batching, accumulate=self.own_accumulate, skips={}, repeats_first_epoch=True))

    def start(self) -> Position:
        """Get ready to take steps at the present pace, and return the position of the first."""
        schedule = self.schedule
        assert self._schedule is not None
        pace, old = self._schedule[2], self._anchor.pace
        if old.global_batch not in (0, pace.global_batch):
            warn(
                f"The global batch changes from {old.global_batch} to {pace.global_batch} samples at step "
                f"{self.position.step}. No sample is repeated, but steps differ from the earlier run's. To keep them, "
                f"pass global_batch_size={old.global_batch}."
            )
        if repeats := schedule.repeats_in(schedule.samples_left(self.position)):
            warn(
                f"{repeats} sample(s) come twice in this epoch, because {schedule.topology.world_size} ranks each need a "
                "last batch. That skews metrics: pass pad_last=True and use the batch's sample_mask."
            )
        self._warn_if_lanes_are_few(schedule.topology.world_size // schedule.topology.ranks_per_node)
        settled = schedule.settle(self.position)
        if settled != self.position or pace != old:
            self._log_skip(settled, self.position.skipped)
            self.position, self._anchor = settled, Anchor(settled, pace)
        return settled

    def commit(self, position: Position) -> None:
        """The steps up to here have been taken."""
        if position.skipped:
            self._log_skip(position, 0)
            self._anchor = Anchor(position, self._anchor.pace)
        self.position = position

    def end_epoch(self) -> None:
        """The consumer wants no more of this epoch."""
        if self.position.offset:
            self.position = self.position._replace(epoch=self.position.epoch + 1, offset=0)
            self._anchor = Anchor(self.position, self._anchor.pace)

    def next_start(self, position: Position) -> Position:
        """Where an iteration that follows one that stopped at `position` will start."""
        if self.batching.repeats_first_epoch:
            return Position()
        if self.plan.shuffled or self.driven:
            return position
        return position._replace(offset=0, drawn=0 if self.stream.endless else position.drawn)

    def follow(self, batches: Callable[[Position], Generator[tuple[Ticket, Batch], None, None]]) -> Iterator[Batch]:
        """The rest of the epoch. Nothing is read or moved before the first batch is asked for."""
        receipts, self.receipts = self.receipts, None
        if receipts or self.driven:
            with closing(batches(receipts.start if receipts else self.position)) as ticketed:
                for ticket, batch in ticketed:
                    if receipts:
                        receipts.tickets.append(ticket)
                    yield batch
            return
        self.rewind_if_unshuffled()
        epoch = self.start().epoch
        while True:
            jumps = self._jumps
            with closing(batches(self.position)) as ticketed:
                for ticket, batch in ticketed:
                    if ticket.after:
                        self.commit(ticket.after)
                    yield batch
                    if jumps != self._jumps:  # The loop's body has called skip() or load_state_dict().
                        break
            if jumps == self._jumps or self.position.epoch != epoch or self.start().epoch != epoch:
                return
            self._placed = False

    def rewind_if_unshuffled(self) -> None:
        if not self._placed and (start := self.next_start(self.position)) != self.position:
            self.position, self._anchor = start, Anchor(start, self._anchor.pace)
        self._placed = False

    def draws_at(self, step: int) -> Draws:
        """The draws of all ranks in a past or future step."""
        step, (origin, pace) = whole_number("step", step, least=0), self._anchor
        if step < origin.step:
            raise HeadraceError(
                f"Step {step} comes before step {origin.step}, where the batch size, the data or the mix last changed, "
                "or steps were skipped. Load a checkpoint from before that."
            )
        sized = self.batching.batch_size or self.batching.global_batch_size
        if not pace.global_batch or (sized and step >= self.position.step):
            schedule, origin = self.schedule, self.position
        else:
            schedule = Schedule(
                stream=self.stream,
                global_batch=pace.global_batch,
                drop_last=pace.drop_last,
                step_limit=pace.steps_per_epoch,
                skips={at: steps for at, steps in self.batching.skips.items() if at >= self.position.step},
            )
        return schedule.whole_step(schedule.advance(origin, step - origin.step))

    def passes(self) -> list[float]:
        """How many times each source has been gone through."""
        if not self.stream.endless:
            through = self.position.epoch + self.position.offset / self.stream.size(self.position.epoch)
            return [through] * len(self.stream.tracks)
        passes = []
        drawn = drawn_by_now(replace(self._state, position=self.position))
        for track, counts in zip(self.stream.tracks, drawn, strict=False):
            total = counts if isinstance(counts, int) else sum(counts)
            stretch = next((each for each in reversed(track.stretches) if each.start <= total), track.stretches[0])
            passes.append(stretch.first_pass + (total - stretch.start) / stretch.size)
        return passes

    def _take_on(self, state: State) -> None:
        self._state, self.position, self._anchor = state, state.position, state.anchor
        tracks = [entry.track for entry in state.mix.sources[: len(self.plan.catalog.sources)]]
        self.stream = self.plan.stream(tracks, state.mix.stage)

    def _check_size(self, global_batch: int) -> None:
        size = self.plan.catalog.size
        if self.drop_last and size < global_batch:
            raise HeadraceError(
                f"The dataset has {size:,} samples, fewer than one global batch of {global_batch:,}, so an epoch would "
                "be empty. Use a smaller batch, more data, or drop_last=False."
            )

    def _warn_if_lanes_are_few(self, nodes: int) -> None:
        for source, track in zip(self.plan.catalog.sources, self.stream.tracks, strict=True):
            shuffling = track.stretches[-1].shuffling
            if shuffling and shuffling.by_units and source.unit_edges is not None and nodes > shuffling.lanes:
                lanes = 1 << (nodes - 1).bit_length()
                unit_bytes = math.ceil(1.01 * source.count * source.sample_bytes / (len(source.unit_edges) - 1))
                warn(
                    f"{source.label} can only be read in large pieces, so it is shuffled in {shuffling.lanes} lanes, and "
                    f"{nodes} nodes will download it about {nodes / shuffling.lanes:.1f} times. To download it once, pass "
                    f"shuffle=Shuffle(lanes={lanes}, window=1, run_bytes={unit_bytes})."
                )

    def _refuse_if_driven(self, call: str, instead: str) -> None:
        if self.driven:
            raise HeadraceError(f"{call} can't be used while a Trainer is reading from this loader. {instead}")

    def _log_skip(self, position: Position, skipped_before: int) -> None:
        if position.skipped > skipped_before and self.schedule.topology.rank == 0:
            log.info("Skipped the samples of %d steps at step %d.", position.skipped - skipped_before, position.step)
