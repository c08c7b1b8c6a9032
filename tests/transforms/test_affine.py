"""RandomAffine's parameters by axis, and its shear. The result's affine says what was drawn."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import voxfeed as vf

VOXELS = np.random.default_rng(0).random((9, 14, 16)).astype(np.float32)
AFFINE = np.diag([0.5, 1, 3, 1])
IMAGE = vf.open(VOXELS, affine=AFFINE)


def forward(step, seed=0):
    """What the step does to the image's content, in physical (x, y, z)."""
    return AFFINE @ np.linalg.inv(step(IMAGE, rng=seed).affine)


@pytest.mark.parametrize("letter", "xyz")
def test_a_dict_of_degrees_names_the_axis_to_turn_about(letter):
    vector = Rotation.from_matrix(forward(vf.RandomAffine({letter: (20, 20)}))[:3, :3]).as_rotvec(degrees=True)
    np.testing.assert_allclose(np.abs(vector), 20 * np.eye(3)["xyz".index(letter)], atol=1e-9)


def test_a_dict_of_scales_draws_each_axis_apart():
    factors = np.array(
        [forward(vf.RandomAffine(scale={"y": 0.2, "x": (1.5, 2)}), seed).diagonal() for seed in range(60)]
    )
    np.testing.assert_allclose(factors.min(axis=0), (1.5, 0.8, 1, 1), atol=0.04)
    np.testing.assert_allclose(factors.max(axis=0), (2, 1.2, 1, 1), atol=0.04)
    assert abs(np.corrcoef(factors[:, 0], factors[:, 1])[0, 1]) < 0.4


def test_a_dict_of_shifts_is_in_the_units_of_the_spacing():
    np.testing.assert_allclose(forward(vf.RandomAffine(translate={"z": (6, 6), "x": (-1, -1)}))[:3, 3], (-1, 0, 6))


def test_shear_is_an_angle_and_the_voxels_follow():
    step = vf.RandomAffine(shear=(45, 45), axes="yx", fill="edge")
    np.testing.assert_allclose(forward(step)[:3, :3], [[1, 1, 0], [0, 1, 0], [0, 0, 1]], atol=1e-9)
    matrix = np.linalg.solve(AFFINE, step(IMAGE).affine)[np.ix_([2, 1, 0, 3], [2, 1, 0, 3])]
    expected = ndimage.affine_transform(VOXELS, matrix, order=1, mode="nearest")
    np.testing.assert_allclose(step(IMAGE).read()[0], expected, atol=1e-5)
    assert np.linalg.det(forward(vf.RandomAffine(10, shear=30))) == pytest.approx(1)


def test_turning_about_z_alone_leaves_2d_fields_in_their_plane():
    sample = {"image": IMAGE, "mask": vf.open(VOXELS[0], spacing=(1, 0.5))}
    turned = vf.RandomAffine({"z": 30}, shear={"z": 5})(sample, rng=0)
    np.testing.assert_allclose(turned["image"].read()[:, 0], turned["mask"].read(), atol=1e-6)
    for tilting in vf.RandomAffine({"y": 30}), vf.RandomAffine(shear=5):
        with pytest.raises(vf.VoxfeedError, match="tilt"):
            tilting(sample)


def test_a_target_is_float32_whether_or_not_it_is_interpolated():
    sample = {"dose": vf.open(np.ones((3, 4, 5), np.uint16), target=True)}
    for step in vf.RandomAffine(9, p=0), vf.OneOf([vf.RandomAffine(9), []], [0, 1]), vf.Resample(like="dose"):
        assert step(sample)["dose"].dtype == np.float32


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: vf.RandomAffine({"yx": 10}), "by the letters"),
        (lambda: vf.RandomAffine({"z": "a"}), "degrees must be"),
        (lambda: vf.RandomAffine(scale={"z": 1.5}), "above 0"),
        (lambda: vf.RandomAffine({"x": 10}, axes="yx"), "along Z.*turn about"),
        (lambda: vf.RandomAffine(translate={"z": 1})(vf.open(VOXELS[0])), "2D image"),
        (lambda: vf.RandomAffine(shear=90), "shear=10"),
    ],
)
def test_refusals(attempt, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        attempt()
