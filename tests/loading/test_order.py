"""The order of an epoch, from counts alone."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from voxfeed.datasets.stage import SeedKey
from voxfeed.loading.batch_sampler import batched, with_groups
from voxfeed.loading.order import Order, hashed, permuted

COUNTS = st.lists(st.integers(1, 40) | st.integers(1, 3), min_size=1, max_size=30)
MIXES = st.sampled_from([1, 2, 3, 16, "all"])
DRAWS = st.builds(SeedKey, st.integers(-5, 2**64), st.integers(0, 3))


def order_of(counts, mix=16, *place, shuffle=True):
    return Order(sum(counts), np.cumsum([0, *counts]), shuffle, mix, *place)


def volumes_of(counts, indices):
    return np.repeat(np.arange(len(counts)), counts)[list(indices)].tolist()


def lifetimes(volumes):
    """Each volume's first and last position."""
    last = {volume: position for position, volume in enumerate(volumes)}
    return [(volumes.index(volume), last[volume]) for volume in last]


def most_open(volumes):
    lives = lifetimes(volumes)
    return max(sum(first <= moment <= last for first, last in lives) for moment, _ in lives)


def test_the_hash_gives_the_published_first_outputs_of_splitmix64():
    assert hashed([1, 2], 0).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_permutations_of_a_short_range_are_equally_likely(length):
    keys = np.repeat(hashed(np.arange(6000), 1), length)
    rows = permuted(np.tile(np.arange(length), 6000), length, keys).reshape(-1, length)
    seen = Counter(map(tuple, rows.tolist()))
    assert set(seen) == set(itertools.permutations(range(length)))
    assert chisquare(list(seen.values())).pvalue > 1e-3


@given(COUNTS, MIXES, DRAWS)
def test_every_sample_comes_once_from_at_most_mix_open_volumes(counts, mix, draw):
    indices = list(order_of(counts, mix).indices(draw))
    assert sorted(indices) == list(range(sum(counts)))
    assert most_open(volumes_of(counts, indices)) <= (len(counts) if mix == "all" else mix)


@pytest.mark.parametrize(
    ("counts", "mix"),
    [([3] * 5000, 16), ([9000, 1, 7000], 2), ([2] * 900, 300), ([3] * 3000 + [9000, 70, 900], 3)],
)
def test_an_order_of_many_blocks_is_whole_and_can_be_entered_anywhere(counts, mix):
    order = order_of(counts, mix)
    indices = list(order.indices(SeedKey(0, 0)))
    assert sorted(indices) == list(range(sum(counts)))
    for start in (1500, len(indices) // 2, len(indices) - 1):
        assert list(order.rest(SeedKey(0, 0), start).indices) == indices[start:]


def test_volumes_enter_one_by_one_and_fill_batches_evenly():
    counts = [200] * 64
    volumes = volumes_of(counts, order_of(counts).indices(SeedKey(0, 0)))
    entries = sorted(first for first, _ in lifetimes(volumes))
    assert most_open(volumes) == 16
    assert min(np.diff(entries[16:])) > 30  # 200 samples apart on average, and never in a burst
    independent = 16 * (1 - (15 / 16) ** 8)
    assert np.mean([len(set(batch)) for batch in batched(volumes, 8, False)]) > 0.97 * independent


@pytest.mark.parametrize(
    ("large", "mix", "world"),
    [([8000], 16, 1), ([8000], 2, 1), ([900], 16, 1), ([3000, 2000, 500], 8, 1), ([400] * 40, 16, 1), ([9000], 16, 3)],
)
def test_large_volumes_are_spread_over_the_epoch(large, mix, world):
    counts = [4] * 1000 + large + [3, 0, 5] * 500
    for seed in range(3):
        shares = [list(order_of(counts, mix, rank, world).indices(SeedKey(seed, 0))) for rank in range(world)]
        steps = np.array([volumes_of(counts, share) for share in shares]).T.ravel()
        is_large = np.array(counts)[steps] > 5
        assert np.ptp([tenth.mean() for tenth in np.array_split(is_large, 10)]) < 0.1
        if len(large) <= 3:
            assert all(set(steps[is_large]) <= set(tenth) for tenth in np.array_split(steps, 10))


@given(st.lists(st.integers(10, 39), min_size=1, max_size=30), MIXES, DRAWS, st.integers(1, 4))
def test_volumes_of_like_sizes_keep_the_order_of_version_1(counts, mix, draw, world):
    for rank in range(world):
        first, latest = (order_of(counts, mix, rank, world, False, version) for version in (1, 2))
        assert list(first.indices(draw)) == list(latest.indices(draw))


def test_neighbours_within_a_volume_are_not_neighbours_in_time():
    indices = np.array(list(order_of([500] * 8, 2).indices(SeedKey(0, 0))))
    for volume in range(8):
        assert abs(np.corrcoef(indices[indices // 500 == volume], np.arange(500))[0, 1]) < 0.15


def test_seed_and_epoch_are_not_added():
    orders = [tuple(order_of([5] * 9).indices(SeedKey(seed, epoch))) for seed in range(3) for epoch in range(3)]
    assert len(set(orders)) == 9


@settings(max_examples=60)
@given(COUNTS, MIXES, DRAWS, st.integers(1, 6), st.booleans(), st.booleans())
def test_ranks_cover_the_epoch_and_share_only_the_volumes_at_the_cuts(counts, mix, draw, world, exact, shuffle):
    orders = [order_of(counts, mix, rank, world, exact, shuffle=shuffle) for rank in range(world)]
    shares, total = [list(order.indices(draw)) for order in orders], sum(counts)
    assert list(map(len, shares)) == list(map(len, orders))
    assert set(itertools.chain(*shares)) == set(range(total))
    if exact:
        assert sum(map(len, shares)) == total
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
    else:
        assert set(map(len, shares)) == {-(-total // world)}
    # A cut splits at most one volume, and each sample of the filling brings at most one more.
    filling = sum(map(len, shares)) - total
    assert sum(len(set(volumes_of(counts, share))) for share in shares) <= len(counts) + world - 1 + filling


@settings(max_examples=60)
@given(COUNTS, MIXES, st.integers(1, 4), st.booleans(), st.booleans(), st.data())
def test_entering_anywhere_gives_the_rest_and_closes_volumes_in_time(counts, mix, world, shuffle, grouped, data):
    starts, draw = np.cumsum([0, *counts]) if grouped else None, SeedKey(1, 2)
    order = Order(sum(counts), starts, shuffle, mix, data.draw(st.integers(0, world - 1)), world)
    start = data.draw(st.integers(0, len(order)))
    indices, spent = order.rest(draw, start)
    plans = list(with_groups(batched(indices, 1, False), draw, starts, False, start, spent))
    expected = list(order.indices(draw))[start:]
    assert [plan.indices[0] for plan in plans] == expected
    last_uses = {volume: start + step for step, volume in enumerate(volumes_of(counts, expected)) if grouped}
    assert {volume: plan.number for plan in plans for volume in plan.closes} == last_uses


@pytest.mark.parametrize(("mix", "first"), [(16, 10**5), ("all", 10**5), (16, 10**8)])
def test_a_billion_patches_are_entered_near_their_end_in_little_memory(mix, first):
    order = Order(10**9, np.r_[0, np.arange(first, 10**9 + 1, 10**5)], True, mix)
    tracemalloc.start()
    tail = list(order.rest(SeedKey(0, 0), 10**9 - 5000).indices)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(tail)) == 5000
    assert peak < 10e6
