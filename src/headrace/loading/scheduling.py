"""The schedule that a loader follows under a host, and the one that replays a run's past."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from headrace.arguments import whole_number
from headrace.datasets.planning import Plan
from headrace.errors import HeadraceError, log
from headrace.loading.hosts import Batching, Host
from headrace.loading.state import MAX_COUNT, Anchor, Pace
from headrace.order.dealing import Ranks
from headrace.order.schedule import Position, Schedule, Ticket
from headrace.order.streams import Stream
from headrace.topology import Topology


def schedule_for(plan: Plan, stream: Stream, batching: Batching, host: Host, topology: Topology) -> Schedule:
    accumulate = host.accumulate or batching.accumulate
    global_batch = batching.global_batch(topology.world_size, accumulate)
    if plan.drops_last and plan.size < global_batch:
        raise HeadraceError(
            f"The dataset has {plan.size:,} samples, fewer than one global batch of {global_batch:,}, so an "
            "epoch would be empty. Use a smaller batch, more data, or drop_last=False."
        )
    limit = unit = None
    if host.batch_limit and stream.endless and host.batch_limit % accumulate:
        # The next epoch goes on from here, so the last step must hold only what the host takes of it.
        unit = global_batch // accumulate
        limit = host.batch_limit * unit
    elif host.batch_limit:
        limit = -(-host.batch_limit // accumulate) * global_batch
    return Schedule(
        stream=stream,
        global_batch=global_batch,
        drop_last=plan.drops_last,
        topology=topology,
        accumulate=accumulate,
        pad_last=batching.pad_last,
        sample_limit=limit,
        drop_unit=unit,
        skips=batching.skips,
        rewinds=stream.endless and not plan.shuffled and not host.commits,
        repeats_first_epoch=batching.repeats_first_epoch,
    )


def pace_of(schedule: Schedule, epoch: int, window: int) -> Pace:
    """The pace from this epoch on, with `window` of the schedule's steps in each optimizer step."""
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


def replay(stream: Stream, anchor: Anchor, step: int, skips: Mapping[int, int]) -> Schedule:
    """The schedule that leads from the anchor to this step, at the pace that the run has kept."""
    if step < anchor.position.step or not anchor.pace.global_batch:
        raise HeadraceError(
            f"Step {step} comes before step {anchor.position.step}, where the batch size, the data or the mix last "
            "changed, or steps were skipped. Load a checkpoint from before that."
        )
    whole_number("step", step, least=0, most=MAX_COUNT // anchor.pace.global_batch)
    return at_pace(stream, anchor.pace, skips)


def dealt_as(schedule: Schedule, batching: Batching, host: Host, topology: Topology) -> Schedule:
    """The same steps, cut into batches as this loader cuts them."""
    ranks, accumulate, size = topology.world_size, host.accumulate or batching.accumulate, schedule.global_batch
    if size % (ranks * accumulate) or batching.batch_size not in (None, size // (ranks * accumulate)):
        raise HeadraceError(
            f"This step had {size} samples, which are not this loader's batches on {ranks} rank(s) with {accumulate} "
            "accumulated batch(es) each. For part=, give the loader the run's topology= and accumulate_grad_batches=."
        )
    return replace(schedule, topology=topology, accumulate=accumulate, pad_last=batching.pad_last)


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


def check_repeats(plan: Plan, schedule: Schedule, position: Position, *, may_evaluate: bool) -> None:
    """With fewer batches than ranks in the last step, samples repeat. Training can bear that, and a metric can't."""
    repeats = schedule.repeats_in(schedule.samples_left(position))
    cause = f"{schedule.topology.world_size} ranks each need a last batch, so {repeats} sample(s)"
    if repeats and may_evaluate and not plan.shuffled:
        raise HeadraceError(
            f"{cause} would count twice. Pass pad_last=True and use the batch's sample_mask, or pass drop_last=True."
        )
    if repeats and schedule.topology.rank == 0:
        log.info("%s come twice in this epoch.", cause)
