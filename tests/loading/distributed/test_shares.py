"""Ranks that torchrun has not started divide their machine too."""

import json
import os

import pytest

import voxfeed as vf
from tests.loading.distributed import unlaunched
from tests.loading.distributed.launching import run
from tests.platforms import FEATURES


@pytest.fixture(scope="module")
def of(tmp_path_factory):
    if not FEATURES["fork"]:
        pytest.skip("this system lacks fork")
    folder = tmp_path_factory.mktemp("unlaunched")
    done = run(["-m", unlaunched.__name__, folder], timeout=200)
    assert done.returncode == 0, done.stdout
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return lambda name: [found.get(name) for found in ranks]


def test_each_machine_is_divided_among_its_own_ranks(of):
    whole = vf.DataLoader([1]).memory
    for name in ("early", "late"):
        assert [share["memory"] for share in of(name)] == pytest.approx([whole / 2, whole / 2, whole], abs=1)
    assert [share["memory"] for share in of("given")] == [10**6] * 3


def test_ranks_without_a_store_share_out_one_shuffle(of):
    assert sorted(index for share in of("storeless") for index in share["indices"]) == list(range(12))
    assert [message is not None and "shard=False" in message for message in of("unlike")] == [False, True, True]


def test_ranks_that_lightning_announces_after_the_loader_is_made(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr("voxfeed.memory.cgroups.core_limits", tuple)
    dataset = vf.Dataset([{"x": 1}] * 2)
    default, given = vf.DataLoader(dataset), vf.DataLoader(dataset, num_workers=3)
    whole, begun = default.memory, iter(default)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert len(list(begun)) == len(list(given)) == 2
    assert (default.num_workers, given.num_workers) == (2, 3)
    assert default.memory == given.memory == pytest.approx(whole / 4, abs=1)
