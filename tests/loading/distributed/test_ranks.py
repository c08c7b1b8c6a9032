"""Ranks of a real torchrun, whose torch seeds all differ."""

import itertools
import json

import numpy as np
import pytest

import voxfeed as vf
from tests.loading.distributed import rank_scenarios
from tests.loading.distributed.launching import torchrun
from tests.loading.distributed.rank_scenarios import SEVEN, TWO
from tests.platforms import needs

pytestmark = needs("torchrun's store, which needs libuv")


@pytest.fixture(scope="module")
def of(tmp_path_factory):
    """A scenario's findings, for each rank that took part."""
    folder = tmp_path_factory.mktemp("ranks")
    done = torchrun(4, rank_scenarios.__name__, folder)
    assert done.returncode == 0, done.stdout
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]
    return lambda name: [found[name] for found in ranks if name in found]


def flat(lists):
    return list(itertools.chain(*lists))


def shares(runs):
    return [flat(run["batches"]) for run in runs]


def volumes(counts, indices):
    return set(np.repeat(np.arange(len(counts)), counts)[indices].tolist())


@pytest.mark.parametrize(
    ("name", "ranks", "length", "steps"),
    [
        *[(name, 3, 139, 12) for name in ("seven", "seven again", "built early", "own seeds", "in order", "slow")],
        ("bucket", 3, 50, 5),
        ("sampler", 3, 50, 5),
        ("two", 4, 42, 3),
        ("few", 4, 2, 1),
    ],
)
def test_steps_and_states_match_and_the_epoch_is_covered(of, name, ranks, length, steps):
    runs = of(name)
    assert [(run["len"], len(run["batches"])) for run in runs] == [(steps, steps)] * ranks
    assert [len(set(share)) for share in shares(runs)] == [-(-length // ranks)] * ranks
    assert set(flat(shares(runs))) == set(range(length))
    assert all(run["state"] == runs[0]["state"] for run in runs)


def test_all_take_the_seed_of_rank_zero_and_each_epoch_is_dealt_anew(of):
    assert [run["state"]["seed"] for run in of("own seeds")] == [100] * 3
    assert set(shares(of("seven"))[0]) != set(shares(of("seven again"))[0])


def test_a_volume_is_computed_once_and_only_by_the_ranks_that_use_it(of):
    for run in of("slow"):
        assert sorted(run["computed"]) == sorted(volumes(SEVEN, flat(run["batches"])))
    assert sum(len(run["computed"]) for run in of("slow")) <= 7 + 2 + 2  # two cuts, and two samples of filling


def test_one_large_volume_serves_all_ranks(of):
    assert all(1 in volumes(TWO, share) for share in shares(of("two")))


def test_drop_last(of):
    assert [list(map(len, run["batches"])) for run in of("drop_last")] == [[4] * 11] * 3


def test_buckets_hold_similar_shapes(of):
    for run in of("bucket"):
        sizes = sorted([index % 5 for index in batch] for batch in run["batches"])
        assert flat(sizes) == sorted(flat(sizes))


def test_skipping_on_one_rank_keeps_the_steps(of):
    assert [list(map(len, run["batches"])) for run in of("skip")] == [[4, 4, 4, 4, 1]] * 3
    assert set(flat(shares(of("skip")))) == set(range(10, 50))


def test_exact_counts_each_sample_once(of):
    assert sorted(flat(flat(of("exact")))) == list(range(139))
    assert sorted(of("few exact")) == [[], [], [[0]], [[1]]]


def test_without_sharding_each_rank_has_its_own_whole_epoch(of):
    for name, length in (("unsharded", 139), ("own sampler", 50)):
        assert [sorted(share) for share in shares(of(name))] == [list(range(length))] * 3
        assert len(set(map(tuple, shares(of(name))))) == 3


@pytest.mark.parametrize("name", ["resume", "resume sampler"])
def test_rank_zeros_state_resumes_every_rank(of, name):
    for run in of(name):
        assert len(run["rest"]) == 3
        assert (run["rest"], run["state"]) == (run["expected"], of(name)[0]["state"])


def test_a_loader_on_one_rank_alone(of):
    assert len(flat(of("alone")[0])) == 2
    assert "pass shard=False" in of("unmatched")[0]


def test_the_automatic_budget_is_divided_among_local_ranks(of):
    assert of("memory") == [pytest.approx(vf.DataLoader([1]).memory / 4, abs=1)] * 4
