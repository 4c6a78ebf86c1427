"""`optimize`: write a dataset."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from headrace.arguments import byte_size, one_of, optional_number, whole_number
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.datasets.tokens import TokensLoader, needs_signed_labels
from headrace.errors import HeadraceError, brief, log, warn
from headrace.formats.native.compression import Codec
from headrace.formats.native.index import INDEX_NAME, Index
from headrace.formats.native.pending import MAX_CHUNK_BYTES
from headrace.formats.native.writer import ChunkOptions, Written
from headrace.prepare.inputs.fingerprint import digest_of_inputs
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.inputs.lookups import StoredSamples
from headrace.prepare.inputs.overlap import OutputArea
from headrace.prepare.output.destination import Destination
from headrace.prepare.output.job import MODES, Call
from headrace.prepare.output.joining import (
    Content,
    check_same_content,
    check_same_metadata,
    contents_of,
    join_indexes,
    type_conflict,
)
from headrace.prepare.output.journal import Record
from headrace.prepare.running.calls import (
    call_of,
    checked_inputs,
    describe_counts,
    first_failure,
    list_skipped,
    not_empty,
)
from headrace.prepare.running.launcher import team_for
from headrace.prepare.running.team import Execution, Team
from headrace.prepare.stages.filling import with_fuller_chunks
from headrace.prepare.stages.packing import check_pad_values, packing_stage
from headrace.prepare.stages.samples import SampleWork
from headrace.prepare.stages.work import JobStage
from headrace.storage.locations import Location
from headrace.system.scratch import Scratch

_TRIAL_INPUTS = 10
_SHOWN_FIELDS = 32
_NEW = "the new data"


@with_litdata_arguments
def optimize(
    fn: Callable[[Any], Any],
    inputs: Iterable[Any],
    output_dir: Location,
    *,
    chunk_bytes: int | str | None = "64MB",
    chunk_size: int | None = None,
    compression: str | None = None,
    item_loader: TokensLoader | None = None,
    num_workers: int | None = None,
    mode: str | None = None,
    on_error: str = "raise",
    executor: str | None = None,
    fast_dev_run: bool | int = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a dataset of the samples that `fn` returns or yields for each input, in the order of the inputs.

    The dataset appears all at once, at the end. After a kill or an error, the same call goes on where it stopped.

    Args:
        fn: Takes one input. It returns a sample, or is a generator of any number of them. None is left out.
        inputs: A list, a generator or a dataset. Remote files from `list_files` reach `fn` as local paths.
        output_dir: A folder, or an `s3://`, `gs://` or `az://` location.
        chunk_bytes: The most that a chunk holds before compression. The default makes few files, and a worker needs
            memory for only about four of them.
        chunk_size: The most samples in a chunk, or tokens under `TokensLoader`.
        compression: "zstd" or "gzip", or either with a level, as in "zstd:9". It is off by default, since uncompressed
            local data is read in place.
        item_loader: `TokensLoader()` if the samples are documents of tokens.
        num_workers: Processes on each machine, by default one for each core. With 0, `fn` runs in this process.
            Under Ray, the number on the whole cluster.
        mode: "append" adds to a dataset and "overwrite" replaces it. "resume" goes on with an unfinished job even
            though `fn`, the inputs or the options have changed. If that job replaces a dataset, it takes
            "resume-overwrite". By default an existing dataset is an error, so that nothing is lost by accident.
        on_error: With "skip", an input that fails is left out, and listed in a file in `output_dir`. The default is
            to raise, so that no data is missing unnoticed.
        executor: "ray" runs on a Ray cluster. "launcher" shares the work between the copies of this script that
            SLURM, torchrun or Vertex AI started.
        fast_dev_run: Try the first 10 inputs, or this many, and log what they give. `output_dir` is not touched.
        storage_options: For the client of `output_dir`'s store.

    Example:
        >>> optimize(lambda number: {"square": number**2}, range(10), "squares")
        >>> StreamingDataset("squares")[3]
        {'square': 9}
    """
    recipe = Recipe.of(fn, chunk_bytes, chunk_size, compression, item_loader)
    execution = Execution(num_workers=num_workers, executor=executor, on_error=on_error)
    write_dataset(recipe, inputs, Destination.open(output_dir, storage_options), execution, mode, fast_dev_run)


@dataclass(frozen=True)
class Recipe:
    """All that decides what is made of the inputs."""

    work: SampleWork
    packing: TokensLoader | None
    metadata: Mapping[str, Any]

    @staticmethod
    def of(
        fn: Callable[[Any], Any],
        chunk_bytes: int | str | None,
        chunk_size: int | None,
        compression: str | None,
        item_loader: TokensLoader | None,
        *,
        own_reader: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> "Recipe":
        if item_loader is not None and not isinstance(item_loader, TokensLoader):
            raise HeadraceError(f"item_loader must be None or headrace's TokensLoader(), but is {brief(item_loader)}.")
        if chunk_bytes is None:
            chunk_bytes = "64MB" if chunk_size is None else MAX_CHUNK_BYTES
        options = ChunkOptions(
            chunk_bytes=byte_size("chunk_bytes", chunk_bytes),
            chunk_size=optional_number("chunk_size", chunk_size),
            codec=None if compression is None else Codec.parse(compression),
            tokens=item_loader is not None,
        )
        packing = replace(item_loader, boundaries=False) if item_loader and item_loader.packing else None
        noted: dict[str, Any] = {"tokens": True} if item_loader else {}
        if packing:
            noted["packed_block_size"] = packing.block_size
        work = SampleWork(fn, options, own_reader, signed_labels=packing is not None and needs_signed_labels(packing))
        return Recipe(work, packing, {**noted, **(metadata or {})})


def write_dataset(
    recipe: Recipe, given: Any, output: Destination, execution: Execution, mode: str | None, fast_dev_run: bool | int
) -> Index | None:
    """Returns the dataset's index, if this process committed it."""
    one_of("mode", mode, MODES)
    trial = _TRIAL_INPUTS if fast_dev_run is True else whole_number("fast_dev_run", fast_dev_run or 0, least=0)
    fn, area = recipe.work.fn, OutputArea(output.store)
    inputs = checked_inputs(fn, given)
    overwrites = "overwrite" in (mode or "") and not trial
    if not (overwrites and output.store.stat(INDEX_NAME)):  # Else reading them is refused below.
        inputs = area.without_own_files(inputs)
    inputs = not_empty(inputs)
    call = call_of("optimize", mode, fn, inputs, (recipe.work.options, recipe.packing, recipe.metadata))
    if trial:
        _try_out(recipe, inputs, replace(call, mode=None), execution, trial)
        return None
    if overwrites:
        inputs = area.refuse_inputs(inputs, [given, fn])
    team = team_for(output, call, execution)
    _run(recipe, inputs, team, execution)
    return team.job.index() if team.leads else None


def describe_contents(index: Index) -> str:
    samples, tokens, size = (int(index.chunks.rows[name].sum()) for name in ("samples", "tokens", "file_bytes"))
    if block_size := index.metadata.get("packed_block_size"):
        return f"{tokens // block_size:,} blocks of {block_size:,} tokens in {size:,} bytes"
    what = f"documents of {tokens:,} tokens" if "tokens" in index.metadata else "samples"
    return f"{samples:,} {what} in {size:,} bytes"


def _run(recipe: Recipe, inputs: Inputs, team: Team, execution: Execution) -> None:
    job, announce, foreign = team.job, None, False
    with team.working():
        # What the job found is only settled now: another may have committed while this one began.
        if job.committed:
            foreign = not job.call.resumes and job.index().metadata["inputs"] != f"{digest_of_inputs(inputs.items):x}"
        else:
            announce = _make_and_commit(recipe, inputs, team, skips=execution.on_error == "skip")
    if foreign:
        raise HeadraceError(
            f"An earlier job in {job.store.url}, with other inputs, was stopped just after it had committed. It is "
            "now complete, but this call has written nothing. Run it again."
        )
    if announce:
        warn(announce)


def _make_and_commit(recipe: Recipe, inputs: Inputs, team: Team, *, skips: bool) -> str | None:
    """Returns a warning, if inputs were skipped."""
    job, options = team.job, recipe.work.options
    old = job.index() if job.appends else None
    if old:
        check_same_metadata((job.store.url, _NEW), old.metadata, recipe.metadata)
    # A record that fails the check is discarded, and a mistake in new settings must not cost the old work.
    check = partial(_ContentCheck, replace(recipe, packing=None) if job.call.resumes else recipe, job.store.url, old)
    stage = JobStage(name="fn", label="optimize", work=recipe.work, inputs=inputs, skips=skips, new_check=check)
    parts = records = team.run(stage, last=recipe.packing is None)
    documents = sum(record.written.count for record in records)
    if recipe.packing and documents:
        parts = team.run(packing_stage(job.store, _joined(records), recipe.packing, options))
    if not team.leads:
        return None
    counts = describe_counts(records if parts is records else [*records, *parts], documents)
    if not any(part.written.count for part in parts):
        failure = first_failure(job, records)
        job.forget_records()  # They would only stand in the way of a corrected call.
        why = f"The first to fail was {failure}" if failure else counts or "Check the inputs and what fn yields."
        raise HeadraceError(f"No input gave a sample, and a dataset can't be empty. {why}")
    written = with_fuller_chunks(team.run_without_ranks, _joined(parts), options)
    if recipe.packing:
        written = replace(written, features=sorted([*written.features, "packed"]))
    metadata = {**recipe.metadata, "inputs": f"{sum(record.inputs_digest for record in records):x}"}
    if isinstance(inputs.dataset, StoredSamples) and not job.call.resumes:
        metadata["made_from"] = inputs.dataset.identity
    lists, announce = list_skipped(job, records)
    index = written.as_index({**metadata, "skipped": lists} if lists else metadata)
    job.commit(join_indexes([(job.store.url, old), (_NEW, index)]) if old else index)
    if counts:
        log.warning(f"Wrote {describe_contents(index)}. {counts}")
    return announce


def _joined(records: list[Record]) -> Written:
    return Written.join([record.written for record in records])


class _ContentCheck:
    """Stops a job at its first task whose tokens or columns could not be joined with the rest."""

    def __init__(self, recipe: Recipe, url: str, old: Index | None) -> None:
        self._packing, self._url = recipe.packing, url
        self._fields = old.fields if old and recipe.work.own_reader else None
        self._tokens = recipe.work.options.tokens or (old is not None and "tokens" in old.metadata)
        self._first: tuple[str, set[Content]] | None = (url, contents_of(old.chunks.encodings)) if old else None

    def __call__(self, record: Record) -> None:
        if conflict := type_conflict((self._url, _NEW), self._fields, record.written.fields):
            raise HeadraceError(f"{conflict} Give it one type (in CSV, with --column-type), or keep them apart.")
        contents = contents_of(chunk.encoding for chunk in record.written.chunks)
        if self._tokens and contents:
            name = f"the output of input {record.start:,}"
            self._first = self._first or (name, contents)
            check_same_content((self._first[0], name), (self._first[1], contents), tokens=True)
            if self._packing:
                check_pad_values(self._packing, contents.copy().pop() or ())


def _try_out(recipe: Recipe, inputs: Inputs, call: Call, execution: Execution, count: int) -> None:
    items = list(islice(inputs.items, count)) if isinstance(inputs.items, Iterator) else inputs.items[:count]
    with closing(Scratch()) as scratch:
        # Other machines can't see the temporary folder.
        here = execution if execution.executor is None else replace(execution, executor=None, num_workers=None)
        team = Team(Destination.open(scratch.path / "trial"), call, here)
        _run(recipe, replace(inputs, items=items), team, here)
        index = team.job.index()
    report = f"fast_dev_run: {len(items):,} inputs gave {describe_contents(index)}."
    if index.fields:
        fields = [f"{brief(key)} ({' or '.join(types)})" for key, types in islice(index.fields.items(), _SHOWN_FIELDS)]
        report += f" Fields: {', '.join(fields)}."
    if inputs.count:
        size = int(index.chunks.rows["file_bytes"].sum())
        report += f" At that rate, all {inputs.count:,} would take {size * inputs.count // len(items):,} bytes."
    log.info(f"{report} Nothing was kept.")
