"""One timed reading of a dataset, through the loader that training uses."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.cli.display.previews import leaves
from headrace.datasets.streaming import StreamingDataset
from headrace.datasets.tokens import TokensLoader
from headrace.errors import HeadraceError
from headrace.formats.common.images import is_image
from headrace.formats.reader import ReadOptions
from headrace.loading.loader import StreamingDataLoader
from headrace.loading.monitoring import seconds_by_stage
from headrace.system.meter import meter
from headrace.topology import Topology


@dataclass(frozen=True, kw_only=True)
class Trial:
    num_workers: int
    samples: int
    seconds: float
    first_batch_seconds: float
    samples_per_second: float
    mb_per_second: float
    downloaded_bytes: int
    stage_seconds: dict[str, float]


def run_trial(arguments: argparse.Namespace, options: ReadOptions, num_workers: int, *, stacks: bool) -> Trial | None:
    """None if the samples turn out not to stack into tensors."""
    dataset = StreamingDataset(
        arguments.dataset,
        item_loader=TokensLoader(arguments.block_size),
        columns=arguments.columns,
        topology=Topology(),
        **{name: value for name, value in vars(options).items() if name != "any_splits"},
    )
    try:
        return _timed(dataset, arguments, num_workers, None if stacks else _as_list)
    except HeadraceError as error:
        if "can't be batched" not in str(error):
            raise
        return None


def _as_list(samples: list[Any]) -> list[Any]:
    """For samples that don't stack. An image is decoded only when its pixels are asked for, so ask."""
    with meter.timing("decode"):
        return [[np.asarray(value) if is_image(value) else value for _, value in leaves(each)] for each in samples]


def _timed(
    dataset: StreamingDataset, arguments: argparse.Namespace, num_workers: int, collate: Callable[..., Any] | None
) -> Trial:
    loader = StreamingDataLoader(
        dataset,
        arguments.batch_size,
        shuffle=not arguments.no_shuffle,
        drop_last=False,
        num_workers=num_workers,
        persistent_workers=True,
        collate_fn=collate,
    )
    source, statistics = dataset._headrace_source, loader.session.supply.statistics
    meter.take_seconds()
    downloaded, began = meter.counts().get("downloaded_bytes", 0), time.perf_counter()
    first: tuple[float, int] | None = None
    samples, elapsed, out_of_time = 0, 0.0, False
    try:
        while not out_of_time:
            for number, _ in enumerate(loader):
                samples += min(arguments.batch_size, len(dataset) - number * arguments.batch_size)
                elapsed = time.perf_counter() - began
                first = first or (elapsed, samples)
                if out_of_time := elapsed - first[0] >= arguments.seconds:
                    break
            if source.reader.wants_hints:  # Another epoch would come from the cache.
                break
    finally:
        loader.session.close()
    assert first is not None
    # Starting up is left out, unless the data is so small that most of it may have been fetched by then.
    rate = (samples - first[1]) / (elapsed - first[0]) if out_of_time else samples / elapsed
    downloaded = meter.counts().get("downloaded_bytes", 0) - downloaded
    return Trial(
        num_workers=num_workers,
        samples=samples,
        seconds=elapsed,
        first_batch_seconds=first[0],
        samples_per_second=rate,
        mb_per_second=rate * source.sample_bytes / 1e6,
        downloaded_bytes=downloaded,
        stage_seconds=seconds_by_stage(statistics.seconds, downloads=downloaded > 0),
    )
