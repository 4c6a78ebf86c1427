"""`merge_datasets`: join datasets without decoding them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.errors import HeadraceError, brief
from headrace.formats.native.chunk import Chunk, ChunkInfo
from headrace.formats.native.index import INDEX_NAME, ChunkTable, Index, read_index
from headrace.prepare.inputs.fingerprint import Fingerprint
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.output.destination import Destination
from headrace.prepare.output.job import Call
from headrace.prepare.output.joining import join_indexes
from headrace.prepare.running.team import Execution, Team
from headrace.prepare.stages.transfers import storage_faults
from headrace.prepare.stages.work import JobStage, TaskOutput, Work
from headrace.storage.locations import Location, open_store
from headrace.storage.store import Store

_WORKERS = 4


@with_litdata_arguments
def merge_datasets(
    input_dirs: Iterable[Location], output_dir: Location, *, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Write one dataset that holds the samples of these, in this order. The chunks are verified and copied.

    After a kill or an error, the same call goes on where it stopped.

    Example:
        >>> merge_datasets(["rows", "rows"], "twice")
        >>> len(StreamingDataset("twice"))
        200
    """
    if isinstance(input_dirs, str | os.PathLike) or not isinstance(input_dirs, Iterable):
        raise HeadraceError(f"input_dirs must be a list of datasets' locations, but is {brief(input_dirs)}.")
    stores = [open_store(each, storage_options) for each in input_dirs]
    if not stores:
        raise HeadraceError("input_dirs is empty. Give the locations of the datasets to merge.")
    indexes = [_index_of(store) for store in stores]
    joined = join_indexes([(store.url, index) for store, index in zip(stores, indexes, strict=True)])
    chunks = [(source, index.chunks[n]) for source, index in enumerate(indexes) for n in range(len(index.chunks))]
    call = Call(kind="merge_datasets", mode=None, digests={"inputs": Fingerprint().add(joined.chunks.rows).hex()})
    execution = Execution(num_workers=_WORKERS, executor=None, on_error="raise")
    team = Team(Destination.open(output_dir, storage_options), call, execution)
    with team.working():
        if not team.job.committed:
            records = team.run(JobStage(name="copy", label="merge", work=_CopyWork(stores), inputs=Inputs(chunks)))
            copies = ChunkTable.of([chunk for record in records for chunk in record.written.chunks])
            # What the sources' jobs skipped is listed in the sources.
            metadata = {key: value for key, value in joined.metadata.items() if key not in ("skipped", "inputs")}
            team.job.commit(replace(joined, chunks=copies, metadata=metadata))


def _index_of(store: Store) -> Index:
    if index := read_index(store):
        return index
    raise HeadraceError(
        f"{store.url} has no {INDEX_NAME}, so it can't be merged. Check the path, and that optimize() has finished. "
        "Join data of another format, such as Parquet, with `headrace convert SOURCE OUTPUT --mode append` for each."
    )


@dataclass(frozen=True)
class _CopyWork(Work):
    sources: Sequence[Store]

    def add(self, output: TaskOutput, number: int, item: tuple[int, ChunkInfo]) -> None:
        source, info = item
        with storage_faults():
            data = Chunk(self.sources[source], info).verified_file()
        output.copies.append(replace(info, name=output.name_for_copy(number)))
        output.uploads.start(output.copies[-1].name, data)
