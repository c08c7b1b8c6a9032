import numpy as np
import pytest
from scipy import ndimage

import voxfeed as vf
from tests.transforms.test_geometry import index_map, noise, positions

SIZE = (20, 40, 44)


def where_from(step, seed, size=SIZE, **options):
    """The (z, y, x) position that each voxel is taken from, found by moving an image of coordinates."""
    return step(vf.open(np.indices(size, np.float32), **options), seed).read()


def test_images_are_linear_and_labels_nearest_at_the_same_positions():
    image, label = noise(SIZE, np.int16), noise(SIZE, np.uint8, 1)
    step = vf.RandomElastic(fill=np.nan)
    moved, at = step({"image": vf.open(image), "label": vf.open(label, label_map=True)}, 3), where_from(step, 3)
    inside = np.isfinite(at[0])
    assert 0.5 < inside.mean() < 1
    expected = ndimage.map_coordinates(image, at[:, inside], float, order=1, mode="nearest")
    np.testing.assert_allclose(moved["image"].read()[0][inside], expected, atol=2e-3)
    assert (moved["label"].read()[0][inside] != ndimage.map_coordinates(label, at[:, inside], order=0)).mean() < 1e-3
    assert not moved["label"].read()[0][~inside].any()


def test_the_field_is_smooth_and_in_physical_units():
    spacing, size = np.array([2, 0.5, 0.5]), (40, 80, 80)
    at = where_from(vf.RandomElastic(0.4, 12), 0, size, spacing=spacing)
    field = ((at - np.indices(size)) * spacing[:, None, None, None])[:, 4:-4, 4:-4, 4:-4]
    np.testing.assert_allclose(np.sqrt((field**2).mean(axis=(1, 2, 3))), 0.4, rtol=0.15)
    assert np.abs(field).max() <= 1.6
    assert np.abs(np.diff(field, 2)).max() <= 1.6 * (2 * np.pi * 0.5 / 12) ** 2


def test_it_fuses_with_affine_steps_on_both_sides():
    image, affine, elastic = (
        noise(SIZE),
        vf.RandomAffine(10, 0.1, 1, fill=np.nan),
        vf.RandomElastic(0.7, 60, fill=np.nan),
    )
    start = vf.open(image, affine=np.eye(4))
    first = affine(start, 1)
    last = affine(vf.RandomFlip(p=1)(elastic(first, 2)), 3)
    field = where_from(elastic, 2, spacing=first.spacing)
    bent = [ndimage.map_coordinates(axis, positions(index_map(first, last), SIZE), order=1) for axis in field]
    matrix = index_map(start, first)
    at = np.tensordot(matrix[:3, :3], bent, 1) + matrix[:3, 3, None, None, None]
    middle = np.s_[6:-6, 10:-10, 10:-10]
    expected = ndimage.map_coordinates(image, at[(slice(None), *middle)], order=1, mode="nearest")
    assert np.nanmax(np.abs(last.read()[0][middle] - expected)) < 1  # a second interpolation is out by tens


def test_a_patch_shows_its_surroundings_but_not_beyond_a_crop():
    array = np.ones((40, 60, 60), np.uint8)
    array[:, :, 30:] = 9
    base = vf.Dataset([{"image": vf.open(array), "label": vf.open(array, label_map=True)}])
    for before in (vf.Scale(1), vf.RandomAffine(1e-3)):
        held_out = base.map(before, vf.Crop(x=(0, 30))).patches((8, 16, 28), 20).map(vf.RandomElastic(3))
        patches = [held_out.sample(i) for i in range(20)]
        assert {int(v) for patch in patches for v in np.unique(patch["label"])} == {0, 1}
        assert max(patch["image"].max() for patch in patches) < 1.01
    ones = vf.Dataset([{"image": vf.open(np.ones((60, 60, 60)))}]).patches(8, 30).map(vf.RandomElastic())
    inner = [s for s in map(ones.sample, range(30)) if 8 <= min(s["corner"]) <= max(s["corner"]) <= 44]
    assert inner
    assert all((patch["image"] == 1).all() for patch in inner)


@pytest.mark.parametrize("seed", range(5))
def test_2d_fields_and_boxes_follow(seed):
    mask = np.zeros((70, 80), np.uint8)
    mask[20:45, 15:60] = 1
    sample = {
        "stack": vf.open(np.stack([mask] * 3), label_map=True),
        "mask": vf.open(mask, label_map=True),
        "boxes": vf.Boxes([[15, 20, 60, 45]]),
    }
    moved = vf.RandomElastic(axes="yx")(sample, seed)
    result = moved["mask"].read()
    assert (result != mask).any()
    assert (moved["stack"].read()[0] == result).all()
    ys, xs = np.nonzero(result[0])
    np.testing.assert_allclose(moved["boxes"].xyxy[0], [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.5)
    with pytest.raises(vf.VoxfeedError, match='axes="yx"'):
        vf.RandomElastic()(sample)
