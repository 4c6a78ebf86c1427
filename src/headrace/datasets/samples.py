"""From draws to samples: read by batch, then transformed one by one, each under its own seed."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset, Subset

from headrace.datasets.generator_states import GlobalStates
from headrace.datasets.prefetching import read_around_bytes
from headrace.datasets.sample_info import DrawnScope
from headrace.datasets.seeding import NOTHING_RESTORED, Generators, is_watched
from headrace.datasets.sources import Catalog, IndexedSource, Source, StoredSource
from headrace.datasets.stacks import in_order, interleave, same_form
from headrace.datasets.transforms import Function, apply
from headrace.errors import HeadraceError, brief, log
from headrace.formats.reader import settled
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


class _Batch(NamedTuple):
    replaced: list[str]
    hints: ReadHints
    step: int | None


class _Keys:
    """The samples' keys, which unseeded code may never need."""

    def __init__(self, compute: Callable[[], Words]) -> None:
        self._compute = compute

    @cached_property
    def all(self) -> Words:
        return self._compute()

    def at(self, place: int) -> int:
        return int(self.all[place])


class SampleMaker:
    def __init__(
        self, catalog: Catalog, stream: Stream, *, takes_ready_batches: bool = False, seeds: bool = True
    ) -> None:
        """`takes_ready_batches`: whether `__getitems__` may give something other than a list of samples."""
        self.catalog, self._seeds, self._batches = catalog, seeds, 0
        self.is_in_own_worker = False
        self.has_drawn_unseeded = False
        """Whether the user's code was seen to draw random numbers, though it is not seeded."""
        stored = [each for each in catalog.sources if isinstance(each, StoredSource)]
        self._sample_bytes: dict[Source, float] = {each: each.read_bytes for each in stored}
        self.largest_bytes = max([1, *self._sample_bytes.values()])
        self.reads_ahead = catalog.kind != "parallel" and len(stored) == len(catalog.sources)
        self._batched = {
            each for each in catalog.sources if isinstance(each, IndexedSource) and _has_getitems(each.dataset)
        }
        is_alone = len(catalog.sources) == 1 and catalog.kind != "parallel" and not catalog.transforms
        self._takes_ready_batches = takes_ready_batches and is_alone
        self._read_around = dict(
            zip(catalog.sources, map(read_around_bytes, catalog.sources, stream.tracks), strict=True)
        )
        self._keys = np.array([hash_key(_SAMPLE_SEEDS, stream.seed, track.key) for track in stream.tracks], np.uint64)
        self.generators: dict[Source | None, Generators] = {}
        """Those of each source's code, and under None, those of a parallel dataset's transform."""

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
                stack = source.read_stacked(draws[2, where], hints.around(self._read_around[source]))
            except HeadraceError:
                raise
            except Exception as error:
                raise_if_system_fault(error)
                return None  # Reading one by one will name the sample.
            stack = stack if len(where) == draws.shape[1] else settled(stack)
            if stack is None or (stacks and not same_form(stacks[0], stack)):
                return None
            stacks.append(stack)
            places.append(where)
        return stacks[0] if len(stacks) == 1 else interleave(stacks, places)

    def read(self, draws: Draws, hints: ReadHints) -> list[Any] | None:
        """What can be done for several batches at once, to be passed to `samples`. None if there is no such thing."""
        if not self.reads_ahead:
            return None
        parts, places = [], []
        for source, where in self._by_source(draws):
            part = self._read(source, draws[2, where], hints)
            if part is None:
                return None
            parts.append(part)
            places.append(where)
        return parts[0] if len(parts) == 1 else in_order(parts, places)

    def samples(
        self,
        draws: Draws,
        replaced: list[str],
        hints: ReadHints = NO_HINTS,
        step: int | None = None,
        stored: list[Any] | None = None,
    ) -> list[Any]:
        """The finished samples. One that fails and is replaced gets a line in `replaced`, and its draw is changed."""
        batch = _Batch(replaced, hints, step)
        if not self.catalog.runs_user_code:
            return stored or self._samples(draws, batch, None)
        if self._seeds:
            with self.globals_restored():
                return self._samples(draws, batch, stored)
        self._batches += 1
        if self.has_drawn_unseeded or not is_watched(self._batches - 1):
            return self._samples(draws, batch, stored)
        generators = Generators(self.catalog.sources, self.catalog.transforms)
        before = generators.states()
        samples = self._samples(draws, batch, stored)
        self.has_drawn_unseeded = generators.states() != before
        return samples

    def globals_restored(self) -> AbstractContextManager[None]:
        """Seed only inside this. In a worker whose code is all seeded, nobody would notice."""
        return NOTHING_RESTORED if self.is_in_own_worker and self._seeds else GlobalStates()

    def scope(self, draws: Draws, key_at: Callable[[int], int], step: int | None) -> DrawnScope:
        return DrawnScope(partial(self._describe, draws), key_at, step)

    def name(self, draws: Draws, place: int) -> str:
        """One of these samples, for a message."""
        parts = draws[:, place].reshape(3, -1).T.tolist()
        return " with ".join(f"sample {_name(self.catalog.sources[number], index)}" for number, _, index in parts)

    def _describe(self, draws: Draws) -> list[NDArray[Any]]:
        flat = draws.reshape(3, -1)
        indices = np.empty(flat.shape[1], np.int64)
        for source, where in self._by_source(flat):
            indices[where] = source.stored_indices(flat[2, where])
        return [self._names[draws[0]], indices.reshape(draws.shape[1:]), draws[1].copy()]

    @cached_property
    def _names(self) -> NDArray[Any]:
        names = [source.name or number for number, source in enumerate(self.catalog.sources)]
        return np.array(names, object if len(set(map(type, names))) > 1 else None)

    def _generators_of(self, source: Source | None) -> Generators:
        if source not in self.generators:
            own = () if source and self.catalog.kind == "parallel" else self.catalog.transforms
            self.generators[source] = Generators(source, own) if self._seeds else Generators()
        return self.generators[source]

    def _samples(self, draws: Draws, batch: _Batch, stored: list[Any] | None) -> list[Any]:
        if draws.ndim == 2:
            return self._finished(draws, self.catalog.transforms, batch, stored)
        keys = hash_each(self._sample_keys(draws[..., 0]), 0)
        parts = [self._finished(draws[..., number], (), batch, None) for number in range(draws.shape[2])]
        samples = list(zip(*parts, strict=True))
        if self.catalog.transforms:
            generators, scope = self._generators_of(None), self.scope(draws, keys.item, batch.step)
            with generators.owned_restored(), scope:
                for place, seeds in enumerate(generators.seeds(keys)):
                    scope.place, scope.asked = place, None
                    if self._seeds:
                        generators.seed(seeds)
                    try:
                        samples[place] = apply(self.catalog.transforms, samples[place])
                    except Exception as error:
                        raise blamed(error, f"The transform failed on {self.name(draws, place)}") from error
        return samples

    def _finished(
        self, draws: Draws, transforms: Sequence[Function], batch: _Batch, stored: list[Any] | None
    ) -> list[Any]:
        samples: list[Any] = [None] * draws.shape[1]
        for source, where in self._by_source(draws):
            is_alone = len(where) == len(samples)
            read = stored if is_alone or stored is None else [stored[place] for place in where.tolist()]
            while True:
                own, lines = draws.copy() if is_alone else draws[:, where], list[str]()
                finished = self._of_source(source, own, transforms, _Batch(lines, batch.hints, batch.step), read)
                if not self._generators_of(source).found_more():
                    break
                read = None  # These samples drew from a generator that was not seeded, and may have been changed.
            if lines:
                draws[:, where] = own
                batch.replaced.extend(lines)
            if is_alone:
                return finished
            for place, sample in zip(where.tolist(), finished, strict=True):
                samples[place] = sample
        return samples

    def _of_source(
        self, source: Source, draws: Draws, transforms: Sequence[Function], batch: _Batch, stored: list[Any] | None
    ) -> list[Any]:
        ready = self._get_items(source, draws, batch.step) if source in self._batched else None
        finish = None
        if ready is None:
            stored, finish = stored or self._read(source, draws[2], batch.hints), _finisher(source)
            if isinstance(source, StoredSource) and finish is None:
                transforms = (*source.transforms, *transforms)
        else:
            stored = ready
        if stored is not None and not transforms and not finish:
            return stored
        samples = list(stored or [_UNREAD] * draws.shape[1])
        keys, generators = _Keys(partial(self._sample_keys, draws.copy())), self._generators_of(source)
        scope, thread = self.scope(draws, keys.at, batch.step), threading.get_ident()
        under_way = meter.samples
        try:
            with generators.owned_restored(), scope:
                seeds = generators.seeds(keys.all) if self._seeds and (transforms or finish) else None
                for place, index in enumerate(draws[2].tolist()):
                    sample, attempt = samples[place], 1
                    while True:
                        under_way[thread] = source, index
                        scope.place, scope.asked = place, None
                        try:
                            if sample is _UNREAD:
                                sample = source.read(np.array([index]))[0]
                            if seeds:
                                generators.seed(seeds[place])
                            if finish:
                                sample = finish(index, sample)
                            for function in transforms:
                                sample = function(sample)
                            samples[place] = sample
                            break
                        except HeadraceError:
                            raise  # A fault of storage or of set-up, which another sample would only hide.
                        except Exception as error:
                            index = _replacement(source, index, error, keys.at(place), attempt, batch.replaced)
                        draws[2, place], scope.columns, sample, attempt = index, None, _UNREAD, attempt + 1
        finally:
            under_way.pop(thread, None)
        return samples

    def _read(self, source: Source, indices: Ints, hints: ReadHints) -> list[Any] | None:
        """None if one of the samples can't be decoded."""
        hints = hints.around(self._read_around[source])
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

    def _get_items(self, source: Source, draws: Draws, step: int | None) -> list[Any] | None:
        """What the dataset's `__getitems__` gives, or None if its samples must be made one by one from now on."""
        assert isinstance(source, IndexedSource)
        keys, generators, indices = self._sample_keys(draws[:, :1]), self._generators_of(source), draws[2].tolist()
        scope = self.scope(draws, keys.item, step)
        scope.place = 0
        with generators.owned_restored(), scope:
            if self._seeds:
                generators.seed(generators.seeds(keys)[0])
            before = generators.states()
            try:
                items = source.dataset.__getitems__(indices)
            except HeadraceError:
                raise
            except Exception as error:
                raise blamed(error, f"__getitems__ of {source.label} failed on the samples {brief(indices)}") from error
            has_drawn = self._seeds and generators.states() != before
        if isinstance(items, list) and len(items) == len(indices):
            # Each sample needs its own seed and info to be the same on any topology.
            is_usable = not has_drawn and not scope.asked
        elif scope.asked and self._takes_ready_batches:
            raise HeadraceError(
                f"__getitems__ of {source.label} makes a whole batch, so get_sample_info() can't name one sample "
                "there. Have it return a list of samples, or move that work to batch_transform."
            )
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


def _finisher(source: Source) -> Finish | None:
    """torch's `Dataset` lets a class do without `__getitem__` if it has `__getitems__`."""
    dataset = source.dataset if isinstance(source, IndexedSource) else None
    innermost = dataset
    while type(innermost) is Subset:
        innermost = innermost.dataset
    if getattr(type(innermost), "__getitem__", None) is Dataset.__getitem__ and _has_getitems(dataset):
        return lambda index, _: dataset.__getitems__([index])[0]  # type: ignore[union-attr]
    return None if isinstance(source, StoredSource) and source.subclass is None else source.finish


def blamed(error: Exception, failure: str, advice: str = "") -> HeadraceError:
    """An error of the same type that names the samples. A fault of the system is raised as that instead."""
    raise_if_system_fault(error)
    return recast(error, f"{failure}: {error!r}.{advice}")


def _name(source: Source, index: int) -> str:
    return f"{source.stored_index(index)} of {source.label}"


def _replacement(source: Source, index: int, error: Exception, key: int, attempt: int, replaced: list[str]) -> int:
    """The sample to take the place of one that has failed. It raises if there is to be none."""
    failure = f"Sample {_name(source, index)} could not be decoded or transformed"
    if not isinstance(error, HeadraceError) and (origin := source.origin(index)) and origin not in str(error):
        failure += f" (it is {origin})"
    if not source.replaces_failures:
        advice = ' Fix it, or pass on_error="replace".' if isinstance(source, StoredSource) else ""
        raise blamed(error, failure, advice) from error
    if attempt == _MAX_ATTEMPTS:
        raise blamed(error, failure, f" So did {attempt - 1} others in a row. Check the transform.") from error
    raise_if_system_fault(error)
    # Chosen from the failed sample alone, so that every topology makes the same choice.
    failed, index = index, hash_key(key, attempt) % source.count
    if source.curation:
        index = source.curation.indices(np.array([index]), np.array([key], np.uint64)).item()
    if index != failed:  # Or else it fails again, and is counted then.
        replaced.append(f"{failure}: {error!r}. Sample {source.stored_index(index)} takes its place.")
    return index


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
                    f"Fix the data or the transform. The latest: {line}"
                )
