"""Where a voxel is: through steps, functions, caches and writers, and on the way back."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation

import voxfeed as vf

pytestmark = pytest.mark.filterwarnings("error::voxfeed.errors.VoxfeedWarning")
FLIP_LPS = np.array([-1, -1, 1])


def labels(*shape, seed=0):
    return np.random.default_rng(seed).integers(1, 200, shape, np.uint8)


def rebuilt(volume):
    """With the same geometry and values, but no plan that a later step could see through."""
    return vf.Dataset([{"v": volume}]).map(lambda sample: sample).lazy(0)["v"]


def exact_step(rng, shape, keep=None):
    """A crop, pad, flip or quarter turn. A crop holds the voxel `keep`."""
    letters = "zyx"[-len(shape) :]
    match rng.integers(4):
        case 0:
            inner = np.array(shape) // 2 if keep is None else keep
            ends = [
                (int(rng.integers(i + 1)), int(rng.integers(i + 1, n + 1))) for i, n in zip(inner, shape, strict=True)
            ]
            return vf.Crop(**dict(zip(letters, ends, strict=True)))
        case 1:
            return vf.Pad([tuple(rng.integers(0, 4, 2).tolist()) for _ in shape])
        case 2:
            return vf.RandomFlip(letters)
    return vf.RandomRotate90("".join(rng.choice(list(letters), 2, replace=False)))


@pytest.mark.parametrize("seed", range(25))
def test_a_marked_voxel_stays_in_its_place_through_steps_and_writers(seed, tmp_path):
    rng, mask, affine = np.random.default_rng(seed), np.zeros((9, 12, 14), np.uint8), np.eye(4)
    mark = rng.integers(mask.shape)
    mask[tuple(mark)] = 1
    affine[:3] = np.c_[Rotation.random(random_state=seed).as_matrix() * rng.uniform(1, 2, 3), rng.uniform(-90, 90, 3)]
    scan = nibabel.Nifti1Image(mask.T, affine)
    scan.header.set_xyzt_units("mm")
    nibabel.save(scan, tmp_path / "marked.nii")
    volume = original = vf.open(tmp_path / "marked.nii", label_map=True)
    world, slack = nibabel.affines.apply_affine(affine, mark[::-1]), 1e-3

    for _ in range(5):
        marked = np.argwhere(volume.read()[0])
        if (kind := rng.integers(8)) == 0:
            volume = vf.Reorient(str(rng.choice(["RAS", "LPS", "SLP", "AIR"])))(volume)
        elif kind == 1 and max(volume.shape) < 30:
            volume = vf.Resize([n * int(rng.integers(1, 3)) for n in volume.shape[1:]])(volume)
        elif kind == 2 and slack < 0.1:
            volume = vf.Resample(np.multiply(volume.spacing, rng.uniform(0.4, 0.6, 3)))(volume)
            slack += np.linalg.norm(volume.spacing)
        else:
            ends = marked.min(0), marked.max(0)
            step = exact_step(rng, volume.shape[1:], ends[0])
            if isinstance(step, vf.Crop):
                spans = zip("zyx", (step.z, step.y, step.x), ends[1].tolist(), strict=True)
                step = vf.Crop(**{letter: (start, max(stop, last + 1)) for letter, (start, stop), last in spans})
            volume = step(volume, rng)

    for suffix in ("nii", "nii.gz", "tif", "zarr"):
        volume.save(path := tmp_path / f"saved.{suffix}")
        if "nii" not in suffix:  # only voxfeed reads a rotation from these
            again = vf.open(path)
            assert again.meta["unit"] == "mm"
            again.save(path := tmp_path / f"from_{suffix}.nii")
        saved, image = nibabel.load(path), sitk.ReadImage(path)
        by_nibabel = nibabel.affines.apply_affine(saved.affine, np.argwhere(saved.dataobj).mean(0))
        index = np.argwhere(sitk.GetArrayFromImage(image)).mean(0)[::-1]
        by_itk = image.TransformContinuousIndexToPhysicalPoint(index.tolist()) * FLIP_LPS
        assert max(np.linalg.norm(by_nibabel - world), np.linalg.norm(by_itk - world)) < slack + 1e-3
        assert np.array_equal(vf.Resample(like=original)(vf.open(path, label_map=True)).read()[0], mask)
    volume.save(tmp_path / "saved.npy")  # which holds no geometry, and can borrow one
    again = vf.open(tmp_path / "saved.npy", label_map=True, axes="CZYX"[-np.load(tmp_path / "saved.npy").ndim :])
    assert np.array_equal(vf.Resample(like=original)(vf.open(again, affine=volume)).read()[0], mask)


@pytest.mark.parametrize("shape", [(14, 11), (7, 10, 9)])
@pytest.mark.parametrize("seed", range(15))
def test_any_chain_is_undone_without_an_affine(seed, shape, tmp_path):
    rng, values = np.random.default_rng(seed), labels(*shape)
    numbers = np.arange(1, values.size + 1).reshape(shape)
    vf.open(values).save(path := tmp_path / ("labels.png" if len(shape) == 2 else "labels.npy"))
    sample = {"labels": vf.open(path, label_map=True), "numbers": vf.open(numbers, label_map=True)}
    for _ in range(5):
        size = sample["labels"].shape[1:]
        grows = rng.random() < 0.3 and max(size) < 30
        sample = (vf.Resize([2 * n for n in size]) if grows else exact_step(rng, size))(sample, rng)
    sample = {key: rebuilt(volume) for key, volume in sample.items()}
    back = {key: volume.read()[0] for key, volume in vf.Resample(like=vf.open(path))(sample).items()}

    survivors, counts = np.unique(sample["numbers"].read(), return_counts=True)
    is_back = back["numbers"] > 0
    whole = survivors[(survivors > 0) & (counts == counts[survivors > 0].max(initial=0))]
    assert set(whole) <= set(back["numbers"].ravel()) <= {0, *survivors}
    assert np.array_equal(back["numbers"], numbers * is_back) and np.array_equal(back["labels"], values * is_back)


def test_a_prediction_and_a_cached_volume_know_their_place(tmp_path):
    vf.open(values := labels(20, 24)).save(tmp_path / "a.png")
    original = vf.open(tmp_path / "a.png")
    steps = vf.Crop(y=(4, 16)), vf.RandomFlip("x", p=1)
    expected = np.pad(values[4:16], [(4, 4), (0, 0)])
    cached = (
        vf.from_files({"image": "{id}.png"}, root=tmp_path, channels=1)
        .map(steps[0])
        .cache(tmp_path / "cache")
        .map(steps[1])
    )
    for _ in range(2):
        assert np.array_equal(vf.Resample(like=original)(cached.lazy(0)["image"]).read()[0], expected)
    prepared = steps[1](steps[0](original))
    scores = vf.predict(torch.nn.Identity(), prepared, 8, overlap=0)
    np.testing.assert_allclose(vf.Resample(like=original)(scores).read()[0], expected, atol=1e-3)
    np.testing.assert_allclose(vf.predict(torch.nn.Identity(), prepared, 8, like=original)[0], expected, atol=1e-3)


def test_a_partner_follows_a_cropped_field_and_a_stranger_is_warned_of():
    values = labels(12, 12)
    sample = vf.Crop(x=(5, 9), keys="image")({"image": vf.open(values), "mask": vf.open(values, label_map=True)})
    assert np.array_equal(vf.Resample(like="image")(sample)["mask"].read()[0], values[:, 5:9])
    with pytest.warns(vf.VoxfeedWarning, match="aligns the edges.*affine="):
        stretched = vf.Resample(like=sample["mask"])(sample["image"])
    assert np.array_equal(stretched.read(), vf.Resize(12)(sample["image"]).read())


def doubled(volume):
    return vf.Resize([2 * n for n in volume.shape[1:]])(volume)


@pytest.mark.parametrize("affine", [np.diag([6, 6, 0.7, 1]), None], ids=["affine", "spacing"])
@pytest.mark.parametrize("align", ["edge", "center", "first"])
@pytest.mark.parametrize(
    "then",
    [(), (vf.RandomFlip(p=1),), (vf.Pad(3), doubled), (vf.Resample((10, 6, 6)),)],
    ids=["back", "flip", "pad", "again"],
)
@pytest.mark.parametrize("kept", [(0, 200), (30, 170)])
def test_there_and_back_loses_no_slice_and_adds_few(affine, align, then, kept):
    geometry = {"spacing": (0.7, 6, 6)} if affine is None else {"affine": affine}
    original = vf.open(np.ones((200, 8, 8), np.uint8), label_map=True, **geometry)
    volume = vf.Resample(6, align=align)(vf.Crop(z=kept)(original))
    for step in then:
        volume = step(volume)
    back = vf.Resample(like=original)(rebuilt(volume)).read()[0]
    assert back[slice(*kept)].all() and not back[: max(kept[0] - 9, 0)].any() and not back[kept[1] + 9 :].any()


def test_a_saved_volume_goes_back_whole_but_a_crop_stays_a_crop(tmp_path):
    original = vf.open(np.full((200, 8, 8), 5, np.int16), affine=np.diag([6, 6, 0.7, 1]))
    vf.Resample(6)(original).save(tmp_path / "coarse.nii")
    np.testing.assert_allclose(vf.Resample(like=original)(vf.open(tmp_path / "coarse.nii")).read(), 5, rtol=1e-6)
    cut = vf.Crop(z=(0, 20))(vf.Resample(6)(original))
    assert np.count_nonzero(vf.Resample(like=original)(cut)[0, :, 0, 0]) == round(20 * 6 / 0.7)


def test_like_converts_units(tmp_path):
    values = labels(4, 6, 8)
    for name, array, unit, step in (("image", values.repeat(2, 2), "mm", 0.5), ("mask", values, "micron", 1000)):
        affine = np.diag([step, *[1 if unit == "mm" else 1000] * 2, 1.0])
        affine[0, 3] = step / 2
        scan = nibabel.Nifti1Image(array.T, affine)
        scan.header.set_xyzt_units(unit)
        nibabel.save(scan, tmp_path / f"{name}.nii")
    image = vf.open(tmp_path / "image.nii")
    mask = vf.Resample(like=image)(vf.open(tmp_path / "mask.nii", label_map=True))
    assert np.array_equal(mask.read(), image.read()) and (mask.meta["unit"], mask.spacing) == ("mm", (1, 1, 0.5))


def trimmed(sample):
    return {"image": sample["image"][..., 2:]}


@pytest.mark.parametrize(
    "step",
    [
        vf.Resample(2),
        vf.Resample(like=vf.open(np.zeros((3, 3, 3)))),
        vf.Reorient(),
        vf.RandomAffine(degrees=10),
        vf.RandomAffine(translate=3, axes="yx"),
        vf.RandomElastic(),
    ],
    ids=lambda step: repr(step)[:30],
)
def test_a_step_that_needs_a_lost_geometry_names_the_function(step, tmp_path):
    scans = vf.Dataset([{"image": vf.open(labels(6, 10, 10), affine=np.diag([0.8, 0.8, 5, 1]))}]).map(trimmed)
    for dataset in (scans, scans.map(dict, vf.Crop(z=(0, 5))), scans.cache(tmp_path, version=1)):
        with pytest.raises(vf.VoxfeedError, match=r"map\(trimmed\) changed the size"):
            dataset.map(step).sample(0)


def test_what_needs_no_geometry_goes_on_after_it_is_lost(tmp_path):
    scans = vf.Dataset([{"image": vf.open(labels(6, 10, 10), spacing=(5, 0.8, 0.8))}]).map(trimmed)
    assert scans.map(vf.RandomAffine(degrees=10, axes="yx"), vf.Resize(4)).sample(0)["image"].shape == (1, 4, 4, 4)
    given = scans.map(lambda sample: {"image": vf.open(sample["image"], spacing=(5, 0.8, 0.8))})
    assert given.map(vf.Resample((5, 1.6, 1.6))).sample(0)["image"].shape == (1, 6, 5, 4)
    with pytest.warns(vf.VoxfeedWarning, match="no spacing or affine.*trimmed"):
        scans.lazy(0)["image"].save(tmp_path / "a.nii")


def test_a_spacing_that_was_never_known_gets_one_warning():
    items = [{"image": labels(4, 8, 8)}] * 3
    with pytest.warns(vf.VoxfeedWarning, match="has no spacing.*spacing=") as caught:
        samples = list(vf.Dataset(items, volumes="image").map(vf.Resample(2)))
    assert len(caught) == 1 and samples[2]["image"].shape == (1, 2, 4, 4)
    assert vf.Dataset(items, volumes="image", spacing=1).map(vf.Resample(2)).sample(0)["image"].shape == (1, 2, 4, 4)


def test_the_field_that_has_a_spacing_leads():
    sample = {"mask": vf.open(labels(4, 8, 8), label_map=True), "image": vf.open(labels(4, 8, 8), spacing=(4, 1, 1))}
    assert {volume.shape for volume in vf.Resample(2)(sample).values()} == {(1, 8, 4, 4)}


def test_spacing_and_affine_never_disagree(tmp_path):
    with pytest.warns(vf.VoxfeedWarning, match="only one of the two"):
        volume = vf.open(labels(4, 8, 8), spacing=(3, 1, 1), affine=np.eye(4))
    assert np.array_equal(volume.affine, np.diag([1, 1, 3, 1]))
    assert vf.open(volume, spacing=(3, 1, 1), affine=volume.affine).spacing == (3, 1, 1)

    scan = nibabel.Nifti1Image(labels(8, 8, 4), np.eye(4))
    scan.header.set_zooms((0.5, 0.5, 3))
    nibabel.save(scan, tmp_path / "a.nii")
    with pytest.warns(vf.VoxfeedWarning, match=r"a spacing of \(3, 0.5, 0.5\)"):
        vf.Resample(2)(vf.open(tmp_path / "a.nii"))
    assert vf.Resample(1)(vf.open(tmp_path / "a.nii", spacing=(3, 0.5, 0.5))).shape == (1, 12, 4, 4)
