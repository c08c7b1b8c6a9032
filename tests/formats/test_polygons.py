"""The polygon filler, against scikit-image."""

import numpy as np
import pytest
from skimage.draw import polygon2mask

from tests.formats.conformance import random_windows
from voxfeed.errors import ReadError
from voxfeed.formats.polygons import Polygons
from voxfeed.util.windows import size_of, whole


def painted(polygons, window):
    out = np.zeros(size_of(window), np.uint16)
    polygons.paint(window, out)
    return out


@pytest.mark.parametrize("seed", range(4))
def test_windows_equal_scikit_image(seed):
    rng, shape = np.random.default_rng(seed), (3, 70, 90)
    shapes = [
        [centre + rng.normal(0, reach, (rng.integers(3, most), 2)) for _ in range(rng.integers(1, 4))]
        for reach, most, count in ((60, 200, 3), (3, 8, 300))
        for centre in rng.uniform(-5, 95, (count, 2))
    ]
    planes, expected = rng.integers(3, size=len(shapes)), np.zeros(shape, np.uint16)
    for value, (rings, z) in enumerate(zip(shapes, planes, strict=True), 1):
        inside = np.logical_xor.reduce([polygon2mask(shape[1:], ring[:, ::-1] - 0.5) for ring in rings])
        expected[z][inside] = value
    polygons = Polygons(shapes, np.arange(1, len(shapes) + 1), planes)
    for window in [whole(shape), *random_windows(shape, 20)]:
        np.testing.assert_array_equal(painted(polygons, window), expected[window])


def test_a_polygon_larger_than_a_band_of_rows():
    ring = np.random.default_rng(0).uniform(-50, 650, (9, 2))
    expected = polygon2mask((500, 600), ring[:, ::-1] - 0.5)
    np.testing.assert_array_equal(painted(Polygons([[ring]]), whole((1, 500, 600)))[0], expected)


def test_neighbours_share_no_pixel_and_leave_no_gap():
    halves = [[(2, 2), (12, 2), (12, 12)], [(2, 2), (2, 12), (12, 12)]]
    total = sum(painted(Polygons([[half]]), whole((1, 14, 14)))[0] for half in halves)
    np.testing.assert_array_equal(total, np.pad(np.ones((10, 10)), 2))


@pytest.mark.parametrize("shapes", [[], [[[(1, 1)]]], [[[(1, 1), (3, 3)]]]])
def test_what_has_no_area_paints_nothing(shapes):
    assert not painted(Polygons(shapes), whole((1, 4, 4))).any()


@pytest.mark.parametrize("ring", [[(0, 0), (1, np.nan), (2, 2)], [0, 1, 2], [(0, 0), (1,)], [], [("a", "b")]])
def test_a_malformed_ring_is_named(ring):
    with pytest.raises(ReadError, match="polygon 1"):
        Polygons([[np.eye(2)], [ring]])
