"""A label map against its image: what is noticed, how often, and whether the advice is right."""

import re

import nibabel
import numpy as np
import pytest
import zarr

import voxfeed as vf
from voxfeed.datasets import stage

pytestmark = pytest.mark.filterwarnings("error::voxfeed.errors.VoxfeedWarning")
AFFINE = np.array([[0.8, 0, 0, -16], [0, 0.8, 0, -11], [0, 0, 2.5, -10], [0, 0, 0, 1]])
VALUES = np.random.default_rng(0).integers(1, 200, (6, 12, 16), np.uint8)
IMAGE = vf.open(VALUES, affine=AFFINE)


def saved(label):
    """As from a file: the same voxels in the same place, with no history."""
    return vf.open(label.read(), affine=label.affine, label_map=True)


def pairs(label, image=IMAGE):
    return vf.Dataset([{"image": image, "label": label}] * 3)


def only_warning(action):
    with pytest.warns(vf.VoxfeedWarning) as caught:
        action()
    (warning,) = caught
    return str(warning.message)


def load(dataset):
    with vf.DataLoader(dataset, 1, num_workers=0) as loader:
        return list(loader)


def advised(message):
    return eval(re.search(r"(?:use|with) (vf\.\w+\(.*?\))\.( |$)", message)[1])


LABEL = vf.open(IMAGE, label_map=True)
DIFFERENCES = {
    "flipped along Y\\.": vf.RandomFlip("y", p=1)(LABEL),
    "another order": vf.Reorient("SAR")(LABEL),
    "padded at the far end of Y and X": vf.Pad(y=(0, 4), x=(0, 2))(LABEL),
    r"shifted by \(0, 0, -3\)": vf.Pad(x=(3, 0))(LABEL),
    r"another scale, with voxels \(1, 0.5, 0.5\)": vf.Resize((6, 24, 32))(LABEL),
}


@pytest.mark.parametrize("words", DIFFERENCES)
def test_a_difference_is_named_once_and_the_advised_step_mends_it(words):
    message = only_warning(lambda: load(pairs(saved(DIFFERENCES[words]))))
    dataset = pairs(saved(DIFFERENCES[words]))
    assert re.search(words, message)
    assert only_warning(lambda: list(dataset.map(vf.Rescale()))) == message
    with pytest.raises(vf.VoxfeedError, match=words):
        dataset.patches(4, 1).sample(0)
    assert np.array_equal(load(dataset.map(advised(message)))[0]["label"][0, 0], VALUES)


def test_another_view_and_another_place_are_named():
    turned = saved(vf.RandomAffine(degrees=(20, 20), axes="yx")(LABEL))
    assert "another view, at 20 degrees" in only_warning(lambda: pairs(turned).sample(0))
    far = vf.open(VALUES, affine=AFFINE + np.eye(4, k=3) * 500, label_map=True)
    assert "do not meet" in only_warning(lambda: pairs(far).sample(0))


def test_a_step_or_function_that_parts_a_pair_or_hides_it_is_noticed():
    patches = pairs(LABEL).patches(4, 2).map(vf.RandomFlip("x", p=1, keys="image"))
    assert "flipped along X" in only_warning(lambda: load(patches))
    as_tuples = pairs(saved(DIFFERENCES["flipped along Y\\."])).map(lambda sample: tuple(sample.values()))
    assert "flipped along Y" in only_warning(lambda: list(as_tuples))


def test_patches_are_not_checked_one_by_one(monkeypatch):
    checked = []
    monkeypatch.setattr(stage, "check_labels", checked.append)
    patches = pairs(LABEL).patches(4, 5).map(vf.RandomFlip(), vf.Normalize(keys="image"))
    assert len(load(patches)) == len(list(patches)) == 15 and not checked
    assert len(load(pairs(LABEL))) == len(checked) == 3


def test_grids_that_differ_on_purpose_get_no_warning():
    coarse = saved(vf.Resize((3, 6, 8))(LABEL))
    plain = pairs(vf.open(VALUES, label_map=True), vf.open(VALUES))
    for dataset in (
        pairs(coarse).patches(4, 2, on="image").map(vf.RandomFlip()),
        pairs(coarse).grid(2, on="label").map(vf.Resize(3, keys="label")),
        pairs(LABEL).map(vf.Resize((3, 6, 8), keys="label")),
        plain.patches(4, 1).map(vf.Resize(2, keys="label")),
        plain.map(lambda sample: sample | {"label": sample["label"][..., ::2]}),
        pairs(vf.open(VALUES[0], label_map=True)),
        vf.Dataset([{"pet": vf.Resize(4)(IMAGE), "ct": IMAGE, "label": LABEL}]),
    ):
        assert len(load(dataset)) == len(dataset)


@pytest.mark.parametrize("axis", range(3))
def test_under_a_tenth_of_a_voxel_is_no_difference(axis):
    def shifted(voxels):
        affine = AFFINE.copy()
        affine[axis, 3] += voxels * AFFINE[axis, axis]
        return pairs(vf.open(VALUES, affine=affine, label_map=True))

    finer = shifted(0.09).map(vf.Resize((18, 36, 48)), vf.RandomFlip()).patches(4, 1).map(vf.RandomAffine(10))
    assert len(load(finer)) == 3
    assert np.array_equal(shifted(0.09).map(vf.Resample(like="label")).sample(0)["image"][0], VALUES)
    assert "shifted by" in only_warning(lambda: shifted(0.11).sample(0))


@pytest.mark.parametrize(
    "placeholder", [None, np.eye(4), np.diag([-1, -1, 1, 1]), np.diag([0.8, 0.8, 2.5, 1])], ids=str
)
def test_a_made_up_affine_is_named_and_the_image_lends_its_own(placeholder, tmp_path):
    for number in range(2):
        nibabel.save(nibabel.Nifti1Image(VALUES.T, AFFINE @ np.diag([1, -1, 1, 1])), tmp_path / f"{number}.image.nii")
        nibabel.save(nibabel.Nifti1Image(VALUES.T, placeholder), tmp_path / f"{number}.label.nii")

    def files(**options):
        patterns = {"label": "{id}.label.nii", "image": "{id}.image.nii"}
        return vf.from_files(patterns, root=tmp_path, label_maps="label", **options)

    for dataset in (files(), files().map(vf.Resample(like="image"))):
        message = only_warning(lambda: load(dataset))  # noqa: B023
        assert "made up" in message and "affine={'label': 'image'}" in message
    with pytest.warns(vf.VoxfeedWarning) as caught:
        load(files().map(vf.Reorient()))
    assert "label.nii may be made up" in str(caught[0].message)
    for settled in (files(affine={"label": "image"}), files(affine="image")):
        batch = load(settled.map(vf.Resample(like="image"), vf.Reorient()))[0]
        assert np.array_equal(batch["label"], batch["image"]) and np.array_equal(batch["label"][0, 0], VALUES[:, ::-1])
    with pytest.raises(vf.VoxfeedError, match="'scan' is no such field"):
        files(affine="scan").sample(0)


def test_an_identity_that_the_other_affine_backs_is_trusted(tmp_path):
    nibabel.save(nibabel.Nifti1Image(VALUES.T, np.eye(4)), tmp_path / "a.nii")
    image = vf.open(tmp_path / "a.nii")
    label = saved(vf.RandomFlip(p=1)(vf.Resize((12, 24, 32))(vf.open(image, label_map=True))))
    assert np.array_equal(pairs(label, image).map(vf.Resample(like="image")).sample(0)["label"][0], VALUES)


@pytest.mark.parametrize(("size", "chunks"), [((4, 50, 60), (4, 16, 16)), ((5, 40, 70), (16, 64, 64))])
def test_a_label_padded_to_chunks_is_cropped_and_not_stretched(size, chunks, tmp_path):
    values = np.random.default_rng(0).integers(1, 9, size, np.uint8)
    padded = np.pad(values, [(0, -n % chunk) for n, chunk in zip(size, chunks, strict=True)])
    zarr.create_array(str(tmp_path / "label.zarr"), data=padded, chunks=chunks)
    dataset = pairs(vf.open(tmp_path / "label.zarr", label_map=True), vf.open(values))
    message = only_warning(lambda: load(dataset))
    assert "padded at the far end" in message and "Resample" not in message
    assert np.array_equal(dataset.map(advised(message)).sample(0)["label"][0], values)
    assert "vf.Crop(" in only_warning(lambda: load(dataset.map(vf.Resample(like="image"))))


def test_without_affines_a_scale_and_a_transposition_are_told_apart():
    half = pairs(vf.open(VALUES[:, ::2, ::2], label_map=True), vf.open(VALUES))
    step = advised(only_warning(lambda: half.sample(0)))
    assert np.array_equal(half.map(step).sample(0)["label"][0], VALUES[:, ::2, ::2].repeat(2, 1).repeat(2, 2))
    assert 'axes="XYZ"' in only_warning(lambda: pairs(vf.open(VALUES.T, label_map=True), vf.open(VALUES)).sample(0))


def test_real_pairs_get_no_warning(corpus):
    found = [(corpus / "nrrd/brain1_image.nrrd", corpus / "nrrd/brain1_label.nrrd")]
    for folder in sorted((corpus / "nifti").glob("sarcoma_*")):
        image, label = sorted(folder.iterdir(), key=lambda path: "mask" in path.name)
        found.append((image, label))
    items = [{"image": image, "label": label} for image, label in found]
    dataset = vf.Dataset(items, volumes="image", label_maps="label")
    assert len(load(dataset)) == len(load(dataset.map(vf.Resample(like="image"), vf.Reorient(), vf.Resample(8)))) == 3
