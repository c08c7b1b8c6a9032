"""Files of one shape share the planning of fixed steps. Each must still get what it would get alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import voxfeed as vf

STEPS = [
    vf.CenterSquare(),
    vf.Crop(y=(1, None)),
    vf.Pad(2, fill=-3),
    vf.CropOrPad(9, fill="reflect"),
    vf.Resize((7, 11), antialias=True),
    vf.Resize(12, order=3, fit=True),
    vf.Resample(0.7),
    vf.Transpose("xy"),
    vf.CropForeground("label"),
    vf.Scale(0.5, 3),
    vf.Normalize(),
    vf.Normalize(3, 2),
    vf.Rescale(),
    vf.Clip(20, 70),
    vf.Window([(40, 50), (9, 9)]),
    vf.Mask("label"),
    vf.Cast("int16"),
    vf.Threshold(30, keys="image"),
    vf.MapLabels({1: 5}),
    vf.Copy("image", "copy"),
    vf.Apply(np.negative, dtype="float32"),
    vf.RandomFlip("yx"),
]


def record(number):
    rng, shape = np.random.default_rng(number), (14, 12 + number % 2)
    label = np.zeros(shape, np.uint8)
    label[number % 5 : 9 + number % 4, 2:11] = 1
    options = {"spacing": (1, 1 + number // 6)}
    image = vf.open(rng.integers(0, 50 + 9 * number, shape, np.int16), **options)
    return {"image": image, "label": vf.open(label, label_map=True, **options), "id": number}


@pytest.mark.filterwarnings("ignore::voxfeed.VoxfeedWarning")
@settings(max_examples=120)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4, unique=True))
def test_a_sample_does_not_depend_on_those_before_it(steps):
    records = [record(number) for number in range(9)]
    shared = vf.Dataset(records).map(*steps)
    for index, original in enumerate(records):
        try:
            alone = vf.Dataset(records).map(*steps).lazy(index)
        except vf.VoxfeedError:
            with pytest.raises(vf.VoxfeedError):
                shared.lazy(index)
            continue
        found = shared.lazy(index)
        assert list(found) == list(alone) and found.pop("id") == index
        for key, volume in found.items():
            assert repr(volume) == repr(alone[key]) and volume.meta == alone[key].meta
            np.testing.assert_array_equal(volume.read(), alone[key].read())
            if key != "copy":  # it still knows its place in its own file
                back = vf.Resample(like=original[key])
                np.testing.assert_array_equal(back(volume).read(), back(alone[key]).read())


def test_a_second_file_of_that_shape_is_not_planned_again(monkeypatch):
    dataset = vf.Dataset([record(0), record(2)]).map(vf.CenterSquare(), vf.Resize(5), vf.Normalize())
    dataset.lazy(0)
    monkeypatch.delattr(vf.Resize, "_moved")
    monkeypatch.setattr(vf.Resize, "_move", None)
    assert dataset.sample(1)["image"].shape == (1, 5, 5)
