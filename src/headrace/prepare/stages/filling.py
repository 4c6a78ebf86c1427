"""Short tasks leave small chunks. Before the commit, neighbours are joined until the chunks average half full.

Joining writes the samples again, so the smallest chunks go first, and larger ones only if that was not enough.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from headrace.formats.native.chunk import ChunkInfo
from headrace.formats.native.writer import ChunkOptions, Written, join_chunks
from headrace.prepare.inputs.fingerprint import Fingerprint
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.output.journal import Record
from headrace.prepare.stages.transfers import storage_faults
from headrace.prepare.stages.work import JobStage, TaskOutput, Work

_WORTH_A_BAR_BYTES = 500_000_000
_SHARES_OF_A_CHUNK = (0.125, 0.25, 0.5, 0.75, 1)
_ROUNDING = 1e-10  # Less than a byte of the largest chunk.


def with_fuller_chunks(run: Callable[[JobStage], list[Record]], written: Written, options: ChunkOptions) -> Written:
    most_chunks = 2 * options.fill(written.chunks)
    for share in _SHARES_OF_A_CHUNK:
        groups = _grouped(written.chunks, options, share)
        if len(groups) <= most_chunks:
            break
    if not (small := [group for group in groups if len(group) > 1]):
        return written
    size = sum(chunk.body_bytes for group in small for chunk in group)
    stage = JobStage(
        name=f"join{Fingerprint().add([[chunk.name for chunk in group] for group in small]).hex()[:16]}",
        label="join small chunks" if size > _WORTH_A_BAR_BYTES else None,
        work=_JoiningWork(options),
        inputs=Inputs(small),
    )
    joined = iter(chunk for record in run(stage) for chunk in record.written.chunks)
    return replace(written, chunks=[next(joined) if len(group) > 1 else group[0] for group in groups])


def _grouped(chunks: Sequence[ChunkInfo], options: ChunkOptions, share: float) -> list[list[ChunkInfo]]:
    groups: list[list[ChunkInfo]] = []
    fill = 0.0
    for chunk in chunks:
        own = options.fill([chunk])
        if groups and groups[-1][0].encoding == chunk.encoding and fill + own <= share + _ROUNDING:
            groups[-1].append(chunk)
            fill += own
        else:
            groups.append([chunk])
            fill = own
    return groups


@dataclass(frozen=True)
class _JoiningWork(Work):
    options: ChunkOptions

    def add(self, output: TaskOutput, number: int, item: list[ChunkInfo]) -> None:
        with storage_faults():
            output.copies.append(join_chunks(output.store, item, output.name_for_copy(number), self.options))
