import json

import numpy as np
import pandas as pd
import pytest

import voxfeed as vf
from tests.datasets.folders import samples, values, write_image, write_text

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")


def with_box_files(root, *texts):
    for number, text in enumerate(texts):
        write_image(root / f"{number}.tif", shape=(50, 60))
        write_text(root / f"{number}_match.csv", text)
    return vf.from_files({"image": "{id}.tif", "boxes": "{id}_match.csv"}, root=root)


@pytest.mark.parametrize(
    "text",
    [
        "x1,y1,x2,y2,label\n10,20,30.5,40,car\n",
        "Label;X Max;X Min;y_max;YMIN\ncar;30,5;10;40;20\n",
        "x,y,width,height,label\n10,20,20.5,20,car\n",
        "cx,cy,w,h,label\n20.25,30,20.5,20,car\n",
        "width,height,x,y,w,h,label\n60,50,10,20,20.5,20,car\n",
        "w,h,x,y,width,height,label\n60,50,10,20,20.5,20,car\n",
        "x1,y1,x2,y2,xyxy,label\n10,20,30.5,40,[10 20 30.5 40],car\n",
        "x1,y1,x2,y2,label\n30.5,40,10,20,car\n",
        "x1,y1,x2,y2,label\n010,020,30.5,040,car\n",
        "Boxes of frame 0\n\nx1\ty1\tx2\ty2\tlabel\n10\t20\t30.5\t40\tcar\n\t\t\t\tnothing\n",
        "# x1,y1,x2,y2,label\n1.0e+01,2.0e+01,3.05e+01,4.0e+01,car\n",
    ],
)
def test_columns_are_found_by_name(tmp_path, text):
    sample = with_box_files(tmp_path, text).sample(0)
    assert (sample["boxes"].tolist(), sample["boxes"].dtype) == ([[10, 20, 30.5, 40]], np.float32)
    assert sample["boxes_label"].tolist() == ["car"]


def test_a_width_beside_corners_is_just_a_column(tmp_path):
    sample = with_box_files(tmp_path, "width,height,xmin,ymin,xmax,ymax\n60,50,1,2,3,4\n").sample(0)
    assert (sample["boxes"].tolist(), sample["boxes_width"].tolist()) == ([[1, 2, 3, 4]], [60])


def test_two_sizes_that_could_each_be_the_box_are_refused(tmp_path):
    with pytest.raises(vf.VoxfeedError, match="both width,height and w,h"):
        with_box_files(tmp_path, "width,height,x,y,w,h\n9,3,1,2,3,4\n")


def test_fractions_of_the_image_are_reported(tmp_path):
    with pytest.warns(vf.VoxfeedWarning, match=r"0_match\.csv.*in pixels"):
        with_box_files(tmp_path, "cx,cy,w,h\n0.5,0.5,0.25,1\n").sample(0)


def test_an_empty_table_for_the_whole_set_is_no_boxes(tmp_path):
    dataset = vf.Dataset([{"id": 1}]).join(write_text(tmp_path / "t.csv", ""), on="id", boxes="boxes")
    assert dataset.sample(0)["boxes"].shape == (0, 4)


def test_all_files_give_the_same_columns_and_types(tmp_path):
    header = "x1,y1,x2,y2,class,score\n"
    texts = ["", "\ufeff\r\n", header, "x1,y1,x2,y2\n", header + "1,2,3,4,5,1\n", header.upper() + "1,2,3,4,5,0.5\n"]
    found = samples(with_box_files(tmp_path, *texts))
    assert [sample["boxes"].shape for sample in found] == [(0, 4)] * 4 + [(1, 4)] * 2
    assert {(each["boxes_class"].dtype.name, each["boxes_score"].dtype.name) for each in found} == {
        ("int64", "float64")
    }


def test_one_box_among_many_empty_files_sets_the_columns(tmp_path, monkeypatch):
    monkeypatch.setattr("voxfeed.datasets.records.tables.boxes._SURVEYED", 2)
    dataset = with_box_files(tmp_path, "", "x1,y1,x2,y2,label\n1,2,3,4,7\n", "", "", "", "")
    assert [labels.tolist() for labels in values(dataset, "boxes_label")] == [[], [7], [], [], [], []]


def test_an_empty_label_is_none_and_is_reported(tmp_path):
    with pytest.warns(vf.VoxfeedWarning, match=r"'label' in .*0_match\.csv"):
        dataset = with_box_files(tmp_path, "x1,y1,x2,y2,label\n1,2,3,4,\n1,2,3,4,1\n")
    assert dataset.sample(0)["boxes_label"].tolist() == [None, 1]


def test_bad_box_files_are_listed_together(tmp_path):
    texts = ["1,2,3,4\n", "x1,y1,x2,y2\n1,2,,4\n", "x1,y1,x2,y2\n1,2,3,wide\n", "x1,y1,x2,y2,x3,y3\n1,2,3,4,5,6\n"]
    causes = ["no box columns", "line 2 .column 'x2'", "line 2, column 'y2': 'wide'", "more than two corners"]
    with pytest.raises(vf.VoxfeedError, match="\n".join(f".*{n}_match.csv.*{why}.*" for n, why in enumerate(causes))):
        with_box_files(tmp_path, *texts)


def test_parquet_is_a_frame_or_boxes_by_its_columns(tmp_path):
    pd.DataFrame(np.arange(24, dtype=np.uint16).reshape(4, 6), columns=list("012345")).to_parquet(
        tmp_path / "f1.parquet"
    )
    pd.DataFrame({"x1": [1], "y1": [2], "x2": [3], "y2": [4]}).to_parquet(tmp_path / "b1.parquet")
    sample = vf.from_files({"image": "f{id}.parquet", "boxes": "b{id}.parquet"}, root=tmp_path).sample(0)
    assert (sample["image"].shape, sample["boxes"].tolist()) == ((1, 4, 6), [[1, 2, 3, 4]])


def test_one_table_for_the_whole_set(tmp_path):
    text = "Image,x,y,width,height,Label\n2,1,1,2,2,a\n3,,,,,none\n1,0,0,5,5,b\n2,2,2,1,1,c\n9,1,1,1,1,d\n"
    images = vf.Dataset([{"image": name} for name in ("001", "002", "003", "004")])
    dataset = images.join(write_text(tmp_path / "t.csv", text), on="image", boxes="objects")
    boxes = [[[0, 0, 5, 5]], [[1, 1, 3, 3], [2, 2, 3, 3]], [], []]
    assert [each.tolist() for each in values(dataset, "objects")] == boxes
    assert [each.tolist() for each in values(dataset, "objects_label")] == [["b"], ["a", "c"], [], []]
    assert values(dataset.filter(lambda record: len(record["objects"])), "image") == ["001", "002"]


def test_boxes_that_reach_no_image_are_refused():
    images, corners = vf.Dataset([{"name": "a"}]), {"x1": [1, 1], "y1": [1, 1], "x2": [2, 2], "y2": [2, 2]}
    with pytest.raises(vf.VoxfeedError, match=r"name='a'.*name='a\.jpg'"):
        images.join({"name": ["a.jpg", "b.jpg"], **corners}, on="name", boxes="boxes")
    with pytest.raises(vf.VoxfeedError, match="row 1 belong to no image"):
        images.join({"name": ["a", None], **corners}, on="name", boxes="boxes")


def test_a_join_behind_geometry_is_reported(tmp_path):
    write_image(tmp_path / "1.tif")
    resized = vf.from_files({"image": "{id}.tif"}, root=tmp_path).map(vf.Resize((8, 12)))
    with pytest.warns(vf.VoxfeedWarning, match="before .map"):
        resized.join({"id": [1], "x1": [1], "y1": [1], "x2": [2], "y2": [2]}, on="id", boxes="boxes")


def test_the_real_tables(corpus):
    for case in json.loads((corpus / "tables.json").read_text()):
        path, key = corpus / case["path"], case["columns"][0]
        names = pd.read_csv(path)[key].unique()
        dataset = vf.Dataset([{key: name} for name in names]).join(path, on=key, boxes="boxes")
        boxes = np.concatenate(values(dataset, "boxes"), dtype=np.float64)
        assert (len(dataset), len(boxes)) == (case["images"], case["rows"])
        assert dict(zip(["xmin", "ymin", "xmax", "ymax"], boxes.sum(axis=0), strict=True)) == case["column_sums"]
