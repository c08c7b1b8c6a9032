"""COCO, YOLO and Pascal VOC files, and run-length masks in tables."""

import json

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from scipy import ndimage

import voxfeed as vf
from tests.datasets.folders import samples, values, write_image, write_text

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")

SIZES = [(60, 80), (90, 50), (40, 40)]
NAMES = ["ant", "bee", "cat"]


def voc(boxes, more=""):
    objects = [
        f"<object><name>{name}</name><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>"
        f"<xmax>{x2}</xmax><xmin>{x1}</xmin><ymin>{y1}</ymin><ymax>{y2}</ymax></bndbox></object>"
        for name, x1, y1, x2, y2 in boxes
    ]
    return f"<?xml version='1.0'?>\n<annotation>{more}{''.join(objects)}</annotation>"


def write_coco(root, annotations, **changes):
    for number, size in enumerate(SIZES):
        write_image(root / f"images/{number}.tif", number, size)
    whole = {
        "images": [{"id": 10 + n, "file_name": f"{n}.tif", "height": h, "width": w} for n, (h, w) in enumerate(SIZES)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(NAMES)],
        "annotations": [
            {"id": 100 + row, "image_id": 10, "category_id": 1, "bbox": [2, 2, 9, 9], "iscrowd": 0} | annotation
            for row, annotation in enumerate(annotations)
        ],
    }
    return write_text(root / "coco.json", json.dumps(whole | changes)), root / "images"


def with_files(root, suffix, *texts, encoding="utf-8"):
    for number, text in enumerate(texts):
        write_image(root / f"images/{number}.tif", number, SIZES[number])
        write_text(root / f"labels/{number}.{suffix}", text, encoding)
    return vf.from_files({"boxes": f"labels/{{id}}.{suffix}", "image": "images/{id}.tif"}, root=root)


def test_the_three_formats_give_the_same_batches(tmp_path):
    boxes = [[], [(2, 3, 7, 50, 90), (0, 0, 1, 11, 13)], [(1, 5, 6, 21, 33)]]
    annotations = [
        {"image_id": 10 + n, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for n in (2, 1)
        for label, x1, y1, x2, y2 in boxes[n]
    ]
    yolo = [
        "".join(
            f"{label} {(x1 + x2) / 2 / w:.6f} {(y1 + y2) / 2 / h:.6f} {(x2 - x1) / w:.6f} {(y2 - y1) / h:.6f}\r\n"
            for label, x1, y1, x2, y2 in own
        )
        for own, (h, w) in zip(boxes, SIZES, strict=True)
    ]
    xml = [voc([(NAMES[label], *corners) for label, *corners in own]) for own in boxes]
    for dataset in (
        vf.from_coco(*write_coco(tmp_path, annotations)),
        with_files(tmp_path, "txt", *yolo, encoding="utf-8-sig"),
        with_files(tmp_path, "xml", *xml).encode_classes("boxes_label"),
    ):
        (batch,) = vf.DataLoader(dataset, batch_size=3, ragged="list")
        assert "mask" not in batch
        for own, found, labels in zip(boxes, batch["boxes"], batch["boxes_label"], strict=True):
            np.testing.assert_allclose(found, np.reshape(own, (-1, 5))[:, 1:], atol=1e-3)
            assert labels.dtype == torch.int64 and labels.tolist() == [box[0] for box in own]


def test_coco_masks_equal_pycocotools(tmp_path):
    rng, annotations = np.random.default_rng(0), []
    for row in range(12):
        image = row % 2
        blob = np.asfortranarray(ndimage.gaussian_filter(rng.normal(size=SIZES[image]), 1 + row) > 0.01, np.uint8)
        edges = np.flatnonzero(np.diff(blob.ravel("F"), prepend=0))
        angles = np.linspace(0, 6, 9)
        outline = [
            {"size": SIZES[image], "counts": coco_masks.encode(blob)["counts"].decode()},
            {"size": SIZES[image], "counts": np.diff(edges, prepend=0, append=blob.size).tolist()},
            [(rng.uniform(5, 45, 2) + 12 * np.c_[np.cos(angles), np.sin(angles)]).ravel().tolist() for _ in range(2)],
        ][row % 3]
        annotations.append({"image_id": 10 + image, "segmentation": outline})
    path, root = write_coco(tmp_path, annotations)
    reference, dataset = COCO(path), vf.from_coco(path, root)
    for sample, size in zip(samples(dataset), SIZES, strict=True):
        expected, edge = np.zeros(size, np.uint8), np.zeros(size, bool)
        for value, annotation in enumerate(reference.imgToAnns[sample["id"]], 1):
            inside = reference.annToMask(annotation) > 0
            expected[inside], edge[inside] = value, False
            if isinstance(annotation["segmentation"], list):
                edge |= ndimage.binary_dilation(inside) != ndimage.binary_erosion(inside)
        differs = sample["mask"][0] != expected
        assert not (differs & ~edge).any() and differs.sum() <= 0.06 * edge.sum()
        assert sample["boxes_instance"].tolist() == list(range(1, expected.max() + 1))


def test_coco_instances_stay_with_their_boxes_and_are_cached_by_their_outlines(tmp_path):
    for x in (30, 34):
        square = {"bbox": [30, 30, 10, 10], "segmentation": [[x, 30, 40, 30, 40, 40, x, 40]], "category_id": 2}
        dataset = vf.from_coco(*write_coco(tmp_path, [{}, square])).map(vf.Crop(x=(30, 40)))
        sample = dataset.cache(tmp_path / "cache").sample(0)
        assert (sample["boxes_instance"].tolist(), sample["boxes_name"].tolist()) == ([2], ["cat"])
        assert (sample["mask"] == 2).sum() == (40 - x) * 10
    batch = next(iter(vf.DataLoader(dataset.map(lambda sample: sample), 3, ragged="pad", num_workers=1)))
    assert batch["mask"].shape == (3, 1, 90, 10) and batch["mask"].sum() == 120


@pytest.mark.parametrize(
    "wrong",
    [
        {"bbox": [1, 2, 3]},
        {"bbox": [1, 2, -3, 4]},
        {"bbox": [1, 2, None, 4]},
        {"bbox": None},
        {"image_id": 99},
        {"category_id": 9},
        {"segmentation": [[1, 1, 5, 5, 1, 5, 3]]},
        {"segmentation": [[1, 1, 5, 5]]},
        {"segmentation": "abc"},
        {"segmentation": {"size": [60, 80], "counts": [5, 5]}},
        {"segmentation": {"size": [80, 60], "counts": [4800]}},
        {"segmentation": {"size": [60, 80], "counts": "5b"}},
        {"segmentation": {"size": [60, 80]}},
    ],
)
def test_a_malformed_annotation_is_named(tmp_path, wrong):
    with pytest.raises(vf.VoxfeedError, match=r"coco\.json, annotations\[1\]"):
        vf.from_coco(*write_coco(tmp_path, [{}, wrong]))


def test_images_that_do_not_fit_their_labels_are_named(tmp_path):
    path, root = write_coco(tmp_path, [{}])
    with pytest.raises(FileNotFoundError, match=r"(?s)coco\.json.*0\.tif"):
        vf.from_coco(path, tmp_path)
    write_image(root / "0.tif", shape=(30, 40))
    with pytest.raises(vf.VoxfeedError, match=r"coco\.json, images\[0\].*80 wide and 60 high"):
        vf.from_coco(path, root).sample(0)
    with pytest.raises(vf.VoxfeedError, match=r"0\.xml.*500 wide"):
        with_files(tmp_path, "xml", voc([], "<size><width>500</width><height>375</height></size>")).sample(0)


@pytest.mark.parametrize(
    "line", ["0 .5 .5 .2", "0 20 30 10 10", "cat .5 .5 .2 .2", "0 .5 .5 nan .2", "0 .1 .1 .5 .1 .5 .5", "oops"]
)
def test_a_malformed_yolo_line_is_named(tmp_path, line):
    with pytest.raises(vf.VoxfeedError, match=r"0\.txt, line 3"):
        with_files(tmp_path, "txt", f"0 .5 .5 .2 .2\n\n{line}\n")


def test_yolo_scores_and_tables_named_txt(tmp_path):
    sample = with_files(tmp_path, "txt", "1\t0.5 0.5 1.000001 5e-1 0.75").sample(0)
    assert sample["boxes"].tolist() == [[0, 15, 80, 45]] and sample["boxes_score"].tolist() == [0.75]
    assert with_files(tmp_path, "txt", "Study 12\nx1\ty1\tx2\ty2\n1\t2\t3\t4\n").sample(0)["boxes"].tolist() == [
        [1, 2, 3, 4]
    ]
    with_files(tmp_path, "txt", "0 .5 .5 .2 .2")
    with pytest.raises(vf.VoxfeedError, match="has none"):
        vf.from_files({"boxes": "labels/{id}.txt"}, root=tmp_path).sample(0)


def test_the_challenges_own_voc_files_count_from_one(tmp_path):
    text = voc([("cat", 1, 1, 80, 60)], "<source><database>The VOC2007 Database</database></source>")
    assert with_files(tmp_path, "xml", text).sample(0)["boxes"].tolist() == [[0, 0, 80, 60]]


@pytest.mark.parametrize(
    ("text", "words"),
    [(voc([("a", 1, 1, 5, 5), ("b", 1, "", 5, 5)]), ", object 2"), ("<annotation><object>", ".*line 1")],
)
def test_a_malformed_voc_file_is_named(tmp_path, text, words):
    with pytest.raises(vf.VoxfeedError, match=rf"0\.xml{words}"):
        with_files(tmp_path, "xml", text)


@pytest.mark.parametrize("boxes", [[(0.1, 0.2, 1.0004, 0.9)], [(5, 5, 20, 20), (0.1, 0.1, 0.4, 0.5)]])
def test_shares_are_never_silently_taken_for_pixels(tmp_path, boxes):
    for make in (
        lambda: with_files(tmp_path, "csv", "x1,y1,x2,y2\n" + "\n".join(",".join(map(str, box)) for box in boxes)),
        lambda: with_files(tmp_path, "xml", voc([("cat", *box) for box in boxes])),
        lambda: vf.from_coco(*write_coco(tmp_path, [{"bbox": box} for box in boxes])),
    ):
        with pytest.warns(vf.VoxfeedWarning, match="fractions of the image"):
            make().sample(0)


def test_the_classes_of_boxes_are_encoded(tmp_path):
    table = {
        "id": [1, 1, 2],
        "x1": [0, 4, 0],
        "y1": [0, 0, 0],
        "x2": [2, 6, 3],
        "y2": [3, 3, 3],
        "kind": ["b", "a", "b"],
    }
    joined = vf.Dataset([{"id": n} for n in (1, 2, 3)]).join(table, on="id", boxes="boxes")
    encoded = joined.encode_classes("boxes_kind")
    assert encoded.classes == ["a", "b"] and [each.tolist() for each in values(encoded, "boxes_kind")] == [
        [1, 0],
        [1],
        [],
    ]
    with pytest.raises(ValueError, match="'a' in sample 0"):
        joined.encode_classes("boxes_kind", ["b"])
    with pytest.raises(ValueError, match="has no 'label'"):
        joined.encode_classes("boxes_label")
    mixed = with_files(tmp_path, "csv", "x1,y1,x2,y2,label\n0,0,5,5,7", "x1,y1,x2,y2,label\n0,0,5,5,cat")
    assert [each.tolist() for each in values(mixed.encode_classes("boxes_label"), "boxes_label")] == [[0], [1]]


def test_an_image_without_a_file_has_no_boxes_where_they_are_optional(tmp_path):
    write_image(tmp_path / "0.tif")
    write_image(tmp_path / "1.tif")
    write_text(tmp_path / "1.xml", voc([("cat", 1, 1, 5, 4)]))
    dataset = vf.from_files({"image": "{id}.tif", "boxes": "{id}.xml"}, root=tmp_path, optional="boxes")
    assert [each.tolist() for each in values(dataset.encode_classes("boxes_label"), "boxes_label")] == [[], [0]]


def with_runs(root, text, shape=(2, 3), **options):
    for name in "ab":
        write_image(root / f"{name}.tif", shape=shape)
    images = vf.from_files({"image": "{id}.tif"}, root=root)
    return images.join_rle(write_text(root / "masks.csv", text), "id", "rle", **{"order": "columns"} | options)


def test_rows_of_runs_are_painted_in_order_and_cached_by_their_text(tmp_path):
    for last, mask in (("4 1", [[1, 1, 0], [1, 4, 0]]), ("1 1", [[4, 1, 0], [1, 1, 0]])):
        dataset = with_runs(tmp_path, f"ID,RLE,Class\na,1 4,1\nb,,\na,{last},4\n", label="class")
        for each in (dataset, dataset.cache(tmp_path / "cache")):
            assert [found[0].tolist() for found in values(each, "mask")] == [mask, [[0, 0, 0]] * 2]


def test_runs_of_slices_follow_the_natural_order(tmp_path):
    text = "id,z,rle\n" + "".join(f"{name},s10,2 1\n{name},s9,1 1\n" for name in "ab")
    mask = with_runs(tmp_path, text, (2, 5, 6), z="z", order="rows").sample(0)["mask"]
    assert np.argwhere(mask[0]).tolist() == [[0, 0, 0], [1, 0, 1]]
    with pytest.raises(ValueError, match=r"masks\.csv, line 2.*z="):
        with_runs(tmp_path, text, (2, 5, 6)).sample(0)


def test_faults_in_a_table_of_runs_are_named(tmp_path):
    with pytest.raises(vf.VoxfeedError, match=r"masks\.csv, line 3: run 2 .* past"):
        with_runs(tmp_path, "id,rle\na,1 1\nb,1 1 6 2\n").sample(1)
    with pytest.raises(ValueError, match=r"masks\.csv, line 2: its label"):
        with_runs(tmp_path, "id,rle,class\na,1 1,liver\nb,,\n", label="class")
    with pytest.raises(ValueError, match=r"no row for 2 samples.*a\.png"):
        with_runs(tmp_path, "id,rle\na.png,1 1\n")
    with pytest.warns(vf.VoxfeedWarning, match="no row for 1 sample"):
        assert not with_runs(tmp_path, "id,rle\na,1 1\n").sample(1)["mask"].any()
