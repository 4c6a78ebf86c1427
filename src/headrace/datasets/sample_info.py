"""`get_sample_info()`: tells the user's code what it is working on."""

import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError


@dataclass(frozen=True, eq=False)
class SampleInfo:
    """In a batch transform or `collate_fn`, `source`, `index` and `epoch` are arrays with an entry for each sample."""

    source: Any
    """The dataset's name, or else its number in the mixture."""
    index: Any
    """The stored index, which no split or selection changes."""
    epoch: Any
    """The pass over that source."""
    step: int | None
    """None outside a `StreamingDataLoader`."""
    _make_rng: "Callable[[], np.random.Generator]" = field(repr=False)

    @cached_property
    def rng(self) -> "np.random.Generator":
        """Made from the sample's seed."""
        return self._make_rng()


def get_sample_info() -> SampleInfo:
    """The sample that the calling transform or `__getitem__` is working on, or the batch in a batch transform.

    Example:
        >>> captions = [f"picture {number}" for number in range(100)]
        >>> def add_caption(sample):
        ...     return {**sample, "caption": captions[get_sample_info().index]}
        >>> StreamingDataset("rows", transform=add_caption).select([42])[0]["caption"]
        'picture 42'
    """
    if _running.scope is None:
        raise HeadraceError(
            "get_sample_info() was called where no sample is being made. Call it in a transform, a batch transform, or "
            "the __getitem__ of a dataset that a StreamingDataLoader is reading, and in that code's own thread."
        )
    return _running.scope.info()


def rng_state() -> Any:
    """The state of the present sample's `rng`, or None if nothing has asked for it."""
    asked = _running.scope and _running.scope.asked
    return asked.rng.bit_generator.state if asked and "rng" in vars(asked) else None


class Scope:
    """`get_sample_info()` answers from the innermost open scope. Nothing is worked out until it is called."""

    asked: SampleInfo | None = None

    def __enter__(self) -> None:
        self._outer, _running.scope = _running.scope, self

    def __exit__(self, *_: object) -> None:
        _running.scope = self._outer

    def info(self) -> SampleInfo:
        self.asked = self.asked or self._describe()
        return self.asked

    def _describe(self) -> SampleInfo:
        raise NotImplementedError


class DrawnScope(Scope):
    """Samples that the order has drawn. `place` says which one is being made, or is None for all as a batch."""

    def __init__(
        self, columns: Callable[[], Sequence[NDArray[Any]]], key_at: Callable[[int], int], step: int | None
    ) -> None:
        """`columns` gives the sources, stored indices and passes, and `key_at` the seed for a place."""
        self._find_columns, self._key_at, self._step = columns, key_at, step
        self.place: int | None = None
        self.columns: Sequence[NDArray[Any]] | None = None

    def _describe(self) -> SampleInfo:
        self.columns, place = self.columns or self._find_columns(), self.place
        source, index, epoch = (
            each if place is None else each.item(place) if each.ndim == 1 else each[place] for each in self.columns
        )
        return SampleInfo(source, index, epoch, self._step, partial(np.random.default_rng, self._key_at(place or 0)))


class IndexScope(Scope):
    """`dataset[i]`. If a loader's sample is being made from it, the two share their pass, step and `rng`."""

    def __init__(self, name: str | None, stored_index: Callable[[], int]) -> None:
        self._name, self._stored_index = name, stored_index

    def _describe(self) -> SampleInfo:
        outer = self._outer and self._outer.info()
        if outer and isinstance(outer.index, int):
            source = self._name or outer.source
            return SampleInfo(source, self._stored_index(), outer.epoch, outer.step, lambda: outer.rng)
        # No pass is known, so one fixed seed would give the same augmentation in every epoch.
        return SampleInfo(
            self._name or 0, self._stored_index(), 0, None, lambda: np.random.default_rng(random.getrandbits(64))
        )


class _Running(threading.local):
    scope: Scope | None = None


_running = _Running()
