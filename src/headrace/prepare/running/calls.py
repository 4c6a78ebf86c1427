"""What `optimize` and `map` do alike before and after the work."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.prepare.inputs.fingerprint import Fingerprint
from headrace.prepare.inputs.given import Inputs
from headrace.prepare.output.destination import skipped_name
from headrace.prepare.output.job import Job
from headrace.prepare.output.journal import Record


def checked_inputs(fn: object, inputs: Any) -> Inputs:
    if not callable(fn):
        raise HeadraceError(f"fn must be a function, but is {brief(fn)}. The order is fn, inputs, output_dir.")
    checked = Inputs.of(inputs)
    if isinstance(checked.items, Iterator):
        if first := list(islice(checked.items, 1)):
            return replace(checked, items=chain(first, checked.items))
    elif checked.items:
        return checked
    raise HeadraceError(
        "The inputs are empty, so there is nothing to do. Check the files, or that a generator is not used up."
    )


def digests_of(fn: object, inputs: Inputs, options: object) -> dict[str, str]:
    """An iterator can't be read ahead. Its items, and the contents of files, are compared task by task."""
    whole = Fingerprint().add(inputs.dataset).add(inputs.count)
    if isinstance(inputs.items, range):
        whole.add(inputs.items)
    elif isinstance(inputs.items, Sequence):
        for item in inputs.items:
            whole.add(item)
    return {"function": Fingerprint().add(fn).hex(), "inputs": whole.hex(), "options": Fingerprint().add(options).hex()}


def list_skipped(job: Job, records: Sequence[Record]) -> str | None:
    """Write down what failed, if anything did. Returns the warning to give once the job is done."""
    skipped = [each for record in records for each in record.skipped]
    if not skipped:
        return None
    name = skipped_name(job.id)
    job.store.write(name, "".join(f"{json.dumps(asdict(each))}\n" for each in skipped).encode())
    return (
        f"{len(skipped):,} failed and were skipped. They are listed in {job.store.url_of(name)}. "
        f"The first was {skipped[0].input}: {brief(skipped[0].error)}"
    )
