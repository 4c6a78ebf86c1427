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


def test_few_runs_are_open_at_a_time():
    indices, shuffling = one_pass(10**7, 4096, positions=np.arange(500_000, 520_000))
    assert shuffling.run == 244
    assert len(set((indices // shuffling.run).tolist())) < 2 * shuffling.lanes * shuffling.window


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
