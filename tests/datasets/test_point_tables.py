"""Tables of points and of 3D boxes, in voxels and in the world, against SimpleITK and nibabel."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import voxfeed as vf

pytestmark = pytest.mark.filterwarnings("error::voxfeed.VoxfeedWarning")
STACK = vf.Dataset([{"image": vf.open(np.zeros((30, 40, 50), np.uint8)), "id": name} for name in "ab"])


def table(folder, text):
    (folder / "t.csv").write_text(text)
    return folder / "t.csv"


@pytest.fixture
def scan(tmp_path):
    image = sitk.Image(50, 40, 30, sitk.sitkInt16)
    image.SetSpacing((0.7, 0.8, 2.5))
    image.SetOrigin((-190, 35, -310))
    image.SetDirection(Rotation.from_euler("zx", (160, 12), degrees=True).as_matrix().ravel().tolist())
    for name in ("a.mhd", "a.nii"):
        sitk.WriteImage(image, tmp_path / name)
    return image


def rows_of(*columns):
    return "".join(f"a,{','.join(map(str, row))}\n" for row in np.column_stack(columns).tolist())


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("x1,y1,z1,x2,y2,z2", "2,4,6,8,10,12"),
        ("Z Max,zmin,y_max,y_min,x-max,x-min", "12,6,10,4,8,2"),
        ("x0,y0,z0,x1,y1,z1", "8,10,12,2,4,6"),
        ("x,y,z,width,height,depth", "2,4,6,6,6,6"),
        ("cx,cy,cz,w,h,d", "5,7,9,6,6,6"),
        ("coordX,coordY,coordZ,diameter_mm", "5,7,9,6"),
        ("x,y,z,Radius (px)", "5,7,9,3"),
        ("pos_x,pos_y,pos_z,diameter", "5,7,9,6"),
    ],
)
def test_layouts_of_3d_boxes(tmp_path, header, row):
    first, second = STACK.join(table(tmp_path, f"id,{header},label\na,{row},3\n"), "id", boxes="b")
    assert first["b"].tolist() == [[2, 4, 6, 8, 10, 12]] and first.keys() == {"image", "id", "b", "b_label"}
    assert second["b"].shape == (0, 6)


def test_one_z_column_or_a_2d_image_leaves_boxes_2d(tmp_path):
    sample = STACK.join(table(tmp_path, "id,x1,y1,x2,y2,z\na,1,2,3,4,5\n"), "id", boxes="b").sample(0)
    assert sample["b"].tolist() == [[1, 2, 3, 4]] and sample["b_z"].tolist() == [5]
    np.save(tmp_path / "t.npy", np.zeros((9, 9), np.uint8))
    path = table(tmp_path, "id,x1,y1,z1,x2,y2,z2\nt,1,2,5,3,4,6\n")
    for dataset in (
        vf.from_files({"image": "{id}.npy"}, root=tmp_path).join(path, "id", boxes="b"),
        vf.from_files({"image": "{id}.npy", "b": "{id}.csv"}, root=tmp_path),
    ):
        sample = dataset.map(vf.Pad(1)).sample(0)
        assert sample["b"].tolist() == [[2, 3, 4, 5]] and sample["b_z2"].tolist() == [6]


def test_a_file_of_3d_boxes_for_each_image(tmp_path):
    for name, rows in {"a": "1,2,3,4,5,6,cyst\n", "b": ""}.items():
        np.save(tmp_path / f"{name}.npy", np.zeros((9, 9, 9), np.uint8))
        (tmp_path / f"{name}.csv").write_text(rows and f"x1,y1,z1,x2,y2,z2,label\n{rows}")
    dataset = vf.from_files({"image": "{id}.npy", "b": "{id}.csv"}, root=tmp_path).encode_classes("b_label")
    (batch,) = vf.DataLoader(dataset.map(vf.RandomFlip("z", p=1)), batch_size=2)
    assert batch["b"][0].tolist() == [[1, 2, 3, 4, 5, 6]] and batch["b"][1].shape == (0, 6)
    assert dataset.sample(1)["b"].shape == (0, 6)


@pytest.mark.parametrize("header", ["x,y,z", "X (mm),Y (mm),Z (mm)", "rlnCoordinateX,rlnCoordinateY,rlnCoordinateZ"])
def test_points_and_their_columns(tmp_path, header):
    path = table(tmp_path, f"Picks\nid,{header},Kind,keep\na,1,2,3,cat,1\nb,,,,,\na,4.5,5,6,dog,0\n")
    dataset = STACK.join(path, "id", points="p").encode_classes("p_kind")
    first, second = dataset
    assert first["p"].tolist() == [[1, 2, 3], [4.5, 5, 6]] and first["p_kind"].tolist() == [0, 1]
    assert first["p_keep"].tolist() == [1, 0] and second["p"].shape == (0, 3)
    assert len(dataset.filter(lambda record: len(record["p"]))) == 1


def test_kept_points_are_marked_from_the_start(tmp_path):
    path = table(tmp_path, "id,x,y,z\na,1,2,3\na,2,2,3\na,70,2,3\n")
    assert STACK.join(path, "id", points="p", keep=True).sample(0)["p_visible"].tolist() == [True, True, False]


@pytest.mark.parametrize("suffix", ["mhd", "nii"])
def test_the_world_is_that_of_itk_and_nibabel(tmp_path, scan, suffix):
    indices = np.random.default_rng(0).uniform(4, 25, (20, 3))
    lps = [scan.TransformContinuousIndexToPhysicalPoint(index) for index in indices.tolist()]
    ras = nibabel.affines.apply_affine(nibabel.load(tmp_path / "a.nii").affine, indices)
    scans = vf.from_files({"image": f"{{id}}.{suffix}"}, root=tmp_path)
    for world, xyz in ("LPS", lps), ("RAS", ras):
        path = table(tmp_path, "id,x,y,z,diameter\n" + rows_of(xyz, np.full(20, 5)))
        np.testing.assert_allclose(scans.join(path, "id", points="p", world=world).sample(0)["p"], indices, atol=1e-3)
        halves = 2.5 / np.array(scan.GetSpacing())
        expected = np.hstack([indices + 0.5 - halves, indices + 0.5 + halves])
        np.testing.assert_allclose(scans.join(path, "id", boxes="b", world=world).sample(0)["b"], expected, atol=1e-3)
    steps = vf.Reorient(), vf.Resample(1.5)
    before = scans.join(path, "id", points="p", world="RAS").map(*steps)
    after = scans.map(*steps).join(path, "id", points="p", world="RAS")
    np.testing.assert_allclose(before.sample(0)["p"], after.sample(0)["p"], atol=1e-4)


def test_corners_in_the_world_give_the_box_around_all_eight(tmp_path, scan):
    centre = np.array(scan.TransformContinuousIndexToPhysicalPoint((25, 20, 15)))
    corners = [centre + (np.array(signs) * 2 - 1) * (3, 4, 5) for signs in np.ndindex(2, 2, 2)]
    indices = np.array([scan.TransformPhysicalPointToContinuousIndex(corner.tolist()) for corner in corners]) + 0.5
    path = table(tmp_path, "id,x1,y1,z1,x2,y2,z2\n" + rows_of([corners[0]], [corners[-1]]))
    boxes = vf.from_files({"image": "{id}.mhd"}, root=tmp_path).join(path, "id", "b", world="LPS").sample(0)["b"]
    np.testing.assert_allclose(boxes[0], [*indices.min(axis=0), *indices.max(axis=0)], atol=1e-3)


def test_a_wrong_world_or_unit_gets_one_warning_with_the_right_one(tmp_path, scan):
    lps = np.array([scan.TransformIndexToPhysicalPoint((x, 20, 9)) for x in (3, 40)])
    scans = vf.from_files({"image": "{id}.nii"}, root=tmp_path)
    for factor, world, advice in (1, "RAS", "world='LPS'"), (1, None, "world='LPS'"), (1e3, "LPS", "unit='um'"):
        dataset = scans.join(table(tmp_path, "id,x,y,z\n" + rows_of(lps * factor)), "id", points="p", world=world)
        with pytest.warns(vf.VoxfeedWarning, match=rf"t\.csv.*a\.nii.*{advice}\)"):
            dataset.sample(0)
        dataset.sample(0)
    points = scans.join(tmp_path / "t.csv", "id", points="p", world="LPS", unit="um").sample(0)["p"]
    np.testing.assert_allclose(points, [(3, 20, 9), (40, 20, 9)], atol=1e-3)


def test_a_spacing_alone_is_a_world(tmp_path):
    items = [{"image": vf.open(np.zeros((40, 50), np.uint8), spacing=(2, 4)), "id": "a"}]
    dataset = vf.Dataset(items).join(table(tmp_path, "id,x,y\na,100,10\n"), "id", points="p", world="RAS")
    assert dataset.sample(0)["p"].tolist() == [[25, 5]]


def test_placed_points_refuse_to_move_with_another_grid(tmp_path):
    fine, coarse = (vf.open(np.zeros((n, n), np.uint8), spacing=80 / n) for n in (40, 10))
    dataset = vf.Dataset([{"fine": fine, "coarse": coarse, "id": "a"}])
    dataset = dataset.join(table(tmp_path, "id,x,y\na,20,10\n"), "id", points="p", world="RAS")
    assert dataset.grid(20, on="fine").sample(0)["p"].tolist() == [[10, 5]]
    for wrong in dataset.grid(5, on="coarse"), dataset.map(vf.Heatmap("p", "coarse", 1, "heat")):
        with pytest.raises(vf.VoxfeedError, match=r"size \(40, 40\)"):
            wrong.sample(0)


def test_the_cache_tells_worlds_apart(tmp_path):
    affine = np.array([[1.0, 0, 0, -25], [0, 1, 0, -20], [0, 0, 1, 0], [0, 0, 0, 1]])
    dataset = vf.Dataset([{"image": vf.open(np.zeros((30, 40, 50), np.uint8), affine=affine), "id": "a"}])
    path = table(tmp_path, "id,x,y,z\na,5,5,5\n")
    for world, expected in (None, [5, 5, 5]), ("RAS", [30, 25, 5]), ("LPS", [20, 15, 5]):
        assert dataset.join(path, "id", points="p", world=world).cache(tmp_path / "c").sample(0)["p"].tolist() == [
            expected
        ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,x,y,z\na,1,2,3\na,1,,3\n", {"points": "p"}, r"t\.csv.*line 3 \(column 'y'\)"),
        ("id,x,y,z\na,1,2,3\na,1,two,3\n", {"points": "p"}, r"t\.csv, line 3, column 'y'"),
        ("id,x,y,z\na,1,2,3\n,1,2,3\n", {"points": "p"}, r"t\.csv: the points on line 3 belong to no image"),
        ("id,u,v\na,1,2\n", {"points": "p"}, "no columns of points"),
        ("id,ax,ay,bx,by\na,1,2,3,4\n", {"points": "p"}, "ax,ay and bx,by"),
        ("id,x,y,z,diameter\na,1,2,3,4\na,1,2,3,-1\n", {"boxes": "b"}, r"t\.csv.*below 0 on line 3"),
        ("id,x,y,z\na,1,2,3\n", {"boxes": "b"}, "points="),
        ("id,x,y,z\na,1,2,3\n", {"points": "p", "world": "RAS"}, "spacing= or affine="),
        ("id,x,y,z\na,1,2,3\n", {"points": "p", "world": "mm"}, '"LPS"'),
        ("id,x,y,z\na,1,2,3\n", {"points": "p", "unit": "mm"}, "goes with world="),
        ("id,x,y,z\na,1,2,3\n", {"points": "p", "boxes": "b"}, "twice"),
        ("id,x,y,z\na,1,2,3\n", {"world": "RAS"}, "go with"),
        ("id,x,y,z\na,1,2,3\n", {"points": "image"}, "points= another name"),
    ],
)
def test_mistakes_are_named(tmp_path, text, options, message):
    with pytest.raises(vf.VoxfeedError, match=message):
        STACK.join(table(tmp_path, text), "id", **options).sample(0)


def test_shares_of_the_image_are_never_silently_pixels(tmp_path):
    shares = [[0.1, 0.2, 0.5, 1.002]]
    with pytest.warns(vf.VoxfeedWarning, match="fractions"):
        vf.Boxes(shares)
    for text, options in ("x1,y1,z1,x2,y2,z2\na,.1,.2,0,.5,1.002,1", {"boxes": "b"}), ("x,y\na,.1,.2", {"points": "p"}):
        with pytest.warns(vf.VoxfeedWarning, match=r"t\.csv.*fractions"):
            STACK.join(table(tmp_path, f"id,{text}\n"), "id", **options)
    normalised = vf.Dataset([STACK.lazy(0) | {"b": vf.Boxes([[1, 1, 9, 9]])}]).map(lambda s: s | {"b": shares})
    normalised.sample(0)
    with pytest.warns(vf.VoxfeedWarning, match="fractions"):
        normalised.map(vf.Pad(1)).sample(0)
