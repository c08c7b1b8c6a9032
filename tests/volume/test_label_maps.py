"""vf.rasterize, vf.from_rle and vf.to_rle."""

import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from skimage.draw import polygon2mask

import voxfeed as vf
from tests.formats.conformance import random_windows
from voxfeed.volume import label_maps

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")


def box(x1, y1, x2, y2):
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2], [x1, y1]]


def feature(kind, coordinates, name=None, **more):
    properties = {"objectType": "annotation"} | ({"classification": {"name": name}} if name else {})
    return {"type": "Feature", "geometry": {"type": kind, "coordinates": coordinates, **more}, "properties": properties}


def encoded(mask, order):
    flat = np.pad(mask.ravel("C" if order == "rows" else "F") != 0, 1)
    edges = np.flatnonzero(np.diff(flat)) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


class Shapely:
    def __init__(self, ring):
        self.__geo_interface__ = {"type": "Polygon", "coordinates": (tuple(map(tuple, ring)),)}


@pytest.mark.parametrize(
    "given",
    [
        lambda ring: ring,
        lambda ring: ring.tolist(),
        lambda ring: [ring],
        lambda ring: ring[None],
        lambda ring: [torch.from_numpy(ring)],
        lambda ring: [Shapely(ring)],
        Shapely,
        lambda ring: feature("Polygon", [np.pad(ring, ((0, 0), (0, 1))).tolist()]),
        lambda ring: {"type": "GeometryCollection", "geometries": [Shapely(ring).__geo_interface__]},
    ],
)
def test_each_form_of_a_polygon_equals_scikit_image(given):
    ring = np.random.default_rng(0).uniform(-5, 55, (12, 2))
    np.testing.assert_array_equal(
        vf.rasterize(given(ring), (40, 50)).read()[0], polygon2mask((40, 50), ring[:, ::-1] - 0.5)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("collected", [True, False])
def test_a_file_of_qupath(tmp_path, collected, encoding):
    features = [
        feature("Polygon", [box(2, 2, 20, 18), box(5, 5, 9, 9)], "Tumor"),
        feature("MultiPolygon", [[box(15, 15, 25, 22)], [box(0, 25, 4, 40), box(1, 26, 2, 27)]], "Ströma"),
        feature("Polygon", [box(0, 0, 30, 30)]),
    ]
    whole = {"type": "FeatureCollection", "features": features} if collected else features
    (path := tmp_path / "a.geojson").write_text(json.dumps(whole, ensure_ascii=False), encoding)
    expected = np.zeros((1, 30, 32), np.int16)
    expected[0, 2:18, 2:20], expected[0, 5:9, 5:9] = 1, 0
    expected[0, 15:22, 15:25], expected[0, 25:, :4], expected[0, 26, 1] = 300, 300, 0
    for labels in ({"Tumor": 1, "Ströma": 300, None: None}, [1, 300, None]):
        np.testing.assert_array_equal(vf.rasterize(path, (30, 32), labels).read(), expected, strict=True)
    with pytest.warns(vf.VoxfeedWarning, match=r"a\.geojson.*lacks the classes \['Ströma', None\]"):
        assert vf.rasterize(path, (30, 32), {"Tumor": 1}).read().max() == 1


def test_labels_from_a_property_and_slices_from_qupaths_planes():
    features = [
        feature("Polygon", [box(1, 1, 3, 3)], plane={"c": -1, "z": 2, "t": 0}),
        feature("Polygon", [box(0, 0, 2, 1)]),
    ]
    for grade, each in enumerate(features, 4):
        each["properties"]["grade"] = grade
    assert vf.rasterize(features, (3, 4, 4), "grade").read()[0].sum(axis=(1, 2)).tolist() == [10, 0, 16]
    with pytest.raises(vf.VoxfeedError, match=r"polygon 0: lies at z=2"):
        vf.rasterize(features, (4, 4))
    with pytest.raises(ValueError, match="which of the 3 slices"):
        vf.rasterize(box(0, 0, 2, 2), (3, 4, 4))


def test_label_maps_take_the_grid_and_follow_its_steps():
    image = vf.open(np.pad(np.ones((6, 10), np.uint8), ((4, 10), (2, 18))), spacing=(0.5, 0.25))
    runs = encoded(image.read()[0], "columns")
    sample = {
        "image": image,
        "a": vf.rasterize(box(2, 4, 12, 10), image),
        "b": vf.from_rle(runs, image, order="columns"),
    }
    assert sample["a"].label_map and sample["a"].spacing == sample["b"].spacing == (0.5, 0.25)
    found = vf.Dataset([sample]).map(vf.RandomFlip(p=1), vf.Resample((1.0, 0.5))).sample(0)
    assert found["a"].sum() == 15
    np.testing.assert_array_equal(found["a"], found["image"])
    np.testing.assert_array_equal(found["b"], found["image"])
    assert vf.show(image, label=sample["a"]).tobytes() != vf.show(image).tobytes()


@pytest.mark.parametrize(
    "wrong",
    [
        feature("Polygon", [[[0, 0], [5, 5]]]),
        feature("Polygon", box(0, 0, 5, 5)),
        feature("Polygon", [[[0, 0], [5, None], [5, 5]]]),
        feature("Polygon", [[[0, 0], [5], [5, 5]]]),
        feature("MultiPolygon", [box(0, 0, 5, 5)]),
        feature("Circle", [1, 1]),
        {"type": "Feature"},
        "text",
        None,
    ],
)
def test_a_malformed_polygon_is_named(tmp_path, wrong):
    (path := tmp_path / "a.json").write_text(json.dumps([feature("Polygon", [box(0, 0, 5, 5)]), wrong]))
    with pytest.raises(vf.VoxfeedError, match=r"a\.json, polygon 1"):
        vf.rasterize(path, (8, 8))


@pytest.mark.parametrize("labels", [[1, 2], -1, 0.5, None, "grade", ["cat"], 2**31])
def test_impossible_labels_are_refused(labels):
    with pytest.raises(ValueError, match=r"label|property"):
        vf.rasterize([box(0, 0, 5, 5)], (8, 8), labels)


@pytest.mark.parametrize(
    ("polygons", "words"),
    [(box(0.1, 0.1, 0.9, 1.001), "shares"), (box(200, 20, 240, 40), "scale="), (feature("Point", [1, 1]), "no area")],
)
def test_doubtful_polygons_get_a_warning(polygons, words):
    with pytest.warns(vf.VoxfeedWarning, match=words):
        vf.rasterize(polygons, (64, 64))


def test_scale_fits_a_smaller_level():
    assert vf.rasterize(box(200, 20, 240, 40), (64, 64), scale=0.25)[0, 5:10, 50:60].sum() == 50


@pytest.mark.parametrize("order", ["rows", "columns"])
@pytest.mark.parametrize("share", [0, 0.05, 0.5, 0.97, 1])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (37, 600), (600, 23)])
def test_runs_there_and_back(order, share, shape, monkeypatch):
    mask = np.random.default_rng(0).random(shape) < share
    text = encoded(mask, order)
    volume = vf.from_rle(text, shape, order=order)
    np.testing.assert_array_equal(volume.read()[0], mask)
    for window in random_windows(shape, 5):
        np.testing.assert_array_equal(volume[0, *window], mask[window])
    monkeypatch.setattr(label_maps, "_BAND_BYTES", 2000)
    for given in (volume, mask, mask[None] * np.uint8(255), torch.from_numpy(mask).float()):
        assert vf.to_rle(given, order=order) == text


@pytest.mark.parametrize("order", ["rows", "columns"])
def test_a_stack_of_runs(order):
    stack = np.random.default_rng(0).random((4, 5, 6)) < 0.7
    stack[1] = False
    texts = [encoded(plane, order) for plane in stack]
    through = encoded(stack if order == "rows" else stack.swapaxes(1, 2), "rows")
    for runs in (texts, pd.Series([text or np.nan for text in texts]), np.array(texts), through):
        volume = vf.from_rle(runs, stack.shape, order=order)
        np.testing.assert_array_equal(volume.read()[0], stack)
    assert vf.to_rle(volume, order=order) == vf.to_rle(stack, order=order) == texts
    with pytest.raises(ValueError, match="3 slices"):
        vf.from_rle(texts[:3], stack.shape, order=order)


@pytest.mark.parametrize(
    "runs",
    [
        "2 2 6 1",
        " 6 1\n2  2 1 0",
        "[2, 2, 6, 1]",
        b"2 2 6 1",
        [2, 2, 6, 1],
        [(2, 2), (6, 1)],
        np.array([[2.0, 2], [6, 1]]),
    ],
)
def test_each_form_of_runs(runs):
    assert vf.from_rle(runs, (2, 3), order="rows").read().ravel().tolist() == [0, 1, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        ("1 2 5", "5, has no length"),
        ("1 2 0 1", r"run 2 \(start 0"),
        ("1 2 5 3", "run 2 .* past the last pixel"),
        ("1 3 3 1", "run 2 .* overlaps"),
        ("1 2 x4 1", "'x4'"),
        ("1 -2", "'-2'"),
        ("1 2.5", "'2.5'"),
        ("1 " + "9" * 30, "no start or length"),
        ([1, -2], "negative"),
        ([1, 2.5], "whole numbers"),
        ({"counts": [1, 5]}, "whole numbers"),
    ],
)
def test_malformed_runs_are_named(runs, words):
    with pytest.raises(vf.VoxfeedError, match=words):
        vf.from_rle(runs, (2, 3), order="rows")


def test_what_cannot_be_runs_is_refused():
    for call in (
        lambda: vf.from_rle("1 1", (2, 2), order="F"),
        lambda: vf.from_rle("1 1", (0, 2), order="rows"),
        lambda: vf.from_rle([[1, 1], [2, 1]], (2, 2, 2), order="rows"),
        lambda: vf.to_rle(np.full((2, 2), 0.3), order="rows"),
        lambda: vf.to_rle(np.ones((2, 2, 2, 2)), order="rows"),
    ):
        with pytest.raises(ValueError):
            call()


@pytest.mark.parametrize("order", ["rows", "columns"])
def test_a_large_mask_is_never_whole_in_memory(order):
    text = " ".join(f"{line * 12_000 + 77} 900" for line in range(0, 12_000, 3))
    vf.from_rle("1 1", (2, 2), order=order).read()
    tracemalloc.start()
    try:
        assert vf.to_rle(vf.from_rle(text, (12_000, 12_000), order=order), order=order) == text
        assert tracemalloc.get_traced_memory()[1] < 48e6
    finally:
        tracemalloc.stop()


def test_huge_label_maps_are_pickled_and_cached_by_what_they_hold(tmp_path):
    """Reading one of these whole, to find its key, would take hours."""
    shape = (3_000_000, 3_000_000)

    def volumes():
        yield vf.rasterize(box(0, 0, 2, 3), shape)
        yield vf.rasterize(box(0, 0, 3, 2), shape)
        yield vf.rasterize(box(0, 0, 3, 2), shape, 2)
        yield vf.from_rle("1 3", shape, order="rows")
        yield vf.from_rle("1 3", shape, order="columns")
        yield vf.from_rle("2 3", shape, order="columns")

    for volume in [*volumes(), *volumes()]:
        sent = pickle.loads(pickle.dumps(volume))
        cached = vf.Dataset([{"mask": sent}]).map(vf.Crop(y=(0, 5), x=(0, 5))).cache(tmp_path)
        np.testing.assert_array_equal(cached.sample(0)["mask"], volume[:, :5, :5])
    assert len([path for path in tmp_path.glob("*/**/*") if path.is_file() and len(path.stem) >= 30]) == 6


def test_a_cache_behind_a_function_sees_its_geojson_change(tmp_path):
    def outlined(sample):
        return {"mask": vf.rasterize(f"{sample['stem']}.geojson", (8, 8))}

    for side in (2, 3.25):
        (tmp_path / "a.geojson").write_text(json.dumps(feature("Polygon", [box(0, 0, side, side)])))
        dataset = vf.Dataset([{"stem": str(tmp_path / "a")}]).map(outlined).cache(tmp_path / "cache", version=1)
        assert dataset.sample(0)["mask"].sum() == int(side) ** 2
