import contextlib
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import voxfeed as vf
from tests.formats.remote import samples
from voxfeed.errors import VoxfeedError
from voxfeed.io.chunks import ChunkCache
from voxfeed.memory.budget import Budget
from voxfeed.util.windows import whole
from voxfeed.volume.plan.execute import fetch, fill, working_bytes
from voxfeed.volume.plan.workspace import Workspace

VALUES = np.random.default_rng(0).integers(0, 200, (128, 192, 256), np.uint8)


def chunk_requests(web):
    return [path for path in web.paths if "/c/" in path]


@pytest.mark.parametrize("is_picked", [False, True])
def test_the_chunks_of_a_window_are_fetched_at_once_and_once(web, is_picked):
    stored, chunks = (np.stack([VALUES // 2, VALUES]), (1, 64, 64, 64)) if is_picked else (VALUES, (64, 64, 64))
    volume = vf.open(f"{web.url}/{samples.zarr_v3(web.folder, stored, chunks)}", c=1 if is_picked else None)
    together = web.gather(16, "/c/")
    for _ in range(2):
        np.testing.assert_array_equal(volume[0, 1:, 1:128], VALUES[1:, 1:128])
    assert together.is_set() and len(chunk_requests(web)) == 16


@pytest.mark.parametrize("limit", [0, 6_000_000, 100_000_000])
@pytest.mark.parametrize("fault", [None, 403])
def test_requests_under_way_keep_to_the_budget_and_leave_nothing(web, limit, fault):
    plan = vf.open(f"{web.url}/{samples.zarr_v3(web.folder, VALUES, (64, 64, 64))}")._plan
    web.fail_first(1, fault, "/c/0/1/1")
    out, chunks = np.empty(plan.shape, np.float32), ChunkCache(Budget(limit))
    chunks.counts_requests = True
    with pytest.raises(VoxfeedError, match="denied") if fault else contextlib.nullcontext():
        fill(plan, whole(plan.shape), out, Workspace(chunks))
    assert chunks.budget.peak <= limit and chunks.budget.obtainable == limit
    if fault:
        fill(plan, whole(plan.shape), out, Workspace(chunks))
    else:
        assert len(chunk_requests(web)) == 24
    np.testing.assert_array_equal(out[0], VALUES)


def test_threads_that_want_the_same_chunks_fetch_them_once(web):
    url = f"{web.url}/{samples.zarr_v3(web.folder, VALUES, (64, 64, 64))}"
    for _ in range(5):
        plan, chunks = vf.open(url)._plan, ChunkCache(Budget(10**8))
        web.reset()
        windows = [(slice(0, 1), slice(0, 128), slice(24 * n, 192), slice(0, 256)) for n in range(8)]
        with ThreadPoolExecutor(8) as threads:
            found = list(threads.map(fetch, [plan] * 8, windows, [Workspace(chunks) for _ in windows]))
        assert len(chunk_requests(web)) == 24
        assert all(np.array_equal(values, VALUES[None][window]) for values, window in zip(found, windows, strict=True))


@pytest.mark.parametrize("shards", [None, (128, 192, 256)])
def test_a_grid_pass_fetches_each_byte_once(web, shards):
    url = f"{web.url}/{samples.zarr_v3(web.folder, VALUES, (16, 32, 32) if shards else (64, 64, 64), shards=shards)}"
    stored = sum(path.stat().st_size for path in web.folder.rglob("*") if path.is_file())
    grid = vf.Dataset([{"image": url}], volumes=["image"]).grid((48, 80, 80), overlap=8)
    with vf.DataLoader(grid, batch_size=2, memory="128MB") as loader:
        for batch in loader:
            for patch, (z, y, x) in zip(batch["image"], batch["corner"].tolist(), strict=True):
                np.testing.assert_array_equal(patch[0], VALUES[z : z + 48, y : y + 80, x : x + 80])
        # Closing empties the cache, and a patch of the next epoch that is under way then fetches again.
        assert stored * 0.99 < web.sent < stored * 1.02


def test_one_worker_overlaps_the_requests_of_several_samples(web):
    for number in range(12):
        np.save(web.folder / f"{number}.npy", VALUES[number])
    (table := web.folder / "t.csv").write_text("id\n" + "\n".join(map(str, range(12))))
    web.query = "token=HUSH"
    dataset = vf.from_table(table, {"image": "{id}.npy"}, root=f"{web.url}?token=HUSH")
    together = web.gather(6, r"/([1-9]|1[01])\.npy")
    with vf.DataLoader(dataset, batch_size=6, num_workers=1) as loader:
        np.testing.assert_array_equal(torch.cat([batch["image"] for batch in loader])[:, 0], VALUES[:12])
    assert together.is_set()
    with pytest.raises(VoxfeedError, match="cannot list") as caught:
        vf.from_files({"image": web.url + "/{id}.npy?token=HUSH"})
    assert "HUSH" not in str(caught.value)


def test_a_tight_budget_costs_only_speed(web):
    volume = vf.open(f"{web.url}/{samples.zarr_v3(web.folder, VALUES, (64, 64, 64))}")
    patches = vf.Dataset([{"image": volume}]).patches((40, 40, 40), per_volume=6)
    with vf.DataLoader(patches, batch_size=2, memory="1200KB") as loader:
        for batch in loader:
            for patch, (z, y, x) in zip(batch["image"], batch["corner"].tolist(), strict=True):
                np.testing.assert_array_equal(patch[0], VALUES[z : z + 40, y : y + 40, x : x + 40])


@pytest.mark.parametrize("limit", [0, 12_000_000])
def test_overlapping_reads_stay_within_their_scratch(web, limit):
    for z in range(24):
        np.savez_compressed(web.folder / f"{z}.npz", np.zeros((700, 700), np.uint8) + z)
    plan = vf.open([f"{web.url}/{z}.npz" for z in range(24)])._plan
    together = web.gather(2, patience=20 if limit else 0.3)
    out, chunks = np.empty(plan.shape, np.float32), ChunkCache(Budget(limit))
    chunks.counts_requests, tile_bytes = True, 2**18
    tracemalloc.start()
    try:
        fill(plan, whole(plan.shape), out, Workspace(chunks, tile_bytes))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (
        peak < working_bytes(plan, plan.shape, tile_bytes, chunks) + limit + 300_000
    )  # the server is in this process too
    assert chunks.budget.peak <= limit and together.is_set() == bool(limit)
    assert (out[0] == np.arange(24)[:, None, None]).all()


def test_a_forked_worker_connects_anew(web):
    volume = vf.open(f"{web.url}/{samples.tiff(web.folder)}")
    volume.read()
    loader = torch.utils.data.DataLoader(vf.Dataset([{"image": volume}]), num_workers=1, timeout=30)
    np.testing.assert_array_equal(next(iter(loader))["image"][0, 0], samples.VALUES)
    np.testing.assert_array_equal(volume.read()[0], samples.VALUES)
