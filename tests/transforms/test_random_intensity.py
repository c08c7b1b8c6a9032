import numpy as np
import pytest
from scipy import ndimage, stats

import voxfeed as vf
from tests.transforms.test_geometry import noise

STEPS = [vf.RandomGamma, vf.RandomContrast, vf.RandomBrightness, vf.RandomNoise, vf.RandomBlur, vf.RandomBiasField]
SIGNED = noise((2, 9, 20, 30)) - np.float32([30, 70]).reshape(2, 1, 1, 1)
LOW, HIGH, MEAN = (f(SIGNED, axis=(1, 2, 3), keepdims=True) for f in (np.min, np.max, np.mean))


@pytest.mark.parametrize("step", [*STEPS, vf.RandomAffine, vf.RandomElastic])
@pytest.mark.parametrize("dtype", ["i2", "f8"])
def test_a_spared_image_is_float32_too(step, dtype):
    array = noise((4, 5, 6), dtype)
    result = step(p=0)({"image": vf.open(array), "label": vf.open(array, label_map=True)})
    assert (result["image"].dtype, result["label"].dtype) == (np.float32, dtype)
    assert np.array_equal(result["image"].read()[0], array.astype(np.float32))


@pytest.mark.parametrize("step", STEPS)
def test_defaults_change_images_only_and_stay_finite(step):
    label = vf.open(SIGNED, label_map=True)
    sample = {"image": vf.open(SIGNED), "flat": vf.open(np.zeros((5, 6), "u1")), "label": label}
    result = step()(sample, 1)
    assert result["label"] is label
    assert np.isfinite(result["image"].read()).all()
    assert np.isfinite(result["flat"].read()).all()
    assert not np.allclose(result["image"].read(), SIGNED)
    assert np.array_equal(result["image"].read(), step()(sample, 1)["image"].read())
    assert not np.array_equal(result["image"].read(), step()(sample, 2)["image"].read())


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (vf.RandomBrightness((1.2, 1.2)), SIGNED * 1.2),
        (vf.RandomContrast((1.3, 1.3), keep_range=False), (SIGNED - MEAN) * 1.3 + MEAN),
        (vf.RandomContrast((1.3, 1.3)), np.clip((SIGNED - MEAN) * 1.3 + MEAN, LOW, HIGH)),
        (vf.RandomGamma((0.7, 0.7)), ((SIGNED - LOW) / (HIGH - LOW)) ** 0.7 * (HIGH - LOW) + LOW),
        (vf.RandomBlur(0.8), ndimage.gaussian_filter(SIGNED, (0, 0.8, 0.8, 0.8))),
        (vf.RandomBlur(6), ndimage.gaussian_filter(SIGNED, (0, 6, 6, 6))),
        (vf.RandomBlur(1.5, axes="yx"), ndimage.gaussian_filter(SIGNED, (0, 0, 1.5, 1.5))),
    ],
)
def test_values(step, expected):
    np.testing.assert_allclose(step(vf.open(SIGNED)).read(), expected, atol=2e-4)


def test_a_patch_is_blurred_with_its_surroundings():
    patch = vf.Dataset([{"image": vf.open(SIGNED)}]).patches((4, 8, 8), 1).map(vf.RandomBlur(1)).sample(0)
    z, y, x = patch["corner"]
    expected = ndimage.gaussian_filter(SIGNED, (0, 1, 1, 1))[:, z : z + 4, y : y + 8, x : x + 8]
    np.testing.assert_allclose(patch["image"], expected, atol=1e-4)


def test_noise_is_normal_and_independent():
    zeros = vf.open(np.zeros((2, 40, 50, 60), "u1"))
    a, b = (volume.read() for volume in vf.RandomNoise(3)([zeros, zeros], 0))
    assert stats.kstest(a.ravel(), stats.norm(0, 3).cdf).pvalue > 0.01
    for other in (b, *[np.roll(a, 1, axis) for axis in range(4)]):
        assert abs(np.corrcoef(a.ravel(), other.ravel())[0, 1]) < 0.01


def test_the_bias_field_is_the_exponential_of_a_polynomial():
    size = (6, 9, 12)
    z, y, x = np.meshgrid(*[(np.arange(n) + 0.5) / n * 2 - 1 for n in size], indexing="ij")
    expected = -2 * np.exp(0.2 * sum(z**i * y**j * x**k for i, j, k in np.ndindex(3, 3, 3) if i + j + k <= 2))
    result = vf.RandomBiasField((0.2, 0.2), order=2)(vf.open(np.full(size, -2))).read()
    np.testing.assert_allclose(result[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "mapping", "result_dtype"),
    [
        ("u1", {1: 2, 2: 1, 4: 3, 900: 7}, "u1"),
        ("u1", {0: -1, 3: 300}, "i2"),
        ("i8", {2: 2**53 + 1}, "i8"),
        ("f4", {4: 3}, "f4"),
        ("u1", {}, "u1"),
    ],
)
def test_map_labels(dtype, mapping, result_dtype):
    labels = (noise((3, 8, 9), "u1") % 5).astype(dtype)
    result = vf.MapLabels(mapping)({"image": vf.open(labels), "label": vf.open(labels, label_map=True)})
    assert result["label"].dtype == result_dtype
    assert result["label"].read().ravel().tolist() == [mapping.get(old, old) for old in labels.ravel().tolist()]
    assert np.array_equal(result["image"].read()[0], labels)


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: vf.RandomGamma(1.5), "above 0"),
        (lambda: vf.RandomNoise((-1, 1)), "below 0"),
        (lambda: vf.RandomBlur(1e6), "at most"),
        (lambda: vf.RandomBiasField(order=2.5), "order"),
        (lambda: vf.MapLabels({1: 0.5}), "whole numbers"),
        (lambda: vf.MapLabels({1: 2})(vf.open(SIGNED)), "label_map=True"),
    ],
)
def test_refusals(attempt, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        attempt()


TWINS = np.random.default_rng(5).normal(3, 2, (1, 9, 14, 16)).astype(np.float32).repeat(3, axis=0)


@pytest.mark.parametrize("exponent", [0.01, 0.5, 1, 1.37, 4, 300])
def test_gamma_is_numpys_power_to_the_last_digits(exponent):
    places = np.concatenate([np.linspace(0, 1, 5000), np.logspace(-30, 0, 4998), [np.nan, np.inf]]).astype("f4")
    volume = vf.RandomGamma((exponent, exponent))(vf.open(places.reshape(4, 50, 50)))
    expected = places.astype(float).reshape(1, 4, 50, 50) ** exponent
    np.testing.assert_allclose(volume.read(), expected, rtol=0, atol=3e-7 * max(1, exponent / 4))
    for seed in range(6):
        move = vf.RandomRotate90() if seed % 2 else vf.RandomFlip()
        np.testing.assert_array_equal(move(volume, rng=seed).read(), move(vf.open(volume.read()), rng=seed).read())


@pytest.mark.parametrize("kind", ["Brightness", "Shift", "Contrast", "Gamma", "Blur", "BiasField", "Erase"])
def test_per_channel_draws_for_each_channel(kind):
    make = getattr(vf, f"Random{kind}")
    shared, own = make()(vf.open(TWINS), 1).read(), make(per_channel=True)(vf.open(TWINS), 1)
    np.testing.assert_array_equal(shared[0], shared[2])
    np.testing.assert_array_equal(own[0], shared[0])
    assert len({channel.tobytes() for channel in own.read()}) == 3
    np.testing.assert_array_equal(own[1:, 2:7, 3:9, 4:], own.read()[1:, 2:7, 3:9, 4:])


def test_per_channel_strengths_are_the_generators_draws():
    from scipy.ndimage import gaussian_filter

    drawn, image = np.random.default_rng(2).uniform(0.1, 2, 3), vf.open(TWINS)
    blurred = vf.RandomBlur((0.1, 2), per_channel=True)(image, 2).read()
    np.testing.assert_allclose(blurred, [gaussian_filter(TWINS[0], sigma) for sigma in drawn], atol=1e-5)
    shifted = vf.RandomShift((0.1, 2), per_channel=True)(image, 2).read()
    np.testing.assert_allclose(shifted.T, TWINS.T + drawn, atol=1e-5)
    noise = vf.RandomNoise((0.1, 2), per_channel=True)(image, 2).read() - TWINS
    np.testing.assert_allclose(noise.std(axis=(1, 2, 3)), drawn, rtol=0.1)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("keep_stats", [False, True])
def test_gamma_equals_batchgenerators(invert, keep_stats):
    peer = pytest.importorskip("batchgenerators.augmentations.color_augmentations")
    values = TWINS * np.float32([1, 2, -3])[:, None, None, None]
    expected = peer.augment_gamma(values.copy(), (1.6, 1.6), invert, per_channel=True, retain_stats=keep_stats)
    step = vf.RandomGamma((1.6, 1.6), invert=invert, keep_stats=keep_stats)
    np.testing.assert_allclose(step(vf.open(values)).read(), expected, atol=1e-4)
    np.testing.assert_array_equal(step(vf.open(values))[1:, 3:5], step(vf.open(values)).read()[1:, 3:5])


def test_erase_fills_one_box_of_images_alone():
    ones = np.ones((10, 20, 30), np.uint8)
    for seed in range(20):
        fields = {"image": vf.open(ones), "label": vf.open(ones, label_map=True)}
        erased = vf.RandomErase(5, fill=-1, axes="yx")(fields, seed)
        places = np.argwhere(erased["image"].read()[0] == -1)
        assert (np.ptp(places, axis=0) + 1).tolist() == [10, 5, 5] and len(places) == 250
        assert erased["label"] is fields["label"]


def test_one_of_follows_its_weights_and_keeps_one_dtype():
    step = vf.OneOf([vf.Scale(2), vf.Scale(5), [vf.Scale(2), vf.Scale(3)], []], weights=[3, 0, 1, 1])
    results = [step(vf.open(np.ones((2, 2), np.uint8)), seed).read() for seed in range(300)]
    values, counts = np.unique([result.max() for result in results], return_counts=True)
    assert values.tolist() == [1, 2, 6] and {result.dtype for result in results} == {np.dtype("float32")}
    np.testing.assert_allclose(counts / 300, [0.2, 0.6, 0.2], atol=0.08)
