"""Passes over a sparse store cost what is stored, and find what a pass over every voxel would."""

import numpy as np
import pytest
import zarr

import voxfeed as vf


def sparse(path, side, fill=0, at=(64, 128, 192)):
    array = zarr.create_array(path, shape=(side,) * 3, chunks=(64,) * 3, dtype="u1", fill_value=fill)
    values = np.random.default_rng(0).integers(1, 200, (64,) * 3, np.uint8)
    array[tuple(slice(start, start + 64) for start in at)] = values
    return array, values


def test_a_huge_store_with_one_chunk_is_normalised_and_sampled(tmp_path):
    _, values = sparse(tmp_path / "huge.zarr", 8192, at=(4096, 640, 8128))
    sample = {"image": vf.open(tmp_path / "huge.zarr"), "label": vf.open(tmp_path / "huge.zarr", label_map=True)}
    patches = vf.Dataset([sample]).map(vf.Normalize()).patches(16, 4, foreground="label")
    with vf.DataLoader(patches, batch_size=4, memory="128MiB") as loader:
        (batch,) = loader
    mean = values.sum(dtype=float) / 8192**3
    deviation = np.sqrt(np.square(values, dtype=float).sum() / 8192**3 - mean**2)
    assert batch["label"].flatten(1).any(1).all()
    np.testing.assert_allclose(batch["image"], (batch["label"].numpy() - mean) / deviation, rtol=1e-5)


@pytest.mark.parametrize("fill", [0, 7])
@pytest.mark.parametrize("before", [vf.Scale(2.0), vf.Clip(3, 90), vf.Crop(y=(100, 380)), vf.Resize(200)])
def test_statistics_equal_those_of_the_dense_array(tmp_path, fill, before):
    array, _ = sparse(tmp_path / "store.zarr", 384, fill)
    window = np.s_[:, 40:120:3, 20:200:5]
    for step in vf.Normalize(), vf.Rescale(percentiles=(0.5, 99.9)):
        stored, dense = (step(before(vf.open(source))) for source in (tmp_path / "store.zarr", array[:]))
        np.testing.assert_allclose(stored[window], dense[window], rtol=1e-5, atol=1e-5)
