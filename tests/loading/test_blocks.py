"""The loader plans patches in blocks. Each must be, bit for bit, what the dataset gives alone."""

import sys

import numpy as np
import pytest
import torch

import voxfeed as vf
from voxfeed.transforms.streams import Streams

SHAPE = (12, 40, 44)
STEPS = [
    vf.Scale(0.5),
    vf.Normalize(),
    vf.Clip(100, 900),
    vf.RandomFlip(axes="zyx"),
    vf.RandomFlip(axes="x", p=0.4),
    vf.RandomRotate90(),
    vf.RandomAffine(degrees=20, scale=0.2, translate=2, p=0.7),
    vf.RandomElastic(p=0.5),
    vf.RandomNoise(p=0.5),
    vf.RandomBlur(p=0.5),
    vf.RandomGamma(p=0.6),
    vf.RandomContrast(p=0.5),
    vf.RandomBrightness(p=0.5),
    vf.Resize((None, 12, 12)),
    vf.CropOrPad((None, 10, 10)),
    vf.MapLabels({1: 2}),
]
CUTS = [
    lambda scans: scans.patches((4, 16, 16), 9),
    lambda scans: scans.patches((16, 8, 8), 7, foreground="label", foreground_share=0.5),
    lambda scans: scans.patches((3, 12, 12), 6, within="label"),
    lambda scans: scans.grid((6, 24, 24), overlap=2),
    lambda scans: scans.slices(context=1),
]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, rng, items = tmp_path_factory.mktemp("scans"), np.random.default_rng(0), []
    for number, suffix in enumerate([".npy", ".zarr", ".nii.gz"]):
        image, label = rng.integers(0, 1000, SHAPE).astype(np.int16), np.zeros(SHAPE, np.uint8)
        label[2:9, 5:30, 8 + number : 35] = 1
        vf.open(image).save(folder / f"image{suffix}")
        vf.open(label, label_map=True).save(folder / f"label{suffix}")
        items.append({"image": folder / f"image{suffix}", "label": folder / f"label{suffix}", "number": number})
    return vf.Dataset(items, volumes=["image"], label_maps=["label"]).map(vf.Crop(x=(0, 40)))


@pytest.mark.parametrize("seed", range(30))
def test_a_batch_holds_what_each_sample_is_alone(scans, seed):
    rng = np.random.default_rng(seed)
    steps = [STEPS[number] for number in rng.choice(len(STEPS), 3, replace=False)]
    if seed % len(CUTS) == 4:
        steps = [step for step in steps if not isinstance(step, vf.Resize | vf.CropOrPad)] or [STEPS[0]]
    dataset = CUTS[seed % len(CUTS)](scans).map(*steps)
    with vf.DataLoader(dataset, batch_size=5, seed=seed, num_workers=seed % 3) as loader:
        batches = list(loader)
    alone = [dataset.sample(index, seed) for index in range(len(dataset))]
    for key in set(alone[0]) & {"image", "label", "number", "corner"}:
        expected = np.stack([sample[key] for sample in alone])
        np.testing.assert_array_equal(torch.cat([batch[key] for batch in batches]), expected, f"{key} of {steps}")


def test_streams_give_the_numbers_of_numpys_generator():
    seeds = np.array([0, 1, 2**32, 2**63 - 1, *np.random.default_rng(0).integers(0, 2**63, 40)])
    streams, generators = Streams(seeds), [np.random.default_rng(seed) for seed in seeds.tolist()]
    for limit in (1, 3, 1000, 2**31 + 5, 2**40):
        assert streams.integers(limit).tolist() == [rng.integers(limit) for rng in generators]
        assert streams.random(3).tolist() == [rng.random(3).tolist() for rng in generators]
        assert streams.each(lambda rng: rng.normal()) == [rng.normal() for rng in generators]
    odd = np.arange(len(seeds)) % 2 == 1
    assert streams.where(odd).random().tolist() == [rng.random() if n % 2 else 0 for n, rng in enumerate(generators)]
    assert streams.random().tolist() == [rng.random() for rng in generators]


@pytest.mark.skipif(not vf.kernels.pread.AVAILABLE, reason="the engine reads raw files itself only on Linux")
@pytest.mark.parametrize(
    ("size", "step", "batch_size", "most"),
    [((1, 16, 16), vf.RandomFlip(axes="yx"), 64, 50), ((8, 16, 16), vf.RandomAffine(degrees=15), 8, 200)],
)
def test_a_patch_takes_few_calls(tmp_path, size, step, batch_size, most):
    np.save(tmp_path / "image.npy", np.ones(SHAPE, np.int16))
    patches = vf.Dataset([{"image": vf.open(tmp_path / "image.npy")}]).patches(size, 256).map(vf.Scale(2.0), step)
    calls = []
    with vf.DataLoader(patches, batch_size=batch_size, shuffle=True, num_workers=0) as loader:
        list(loader)
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            list(loader)
        finally:
            sys.setprofile(None)
    assert (calls.count("call") + calls.count("c_call")) / len(patches) <= most
