"""Transforms of MONAI, TorchIO and albumentations in `.map`."""

import numpy as np
import pytest

import voxfeed as vf

monai = pytest.importorskip("monai.transforms")
tio = pytest.importorskip("torchio")
A = pytest.importorskip("albumentations")

RNG = np.random.default_rng(0)
IMAGE = RNG.random((1, 8, 12, 16), np.float32)
LABEL = (IMAGE > 0.5).astype(np.uint8) * 7
AFFINE = np.array([[-1, 0, 0, 5], [0, 2, 0, -3], [0, 0, 3, 9], [0, 0, 0, 1.0]])
BOTH = ["image", "label"]


def scans(**more):
    label = vf.open(LABEL, affine=AFFINE + np.diag([1e-4, 0, 0, 0]), label_map=True)
    return vf.Dataset([{"image": vf.open(IMAGE, affine=AFFINE), "label": label, "id": 3, **more}])


@pytest.mark.parametrize(
    "step", [tio.Resample(1.5), tio.ToCanonical(), tio.CropOrPad(6), monai.Spacingd(BOTH, 1.5, mode=[1, 0])], ids=type
)
def test_the_result_is_that_of_the_file_in_the_library_itself(step, tmp_path):
    vf.open(IMAGE, affine=AFFINE).save(path := tmp_path / "scan.nii")
    if isinstance(step, tio.Transform):
        theirs = step(tio.ScalarImage(path))
        values, affine = theirs.numpy(), theirs.affine
    else:
        theirs = step(dict.fromkeys(BOTH, monai.LoadImage(ensure_channel_first=True)(path)))["image"]
        values, affine = theirs.numpy(), theirs.affine.numpy()
    ours, turn = scans().map(step).lazy(0), vf.Reorient()
    expected = turn(vf.open(values, axes="CXYZ", affine=affine))
    np.testing.assert_allclose(turn(ours["image"]).affine, expected.affine, atol=1e-5)
    np.testing.assert_allclose(turn(ours["image"]).read(), expected.read(), atol=1e-5)
    assert ours["label"].label_map and set(np.unique(ours["label"].read())) == {0, 7} and ours["id"] == 3


def test_crops_of_monai_go_back_to_where_they_came_from():
    steps = monai.Compose([monai.RandFlipd(BOTH, 1, 2), monai.RandSpatialCropSamplesd(BOTH, (3, 4, 5), 2)])
    crop = scans().map(steps).unbatch(2).lazy(1)["image"]
    np.testing.assert_allclose(vf.Resample(like=crop)(vf.open(IMAGE, affine=AFFINE)).read(), crop.read(), atol=1e-6)


@pytest.mark.parametrize("step", [tio.Resample((1, 1, 1)), monai.Spacingd("image", (1, 1))], ids=type)
def test_2d_images_have_their_spacing(step):
    image = vf.Dataset([{"image": vf.open(IMAGE[0, 0], spacing=(2, 3))}]).map(step).lazy(0)["image"]
    assert image.spacing == (1, 1) and image.affine is None
    np.testing.assert_allclose(image.shape, (1, 24, 48), atol=2)


def test_torchio_spares_labels_and_targets_in_workers():
    dose = vf.open(IMAGE, affine=AFFINE, target=True)
    noisy = scans(dose=dose).map(tio.Compose([tio.RandomNoise(std=(1, 1)), tio.RandomFlip(2, flip_probability=1)]))
    [batch] = vf.DataLoader(noisy, num_workers=1, seed=0)
    np.testing.assert_array_equal(batch["label"][0], LABEL[..., ::-1])
    np.testing.assert_array_equal(batch["dose"][0], IMAGE[..., ::-1])
    np.testing.assert_array_equal(batch["image"][0], noisy.sample(0)["image"])
    assert batch["image"].std() > 0.9


PICTURE = RNG.integers(0, 255, (3, 20, 30), np.uint8)


def pictures():
    sample = {
        "photo": vf.open(PICTURE, axes="CYX"),
        "grey": vf.open(PICTURE[0]),
        "mask": vf.open(PICTURE[0].astype(np.int64) // 100, label_map=True),
        "masks": vf.open(PICTURE[:2] // 200, axes="CYX", label_map=True),
        "boxes": vf.Boxes([[1, 1, 4, 3], [8, 2, 26, 12]], label=["out", "in"]),
        "none": vf.Boxes([]),
        "cells": vf.Points([[2, 2], [10, 8.5]], size=[1, 2]),
        "marks": vf.Points([[12, 6], [29, 19]], keep=True),
    }
    return vf.Dataset([sample])


@pytest.mark.parametrize(("boxes", "points"), [(None, None), ("pascal_voc", "xy"), ("coco", "yx"), ("yolo", "xyas")])
def test_albumentations_moves_every_field_as_our_own_steps_do(boxes, points):
    declared = {"bbox_params": A.BboxParams(boxes, ["labels"]), "keypoint_params": A.KeypointParams(points)}
    pipeline = A.Compose([A.Crop(6, 4, 24, 16), A.HorizontalFlip(p=1)], **declared if boxes else {})
    ours = pictures().map(vf.Crop(y=(4, 16), x=(6, 24)), vf.RandomFlip("x", p=1)).sample(0)
    theirs = pictures().map(pipeline).sample(0)
    assert list(theirs) == list(ours) and theirs["boxes_label"].tolist() == ["in"]
    ours["marks"][1] = theirs["marks"][1]  # where a point that has left lies is not said
    for key in ours.keys() - {"boxes_label"}:
        np.testing.assert_allclose(theirs[key], ours[key], atol=1e-4, err_msg=key, strict=True)


def test_albumentations_gets_channels_last_and_repeats():
    from albumentations.pytorch import ToTensorV2

    pipeline = A.Compose([A.RandomCrop(8, 10), A.Normalize(0.5, 0.5), ToTensorV2()])
    mapped = pictures().map(pipeline)
    one, again, other = (mapped.sample(0, seed) for seed in (1, 1, 2))
    assert [one[key].shape for key in ("photo", "grey", "mask", "masks")] == [(n, 8, 10) for n in (3, 1, 1, 2)]
    assert np.array_equal(one["photo"], again["photo"]) and not np.array_equal(one["photo"], other["photo"])
    np.testing.assert_array_equal(np.rint((one["photo"][:2] + 1) * 127.5) // 200, one["masks"])


def test_albumentations_takes_volumes():
    flipped = scans().map(A.HorizontalFlip(p=1)).sample(0)
    np.testing.assert_array_equal(flipped["image"], IMAGE[..., ::-1])
    np.testing.assert_array_equal(flipped["label"], LABEL[..., ::-1])
