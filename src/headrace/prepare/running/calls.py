"""What `optimize` and `map` do alike before and after the work."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.prepare.inputs.fingerprint import Fingerprint, digest_of_file
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.output.destination import skipped_name
from headrace.prepare.output.job import Call, OutputJob
from headrace.prepare.output.journal import Record

_LIST_BYTES = 16_000_000
_COUNTED = {
    "none": "fn gave None {:,} times, and those were left out.",
    "drop": 'Documents longer than a block, left out by too_long="drop": {:,} of {documents:,}.',
    "truncate": 'Documents longer than a block, cut short by too_long="truncate": {:,} of {documents:,}.',
    "split": 'Documents longer than a block, spread over several by too_long="split": {:,} of {documents:,}.',
    "pixels": "Images were stored as raw pixels, which take 10 to 20 times the room of a JPEG. To keep the files, give "
    "Image.open(path) as it is, and convert or resize it in a transform. Or save it as JPEG and open that.",
}


def checked_inputs(fn: object, inputs: Any) -> Inputs:
    if not callable(fn):
        raise HeadraceError(f"fn must be a function, but is {brief(fn)}. The order is fn, inputs, output_dir.")
    return inputs if isinstance(inputs, Inputs) else Inputs.of(inputs)


def not_empty(inputs: Inputs) -> Inputs:
    if isinstance(inputs.items, Iterator):
        if first := list(islice(inputs.items, 1)):
            return replace(inputs, items=chain(first, inputs.items))
    elif inputs.items:
        return inputs
    raise HeadraceError(
        "The inputs are empty, so there is nothing to do. Check the files, or that a generator is not used up."
    )


def call_of(kind: str, mode: str | None, fn: object, inputs: Inputs, options: object) -> Call:
    """An iterator can't be read ahead. Its items, and the contents of files, are compared task by task."""
    function, whole = Fingerprint().add(fn), Fingerprint().add(inputs.dataset).add(inputs.count)
    if isinstance(inputs.items, range):
        whole.add(inputs.items)
    elif isinstance(inputs.items, Sequence):
        for item in inputs.items:
            whole.add(item)
    held = [*function.open_files.values(), *whole.open_files.values()]
    for file in function.open_files.values():
        if getattr(file, "mode", None) in ("r", "rb", "rt") and isinstance(getattr(file, "name", None), str):
            function.add(digest_of_file(file.name))
    digests = {"function": function.hex(), "inputs": whole.hex(), "options": Fingerprint().add(options).hex()}
    return Call(kind=kind, mode=mode, digests=digests, open_files=held)


def describe_counts(records: Sequence[Record], documents: int = 0) -> str:
    """What was not stored as `fn` gave it."""
    counts: Counter[str] = sum((Counter(record.counts) for record in records), Counter())
    return " ".join(text.format(counts[key], documents=documents) for key, text in _COUNTED.items() if counts[key])


def first_failure(job: OutputJob, records: Sequence[Record]) -> str | None:
    first = next((each for record in records for each in record.skipped.values(job.destination)), None)
    return first and f"{first['input']}: {brief(first['error'])}"


def list_skipped(job: OutputJob, records: Sequence[Record]) -> tuple[list[str], str | None]:
    """Write down what failed, if anything did. Returns the lists' names, and the warning for when the job is done."""
    blocks = (block for record in records for block in record.skipped.blocks(job.destination))
    names: list[str] = []
    for part in count(1):
        content = bytearray()
        for block in blocks:
            content += block
            if len(content) > _LIST_BYTES:
                break
        if not content:
            break
        names.append(skipped_name(job.id, part))
        job.store.write(names[-1], memoryview(content))
    if not names:
        return names, None
    more = f" and {len(names) - 1:,} more such files" if names[1:] else ""
    return names, (
        f"{sum(record.skipped.count for record in records):,} failed and were skipped. They are listed in "
        f"{job.store.url_of(names[0])}{more}. The first was {first_failure(job, records)}"
    )
