"""Layouts in which an image or its label is several files. Each printed recipe is run, and gives the right voxels."""

import os
import uuid
from pathlib import Path

import nibabel
import numpy as np
import pytest

from tests.cli.running import run_json
from tests.cli.test_inspect import here, loaded, write  # noqa: F401
from tests.formats import dicom_files

SHAPE = (5, 8, 6)


def fill(path, value):
    write(path, values=np.full(SHAPE if ".nii" in path else SHAPE[1:], value, "uint8"))


def corners(report, key="image"):
    """Of each sample, the first voxel of each channel, or of each channel's slices."""
    return sorted(sample[key][..., 0, 0].tolist() for sample in loaded(report))


def values(report):
    """Of each sample, the value of each channel of its image and of its label."""
    pairs = [(sample["image"], sample["label"]) for sample in loaded(report)]
    return sorted(tuple([int(channel.max()) for channel in field] for field in pair) for pair in pairs)


@pytest.mark.parametrize("target", ["D", "D/imagesTr"])
@pytest.mark.parametrize(("suffix", "channels", "cases"), [(".nii.gz", 3, 3), (".png", 1, 3), (".png", 2, 1)])
def test_nnunets_raw_folders(target, suffix, channels, cases):
    for case in range(1, cases + 1):
        fill(f"D/labelsTr/la_{case:03d}{suffix}", case)
        for channel in range(channels):
            fill(f"D/imagesTr/la_{case:03d}_{channel:04d}{suffix}", 10 * case + channel)
    for case, channel in np.ndindex(4, channels):
        fill(f"D/imagesTs/la_{case + 50:03d}_{channel:04d}{suffix}", 0)
    Path("D/dataset.json").write_text("{}")
    report = run_json("inspect", target)
    expected = [([10 * n + c for c in range(channels)], [n]) for n in range(1, cases + 1)]
    assert values(report) == expected * (20 if report["count"] == 1 else 1)  # a lone image is cut into patches
    assert ("are an image's channels" in report["python"]) == (channels > 1)
    assert not any("slices" in note for note in report["notes"])


def test_four_digits_that_number_cases_or_slices_are_no_channels():
    for case in range(4):
        fill(f"D/imagesTr/amos_{case:04d}.nii.gz", 10 + case)
        fill(f"D/labelsTr/amos_{case:04d}.nii.gz", case)
        fill(f"S/slice_{case:04d}.png", case)
    assert values(run_json("inspect", "D")) == [([10 + case], [case]) for case in range(4)]
    assert corners(run_json("inspect", "S")) == [[[0, 1, 2, 3]]] * 20


@pytest.mark.parametrize(
    ("image", "label", "channels"),
    [
        ("d/B_{0}/B_{0}_{1}.nii", "d/B_{0}/B_{0}_seg.nii", ["flair", "t1", "t1ce", "t2"]),
        ("d/B-{0}/B-{0}-{1}.nii", "d/B-{0}/B-{0}-seg.nii", ["t1c", "t1n", "t2f", "t2w"]),
        ("d/{0}/{1}.nii", "d/{0}/mask.nii", ["ADC", "DWI"]),
        ("d/images/a{0}_{1}.png", "d/masks/a{0}.png", ["red", "green", "blue", "yellow"]),
    ],
)
def test_channels_that_are_named_by_words(image, label, channels):
    for case in (1, 2, 3, 4):
        fill(label.format(case), case)
        for number, channel in enumerate(channels):
            fill(image.format(case, channel), 10 * case + number)
    expected = [([10 * case + c for c in range(len(channels))], [case]) for case in (1, 2, 3, 4)]
    report = run_json("inspect", "d")
    assert values(report) == expected and ", ".join(channels) in report["notes"][0]
    assert run_json("inspect", "d", "--each")["count"] >= 4 * len(channels)
    os.remove(image.format(3, channels[1]))
    report = run_json("inspect", "d", code=1)
    assert f"no file for {channels[1]}" in report["failed"][0]["error"]
    assert values(report) == expected[:2] + expected[3:]


@pytest.mark.parametrize(("cases", "folder"), [(3, "d"), (1, "d"), (2, "d{}/a{}")])
def test_a_pet_and_its_label_go_on_the_grid_of_the_ct(cases, folder):
    pet = np.arange(24, dtype="u1").reshape(2, 3, 4)
    for case in range(cases):
        os.makedirs(inner := "set/" + folder.format("/b" * case, case), exist_ok=True)
        for name, array, step in ("ct", np.full((6, 9, 12), 7, "u1"), 1), ("suv", pet, 3), ("seg", pet % 3, 3):
            affine = nibabel.affines.from_matvec(step * np.eye(3), [step / 2] * 3)
            nibabel.save(nibabel.Nifti1Image(array.T, affine), f"{inner}/p{case}_{name}.nii")
    report = run_json("inspect", "set")
    assert report["count"] == cases and "all goes on that of ct" in report["python"]
    assert ("vf.Concat(['ct', 'suv']" in report["python"]) == (cases == 3)
    for sample in loaded(report):
        np.testing.assert_allclose(sample["image"][:, 1::3, 1::3, 1::3], [np.full(pet.shape, 7), pet], atol=1e-4)
        np.testing.assert_array_equal(sample["label"][0], np.kron(pet % 3, np.ones((3, 3, 3))))


def test_channels_that_show_different_regions_stay_apart():
    for case in range(2):
        write(f"d/{case}_ct.nii", SHAPE)
        write(f"d/{case}_pet.nii", (3, 4, 3))
    report = run_json("inspect", "d")
    assert "do not join" in report["notes"][0] and len(loaded(report)) == 4


ORGANS = ["aorta", "liver", "rib_left_2", "rib_left_10", "vertebrae_T1"]


@pytest.mark.parametrize(
    ("image", "label", "words", "organs"),
    [
        ("liver/s{0:04d}/ct.nii.gz", "liver/s{0:04d}/segmentations/{1}.nii.gz", ["liver"], ORGANS),
        ("d/s{0}/mri.nii.gz", "d/s{0}/segmentations/{1}.nii.gz", ["d/{id}/mri.nii.gz"], ORGANS),
        ("d/{0}/image.png", "d/{0}/masks/{1}.png", ["d"], ORGANS[:2]),
        ("d/case_{0}.nii", "d/case_{0}_{1}_mask.nii", ["d"], ORGANS[:2]),
        ("d/images/c{0}.nii", "d/labels/{1}/c{0}.nii", ["d"], ORGANS[:2]),
        ("d/a/{0}.nii", "d/b/{0}/{1}.nii", ["d/a", "--label", "d/b"], ORGANS),
    ],
)
def test_a_label_map_for_each_structure(image, label, words, organs):
    for case in (1, 2, 3):
        fill(image.format(case), case)
        for number, organ in enumerate(organs):
            fill(label.format(case, organ), 10 * case + number)
    expected = [([case], [10 * case + n for n in range(len(organs))]) for case in (1, 2, 3)]
    report = run_json("inspect", *words)
    assert report["count"] == 3 and values(report) == expected
    assert "one channel of its label" in report["python"] and "aorta, liver" in report["notes"][-1]
    os.remove(label.format(2, "liver"))
    report = run_json("inspect", *words)
    assert values(report) == expected[::2] and "no label map for liver" in report["notes"][0]


def test_the_structures_of_a_missing_image_are_no_images():
    for case, organ in np.ndindex(3, len(ORGANS)):
        fill(f"d/s{case}/segmentations/{ORGANS[organ]}.nii", organ)
        fill(f"d/s{case or 1}/ct.nii", 9)
    report = run_json("inspect", "d")
    assert values(report) == [([9], [0, 1, 2, 3, 4])] * 2 and "5 label maps without an image" in report["notes"][0]


def test_two_sets_may_have_different_channels():
    for case, channel in np.ndindex(8, 2):
        fill(f"d/A/imagesTr/a_{case}_000{channel}.nii", channel)
        fill(f"d/B/imagesTr/b_{case}_0000.nii", 5)
    assert corners(run_json("inspect", "d")) == [[[0] * 5, [1] * 5]] * 8 + [[[5] * 5]] * 8


def test_one_case_with_its_structures():
    fill("s1/ct.nii.gz", 9)
    for number, organ in enumerate(ORGANS):
        fill(f"s1/segmentations/{organ}.nii.gz", number)
    for words in (["s1"], ["s1/ct.nii.gz"], ["s1/ct.nii.gz", "--label", "s1/segmentations"]):
        assert values(run_json("inspect", *words)) == [([9], [0, 1, 2, 3, 4])] * 20


def test_a_folder_of_numbered_masks_is_one_label_map():
    for case, z in np.ndindex(2, 3):
        fill(f"d/{case}/images/slice_{z}.png", 10 * case + z)
        fill(f"d/{case}/masks/slice_{z}.png", case + z)
    report = run_json("inspect", "d")
    assert corners(report, "label") == [[[0, 1, 2]], [[1, 2, 3]]] and report["notes"][0].startswith("The 2D files")


@pytest.mark.parametrize(
    ("name", "channels", "planes"),
    [
        ("r01c{w:02d}f01p{z:02d}-ch{c}.tif", 2, 3),
        ("r01c{w:02d}f01p{z:02d}-ch{c}.tif", 1, 3),
        ("r{w:02d}c01f01p{z:02d}-ch{c}sk1fk1fl1.tif", 6, 1),
        ("r01c01f01p{z:02d}-ch{c}sk{w}fk1fl1.tif", 2, 3),
        ("plate_C{w:02d}_T0001F001L01A{c:02d}Z{z:02d}C{c:02d}.tif", 2, 3),
        ("plate_C{w:02d}_s1_w{c}{guid}.tif", 2, 1),
        ("Series{w:03d}_z{z}_ch{c:02d}.tif", 2, 11),
        ("img_channel{c:03d}_position{w:03d}_time000_z{z:03d}.tif", 2, 2),
        ("well{w}/a_z{z}c{c}.tif", 2, 2),
    ],
)
def test_a_plate(name, channels, planes):
    expected = 1 + np.arange(3 * channels * planes).reshape(3, channels, planes)
    for (w, c, z), value in np.ndenumerate(expected):
        fill("plate/" + name.format(w=w + 1, c=c + 1, z=z + 1, guid=str(uuid.UUID(int=int(value) << 90))), value)
    report = run_json("inspect", "plate")
    assert corners(report) == (expected if planes > 1 else expected[..., 0]).tolist()
    assert "from_files" in report["python"] and "# Assumed" in report["python"] and "--each" in report["notes"][0]


def test_a_plate_with_masks_and_a_missing_plane():
    for w, c, z in np.ndindex(4, 2, 4):
        fill(f"p/Images/r01c0{w}f01p0{z}-ch{c}.tif", 10 * w + c)
        fill(f"p/masks/r01c0{w}f01.png", w)
    os.remove("p/Images/r01c02f01p01-ch1.tif")
    report = run_json("inspect", "p", code=1)
    assert "a slice is missing" in report["failed"][0]["error"]
    assert values(report) == [([10 * w, 10 * w + 1], [w]) for w in (0, 1, 3)]


@pytest.mark.parametrize(("modality", "patients"), [("DX", "abcd"), ("CR", "aabb"), ("MG", "aaaa"), ("OT", "abcd")])
def test_radiographs_that_share_a_series(modality, patients):
    unplaced = {"ImagePositionPatient": None, "ImageOrientationPatient": None, "Modality": modality}
    for number, patient in enumerate(patients):
        dicom_files.write(Path(f"x/{number}.dcm"), np.full((8, 6), number, "u1"), PatientID=patient, **unplaced)
    report = run_json("inspect", "x")
    assert corners(report) == [[0], [1], [2], [3]] and "series UID" in report["python"]


def test_the_slices_of_two_patients_that_share_a_series():
    for number, patient in enumerate("ab"):
        slices = np.full((3, 8, 6), 10 * number, "u1") + np.arange(3, dtype="u1")[:, None, None]
        dicom_files.write_series(Path("x"), slices, name=patient + "{}.dcm", PatientID=patient)
    assert corners(run_json("inspect", "x")) == [[[0, 1, 2]], [[10, 11, 12]]]
