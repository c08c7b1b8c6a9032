"""Mirroring, several axes and models, thresholds, other output scales and like=, against MONAI, torch and SciPy."""

import itertools

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference
from scipy.ndimage import map_coordinates
from torch.nn.functional import avg_pool3d, interpolate, pad

import voxfeed as vf
from tests.training.test_predict import AFFINE, identity, network, noise, triples


@torch.no_grad()
def monai(model, image, patch, overlap=0.25):
    z, y, x = (torch.signal.windows.gaussian(n, std=n / 8) for n in patch)
    window = (z[:, None, None] * y[:, None] * x)[None, None]
    return sliding_window_inference(torch.from_numpy(image)[None], patch, 4, model, overlap, roi_weight_map=window)[
        0
    ].numpy()


def mirrored(model, dims):
    subsets = [some for count in range(len(dims) + 1) for some in itertools.combinations(dims, count)]
    return lambda batch: sum(model(batch.flip(some)).flip(some) for some in subsets) / len(subsets)


def on_slices(model, dim):
    return lambda batch: model(batch.squeeze(dim)).unsqueeze(dim)


def world_of(volume):
    """The world coordinates of each voxel, as (Z, Y, X, 3)."""
    return nibabel.affines.apply_affine(volume.affine, np.moveaxis(np.indices(volume.shape[1:])[::-1], 0, -1))


@pytest.mark.parametrize(("flips", "dims"), [("zyx", (2, 3, 4)), ("x", (4,)), ("yz", (2, 3)), ("", ())])
def test_mirror_images_and_models_are_averaged_after_the_activation(flips, dims):
    image, first, second = noise(1, 10, 15, 13), network(), torch.nn.Conv3d(1, 3, 3, padding=1).double()

    def editing(batch):
        scores = first(batch)
        batch.zero_()
        return scores

    found = vf.predict([editing, second], image, (4, 8, 8), flips=flips, activation="softmax").read()
    both = mirrored(lambda batch: (first(batch).softmax(1) + second(batch.double()).softmax(1).float()) / 2, dims)
    np.testing.assert_allclose(found, monai(both, image, (4, 8, 8)), atol=1e-5)
    assert first.training and second.training


@pytest.mark.parametrize("axis", ["zyx", "xz"])
def test_several_axes_are_averaged(axis, tmp_path):
    image, model, each = noise(1, 9, 11, 13), network(2), []
    for dim in (2 + "zyx".index(letter) for letter in axis):
        patch = [1 if other == dim else 8 for other in (2, 3, 4)]
        each.append(monai(mirrored(on_slices(model, dim), (3,)), image, patch))
    volume = vf.open(image, affine=AFFINE)
    found = vf.predict(model, volume, 8, axis=axis, flips="y", memory="100KB", out=tmp_path / "out.npy")
    np.testing.assert_allclose(found.read(), np.mean(each, 0), atol=1e-5)
    np.testing.assert_array_equal(found.affine, AFFINE)
    mask = noise(9, 11, 13) > 1
    labels = vf.predict(model, volume, 8, axis=axis, flips="y", within=mask, reduce="argmax")
    np.testing.assert_array_equal(labels[0], np.mean(each, 0).argmax(0) * mask)


def test_mirroring_across_slices_reverses_their_context():
    image, model = noise(2, 4, 5, 6), network(2, 6)
    plain, reverse = (vf.predict(model, each, (None, None), axis="y", context=1) for each in (image, image[:, :, ::-1]))
    found = vf.predict(model, image, (None, None), axis="y", context=1, flips="y")
    np.testing.assert_allclose(found.read(), (plain.read() + reverse.read()[:, :, ::-1]) / 2, atol=1e-5)


@pytest.mark.parametrize("threshold", [0, 0.5, np.float32(-0.75)])
@pytest.mark.parametrize("keeps_grid", [False, True])
def test_a_threshold_gives_each_channel_a_label_map(threshold, keeps_grid):
    image, mask = noise(2, 5, 6, 7), noise(5, 6, 7)[::-1] > 0
    found = vf.predict(identity, image, 4, reduce=threshold, within=mask, like=image if keeps_grid else None)
    assert found.label_map and found.dtype == np.uint8
    np.testing.assert_array_equal(found.read(), (image > threshold) & mask)


@pytest.mark.parametrize(
    "model",
    [
        lambda: torch.nn.Conv3d(1, 2, 3, (1, 2, 2), 1),
        lambda: torch.nn.Conv3d(1, 2, 3, (2, 1, 4), 1),
        lambda: torch.nn.Sequential(
            torch.nn.Conv3d(1, 2, 3, 1, 1), torch.nn.ConvTranspose3d(2, 2, (2, 1, 3), (2, 1, 3))
        ),
    ],
)
def test_another_output_scale_agrees_with_monai_and_lies_in_the_right_place(model):
    model, volume = model(), vf.open(noise(1, 12, 20, 16), affine=AFFINE)
    found = vf.predict(model, volume, 8, overlap=0.5)
    np.testing.assert_allclose(found.read(), monai(model, volume.read(), (8, 8, 8), 0.5), atol=1e-5)
    np.testing.assert_allclose(world_of(found).mean((0, 1, 2)), world_of(volume).mean((0, 1, 2)))
    np.testing.assert_allclose(np.multiply(found.spacing, found.shape[1:]), np.multiply(volume.spacing, (12, 20, 16)))


@settings(max_examples=30)
@given(triples(1, 14), triples(1, 3), triples(2, 3), st.sampled_from([0, 0.25, 0.6]), st.booleans())
def test_coarse_voxels_stay_on_one_grid_whatever_the_shape_and_overlap(shape, factors, outputs, overlap, masked):
    image, mask = noise(1, *shape), noise(*shape)[::-1] > 1.5 if masked else np.ones(shape, bool)
    patch = tuple(np.multiply(factors, outputs).tolist())
    found = vf.predict(lambda x: avg_pool3d(x, factors), image, patch, overlap=overlap, within=mask if masked else None)
    ends = [end for n, factor in zip(shape[::-1], factors[::-1], strict=True) for end in (0, -n % factor)]
    pooled, touched = (avg_pool3d(pad(torch.tensor(a).float(), ends), factors) for a in (image, mask[None].copy()))
    np.testing.assert_allclose(found.read(), pooled * (touched > 0), atol=1e-5)
    assert found.spacing == factors


@pytest.mark.parametrize("pooling", [1, 2])
def test_like_resamples_the_scores_before_they_are_reduced(pooling, tmp_path):
    original = vf.open(noise(1, 12, 30, 26), affine=AFFINE)
    prepared = vf.Resample((4, 1.1, 1.2))(vf.Crop(y=(6, 27))(vf.RandomFlip("x", p=1)(original)))
    model = torch.nn.Sequential(network(), torch.nn.AvgPool3d(pooling))
    scores = vf.predict(model, prepared, 4)
    found = vf.predict(model, prepared, 4, like=original, memory="200KB")
    np.testing.assert_array_equal(found.affine, AFFINE)

    places = np.moveaxis(nibabel.affines.apply_affine(np.linalg.inv(scores.affine), world_of(original)), -1, 0)[::-1]
    expected = np.stack([map_coordinates(channel, places, order=1, mode="nearest") for channel in scores.read()])
    distance = np.minimum(places, np.reshape(scores.shape[1:], (3, 1, 1, 1)) - 1 - places).min(0)
    inside, outside = distance >= 0, distance < -1
    assert inside.sum() > 1000 and outside.sum() > 1000
    np.testing.assert_allclose(found.read()[:, inside], expected[:, inside], atol=1e-4)

    labels = vf.predict(model, prepared, 4, like=original, reduce="argmax", out=tmp_path / "labels.nii")
    np.testing.assert_array_equal(labels[0], found.read().argmax(0))
    everything = vf.predict(model, prepared, 4, like=original, reduce=-100).read()
    assert everything[:, inside].all() and not everything[:, outside].any()


@pytest.mark.parametrize("shape", [(16, 24), (15, 22)])
def test_like_brings_a_coarse_output_back_onto_a_picture_without_an_affine(shape):
    image, model = vf.open(noise(1, *shape), axes="CYX"), torch.nn.AvgPool2d(4)
    coarse = vf.predict(model, image, 8).tensor()
    expected = interpolate(coarse[None], scale_factor=4, mode="bilinear")[0, :, : shape[0], : shape[1]]
    np.testing.assert_allclose(vf.predict(model, image, 8, like=image).read(), expected, atol=1e-5)


def test_a_bad_out_is_refused_after_one_batch_of_the_first_axis(tmp_path):
    seen, volume = [], vf.open(noise(8, 8, 8))
    with pytest.raises(vf.VoxfeedError, match=r"out\.jpg"):
        vf.predict(lambda batch: seen.append(1) or batch, volume, 4, axis="zyx", like=volume, out=tmp_path / "out.jpg")
    assert seen == [1]
