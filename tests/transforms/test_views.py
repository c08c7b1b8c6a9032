"""The manual's table of views and walls."""

import numpy as np
import pytest

import voxfeed as vf

ONES = vf.open(np.ones((2, 48, 48, 48), np.uint8), affine=np.diag([-1, 1, 1, 1]))
MIDDLE = vf.Dataset([{"image": ONES}]).grid(16).select([13])
VIEWS = [
    vf.Window([(0.5, 1), (0, 1)]),
    vf.Normalize(0, 1, keep_zeros=True),
    vf.RandomBlur(),
    vf.RandomLowResolution(),
    vf.RandomErase(fill=1),
    vf.Concat(["image", "image"], "image"),
    vf.Channels(1),
    vf.ZToChannels(),
    vf.Cast("int16"),
    vf.Threshold(0),
    vf.Argmax(background=True),
    vf.Apply(np.abs, 1),
    vf.RandomFlip(p=1),
    vf.RandomRotate90(),
    vf.RandomAffine(10),
    vf.RandomElastic(),
    vf.Reorient(),
    vf.Transpose("xzy"),
    vf.Resize(12),
    vf.Resample(1.5, order=3),
]
WALLS = [vf.Crop(z=(0, 16)), vf.Pad(0), vf.CropOrPad(16), vf.CenterSquare(), vf.CropForeground("image"), dict]


def sees_around(dataset):
    return dataset.map(vf.RandomAffine((45, 45), axes="yx")).sample(0)["image"].min() > 0.99


@pytest.mark.parametrize("step", VIEWS + WALLS, ids=repr)
def test_a_turned_patch_shows_its_surroundings_unless_a_wall_hides_them(step):
    assert sees_around(MIDDLE.map(step)) == (step in VIEWS)


def test_slices_and_the_cache_are_walls(tmp_path):
    assert not sees_around(MIDDLE.slices()) and not sees_around(MIDDLE.cache(tmp_path))
