import itertools
import pickle

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import voxfeed as vf
from tests.transforms.test_geometry import AFFINE, noise


def oblique(seed, spacing):
    rng, affine = np.random.default_rng(seed), np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(rng.uniform(-0.3, 0.3, 3)).as_matrix() * spacing
    affine[:3, 3] = rng.uniform(-2, 2, 3)
    return affine


def as_itk(volume):
    image, affine = sitk.GetImageFromArray(volume.read()[0]), volume.affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    return image


def assert_resampled_as_itk(before, after):
    kind = sitk.sitkNearestNeighbor if before.label_map else sitk.sitkLinear
    expected = sitk.Resample(as_itk(before), as_itk(after), sitk.Transform(), kind, 0, sitk.sitkFloat32)
    np.testing.assert_allclose(after.read()[0], sitk.GetArrayFromImage(expected), atol=1e-3)


@pytest.mark.parametrize("label_map", [False, True])
@pytest.mark.parametrize("spacing", [1.13, (0.77, None, 2.03), (4.1, 0.31, 0.93)])
def test_spacing_is_exact_and_first_edges_align(spacing, label_map):
    before = vf.open(noise((9, 20, 31), np.int16), affine=AFFINE, label_map=label_map)
    after = vf.Resample(spacing)(before)
    asked = spacing if isinstance(spacing, tuple) else (spacing,) * 3
    assert after.spacing == tuple(new or old for new, old in zip(asked, before.spacing, strict=True))
    assert after.shape[1:] == tuple(np.round(np.multiply((9, 20, 31), before.spacing) / after.spacing))
    edge = [-0.5, -0.5, -0.5, 1]
    np.testing.assert_allclose(after.affine @ edge, AFFINE @ edge)
    assert_resampled_as_itk(before, after)


@pytest.mark.parametrize("spacing", [2, 50])
def test_a_last_voxel_that_overhangs_is_not_fill(spacing):
    assert (vf.Resample(spacing)(vf.open(np.ones((7, 7, 7)))).read() == 1).all()


@given(st.integers(0, 1000))
def test_like_maps_each_field_through_its_own_affine(seed):
    sample = {
        "ct": vf.open(noise((9, 14, 12)), affine=oblique(seed, (1, 0.8, 2))),
        "pet": vf.open(noise((6, 7, 8), np.int16), affine=oblique(seed + 1, (2, 2, 2.5))),
        "label": vf.open(noise((15, 9, 11), np.uint8), affine=oblique(seed + 2, 1.1), label_map=True),
    }
    result = vf.Resample(like="ct")(sample)
    assert np.array_equal(result["ct"].read(), sample["ct"].read())
    assert result["label"].dtype == np.uint8
    for key in ("pet", "label"):
        assert (result[key].shape, result[key].spacing) == (sample["ct"].shape, sample["ct"].spacing)
        assert np.array_equal(result[key].affine, sample["ct"].affine)
        assert_resampled_as_itk(sample[key], result[key])


def test_like_is_a_value_described_by_its_geometry():
    a, b = (vf.Resample(like=vf.open(noise((4, 5, 6), seed=seed), affine=AFFINE)) for seed in (0, 1))
    assert a == b == pickle.loads(pickle.dumps(a))
    assert (hash(a), repr(a)) == (hash(b), repr(b))
    assert a != vf.Resample(like=vf.open(noise((4, 5, 6)), affine=np.eye(4)))


def test_statistics_are_not_shared_between_targets():
    image, step = vf.open(noise((4, 8, 8)), affine=np.eye(4)), vf.Resample(like="grid")
    for size in (3, 6):
        moved = step({"image": image, "grid": vf.open(np.zeros((4, size, size)), affine=np.eye(4))})["image"]
        assert abs(vf.Normalize()(moved).read().mean()) < 1e-5


def test_without_affines_edges_align_or_it_refuses():
    mask = noise((5, 6), np.uint8)
    doubled = mask.repeat(2, 0).repeat(2, 1)[None]
    for image_spacing, mask_spacing in ((None, None), ((3, 0.4, 0.4), 0.8)):
        sample = {"image": vf.open(noise((3, 10, 12)), spacing=image_spacing)}
        sample["mask"] = vf.open(mask, spacing=mask_spacing, label_map=True)
        assert np.array_equal(vf.Resample(like="image")(sample)["mask"].read(), doubled)
    for mask_spacing in (None, 0.4):
        sample["mask"] = vf.open(mask, spacing=mask_spacing, label_map=True)
        with pytest.raises(vf.VoxfeedError, match=r"vf.Resize\(\(10, 12\)"):
            vf.Resample(like="image")(sample)


def test_2d_fields_and_boxes_follow_their_image():
    mask = np.zeros((20, 20), np.uint8)
    mask[6:10, 8:14] = 1
    sample = {
        "image": vf.open(np.stack([mask] * 4), affine=np.eye(4), label_map=True),
        "mask": vf.open(mask, label_map=True),
        "boxes": vf.Boxes([[8, 6, 14, 10]]),
    }
    target = np.diag([2.0, 2, 1, 1])
    target[:2, 3] = 4.5, 2.5
    result = vf.Resample(like=vf.open(np.zeros((2, 8, 8)), affine=target))(sample)
    assert np.array_equal(result["mask"].read()[0], mask[3:19:2, 5::2])
    assert np.array_equal(result["mask"].read(), result["image"][:, 0])
    assert result["boxes"].xyxy.tolist() == [[2, 2, 5, 4]]
    with pytest.raises(vf.VoxfeedError, match="tilted"):
        vf.Resample(like=vf.open(np.zeros((2, 8, 8)), affine=oblique(0, 1)))(sample)


def test_volumes_that_do_not_meet_are_warned_of():
    far = np.eye(4)
    far[0, 3] = 500
    with pytest.warns(vf.VoxfeedWarning, match="only fill"):
        vf.Resample(like=vf.open(noise((4, 4, 4)), affine=far))(vf.open(noise((4, 4, 4)), affine=np.eye(4)))


def test_reorient_is_nibabels():
    array, affine = noise((4, 5, 6), np.int16), AFFINE @ oblique(3, 1)
    image, orientations = nibabel.Nifti1Image(array.T, affine), nibabel.orientations
    for pairs in itertools.permutations(("RL", "AP", "SI")):
        for codes in itertools.product(*pairs):
            turn = orientations.ornt_transform(nibabel.io_orientation(affine), orientations.axcodes2ornt(codes))
            expected, result = image.as_reoriented(turn), vf.Reorient("".join(codes))(vf.open(array, affine=affine))
            assert result.dtype == np.int16
            assert np.array_equal(result.read()[0].T, expected.dataobj)
            np.testing.assert_allclose(result.affine, expected.affine, atol=1e-9)


def test_reorient_brings_fields_together():
    image = vf.open(noise((4, 5, 6)), affine=AFFINE)
    result = vf.Reorient()({"a": image, "b": vf.Reorient("SLP")(image)})
    assert np.array_equal(result["a"].read(), result["b"].read())


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda v: vf.Reorient()(v), "no affine"),
        (lambda v: vf.Reorient("RLS"), "one each"),
        (lambda v: vf.Resample(), "either"),
        (lambda v: vf.Resample(0), "above 0"),
        (lambda v: vf.Resample(v), "like=volume"),
        (lambda v: vf.Resample((1, 1))(v), "3 axes"),
        (lambda v: vf.Resample(like="ct")({"image": v}), "not among"),
    ],
)
def test_refusals(attempt, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        attempt(vf.open(noise((4, 5, 6))))


def test_the_cache_tells_targets_apart(tmp_path):
    np.save(tmp_path / "image.npy", noise((4, 8, 8), np.int16))
    image = vf.open(tmp_path / "image.npy", affine=np.eye(4))
    for step in (1.5, 2):
        resample = vf.Resample(like=vf.open(np.zeros((2, 3, 3)), affine=np.diag([step, step, step, 1])))
        cached = vf.Dataset([{"image": image}]).map(resample).cache(tmp_path / "cache")
        assert np.array_equal(cached.sample(0)["image"], resample(image).read())
