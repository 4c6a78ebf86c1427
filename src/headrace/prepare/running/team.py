"""Runs a job's stages to the end, alone or together with other ranks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from headrace.arguments import one_of, optional_number
from headrace.errors import HeadraceError, log
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.output.destination import Destination
from headrace.prepare.output.job import Call, OutputJob
from headrace.prepare.output.journal import Journal, Record, in_order
from headrace.prepare.running.backlog import Backlog, FindShare
from headrace.prepare.running.pool import Pool, ThisProcess
from headrace.prepare.running.processes import Processes
from headrace.prepare.running.scheduler import Scheduler
from headrace.prepare.running.tasks import Assignment, WorkerPlace
from headrace.prepare.stages.transfers import TransferError
from headrace.prepare.stages.work import JobStage
from headrace.system.cpus import usable_cpus


@dataclass(frozen=True, kw_only=True)
class Execution:
    """The arguments that say how a job runs. None of them changes what it makes."""

    num_workers: int | None
    executor: str | None
    on_error: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "num_workers", optional_number("num_workers", self.num_workers, least=0))
        one_of("executor", self.executor, (None, "ray", "launcher"))
        one_of("on_error", self.on_error, ("raise", "skip"))
        if self.executor == "ray" and self.num_workers == 0:
            raise HeadraceError('num_workers=0 runs fn in this process, so it can\'t go with executor="ray".')


class Team:
    """This process and its workers. A subclass adds the other ranks."""

    rank, world_size, ranks_per_node = 0, 1, 1

    def __init__(self, destination: Destination, call: Call, execution: Execution) -> None:
        self.job, self._execution = OutputJob(destination, call), execution

    @property
    def leads(self) -> bool:
        """Only the leader commits."""
        return self.rank == 0

    @contextmanager
    def working(self) -> Iterator[None]:
        self.job.begin()
        try:
            yield
        except HeadraceError:
            self.job.withdraw()
            self.job.check_unchallenged()  # The other writer may have deleted our files, and so be the real cause.
            raise
        self.job.tidy_up()

    def run(self, stage: JobStage, *, last: bool = True) -> list[Record]:
        """The stage's records, in order. After the last stage, only the leader gets them."""
        journal = Journal(self.job.destination, self.job.id, stage.name)
        own, count = self._work(stage, journal, self._share(stage), self._check, whole=self.world_size == 1)
        return self._gather(stage, journal, own, count, last=last)

    def run_without_ranks(self, stage: JobStage) -> list[Record]:
        """For what the leader does after the others have finished."""
        journal = Journal(self.job.destination, self.job.id, stage.name)
        return in_order(*self._work(stage, journal, _everything, self.job.check_unchallenged, whole=True))

    def _work(
        self, stage: JobStage, journal: Journal, share: FindShare, check: Callable[[], None], *, whole: bool
    ) -> tuple[list[Record], int]:
        """The records from before and from this rank, and the number of inputs."""
        backlog = Backlog(stage.inputs, share)
        call, found = self.job.call, _usable(stage, journal)
        records = backlog.pass_over(found, verify=not call.resumes)
        if len(records) < len(found) and not (call.resumes or call.overwrites):
            first = found[len(records)]
            raise self.job.changed(
                "inputs", f" The first change is among inputs {first.start:,} to {first.stop - 1:,}."
            )
        # From the end, so that a rank that looks meanwhile finds the same first record that no longer applies.
        for record in reversed(found[len(records) :]):
            journal.discard(record)
        done = sum(record.stop - record.start for record in records)
        if done and self.leads and stage.label:
            log.info(f"Going on with the unfinished job in {self.job.store.url}: {done:,} inputs are done.")
        refused: list[Record] = []
        accept = stage.new_check()
        for record in records:
            accept(record)

        def on_record(record: Record) -> None:
            refused.append(record)
            accept(record)
            records.append(refused.pop())

        assignment = Assignment(work=stage.work, journal=journal, dataset=stage.inputs.dataset, skips=stage.skips)
        pool = self._pool(assignment, stage.inputs)
        try:
            scheduler = Scheduler(assignment, backlog, pool, on_record=on_record, check=check)
            if whole:
                scheduler.run(stage.label, done, backlog.count)
            else:
                scheduler.run(f"{stage.label}, rank 0 of {self.world_size}" if self.leads else None, 0, None)
        finally:
            pool.close()
            if refused:  # Other workers will have made more of the same.
                _usable(stage, journal)
        assert backlog.count is not None
        return records, backlog.count

    def _share(self, stage: JobStage) -> FindShare:
        return _everything

    def _check(self) -> None:
        self.job.check_unchallenged()

    def _gather(self, stage: JobStage, journal: Journal, own: list[Record], count: int, *, last: bool) -> list[Record]:
        return in_order(own, count)

    def _pool(self, assignment: Assignment, inputs: Inputs) -> Pool:
        workers = self._execution.num_workers
        if self._execution.executor == "ray":
            from headrace.prepare.running.ray import RayActors

            return RayActors(assignment, workers)
        if workers is None:
            workers = max((assignment.work.gpus() or usable_cpus()) // self.ranks_per_node, 1)
        each, local_rank = max(workers, 1), self.rank % self.ranks_per_node
        places = [WorkerPlace(self.rank * each + n, self.world_size * each, local_rank * each + n) for n in range(each)]
        if workers:
            return Processes(assignment, places, inputs.items, self.job.call.open_files)
        return ThisProcess(assignment, places[0])


def _everything(number: int) -> tuple[int, bool]:
    return sys.maxsize, True


def _usable(stage: JobStage, journal: Journal) -> list[Record]:
    """The records that pass the stage's check. The others are discarded, so that a corrected `fn` can redo them."""
    kept, accept = [], stage.new_check()
    for record in journal.read():
        try:
            accept(record)
            kept.append(record)
        except TransferError:
            raise
        except HeadraceError:
            journal.discard(record)
    return kept
