import numpy as np
import pytest
import torch

import voxfeed as vf

pytestmark = pytest.mark.filterwarnings("error::voxfeed.errors.VoxfeedWarning")
CLASSES = np.repeat([0, 1, 2, 7], 16).reshape(4, 4, 4)
NEARLY = vf.open(CLASSES.astype(np.float32) * np.float32(0.999), label_map=True)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (np.array([27743, 3], np.uint16), "uint8", [255, 3]),
        (np.array([-1000, 40], np.int16), "uint16", [0, 40]),
        (np.array([2**63, 1], np.uint64), "int64", [2**63 - 1, 1]),
        (np.array([1e12, -2.9], np.float32), "int32", [2**31 - 1, -2]),
        (np.array([np.nan, 1.5], np.float16), ">i2", [0, 1]),
    ],
)
def test_a_narrow_dtype_saturates_and_says_so(values, dtype, expected):
    volume = vf.open(values[None])
    for read in (lambda: volume.read(dtype=dtype), lambda: volume.read(np.empty(volume.shape, dtype))):
        with pytest.warns(vf.VoxfeedWarning, match="cannot.*vf.Cast"):
            assert read().ravel().tolist() == expected


def test_what_fits_is_cast_as_by_numpy():
    values = np.array([[0.99, 255.9, -0.5, 17]])
    assert np.array_equal(vf.open(values).tensor(torch.uint8)[0], values.astype(np.uint8))


def test_nearly_whole_labels_count_as_their_classes():
    assert np.array_equal(NEARLY.read(dtype="int64")[0], CLASSES)
    assert np.array_equal(vf.MapLabels({7: 3})(NEARLY).read()[0], np.minimum(CLASSES, 3))
    assert np.array_equal(vf.Regions([(1, 7)])(NEARLY).read()[0], np.isin(CLASSES, (1, 7)))
    patches = vf.Dataset([{"label": NEARLY}]).patches(1, 5, foreground="label", classes=[2])
    assert [sample["label"].item() for sample in patches.map(vf.Cast("uint8"))] == [2] * 5


@pytest.mark.parametrize("take", [list, lambda dataset: list(vf.DataLoader(dataset, 2, num_workers=0))])
def test_delivering_them_as_floats_gets_one_warning_and_soft_labels_get_none(take):
    with pytest.warns(vf.VoxfeedWarning, match="beside whole numbers.*vf.Cast") as caught:
        take(vf.Dataset([{"label": NEARLY}] * 2).patches(4, 3))
    assert len(caught) == 1
    for values in (CLASSES.astype(np.float32), np.linspace(0, 1, 64).reshape(4, 4, 4)):
        assert take(vf.Dataset([{"label": vf.open(values, label_map=True)}] * 2))
