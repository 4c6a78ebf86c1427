from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.order.mixing import MIX_LANES, Mixer, whole_weights

weights = st.lists(st.integers(1, 10) | st.floats(1e-4, 1), min_size=1, max_size=8)


def sources_at(mixer, positions):
    sources = np.empty(len(positions), int)
    for source, places, _ in mixer.draw(positions):
        sources[places] = source
    return sources


def test_weights_as_people_write_them_are_exact():
    assert whole_weights([0.8, 0.07, 0.07, 0.07]) == [80, 7, 7, 7]
    assert whole_weights([1, 0, 100]) == [1, 0, 100]
    assert whole_weights([1e-300, 1])[0] == 1


@given(weights, st.integers(0, 2**64 - 1), st.sampled_from([0, 10**12]))
def test_no_source_strays_from_its_weight(shares, key, start):
    mixer = Mixer(whole_weights(shares), key)
    sources, before = sources_at(mixer, start + np.arange(30_000)), mixer.counts(start).sum(axis=1)
    for source, share in enumerate(shares):
        share = Fraction(share) / sum(map(Fraction, shares))
        lead = float(int(before[source]) - share * start) + np.cumsum((sources == source) - float(share))
        assert np.abs(lead).max() <= 20


@given(weights, st.integers(0, 99), st.integers(1, 3000))
def test_counts_are_those_found_by_counting(shares, key, stop):
    mixer = Mixer(whole_weights(shares), key)
    counted = np.zeros((len(shares), MIX_LANES), int)
    for source, places, counts in mixer.draw(np.arange(stop)):
        for lane, count in zip(mixer.lanes(places), counts, strict=True):
            assert count == counted[source, lane]
            counted[source, lane] += 1
    assert (mixer.counts(stop) == counted).all()


@given(weights, st.integers(0, 99), st.sampled_from([1, 7, 997]))
def test_a_rank_counts_the_draws_of_all_lanes_however_few_positions_it_has(shares, key, ranks):
    mixer, positions = Mixer(whole_weights(shares), key), np.arange(5, 6000, ranks)
    sources = sources_at(mixer, np.arange(6000))
    counts = mixer.counts_over_all_lanes(positions, [part[:2] for part in mixer.draw(positions)])
    assert counts.tolist() == [np.count_nonzero(sources[:each] == sources[each]) for each in positions]
