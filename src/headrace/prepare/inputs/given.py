"""What `optimize` and `map` take as inputs."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from headrace.errors import HeadraceError, brief
from headrace.prepare.inputs.files import RemoteFile
from headrace.prepare.inputs.lookups import lookup_for

_URL_SECRETS = re.compile(r"(?<=://)[^/\s'\"]*@|(?<=[?&])([\w.-]+=)[^&\s'\"]*")


@dataclass(frozen=True)
class Inputs:
    """The inputs of a job: a sequence, which can be read again, or an iterator, which can't."""

    items: Sequence[Any] | Iterator[Any]
    dataset: Any = None
    """If set, the items are indices into this, and the workers look them up."""

    @staticmethod
    def of(inputs: Any) -> "Inputs":
        if isinstance(inputs, str | bytes | PurePath):
            raise HeadraceError(
                f"inputs must be a list, a generator or a dataset, but is {describe_input(inputs)}. "
                "For the files in a folder, use list_files(folder)."
            )
        if isinstance(inputs, Mapping | set | frozenset) or hasattr(inputs, "iloc"):
            raise HeadraceError(
                f"inputs can't be a {type(inputs).__name__}: what its items are, or their order, is open to doubt. "
                "Make a list of them, for example with sorted(...)."
            )
        if isinstance(inputs, list | tuple | range):
            return Inputs(inputs)
        if (lookup := lookup_for(inputs)) is not None:
            return Inputs(range(len(lookup)), lookup)
        if not isinstance(inputs, Iterable):
            raise HeadraceError(f"inputs must be a list, a generator or a dataset, but is {brief(inputs)}.")
        return Inputs(iter(inputs))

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
