import nibabel
import numpy as np
import pytest

import voxfeed as vf
from tests.formats.samples import noise
from voxfeed.errors import UsageError

MOVIE = noise((4, 2, 3, 10, 12), "int16")  # T, C, Z, Y, X
LABEL = (MOVIE[:, :1] > 0).astype(np.uint8) * np.reshape([1, 0, 2, 3], (4, 1, 1, 1, 1)).astype(np.uint8)


def movies(*items, **options):
    return vf.Dataset(list(items), volumes=["image"], label_maps=sorted(set(items[0]) - {"image"}), **options)


def test_each_time_point_is_a_sample_and_what_has_no_time_goes_with_all():
    items = [{"image": MOVIE[:n], "label": LABEL[:n], "well": LABEL[0, 0]} for n in (4, 1, 2)]
    frames = movies(*items).map(vf.Crop(x=(2, 9))).slices("t")
    assert len(frames) == 7
    for index, time in enumerate([0, 1, 2, 3, 0, 0, 1]):
        sample = frames.sample(index)
        assert sample["slice"] == sample["time_point"] == time
        for key, expected in {"image": MOVIE[time], "label": LABEL[time], "well": LABEL[0]}.items():
            np.testing.assert_array_equal(sample[key], expected[..., 2:9])
    planes = frames.slices("z").sample(5)
    assert (planes["time_point"], planes["slice"]) == (1, 2)
    np.testing.assert_array_equal(planes["image"], MOVIE[1, :, 2, :, 2:9])


def test_context_and_foreground():
    frames = movies({"image": MOVIE, "label": LABEL}, {"image": MOVIE[:1], "label": LABEL[:1]})
    frames = frames.slices("t", context=1, foreground="label")
    [batch] = vf.DataLoader(frames, batch_size=4, num_workers=2)
    assert batch["time_point"].tolist() == [0, 2, 3, 0]
    around = [[0, 0, 1], [1, 2, 3], [2, 3, 3], [0, 0, 0]]
    np.testing.assert_array_equal(batch["image"], MOVIE[around].reshape(4, 6, 3, 10, 12))
    np.testing.assert_array_equal(batch["label"], LABEL[[0, 2, 3, 0]])


def test_files_as_channels_and_the_cache(tmp_path):
    for c in range(2):
        nibabel.save(nibabel.Nifti1Image(MOVIE[:, c].T, np.eye(4)), tmp_path / f"a_{c}.nii.gz")
    scans = vf.from_files({"image": ["{id}_0.nii.gz", "{id}_1.nii.gz"]}, root=tmp_path)
    for frames in scans.slices("t").cache(tmp_path / "after"), scans.cache(tmp_path / "before").slices("t"):
        for _ in range(2):
            np.testing.assert_array_equal([frames.sample(t)["image"] for t in range(4)], MOVIE)


def test_patches_of_time_points_are_their_own():
    label = np.zeros_like(LABEL)
    for t in range(4):
        label[t, 0, 1, 2 * t + 1, 3 * t + 1] = 1
    patches = movies({"image": MOVIE, "label": label}).slices("t").patches((1, 1, 1), per_volume=2, foreground="label")
    [batch] = vf.DataLoader(patches, batch_size=8)
    expected = [MOVIE[t, :, 1, 2 * t + 1, 3 * t + 1] for t in range(4) for _ in range(2)]
    np.testing.assert_array_equal(batch["image"].reshape(8, 2), expected)


@pytest.mark.parametrize(
    ("item", "axes", "words"),
    [
        ({"image": MOVIE, "label": LABEL[:3]}, None, "has 4.*has 3.*t="),
        ({"image": MOVIE, "label": LABEL[:, 0]}, None, "axes={'label': \"TZYX\"}"),
        ({"image": MOVIE[:, 0]}, None, "axes={'image': \"TZYX\"}"),
        ({"image": MOVIE[:, 0, 0], "label": LABEL[:, 0, 0]}, {"image": "TYX"}, "axes={'label': \"TYX\"}"),
    ],
)
def test_what_may_put_a_label_at_another_time_is_refused(item, axes, words):
    with pytest.raises(UsageError, match=words):
        len(movies(item, axes=axes).slices("t"))
