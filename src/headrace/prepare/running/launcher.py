"""Ranks that a launcher started, which share a job through its output location alone.

The inputs are cut into shares, the same on every rank, and a rank that needs work claims the next share by creating
a file. Each rank also keeps a status file, from which the others learn that it has arrived, finished or failed.
Rank 0 commits.

Status files outlive a kill. So each holds a random name for its process, and counts only once it has repeated the
name of the process that reads it.
"""

import json
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace

from headrace.errors import HeadraceError, log
from headrace.formats.native.index import read_index
from headrace.prepare.output import deleting
from headrace.prepare.output.destination import Destination, new_id
from headrace.prepare.output.job import Call
from headrace.prepare.output.journal import Journal, Record, in_order
from headrace.prepare.running.backlog import FindShare
from headrace.prepare.running.team import Execution, Team
from headrace.prepare.stages.work import JobStage, summary
from headrace.storage.store import MissingFileError
from headrace.system.runtime import runtime
from headrace.system.threads import in_parallel, start_thread
from headrace.topology import Topology

ARRIVAL_SECONDS = 1800
SILENCE_SECONDS = 600
_BEAT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 2
_FIRST_NOTICE_SECONDS = 30
_SHARES_PER_RANK = 4
_MAX_SHARE = 1 << 16


def team_for(destination: Destination, call: Call, execution: Execution) -> Team:
    make = _launched_team if execution.executor == "launcher" else Team
    return make(destination, call, execution)


def _launched_team(destination: Destination, call: Call, execution: Execution) -> Team:
    topology = Topology.detect()
    if topology.world_size == 1:
        return Team(destination, call, execution)
    return (_Leader if topology.rank == 0 else _Follower)(destination, call, execution, topology)


@dataclass(frozen=True, kw_only=True)
class _Status:
    name: str
    function: str
    knows: Sequence[str] = ()
    job: str = ""
    committed: bool = False
    agreement: str = ""
    """What must be the same on every rank."""
    takes_turns: bool = False
    """Whether shares go to the ranks in turn, since the store would let two of them claim the same."""
    stages_done: int = 0
    error: str | None = None
    beat: int = 0


class _Rank(Team):
    def __init__(self, destination: Destination, call: Call, execution: Execution, topology: Topology) -> None:
        self.rank, self.world_size, self.ranks_per_node = topology.rank, topology.world_size, topology.ranks_per_node
        self._files = destination.journal
        shared = {name: digest for name, digest in call.digests.items() if name != "function"}
        agreement = json.dumps([call.kind, call.mode, self.world_size, shared])
        self._status = _Status(name=new_id(), agreement=agreement, function=call.digests["function"])
        # fn may use its node's name or rank. A follower's is compared only if it was the leader's last time.
        earlier = None if self.leads else self._read(self.rank)
        compares = self.leads or (earlier is not None and destination.is_under_way(earlier.function))
        super().__init__(destination, call if compares else replace(call, digests=shared), execution)
        self._launch = self._status.name
        self._peers: dict[int, tuple[_Status, float]] = {}
        """Each one's last status, and when that changed."""
        self._writing, self._silenced = threading.Lock(), threading.Event()

    @contextmanager
    def _announcing(self) -> Iterator[None]:
        def beat() -> None:
            while not self._silenced.wait(_BEAT_SECONDS):
                # If the store stays out of reach, the work itself will say so.
                with suppress(HeadraceError), runtime.busy(background=True):
                    self._publish(lambda status: status)

        self._publish(lambda status: status)
        start_thread(beat)
        try:
            yield
        except BaseException as error:
            message = summary(error)
            with suppress(HeadraceError):
                self._publish(lambda status: replace(status, error=message))
            raise
        finally:
            self._fall_silent()

    def _publish(self, change: Callable[[_Status], _Status]) -> None:
        with self._writing:
            if not self._silenced.is_set():
                self._status = replace(change(self._status), beat=self._status.beat + 1)
                self._files.write(f"{self.rank}.status", json.dumps(asdict(self._status)).encode())

    def _fall_silent(self) -> None:
        with self._writing:
            self._silenced.set()

    def _read(self, rank: int) -> _Status | None:
        try:
            return _Status(**json.loads(self._files.read_latest(f"{rank}.status")))
        except (MissingFileError, TypeError, ValueError):
            return None

    def _meet(self, rank: int, status: _Status) -> None:
        if status.agreement != self._status.agreement:
            raise HeadraceError(
                f"Ranks {self.rank} and {rank} were given different inputs or options, or disagree on the number of "
                "ranks. Every rank must make the same call, with all the inputs in the same order."
            )
        self._peers[rank] = status, time.monotonic()

    def _hear(self, rank: int, status: _Status | None) -> None:
        last, since = self._peers[rank]
        again = "Finished work is kept: launch the job again on all ranks."
        if status and status.name != last.name:
            raise HeadraceError(f"Rank {rank} has started again while the others ran. {again}")
        if status and status.error:
            raise HeadraceError(f"Rank {rank} failed: {status.error}")
        if status and status != last:
            self._peers[rank] = status, time.monotonic()
        elif time.monotonic() - since > SILENCE_SECONDS:
            raise HeadraceError(f"Rank {rank} has given no sign of life for {SILENCE_SECONDS} s. {again}")

    def _await(self, missing: Callable[[], list[int]], to: str, limit: float = float("inf")) -> None:
        """Until no rank is `missing`. Without a limit, `missing` raises when one falls silent."""
        began, notice = time.monotonic(), _FIRST_NOTICE_SECONDS
        while ranks := missing():
            waited = time.monotonic() - began
            who = f"rank {ranks[0]}" + f" and {len(ranks) - 1} more" * (len(ranks) > 1)
            if waited > limit:
                raise HeadraceError(
                    f"Rank {self.rank} waited {limit:.0f} s for {who} to {to}. Check that every rank makes this call, "
                    f"and that {self.job.store.url} is a bucket or a file system that they all share."
                )
            if waited > notice:
                log.info(f"Rank {self.rank} is waiting for {who} to {to} in {self.job.store.url}.")
                notice *= 2
            time.sleep(min(0.02 + waited / 10, _LONGEST_PAUSE_SECONDS))

    def _share(self, stage: JobStage) -> FindShare:
        """Shares are short at the start, and at the end if that is known, so that the ranks finish together."""
        edges, owned, count = [0], {}, stage.inputs.count

        def share(number: int) -> tuple[int, bool]:
            while edges[-1] <= number:
                scale = edges[-1] if count is None else min(edges[-1], count - edges[-1])
                edges.append(edges[-1] + min(max(scale // (_SHARES_PER_RANK * self.world_size), 1), _MAX_SHARE))
            place = bisect_right(edges, number)
            if self._status.takes_turns:
                return edges[place], place % self.world_size == self.rank
            if place not in owned:
                name = f"{self.job.id}-{self._launch}-{stage.name}-{place}.claim"
                owned[place] = self._files.swap(name, self._status.name.encode(), None)
            return edges[place], owned[place]

        return share

    def _finish_stage(self) -> None:
        self._publish(lambda status: replace(status, stages_done=status.stages_done + 1))


class _Leader(_Rank):
    @contextmanager
    def working(self) -> Iterator[None]:
        self.job.begin()
        self._status = replace(self._status, job=self.job.id, committed=self.job.committed)
        with self._announcing():
            self._publish(self._with_turns_if_needed)
            self._await(self._absent, "arrive", ARRIVAL_SECONDS)
            yield
        self.job.tidy_up()

    def _with_turns_if_needed(self, status: _Status) -> _Status:
        can_claim = self._files.excludes_rivals("0.status", json.dumps(asdict(status)).encode())
        return replace(status, takes_turns=not can_claim)

    def _absent(self) -> list[int]:
        """First those that haven't answered, then those that haven't seen that their answer came."""
        absent = [rank for rank in range(1, self.world_size) if rank not in self._peers]
        statuses = dict(zip(absent, in_parallel(self._read, absent), strict=True))
        answered = {rank: each for rank, each in statuses.items() if each and self._status.name in each.knows}
        if new := [each.name for each in answered.values() if each.name not in self._status.knows]:
            self._publish(lambda status: replace(status, knows=[*status.knows, *new]))
        for rank, status in answered.items():
            if status.job == self.job.id or status.agreement != self._status.agreement:
                self._meet(rank, status)
        return [rank for rank in absent if rank not in self._peers]

    def _unfinished(self) -> list[int]:
        ranks = [rank for rank, (last, _) in self._peers.items() if last.stages_done <= self._status.stages_done]
        for rank, status in zip(ranks, in_parallel(self._read, ranks), strict=True):
            self._hear(rank, status)
        return [rank for rank in ranks if self._peers[rank][0].stages_done <= self._status.stages_done]

    def _check(self) -> None:
        super()._check()
        self._unfinished()

    def _gather(self, stage: JobStage, journal: Journal, own: list[Record], count: int, *, last: bool) -> list[Record]:
        self._await(self._unfinished, "finish")
        records = in_order(journal.read(), count)
        accept = stage.new_check()
        for record in records:
            accept(record)
        self._finish_stage()
        # A rank that waited between two stages has been alive without being heard.
        self._peers = {rank: (status, time.monotonic()) for rank, (status, _) in self._peers.items()}
        return records


class _Follower(_Rank):
    @contextmanager
    def working(self) -> Iterator[None]:
        with self._announcing():
            self._await(self._greet, "arrive", ARRIVAL_SECONDS)
            yield
        self._await(self._commit_pending, "commit")
        # The last beat may have come after the leader tidied up.
        deleting.delete_from_journal(self.job.destination, [f"{self.rank}.status"])
        deleting.delete_job_file(self.job.destination, self.job.id)
        if self.job.call.kind != "map":
            index = read_index(self.job.store)
            if index is None or index.metadata.get("job") != self.job.id:
                raise self.job.lost()

    def _greet(self) -> list[int]:
        leader = self._read(0)
        if leader and self._status.name in leader.knows:
            self._meet(0, leader)
            self._launch = leader.name
            self.job.follow(leader.job, committed=leader.committed)
            self._publish(lambda status: replace(status, job=leader.job, takes_turns=leader.takes_turns))
            return []
        if leader and leader.name not in self._status.knows:
            self._publish(lambda status: replace(status, knows=[leader.name]))
        return [0]

    def _commit_pending(self) -> list[int]:
        # In this order: once the job is over, the leader may write the status of its next one.
        leader = self._read(0)
        if not self.job.destination.is_under_way(self.job.id):
            return []
        self._hear(0, leader)
        return [0]

    def _check(self) -> None:
        self._hear(0, self._read(0))

    def _gather(self, stage: JobStage, journal: Journal, own: list[Record], count: int, *, last: bool) -> list[Record]:
        def behind() -> list[int]:
            self._check()
            return [0] if self._peers[0][0].stages_done < self._status.stages_done else []

        self._finish_stage()
        if last:
            return []
        self._await(behind, "finish")
        return in_order(journal.read(), count)
