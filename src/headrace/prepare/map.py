"""`map`: run a function that writes its own files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from headrace.arguments import one_of, optional_number
from headrace.compat.litdata.arguments import with_litdata_arguments
from headrace.errors import warn
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.inputs.overlap import OutputArea
from headrace.prepare.output.destination import Destination
from headrace.prepare.running.calls import call_of, checked_inputs, list_skipped, not_empty
from headrace.prepare.running.launcher import team_for
from headrace.prepare.running.team import Execution
from headrace.prepare.stages.files import CollisionCheck, FileWork
from headrace.prepare.stages.work import JobStage
from headrace.storage.locations import Location


@with_litdata_arguments
def map(
    fn: Callable[..., Any],
    inputs: Iterable[Any],
    output_dir: Location,
    *,
    num_workers: int | None = None,
    batch_size: int | None = None,
    mode: str | None = None,
    on_error: str = "raise",
    executor: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Call `fn(input, output_dir)` for each input. After a kill or an error, the same call goes on where it stopped.

    The job stops if one input's file replaces another's.

    Args:
        fn: Writes files into the `Path` that it is given. If it has a `device` parameter, that gets its worker's
            device, such as "cuda:1" or "cpu". An `nn.Module` is moved there.
        inputs: A list, a generator or a dataset. A `StreamingDataLoader` gives batches that hold each sample once.
        output_dir: A folder. For a location in a bucket, `fn` gets a scratch folder that is then uploaded.
        num_workers: By default one for each core, or for each GPU if `fn` uses them.
        batch_size: Give `fn` lists of this many inputs.
        mode: If an unfinished job has another `fn` or other inputs, "resume" keeps its finished work, and
            "overwrite" starts again. Neither deletes a file that `fn` wrote.
        on_error: As for `optimize`.
        executor: As for `optimize`.
        storage_options: For the client of `output_dir`'s store.

    Example:
        >>> def write(name, output_dir):
        ...     (output_dir / f"{name}.txt").write_text(name)
        >>> map(write, ["weir", "sluice"], "notes")
        >>> [path.name for path in list_files("notes")]
        ['sluice.txt', 'weir.txt']
    """
    execution = Execution(num_workers=num_workers, executor=executor, on_error=on_error)
    batch_size = optional_number("batch_size", batch_size)
    one_of("mode", mode, (None, "overwrite", "resume"))
    output, checked = Destination.open(output_dir, storage_options), not_empty(checked_inputs(fn, inputs))
    work, call = FileWork(fn), call_of("map", mode, fn, checked, batch_size)
    checked = OutputArea(output.store).refuse_inputs(checked, inputs)
    team, announce = team_for(output, call, execution), None
    with team.working():
        batches = _in_batches(checked, batch_size) if batch_size else checked
        skips, check = on_error == "skip", partial(CollisionCheck, output)
        records = team.run(JobStage(name="fn", label="map", work=work, inputs=batches, skips=skips, new_check=check))
        if team.leads:
            announce = list_skipped(team.job, records)[1]
    if announce:
        warn(announce)


def _in_batches(inputs: Inputs, size: int) -> Inputs:
    items = iter(inputs.items)
    batches = iter(lambda: list(islice(items, size)), [])
    if isinstance(inputs.items, Iterator):
        return replace(inputs, items=batches)
    return Inputs(list(batches), None if inputs.dataset is None else _Batches(inputs.dataset))


@dataclass(frozen=True)
class _Batches:
    dataset: Any

    def __getitem__(self, indices: list[int]) -> list[Any]:
        return [self.dataset[index] for index in indices]
