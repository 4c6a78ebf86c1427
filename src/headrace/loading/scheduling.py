"""The schedule that a loader follows under a host, and the one that replays a run's past."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from headrace.arguments import whole_number
from headrace.datasets.planning import Plan
from headrace.errors import HeadraceError, log, warn
from headrace.loading import shaping
from headrace.loading.hosts import Batching, Host
from headrace.loading.state import MAX_COUNT, Anchor, Pace, State
from headrace.order.buckets import Bucketed
from headrace.order.dealing import Ranks
from headrace.order.schedule import Position, Schedule, Ticket
from headrace.order.shaped import Ramped, StepKind, size_at
from headrace.order.streams import Stream
from headrace.topology import Topology


def schedule_for(plan: Plan, stream: Stream, batching: Batching, host: Host, topology: Topology) -> Schedule:
    accumulate = host.accumulate or batching.accumulate
    global_batch = batching.global_batch(topology.world_size, accumulate)
    starts_again = not (plan.shuffled or host.commits or host.trains or plan.catalog.weight_plan)
    schedule = Schedule(
        stream=stream,
        global_batch=global_batch,
        drop_last=plan.drops_last,
        topology=topology,
        accumulate=accumulate,
        pad_last=batching.pad_last,
        fills_batches=host.fills_batches,
        takes_turns=host.gathers,
        skips=batching.skips,
        rewinds=stream.endless and starts_again,
        repeats_first_epoch=batching.repeats_first_epoch,
    )
    if shaping.is_shaped(plan, batching):
        return shaping.shaped(schedule, plan, batching, host)
    parts = topology.world_size * accumulate
    if global_batch % parts:
        sizes = filter(None, (global_batch - global_batch % parts, global_batch + -global_batch % parts))
        raise HeadraceError(
            f"global_batch_size={global_batch} can't be divided among {topology.world_size} rank(s) with {accumulate} "
            f"accumulated batch(es) each. Use a multiple of {parts}, such as {' or '.join(map(str, sizes))}"
            ", or give batch_size too, as the most for one device."
        )
    shaping.check_step_size(plan, global_batch)
    limit = unit = None
    if host.batch_limit and stream.endless and host.batch_limit % accumulate:
        # The next epoch goes on from here, so the last step must hold only what the host takes of it.
        unit = global_batch // accumulate
        limit = host.batch_limit * unit
    elif host.batch_limit:
        limit = -(-host.batch_limit // accumulate) * global_batch
    return replace(schedule, sample_limit=limit, drop_unit=unit)


def pace_of(schedule: Schedule, epoch: int, window: int) -> Pace:
    """The pace from this epoch on, with `window` of the schedule's steps in each optimizer step."""
    if isinstance(schedule, Bucketed):
        sizes, steps = tuple(form.size for form in schedule.buckets), schedule.steps_in_epoch(Position(epoch + 1))
        return Pace(max(sizes), steps, schedule.drop_last, rewinds=schedule.rewinds, sizes=sizes)
    if isinstance(schedule, Ramped) and len(schedule.ramp) > 1:
        return Pace(schedule.global_batch, 1, schedule.drop_last, rewinds=schedule.rewinds, ramp=schedule.ramp)
    if isinstance(schedule, Ramped):
        schedule = schedule.plain_at(Position())
    if window > 1:
        size = schedule.global_batch
        schedule = replace(schedule, global_batch=window * size, accumulate=window, drop_unit=size)
    # A change in the data's size takes effect at the next epoch.
    steps = schedule.steps_in(schedule.samples_left(Position(epoch + 1)))
    unit = schedule.drop_unit or 0
    limit = (schedule.sample_limit or 0) if unit else 0
    return Pace(schedule.global_batch, steps, schedule.drop_last, unit, limit, schedule.rewinds)


def at_pace(stream: Stream, pace: Pace, skips: Mapping[int, int]) -> Schedule:
    """A schedule of whole optimizer steps, for one rank."""
    return Schedule(
        stream=stream,
        global_batch=pace.global_batch,
        drop_last=pace.drop_last,
        sample_limit=pace.sample_limit or pace.steps_per_epoch * pace.global_batch,
        drop_unit=pace.drop_unit or None,
        skips=skips,
        rewinds=pace.rewinds,
    )


def replay(plan: Plan, stream: Stream, anchor: Anchor, step: int, skips: Mapping[int, int]) -> Schedule:
    """The schedule that leads from the anchor to this step, at the pace that the run has kept."""
    if step < anchor.position.step or not anchor.pace.global_batch:
        raise HeadraceError(
            f"Step {step} comes before step {anchor.position.step}, where the batch size, the data or the mix last "
            "changed, or steps were skipped. Load a checkpoint from before that."
        )
    whole_number("step", step, least=0, most=MAX_COUNT // anchor.pace.global_batch)
    pace = anchor.pace
    common: Any = {"stream": stream, "drop_last": pace.drop_last, "skips": skips, "rewinds": pace.rewinds}
    if pace.sizes:
        buckets, moves_up = list(map(StepKind, pace.sizes)), bool(plan.sorting and plan.sorting.bounds)
        sources = plan.sorted_sources[0]
        return Bucketed(**common, global_batch=pace.global_batch, buckets=buckets, sources=sources, moves_up=moves_up)
    if pace.ramp:
        return Ramped(**common, global_batch=pace.global_batch, ramp=pace.ramp)
    return at_pace(stream, pace, skips)


def check_past_sizes(saved: State, batching: Batching) -> None:
    """A size without steps says nothing of the past, and of such a size a run keeps only the latest."""
    pace, now = saved.anchor.pace, saved.position.step
    if not (batching.ramp and pace.global_batch) or pace.sizes:
        return
    keys = {step for step, _ in (*pace.ramp, *batching.ramp) if pace.ramp} | {now - 1}
    for step in sorted(step for step in keys if 0 <= step < now):
        if (was := pace.size_at(step)) != (given := size_at(batching.ramp, step)):
            raise HeadraceError(
                f"The checkpoint is at step {now:,}, and its run had {was:,} samples in step {step:,}, where "
                f"global_batch_size now says {given:,}. Only the steps ahead can change. Keep the earlier entries, and "
                f"to change the size from here, add one for step {now}."
            )


def dealt_as(schedule: Schedule, at: Position, batching: Batching, host: Host, topology: Topology) -> Schedule:
    """The step that starts here, cut into batches as a loader of one size cuts it."""
    schedule = schedule.plain_at(at) if isinstance(schedule, Ramped) else schedule
    ranks, accumulate, size = topology.world_size, host.accumulate or batching.accumulate, schedule.global_batch
    if size % (ranks * accumulate) or batching.batch_size not in (None, size // (ranks * accumulate)):
        raise HeadraceError(
            f"This step had {size} samples, which are not this loader's batches on {ranks} rank(s) with {accumulate} "
            "accumulated batch(es) each. For part=, give the loader the run's topology= and accumulate_grad_batches=."
        )
    return replace(
        schedule, topology=topology, accumulate=accumulate, pad_last=batching.pad_last, takes_turns=host.gathers
    )


def part_of_step(schedule: Schedule, position: Position, part: int) -> Ticket:
    """One batch of the step that starts here. They are counted rank by rank."""
    topology = schedule.topology

    def batches_of(rank: int) -> list[Ticket]:
        own = replace(schedule, topology=Ranks(rank, topology.world_size, topology.ranks_per_node))
        return list(takewhile(lambda ticket: ticket.step == position.step, own.tickets(position)))

    each, part = len(batches_of(0)), whole_number("part", part, least=0)
    if part >= each * topology.world_size:
        raise HeadraceError(
            f"Step {position.step} has no part {part}: it has {each} batch(es) on each of {topology.world_size} "
            "rank(s). If the run had more, give the loader its topology= and accumulate_grad_batches=."
        )
    return batches_of(part // each)[part % each]


def check_repeats(plan: Plan, schedule: Schedule, position: Position, host: Host) -> None:
    """With fewer batches than ranks in the last step, samples repeat. Training can bear that, and a metric can't."""
    repeats = schedule.repeats_from(position)
    cause = f"{schedule.topology.world_size} ranks each need a last batch, so {repeats} sample(s)"
    if repeats and not (plan.shuffled or host.commits or host.trains):
        if host.gathers:
            return
        raise HeadraceError(
            f"{cause} would count twice. Pass pad_last=True and use the batch's sample_mask, or pass drop_last=True."
        )
    if repeats and schedule.topology.rank == 0:
        log.info("%s come twice in this epoch.", cause)


def report_other_size(plan: Plan, old: Pace, new: Pace, step: int) -> None:
    """At a resume. Sizes that a ramp or the buckets state are meant."""
    was, now = old.size_at(step), new.size_at(step)
    if was not in (0, now) and not new.ramp and not (plan.sorting and plan.sorting.sizes) and len(set(old.sizes)) < 2:
        warn(
            f"The global batch changes from {was} to {now} samples at step {step}. No sample is repeated, but steps "
            f"differ from the earlier run's. To keep them, pass global_batch_size={dict(old.ramp) or was}."
        )
