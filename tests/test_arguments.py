"""Arguments in the forms that people write: each works, or is refused with voxfeed's own error."""

import numpy as np
import pytest
import torch

import voxfeed as vf

VOXELS = np.arange(6 * 10 * 12, dtype=np.uint16).reshape(6, 10, 12)
IMAGE, LABEL = vf.open(VOXELS), vf.open(VOXELS > 300, label_map=True)
SAMPLE = {"image": IMAGE, "label": LABEL, "id": 0}
PETS = vf.Dataset([{"pet": "cat"}, {"pet": "dog"}])


def test_an_image_on_the_grid_already_is_float32_like_the_others():
    result = vf.Resample(like=IMAGE)(SAMPLE)
    assert (result["image"].read().dtype, result["label"].read().dtype) == (np.float32, np.uint8)
    assert np.array_equal(result["image"].read()[0], VOXELS)


@pytest.mark.parametrize(("fill", "dtype"), [(-1, np.float32), (7, np.uint16)])
def test_the_dtype_does_not_depend_on_whether_a_sample_is_padded(fill, dtype):
    cropped, padded = (vf.CropOrPad((n, None, None), fill=fill)(IMAGE) for n in (4, 8))
    assert cropped.read().dtype == padded.read().dtype == dtype
    assert np.array_equal(cropped.read()[0], VOXELS[1:5])
    assert np.array_equal(vf.Resize((4, 10, 12))(cropped).read()[0], VOXELS[1:5])


def test_classes_as_a_dict_keep_their_numbers():
    pets = PETS.encode_classes("pet", {"cat": 1, "dog": 0})
    assert ([sample["pet"] for sample in pets], pets.classes) == ([1, 0], ["dog", "cat"])


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: vf.RandomFlip()({"image": IMAGE, "mask": VOXELS > 3}), "'mask'.*does not move"),
        (lambda: vf.Resize(3)({"image": IMAGE, "mask": torch.zeros(10, 12)}), "'mask'.*does not move"),
        (lambda: vf.Scale(1 / 255, keys="label")(SAMPLE), "MapLabels"),
        (lambda: vf.RandomNoise(keys="label")(SAMPLE), "names no image"),
        (lambda: vf.RandomAffine(degrees=15, axes="z"), 'axes="yx"'),
    ],
)
def test_a_step_that_would_silently_do_less_warns(attempt, words):
    with pytest.warns(vf.VoxfeedWarning, match=words):
        attempt()


@pytest.mark.filterwarnings("error")
def test_other_arrays_and_chosen_keys_give_no_warning():
    sample = {**SAMPLE, "affine": np.eye(4), "ages": np.arange(12)}
    assert vf.RandomFlip()(sample)["ages"] is sample["ages"]
    assert vf.RandomFlip(keys="image")({**SAMPLE, "mask": VOXELS})["mask"] is VOXELS


def test_equal_ways_to_write_a_step():
    assert vf.Crop(z=range(1, 4), keys={"label", "image"}) == vf.Crop(z=(1, 4), keys=["image", "label"])
    assert vf.SigmaClip(2, 3, None, 4) == vf.SigmaClip(2, 3, lower=None, upper=4)


def test_a_box_column_may_be_called_self():
    assert vf.Boxes([[1, 2, 3, 4]], self=[5]).columns["self"].tolist() == [5]


def test_predict_takes_a_numpy_context():
    middle = vf.predict(lambda x: x[:, 1:2], IMAGE, (4, 4), overlap=0, axis="z", context=np.int64(1))
    np.testing.assert_allclose(middle.read()[0], VOXELS, rtol=1e-6)


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: vf.Scale(None), "factor must be"),
        (lambda: vf.Scale(2, None), "offset must be"),
        (lambda: vf.Normalize(std=[]), "std must be"),
        (lambda: vf.Resample(like=VOXELS), "^.{,80}like must be"),
        (lambda: vf.RandomFlip()(SAMPLE, rng=torch.Generator()), "NumPy generator"),
        (lambda: vf.Boxes([[1, 2, 3, 4]] * 2, label=[[1, 2], [1]]), "columns"),
        (lambda: IMAGE[:, 0:2.5], "cannot take"),
        (lambda: IMAGE.read(dtype="junk"), "dtype="),
        (lambda: vf.open(VOXELS, spacing="1mm"), "spacing="),
        (lambda: vf.open(VOXELS, affine="RAS"), "affine="),
        (lambda: vf.concat(None), "list of Volumes"),
        (lambda: PETS[:1], "use .filter"),
        (lambda: PETS.encode_classes("pet", {"cat": 1, "dog": 2}), "0, 1, 2"),
        (lambda: PETS.encode_classes("pet", 2), "must be a list"),
        (lambda: PETS.join({"pet": ["cat"]}, "pet", boxes=True), "name of the new field"),
        (lambda: vf.from_files({"image": "{id}.png"}, root=None), "root="),
        (lambda: vf.Dataset([SAMPLE] * 4).map(vf.Crop(z=(0, 9))).sample(3), r"(?s)Crop.*in sample 3"),
        (lambda: vf.accumulate(torch.ones(2), torch.sum, 1), "function first"),
        (lambda: vf.accumulate(torch.sum, torch.ones(2), 1, True), "GradScaler"),
    ],
)
def test_refusals(attempt, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        attempt()
