"""RandomLowResolution, beside batchgeneratorsv2's."""

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform

import voxfeed as vf

VOXELS = np.random.default_rng(0).random((2, 13, 30, 283), np.float32)
IMAGE = vf.open(VOXELS)


def theirs(voxels, scale, ignored=None):
    return SimulateLowResolutionTransform(scale, True, True, ignored)(image=torch.tensor(voxels))["image"].numpy()


@pytest.mark.parametrize("scale", [0.11, 0.5, 0.63, 0.9, 1])
def test_values(scale):
    np.testing.assert_allclose(vf.RandomLowResolution(scale)(IMAGE).read(), theirs(VOXELS, scale), atol=1e-4)
    in_plane = vf.RandomLowResolution(scale, "yx")(IMAGE).read()
    np.testing.assert_allclose(in_plane, theirs(VOXELS, scale, (0,)), atol=1e-4)
    picture = vf.RandomLowResolution(scale)(vf.open(VOXELS[0, 0])).read()
    np.testing.assert_allclose(picture, theirs(VOXELS[:1, 0], scale), atol=1e-4)


def test_a_patch_is_changed_as_if_it_stood_alone_and_labels_not_at_all():
    sample = {"image": IMAGE, "label": vf.open(VOXELS[0] > 0.5, label_map=True)}
    patch = vf.Dataset([sample]).patches((8, 12, 20), 1).lazy(0)
    coarse = vf.RandomLowResolution(0.4)(patch)
    np.testing.assert_allclose(coarse["image"].read(), theirs(patch["image"].read(), 0.4), atol=1e-5)
    assert coarse["label"] is patch["label"]


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_batch_is_its_samples(per_channel):
    twice = vf.Dataset([{"image": vf.open(VOXELS[[0, 0]])}])
    patches = twice.patches((8, 12, 40), 8).map(vf.RandomLowResolution(p=0.6, per_channel=per_channel), vf.RandomFlip())
    with vf.DataLoader(patches, batch_size=8, seed=0) as loader:
        (batch,) = loader
    assert np.array_equal(batch["image"], [patches.sample(i)["image"] for i in range(8)])
    assert torch.equal(batch["image"][:, 0], batch["image"][:, 1]) != per_channel


@pytest.mark.parametrize("scale", [0, 2, (0.5, 1.5)])
def test_a_scale_beyond_0_to_1_is_refused(scale):
    with pytest.raises(vf.VoxfeedError, match=r"scale=\(0.5, 1\)"):
        vf.RandomLowResolution(scale)
