import pickle
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import torch
import zarr

import voxfeed as vf

ARRAY = np.arange(2 * 3 * 4 * 5, dtype=np.int16).reshape(2, 3, 4, 5)


@pytest.mark.parametrize("key", [0, (1, 2, 3, 4), np.s_[..., ::-2], np.s_[:, 1:1], np.s_[-1, ..., 2], np.s_[:, 9:], ()])
def test_indexing_is_numpys(key):
    result = vf.open(ARRAY)[key]
    assert result.dtype == np.int16 and np.array_equal(result, ARRAY[key])


@pytest.mark.parametrize("key", [2, (0, 0, 0, 0, 0), [0, 1], None, True, 0.5])
def test_other_indices_are_refused(key):
    with pytest.raises(vf.VoxfeedError):
        vf.open(ARRAY)[key]


def test_ways_to_read():
    volume = vf.open(torch.from_numpy(ARRAY))
    assert (volume.shape, volume.nbytes, volume.spacing, volume.affine) == (ARRAY.shape, 240, (1, 1, 1), None)
    assert np.array_equal(np.asarray(volume), ARRAY)
    for dtype in (torch.float32, torch.float16, torch.int64, torch.bfloat16):
        assert torch.equal(volume.tensor(dtype), torch.from_numpy(ARRAY).to(dtype))
    out = np.zeros((5, 4, 3, 2)).T
    assert volume.read(out=out) is out and np.array_equal(out, ARRAY)
    with pytest.raises(vf.VoxfeedError, match="shape"):
        volume.read(out=np.zeros((2, 3, 4)))


def test_axes_and_bare_arrays():
    assert vf.open(ARRAY[0, 0]).shape == (1, 4, 5)
    assert np.array_equal(vf.open(ARRAY[0], axes="XYZ").read()[0], ARRAY[0].T)
    assert np.array_equal(vf.open(ARRAY[0], axes="YXC").read(), ARRAY[0].transpose(2, 0, 1))
    assert vf.open(ARRAY > 7).dtype == np.uint8


def test_a_read_that_cannot_fit_is_refused_with_both_numbers():
    huge = vf.open(np.broadcast_to(np.uint8(1), (2**14,) * 3))
    with pytest.raises(vf.MemoryBudgetError, match=r"4\.0 TiB.*iB"):
        huge.read()
    assert huge[0, 5, 5, :3].tolist() == [1, 1, 1]


@pytest.fixture
def scan(tmp_path):
    array = np.random.default_rng(0).integers(0, 999, (40, 60, 50), dtype=np.int16)
    nibabel.save(nibabel.Nifti1Image(array.T, np.diag([1, 2, 3, 1])), tmp_path / "scan.nii.gz")
    return tmp_path / "scan.nii.gz", array


def test_slice_by_slice_from_threads_inflates_once(scan, monkeypatch):
    volume = vf.open(scan[0])
    reader = type(volume._plan.reader)
    fills, fill = [], reader.fill
    monkeypatch.setattr(reader, "fill", lambda *arguments: fills.append(fill(*arguments)))
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lambda z: volume[0, z], range(40))), scan[1])
    assert len(fills) == 1
    assert len(pickle.dumps(vf.Normalize()(volume))) < 4000


def test_given_geometry(scan):
    volume = vf.open(scan[0], spacing=(6, 1, 1))
    assert volume.spacing == (6, 1, 1) and np.array_equal(volume.affine, np.diag([1, 1, 6, 1]))
    assert vf.open(ARRAY, affine=np.diag([1, 2, 3, 1])).spacing == (3, 2, 1)
    with pytest.raises(vf.VoxfeedError, match="3 positive"):
        vf.open(ARRAY, spacing=(1, 1))


def test_concat_and_save(scan, tmp_path):
    volume = vf.open(scan[0])
    vf.Crop(x=(5, 9))(vf.concat([volume, vf.Scale(0.5)(volume)])).save(tmp_path / "both.nii")
    saved = nibabel.load(tmp_path / "both.nii")
    assert np.array_equal(saved.get_fdata().T, np.stack([scan[1], scan[1] / 2])[..., 5:9])
    assert saved.affine[:3, 3].tolist() == [5, 0, 0]
    with pytest.raises(vf.VoxfeedError, match="Resample"):
        vf.concat([volume, vf.open(ARRAY)])


def test_a_store_edited_in_place_is_fresh_when_opened_again(tmp_path):
    store = zarr.create_array(tmp_path / "a.zarr", shape=(8, 8), chunks=(4, 4), dtype="u1")
    kept = []
    for top in (10, 200):
        store[0, :2] = 5, top
        kept.append((vf.open(tmp_path / "a.zarr"), vf.from_files({"image": "{name}.zarr"}, root=tmp_path)))
        assert kept[-1][0][0, 0, 1] == top
        assert vf.Rescale()(kept[-1][0])[0, 0, 0] == pytest.approx(5 / top)
        assert kept[-1][1].map(vf.Rescale()).patches(8, 1).sample(0)["image"][0, 0, 0] == pytest.approx(5 / top)


def test_the_released_constructor_gives_a_working_volume():
    values = np.arange(24).reshape(2, 3, 4)
    volume = vf.Volume(vf.open(values)._plan, "made", False, (3, 2, 1), np.diag([1.0, 2, 3, 1]), {}, False, None)
    cropped = vf.Crop(z=(1, 2))(volume)
    assert (cropped.read() == values[1:]).all() and cropped.spacing == (3, 2, 1) and cropped.affine[2, 3] == 3
