import itertools

import numpy as np
import pytest
import torch

import voxfeed as vf

RNG = np.random.default_rng(0)
CT = RNG.integers(-1000, 1500, (2, 7, 12, 14)).astype(np.int16)
CT[:, :, :3] = 0
LABELS = RNG.integers(0, 5, (1, 7, 12, 14)).astype(np.uint8)
DTYPES = ["uint8", "int8", "uint16", "int16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]


def sample():
    return {"image": vf.open(CT), "label": vf.open(LABELS, label_map=True), "id": 7}


def windowed(values, level, width):
    return np.clip((values - (level - width / 2)) / width, 0, 1)


def z_scores(values):
    return np.stack([np.where(c != 0, (c - c[c != 0].mean()) / c[c != 0].std(), 0) for c in values])


REGIONS, WINDOWS = [(1, 2, 4), range(2, 5), 3], [(40, 80), (600, 2800)]
CASES = [
    (vf.Channels([1, 1, 0]), "image", CT[[1, 1, 0]]),
    (vf.Channels(range(2)), "image", CT),
    (vf.Channels(-1), "image", CT[1:]),
    (vf.Cast("uint8"), "image", CT.clip(0, 255).astype(np.uint8)),
    (vf.Cast(torch.int64, keys="label"), "label", LABELS.astype(np.int64)),
    (vf.Threshold(0), "image", (CT > 0).astype(np.uint8)),
    (vf.Threshold(2.5, keys="label"), "label", (LABELS > 2).astype(np.uint8)),
    (vf.Regions(REGIONS), "label", np.vstack([np.isin(LABELS, labels) for labels in REGIONS]).view(np.uint8)),
    (vf.Argmax(keys="image"), "image", CT.argmax(0)[None].astype(np.uint8)),
    (vf.Argmax(True, keys="image"), "image", ((CT.argmax(0) + 1) * CT.any(0))[None].astype(np.uint8)),
    (vf.Window(WINDOWS), "image", np.float32([windowed(c, *w) for c in CT for w in WINDOWS])),
    (vf.Normalize(keep_zeros=True), "image", np.float32(z_scores(CT))),
    (vf.Normalize(10, 4, keep_zeros=True), "image", np.float32(np.where(CT != 0, (CT - 10) / 4, 0))),
    (vf.ZToChannels(), "image", CT.reshape(14, 12, 14)),
]


@pytest.mark.parametrize(("step", "key", "expected"), CASES, ids=[repr(case[0]) for case in CASES])
def test_a_step_equals_numpy_whole_by_window_and_under_later_steps(step, key, expected):
    volume = step(sample())[key]
    whole = volume.read()
    assert whole.dtype == expected.dtype
    np.testing.assert_allclose(whole, expected, atol=1e-6)
    np.testing.assert_array_equal(volume[-1:, ..., 2:9, 5:11], whole[-1:, ..., 2:9, 5:11])
    for seed, later in enumerate([vf.RandomFlip(p=1), vf.RandomRotate90(), vf.RandomAffine(degrees=20), vf.Pad(2)]):
        stored = vf.open(whole, label_map=volume.label_map, axes="CZYX" if whole.ndim == 4 else "CYX")
        np.testing.assert_allclose(later(volume, seed).read(), later(stored, seed).read(), rtol=1e-5, atol=1e-3)
    if not volume.label_map:
        factors = np.arange(1, len(whole) + 1)
        np.testing.assert_allclose(vf.Scale(factors)(volume).read().T, whole.T * factors, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(vf.Scale(3)(volume).read(), whole * 3.0, rtol=1e-5, atol=1e-5)


RANDOM = [
    vf.OneOf([vf.RandomBlur(per_channel=True), [vf.RandomShift(50), vf.RandomErase(p=0.5)], []], [2, 2, 1], p=0.8),
    vf.OneOf([vf.RandomFlip(), vf.Clip(0, 9)]),
    vf.RandomGamma(invert=True, keep_stats=True, per_channel=True, p=0.6),
    vf.RandomNoise((1, 50), per_channel=True),
    vf.RandomContrast(per_channel=True, p=0.5),
    vf.RandomBiasField(per_channel=True),
]


@pytest.mark.parametrize("step", [case[0] for case in CASES] + RANDOM, ids=repr)
def test_a_loader_gives_the_patches_that_are_made_alone(step):
    patches = vf.Dataset([sample()]).patches((4, 6, 8), per_volume=12).map(step)
    [batch] = vf.DataLoader(patches, batch_size=12, seed=3, num_workers=0)
    for index, key in itertools.product(range(12), ["image", "label"]):
        np.testing.assert_array_equal(batch[key][index], patches.sample(index, seed=3)[key], strict=True)


def test_each_step_counts_for_the_cache_key(tmp_path):
    for step, key, expected in CASES:
        cached = vf.Dataset([sample()]).map(step).cache(tmp_path)
        np.testing.assert_allclose(cached.sample(0)[key], expected, atol=1e-6)
        assert cached.lazy(0)[key].label_map == step(sample())[key].label_map


@pytest.mark.parametrize("given", DTYPES)
def test_cast_rounds_and_saturates_and_threshold_compares_as_numpy(given):
    kind = np.dtype(given).kind
    limits = (np.finfo if kind == "f" else np.iinfo)(given)
    more = [0.1, 0.5, 1.5, -2.5, 254.6, np.nan, np.inf, -np.inf] if kind == "f" else []
    values = np.array([[limits.min, limits.max, 0, 1, 127, *more]], given)
    np.testing.assert_array_equal(vf.Threshold(0.1)(vf.open(values)).read()[0], values > 0.1)
    for wanted in DTYPES[:8]:
        low, high = np.iinfo(wanted).min, np.iinfo(wanted).max
        expected = [round(min(max(value, low), high)) if value == value else 0 for value in values[0].tolist()]
        assert vf.Cast(wanted)(vf.open(values)).read().ravel().tolist() == expected
    halves = vf.Cast("float16")(vf.open(values[:, :5])).read()[0]
    np.testing.assert_array_equal(halves, values[:, :5].astype(float).clip(-65504, 65504).astype(np.float16))


def test_steps_equal_monai():
    monai = pytest.importorskip("monai.transforms")
    brats = np.where(LABELS == 3, 0, LABELS)
    pairs = [
        (vf.Normalize(keep_zeros=True), monai.NormalizeIntensity(nonzero=True, channel_wise=True), CT),
        (vf.Window([(50, 400)]), monai.ScaleIntensityRange(-150, 250, 0, 1, clip=True), CT),
        (vf.Regions([(1, 4), (1, 2, 4), (4,)]), monai.ConvertToMultiChannelBasedOnBratsClasses(), brats),
        (vf.Argmax(), monai.AsDiscrete(argmax=True), CT),
    ]
    for ours, theirs, values in pairs:
        volume = vf.open(values, label_map=values is brats)
        np.testing.assert_allclose(ours(volume).read(), theirs(torch.tensor(values).float()).float(), atol=1e-5)


def test_channels_reads_no_others(tmp_path):
    for name, channel in zip("ab", CT, strict=True):
        np.save(tmp_path / f"{name}.npy", channel)
    both = vf.concat([vf.open(tmp_path / "a.npy"), vf.open(tmp_path / "b.npy")])
    (tmp_path / "a.npy").unlink()
    np.testing.assert_array_equal(vf.Channels([1])(both).read(), CT[1:])


def test_concat_joins_removes_and_gives_zeros_for_what_is_missing():
    items = [{"ct": CT, "pet": CT[:1] * 2, "mr": CT[1:]}, {"ct": CT, "mr": CT[1:]}]
    scans = vf.Dataset(items, volumes=["ct", "pet", "mr"], optional=["pet"])
    join, turn = vf.Concat(["ct", "pet", "mr"], "image"), vf.RandomAffine(degrees=30)
    assert list(scans.map(join).sample(0)) == ["image"]
    np.testing.assert_array_equal(scans.map(join).sample(0)["image"], np.vstack([CT, CT[:1] * 2, CT[1:]]))
    np.testing.assert_array_equal(scans.map(join).sample(1)["image"], np.vstack([CT, CT[:1] * 0, CT[1:]]))
    early, late = scans.map(join).patches(5, 3).map(turn), scans.patches(5, 3).map(join, turn)  # both are views
    for one, other in zip(*[vf.DataLoader(each, batch_size=3, seed=0) for each in (early, late)], strict=True):
        np.testing.assert_allclose(one["image"], other["image"], atol=1e-3)
    assert vf.Concat(["pet"], "image")(scans.lazy(1))["image"] is None


def test_concat_checks_unless_told_not_to():
    apart = {"a": vf.open(CT, affine=np.diag([2, 1, 1, 1])), "b": vf.open(CT, affine=np.diag([-3, 1, 1, 1]))}
    for fields, expected in [(apart, [CT, CT]), ({"a": vf.open(CT), "b": sample()["label"]}, [CT, LABELS])]:
        with pytest.raises(vf.VoxfeedError, match="Concat"):
            vf.Concat(["a", "b"], "a")(fields)
        joined = vf.Concat(["a", "b"], "a", check=False)(fields)["a"]
        assert not joined.label_map
        np.testing.assert_array_equal(joined.read(), np.vstack(expected))


def test_a_copy_goes_its_own_way():
    steps = vf.Copy("image", "clean", target=True), vf.Copy("corner", "at"), vf.RandomNoise(5.0)
    [batch] = vf.DataLoader(vf.Dataset([sample()]).patches(4, 6).map(*steps), batch_size=6)
    for clean, (z, y, x) in zip(batch["clean"], batch["at"].tolist(), strict=True):
        np.testing.assert_array_equal(clean, CT[:, z : z + 4, y : y + 4, x : x + 4])
    assert (batch["image"] - batch["clean"]).std() == pytest.approx(5, rel=0.15)


def test_a_missing_label_does_not_turn_a_step_on_the_image():
    image = vf.open(CT)
    for step in vf.Argmax(), vf.Regions([1]):
        assert step({"image": image, "label": None})["image"] is image


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: vf.Channels([2])(sample()), "no channel 2"),
        (lambda: vf.Channels(slice(0, 2)), r"range\(3\)"),
        (lambda: vf.Cast("complex64"), '"uint8"'),
        (lambda: vf.Threshold("label"), r"Threshold\(0.5\)"),
        (lambda: vf.Regions([(1.5,)]), "whole numbers"),
        (lambda: vf.Regions([1])(vf.open(CT)), "label_map=True"),
        (lambda: vf.Argmax()(sample()), "one channel"),
        (lambda: vf.Window([(40, 0)]), "width above 0"),
        (lambda: vf.Concat({"a", "b"}, "image"), "order"),
        (lambda: vf.Concat(["image", "id"], "image")(sample()), "'id'"),
        (lambda: vf.Copy("picture", "view")(sample()), "no field 'picture'"),
        (lambda: vf.OneOf([np.sqrt]), "vf.Apply"),
        (lambda: vf.OneOf([vf.RandomBlur()], [1, 2]), r"weights=\[1\]"),
        (lambda: vf.RandomErase((0.5, 8)), "share"),
    ],
)
def test_bad_arguments_are_refused_with_the_way_out(attempt, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        attempt()
