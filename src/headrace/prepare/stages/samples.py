"""The work of `optimize`: from an input, through `fn`, to samples in chunks."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from headrace.errors import brief
from headrace.formats.common.faults import BadFileError
from headrace.formats.common.images import encode_image, is_image
from headrace.formats.native.writer import ChunkOptions
from headrace.prepare.inputs.given import members
from headrace.prepare.stages.packing import with_signed_labels
from headrace.prepare.stages.work import TaskOutput, Work

_SAMPLES_SEARCHED = 4  # In each task. Each text costs a call to the file system.
_MAX_PATH_LENGTH = 1024


@dataclass(frozen=True)
class LeftOut:
    """What our own readers yield in place of a sample that they can't read, so that the rest of its file may follow."""

    what: str
    error: str


@dataclass(frozen=True)
class SampleWork(Work):
    fn: Callable[[Any], Any]
    options: ChunkOptions
    own_reader: bool
    """Whether `fn` is ours, so that its samples are stored as they are and draw no advice."""
    signed_labels: bool

    def add(self, output: TaskOutput, number: int, item: Any) -> None:
        result = self.fn(item)
        if type(result) is dict or not isinstance(result, Iterator):  # The first test is much the quicker.
            self._add_sample(output, result)
            return
        take_back, nones = output.writer.mark(), output.counts["none"]
        try:
            for sample in result:
                if type(sample) is not LeftOut:
                    self._add_sample(output, sample)
                elif output.skips:
                    output.skip(number, sample.what, sample.error)
                else:
                    raise BadFileError(f"{sample.what}: {sample.error}")
        except BaseException:
            take_back()
            output.counts["none"] = nones
            raise

    def _add_sample(self, output: TaskOutput, sample: Any) -> None:
        if sample is None and not self.own_reader:
            output.counts["none"] += 1
            return
        writer = output.writer
        writer.add(with_signed_labels(sample) if self.signed_labels else sample)
        if writer.added <= _SAMPLES_SEARCHED and not self.own_reader:
            _look_for_mistakes(output, sample)


def _look_for_mistakes(output: TaskOutput, sample: Any) -> None:
    values = [each for member in members(sample)[:64] for each in members(member)[:4]]
    # Beside a file's contents, its name is only a note of where they came from.
    has_contents = any(
        isinstance(each, bytes | os.PathLike) or is_image(each) or hasattr(each, "shape") for each in values
    )
    for value in values:
        if not has_contents and type(value) is str and len(value) <= _MAX_PATH_LENGTH and os.path.isfile(value):
            output.warnings["path"] = (
                f"A sample holds the str {brief(value)}, which names a file. A str is stored as text. "
                "To store the file's contents, give a pathlib.Path."
            )
        elif is_image(value) and encode_image(value).startswith(b"\0"):  # No picture's file starts so.
            output.counts["pixels"] += 1
