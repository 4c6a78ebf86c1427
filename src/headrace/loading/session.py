"""The session: the one owner of a loader's position.

A host opens it with a description of itself, takes `batches()`, calls `commit()` after each optimizer step, and closes
it. A plain loop is a host too, whose every batch is committed as it is handed out.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from headrace.arguments import whole_number
from headrace.datasets.planning import Plan
from headrace.datasets.sorting import for_buckets
from headrace.datasets.sources import Catalog
from headrace.errors import HeadraceError, log
from headrace.loading import scheduling, shaping, staging
from headrace.loading.costs import report_shuffle_costs
from headrace.loading.hosts import Batching, Host
from headrace.loading.making.pipeline import Batches
from headrace.loading.making.supply import Supply
from headrace.loading.open_steps import with_saved_bounds
from headrace.loading.resuming import fresh_state, resumed_state
from headrace.loading.seen import Seen
from headrace.loading.state import MAX_COUNT, Anchor, Mix, State
from headrace.loading.state_checks import check_fit, checked_state
from headrace.order import Ints
from headrace.order.schedule import Position, Schedule, Shape, Ticket
from headrace.order.shaped import Shaped
from headrace.order.streams import Stream
from headrace.topology import Topology

Make = Callable[["Session", Position], Batches]
"""Makes this rank's batches from a position to the end of its epoch."""
Item = TypeVar("Item")
_Place = tuple[Position, Anchor, Seen]


class Session:
    stream: Stream
    _position: Position
    _anchor: Anchor
    _merged: int
    _seen: Seen

    def __init__(self, plan: Plan, batching: Batching) -> None:
        self.plan, self.batching, self.host, self.supply = plan, batching, Host(), Supply()
        self._schedule: tuple[tuple[Any, ...], Schedule] | None = None
        self._changes = 0
        """Counts the events that make the batches on their way out of date."""
        self._loaded = self.has_trained = False
        self.current: Ticket | None = None
        """The batch that was handed out last."""
        self._placed: _Place | None = None
        """Where a resume or a skip has put us, until a pass has used that up."""
        self._looked = self._has_logged_passes = False
        self._open_epoch: int | None = None
        self._passes: list[object] = []
        self._adopt(fresh_state(plan))
        scheduling.schedule_for(plan, self.stream, batching, self.host, plan.preferences.topology or Topology())

    @property
    def position(self) -> Position:
        return self._position

    @property
    def resumed_at(self) -> Position:
        return self._state.position

    @property
    def state(self) -> State:
        anchor = Anchor(self._as_saved(self._anchor.position), self._anchor.pace)
        stand_ins = self.plan.keeps_places and any(entry.excluded for entry in self._state.mix.sources)
        position = self._as_saved(self._position)
        self._seen = self._seen.settled(self.plan, self.stream)
        state = replace(self._state, position=position, anchor=anchor, merged=self._merged, stand_ins=stand_ins)
        return replace(state, seen=self._seen.as_saved(state, self.stream))

    @property
    def mix(self) -> Mix:
        return self._state.mix

    @property
    def schedule(self) -> Schedule:
        """It has the planned steps. Those are optimizer steps, unless the host's accumulation has changed."""
        # Detected anew each time, so that asking before the processes are launched does no harm.
        topology = self.plan.preferences.topology or self.host.topology or Topology.detect()
        batching = replace(self.batching, skips={}) if self._merges else self.batching
        host = replace(self.host, window=None)
        inputs = (self.plan, self.stream, batching, host, topology)
        if self._schedule is None or self._schedule[0] != inputs:
            self._schedule = inputs, scheduling.schedule_for(*inputs)
        return self._schedule[1]

    @property
    def batch_size(self) -> int:
        return (not self.is_shaped and self.batching.batch_size) or self.schedule.batch_size

    @property
    def is_shaped(self) -> bool:
        """Whether steps may differ in size, or in their count of batches."""
        return shaping.is_shaped(self.plan, self.batching)

    @property
    def is_placed(self) -> bool:
        """Whether a resume or a skip has chosen where the next pass starts."""
        return self._placed is not None

    @property
    def epochs_begun(self) -> int:
        epoch = self._position.epoch
        return epoch + bool(self._position.offset or self._open_epoch == epoch)

    def __len__(self) -> int:
        schedule = self.schedule
        if isinstance(schedule, Shaped):
            return schedule.batches_in_epoch(self._position)
        return replace(schedule, drop_unit=None).batches_in(self.plan.size)

    def open(self, host: Host) -> None:
        """Serve this host from now on."""
        if host.seed not in (None, self.plan.seed) and self.plan.preferences.seed is None and not self._loaded:
            self.plan = replace(self.plan, default_seed=host.seed)
            self._adopt(replace(self.state, seed=self.plan.seed))
        self._changes += host != self.host
        self.host, self.has_trained = host, self.has_trained or host.commits

    def follow(self, catalog: Catalog) -> None:
        """Take on the transforms that the dataset has been given since. Its order can't change any more."""
        old = self.plan.catalog
        pairs: list[tuple[Any, Any]] = [(old, catalog), *zip(old.sources, catalog.sources, strict=True)]
        lengths = [[source.count for source in each.sources] for each in (old, catalog)]
        if lengths[0] != lengths[1] or any(was.preferences != now.preferences for was, now in pairs):
            raise HeadraceError(
                "The dataset's length, shuffle, seed, drop_last or topology has changed since its loader was made. "
                "Make the loader afterwards. Under a Trainer, reload_dataloaders_every_n_epochs=1 does so each epoch."
            )
        if any(getattr(was, "transforms", ()) != getattr(now, "transforms", ()) for was, now in pairs):
            self.plan = replace(self.plan, catalog=for_buckets(catalog) if self.plan.sorting else catalog)

    def use_for_training(self) -> None:
        if self.plan.trains and self.plan.keeps_places:
            return
        state, left_out = self.state, self.plan.size < self.plan.catalog.size
        position = self._as_saved(self._placed[0]) if self._placed else state.position
        self.plan = replace(self.plan, trains=True, keeps_places=True)
        if left_out:
            self._adopt(replace(state, position=position, anchor=Anchor(position, state.anchor.pace)))
            self._placed = self._placed and self._here

    def batches(self, make: Make, after: Ticket | None = None) -> Batches:
        """From the position, or from the batch that follows `after`, to the end of the epoch. Nothing moves."""
        if after and after.after:
            return make(self, after.after)
        return make(self, self._position._replace(step=self._position.step + self._merged))

    def commit(self, ticket: Ticket) -> None:
        """The step that ends with this batch has been taken."""
        assert ticket.after is not None
        before, after, stream = self._position, ticket.after, self.stream
        window = 1 if self.host.window is None else after.step - self._merged - before.step
        if ticket.shape.members is None:
            count = ticket.shape.samples + (window > 1 and (window - 1) * self.schedule.global_batch)
            first = before.drawn if stream.endless else before.offset
            count = count if window == 1 else min(count, self.schedule.samples_left(before))
            self._seen = self._seen.with_positions(self.plan, stream, before.epoch, first, count)
        else:
            self._seen = self._seen.with_members(self.plan, ticket.shape.members)
        if window > 1 or self._merges:
            self._commit_merged(after, window)
            return
        self._position = after
        if after.skipped:
            self._log_skip(0)
            self._anchor = Anchor(after, self._anchor.pace)

    def close(self) -> None:
        """The host is done. Its workers stop, and the loader is a plain one again."""
        self.supply.close()
        self.open(Host())

    def settle(self) -> Position:
        """Get ready to take steps under the present host, and return the position of the first."""
        schedule, old = self.schedule, self._anchor.pace
        window = self.host.window or 1
        pace = scheduling.pace_of(schedule, self._position.epoch, window)
        if self._merged and window == 1 and self.host.commits and old.drop_unit == schedule.global_batch:
            pace = old  # The host may not know its window yet. The next step will show it.
        if self._placed and not self._merges:
            scheduling.report_other_size(self.plan, old, pace, self._position.step)
        before = self._position
        paced = scheduling.at_pace(self.stream, pace, self.batching.skips) if self._merges else schedule
        self._position = paced.settle(before)
        if self._position != before or pace != old:
            self._log_skip(before.skipped)
            self._anchor = Anchor(self._position, pace)
            self._placed = self._placed and self._here
        self._restage(paced)
        return self._position

    def rest_of_epoch(self, start_pass: Callable[[], Generator[Item, None, None]]) -> Generator[Item, None, None]:
        """What `start_pass` gives. It starts again after a skip, a load or a new host, within the epoch."""
        epoch = self.settle().epoch
        scheduling.check_repeats(self.plan, self.schedule, self._position, self.host)
        if not self._has_logged_passes and self.schedule.topology.rank == 0:
            self._has_logged_passes = True
            self.plan.log_passes()
            shaping.log_shapes(self.plan, self.schedule, self._position, seen := int(self._seen_so_far[0].sum()))
            if self.mix.staging:
                staging.log_stages(self.mix.staging, self._position, seen)
            report_shuffle_costs(self.plan.catalog, self.schedule)
        while True:
            changes = self._changes
            with closing(start_pass()) as items:
                for item in items:
                    yield item
                    if changes != self._changes:
                        break
            if changes == self._changes or self._position.epoch != epoch or self.settle().epoch != epoch:
                return

    def loop(self, make: Make) -> Iterator[Any]:
        """One pass of a plain loop. Nothing is read or moved before the first batch is asked for."""
        if not self.plan.catalog.size:  # A split of 0.
            return
        if self.host.commits:
            with closing(make(self, self.schedule.rewound(self._position))) as batches:
                yield from (batch for _, batch in batches)
            return
        before = self._here, self._open_epoch
        self._begin_pass()
        this, changes, anchor, count = object(), self._changes, self._anchor, 0
        self._passes.append(this)
        try:
            with closing(self.rest_of_epoch(lambda: self.batches(make))) as batches:
                for count, (ticket, batch) in enumerate(batches, 1):
                    if count == 1:
                        epoch = self._position.epoch
                    else:
                        self._placed = None
                    if self._open_epoch != epoch and count > 1:  # Another pass has moved the position meanwhile.
                        self._anchor = anchor
                    self._open_epoch = epoch
                    if ticket.after:
                        self.commit(ticket)
                    anchor, self.current = self._anchor, ticket
                    yield batch
            if changes == self._changes:
                self._placed = None
        except GeneratorExit:
            if count == 1 and self._passes[0] is not this and self._open_epoch == epoch:
                self._here, self._open_epoch = before  # It was a look from inside another pass.
            raise
        finally:
            self._passes.remove(this)

    def begin_run(self, epoch: int, step: int) -> None:
        """A host starts here with no checkpoint. So does the data, unless the user has placed it."""
        if self._placed:
            self._here = self._placed
        else:
            self.start_at(epoch, step)
        self._placed = self._open_epoch = None

    def start_at(self, epoch: int, step: int) -> None:
        """Go to the beginning of the data, with these counters."""
        self._seen = Seen(np.zeros_like(self._seen.counted))
        self._forget_places_of_stages()
        self.move_to(Position(epoch=epoch, step=step))

    def end_epoch(self, *, after_part_of_a_step: bool = False) -> None:
        """The host wants no more of this epoch. It may have stepped its optimizer on the batches that it had."""
        epoch = self._position.epoch
        if after_part_of_a_step:
            self._position = self.schedule.advance(self._position, 1)
        if self._position.epoch == epoch:
            drawn = 0 if self.schedule.rewinds else self._position.drawn
            self._position = self.schedule.rewound(self._position)._replace(epoch=epoch + 1, drawn=drawn)
            self._anchor = Anchor(self._position, self._anchor.pace)

    def move_to(self, position: Position) -> None:
        """Go somewhere that taking steps would not lead."""
        self._position, self._anchor = position, Anchor(position, self._anchor.pace)
        self._place()

    def skip(self, steps: int) -> None:
        self._refuse_under_host("skip()", "Use StreamingDataModule(skip_steps={at_step: n}), which survives restarts.")
        steps = whole_number("steps", steps, least=0)
        if steps:
            self._restage(self.schedule)
            schedule = self.schedule
            whole_number("steps", steps, most=MAX_COUNT // 2 // schedule.global_batch)
            self._forget_places_of_stages()
            self.move_to(schedule.jump(schedule.settle(self._position), steps))

    def load_state_dict(self, state: Any) -> None:
        self._refuse_under_host("load_state_dict()", "Pass ckpt_path= to fit().")
        self.load(checked_state(state))

    def load(self, saved: State) -> None:
        """Go on from a state. If no seed or shuffle was given, keep the state's."""
        if saved == self.state:  # Its workers can stay.
            self._loaded = True
            self._place()
            return
        trains = self.plan.trains or saved.anchor.pace.drop_last
        plan = replace(self.plan, default_seed=saved.seed, order=saved.order, trains=trains)
        plan = replace(plan, keeps_places=plan.keeps_places or saved.stand_ins)
        if plan.preferences.shuffle is None and any(each.track.stretches[-1].shuffling for each in saved.mix.sources):
            plan = replace(plan, asked=replace(plan.asked, shuffle=True))
        scheduling.check_past_sizes(saved, self.batching)
        plan = with_saved_bounds(plan, saved.mix.buckets)
        resumed = resumed_state(saved, plan)
        check_fit(resumed, plan.catalog)
        self.plan, self._loaded = plan, True
        self._adopt(resumed)
        self._place()

    def count_steps_from(self, step: int) -> None:
        """The state has counted planned steps. The optimizer has taken only this many."""
        if step < self._position.step:
            self._merged += self._position.step - step
            self.move_to(self._position._replace(step=step))

    def ticket_at(self, step: int, part: int | None = None) -> Ticket:
        """One batch of a past or future step, or with no `part`, the draws of all ranks."""
        step = whole_number("step", step, least=0)
        sorting = self.plan.sorting
        sized = self.batching.batch_size or self.batching.global_batch_size or (sorting and sorting.sizes)
        skips = {at: steps for at, steps in self.batching.skips.items() if at >= self._position.step}
        is_planned = not self._anchor.pace.global_batch or (sized and step >= self._position.step and not self._merges)
        if is_planned and step >= self._position.step:
            self._restage(self.schedule)
            schedule, start = self.schedule, self._position
            whole_number("step", step, least=0, most=MAX_COUNT // schedule.global_batch)
        else:
            schedule = scheduling.replay(self.plan, self.stream, self._anchor, step, skips)
            start = self._anchor.position
        position = schedule.advance(start, step - start.step)
        if part is None:
            draws = schedule.whole_step(position)
            return Ticket(draws, draws.shape[1], step, 0, None, False, Shape(draws.shape[1]))
        if self._merges:
            raise HeadraceError("part= can't be used once a run's accumulation has varied. Leave it out.")
        dealing = self.batching, self.host, self.plan.preferences.topology or self.host.topology or Topology.detect()
        if not self.is_shaped:
            is_ramped, schedule = isinstance(schedule, Shaped), scheduling.dealt_as(schedule, position, *dealing)
            # An epoch's last two steps depend on the ranks.
            position = position if is_ramped else schedule.advance(start, step - start.step)
        elif np.array_equal(schedule.whole_step(position), self.schedule.whole_step(position)):
            schedule = self.schedule
        else:
            raise HeadraceError(f"Step {step} had another size than this loader's. For part=, give it the run's sizes.")
        return scheduling.part_of_step(schedule, position, part)

    def for_evaluation(self) -> "Session":
        """A session that gives every sample each time, whatever this one is doing."""
        keeps_all = self.plan.preferences.drop_last is None
        plan = replace(self.plan, asked=replace(self.plan.asked, drop_last=False)) if keeps_all else self.plan
        if any(source.excluded for source in plan.catalog.sources):  # A shuffle would give them stand-ins.
            plan = replace(plan, asked=replace(plan.asked, shuffle=False), keeps_places=False)
        return Session(plan, replace(self.batching, skips={}, repeats_first_epoch=True))

    @property
    def _here(self) -> _Place:
        return self._position, self._anchor, self._seen

    @_here.setter
    def _here(self, place: _Place) -> None:
        self._position, self._anchor, self._seen = place

    @property
    def _seen_so_far(self) -> Ints:
        return self._seen.settled(self.plan, self.stream).counted

    @property
    def _merges(self) -> bool:
        """Whether planned steps are merged into optimizer steps. Standing skips can't be planned ahead then."""
        return bool(self._merged) or (self.host.window or 1) > 1

    def _commit_merged(self, after: Position, window: int) -> None:
        before, schedule = self._position, self.schedule
        size, planned = window * schedule.global_batch, self._anchor.pace.global_batch
        if size > planned or (size < planned and after.epoch == before.epoch):
            self._anchor = Anchor(before, scheduling.pace_of(schedule, before.epoch, window))
        self._merged += window - 1
        self._position = after._replace(step=after.step - self._merged)
        if schedule.skips or self._position.step in self.batching.skips:
            self._changes += 1
            self.settle()

    def _begin_pass(self) -> None:
        """Each pass is a whole epoch, except the first after a resume or a skip. One look doesn't use that up."""
        if self._placed:
            self._here = self._placed
            self._placed, self._looked = None if self._looked else self._placed, True
        elif self.batching.repeats_first_epoch:
            self._position, self._anchor = Position(), Anchor()
        elif self._position.offset or self._open_epoch == self._position.epoch:
            self.end_epoch()

    def _place(self) -> None:
        self._placed, self._looked = self._here, False
        self._changes += 1

    def _adopt(self, state: State) -> None:
        self._state, self._merged = state, state.merged
        self.stream = self.plan.stream([entry.track for entry in state.mix.sources], state.mix.stage, state.mix.stages)
        self._seen = Seen.of(state, self.plan, self.stream)
        self._position = self._as_own(state.position)
        self._anchor = Anchor(self._as_own(state.anchor.position), state.anchor.pace)

    def _restage(self, schedule: Schedule) -> None:
        """Only the positions ahead get another meaning."""
        if (old := self.mix.staging) is None:
            return
        new = staging.restaged(self.mix, self.plan.catalog, schedule, self._position)
        self._state = replace(self._state, mix=replace(self.mix, staging=new))
        if new.stages != old.stages:
            self.stream = self.plan.stream([entry.track for entry in self.mix.sources], self.mix.stage, new.stages)

    def _forget_places_of_stages(self) -> None:
        if self.mix.staging:
            self._state = replace(self._state, mix=replace(self.mix, staging=self.mix.staging._replace(basis="")))

    def _as_own(self, saved: Position) -> Position:
        return saved._replace(offset=self.stream.own_position(saved.epoch, saved.offset))

    def _as_saved(self, position: Position) -> Position:
        """A state counts the samples that are left out too, so that the list of those may change at a resume."""
        if position == self._as_own(self._state.position):
            return self._state.position
        if not position.offset:
            return position
        last = self.stream.plain_positions(position.epoch, np.array([position.offset - 1]))
        return position._replace(offset=last.item() + 1)

    def _refuse_under_host(self, call: str, instead: str) -> None:
        if self.host.commits:
            raise HeadraceError(f"{call} can't be used while a Trainer is reading from this loader. {instead}")

    def _log_skip(self, skipped_before: int) -> None:
        steps = self._position.skipped - skipped_before
        if steps > 0 and self.schedule.topology.rank == 0:
            log.info("Skipped the samples of %d steps at step %d.", steps, self._position.step)
