"""Room that is left over holds maps of raw files, and the decoded chunks that come next."""

import os
import re
import signal
import subprocess
import sys
from collections import OrderedDict
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import zarr

import voxfeed as vf
from voxfeed import kernels
from voxfeed.memory.sizes import parse_size

needs_maps = pytest.mark.skipif(not kernels.pread.AVAILABLE, reason="lasting maps need Linux")
SHAPE = (16, 256, 256)


def patches_of_ones(path):
    np.save(path, np.ones(SHAPE, np.uint16))
    return vf.Dataset([{"image": vf.open(path)}]).patches((2, 32, 32), 400)


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


@needs_maps
@pytest.mark.parametrize(("memory", "fits"), [("64MiB", True), ("1MiB", False)])
def test_a_file_is_mapped_only_within_the_budget_and_until_the_loader_closes(tmp_path, memory, fits):
    path = tmp_path / "volume.npy"
    with vf.DataLoader(patches_of_ones(path), batch_size=4, memory=memory, num_workers=0) as loader:
        assert all(batch["image"].numpy().all() for batch in loader)
        assert is_mapped(path) == fits
        assert (loader.report()["peak_bytes"] > path.stat().st_size) == fits
    assert not is_mapped(path)


def replace(path):
    np.save(path.with_name("other.npy"), np.zeros(SHAPE, np.uint16))
    os.utime(path.with_name("other.npy"), (1, 1))
    os.replace(path.with_name("other.npy"), path)


@needs_maps
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 4096), replace, os.unlink])
def test_a_mapped_file_that_changes_in_mid_epoch_is_a_named_error(tmp_path, change, workers):
    path = tmp_path / "volume.npy"
    with vf.DataLoader(patches_of_ones(path), batch_size=4, memory="64MiB", num_workers=workers) as loader:
        batches = iter(loader)
        next(batches)
        assert is_mapped(path)
        change(path)
        with pytest.raises(vf.VoxfeedError, match=r"volume\.npy"):
            for batch in batches:
                assert batch["image"].numpy().all()


FOREIGN_FAULT = """
import faulthandler, os, sys, numpy as np, voxfeed as vf
faulthandler.enable()
np.save(sys.argv[1], np.ones((4, 256, 256), np.uint16))
list(vf.DataLoader(vf.Dataset([{"image": vf.open(sys.argv[1])}]).patches(4, 8), num_workers=0))
mapped = np.load(sys.argv[1], mmap_mode="r")
os.truncate(sys.argv[1], 0)
print(mapped.sum())
"""


@needs_maps
def test_a_bus_error_of_other_code_still_reaches_its_handler(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", FOREIGN_FAULT, tmp_path / "volume.npy"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (-signal.SIGBUS, "")
    assert "Bus error" in done.stderr


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    """256 chunks of 32 KiB."""
    path = tmp_path_factory.mktemp("chunks") / "store.zarr"
    values = np.random.default_rng(0).integers(1, 9, (128, 256, 256), np.uint8)
    zarr.create_array(path, data=values, chunks=(32, 32, 32))
    return vf.Dataset([{"image": vf.open(path)}]).patches(24, 600)


def test_chunks_are_kept_by_their_next_use(chunked):
    with vf.DataLoader(chunked, batch_size=2, memory="3MiB", num_workers=0) as loader:
        corners = np.concatenate([batch["corner"] for batch in loader])
        decodes = loader.report()["chunk_decodes"]
    kept, by_age = OrderedDict(), 0
    for corner in corners:
        for chunk in product(*[range(start // 32, (start + 23) // 32 + 1) for start in corner]):
            by_age += kept.pop(chunk, None) is None
            kept[chunk] = True
            if len(kept) > 3 * 32:  # all of the budget
                kept.popitem(last=False)
    assert decodes < 0.8 * by_age


def test_the_report_says_how_much_memory_would_end_repeated_decoding(chunked):
    with vf.DataLoader(chunked, batch_size=2, memory="2MiB", num_workers=0) as loader:
        list(loader)
        advice = loader.report()["advice"]
    assert "num_workers" not in advice
    memory = parse_size(re.search(r"raise memory= to about (.*?),", advice)[1])
    assert memory < 16 << 20
    with vf.DataLoader(chunked, batch_size=2, memory=memory, num_workers=0) as loader:
        list(loader)
        assert loader.report()["chunk_decodes"] <= 256


def pictures(folder, count):
    for number in range(count):
        vf.open(np.full((256, 256), number, np.uint8)).save(folder / f"{number}.png")
    return vf.from_files({"image": "{id}.png"}, root=folder).map(vf.Resize(8))


def test_of_more_pictures_than_fit_some_stay_for_the_next_epoch(tmp_path):
    loader = vf.DataLoader(pictures(tmp_path, 128), 4, num_workers=0, memory="4MiB")
    for _ in range(3):
        assert [int(image.max()) for batch in loader for image in batch["image"]] == list(range(128))
    assert loader.report()["chunk_hits"] > 2 * 40  # by age there would be none


def test_a_picture_that_is_used_again_at_once_is_kept_although_the_cache_is_full(tmp_path):
    loader = vf.DataLoader(pictures(tmp_path, 128).select(np.arange(128).repeat(8)), 1, num_workers=0, memory="4MiB")
    assert len(list(loader)) == 1024 and loader.report()["chunk_decodes"] <= 2 * 128
