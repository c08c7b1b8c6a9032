"""Files, disks and workers that fail in mid-epoch. Each fault ends in right batches, or in an error that names it."""

import contextlib
import os
import random
import shutil
import signal
import warnings

import nibabel
import numpy as np
import psutil
import pytest
import tifffile
import zarr

import voxfeed as vf
from tests.children import workers
from tests.formats.dicom_files import write_series
from tests.soak.length import rounds
from tests.soak.pipelines import loader_of, plain_batches, same
from tests.workers.waiting import wait_until
from voxfeed.errors import ReadError, WorkerError

SHAPE = (6, 24, 24)
WRITERS = {
    "npy": np.save,
    "nii.gz": lambda path, array: nibabel.save(nibabel.Nifti1Image(array.T, np.eye(4)), path),
    "tif": lambda path, array: tifffile.imwrite(path, array, compression="zlib", photometric="minisblack"),
    "dicom": write_series,
    "zarr": lambda path, array: zarr.create_array(path, data=array, chunks=(2, 12, 24)),
}


def voxels(number, shape=SHAPE):
    return np.random.default_rng(number).integers(1, 30_000, shape, np.int16)


def delete(path, write):
    """A folder goes at once, and comes at once. Half of one would be a sound, shorter series or a sparse store."""
    shutil.rmtree(path.rename(path.with_name("old"))) if path.is_dir() else path.unlink()


def replace(path, write, shape=SHAPE):
    new = path.with_name("new") if path.is_dir() else path
    delete(path, write)
    write(new, voxels(99, shape))
    new.rename(path)


def replace_by_smaller(path, write):
    replace(path, write, (4, 16, 16))


def truncate(path, write):
    """Of a folder, one file with voxels."""
    path = max(filter(os.path.isfile, path.rglob("*")), key=os.path.getsize) if path.is_dir() else path
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("fault", [delete, replace, replace_by_smaller, truncate])
@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_that_changes_in_mid_epoch(tmp_path, suffix, fault):
    """A patch may show the file as it was or as it is, but never a blend. The other files are not affected."""
    rng, write = random.Random(f"{suffix} {fault.__name__}"), WRITERS[suffix]
    for round_number in range(rounds(2, 24)):
        paths = [tmp_path / f"{round_number}-{number}.{suffix}" for number in range(4)]
        for number, path in enumerate(paths):
            write(path, voxels(number))
        records = [{"image": path, "number": number} for number, path in enumerate(paths)]
        dataset = vf.Dataset(records, volumes=["image"])
        dataset = dataset.grid((3, 12, 12)) if round_number % 2 else dataset.patches((3, 12, 12), 8)
        victim, moment = rng.randrange(4), rng.randrange(1, 12)
        versions = {number: [voxels(number)] for number in range(4)}
        versions[victim] += {replace: [voxels(99)], replace_by_smaller: [voxels(99, (4, 16, 16))]}.get(fault, [])
        noticed = False
        with vf.DataLoader(dataset, 1, True, num_workers=rng.choice([0, 2]), mix=rng.choice([1, 4]), seed=0) as loader:
            for epoch in range(3):
                batches = iter(loader)
                for step in range(len(loader)):
                    if (epoch, step) == (0, moment):
                        fault(paths[victim], write)
                    try:
                        batch = next(batches)
                    except vf.VoxfeedError as error:
                        assert paths[victim].name in " ".join([str(error), *getattr(error, "__notes__", ())])
                        noticed = True
                        continue
                    (z, y, x), number = batch["corner"][0].tolist(), batch["number"].item()
                    windows = [version[z : z + 3, y : y + 12, x : x + 12] for version in versions[number]]
                    matches = [np.array_equal(batch["image"][0, 0], window) for window in windows]
                    assert any(matches)
                    noticed |= not matches[0]
                assert next(batches, None) is None
                loader.close()  # which drops the decoded chunks
        assert noticed


@contextlib.contextmanager
def files_limited_to(nbytes):
    """As a full disk, even for root. Python ignores the signal, so that a write fails instead."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("fault", ["full", "half full", "not a folder"])
def test_a_scratch_disk_that_fails_is_named_and_the_next_epoch_is_right(
    files, tmp_path, monkeypatch, fault, num_workers
):
    scratch = tmp_path / "scratch"
    monkeypatch.setenv("VOXFEED_SCRATCH", str(scratch))
    scratch.touch() if fault == "not a folder" else scratch.mkdir()
    with loader_of("spilled_volumes", files, tmp_path, num_workers=num_workers) as loader:
        expected = list(plain_batches(loader, 1))
        with (
            pytest.raises(vf.MemoryBudgetError, match=f"scratch folder {scratch}.*VOXFEED_SCRATCH"),
            files_limited_to(1_000_000 if fault == "half full" else 100_000),
        ):
            list(loader)
        monkeypatch.setenv("VOXFEED_SCRATCH", str(tmp_path))
        assert same(list(loader), expected)
        assert loader.report()["peak_bytes"] <= loader.memory


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("fault", ["full", "not a folder"])
def test_a_cache_disk_that_fails_warns_and_changes_no_batch(files, tmp_path, fault, num_workers):
    with warnings.catch_warnings(action="ignore"):
        expected = list(plain_batches(loader_of("map_batch_and_cache", files, tmp_path / "sound", batch_size=1), 0))
    loader = loader_of("map_batch_and_cache", files, tmp_path, batch_size=1, num_workers=num_workers)
    with pytest.warns(vf.VoxfeedWarning, match="cannot be written") as caught, loader, contextlib.ExitStack() as faults:
        if fault == "full":
            faults.enter_context(files_limited_to(100_000))
        else:
            (tmp_path / "cache").touch()
        assert same(list(loader), expected)
    assert [each.category for each in caught].count(vf.VoxfeedWarning) == 1
    assert not list(tmp_path.glob("cache/*/*.part"))


def test_a_cache_that_is_removed_in_mid_epoch(files, tmp_path):
    dataset = vf.from_files({"image": "packed/{id}.nii.gz"}, root=files).cache(tmp_path / "cache").patches(16, 4)
    with vf.DataLoader(dataset, 2, shuffle=True, seed=0, num_workers=2) as loader:
        for epoch in range(2):
            expected, batches = list(plain_batches(loader, epoch)), iter(loader)
            for step, images in enumerate(expected):
                if (epoch, step) == (0, 2):
                    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
                try:
                    assert np.array_equal(next(batches)["image"], images)
                except ReadError as error:
                    assert not epoch and str(tmp_path / "cache") in str(error)


@pytest.mark.parametrize("kind", ["torch_dataset", "map_then_patches"])
def test_a_worker_killed_at_any_moment_is_named_and_replaced(files, tmp_path, kind):
    rng, errors = random.Random(kind), 0
    with loader_of(kind, files, tmp_path, batch_size=2, mix=2) as loader:
        for epoch in range(rounds(4, 40)):
            batches, moment = iter(loader), rng.randrange(1, 4)
            for step, images in enumerate(plain_batches(loader, epoch)):
                if step == moment and epoch % 2 == 0:
                    for worker in workers():
                        with contextlib.suppress(psutil.NoSuchProcess):
                            worker.send_signal(signal.SIGKILL)
                try:
                    assert np.array_equal(next(batches)["image"], images)
                except WorkerError as error:
                    assert epoch % 2 == 0 and "was killed by SIGKILL" in str(error)
                    errors += 1
            assert next(batches, None) is None
    assert errors
    wait_until(lambda: not workers())
