"""The schedule of a loader that has buckets, a ramp or a ceiling, and what is refused before it starts."""

from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import pairwise
from typing import Any

from headrace.datasets.buckets import Buckets
from headrace.datasets.planning import Plan
from headrace.datasets.sorting import Sorting, for_buckets, sorted_into
from headrace.errors import HeadraceError, brief, log
from headrace.loading.hosts import Batching, Host
from headrace.order.buckets import Bucketed
from headrace.order.schedule import Position, Schedule
from headrace.order.shaped import Ramped, Shaped, StepKind

MAX_GLOBAL_BATCH = 1 << 26

_MOST_KEYS_LOGGED = 20


def check_buckets(buckets: Any, batching: Batching) -> None:
    if buckets is None:
        return
    if not isinstance(buckets, Buckets):
        raise HeadraceError(f"buckets must be a headrace.Buckets, but is {brief(buckets)}.")
    if buckets.has_sizes and (batching.batch_size or batching.global_batch_size):
        raise HeadraceError(
            "The buckets' sizes or budget say how large a step is, so leave out batch_size and global_batch_size. "
            "To limit one device's batch, use Buckets(device_budget=...)."
        )
    if batching.ramp:
        raise HeadraceError("Buckets fill steps of fixed sizes, so global_batch_size must be one number beside them.")


def with_buckets(plan: Plan, buckets: Buckets | None, batching: Batching) -> Plan:
    buckets = Buckets() if buckets is None and plan.catalog.keeps_sources_apart else buckets
    check_buckets(buckets, batching)
    if buckets is None or not plan.catalog.size:
        return plan
    catalog = for_buckets(plan.catalog)
    return replace(plan, catalog=catalog, sorting=sorted_into(buckets, catalog))


def is_shaped(plan: Plan, batching: Batching) -> bool:
    return bool(plan.sorting or batching.ramp or batching.ceiling)


def check_step_size(plan: Plan, size: int) -> None:
    if size > MAX_GLOBAL_BATCH:
        raise HeadraceError(
            f"A step of {size:,} samples is over the limit of {MAX_GLOBAL_BATCH:,}. Batch sizes count samples, "
            "not tokens."
        )
    if plan.drops_last and plan.size < size and not plan.sorting:
        raise HeadraceError(
            f"The dataset has {plan.size:,} samples, fewer than one global batch of {size:,}, so an "
            "epoch would be empty. Use a smaller batch, more data, or drop_last=False."
        )


def shaped(plain: Schedule, plan: Plan, batching: Batching, host: Host) -> Shaped:
    """`plain` has all that does not depend on the shapes."""
    common = {each.name: getattr(plain, each.name) for each in fields(plain) if each.name != "global_batch"}
    schedule: Shaped
    if sorting := plan.sorting:
        forms = _forms(sorting, plain.global_batch, batching.ceiling)
        if host.device is not None and host.device.type == "xla":
            common["pad_last"] = True
            if any(type(form.bound) is float for form in forms):
                raise HeadraceError(
                    "Under XLA each bucket is padded to its bound, so the bounds must be finite, and the key a whole "
                    "number of items, such as tokens or frames. Give a field or a function that counts those."
                )
        common["rewinds"] |= plain.stream.endless and plain.repeats_first_epoch
        size, sources, moves_up = max(form.size for form in forms), plan.sorted_sources[0], bool(sorting.bounds)
        schedule = Bucketed(**common, global_batch=size, buckets=forms, sources=sources, moves_up=moves_up)
    else:
        ramp = batching.ramp or ((0, plain.global_batch),)
        schedule = Ramped(**common, global_batch=max(size for _, size in ramp), ramp=ramp, ceiling=batching.ceiling)
    check_step_size(plan, schedule.global_batch)
    if isinstance(schedule, Bucketed) and not schedule.steps_in_epoch(Position()):
        raise HeadraceError(
            f"The dataset's {plan.size:,} samples fill no step of any of its {len(schedule.forms):,} buckets, whose "
            f"smallest takes {min(form.size for form in schedule.forms):,}. Use smaller steps, or drop_last=False."
            + " To put near values in one bucket, give budget= or bounds=."
            * (not schedule.moves_up)
        )
    if not schedule.repeats_first_epoch:
        _check_shares(schedule, has_budget=bool(sorting and sorting.asked.device_budget))
    return schedule


def _forms(sorting: Sorting, global_batch: int, ceiling: int) -> list[StepKind]:
    count, device_budget = len(sorting.labels), sorting.asked.device_budget
    forms = []
    for size, bound in zip(sorting.sizes or [global_batch] * count, sorting.bounds or [0] * count, strict=True):
        fitting = max(1, int(device_budget // bound)) if device_budget else 0
        forms.append(StepKind(size, min(filter(None, (ceiling, fitting)), default=0), bound))
    return forms


def _check_shares(schedule: Shaped, *, has_budget: bool) -> None:
    ranks, counts = schedule.topology.world_size, set(map(schedule.batches_of, schedule.forms))
    if schedule.forms[0].ceiling and schedule.accumulate > 1 and counts != {schedule.accumulate}:
        raise HeadraceError(
            f"accumulate_grad_batches is {schedule.accumulate}, but with a ceiling for one device, headrace works out "
            "the accumulation for the ranks at hand. Leave it out."
        )
    short = [form for form in schedule.forms if form.size < ranks * schedule.batches_of(form)]
    if not short or schedule.pad_last:
        return
    form = min(short)
    which = f", in the bucket up to {form.bound:,}," if form.bound else ""
    others = f" So it is with {len(short):,} of the sizes." if len(short) > 1 else ""
    if form.size >= ranks and form.ceiling:
        raised = f"device_budget={2 * max(each.bound for each in short):,}" if has_budget else "batch_size=2"
        fix = f"Allow one device 2 samples in a batch, with {raised}, or use a number of ranks that divides the size."
    else:
        fix = (
            "Use larger steps or a larger budget, or fewer ranks"
            + " or accumulated batches" * (form.size >= ranks)
            + "."
        )
    raise HeadraceError(
        f"A step of {form.size:,} sample(s){which} can't give {schedule.batches_of(form)} batch(es) to each of "
        f"{ranks:,} rank(s).{others} {fix}"
    )


def fixed_count(schedule: Schedule, host: str) -> int:
    """The batches in a step, for a host that takes one count for the whole run."""
    counts = sorted(map(schedule.batches_of, schedule.forms)) if isinstance(schedule, Shaped) else [schedule.accumulate]
    if counts[0] < counts[-1]:
        raise HeadraceError(
            f"{host} fixes the accumulation at the start, but these steps need {counts[0]} to {counts[-1]} batches. "
            f"Leave out batch_size or device_budget, and set the accumulation to {counts[-1]} yourself."
        )
    return counts[0]


def log_shapes(plan: Plan, schedule: Schedule, position: Position, samples_seen: int) -> None:
    if not isinstance(schedule, Shaped) or schedule.repeats_first_epoch:
        return
    ranks, counts = schedule.topology.world_size, _span([schedule.batches_of(form) for form in schedule.forms])
    log.info(
        f"A step has {_span([form.size for form in schedule.forms])} samples, in {counts} batch(es) on each of "
        f"{ranks:,} rank(s)." + (f" There are {len(schedule.forms):,} buckets." if plan.sorting else "")
    )
    if isinstance(schedule, Ramped):
        for (first, size), (step, following) in list(pairwise(schedule.ramp))[:_MOST_KEYS_LOGGED]:
            if step > position.step:
                samples_seen += size * (step - max(first, position.step))
                log.info(f"At step {step:,}, after {samples_seen:,} samples, the global batch is {following:,}.")
    elif isinstance(schedule, Bucketed) and not schedule.carries_on and (dropped := schedule.dropped):
        log.info(f"{dropped:,} samples fill no step, and are dropped from each epoch. drop_last=False keeps them.")


def _span(numbers: Sequence[int]) -> str:
    return f"{min(numbers):,}" + f" to {max(numbers):,}" * (min(numbers) < max(numbers))
