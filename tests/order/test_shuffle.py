from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import HeadraceError, Shuffle
from headrace.order.dealing import Ranks, deal
from headrace.order.integers import hash_each, hash_key, scale
from headrace.order.permutation import permute
from headrace.order.shuffle import Shuffler, resolve

shuffles = st.builds(
    Shuffle, lanes=st.sampled_from([1, 2, 16, 256]), window=st.integers(1, 5), run_bytes=st.integers(1, 4000)
)


def one_pass(count, sample_bytes, key=0, shuffle=None, positions=None, edges=None):
    shuffling = resolve(shuffle or Shuffle(), count, count * sample_bytes, 0 if edges is None else len(edges) - 1)
    positions = np.arange(count) if positions is None else positions
    return Shuffler(count, shuffling, edges).indices(
        positions, np.full(len(positions), hash_key(key), np.uint64)
    ), shuffling


def test_the_hash_is_splitmix64():
    assert hash_key(0) == 0xE220A8397B1DCDAF  # The generator's published first output for the seed 0.
    assert hash_each(hash_key(7), np.arange(3)).tolist() == [hash_key(7, word) for word in range(3)]


@given(st.integers(0, 2**50), st.integers(0, 2**44), st.integers(1, 2**44), st.integers(-1, 2**44))
def test_scale_is_exact_beyond_64_bits(value, times, more, plus):
    over = times + more
    assert scale(np.array([value]), times, over, plus).item() == (value * times + plus) // over


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_small_permutations_are_all_about_equally_likely(size):
    trials = 24_000
    keys = hash_each(1, np.arange(trials)).repeat(size)
    counts = Counter(map(tuple, permute(np.tile(np.arange(size), trials), size, keys).reshape(-1, size).tolist()))
    expected = trials / np.prod(range(1, size + 1))
    assert len(counts) * expected == trials
    assert all(abs(count - expected) < 5 * expected**0.5 for count in counts.values())


@given(st.integers(1, 5000), st.integers(1, 100), st.integers(0, 2**64), shuffles)
def test_a_pass_has_every_sample_once(count, sample_bytes, key, shuffle):
    assert sorted(one_pass(count, sample_bytes, key, shuffle)[0]) == list(range(count))


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(0, 99), shuffles)
def test_a_pass_over_uneven_units_has_every_sample_once(sizes, key, shuffle):
    edges = np.cumsum([0, *sizes])
    assert sorted(one_pass(sum(sizes), 500, key, shuffle, edges=edges)[0]) == list(range(sum(sizes)))


def test_positions_far_into_a_trillion_samples_need_no_table():
    indices, _ = one_pass(10**12, 4096, positions=10**12 - 1 - np.arange(20_000))
    assert len(set(indices.tolist())) == 20_000
    assert 0 <= indices.min() < 10**11
    assert 9 * 10**11 < indices.max() < 10**12


def test_batches_of_sorted_classes_vary_as_under_a_uniform_shuffle():
    count = 1_281_167
    labels = one_pass(count, 110_000, positions=np.arange(256 * 400))[0] * 1000 // count
    classes = np.mean([len(set(batch)) for batch in labels.reshape(-1, 256).tolist()])
    assert classes == pytest.approx(1000 * (1 - 0.999**256), rel=0.015)


@given(st.integers(1, 6000), st.sampled_from([1, 2, 16]), st.integers(1, 20_000), st.integers(0, 2**64))
def test_a_pass_in_pieces_has_every_sample_once(count, lanes, sample_bytes, key):
    assert sorted(one_pass(count, sample_bytes, key, Shuffle(lanes=lanes))[0]) == list(range(count))


@pytest.mark.parametrize("count", [1_280_000, 128_000_000])
@pytest.mark.parametrize("sample_bytes", [50, 500, 3000])
def test_no_class_of_small_sorted_samples_goes_unseen_for_long(count, sample_bytes):
    def unseen(shuffle):
        last_steps = one_pass(count, sample_bytes, shuffle=shuffle, positions=count - 1 - np.arange(256 * 100))[0]
        return 1000 - len(np.unique(last_steps * 1000 // count))

    assert unseen(Shuffle()) <= 10
    assert unseen(Shuffle(window=4)) > 100


@pytest.mark.parametrize("sample_bytes", [500, 4096, 110_000])
def test_about_a_gigabyte_is_open_at_a_time(sample_bytes):
    count = 10**11 // sample_bytes
    indices, shuffling = one_pass(count, sample_bytes, positions=500_000 + np.arange(shuffled := 10**8 // sample_bytes))
    starts, stops = np.unique(
        shuffling.pieces_around(indices, *Shuffler(count, shuffling).runs_around(indices)), axis=1
    )
    assert shuffled < (stops - starts).sum() < 1.3e9 / sample_bytes


@pytest.mark.parametrize("sample_bytes", [500, 3000])
def test_pieces_add_nothing_to_what_a_node_downloads(sample_bytes):
    def frames(shuffle):
        indices = one_pass(600_000, sample_bytes, shuffle=shuffle, positions=np.arange(1, 600_000, 4))[0]
        return np.unique(indices * sample_bytes >> 16).tolist()

    assert frames(Shuffle()) == frames(Shuffle(window=4))


@pytest.mark.parametrize(
    ("shuffle", "options", "expected"),
    [
        (Shuffle(), {}, (2000, 256, 4, False, 8)),
        (Shuffle(lanes=512), {}, (2000, 512, 4, False, 8)),
        (Shuffle(), {"order": 1}, (2000, 256, 4, False, 1)),
        (Shuffle(window=2), {}, (2000, 256, 2, False, 1)),
        (Shuffle(run_bytes="2MB"), {}, (4000, 256, 4, False, 1)),
        (Shuffle(), {"units": 5000}, (2000, 256, 4, True, 1)),
    ],
)
def test_stated_sizes_and_whole_units_are_not_read_in_pieces(shuffle, options, expected):
    assert resolve(shuffle, 10**7, 5 * 10**9, **options) == expected


def test_large_units_narrow_the_shuffle_to_keep_its_working_set():
    shuffling = resolve(Shuffle(), 10**7, 10**12, units=15_625)  # 64 MB each.
    assert (shuffling.lanes, shuffling.window, shuffling.by_units) == (16, 1, True)


@pytest.mark.parametrize(("world_size", "batch"), [(16, 4), (24, 16), (48, 8), (64, 32), (96, 4), (1024, 2)])
def test_nodes_want_different_runs(world_size, batch):
    count, step = 1_000_000, world_size * batch
    indices, shuffling = one_pass(count, 8192)
    wanted = 0
    for node in range(world_size // 8):
        positions = [
            deal(0, count // step, step, Ranks(node * 8 + rank, world_size, 8), shuffled=True) for rank in (0, 7)
        ]
        wanted += len(np.unique(indices[np.concatenate(positions)] // shuffling.run))
    assert wanted / (count / shuffling.run) < 1.15


@pytest.mark.parametrize("options", [{"lanes": 3}, {"lanes": 0}, {"window": 0}, {"run_bytes": "big"}, {"run_bytes": 0}])
def test_bad_settings_are_named(options):
    with pytest.raises(HeadraceError, match=next(iter(options))):
        Shuffle(**options)


@given(
    st.integers(0, 1 << 50),
    st.integers(1, 40) | st.sampled_from([512, 2048, 3000]),
    st.sampled_from([1, 2, 3, 8]),
    st.integers(1, 48),
    st.integers(0, 10**6),
)
def test_a_rank_is_dealt_what_sorting_the_whole_step_would_give_it(first, nodes, per_node, batch, rank):
    size, rank = nodes * per_node * batch, rank % (nodes * per_node)
    steps = first + np.arange(2 * size).reshape(2, size)
    reversed_bits = sum((steps >> bit & 1) << 15 - bit for bit in range(16)) * (nodes > 1)
    by_lane = np.take_along_axis(steps, reversed_bits.argsort(kind="stable"), 1)
    expected = np.sort(by_lane.reshape(2, nodes, batch, per_node)[:, rank // per_node, :, rank % per_node])
    dealt = deal(first, 2, size, Ranks(rank, nodes * per_node, per_node), shuffled=True)
    assert dealt.tolist() == expected.ravel().tolist()
