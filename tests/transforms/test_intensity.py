import pickle

import numpy as np
import pytest
import torch
from astropy.stats import sigma_clip
from hypothesis import given
from hypothesis import strategies as st

import voxfeed as vf


def values(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    array = rng.normal(60, 8, shape) + (rng.random(shape) < 0.02) * 60
    return (array - 70 * (np.dtype(dtype).kind != "u")).astype(dtype)


DTYPES = ["u1", "i1", "u2", "i2", "i4", "i8", "f2", "f4", "f8", ">i2"]
# The larger one is streamed in several blocks.
SHAPES = [(2, 3, 9, 11), (1, 5, 300, 301)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_scale_and_clip(dtype):
    array = values((2, 3, 9, 37), dtype)
    for flip in (vf.RandomFlip(p=0), vf.RandomFlip(p=1), vf.RandomRotate90()):
        result = vf.Clip(-20, 130)(vf.Scale((2, 0.5), 3)(flip(vf.open(array), rng=1))).read()
        moved = flip(vf.open(array), rng=1).read().astype(float)
        assert result.dtype == np.float32
        assert np.array_equal(result, np.clip(moved * np.reshape((2, 0.5), (2, 1, 1, 1)) + 3, -20, 130).astype("f4"))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("scope", "axes"), [({}, (1, 2, 3)), ({"per_channel": False}, None), ({"per_slice": True}, (2, 3))]
)
@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
def test_statistics_agree_with_numpy(shape, scope, axes, dtype):
    array = values(shape, dtype)
    if array.dtype.kind == "f":
        array[0, 0, 0, :3] = np.nan
    exact, over = array.astype(float), {"axis": axes, "keepdims": True}
    expected = (exact - np.nanmean(exact, **over)) / np.nanstd(exact, **over)
    np.testing.assert_allclose(vf.Normalize(**scope)(vf.open(array)).read(), expected, atol=1e-5)
    for ends in ((0, 100), (0.5, 99.5)):
        low, high = np.nanpercentile(exact, ends, **over)
        result = vf.Rescale(ends, **scope)(vf.open(array)).read()
        np.testing.assert_allclose(result, np.clip((exact - low) / (high - low), 0, 1), atol=1e-6)
        assert (np.nanmin(result), np.nanmax(result)) == (0, 1)
        assert np.array_equal(vf.Rescale(ends, **scope)(vf.open(array))[:, 1], result[:, 1])  # measured while streaming


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "f4"])
@pytest.mark.parametrize("size", [(5, 23, 31), (3, 70, 90), (8, 40, 25)])
@pytest.mark.parametrize(
    "step",
    [
        vf.Rescale((5, 95), per_slice=True),
        vf.Normalize(per_slice=True),
        vf.Normalize(keep_zeros=True),
        vf.Normalize(),
        vf.Clip(-5, 62),
        vf.Scale((2, -0.5), 3),
    ],
)
def test_a_resize_of_mapped_values_is_torchs_resize_of_them(step, size, dtype):
    array = values((2, 5, 40, 50), dtype)
    array[:, :, :9] = 0
    array[0, 2] *= 2
    mapped = torch.from_numpy(step(vf.open(array)).read())
    expected = torch.nn.functional.interpolate(mapped[None], size, mode="trilinear")[0].numpy()
    resized, most = vf.Resize(size)(step(vf.open(array))), 1e-5 * float(mapped.abs().max())
    np.testing.assert_allclose(resized.read(), expected, atol=most)
    np.testing.assert_array_equal(resized[1:, 1:3, 7:, :20], resized.read()[1:, 1:3, 7:, :20])


def test_nonzero_leaves_zeros_out_of_the_statistic():
    array = values((4, 20, 20), "u1")
    array[:2] = 0
    expected = (array - array[2:].mean()) / array[2:].std()
    np.testing.assert_allclose(vf.Normalize(nonzero=True)(vf.open(array)).read()[0], expected, atol=1e-5)


@pytest.mark.parametrize("constant", [0, 0.1, -1e9])
@pytest.mark.parametrize("step", [vf.Normalize(), vf.Rescale(), vf.Rescale((1, 99), nonzero=True)])
def test_a_constant_image_gives_zero(step, constant):
    np.testing.assert_allclose(step(vf.open(np.full((3, 400, 400), constant))).read(), 0, atol=1e-12)


def test_a_large_offset_does_not_swamp_the_spread():
    array = 1e9 + values((3, 40, 40), "f8")
    np.testing.assert_allclose(
        vf.Normalize()(vf.open(array)).read()[0], (array - array.mean()) / array.std(), atol=1e-5
    )


def test_given_mean_and_deviation():
    array = values((3, 5, 6), "u1")
    result = vf.Normalize([1, 2, 3], np.array([2, 4, 8]))(vf.open(array, axes="CYX")).read()
    np.testing.assert_allclose(result, (array - np.reshape([1, 2, 3], (3, 1, 1))) / np.reshape([2, 4, 8], (3, 1, 1)))
    with pytest.raises(vf.VoxfeedError, match=r"3 values.*1 channels"):
        vf.Normalize([1, 2, 3], 1)(vf.open(array))


@given(
    st.integers(0, 999), st.sampled_from(["i2", "f4", "f8"]), st.sampled_from([1.5, 3]), st.sampled_from([1, 5, None])
)
def test_sigma_clip_finds_the_bounds_of_astropy(seed, dtype, sigma, max_iters):
    array = values((600, 601) if seed % 20 == 0 else (20 + seed % 7, 31), dtype, seed)
    _, low, high = sigma_clip(array.astype(float), sigma=sigma, maxiters=max_iters, return_bounds=True)
    result = vf.SigmaClip(sigma, max_iters)(vf.open(array)).read()[0]
    np.testing.assert_allclose(result, np.clip(array.astype(float), low, high), atol=1e-4)


def test_sigma_clip_sides():
    array = values((40, 40), "f4")
    _, low, high = sigma_clip(array, sigma=2, return_bounds=True)
    np.testing.assert_allclose(vf.SigmaClip(2, lower=None)(vf.open(array))[0], np.minimum(array, high), atol=1e-4)
    np.testing.assert_allclose(vf.SigmaClip(2, upper=False)(vf.open(array))[0], np.maximum(array, low), atol=1e-4)
    _, low, high = sigma_clip(array, sigma_lower=1, sigma_upper=np.inf, return_bounds=True)
    np.testing.assert_allclose(vf.SigmaClip(lower=1, upper=np.inf)(vf.open(array))[0], array.clip(low), atol=1e-4)


@pytest.mark.parametrize("dtype", ["u2", "u4", "f8"])
def test_difference_does_not_wrap_or_round_first(dtype):
    array = values((3, 2, 8, 8), dtype) + np.array(0 if dtype == "u2" else 2**31, dtype)
    assert np.array_equal(vf.Difference()(vf.open(array)).read(), np.diff(array.astype(float), axis=0).astype("f4"))


def test_label_maps_are_left_alone():
    label = vf.open(values((3, 4, 5), "u1"), label_map=True)
    assert vf.Normalize()({"image": vf.open(label.read()), "label": label})["label"] is label


def test_statistics_are_of_the_volume_before_patches_and_of_the_patch_after():
    array = np.arange(16**3, dtype=np.float32).reshape(16, 16, 16)
    dataset = vf.Dataset([{"image": vf.open(array)}])
    assert dataset.map(vf.Rescale()).grid(8).sample(0)["image"].max() == pytest.approx(array[7, 7, 7] / array.max())
    assert dataset.grid(8).map(vf.Rescale()).sample(0)["image"].max() == 1


def test_statistics_are_remembered_unless_a_random_step_comes_before():
    class Counted:
        shape, dtype, voxels = (8, 32, 32), np.dtype("f4"), 0

        def __getitem__(self, window):
            part = values(self.shape, "f4")[window]
            Counted.voxels += part.size
            return part

    dataset = vf.Dataset([{"image": vf.open(Counted())}])
    for steps, passes in (([vf.Normalize()], 1), ([vf.RandomFlip(p=1), vf.Normalize()], 3)):
        Counted.voxels = 0
        for epoch in range(3):
            dataset.map(*steps).patches(2, 1).sample(0, epoch=epoch)
        assert Counted.voxels == passes * 8 * 32 * 32 + 3 * 8


def test_transforms_are_values():
    assert vf.Normalize([1, 2]) == vf.Normalize(np.array([1, 2])) == pickle.loads(pickle.dumps(vf.Normalize((1, 2))))
    assert len({vf.Scale(2), vf.Scale(2), vf.Scale(3), vf.SigmaClip(lower=True), vf.SigmaClip(lower=1)}) == 4
    assert repr(vf.Resize((None, 4, 4), antialias=True)) == "Resize(size=(None, 4, 4), antialias=True)"
    with pytest.raises(AttributeError):
        vf.Scale(2).factor = 3
