"""fill= as "edge", "reflect" or a dict, beside NumPy's pad and SciPy's modes."""

import numpy as np
import pytest
from scipy import ndimage

import voxfeed as vf

VOXELS = np.random.default_rng(0).integers(1, 200, (2, 5, 9, 12)).astype(np.uint8)
IMAGE, LABEL = vf.open(VOXELS, affine=np.eye(4)), vf.open(VOXELS[:1] % 4, label_map=True, affine=np.eye(4))
SAMPLE = {"image": IMAGE, "label": LABEL}
MODES = pytest.mark.parametrize("mode", ["edge", "reflect"])


@MODES
@pytest.mark.parametrize("width", [((1, 0), (0, 2), (3, 1)), ((13, 22), (20, 1), (0, 40))])
def test_padding_is_numpys_for_images_and_their_labels(mode, width):
    for key, padded in vf.Pad(width, fill=mode)(SAMPLE).items():
        expected = np.pad(SAMPLE[key].read(), ((0, 0), *width), mode)
        assert padded.dtype == np.uint8
        assert np.array_equal(padded.read(), expected)
        assert np.array_equal(padded[:, -2:, :3, 5:], expected[:, -2:, :3, 5:])


@MODES
def test_an_axis_of_one_voxel_a_picture_and_later_gains(mode):
    thin = vf.Scale([2, 3])(vf.Pad(2, fill=mode)(vf.Crop(z=(1, 2))(IMAGE)))
    expected = np.pad(VOXELS[:, 1:2], [(0, 0), *[(2, 2)] * 3], mode) * np.reshape([2, 3], (2, 1, 1, 1))
    assert np.array_equal(thin.read(), expected)
    picture = vf.CropOrPad((5, 20), fill=mode)(vf.open(VOXELS[0, 0]))
    assert np.array_equal(picture.read()[0], np.pad(VOXELS[0, 0, 2:7], [(0, 0), (4, 4)], mode))


@MODES
def test_padding_a_patch_shows_nothing_of_its_surroundings(mode):
    patch = vf.Dataset([SAMPLE]).patches((3, 4, 5), 1).lazy(0)["image"]
    assert np.array_equal(vf.Pad(2, fill=mode)(patch).read(), np.pad(patch.read(), [(0, 0), *[(2, 2)] * 3], mode))


@pytest.mark.parametrize(("mode", "scipys"), [("edge", "nearest"), ("reflect", "mirror")])
@pytest.mark.parametrize("as_patch", [False, True])
def test_a_warp_is_scipys(mode, scipys, as_patch):
    sample = vf.Dataset([SAMPLE]).patches((4, 6, 8), 1).lazy(0) if as_patch else SAMPLE
    moved = vf.RandomAffine(40, (0.3, 0.5), 3, fill=mode)(sample, rng=1)
    for key, order in ("image", 1), ("label", 0):
        matrix = moved[key].affine[np.ix_([2, 1, 0, 3], [2, 1, 0, 3])]
        expected = [
            ndimage.affine_transform(channel, matrix, output_shape=moved[key].shape[1:], order=order, mode=scipys)
            for channel in SAMPLE[key].read(dtype=float)
        ]
        np.testing.assert_allclose(moved[key].read(), expected, atol=1e-3)


@MODES
def test_a_batch_is_its_samples(mode):
    patches = vf.Dataset([SAMPLE]).patches((4, 6, 8), 8).map(vf.RandomAffine(40, 0.5, p=0.5, fill=mode))
    with vf.DataLoader(patches.map(vf.RandomAffine(30, fill=9)), batch_size=8, seed=0) as loader:
        (batch,) = loader
        assert np.array_equal(batch["image"], [loader.dataset.sample(i)["image"] for i in range(8)])


def test_a_dict_gives_each_field_its_own():
    sample = {**SAMPLE, "pet": IMAGE, "dose": IMAGE, "absent": None}
    padded = vf.Pad(z=1, fill={"image": -1000, "label": 255, "pet": "edge", "absent": 1})(sample)
    assert [padded[key][0, 0, 0, 0] for key in ("image", "label", "pet", "dose")] == [-1000, 255, VOXELS[0, 0, 0, 0], 0]
    assert vf.Pad(z=1, fill={"image": 3}, label_fill=9)(sample)["label"][0, 0, 0, 0] == 9
    assert vf.Pad(z=1, fill="reflect", label_fill=9)(sample)["label"][0, 0, 0, 0] == 9


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: vf.Pad(1, fill="mirror"), '"edge" or "reflect", not \'mirror\''),
        (lambda: vf.Pad(1, fill={"image": None}), "dict of those by field"),
        (lambda: vf.Pad(1, fill=[1, 2]), "dict of those by field"),
        (lambda: vf.RandomAffine(9, p=0, fill={"img": 1})(SAMPLE), r"\['img'\].*\['image', 'label'\]"),
        (lambda: vf.Pad(1, fill={"label": -1})(SAMPLE), "cannot hold"),
    ],
)
def test_refusals(attempt, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        attempt()
