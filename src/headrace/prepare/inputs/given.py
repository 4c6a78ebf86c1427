"""What `optimize` and `map` take as inputs."""

import copy
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PosixPath, PurePath
from types import GeneratorType
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.images import is_image
from headrace.formats.common.tensors import is_tensor
from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.inputs.lookups import lookup_for

_URL_SECRETS = re.compile(r"(?<=://)[^/\s'\"]*@|(?<=[?&])([\w.-]+=)[^&\s'\"]*")
_UNCHANGING = frozenset({int, float, bool, type(None), PosixPath, RemoteFile})
_MAX_COPIED_DEPTH = 16


class Copier:
    """An iterator's items wait for their task, and by then it may have refilled their buffers or moved on."""

    def __init__(self) -> None:
        self.nbytes = 0
        """About how much it has handed on."""

    def copy(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _UNCHANGING:
            return value
        if kind is str or kind is bytes:
            self.nbytes += len(value)
            return value
        if kind is dict and depth < _MAX_COPIED_DEPTH:
            return {key: self.copy(each, depth + 1) for key, each in value.items()}
        if (kind is tuple or kind is list) and depth < _MAX_COPIED_DEPTH:
            self.nbytes += 32 * len(value)
            plain = _UNCHANGING.issuperset(map(type, value))
            return kind(value if plain else [self.copy(each, depth + 1) for each in value])
        if kind is GeneratorType or kind.__name__ == "_grouper":  # The latter is from itertools.groupby.
            return iter(self.copy(list(value), depth + 1))
        self.nbytes += value.nbytes if is_tensor(value) or kind in (np.ndarray, memoryview) else sys.getsizeof(value)
        if is_tensor(value):
            return value.detach().clone()  # A deep copy would take all the storage behind a slice.
        if kind is memoryview:
            return np.array(value).data
        if is_image(value) and value.format and not getattr(value, "is_animated", False):
            return value  # A copy would lose the file that it came from.
        try:
            return copy.deepcopy(value)
        except Exception:  # Open files, locks and the like.
            return value


@dataclass(frozen=True)
class Inputs:
    """The inputs of a job: a sequence, which can be read again, or an iterator, which can't."""

    items: Sequence[Any] | Iterator[Any]
    dataset: Any = None
    """If set, the items are indices into this, and the workers look them up."""
    copier: Copier = field(default_factory=Copier)

    @staticmethod
    def of(inputs: Any) -> "Inputs":
        if isinstance(inputs, str | bytes | PurePath):
            raise HeadraceError(
                f"inputs must be a list, a generator or a dataset, but is {describe_input(inputs)}. "
                "For the files in a folder, use list_files(folder)."
            )
        is_table = hasattr(type(inputs), "iloc") and inputs.ndim > 1
        if is_table or isinstance(inputs, Mapping | set | frozenset):
            example = '.to_dict("records")' if is_table else "sorted(...)"
            raise HeadraceError(
                f"inputs can't be a {type(inputs).__name__}: what its items are, or their order, is open to doubt. "
                f"Make a list of them, for example with {example}."
            )
        if isinstance(inputs, list | tuple | range):
            return Inputs(inputs)
        if (lookup := lookup_for(inputs)) is not None:
            return Inputs(range(len(lookup)), lookup)
        if not isinstance(inputs, Iterable):
            raise HeadraceError(f"inputs must be a list, a generator or a dataset, but is {brief(inputs)}.")
        copier = Copier()
        return Inputs(map(copier.copy, inputs), copier=copier)

    @property
    def count(self) -> int | None:
        return len(self.items) if isinstance(self.items, Sequence) else None


def members(item: Any) -> Sequence[Any]:
    """The places where an input may name a file: itself, or directly inside a list, tuple or dict."""
    if type(item) is dict:
        return list(item.values())
    return item if type(item) is list or type(item) is tuple else (item,)


def describe_input(item: Any) -> str:
    # Secrets go first: shortening could cut off what marks them as such.
    if isinstance(item, str | PurePath | RemoteFile):
        return brief(without_secrets(str(item)))
    if type(item) is dict:
        item = {key: without_secrets(each) if isinstance(each, str) else each for key, each in item.items()}
    elif type(item) is list or type(item) is tuple:
        item = type(item)(without_secrets(each) if isinstance(each, str) else each for each in item)
    return without_secrets(brief(item))


def without_secrets(text: str) -> str:
    """Inputs are often signed URLs, and exceptions repeat them."""
    return _URL_SECRETS.sub(lambda match: f"{match[1] or ''}***", text)
