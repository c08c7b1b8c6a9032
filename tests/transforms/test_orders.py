"""order=, label_order=, align= and fit=, beside SciPy, batchgenerators, TorchIO and MONAI."""

import nibabel
import numpy as np
import pytest
import torchio as tio
from batchgenerators.augmentations.utils import resize_segmentation
from monai import transforms as mt
from scipy import ndimage

import voxfeed as vf

RNG = np.random.default_rng(0)
VOXELS = RNG.integers(-1000, 1000, (2, 11, 37, 45)).astype(np.int16)
LABELS = ndimage.median_filter(RNG.choice(np.uint8([0, 3, 7, 200]), (11, 37, 45)), 2)
IMAGE, LABEL = vf.open(VOXELS, affine=np.eye(4)), vf.open(LABELS, label_map=True, affine=np.eye(4))


def zoomed(array, size, orders):
    """Axis by axis, which for one order is what a single call gives."""
    array = array.astype(float)
    for axis, (length, order) in enumerate(zip(size, np.broadcast_to(orders, len(size)), strict=True), -len(size)):
        factors = np.ones(array.ndim)
        factors[axis] = length / array.shape[axis]
        array = ndimage.zoom(array, factors, order=order, mode="nearest", grid_mode=True)
    return array


@pytest.mark.parametrize("order", [0, 3, (0, 3, 3), (3, 1, 0), (1, 0, 1)])
@pytest.mark.parametrize("size", [(23, 20, 300), (4, 74, 9), (11, 37, 1)])
def test_orders_are_scipys(order, size):
    resized = vf.Resize(size, order=order)(IMAGE)
    assert resized.dtype == np.float32
    np.testing.assert_allclose(resized.read(), zoomed(VOXELS, size, order), atol=5e-3)


def test_a_picture_and_an_axis_that_stays():
    expected = ndimage.zoom(VOXELS[0, 0].astype(float), (2, 0.6), order=3, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(vf.Resize((74, 27), order=3)(vf.open(VOXELS[0, 0])).read()[0], expected, atol=5e-3)
    assert np.array_equal(vf.Resample(1, order=3)(IMAGE).read(), VOXELS)


def test_a_patch_is_resized_as_a_crop_is_and_stays_a_view():
    patch = vf.Dataset([{"image": IMAGE}]).grid((11, 10, 15)).lazy(4)
    resized = vf.Resize((11, 20, 30), order=3)(patch["image"])
    np.testing.assert_allclose(resized.read(), zoomed(patch["image"].read(), (11, 20, 30), 3), atol=5e-3)
    moved = vf.RandomAffine(translate={"x": (-15, -15)}, fill=np.nan)(resized, rng=0)
    assert patch["corner"].tolist() == [0, 10, 15]
    np.testing.assert_allclose(
        moved.read(), vf.Resize((11, 20, 90), order=3)(vf.Crop(y=(10, 20))(IMAGE))[..., 60:], atol=5e-3
    )


def test_a_later_warp_does_not_take_the_order_away():
    cubic, turn = vf.Resize((9, 50, 50), order=3)(IMAGE), vf.RandomAffine(20)
    read = vf.open(cubic.read(), affine=cubic.affine)
    np.testing.assert_allclose(turn(cubic, rng=0).read(), turn(read, rng=0).read(), atol=1e-2)


@pytest.mark.parametrize("size", [(22, 50, 21), (7, 74, 90), (11, 20, 16)])
def test_blended_labels_are_the_largest_of_their_masks(size):
    blended = vf.Resize(size, label_order=1)(LABEL).read()[0]
    scores = np.stack([zoomed(label == LABELS, size, 1) for label in (0, 3, 7, 200)])
    own = np.take_along_axis(scores, np.searchsorted([0, 3, 7, 200], blended)[None], 0)[0]
    assert blended.dtype == np.uint8
    assert (own > scores.max(axis=0) - 1e-5).all()
    assert (blended != vf.Resize(size)(LABEL).read()[0]).any()


def test_ties_between_labels_go_as_in_batchgenerators():

    labels = LABELS[:10, :36, :44]
    blended = vf.Resize((5, 18, 22), label_order=1)(vf.open(labels, label_map=True))
    assert np.array_equal(blended.read()[0], resize_segmentation(labels, (5, 18, 22), 1))


def test_labels_come_from_the_slices_that_their_image_does():
    for count in range(1, 60):
        ramp = np.arange(26, dtype=np.uint8)[:, None, None] * np.ones((2, 2), np.uint8)
        sample = vf.Resize((count, 3, 3), order=(0, 1, 1))([vf.open(ramp), vf.open(ramp, label_map=True)])
        assert np.array_equal(sample[0].read(), sample[1].read())


def test_onto_a_grid_that_is_flipped_turned_and_larger():
    affine = np.array([[0, -0.7, 0, 46], [0.6, 0, 0, 1.2], [0, 0, 1.5, 0.1], [0, 0, 0, 1]])
    like = vf.open(np.zeros((7, 70, 50), np.uint8), affine=affine)
    matrix = affine[np.ix_([2, 1, 0, 3], [2, 1, 0, 3])]
    expected = ndimage.affine_transform(VOXELS[0].astype(float), matrix, output_shape=(7, 70, 50), mode="nearest")
    expected[:, :3] = expected[:, 67:] = -5
    np.testing.assert_allclose(vf.Resample(like=like, order=3, fill=-5)(IMAGE).read()[0], expected, atol=5e-3)


def test_onto_a_grid_at_an_angle():
    like = vf.RandomAffine(20)(IMAGE, rng=0)
    nearest = vf.Resample(like=like, order=0)(vf.open(LABELS, affine=np.eye(4)))
    assert np.array_equal(nearest.read(), vf.Resample(like=like)(LABEL).read())
    with pytest.raises(vf.VoxfeedError, match=r"at an angle.*order=1"):
        vf.Resample(like=like, order=3)(IMAGE)


@pytest.mark.parametrize("spacing", [(2.1, 1.53, 0.47), (0.9, 0.31, 3.3)])
@pytest.mark.parametrize("align", ["center", "first"])
def test_the_grids_of_torchio_and_monai(tmp_path, align, spacing):
    affine = np.array([[-0.75, 0, 0, 9], [0, 0.875, 0, -4], [0, 0, 2.5, 30], [0, 0, 0, 1]])
    for array, is_label in (VOXELS[0].astype(np.float32), False), (LABELS, True):
        nibabel.save(nibabel.Nifti1Image(array.T, affine), path := tmp_path / f"{is_label}.nii")
        if align == "center":
            theirs = tio.Resample(spacing[::-1])((tio.LabelMap if is_label else tio.ScalarImage)(path))
        else:
            resample = mt.Spacing(spacing[::-1], mode="nearest" if is_label else "bilinear")
            theirs = resample(mt.LoadImage(ensure_channel_first=True)(path))
        ours = vf.Resample(spacing, align=align)(vf.open(path, label_map=is_label))
        np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-4)
        np.testing.assert_allclose(ours.read()[0], theirs.numpy()[0].T, atol=0.02)


def test_fit_keeps_the_aspect_and_pads_with_boxes_in_step():
    picture = vf.open(VOXELS[0, 0, :20, :40], affine=np.eye(4))
    sample = {
        "image": picture,
        "label": vf.open(LABELS[0, :20, :40], label_map=True),
        "boxes": vf.Boxes([[4, 2, 40, 20]]),
    }
    fitted = vf.Resize(30, fit=True, fill=-7)(sample)
    for key, fill in ("image", -7), ("label", 0):
        inner = vf.Resize((15, 30))(sample[key]).read()
        assert np.array_equal(fitted[key].read(), np.pad(inner, [(0, 0), (7, 8), (0, 0)], constant_values=fill))
    assert fitted["boxes"].xyxy.tolist() == [[3, 8.5, 30, 22]]
    assert fitted["image"].spacing == pytest.approx((4 / 3, 4 / 3))
    assert vf.Resize((None, 90, 90), fit=True)(IMAGE).shape == (2, 11, 90, 90)


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: vf.Resize(8, order=2), r"order=\(0, 3, 3\)"),
        (lambda: vf.Resize(8, order="cubic"), r"order=\(0, 3, 3\)"),
        (lambda: vf.Resample(1, label_order=3), r"label_order=\(0, 1, 1\)"),
        (lambda: vf.Resize(8, order=(3, 3))(IMAGE), "order has 2 entries"),
        (lambda: vf.Resize(8, antialias=True, order=3), "goes with order=1"),
        (lambda: vf.Resample(1, align="centre"), '"center"'),
        (lambda: vf.Resample(like=IMAGE, align="first"), "align goes with a spacing"),
    ],
)
def test_refusals(attempt, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        attempt()
