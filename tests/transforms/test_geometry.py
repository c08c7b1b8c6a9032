import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import voxfeed as vf

AFFINE = np.array([[0, -1.5, 0, 9], [0.7, 0, 0, -4], [0, 0, 3, 2], [0, 0, 0, 1]])


def noise(shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).random(shape) * 100).astype(dtype)


def resized(array, size, **options):
    mode = options.pop("mode", "trilinear" if array.ndim == 4 else "bilinear")
    return F.interpolate(torch.from_numpy(array.astype(np.float32))[None], size, mode=mode, **options)[0].numpy()


def index_map(before, after):
    """From the result's (z, y, x) to the input's, going by the two affines alone."""
    return (np.linalg.inv(before.affine) @ after.affine)[np.ix_([2, 1, 0, 3], [2, 1, 0, 3])]


def positions(matrix, size):
    return np.tensordot(matrix[:3, :3], np.indices(size), 1) + matrix[:3, 3, None, None, None]


sizes = st.tuples(*[st.integers(1, 24)] * 3)


@given(sizes, sizes)
def test_resize_agrees_with_torch(before, after):
    array = noise((2, *before), np.uint16)
    result = vf.Resize(after)(vf.open(array)).read()
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, resized(array, after), atol=1e-3)


@pytest.mark.skipif(os.name == "nt", reason="torch for Windows rounds exact ties otherwise than torch for Linux")
def test_resized_labels_agree_with_nearest_exact_at_every_ratio():
    for before in [*range(1, 50), 160, 163, 384, 2727]:
        row = np.arange(before, dtype=np.int16).reshape(1, 1, 1, -1)
        for after in [*range(1, 50), 256, 1024]:
            result = vf.Resize((None, None, after))(vf.open(row, label_map=True)).read()
            assert result.dtype == np.int16
            assert np.array_equal(result, resized(row, (1, 1, after), mode="nearest-exact")), (before, after)


@given(st.tuples(st.integers(2, 90), st.integers(2, 90)), st.tuples(st.integers(2, 40), st.integers(2, 40)))
def test_antialias_agrees_with_torch(before, after):
    array = noise((3, *before), np.uint8)
    result = vf.Resize(after, antialias=True)(vf.open(array, axes="CYX")).read()
    np.testing.assert_allclose(result, resized(array, after, antialias=True), atol=2e-3)


def test_resize_after_crop_and_after_pad_sees_exactly_those():
    array = noise((1, 9, 20, 30))
    cropped = vf.Resize((13, 31, 50))(vf.Crop(z=(2, 7), x=(5, -5))(vf.open(array)))
    np.testing.assert_allclose(cropped.read(), resized(array[:, 2:7, :, 5:-5], (13, 31, 50)), atol=1e-3)
    padded = vf.Resize((20, 40, 40))(vf.Pad(2, fill=-7)(vf.open(array)))
    expected = resized(np.pad(array, [(0, 0), *[(2, 2)] * 3], constant_values=-7), (20, 40, 40))
    np.testing.assert_allclose(padded.read(), expected, atol=1e-3)


@given(st.integers(0, 10**6), st.sampled_from(["zyx", "yx", "zx"]))
def test_affine_agrees_with_scipy_and_keeps_the_affine_true(seed, axes):
    image, label = noise((1, 11, 17, 23), np.int16), noise((1, 11, 17, 23), np.uint8, 1)
    sample = {"image": vf.open(image, affine=AFFINE), "label": vf.open(label, affine=AFFINE, label_map=True)}
    moved = vf.RandomAffine(degrees=40, scale=0.3, translate=3, axes=axes, fill=-5)(sample, rng=seed)
    at = positions(index_map(sample["image"], moved["image"]), image.shape[1:])
    inside = np.all([(p > -0.5) & (p < n - 0.5) for p, n in zip(at, image.shape[1:], strict=True)], axis=0)
    linear = ndimage.map_coordinates(image[0].astype(float), at, order=1, mode="nearest")
    nearest = ndimage.map_coordinates(label[0], at, order=0, mode="nearest")
    np.testing.assert_allclose(moved["image"].read()[0], np.where(inside, linear, -5), atol=1e-3)
    assert moved["label"].dtype == np.uint8
    assert np.array_equal(moved["label"].read()[0], np.where(inside, nearest, 0))


def test_rotation_is_rigid_in_physical_space_and_within_its_range():
    volume = vf.open(noise((9, 9, 9)), affine=AFFINE)
    angles = []
    for seed in range(100):
        turned = vf.RandomAffine(degrees=15, axes="yx")(volume, rng=seed)
        world = turned.affine @ np.linalg.inv(AFFINE)
        np.testing.assert_allclose(world[:3, :3] @ world[:3, :3].T, np.eye(3), atol=1e-9)
        np.testing.assert_allclose(turned.affine @ [4, 4, 4, 1], AFFINE @ [4, 4, 4, 1], atol=1e-9)
        np.testing.assert_allclose(turned.spacing, volume.spacing)
        angles.append(np.degrees(np.arcsin(world[1, 0])))
    assert -15 <= min(angles) < -13 and 13 < max(angles) <= 15


def test_adjacent_steps_interpolate_once_even_across_a_linear_step():
    array = noise((1, 12, 30, 30))
    volume = vf.open(array, affine=np.eye(4))
    result = volume
    for step in (vf.Resize((10, 22, 40)), vf.Scale(2, 3), vf.RandomFlip(p=1), vf.RandomAffine(degrees=10)):
        result = step(result, rng=1)
    once = ndimage.map_coordinates(array[0], positions(index_map(volume, result), result.shape[1:]), order=1)
    middle = np.s_[4:6, 8:14, 15:25]
    np.testing.assert_allclose(result.read()[0][middle], once[middle] * 2 + 3, atol=1e-3)


def test_fill_is_written_at_its_own_step():
    ones = vf.open(np.ones((4, 20, 20), np.uint8))
    assert vf.Scale(2, 1)(vf.Pad(1)(ones))[0, 0, 0, 0] == 1
    assert vf.Pad(1)(vf.Scale(2, 1)(ones))[0, 0, 0, 0] == 0
    turn = vf.RandomAffine(degrees=(45, 45), axes="yx", fill=4)
    shrink = vf.RandomAffine(scale=(0.5, 0.5), axes="yx", fill=-1)
    assert set(np.unique(shrink(vf.Scale(10, 2)(turn(ones))).read())) == {-1, 12, 42}


@pytest.mark.parametrize("first", [vf.Pad(0), vf.Resize((None, 20, 20))])
def test_nothing_leaks_through_a_crop(first):
    array = np.ones((6, 40, 40), np.float32)
    array[:, :, 20:] = 1e6
    volume = first(vf.open(array))
    half = vf.Crop(x=(0, volume.shape[-1] // 2))(volume)
    patches = vf.Dataset([{"image": half}]).patches((4, 8, 8), 40).map(vf.RandomAffine(degrees=45, scale=0.4))
    assert {float(value) for i in range(40) for value in np.unique(patches.sample(i)["image"])} == {0, 1}


@pytest.mark.parametrize("between", [vf.Scale(1), vf.Clip(-1, 1000), vf.RandomFlip(p=1), vf.Resize((6, 10, 10))])
def test_a_rotated_patch_shows_its_surroundings(between):
    array = noise((30, 40, 40)) + 1
    volume = vf.open(array, affine=np.eye(4))
    patches = vf.Dataset([{"image": volume}]).grid(10).map(between, vf.RandomAffine(degrees=30))
    patch = patches.lazy(16 + 4 + 1)["image"]
    expected = ndimage.map_coordinates(array, positions(index_map(volume, patch), patch.shape[1:]), order=1)
    np.testing.assert_allclose(patch.read()[0], expected, atol=1e-3)


def test_a_resized_patch_is_the_resized_window():
    array = noise((1, 20, 20, 20))
    sample = vf.Dataset([{"image": vf.open(array)}]).grid(5).map(vf.Resize(12)).sample(21)
    assert sample["corner"].tolist() == [5, 5, 5]
    np.testing.assert_allclose(sample["image"], resized(array[:, 5:10, 5:10, 5:10], (12,) * 3), atol=1e-3)


@pytest.mark.parametrize(
    "step", [vf.RandomFlip(), vf.RandomRotate90(), vf.RandomRotate90("zx"), vf.CropOrPad((2, 9, 5))]
)
def test_exact_moves_keep_dtype_and_world_positions(step):
    array = np.arange(1, 4 * 5 * 6 + 1, dtype=np.uint16).reshape(4, 5, 6)
    volume, seen = vf.open(array, affine=AFFINE), set()
    for seed in range(60):
        moved = step(volume, rng=seed)
        at = positions(index_map(volume, moved), moved.shape[1:]).round()
        assert moved.dtype == np.uint16
        assert np.array_equal(moved.read()[0], ndimage.map_coordinates(array, at, order=0))
        seen.add(moved.read().tobytes())
    assert len(seen) == {vf.RandomFlip: 8, vf.RandomRotate90: 4, vf.CropOrPad: 1}[type(step)]


def test_quarter_turns_are_those_of_numpy():
    array = noise((1, 2, 3, 4))
    turns = {vf.RandomRotate90()(vf.open(array), rng=seed).read().tobytes() for seed in range(40)}
    assert turns == {np.rot90(array, k, (2, 3)).tobytes() for k in range(4)}


def test_center_square_and_pad():
    array = noise((3, 4, 9))
    assert np.array_equal(vf.CenterSquare()(vf.open(array, axes="CYX")).read(), array[:, :, 2:6])
    assert np.array_equal(vf.Pad(1, z=(0, 3))(vf.open(array)).read()[0], np.pad(array, [(0, 3), (1, 1), (1, 1)]))


def test_a_fill_never_wraps_around():
    array = np.ones((2, 2, 2), np.uint8)
    padded = vf.Pad(1, fill=-1024)({"image": vf.open(array), "label": vf.open(array, label_map=True)})
    assert (padded["image"].read().min(), padded["label"].read().max()) == (-1024, 1)
    assert vf.Pad(1, fill=255)(vf.open(array, label_map=True))[0, 0, 0, 0] == 255
    with pytest.raises(vf.VoxfeedError, match="cannot hold"):
        vf.Pad(1, label_fill=-1)(vf.open(array, label_map=True))


def test_nan_stays_in_its_slice_when_turning_in_the_plane():
    array = np.ones((3, 12, 12), np.float32)
    array[1] = np.nan
    for step in (vf.RandomAffine(degrees=20, axes="yx"), vf.Resize((None, 7, 30))):
        assert np.isnan(step(vf.open(array), rng=0).read()[0]).any(axis=(1, 2)).tolist() == [False, True, False]


def test_a_2d_field_follows_y_and_x():
    plane = noise((30, 40))
    sample = {"image": vf.open(np.stack([plane] * 5)), "flat": vf.open(plane)}
    for step in (
        vf.Crop(z=(1, 4), y=(2, 28)),
        vf.RandomFlip(),
        vf.RandomRotate90(),
        vf.RandomAffine(30, 0.1, axes="yx"),
    ):
        sample = step(sample, rng=3)
    assert np.array_equal(sample["image"][0, 1], sample["flat"][0])
    with pytest.raises(vf.VoxfeedError, match='axes="yx"'):
        vf.RandomAffine(degrees=5, p=0)(sample)


@pytest.mark.parametrize(
    "step",
    [
        vf.Crop(y=(12, 40), x=(0, 25)),
        vf.Resize((100, 30)),
        vf.RandomFlip(),
        vf.RandomRotate90(),
        vf.CenterSquare(),
        vf.Pad(3),
    ],
)
def test_boxes_follow_their_pixels(step):
    mask = np.zeros((50, 60), np.uint8)
    mask[10:20, 20:30] = 1
    sample = {"mask": vf.open(mask, label_map=True), "boxes": vf.Boxes([[30, 20, 20, 10]], label=["cell"])}
    for seed in range(8):
        moved = step(sample, rng=seed)
        ys, xs = np.nonzero(moved["mask"].read()[0])
        assert moved["boxes"].xyxy.tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]


def test_emptied_boxes_go_with_their_columns():
    boxes = vf.Boxes([[0, 0, 5, 5], [8, 8, 30, 12], [5, 5, 10, 9]], label=["a", "b", "c"], score=[0.1, 0.2, 0.3])
    sample = vf.Dataset([{"image": vf.open(noise((40, 40))), "boxes": boxes}]).map(vf.Crop(x=(10, 20))).sample(0)
    assert sample["boxes"].dtype == np.float32
    assert (sample["boxes"].tolist(), list(sample["boxes_label"]), list(sample["boxes_score"])) == (
        [[0, 8, 10, 12]],
        ["b"],
        [0.2],
    )


def test_a_turned_patch_gains_the_boxes_that_come_into_view():
    mask = np.zeros((60, 60), np.uint8)
    mask[28:32, 41:43] = 1
    record = {"mask": vf.open(mask, label_map=True), "boxes": vf.Boxes([[41, 28, 43, 32]])}
    patches = vf.Dataset([record]).grid(20)
    assert len(patches.sample(4)["boxes"]) == 0
    turned = patches.map(vf.RandomAffine(degrees=(45, 45))).sample(4)
    ((x1, y1, x2, y2),) = turned["boxes"]
    ys, xs = np.nonzero(turned["mask"][0])
    assert len(ys) and np.all((x1 <= xs + 0.5) & (xs + 0.5 <= x2) & (y1 <= ys + 0.5) & (ys + 0.5 <= y2))


def test_volumes_on_different_grids_are_refused():
    image = vf.open(noise((4, 5, 6)), affine=np.eye(4))
    for other in (vf.open(noise((4, 5, 7))), vf.open(noise((4, 5, 6)), affine=AFFINE)):
        with pytest.raises(vf.VoxfeedError, match=r"'image'.*'label'.*Resample\(like="):
            vf.RandomFlip()({"image": image, "label": other})
        assert vf.Crop(z=(0, 2), keys="label")({"image": image, "label": other})["image"] is image


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda v: vf.Crop(z=(2, 9))(v), "outside"),
        (lambda v: vf.Crop(z=3), "pair"),
        (lambda v: vf.Resize((8, 8))(v), r"\(None, 8, 8\)"),
        (lambda v: vf.Resize((0, 8, 8)), "positive"),
        (lambda v: vf.RandomFlip(axes="xq"), "letters"),
        (lambda v: vf.RandomAffine(scale=1.1), "above 0"),
        (lambda v: vf.RandomAffine(p=2), "between"),
        (lambda v: vf.Pad(-1), "from 0 up"),
        (lambda v: vf.RandomFlip()({"image": v.read()}), "volumes="),
        (lambda v: vf.RandomFlip(keys="img")({"image": v}), "img"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises(vf.VoxfeedError, match=cause):
        make(vf.open(noise((4, 5, 6))))


@pytest.mark.parametrize("axes", ["zyx", "xzy", "yxz", "zxy", "xy"])
def test_transpose_keeps_every_voxel_and_point_at_its_place_in_the_world(axes):
    values, affine = np.arange(4 * 5 * 6).reshape(4, 5, 6), np.diag([1.0, -2, 3, 1])
    moved = vf.Transpose(axes)({"image": vf.open(values, affine=affine), "marks": vf.Points([[5, 1, 2]])})
    assert (moved["image"].read()[0] == values.transpose(["zyx".index(letter) for letter in f"z{axes}"[-3:]])).all()
    ((z, y, x),) = np.argwhere(moved["image"].read()[0] == values[2, 1, 5])
    assert moved["marks"].xyz.tolist() == [[x, y, z]]
    assert (moved["image"].affine @ (x, y, z, 1)).tolist() == (affine @ (5, 1, 2, 1)).tolist()


def test_transpose_refuses_axes_that_are_not_there():
    with pytest.raises(vf.VoxfeedError, match="name all axes"):
        vf.Transpose("zx")
    with pytest.raises(vf.VoxfeedError, match="2D image"):
        vf.Transpose("xyz")(vf.open(np.ones((4, 5))))
