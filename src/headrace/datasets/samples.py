"""From draws to samples: read by batch, then transformed one by one, each under its own seed."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace.datasets.prefetching import read_around_bytes
from headrace.datasets.sources import Catalog, Source, StoredSource
from headrace.datasets.stacks import interleave, same_form
from headrace.datasets.transforms import Function, Seeds, apply, generators_restored, seed_generators, seeds_from
from headrace.errors import HeadraceError, log
from headrace.order import Ints
from headrace.order.integers import Words, hash_each, hash_key
from headrace.order.streams import Draws, Stream
from headrace.storage.hints import ReadHints
from headrace.system.meter import meter

_MAX_ATTEMPTS = 10
_REPLACEMENTS_ALWAYS_ALLOWED = 100
_SHARE_OF_REPLACEMENTS_ALLOWED = 0.01
# Keeps the seeds of samples apart from the keys of the order.
_SAMPLE_SEEDS = 0x5EED


class SampleError(HeadraceError):
    """One sample could not be decoded or transformed."""


class SampleMaker:
    def __init__(self, catalog: Catalog, stream: Stream) -> None:
        self.catalog = catalog
        self._read_around = dict(
            zip(catalog.sources, map(read_around_bytes, catalog.sources, stream.tracks), strict=True)
        )
        self._keys = np.array([hash_key(_SAMPLE_SEEDS, stream.seed, track.key) for track in stream.tracks], np.uint64)

    @property
    def can_stack(self) -> bool:
        return not self.catalog.runs_user_code and not any(each.replaces_failures for each in self.catalog.sources)

    def stacked(self, draws: Draws, *, urgent: bool = False) -> Any | None:
        """The samples field by field, or None if they don't all have the same form."""
        if draws.ndim == 3:
            parts = tuple(self.stacked(draws[..., number], urgent=urgent) for number in range(draws.shape[2]))
            return None if any(part is None for part in parts) else parts
        stacks: list[Any] = []
        places = []
        for source, where in self._by_source(draws):
            assert isinstance(source, StoredSource)
            try:
                stack = source.read_stacked(draws[2, where], ReadHints(self._read_around[source], urgent))
            except HeadraceError:
                raise
            except Exception:
                return None  # Reading one by one will name the sample.
            if stack is None or (stacks and not same_form(stacks[0], stack)):
                return None
            stacks.append(stack)
            places.append(where)
        return stacks[0] if len(stacks) == 1 else interleave(stacks, places)

    def samples(self, draws: Draws, replaced: list[str], *, urgent: bool = False) -> list[Any]:
        """The finished samples. `replaced` gets a line for each one that failed and was replaced."""
        if not self.catalog.runs_user_code:
            return self._samples(draws, replaced, urgent)
        with generators_restored():
            return self._samples(draws, replaced, urgent)

    def _samples(self, draws: Draws, replaced: list[str], urgent: bool) -> list[Any]:
        if draws.ndim == 2:
            return self._finished(draws, self.catalog.transforms, replaced, urgent)
        parts = [self._finished(draws[..., number], (), replaced, urgent) for number in range(draws.shape[2])]
        samples = list(zip(*parts, strict=True))
        if self.catalog.transforms:
            for place, seeds in enumerate(seeds_from(hash_each(self._sample_keys(draws[..., 0]), 0))):
                seed_generators(seeds)
                try:
                    samples[place] = apply(self.catalog.transforms, samples[place])
                except Exception as error:
                    indices = draws[2, place].tolist()
                    raise SampleError(f"The transform failed on the samples {indices}: {error!r}") from error
        return samples

    def _finished(self, draws: Draws, transforms: Sequence[Function], replaced: list[str], urgent: bool) -> list[Any]:
        samples: list[Any] = [None] * draws.shape[1]
        for source, where in self._by_source(draws):
            indices = draws[2, where]
            stored = _read_or_none(source, indices, ReadHints(self._read_around[source], urgent))
            if stored is None or transforms or source.runs_user_code:
                keys = self._sample_keys(draws[:, where])
                jobs = zip(indices.tolist(), keys.tolist(), seeds_from(keys), strict=True)
                if stored is None:
                    stored = [_UNREAD] * len(indices)
                try:
                    stored = [
                        _finish(source, transforms, each, *job, replaced)
                        for each, job in zip(stored, jobs, strict=True)
                    ]
                finally:
                    meter.samples.pop(threading.get_ident(), None)
            if len(stored) == len(samples):
                return stored
            for place, sample in zip(where.tolist(), stored, strict=True):
                samples[place] = sample
        return samples

    def _by_source(self, draws: Draws) -> Iterator[tuple[Source, Ints]]:
        if len(self.catalog.sources) == 1:
            yield self.catalog.sources[0], np.arange(draws.shape[1])
            return
        for number in np.flatnonzero(np.bincount(draws[0])).tolist():
            yield self.catalog.sources[number], np.flatnonzero(draws[0] == number)

    def _sample_keys(self, draws: Draws) -> Words:
        return hash_each(hash_each(self._keys[draws[0]], draws[1]), draws[2])


_UNREAD = object()


def _read_or_none(source: Source, indices: Ints, hints: ReadHints) -> list[Any] | None:
    """None if one of the samples can't be decoded."""
    try:
        with meter.timing("decode"):
            return source.read(indices, hints)
    except HeadraceError:
        raise
    except Exception:
        return None


def _finish(
    source: Source, transforms: Sequence[Function], stored: Any, index: int, key: int, seeds: Seeds, replaced: list[str]
) -> Any:
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        meter.samples[threading.get_ident()] = source, index
        try:
            if stored is _UNREAD:
                stored = source.read(np.array([index]))[0]
            if transforms or source.runs_user_code:
                seed_generators(seeds)
            return apply(transforms, source.finish(index, stored))
        except HeadraceError:
            raise  # A fault of storage or of set-up, which another sample would only hide.
        except Exception as error:
            failure = f"Sample {index} of {source.label} could not be decoded or transformed: {error!r}"
            if not source.replaces_failures:
                advice = ' Mend it, or pass on_error="replace".' if isinstance(source, StoredSource) else ""
                raise SampleError(f"{failure}.{advice}") from error
            if attempt == _MAX_ATTEMPTS:
                raise SampleError(f"{failure}. So did {attempt - 1} others in a row. Check the transform.") from error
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
                raise SampleError(
                    f"{self.replaced} of {self.samples} samples have failed, and the limit is "
                    f"{_REPLACEMENTS_ALWAYS_ALLOWED} or {_SHARE_OF_REPLACEMENTS_ALLOWED:.0%}, whichever is more. "
                    f"Mend the data or the transform. The latest: {line}"
                )
