"""Runs that are read in pieces are fetched whole, unless the cache lacks the room."""

from functools import partial
from types import SimpleNamespace

import pytest

from headrace import Shuffle, Topology
from headrace.order.schedule import Position, Schedule
from headrace.order.shuffle import resolve
from headrace.order.streams import Concatenation, Stretch, Track
from headrace.order.views import Whole
from headrace.prefetcher.lead import Lead
from headrace.prefetcher.planner import Planner
from headrace.prefetcher.work import Order, PrefetchWork, Target, scheduled_epochs
from headrace.storage.cache.cache import open_cache

COUNT, SAMPLE_BYTES = 10**9, 500


class Listener(SimpleNamespace):
    __hash__ = object.__hash__

    def expect(self, starts, stops, columns):
        self.sizes = stops - starts


@pytest.mark.parametrize(
    ("limit", "nodes", "samples", "most_bytes"), [(20e9, 1, 2000, 10e9), (3e9, 8, 2000, 1.5e9), (3e9, 1, 250, 1.5e9)]
)
def test_what_is_hinted_fits_the_cache(tmp_path, limit, nodes, samples, most_bytes):
    stretch = Stretch(0, 0, COUNT, resolve(Shuffle(), COUNT, COUNT * SAMPLE_BYTES))
    stream, topology = Concatenation(0, [Track(key=0, stretches=(stretch,))], [None]), Topology(world_size=nodes)
    schedule = Schedule(stream=stream, global_batch=256, drop_last=True, topology=topology)
    order = Order(stream, topology, schedule.batch_size, COUNT, partial(scheduled_epochs, schedule), Position())
    reader = Listener(cache=open_cache(tmp_path, int(limit)))
    work = PrefetchWork(order, {0: Target(reader, Whole([COUNT]), None, SAMPLE_BYTES)})
    Planner(work).advance(0, Lead(work).after(0))
    assert reader.sizes.min() == samples
    assert most_bytes / 2 < reader.sizes.sum() * SAMPLE_BYTES < most_bytes
