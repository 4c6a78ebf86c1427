"""What a rank of a large job asks for, and what it is told about its shuffle."""

import logging
from functools import partial

import pytest

from headrace import Shuffle, StreamingDataLoader, StreamingDataset, Topology
from headrace.order.schedule import Schedule
from headrace.order.shuffle import resolve
from headrace.order.streams import Concatenation, Stretch, Track
from headrace.order.views import Whole
from headrace.prefetcher.lead import Lead
from headrace.prefetcher.planner import Planner
from headrace.prefetcher.work import Order, PrefetchWork, Target, scheduled_epochs
from tests.prefetcher.test_pieces import Listener
from tests.samples import claim, write

pytestmark = pytest.mark.filterwarnings("error::headrace.errors.HeadraceWarning")

COUNT, SAMPLE_BYTES = 10**8, 10_000


def test_one_rank_of_many_starts_with_its_nodes_share_and_follows_its_pace():
    stretch = Stretch(0, 0, COUNT, resolve(Shuffle(), COUNT, COUNT * SAMPLE_BYTES))
    stream, topology = Concatenation(0, [Track(key=0, stretches=(stretch,))], [None]), Topology(5, 1024, 8)
    schedule = Schedule(stream=stream, global_batch=32 * 1024, drop_last=True, topology=topology)
    order = Order(stream, topology, 32, COUNT, partial(scheduled_epochs, schedule))
    reader = Listener(cache=None)
    work = PrefetchWork(order, {0: Target(reader, Whole([COUNT]), None, SAMPLE_BYTES)})
    lead = Lead(work)
    Planner(work).advance(32, first := lead.after(32))
    share = stretch.shuffling.places * stretch.shuffling.run * SAMPLE_BYTES / topology.nodes
    assert 32 * SAMPLE_BYTES < reader.sizes.sum() * SAMPLE_BYTES <= 3 * share
    assert lead.after(3200) > 50 * first


def test_the_log_gives_the_cost_of_too_few_lanes_and_the_shuffle_that_removes_it(tmp_path, caplog):
    def first_batch(shuffle):
        dataset = StreamingDataset(f"local:{tmp_path}", shuffle=shuffle, topology=Topology(0, 1024))
        next(iter(StreamingDataLoader(dataset, 64)))

    claim(write(tmp_path, range(10_000)), copies=1000)
    cost = r"1,024 nodes will download it up to 4\.0 times.*Shuffle\(lanes=1024\)"
    with caplog.at_level(logging.INFO, "headrace"), pytest.warns(UserWarning, match=cost):
        first_batch(True)
    assert "a rank's batch of 64 comes from about 32 places" in caplog.text
    caplog.clear()
    with caplog.at_level(logging.INFO, "headrace"):
        first_batch(Shuffle(lanes=2048))
    assert "nodes" not in caplog.text
