"""The cache under a loader, and filled ahead."""

import os
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import voxfeed as vf
from tests.datasets.cache.helpers import counts, entries, misses, scans


@pytest.fixture
def files(tmp_path):
    scans(tmp_path / "data", count=22)
    return vf.from_files({"image": "data/{id}.npy"}, root=tmp_path)


def embedded(files, calls):
    def embed(batch):
        calls.append(len(batch["id"]))
        return {"sum": batch["image"].sum((1, 2, 3, 4)), "id": batch["id"]}

    return files.map_batch(embed, batch_size=5)


def one_pass(dataset, **options):
    with vf.DataLoader(dataset, shuffle=True, seed=3, **{"batch_size": 3, **options}) as loader:
        return [pair for batch in loader for pair in zip(batch["id"], batch["sum"].tolist(), strict=True)]


@pytest.mark.parametrize("num_workers", [0, 4])
def test_each_block_is_computed_once_and_the_order_ignores_hits(files, tmp_path, num_workers):
    calls = []
    dataset = embedded(files, calls).cache(tmp_path / "cache", version=1)
    cold, warm = one_pass(dataset, num_workers=num_workers), one_pass(dataset, num_workers=1)
    assert sorted(calls) == [2, 5, 5, 5, 5]
    assert counts(dataset) == {"misses": 22, "hits": 22}
    assert cold == warm
    assert dict(cold) == {str(n): np.load(tmp_path / f"data/{n}.npy").sum() for n in range(22)}
    entries(tmp_path)[0].unlink()
    assert one_pass(dataset, num_workers=num_workers) == cold
    assert len(calls) == 6


def test_blocks_without_room_give_the_same(files, tmp_path):
    stored = one_pass(embedded(files, []).cache(tmp_path / "a", version=1))
    with pytest.warns(vf.VoxfeedWarning, match="max_size"):
        assert one_pass(embedded(files, []).cache(tmp_path / "b", version=1, max_size=3000)) == stored


def test_a_slow_function_runs_once_for_all_patches_and_epochs(files, tmp_path):
    log = tmp_path / "calls.txt"

    def slow(sample):
        with log.open("a") as stream:
            stream.write("x")
        return sample | {"image": sample["image"] + 1}

    few = files.filter(lambda record: int(record["id"]) < 4).map(slow)
    epochs = []
    for dataset in (few.cache(tmp_path / "cache", version=1), few):
        with vf.DataLoader(dataset.patches(4, 5), 4, shuffle=True, seed=1, num_workers=2, workers="threads") as loader:
            epochs.append([batch["image"] for _ in range(2) for batch in loader])
        assert len(log.read_text()) == 4 + 8 * (dataset is few)
    assert all(torch.equal(a, b) for a, b in zip(*epochs, strict=True))


def test_slices_before_the_cache_share_their_volume_only_on_a_miss(files, tmp_path):
    calls = []
    dataset = files.map(lambda sample: calls.append(1) or sample).slices().cache(tmp_path / "cache", version=1)
    len(dataset)
    for expected in (22, 0):
        calls.clear()
        assert len(list(vf.DataLoader(dataset, 10, shuffle=True, num_workers=2, workers="threads"))) == 11
        assert len(calls) == expected


def test_weights_that_change_as_the_code_runs_are_not_stored(files, tmp_path):
    norm = torch.nn.BatchNorm1d(12)
    dataset = files.map(lambda s: {"y": norm(torch.tensor(s["image"][0]).float()).detach(), "n": norm.bias.data})
    with pytest.warns(vf.VoxfeedWarning, match="weights change"):
        dataset.cache(tmp_path / "cache", version=1).sample(0)
    assert not entries(tmp_path)


@pytest.mark.parametrize("num_workers", [0, 3])
def test_filling_ahead_gives_what_a_miss_gives(files, tmp_path, num_workers):
    buffer, calls = np.zeros((1, 5, 12, 16)), []

    def noisy(sample):
        buffer[:] = sample["image"] + np.random.rand()
        return sample | {"image": buffer}

    for number, plain in enumerate((files.map(noisy), embedded(files, calls))):
        filled = plain.cache(tmp_path / f"{number}", version=1)
        assert filled.fill_cache(num_workers) is filled
        assert misses(filled) == 0
        assert len(calls) == 5 * number
        for index in range(22):
            np.testing.assert_equal(filled.sample(index), plain.sample(index))


def test_what_persistent_workers_compute_is_kept_under_the_code_that_they_have(files, tmp_path):
    setting = {"by": 1}
    dataset = files.map(lambda s: {"x": setting["by"]}).cache(tmp_path / "cache", version=1)
    with vf.DataLoader(dataset, num_workers=1, persistent_workers=True) as loader:
        for _ in loader:
            setting["by"] = 2
    assert {sample["x"] for sample in dataset} == {2}


def test_filling_runs_the_model_under_the_callers_autocast_and_ends_at_its_error(files, tmp_path):
    def embed(batch):
        if "20" in batch["id"]:
            raise KeyError("no model")
        return {"is_cast": [torch.is_autocast_enabled("cpu")] * len(batch["id"])}

    dataset = files.map_batch(embed, batch_size=2).cache(tmp_path / "cache", version=1)
    with torch.autocast("cpu"), pytest.raises(KeyError, match="no model"):
        dataset.fill_cache(num_workers=2)
    assert all(dataset.sample(index)["is_cast"] for index in range(20))


def test_filling_keeps_its_budget(tmp_path):
    def large(sample):
        return {"x": np.full(2**18, sample["n"], np.float32)}

    dataset = vf.Dataset([{"n": n} for n in range(24)]).map(large).cache(tmp_path / "cache", version=1)
    vf.Dataset([{"n": 1}]).map(large).cache(tmp_path / "imports", version=1).fill_cache()
    tracemalloc.start()
    try:
        dataset.fill_cache(num_workers=16, memory="4MiB")
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
    assert misses(dataset) == 0


def test_filling_refuses_what_its_budget_cannot_hold(files, tmp_path):
    with pytest.raises(vf.MemoryBudgetError, match="memory="):
        embedded(files, []).cache(tmp_path / "cache", version=1).fill_cache(memory=4000)


@pytest.mark.parametrize("options", [{}, {"workers": "auto"}])
def test_filling_runs_the_code_where_it_is_told_and_draws_nothing(tmp_path, options):
    def where(sample):
        return {"where": (os.getpid(), threading.get_ident()), "worker": torch.utils.data.get_worker_info() is not None}

    dataset, state = vf.Dataset([{"n": 1}, {"n": 2}]).map(where).cache(tmp_path, version=1), torch.get_rng_state()
    dataset.fill_cache(2, **options)
    assert torch.equal(state, torch.get_rng_state())
    assert (dataset.sample(1)["where"] == where(None)["where"], dataset.sample(1)["worker"]) == (
        not options,
        bool(options),
    )


def test_filling_tiles_shares_their_volume(files, tmp_path):
    calls = []
    dataset = files.map(lambda sample: calls.append(1) or sample).slices().cache(tmp_path / "cache", version=1)
    len(dataset)
    calls.clear()
    assert (misses(dataset.fill_cache(3)), len(calls)) == (0, 22)


def test_threads_that_miss_one_block_compute_it_once(files, tmp_path):
    calls = []

    def slow(batch):
        time.sleep(0.2)
        calls.append(1)
        return {"id": batch["id"]}

    dataset = files.map_batch(slow, batch_size=4).cache(tmp_path / "cache", version=1)
    dataset.sample(20)
    with ThreadPoolExecutor(4) as pool:
        assert len({sample["id"] for sample in pool.map(dataset.sample, range(4))}) == 4
    assert len(calls) == 2


@pytest.mark.timeout(25)
def test_a_sample_does_not_wait_for_a_loader_that_waits_for_its_thread(files, tmp_path):
    dataset = embedded(files, []).cache(tmp_path / "cache", version=1)
    with vf.DataLoader(dataset, batch_size=5, num_workers=3) as loader:
        for number, batch in enumerate(loader):
            time.sleep(0.05)  # for its threads to begin the next block, whose model runs in this one
            assert dataset.sample(min(5 * number + 5, 21))["id"] != batch["id"][0]
