"""From draws to samples: read by batch, then transformed one by one, each under its own seed."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from headrace.datasets.prefetching import read_around_bytes
from headrace.datasets.sources import Catalog, IndexedSource, Source, StoredSource
from headrace.datasets.stacks import interleave, same_form
from headrace.datasets.transforms import (
    Function,
    Seeds,
    apply,
    generator_states,
    generators_restored,
    seed_generators,
    seeds_from,
)
from headrace.errors import HeadraceError, brief, log
from headrace.order import Ints
from headrace.order.integers import Words, hash_each, hash_key
from headrace.order.streams import Draws, Stream
from headrace.storage.hints import NO_HINTS, ReadHints
from headrace.system.failures import raise_if_system_fault, recast
from headrace.system.meter import meter

Finish = Callable[[int, Any], Any]
MOST_BYTES_READ_AT_ONCE = 64 << 20
"""A reader keeps a copy of all that it reads in one call, so a larger batch is read in parts."""
_MAX_ATTEMPTS = 10
_REPLACEMENTS_ALWAYS_ALLOWED = 100
_SHARE_OF_REPLACEMENTS_ALLOWED = 0.01
# Keeps the seeds of samples apart from the keys of the order.
_SAMPLE_SEEDS = 0x5EED


class SampleMaker:
    def __init__(self, catalog: Catalog, stream: Stream, *, takes_ready_batches: bool = False) -> None:
        """`takes_ready_batches`: whether `__getitems__` may give something other than a list of samples."""
        self.catalog = catalog
        stored = [each for each in catalog.sources if isinstance(each, StoredSource)]
        self._sample_bytes: dict[Source, float] = {each: each.sample_bytes for each in stored}
        self.largest_bytes = max([1, *self._sample_bytes.values()])
        self._batched = {
            each for each in catalog.sources if isinstance(each, IndexedSource) and _has_getitems(each.dataset)
        }
        is_alone = len(catalog.sources) == 1 and catalog.kind != "parallel" and not catalog.transforms
        self._takes_ready_batches = takes_ready_batches and is_alone
        self._read_around = dict(
            zip(catalog.sources, map(read_around_bytes, catalog.sources, stream.tracks), strict=True)
        )
        self._keys = np.array([hash_key(_SAMPLE_SEEDS, stream.seed, track.key) for track in stream.tracks], np.uint64)

    @property
    def can_stack(self) -> bool:
        return not self.catalog.runs_user_code and not any(each.replaces_failures for each in self.catalog.sources)

    def stacked(self, draws: Draws, hints: ReadHints = NO_HINTS) -> Any | None:
        """The samples field by field, or None if they don't all have the same form."""
        if draws.ndim == 3:
            parts = tuple(self.stacked(draws[..., number], hints) for number in range(draws.shape[2]))
            return None if any(part is None for part in parts) else parts
        stacks: list[Any] = []
        places = []
        for source, where in self._by_source(draws):
            assert isinstance(source, StoredSource)
            try:
                stack = source.read_stacked(draws[2, where], hints._replace(read_around=self._read_around[source]))
            except HeadraceError:
                raise
            except Exception as error:
                raise_if_system_fault(error)
                return None  # Reading one by one will name the sample.
            if stack is None or (stacks and not same_form(stacks[0], stack)):
                return None
            stacks.append(stack)
            places.append(where)
        return stacks[0] if len(stacks) == 1 else interleave(stacks, places)

    def samples(self, draws: Draws, replaced: list[str], hints: ReadHints = NO_HINTS) -> list[Any]:
        """The finished samples. `replaced` gets a line for each one that failed and was replaced."""
        if not self.catalog.runs_user_code:
            return self._samples(draws, replaced, hints)
        with generators_restored():
            return self._samples(draws, replaced, hints)

    def _samples(self, draws: Draws, replaced: list[str], hints: ReadHints) -> list[Any]:
        if draws.ndim == 2:
            return self._finished(draws, self.catalog.transforms, replaced, hints)
        parts = [self._finished(draws[..., number], (), replaced, hints) for number in range(draws.shape[2])]
        samples = list(zip(*parts, strict=True))
        if self.catalog.transforms:
            for place, seeds in enumerate(seeds_from(hash_each(self._sample_keys(draws[..., 0]), 0))):
                seed_generators(seeds)
                try:
                    samples[place] = apply(self.catalog.transforms, samples[place])
                except Exception as error:
                    raise _blamed(error, f"The transform failed on the samples {draws[2, place].tolist()}") from error
        return samples

    def _finished(
        self, draws: Draws, transforms: Sequence[Function], replaced: list[str], hints: ReadHints
    ) -> list[Any]:
        samples: list[Any] = [None] * draws.shape[1]
        for source, where in self._by_source(draws):
            finished = self._of_source(source, draws[:, where], transforms, replaced, hints)
            if len(where) == len(samples):
                return finished
            for place, sample in zip(where.tolist(), finished, strict=True):
                samples[place] = sample
        return samples

    def _of_source(
        self, source: Source, draws: Draws, transforms: Sequence[Function], replaced: list[str], hints: ReadHints
    ) -> list[Any]:
        stored = self._get_items(source, draws) if source in self._batched else None
        finish: Finish = _as_it_is
        if stored is None:
            stored, finish = self._read(source, draws[2], hints), _finisher(source)
        if stored is not None and not transforms and (finish is _as_it_is or not source.runs_user_code):
            return stored
        keys = self._sample_keys(draws)
        each = zip(stored or [_UNREAD] * len(keys), draws[2].tolist(), keys.tolist(), seeds_from(keys), strict=True)
        try:
            return [_finish(source, finish, transforms, *sample, replaced) for sample in each]
        finally:
            meter.samples.pop(threading.get_ident(), None)

    def _read(self, source: Source, indices: Ints, hints: ReadHints) -> list[Any] | None:
        """None if one of the samples can't be decoded."""
        hints = hints._replace(read_around=self._read_around[source])
        part = int(MOST_BYTES_READ_AT_ONCE / (self._sample_bytes.get(source, 0) + 1)) or 1
        samples = []
        try:
            with meter.timing("decode"):
                for start in range(0, len(indices), part):
                    samples += source.read(indices[start : start + part], hints)
        except HeadraceError:
            raise
        except Exception as error:
            raise_if_system_fault(error)
            return None
        return samples

    def _get_items(self, source: Source, draws: Draws) -> list[Any] | None:
        """What the dataset's `__getitems__` gives, or None if its samples must be made one by one from now on."""
        assert isinstance(source, IndexedSource)
        seed_generators(seeds_from(self._sample_keys(draws[:, :1]))[0])
        before, indices = generator_states(), draws[2].tolist()
        try:
            items = source.dataset.__getitems__(indices)
        except HeadraceError:
            raise
        except Exception as error:
            raise _blamed(error, f"__getitems__ of {source.label} failed on the samples {brief(indices)}") from error
        if isinstance(items, list) and len(items) == len(indices):
            # If it draws random numbers, each sample needs its own seed to be the same on any topology.
            is_usable = generator_states() == before
        else:
            is_usable = self._takes_ready_batches
        if not is_usable:
            self._batched.discard(source)
        return items if is_usable else None

    def _by_source(self, draws: Draws) -> Iterator[tuple[Source, Ints]]:
        if len(self.catalog.sources) == 1:
            yield self.catalog.sources[0], np.arange(draws.shape[1])
            return
        for number in np.flatnonzero(np.bincount(draws[0])).tolist():
            yield self.catalog.sources[number], np.flatnonzero(draws[0] == number)

    def _sample_keys(self, draws: Draws) -> Words:
        return hash_each(hash_each(self._keys[draws[0]], draws[1]), draws[2])


_UNREAD = object()


def _has_getitems(dataset: Any) -> bool:
    """Not if a subclass or a wrapper has a `__getitem__` of its own, which the inherited method would pass by."""
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind):
            return _has_getitems(dataset.dataset) if kind is Subset else callable(dataset.__getitems__)
        if "__getitem__" in vars(kind):
            break
    return False


def _finisher(source: Source) -> Finish:
    """torch's `Dataset` lets a class do without `__getitem__` if it has `__getitems__`."""
    dataset = source.dataset if isinstance(source, IndexedSource) else None
    innermost = dataset
    while type(innermost) is Subset:
        innermost = innermost.dataset
    if getattr(type(innermost), "__getitem__", None) is Dataset.__getitem__ and _has_getitems(dataset):
        return lambda index, _: dataset.__getitems__([index])[0]  # type: ignore[union-attr]
    return source.finish


def _as_it_is(index: int, sample: Any) -> Any:
    return sample


def _blamed(error: Exception, failure: str, advice: str = "") -> HeadraceError:
    """An error of the same type that names the samples. A fault of the system is raised as that instead."""
    raise_if_system_fault(error)
    return recast(error, f"{failure}: {error!r}.{advice}")


def _finish(
    source: Source,
    finish: Finish,
    transforms: Sequence[Function],
    stored: Any,
    index: int,
    key: int,
    seeds: Seeds,
    replaced: list[str],
) -> Any:
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        meter.samples[threading.get_ident()] = source, index
        try:
            if stored is _UNREAD:
                stored = source.read(np.array([index]))[0]
            if transforms or source.runs_user_code:
                seed_generators(seeds)
            return apply(transforms, finish(index, stored))
        except HeadraceError:
            raise  # A fault of storage or of set-up, which another sample would only hide.
        except Exception as error:
            failure = f"Sample {index} of {source.label} could not be decoded or transformed"
            if not source.replaces_failures:
                advice = ' Mend it, or pass on_error="replace".' if isinstance(source, StoredSource) else ""
                raise _blamed(error, failure, advice) from error
            if attempt == _MAX_ATTEMPTS:
                raise _blamed(error, failure, f" So did {attempt - 1} others in a row. Check the transform.") from error
            raise_if_system_fault(error)
            failure += f": {error!r}"
        # Chosen from the failed sample alone, so that every topology makes the same choice.
        index, stored = hash_key(key, attempt) % source.count, _UNREAD
        replaced.append(f"{failure}. Sample {index} takes its place.")
    raise AssertionError("The last attempt returns or raises.")


class ReplacementCount:
    """Logs replaced samples, and stops a run in which they are more than a rare mishap."""

    def __init__(self) -> None:
        self.samples = self.replaced = 0

    def add(self, samples: int, replaced: Sequence[str]) -> None:
        self.samples += samples
        for line in replaced:
            self.replaced += 1
            log.warning("%s (%d replaced so far.)", line, self.replaced)
            if self.replaced > max(_REPLACEMENTS_ALWAYS_ALLOWED, _SHARE_OF_REPLACEMENTS_ALLOWED * self.samples):
                raise HeadraceError(
                    f"{self.replaced} of {self.samples} samples have failed, and the limit is "
                    f"{_REPLACEMENTS_ALWAYS_ALLOWED} or {_SHARE_OF_REPLACEMENTS_ALLOWED:.0%}, whichever is more. "
                    f"Mend the data or the transform. The latest: {line}"
                )
